//! Turning a send request into packets, for all three services.

use super::Connection;
use crate::transport::{NotSent, Outlet, Path};
use crate::verbs::{Access, Operation, Payload, Qp, SendFlags, SendWqe, Status};
use crate::wire::roce::{self, Extra, Headers, Opcode, Position, Psn, Service};

/// Why a request cannot be carried out.
#[derive(Debug)]
pub struct Failure {
    pub status: Status,
    pub reason: String,
}

impl Failure {
    #[cold]
    pub fn new(status: Status, reason: impl std::fmt::Display) -> Self {
        Self { status, reason: reason.to_string() }
    }

    /// A full link is no failure.
    pub fn of(not_sent: NotSent) -> Option<Self> {
        match not_sent {
            NotSent::Blocked => None,
            NotSent::Denied(denial) => Some(Self::new(Status::LocalProtection, denial)),
        }
    }
}

/// How many PSNs a request takes.
#[inline]
pub fn psn_count(wqe: &SendWqe, mtu: u32) -> u32 {
    match wqe.wr.operation {
        Operation::Bind(_) | Operation::LocalInvalidate { .. } => 0,
        Operation::Flush { .. } => 1,
        _ => packet_count(wqe.len, mtu),
    }
}

/// An empty message still takes a packet.
#[inline]
pub fn packet_count(len: u32, mtu: u32) -> u32 {
    (len.saturating_sub(1) >> mtu.trailing_zeros()) + 1
}

/// What happens once, before a request's first packet: its checks, or all of a local operation.
#[inline]
pub fn begin(qp: &Qp, wqe: &SendWqe, payload: Payload<'_>) -> Result<(), Failure> {
    let (len, limit) = (wqe.len, qp.pd.adapter().limits.max_msg_size);
    let wrong_length =
        |rule| Failure::new(Status::LocalLength, format_args!("{len} bytes; {rule}"));
    match &wqe.wr.operation {
        Operation::Bind(bind) => {
            let bound = qp.pd.keys_mut().bind(bind, qp.number);
            bound.map_err(|error| Failure::new(Status::MwBind, error))
        }
        &Operation::LocalInvalidate { key } => {
            let invalidated = qp.pd.keys_mut().invalidate(key, None);
            invalidated.map_err(|error| Failure::new(Status::LocalQpOperation, error))
        }
        Operation::CompareSwap { .. }
        | Operation::FetchAdd { .. }
        | Operation::AtomicWrite { .. }
            if len != 8 =>
        {
            Err(wrong_length(format_args!("an atomic has 8")))
        }
        _ if len > limit => Err(wrong_length(format_args!("max_msg_sz is {limit}"))),
        // A single packet's keys are checked as it is filled.
        operation if operation.fetches() || len > qp.attr.mtu() => {
            let needed = if operation.fetches() { Access::LOCAL_WRITE } else { Access::empty() };
            let checked = qp.pd.keys().check_local(payload.sges(), needed);
            checked.map_err(|denial| Failure::new(Status::LocalProtection, denial))
        }
        _ => Ok(()),
    }
}

/// One packet of a request.
pub struct Segment {
    pub headers: Headers,
    offset: u32,
    len: u32,
}

impl Segment {
    /// The packet that has `psn` and starts `offset` bytes into its request. A read asks for
    /// `span` bytes at most, and anything else carries that many at most.
    #[inline]
    pub fn new(
        service: Service,
        to: &Connection,
        wqe: &SendWqe,
        psn: Psn,
        offset: u32,
        span: u32,
    ) -> Self {
        use roce::Operation as Wire;
        let mut len = span.min(wqe.len - offset);
        let position = Position::new(offset == 0, offset + len == wqe.len);
        let mut headers = Headers::new(Opcode::only(service, Wire::Send), to.dest_qp, psn);
        let with_immediate =
            |value: Option<u64>| value.map(|value| (Extra::Immediate, value as u32));
        let (operation, remote, extra) = match wqe.wr.operation {
            Operation::Send { immediate } => (Wire::Send, None, with_immediate(immediate)),
            Operation::SendInvalidate { key } => (Wire::Send, None, Some((Extra::Invalidate, key))),
            Operation::Write { remote, immediate } => {
                (Wire::Write, Some(remote), with_immediate(immediate))
            }
            Operation::AtomicWrite { remote } => (Wire::AtomicWrite, Some(remote), None),
            Operation::Read { remote } => (Wire::Read, Some(remote), None),
            Operation::CompareSwap { remote, compare, swap } => {
                (headers.compare, headers.operand) = (compare, swap);
                (Wire::CompareSwap, Some(remote), None)
            }
            Operation::FetchAdd { remote, add } => {
                headers.operand = add;
                (Wire::FetchAdd, Some(remote), None)
            }
            Operation::Flush { remote, len: extent, placement, selectivity } => {
                (headers.word, len) = (u32::from(selectivity) << 4 | u32::from(placement), extent);
                (Wire::Flush, Some(remote), None)
            }
            Operation::Bind(_) | Operation::LocalInvalidate { .. } => {
                unreachable!("a local operation has no PSN")
            }
        };
        headers.opcode.operation = operation;
        if let Some(remote) = remote {
            headers.address = remote.address.wrapping_add(offset.into());
            headers.rkey = remote.key as u32;
            headers.length = if operation == Wire::Write { wqe.len } else { len };
        }
        if matches!(operation, Wire::Send | Wire::Write) {
            headers.opcode.position = position;
            if position.is_last() {
                (headers.opcode.extra, headers.word) = extra.unwrap_or((Extra::None, 0));
                headers.solicited = wqe.wr.flags.contains(SendFlags::SOLICITED)
                    && (operation == Wire::Send || extra.is_some());
            }
        }
        Self { headers, offset, len: if headers.opcode.has_payload() { len } else { 0 } }
    }

    #[inline]
    pub fn send(
        &self,
        qp: &Qp,
        path: &Path,
        payload: Payload<'_>,
        out: &mut impl Outlet,
    ) -> Result<(), NotSent> {
        let (len, mut buffer) = (self.len as usize, [0; roce::MAX_HEADERS_LEN]);
        out.send(path, self.headers.emit(len, &mut buffer), len, |dest| {
            payload.read(&qp.pd, self.offset, dest)
        })
    }
}
