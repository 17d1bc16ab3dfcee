//! Messages that a target has put off, and when they are tried again.

use super::{Initiator, Phase};
use crate::host::clock::Time;
use crate::host::tuning::{RU_RNR_FIRST, RU_RNR_LONGEST, STOPPED};
use crate::transport::uet::message::Message;
use std::collections::VecDeque;
use std::time::Duration;

#[derive(Default)]
pub struct PutOff {
    pub messages: VecDeque<Message>,
    pub until: Time,
    pub backoff: Duration,
    /// When the target last took a message that it had put off before.
    pub served_at: Time,
    refused_at: Time,
    /// In ROD nothing may overtake them.
    pub blocks_others: bool,
}

impl PutOff {
    /// For how long the target has refused a message. Of a pause in which one of the two processes was
    /// stopped, only the start counts.
    pub fn on_refusal(&mut self, first_refused: Time, now: Time) -> Duration {
        let since = self.served_at.max(first_refused);
        let pause = now - std::mem::replace(&mut self.refused_at, now).max(since);
        if pause > STOPPED {
            self.served_at = since + (pause - STOPPED);
        }
        now - self.served_at.max(since)
    }

    pub fn add(&mut self, message: Message, now: Time) {
        if self.messages.is_empty() {
            self.backoff = (2 * self.backoff).clamp(RU_RNR_FIRST, RU_RNR_LONGEST);
            self.until = now + self.backoff;
        }
        self.messages.push_back(message);
    }
}

impl Initiator {
    pub(super) fn may_retry(&self) -> bool {
        match self.put_off.blocks_others {
            // They wait for the next PDC, together with those that will yet be put off.
            _ if self.phase != Phase::Open => false,
            true => self.active.is_empty(),
            false => !self.put_off.messages.is_empty(),
        }
    }

    pub(super) fn requeue_put_off(&mut self) {
        self.put_off.blocks_others = false;
        while let Some(message) = self.put_off.messages.pop_back() {
            self.waiting.push_front(message);
        }
    }
}
