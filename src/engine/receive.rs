//! Handing each packet that arrives, and each timer that fires, to its endpoint.

use super::backlog::Reason;
use super::endpoint::{AnyEndpoint, EndpointId};
use super::table::EndpointTable;
use super::worker::WorkerState;
use super::{Engine, Platform};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::host::sync::{Mutex, MutexGuard};
use crate::host::tuning;
use crate::link::tss::{self, Rejection};
use crate::link::{self, Links};
use crate::transport::{self, Form, Handled, Packet, PacketSink, RingId, uet};
use crate::wire::Slot;
use crate::wire::ip::{Envelope, Protocol};
use crate::wire::local;
use crate::wire::roce::{self, Qpn, Service, XrcEth};
use crate::wire::uet::Owner;
use crate::wire::uet::tss::{Header, SDI};

/// One step of the worker. An endpoint stays locked while packets for it follow one another, and
/// responds when they end, so that one ACK covers them.
pub struct RxBatch<'a, P: Platform> {
    engine: &'a Engine<P>,
    now: Time,
    endpoints: &'a EndpointTable<P>,
    state: &'a mut WorkerState<P>,
    run: Option<Run<'a, P>>,
    pub saw_one_sided: bool,
}

struct Run<'a, P> {
    id: EndpointId,
    endpoint: MutexGuard<'a, dyn AnyEndpoint<P>>,
    /// The worker's timer for it may differ from its own.
    needs_timer: bool,
    /// It has declined a packet, so later ones are kept too.
    declines: bool,
}

impl<'a, P: Platform> RxBatch<'a, P> {
    #[inline]
    pub fn new(
        engine: &'a Engine<P>,
        now: Time,
        endpoints: &'a EndpointTable<P>,
        state: &'a mut WorkerState<P>,
    ) -> Self {
        Self { engine, now, endpoints, state, run: None, saw_one_sided: false }
    }

    /// Lets an endpoint send, and takes its timer.
    pub fn give_turn(&mut self, id: EndpointId) {
        if let Some(run) = self.run_for(id) {
            run.needs_timer = true;
        }
    }

    /// Call once all packets that had arrived have been delivered.
    pub fn fire_timers(&mut self) {
        self.finish();
        let (engine, now) = (self.engine, self.now);
        while let Some(id) = self.state.timers.pop_due(now) {
            if let Some(run) = self.run_for(id) {
                run.endpoint.expire(engine, now);
                run.needs_timer = true;
            }
            self.finish();
        }
    }

    pub fn retry_backlog(&mut self) {
        self.state.backlog.ids().into_iter().for_each(|id| self.give_turn(id));
    }

    pub fn has_busy_endpoint(&self) -> bool {
        self.state.backlog.busy().next().is_some()
    }

    #[inline]
    pub fn deliver(&mut self, packet: &Packet<'_>) {
        if !self.engine.links.admit(packet, || self.is_for_us(packet)) {
            return self.pass_on(packet);
        }
        if packet.form == Form::Packet {
            return self.deliver_packet(packet);
        }
        let id = local::addressee(packet.head).map(EndpointId::of_descriptor);
        match id.unwrap_or(EndpointId::Stray) {
            EndpointId::Ru(_) if self.engine.encrypts_uet => {
                self.reject(Rejection::Cleartext, packet)
            }
            id => self.offer(id, packet),
        }
    }

    #[inline]
    fn deliver_packet(&mut self, packet: &Packet<'_>) {
        let Envelope { protocol, dst, .. } = packet.envelope;
        if dst.is_multicast() {
            return self.multicast(packet);
        }
        if tss::is_encrypted(&packet.envelope, packet.head) {
            return self.deliver_encrypted(packet);
        }
        if !self.keeps(packet, packet) {
            return;
        }
        if protocol != Protocol::Roce && self.engine.encrypts_uet {
            return self.reject(Rejection::Cleartext, packet);
        }
        let id = self.endpoint_for(packet);
        if id == EndpointId::Cm {
            self.state.last_cm_packet = self.now;
        }
        self.offer(id, packet);
    }

    /// Whether a packet is this process's. If not, it is passed on as it `came`. The kernel may have
    /// coalesced it with ours, or cannot steer, or it names no slot.
    #[inline]
    fn keeps(&self, packet: &Packet<'_>, came: &Packet<'_>) -> bool {
        let links = &self.engine.links;
        let slot_of = |it: &Packet<'_>| link::slot_of(it.envelope.protocol, it.head);
        let owner = match packet.was_relayed {
            true => None,
            false => slot_of(packet).or_else(|| self.unnamed_owner(packet)),
        };
        let Some(owner) = owner.filter(|&owner| owner != links.slot()) else { return true };
        if slot_of(came).is_some() || !links.reaches_all(came) {
            links.relay(owner, came);
        }
        false
    }

