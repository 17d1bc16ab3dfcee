//! The end of a PDC that executes messages, and sends the data of reads the other way.

use super::channel::{Arrival, Channel, nominal_size};
use super::execute::execute;
use super::foreign::Foreign;
use super::inbound::Cause;
use super::outbound::Outbound;
use super::placement::{Placement, Rejection};
use super::qps::{QpKey, Qps};
use super::read::ReadChunk;
use super::receiver::Receiver;
use super::{Blocked, Io, WINDOW};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::transport::{Context, Path, Process};
use crate::wire::uet::pds::{self, ControlKind, Mode, NackCode, NackMeaning};
use crate::wire::uet::ses::{self, Opcode};
use crate::wire::uet::{self, Psn, Ses};
use std::collections::VecDeque;

/// The most packets of read data that wait to leave.
const MAX_QUEUED: usize = WINDOW as usize;

/// A packet of the return direction.
#[derive(Clone, Copy)]
pub enum Returned {
    Data(ReadChunk),
    /// From another endpoint, by its key in [`Foreign::data`].
    ForwardedData {
        key: usize,
        read_id: u16,
    },
    CloseRequest,
}

impl Returned {
    pub fn message_id(self) -> u16 {
        match self {
            Self::Data(ReadChunk { read_id, .. }) | Self::ForwardedData { read_id, .. } => read_id,
            Self::CloseRequest => 0,
        }
    }
}

pub struct Target {
    pub outbound: Outbound<Returned>,
    pub placement: Placement,
    pub receiver: Receiver,
    pub(super) queue: VecDeque<Returned>,
    /// Unless the initiator is Ferrule.
    pub(super) foreign: Option<Box<Foreign>>,
    /// In ROD, the last packet that was dropped since one arrived in order.
    last_early: Option<Psn>,
    /// When the initiator's process was last asked whether it is stalled, and its answer.
    probed_at: Option<Time>,
    was_stalled: bool,
}

impl Target {
    pub fn new(mut outbound: Outbound<Returned>, foreign: Option<Foreign>) -> Self {
        outbound.establish();
        let (placement, receiver, queue) = Default::default();
        Self {
            outbound,
            placement,
            receiver,
            queue,
            foreign: foreign.map(Box::new),
            last_early: None,
            probed_at: None,
            was_stalled: false,
        }
    }

    #[inline]
    pub fn on_request(
        &mut self,
        channel: &mut Channel,
        pds: &pds::Request,
        arrival: &Arrival<'_>,
        io: &mut Io<impl Context>,
    ) {
        let Ses::Request(request) = arrival.ses else {
            return io.cx.count(Counter::MalformedPackets);
        };
        let cause = arrival.cause(pds.psn, pds.retransmitted, io.now);
        channel.inbound.clear(pds.clear_psn);
        self.on_arrival();
        if !channel.admit(&cause, request.message_id, io) {
            return;
        }
        if self.foreign.is_some() {
            self.on_foreign_request(channel, pds, request, arrival, io);
        } else if self.is_in_order(channel, &cause, pds.ack_requested, io.cx) {
            self.execute(channel, (cause, pds.ack_requested), request, arrival, io);
        }
    }

    /// Executes a packet that is new and in order, and records it.
    #[inline]
    pub(super) fn execute(
        &mut self,
        channel: &mut Channel,
        (cause, asked): (Cause, bool),
        request: &ses::Request,
        arrival: &Arrival<'_>,
        io: &mut Io<impl Context>,
    ) {
        let (packet, origin) = ((request, arrival.payload), (channel.mode, arrival.envelope.src));
        let outcome = if request.opcode == Opcode::READ && self.is_queue_full() {
            Err(Rejection::NoRoom)
        } else {
            let send_later = |chunk| self.queue.push_back(Returned::Data(chunk));
            execute(&mut self.placement, packet, origin, io, send_later)
        };
        match outcome {
            Ok((reply, ends_message)) => {
                channel.accept(cause, arrival.len, reply, (asked, ends_message), io);
            }
            Err(Rejection::Malformed) => io.cx.count(Counter::MalformedPackets),
            Err(Rejection::NoRoom) => channel.send_nack(&cause, NackCode::NO_MESSAGE_STATE, io.cx),
        }
    }

    pub(super) fn is_queue_full(&self) -> bool {
        self.queue.len() >= MAX_QUEUED
    }

    /// ROD drops a packet that comes early, since Ferrule goes back to the gap. One NACK serves a whole
    /// round of those.
    #[inline]
    fn is_in_order(
        &mut self,
        channel: &Channel,
        cause: &Cause,
        asked: bool,
        cx: &mut impl Context,
    ) -> bool {
        if channel.mode == Mode::Rud || cause.psn == channel.inbound.expected() {
            self.last_early = None;
            return true;
        }
        let previous = self.last_early.replace(cause.psn);
        if (asked && !cause.retransmitted) || previous.is_none_or(|last| !cause.psn.is_after(last))
        {
            channel.send_nack(cause, NackCode::OUT_OF_ORDER, cx);
        }
        false
    }

