//! The RC and XRC requester (IBTA 9.7.6 to 9.7.8): sends requests in order, matches responses to
//! them, and goes back to the oldest unacknowledged packet after a loss.

mod middle;
mod responses;
pub mod short;
mod xrc;

use super::outbound::{Segment, packet_count, psn_count};
use super::{Connection, timeouts};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::memory::Loan;
use crate::transport::local::LEAST_LOAN;
use crate::transport::retry::RetryTimer;
use crate::transport::window::{Demand, WindowShare, longest_turn, packet_cost};
use crate::transport::{Context, Form, NotSent, TURN, Transmit};
use crate::verbs::exec::{self, WrError};
use crate::verbs::{Operation, Payload, Qp, QpState, SendFlags, SendQueue, SendWqe};
use crate::wire::local::MAX_DATA;
use crate::wire::roce::Psn;
use arrayvec::ArrayVec;
use std::collections::VecDeque;

/// Nothing slows a responder down, so a long read is asked for in pieces that a small socket
/// buffer holds. The cuts never move, so that a resend never spans two pieces.
const READ_PIECE_BYTES: u32 = 64 << 10;
const READ_PIECE_PACKETS: u32 = 64;
/// Lent bytes take no room in a ring. They cost this part of what packets would, which leaves a few
/// loans in the window: enough to keep the peer copying, and few to wait behind.
const LOAN_DISCOUNT: u32 = 16;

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
    /// A request that began without room for a whole piece, so that its first piece is one packet.
    short_start: Option<u64>,
    /// For each read or atomic on the wire, the PSN after its last response.
    awaited: VecDeque<Psn>,
    /// A request that cannot go on. It fails when those before it have completed.
    doomed: Option<(u64, WrError)>,
    /// What the packets from `unacked` to `next` cost the peer's window, and those since the last AckReq.
    in_flight: u32,
    since_ack_request: u32,
    /// From the first request on.
    window: Option<WindowShare>,
    timer: RetryTimer,
    /// The packet whose round trip is being measured, and when it left.
    timed: Option<(Psn, Time)>,
    /// A time-out has come since then.
    is_ambiguous: bool,
    /// The latest packet that left.
    newest: Position,
    /// The packets to send again after a time-out, the last first.
    probes: ArrayVec<Position, 2>,
    /// We went back for a missing response, and later ones may still arrive.
    gap_handled: bool,
    /// RNR NAKs since the last progress. After one, a single packet is out until it is acknowledged.
    rnr_naks: u8,
    rnr_until: Option<Time>,
    /// The program has been told that its peer asks for the longest wait.
    has_explained_rnr_wait: bool,
    /// The best that the peer took in the last turn. What is sent again always goes as packets.
    form: Form,
    /// The requests from this one on that have begun are short.
    short_from: u64,
    /// [`Self::has_only_short`] is known to hold.
    is_short: bool,
    /// The latest awaited read may be answered with a loan, which later requests must not change.
    awaits_loan: bool,
}

