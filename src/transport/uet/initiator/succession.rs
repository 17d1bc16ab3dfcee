//! Passing messages on to the process that has taken a target's place.
//!
//! One that the target may have executed must fail. So when the target is silent, or its PDC is said to be
//! gone, the initiator asks whoever holds the PIDonFEP now. A successor says since when it does, and the
//! messages that began later cannot have reached anyone else.

use super::{Initiator, Phase};
use crate::host::clock::Time;
use crate::host::tuning::{RESEND_SLACK_AFTER_LOSS, RU_GIVE_UP, RU_REPLACEMENT};
use crate::transport::uet::Io;
use crate::transport::uet::channel::{Arrival, Channel, send_bare};
use crate::transport::uet::message::{Failure, Message};
use crate::transport::uet::qps::Qps;
use crate::transport::{Context, Path};
use crate::wire::uet::pds::{self, Destination, NackCode};
use crate::wire::uet::vendor::{self, Absence};
use crate::wire::uet::{Pds, Ses, ses};
use std::time::Duration;
use zerocopy::FromBytes;

/// When the holder is asked.
pub struct Queries {
    pub(super) due: Time,
    /// None is needed if the target is heard after this.
    planned_at: Time,
    last_sent: Time,
    /// The message id of the last. The opening had 1.
    id: u16,
    /// How many silences have lately been taken as a reason.
    silences: u8,
}

impl Default for Queries {
    fn default() -> Self {
        Self { due: Time::NEVER, planned_at: Time(0), last_sent: Time(0), id: 1, silences: 0 }
    }
}

impl Queries {
    pub(super) fn plan(&mut self, now: Time, wait: Duration) {
        let due = (now + wait).max(self.last_sent + RESEND_SLACK_AFTER_LOSS);
        (self.due, self.planned_at) = (self.due.min(due), now);
    }
}

impl Initiator {
    /// A message is about to be added, which may be meant for a successor and should not wait for a
    /// time-out.
    #[inline]
    pub fn on_post(&mut self, channel: &mut Channel, now: Time) {
        let silence = now - channel.heard_at;
        if self.is_idle() {
            channel.heard_at = now;
        }
        if self.outbound.timer.has_expired() {
            self.queries.plan(now, Duration::ZERO);
        } else if silence >= RU_REPLACEMENT {
            self.on_silence(silence, now);
        }
    }

    /// Peers on a crowded machine are often silent, so the next silence has to be twice as long.
    #[cold]
    fn on_silence(&mut self, silence: Duration, now: Time) {
        let queries = &mut self.queries;
        if now - queries.planned_at >= RU_GIVE_UP / 4 {
            queries.silences = 0;
        }
        if silence >= RU_REPLACEMENT * (1 << queries.silences.min(10)) {
            queries.silences = queries.silences.saturating_add(1);
            queries.plan(now, self.outbound.timer.round_trip() + RESEND_SLACK_AFTER_LOSS);
        }
    }

    /// For when a query is due. Until the PDC is open, its opening serves as one.
    #[cold]
    pub(super) fn ask_holder(
        &mut self,
        channel: &Channel,
        pid_on_fep: u16,
        io: &mut Io<impl Context>,
    ) {
        self.queries.due = Time::NEVER;
        if self.is_idle() || channel.heard_at > self.queries.planned_at && self.phase != Phase::Lost
        {
            return;
        }
        let Some(remote_id) = channel.remote_id else {
            if self.outbound.timer.has_expired() {
                (self.queries.last_sent, self.opening_slot) = (io.now, None);
                self.outbound.probe();
            }
            return;
        };
        if channel.is_foreign {
            return;
        }
        (self.queries.last_sent, self.queries.id) = (io.now, self.queries.id.wrapping_add(1));
        let pds = Pds::Request(pds::Request {
            mode: channel.mode,
            retransmitted: true,
            ack_requested: true,
            psn: channel.start,
            clear_psn: channel.start - 1,
            spdcid: channel.local_id,
            destination: Destination::Syn { offset: 0 },
        });
        let query = ses::Request {
            message_id: self.queries.id,
            key: remote_id.into(),
            ..ses::Request::bare(vendor::HOLDER_QUERY, pid_on_fep)
        };
        let slot = io.cx.slot_with_pid(channel.path.envelope.dst, pid_on_fep);
        send_bare(io.cx, &Path { slot, ..channel.path }, &pds, &Ses::Request(query));
    }