    /// Takes in a plausible ACK.
    #[inline]
    pub fn on_ack(&mut self, ack: &pds::Ack, now: Time) {
        let Self { outbound, foreign, .. } = self;
        foreign.iter_mut().for_each(|foreign| foreign.has_shown_our_id(outbound.next_psn()));
        outbound.acknowledge(ack, true, now, |returned| {
            if let (Returned::ForwardedData { key, .. }, Some(foreign)) = (returned, &mut *foreign)
            {
                foreign.data.remove(key);
            }
        });
    }

    pub fn is_fatal(&self, nack: &pds::Nack) -> bool {
        let may_lack_our_id = |foreign: &Foreign| foreign.may_have_lacked_our_id(nack.psn);
        nack.code.meaning() == NackMeaning::Fatal
            && !(nack.code == NackCode::PDC_MISMATCH
                && self.foreign.as_deref().is_some_and(may_lack_our_id))
    }

    /// Sends one packet of the return direction if it can, and says whether it did.
    #[inline]
    pub fn send_next(
        &mut self,
        channel: &Channel,
        io: &mut Io<impl Context>,
    ) -> Result<bool, Blocked> {
        channel.open_window(&mut self.outbound, io.cx);
        if let Some((psn, returned)) = self.outbound.next_lost() {
            self.emit(channel, psn, &returned, true, io)?;
            self.outbound.resent(psn, io);
            return Ok(true);
        }
        let Some(&next) = self.queue.front().filter(|_| self.outbound.has_room()) else {
            return Ok(false);
        };
        // The reference implementation has no timer for an ACK that was not asked for.
        let asks = self.outbound.needs_ack()
            || self.queue.len() == 1
            || channel.is_foreign && !matches!(next, Returned::Data(chunk) if !chunk.is_last());
        let size = self.emit(channel, self.outbound.next_psn(), &next, asks, io)?;
        self.outbound.sent(next, size, asks, io.now);
        self.queue.pop_front();
        Ok(true)
    }

    /// Gives the packet's nominal size.
    #[inline]
    fn emit(
        &self,
        channel: &Channel,
        psn: Psn,
        returned: &Returned,
        asks: bool,
        io: &mut Io<impl Context>,
    ) -> Result<u32, Blocked> {
        let (path, pds) = channel.request(&self.outbound, psn, asks);
        let len = match (returned, &self.foreign) {
            (Returned::Data(chunk), _) => chunk.send((&path, &pds), io.qps, io.cx)?,
            (&Returned::ForwardedData { key, .. }, Some(foreign)) => {
                let kept = &foreign.data[key];
                let header = uet::headers(&pds, &kept.ses);
                io.cx.send_bytes(&path, &header, kept.payload()).map_err(|_| Blocked)?;
                header.len() + kept.payload().len()
            }
            _ => {
                let is_resent = psn != self.outbound.next_psn();
                channel.send_sequenced(ControlKind::CLOSE_REQUEST, psn, is_resent, io.cx);
                0
            }
        };
        Ok(nominal_size(&path.envelope, len))
    }

    /// Asks the initiator to close the PDC as soon as it can.
    pub fn request_close(&mut self, channel: &mut Channel, io: &mut Io<impl Context>) {
        match &mut self.foreign {
            None => channel.request_close(io),
            // The reference implementation ignores the flag in an ACK.
            Some(foreign) => {
                if foreign.must_ask_to_close(channel) {
                    self.queue.push_back(Returned::CloseRequest);
                }
            }
        }
    }

    /// Fails the messages for `qp`, or for every QP. Returns whether that has to be answered.
    pub fn cancel(&mut self, qp: Option<QpKey>, qps: &mut Qps) -> bool {
        self.placement.cancel(qp, qps);
        self.receiver.cancel(qp, qps)
    }

    /// The initiator is not stalled.
    #[inline(always)]
    pub fn on_arrival(&mut self) {
        self.probed_at = None;
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.outbound.is_empty() && !self.has_more()
    }

    #[inline]
    pub fn has_more(&self) -> bool {
        !self.queue.is_empty()
    }

    /// After a long silence: whether to keep the PDC for as long again.
    pub fn outlasts_silence(&mut self, channel: &mut Channel, io: &mut Io<impl Context>) -> bool {
        if self.foreign.is_none() {
            return self.awaits_stalled_peer(channel, io);
        }
        // Another implementation may never close a PDC, and would lose its next message.
        self.cancel(None, io.qps);
        self.request_close(channel, io);
        self.has_more()
    }

    /// Whether a silent initiator may merely be stopped, perhaps in the middle of a message.
    fn awaits_stalled_peer(&mut self, channel: &Channel, io: &Io<impl Context>) -> bool {
        let Path { envelope, slot: Some(slot) } = channel.path else { return false };
        let before = self.probed_at.replace(io.now).unwrap_or(io.now);
        let since = io.cx.stalled_since(envelope.dst, Process::InSlot(slot));
        // One that has just gone on needs time to send again.
        since.is_some_and(|since| {
            std::mem::replace(&mut self.was_stalled, since <= before) || since <= before
        })
    }

    pub fn trim(&mut self) {
        self.outbound.trim();
        self.placement.trim();
        self.queue.shrink_to_fit();
    }

    #[cfg(test)]
    pub fn heap_size(&self) -> usize {
        let queue = self.queue.capacity() * size_of::<Returned>();
        self.outbound.heap_size() + self.placement.heap_size() + queue
    }
}
