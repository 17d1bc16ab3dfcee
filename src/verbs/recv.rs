//! Receive queues, a QP's own or shared.

use super::adapter::{Pd, Resource, Ticket};
use super::types::{Event, Notify, Sge};
use crate::host::sync::SpinLock;
use crate::host::{Result, ensure, error};
use std::collections::VecDeque;
use std::sync::Arc;

/// A receive that has left its queue. Reusing one avoids an allocation per message.
#[derive(Clone, Debug, Default)]
pub struct RecvWqe {
    pub wr_id: u64,
    pub sges: Vec<Sge>,
    pub capacity: u64,
}

#[derive(Debug)]
pub(super) struct RecvQueue {
    /// Each request's id and how many of `sges` are its own.
    requests: VecDeque<(u64, u8)>,
    sges: VecDeque<Sge>,
    max_wr: u32,
    max_sge: u32,
}

impl RecvQueue {
    pub fn new(max_wr: u32, max_sge: u32) -> Result<Self> {
        let (mut requests, mut sges) = (VecDeque::new(), VecDeque::new());
        requests
            .try_reserve_exact(max_wr as usize)
            .and_then(|()| sges.try_reserve_exact(max_wr as usize * max_sge as usize))
            .map_err(|_| error!(ENOMEM, "no memory for {max_wr} receives"))?;
        Ok(Self { requests, sges, max_wr, max_sge })
    }

    pub fn len(&self) -> usize {
        self.requests.len()
    }

    #[inline]
    pub fn post(&mut self, wr_id: u64, sges: &[Sge]) -> Result<()> {
        let (count, max_sge, max_wr) = (sges.len(), self.max_sge, self.max_wr);
        ensure!(count <= max_sge as usize, EINVAL, "num_sge is {count}; the queue takes {max_sge}");
        ensure!(
            self.len() < max_wr as usize,
            ENOMEM,
            "the receive queue is full (max_wr is {max_wr})"
        );
        self.requests.push_back((wr_id, count as u8));
        sges.iter().for_each(|&sge| self.sges.push_back(sge));
        Ok(())
    }

    #[inline]
    pub fn take(&mut self, into: &mut RecvWqe) -> bool {
        let Some((wr_id, count)) = self.requests.pop_front() else { return false };
        into.sges.clear();
        for _ in 0..count {
            into.sges.extend(self.sges.pop_front());
        }
        (into.wr_id, into.capacity) = (wr_id, Sge::total(&into.sges));
        true
    }

    /// Undoes a `take`.
    pub fn put_back(&mut self, wqe: &RecvWqe) {
        self.requests.push_front((wqe.wr_id, wqe.sges.len() as u8));
        wqe.sges.iter().rev().for_each(|&sge| self.sges.push_front(sge));
    }

    pub fn clear(&mut self) {
        self.requests.clear();
        self.sges.clear();
    }
}

/// `struct ibv_srq_attr`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SrqAttr {
    pub max_wr: u32,
    pub max_sge: u32,
    pub limit: u32,
}

struct Shared {
    queue: RecvQueue,
    /// Zero while not armed.
    limit: u32,
}

pub struct Srq {
    shared: SpinLock<Shared>,
    pd: Arc<Pd>,
    notify: Notify,
    _ticket: Ticket,
}

impl Srq {
    pub fn new(pd: &Arc<Pd>, max_wr: u32, max_sge: u32, notify: Notify) -> Result<Arc<Self>> {
        let limit = pd.adapter().limits.max_sge;
        ensure!(max_sge <= limit, EINVAL, "max_sge is {max_sge}; max_srq_sge is {limit}");
        let queue = Self::allocate(pd, max_wr, max_sge.max(1))?;
        let ticket = pd.adapter().take(Resource::Srq, 1)?;
        let shared = SpinLock::new(Shared { queue, limit: 0 });
        Ok(Arc::new(Self { shared, pd: pd.clone(), notify, _ticket: ticket }))
    }

    fn allocate(pd: &Pd, max_wr: u32, max_sge: u32) -> Result<RecvQueue> {
        let limit = pd.adapter().limits.max_srq_wr;
        ensure!((1..=limit).contains(&max_wr), EINVAL, "max_wr is {max_wr}; max_srq_wr is {limit}");
        RecvQueue::new(max_wr, max_sge)
    }

    pub fn pd(&self) -> &Arc<Pd> {
        &self.pd
    }

    pub fn query(&self) -> SrqAttr {
        let Shared { queue, limit } = &*self.shared.lock();
        SrqAttr { max_wr: queue.max_wr, max_sge: queue.max_sge, limit: *limit }
    }

    /// Resizes it, arms its limit, or both. A failure changes nothing.
    pub fn modify(&self, max_wr: Option<u32>, limit: Option<u32>) -> Result<()> {
        let max_sge = self.query().max_sge;
        let mut larger = max_wr.map(|size| Self::allocate(&self.pd, size, max_sge)).transpose()?;
        let mut shared = self.shared.lock();
        let (size, posted) = (max_wr.unwrap_or(shared.queue.max_wr), shared.queue.len());
        let limit = limit.unwrap_or(shared.limit);
        ensure!(limit <= size, EINVAL, "srq_limit is {limit}, above max_wr, {size}");
        ensure!(posted <= size as usize, EINVAL, "{posted} posted receives do not fit {size}");
        if let Some(queue) = &mut larger {
            queue.requests.append(&mut shared.queue.requests);
            queue.sges.append(&mut shared.queue.sges);
            std::mem::swap(queue, &mut shared.queue);
        }
        shared.limit = limit;
        Ok(())
    }

    #[inline]
    pub fn post(&self, wr_id: u64, sges: &[Sge]) -> Result<()> {
        self.shared.lock().queue.post(wr_id, sges)
    }

    pub(super) fn put_back(&self, wqe: &RecvWqe) {
        self.shared.lock().queue.put_back(wqe);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.shared.lock().queue.len() == 0
    }

    #[inline]
    pub(super) fn take(&self, into: &mut RecvWqe) -> bool {
        let mut shared = self.shared.lock();
        let taken = shared.queue.take(into);
        if taken && shared.queue.len() < shared.limit as usize {
            shared.limit = 0;
            drop(shared);
            (self.notify)(Event::SrqLimitReached);
        }
        taken
    }
}
