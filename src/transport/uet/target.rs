//! The end of a PDC that executes messages, and sends the data of reads the other way.

use super::channel::{Arrival, Channel, Reply, nominal_size};
use super::inbound::Cause;
use super::message::number_of;
use super::outbound::Outbound;
use super::placement::{Placement, Refusal, Rejection, range_of, response};
use super::qps::{QpKey, Qps};
use super::receiver::Receiver;
use super::{Blocked, Io, MAX_ACK_DATA, WINDOW, atomic};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::memory::Source;
use crate::transport::{Context, NotSent, Path, Process};
use crate::verbs::RuNumber;
use crate::verbs::exec::{self, Range};
use crate::wire::uet::pds::{self, Mode, NackCode};
use crate::wire::uet::ses::{self, Opcode, Position, ReturnCode};
use crate::wire::uet::{self, Psn, Ses};
use arrayvec::ArrayVec;
use std::collections::VecDeque;

/// The most packets of read data that wait to leave.
const MAX_QUEUED: usize = WINDOW as usize;

/// One packet of read data. Its bytes are fetched each time that it is sent.
#[derive(Clone, Copy)]
pub struct ReadChunk {
    number: RuNumber,
    job_id: u32,
    /// Of the whole read.
    range: Range,
    offset: u32,
    len: u16,
    pub read_id: u16,
}

impl ReadChunk {
    fn new(request: &ses::Request, qps: &Qps) -> Result<Self, Refusal> {
        let number = number_of(request);
        let ru = &qps[qps.addressed(number, request.job_id)?];
        let (job_id, range, offset) = (request.job_id, range_of(request), request.offset());
        let rest = range.len.checked_sub(offset).ok_or(ReturnCode::BAD_ADDRESS)?;
        let len = match request.position {
            Position::Later { payload_len: len @ 1.., .. } => len.into(),
            _ => rest.min(ru.mtu()),
        };
        if len > rest || (len > ru.mtu() && len > ru.qp.pd.adapter().info.active_mtu()) {
            return Err(ReturnCode::UNSUPPORTED_SIZE.into());
        }
        let (len, read_id) = (len as u16, request.message_id);
        Ok(Self { number, job_id, range, offset, len, read_id })
    }

