//! What queue pairs of every type have: attributes, a state, receives and completions.

use super::adapter::{NumberLease, PORT, Pd, Resource, Ticket};
use super::address::AddressVector;
use super::cq::{Completion, CompletionOpcode, Cq, Status};
use super::qp_attr::{self, AttrMask, QpAttr};
use super::recv::{RecvQueue, RecvWqe, Srq};
use super::send::{Remote, SendFlags, SendWqe, SendWr};
use super::types::{Access, Event, Notify, QpState, QpType, Sge};
use super::{keys, ru};
use crate::host::counters::Counter;
use crate::host::log::warning;
use crate::host::settings::Limits;
use crate::host::{Result, bail, ensure, error};
use crate::wire::ip::Protocol;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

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
    fn granted(mut self, limits: &Limits, has_srq: bool) -> Result<Self> {
        if has_srq {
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
    pub notify: Notify,
}

/// What the program is told of a peer's request.
enum Report {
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
    pub attr: QpAttr,
    /// The peer of a connected QP, from RTR on.
    pub peer: Option<AddressVector>,
    receives: RecvQueue,
    /// Receives that have ended, whose storage serves the next.
    spare_receives: Vec<RecvWqe>,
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
        let QpInit { kind, pd, send_cq, recv_cq, srq, caps, signal_all, notify } = init;
        let adapter = pd.adapter();
        let mut others = [&send_cq, &recv_cq].map(|cq| cq.adapter()).to_vec();
        others.extend(srq.as_ref().map(|srq| srq.pd().adapter()));
        let one_device = others.iter().all(|other| Arc::ptr_eq(other, adapter));
        ensure!(one_device, EINVAL, "a CQ or the SRQ is of another device than the PD");
        let caps = caps.granted(&adapter.limits, srq.is_some())?;
        Ok(Self {
            attr: Self::initial_attr(kind, &pd),
            receives: RecvQueue::new(caps.max_recv_wr, caps.max_recv_sge)?,
            _ticket: adapter.take(Resource::Qp, 1)?,
            peer: None,
            flushing: false,
            holding_for: None,
            held: Vec::new(),
            waiting: Vec::new(),
            spare_receives: Vec::new(),
            lease: None,
            number: 0,
            kind,
            pd,
            send_cq,
            recv_cq,
            srq,
            caps,
            signal_all,
            notify,
        })
    }

    /// Returns false if a QP of any type has that number in this process.
    pub fn take_number(&mut self, number: u32) -> bool {
        (self.number, self.lease) = (number, self.pd.adapter().lease_qp_number(number));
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

    #[inline]
    pub fn count(&self, counter: Counter) {
        self.pd.adapter().counters.increment(counter);
    }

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
    #[inline]
    pub fn release_reports(&mut self) {
        self.holding_for = None;
        self.release(|_| true);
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

    #[inline]
    fn release(&mut self, mut may_go: impl FnMut(Origin) -> bool) {
        if !self.held.is_empty() {
            let mut held = std::mem::take(&mut self.held);
            for (_, report) in held.extract_if(.., |&mut (origin, _)| may_go(origin)) {
                self.report(report);
            }
            if held.is_empty() {
                self.recv_cq.holders.fetch_sub(1, Release); // pairs with `expects_completion`
            }
            self.held = held;
        }
    }

    #[inline]
    fn report(&mut self, report: Report) {
        if let Some(origin) = self.holding_for {
            if self.held.is_empty() {
                self.recv_cq.holders.fetch_add(1, Release);
            }
            return self.held.push((origin, report));
        }
        match report {
            Report::Event(event) => (self.notify)(event),
            Report::Receive { completion, solicited } => {
                let number = self.recv_cq.push(completion, solicited);
                self.after_push(completion.status, number);
            }
        }
    }

    /// Checks an `ibv_modify_qp` and returns what `apply` needs. Nothing changes yet.
    pub fn plan(&self, new: &QpAttr, mask: AttrMask) -> Result<(QpAttr, Option<AddressVector>)> {
        let from = self.state();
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
        if (from, to) == (QpState::Rts, QpState::Sqd) {
            // Each drain asks for its own event.
            attr.en_sqd_async_notify &= mask.contains(AttrMask::EN_SQD_ASYNC_NOTIFY);
        }
        let mut peer = self.peer;
        if mask.contains(AttrMask::AV) {
            let (vector, index) = (new.ah.resolve(adapter)?, new.ah.sgid_index);
            ensure!(vector.protocol == Protocol::Roce, EINVAL, "GID {index} is for RU, not RoCE");
            ensure!(!vector.dst.is_multicast(), EINVAL, "only UD can send to {}", vector.dst);
            peer = Some(vector);
        }
        Ok((attr, peer))
    }

    pub fn apply(&mut self, (attr, peer): (QpAttr, Option<AddressVector>)) {
        let from = self.state();
        (self.attr, self.peer) = (attr, peer);
        self.attr.sq_draining = (from, attr.state) == (QpState::Rts, QpState::Sqd);
        match attr.state {
            QpState::Reset => self.reset(),
            QpState::Error => self.flushing |= from != QpState::Error,
            _ => {}
        }
    }

    fn reset(&mut self) {
        (self.attr, self.peer, self.flushing) =
            (Self::initial_attr(self.kind, &self.pd), None, false);
        self.receives.clear();
        if !std::mem::take(&mut self.held).is_empty() {
            self.recv_cq.holders.fetch_sub(1, Release);
        }
        if self.lease.is_some() {
            self.send_cq.forget(self.number);
            self.recv_cq.forget(self.number);
        }
    }

    /// Moves to the error state. The transport then ends what it has begun, flushes its sends
    /// and calls `finish_flush`.
    pub fn enter_error(&mut self) {
        self.flushing |= self.state() != QpState::Error;
        (self.attr.state, self.attr.sq_draining) = (QpState::Error, false);
    }

    /// Flushes the posted receives, once for each entry into the error state.
    pub fn finish_flush(&mut self) {
        if std::mem::take(&mut self.flushing) {
            let mut wqe = RecvWqe::default();
            while self.receives.take(&mut wqe) {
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

    /// The checks of `ibv_post_send` that do not depend on the queue.
    #[inline]
    pub fn check_send(&self, wr: &SendWr) -> Result<()> {
        let (number, kind, state) = (self.number, self.kind, self.state());
        let ready = !matches!(state, QpState::Reset | QpState::Init | QpState::Rtr);
        ensure!(ready, EINVAL, "QP {number:#x} is in {state:?}; it sends from Rts on");
        let unknown = wr.flags.bits() & !SendFlags::all().bits();
        ensure!(unknown == 0, EINVAL, "send_flags {unknown:#x} are not supported");
        if !wr.operation.is_valid_on(kind) {
            let opcode = wr.operation.completion_opcode();
            let errno = if kind == QpType::Ru { libc::EOPNOTSUPP } else { libc::EINVAL };
            let reason = format_args!("QP {number:#x} is {kind:?}, which has no such {opcode:?}");
            return Err(crate::host::Error::new(errno, reason));
        }
        if let Some(Remote { key, .. }) = wr.operation.remote() {
            let fits = kind == QpType::Ru || keys::narrow(key).is_some();
            ensure!(fits, EINVAL, "rkey {key:#x} does not fit the 32 bits of {kind:?}");
        }
        Ok(())
    }

    #[inline]
    pub fn post_receive(&mut self, wr_id: u64, sges: &[Sge]) -> Result<()> {
        let number = self.number;
        ensure!(self.srq.is_none(), EINVAL, "QP {number:#x} takes its receives from an SRQ");
        ensure!(
            self.state() != QpState::Reset,
            EINVAL,
            "QP {number:#x} is in Reset; move it to Init"
        );
        self.receives.post(wr_id, sges)?;
        if self.state() == QpState::Error {
            self.receives.clear();
            self.fail_receive(wr_id, Status::Flushed);
        }
        Ok(())
    }

    /// Takes the next posted receive, if there is one.
    #[inline]
    pub(super) fn take_receive(&mut self) -> Option<RecvWqe> {
        let mut wqe = self.spare_receives.pop().unwrap_or_default();
        let is_taken = match &self.srq {
            Some(srq) => srq.take(&mut wqe),
            None => self.receives.take(&mut wqe),
        };
        if !is_taken {
            self.spare_receives.push(wqe);
            return None;
        }
        Some(wqe)
    }

    /// Returns its `wr_id`.
    #[inline]
    pub(super) fn end_receive(&mut self, wqe: RecvWqe) -> u64 {
        let wr_id = wqe.wr_id;
        self.spare_receives.push(wqe);
        wr_id
    }

    pub(super) fn put_back_receive(&mut self, wqe: RecvWqe) {
        match &self.srq {
            Some(srq) => srq.put_back(&wqe),
            None => self.receives.put_back(&wqe),
        }
        self.spare_receives.push(wqe);
    }

    pub fn has_receive(&self) -> bool {
        self.srq.as_ref().map_or(self.receives.len() > 0, |srq| !srq.is_empty())
    }

    /// How many receives wait in its own queue; `None` if it uses an SRQ.
    pub fn posted_receives(&self) -> Option<u64> {
        self.srq.is_none().then(|| self.receives.len() as u64)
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

    /// Reports a send if it is signaled or failed; returns the completion's number in the CQ.
    #[inline]
    pub(super) fn complete_send(
        &mut self,
        wqe: &SendWqe,
        status: Status,
        job_id: u32,
    ) -> Option<u64> {
        if status == Status::Success && !self.is_signaled(wqe) {
            return None;
        }
        let completion = Completion { status, job_id, qp_num: self.number, ..wqe.completion() };
        let number = self.send_cq.push(completion, false);
        self.after_push(status, number)
    }

    #[inline]
    pub(super) fn complete_receive(&mut self, completion: Completion, solicited: bool) {
        let completion = Completion { qp_num: self.number, ..completion };
        self.report(Report::Receive { completion, solicited });
    }

    pub(super) fn fail_receive(&mut self, wr_id: u64, status: Status) {
        let opcode = CompletionOpcode::Receive;
        self.complete_receive(Completion { wr_id, status, opcode, ..Completion::default() }, false);
    }

    #[inline]
    fn after_push(&mut self, status: Status, number: Option<u64>) -> Option<u64> {
        if !matches!(status, Status::Success | Status::Flushed) {
            self.count(Counter::ErrorCompletions);
        }
        if number.is_none() && self.state() != QpState::Error {
            self.raise(Event::QpFatal);
            self.enter_error();
        }
        number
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
