//! The RC and XRC responder (IBTA 9.7.4 and 9.7.5): executes requests in PSN order, each once,
//! and answers them.

mod short;

use super::descriptor::{Run, describe};
use super::inbound::{Inbound, Refusal, range_of};
use super::outbound::packet_count;
use super::{Arrival, Connection, middle};
use crate::host::check::Rule;
use crate::host::counters::Counter;
use crate::host::settings::Limits;
use crate::memory::{Dest, Incoming, Loan};
use crate::transport::{Context, Form, NotSent, TURN, Transmit, local};
use crate::verbs::exec::{self, Atomic, Range};
use crate::verbs::{Access, Origin, Qp, Remote};
use crate::wire::local::MAX_DATA;
use crate::wire::roce::{self, Headers, Nak, Operation, Position, Psn, Service, Syndrome};
use std::collections::VecDeque;

/// The most reads and atomics that a requester can have outstanding.
const DEPTH: usize = Limits::HIGHEST.max_rd_atomic as usize;
/// FETH's placement type for global visibility, and its selectivity for a whole region.
const FLUSH_GLOBAL: u32 = 0x01;
const FLUSH_WHOLE_REGION: u32 = 0x10;

/// A response other than an ACK.
#[derive(Clone, Copy, Debug)]
enum Reply {
    /// What is left of a read. A flush and an atomic write are answered as empty reads.
    Read {
        rest: Range,
        first: bool,
    },
    Atomic {
        original: u64,
    },
    /// To a duplicate that can no longer be answered. It may be a late copy of a request that has
    /// long completed, so our own QP does not fail.
    Refused(Nak),
}

const EMPTY_READ: Reply = Reply::Read { rest: Range { key: 0, address: 0, len: 0 }, first: true };

/// A reply that has yet to leave.
#[derive(Clone, Copy, Debug)]
struct Queued {
    psn: Psn,
    /// As it was when the request was executed.
    msn: u32,
    reply: Reply,
    is_duplicate: bool,
    /// It is for a further piece of a long read, which a program counts as one.
    is_later_piece: bool,
    /// The best in which a read's data may leave.
    form: Form,
}

/// What the requester has been told about the PSN that we expect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Told {
    #[default]
    Nothing,
    /// With the latest PSN that arrived in its place.
    Missing(Psn),
    NotReady,
}

#[derive(Debug, Default)]
pub struct Responder {
    /// An ACK leaves when the packets at hand end.
    owes_ack: bool,
    /// The packets at hand have made it send a whole turn of replies.
    has_had_turn: bool,
    /// How many messages were executed.
    pub msn: u32,
    /// In PSN order. An ACK or a NAK waits behind them.
    replies: VecDeque<Queued>,
    /// The last reply of this turn, which has acknowledged all before it.
    replied: Option<Psn>,
    nak: Option<(Psn, Syndrome)>,
    told: Told,
    /// The latest atomics' results, since a duplicate must not execute again.
    atomics: VecDeque<(Psn, u64)>,
}

impl Responder {
    #[inline(always)]
    pub fn receive(
        &mut self,
        qp: &mut Qp,
        inbound: &mut Inbound,
        to: &Connection,
        arrival: &Arrival<'_>,
        cx: &mut impl Context,
    ) {
        let psn = arrival.headers.psn;
        if self.must_reply_before(qp, arrival.headers, inbound.expected) {
            self.reply_early(qp, inbound, to, cx);
            if !qp.state().receives() {
                return;
            }
        }
        hold_reports(qp, psn);
        if psn == inbound.expected {
            match self.execute(qp, inbound, arrival) {
                Ok(()) => (self.told, self.nak) = (Told::Nothing, None),
                Err(refusal) if is_declined(arrival, &refusal) => {
                    (self.told, self.nak) =
                        (Told::Missing(psn), Some((psn, Syndrome::Nak(Nak::Sequence))));
                }
                Err(refusal) => self.refuse(qp, inbound, to, psn, &refusal),
            }
        } else if psn.precedes(inbound.expected) {
            self.repeat(qp, inbound.expected, arrival.headers);
        } else {
            qp.count(Counter::OutOfSequencePackets);
            self.report_gap(inbound.expected, psn);
        }
        // On XRC the other processes have to learn of this request before its sender does.
        if (self.nak.is_some() || self.replies.len() >= DEPTH) && to.service != Service::Xrc {
            self.reply_early(qp, inbound, to, cx);
        } else if is_adversarial(qp) && self.owes_read() {
            // A receive says nothing of earlier reads, unless its send had a fence.
            qp.release_reports();
        }
    }

