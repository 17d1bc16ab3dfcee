//! One packet delivery context in any of its roles: which packets are its own, and its timers.

use super::channel::{self, Arrival, Channel};
use super::initiator::Initiator;
use super::message::Failure;
use super::table::Flow;
use super::target::{Returned, Target};
use super::{Blocked, Io};
use crate::host::clock::Time;
use crate::host::tuning::{PDC_CLOSE, PDC_FORGET, PDC_TRIM, RESEND_SLACK};
use crate::transport::retry::{Expiry, Limit};
use crate::transport::{Context, Form, Process};
use crate::wire::uet::pds::{self, ControlKind, NackCode, NackMeaning, Subject};
use crate::wire::uet::{Psn, Ses};

/// How many packets a PDC sends before the next has its turn: two segmented bursts.
pub const TURN: u32 = 30;
const CLOSE_TRIES: u8 = 5;
/// A reader that is stopped finds its data when it goes on.
const READ_DATA_LIMIT: Limit = Limit::of(PDC_FORGET).outlasting_stalls();

pub enum Role {
    Initiator(Initiator, Flow),
    Target(Target),
    /// An initiator whose Close has no answer yet.
    Closing {
        psn: Psn,
        tries: u8,
    },
    /// It waits to be removed.
    Ended,
}

pub struct Pdc {
    pub channel: Channel,
    pub role: Role,
    /// When it last gave its buffers back.
    trimmed_at: Time,
    /// Its live entry among the endpoint's timers.
    pub timer: Time,
    /// Whether it is in the endpoint's lists of these names.
    pub is_ready: bool,
    pub is_blocked: bool,
    /// Its last turn has left nothing to do, and only short messages have come and gone since.
    pub is_short: bool,
}

impl Pdc {
    pub fn new(channel: Channel, role: Role) -> Self {
        let timer = Time::NEVER;
        Self {
            channel,
            role,
            trimmed_at: Time(0),
            timer,
            is_ready: false,
            is_blocked: false,
            is_short: false,
        }
    }

    /// Whether `spdcid` is the peer's id. An initiator learns that from the first answer.
    fn recognises(&mut self, spdcid: u16) -> bool {
        if let (Role::Initiator(initiator, _), None) = (&mut self.role, self.channel.remote_id)
            && spdcid != 0
        {
            self.channel.establish(spdcid);
            initiator.outbound.establish();
        }
        self.channel.remote_id == Some(spdcid)
    }

    #[inline]
    pub fn on_request(
        &mut self,
        request: &pds::Request,
        arrival: &Arrival<'_>,
        io: &mut Io<impl Context>,
    ) -> Result<(), NackCode> {
        let is_stray = self.channel.remote_id.is_none()
            && !(0..super::WINDOW as i32).contains(&request.psn.since(self.channel.start));
        if is_stray || !self.recognises(request.spdcid) {
            return Err(NackCode::PDC_MISMATCH);
        }
        let channel = &mut self.channel;
        match &mut self.role {
            Role::Target(_) if request.mode != channel.mode => return Err(NackCode::MODE_MISMATCH),
            Role::Target(target) => target.on_request(channel, request, arrival, io),
            Role::Initiator(initiator, _) if initiator.has_target() => {
                initiator.on_data(channel, request, arrival, io)
            }
            Role::Initiator(..) | Role::Closing { .. } => {}
            Role::Ended => return Err(NackCode::UNKNOWN_PDC),
        }
        Ok(())
    }

    pub fn on_control(
        &mut self,
        control: &pds::Control,
        arrival: &Arrival<'_>,
        io: &mut Io<impl Context>,
    ) -> Result<(), NackCode> {
        let channel = &mut self.channel;
        if channel.remote_id != Some(control.spdcid) {
            return Err(NackCode::PDC_MISMATCH);
        }
        let cause = arrival.cause(control.psn, control.retransmitted, io.now);
        match (&mut self.role, control.kind) {
            (Role::Ended, _) => return Err(NackCode::UNKNOWN_PDC),
            (Role::Target(_), ControlKind::CLOSE) => {
                if control.psn == channel.inbound.expected() {
                    channel.confirm_close(&cause, io.cx);
                    self.end(io);
                }
            }
            (Role::Initiator(initiator, _), ControlKind::CLEAR_REQUEST) => {
                channel.send_clear(initiator.outbound.clear_psn(), io.cx);
            }
            (Role::Initiator(initiator, _), ControlKind::CLOSE_REQUEST) => {
                channel.on_control(control, cause, io);
                let _ = channel.send_owed_ack(io);
                initiator.drain();
            }
            (Role::Target(target), _) => {
                channel.on_control(control, cause, io);
                // One that takes up a PSN may have filled a gap.
                target.release_early(channel, io);
            }
            _ => channel.on_control(control, cause, io),
        }
        Ok(())
    }

