//! The RC responder (IBTA 9.7.4 and 9.7.5): executes requests in PSN order, each once, and
//! answers them.

use super::inbound::{Inbound, Refusal, check_qp_access};
use super::outbound::packet_count;
use super::{Arrival, Connection};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::host::settings::Limits;
use crate::memory::Source;
use crate::transport::{AckDelay, NotSent, Outlet};
use crate::verbs::{Access, Accessor, Qp};
use crate::wire::roce::{self, Headers, Nak, Opcode, Operation, Position, Psn, Service, Syndrome};
use std::collections::VecDeque;
use std::sync::atomic::{self, Ordering::SeqCst};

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
        address: u64,
        key: u32,
        len: u32,
        first: bool,
    },
    Atomic {
        original: u64,
    },
    /// To a duplicate that can no longer be answered. It may be a late copy of a request that has
    /// long completed, so our own QP does not fail.
    Refused(Nak),
}

const EMPTY_READ: Reply = Reply::Read { address: 0, key: 0, len: 0, first: true };

/// A reply that has yet to leave.
#[derive(Clone, Copy, Debug)]
struct Queued {
    psn: Psn,
    /// As it was when the request was executed.
    msn: u32,
    reply: Reply,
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
    pub ack: AckDelay,
    /// How many messages were executed.
    msn: u32,
    /// In PSN order. An ACK or a NAK waits behind them.
    replies: VecDeque<Queued>,
    nak: Option<(Psn, Syndrome)>,
    told: Told,
    /// The latest atomics' results, since a duplicate must not execute again.
    atomics: VecDeque<(Psn, u64)>,
}

impl Responder {
    #[inline]
    pub fn receive(
        &mut self,
        qp: &mut Qp,
        inbound: &mut Inbound,
        to: &Connection,
        arrival: &Arrival<'_>,
        now: Time,
        out: &mut impl Outlet,
    ) {
        let psn = arrival.headers.psn;
        if self.must_reply_before(arrival.headers, inbound.expected) {
            let _ = self.transmit(qp, inbound, to, now, out);
            if !qp.state().receives() {
                return;
            }
        }
        if psn == inbound.expected {
            match self.execute(qp, inbound, arrival, now) {
                Ok(()) => (self.told, self.nak) = (Told::Nothing, None),
                Err(refusal) => self.refuse(qp, inbound, to, psn, &refusal),
            }
        } else if psn.precedes(inbound.expected) {
            self.repeat(qp, inbound.expected, arrival.headers);
        } else {
            self.report_gap(inbound.expected, psn);
        }
        if self.nak.is_some() || self.replies.len() >= DEPTH {
            let _ = self.transmit(qp, inbound, to, now, out);
        }
    }

    /// Replies leave together when the packets at hand end. But a read's data is fetched as it
    /// leaves and must not show later writes, and a duplicate would cancel them.
    #[inline]
    fn must_reply_before(&self, next: &Headers, expected: Psn) -> bool {
        let is_read = |queued: &Queued| matches!(queued.reply, Reply::Read { .. });
        !self.replies.is_empty()
            && (next.psn != expected
                || next.opcode.operation != Operation::Read && self.replies.iter().any(is_read))
    }

    #[inline]
    fn execute(
        &mut self,
        qp: &mut Qp,
        inbound: &mut Inbound,
        arrival: &Arrival<'_>,
        now: Time,
    ) -> Result<(), Refusal> {
        let headers = arrival.headers;
        let mut psns = 1;
        if matches!(headers.opcode.operation, Operation::Send | Operation::Write) {
            inbound.accept(qp, arrival)?;
            self.ack.owe(now, headers.ack_request, headers.opcode.position.is_last());
        } else {
            if !inbound.is_between_messages() {
                return Err(Refusal::invalid("a read or an atomic interrupts a message"));
            }
            if qp.attr.max_dest_rd_atomic == 0 || self.replies.len() >= 2 * DEPTH {
                let limit = qp.attr.max_dest_rd_atomic;
                let reason =
                    format_args!("too many reads and atomics; max_dest_rd_atomic is {limit}");
                return Err(Refusal::invalid(reason));
            }
            let reply = one_sided(qp, headers, arrival.payload)?;
            match reply {
                Reply::Read { len, .. } => psns = packet_count(len, qp.attr.mtu()),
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
            });
            // The reply acknowledges all before it.
            self.ack.sent(now);
        }
        inbound.expected = headers.psn + psns;
        self.msn = self.msn.wrapping_add(headers.opcode.position.is_last().into());
        Ok(())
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
                Counter::RnrNaksSent.increment();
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
        Counter::DuplicatePackets.increment();
        let psn = headers.psn;
        let reply = match headers.opcode.operation {
            Operation::Send | Operation::Write => {
                if headers.ack_request {
                    self.ack.owe_now();
                }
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
            // The requester has gone back, and will ask again for all that follows.
            self.replies.retain(|queued| queued.psn.precedes(psn));
            if self.replies.len() < DEPTH {
                self.replies.push_back(Queued { psn, msn: self.msn, reply });
            }
        }
    }