    /// Another process of an XRC domain has executed what came before `expected`.
    pub fn catch_up(&mut self, inbound: &mut Inbound, expected: Psn, msn: u32) {
        (inbound.expected, self.msn, self.told, self.nak) = (expected, msn, Told::Nothing, None);
    }

    fn reply_early(
        &mut self,
        qp: &mut Qp,
        inbound: &Inbound,
        to: &Connection,
        cx: &mut impl Context,
    ) {
        if !self.has_had_turn {
            self.has_had_turn = self.transmit(qp, inbound, to, cx) == Transmit::More;
            // A later ACK that finds no room must not hold up what this one has acknowledged.
            self.release_reports(qp, cx);
        }
    }

    /// Replies leave together when the packets at hand end. But a read's data is fetched as it
    /// leaves and must not show later writes, and a duplicate would cancel them. And a completion
    /// should not wait for a later read.
    #[inline]
    fn must_reply_before(&self, qp: &Qp, next: &Headers, expected: Psn) -> bool {
        match next.opcode.operation {
            _ if next.psn != expected => !self.replies.is_empty(),
            Operation::Read => self.owes_ack && qp.held_reports() > 0,
            _ => self.owes_read() && !is_adversarial(qp),
        }
    }

    #[inline]
    fn owes_read(&self) -> bool {
        self.replies.iter().any(|queued| matches!(queued.reply, Reply::Read { .. }))
    }

    #[inline(always)]
    fn execute(
        &mut self,
        qp: &mut Qp,
        inbound: &mut Inbound,
        arrival: &Arrival<'_>,
    ) -> Result<(), Refusal> {
        let headers = arrival.headers;
        let mut psns = arrival.packets();
        if headers.opcode.service == Service::Xrc && qp.srq.is_none() {
            return Err(Refusal::foreign_srq(headers.xrc.srq()));
        }
        if matches!(headers.opcode.operation, Operation::Send | Operation::Write) {
            inbound.accept(qp, arrival)?;
            self.owes_ack |= headers.ack_request || headers.opcode.position.is_last();
        } else {
            if !inbound.is_between_messages() {
                return Err(Refusal::invalid("a read or an atomic interrupts a message"));
            }
            let is_later_piece =
                headers.opcode.operation == Operation::Read && !headers.ack_request;
            if self.is_full(qp, is_later_piece) {
                let limit = qp.attr.max_dest_rd_atomic;
                let reason =
                    format_args!("too many reads and atomics; max_dest_rd_atomic is {limit}");
                return Err(Refusal::invalid(reason));
            }
            let form = match arrival.run {
                Some(Run { mtu, form }) if mtu == qp.attr.mtu() => form,
                Some(Run { form: Form::Loan, .. }) => {
                    return Err(Refusal::invalid("the MTUs differ"));
                }
                _ => Form::Packet,
            };
            let reply = one_sided(qp, headers, arrival.payload)?;
            qp.count_message(match headers.opcode.operation {
                Operation::Read => headers.length,
                Operation::Flush => 0,
                _ => size_of::<u64>() as u32,
            });
            match reply {
                Reply::Read { rest, .. } => psns = packet_count(rest.len, qp.attr.mtu()),
                Reply::Refused(_) => {}
                Reply::Atomic { original } => {
                    if self.atomics.len() == DEPTH {
                        self.atomics.pop_front();
                    }
                    self.atomics.push_back((headers.psn, original));
                }
            }
            self.replies.push_back(Queued {
                psn: headers.psn,
                msn: self.msn.wrapping_add(1),
                reply,
                is_duplicate: false,
                is_later_piece,
                form,
            });
            // The reply acknowledges all before it.
            self.owes_ack &= qp.held_reports() > 0;
        }
        inbound.expected = headers.psn + psns;
        self.msn = self.msn.wrapping_add(headers.opcode.position.is_last().into());
        Ok(())
    }

    /// Whether it refuses another read or atomic. Only an adversary holds the peer to its limit.
    #[inline]
    fn is_full(&self, qp: &Qp, is_later_piece: bool) -> bool {
        let unanswered = || {
            let mut replies = self.replies.iter().filter(|queued| !queued.is_duplicate);
            replies.next().map_or(0, |_| 1 + replies.filter(|it| !it.is_later_piece).count())
        };
        let limit = usize::from(qp.attr.max_dest_rd_atomic);
        limit == 0
            || self.replies.len() >= 2 * DEPTH
            || is_adversarial(qp) && !is_later_piece && unanswered() >= limit
    }

