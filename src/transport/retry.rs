//! When a reliable sender resends, and when it gives up.
//!
//! It resends by the measured round trip (RFC 6298), which is usually much sooner than it gives up.
//! Towards giving up, only waits count in which both processes were running.

use super::{Context, Process};
use crate::host::clock::Time;
use crate::host::tuning::{LONGEST_RESEND_WAIT, RESEND_SLACK, RESEND_SLACK_AFTER_LOSS};
use std::net::IpAddr;
use std::time::Duration;

/// Times are kept as nanoseconds, since arithmetic on a `Duration` shows in the latency.
const fn nanos(time: Duration) -> u64 {
    time.as_nanos() as u64
}

/// How long a peer may be silent.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    total: u64,
    /// The longest wait between resends, unless the round trip is longer.
    wait: u64,
    /// A process that is stalled is waited for as long as it lives, and not for `--peer-timeout`.
    outlasts_stalls: bool,
}

impl Limit {
    pub const NONE: Self =
        Self { total: u64::MAX, wait: nanos(LONGEST_RESEND_WAIT), outlasts_stalls: false };

    pub const fn of(total: Duration) -> Self {
        Self { total: nanos(total), ..Self::NONE }
    }

    pub const fn outlasting_stalls(self) -> Self {
        Self { outlasts_stalls: true, ..self }
    }