    /// Takes in a NACK that ends the PDC.
    pub(super) fn on_fatal_nack(
        &mut self,
        channel: &Channel,
        nack: &pds::Nack,
        io: &mut Io<impl Context>,
    ) {
        let is_gone = matches!(nack.code, NackCode::UNKNOWN_PDC | NackCode::PDC_MISMATCH);
        if !is_gone || channel.remote_id.is_none() {
            return self.break_off(channel, Failure::PdcLost, io.qps);
        }
        // If a packet's first transmission found the PDC gone, then neither it nor any later one
        // was executed, unless one overtook it.
        if !nack.retransmitted && self.outbound.is_untouched_from(nack.psn) {
            self.take_back_active(|message| !nack.psn.is_after(message.attempt.first_psn));
        }
        self.on_pdc_gone(channel, io);
    }

    /// The target does not have the PDC, and may have executed the messages that have begun.
    pub(super) fn on_pdc_gone(&mut self, channel: &Channel, io: &mut Io<impl Context>) {
        self.abandon_local(io.qps);
        if channel.is_foreign || self.active.iter().all(|message| message.owner.is_none()) {
            return self.break_off(channel, Failure::PdcLost, io.qps);
        }
        // The answer to an earlier query may be older than some of the messages.
        (self.phase, self.queries.id) = (Phase::Lost, self.queries.id.wrapping_add(1));
        self.outbound.timer.on_loss();
        self.queries.plan(io.now, Duration::ZERO);
    }

    /// Takes in the answer to a query. `clock` is ours.
    pub fn on_holder(
        &mut self,
        channel: &Channel,
        arrival: &Arrival<'_>,
        clock: u64,
        io: &mut Io<impl Context>,
    ) {
        match arrival.ses {
            _ if channel.is_foreign => {}
            Ses::Data(_) => {
                let mut bytes = [0; size_of::<Absence>()];
                let Ok(absence) = Absence::read_from_bytes(arrival.payload.read_start(&mut bytes))
                else {
                    return;
                };
                self.hand_over(channel, our_time(&absence, clock, io.cx.read_clock()), io.qps);
            }
            // Nobody was found to hold it. That alone is no proof that the target has ended.
            Ses::Response(response)
                if self.phase == Phase::Lost && response.message_id == self.queries.id =>
            {
                self.break_off(channel, Failure::PdcLost, io.qps)
            }
            _ => {}
        }
    }

    fn hand_over(&mut self, channel: &Channel, absent_since: Time, qps: &mut Qps) {
        self.abandon_local(qps);
        self.take_back_active(|message| message.since > absent_since);
        self.break_off(channel, Failure::PdcLost, qps);
    }

    /// Lets the latest messages begin anew, as far as they `were_missed`.
    pub(super) fn take_back_active(&mut self, were_missed: impl Fn(&Message) -> bool) {
        while self.active.back().is_some_and(&were_missed) {
            let message = self.active.pop_back().filter(|message| message.owner.is_some());
            message.into_iter().for_each(|message| self.waiting.push_front(message));
        }
    }
}

/// When an absence began, or later. Processes under one kernel have one clock. Between others, the answer
/// is taken to have needed no time, and the holder's clock to run fast by a thousandth. `now` has to be
/// later than the answer.
fn our_time(absence: &Absence, clock: u64, now: Time) -> Time {
    let (since, answered_at) = (Time(absence.since.get()), Time(absence.now.get()));
    if absence.clock == clock && answered_at <= now {
        return since;
    }
    let age = answered_at.0.saturating_sub(since.0);
    Time(now.0.saturating_sub(age - age / 1000))
}
