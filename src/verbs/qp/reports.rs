//! Holding a QP's receive completions and events back until the peer has been answered.

use super::Qp;
use crate::verbs::{Completion, Event, QpState};
use std::sync::atomic::Ordering::Release;

/// What the program is told of a peer's request.
#[derive(Clone, Copy)]
pub(super) enum Report {
    Receive { completion: Completion, solicited: bool },
    Event(Event),
}

/// The request that a report tells of.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    /// Which of the QP's peers, in the transport's terms. The reports of each keep their order.
    pub sender: u32,
    pub psn: u32,
}

impl Qp {
    pub fn raise(&mut self, event: Event) {
        self.report(Report::Event(event));
    }

    /// Keeps receive completions and events from the program until `release_reports`. It may end at
    /// once when it sees one, so the peer's ACK or NAK has to leave first. Returns whether this is new.
    #[inline]
    pub fn hold_reports(&mut self, origin: Origin) -> bool {
        self.holding_for.replace(origin).is_none()
    }

    #[inline]
    pub fn held_reports(&self) -> usize {
        self.held.len()
    }

    /// This can overrun the CQ, and so lead to the error state.
    #[inline(always)]
    pub fn release_reports(&mut self) {
        self.holding_for = None;
        if !self.held.is_empty() {
            self.release_all();
        }
    }

    #[inline(never)]
    fn release_all(&mut self) {
        let mut index = 0;
        while let Some((_, report)) = self.held.get(index) {
            match report {
                Report::Event(event) => (self.notify)(*event),
                Report::Receive { completion, solicited } => {
                    let number = self.recv_cq.push(completion, *solicited);
                    self.after_push(completion.status, number);
                }
            }
            index += 1;
        }
        self.held.clear();
        self.recv_cq.holders.fetch_sub(1, Release); // pairs with `expects_completion`
    }

    /// For when some answers are blocked: releases the reports whose own have left, and holds on.
    #[cold]
    pub fn release_answered(&mut self, is_answered: impl Fn(Origin) -> bool) {
        // Flushed receives and the last event come after all that succeeded.
        let has_failed = self.state() == QpState::Error;
        let (holding_for, mut waiting) =
            (self.holding_for.take(), std::mem::take(&mut self.waiting));
        self.release(|origin| {
            if waiting.iter().any(|&sender| has_failed || sender == origin.sender) {
                return false;
            }
            let is_answered = is_answered(origin);
            waiting.extend((!is_answered).then_some(origin.sender));
            is_answered
        });
        waiting.clear();
        (self.holding_for, self.waiting) = (holding_for, waiting);
    }

    fn release(&mut self, mut may_go: impl FnMut(Origin) -> bool) {
        if !self.held.is_empty() {
            let mut held = std::mem::take(&mut self.held);
            for (_, report) in held.extract_if(.., |&mut (origin, _)| may_go(origin)) {
                self.show(report);
            }
            if held.is_empty() {
                self.recv_cq.holders.fetch_sub(1, Release); // pairs with `expects_completion`
            }
            self.held = held;
        }
    }

    pub(super) fn discard_reports(&mut self) {
        if !std::mem::take(&mut self.held).is_empty() {
            self.recv_cq.holders.fetch_sub(1, Release);
        }
    }

    #[inline(always)]
    pub(super) fn report(&mut self, report: Report) {
        if let Some(origin) = self.holding_for {
            if self.held.is_empty() {
                self.recv_cq.holders.fetch_add(1, Release);
            }
            return self.held.push((origin, report));
        }
        self.show(report);
    }

    #[inline(never)]
    fn show(&mut self, report: Report) {
        match report {
            Report::Event(event) => (self.notify)(event),
            Report::Receive { completion, solicited } => {
                let number = self.recv_cq.push(&completion, solicited);
                self.after_push(completion.status, number);
            }
        }
    }
}
