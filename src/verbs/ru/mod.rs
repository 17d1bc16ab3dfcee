//! RU queue pairs: reliable, unconnected, and unordered unless their semantics say otherwise.

mod number;
mod semantics;
mod send_pool;

pub(super) use number::PidHold;
pub use number::{RuNumber, pid_claim};
pub use semantics::{Order, Semantics, SemanticsMask, Usage};
pub use send_pool::SendPool;

use super::exec::{self, WrError};
use super::{AttrMask, Data, JobKey, Mr, Operation, Qp, QpAttr, QpInit, QpState, RuPeer};
use super::{RequestFault, SendWqe, SendWr, Sge, Status, Target};
use crate::host::shared_job::Watch;
use crate::host::{Result, bail, ensure};
use crate::wire::Slot;
use rustc_hash::FxHashSet;
use std::sync::Arc;

/// What `ibv_create_qp_ex` takes for RU alone.
#[derive(Debug, Default)]
pub struct RuInit {
    /// `source_qpn`
    pub number: Option<u32>,
    pub job_key: Option<Arc<JobKey>>,
    pub src_id: u32,
    pub semantics: Semantics,
    pub attr: QpAttr,
    pub attr_mask: AttrMask,
}

/// How a request names its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuAddress {
    Handle(RuPeer),
    /// In the table of the request's job.
    Index(u32),
}

/// Where a posted request goes.
#[derive(Clone, Copy, Debug)]
pub struct Destination {
    pub peer: RuPeer,
    pub job_id: u32,
    /// See [`RequestFault::Lose`].
    pub is_lost: bool,
}

/// How the last request that could leave has named its peer.
struct LastRoute {
    address: RuAddress,
    jkey: u32,
    /// The adapter's count, before it was looked up.
    route_changes: u64,
    /// If it was an index.
    entry: Option<Watch>,
}

/// Checks that `mask` suits an RU QP's change of state.
pub(super) fn check_transition(from: QpState, to: QpState, mask: AttrMask) -> Result<()> {
    use {AttrMask as M, QpState::*};
    ensure!(mask.contains(M::STATE), EINVAL, "each change of an RU QP needs IBV_QP_STATE");
    let extra = mask - (M::STATE | M::PKEY_INDEX | M::PORT | M::ACCESS_FLAGS | M::PATH_MTU);
    ensure!(extra.is_empty(), EINVAL, "an RU QP does not take {extra}");
    match (from, to) {
        (_, Init | Rtr | Sqd | Sqe) => bail!(EOPNOTSUPP, "an RU QP has no state {to:?}"),
        (Error, Rts) => bail!(EINVAL, "the way from Error to Rts is through Reset"),
        (_, Reset | Rts | Error) => Ok(()),
    }
}

pub struct RuQp {
    pub qp: Qp,
    pub sends: SendPool,
    pub src_id: u32,
    pub semantics: Semantics,
    /// Of the key that it was created with.
    pub job_id: Option<u32>,
    last_route: Option<LastRoute>,
    /// The keys of the regions that are attached to it.
    attached: FxHashSet<u32>,
    job_key: Option<Arc<JobKey>>,
}

impl RuQp {
    /// Makes a QP in RTS. `slot` is this process's.
    pub fn new(init: QpInit, ru: RuInit, slot: Slot) -> Result<Self> {
        let job_id = ru.job_key.as_ref().map(|key| key.job_id_in(&init.pd)).transpose()?;
        let semantics = ru.semantics.granted(init.pd.adapter())?;
        let state = ru.attr.state;
        let other_state = ru.attr_mask.contains(AttrMask::STATE) && state != QpState::Rts;
        ensure!(!other_state, EINVAL, "qp_state is {state:?}, but an RU QP starts in Rts");

        let mut qp = Qp::new(init)?;
        let attr = QpAttr { state: QpState::Rts, ..ru.attr };
        qp.apply(qp.plan(&attr, ru.attr_mask | AttrMask::STATE)?);
        let sends = SendPool::new(&qp)?;
        // Last, because the PD keeps its PIDonFEP.
        number::assign(&mut qp, ru.number, job_id.is_some(), slot)?;
        qp.observers.iter_mut().for_each(|observers| observers.set_semantics(&semantics));
        let RuInit { src_id, job_key, .. } = ru;
        Ok(Self {
            qp,
            sends,
            src_id,
            semantics,
            job_id,
            last_route: None,
            attached: FxHashSet::default(),
            job_key,
        })
    }

    pub fn number(&self) -> RuNumber {
        RuNumber::of(&self.qp)
    }

    /// The key that it was created with.
    pub fn jkey(&self) -> Option<u32> {
        self.job_key.as_ref().map(|key| key.value())
    }

    /// The largest payload of its packets.
    #[inline]
    pub fn mtu(&self) -> u32 {
        self.qp.attr.mtu().min(self.semantics.max_pdu)
    }

    /// Stages a request for the transport.
    #[inline]
    pub fn post_send(&mut self, wr: &SendWr, data: Data<'_>) -> Result<()> {
        self.qp.check_send(wr)?;
        let is_addressed = matches!(wr.target, Target::Job { .. });
        ensure!(is_addressed, EINVAL, "a request on an RU QP needs a peer and a job key");
        if let Operation::Send { immediate: Some(value) }
        | Operation::Write { immediate: Some(value), .. } = wr.operation
        {
            let fits = self.semantics.imm_data_size == 64 || value >> 32 == 0;
            ensure!(fits, EINVAL, "immediate {value:#x} is wider than the QP's imm_data_size, 32");
        }
        self.sends.post(&self.qp, wr, data)
    }

