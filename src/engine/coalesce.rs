//! Letting requests that are posted close together share a system call or a ring's fence.
//!
//! In a stream of requests that are each posted right after the last, most wait: until the program
//! polls, the batch is full, or the progress thread comes by. That can take a nap's time if the
//! program stops polling, so a short burst never waits unless a stream came before it.

use crate::host::clock::{Clock, Time};
use crate::host::tuning::{OVERDUE, QUICK_POST};

/// So many quick posts in a row make a stream.
const STREAM: u32 = 32;
/// How many of a stream's posts are sent singly after each pause.
const SINGLE_POSTS: u32 = 3;
/// As many as one system call takes.
const BATCH: u32 = 62;

pub enum Verdict {
    /// Transmit, and then pass this to [`TxCoalescer::sent`].
    Send(Streak),
    /// The first of a batch to wait. The caller must see to it that the batch leaves.
    StartWaiting,
    Wait,
}

/// The quick posts so far, and the time before which the next is one too.
#[derive(Clone, Copy)]
pub struct Streak {
    posts: u32,
    until: Time,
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

    #[inline(always)]
    pub fn posted(&mut self, count: u32, now: impl Clock) -> Verdict {
        if self.waiting > 0 {
            self.waiting += count;
            return if self.waiting < BATCH {
                Verdict::Wait
            } else {
                Verdict::Send(Streak { posts: SINGLE_POSTS - 1, until: Time::NEVER })
            };
        }
        let streak = Streak { posts: self.quick_posts, until: self.last_post + QUICK_POST };
        let enough = if self.is_stream { SINGLE_POSTS } else { STREAM };
        // A program that posts lists makes its own batches.
        if streak.posts >= enough && count == 1 && now() < streak.until {
            (self.is_stream, self.waiting, self.last_post) = (true, 1, now());
            return Verdict::StartWaiting;
        }
        Verdict::Send(streak)
    }

    #[inline]
    pub fn sent(&mut self, streak: Streak, began: Time, ended: Time) {
        let before = if began < streak.until { streak.posts } else { 0 };
        (self.quick_posts, self.last_post) = (STREAM.min(before + 1), ended);
    }

    /// Whatever was waiting is about to leave.
    #[inline]
    pub fn clear(&mut self, now: Time) {
        self.is_stream &= self.waiting == 0 || now - self.last_post < OVERDUE;
        (self.quick_posts, self.waiting) = (0, 0);
    }
}
