//! Sending messages as descriptors. See [`crate::transport::uet::local`].
//!
//! They stay at the front of `waiting` until they are answered, where packets would find them.

use super::short::ShortMessage;
use super::{Initiator, Phase};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::memory::{Dest, Incoming, Loan};
use crate::transport::local::{self, LEAST_LOAN};
use crate::transport::uet::channel::Channel;
use crate::transport::uet::message::{Attempt, Message, number_of};
use crate::transport::uet::qps::Qps;
use crate::transport::uet::{Blocked, Io};
use crate::transport::{Context, Form, NotSent};
use crate::verbs::{Fifo, RuNumber, RuQp};
use crate::wire::local::{MAX_DATA, RuDescriptor as Descriptor, RuPart};
use crate::wire::uet::ses::{Opcode, Position};
use zerocopy::IntoBytes;

/// A descriptor leaves while those that are unanswered, were they as long, would have fewer bytes than
/// this: half a ring. But so many always may, which keeps a peer pulling, and no more than so many.
const WINDOW: u32 = 256 << 10;
const FEWEST: u32 = 4;
pub(super) const MOST: u32 = 1024;

#[derive(Default)]
pub struct Sender {
    /// The best that the target took when the turn began.
    pub(super) form: Form,
    epoch: u8,
    /// The numbers of the first descriptor that has no answer, and of the next.
    pub(super) unanswered: u16,
    pub(super) next: u16,
    /// How many messages of `waiting` have begun, and how many of those are reads.
    pub(super) begun: usize,
    pub(super) reads: u32,
    pub(super) query: Query,
    /// These come after all of `waiting`. So many at their end have not left.
    pub(super) short: Fifo<ShortMessage>,
    pub(super) unsent: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Query {
    #[default]
    None,
    Owed,
    /// Nothing more leaves until the target has stopped.
    Sent,
}

impl Sender {
    #[inline(always)]
    pub(super) fn outstanding(&self) -> u32 {
        self.next.wrapping_sub(self.unanswered).into()
    }

    /// Whether it has a short message or one that has begun, or waits for the target to stop.
    #[inline(always)]
    pub(super) fn is_busy(&self) -> bool {
        self.begun > 0 || !self.short.is_empty() || self.query != Query::None
    }

    /// The next request.
    #[inline(always)]
    pub(super) fn describe(
        &self,
        channel: &Channel,
        (kind, immediate): (u8, Option<u64>),
        (to, job_id, src_id): (RuNumber, u32, u32),
        qps: &Qps,
    ) -> Descriptor {
        let kind = kind | (u8::from(immediate.is_some()) * Descriptor::WITH_IMMEDIATE);
        Descriptor {
            index: to.resource_index() | (u16::from(to.is_relative()) * Descriptor::RELATIVE),
            immediate: immediate.unwrap_or(0),
            job_id,
            src_id,
            ..channel.descriptor(kind, (self.epoch, self.next), (qps.pid_on_fep, to.pid_on_fep()))
        }
    }

    /// The descriptor for `len` more bytes of `message` has left.
    #[inline(always)]
    fn sent(&mut self, message: &mut Message, len: u32) {
        let (is_read, attempt) = (u32::from(message.is_read()), &mut message.attempt);
        if attempt.offset == 0 {
            (self.begun, self.reads) = (self.begun + 1, self.reads + is_read);
        }
        attempt.last_descriptor = self.next;
        attempt.offset += len;
        attempt.all_sent = attempt.offset == message.first.length;
        attempt.bytes_awaited += is_read * len;
        self.next = self.next.wrapping_add(1);
    }
}

impl Initiator {
    pub(super) fn begin_local_turn(&mut self, channel: &Channel, io: &mut Io<impl Context>) {
        let path = channel.known_path().filter(|_| channel.rings.has_answered);
        self.local.form = path.map_or(Form::Packet, |path| io.cx.best_form(path));
        if self.local.unsent > 0 {
            self.lengthen(io.qps);
        }
    }

    #[inline(always)]
    fn may_describe(&self, message: &Message) -> bool {
        self.phase == Phase::Open && !message.needs_packets && self.put_off.messages.is_empty()
    }

