//! Counting a QP's messages, and tracing its requests.
//!
//! The counts stay in the QP until someone asks, since an atomic addition costs as much as a lock.
//! Only if a kill must not lose them do they go on at once.

use super::cq::{Completion, CompletionOpcode, Status};
use super::qp::Qp;
use super::send::{Operation, SendWqe};
use super::trace::QueueTrace;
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
    /// Whether a file of counters, a launcher or a trace needs to hear of each.
    is_observed: Cell<bool>,
    trace: Option<Box<QpTrace>>,
}

impl Messages {
    fn look_for_observers(&self) {
        let is_recorded = self.trace.is_some() || settings::get().stats_dir.is_some();
        self.is_observed.set(is_recorded || proof::is_awaited());
    }

    pub fn receive_trace(&self) -> Option<&QueueTrace> {
        self.trace.as_ref().map(|trace| &trace.receives)
    }
}

struct QpTrace {
    sends: QueueTrace,
    receives: QueueTrace,
    writes_take_receives: bool,
}

impl Qp {
    /// It has its number.
    pub(super) fn start_observing(&mut self) {
        self.messages.trace = self.pd.adapter().trace.as_ref().map(|trace| {
            let name = format!("{:?} QP ", self.kind).to_uppercase();
            let queue = || QueueTrace::new(trace, format!("{name}{:#x}", self.number));
            Box::new(QpTrace { sends: queue(), receives: queue(), writes_take_receives: true })
        });
        self.messages.look_for_observers();
    }

    /// On RU, a write with an immediate may complete without a posted receive.
    pub(super) fn set_writes_take_receives(&mut self, take: bool) {
        self.messages.trace.iter_mut().for_each(|trace| trace.writes_take_receives = take);
    }

    /// A peer's request has been executed, for the first time. Call it before anyone is told.
    #[inline(always)]
    pub fn count_message(&self, len: u32) {
        self.messages.received.add(len);
        if self.messages.is_observed.get() {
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
        self.messages.look_for_observers();
    }

    /// Only for a request that is not posted by `try_post`, as none is under a trace.
    #[inline]
    pub(super) fn on_send_posted(&self, wqe: &SendWqe) {
        if let Some(trace) = &self.messages.trace {
            trace.sends.post_send(wqe, self.number, self.is_signaled(wqe));
        }
    }

    pub(super) fn on_send_withdrawn(&self, wqe: &SendWqe) {
        self.messages.trace.iter().for_each(|trace| trace.sends.discard_send(wqe));
    }

    #[inline(always)]
    pub(super) fn on_send_ended(&self, wqe: &SendWqe, status: Status) {
        let is_local =
            matches!(wqe.wr.operation, Operation::LocalInvalidate { .. } | Operation::Bind(_));
        if status == Status::Success && !is_local {
            self.messages.sent.add(wqe.len);
        }
        if self.messages.is_observed.get() {
            self.report_send(wqe, status);
        }
    }

    #[cold]
    fn report_send(&self, wqe: &SendWqe, status: Status) {
        self.publish_messages();
        self.messages.trace.iter().for_each(|trace| trace.sends.complete_send(wqe, status));
    }

    #[inline(always)]
    pub(super) fn on_receive_ended(&self, completion: &Completion) {
        if let Some(trace) = &self.messages.trace
            && (trace.writes_take_receives || completion.opcode == CompletionOpcode::Receive)
        {
            let shared = self.srq.as_ref().and_then(|srq| srq.trace.as_ref());
            shared.unwrap_or(&trace.receives).complete_receive(&{ *completion });
        }
    }

    /// For a reset, and the QP's end.
    pub(super) fn on_queues_cleared(&self) {
        self.publish_messages();
        let queues = self.messages.trace.iter().flat_map(|it| [&it.sends, &it.receives]);
        queues.for_each(QueueTrace::discard_all);
    }
}
