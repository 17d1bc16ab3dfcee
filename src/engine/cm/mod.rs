//! Connection management at work: its state machine, joined to the links and a timer.
//!
//! Any process of an address may receive a message for QP 1. It passes the message on to the
//! process that owns the port or the connection, and answers by itself if none does.

mod lookout;

use super::exit::briefly;
use super::notice::{Alarm, Notice, Owner};
use super::{Device, Engine, Visit};
use crate::host::claim::{self, Claim, Prober, SignedClaim};
use crate::host::clock::{self, Time};
use crate::host::counters::Counter;
use crate::host::interfaces::DeviceInfo;
use crate::host::settings::Settings;
use crate::host::sync::Mutex;
use crate::host::{self, Result, error};
use crate::link::{Links, RouteCache};
use crate::transport::Packet;
use crate::transport::cm::{Config, Manager, Service};
use crate::transport::roce::Arrival;
use crate::wire::Slot;
use crate::wire::cm::{self, MAD_LEN, Mad};
use crate::wire::ip::{Envelope, Protocol};
use lookout::{Inquiries, Lookout};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

const DEFAULT_PEER_TIMEOUT: u32 = 10;

/// Programs such as perftest and qperf tell their peer to connect just before they listen. With
/// a core each they win that race, and with few cores they do not. So a request that nobody
/// listens for waits this long to be rejected, which is less than its sender waits to repeat it.
const GRACE: Duration = Duration::from_millis(180);
const LOOK_AGAIN: Duration = Duration::from_millis(5);
const MAX_EARLY: usize = 64;

pub struct Cm {
    /// Its lock has the rank of a QP's.
    pub desk: Mutex<Desk>,
    pub notice: Arc<Notice>,
}

pub struct Desk {
    pub manager: Manager,
    alarm: Alarm,
    /// The addresses on which we have shown that this process may have connections.
    presence: Vec<(IpAddr, Claim)>,
    /// Requests that wait for a listener.
    early: Vec<Letter>,
    inquiries: Inquiries,
}

/// A message with what it takes to relay it.
struct Letter {
    mad: Mad,
    envelope: Envelope,
    packet: Vec<u8>,
    was_relayed: bool,
    arrived: Time,
}

impl Cm {
    pub fn new(info: &DeviceInfo, slot: Slot, settings: &Settings) -> Self {
        let seconds = settings.peer_timeout.unwrap_or(DEFAULT_PEER_TIMEOUT);
        let (guid, peer_timeout) = (info.guid(), Duration::from_secs(seconds.into()));
        let manager = Manager::new(Config { slot, guid, peer_timeout, seed: host::random() });
        let notice = Notice::new(Owner::Cm);
        let desk = Mutex::new(Desk {
            manager,
            alarm: Alarm::new(&notice),
            presence: Vec::new(),
            early: Vec::new(),
            inquiries: Inquiries::default(),
        });
        Self { desk, notice }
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
        let presence = &mut self.engine.cm.desk.lock().presence;
        if !presence.iter().any(|(claimed, _)| *claimed == address) {
            let name = presence_claim(address, links.slot);
            let claim = Claim::take(&name)?.ok_or_else(|| error!(EBUSY, "{name} is taken"))?;
            presence.push((address, claim));
        }
        Ok(())
    }

    /// Lets `action` use the connection manager, then sends what it has to.
    pub fn manage<T>(&self, action: impl FnOnce(&mut Manager, Time) -> T) -> T {
        let (mut desk, now) = (self.engine.cm.desk.lock(), clock::now());
        let outcome = action(&mut desk.manager, now);
        desk.transmit(self.engine.visit_at(now));
        outcome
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
    /// Sends what is waiting, and sets the timer.
    fn transmit(&mut self, visit: Visit<'_>) {
        let (Visit { engine, now, .. }, mut route) = (visit, RouteCache::default());
        self.manager.transmit(now, &mut visit.transmitter(&mut route));
        let look_again = if self.early.is_empty() { Time::NEVER } else { now + LOOK_AGAIN };
        let deadline = self.manager.deadline().min(self.inquiries.deadline()).min(look_again);
        self.alarm.set(engine, deadline, now);
    }

    /// Takes a message, passes it to its owner, or keeps it until it has one.
    fn sort(&mut self, letter: Letter, links: &Links, now: Time) {
        let Letter { mad, envelope, .. } = &letter;
        let unserved =
            Service::of(mad, envelope.dst).filter(|_| !self.manager.expects(envelope, mad));
        let owner = match unserved {
            _ if letter.was_relayed => None,
            Some(service) => {
                Prober::new().ok().and_then(|it| it.holder(&port_claim(&service), None))
            }
            None => mad.ids().1.slot().filter(|&it| it == links.slot || is_here(envelope.dst, it)),
        };
        let may_wait = now - letter.arrived < GRACE && self.early.len() < MAX_EARLY;
        match owner.filter(|&slot| slot != links.slot) {
            Some(slot) => links.relay(slot, &Packet::new(*envelope, &letter.packet)),
            None if unserved.is_some() && may_wait => self.early.push(letter),
            None => self.manager.receive(envelope, mad, now),
        }
    }

    /// Receives a packet for QP 1. `catch_up` must follow.
    #[cold]
    pub(super) fn receive(
        &mut self,
        visit: Visit<'_>,
        packet: &Packet<'_>,
        arrival: &Arrival<'_>,
        was_relayed: bool,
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

        let (envelope, packet, now) = (packet.envelope, packet.bytes.to_vec(), visit.now);
        let letter = Letter { mad, envelope, packet, was_relayed, arrived: now };
        self.sort(letter, &visit.engine.links, now);
    }

    /// Does what is due, and sends what is waiting.
    #[cold]
    pub(super) fn catch_up(&mut self, visit: Visit<'_>) {
        let (Engine { links, adapter, .. }, now) = (visit.engine, visit.now);
        if self.alarm.take_if_due(now) {
            for letter in std::mem::take(&mut self.early) {
                self.sort(letter, links, now);
            }
            self.inquiries.expire(now);
            let (inquiries, interface) = (&mut self.inquiries, adapter.info.interface.index);
            self.manager.expire(now, &mut Lookout { inquiries, links, interface, now });
        }
        self.transmit(visit);
    }
}

impl Engine {
    /// Tells every peer that this process is leaving. Returns whether it could.
    pub(super) fn wind_down_cm(&self) -> bool {
        let Some(mut desk) = briefly(|| self.cm.desk.try_lock()) else { return false };
        let now = clock::now();
        desk.manager.release_all(now);
        desk.transmit(self.visit_at(now));
        true
    }
}
