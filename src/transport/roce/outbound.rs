//! Turning a send request into packets or descriptors, for every service.

use super::Connection;
use super::descriptor::{Run, describe};
use crate::host::counters::Counter;
use crate::memory::{Dest, Loan};
use crate::transport::{Context, Form, NotSent, Path, local};
use crate::verbs::exec::WrError;
use crate::verbs::{Operation, Payload, Qp, SendFlags, SendWqe};
use crate::wire::roce::{self, Extra, Headers, Position, Psn};

/// How many PSNs a request takes.
#[inline]
pub fn psn_count(wqe: &SendWqe, mtu: u32) -> u32 {
    match wqe.wr.operation {
        _ if wqe.wr.operation.is_local() => 0,
        Operation::Flush { .. } => 1,
        _ => packet_count(wqe.len, mtu),
    }
}

/// An empty message still takes a packet.
#[inline]
pub fn packet_count(len: u32, mtu: u32) -> u32 {
    (len.saturating_sub(1) >> mtu.trailing_zeros()) + 1
}

/// One packet of a request, or a run of them.
pub struct Segment {
    pub headers: Headers,
    offset: u32,
    len: u32,
    form: Form,
}

impl Segment {
    /// The packet that has `psn` and starts `offset` bytes into its request. A read asks for
    /// `span` bytes at most, and anything else carries that many at most.
    #[inline]
    pub fn new(to: &Connection, wqe: &SendWqe, psn: Psn, offset: u32, span: u32) -> Self {
        use roce::Operation as Wire;
        let mut len = span.min(wqe.len - offset);
        let position = Position::new(offset == 0, offset + len == wqe.len);
        let mut headers = to.headers(Wire::Send, psn);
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
        let len = if headers.opcode.has_payload() { len } else { 0 };
        Self { headers, offset, len, form: Form::Packet }
    }

    /// A read is answered in any case. Only its first piece has AckReq, so that a responder can count
    /// reads as the program does.
    #[inline]
    pub fn ask_for_ack(&mut self, asks: bool) {
        let is_later_piece =
            self.headers.opcode.operation == roce::Operation::Read && self.offset > 0;
        self.headers.ack_request = asks && !is_later_piece;
    }

    /// `Loan` is for a read that takes one.
    #[inline]
    pub fn in_form(self, form: Form) -> Self {
        Self { form, ..self }
    }

    #[inline]
    pub fn packets(&self, mtu: u32) -> u32 {
        packet_count(self.len, mtu)
    }

    /// Sends a loan of its data.
    pub fn lend<E>(
        &self,
        qp: &Qp,
        path: &Path,
        loan: Loan,
        cx: &mut impl Context,
    ) -> Result<(), NotSent<E>> {
        let run = Run { mtu: qp.attr.mtu(), form: Form::Loan };
        local::send_loan(
            cx,
            path,
            describe(&self.headers, run).bytes(),
            (qp, &loan.shortened(self.len)),
        )?;
        qp.count_run(Counter::ShmTxPackets, self.packets(run.mtu));
        Ok(())
    }

    pub fn empty(headers: Headers) -> Self {
        Self { headers, offset: 0, len: 0, form: Form::Packet }
    }

    #[inline]
    pub fn send(
        &self,
        qp: &Qp,
        path: &Path,
        payload: Payload<'_>,
        cx: &mut impl Context,
    ) -> Result<(), NotSent<WrError>> {
        self.send_after(qp, path, payload, cx, || ())
    }

    /// Calls `last_step` once it is certain that the packet leaves, and before it does.
    #[inline]
    pub fn send_after(
        &self,
        qp: &Qp,
        path: &Path,
        payload: Payload<'_>,
        cx: &mut impl Context,
        last_step: impl FnOnce(),
    ) -> Result<(), NotSent<WrError>> {
        let (len, mut buffer) = (self.len as usize, [0; roce::MAX_HEADERS_LEN]);
        let fill = |dest: Dest<'_>| {
            payload.read(&qp.pd, self.offset, dest)?;
            last_step();
            Ok(())
        };
        if self.form == Form::Packet {
            return cx.send(path, self.headers.emit(len, &mut buffer), len, fill);
        }
        let run = Run { mtu: qp.attr.mtu(), form: self.form };
        cx.send_descriptor(
            path,
            Form::Descriptor,
            describe(&self.headers, run).bytes(),
            len,
            fill,
        )?;
        qp.count_run(Counter::ShmTxPackets, self.packets(run.mtu));
        Ok(())
    }
}
