//! The deadlines of a device, earliest first.

use super::notice::Owner;
use crate::host::clock::Time;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

/// How long a stream of packets may keep timers from firing.
const OVERDUE: Duration = Duration::from_micros(20);
const RETRY_SOONEST: Duration = Duration::from_micros(2);
const RETRY_LATEST: Duration = Duration::from_millis(1);

/// When to try again what has failed `since` then: after a quarter of that time, within limits.
pub fn retry_time(since: Time, now: Time) -> Time {
    now + ((now - since) / 4).clamp(RETRY_SOONEST, RETRY_LATEST)
}

#[derive(Default)]
pub struct Timers {
    heap: BinaryHeap<Reverse<(Time, Owner)>>,
    /// How many owners have gone since the heap was last rid of their timers.
    departed: usize,
}

impl Timers {
    pub fn add(&mut self, owner: Owner, deadline: Time) {
        self.heap.push(Reverse((deadline, owner)));
    }

    #[inline]
    pub fn earliest(&self) -> Time {
        self.heap.peek().map_or(Time::NEVER, |&Reverse((deadline, _))| deadline)
    }

    #[inline]
    pub fn is_overdue(&self, now: Time) -> bool {
        self.earliest() + OVERDUE <= now
    }

    #[inline]
    pub fn pop_due(&mut self, now: Time) -> Option<Owner> {
        (self.earliest() <= now).then(|| self.heap.pop())?.map(|Reverse((_, owner))| owner)
    }

    /// Now and then drops the timers of owners that are gone, so that the heap follows the number
    /// of owners and not how fast they come and go.
    pub fn owner_left(&mut self, exists: impl Fn(Owner) -> bool) {
        self.departed += 1;
        if self.departed > self.heap.len() / 4 {
            self.departed = 0;
            self.heap.retain(|&Reverse((_, owner))| exists(owner));
        }
    }
}
