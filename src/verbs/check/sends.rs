//! The requests of one send queue, and when each rule looks at them.

use super::buffers::{Buffer, Buffers};
use super::fences::Fetch;
use super::landings::Landing;
use super::list::{Entry, InFlight};
use super::outstanding::{Lists, Outstanding};
use super::portable::{self, ReadDepth};
use super::send_buffers::{Content, SendBuffer};
use super::{Bytes, Posted, Queue};
use crate::host::call_stack::{Stack, StackCache};
use crate::memory::CopyRun;
use crate::verbs::{Operation, Order, Qp, QpType, Remote, SendFlags, SendWqe, Sge, Status};
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

const ALL: Range<u64> = 0..u64::MAX;

/// Requests have the numbers that their queue gives them.
pub struct SendCheck {
    outstanding: Arc<Outstanding>,
    /// Buffers that join it when it is next locked, which is once for a run of requests.
    staged: Vec<Entry<SendBuffer>>,
    buffers: Buffers,
    /// What an RU QP has asked for.
    pub order: Order,
    stacks: StackCache,
    depth: ReadDepth,
    in_flight: InFlight,
    /// The requests before these have been posted, and have a fence behind them.
    posted: u64,
    fenced: u64,
    /// Those before this have been looked at since they ended, or are followed by a signaled one.
    provided_for: u64,
    /// How many reads and atomics have been posted, in all and before the last fence.
    fetches: u64,
    fenced_fetches: u64,
    /// Whether any of them may still be outstanding.
    has_fetches: bool,
    /// The send buffers of the requests before this are no longer watched, and none from `watched_until` on is.
    released: u64,
    watched_until: u64,
    /// Reads and atomics, each with a later request whose buffer waits to be filled by it.
    awaited: BTreeSet<(u64, u64)>,
}

impl SendCheck {
    pub fn new(qp: &Qp) -> Self {
        Self {
            outstanding: Outstanding::new(&qp.pd, qp.kind != QpType::Ru),
            staged: Vec::new(),
            buffers: Buffers::new(&qp.pd),
            order: Order::empty(),
            stacks: StackCache::default(),
            depth: ReadDepth::default(),
            in_flight: InFlight::default(),
            posted: 0,
            fenced: 0,
            provided_for: 0,
            fetches: 0,
            fenced_fetches: 0,
            has_fetches: false,
            released: 0,
            watched_until: 0,
            awaited: BTreeSet::new(),
        }
    }

    pub fn post(&mut self, qp: &Qp, number: u64, wqe: &SendWqe, sges: &[Sge]) {
        let (queue, operation) = (Queue::Qp(qp.number), &wqe.wr.operation);
        let request = Posted { queue, wr_id: wqe.wr.wr_id, stack: self.stacks.here() };
        self.posted = number + 1;
        self.in_flight.add(number);
        if qp.is_signaled(wqe) {
            self.provided_for = self.posted;
        }
        if wqe.wr.flags.contains(SendFlags::FENCE) {
            (self.fenced, self.fenced_fetches) = (number, self.fetches);
            self.outstanding.progress.advance_to(number);
        }
        if self.has_fetches || operation.fetches() {
            return self.post_among_fetches(qp, (request, wqe), sges);
        }
        for sge in sges {
            if let Some(buffer) = self.buffers.find(request, sge) {
                let content = Content::of(&buffer, &self.buffers);
                self.staged.push(Entry { number, value: SendBuffer { request, buffer, content } });
                self.watched_until = self.posted;
            }
        }
    }

