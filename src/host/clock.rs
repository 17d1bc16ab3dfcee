//! Monotonic time as a plain number, so that state machines can run in virtual time.

use std::ops::{Add, Sub};
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

/// Nanoseconds on `CLOCK_MONOTONIC`, or since the start of a simulation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(pub u64);

impl Time {
    pub const NEVER: Self = Self(u64::MAX);
}

/// Gives the time, which it may have to read first.
pub trait Clock: Fn() -> Time + Copy {}

impl<F: Fn() -> Time + Copy> Clock for F {}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, later: Duration) -> Self {
        Self(self.0.saturating_add(later.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

impl Sub for Time {
    type Output = Duration;

    /// Zero if `earlier` is not earlier.
    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

#[inline]
pub fn now() -> Time {
    read(libc::CLOCK_MONOTONIC)
}

/// The same number for processes that have the same [`now`], and not for others: that clock's distance
/// from the wall clock, to the nanosecond. It changes when the wall clock is set.
pub fn identity() -> u64 {
    // These stand still between ticks, and so can be read at one instant.
    let distance = |_| {
        let (before, wall) =
            (read(libc::CLOCK_MONOTONIC_COARSE), read(libc::CLOCK_REALTIME_COARSE));
        (read(libc::CLOCK_MONOTONIC_COARSE) == before).then(|| wall.0.wrapping_sub(before.0))
    };
    (0..4).find_map(distance).unwrap_or_else(super::random)
}

#[inline]
fn read(clock: libc::clockid_t) -> Time {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid place for the result.
    unsafe { libc::clock_gettime(clock, &mut time) };
    Time(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// A past time as nanoseconds on the wall clock. Times keep their order unless that is set back.
pub fn since_epoch(then: Time) -> u64 {
    static OFFSET: AtomicI64 = AtomicI64::new(i64::MIN);
    let (before, wall, after) = (now(), SystemTime::UNIX_EPOCH.elapsed(), now());
    let wall = wall.unwrap_or_default().as_nanos() as i64;
    // The clocks cannot be read at the same instant, so a reading only bounds their offset. Taking
    // each at its word would move the result by however long the thread was interrupted.
    let bound = |offset: i64| offset.clamp(wall - after.0 as i64, wall - before.0 as i64);
    let (Ok(old) | Err(old)) = OFFSET.fetch_update(Relaxed, Relaxed, |old| Some(bound(old)));
    then.0.saturating_add_signed(bound(old))
}
