//! When a thread that spins for packets gives up its CPU.
//!
//! The peer that it waits for may need this very CPU, so it soon yields. But where other work
//! crowds the machine a yield costs a whole time slice, so there it sleeps briefly instead, and
//! wakes with a claim to the CPU. The longer no packet comes, the less often it does either: the
//! program may well be busy with something else between its polls.

use crate::host::clock::{self, Time};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// All times are in nanoseconds. Polls further apart than this are not spinning.
const SPINNING: u64 = 3_000;
/// How long it spins before it gives way: longer than a round trip if the last time was needless,
/// and otherwise hardly at all.
const PATIENT: u64 = 50_000;
const IMPATIENT: u64 = 3_000;
/// It also spins for at least this share of the time since the last packet.
const SILENCE_PER_SPIN: u64 = 256;
const SHORTEST_SLEEP: u64 = 200_000;
const LONGEST_SLEEP: u64 = 4_000_000;
/// A peer gives the CPU back within this.
const BRIEF: u64 = 500_000;
/// A yield that returns within this found nobody else to run.
const ALONE: u64 = 3_000;
/// If others run for this many yields and no packet comes of it, they are not the peer.
const YIELDS_IN_VAIN: u64 = 3;
/// The machine then counts as crowded, for this many times as long as the last yield took.
const CROWDED_FACTOR: u64 = 32;
const CROWDED_AT_LEAST: u64 = 10_000_000;
const CROWDED_AT_MOST: u64 = 200_000_000;

/// Threads may share one: a lost update does no harm.
#[derive(Default)]
pub struct Courtesy {
    last_packet: AtomicU64,
    last_poll: AtomicU64,
    spinning_since: AtomicU64,
    is_impatient: AtomicBool,
    is_never_patient: bool,
    yields_in_vain: AtomicU64,
    crowded_until: AtomicU64,
}

impl Courtesy {
    /// For the progress thread, which has often just preempted or woken the program.
    pub fn without_patience() -> Self {
        Self { is_never_patient: true, ..Self::default() }
    }

    #[inline]
    pub fn was_useful(&self, now: Time) {
        self.heard_of_packet(now);
        self.yields_in_vain.store(0, Relaxed);
        self.last_poll.store(0, Relaxed);
    }

    /// Another thread has received a packet.
    #[inline]
    pub fn heard_of_packet(&self, now: Time) {
        self.last_packet.store(now.0, Relaxed);
    }

    #[inline]
    pub fn is_crowded(&self, now: Time) -> bool {
        now.0 < self.crowded_until.load(Relaxed)
    }

    /// Yields if it is time to, or else returns how long the caller should sleep, if at all.
    #[inline]
    pub fn was_in_vain(&self, now: Time) -> Option<Duration> {
        let since = |moment: &AtomicU64| now.0.saturating_sub(moment.load(Relaxed));
        if since(&self.last_poll) > SPINNING {
            self.spinning_since.store(now.0, Relaxed);
        }
        self.last_poll.store(now.0, Relaxed);
        let (is_crowded, silence) = (self.is_crowded(now), since(&self.last_packet));
        let is_impatient = self.is_never_patient || self.is_impatient.load(Relaxed);
        let patience = if is_impatient { IMPATIENT } else { PATIENT };
        if since(&self.spinning_since) <= patience.max(silence / SILENCE_PER_SPIN) {
            return None;
        }
        self.last_poll.store(0, Relaxed);
        if is_crowded {
            return Some(Duration::from_nanos(silence.clamp(SHORTEST_SLEEP, LONGEST_SLEEP)));
        }
        self.yield_now(now);
        None
    }

    /// The caller has slept since `start`, as `was_in_vain` advised.
    pub fn slept(&self, start: Time) {
        let time = clock::now().0.saturating_sub(start.0);
        self.is_impatient.store(time > 2 * PATIENT, Relaxed);
    }

    #[cold]
    fn yield_now(&self, now: Time) {
        std::thread::yield_now();
        let back = clock::now().0;
        let away = back.saturating_sub(now.0);
        self.is_impatient.store(away > ALONE, Relaxed);
        let in_vain = if away > ALONE { self.yields_in_vain.load(Relaxed) + 1 } else { 0 };
        self.yields_in_vain.store(in_vain, Relaxed);
        if away > BRIEF || in_vain > YIELDS_IN_VAIN {
            let time = (CROWDED_FACTOR * away).clamp(CROWDED_AT_LEAST, CROWDED_AT_MOST);
            self.crowded_until.store(back + time, Relaxed);
        }
    }
}
