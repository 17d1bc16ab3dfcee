//! Letting small requests that are posted close together share a system call.
//!
//! On sockets, once a few requests have each been posted right after the last, the next ones wait
//! for company: until the program polls, the batch is full, or a moment has passed.

use crate::host::clock::{self, Time};
use std::time::Duration;

const AFTER: u32 = 3;
const GAP: Duration = Duration::from_micros(2);
const BATCH: u32 = 48;
/// The longest that a request waits.
pub const WAIT: Duration = Duration::from_micros(30);

pub enum Verdict {
    /// Transmit, and pass this to [`Cork::sent`].
    Send(u32),
    /// The first of a batch to wait; its owner must see to it that the batch leaves.
    StartWaiting,
    Wait,
}

#[derive(Default)]
pub struct Cork {
    /// When the last post ended, and how many have come in quick succession.
    last_post: Time,
    quick_posts: u32,
}

impl Cork {
    /// `count` requests have just been posted.
    #[inline]
    pub fn posted(&mut self, count: u32, now: Time) -> Verdict {
        let before = if now - self.last_post < GAP { self.quick_posts } else { 0 };
        if !(AFTER..AFTER + BATCH - count.min(BATCH)).contains(&before) {
            return Verdict::Send(before + count);
        }
        (self.last_post, self.quick_posts) = (now, before + count);
        if before == AFTER { Verdict::StartWaiting } else { Verdict::Wait }
    }

    #[inline]
    pub fn sent(&mut self, quick_posts: u32) {
        (self.last_post, self.quick_posts) = (clock::now(), quick_posts.min(AFTER));
    }

    /// Whatever was waiting has left.
    #[inline]
    pub fn release(&mut self) {
        self.quick_posts = 0;
    }
}
