//! What queue pairs of every type have: attributes, a state, receives and completions.

mod reports;

pub use reports::Origin;

use super::adapter::{NumberLease, PORT, Pd, Resource, Ticket};
use super::address::AddressVector;
use super::cq::{Completion, CompletionOpcode, Cq, Status};
use super::last_key::LastKeys;
use super::messages::Messages;
use super::observers::Observers;
use super::qp_attr::{self, AttrMask, QpAttr};
use super::recv::{RecvQueue, RecvWqe, Srq};
use super::request_faults::RequestFaults;
use super::send::{Operation, Remote, SendFlags, SendWqe, SendWr};
use super::types::{Access, Event, Notify, QpState, QpType, Sge};
use super::{check, keys, ru};
use crate::host::call_stack::Stack;
use crate::host::counters::Counter;
use crate::host::log::warning;
use crate::host::settings::Limits;
use crate::host::{Result, bail, ensure, error};
use crate::memory::{Guard, Source};
use reports::Report;
use std::cell::OnceCell;
use std::fmt;
use std::sync::Arc;

/// `struct ibv_qp_cap`
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpCaps {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

impl QpCaps {
    /// What a QP gets that asks for these.
    fn granted(mut self, limits: &Limits, kind: QpType, has_srq: bool) -> Result<Self> {
        if kind == QpType::XrcRecv {
            return Ok(Self::default());
        }
        if has_srq || kind == QpType::XrcSend {
            (self.max_recv_wr, self.max_recv_sge) = (0, 0);
        }
        for (name, asked, limit) in [
            ("max_send_wr", self.max_send_wr, limits.max_qp_wr),
            ("max_recv_wr", self.max_recv_wr, limits.max_qp_wr),
            ("max_send_sge", self.max_send_sge, limits.max_sge),
            ("max_recv_sge", self.max_recv_sge, limits.max_sge),
        ] {
            ensure!(asked <= limit, EINVAL, "{name} is {asked}; the most is {limit}");
        }
        let (asked, limit) = (self.max_inline_data, limits.max_inline_data);
        if asked > limit {
            // No query gives this limit, so libfabric and UCX find it by trying.
            return Err(
                error!(EINVAL, "max_inline_data is {asked}; the most is {limit}").expected()
            );
        }
        // On NICs and Soft-RoCE inline data takes the place of the 16-byte SGEs.
        self.max_inline_data = asked.max(16 * self.max_send_sge).min(limit);
        Ok(self)
    }
}

pub struct QpInit {
    pub kind: QpType,
    pub pd: Arc<Pd>,
    pub send_cq: Arc<Cq>,
    pub recv_cq: Arc<Cq>,
    pub srq: Option<Arc<Srq>>,
    pub caps: QpCaps,
    pub signal_all: bool,
    /// `IBV_QP_CREATE_BLOCK_SELF_MCAST_LB`
    pub blocks_own_multicast: bool,
    pub notify: Notify,
}

/// The send queue belongs to the transport, which flushes it when it finds the state changed.
pub struct Qp {
    pub number: u32,
    pub kind: QpType,
    pub pd: Arc<Pd>,
    pub send_cq: Arc<Cq>,
    pub recv_cq: Arc<Cq>,
    pub srq: Option<Arc<Srq>>,
    pub caps: QpCaps,
    pub signal_all: bool,
    /// `IBV_QP_CREATE_BLOCK_SELF_MCAST_LB`
    pub blocks_own_multicast: bool,
    pub attr: QpAttr,
    /// The peer of a connected QP, from RTR on.
    pub peer: Option<AddressVector>,
    pub faults: RequestFaults,
    /// What its receive completions have for a job, on XRC.
    pub srq_tag: u32,
    receives: RecvQueue,
    /// Storage for the entries of receives that have several.
    pub(super) spare_lists: Vec<Vec<Sge>>,
    /// The entries of the receive that was taken last, if it has several.
    pub(super) taken_list: Vec<Sge>,
    pub(super) last_keys: LastKeys,
    pub(super) messages: Messages,
    pub(super) observers: Option<Box<Observers>>,
    /// See `loan_guard`.
    loan_guard: OnceCell<Box<Guard>>,
    /// Whether the error state still has to be followed by `finish_flush`.
    flushing: bool,
    /// See `hold_reports`.
    holding_for: Option<Origin>,
    held: Vec<(Origin, Report)>,
    /// Storage for `release_answered`: the senders that have a report without an answer.
    waiting: Vec<u32>,
    notify: Notify,
    lease: Option<NumberLease>,
    _ticket: Ticket,
}

impl Qp {
    /// It has no number until `take_number`.
    pub fn new(init: QpInit) -> Result<Self> {
        Self::counted_as(1, init)
    }

    /// A stand-in for an XRC receive QP, which has been counted and numbered where it was created.
    pub(super) fn standing_for(number: u32, init: QpInit) -> Result<Self> {
        let mut qp = Self::counted_as(0, init)?;
        qp.number = number;
        qp.observers = Observers::new(&qp);
        qp.look_for_observers();
        Ok(qp)
    }

    fn counted_as(count: u64, init: QpInit) -> Result<Self> {
        let QpInit {
            kind,
            pd,
            send_cq,
            recv_cq,
            srq,
            caps,
            signal_all,
            blocks_own_multicast,
            notify,
        } = init;
        let adapter = pd.adapter();
        adapter.require(kind.feature())?;
        let mut others = [&send_cq, &recv_cq].map(|cq| cq.adapter()).to_vec();
        others.extend(srq.as_ref().map(|srq| srq.pd().adapter()));
        let one_device = others.iter().all(|other| Arc::ptr_eq(other, adapter));
        ensure!(one_device, EINVAL, "a CQ or the SRQ is of another device than the PD");
        let caps = caps.granted(&adapter.limits, kind, srq.is_some())?;
        Ok(Self {
            attr: Self::initial_attr(kind, &pd),
            receives: RecvQueue::new(&pd, caps.max_recv_wr, caps.max_recv_sge)?,
            _ticket: adapter.take(Resource::Qp, count)?,
            peer: None,
            faults: RequestFaults::default(),
            srq_tag: 0,
            flushing: false,
            holding_for: None,
            held: Vec::new(),
            waiting: Vec::new(),
            spare_lists: Vec::new(),
            taken_list: Vec::new(),
            last_keys: LastKeys::default(),
            messages: Messages::default(),
            observers: None,
            loan_guard: OnceCell::new(),
            lease: None,
            number: 0,
            kind,
            pd,
            send_cq,
            recv_cq,
            srq,
            caps,
            signal_all,
            blocks_own_multicast,
            notify,
        })
    }

    /// Returns false if a QP of any type has that number in this process.
    pub fn take_number(&mut self, number: u32) -> bool {
        (self.number, self.lease) = (number, self.pd.adapter().lease_qp_number(number));
        self.observers = self.lease.as_ref().and_then(|_| Observers::new(self));
        self.look_for_observers();
        self.lease.is_some()
    }

    fn initial_attr(kind: QpType, pd: &Pd) -> QpAttr {
        let path_mtu = QpAttr::mtu_code(pd.adapter().info.active_mtu());
        let mut attr = QpAttr { path_mtu, ..QpAttr::default() };
        // An RU QP works without ever being given these.
        if kind == QpType::Ru {
            (attr.port_num, attr.access) =
                (PORT as u8, Access::REMOTE_READ | Access::REMOTE_CHANGE);
        }
        attr
    }

    #[inline]
    pub fn state(&self) -> QpState {
        self.attr.state
    }

    #[inline(always)]
    pub fn has_failed(&self) -> bool {
        self.state() == QpState::Error
    }

    #[inline]
    pub fn count(&self, counter: Counter) {
        self.pd.adapter().counters.increment(counter);
    }

    /// Counts the packets that a descriptor stands for, beyond the one that its link has counted.
    #[inline]
    pub fn count_run(&self, counter: Counter, packets: u32) {
        if packets > 1 {
            self.pd.adapter().counters.add(counter, u64::from(packets) - 1);
        }
    }

    /// What the loans of this QP stand on. This may allocate.
    pub(super) fn loan_guard(&self) -> &Guard {
        self.loan_guard.get_or_init(|| Box::new(Guard::unique()))
    }

    /// Must come before the program learns that a request has ended which its peer may yet pull.
    pub fn recall_loans(&self) {
        self.loan_guard.get().inspect(|guard| guard.recall());
    }

    /// Checks an `ibv_modify_qp` and returns what `apply` needs. Nothing changes yet.
    pub fn plan(&self, new: &QpAttr, mask: AttrMask) -> Result<(QpAttr, Option<AddressVector>)> {
        let (from, mask) = (self.state(), mask.applicable_to(self.kind));
        let to = if mask.contains(AttrMask::STATE) { new.state } else { from };
        if mask.contains(AttrMask::CUR_STATE) {
            let assumed = new.cur_state;
            ensure!(assumed == from, EINVAL, "cur_qp_state is {assumed:?}, but it is in {from:?}");
        }
        match self.kind {
            QpType::Ru => ru::check_transition(from, to, mask)?,
            kind => qp_attr::check_transition(kind, from, to, mask)?,
        }
        if self.attr.sq_draining && !matches!(to, QpState::Reset | QpState::Error | QpState::Rts) {
            bail!(EINVAL, "its send queue is still draining");
        }
        let adapter = self.pd.adapter();
        let mut attr = QpAttr { state: to, ..self.attr.updated(new, mask, adapter)? };
        let is_refused = self.kind == QpType::Ru && attr.pkey_index != 0;
        ensure!(
            !is_refused,
            EOPNOTSUPP,
            "RU has jobs in place of partitions; pkey_index must be 0"
        );
        if (from, to) == (QpState::Rts, QpState::Sqd) {
            // Each drain asks for its own event.
            attr.en_sqd_async_notify &= mask.contains(AttrMask::EN_SQD_ASYNC_NOTIFY);
        }
        let mut peer = self.peer;
        if mask.contains(AttrMask::AV) {
            let vector = new.ah.resolve(adapter)?;
            ensure!(!vector.dst.is_multicast(), EINVAL, "only UD can send to {}", vector.dst);
            peer = Some(vector);
        }
        Ok((attr, peer))
    }

    pub fn apply(&mut self, (attr, peer): (QpAttr, Option<AddressVector>)) {
        check::portable::check_change(self, &attr);
        let from = self.state();
        (self.attr, self.peer) = (attr, peer);
        self.attr.sq_draining = (from, attr.state) == (QpState::Rts, QpState::Sqd);
        match attr.state {
            QpState::Reset => self.reset(),
            QpState::Error => {
                self.recall_loans();
                self.flushing |= from != QpState::Error;
            }
            _ => {}
        }
    }

    fn reset(&mut self) {
        self.recall_loans();
        (self.attr, self.peer, self.flushing) =
            (Self::initial_attr(self.kind, &self.pd), None, false);
        self.receives.clear();
        self.publish_messages();
        self.observers.iter().for_each(|observers| observers.on_queues_cleared(self));
        self.discard_reports();
        if self.lease.is_some() {
            self.send_cq.forget(self.number);
            self.recv_cq.forget(self.number);
        }
    }

    /// Moves to the error state. The transport then ends what it has begun, flushes its sends
    /// and calls `finish_flush`.
    pub fn enter_error(&mut self) {
        self.recall_loans();
        self.flushing |= self.state() != QpState::Error;
        (self.attr.state, self.attr.sq_draining) = (QpState::Error, false);
    }

    /// Flushes the posted receives, once for each entry into the error state.
    pub fn finish_flush(&mut self) {
        if std::mem::take(&mut self.flushing) {
            while let Some(wqe) = self.receives.take(&mut self.taken_list) {
                self.fail_receive(wqe.wr_id, Status::Flushed);
            }
            if self.srq.is_some() {
                self.raise(Event::LastWqeReached);
            }
        }
    }

    /// Called when the last request begun before SQD has completed.
    pub fn finish_drain(&mut self) {
        if std::mem::take(&mut self.attr.sq_draining) && self.attr.en_sqd_async_notify {
            self.raise(Event::SqDrained);
        }
    }

    /// Whether it is a send or a write that is sure to pass `check_send`, on any type but UD.
    #[inline(always)]
    pub(super) fn is_plain_send(&self, wr: &SendWr) -> bool {
        let is_plain = match wr.operation {
            Operation::Send { immediate: None } => true,
            Operation::Write { remote, immediate: None } => {
                self.kind == QpType::Ru || remote.key >> 32 == 0
            }
            _ => false,
        };
        is_plain && self.state() == QpState::Rts && SendFlags::all().contains(wr.flags)
    }

    /// The checks of `ibv_post_send` that do not depend on the queue.
    #[inline]
    pub fn check_send(&self, &SendWr { flags, ref operation, .. }: &SendWr) -> Result<()> {
        let (number, kind, state) = (self.number, self.kind, self.state());
        let ready = !matches!(state, QpState::Reset | QpState::Init | QpState::Rtr);
        ensure!(ready, EINVAL, "QP {number:#x} is in {state:?}; it sends from Rts on");
        let unknown = flags.bits() & !SendFlags::all().bits();
        ensure!(unknown == 0, EINVAL, "send_flags {unknown:#x} are not supported");
        if !operation.is_valid_on(kind) {
            let opcode = operation.completion_opcode();
            let errno = if kind == QpType::Ru { libc::EOPNOTSUPP } else { libc::EINVAL };
            let reason = format_args!("QP {number:#x} is {kind:?}, which has no such {opcode:?}");
            return Err(crate::host::Error::new(errno, reason));
        }
        if let Some(feature) = operation.feature() {
            self.pd.adapter().require(feature)?;
        }
        if let Some(Remote { key, .. }) = operation.remote() {
            let fits = kind == QpType::Ru || keys::narrow(key).is_some();
            ensure!(fits, EINVAL, "rkey {key:#x} does not fit the 32 bits of {kind:?}");
        }
        Ok(())
    }

    /// Returns false if it takes more than a place in the queue, and so `post_receive`.
    #[inline(always)]
    pub fn try_post_receive(&mut self, wr_id: u64, sge: Sge) -> bool {
        // With an SRQ its own queue has no room.
        !matches!(self.state(), QpState::Reset | QpState::Error)
            && self.receives.try_post(wr_id, sge)
    }

    pub fn post_receive(&mut self, wr_id: u64, sges: &[Sge]) -> Result<()> {
        let number = self.number;
        ensure!(!self.kind.is_xrc(), EINVAL, "QP {number:#x} is XRC, which has no receive queue");
        ensure!(self.srq.is_none(), EINVAL, "QP {number:#x} takes its receives from an SRQ");
        let is_reset = self.state() == QpState::Reset;
        ensure!(!is_reset, EINVAL, "QP {number:#x} is in Reset; move it to Init");
        let mut post = |stack| self.receives.post(wr_id, sges, stack);
        match &self.observers {
            Some(observers) => observers.receives.borrow_mut().post(wr_id, sges, post)?,
            None => post(Stack::UNKNOWN)?,
        }
        if self.state() == QpState::Error {
            self.receives.clear();
            self.fail_receive(wr_id, Status::Flushed);
        }
        Ok(())
    }

    /// Takes the next posted receive, if there is one.
    #[inline(always)]
    pub(super) fn take_receive(&mut self) -> Option<RecvWqe> {
        match &self.srq {
            Some(srq) => srq.take(&mut self.taken_list),
            None => self.receives.take(&mut self.taken_list),
        }
    }

    /// If the next posted receive has the last one's key and no fault, fills it and gives its `wr_id`.
    #[inline(always)]
    pub(super) fn fill_receive(&mut self, data: Source<'_>) -> Option<u64> {
        match &self.srq {
            Some(srq) => srq.fill_next(&self.last_keys.receive, data),
            None => self.receives.fill_next(&self.last_keys.receive, data),
        }
    }

    pub(super) fn put_back_receive(&mut self, wqe: RecvWqe, list: &[Sge]) {
        match &self.srq {
            Some(srq) => srq.put_back(wqe, list),
            None => self.receives.put_back(wqe, list),
        }
    }

    pub fn has_receive(&self) -> bool {
        self.srq.as_ref().map_or(self.receives.len() > 0, |srq| !srq.is_empty())
    }

    /// How many receives wait in its own queue; `None` if it has none.
    pub fn posted_receives(&self) -> Option<u64> {
        (self.srq.is_none() && !self.kind.is_xrc()).then(|| self.receives.len() as u64)
    }

    /// The domain of the keys in its receives.
    #[inline]
    pub(super) fn receive_pd(&self) -> &Arc<Pd> {
        self.srq.as_ref().map_or(&self.pd, |srq| srq.pd())
    }

    #[inline]
    pub fn is_signaled(&self, wqe: &SendWqe) -> bool {
        self.signal_all || wqe.wr.flags.contains(SendFlags::SIGNALED)
    }

    /// Reports a send if it is signaled or failed; returns the completion's number in the CQ. `request`
    /// gives the request's in its queue.
    #[inline(always)]
    pub(super) fn complete_send(
        &mut self,
        (request, wqe): (impl FnOnce() -> u64, &SendWqe),
        status: Status,
        job_id: u32,
    ) -> Option<u64> {
        self.on_send_ended(request, wqe, status);
        if status == Status::Success && !self.is_signaled(wqe) {
            return None;
        }
        let completion = Completion { status, job_id, qp_num: self.number, ..wqe.completion() };
        let number = self.send_cq.push(&completion, false);
        self.after_push(status, number)
    }

    #[inline(always)]
    pub(super) fn complete_receive(&mut self, completion: Completion, solicited: bool) {
        let completion = Completion { qp_num: self.number, ..completion };
        if let Some(observers) = &self.observers {
            observers.on_receive_ended(self, &{ completion });
        }
        self.report(Report::Receive { completion, solicited });
    }

    pub(super) fn fail_receive(&mut self, wr_id: u64, status: Status) {
        let (opcode, job_id) = (CompletionOpcode::Receive, self.srq_tag);
        if status == Status::Flushed {
            self.observers.iter().for_each(|observers| observers.on_receive_flushed());
        }
        self.complete_receive(
            Completion { wr_id, status, opcode, job_id, ..Completion::default() },
            false,
        );
    }

    #[inline(always)]
    fn after_push(&mut self, status: Status, number: Option<u64>) -> Option<u64> {
        if status != Status::Success || number.is_none() {
            self.after_failure(status, number.is_none());
        }
        number
    }

    #[cold]
    fn after_failure(&mut self, status: Status, has_overrun: bool) {
        if !matches!(status, Status::Success | Status::Flushed) {
            self.count(Counter::ErrorCompletions);
        }
        if has_overrun && self.state() != QpState::Error {
            self.enter_error();
            self.raise(Event::QpFatal);
        }
    }

    /// Says why a request is about to complete with an error.
    #[cold]
    pub fn explain(&self, wr_id: u64, status: Status, reason: fmt::Arguments<'_>) {
        warning!("QP {:#x}: wr_id {wr_id:#x} ends with {status}: {reason}", self.number);
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        self.reset();
    }
}