    /// One NAK for a gap, and another if the requester has gone back and left the same gap.
    fn report_gap(&mut self, expected: Psn, arrived: Psn) {
        Counter::OutOfSequencePackets.increment();
        match self.told {
            Told::NotReady => return,
            Told::Missing(latest) if latest.precedes(arrived) => {}
            _ => self.nak = Some((expected, Syndrome::Nak(Nak::Sequence))),
        }
        self.told = Told::Missing(arrived);
    }

    #[inline]
    pub fn has_due(&self, now: Time) -> bool {
        self.ack.deadline() <= now || self.nak.is_some() || !self.replies.is_empty()
    }

    /// Sends what is due, until the link is full.
    pub fn transmit(
        &mut self,
        qp: &mut Qp,
        inbound: &Inbound,
        to: &Connection,
        now: Time,
        out: &mut impl Outlet,
    ) -> Result<(), NotSent> {
        while let Some(&queued @ Queued { psn, msn, .. }) = self.replies.front() {
            match queued.send(qp, to, out) {
                Ok(Some(reply)) => self.replies[0] = Queued { psn: psn + 1, msn, reply },
                Ok(None) => _ = self.replies.pop_front(),
                Err(NotSent::Denied(denial)) => {
                    // The region went away in the middle of the read.
                    self.replies.clear();
                    self.refuse(qp, &mut Inbound::default(), to, psn, &Refusal::access(denial));
                }
                Err(blocked) => return Err(blocked),
            }
        }
        let ack =
            (self.ack.deadline() <= now).then_some((inbound.expected.previous(), Syndrome::Ack));
        if let Some((psn, syndrome)) = self.nak.or(ack) {
            send_ack(syndrome, psn, self.msn, to, out)?;
            self.nak = None;
            self.ack.sent(now);
        }
        Ok(())
    }
}

fn response(operation: Operation, to: &Connection, psn: Psn, msn: u32) -> Headers {
    Headers { msn, ..Headers::new(Opcode::only(Service::Rc, operation), to.dest_qp, psn) }
}

/// Sends a response that has no payload.
#[inline]
fn send_bare(headers: &Headers, to: &Connection, out: &mut impl Outlet) -> Result<(), NotSent> {
    out.send(&to.path, headers.emit(0, &mut [0; roce::MAX_HEADERS_LEN]), 0, |_| Ok(()))
}

/// Sends an ACK or a NAK.
#[inline]
fn send_ack(
    syndrome: Syndrome,
    psn: Psn,
    msn: u32,
    to: &Connection,
    out: &mut impl Outlet,
) -> Result<(), NotSent> {
    send_bare(&Headers { syndrome, ..response(Operation::Ack, to, psn, msn) }, to, out)
}

