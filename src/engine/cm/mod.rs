//! Connection management among the processes of an address.
//!
//! Any of them may receive a message for QP 1. It passes the message on to the process that owns
//! the port or the connection, and answers by itself if none does.

mod prober;

use super::Device;
use crate::host::claim::{self, AnyClaim, SignedClaim};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::host::log::warning;
use crate::host::tuning::{self, CM_LISTEN_GRACE};
use crate::host::{Result, error, interfaces};
use crate::link::Links;
use crate::transport::cm::{Config, Manager, Service};
use crate::transport::roce::{self, Arrival};
use crate::transport::{Context, Handled, Packet, Transmit, Transport};
use crate::verbs::Adapter;
use crate::wire::Slot;
use crate::wire::cm::{self, MAD_LEN, Mad};
use crate::wire::ip::{Envelope, Protocol};
use crate::wire::roce::Pkey;
use prober::{Inquiries, PeerProber};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

const MAX_EARLY: usize = 64;

pub struct CmState {
    pub manager: Manager,
    adapter: Arc<Adapter>,
    slot: Slot,
    /// The addresses on which we have shown that this process may have connections.
    presence: Vec<(IpAddr, AnyClaim)>,
    /// Requests that wait for a listener, and when to look for one again.
    early: Vec<PendingMad>,
    look_again: Time,
    inquiries: Inquiries,
}

/// A message with what it takes to relay it.
struct PendingMad {
    mad: Mad,
    pkey: Pkey,
    envelope: Envelope,
    packet: Vec<u8>,
    was_relayed: bool,
    arrived: Time,
}

fn presence_claim(address: IpAddr, slot: Slot) -> String {
    claim::name(address, format_args!("cm/{slot}"))
}

/// `scope` is the interface, for an address that needs one.
fn port_claim(service: &Service, scope: Option<u32>) -> String {
    let family = if service.is_ipv6 { 6 } else { 4 };
    let scope = scope.map(|index| format!("{index}/")).unwrap_or_default();
    claim::name(service.address, format_args!("service/{scope}{family}/{:x}", service.id.0))
}

/// Interfaces that share an address share its sockets too, unless it is link-local.
fn shares_sockets(adapter: &Adapter, service: &Service) -> bool {
    !interfaces::is_scoped(service.address) && adapter.info.needs_scope(service.address)
}

/// The slot that listens for a request from `peer`: on shared sockets, that of the device which leads
/// back to it. A listener's claim has the scope that the address needed when it bound.
fn listener_of(
    adapter: &Adapter,
    service: &Service,
    peer: IpAddr,
    is_shared: bool,
) -> Option<Slot> {
    let holder = |scope| adapter.claims.holder(&port_claim(service, scope), 0);
    let routed = is_shared.then(|| interfaces::route_interface(peer));
    (routed.flatten().and_then(|index| holder(Some(index))))
        .or_else(|| holder(None))
        .or_else(|| holder(Some(adapter.info.index().get())))
}

/// The slot of the listener or the connection that a packet for QP 1 is for.
pub fn owner_of(adapter: &Adapter, packet: &Packet<'_>) -> Option<Slot> {
    let ((mad, _), envelope) = (roce::with_arrival(packet, parse)?.ok()?, packet.envelope);
    match Service::of(&mad, envelope.dst) {
        // Our interface may be gone, and with it our knowledge of who shares the address.
        Some(service) => {
            listener_of(adapter, &service, envelope.src, !interfaces::is_scoped(service.address))
        }
        None => mad.ids().1.slot(),
    }
}

/// Without a descriptor to ask with, a process is taken to be there.
fn is_here(adapter: &Adapter, address: IpAddr, slot: Slot) -> bool {
    adapter.claims.prober().map_or(true, |is_held| is_held(&presence_claim(address, slot)))
}

impl Device {
    /// Gets ready to manage connections from `address` to `peer` or, given `None`, from anyone.
    /// This can wait for other processes.
    pub fn prepare_cm(&self, address: IpAddr, peer: Option<IpAddr>) -> Result<()> {
        self.engine.links.listen(Protocol::Roce, address, peer)?;
        let presence = &mut self.engine.cm.lock().transport.presence;
        if !presence.iter().any(|(claimed, _)| *claimed == address) {
            let name = presence_claim(address, self.slot());
            let claim = self.adapter().claims.take(&name)?;
            presence.push((address, claim.ok_or_else(|| error!(EBUSY, "{name} is taken"))?));
        }
        Ok(())
    }

    /// Lets `action` use the connection manager, then sends what it has to.
    pub fn manage<T>(&self, action: impl FnOnce(&mut Manager, Time) -> T) -> T {
        self.engine.cm.lock().change(&self.engine, |cm, now| action(&mut cm.manager, now))
    }

    /// Has requests for a service come to this process. `None` if some process has it already.
    pub fn claim_service(
        &self,
        service: &Service,
        scope: Option<u32>,
    ) -> Result<Option<SignedClaim>> {
        Ok(SignedClaim::take(&*self.adapter().claims, &port_claim(service, scope), self.slot())?)
    }

