//! Letting requests that are posted close together share a system call or a ring's fence.
//!
//! Once a few requests have each been posted right after the last, the next ones wait for
//! company: until the program polls, the batch is full, or a moment has passed. A lone request
//! never waits.

use crate::host::clock::{self, Time};
use std::time::Duration;

/// The longest that a request waits, give or take a nap of the progress thread.
pub const WAIT: Duration = Duration::from_micros(30);

/// A post this soon after the last is quick.
const QUICK: Duration = Duration::from_micros(2);

struct Rule {
    /// How many quick posts are sent singly.
    after: u32,
    batch: u32,
}

const SOCKET: Rule = Rule { after: 3, batch: 62 };
const RING: Rule = Rule { after: 8, batch: 32 };

pub enum Verdict {
    /// Transmit, and then pass this to [`Cork::sent`].
    Send(Sending),
    /// The first of a batch to wait; its owner must see to it that the batch leaves.
    StartWaiting(Time),
    Wait,
}

pub struct Sending {
    pub now: Time,
    quick_posts: u32,
    is_slow: bool,
}

#[derive(Default)]
pub struct Cork {
    /// When the last post ended, and how many have come in quick succession.
    last_post: Time,
    quick_posts: u32,
    waiting: u32,
}

impl Cork {
    /// The time, for a post. One that will join a batch takes the batch's, and spares the clock.
    #[inline]
    pub fn time(&self) -> Time {
        if self.waiting > 0 { self.last_post } else { clock::now() }
    }

    /// `count` requests have just been posted, at [`Cork::time`].
    #[inline]
    pub fn posted(&mut self, count: u32, now: Time, uses_ring: bool) -> Verdict {
        let rule = if uses_ring { &RING } else { &SOCKET };
        if self.waiting > 0 {
            self.waiting += count;
            if self.waiting < rule.batch {
                return Verdict::Wait;
            }
            let (now, quick_posts) = (clock::now(), rule.after);
            return Verdict::Send(Sending { now, quick_posts, is_slow: true });
        }
        let before = if now - self.last_post < QUICK { self.quick_posts } else { 0 };
        // A program that posts lists makes its own batches.
        if before >= rule.after && count == 1 {
            (self.waiting, self.last_post) = (1, now);
            return Verdict::StartWaiting(now);
        }
        Verdict::Send(Sending { now, quick_posts: before.min(rule.after) + 1, is_slow: !uses_ring })
    }

    #[inline]
    pub fn sent(&mut self, sending: Sending) {
        self.last_post = if sending.is_slow { clock::now() } else { sending.now };
        self.quick_posts = sending.quick_posts;
    }

    /// Whatever was waiting has left.
    #[inline]
    pub fn release(&mut self) {
        (self.quick_posts, self.waiting) = (0, 0);
    }
}
