//! The end of a PDC that sends messages: it cuts them into packets, gathers their results and
//! tries again those that found no receive.

mod local;
mod put_off;
pub mod short;
mod succession;

use super::channel::{Arrival, Channel, Reply, nominal_size};
use super::message::{Attempt, Chunk, Failure, Message};
use super::outbound::Outbound;
use super::qps::{QpKey, Qps};
use super::{Blocked, Io, WINDOW};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::host::tuning::{RU_GIVE_UP, RU_REPLACEMENT, RU_RNR_GIVE_UP};
use crate::memory::{Dest, Source};
use crate::transport::retry::{Expiry, Limit};
use crate::transport::{Context, NotSent, Process};
use crate::wire::Slot;
use crate::wire::uet::pds::{self, Mode, NackCode, NackMeaning, Subject};
use crate::wire::uet::ses::{self, ResponseOpcode, ReturnCode};
use crate::wire::uet::{self, Psn, Ses};
use std::collections::VecDeque;
use std::time::Duration;

/// The most packets of read data that are asked for at once.
const MAX_DATA_AWAITED: u32 = WINDOW / 2;
/// Keeps message ids unique while a slow read holds up the completions behind it.
const MAX_ACTIVE: usize = 4 * WINDOW as usize;
const LIMIT: Limit = Limit::of(RU_GIVE_UP);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Open,
    /// It finishes the messages that have begun, and the rest move to a new PDC.
    Draining,
    /// The target does not have the PDC. The messages that have begun wait to hear since when.
    Lost,
    /// The target does not have the PDC, so there is nothing to close.
    Broken,
}

pub struct Initiator {
    pub outbound: Outbound<Chunk>,
    pub phase: Phase,
    pub waiting: VecDeque<Message>,
    /// Messages that have begun, with consecutive ids. They complete in this order.
    active: VecDeque<Message>,
    first_id: u16,
    put_off: put_off::PutOff,
    /// What ROD requests must carry since the target last put one off.
    generation: u8,
    data_awaited: u32,
    /// The latest PSN whose response the target keeps for us, and the last clear that we sent.
    uncleared: Option<(Psn, Psn)>,
    /// Where the opening goes. It is looked up again after each time-out.
    opening_slot: Option<Slot>,
    local: local::Sender,
    queries: succession::Queries,
}

impl Initiator {
    pub fn new(outbound: Outbound<Chunk>) -> Self {
        Self {
            outbound,
            phase: Phase::Open,
            waiting: VecDeque::new(),
            active: VecDeque::new(),
            first_id: 1,
            put_off: Default::default(),
            generation: 0,
            data_awaited: 0,
            uncleared: None,
            opening_slot: None,
            local: local::Sender::default(),
            queries: Default::default(),
        }
    }

