//! Passing each step of a work request on to the trace, the checker and the adversary, if any is on.

use super::check::{Queue, ReceiveCheck, SendCheck};
use super::cq::{Completion, CompletionOpcode, Status};
use super::exec::Range;
use super::last_key::LastKeys;
use super::qp::Qp;
use super::recv::RecvWqe;
use super::ru::{Semantics, Usage};
use super::send::{SendSlots, SendWqe};
use super::trace::QueueTrace;
use super::types::{QpType, Sge};
use super::{Adapter, Pd};
use crate::host::call_stack::Stack;
use crate::host::sync::Mutex;
use crate::host::{Result, check};
use std::cell::RefCell;
use std::sync::Arc;

/// Those of one QP.
pub(super) struct Observers {
    send_trace: Option<QueueTrace>,
    send_check: Option<RefCell<SendCheck>>,
    pub receives: RefCell<ReceiveObservers>,
    last_keys: LastKeys,
    /// On RU, a write with an immediate may complete without a posted receive.
    writes_take_receives: bool,
}

/// Those of a receive queue, a QP's own or shared.
pub(super) struct ReceiveObservers {
    trace: Option<QueueTrace>,
    check: Option<ReceiveCheck>,
}

impl Adapter {
    pub(super) fn has_observers(&self) -> bool {
        self.trace.is_some() || check::is_on() || self.adversary.is_some()
    }
}

impl ReceiveObservers {
    pub fn of_srq(pd: &Arc<Pd>, name: impl FnOnce() -> String) -> Option<Mutex<Self>> {
        let adapter = pd.adapter();
        adapter.has_observers().then(|| {
            Mutex::new(Self {
                trace: adapter.trace.as_ref().map(|trace| QueueTrace::new(trace, name())),
                check: check::is_on().then(|| ReceiveCheck::new(pd, Queue::Srq, true)),
            })
        })
    }

    /// Lets `post` queue the receive, with its stack.
    #[inline(never)]
    pub fn post(
        &mut self,
        wr_id: u64,
        sges: &[Sge],
        post: impl FnOnce(Stack) -> Result<()>,
    ) -> Result<()> {
        let post = |stack| match &self.trace {
            Some(trace) => trace.post_receive(wr_id, sges, || post(stack)),
            None => post(stack),
        };
        match &mut self.check {
            Some(check) => check.post(wr_id, sges, post),
            None => post(Stack::UNKNOWN),
        }
    }
}

impl Observers {
    /// For a QP that has its number.
    pub fn new(qp: &Qp) -> Option<Box<Self>> {
        let adapter = Some(qp.pd.adapter()).filter(|adapter| adapter.has_observers())?;
        let name = format!("{} QP {:#x}", qp.kind.name(), qp.number);
        let trace = || adapter.trace.as_ref().map(|trace| QueueTrace::new(trace, name.clone()));
        let check = || ReceiveCheck::new(&qp.pd, Queue::Qp(qp.number), qp.kind == QpType::Ud);
        Some(Box::new(Self {
            send_trace: trace(),
            send_check: check::is_on().then(|| SendCheck::new(qp).into()),
            receives: ReceiveObservers { trace: trace(), check: check::is_on().then(check) }.into(),
            last_keys: LastKeys::default(),
            writes_take_receives: true,
        }))
    }

    pub fn set_semantics(&mut self, semantics: &Semantics) {
        self.writes_take_receives = semantics.usage.contains(Usage::IMM_DATA_RQ);
        self.check_sends(|check| check.order = semantics.order);
    }

    #[inline]
    fn check_sends(&self, action: impl FnOnce(&mut SendCheck)) {
        if let Some(check) = &self.send_check {
            action(&mut check.borrow_mut());
        }
    }

    #[inline]
    fn with_receive_queue(&self, qp: &Qp, action: impl FnOnce(&ReceiveObservers)) {
        match qp.srq.as_ref().and_then(|srq| srq.observers.as_ref()) {
            Some(shared) => action(&shared.lock()),
            None => action(&self.receives.borrow()),
        }
    }

