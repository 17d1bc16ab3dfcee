//! The send or write that is arriving on a connected QP: its checks, placement and completion.

use super::Arrival;
use crate::host::counters::Counter;
use crate::host::log::warning;
use crate::memory::{Dest, Source};
use crate::verbs::{
    Access, Accessor, Completion, CompletionFlags, CompletionOpcode, Event, Qp, RecvWqe, Status,
};
use crate::wire::roce::{Extra, Headers, Nak, Operation, Psn};
use std::fmt::Display;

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
}

impl Refusal {
    #[cold]
    fn new(nak: Nak, status: Option<Status>, reason: impl Display) -> Self {
        Self::Error(Box::new(Violation { nak, status, reason: reason.to_string() }))
    }

    pub fn invalid(reason: impl Display) -> Self {
        Self::new(Nak::InvalidRequest, None, reason)
    }

    pub fn access(reason: impl Display) -> Self {
        Self::new(Nak::RemoteAccess, None, reason)
    }
}

/// Checks that the QP itself allows a kind of remote access.
#[inline]
pub fn check_qp_access(qp: &Qp, needed: Access) -> Result<Accessor, Refusal> {
    if !qp.attr.access.contains(needed) {
        return Err(Refusal::invalid(format_args!("qp_access_flags lack {needed}")));
    }
    Ok(Accessor { qp: qp.number, job: None })
}

#[derive(Debug, Default)]
pub struct Inbound {
    pub expected: Psn,
    /// The operation of a message that has begun and not ended.
    open: Option<Operation>,
    /// Bytes of that message so far.
    placed: u32,
    /// A write's address, key and length.
    write: (u64, u32, u32),
    receive: RecvWqe,
    /// Whether `receive` has left its queue and not completed. UC keeps it for the next message
    /// when one is lost.
    holds_receive: bool,
}

impl Inbound {
    #[inline]
    pub fn is_between_messages(&self) -> bool {
        self.open.is_none()
    }

    pub fn abandon_message(&mut self) {
        self.open = None;
    }

