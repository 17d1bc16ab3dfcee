//! The RC requester (IBTA 9.7.6 to 9.7.8): sends requests in order, matches responses to them,
//! and goes back to the oldest unacknowledged packet after a loss.

use super::outbound::{self, Failure, Segment, packet_count, psn_count};
use super::retry::{Expiry, Loss, Retry};
use super::{Arrival, Connection, Window};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::transport::Outlet;
use crate::verbs::{Operation, Qp, QpState, SendFlags, SendQueue, SendWqe, Status};
use crate::wire::roce::{self, Nak, Psn, Service, Syndrome};
use std::collections::VecDeque;

/// Nothing slows a responder down, so a long read is asked for in pieces that a small socket
/// buffer holds. The cuts depend on the request alone, so that a resend never spans two pieces.
const READ_PIECE_BYTES: u32 = 64 << 10;
const READ_PIECE_PACKETS: u32 = 64;
/// Well inside the half of the PSN space that can be ordered.
const MAX_IN_FLIGHT: u32 = 1 << 20;

/// PSNs: `head_psn <= unacked <= next <= next_new`.
#[derive(Debug, Default)]
pub struct Requester {
    /// The first PSN of the request at the head of the queue.
    head_psn: Psn,
    unacked: Psn,
    next: Psn,
    next_new: Psn,
    /// The request that `next` belongs to, and its first PSN.
    cursor: u64,
    cursor_psn: Psn,
    /// The first request that has not been begun.
    begun: u64,
    /// For each read or atomic on the wire, the PSN after its last response.
    awaited: VecDeque<Psn>,
    /// A request that cannot go on. It fails when those before it have completed.
    doomed: Option<(u64, Failure)>,
    since_ack_request: u32,
    /// After silence or an RNR NAK, only one packet is out until it is acknowledged.
    probing: bool,
    /// We went back for a missing response, and later ones may still arrive.
    gap_handled: bool,
    /// The peer may be one that, like Soft-RoCE, acknowledges only on request.
    always_ask: bool,
    loss: Option<Loss>,
    retry: Retry,
}

/// Whether the request needs a response of its own, for which no later ACK can stand in.
#[inline]
fn awaits_response(wqe: &SendWqe) -> bool {
    let operation = &wqe.wr.operation;
    operation.fetches()
        || matches!(operation, Operation::AtomicWrite { .. } | Operation::Flush { .. })
}

impl Requester {
    pub fn starting_at(psn: Psn) -> Self {
        Self {
            head_psn: psn,
            unacked: psn,
            next: psn,
            next_new: psn,
            cursor_psn: psn,
            ..Self::default()
        }
    }

    pub fn next_new_psn(&self) -> Psn {
        self.next_new
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.retry.deadline()
    }

    /// A probe is not counted, so that a dead QP holds up no other.
    #[inline]
    pub fn in_flight(&self) -> u32 {
        if self.probing { 0 } else { self.next.since(self.unacked) }
    }

    #[inline]
    pub fn take_loss(&mut self) -> Option<Loss> {
        self.loss.take()
    }

    pub fn is_drained(&self, sq: &SendQueue) -> bool {
        sq.head() >= self.begun
    }

    /// Returns whether the window or the link held back packets that are ready.
    #[inline]
    pub fn transmit(
        &mut self,
        qp: &mut Qp,
        sq: &mut SendQueue,
        to: &Connection,
        now: Time,
        mut window: Window,
        out: &mut impl Outlet,
    ) -> bool {
        self.retry.lossless = window.lossless;
        while self.may_send(qp, sq) {
            if self.probing {
                window.packets = 1;
            } else if window.packets == 0 {
                return true;
            }
            match self.step(qp, sq, to, &mut window, out) {
                Ok(true) => self.retry.start(now, &qp.attr),
                Ok(false) => _ = self.acknowledge(qp, sq, self.unacked, now),
                Err(None) => return true,
                Err(Some(failure)) => {
                    self.doomed = Some((self.cursor, failure));
                    self.acknowledge(qp, sq, self.unacked, now);
                }
            }
        }
        false
    }

