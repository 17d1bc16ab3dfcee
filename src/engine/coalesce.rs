//! Letting requests that are posted close together share a system call or a ring's fence.
//!
//! In a stream of requests that are each posted right after the last, most wait: until the program
//! polls, the batch is full, or the progress thread comes by. That can take a nap's time if the
//! program stops polling, so a short burst never waits unless a stream came before it.

use crate::host::clock::Time;
use crate::host::tuning::{OVERDUE, QUICK_POST};

/// So many quick posts in a row make a stream.
const STREAM: u32 = 32;
/// How many of a stream's posts are sent singly after each pause.
const SINGLE_POSTS: u32 = 3;
/// As many as one system call takes.
const BATCH: u32 = 62;

pub enum Verdict {
    /// Transmit, and then pass this to [`TxCoalescer::sent`].
    Send {
        quick_posts: u32,
    },
    /// The first of a batch to wait. The caller must see to it that the batch leaves.
    StartWaiting,
    Wait,
}

#[derive(Default)]
pub struct TxCoalescer {
    /// When the last post ended, and how many have come in quick succession.
    last_post: Time,
    quick_posts: u32,
    waiting: u32,
    is_stream: bool,
}

impl TxCoalescer {
    /// A post that joins a batch takes the batch's time, and spares the clock.
    #[inline]
    pub fn batch_time(&self) -> Option<Time> {
        (self.waiting > 0).then_some(self.last_post)
    }

    #[inline]
    pub fn posted(&mut self, count: u32, now: Time) -> Verdict {
        if self.waiting > 0 {
            self.waiting += count;
            return if self.waiting < BATCH {
                Verdict::Wait
            } else {
                Verdict::Send { quick_posts: SINGLE_POSTS }
            };
        }
        let before = if now - self.last_post < QUICK_POST { self.quick_posts } else { 0 };
        self.is_stream |= before == STREAM;
        // A program that posts lists makes its own batches.
        if self.is_stream && before >= SINGLE_POSTS && count == 1 {
            (self.waiting, self.last_post) = (1, now);
            return Verdict::StartWaiting;
        }
        Verdict::Send { quick_posts: STREAM.min(before + 1) }
    }

    #[inline]
    pub fn sent(&mut self, quick_posts: u32, now: Time) {
        (self.quick_posts, self.last_post) = (quick_posts, now);
    }

    /// Whatever was waiting is about to leave.
    #[inline]
    pub fn clear(&mut self, now: Time) {
        self.is_stream &= self.waiting == 0 || now - self.last_post < OVERDUE;
        (self.quick_posts, self.waiting) = (0, 0);
    }
}