    /// The same for a plain send or write. After false, `post_send` has to decide.
    #[inline(always)]
    pub fn try_post_send(&mut self, wr: &SendWr, sge: Sge) -> bool {
        self.qp.is_plain_send(wr)
            && matches!(wr.target, Target::Job { .. })
            && self.sends.try_post(&self.qp, wr, sge)
    }

    /// Has the `nth` request from now meet a fault.
    pub fn add_fault(&mut self, nth: u64, fault: RequestFault) {
        self.qp.faults.insert(self.sends.posted(), nth, fault);
        self.last_route = None;
    }

    /// Whether a staged request goes where the last did for which `route` has given a destination.
    #[inline(always)]
    pub fn has_same_route(&self, wqe: &SendWqe) -> bool {
        let (Some(last), Target::Job { address, jkey }) = (&self.last_route, &wqe.wr.target) else {
            return false;
        };
        let is_same = match (&last.address, address, &last.entry) {
            (RuAddress::Index(last), RuAddress::Index(index), Some(entry)) => {
                last == index && entry.is_unchanged()
            }
            (RuAddress::Handle(last), RuAddress::Handle(peer), _) => last == peer,
            _ => false,
        };
        is_same && last.jkey == *jkey && last.route_changes == self.qp.pd.adapter().route_changes()
    }

    /// Whether `route` would give for a staged request what it gave last.
    #[inline]
    pub fn may_follow_last(&self, entry: u32) -> bool {
        let (wqe, payload) = (self.sends.wqe(entry), self.sends.payload(entry));
        !self.qp.has_failed()
            && self.has_same_route(wqe)
            && exec::begin_request(&self.qp, wqe, payload, self.mtu()).is_ok()
    }

    /// Checks a staged request and finds its peer. A request that cannot leave is completed.
    pub fn route(&mut self, entry: u32) -> Option<Destination> {
        let mut job_id = self.job_id.unwrap_or(0);
        let status = if self.qp.state() == QpState::Error {
            Status::Flushed
        } else {
            match self.check_request(entry, &mut job_id) {
                Ok(destination) => return Some(destination),
                Err(error) => {
                    self.qp.announce_error(self.sends.wqe(entry).wr.wr_id, &error);
                    if self.qp.has_failed() {
                        return None; // the flush ends it after the earlier requests
                    }
                    error.status
                }
            }
        };
        self.sends.complete(&mut self.qp, entry, status, job_id);
        None
    }

    fn check_request(&mut self, entry: u32, job_id: &mut u32) -> Result<Destination, WrError> {
        let route_changes = self.qp.pd.adapter().route_changes();
        let (wqe, keys) = (self.sends.wqe(entry), self.qp.pd.keys());
        let Target::Job { address, jkey } = wqe.wr.target else {
            unreachable!("post_send takes no other target")
        };
        let job = keys.jobs.get(&jkey).ok_or_else(|| {
            let reason = format_args!("jkey {jkey:#x} is not a job key of the QP's PD");
            WrError::new(Status::LocalAccess, reason)
        })?;
        *job_id = job.id();
        let found = match address {
            RuAddress::Handle(peer) => Ok((peer, None)),
            RuAddress::Index(index) => job
                .watch(index)
                .and_then(|(peer, watch)| Ok((peer.resolve(self.qp.pd.adapter())?, watch))),
        };
        drop(keys);
        let (peer, watch) =
            found.map_err(|reason| WrError::new(Status::LocalQpOperation, reason))?;
        let is_lost = self.qp.meet_fault(self.sends.number(entry))?;
        exec::begin_request(&self.qp, wqe, self.sends.payload(entry), self.mtu())?;
        let route = LastRoute { address, jkey, route_changes, entry: watch };
        self.last_route = self.qp.faults.is_empty().then_some(route);
        Ok(Destination { peer, job_id: *job_id, is_lost })
    }

    /// Ends or forgets its requests after a move to Error or Reset, once the transport has let go
    /// of them.
    pub fn finish_stop(&mut self) {
        if self.qp.state() == QpState::Error {
            self.sends.flush(&mut self.qp, self.job_id.unwrap_or(0));

            self.qp.finish_flush();
        } else {
            self.sends.clear();
        }
    }

    /// From now on peers reach the region through this QP alone.
    pub fn attach(&mut self, mr: &Mr) -> Result<()> {
        let key = mr.key();
        ensure!(Arc::ptr_eq(mr.pd(), &self.qp.pd), EINVAL, "MR {key:#x} is of another PD");
        let mut keys = self.qp.pd.keys_mut();
        let Some(mr_entry) = keys.by_index(key).and_then(|entry| entry.mr_entry.as_mut()) else {
            bail!(EINVAL, "MR {key:#x} has no memory to attach");
        };
        if let Some(job) = mr_entry.job.filter(|&job| Some(job) != self.job_id) {
            bail!(EINVAL, "MR {key:#x} is of job {job}, and the QP is not");
        }
        if let Some(other) = mr_entry.qp {
            bail!(EBUSY, "MR {key:#x} is attached to QP {other:#x} already");
        }
        mr_entry.qp = Some(self.qp.number);
        mr_entry.memory.recall();
        self.attached.insert(key);
        Ok(())
    }

    pub fn detach(&mut self, mr: &Mr) -> Result<()> {
        let (key, number) = (mr.key(), self.qp.number);
        let was_attached = self.qp.pd.keys_mut().detach(key, number);
        ensure!(was_attached, EINVAL, "MR {key:#x} is not attached to QP {number:#x}");
        self.attached.remove(&key);
        Ok(())
    }
}

impl Drop for RuQp {
    fn drop(&mut self) {
        for &key in &self.attached {
            self.qp.pd.keys_mut().detach(key, self.qp.number);
        }
    }
}