    #[inline]
    pub fn on_ack(&mut self, ack: &pds::Ack, arrival: &Arrival<'_>, io: &mut Io<impl Context>) {
        let is_plausible = match &mut self.role {
            Role::Initiator(initiator, _) if !initiator.has_target() => false,
            Role::Initiator(initiator, _) => initiator.outbound.is_plausible(ack),
            Role::Target(target) => target.outbound.is_plausible(ack),
            Role::Closing { psn, .. } => ack.subject == Subject::Packet(*psn),
            Role::Ended => false,
        };
        if !is_plausible {
            return;
        }
        let is_recognised = self.recognises(ack.spdcid);
        let channel = &mut self.channel;
        match (&mut self.role, arrival.ses) {
            // Nobody holds the PIDonFEP, so the answer came from no PDC.
            (Role::Initiator(initiator, _), Ses::Response(response))
                if channel.remote_id.is_none() && !response.code.is_success() =>
            {
                initiator.break_off(channel, Failure::Refused(response.code), io.qps);
            }
            _ if !is_recognised => {}
            (Role::Initiator(initiator, _), _) => {
                channel.heard_at = io.now;
                channel.is_foreign &= !ack.state.is_some_and(|state| state.is_from_ferrule);
                initiator.outbound.note_path(ack.ecn_marked, arrival.envelope.src_port);
                initiator.on_ack(channel, ack, arrival, io);
            }
            (Role::Target(target), _) => {
                channel.heard_at = io.now;
                target.outbound.note_path(ack.ecn_marked, arrival.envelope.src_port);
                target.on_ack(ack, io.now);
            }
            _ => self.end(io),
        }
    }

    pub fn on_nack(&mut self, nack: &pds::Nack, arrival: &Arrival<'_>, io: &mut Io<impl Context>) {
        let is_plausible = match &self.role {
            Role::Initiator(initiator, _) if !initiator.has_target() => false,
            Role::Initiator(initiator, _) => initiator.outbound.unresolved(nack.psn).is_some(),
            Role::Target(target) => target.outbound.unresolved(nack.psn).is_some(),
            Role::Closing { psn, .. } => nack.psn == *psn,
            Role::Ended => false,
        };
        let meaning = nack.code.meaning();
        let is_fatal = meaning == NackMeaning::Fatal;
        if !is_plausible || !(is_fatal || nack.spdcid == 0 || self.recognises(nack.spdcid)) {
            return;
        }
        let congested = nack.ecn_marked || meaning == NackMeaning::Trimmed;
        match &mut self.role {
            Role::Initiator(initiator, _) => {
                initiator.outbound.note_path(congested, arrival.envelope.src_port);
                initiator.on_nack(&mut self.channel, nack, io);
            }
            Role::Target(target) if !target.is_fatal(nack) => {
                target.outbound.note_path(congested, arrival.envelope.src_port);
                target.outbound.refuse(nack, io.now);
            }
            _ if is_fatal => self.end(io),
            _ => {}
        }
    }

    /// Sends the ACKs that it owes.
    #[inline]
    pub fn send_answers(&mut self, io: &mut Io<impl Context>) -> Result<(), Blocked> {
        let channel = &mut self.channel;
        if let Role::Target(Target { receiver, .. }) = &mut self.role
            && let Some(answer) = receiver.owed_answer(channel, io.qps)
        {
            // A peer takes it even if it asks for packets. Where none can pass, it is as good as lost.
            if !channel.send_descriptor(&answer, io.cx)
                && io.cx.best_form(&channel.path) != Form::Packet
            {
                return Err(Blocked);
            }
            receiver.answered();
        }
        if channel.owes_ack { channel.send_owed_ack(io) } else { Ok(()) }
    }

    /// Takes a turn at sending, and says whether it needs another.
    #[inline]
    pub fn transmit(&mut self, io: &mut Io<impl Context>) -> Result<bool, Blocked> {
        let channel = &mut self.channel;
        match &mut self.role {
            Role::Initiator(initiator, flow) => {
                initiator.begin_turn(channel, flow.pid_on_fep, io);
                let more = take_turn(|| initiator.send_next(channel, flow.pid_on_fep, io));
                initiator.clear(channel, false, io.cx);
                initiator.end_turn(io.now);
                more
            }
            Role::Target(target) => {
                target.outbound.entropy.start_burst();
                target.outbound.begin_turn(channel.known_path(), io.now, io.cx);
                let more = take_turn(|| target.send_next(channel, io));
                target.outbound.end_turn(target.has_more(), false, READ_DATA_LIMIT, io.now);
                more
            }
            Role::Closing { .. } | Role::Ended => Ok(false),
        }
    }

    /// After a turn that has left nothing to do.
    pub fn takes_short(&self) -> bool {
        self.channel.rings.outgoing.is_some()
            && match &self.role {
                Role::Initiator(initiator, _) => initiator.takes_short(),
                Role::Target(_) => !self.channel.wants_close,
                Role::Closing { .. } | Role::Ended => false,
            }
    }