    #[cold]
    fn refuse(
        &mut self,
        qp: &mut Qp,
        inbound: &mut Inbound,
        to: &Connection,
        psn: Psn,
        refusal: &Refusal,
    ) {
        let syndrome = match refusal {
            Refusal::NoReceive => {
                qp.count(Counter::RnrNaksSent);
                self.told = Told::NotReady;
                Syndrome::Rnr(qp.attr.min_rnr_timer)
            }
            Refusal::Error(violation) => {
                inbound.fail(qp, to.path.envelope.dst, violation);
                Syndrome::Nak(violation.nak)
            }
        };
        self.nak = Some((psn, syndrome));
    }

    /// Answers a duplicate without changing anything (IBTA 9.7.5.1.4).
    fn repeat(&mut self, qp: &Qp, expected: Psn, headers: &Headers) {
        qp.count(Counter::DuplicatePackets);
        let psn = headers.psn;
        let reply = match headers.opcode.operation {
            Operation::Send | Operation::Write => {
                self.owes_ack |= headers.ack_request;
                None
            }
            Operation::Read => {
                let was_executed =
                    packet_count(headers.length, qp.attr.mtu()) <= expected.since(psn);
                let reply = match read(qp, headers) {
                    Err(Refusal::Error(violation)) => Some(Reply::Refused(violation.nak)),
                    outcome => outcome.ok(),
                };
                reply.filter(|_| was_executed)
            }
            Operation::CompareSwap | Operation::FetchAdd => {
                let saved = self.atomics.iter().rev().find(|&&(saved, _)| saved == psn);
                saved.map(|&(_, original)| Reply::Atomic { original })
            }
            _ => Some(EMPTY_READ),
        };
        if let Some(reply) = reply {
            // The requester asks again for all that follows, if it lacks that too.
            self.replies.retain(|queued| queued.psn.precedes(psn));
            if self.replies.len() < DEPTH {
                self.replies.push_back(Queued {
                    psn,
                    msn: self.msn,
                    reply,
                    is_duplicate: true,
                    is_later_piece: false,
                    form: Form::Packet,
                });
            }
        }
    }

    /// One NAK for a gap, and another if the requester has gone back and left the same gap.
    fn report_gap(&mut self, expected: Psn, arrived: Psn) {
        match self.told {
            Told::NotReady => return,
            Told::Missing(latest) if latest.precedes(arrived) => {}
            _ => self.nak = Some((expected, Syndrome::Nak(Nak::Sequence))),
        }
        self.told = Told::Missing(arrived);
    }

    /// Lets the program see its completions and events, if their ACK or NAK has been sent.
    #[inline(always)]
    pub fn release_reports(&mut self, qp: &mut Qp, cx: &mut impl Context) {
        let replied = self.replied.take();
        if !self.owes_ack && self.nak.is_none() {
            if qp.held_reports() > 0 {
                cx.flush();
            }
            qp.release_reports();
        } else if let Some(replied) = replied.filter(|_| qp.held_reports() > 0) {
            cx.flush();
            qp.release_answered(|origin| Psn::new(origin.psn).precedes(replied));
        }
    }

    #[inline(always)]
    pub fn transmit(
        &mut self,
        qp: &mut Qp,
        inbound: &Inbound,
        to: &Connection,
        cx: &mut impl Context,
    ) -> Transmit {
        self.has_had_turn = false;
        if !self.replies.is_empty()
            && let outcome = self.send_replies(qp, to, cx)
            && outcome != Transmit::Done
        {
            return outcome;
        }
        let ack = self.owes_ack.then_some((inbound.expected.previous(), Syndrome::Ack));
        self.nak.or(ack).map_or(Transmit::Done, |answer| self.acknowledge(answer, to, cx))
    }

