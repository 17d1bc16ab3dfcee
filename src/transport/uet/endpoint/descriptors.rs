//! Handing descriptors to their PDCs, and the turns that need nothing but short ones.

use super::{Endpoint, LastRoute, enlist};
use crate::host::clock::{Clock, Time};
use crate::host::counters::Counter;
use crate::transport::uet::initiator::short::{ShortMessage, is_short};
use crate::transport::uet::pdc::{Pdc, Role};
use crate::transport::uet::{Io, QpKey, local};
use crate::transport::{self, Context, Handled, Packet, RingId, Short};
use crate::verbs::Remote;
use crate::wire::local::RuDescriptor as Descriptor;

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

    /// The kind is read first, so that an ACK's other fields need not be.
    #[inline(always)]
    pub(super) fn receive_short(&mut self, mut short: Short<'_>, now: Time) -> Option<Handled> {
        const WRITE_IMMEDIATE: u8 = Descriptor::WRITE | Descriptor::WITH_IMMEDIATE;
        let kind = short.clone().read()?;
        if kind == Descriptor::ACK {
            return self.receive_short_ack(&short.read()?, short.ring, now);
        }
        let descriptor = Descriptor { kind, ..short.read()? };
        if kind & !Descriptor::WITH_IMMEDIATE == Descriptor::SEND {
            return self.execute_short(&descriptor, None, short, now).map(|()| Handled::Done);
        }
        let key = short.read()?;
        let address = match kind {
            Descriptor::WRITE => descriptor.immediate,
            WRITE_IMMEDIATE => short.read()?,
            _ => return None,
        };
        self.execute_short(&descriptor, Some(Remote { address, key }), short, now)?;
        Some(handled(kind))
    }

    #[inline(always)]
    fn receive_short_ack(&mut self, ack: &Descriptor, ring: RingId, now: Time) -> Option<Handled> {
        let (_, Pdc { channel, role: Role::Initiator(initiator, _), .. }) =
            self.table.find_short(ring, ack)?
        else {
            return None;
        };
        initiator.awaits(ack).then_some(())?;
        initiator.on_short_ack(ack.sequence, &mut self.qps, now)?;
        channel.heard_at = now;
        Some(Handled::Done)
    }

    #[inline(always)]
    fn execute_short(
        &mut self,
        descriptor: &Descriptor,
        remote: Option<Remote>,
        Short { ring, bytes }: Short<'_>,
        now: Time,
    ) -> Option<()> {
        let (key, Pdc { channel, role: Role::Target(target), .. }) =
            self.table.find_short(ring, descriptor)?
        else {
            return None;
        };
        let is_listed = target.receiver.owes_answer();
        if !is_listed && let Some(writer) = &channel.rings.outgoing {
            writer.prefetch();
        }
        target.receiver.execute_short((key, descriptor), remote, bytes, &mut self.qps)?;
        target.on_arrival();
        if !is_listed {
            self.short_targets.push(key);
        }
        channel.heard_at = now;
        Some(())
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
            && self.add_short(key, ShortMessage { qp, entry, to, job_id, since: Time(0) })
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
    pub(super) fn take_short_turns(&mut self, now: impl Clock) -> Option<Time> {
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
