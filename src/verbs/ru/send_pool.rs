//! A send queue whose requests complete in any order, so that one peer cannot hold up another.

use crate::host::{Result, error};
use crate::verbs::{Data, Payload, Qp, SendSlots, SendWqe, SendWr, Status};
use std::collections::VecDeque;

/// As on a NIC, the place of a request that gave a completion is free once that has been polled.
/// Without an order, a later completion says nothing about an unsignaled request, so its place is
/// free as soon as it ends.
#[derive(Debug)]
pub struct SendPool {
    slots: SendSlots,
    /// For each place ever used: while its request has not ended, how many were posted before it.
    pending: Vec<Option<u64>>,
    posted: u64,
    free: Vec<u32>,
    /// Posted requests that the transport has not seen.
    staged: VecDeque<u32>,
    /// Completions not yet seen to be polled: the number in the CQ, and the place.
    reported: VecDeque<(u64, u32)>,
}

impl SendPool {
    pub(super) fn new(qp: &Qp) -> Result<Self> {
        Ok(Self {
            slots: SendSlots::new(qp.caps.max_send_wr as usize, &qp.caps)?,
            pending: Vec::new(),
            posted: 0,
            free: Vec::new(),
            staged: VecDeque::new(),
            reported: VecDeque::new(),
        })
    }

    #[inline]
    pub(super) fn post(&mut self, qp: &Qp, wr: &SendWr, data: Data<'_>) -> Result<()> {
        let place = self.free_place(qp).ok_or_else(|| {
            let (depth, number) = (qp.caps.max_send_wr, qp.number);
            error!(ENOMEM, "the send queue of QP {number:#x} is full (max_send_wr is {depth})")
        })?;
        self.slots.store(place as usize, wr, data).inspect_err(|_| self.free.push(place))?;
        self.pending[place as usize] = Some(self.posted);
        self.posted += 1;
        self.staged.push_back(place);
        Ok(())
    }

    /// How many posted requests have not ended.
    pub fn outstanding(&self) -> usize {
        self.pending.iter().flatten().count()
    }

    #[inline]
    fn free_place(&mut self, qp: &Qp) -> Option<u32> {
        if let Some(&(completion, place)) = self.reported.front()
            && qp.send_cq.was_polled(completion)
        {
            self.reported.pop_front();
            return Some(place);
        }
        self.free.pop().or_else(|| {
            let unused = self.pending.len() as u32;
            (unused < qp.caps.max_send_wr).then(|| self.pending.push(None)).map(|()| unused)
        })
    }

    /// Takes back the requests that the transport has not seen.
    pub fn withdraw(&mut self) {
        for place in self.staged.drain(..) {
            self.pending[place as usize] = None;
            self.free.push(place);
        }
    }

    /// The place of the oldest request that the transport has not seen.
    #[inline]
    pub fn next_staged(&mut self) -> Option<u32> {
        self.staged.pop_front()
    }

    #[inline]
    pub fn wqe(&self, place: u32) -> &SendWqe {
        self.slots.wqe(place as usize)
    }

    #[inline]
    pub fn payload(&self, place: u32) -> Payload<'_> {
        self.slots.payload(place as usize)
    }

    #[inline]
    pub fn complete(&mut self, qp: &mut Qp, place: u32, status: Status, job_id: u32) {
        self.pending[place as usize] = None;
        match qp.complete_send(self.wqe(place), status, job_id) {
            Some(completion) => self.reported.push_back((completion, place)),
            None => self.free.push(place),
        }
    }

    /// Ends every request, in the order of posting.
    pub(super) fn flush(&mut self, qp: &mut Qp, job_id: u32) {
        self.staged.clear();
        let pending = self.pending.iter().zip(0..).filter_map(|(&age, place)| Some((age?, place)));
        let mut pending: Vec<_> = pending.collect();
        pending.sort_unstable();
        for (_, place) in pending {
            self.complete(qp, place, Status::Flushed, job_id);
        }
    }

    pub(super) fn clear(&mut self) {
        self.pending.fill(None);
        self.free = (0..self.pending.len() as u32).collect();
        self.staged.clear();
        self.reported.clear();
    }
}