    /// Checks the whole read, and lends this packet's part of it to `take`, which must not
    /// allocate.
    #[inline]
    fn with_data<R>(&self, qps: &Qps, take: impl FnOnce(Source<'_>) -> R) -> Result<R, Refusal> {
        let qp = &qps[qps.addressed(self.number, self.job_id)?].qp;
        let part = self.offset as usize..self.offset as usize + usize::from(self.len);
        Ok(exec::read(qp, Some(self.job_id), self.range, |whole| take(whole.slice(part)))?)
    }

    /// A read counts with its last part.
    fn count(&self, qps: &Qps) -> Result<(), Refusal> {
        if self.offset + u32::from(self.len) == self.range.len {
            qps[qps.addressed(self.number, self.job_id)?].qp.count_message(self.range.len);
        }
        Ok(())
    }

    fn header(&self, code: ReturnCode) -> Ses {
        let succeeded = code == ReturnCode::OK;
        Ses::Data(ses::Data {
            code,
            // The reference implementation finds the read by this id.
            response_id: self.read_id,
            job_id: self.job_id,
            read_id: self.read_id,
            payload_len: if succeeded { self.len } else { 0 },
            modified_length: if succeeded { self.range.len } else { 0 },
            offset: self.offset,
        })
    }
}

pub struct Target {
    pub outbound: Outbound<ReadChunk>,
    pub placement: Placement,
    pub receiver: Receiver,
    reads: VecDeque<ReadChunk>,
    /// In ROD, the last packet that was dropped since one arrived in order.
    last_early: Option<Psn>,
    /// When the initiator's process was last asked whether it is stalled, and its answer.
    probed_at: Option<Time>,
    was_stalled: bool,
}

impl Target {
    pub fn new(mut outbound: Outbound<ReadChunk>) -> Self {
        outbound.establish();
        let (placement, receiver, reads) = Default::default();
        Self {
            outbound,
            placement,
            receiver,
            reads,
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
        if !channel.admit(&cause, request.message_id, io)
            || !self.is_in_order(channel, &cause, pds.ack_requested, io.cx)
        {
            return;
        }
        let origin = (channel.mode, arrival.envelope.src);
        let outcome = match request.opcode {
            Opcode::READ if self.reads.len() == MAX_QUEUED => Err(Rejection::NoRoom),
            Opcode::READ | Opcode::ATOMIC | Opcode::FETCHING_ATOMIC => {
                Ok((self.serve(channel, request, arrival.payload, io), false))
            }
            _ => self.placement.execute(request, arrival.payload, origin, io),
        };
        match outcome {
            Ok((reply, ends_message)) => {
                channel.accept(cause, arrival.len, reply, (pds.ack_requested, ends_message), io);
            }
            Err(Rejection::Malformed) => io.cx.count(Counter::MalformedPackets),
            Err(Rejection::NoRoom) => channel.send_nack(&cause, NackCode::NO_MESSAGE_STATE, io.cx),
        }
    }

    /// ROD drops a packet that comes early. One NACK serves a whole round of those.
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

    /// Answers a read or an atomic, whose packets need no reassembly.
    fn serve(
        &mut self,
        channel: &Channel,
        request: &ses::Request,
        payload: Source<'_>,
        Io { qps, cx, .. }: &mut Io<impl Context>,
    ) -> Reply {
        let generation = self.placement.generation;
        let served = self.placement.check_generation(channel.mode, request).and_then(|()| {
            match request.opcode {
                Opcode::READ => self.read(request, qps),
                _ => atomic::execute(request, payload, generation, qps),
            }
        });
        served.unwrap_or_else(|refusal| {
            // Every packet of a read is refused alike; one explanation will do.
            let from = channel.path.envelope.dst;
            let code = if request.offset() == 0 {
                refusal.report(request, from, *cx)
            } else {
                refusal.code()
            };
            Reply::Guaranteed(response(request, code, generation), ArrayVec::new())
        })
    }

    fn read(&mut self, request: &ses::Request, qps: &Qps) -> Result<Reply, Refusal> {
        let chunk = ReadChunk::new(request, qps)?;
        if request.length as usize > MAX_ACK_DATA {
            chunk.with_data(qps, |_| ())?;
            chunk.count(qps)?;
            self.reads.push_back(chunk);
            return Ok(Reply::Plain(response(request, ReturnCode::OK, self.placement.generation)));
        }
        let bytes = chunk.with_data(qps, |data| {
            data.read_start(&mut [0; MAX_ACK_DATA]).iter().copied().collect()
        })?;
        chunk.count(qps)?;
        Ok(Reply::Guaranteed(chunk.header(ReturnCode::OK), bytes))
    }

    /// Sends one packet of read data if it can, and says whether it did.
    #[inline]
    pub fn send_next(
        &mut self,
        channel: &Channel,
        io: &mut Io<impl Context>,
    ) -> Result<bool, Blocked> {
        if let Some((psn, chunk)) = self.outbound.next_lost() {
            self.emit(channel, psn, &chunk, true, io)?;
            self.outbound.resent(psn, io);
            return Ok(true);
        }
        let Some(&chunk) = self.reads.front().filter(|_| self.outbound.has_room()) else {
            return Ok(false);
        };
        let asks = self.outbound.needs_ack() || self.reads.len() == 1;
        let size = self.emit(channel, self.outbound.next_psn(), &chunk, asks, io)?;
        self.outbound.sent(chunk, size, asks, io.now);
        self.reads.pop_front();
        Ok(true)
    }

    /// Gives the packet's nominal size.
    #[inline]
    fn emit(
        &self,
        channel: &Channel,
        psn: Psn,
        chunk: &ReadChunk,
        asks: bool,
        io: &mut Io<impl Context>,
    ) -> Result<u32, Blocked> {
        let (path, pds) = channel.request(&self.outbound, psn, asks);
        let (header, len) = (uet::headers(&pds, &chunk.header(ReturnCode::OK)), chunk.len.into());

        io.cx.set_sender(Some(chunk.number.get()));
        // The keys are locked inside the link's lock, as by every sender. The other order would
        // deadlock as soon as a registration waited for them.
        let sent = io
            .cx
            .send(&path, &header, len, |dest| chunk.with_data(io.qps, |data| dest.copy_from(data)));
        io.cx.set_sender(None);
        match sent {
            Ok(()) => Ok(nominal_size(&path.envelope, header.len() + len)),
            Err(NotSent::Blocked) => Err(Blocked),
            // The region or the QP has gone since the request was accepted.
            Err(NotSent::Failed(refusal)) => {
                let header = uet::headers(&pds, &chunk.header(refusal.code()));
                io.cx.send_bytes(&path, &header, Source::EMPTY).map_err(|_| Blocked)?;
                Ok(nominal_size(&path.envelope, header.len()))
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
        !self.reads.is_empty()
    }

    /// Whether a silent initiator may merely be stopped, perhaps in the middle of a message.
    pub fn awaits_stalled_peer(&mut self, channel: &Channel, io: &Io<impl Context>) -> bool {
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
        self.reads.shrink_to_fit();
    }

    #[cfg(test)]
    pub fn heap_size(&self) -> usize {
        let reads = self.reads.capacity() * size_of::<ReadChunk>();
        self.outbound.heap_size() + self.placement.heap_size() + reads
    }
}