impl Queued {
    /// Sends one packet of the reply; returns what is left of it.
    fn send(
        self,
        qp: &Qp,
        to: &Connection,
        out: &mut impl Outlet,
    ) -> Result<Option<Reply>, NotSent> {
        let Self { psn, msn, reply } = self;
        let mut buffer = [0; roce::MAX_HEADERS_LEN];
        match reply {
            Reply::Atomic { original } => {
                let headers =
                    Headers { operand: original, ..response(Operation::AtomicAck, to, psn, msn) };
                send_bare(&headers, to, out).map(|()| None)
            }
            Reply::Refused(nak) => send_ack(Syndrome::Nak(nak), psn, msn, to, out).map(|()| None),
            Reply::Read { address, key, len, first } => {
                let part = len.min(qp.attr.mtu());
                let mut headers = response(Operation::ReadResponse, to, psn, msn);
                headers.opcode.position = Position::new(first, part == len);
                let by = Accessor { qp: qp.number, job: None };
                out.send(
                    &to.path,
                    headers.emit(part as usize, &mut buffer),
                    part as usize,
                    |dest| {
                        if part == 0 {
                            return Ok(());
                        }
                        let (range, copy) =
                            ((address, part.into()), |data: Source<'_>| dest.copy_from(data));
                        qp.pd.keys().read_remote(key.into(), range, Access::REMOTE_READ, by, copy)
                    },
                )?;
                let address = address.wrapping_add(part.into());
                Ok((part < len).then(|| Reply::Read {
                    address,
                    key,
                    len: len - part,
                    first: false,
                }))
            }
        }
    }
}

/// Checks and carries out a request that has a reply of its own.
fn one_sided(qp: &Qp, headers: &Headers, payload: Source<'_>) -> Result<Reply, Refusal> {
    let Headers { address, rkey, operand, compare, .. } = *headers;
    let on_word = |needed: Access, action: &dyn Fn(&atomic::AtomicU64) -> u64| {
        let by = check_qp_access(qp, needed)?;
        let misaligned =
            || Refusal::invalid(format_args!("{address:#x} is not aligned for an atomic"));
        if !address.is_multiple_of(8) {
            return Err(misaligned());
        }
        let original = qp.pd.keys().write_remote(rkey.into(), (address, 8), needed, by, |dest| {
            dest.into_atomic().map(action)
        });
        original.map_err(Refusal::access)?.ok_or_else(misaligned)
    };
    let atomic = |original| Reply::Atomic { original };
    match headers.opcode.operation {
        Operation::Read => read(qp, headers),
        Operation::FetchAdd => {
            on_word(Access::REMOTE_ATOMIC, &|word| word.fetch_add(operand, SeqCst)).map(atomic)
        }
        Operation::CompareSwap => on_word(Access::REMOTE_ATOMIC, &|word| {
            let (Ok(original) | Err(original)) =
                word.compare_exchange(compare, operand, SeqCst, SeqCst);
            original
        })
        .map(atomic),
        Operation::AtomicWrite if (headers.length, payload.len()) == (8, 8) => {
            let mut value = [0; 8];
            payload.read_start(&mut value);
            on_word(Access::REMOTE_WRITE, &|word| word.swap(u64::from_ne_bytes(value), SeqCst))
                .map(|_| EMPTY_READ)
        }
        Operation::Flush => flush(qp, headers),
        other => Err(Refusal::invalid(format_args!("a {other:?} with {} bytes", payload.len()))),
    }
}

fn read(qp: &Qp, headers: &Headers) -> Result<Reply, Refusal> {
    let Headers { address, rkey: key, length: len, .. } = *headers;
    let by = check_qp_access(qp, Access::REMOTE_READ)?;
    if len > qp.pd.adapter().limits.max_msg_size {
        return Err(Refusal::invalid(format_args!("a read of {len} bytes exceeds max_msg_sz")));
    }
    if len > 0 {
        let keys = qp.pd.keys();
        keys.read_remote(key.into(), (address, len.into()), Access::REMOTE_READ, by, |_| ())
            .map_err(Refusal::access)?;
    }
    Ok(Reply::Read { address, key, len, first: true })
}

/// Earlier writes are already in memory, so a flush to global visibility is a fence.
fn flush(qp: &Qp, headers: &Headers) -> Result<Reply, Refusal> {
    let needed = if headers.word & 0xf == FLUSH_GLOBAL {
        Access::FLUSH_GLOBAL
    } else {
        Access::FLUSH_PERSISTENT
    };
    let by = check_qp_access(qp, needed)?;
    let (keys, key) = (qp.pd.keys(), headers.rkey.into());
    let whole = keys.remote_extent(key).filter(|_| headers.word & FLUSH_WHOLE_REGION != 0);
    let range = whole.unwrap_or((headers.address, headers.length.into()));
    keys.read_remote(key, range, needed, by, |_| ()).map_err(Refusal::access)?;
    atomic::fence(SeqCst);
    Ok(EMPTY_READ)
}
