//! The RC requester's timer: resending, giving up, and waiting after an RNR NAK.
//!
//! A QP gives up after `retry_cnt + 1` of its time-outs without progress. Since our links do
//! lose packets, it resends much sooner than that, which costs it none of those tries.

use crate::host::clock::Time;
use crate::verbs::QpAttr;
use std::time::Duration;

/// Before the first early resend. A peer that is merely descheduled usually answers within it.
const PATIENCE: Duration = Duration::from_millis(16);
/// The same on a path that is known to lose packets, beyond the time that answers take there.
const PATIENCE_AFTER_LOSS: Duration = Duration::from_micros(500);
/// Between resends, however long the QP's own time-out is.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// NICs raise shorter time-outs too; this one is 16.8 ms.
const SHORTEST_TIMEOUT_CODE: u8 = 12;
const RNR_RETRY_FOREVER: u8 = 7;

/// How a loss came to light.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// A later packet arrived, so it is certain.
    Gap,
    /// Nothing arrived; the peer may only be slow.
    Silence,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Timer {
    #[default]
    Off,
    Resend {
        at: Time,
        wait: Duration,
    },
    Rnr {
        at: Time,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expiry {
    Resend,
    RnrOver,
    GiveUp { after: Duration },
}

#[derive(Debug, Default)]
pub struct Retry {
    timer: Timer,
    /// The waits that ran out since the last progress. Adding them up, rather than reading the
    /// clock, keeps the peer from being blamed for a time in which we were stopped.
    silence: Duration,
    /// How long progress has lately taken.
    answer_time: Duration,
    rnr_naks: u8,
    pub lossless: bool,
    has_lost: bool,
}

impl Retry {
    #[inline]
    pub fn deadline(&self) -> Time {
        match self.timer {
            Timer::Off => Time::NEVER,
            Timer::Resend { at, .. } | Timer::Rnr { at } => at,
        }
    }

    #[inline]
    pub fn is_waiting_for_receiver(&self) -> bool {
        matches!(self.timer, Timer::Rnr { .. })
    }

    /// Starts the timer unless it runs.
    #[inline]
    pub fn start(&mut self, now: Time, attr: &QpAttr) {
        if self.timer == Timer::Off {
            let wait = match (self.has_lost, self.lossless) {
                (true, _) => (PATIENCE_AFTER_LOSS + 4 * self.answer_time).min(PATIENCE),
                (false, true) => LONGEST_WAIT,
                (false, false) => PATIENCE,
            };
            self.wait(now, wait, attr);
        }
    }

    /// Shortens a long wait, now that the path is known to lose packets.
    pub fn hasten(&mut self, now: Time, attr: &QpAttr) {
        if !std::mem::replace(&mut self.has_lost, true) && !self.is_waiting_for_receiver() {
            self.wait(now, 2 * PATIENCE_AFTER_LOSS, attr);
        }
    }

    fn wait(&mut self, now: Time, wait: Duration, attr: &QpAttr) {
        let mut wait = wait.min(LONGEST_WAIT);
        if let Some((one_try, all_tries)) = timeouts(attr) {
            wait = wait.min(one_try).min(all_tries.saturating_sub(self.silence));
        }
        self.timer = Timer::Resend { at: now + wait, wait };
    }

    /// Something new was acknowledged. Stops the timer.
    #[inline]
    pub fn progress(&mut self, now: Time) {
        if self.has_lost
            && let Timer::Resend { at, wait } = self.timer
        {
            // After a resend this is too short if the first packet was answered, and right if not.
            self.answer_time = (3 * self.answer_time + ((now + wait) - at)) / 4;
        }
        (self.timer, self.silence, self.rnr_naks) = (Timer::Off, Duration::ZERO, 0);
    }

    /// Starts the wait that an RNR NAK asks for; false if `rnr_retry` is used up.
    pub fn receiver_not_ready(&mut self, now: Time, code: u8, attr: &QpAttr) -> bool {
        self.rnr_naks = self.rnr_naks.saturating_add(1);
        (self.timer, self.silence) = (Timer::Rnr { at: now + rnr_wait(code) }, Duration::ZERO);
        attr.rnr_retry == RNR_RETRY_FOREVER || self.rnr_naks <= attr.rnr_retry
    }

    pub fn expire(&mut self, now: Time, attr: &QpAttr) -> Option<Expiry> {
        if now < self.deadline() {
            return None;
        }
        let Timer::Resend { wait, .. } = std::mem::take(&mut self.timer) else {
            return Some(Expiry::RnrOver);
        };
        self.silence += wait;
        if timeouts(attr).is_some_and(|(_, all_tries)| self.silence >= all_tries) {
            return Some(Expiry::GiveUp { after: self.silence });
        }
        self.wait(now, 2 * wait, attr);
        Some(Expiry::Resend)
    }
}

/// The time for one try and for all (IBTA 9.7.6.1.3); `None` if the QP waits for ever.
fn timeouts(attr: &QpAttr) -> Option<(Duration, Duration)> {
    let one_try = 4096 << attr.timeout.max(SHORTEST_TIMEOUT_CODE);
    let all_tries = one_try * (u64::from(attr.retry_cnt) + 1);
    (attr.timeout != 0).then(|| (Duration::from_nanos(one_try), Duration::from_nanos(all_tries)))
}

/// IBTA table 45: from 10 µs in steps of alternately a half and a third, with 0 the longest.
fn rnr_wait(code: u8) -> Duration {
    Duration::from_micros(match code {
        0 => 655_360,
        1 => 10,
        _ => (20 + 10 * u64::from(code % 2)) << (code / 2 - 1),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_waits_are_those_of_the_specification() {
        let waits = [0, 1, 2, 3, 5, 12, 26, 31].map(|code| super::rnr_wait(code).as_micros());
        assert_eq!(waits, [655_360, 10, 20, 30, 60, 640, 81_920, 491_520]);
    }
}