    /// Whether the protocol allows the next step.
    #[inline]
    fn may_send(&self, qp: &Qp, sq: &SendQueue) -> bool {
        let is_new = self.cursor == self.begun;
        let outstanding = self.next.since(self.unacked);
        if self.cursor == sq.tail()
            || !(qp.state() == QpState::Rts || (qp.state() == QpState::Sqd && !is_new))
            || self.doomed.as_ref().is_some_and(|&(number, _)| number == self.cursor)
            || self.retry.is_waiting_for_receiver()
            || outstanding >= if self.probing { 1 } else { MAX_IN_FLIGHT }
        {
            return false;
        }
        let wqe = sq.wqe(self.cursor);
        if is_new && wqe.wr.flags.contains(SendFlags::FENCE) {
            // An invalidation is fenced from everything before it (IBTA 10.8.3.3).
            let is_invalidation = matches!(wqe.wr.operation, Operation::LocalInvalidate { .. });
            return self.awaited.is_empty() && (!is_invalidation || sq.head() == self.cursor);
        }
        // NICs keep this limit as a logarithm, so 0 means 1.
        !awaits_response(wqe) || self.awaited.len() < qp.attr.max_rd_atomic.max(1).into()
    }

    /// Sends a packet (true) or passes a local operation (false). `Err(None)`: the link is full.
    #[inline]
    fn step(
        &mut self,
        qp: &Qp,
        sq: &SendQueue,
        to: &Connection,
        window: &mut Window,
        out: &mut impl Outlet,
    ) -> Result<bool, Option<Failure>> {
        let (wqe, payload, mtu) = (sq.wqe(self.cursor), sq.payload(self.cursor), qp.attr.mtu());
        if self.cursor == self.begun {
            outbound::begin(qp, wqe, payload)?;
            self.begun += 1;
        }
        let (index, total) = (self.next.since(self.cursor_psn), psn_count(wqe, mtu));
        if total == 0 {
            self.cursor += 1;
            return Ok(false);
        }
        let mut count = 1;
        if matches!(wqe.wr.operation, Operation::Read { .. }) {
            let piece = packet_count(READ_PIECE_BYTES, mtu).min(READ_PIECE_PACKETS);
            count = (piece - index % piece).min(total - index);
        }
        let (is_last, is_awaited) = (index + count == total, awaits_response(wqe));
        let is_resend = self.next != self.next_new;

        let mut segment = Segment::new(Service::Rc, to, wqe, self.next, index * mtu, count * mtu);
        segment.headers.ack_request = is_awaited
            || window.packets <= count
            || self.since_ack_request + 1 >= window.ack_every
            || (is_last && (qp.is_signaled(wqe) || is_resend || self.always_ask));
        segment.send(qp, &to.path, payload, out).map_err(Failure::of)?;

        self.since_ack_request =
            if segment.headers.ack_request { 0 } else { self.since_ack_request + 1 };
        window.packets = window.packets.saturating_sub(count);
        self.next = self.next + count;
        if is_resend {
            Counter::Retransmits.increment();
        } else {
            self.next_new = self.next;
        }
        if is_awaited {
            self.awaited.push_back(self.next);
        }
        if is_last {
            (self.cursor, self.cursor_psn) = (self.cursor + 1, self.next);
        }
        Ok(true)
    }

