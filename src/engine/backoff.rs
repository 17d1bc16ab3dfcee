//! What a thread does when its polls find nothing.
//!
//! The peer that it waits for may need this very CPU, so it soon yields. But beside threads that
//! never yield, that costs a whole time slice, and two pollers would never run at the same time. So
//! each packet that comes while it spins earns it a longer spin.

use crate::host::clock::Time;
use crate::host::tuning::{LONGEST_SPIN, POLL_GAP, SPIN, UNREAD, YIELDS_FAIL, retry_delay};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Spin,
    Yield,
    /// Nobody else wants this CPU, so the peers that have not read our packets may as well be woken.
    WakePeers,
    /// Yields do not let the thread run that has the worker. The sleep grows with the wait, since
    /// hundreds of short ones would keep the CPUs as busy.
    Sleep(Duration),
    /// The wait is long. If the thread is a real-time one, its yields have helped nobody.
    SleepIfRealTime,
}

#[derive(Clone, Copy, Debug)]
pub struct PollBackoff {
    last_poll: Time,
    next_yield: Time,
    next_wake: Time,
    /// `NEVER` until a wait has begun.
    next_check: Time,
    earned: Duration,
    /// Since when another thread has had the worker whenever this one tried.
    contended_since: Option<Time>,
    /// When it last tried, or came back from the yield or sleep that followed.
    last_contended: Time,
}

impl PollBackoff {
    pub const NEW: Self = Self {
        last_poll: Time(0),
        next_yield: Time(0),
        next_wake: Time(0),
        next_check: Time::NEVER,
        earned: Duration::ZERO,
        contended_since: None,
        last_contended: Time(0),
    };

    #[inline]
    pub fn found_work(&mut self, now: Time, has_completion: bool) {
        if now - self.last_poll < POLL_GAP {
            self.earned = LONGEST_SPIN.min(self.earned + POLL_GAP);
        }
        (self.last_poll, self.contended_since) = (Time(0), None);
        if has_completion {
            self.end_wait();
        }
    }

    /// A poll has a completion, whichever thread has added it.
    #[inline]
    pub fn end_wait(&mut self) {
        self.next_check = Time::NEVER;
    }

    /// The thread has lent a long message. Its CPU is of more use to the borrower's copy thread than a spin.
    #[inline]
    pub fn forfeit_spin(&mut self) {
        self.earned = Duration::ZERO;
    }

    /// A poll that could not have the worker is back from its yield or sleep.
    pub fn resume(&mut self, now: Time) {
        self.last_contended = now;
    }

    #[inline]
    pub fn found_nothing(&mut self, now: Time, is_contended: bool) -> Action {
        // While the program did something else, the worker may well have been free.
        let since = self.contended_since.filter(|_| now - self.last_contended < POLL_GAP);
        (self.contended_since, self.last_contended) =
            (is_contended.then(|| since.unwrap_or(now)), now);
        if now - std::mem::replace(&mut self.last_poll, now) >= POLL_GAP {
            // A thread that holds the worker and is not running needs the CPU more than we do.
            let earned = if is_contended { Duration::ZERO } else { self.earned };
            (self.next_yield, self.next_wake) = (now + SPIN + earned, now + UNREAD);
        }
        if self.next_check == Time::NEVER {
            self.next_check = now + YIELDS_FAIL;
        } else if now >= self.next_check {
            self.next_check = Time::NEVER;
            return Action::SleepIfRealTime;
        }
        if now >= self.next_wake {
            self.next_wake = now + UNREAD;
            return Action::WakePeers;
        }
        if now < self.next_yield {
            return Action::Spin;
        }
        (self.next_yield, self.earned) = (now + SPIN, Duration::ZERO);
        match self.contended_since {
            Some(since) if now - since > YIELDS_FAIL => Action::Sleep(retry_delay(now - since)),
            _ => Action::Yield,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICROSECOND: Duration = Duration::from_micros(1);

    /// The actions of an empty poll in each microsecond of `times`.
    fn poll(
        backoff: &mut PollBackoff,
        times: std::ops::Range<u32>,
        is_contended: bool,
    ) -> Vec<Action> {
        times
            .map(|time| backoff.found_nothing(Time(0) + time * MICROSECOND, is_contended))
            .collect()
    }

    #[test]
    fn only_unbroken_contention_makes_a_poll_sleep() {
        let (mut backoff, is_sleep) =
            (PollBackoff::NEW, |action: &Action| matches!(action, Action::Sleep(_)));
        assert!(!poll(&mut backoff, 100..110, true).iter().any(is_sleep));
        assert!(!poll(&mut backoff, 64_000..64_900, true).iter().any(is_sleep));
        assert!(poll(&mut backoff, 64_900..65_100, true).iter().any(is_sleep));
    }

    #[test]
    fn a_thread_that_lends_yields_however_long_a_spin_it_had_earned() {
        for lends in [false, true] {
            let mut backoff = PollBackoff::NEW;
            for time in 100..200 {
                poll(&mut backoff, time..time + 1, false);
                backoff.found_work(Time(0) + time * MICROSECOND, true);
            }
            if lends {
                backoff.forfeit_spin();
            }
            assert_eq!(poll(&mut backoff, 200..300, false).contains(&Action::Yield), lends);
        }
    }

    #[test]
    fn packets_without_a_completion_do_not_keep_a_real_time_thread_awake() {
        let mut backoff = PollBackoff::NEW;
        poll(&mut backoff, 100..700, false);
        backoff.found_work(Time(0) + 700 * MICROSECOND, false);
        assert!(poll(&mut backoff, 701..1300, false).contains(&Action::SleepIfRealTime));
    }
}