    /// Sends one descriptor if it can, and says whether it did. `None` leaves the turn to packets.
    pub(super) fn send_descriptor(
        &mut self,
        channel: &Channel,
        pid_on_fep: u16,
        io: &mut Io<impl Context>,
    ) -> Result<Option<bool>, Blocked> {
        let Sender { form, begun, reads, query, .. } = self.local;
        if query != Query::None {
            self.send_query(channel, pid_on_fep, io)?;
            return Ok(Some(false));
        }
        let is_partial = begun > 0 && !self.waiting[begun - 1].attempt.all_sent;
        if is_partial && form == Form::Packet {
            self.local.query = Query::Owed;
            return Ok(Some(true));
        }
        let index = begun - usize::from(is_partial);
        let next = self.waiting.get(index).filter(|_| form != Form::Packet);
        let Some(message) = next.filter(|next| is_partial || self.may_describe(next)) else {
            return Ok(self.local.is_busy().then_some(false));
        };
        if let Some(last) = self.active.back() {
            return Ok(last.attempt.all_sent.then_some(false));
        }
        if !is_partial && message.follows_reads && reads > 0 {
            return Ok(Some(false));
        }
        let offset = if is_partial { message.attempt.offset } else { 0 };
        match self.local.send_part(channel, message, offset, io) {
            Ok(None) => return Ok(Some(false)),
            Ok(Some(len)) => {
                let message = &mut self.waiting[index];
                if !is_partial {
                    (message.attempt, message.since) = (Attempt::default(), io.now);
                }
                self.local.sent(message, len);
            }
            Err(NotSent::Blocked) => return Err(Blocked),
            Err(NotSent::Failed(())) if is_partial => self.local.query = Query::Owed,
            Err(NotSent::Failed(())) => self.waiting[index].needs_packets = true,
        }
        Ok(Some(true))
    }

    fn send_query(
        &mut self,
        channel: &Channel,
        to: u16,
        io: &mut Io<impl Context>,
    ) -> Result<(), Blocked> {
        let Sender { form, epoch, next, query, .. } = self.local;
        let descriptor =
            channel.descriptor(Descriptor::QUERY, (epoch, next), (io.qps.pid_on_fep, to));
        // A peer takes it even if it asks for packets. Where none can pass, it is as good as lost.
        if query == Query::Owed
            && !channel.send_descriptor(&descriptor, io.cx)
            && form != Form::Packet
        {
            return Err(Blocked);
        }
        self.local.query = Query::Sent;
        Ok(())
    }

    /// After a time-out.
    pub(super) fn query_local(&mut self) {
        if self.local.is_busy() {
            self.local.query = Query::Owed;
        }
    }

    /// Takes in an answer of any kind.
    pub fn on_answer(
        &mut self,
        channel: &mut Channel,
        answer: &RuPart,
        data: Incoming<'_>,
        io: &mut Io<impl Context>,
    ) {
        let Descriptor { kind, sequence, .. } = answer.descriptor;
        let kind = kind & Descriptor::KIND;
        if !self.awaits(&answer.descriptor) {
            return;
        }
        if kind != Descriptor::ACK && kind != Descriptor::DATA {
            self.lengthen(io.qps);
        }
        if kind == Descriptor::UNKNOWN {
            return self.on_unknown_pdc(channel, sequence, io);
        }
        self.on_local_ack(channel, sequence, io.qps, io.now);
        if kind == Descriptor::STOP {
            self.take_back(0);
            self.local.epoch = self.local.epoch.wrapping_add(1);
        } else if kind == Descriptor::DATA && self.local.begun > 0 && self.local.outstanding() > 0 {
            let read = &mut self.waiting[0];
            if store(read, answer.offset, data, io.qps) {
                read.attempt.bytes_awaited -= data.len() as u32;
            }
            self.on_local_ack(channel, sequence.wrapping_add(1), io.qps, io.now);
        }
    }

    /// Whether the answer is of this epoch, and speaks of descriptors that have been sent.
    #[inline(always)]
    pub fn awaits(&self, answer: &Descriptor) -> bool {
        let Sender { epoch, unanswered, .. } = self.local;
        answer.epoch == epoch
            && self.local.is_busy()
            && u32::from(answer.sequence.wrapping_sub(unanswered)) <= self.local.outstanding()
    }

    /// All descriptors before `sequence` have been executed.
    fn on_local_ack(&mut self, channel: &mut Channel, sequence: u16, qps: &mut Qps, now: Time) {
        let before = std::mem::replace(&mut self.local.unanswered, sequence);
        channel.heard_at = now;
        self.outbound.timer.answered();
        while self.local.begun > 0
            && let Some(Message { attempt, .. }) = self.waiting.front()
            && attempt.all_sent
            && attempt.last_descriptor.wrapping_sub(before) < sequence.wrapping_sub(before)
        {
            self.local.begun -= 1;
            self.end_first(channel, qps, now);
        }
        self.complete_short(qps);
    }

    /// A read whose data is missing is tried again as packets, like a message that was put off.
    fn end_first(&mut self, channel: &Channel, qps: &mut Qps, now: Time) {
        let Some(mut message) = self.waiting.pop_front() else { return };
        self.local.reads -= u32::from(message.is_read());
        if message.attempt.bytes_awaited == 0 {
            message.complete(channel.path.envelope.dst, qps);
        } else if message.owner.is_some() {
            (self.put_off.until, message.needs_packets) = (now, true);
            self.put_off.messages.push_back(message);
        }
    }

