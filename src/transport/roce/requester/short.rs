//! Short sends and writes to a process on the same device, while nothing else is outstanding.
//!
//! Each is one packet at any MTU and takes no part of the window, so most of the requester has
//! nothing to do. Whatever does not fit that is left to it.

use super::{Position, Requester, timeouts};
use crate::host::clock::{Clock, Time};
use crate::memory::CopyRun;
use crate::transport::{Form, ShortSink, ShortWriter, local};
use crate::verbs::{Operation, Qp, QpState, Remote, SendFlags, SendQueue, SendWqe, Status};
use crate::wire::local::{MAX_SHORT_DATA, RoceDescriptor as Descriptor};
use crate::wire::roce::{self, Extra, Opcode, Psn, Service};

/// So many fill a small part of a ring, and fit what is kept for a busy QP.
pub(super) const MAX_OUTSTANDING: u32 = 1024;

pub const ACK: u8 = opcode(roce::Operation::Ack, Extra::None);
pub const SEND: u8 = opcode(roce::Operation::Send, Extra::None);
pub const SEND_IMMEDIATE: u8 = opcode(roce::Operation::Send, Extra::Immediate);
pub const WRITE: u8 = opcode(roce::Operation::Write, Extra::None);
pub const WRITE_IMMEDIATE: u8 = opcode(roce::Operation::Write, Extra::Immediate);

const _: () = assert!(SEND_IMMEDIATE == SEND + 1 && WRITE_IMMEDIATE == WRITE + 1);

const fn opcode(operation: roce::Operation, extra: Extra) -> u8 {
    Opcode { extra, ..Opcode::only(Service::Rc, operation) }.encode()
}

#[inline]
pub(super) fn is_short(wqe: &SendWqe) -> bool {
    wqe.len <= MAX_SHORT_DATA
        && matches!(wqe.wr.operation, Operation::Send { .. } | Operation::Write { .. })
}

/// `None` unless it `is_short`.
#[inline(always)]
fn describe(wqe: &SendWqe, dest_qp: u32, psn: Psn) -> Option<Descriptor> {
    let (opcode, Remote { address, key }, immediate) = match wqe.wr.operation {
        _ if wqe.len > MAX_SHORT_DATA => return None,
        Operation::Send { immediate } => (SEND, Remote { address: 0, key: 0 }, immediate),
        Operation::Write { remote, immediate } => (WRITE, remote, immediate),
        _ => return None,
    };
    let is_solicited = wqe.wr.flags.contains(SendFlags::SOLICITED);
    Some(Descriptor {
        opcode: opcode + u8::from(immediate.is_some()),
        flags: Descriptor::ACK_REQUEST | (u8::from(is_solicited) * Descriptor::SOLICITED),
        mtu: MAX_SHORT_DATA as u16,
        dest_qp,
        psn: psn.get(),
        word: immediate.unwrap_or(0) as u32,
        address,
        key: key as u32,
        length: wqe.len,
    })
}

impl Requester {
    /// Whether every outstanding request is short and has left, with no trouble so far.
    pub(super) fn has_only_short(&self, qp: &Qp, sq: &SendQueue) -> bool {
        self.form != Form::Packet
            && qp.state() == QpState::Rts
            && sq.head() >= self.short_from
            && (self.cursor, self.next, self.cursor_psn)
                == (self.begun, self.next_new, self.next_new)
            && (self.rnr_naks, self.gap_handled) == (0, false)
            && self.doomed.is_none()
            && qp.faults.is_empty()
            && self.timed.is_none()
            && self.probes.is_empty()
            && self.window.as_ref().is_none_or(|window| window.is_idle())
    }

    /// See [`crate::transport::Transport::transmit_short`].
    #[inline(always)]
    pub fn transmit_short(
        &mut self,
        qp: &Qp,
        sq: &SendQueue,
        writer: &dyn ShortWriter,
        now: impl Clock,
    ) -> Option<Time> {
        if !self.is_short {
            return self.is_idle(sq).then_some(Time::NEVER);
        }
        local::send_each(writer, sq.tail() - self.cursor, |sink, run| {
            self.send_short(qp, sq, sink, run)
        })?;
        if self.cursor == sq.head() {
            return Some(Time::NEVER);
        }
        self.timer.start_as_usual(now(), || timeouts::limit(&qp.attr));
        Some(self.timer.deadline())
    }

    #[inline(never)]
    fn send_short(
        &mut self,
        qp: &Qp,
        sq: &SendQueue,
        sink: &dyn ShortSink,
        run: Option<&mut CopyRun>,
    ) -> Option<()> {
        let (request, psn) = (self.cursor, self.next);
        if request - sq.head() >= MAX_OUTSTANDING.into() {
            return None;
        }
        let (wqe, payload) = (sq.wqe(request), sq.payload(request));
        let descriptor = describe(wqe, qp.attr.dest_qp_num, psn)?;
        local::send_short(sink, descriptor, (qp, payload, wqe.len as usize), run).then_some(())?;
        self.newest = Position { request, first: psn, psn };
        (self.cursor, self.begun) = (request + 1, request + 1);
        (self.next, self.next_new, self.cursor_psn) = (psn + 1, psn + 1, psn + 1);
        Some(())
    }

    /// `None` if the ACK needs more than this.
    #[inline(always)]
    pub fn receive_short_ack(&mut self, qp: &mut Qp, sq: &mut SendQueue, psn: Psn) -> Option<()> {
        let count = u64::from(psn.since(self.unacked)) + 1;
        if !self.is_short || count > self.cursor - sq.head() {
            return None;
        }
        (self.unacked, self.head_psn) = (psn + 1, psn + 1);
        self.timer.answered();
        for _ in 0..count {
            // A completion may overrun the CQ.
            if qp.state() != QpState::Error {
                sq.complete(qp, Status::Success);
            }
        }
        Some(())
    }
}
