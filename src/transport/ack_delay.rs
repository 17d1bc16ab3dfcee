//! When an acknowledgement leaves.
//!
//! Normally it leaves as soon as the packets at hand are processed. But a program that answers
//! each message at once would see its answer wait behind the ACK's system call. Once it has
//! shown that habit, the ACK waits briefly and leaves together with the answer. That also keeps
//! a peer that polls for its completion polling until the answer is there, so that no thread
//! has to be woken for it.
//!
//! An answer may itself be waiting for that ACK, as when both sides send and then poll for their
//! completions. So each wait in vain makes the habit take longer to be believed again.

use crate::host::clock::Time;
use std::time::Duration;

/// An answer within this time counts as prompt, and an ACK waits this long for one.
const PROMPT: Duration = Duration::from_micros(50);
/// How long an ACK that nobody asked for may wait.
const UNASKED: Duration = Duration::from_millis(1);
/// The most prompt answers that it takes to make up for waits in vain.
const MOST_PROOF: u16 = 4096;

#[derive(Clone, Copy, Debug)]
pub struct AckDelay {
    due: Time,
    /// Whether the peer is waiting for it.
    asked: bool,
    last_message: Time,
    /// Whether it waits for an answer.
    is_held: bool,
    /// How many prompt answers must come before an ACK is held, and how many after the next miss.
    doubt: u16,
    penalty: u16,
}

impl Default for AckDelay {
    fn default() -> Self {
        Self {
            due: Time::NEVER,
            asked: false,
            last_message: Time::NEVER,
            is_held: false,
            doubt: 1,
            penalty: 1,
        }
    }
}

impl AckDelay {
    /// A packet arrived that has to be acknowledged. `asked`: it requests that.
    /// `ends_message`: the program might answer it.
    #[inline]
    pub fn owe(&mut self, now: Time, asked: bool, ends_message: bool) {
        let mut wait = UNASKED;
        if asked {
            // A second request means that the peer streams and does not wait for an answer.
            self.is_held = ends_message && self.doubt == 0 && !self.asked;
            wait = if self.is_held { PROMPT } else { Duration::ZERO };
        }
        self.due = self.due.min(now + wait);
        self.asked |= asked;
        if ends_message {
            self.last_message = now;
        }
    }

    /// An ACK has to leave without delay, as for a duplicate.
    pub fn owe_now(&mut self) {
        (self.due, self.is_held) = (Time(0), false);
    }

    /// The program sent a message to this peer, which an ACK that was asked for should join.
    #[inline]
    pub fn answered(&mut self, now: Time) {
        let last_message = std::mem::replace(&mut self.last_message, Time::NEVER);
        if last_message != Time::NEVER {
            let is_prompt = now - last_message < PROMPT;
            self.doubt = if is_prompt { self.doubt.saturating_sub(1) } else { self.doubt.max(1) };
        }
        if self.is_held {
            self.penalty = 1;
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
        if self.is_held && now >= self.due {
            (self.doubt, self.penalty) = (self.penalty, (8 * self.penalty).min(MOST_PROOF));
        }
        (self.due, self.asked, self.is_held) = (Time::NEVER, false, false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOMENT: Duration = Duration::from_micros(1);

    /// Plays `rounds` messages, each answered in a moment, and counts the ACKs that were held.
    fn held(delay: &mut AckDelay, now: &mut Time, rounds: usize, needs_ack_first: bool) -> usize {
        let is_held = |_: &usize| {
            delay.owe(*now, true, true);
            let is_held = delay.deadline() > *now;
            if needs_ack_first || !is_held {
                *now = delay.deadline();
                delay.sent(*now);
            }
            *now = *now + MOMENT;
            delay.answered(*now);
            delay.sent(*now);
            is_held
        };
        (0..rounds).filter(is_held).count()
    }

    #[test]
    fn an_ack_waits_for_prompt_answers_unless_they_wait_for_it() {
        let (mut delay, mut now) = (AckDelay::default(), Time(1));
        assert_eq!(held(&mut delay, &mut now, 100, false), 99);
        assert_eq!(held(&mut delay, &mut now, 10_000, true), 7);
        assert!(held(&mut delay, &mut now, 10_000, false) > 10_000 - usize::from(MOST_PROOF));
    }

    #[test]
    fn one_miss_costs_one_round() {
        let (mut delay, mut now) = (AckDelay::default(), Time(1));
        held(&mut delay, &mut now, 2, false);
        for _ in 0..10 {
            assert_eq!(held(&mut delay, &mut now, 1, true), 1);
            assert_eq!(held(&mut delay, &mut now, 5, false), 4);
        }
    }
}