    #[inline(never)]
    fn deliver_encrypted(&mut self, packet: &Packet<'_>) {
        // Another implementation's packet does not say whose it is until it has been decrypted.
        let names_owner = Owner::of(packet.head).is_some();
        if names_owner && !self.keeps(packet, packet) {
            return;
        }
        let Some(mut decryption) = self.state.decryption.take() else {
            return match Header::parse(packet.head) {
                Ok(Header { sdi: SDI, .. }) => self.reject(Rejection::NoKey, packet),
                // Its type has been damaged.
                _ => self.engine.adapter.counters.increment(Counter::CrcErrors),
            };
        };
        let (opener, windows) = &mut *decryption;
        match opener.open(packet) {
            Err(rejection) => self.reject(rejection, packet),
            Ok((_, clear)) if !names_owner && !self.keeps(&clear, packet) => {}
            Ok((header, clear)) if windows.admit(packet.envelope.src, &header) => {
                let id = self.endpoint_for(&clear);
                self.offer(id, &clear);
            }
            Ok(_) => self.reject(Rejection::Replay, packet),
        }
        self.state.decryption = Some(decryption);
    }

    fn reject(&mut self, rejection: Rejection, packet: &Packet<'_>) {
        self.state.rejections.report(rejection, packet.envelope.src, self.engine.adapter.counters);
    }

    /// Our port is down, but the packet may have come on a socket that we share with its owner.
    #[cold]
    fn pass_on(&self, packet: &Packet<'_>) {
        let (links, Envelope { protocol, dst, .. }) = (&self.engine.links, packet.envelope);
        if packet.ring != RingId::NONE
            || packet.was_relayed
            || dst.is_multicast()
            || links.reaches_all(packet)
        {
            return;
        }
        let owner = link::slot_of(protocol, packet.head).or_else(|| match protocol {
            Protocol::Roce => super::cm::owner_of(&self.engine.adapter, packet),
            Protocol::UetUdp | Protocol::UetIp => self.unnamed_owner(packet),
        });
        if let Some(owner) = owner.filter(|&owner| owner != links.slot()) {
            links.relay(owner, packet);
        }
    }

    /// For a packet that names no slot. The CM finds the owners of its own.
    #[cold]
    fn unnamed_owner(&self, packet: &Packet<'_>) -> Option<Slot> {
        if packet.envelope.protocol == Protocol::Roce {
            return self.engine.xrc_member_for(XrcEth::of(packet.head)?.srq());
        }
        let claims = &self.engine.adapter.claims;
        uet::syn_claim(packet).and_then(|name| claims.holder(&name, 0)).or_else(|| match Owner::of(
            packet.head,
        )? {
            Owner::InSlot(slot) => Some(slot),
            Owner::WithPid(pid_on_fep) => self.engine.holder_of(packet.envelope.dst, pid_on_fep),
        })
    }

    #[inline]
    fn endpoint_for(&mut self, packet: &Packet<'_>) -> EndpointId {
        if packet.envelope.protocol != Protocol::Roce {
            return self.state.pdcs.endpoint_for(packet).map_or(EndpointId::Stray, EndpointId::Ru);
        }
        match roce::dest_qp(packet.head) {
            Some(Qpn::GSI) => EndpointId::Cm,
            _ if roce::is_xrc_request(packet.head) => EndpointId::Xrc,
            Some(number) if !roce::is_plain_notification(packet.head) => {
                EndpointId::Qp(number.get())
            }
            _ => EndpointId::Stray,
        }
    }

    /// False if the QP, PDC or PIDonFEP that it names is not of this process.
    #[cold]
    fn is_for_us(&mut self, packet: &Packet<'_>) -> bool {
        let id = match packet.envelope.protocol {
            Protocol::Roce => {
                match roce::dest_qp(packet.head).filter(|number| number.slot().is_some()) {
                    Some(number) if self.engine.knows_xrc_qp(number.get()) => return true,
                    Some(number) => EndpointId::Qp(number.get()),
                    None => return true,
                }
            }
            // Ciphertext gives nothing away.
            _ if tss::is_encrypted(&packet.envelope, packet.head) => return true,
            Protocol::UetUdp | Protocol::UetIp => self.endpoint_for(packet),
        };
        self.endpoints.get(id).is_some()
    }

    #[inline(never)]
    fn multicast(&mut self, packet: &Packet<'_>) {
        let is_datagram = transport::roce::with_arrival(packet, |arrival| {
            (arrival.headers.dest_qp, arrival.headers.opcode.service)
                == (Qpn::MULTICAST, Service::Ud)
        });
        match is_datagram {
            Some(true) => {
                for &member in self.engine.groups.members(packet.envelope.dst).iter() {
                    self.offer(EndpointId::Qp(member), packet);
                }
            }
            Some(false) => {}
            None => self.engine.adapter.counters.increment(Counter::MalformedPackets),
        }
    }

