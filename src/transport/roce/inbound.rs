//! The send or write that is arriving on a connected QP: the order and lengths of its packets.

use super::Arrival;
use crate::host::counters::Counter;
use crate::host::log::warning;
use crate::memory::Incoming;
use crate::verbs::check::stale;
use crate::verbs::exec::{self, Delivery, Range, Receive};
use crate::verbs::{Event, Qp, Status};
use crate::wire::roce::{Extra, Headers, Nak, Operation, Position, Psn, Srqn};
use std::fmt::Display;
use std::net::IpAddr;

/// Why a request was not carried out (IBTA 9.9.3).
#[derive(Debug)]
pub enum Refusal {
    NoReceive,
    Error(Box<Violation>),
}

#[derive(Debug)]
pub struct Violation {
    pub nak: Nak,
    /// For the receive, if the fault lies with it.
    pub status: Option<Status>,
    pub reason: String,
    /// If it is a rule of the verbs that was broken.
    pub cause: Option<exec::Error>,
}

impl Violation {
    /// The request is not going to be executed.
    pub fn count(&self, qp: &Qp, from: IpAddr) {
        qp.count(Counter::RefusedRequests);
        self.cause.inspect(|cause| stale::on_refusal(qp.number, from, cause));
    }
}

impl Refusal {
    #[cold]
    fn new(nak: Nak, cause: Option<exec::Error>, reason: impl Display) -> Self {
        let status = cause.and_then(|cause| cause.receive_status());
        Self::Error(Box::new(Violation { nak, status, reason: reason.to_string(), cause }))
    }

    pub fn invalid(reason: impl Display) -> Self {
        Self::new(Nak::InvalidRequest, None, reason)
    }

    #[cold]
    pub fn foreign_srq(srq: Srqn) -> Self {
        let reason = format_args!("its XRC domain has no SRQ {:#x}", srq.get());
        Self::new(Nak::InvalidRdRequest, None, reason)
    }
}

impl From<exec::Error> for Refusal {
    #[cold]
    fn from(error: exec::Error) -> Self {
        use exec::Error::*;
        let nak = match error {
            NoReceive => return Self::NoReceive,
            QpAccess(_)
            | Unsupported(_)
            | Misaligned { .. }
            | TooLong { .. }
            | ReceiveTooShort { .. } => Nak::InvalidRequest,
            RemoteKey(_) | Invalidation { .. } => Nak::RemoteAccess,
            ReceiveKey(_) => Nak::RemoteOperation,
        };
        Self::new(nak, Some(error), error)
    }
}

/// The memory that a packet's RETH names.
#[inline]
pub fn range_of(headers: &Headers) -> Range {
    Range { key: headers.rkey.into(), address: headers.address, len: headers.length }
}

/// What the last packet of a message says of it.
#[inline]
pub fn delivery(headers: &Headers, len: u32, src_qp: u32) -> Delivery {
    let &Headers { opcode, word, solicited, .. } = headers;
    Delivery {
        is_write: opcode.operation == Operation::Write,
        immediate: (opcode.extra == Extra::Immediate).then_some(word.into()),
        invalidated: (opcode.extra == Extra::Invalidate).then_some(word),
        is_solicited: solicited,
        len,
        src_qp,
        ..Delivery::default()
    }
}

#[derive(Debug, Default)]
pub struct Inbound {
    pub expected: Psn,
    /// UC keeps it for the next message when one is lost.
    pub receive: Receive,
    /// The operation of a message that has begun and not ended.
    open: Option<Operation>,
    /// Bytes of that message so far.
    placed: u32,
    write: Range,
}

impl Inbound {
    #[inline]
    pub fn is_between_messages(&self) -> bool {
        self.open.is_none()
    }

    pub fn abandon_message(&mut self) {
        self.open = None;
    }