    #[inline]
    pub fn waits_for_window(&self) -> bool {
        match &self.role {
            Role::Initiator(initiator, _) => initiator.outbound.waits_for_window(),
            Role::Target(target) => target.outbound.waits_for_window(),
            Role::Closing { .. } | Role::Ended => false,
        }
    }

    /// Ends an initiator that has no more to do.
    pub fn close(&mut self, io: &mut Io<impl Context>) {
        self.role = match &self.role {
            Role::Initiator(initiator, _)
                if initiator.has_target() && self.channel.remote_id.is_some() =>
            {
                let psn = initiator.outbound.next_psn();
                self.channel.send_sequenced(ControlKind::CLOSE, psn, false, io.cx);
                self.channel.heard_at = io.now;
                Role::Closing { psn, tries: 1 }
            }
            _ => Role::Ended,
        };
    }

    fn end(&mut self, io: &mut Io<impl Context>) {
        if let Role::Target(target) = &mut self.role {
            target.cancel(None, io.qps);
        }
        self.role = Role::Ended;
    }

    #[inline]
    pub fn deadline(&self, now: Time) -> Time {
        let heard_at = self.channel.heard_at;
        let idle = |limit| heard_at + if self.trimmed_at > heard_at { limit } else { PDC_TRIM };
        match &self.role {
            Role::Initiator(initiator, _) => {
                initiator.deadline(now).unwrap_or_else(|| idle(PDC_CLOSE))
            }
            Role::Target(target) if target.is_idle() => idle(PDC_FORGET),
            Role::Target(target) => target.outbound.deadline(),
            Role::Closing { tries, .. } => heard_at + RESEND_SLACK * u32::from(*tries),
            Role::Ended => now,
        }
    }

    /// Does what is due by now.
    pub fn expire(&mut self, io: &mut Io<impl Context>) {
        if io.now < self.deadline(io.now) {
            return;
        }
        let channel = &mut self.channel;
        channel.rings.outgoing.take_if(|writer| writer.is_gone());
        let silence = io.now - channel.heard_at;
        match &mut self.role {
            Role::Initiator(initiator, flow) if !initiator.is_idle() => {
                initiator.expire(channel, flow.pid_on_fep, io)
            }
            Role::Initiator(initiator, _) if silence >= PDC_CLOSE => initiator.drain(),
            Role::Initiator(initiator, _) => {
                initiator.clear(channel, true, io.cx);
                initiator.trim();
                channel.trim();
                self.trimmed_at = io.now;
            }
            Role::Target(target) if target.is_idle() && silence < PDC_FORGET => {
                // It may stay for long after its initiator, whose ring the route would keep.
                io.cx.forget_routes();
                target.trim();
                channel.trim();
                self.trimmed_at = io.now;
            }
            Role::Target(target) if target.is_idle() => {
                match target.outlasts_silence(channel, io) {
                    true => channel.heard_at = io.now,
                    false => self.end(io),
                }
            }
            Role::Target(Target { outbound, .. }) => {
                let peer = (channel.path.envelope.dst, channel.path.slot.map(Process::InSlot));
                match outbound.expire(READ_DATA_LIMIT, peer, io) {
                    Some(Expiry::GiveUp { .. }) => self.end(io),
                    Some(Expiry::Resend) => {
                        channel.query_results(outbound, Returned::message_id, io.cx)
                    }
                    None => {}
                }
            }
            Role::Closing { psn, tries } if *tries < CLOSE_TRIES => {
                *tries += 1;
                channel.send_sequenced(ControlKind::CLOSE, *psn, true, io.cx);
            }
            _ => self.end(io),
        }
    }

    /// All the memory that it takes.
    #[cfg(test)]
    pub fn size(&self) -> usize {
        let role = match &self.role {
            Role::Initiator(initiator, _) => initiator.heap_size(),
            Role::Target(target) => target.heap_size(),
            Role::Closing { .. } | Role::Ended => 0,
        };
        size_of::<Self>() + self.channel.inbound.heap_size() + role
    }
}

#[inline]
fn take_turn(mut send_next: impl FnMut() -> Result<bool, Blocked>) -> Result<bool, Blocked> {
    for _ in 0..TURN {
        if !send_next()? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Answers a packet for which there is no PDC.
pub fn refuse(
    arrival: &Arrival<'_>,
    (psn, retransmitted, spdcid): (Psn, bool, u16),
    code: NackCode,
    io: &mut Io<impl Context>,
) {
    let nack = channel::nack(&arrival.cause(psn, retransmitted, io.now), code, (0, spdcid), 0);
    channel::send_bare(io.cx, &arrival.reply_path(spdcid), &nack, &Ses::None);
}