    #[inline]
    fn offer(&mut self, id: EndpointId, packet: &Packet<'_>) {
        let (engine, now) = (self.engine, self.now);
        let handled = match self.run_for(id) {
            Some(run) if !run.declines => run.endpoint.receive(engine, now, packet),
            _ => Handled::Later,
        };
        self.saw_one_sided |= handled == Handled::OneSided;
        if handled == Handled::Later {
            self.keep(id, packet);
        }
    }

    /// For a packet that its endpoint has not taken.
    #[cold]
    fn keep(&mut self, id: EndpointId, packet: &Packet<'_>) {
        if let Some(run) = self.run.as_mut().filter(|run| run.id == id) {
            run.declines = true;
            self.state.backlog.put_off(id, Reason::Declined, self.now);
        } else if self.endpoints.get(id).is_none() {
            return self.refuse(id, packet);
        }
        let is_kept = self.state.backlog.keep(id, packet);
        let counter = if is_kept { Counter::BusyQpPackets } else { Counter::BusyQpDrops };
        self.engine.adapter.counters.increment(counter);
    }

    fn refuse(&mut self, id: EndpointId, packet: &Packet<'_>) {
        let (engine, stray) = (self.engine, &mut self.state.stray);
        let is_ru = matches!(id, EndpointId::Ru(_)) || packet.envelope.protocol != Protocol::Roce;
        if !is_ru {
            transport::roce::handle_without_qp(
                packet,
                &engine.peers,
                &mut stray.context(engine, self.now, false).1,
            );
        } else {
            stray.receive(engine, self.now, packet);
        }
        // The sender's ring is not ours to keep.
        stray.context(engine, self.now, false).1.forget_routes();
    }

    /// Begins or continues the endpoint's run. `None` if it does not exist, or is put off.
    #[inline]
    fn run_for(&mut self, id: EndpointId) -> Option<&mut Run<'a, P>> {
        if self.run.as_ref().is_some_and(|run| run.id == id) {
            return self.run.as_mut();
        }
        let endpoint = self.endpoints.get(id)?;
        self.finish();
        if self.state.backlog.is_empty()
            && let Some(endpoint) = endpoint.try_lock()
        {
            return Some(self.run.insert(Run {
                id,
                endpoint,
                needs_timer: false,
                declines: false,
            }));
        }
        self.run_after_backlog(id, endpoint)
    }

    #[cold]
    fn run_after_backlog(
        &mut self,
        id: EndpointId,
        endpoint: &'a Mutex<dyn AnyEndpoint<P>>,
    ) -> Option<&mut Run<'a, P>> {
        let (backlog, now) = (&mut self.state.backlog, self.now);
        let reason = backlog.reason(id);
        let guard = match reason {
            _ if id == EndpointId::Cm && backlog.is_ahead_of_cm(self.state.last_cm_packet, now) => {
                None
            }
            Some(Reason::Busy) => endpoint.try_lock(),
            _ => endpoint.try_lock_briefly(),
        };
        let Some(mut endpoint) = guard else {
            self.come_back(id, Reason::Busy, Time::NEVER);
            return None;
        };
        let deliver = |packet: &Packet<'_>| {
            let handled = endpoint.receive(self.engine, now, packet);
            self.saw_one_sided |= handled == Handled::OneSided;
            handled
        };
        let declines = !backlog.release(id, now, deliver);
        Some(self.run.insert(Run { id, endpoint, needs_timer: reason.is_some(), declines }))
    }

    #[cold]
    fn come_back(&mut self, id: EndpointId, reason: Reason, timer: Time) {
        let waited = self.now - self.state.backlog.put_off(id, reason, self.now);
        self.set_timer(id, timer.min(self.now + tuning::retry_delay(waited)));
    }

    fn set_timer(&mut self, id: EndpointId, deadline: Time) {
        self.state.timers.set(id, deadline);
        self.engine.on_deadline(deadline);
    }

    /// Ends the present run.
    #[inline]
    pub fn finish(&mut self) {
        let Some(run) = &mut self.run else { return };
        let is_earlier = run.endpoint.respond(self.engine, self.now);
        if is_earlier || run.needs_timer || run.declines {
            self.take_timer();
        }
        self.run = None;
    }

    #[inline(never)]
    fn take_timer(&mut self) {
        let Some(Run { id, mut endpoint, needs_timer, declines }) = self.run.take() else { return };
        if declines {
            self.come_back(id, Reason::Declined, endpoint.timer());
        } else {
            self.set_timer(id, endpoint.timer());
        }
        if needs_timer && endpoint.retire_if_finished() {
            self.state.retired.push(id);
        }
    }
}