    #[inline(never)]
    fn send_replies(&mut self, qp: &mut Qp, to: &Connection, cx: &mut impl Context) -> Transmit {
        let mut turn = TURN;
        while let Some(&queued @ Queued { psn, .. }) = self.replies.front() {
            if turn == 0 {
                return Transmit::More;
            }
            turn -= 1;
            match queued.send(qp, to, cx) {
                Ok(rest) => {
                    self.replied = Some(psn);
                    match rest {
                        Some(rest) => {
                            self.replies[0] = rest;
                            turn -= self.replies[0].send_middle(qp, to, turn, cx);
                        }
                        None => _ = self.replies.pop_front(),
                    }
                }
                Err(NotSent::Failed(_)) if queued.is_duplicate => {
                    self.replies[0].reply = Reply::Refused(Nak::RemoteAccess);
                }
                Err(NotSent::Failed(error)) => {
                    // The region went away in the middle of the read.
                    self.replies.clear();
                    hold_reports(qp, psn);
                    self.refuse(qp, &mut Inbound::default(), to, psn, &error.into());
                }
                Err(NotSent::Blocked) => return Transmit::Blocked,
            }
        }
        Transmit::Done
    }

    #[inline(never)]
    fn acknowledge(
        &mut self,
        (psn, syndrome): (Psn, Syndrome),
        to: &Connection,
        cx: &mut impl Context,
    ) -> Transmit {
        let sent = if syndrome == Syndrome::Ack && cx.best_form(&to.path) != Form::Packet {
            let form = Form::Descriptor;
            let ack = describe(&to.headers(Operation::Ack, psn), Run { mtu: 0, form });
            cx.send_descriptor(&to.path, form, ack.bytes(), 0, |_| Ok(()))
        } else {
            send_ack::<()>(syndrome, psn, self.msn, to, cx)
        };
        if sent.is_err() {
            return Transmit::Blocked;
        }
        (self.nak, self.owes_ack) = (None, false);
        Transmit::Done
    }
}

/// Whether the requester should send packets in place of a descriptor that failed. They would have
/// got further, or would not have recalled the loans that answer earlier reads.
fn is_declined(arrival: &Arrival<'_>, refusal: &Refusal) -> bool {
    let is_run = arrival.packets() > 1 || arrival.run.is_some_and(|run| run.form == Form::Loan);
    is_run
        && !(matches!(refusal, Refusal::NoReceive)
            && arrival.headers.opcode.operation == Operation::Send)
}

fn is_adversarial(qp: &Qp) -> bool {
    qp.pd.adapter().adversary.is_some()
}

/// What the answer to a read or an atomic tells a checker at the other end, or else 0.
#[inline]
fn depth_to_tell(qp: &Qp) -> u32 {
    let depth = qp.attr.max_dest_rd_atomic;
    if Rule::NotPortable.is_on() && depth <= roce::RESERVED_MAX { depth.into() } else { 0 }
}

#[inline(always)]
fn hold_reports(qp: &mut Qp, psn: Psn) {
    qp.hold_reports(Origin { sender: 0, psn: psn.get() });
}

fn response(operation: Operation, to: &Connection, psn: Psn, msn: u32) -> Headers {
    Headers { msn, ..to.headers(operation, psn) }
}

/// Sends a response that has no payload.
#[inline]
fn send_bare<E>(
    headers: &Headers,
    to: &Connection,
    cx: &mut impl Context,
) -> Result<(), NotSent<E>> {
    cx.send(&to.path, headers.emit(0, &mut [0; roce::MAX_HEADERS_LEN]), 0, |_| Ok(()))
}

/// Sends an ACK or a NAK.
#[inline]
fn send_ack<E>(
    syndrome: Syndrome,
    psn: Psn,
    msn: u32,
    to: &Connection,
    cx: &mut impl Context,
) -> Result<(), NotSent<E>> {
    send_bare(&Headers { syndrome, ..response(Operation::Ack, to, psn, msn) }, to, cx)
}

impl Queued {
    /// For a read that has begun: sends up to `most` packets but not its last, and returns how many.
    fn send_middle(&mut self, qp: &Qp, to: &Connection, most: u32, cx: &mut impl Context) -> u32 {
        let (Reply::Read { rest, .. }, Form::Packet) = (&mut self.reply, self.form) else {
            return 0;
        };
        let mut first = response(Operation::ReadResponse, to, self.psn, self.msn);
        first.opcode.position = Position::Middle;
        let mtu = qp.attr.mtu();
        let count = most.min(packet_count(rest.len, mtu) - 1);
        let count = middle::send(&first, (count, mtu), &to.path, cx, |len, take| {
            exec::read(qp, None, Range { len, ..*rest }, take).is_ok()
        });
        (*rest, self.psn) = (rest.after(count * mtu), self.psn + count);
        count
    }

