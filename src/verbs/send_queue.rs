//! A send queue whose requests complete in order.

use super::cq::Status;
use super::qp::Qp;
use super::send::{Data, Payload, SendSlots, SendWqe, SendWr};
use crate::host::{Result, bail};
use std::collections::VecDeque;

/// Requests are numbered as they are posted: `freed <= head <= tail`.
///
/// As on a NIC, an entry is free again only when its completion, or a later one of this queue,
/// has been polled. So a program that never signals overflows here as it would there.
#[derive(Debug)]
pub struct SendQueue {
    slots: SendSlots,
    mask: u64,
    freed: u64,
    head: u64,
    tail: u64,
    /// For each completion not yet seen to be polled: its number in the CQ and its request's.
    reported: VecDeque<(u64, u64)>,
}

impl SendQueue {
    pub fn new(qp: &Qp) -> Result<Self> {
        let depth = qp.caps.max_send_wr as usize;
        let entries = depth.next_power_of_two();
        Ok(Self {
            slots: SendSlots::new(entries, &qp.caps)?,
            mask: entries as u64 - 1,
            freed: 0,
            head: 0,
            tail: 0,
            reported: VecDeque::with_capacity(depth),
        })
    }

    /// The number of the oldest request that has not completed.
    #[inline]
    pub fn head(&self) -> u64 {
        self.head
    }

    /// The number that the next request gets.
    #[inline]
    pub fn tail(&self) -> u64 {
        self.tail
    }

    #[inline]
    pub fn post(&mut self, qp: &Qp, wr: &SendWr, data: Data<'_>) -> Result<()> {
        qp.check_send(wr)?;
        if self.tail - self.freed == u64::from(qp.caps.max_send_wr) {
            self.reclaim(qp)?;
        }
        self.slots.store((self.tail & self.mask) as usize, wr, data)?;
        self.tail += 1;
        Ok(())
    }

    fn reclaim(&mut self, qp: &Qp) -> Result<()> {
        let before = self.freed;
        while let Some(&(completion, request)) = self.reported.front()
            && qp.send_cq.was_polled(completion)
        {
            self.freed = request + 1;
            self.reported.pop_front();
        }
        if self.freed == before {
            bail!(
                ENOMEM,
                "the send queue of QP {:#x} is full (max_send_wr is {}); an entry is freed by \
                 polling its completion, or that of a later, signaled request",
                qp.number,
                qp.caps.max_send_wr
            );
        }
        Ok(())
    }

    /// Takes back the requests from number `tail` on, which no transport has seen.
    pub fn truncate(&mut self, tail: u64) {
        self.tail = tail;
    }

    #[inline]
    pub fn wqe(&self, number: u64) -> &SendWqe {
        self.slots.wqe((number & self.mask) as usize)
    }

    #[inline]
    pub fn payload(&self, number: u64) -> Payload<'_> {
        self.slots.payload((number & self.mask) as usize)
    }

    /// Ends the oldest request.
    #[inline]
    pub fn complete(&mut self, qp: &mut Qp, status: Status) {
        if let Some(completion) = qp.complete_send(self.wqe(self.head), status, 0) {
            self.reported.push_back((completion, self.head));
        }
        self.head += 1;
    }

    pub fn flush(&mut self, qp: &mut Qp) {
        while self.head != self.tail {
            self.complete(qp, Status::Flushed);
        }
    }

    pub fn clear(&mut self) {
        (self.freed, self.head, self.tail) = (0, 0, 0);
        self.reported.clear();
    }
}
