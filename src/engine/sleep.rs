//! How deeply the progress thread sleeps, and when the program's threads must wake it.
//!
//! Each side stores before it loads, sequentially consistently: the thread sees a change before it
//! sleeps, or whoever made the change sees that it sleeps. `tests/loom` checks this file.

use crate::host::clock::Time;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::*};

/// This many polls since the thread last looked show a program that keeps polling.
const POLLING: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    Awake,
    /// On a timer alone, because the program polls.
    Nap,
    /// Until a packet or a deadline comes.
    Watch,
}

#[derive(Default)]
pub struct Sleep {
    /// Polls that found their CQ empty, and the completions that they brought: a program that gets
    /// many at once has to poll seldom. A lost update does no harm, so it is not locked.
    polls: AtomicU64,
    /// Polls up to this count are not a sign that the program is polling now.
    old_polls: AtomicU64,
    /// When the latest poll began, or `NEVER` while it lasts.
    last_poll: AtomicU64,
    depth: AtomicU8,
    /// When a watch ends, or `NEVER` while the thread has yet to say.
    deadline: AtomicU64,
}

impl Sleep {
    #[inline]
    pub fn begin_poll(&self) {
        self.polls.store(self.polls.load(Relaxed) + 1, Relaxed);
        self.last_poll.store(Time::NEVER.0, Relaxed);
    }

    #[inline]
    pub fn end_poll(&self, began: Time, completions: u64) {
        self.polls.store(self.polls.load(Relaxed) + completions, Relaxed);
        self.last_poll.store(began.0, Relaxed);
    }

    pub fn last_poll(&self) -> Time {
        Time(self.last_poll.load(Relaxed))
    }

    #[inline]
    pub fn recent_polls(&self) -> u64 {
        self.polls.load(Relaxed).saturating_sub(self.old_polls.load(SeqCst))
    }

    /// Whether the program keeps polling. One poll can take long, when an ACK lets it transmit.
    pub fn is_polling(&self) -> bool {
        self.recent_polls() >= POLLING || self.last_poll() == Time::NEVER
    }

    pub fn forget_polls(&self) {
        self.old_polls.store(self.polls.load(Relaxed), SeqCst);
    }

    /// Decides how the thread sleeps next. It must look at the doorbells after this.
    pub fn announce(&self, is_busy: bool) -> Depth {
        // Announced first, so that a change after we have decided wakes us.
        self.depth.store(Depth::Nap as u8, SeqCst);
        if self.is_polling() {
            Depth::Nap
        } else if is_busy {
            Depth::Awake
        } else {
            self.watch_until(Time::NEVER);
            self.depth.store(Depth::Watch as u8, SeqCst);
            Depth::Watch
        }
    }

    pub fn watch_until(&self, deadline: Time) {
        self.deadline.store(deadline.0, SeqCst);
    }

    pub fn end(&self) {
        self.depth.store(Depth::Awake as u8, SeqCst);
    }

    /// Returns whether the caller must ring the bell, as do the methods below.
    fn wake_from(&self, depth: Depth) -> bool {
        let awake = Depth::Awake as u8;
        self.depth.load(SeqCst) == depth as u8 && self.depth.swap(awake, SeqCst) != awake
    }

    /// A poll has received packets. If the program keeps that up, they should wake nobody.
    #[inline]
    pub fn notice_polling(&self) -> bool {
        self.depth.load(Relaxed) == Depth::Watch as u8
            && self.recent_polls() >= POLLING
            && self.wake_from(Depth::Watch)
    }

    /// There is a new deadline. During a nap, those who poll see to it.
    pub fn notice_deadline(&self, deadline: Time) -> bool {
        self.depth.load(SeqCst) == Depth::Watch as u8
            && deadline.0 < self.deadline.load(SeqCst)
            && self.wake_from(Depth::Watch)
    }

    /// The program is about to wait for an event rather than poll.
    pub fn hand_over(&self) -> bool {
        self.forget_polls();
        self.wake_from(Depth::Nap)
    }
}
