//! Handing descriptors to their PDCs, and the turns that need nothing but short ones.

use super::{Endpoint, LastRoute, enlist};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::transport::uet::initiator::short::{ShortMessage, is_short};
use crate::transport::uet::pdc::{Pdc, Role};
use crate::transport::uet::{Io, QpKey, local};
use crate::transport::{self, Context, Handled, Packet, Short};
use crate::wire::local::{RU, RuDescriptor as Descriptor};

impl Endpoint {
    pub(super) fn receive_descriptor(
        &mut self,
        packet: &Packet<'_>,
        now: Time,
        cx: &mut impl Context,
    ) -> Handled {
        let Some((part, body)) = local::parse(packet) else {
            cx.count(Counter::MalformedPackets);
            return Handled::Done;
        };
        let Descriptor { kind, dpdcid, spdcid, .. } = part.descriptor;
        let is_request = kind & Descriptor::KIND <= Descriptor::QUERY;
        let is_its = |pdc: &Pdc| {
            pdc.channel.remote_id == Some(spdcid)
                && matches!(pdc.role, Role::Target(_)) == is_request
        };
        let Some(key) = self
            .table
            .find(packet.envelope.src, dpdcid)
            .filter(|&key| is_its(&self.table.pdcs[key]))
        else {
            local::refuse(&part.descriptor, &packet.envelope, cx);
            return Handled::Done;
        };
        self.table.set_ring(key, packet.ring);
        let pdc = &mut self.table.pdcs[key];
        enlist(&mut self.ready, key, pdc);
        let channel = &mut pdc.channel;
        if channel.rings.outgoing.as_ref().is_none_or(|writer| writer.is_gone()) {
            channel.rings.outgoing = cx.short_writer(&channel.path);
        }
        let io = &mut Io { now, cx, qps: &mut self.qps };
        match &mut pdc.role {
            Role::Initiator(initiator, _) => initiator.on_answer(channel, &part, body.data(), io),
            Role::Target(target) => {
                channel.heard_at = now;
                target.on_arrival();
                target.receiver.on_request((key, channel), &part, body.data(), io);
            }
            Role::Closing { .. } | Role::Ended => {}
        }
        handled(kind)
    }

    #[inline(always)]
    pub(super) fn receive_short(&mut self, mut short: Short<'_>, now: Time) -> Option<Handled> {
        let descriptor: Descriptor = short.read()?;
        if descriptor.addressee != RU | u32::from(self.qps.pid_on_fep) {
            return None;
        }
        let key = self.table.find_by_ring(short.ring, descriptor.dpdcid)?;
        let pdc = &mut self.table.pdcs[key];
        let Pdc { channel, role, is_short: true, .. } = pdc else { return None };
        if channel.remote_id != Some(descriptor.spdcid) {
            return None;
        }
        match (role, descriptor.kind & !Descriptor::WITH_IMMEDIATE) {
            (Role::Initiator(initiator, _), Descriptor::ACK) if initiator.awaits(&descriptor) => {
                initiator.on_short_ack(descriptor.sequence, &mut self.qps, now)?;
            }
            (Role::Target(target), kind @ (Descriptor::SEND | Descriptor::WRITE)) => {
                let remote = if kind == Descriptor::WRITE { Some(short.read()?) } else { None };
                let is_listed = target.receiver.owes_answer();
                target.receiver.execute_short(
                    (key, &descriptor),
                    remote,
                    short.bytes,
                    &mut self.qps,
                )?;
                target.on_arrival();
                if !is_listed {
                    self.short_targets.push(key);
                }
            }
            _ => return None,
        }
        channel.heard_at = now;
        Some(handled(descriptor.kind))
    }

    /// Takes over a short request that goes where the last did. Returns false if it cannot.
    #[inline(always)]
    pub(super) fn post_short(&mut self, qp: QpKey, entry: u32) -> bool {
        let ru = &self.qps[qp];
        let Some(LastRoute { pdc: key, to, job_id, .. }) =
            self.last_route.filter(|last| last.qp == qp)
        else {
            return false;
        };
        let wqe = ru.sends.wqe(entry);
        is_short(wqe)
            && !ru.qp.has_failed()
            && ru.has_same_route(wqe)
            && self.add_short(key, ShortMessage { qp, entry, to, job_id })
    }

    /// Returns false if the PDC does not take it.
    #[inline(always)]
    pub(super) fn add_short(&mut self, key: usize, message: ShortMessage) -> bool {
        let Some(Pdc { role: Role::Initiator(initiator, _), is_short: true, .. }) =
            self.table.pdcs.get_mut(key)
        else {
            return false;
        };
        if initiator.add_short(message) {
            self.short_initiators.push(key);
        }
        true
    }

    #[inline(always)]
    pub(super) fn take_short_turns(&mut self, now: Time) -> Option<Time> {
        if !self.ready.is_empty()
            || !self.blocked.is_empty()
            || self.table.directory.has_new_shortage(self.shortages)
        {
            return None;
        }
        while let Some(&key) = self.short_targets.last() {
            let Pdc { channel, role: Role::Target(target), .. } = &mut self.table.pdcs[key] else {
                return None;
            };
            let answer = target.receiver.owed_answer(channel, &self.qps)?;
            transport::local::send_bare(channel.rings.outgoing.as_deref()?, answer).then_some(())?;
            target.receiver.answered();
            self.short_targets.pop();
        }
        self.qps.release_reports();
        if !self.qps.overrun.is_empty() {
            return None;
        }
        while let Some(&key) = self.short_initiators.last() {
            let Pdc { channel, role: Role::Initiator(initiator, _), timer, .. } =
                &mut self.table.pdcs[key]
            else {
                return None;
            };
            let deadline = initiator.transmit_short(
                channel,
                channel.rings.outgoing.as_deref()?,
                &self.qps,
                now,
            )?;
            self.short_initiators.pop();
            if deadline < *timer {
                *timer = deadline;
                self.timers.set(key, deadline);
            }
        }
        Some(self.timers.earliest())
    }

    /// Leaves what short turns have not done to full ones.
    pub(super) fn enlist_short(&mut self) {
        for key in self.short_targets.drain(..).chain(self.short_initiators.drain(..)) {
            enlist(&mut self.ready, key, &mut self.table.pdcs[key]);
        }
    }
}

#[inline(always)]
fn handled(kind: u8) -> Handled {
    match kind & (Descriptor::KIND | Descriptor::WITH_IMMEDIATE) {
        Descriptor::WRITE | Descriptor::READ => Handled::OneSided,
        _ => Handled::Done,
    }
}
