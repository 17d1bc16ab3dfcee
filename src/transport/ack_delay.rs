//! When an acknowledgement leaves.
//!
//! Normally it leaves as soon as the packets at hand are processed. But a program that answers
//! each message at once would see its answer wait behind the ACK's system call. Once it has
//! shown that habit, the ACK waits briefly and leaves together with the answer. That also keeps
//! a peer that polls for its completion polling until the answer is there, so that no thread
//! has to be woken for it.

use crate::host::clock::Time;
use std::time::Duration;

/// An answer within this time counts as prompt, and an ACK waits this long for one.
const PROMPT: Duration = Duration::from_micros(50);
/// How long an ACK that nobody asked for may wait.
const UNASKED: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug)]
pub struct AckDelay {
    due: Time,
    /// Whether the peer is waiting for it.
    asked: bool,
    last_message: Time,
    answers_promptly: bool,
}

impl Default for AckDelay {
    fn default() -> Self {
        Self { due: Time::NEVER, asked: false, last_message: Time::NEVER, answers_promptly: false }
    }
}

impl AckDelay {
    /// A packet arrived that has to be acknowledged. `asked`: it requests that.
    /// `ends_message`: the program might answer it.
    #[inline]
    pub fn owe(&mut self, now: Time, asked: bool, ends_message: bool) {
        let wait = match asked {
            false => UNASKED,
            // A second request means that the peer streams and does not wait for an answer.
            true if ends_message && self.answers_promptly && !self.asked => PROMPT,
            true => Duration::ZERO,
        };
        self.due = self.due.min(now + wait);
        self.asked |= asked;
        if ends_message {
            self.last_message = now;
        }
    }

    /// An ACK has to leave without delay, as for a duplicate.
    pub fn owe_now(&mut self) {
        self.due = Time(0);
    }

    /// The program sent a message to this peer, which an ACK that was asked for should join.
    #[inline]
    pub fn answered(&mut self, now: Time) {
        let last_message = std::mem::replace(&mut self.last_message, Time::NEVER);
        if last_message != Time::NEVER {
            self.answers_promptly = now - last_message < PROMPT;
        }
        if self.asked {
            self.owe_now();
        }
    }

    /// When the ACK is due; `NEVER` if none is owed.
    #[inline]
    pub fn deadline(&self) -> Time {
        self.due
    }

    /// An ACK, or something that implies it, has left.
    #[inline]
    pub fn sent(&mut self, now: Time) {
        if self.asked && now - self.last_message >= PROMPT {
            self.answers_promptly = false;
        }
        (self.due, self.asked) = (Time::NEVER, false);
    }
}