    #[inline(never)]
    fn post_among_fetches(&mut self, qp: &Qp, (request, wqe): (Posted, &SendWqe), sges: &[Sge]) {
        let (number, operation) = (self.posted - 1, &wqe.wr.operation);
        let may_pass =
            if self.order.follows_reads(operation) { number } else { self.fenced }..number;
        let lists = &mut *self.outstanding.lock_with(&mut self.staged);
        self.has_fetches = operation.fetches() || lists.fetched.len() > 0;
        if !may_pass.is_empty() {
            lists.check_effect(request, wqe, may_pass.clone());
        }
        if let Some(remote) = operation.remote().filter(|_| operation.fetches()) {
            self.fetches += 1;
            let first = self.add_fetch(lists, (request, wqe, remote), sges);
            if qp.kind.sends_as_rc() {
                portable::check_fetch(qp, request, operation, sges);
                let in_flight = self.fetches - self.fenced_fetches.max(first - 1);
                self.depth.on_post(qp, request, remote, in_flight);
            }
            return;
        }
        for sge in sges {
            let Some(buffer) = lists.buffers.find(request, sge) else { continue };
            if !may_pass.is_empty() {
                lists.check_source(request, buffer.bytes, may_pass.clone());
            }
            let content = content_of(lists, (number, &buffer), &self.in_flight, &mut self.awaited);
            lists.sent.push(number, SendBuffer { request, buffer, content });
            self.watched_until = self.posted;
        }
    }

    /// Returns the ordinal of the oldest read or atomic that is outstanding.
    fn add_fetch(
        &self,
        lists: &mut Lists,
        (request, wqe, remote): (Posted, &SendWqe, Remote),
        sges: &[Sge],
    ) -> u64 {
        let (number, is_read) =
            (self.posted - 1, matches!(wqe.wr.operation, Operation::Read { .. }));
        for index in 0..sges.len().max(1) {
            let buffer = sges.get(index).and_then(|sge| lists.buffers.find(request, sge));
            if let Some(buffer) = buffer.filter(|_| is_read) {
                Landing { number, request, noun: "read", buffer }.add(&self.outstanding.progress);
            }
            let buffer = buffer.unwrap_or_default();
            // Its answer comes only once the earlier requests have arrived.
            lists.release(buffer.bytes);
            let (ordinal, target, len) = (self.fetches, wqe.wr.target, wqe.len);
            lists
                .fetched
                .push(number, Fetch { ordinal, request, is_read, buffer, target, remote, len });
        }
        lists.fetched.of(ALL).next().map_or(self.fetches, |oldest| oldest.value.ordinal)
    }

    /// The batch from this request on has been given up.
    pub fn withdraw(&mut self, number: u64) {
        self.outstanding.lock_with(&mut self.staged).withdraw(number);
        self.in_flight.remove_from(number);
        // Its reads have left entries, and the next requests get their numbers.
        self.outstanding.progress.advance_to(self.posted);
        self.posted = self.posted.min(number);
        (self.fenced, self.provided_for) = (self.fenced.min(number), self.provided_for.min(number));
        (self.fenced_fetches, self.released) = (self.fetches, self.released.min(number));
    }

    /// The device has ended a request. Its completion, if any, is not yet in the CQ.
    pub fn end(&mut self, qp: &Qp, number: u64, wqe: &SendWqe, status: Status) {
        let (own, is_in_order) = (number..number + 1, self.outstanding.completes_in_order);
        let is_signaled = qp.is_signaled(wqe);
        self.in_flight.remove(number);
        if !self.awaited.is_empty() {
            self.on_filled(number);
        }
        if status != Status::Success {
            return self.fail(own, status);
        }
        if (is_signaled || !is_in_order)
            && self.staged.first().is_some_and(|it| it.number <= number)
        {
            drop(self.outstanding.lock_with(&mut self.staged));
        }
        match &qp.send_cq.check {
            Some(cq) if is_signaled => cq.expect(&qp.send_cq, &self.outstanding, number),
            // No completion says that it has ended.
            _ if !is_in_order => self.outstanding.free(own, Stack::default),
            // None may ever follow.
            _ if own.end == self.posted => {
                let Lists { sent, buffers, .. } =
                    &mut *self.outstanding.lock_with(&mut self.staged);
                let unverified = std::mem::replace(&mut self.provided_for, own.end)..own.end;
                let mut run = CopyRun::default();
                sent.of(unverified)
                    .for_each(|it| it.value.verify(buffers, &mut run, Stack::default));
            }
            _ => {}
        }
    }