    /// Places one packet or run of a send or a write. After `NoReceive` nothing has changed.
    #[inline]
    pub fn accept(&mut self, qp: &mut Qp, arrival: &Arrival<'_>) -> Result<(), Refusal> {
        let opcode = arrival.headers.opcode;
        let (position, len, mtu) = (opcode.position, arrival.payload.len() as u32, qp.attr.mtu());
        if self.open != (!position.is_first()).then_some(opcode.operation) {
            let reason =
                format_args!("a {position:?} {:?} packet is out of turn", opcode.operation);
            return Err(Refusal::invalid(reason));
        }
        let first_len = arrival.first_len();
        let ends_early = !position.is_last() && (len == 0 || len & (mtu - 1) != 0);
        if first_len > mtu || first_len < mtu.min(len) || ends_early {
            let position =
                Position::new(position.is_first(), position.is_last() && first_len == len);
            return Err(Refusal::invalid(format_args!(
                "a {position:?} packet has {first_len} bytes, but our path MTU is {mtu}; both ends need the same"
            )));
        }
        let offset = if position.is_first() { 0 } else { self.placed };
        if opcode.operation == Operation::Send {
            self.receive.store(qp, offset, arrival.payload, u64::from(offset) + u64::from(len))?;
        } else {
            self.place_write(qp, offset, arrival)?;
        }
        let placed = offset.saturating_add(len);
        if !position.is_last() {
            (self.open, self.placed) = (Some(opcode.operation), placed);
            return Ok(());
        }
        if opcode.extra == Extra::Invalidate {
            exec::invalidate(qp, arrival.headers.word)?;
        }
        self.open = None;
        qp.count_message(placed);
        if opcode.operation == Operation::Send || opcode.extra == Extra::Immediate {
            let delivery = delivery(arrival.headers, placed, qp.attr.dest_qp_num);
            self.receive.complete(qp, Delivery { job_id: qp.srq_tag, ..delivery });
        }
        Ok(())
    }

    #[inline]
    fn place_write(
        &mut self,
        qp: &mut Qp,
        offset: u32,
        arrival: &Arrival<'_>,
    ) -> Result<(), Refusal> {
        let opcode = arrival.headers.opcode;
        if opcode.position.is_first() {
            self.write = range_of(arrival.headers);
        }
        let (total, so_far) = (self.write.len as usize, offset as usize + arrival.payload.len());
        if so_far > total || (so_far == total) != opcode.position.is_last() {
            return Err(Refusal::invalid(format_args!(
                "a write of {total} bytes brought {so_far}"
            )));
        }
        if opcode.extra == Extra::Immediate {
            // Its first packet would fail before the last took a receive.
            if arrival.packets() > 1 {
                exec::check_write(qp, None, self.write)?;
            }
            self.claim_for_write(qp)?;
        }
        // The first packet has checked the whole range.
        if let (Incoming::Here(data), 1..) = (arrival.payload, offset)
            && !data.is_empty()
            && exec::write_short(qp, None, self.write.after(offset), data)
        {
            return Ok(());
        }
        Ok(exec::write(qp, None, self.write, offset, arrival.payload)?)
    }

    /// Takes the receive for a write's immediate.
    pub fn claim_for_write(&mut self, qp: &mut Qp) -> Result<(), exec::Error> {
        // An empty write checks the QP's rights alone, and they come before the receive.
        exec::check_write(qp, None, Range::default())?;
        self.receive.claim(qp).map(drop)
    }

    /// Takes the QP to the error state. The claimed receive reports why, or else an event does.
    #[cold]
    pub fn fail(&mut self, qp: &mut Qp, from: IpAddr, violation: &Violation) {
        let Violation { nak, status, reason, .. } = violation;
        violation.count(qp, from);
        qp.enter_error();
        let is_access = matches!(nak, Nak::RemoteAccess | Nak::InvalidRdRequest);
        if self.receive.is_claimed() {
            let otherwise =
                if is_access { Status::LocalAccess } else { Status::RemoteInvalidRequest };
            self.receive.fail(
                qp,
                status.unwrap_or(otherwise),
                format_args!("from {from}: {reason}"),
            );
        } else {
            warning!("QP {:#x} refuses a request from {from} and fails: {reason}", qp.number);
            qp.raise(if is_access { Event::QpAccessError } else { Event::QpRequestError });
        }
    }
}