    /// Leaves the messages that have begun to packets, but for the first `kept`.
    fn take_back(&mut self, kept: usize) {
        let (mut index, begun) = (0, std::mem::replace(&mut self.local.begun, kept));
        self.waiting.retain_mut(|message| {
            let is_taken = (kept..begun).contains(&index);
            (index, message.needs_packets) = (index + 1, message.needs_packets | is_taken);
            !is_taken || message.owner.is_some()
        });
        (self.local.next, self.local.reads, self.local.query) =
            (self.local.unanswered, 0, Query::None);
    }

    /// Neither the descriptor `sequence` nor a later one was executed, so a successor of the target's
    /// process can have the messages that start with those.
    fn on_unknown_pdc(&mut self, channel: &Channel, sequence: u16, io: &mut Io<impl Context>) {
        let place = |sequence: u16| sequence.wrapping_sub(self.local.unanswered);
        let is_earlier =
            |message: &&Message| place(message.attempt.last_descriptor) < place(sequence);
        let kept = self.waiting.range(..self.local.begun).take_while(is_earlier).count();
        // The next may have begun earlier, but has not been delivered.
        self.take_back(kept);
        self.on_pdc_gone(channel, io);
    }

    /// Makes the messages that have begun `active`, so that they fail with the PDC.
    pub(super) fn abandon_local(&mut self, qps: &Qps) {
        self.lengthen(qps);
        for mut message in self.waiting.drain(..std::mem::take(&mut self.local.begun)) {
            message.owner.inspect(|&(key, _)| qps[key].qp.recall_loans());
            message.attempt = Attempt::default();
            self.active.push_back(message);
        }
        self.local.query = Query::None;
    }
}

impl Sender {
    /// Sends the part of `message` that starts at `offset` and gives its length, unless too much is
    /// outstanding.
    fn send_part(
        &self,
        channel: &Channel,
        message: &Message,
        offset: u32,
        Io { cx, qps, .. }: &mut Io<impl Context>,
    ) -> Result<Option<u32>, NotSent<()>> {
        let (request, (key, entry)) = (&message.first, message.owner.ok_or(NotSent::Failed(()))?);
        let (RuQp { qp, sends, .. }, rest) = (&qps[key], request.length - offset);
        let (payload, is_lent) =
            (sends.payload(entry), self.form == Form::Loan && request.length >= LEAST_LOAN);
        let mut len = rest.min(if is_lent { Loan::MAX_LEN } else { MAX_DATA });
        let has_room = |len: u32| self.outstanding() < (WINDOW / len.max(1)).clamp(FEWEST, MOST);
        let mut loan = None;
        if is_lent && !message.is_read() && has_room(MAX_DATA) {
            loan = payload.lend(qp, offset, len).filter(|loan| loan.len() > MAX_DATA);
            len = loan.map_or(len.min(MAX_DATA), |loan| loan.len());
        }
        if !has_room(len) {
            return Ok(None);
        }

        let Position::First { header_data } = request.position else {
            return Err(NotSent::Failed(()));
        };
        let kind = match request.opcode {
            Opcode::SEND => Descriptor::SEND,
            Opcode::WRITE => Descriptor::WRITE,
            _ => Descriptor::READ | (u8::from(is_lent) * Descriptor::TAKES_LOAN),
        };
        let names = (number_of(request), request.job_id, request.initiator);
        let mut descriptor =
            self.describe(channel, (kind | Descriptor::PART, header_data), names, qps);
        if message.is_read() {
            (descriptor.src_id, descriptor.immediate) = (message.mtu, len.into());
        }
        let (address, key, length) = (request.buffer_offset, request.key, request.length);
        let part = RuPart { descriptor, address, key, length, offset };
        let carried = if message.is_read() { 0 } else { len as usize };
        let fill = |dest: Dest<'_>| {
            if carried == 0 { Ok(()) } else { payload.read(&qp.pd, offset, dest).map_err(drop) }
        };
        match loan {
            Some(loan) => local::send_loan(*cx, &channel.path, part.as_bytes(), (qp, &loan)),
            None => {
                cx.send_descriptor(&channel.path, Form::Descriptor, part.as_bytes(), carried, fill)
            }
        }?;
        qp.count_run(Counter::ShmTxPackets, len.div_ceil(message.mtu));
        Ok(Some(len))
    }
}

/// Returns whether that is the next part of the read's data, and has been stored.
fn store(read: &Message, offset: u32, data: Incoming<'_>, qps: &Qps) -> bool {
    let Some((key, entry)) = read.owner.filter(|_| read.is_read()) else { return false };
    let Attempt { offset: asked_for, bytes_awaited, .. } = read.attempt;
    let RuQp { qp, sends, .. } = &qps[key];
    qp.count_run(Counter::ShmRxPackets, (data.len() as u32).div_ceil(read.mtu));
    offset == asked_for - bytes_awaited
        && data.len() <= bytes_awaited as usize
        && sends.payload(entry).write(&qp.pd, offset, data).is_ok()
}