    /// Sends one packet or descriptor of the reply; returns what is left of it.
    fn send(
        self,
        qp: &Qp,
        to: &Connection,
        cx: &mut impl Context,
    ) -> Result<Option<Self>, NotSent<exec::Error>> {
        let Self { psn, msn, reply, .. } = self;
        let mut buffer = [0; roce::MAX_HEADERS_LEN];
        match reply {
            Reply::Atomic { original } => {
                let mut headers = response(Operation::AtomicAck, to, psn, msn);
                (headers.operand, headers.word) = (original, depth_to_tell(qp));
                send_bare(&headers, to, cx).map(|()| None)
            }
            Reply::Refused(nak) => send_ack(Syndrome::Nak(nak), psn, msn, to, cx).map(|()| None),
            Reply::Read { rest, first } => {
                let (mtu, mut form) = (qp.attr.mtu(), self.form);
                if form != Form::Packet {
                    form = form.min(cx.best_form(&to.path));
                }
                let is_lent = form == Form::Loan && rest.len > MAX_DATA;
                let whole = Range { len: rest.len.min(Loan::MAX_LEN), ..rest };
                let loan = is_lent.then(|| exec::lend(qp, None, whole)).flatten();
                let most = if form == Form::Packet {
                    mtu
                } else {
                    loan.map_or(MAX_DATA, |loan| loan.len())
                };
                let part = Range { len: rest.len.min(most), ..rest };
                let mut headers = response(Operation::ReadResponse, to, psn, msn);
                headers.opcode.position = Position::new(first, part.len == rest.len);
                headers.word = depth_to_tell(qp);
                let len = part.len as usize;
                let fill = |dest: Dest<'_>| match len {
                    0 => Ok(()),
                    _ => exec::read(qp, None, part, |data| dest.copy_from(data)),
                };
                let descriptor = || describe(&headers, Run { mtu, form });
                match (form, loan) {
                    (Form::Packet, _) => {
                        cx.send(&to.path, headers.emit(len, &mut buffer), len, fill)
                    }
                    (_, Some(loan)) => {
                        local::send_loan(cx, &to.path, descriptor().bytes(), (qp, &loan))
                    }
                    _ => cx.send_descriptor(
                        &to.path,
                        Form::Descriptor,
                        descriptor().bytes(),
                        len,
                        fill,
                    ),
                }?;
                let packets = packet_count(part.len, mtu);
                qp.count_run(Counter::ShmTxPackets, packets);
                let rest = rest.after(part.len);
                let reply = Reply::Read { rest, first: false };
                Ok((rest.len > 0).then_some(Self { psn: psn + packets, reply, ..self }))
            }
        }
    }
}

/// Checks and carries out a request that has a reply of its own.
fn one_sided(qp: &Qp, headers: &Headers, payload: Incoming<'_>) -> Result<Reply, Refusal> {
    let Headers { address, rkey, operand, compare, word, .. } = *headers;
    let execute = |atomic| exec::atomic(qp, None, Remote { address, key: rkey.into() }, atomic);
    let value = payload.to_array().filter(|_| headers.length == 8).map(u64::from_ne_bytes);
    Ok(match (headers.opcode.operation, value) {
        (Operation::Read, _) => read(qp, headers)?,
        (Operation::FetchAdd, _) => Reply::Atomic { original: execute(Atomic::FetchAdd(operand))? },
        (Operation::CompareSwap, _) => {
            Reply::Atomic { original: execute(Atomic::CompareSwap { compare, swap: operand })? }
        }
        (Operation::AtomicWrite, Some(value)) => {
            execute(Atomic::Write(value))?;
            EMPTY_READ
        }
        (Operation::Flush, _) => {
            let is_global = word & 0xf == FLUSH_GLOBAL;
            let needed = if is_global { Access::FLUSH_GLOBAL } else { Access::FLUSH_PERSISTENT };
            exec::flush(qp, range_of(headers), needed, word & FLUSH_WHOLE_REGION != 0)?;
            EMPTY_READ
        }
        (other, _) => {
            return Err(Refusal::invalid(format_args!("a {other:?} with {} bytes", payload.len())));
        }
    })
}

fn read(qp: &Qp, headers: &Headers) -> Result<Reply, Refusal> {
    let rest = range_of(headers);
    exec::check_read(qp, None, rest)?;
    Ok(Reply::Read { rest, first: true })
}