    pub fn is_service_claimed(&self, service: &Service, scope: Option<u32>) -> Result<bool> {
        Ok(self.adapter().claims.prober()?(&port_claim(service, scope)))
    }

    pub fn slot(&self) -> Slot {
        self.engine.links.slot()
    }
}

impl CmState {
    pub fn new(adapter: &Arc<Adapter>, slot: Slot, peer_timeout: Duration, seed: u64) -> Self {
        let (guid, counters) = (adapter.info.guid(), adapter.counters);
        Self {
            manager: Manager::new(Config { slot, guid, peer_timeout, seed, counters }),
            adapter: adapter.clone(),
            slot,
            presence: Vec::new(),
            early: Vec::new(),
            look_again: Time::NEVER,
            inquiries: Inquiries::default(),
        }
    }

    /// Takes a message, passes it to its owner, or keeps it until it has one.
    fn route(&mut self, pending: PendingMad, now: Time, cx: &mut impl Context) {
        let PendingMad { mad, envelope, arrived, .. } = &pending;
        let service = Service::of(mad, envelope.dst);
        let unserved = service.filter(|_| !self.manager.expects(envelope, mad));
        let owner = match unserved.or(service.filter(|it| shares_sockets(&self.adapter, it))) {
            _ if pending.was_relayed => None,
            Some(service) => listener_of(
                &self.adapter,
                &service,
                envelope.src,
                shares_sockets(&self.adapter, &service),
            ),
            None => (mad.ids().1.slot())
                .filter(|&slot| slot == self.slot || is_here(&self.adapter, envelope.dst, slot)),
        };
        let may_wait = now - *arrived < CM_LISTEN_GRACE && self.early.len() < MAX_EARLY;
        match owner.filter(|&slot| slot != self.slot) {
            Some(slot) => cx.relay(slot, &Packet::new(*envelope, &pending.packet)),
            None if unserved.is_some() && may_wait => {
                self.look_again = self.look_again.min(now + tuning::retry_delay(now - *arrived));
                self.early.push(pending);
            }
            None => self.take(&pending, now),
        }
    }

    /// QP 1 is in every partition of its port (IBTA 10.9.8).
    fn take(&mut self, PendingMad { mad, pkey, envelope, .. }: &PendingMad, now: Time) {
        let (table, from) = (&self.adapter.info.pkeys, envelope.src);
        let Some(ours) = pkey.best_match(table) else {
            self.adapter.counters.increment(Counter::PkeyViolations);
            return warning!("rdma_cm drops a message from {from}: {}", pkey.why_not(table));
        };
        self.manager.receive(envelope, ours, mad, now);
    }
}

/// The counter says why a packet is no CM message.
fn parse(arrival: &Arrival<'_>) -> Result<(Mad, Pkey), Counter> {
    let expected = cm::headers(arrival.headers.pkey, arrival.headers.psn);
    let bytes = arrival.payload.to_array::<MAD_LEN>();
    let bytes = bytes
        .filter(|_| arrival.headers.opcode == expected.opcode)
        .ok_or(Counter::MalformedPackets)?;
    if arrival.headers.qkey != expected.qkey {
        return Err(Counter::QkeyViolations);
    }
    Ok((Mad::parse(&bytes).ok_or(Counter::MalformedPackets)?, expected.pkey))
}

impl Transport for CmState {
    fn handle_packet(&mut self, packet: &Packet<'_>, now: Time, cx: &mut impl Context) -> Handled {
        let &Packet { envelope, was_relayed, .. } = packet;
        match roce::with_arrival(packet, parse).unwrap_or(Err(Counter::MalformedPackets)) {
            Ok((mad, pkey)) => self.route(
                PendingMad {
                    mad,
                    pkey,
                    envelope,
                    packet: packet.bytes.to_vec(),
                    was_relayed,
                    arrived: now,
                },
                now,
                cx,
            ),
            Err(counter) => cx.count(counter),
        }
        Handled::Done
    }

    fn handle_timeout(&mut self, now: Time, cx: &mut impl Context) {
        self.look_again = Time::NEVER;
        for pending in std::mem::take(&mut self.early) {
            self.route(pending, now, cx);
        }
        let Self { manager, inquiries, adapter, .. } = self;
        inquiries.expire(now);
        manager.expire(now, &mut PeerProber { inquiries, adapter, cx, now });
    }

    fn poll_transmit(&mut self, _: Time, cx: &mut impl Context) -> Transmit {
        let outcome = self.manager.transmit(cx);
        // It outlives its peers, whose rings it must not keep.
        cx.forget_routes();
        outcome
    }

    fn poll_timeout(&self) -> Time {
        self.manager.deadline().min(self.inquiries.deadline()).min(self.look_again)
    }

    fn shut_down(&mut self, now: Time, _: &mut impl Context) {
        self.manager.release_all(now);
    }
}
