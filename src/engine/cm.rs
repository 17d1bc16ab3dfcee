//! Connection management at work: its state machine, joined to the links and a timer.
//!
//! Any process of an address may receive a message for QP 1. It passes the message on to the
//! process that owns the port or the connection, and answers by itself if none does.

use super::exit::briefly;
use super::timers::{Alarm, Timer};
use super::{Device, Engine};
use crate::host::claim::{self, Claim, Prober, SignedClaim};
use crate::host::clock::{self, Time};
use crate::host::counters::Counter;
use crate::host::interfaces::DeviceInfo;
use crate::host::settings::Settings;
use crate::host::sync::Mutex;
use crate::host::{self, Result, error};
use crate::link::{RouteCache, Transmitter};
use crate::transport::Packet;
use crate::transport::cm::{Config, Manager, Service};
use crate::transport::roce::Arrival;
use crate::wire::Slot;
use crate::wire::cm::{self, MAD_LEN, Mad};
use crate::wire::ip::Protocol;
use std::net::IpAddr;
use std::time::Duration;

const DEFAULT_PEER_TIMEOUT: u32 = 10;

/// Its lock has the rank of a QP's.
pub struct Cm(Mutex<Desk>);

struct Desk {
    manager: Manager,
    alarm: Alarm,
    /// The addresses on which we have shown that this process may have connections.
    presence: Vec<(IpAddr, Claim)>,
}

impl Cm {
    pub fn new(info: &DeviceInfo, slot: Slot, settings: &Settings) -> Self {
        let seconds = settings.peer_timeout.unwrap_or(DEFAULT_PEER_TIMEOUT);
        let (guid, peer_timeout) = (info.guid(), Duration::from_secs(seconds.into()));
        let manager = Manager::new(Config { slot, guid, peer_timeout, seed: host::random() });
        Self(Mutex::new(Desk { manager, alarm: Alarm::default(), presence: Vec::new() }))
    }
}

fn presence_claim(address: IpAddr, slot: Slot) -> String {
    claim::name(address, format_args!("cm/{slot}"))
}

fn port_claim(service: &Service) -> String {
    let family = if service.is_ipv6 { 6 } else { 4 };
    claim::name(service.address, format_args!("service/{family}/{:x}", service.id.0))
}

/// Without a descriptor to ask with, a process gets the benefit of the doubt.
fn is_here(address: IpAddr, slot: Slot) -> bool {
    Prober::new().map_or(true, |prober| prober.is_held(&presence_claim(address, slot)))
}

impl Device {
    /// Gets ready to manage connections from `address` to `peer` or, given `None`, from anyone.
    /// This can wait for other processes.
    pub fn prepare_cm(&self, address: IpAddr, peer: Option<IpAddr>) -> Result<()> {
        let links = &self.engine.links;
        links.listen(Protocol::Roce, address, peer)?;
        let presence = &mut self.engine.cm.0.lock().presence;
        if !presence.iter().any(|(claimed, _)| *claimed == address) {
            let name = presence_claim(address, links.slot);
            let claim = Claim::take(&name)?.ok_or_else(|| error!(EBUSY, "{name} is taken"))?;
            presence.push((address, claim));
        }
        Ok(())
    }

    /// Lets `action` use the connection manager, then sends what it has to.
    pub fn manage<T>(&self, action: impl FnOnce(&mut Manager, Time) -> T) -> T {
        let now = clock::now();
        self.engine.cm.0.lock().run(&self.engine, now, |manager| action(manager, now))
    }

    /// Has requests for a service come to this process. `None` if some process has it already.
    pub fn claim_service(&self, service: &Service) -> Result<Option<SignedClaim>> {
        Ok(SignedClaim::take(&port_claim(service), self.slot())?)
    }

    pub fn is_service_claimed(&self, service: &Service) -> Result<bool> {
        Ok(Prober::new()?.is_held(&port_claim(service)))
    }

    pub fn slot(&self) -> Slot {
        self.engine.links.slot
    }
}

impl Desk {
    fn run<T>(&mut self, engine: &Engine, now: Time, action: impl FnOnce(&mut Manager) -> T) -> T {
        let outcome = action(&mut self.manager);
        let mut route = RouteCache::default();
        self.manager.transmit(now, &mut Transmitter::new(&engine.links, &mut route, now));
        if let Some(deadline) = self.alarm.set(self.manager.deadline(), now) {
            engine.schedule(Timer::Cm, deadline);
        }
        outcome
    }

    /// The other process that a message is for, if there is one.
    fn owner(&self, mad: &Mad, address: IpAddr, ours: Slot) -> Option<Slot> {
        match Service::of(mad, address) {
            Some(service) if self.manager.is_listening(&service) => None,
            Some(service) => Prober::new().ok()?.holder(&port_claim(&service), None),
            None => mad.ids().1.slot().filter(|&slot| slot != ours && is_here(address, slot)),
        }
        .filter(|&slot| slot != ours)
    }
}

impl Engine {
    /// Receives a packet for QP 1.
    #[cold]
    pub(super) fn receive_mad(
        &self,
        packet: &Packet<'_>,
        arrival: &Arrival<'_>,
        was_relayed: bool,
        now: Time,
    ) {
        let expected = cm::headers(arrival.headers.psn);
        if arrival.headers.opcode != expected.opcode || arrival.payload.len() != MAD_LEN {
            return Counter::MalformedPackets.increment();
        }
        if arrival.headers.qkey != expected.qkey {
            return Counter::QkeyViolations.increment();
        }
        let mut bytes = [0; MAD_LEN];
        arrival.payload.read_start(&mut bytes);
        let Some(mad) = Mad::parse(&bytes) else { return Counter::MalformedPackets.increment() };

        let (mut desk, envelope) = (self.cm.0.lock(), &packet.envelope);
        let owner = (!was_relayed).then(|| desk.owner(&mad, envelope.dst, self.links.slot));
        match owner.flatten() {
            Some(slot) => self.links.relay(slot, packet),
            None => desk.run(self, now, |manager| manager.receive(envelope, &mad, now)),
        }
    }

    pub(super) fn on_cm_timer(&self, now: Time) {
        let mut desk = self.cm.0.lock();
        if desk.alarm.ring(now) {
            desk.run(self, now, |manager| manager.expire(now, is_here));
        }
    }

    /// Tells every peer that this process is leaving. Returns whether it could.
    pub(super) fn wind_down_cm(&self) -> bool {
        let (desk, now) = (briefly(|| self.cm.0.try_lock()), clock::now());
        desk.map(|mut desk| desk.run(self, now, |manager| manager.release_all(now))).is_some()
    }
}