    #[cold]
    pub fn on_send_posted(&self, qp: &Qp, number: u64, slots: &SendSlots, index: usize) {
        let (wqe, payload) = (slots.wqe(index), slots.payload(index));
        self.send_trace.iter().for_each(|it| it.post_send(wqe, qp.number, qp.is_signaled(wqe)));
        self.check_sends(|check| check.post(qp, number, wqe, payload.sges()));
    }

    pub fn on_send_withdrawn(&self, number: u64, wqe: &SendWqe) {
        self.send_trace.iter().for_each(|trace| trace.discard_send(wqe));
        self.check_sends(|check| check.withdraw(number));
    }

    pub fn on_send_ended(&self, qp: &Qp, number: u64, wqe: &SendWqe, status: Status) {
        self.send_trace.iter().for_each(|trace| trace.complete_send(wqe, status));
        self.check_sends(|check| check.end(qp, number, wqe, status));
    }

    /// Before anything is stored in it.
    #[inline(never)]
    pub fn on_receive_taken(&self, qp: &Qp, wqe: &RecvWqe) {
        qp.pd.adapter().finish_stores();
        self.with_receive_queue(qp, |queue| queue.check.iter().for_each(ReceiveCheck::on_taken));
        let sges = if wqe.list_len == 0 { std::slice::from_ref(&wqe.sge) } else { &qp.taken_list };
        let place = |sge: &Sge| Some((qp.receive_pd().keys().local_address(sge)?, sge.len));
        self.check_sends(|check| check.before_landing(qp, || sges.iter().filter_map(place)));
    }

    /// Before a peer's write is stored.
    #[inline]
    pub fn on_write(&self, qp: &Qp, Range { key, address, len }: Range) {
        let place = || qp.pd.keys().remote_address(key, address).map(|it| (it, len)).into_iter();
        self.check_sends(|check| check.before_landing(qp, place));
    }

    #[cold]
    pub fn on_receive_ended(&self, qp: &Qp, completion: &Completion) {
        qp.pd.adapter().finish_stores();
        if self.send_trace.is_some()
            && (self.writes_take_receives || completion.opcode == CompletionOpcode::Receive)
        {
            self.with_receive_queue(qp, |queue| {
                queue.trace.iter().for_each(|trace| trace.complete_receive(completion))
            });
        }
    }

    /// The others of the QP's own queue are about to follow.
    pub fn on_receive_flushed(&self) {
        self.receives.borrow().check.iter().for_each(ReceiveCheck::clear);
    }

    /// For a reset, and the QP's end.
    pub fn on_queues_cleared(&self, qp: &Qp) {
        self.send_trace
            .iter()
            .chain(&self.receives.borrow().trace)
            .for_each(QueueTrace::discard_all);
        self.check_sends(|check| check.clear(qp));
        self.on_receive_flushed();
    }
}

impl Qp {
    /// Where to remember the key of a short message, which never comes under an adversary. The QP's own
    /// would let the next one pass its observers by.
    pub(super) fn keys_after_observers(&self) -> &LastKeys {
        self.observers.as_ref().map_or(&self.last_keys, |observers| &observers.last_keys)
    }

    /// A request is about to be posted with inline data, which comes from these places.
    #[inline]
    pub fn before_inline(&self, wr_id: u64, parts: &[Sge]) {
        self.observers
            .iter()
            .for_each(|it| it.check_sends(|check| check.before_inline(self, wr_id, parts)));
    }

    /// An answer to a read or an atomic has said what the peer's `max_dest_rd_atomic` is.
    #[cold]
    pub fn on_peer_depth(&self, depth: u8) {
        self.observers.iter().for_each(|it| it.check_sends(|check| check.on_peer_depth(depth)));
    }
}