    /// `tries` time-outs of so many nanoseconds each.
    #[inline]
    pub fn of_tries(tries: u64, each: u64) -> Self {
        Self {
            total: tries * each,
            wait: each.min(tries * each / 4).min(Self::NONE.wait),
            ..Self::NONE
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expiry {
    Resend,
    GiveUp { after: Duration },
}

#[derive(Debug, Default)]
pub struct RetryTimer {
    /// The smoothed round trip, which is zero until one was measured, and its deviation.
    mean: u64,
    deviation: u64,
    /// When the present wait began, and its length, which is zero if the timer is stopped.
    started: Time,
    wait: u64,
    /// The length of a first wait, if nothing has changed since it was worked out; or else zero.
    usual_wait: u64,
    /// The waits since the last progress that count, and those in which the peer was stalled.
    silence: u64,
    excused: u64,
    /// Doublings of the wait since the last measurement (Karn's rule).
    backoff: u8,
    /// Up to half is taken off each repeated wait, so that senders which lost packets together do not
    /// all come back together.
    jitter: u32,
    /// The round trip rests on an answer that may have been to a later transmission.
    is_guess: bool,
    has_lost: bool,
    has_progressed: bool,
}

impl RetryTimer {
    pub fn new(random: u32) -> Self {
        Self { jitter: random, ..Self::default() }
    }
    #[inline]
    pub fn deadline(&self) -> Time {
        if self.wait == 0 { Time::NEVER } else { Time(self.started.0 + self.wait) }
    }

    /// The time within which an answer usually comes; zero until one has.
    #[inline]
    pub fn round_trip(&self) -> Duration {
        Duration::from_nanos(self.mean + 4 * self.deviation)
    }

    pub fn mean_round_trip(&self) -> Duration {
        Duration::from_nanos(self.mean)
    }

    /// Whether a wait has run out since the last progress.
    pub fn has_expired(&self) -> bool {
        self.silence + self.excused > 0
    }

    /// Whether the waits that count add up to this much.
    pub fn has_been_silent(&self, time: Duration) -> bool {
        self.silence >= nanos(time)
    }

    /// Starts the timer unless it runs.
    #[inline]
    pub fn start(&mut self, now: Time, limit: Limit) {
        if self.wait == 0 {
            let slack = if self.has_lost { RESEND_SLACK_AFTER_LOSS } else { RESEND_SLACK };
            let wanted = (self.mean + nanos(slack).max(4 * self.deviation)) << self.backoff;
            // On a slow path the first wait is longer than the limit, and the others make up for it.
            let longest = match 2 * self.mean {
                slow if slow > limit.wait && self.has_expired() => limit.wait / 2,
                slow if slow > limit.wait => slow.min(limit.total / 2),
                _ => limit.wait,
            };
            let wait = wanted.min(longest);
            let wait = if self.backoff == 0 {
                wait
            } else {
                wait - wait / 512 * u64::from(self.jitter >> 24)
            };
            // The last wait is never a short one, since a probe must have time to be answered.
            let left = limit.total.saturating_sub(self.silence).max(1);
            (self.started, self.wait) = (now, if left < wait + wait / 2 { left } else { wait });
            self.usual_wait = if self.backoff == 0 && self.silence == 0 { self.wait } else { 0 };
        }
    }

    /// The same, for a sender that measures no round trips. `limit` is the same until [`Self::forget_limit`].
    #[inline(always)]
    pub fn start_as_usual(&mut self, now: Time, limit: impl FnOnce() -> Limit) {
        if self.wait == 0 {
            (self.started, self.wait) = (now, self.usual_wait);
            if self.wait == 0 {
                self.start_anew(now, limit());
            }
        }
    }

    #[cold]
    fn start_anew(&mut self, now: Time, limit: Limit) {
        self.start(now, limit);
    }

    pub fn forget_limit(&mut self) {
        self.usual_wait = 0;
    }

    #[inline]
    pub fn stop(&mut self) {
        (self.wait, self.silence, self.excused) = (0, 0, 0);
    }

    /// Ends the present wait without counting it.
    #[inline]
    pub fn pause(&mut self) {
        self.wait = 0;
    }

    /// The peer has answered. Stops the timer.
    #[inline]
    pub fn progress(&mut self) {
        self.stop();
        self.has_progressed = true;
    }

    /// A short descriptor was answered. Those are sent once, so the answer ends the backoff, and
    /// they are none of the window's business.
    #[inline(always)]
    pub fn answered(&mut self) {
        self.stop();
        self.backoff = 0;
    }

    #[inline]
    pub fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.has_progressed)
    }

    /// It is certain which transmission was answered after this long.
    #[inline]
    pub fn measure(&mut self, round_trip: Duration) {
        // One that was longer saw a process stopped, and says nothing of the path.
        let sample = nanos(round_trip.min(4 * LONGEST_RESEND_WAIT)).max(1);
        (self.mean, self.deviation) = match self.mean {
            mean if mean == 0 || self.is_guess => (sample, sample / 2),
            mean => ((7 * mean + sample) / 8, (3 * self.deviation + mean.abs_diff(sample)) / 4),
        };
        (self.backoff, self.is_guess, self.usual_wait) = (0, false, 0);
    }

    /// The first transmission, or a later one, was answered after this long. On a path that is slower
    /// than the longest wait, no other measurement would ever be made.
    pub fn guess(&mut self, round_trip: Duration) {
        if self.mean == 0 && self.excused == 0 {
            self.measure(round_trip);
            self.is_guess = true;
        }
    }

    /// The path has certainly lost a packet. The first time, that ends a long wait.
    pub fn on_loss(&mut self) {
        if !std::mem::replace(&mut self.has_lost, true) {
            (self.wait, self.usual_wait) = (0, 0);
        }
    }

    /// Ends a wait that has run out. [`RetryTimer::start`] begins the next.
    pub fn expire(
        &mut self,
        now: Time,
        limit: Limit,
        peer: (IpAddr, Option<Process>),
        cx: &impl Context,
    ) -> Option<Expiry> {
        const MAX_BACKOFF: u8 = 10;
        let deadline = self.deadline();
        if now < deadline {
            return None;
        }
        let wait = std::mem::take(&mut self.wait);
        (self.backoff, self.usual_wait) = (MAX_BACKOFF.min(self.backoff + 1), 0);
        self.jitter = self.jitter.wrapping_add(1).wrapping_mul(0x9e37_79b9);
        // We may have been stopped before the packet even left.
        if nanos(now - deadline) > wait + nanos(RESEND_SLACK) {
            return Some(Expiry::Resend);
        }
        self.silence += wait;
        let (probe_from, allowed) = (limit.total / 4, nanos(cx.peer_timeout()));
        if self.silence >= probe_from
            && (limit.outlasts_stalls || allowed == 0 || self.excused < allowed)
            && let (address, Some(process)) = peer
            && cx.stalled_since(address, process).is_some_and(|since| since <= self.started)
        {
            (self.silence, self.excused) = (probe_from, self.excused + self.silence - probe_from);
        }
        let after = Duration::from_nanos(self.silence + self.excused);
        Some(if self.silence >= limit.total { Expiry::GiveUp { after } } else { Expiry::Resend })
    }
}