    /// Places one packet of a send or a write. After `NoReceive` nothing has changed.
    #[inline]
    pub fn accept(&mut self, qp: &mut Qp, arrival: &Arrival<'_>) -> Result<(), Refusal> {
        let opcode = arrival.headers.opcode;
        let (position, len, mtu) = (opcode.position, arrival.payload.len() as u32, qp.attr.mtu());
        if self.open != (!position.is_first()).then_some(opcode.operation) {
            let reason =
                format_args!("a {position:?} {:?} packet is out of turn", opcode.operation);
            return Err(Refusal::invalid(reason));
        }
        if len > mtu || (len < mtu && !position.is_last()) {
            return Err(Refusal::invalid(format_args!(
                "a {position:?} packet has {len} bytes, but our path MTU is {mtu}; both ends need the same"
            )));
        }
        let offset = if position.is_first() { 0 } else { self.placed };
        if opcode.operation == Operation::Send {
            self.claim_receive(qp)?;
            self.fill_receive(qp, offset, arrival.payload)?;
        } else {
            self.place_write(qp, offset, arrival)?;
        }
        self.placed = offset.saturating_add(len);
        if !position.is_last() {
            self.open = Some(opcode.operation);
            return Ok(());
        }
        if opcode.extra == Extra::Invalidate {
            let invalidated = qp.pd.keys_mut().invalidate(arrival.headers.word, Some(qp.number));
            invalidated.map_err(|error| {
                Refusal::new(Nak::RemoteAccess, Some(Status::LocalAccess), error)
            })?;
        }
        self.open = None;
        if opcode.operation == Operation::Send || opcode.extra == Extra::Immediate {
            let src_qp = qp.attr.dest_qp_num;
            self.complete(
                qp,
                arrival.headers,
                Completion { byte_len: self.placed, src_qp, ..Completion::default() },
            );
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
        let Headers { opcode, address, rkey, length, .. } = *arrival.headers;
        if opcode.position.is_first() {
            self.write = (address, rkey, length);
        }
        let by = check_qp_access(qp, Access::REMOTE_WRITE)?;
        let ((address, key, total), len) = (self.write, arrival.payload.len());
        let left = (total - offset) as usize;
        if len > left || (len == left) != opcode.position.is_last() {
            let so_far = offset as usize + len;
            return Err(Refusal::invalid(format_args!(
                "a write of {total} bytes brought {so_far}"
            )));
        }
        if opcode.extra == Extra::Immediate {
            self.claim_receive(qp)?;
        }
        // An empty write has its key ignored (IBTA C9-88). Otherwise all that is left is checked,
        // so that a refused write changes nothing.
        if left > 0 {
            let (keys, address) = (qp.pd.keys(), address.wrapping_add(offset.into()));
            let deliver = |mut dest: Dest<'_>| dest.take(len).deliver(arrival.payload);
            keys.write_remote(
                key.into(),
                (address, left as u64),
                Access::REMOTE_WRITE,
                by,
                deliver,
            )
            .map_err(Refusal::access)?;
        }
        Ok(())
    }

    #[inline]
    pub fn claim_receive(&mut self, qp: &mut Qp) -> Result<(), Refusal> {
        self.holds_receive = self.holds_receive || qp.take_receive(&mut self.receive);
        if self.holds_receive { Ok(()) } else { Err(Refusal::NoReceive) }
    }

    #[inline]
    pub fn fill_receive(&self, qp: &Qp, offset: u32, data: Source<'_>) -> Result<(), Refusal> {
        let (needed, capacity) = (u64::from(offset) + data.len() as u64, self.receive.capacity);
        if needed > capacity {
            let reason = format_args!(
                "the message needs at least {needed} bytes; the receive has {capacity}"
            );
            return Err(Refusal::new(Nak::InvalidRequest, Some(Status::LocalLength), reason));
        }
        let placed = qp.receive_pd().keys().scatter(&self.receive.sges, offset.into(), data);
        placed.map_err(|denial| {
            Refusal::new(Nak::RemoteOperation, Some(Status::LocalProtection), denial)
        })
    }

    /// Completes the claimed receive, for a message whose last packet has these headers.
    #[inline]
    pub fn complete(&mut self, qp: &mut Qp, headers: &Headers, mut completion: Completion) {
        completion.wr_id = self.receive.wr_id;
        completion.immediate = headers.word.into();
        completion.opcode = match headers.opcode.operation {
            Operation::Send => CompletionOpcode::Receive,
            _ => CompletionOpcode::ReceiveWriteImmediate,
        };
        completion.flags |= match headers.opcode.extra {
            Extra::None => CompletionFlags::empty(),
            Extra::Immediate => CompletionFlags::WITH_IMM,
            Extra::Invalidate => CompletionFlags::WITH_INV,
        };
        self.holds_receive = false;
        qp.complete_receive(completion, headers.solicited);
    }

    /// Takes the QP to the error state. The claimed receive reports why, or else an event does.
    #[cold]
    pub fn fail(&mut self, qp: &mut Qp, from: std::net::IpAddr, violation: &Violation) {
        let Violation { nak, status, reason } = violation;
        Counter::RefusedRequests.increment();
        qp.enter_error();
        let is_access = *nak == Nak::RemoteAccess;
        if std::mem::take(&mut self.holds_receive) {
            let otherwise =
                if is_access { Status::LocalAccess } else { Status::RemoteInvalidRequest };
            let status = status.unwrap_or(otherwise);
            qp.explain(self.receive.wr_id, status, format_args!("from {from}: {reason}"));
            qp.fail_receive(self.receive.wr_id, status);
        } else {
            warning!("QP {:#x} refuses a request from {from} and fails: {reason}", qp.number);
            qp.raise(if is_access { Event::QpAccessError } else { Event::QpRequestError });
        }
    }

    pub fn flush(&mut self, qp: &mut Qp) {
        if std::mem::take(&mut self.holds_receive) {
            qp.fail_receive(self.receive.wr_id, Status::Flushed);
        }
    }
}