    #[inline]
    pub fn receive(
        &mut self,
        qp: &mut Qp,
        sq: &mut SendQueue,
        to: &Connection,
        arrival: &Arrival<'_>,
        now: Time,
    ) {
        let (psn, syndrome) = (arrival.headers.psn, arrival.headers.syndrome);
        if psn.since(self.unacked) >= self.next_new.since(self.unacked) {
            return; // a duplicate, or for a packet never sent
        }
        let is_ack = arrival.headers.opcode.operation == roce::Operation::Ack;
        let through = if is_ack && syndrome == Syndrome::Ack { psn + 1 } else { psn };
        if !self.acknowledge(qp, sq, through, now) {
            // It passes over a response that is missing: an implied NAK (IBTA 9.7.5.2.5).
            if !std::mem::replace(&mut self.gap_handled, true) {
                self.go_back_for_gap(qp, sq, now);
            }
            return;
        }
        if qp.state() == QpState::Error {
            return;
        }
        let (peer, peer_qp) = (to.path.envelope.dst, to.dest_qp.get());
        let refused = |status, what| {
            let reason = format_args!("QP {peer_qp:#x} at {peer} {what}; its own log says more");
            Err(Failure::new(status, reason))
        };
        let outcome = match syndrome {
            _ if !is_ack => self.take_response(qp, sq, arrival, now),
            Syndrome::Ack => Ok(()),
            Syndrome::Rnr(code) => self.wait_for_receiver(qp, sq, to, code, now),
            Syndrome::Nak(Nak::Sequence) => return self.go_back_for_gap(qp, sq, now),
            Syndrome::Nak(Nak::InvalidRequest) => refused(
                Status::RemoteInvalidRequest,
                format_args!(
                    "found it invalid: check the length of its receive, its qp_access_flags, an \
                     atomic's alignment, and that its path MTU is {}",
                    qp.attr.mtu()
                ),
            ),
            Syndrome::Nak(Nak::RemoteAccess) => refused(
                Status::RemoteAccess,
                format_args!("refused the rkey, the range or the rights"),
            ),
            Syndrome::Nak(Nak::RemoteOperation) => {
                refused(Status::RemoteOperation, format_args!("could not use its posted receive"))
            }
        };
        if let Err(failure) = outcome {
            fail(qp, sq, &failure);
        }
    }

    /// Places a read or atomic response that has the oldest unacknowledged PSN.
    fn take_response(
        &mut self,
        qp: &mut Qp,
        sq: &mut SendQueue,
        arrival: &Arrival<'_>,
        now: Time,
    ) -> Result<(), Failure> {
        let (wqe, mtu) = (sq.wqe(sq.head()), qp.attr.mtu());
        let offset = self.unacked.since(self.head_psn) * mtu;
        let original = arrival.headers.operand.to_ne_bytes();
        let (data, expected) = match (wqe.wr.operation, arrival.headers.opcode.operation) {
            (Operation::Read { .. }, roce::Operation::ReadResponse) => {
                (arrival.payload, mtu.min(wqe.len - offset))
            }
            (
                Operation::AtomicWrite { .. } | Operation::Flush { .. },
                roce::Operation::ReadResponse,
            ) => (arrival.payload, 0),
            (
                Operation::CompareSwap { .. } | Operation::FetchAdd { .. },
                roce::Operation::AtomicAck,
            ) => (original[..].into(), 8),
            (_, other) => {
                return Err(Failure::new(
                    Status::BadResponse,
                    format_args!("the answer is a {other:?}"),
                ));
            }
        };
        if data.len() != expected as usize {
            let len = data.len();
            let reason = format_args!(
                "a response has {len} bytes instead of {expected}; our path MTU is {mtu}, is the peer's?"
            );
            return Err(Failure::new(Status::BadResponse, reason));
        }
        let placed = qp.pd.keys().scatter(sq.payload(sq.head()).sges(), offset.into(), data);
        placed.map_err(|denial| Failure::new(Status::LocalProtection, denial))?;
        self.advance(self.unacked + 1, now);
        self.acknowledge(qp, sq, self.unacked, now);
        Ok(())
    }