/// Names a packet: its request's number and first PSN, and its own PSN.
#[derive(Clone, Copy, Debug, Default)]
struct Position {
    request: u64,
    first: Psn,
    psn: Psn,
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
            timer: RetryTimer::new(psn.get()),
            ..Self::default()
        }
    }

    pub fn next_new_psn(&self) -> Psn {
        self.next_new
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        let lease = self.window.as_ref().map_or(Time::NEVER, WindowShare::deadline);
        self.rnr_until.unwrap_or(self.timer.deadline()).min(lease)
    }

    /// The QP's attributes have changed, and in SQD perhaps its peer.
    pub fn on_modify(&mut self, has_new_peer: bool) {
        self.window.take_if(|_| has_new_peer);
        self.timer.forget_limit();
        self.is_short = false;
    }

    #[inline(always)]
    fn is_idle(&self, sq: &SendQueue) -> bool {
        sq.head() == sq.tail() && self.window.as_ref().is_none_or(WindowShare::is_idle)
    }

    pub fn is_drained(&self, sq: &SendQueue) -> bool {
        sq.head() >= self.begun
    }

    #[inline]
    pub fn transmit(
        &mut self,
        qp: &mut Qp,
        sq: &mut SendQueue,
        to: &Connection,
        now: Time,
        cx: &mut impl Context,
    ) -> Transmit {
        if self.is_idle(sq) {
            return Transmit::Done;
        }
        self.form = cx.best_form(&to.path);
        let size = self.window.get_or_insert_with(|| WindowShare::new(&to.path, cx)).size();
        let demand = Demand {
            in_flight: self.in_flight,
            next_cost: self.next_cost(qp, sq, size),
            owes_ack_request: self.since_ack_request > 0,
            is_borrowing: self.is_borrowing(),
        };
        let mut allowance =
            self.window.as_mut().map_or(0, |window| window.allowance(demand, &mut self.timer, now));
        let (ack_every, mut refused) = (size / 4, None);
        let mut outcome = Transmit::More;
        let (mut turn, mut first_cost) = (TURN, Some(demand.next_cost));
        while turn > 0 {
            turn -= 1;
            let known_cost = first_cost.take();
            let (request, sent) = if let Some(&probe) = self.probes.last() {
                (probe.request, self.send_probe(qp, sq, to, probe, cx))
            } else if !self.may_send(qp, sq, to) {
                outcome = Transmit::Done;
                break;
            } else if let cost = known_cost.unwrap_or_else(|| self.next_cost(qp, sq, size))
                && cost > allowance
            {
                (outcome, refused) = (Transmit::Done, Some(cost));
                break;
            } else {
                let request = self.cursor;
                let sent = self.step(qp, sq, to, (&mut allowance, ack_every), now, cx);
                if sent.is_ok() {
                    turn -= self.send_middle((qp, sq), to, (&mut allowance, ack_every), turn, cx);
                }
                (request, sent)
            };
            match sent {
                Ok(()) => {}
                Err(NotSent::Blocked) => {
                    outcome = Transmit::Blocked;
                    break;
                }
                Err(NotSent::Failed(error)) => {
                    self.doomed = Some((request, error));
                    self.probes.clear();
                    self.acknowledge(qp, sq, self.unacked, now);
                }
            }
        }
        if self.next == self.unacked && (refused.is_some() || outcome == Transmit::Blocked) {
            // It has gone back, and waits for the window or the link rather than for the peer.
            self.timer.pause();
        } else if self.unacked != self.next_new && self.rnr_until.is_none() {
            self.timer.start(now, timeouts::limit(&qp.attr));
        }
        if let Some(window) = &mut self.window {
            window.update(self.in_flight, refused, &self.timer, now);
        }
        self.is_short = self.has_only_short(qp, sq);
        outcome
    }

    #[inline]
    fn is_lent(&self, wqe: &SendWqe) -> bool {
        self.form == Form::Loan && wqe.len >= LEAST_LOAN
    }

    #[inline]
    fn is_borrowing(&self) -> bool {
        self.awaits_loan && !self.awaited.is_empty()
    }

    /// What `count` PSNs of a request cost the window, from its `index`th on.
    #[inline]
    fn cost(&self, wqe: &SendWqe, mtu: u32, index: u32, count: u32) -> u32 {
        if self.is_lent(wqe) {
            return count * (packet_cost(mtu) / LOAN_DISCOUNT);
        }
        if self.form != Form::Packet && short::is_short(wqe) {
            return 0;
        }
        let last = wqe.len.saturating_sub((index + count - 1) * mtu).min(mtu);
        (count - 1) * packet_cost(mtu) + packet_cost(last)
    }

    /// How the next PSNs, which are of `wqe`, leave at best.
    #[inline]
    fn form_of(&self, wqe: &SendWqe) -> Form {
        use Operation::*;
        match wqe.wr.operation {
            _ if self.next != self.next_new => Form::Packet,
            Send { .. } | SendInvalidate { .. } | Write { .. } | Read { .. }
                if self.is_lent(wqe) =>
            {
                Form::Loan
            }
            Send { .. } | SendInvalidate { .. } | Write { .. } | Read { .. } => {
                self.form.min(Form::Descriptor)
            }
            _ => Form::Packet,
        }
    }

    /// The least allowance for the next packet, or for the responses to it.
    #[inline]
    fn next_cost(&self, qp: &Qp, sq: &SendQueue, window_size: u32) -> u32 {
        if self.cursor == sq.tail() {
            return 0;
        }
        let (wqe, mtu, index) =
            (sq.wqe(self.cursor), qp.attr.mtu(), self.next.since(self.cursor_psn));
        match self.span(self.cursor, wqe, self.form_of(wqe), mtu, index) {
            count @ 2.. if !self.may_start_short() => {
                self.cost(wqe, mtu, index, count).min(longest_turn(window_size))
            }
            _ => self.cost(wqe, mtu, index, 1),
        }
    }

    /// A QP that was idle waits for room for one packet only, since its peer may be gone.
    #[inline]
    fn may_start_short(&self) -> bool {
        self.cursor == self.begun && self.in_flight == 0
    }

    /// How many PSNs the packet or descriptor at `index` of a request takes.
    #[inline]
    fn span(&self, request: u64, wqe: &SendWqe, form: Form, mtu: u32, index: u32) -> u32 {
        let piece = match (form, wqe.wr.operation) {
            (Form::Loan, _) => packet_count(Loan::MAX_LEN, mtu),
            (_, Operation::Read { .. }) => {
                packet_count(READ_PIECE_BYTES, mtu).min(READ_PIECE_PACKETS)
            }
            (Form::Descriptor, _) => packet_count(MAX_DATA, mtu),
            (Form::Packet, _) => return 1,
        };
        if index == 0 && self.short_start == Some(request) {
            return 1;
        }
        (piece - index % piece).min(psn_count(wqe, mtu) - index)
    }

    /// Whether the protocol allows the next step.
    #[inline]
    fn may_send(&self, qp: &Qp, sq: &SendQueue, to: &Connection) -> bool {
        let is_new = self.cursor == self.begun;

        if self.cursor == sq.tail()
            || !(qp.state() == QpState::Rts || (qp.state() == QpState::Sqd && !is_new))
            || self.doomed.as_ref().is_some_and(|&(number, _)| number == self.cursor)
            || self.rnr_until.is_some()
            || (self.rnr_naks > 0 && self.next != self.unacked)
        {
            return false;
        }
        let wqe = sq.wqe(self.cursor);
        let takes_loan = wqe.wr.operation.fetches() && self.form_of(wqe) == Form::Loan;
        if self.is_borrowing() && !takes_loan
            || xrc::other_srq(wqe, to).is_some()
            || self.form != Form::Packet && self.cursor - sq.head() >= short::MAX_OUTSTANDING.into()
        {
            return false;
        }
        if is_new && wqe.wr.flags.contains(SendFlags::FENCE) {
            // An invalidation is fenced from everything before it (IBTA 10.8.3.3).
            let is_invalidation = matches!(wqe.wr.operation, Operation::LocalInvalidate { .. });
            return self.awaited.is_empty() && (!is_invalidation || sq.head() == self.cursor);
        }
        // NICs keep this limit as a logarithm, so 0 means 1.
        !awaits_response(wqe) || self.awaited.len() < qp.attr.max_rd_atomic.max(1).into()
    }

    /// What may leave before a packet has to ask for an ACK: the last that the allowance covers does, and
    /// one in `ack_every`.
    #[inline]
    fn room_without_ack_request(&self, allowance: u32, ack_every: u32, mtu: u32) -> u32 {
        let until_due = ack_every.saturating_sub(self.since_ack_request + 1);
        allowance.saturating_sub(packet_cost(mtu)).min(until_due)
    }

    /// Sends the next packet, or passes a local operation.
    #[inline]
    fn step(
        &mut self,
        qp: &mut Qp,
        sq: &mut SendQueue,
        to: &Connection,
        (allowance, ack_every): (&mut u32, u32),
        now: Time,
        cx: &mut impl Context,
    ) -> Result<(), NotSent<WrError>> {
        let (wqe, payload, mtu) = (sq.wqe(self.cursor), sq.payload(self.cursor), qp.attr.mtu());
        let form = self.form_of(wqe);
        let mut is_lost = false;
        if self.cursor == self.begun {
            is_lost = qp.meet_fault(self.cursor).map_err(NotSent::Failed)?;
            exec::begin_request(qp, wqe, payload, mtu).map_err(NotSent::Failed)?;
            if psn_count(wqe, mtu) > 1
                && let count @ 2.. = self.span(self.cursor, wqe, form, mtu, 0)
                && self.may_start_short()
                && self.cost(wqe, mtu, 0, count) > *allowance
            {
                self.short_start = Some(self.cursor);
            }
            self.begun += 1;
            if !short::is_short(wqe) {
                self.short_from = self.begun;
            }
        }
        let (index, total) = (self.next.since(self.cursor_psn), psn_count(wqe, mtu));
        if total == 0 {
            self.cursor += 1;
            self.acknowledge(qp, sq, self.unacked, now);
            return Ok(());
        }
        let (mut count, is_awaited) =
            (self.span(self.cursor, wqe, form, mtu, index), awaits_response(wqe));
        let mut loan = None;
        if form == Form::Loan && !is_awaited {
            (count, loan) = lend(qp, wqe, payload, index, count);
        }
        let (is_last, cost) = (index + count == total, self.cost(wqe, mtu, index, count));
        let asks = is_last
            || is_awaited
            || form != Form::Packet
            || self.rnr_naks > 0
            || cost > self.room_without_ack_request(*allowance, ack_every, mtu);
        let mut segment = Segment::new(to, wqe, self.next, index * mtu, count * mtu).in_form(form);
        segment.ask_for_ack(asks);
        match loan {
            _ if is_lost => qp.count(Counter::InjectedDrops),
            Some(loan) => segment.lend(qp, &to.path, loan, cx)?,
            None => segment.send(qp, &to.path, payload, cx)?,
        }

        self.since_ack_request = if asks { 0 } else { self.since_ack_request + cost };
        (*allowance, self.in_flight) = (allowance.saturating_sub(cost), self.in_flight + cost);
        let psn = if form == Form::Packet { self.next } else { self.next + (count - 1) };
        self.newest = Position { request: self.cursor, first: self.cursor_psn, psn };
        if self.next != self.next_new {
            qp.count(Counter::Retransmits);
        } else {
            self.next_new = self.next + count;
            if asks && cost > 0 && self.timed.is_none() {
                (self.timed, self.is_ambiguous) = (Some((self.next, now)), false);
            }
        }
        self.next = self.next + count;
        if is_awaited {
            self.awaited.push_back(self.next);
            self.awaits_loan = form == Form::Loan;
        }
        if is_last {
            (self.cursor, self.cursor_psn) = (self.cursor + 1, self.next);
        }
        Ok(())
    }

    #[cold]
    fn send_probe(
        &mut self,
        qp: &Qp,
        sq: &SendQueue,
        to: &Connection,
        Position { request, first, psn }: Position,
        cx: &mut impl Context,
    ) -> Result<(), NotSent<WrError>> {
        let (wqe, mtu, index) = (sq.wqe(request), qp.attr.mtu(), psn.since(first));
        let len = self.span(request, wqe, Form::Packet, mtu, index) * mtu;
        let mut segment = Segment::new(to, wqe, psn, index * mtu, len);
        segment.ask_for_ack(true);
        segment.send(qp, &to.path, sq.payload(request), cx)?;
        qp.count(Counter::Retransmits);
        if segment.headers.opcode.names_srq() && psn == self.unacked {
            xrc::send_unsteered(segment, qp, to, sq.payload(request), cx);
        }
        self.probes.pop();
        Ok(())
    }
}

/// Lends up to `count` PSNs' worth of a request, and says how many. If it cannot, it says how many to
/// copy.
fn lend(
    qp: &Qp,
    wqe: &SendWqe,
    payload: Payload<'_>,
    index: u32,
    count: u32,
) -> (u32, Option<Loan>) {
    let mtu = qp.attr.mtu();
    let len = (count * mtu).min(wqe.len - index * mtu);
    match payload.lend(qp, index * mtu, len).filter(|loan| loan.len() > MAX_DATA) {
        Some(loan) => (if loan.len() == len { count } else { loan.len() / mtu }, Some(loan)),
        None => (count.min(MAX_DATA / mtu), None),
    }
}