    /// Begins to watch the buffers that have waited for this request.
    #[inline(never)]
    fn on_filled(&mut self, fetch: u64) {
        while let Some(&(_, number)) = self.awaited.range((fetch, 0)..(fetch + 1, 0)).next() {
            self.awaited.remove(&(fetch, number));
            let lists = &mut *self.outstanding.lock_with(&mut self.staged);
            let is_waiting =
                |it: &&mut Entry<SendBuffer>| it.value.content == Content::Awaits(fetch);
            while let Some(buffer) =
                { lists.sent.of(number..number + 1).find(is_waiting).map(|it| it.value.buffer) }
            {
                let content =
                    content_of(lists, (number, &buffer), &self.in_flight, &mut self.awaited);
                let waiting = lists.sent.of(number..number + 1).filter(is_waiting);
                waiting.take(1).for_each(|it| it.value.content = content);
            }
        }
    }

    #[cold]
    fn fail(&mut self, own: Range<u64>, status: Status) {
        let lists = &mut *self.outstanding.lock_with(&mut self.staged);
        if status == Status::LocalProtection {
            // Its pages may have been given up since it was posted.
            let sent = lists.sent.of(own.clone()).map(|it| (it.value.request, it.value.buffer));
            let fetched =
                lists.fetched.of(own.clone()).map(|it| (it.value.request, it.value.buffer));
            sent.chain(fetched)
                .for_each(|(request, it)| _ = lists.buffers.find(request, &it.sge()));
        }
        // A program whose QP has failed takes all its buffers back.
        self.outstanding.progress.advance_to(own.end);
        lists.discard(if self.outstanding.completes_in_order { 0..own.end } else { own });
    }

    /// A message is about to land on the bytes that `places` gives. It may be an answer, even one that has
    /// overtaken its request's ACK. So a send buffer may be its place, and where nothing is ever sent again
    /// all that have been sent are free.
    #[inline]
    pub fn before_landing<I: Iterator<Item = (u64, u32)>>(
        &mut self,
        qp: &Qp,
        places: impl Fn() -> I,
    ) {
        if self.released >= self.watched_until {
            return;
        }
        let lists = &mut *self.outstanding.lock_with(&mut self.staged);
        if matches!(qp.kind, QpType::Uc | QpType::Ud) {
            let unsent = self.in_flight.oldest().unwrap_or(self.posted);
            let sent = std::mem::replace(&mut self.released, unsent)..unsent;
            lists.sent.of(sent).for_each(|it| it.value.release(&lists.buffers));
        } else if lists.sent.len() == 0 {
            self.released = self.posted;
        } else {
            places().for_each(|(address, len)| lists.release(Bytes { address, len }));
        }
    }

    /// For a request that is about to be posted.
    pub fn before_inline(&mut self, qp: &Qp, wr_id: u64, parts: &[Sge]) {
        if self.has_fetches {
            let lists = &mut *self.outstanding.lock_with(&mut self.staged);
            let request = || Posted { queue: Queue::Qp(qp.number), wr_id, stack: Stack::here() };
            for &Sge { address, len, .. } in parts {
                lists.check_inline(request, Bytes { address, len });
            }
        }
    }

    /// The peer has said what its `max_dest_rd_atomic` is.
    pub fn on_peer_depth(&mut self, depth: u8) {
        self.depth.on_answer(depth);
    }

    /// For a reset, and the QP's end.
    pub fn clear(&mut self, qp: &Qp) {
        qp.send_cq.check.iter().for_each(|cq| cq.forget(&self.outstanding));
        self.outstanding.progress.advance_to(u64::MAX);
        *self = Self { order: self.order, ..Self::new(qp) };
    }
}

/// What the buffer of the request `number` holds, unless an earlier read or atomic has yet to fill it.
fn content_of(
    lists: &mut Lists,
    (number, buffer): (u64, &Buffer),
    in_flight: &InFlight,
    awaited: &mut BTreeSet<(u64, u64)>,
) -> Content {
    match lists.filler(buffer.bytes, |fetch| fetch < number && in_flight.has(fetch)) {
        Some(&Entry { number: fetch, .. }) => {
            awaited.insert((fetch, number));
            Content::Awaits(fetch)
        }
        None => Content::of(buffer, &lists.buffers),
    }
}
