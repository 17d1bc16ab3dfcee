//! Short sends and writes from a process on the same device, while nothing else is going on.

use super::{Responder, Told, hold_reports};
use crate::memory::Source;
use crate::transport::roce::inbound::Inbound;
use crate::transport::roce::requester::short::{ACK, SEND, SEND_IMMEDIATE, WRITE, WRITE_IMMEDIATE};
use crate::transport::{Handled, ShortWriter, local};
use crate::verbs::Qp;
use crate::verbs::exec::{self, Delivery, Range};
use crate::wire::local::{MAX_SHORT_DATA, RoceDescriptor as Descriptor};

impl Responder {
    #[inline(always)]
    pub fn owes_ack(&self) -> bool {
        self.owes_ack
    }

    /// Executes the request. After `None`, [`Responder::receive`] finds out why it could not be.
    #[inline(always)]
    pub fn receive_short(
        &mut self,
        qp: &mut Qp,
        inbound: &mut Inbound,
        descriptor: &Descriptor,
        data: Source<'_>,
    ) -> Option<Handled> {
        let (&Descriptor { opcode, flags, word, address, key, length, .. }, psn) =
            (descriptor, inbound.expected);
        let is_next = descriptor.psn == psn.get()
            && inbound.is_between_messages()
            && self.replies.is_empty()
            && self.told == Told::Nothing;
        if !is_next || length > MAX_SHORT_DATA || data.len() != length as usize {
            return None;
        }
        let range = Range { key: key.into(), address, len: length };
        let wr_id = match opcode {
            SEND | SEND_IMMEDIATE => inbound.receive.store_short(qp, data)?,
            WRITE => exec::write_short(qp, None, range, data).then_some(0)?,
            WRITE_IMMEDIATE => write_with_receive(qp, inbound, range, data)?,
            _ => return None,
        };
        (inbound.expected, self.msn) = (psn + 1, self.msn.wrapping_add(1));
        self.owes_ack = true;
        qp.count_message(length);
        if opcode == WRITE {
            return Some(Handled::OneSided);
        }
        hold_reports(qp, psn);
        let delivery = Delivery {
            is_write: opcode == WRITE_IMMEDIATE,
            len: length,
            immediate: (opcode != SEND).then_some(word.into()),
            src_qp: qp.attr.dest_qp_num,
            is_solicited: flags & Descriptor::SOLICITED != 0,
            ..Delivery::default()
        };
        exec::complete(qp, wr_id, delivery);
        Some(Handled::Done)
    }

    /// Sends the ACK and releases its completions. `None` if more than that is owed.
    #[inline(always)]
    pub fn transmit_short(
        &mut self,
        qp: &mut Qp,
        inbound: &Inbound,
        writer: &dyn ShortWriter,
    ) -> Option<()> {
        if !self.replies.is_empty() || self.nak.is_some() {
            return None;
        }
        if self.owes_ack {
            let (dest_qp, psn) = (qp.attr.dest_qp_num, inbound.expected.previous().get());
            let ack = Descriptor { opcode: ACK, dest_qp, psn, ..Default::default() };
            local::send_bare(writer, ack).then_some(())?;
            self.owes_ack = false;
        }
        self.has_had_turn = false;
        qp.release_reports();
        Some(())
    }
}

#[inline(never)]
fn write_with_receive(
    qp: &mut Qp,
    inbound: &mut Inbound,
    range: Range,
    data: Source<'_>,
) -> Option<u64> {
    inbound.claim_for_write(qp).ok()?;
    exec::write_short(qp, None, range, data).then(|| inbound.receive.end(qp))?
}
