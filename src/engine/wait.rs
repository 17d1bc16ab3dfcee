//! How the progress thread sleeps, and when the program's threads must wake it.
//!
//! It *watches* by default: any packet or deadline wakes it, and an idle device costs nothing. That
//! doubles the threads which compete for the CPUs, so while the program polls, it *naps*: it sleeps
//! on a timer that the polls keep putting off, and leaves packets and deadlines to them.
//!
//! A program that is the target of one-sided requests may stop polling at any moment, and watch its
//! memory. So whenever the thread has had to serve one, it does not nap until many packets have
//! shown that it is no longer needed.
//!
//! Each side stores before it loads, sequentially consistently: the thread sees a change before it
//! sleeps, or whoever made the change sees that it sleeps. `tests/loom` checks this file.

use crate::host::clock::Time;
use crate::host::sync::atomic::{AtomicU8, AtomicU64, Ordering::*};
use crate::link::Sleep;
use core::time::Duration;

/// This many polls in a nap's time show a program that keeps polling, even if it shares its CPU.
const POLLING: u64 = 8;
/// More often than a one-sided exchange has other packets in a row, and few enough to cost a crowded
/// machine less than a nap's time.
const NEEDLESS_WAKE_UPS: u64 = 8;

/// The counts are not locked, since a lost update does no harm.
#[derive(Default)]
#[repr(align(64))]
pub struct Wait {
    /// Polls that found their CQ empty, and the completions that they brought: a program that gets
    /// many at once has to poll seldom.
    polls: AtomicU64,
    /// Polls up to this count are no sign that the program is polling now.
    old_polls: AtomicU64,
    /// How often packets have come since the thread last served a one-sided request.
    arrivals: AtomicU64,
    /// Until `polls` reaches this, the program is taken to wait for an event.
    armed_until: AtomicU64,
    /// When a poll next asks whether to extend the nap, and `polls` when one last did.
    next_extension: AtomicU64,
    polls_at_extension: AtomicU64,
    sleep: AtomicU8,
    /// When a watch ends, or `NEVER` while the thread has yet to say.
    deadline: AtomicU64,
}

impl Wait {
    #[inline]
    pub fn count_polls(&self, count: u64) {
        self.polls.store(self.polls.load(Relaxed) + count, Relaxed);
    }

    #[inline]
    pub fn recent_polls(&self) -> u64 {
        self.polls.load(Relaxed).saturating_sub(self.old_polls.load(SeqCst))
    }

    pub fn forget_polls(&self) {
        self.old_polls.store(self.polls.load(Relaxed), SeqCst);
    }

    pub fn served_one_sided(&self) {
        self.arrivals.store(0, Relaxed);
    }

    #[inline]
    pub fn may_nap(&self) -> bool {
        self.arrivals.load(Relaxed) >= NEEDLESS_WAKE_UPS && self.recent_polls() >= POLLING
    }

    /// Whether the thread naps and would only nap again. It then says no for `pause`.
    #[inline]
    pub fn may_extend_nap(&self, now: Time, pause: Duration) -> bool {
        if now.0 < self.next_extension.load(Relaxed) {
            return false;
        }
        self.next_extension.store(now.0 + pause.as_nanos() as u64, Relaxed);
        let polls = self.polls.load(Relaxed);
        polls.saturating_sub(self.polls_at_extension.swap(polls, Relaxed)) >= POLLING
            && self.sleep.load(Relaxed) == Sleep::Nap as u8
    }

    #[inline]
    pub fn expects_event(&self) -> bool {
        self.polls.load(Relaxed) < self.armed_until.load(Relaxed)
    }

    /// Decides how the thread sleeps next. It must look at the pending set after this.
    pub fn announce(&self) -> Sleep {
        // Announced first, so that a change after we have decided wakes us.
        self.sleep.store(Sleep::Nap as u8, SeqCst);
        if self.may_nap() {
            return Sleep::Nap;
        }
        self.watch_until(Time::NEVER);
        self.sleep.store(Sleep::Watch as u8, SeqCst);
        Sleep::Watch
    }

    pub fn watch_until(&self, deadline: Time) {
        self.deadline.store(deadline.0, SeqCst);
    }

    pub fn end(&self) {
        self.sleep.store(Sleep::Awake as u8, SeqCst);
    }

    /// Returns whether the caller must wake the thread, as do the methods below.
    fn wake_from(&self, sleep: Sleep) -> bool {
        let awake = Sleep::Awake as u8;
        self.sleep.load(SeqCst) == sleep as u8 && self.sleep.swap(awake, SeqCst) != awake
    }

    /// Packets have been received. The kernel may keep a watch going if a poll was quicker.
    #[inline]
    pub fn on_arrival(&self) -> bool {
        let arrivals = self.arrivals.load(Relaxed);
        if arrivals < NEEDLESS_WAKE_UPS {
            self.arrivals.store(arrivals + 1, Relaxed);
        }
        self.sleep.load(Relaxed) == Sleep::Watch as u8
            && self.may_nap()
            && self.wake_from(Sleep::Watch)
    }

    /// There is a new deadline. During a nap, those who poll see to it.
    #[inline]
    pub fn on_deadline(&self, deadline: Time) -> bool {
        self.sleep.load(SeqCst) == Sleep::Watch as u8
            && deadline.0 < self.deadline.load(SeqCst)
            && self.wake_from(Sleep::Watch)
    }

    /// The program is about to wait for an event, though it may poll a few more times first.
    pub fn on_arming(&self) -> bool {
        self.armed_until.store(self.polls.load(Relaxed) + POLLING, Relaxed);
        self.on_last_poll()
    }

    /// The program is likely to stop polling, and yet to need what comes next.
    pub fn on_last_poll(&self) -> bool {
        self.arrivals.store(0, Relaxed);
        self.forget_polls();
        self.wake_from(Sleep::Nap)
    }
}