    /// Whether the PDC's own packets still count.
    pub fn has_target(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Draining)
    }

    pub fn is_idle(&self) -> bool {
        self.active.is_empty()
            && self.waiting.is_empty()
            && self.put_off.messages.is_empty()
            && !self.local.is_busy()
    }

    /// The messages for the next PDC, once this one has no more to do.
    pub fn take_rest(&mut self) -> Option<VecDeque<Message>> {
        (self.phase != Phase::Open && self.active.is_empty() && !self.local.is_busy()).then(|| {
            self.requeue_put_off();
            std::mem::take(&mut self.waiting)
        })
    }

    pub fn drain(&mut self) {
        if self.phase == Phase::Open {
            self.phase = Phase::Draining;
        }
    }

    #[inline]
    pub fn begin_turn(
        &mut self,
        channel: &mut Channel,
        pid_on_fep: u16,
        io: &mut Io<impl Context>,
    ) {
        // It closes after 2³¹ PSNs, as TSS demands.
        if self.outbound.next_psn().since(channel.start) < 0 {
            self.drain();
        }
        if channel.rings.outgoing.take_if(|writer| writer.is_gone()).is_some() {
            self.queries.plan(io.now, Duration::ZERO);
        }
        if io.now >= self.queries.due {
            self.ask_holder(channel, pid_on_fep, io);
        }
        self.outbound.entropy.start_burst();
        self.begin_local_turn(channel, io);
        self.outbound.begin_turn(channel.known_path(), io.now, io.cx);
    }

    #[inline]
    pub fn end_turn(&mut self, now: Time) {
        let has_more = !self.waiting.is_empty()
            || !self.put_off.messages.is_empty()
            || self.active.back().is_some_and(|last| !last.attempt.all_sent);
        let is_local = self.local.is_busy();
        self.outbound.end_turn(
            has_more && !is_local && self.has_target(),
            self.data_awaited > 0 || is_local || self.phase == Phase::Lost,
            LIMIT,
            now,
        );
    }

    /// Sends one packet or descriptor if it can, and says whether it did anything.
    #[inline]
    pub fn send_next(
        &mut self,
        channel: &Channel,
        pid_on_fep: u16,
        io: &mut Io<impl Context>,
    ) -> Result<bool, Blocked> {
        if !self.has_target() {
            return Ok(false);
        }
        channel.open_window(&mut self.outbound, io.cx);
        if let Some((psn, chunk)) = self.outbound.next_lost() {
            if self.emit(channel, psn, chunk, io)?.is_some() {
                self.outbound.resent(psn, io);
            }
            return Ok(true);
        }
        if let Some(has_sent) = self.send_descriptor(channel, pid_on_fep, io)? {
            return Ok(has_sent);
        }
        if !self.outbound.has_room() {
            return Ok(false);
        }
        if channel.remote_id.is_none()
            && self.active.is_empty()
            && self.phase == Phase::Open
            && let Some(opening) = self.waiting.front().map(Message::opening)
        {
            self.waiting.push_front(opening);
        }
        if self.active.back().is_none_or(|last| last.attempt.all_sent) && !self.begin_next(io.now) {
            return Ok(false);
        }

        let last = self.active.len() - 1;
        let message = &mut self.active[last];
        let (offset, aborts) = (message.attempt.offset, message.attempt.failure.is_some());
        if aborts && (offset == 0 || message.is_read()) {
            // The target holds nothing that an abort would have to end.
            message.attempt.all_sent = true;
            self.retire(channel, io);
            return Ok(true);
        }
        if message.is_read() && self.data_awaited >= MAX_DATA_AWAITED
            || leads_alone(message, channel)
                && self.outbound.unresolved(message.attempt.first_psn).is_some()
        {
            return Ok(false);
        }
        let chunk = Chunk { message_id: message.first.message_id, offset, aborts };
        let Some((size, asked)) = self.emit(channel, self.outbound.next_psn(), chunk, io)? else {
            return Ok(true);
        };
        self.outbound.sent(chunk, size, asked, io.now);
        let message = &mut self.active[last];
        let (span, reads) = (message.span(offset), u32::from(message.is_read()));
        let attempt = &mut message.attempt;
        attempt.offset += span;
        attempt.all_sent = aborts || attempt.offset == message.first.length;
        attempt.unresolved += 1;
        attempt.data_awaited += reads;
        self.data_awaited += reads;
        if message.is_opening() {
            // It shares the opening's fate, and waits for the window that the answer opens.
            self.begin_next(io.now);
        }
        Ok(true)
    }

    fn begin_next(&mut self, now: Time) -> bool {
        if self.may_retry() && now >= self.put_off.until {
            self.requeue_put_off();
        }
        let may_begin = self.phase == Phase::Open
            && !self.put_off.blocks_others
            // It would have to fail if the PDC did, even though a successor could take it.
            && (self.active.is_empty() || !self.outbound.timer.has_been_silent(RU_GIVE_UP / 2))
            && self.active.len() < MAX_ACTIVE
            && self
                .waiting
                .front()
                .is_some_and(|next| !next.follows_reads || self.data_awaited == 0);
        if may_begin && let Some(message) = self.waiting.pop_front() {
            // Changed in its new place: moving a message that was just written to stalls the CPU.
            let index = self.active.len();
            self.active.push_back(message);
            let message = &mut self.active[index];
            message.first.message_id = self.first_id.wrapping_add(index as u16);
            (message.first.generation, message.since) = (self.generation, now);
            message.attempt = Attempt { first_psn: self.outbound.next_psn(), ..Attempt::default() };
        }
        may_begin
    }

    /// Gives the packet's nominal size and whether it asked for an ACK, or `None` if its data could
    /// not be read. Its message has then failed, and the next try sends it without.
    #[inline]
    fn emit(
        &mut self,
        channel: &Channel,
        psn: Psn,
        chunk: Chunk,
        io: &mut Io<impl Context>,
    ) -> Result<Option<(u32, bool)>, Blocked> {
        let message = &mut self.active[chunk.message_id.wrapping_sub(self.first_id).into()];
        let (request, len) = message.packet(chunk);
        // Its data tells us soon enough that a read has arrived.
        let asks = (request.last && !message.is_read())
            || self.outbound.needs_ack()
            || chunk.offset == 0 && leads_alone(message, channel);
        let (mut path, pds) = channel.request(&self.outbound, psn, asks);
        if path.slot.is_none() {
            let look_up = || io.cx.slot_with_pid(path.envelope.dst, request.pid_on_fep);
            self.opening_slot = self.opening_slot.or_else(look_up);
            path.slot = self.opening_slot;
        }
        let header = uet::headers(&pds, &Ses::Request(request));
        let size = nominal_size(&path.envelope, header.len() + len as usize);
        if std::mem::take(&mut message.is_lost) {
            io.cx.count(Counter::InjectedDrops);
            return Ok(Some((size, asks)));
        }
        let fill = |dest: Dest<'_>| match message.owner {
            Some((key, place)) if len > 0 && !request.initiator_error => {
                let ru = &io.qps[key];
                ru.sends.payload(place).read(&ru.qp.pd, chunk.offset, dest)
            }
            _ => {
                dest.zero();
                Ok(())
            }
        };
        io.cx.set_sender(message.owner.map(|(key, _)| io.qps[key].qp.number));
        let sent = io.cx.send(&path, &header, len as usize, fill);
        io.cx.set_sender(None);
        match sent {
            Ok(()) => Ok(Some((size, asks))),
            Err(NotSent::Blocked) => Err(Blocked),
            Err(NotSent::Failed(error)) => {
                message.fail(Failure::Denied(error));
                Ok(None)
            }
        }
    }

    /// Lets the target forget the responses that we have. Requests do that in passing, so unless
    /// `at_leisure` this acts only when results are held up behind those responses.
    pub fn clear(&mut self, channel: &Channel, at_leisure: bool, cx: &mut impl Context) {
        let Some((latest, cleared)) = self.uncleared else { return };
        let clear_psn = self.outbound.clear_psn();
        if clear_psn != cleared && (at_leisure || self.outbound.awaiting_results().next().is_some())
        {
            channel.send_clear(clear_psn, cx);
            self.uncleared = latest.is_after(clear_psn).then_some((latest, clear_psn));
        }
    }

    /// Takes in a plausible ACK.
    #[inline]
    pub fn on_ack(
        &mut self,
        channel: &Channel,
        ack: &pds::Ack,
        arrival: &Arrival<'_>,
        io: &mut Io<impl Context>,
    ) {
        // In ROD the reference implementation's CACK covers packets that it has not yet executed.
        self.outbound.needs_each_ack = channel.is_foreign && channel.mode == Mode::Rod;
        let mut has_result = false;
        if let Subject::Packet(psn) = ack.subject
            && let Some(chunk) = self.outbound.unresolved(psn)
        {
            has_result = self.take_result(channel.mode, chunk, arrival, io.qps);
            if ack.clear_requested {
                let (latest, cleared) = self.uncleared.unwrap_or((psn, self.outbound.clear_psn()));
                self.uncleared = Some((latest.later(psn), cleared));
            }
        }
        self.uncleared.take_if(|(latest, _)| !latest.is_after(ack.cack_psn));
        let Self { outbound, active, first_id, .. } = self;
        outbound.acknowledge(ack, has_result, io.now, |chunk| {
            active[chunk.message_id.wrapping_sub(*first_id).into()].attempt.unresolved -= 1;
        });
        if ack.close_requested {
            self.drain();
        }
        self.retire(channel, io);
    }

    /// Whether the ACK had the result of its packet.
    fn take_result(&mut self, mode: Mode, chunk: Chunk, arrival: &Arrival<'_>, qps: &Qps) -> bool {
        match *arrival.ses {
            Ses::Response(response) if response.opcode != ResponseOpcode::PENDING => {
                if !response.code.is_success() {
                    let failure = Failure::Refused(response.code);
                    self.active[chunk.message_id.wrapping_sub(self.first_id).into()].fail(failure);
                    if mode == Mode::Rod && failure.is_put_off() {
                        (self.generation, self.put_off.blocks_others) = (response.generation, true);
                    }
                    if response.code == ReturnCode::BAD_PID {
                        // Another process may hold it next, and only a new PDC would find that.
                        self.drain();
                    }
                }
                true
            }
            Ses::Data(data) => {
                let data = ses::Data { read_id: chunk.message_id, offset: chunk.offset, ..data };
                self.take_data(&data, arrival.payload, qps);
                true
            }
            _ => false,
        }
    }

    /// Gives the PSN of the request that the data answers, if one is waiting for it.
    fn take_data(&mut self, data: &ses::Data, payload: Source<'_>, qps: &Qps) -> Option<Psn> {
        let message = self.active.get_mut(data.read_id.wrapping_sub(self.first_id).into())?;
        let was_asked_for = data.offset.is_multiple_of(message.mtu)
            && data.offset < message.attempt.offset.max(1)
            && message.attempt.data_awaited > 0;
        if !was_asked_for {
            return None;
        }
        if data.code.is_success() {
            message.store(data.offset, payload, qps);
        } else {
            message.fail(Failure::Refused(data.code));
        }
        message.attempt.data_awaited -= 1;
        self.data_awaited -= 1;
        Some(message.attempt.first_psn + data.offset / message.mtu)
    }

    /// Takes in a request of the return direction.
    #[inline]
    pub fn on_data(
        &mut self,
        channel: &mut Channel,
        request: &pds::Request,
        arrival: &Arrival<'_>,
        io: &mut Io<impl Context>,
    ) {
        let Ses::Data(data) = arrival.ses else { return io.cx.count(Counter::MalformedPackets) };
        let cause = arrival.cause(request.psn, request.retransmitted, io.now);
        if !channel.admit(&cause, data.response_id, io) {
            return;
        }
        self.outbound.timer.progress();
        if let Some(psn) = self.take_data(data, arrival.payload, io.qps)
            && self.outbound.resolve(psn, io.now)
        {
            self.active[data.read_id.wrapping_sub(self.first_id).into()].attempt.unresolved -= 1;
        }
        let response = Ses::Response(ses::Response::to_data(data));
        let timing = (request.ack_requested, self.data_awaited == 0);
        channel.accept(cause, arrival.len, Reply::Plain(response), timing, io);
        self.retire(channel, io);
    }

    /// Takes in a NACK of a packet that has no result.
    pub fn on_nack(&mut self, channel: &mut Channel, nack: &pds::Nack, io: &mut Io<impl Context>) {
        let start = Psn(nack.payload);
        if nack.code.meaning() == NackMeaning::Fatal {
            self.on_fatal_nack(channel, nack, io);
        } else if nack.code != NackCode::NEW_START {
            self.outbound.refuse(nack, io.now);
        } else if channel.remote_id.is_none() && self.outbound.restart(start) {
            // Only the opening has left.
            channel.restart(start);
            self.take_back_active(|_| true);
        }
    }

    /// The target has been silent for too long.
    fn give_up(&mut self, channel: &Channel, now: Time, qps: &mut Qps) {
        let failure = if self.phase == Phase::Lost { Failure::PdcLost } else { Failure::Silence };
        self.abandon_local(qps);
        if self.phase == Phase::Open {
            // The others have waited too, and would only wait again. The very latest may be meant for a
            // successor.
            self.requeue_put_off();
            let waited =
                self.waiting.iter().take_while(|it| now - it.since > RU_GIVE_UP / 4).count();
            self.waiting.iter_mut().for_each(|message| message.attempt = Attempt::default());
            self.active.extend(self.waiting.drain(..waited));
        }
        self.break_off(channel, failure, qps);
    }

    /// Ends the PDC, and with it the messages that have begun.
    pub fn break_off(&mut self, channel: &Channel, failure: Failure, qps: &mut Qps) {
        self.abandon_local(qps);
        self.phase = Phase::Broken;
        for mut message in self.active.drain(..) {
            if !message.is_finished() || message.attempt.failure.is_some_and(Failure::is_put_off) {
                message.attempt.failure = Some(failure);
            }
            message.complete(channel.path.envelope.dst, qps);
        }
    }

    /// Completes or puts off the oldest messages, as far as they are finished.
    #[inline]
    fn retire(&mut self, channel: &Channel, io: &mut Io<impl Context>) {
        while self.active.front().is_some_and(Message::is_finished)
            && let Some(mut message) = self.active.pop_front()
        {
            self.first_id = self.first_id.wrapping_add(1);
            self.data_awaited -= message.attempt.data_awaited;
            let put_off = &mut self.put_off;
            match message.attempt.failure {
                Some(failure) if failure.is_put_off() && message.owner.is_some() => {
                    io.cx.count(Counter::RnrNaksReceived);
                    let waited =
                        put_off.on_refusal(*message.put_off_at.get_or_insert(io.now), io.now);
                    if !failure.lacks_receive() || waited < RU_RNR_GIVE_UP {
                        put_off.add(message, io.now);
                        continue;
                    }
                    put_off.backoff = Duration::ZERO;
                }
                // The PDC is draining, and the next one finds the PIDonFEP's new holder.
                Some(Failure::Refused(ReturnCode::BAD_PID))
                    if message.owner.is_some()
                        && !channel.is_foreign
                        && !message.was_redirected =>
                {
                    message.was_redirected = true;
                    put_off.messages.push_back(message);
                    continue;
                }
                None if message.put_off_at.is_some() => {
                    (put_off.served_at, put_off.backoff) = (io.now, Duration::ZERO);
                }
                _ => {}
            }
            message.complete(channel.path.envelope.dst, io.qps);
        }
    }

    /// Lets go of the messages of a QP that has stopped. Their PSNs must still be delivered.
    pub fn disown(&mut self, qp: QpKey, qps: &Qps) {
        self.lengthen(qps);
        let is_its = |message: &Message| message.owner.is_some_and(|(owner, _)| owner == qp);
        let begun = self.waiting.range_mut(..self.local.begun);
        begun.filter(|message| is_its(message)).for_each(|message| message.owner = None);
        self.waiting.retain(|message| !is_its(message));
        self.put_off.messages.retain(|message| !is_its(message));
        for message in self.active.iter_mut().filter(|message| is_its(message)) {
            message.owner = None;
            message.fail(Failure::Disowned);
        }
    }

    /// `None` if it is idle.
    #[inline]
    pub fn deadline(&self, now: Time) -> Option<Time> {
        if self.is_idle() {
            return None;
        }
        let answer = self.outbound.deadline().min(self.queries.due);
        let retries = self.may_retry() && self.put_off.until > now;
        Some(if retries { answer.min(self.put_off.until) } else { answer })
    }

    pub fn expire(&mut self, channel: &Channel, pid_on_fep: u16, io: &mut Io<impl Context>) {
        let process = channel.path.slot.map_or(Process::WithPid(pid_on_fep), Process::InSlot);
        match self.outbound.expire(LIMIT, (channel.path.envelope.dst, Some(process)), io) {
            Some(Expiry::GiveUp { .. }) => return self.give_up(channel, io.now, io.qps),
            Some(Expiry::Resend) if self.phase == Phase::Lost => {
                self.queries.plan(io.now, Duration::ZERO)
            }
            Some(Expiry::Resend) => {
                if channel.remote_id.is_some() && io.now - channel.heard_at >= RU_REPLACEMENT {
                    self.queries.plan(io.now, Duration::ZERO);
                }
                self.opening_slot = None;
                self.query_local();
                channel.query_results(&self.outbound, |chunk| chunk.message_id, io.cx)
            }
            None => {}
        }
        if self.has_target() {
            self.retire(channel, io);
        }
    }

    pub fn trim(&mut self) {
        self.outbound.trim();
        if self.local.short.is_empty() {
            self.local.short = Default::default();
        }
        for queue in [&mut self.waiting, &mut self.active, &mut self.put_off.messages] {
            queue.shrink_to_fit();
        }
    }

    #[cfg(test)]
    pub fn heap_size(&self) -> usize {
        let messages =
            [&self.waiting, &self.active, &self.put_off.messages].map(VecDeque::capacity);
        self.outbound.heap_size() + messages.iter().sum::<usize>() * size_of::<Message>()
    }
}

/// Whether the rest of a message waits until its first packet has its result. The reference implementation
/// loses an immediate whose packet is not the first to arrive.
#[inline]
fn leads_alone(message: &Message, channel: &Channel) -> bool {
    channel.is_foreign && channel.mode == Mode::Rud && message.first.has_immediate()
}
