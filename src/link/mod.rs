//! How packets travel: shared memory, raw sockets or UDP sockets.
//!
//! [`Links`] is one process's attachment to a device. Packets leave through a [`Transmitter`]
//! and arrive through the [`Inbox`]; the progress thread runs the [`Switchboard`].

mod addressee;
pub mod control;
mod inbox;
mod message;
mod neighbour;
mod pacer;
mod ring;
mod route;
mod socket;
mod steering;
mod switchboard;
mod tap;
mod transmitter;
pub mod trial;

pub use addressee::Addressee;
pub use inbox::{Flow, Inbox};
pub use route::{Capacity, RouteCache};
pub use socket::{Kind, Knocker, Port};
pub use steering::slot_of;
pub use switchboard::{Receiver, Switchboard};
pub use transmitter::Transmitter;

#[cfg(fuzzing)]
pub mod fuzz {
    pub use super::ring::fuzz::run as ring;
    pub use super::socket::cutter::fuzz::run as burst;
}

use crate::host::claim;
use crate::host::counters::Counter;
use crate::host::fd::Bell;
use crate::host::interfaces::DeviceInfo;
use crate::host::local::LocalSocket;
use crate::host::log::debug;
use crate::host::settings::{Link, Settings};
use crate::host::sync::{Mutex, RwLock, SpinLock};
use crate::host::{Result, bail, interfaces};
use crate::transport::Packet;
use crate::wire::Slot;
use crate::wire::ip::Protocol;
use std::net::IpAddr;
use std::sync::Arc;

pub struct Links {
    pub slot: Slot,
    /// Wakes the progress thread, which then looks again at what it should wait for.
    pub bell: Bell,
    pub inbox: Mutex<Inbox>,
    pub tap: tap::Tap,
    requests: SpinLock<Vec<control::Request>>,
    config: socket::Config,
    use_shm: bool,
    addresses: Vec<IpAddr>,
    /// The slot's claim on each address, where neighbours connect.
    listeners: Vec<LocalSocket>,
    ports: RwLock<Vec<Arc<Port>>>,
    /// Held while a port is opened. It lists the ports that failed when nobody needed them.
    opening: Mutex<Vec<(Protocol, IpAddr)>>,
    routes: route::Routes,
    spare_batches: socket::SpareBatches,
}

impl Links {
    /// Claims the lowest slot that is free on every address of the device.
    pub fn new(device: &DeviceInfo, settings: &Settings) -> Result<Self> {
        let addresses = device.interface.addresses.clone();
        let (slot, listeners) = claim_slot(&addresses)?;
        debug!("{} has slot {slot}", device.name);
        let interface = device.interface.index;
        Ok(Self {
            slot,
            bell: Bell::new()?,
            inbox: Mutex::default(),
            tap: tap::Tap::new(settings),
            requests: SpinLock::default(),
            config: socket::Config {
                slot,
                link: settings.link,
                has_raw_sockets: interfaces::may_open_raw_sockets(),
                interface,
                offload: !settings.no_offload,
                receive_buffer: settings.socket_buffer,
            },
            use_shm: settings.link == Link::Auto,
            addresses,
            listeners,
            ports: RwLock::default(),
            opening: Mutex::default(),
            routes: route::Routes::default(),
            spare_batches: Default::default(),
        })
    }

    /// Whether packets to `address` go through shared memory.
    pub fn is_shared_memory(&self, address: IpAddr) -> bool {
        self.use_shm && self.addresses.contains(&address)
    }

    /// The link to `peer` or, given `None`, to other devices.
    pub fn name_of_link(&self, peer: Option<IpAddr>) -> &'static str {
        match self.config.sends_on(Protocol::Roce) {
            _ if peer.is_some_and(|peer| self.is_shared_memory(peer)) => "shm",
            Kind::Raw => "raw",
            Kind::Udp => "udp",
        }
    }

    /// Starts to receive a protocol on one of our addresses, for traffic with `peer` or, given
    /// `None`, with anyone. Where shared memory may be all that is needed, a failure to get the
    /// sockets is put off until a packet needs them.
    ///
    /// This can wait for other processes, so the progress thread must not call it.
    pub fn listen(&self, protocol: Protocol, address: IpAddr, peer: Option<IpAddr>) -> Result<()> {
        let optional = peer.map_or(self.use_shm, |peer| self.is_shared_memory(peer));
        let mut failed = self.opening.lock();
        if self.port(protocol, address).is_some()
            || (optional && failed.contains(&(protocol, address)))
        {
            return Ok(());
        }
        match Port::open(protocol, address, &self.config, |port| self.add_port(port)) {
            Err(error) if optional => {
                debug!("only peers on this device can be reached: {error}");
                failed.push((protocol, address));
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Like `listen` for anyone, on each of our addresses. It is enough that one works: the
    /// kernel refuses an IPv6 address while it is tentative.
    pub fn listen_everywhere(&self, protocol: Protocol) -> Result<()> {
        let outcomes = self.addresses.iter().map(|&address| self.listen(protocol, address, None));
        outcomes.reduce(Result::or).unwrap_or(Ok(()))
    }

    /// Receives a multicast group's packets until `leave_group`.
    pub fn join_group(&self, group: IpAddr) -> Result<()> {
        self.add_port(Port::multicast(group, &self.config)?);
        Ok(())
    }

    pub fn leave_group(&self, group: IpAddr) {
        self.ports.write().retain(|port| port.address != group);
        self.inbox.lock().remove_port(group);
        self.bell.ring();
    }

    fn add_port(&self, port: Port) {
        let port = Arc::new(port);
        self.ports.write().push(port.clone());
        self.inbox.lock().add_port(port);
        self.bell.ring();
    }

    fn port(&self, protocol: Protocol, address: IpAddr) -> Option<Arc<Port>> {
        let ports = self.ports.read();
        ports.iter().find(|port| (port.protocol, port.address) == (protocol, address)).cloned()
    }

    /// Passes a packet to the process that owns it. Like any packet, it may be lost.
    pub fn relay(&self, slot: Slot, packet: &Packet<'_>) {
        let address = packet.envelope.dst;
        let neighbour = self.neighbour(address, address, slot);
        let relayed = neighbour.is_ok_and(|neighbour| neighbour.relay(packet));
        if relayed { Counter::RelayedPackets } else { Counter::UnknownQpPackets }.increment();
    }
}

fn slot_claim(address: IpAddr, slot: Slot) -> String {
    claim::name(address, format_args!("slot/{slot}"))
}

fn claim_slot(addresses: &[IpAddr]) -> Result<(Slot, Vec<LocalSocket>)> {
    for slot in Slot::all() {
        let claims =
            addresses.iter().map(|&address| claim::listen(&slot_claim(address, slot)).transpose());
        if let Some(listeners) = claims.collect::<Option<std::io::Result<Vec<_>>>>() {
            return Ok((slot, listeners?));
        }
    }
    bail!(
        EBUSY,
        "{} processes already share {}; give further ones another address, such as --netdev 127.0.0.2",
        Slot::COUNT,
        addresses[0]
    )
}
