//! Counting a QP's messages.
//!
//! The counts stay in the QP until someone asks, since an atomic addition costs as much as a lock.
//! Only if a kill must not lose them do they go on at once.

use super::cq::Status;
use super::qp::Qp;
use super::send::SendWqe;
use crate::host::counters::Counter;
use crate::host::{proof, settings};
use std::cell::Cell;

#[derive(Default)]
struct Tally {
    messages: Cell<u64>,
    bytes: Cell<u64>,
}

impl Tally {
    #[inline(always)]
    fn add(&self, len: u32) {
        self.messages.set(self.messages.get() + 1);
        self.bytes.set(self.bytes.get() + u64::from(len));
    }
}

#[derive(Default)]
pub(super) struct Messages {
    sent: Tally,
    received: Tally,
    /// Whether a file of counters or a launcher needs to hear of each.
    is_awaited: Cell<bool>,
    /// The same, or the QP has observers.
    is_send_observed: Cell<bool>,
}

impl Qp {
    pub(super) fn look_for_observers(&self) {
        let is_awaited = settings::get().stats_dir.is_some() || proof::is_awaited();
        self.messages.is_awaited.set(is_awaited);
        self.messages.is_send_observed.set(is_awaited || self.observers.is_some());
    }

    /// A peer's request has been executed, for the first time. Call it before anyone is told.
    #[inline(always)]
    pub fn count_message(&self, len: u32) {
        self.messages.received.add(len);
        if self.messages.is_awaited.get() {
            self.publish_messages();
        }
    }

    /// Adds to the device's counters what it has counted since the last call.
    #[cold]
    pub fn publish_messages(&self) {
        use Counter::*;
        let (Messages { sent, received, .. }, counters) =
            (&self.messages, self.pd.adapter().counters);
        for (tally, messages, bytes) in
            [(sent, TxMessages, TxMessageBytes), (received, RxMessages, RxMessageBytes)]
        {
            if let count @ 1.. = tally.messages.take() {
                let len = tally.bytes.take();
                counters.add(messages, count);
                counters.add(bytes, len);
                if proof::is_awaited() {
                    proof::add_traffic(len);
                }
            }
        }
        self.look_for_observers();
    }

    #[inline(always)]
    pub(super) fn on_send_ended(
        &self,
        number: impl FnOnce() -> u64,
        wqe: &SendWqe,
        status: Status,
    ) {
        if status == Status::Success && !wqe.wr.operation.is_local() {
            self.messages.sent.add(wqe.len);
        }
        if self.messages.is_send_observed.get() {
            self.report_send(number(), wqe, status);
        }
    }

    #[cold]
    fn report_send(&self, number: u64, wqe: &SendWqe, status: Status) {
        if self.messages.is_awaited.get() {
            self.publish_messages();
        }
        self.observers
            .iter()
            .for_each(|observers| observers.on_send_ended(self, number, wqe, status));
    }
}