    /// Takes everything before `through` as delivered and completes what that finishes. Returns
    /// false if it had to stop at a request that awaits its own response.
    #[inline]
    fn acknowledge(&mut self, qp: &mut Qp, sq: &mut SendQueue, through: Psn, now: Time) -> bool {
        while qp.state() != QpState::Error {
            if let Some((_, failure)) = self.doomed.take_if(|(number, _)| *number == sq.head()) {
                fail(qp, sq, &failure);
            } else if sq.head() < self.begun {
                let wqe = sq.wqe(sq.head());
                let end = self.head_psn + psn_count(wqe, qp.attr.mtu());
                let step = through.since(self.unacked).min(end.since(self.unacked));
                if step > 0 && !awaits_response(wqe) {
                    self.advance(self.unacked + step, now);
                }
                if self.unacked == end {
                    self.head_psn = end;
                    sq.complete(qp, Status::Success);
                    continue;
                }
            }
            break;
        }
        // Packets sent before we went back may have arrived after all.
        if self.cursor < sq.head() || self.next.precedes(self.unacked) {
            self.go_back(sq);
        }
        if self.unacked != self.next_new {
            self.retry.start(now, &qp.attr);
        }
        self.unacked == through
    }

    #[inline]
    fn advance(&mut self, unacked: Psn, now: Time) {
        (self.unacked, self.probing, self.gap_handled) = (unacked, false, false);
        if self.awaited.front().is_some_and(|&end| !unacked.precedes(end)) {
            self.awaited.pop_front();
        }
        self.retry.progress(now);
    }

    fn go_back(&mut self, sq: &SendQueue) {
        (self.next, self.cursor, self.cursor_psn) = (self.unacked, sq.head(), self.head_psn);
        self.awaited.clear();
    }

    fn go_back_for_gap(&mut self, qp: &Qp, sq: &SendQueue, now: Time) {
        self.loss = Some(Loss::Gap);
        self.retry.hasten(now, &qp.attr);
        self.go_back(sq);
    }

    fn wait_for_receiver(
        &mut self,
        qp: &Qp,
        sq: &SendQueue,
        to: &Connection,
        code: u8,
        now: Time,
    ) -> Result<(), Failure> {
        Counter::RnrNaksReceived.increment();
        if self.retry.is_waiting_for_receiver() {
            return Ok(());
        }
        self.probing = true;
        self.go_back(sq);
        if self.retry.receiver_not_ready(now, code, &qp.attr) {
            return Ok(());
        }
        let (peer, peer_qp, tries) = (to.path.envelope.dst, to.dest_qp.get(), qp.attr.rnr_retry);
        let reason =
            format_args!("QP {peer_qp:#x} at {peer} has no receive posted; rnr_retry is {tries}");
        Err(Failure::new(Status::RnrRetryExceeded, reason))
    }

    pub fn expire(&mut self, qp: &mut Qp, sq: &mut SendQueue, to: &Connection, now: Time) {
        match self.retry.expire(now, &qp.attr) {
            None => {}
            Some(Expiry::RnrOver) => self.retry.start(now, &qp.attr),
            Some(Expiry::Resend) => {
                Counter::Timeouts.increment();
                if !self.probing {
                    self.loss = Some(Loss::Silence);
                }
                (self.probing, self.always_ask, self.gap_handled) = (true, true, false);
                self.go_back(sq);
            }
            Some(Expiry::GiveUp { after }) => {
                let (peer, peer_qp) = (to.path.envelope.dst, to.dest_qp.get());
                let reason = format_args!(
                    "QP {peer_qp:#x} at {peer} did not answer PSN {:#x} for {after:.0?}; is it alive, \
                     in RTR or RTS, connected to us and expecting that PSN?",
                    self.unacked.get()
                );
                fail(qp, sq, &Failure::new(Status::RetryExceeded, reason));
            }
        }
    }
}

/// Ends the oldest request with an error, which takes the QP to the error state.
#[cold]
fn fail(qp: &mut Qp, sq: &mut SendQueue, failure: &Failure) {
    let Failure { status, reason } = failure;
    qp.explain(sq.wqe(sq.head()).wr.wr_id, *status, format_args!("{reason}"));
    qp.enter_error();
    sq.complete(qp, *status);
}
