//! How packets travel: shared memory, raw sockets or UDP sockets.
//!
//! [`HostLinks`] is one process's attachment to a device, and the engine knows it as [`Links`].
//! Links move bytes: they change no header, and know nothing of a QP's state.

mod addressee;
pub mod cluster;
pub mod control;
mod control_plane;
pub mod fault;
mod inbox;
mod local_peer;
mod message;
mod probe;
mod question;
mod ring;
mod route;
pub mod selftest;
mod slot;
mod socket;
mod steering;
pub mod survey;
mod tap;
mod transmitter;
pub mod tss;
mod xrc_table;

pub use addressee::Addressee;
pub use control_plane::ControlPlane;
pub use inbox::Inbox;
pub use route::RouteCache;
pub use socket::{IcmpSocket, Kind, Port};
pub use steering::slot_of;
pub use transmitter::Transmitter;

#[cfg(fuzzing)]
pub mod fuzz {
    pub use super::ring::fuzz::run as ring;
    pub use super::socket::splitter::fuzz::run as burst;
    pub use super::tss::fuzz::run as tss;
}

use crate::host::clock::Time;
use crate::host::counters::{self, Counter, Counters};
use crate::host::epoll::Epoll;
use crate::host::fd::EventFd;
use crate::host::interfaces::DeviceInfo;
use crate::host::log::debug;
use crate::host::mapping::Mapping;
use crate::host::settings::{Link, Settings};
use crate::host::sync::{Mutex, RwLock, SpinLock};
use crate::host::timer::TimerFd;
use crate::host::{Result, ensure, interfaces};
use crate::memory::Copier;
use crate::transport::{Packet, PacketSink, Path, Short};
use crate::wire::ip::Protocol;
use crate::wire::{Slot, SlotSet};
use std::net::IpAddr;
use std::ops::DerefMut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::time::Duration;

/// What the engine needs of its links.
pub trait Links: Send + Sync + 'static {
    /// What one sender remembers between its turns.
    type Routes: Default + Send;
    /// What the progress thread keeps between its waits.
    type Control: Default;
    /// What packets arrive on. Its owner lets one thread at a time receive.
    type Inbox: Default + Send;
    type ShortReader<'a>: ShortReader;

    fn slot(&self) -> Slot;

    /// Dropping the result sends what it has gathered. Unless it `may_wait`, it takes a link that
    /// another thread is using for a full one.
    fn transmitter<'a>(
        &'a self,
        routes: &'a mut Self::Routes,
        now: Time,
        may_wait: bool,
    ) -> impl PacketSink + 'a;

    /// Passes packets that have arrived to `deliver`, and returns whether there were any.
    fn receive(
        &self,
        inbox: &mut Self::Inbox,
        scope: Scope,
        deliver: &mut impl FnMut(&Packet<'_>),
    ) -> bool;

    /// Whether short descriptors may pass just now, either way.
    fn allows_short(&self) -> bool;

    /// Gives `take` each ring that has a record, until it has none or `take` returns `None`. Returns whether
    /// `receive` may find more.
    fn receive_short(
        &self,
        inbox: &mut Self::Inbox,
        take: impl FnMut(&mut Self::ShortReader<'_>) -> Option<()>,
    ) -> bool;

    /// Whether a packet that has arrived counts. A capture asks whether it `is_for_us`.
    fn admit(&self, packet: &Packet<'_>, is_for_us: impl FnOnce() -> bool) -> bool;

    /// Passes a packet to the process that owns it. Like any packet, it may be lost.
    fn relay(&self, slot: Slot, packet: &Packet<'_>);

    /// Whether packets to `address` go on a ring for each process there.
    fn has_rings_to(&self, address: IpAddr) -> bool;

    /// Whether every process on its address has received this packet, which names none.
    fn reaches_all(&self, packet: &Packet<'_>) -> bool;

    /// What the process at the end of `path` is taken to hold, as `packet_cost` counts.
    fn capacity(&self, path: &Path) -> u32;

    /// Starts to receive a protocol on one of our addresses, for traffic with `peer` or, given
    /// `None`, with anyone. This can wait for other processes, so the progress thread must not.
    fn listen(&self, protocol: Protocol, address: IpAddr, peer: Option<IpAddr>) -> Result<()>;

    /// Receives a multicast group's packets until `leave_group`.
    fn join_group(&self, group: IpAddr) -> Result<()>;

    /// None of its packets is received after this, however early it came.
    fn leave_group(&self, inbox: &mut Self::Inbox, group: IpAddr);

    /// Stops all packets in both directions, or lets them pass again.
    fn set_down(&self, is_down: bool);

    /// See [`crate::transport::Context::has_packet_faults`].
    fn has_packet_faults(&self) -> bool {
        false
    }

    /// See [`crate::transport::Context::is_cut_off`].
    fn is_cut_off(&self, _address: IpAddr) -> bool {
        false
    }

    /// See [`crate::transport::Context::stalled_since`].
    fn stalled_since(&self, address: IpAddr, slot: Slot, now: Time) -> Option<Time>;

    /// Wakes the peers that nap while our packets wait for them. A caller that `keeps_polling` will
    /// call again, so it spares those that are reading.
    fn wake_napping_peers(&self, keeps_polling: bool);

    /// The `len` bytes that a user's `members` share, or new ones if there is no member. From then on
    /// we pass them on too. `None` if the members have left, or are silent until `deadline`.
    fn share_xrc_table(
        &self,
        members: (u32, SlotSet),
        len: usize,
        deadline: Time,
    ) -> Result<Option<Arc<Mapping>>>;

    /// The same as `wake`, for another process on the device.
    fn wake_process(&self, slot: Slot);

    /// Ends the progress thread's `wait`, or its next one.
    fn wake(&self);

    /// Moves the end of its nap, or of its next one, to this long from now.
    fn end_nap_in(&self, time: Duration);

    /// The progress thread's sleep. Whatever `serve` has to do ends it too. Returns how far the
    /// next `receive` has to go.
    fn wait(
        &self,
        control: &mut Self::Control,
        receiver: &impl Receiver<Self::Inbox>,
        sleep: Sleep,
        timeout: Option<Duration>,
    ) -> Scope;

    /// Answers other processes, after a `wait`.
    fn serve(&self, control: &mut Self::Control, receiver: &impl Receiver<Self::Inbox>);

    /// Sends the packets that a fault is delaying: those on a real wire outlive their sender too.
    /// Returns `None` if another thread is sending them just now.
    fn try_send_delayed(&self) -> Option<()>;
}

/// Reads a ring for one turn, while its records are short descriptors.
pub trait ShortReader {
    /// Shows `handle` the current record if it is one, and moves past it unless that returns `None`.
    fn take<T>(&mut self, handle: impl FnOnce(Short<'_>) -> Option<T>) -> Option<T>;

    /// The current record's [`crate::wire::local::addressee`]. Its writer can still change that.
    fn addressee(&self) -> u32;

    /// After a `take`: whether there is a current record again.
    fn has_next(&self) -> bool;
}

/// How far a call of [`Links::receive`] goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// A turn from each ring, and from each socket that has lately had packets.
    Active,
    /// A turn from every ring and socket.
    Each,
    /// All that had arrived when the call began.
    All,
}

/// How the progress thread sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// It only looks for other work than packets.
    Awake,
    /// The program polls, so the packets that it would find wake nobody.
    Nap,
    /// Any packet wakes it.
    Watch,
}

/// What [`Links::wait`] and [`Links::serve`] need of the engine.
pub trait Receiver<I = Inbox> {
    /// Nothing is received until the result is dropped.
    fn inbox(&self) -> impl DerefMut<Target = I>;

    /// `None` if a thread is receiving.
    fn try_inbox(&self) -> Option<impl DerefMut<Target = I>>;

    /// Takes a packet that named no slot, or that a local peer has relayed.
    fn receive(&self, packet: &Packet<'_>);

    fn has(&self, addressee: Addressee) -> bool;

    /// Handles all that has arrived. Returns false if some of it has to wait for a thread.
    fn catch_up(&self) -> bool;
}

pub struct HostLinks {
    /// Wakes the progress thread, which then looks again at what it should wait for.
    pub wake_up: EventFd,
    nap_timer: TimerFd,
    slot: Slot,
    tap: tap::Tap,
    sealer: Option<Arc<tss::Sealer>>,
    /// All connections to and from other processes.
    epoll: Epoll,
    probes: probe::Probes,
    changes: Option<interfaces::Changes>,
    has_changes: AtomicBool,
    requests: SpinLock<Vec<control::Request>>,
    config: socket::Config,
    use_shm: bool,
    single_copy: bool,
    copier: Arc<Copier>,
    addresses: slot::SlotClaims,
    ports: RwLock<Vec<Arc<Port>>>,
    /// The inbox has yet to follow a change of `ports`.
    have_ports_changed: AtomicBool,
    /// Held while a port is opened. It lists the ports that failed when nobody needed them.
    opening: Mutex<Vec<(Protocol, IpAddr)>>,
    routes: route::Routes,
    spare_batches: socket::SpareBatches,
    xrc_table: Mutex<Option<xrc_table::OfferedTable>>,
}

impl HostLinks {
    /// Claims the lowest slot that is free on every address of the device.
    pub fn new(device: &DeviceInfo, settings: &Settings) -> Result<Self> {
        let mut addresses = vec![device.primary()];
        let others = device.now().interface.addresses.into_iter();
        addresses.extend(others.filter(|&address| address != device.primary()));
        let (slot, claims) = slot::claim(&addresses)?;
        let (epoll, changes) = (Epoll::new()?, interfaces::Changes::subscribe().ok());
        if let Some(changes) = &changes {
            epoll.add(changes.fd(), control_plane::Token::Changes.into())?;
        }
        debug!("{} has slot {slot}", device.name);
        let interface = device.index().clone();
        Ok(Self {
            slot,
            wake_up: EventFd::new()?,
            nap_timer: TimerFd::new()?,
            epoll,
            changes,
            has_changes: false.into(),
            probes: Default::default(),
            tap: tap::Tap::new(settings),
            sealer: settings.encryption.as_ref().map(tss::Sealer::new).transpose()?.map(Arc::new),
            requests: SpinLock::default(),
            config: socket::Config {
                counters: counters::of_device(&device.name),
                slot,
                link: settings.link,
                has_raw_sockets: device.has_native_uet,
                interface,
                offload: !settings.no_offload,
                receive_buffer: settings.socket_buffer,
            },
            use_shm: settings.link == Link::Auto && Mapping::fits_limit(ring::BYTES),
            single_copy: !settings.no_single_copy,
            copier: Arc::default(),
            addresses: claims,
            ports: RwLock::default(),
            have_ports_changed: false.into(),
            opening: Mutex::default(),
            routes: route::Routes::default(),
            spare_batches: Default::default(),
            xrc_table: Mutex::default(),
        })
    }

    fn counters(&self) -> &'static Counters {
        self.config.counters
    }

    fn first_address(&self) -> IpAddr {
        self.addresses.iter().next().expect("a device has an address").address
    }

    /// What encrypts the packets of a protocol, if anything does.
    #[inline]
    fn sealer(&self, protocol: Protocol) -> Option<&Arc<tss::Sealer>> {
        self.sealer.as_ref().filter(|_| protocol != Protocol::Roce)
    }

    /// Whether packets to `address` go through shared memory.
    pub fn is_shared_memory(&self, address: IpAddr) -> bool {
        self.use_shm && self.addresses.is_ours(address)
    }

    /// Whether we have our slot on it, as we still do on one that the device has lost.
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.addresses.contains(&address)
    }

    /// Claims our slot on an address that the interface has gained. This can wait for other
    /// processes, and one thread at a time may call it.
    pub fn add_address(&self, address: IpAddr) -> Result<()> {
        self.addresses.add(address, self.slot)?;
        self.wake_up.signal();
        let is_stale = |port: &&Arc<Port>| port.address == address && port.is_stale();
        let stale: Vec<_> = self.ports.read().iter().filter(is_stale).cloned().collect();
        stale.iter().try_for_each(|port| self.open_port(port.protocol, address, None))
    }

    /// Says which of its addresses the device has now.
    pub fn set_addresses(&self, addresses: &[IpAddr]) {
        if self.addresses.set_ours(addresses) {
            self.routes.forget();
        }
    }

    /// The link to `peer` or, given `None`, to other devices.
    pub fn name_of_link(&self, peer: Option<IpAddr>) -> &'static str {
        match self.config.sends_on(Protocol::Roce) {
            _ if peer.is_some_and(|peer| self.is_shared_memory(peer)) => "shm",
            Kind::Raw => "raw",
            Kind::Udp => "udp",
        }
    }

    /// Whether an interface or an address of the host has changed since the last call.
    pub fn take_changes(&self) -> bool {
        self.has_changes.swap(false, Relaxed)
    }

    /// Where shared memory may be all that is needed, a failure to get the sockets is put off until a
    /// packet needs them.
    fn open_port(&self, protocol: Protocol, address: IpAddr, peer: Option<IpAddr>) -> Result<()> {
        // Our slot's socket there would be another device's.
        ensure!(self.has_address(address), EBUSY, "the device could not take on {address}");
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

    fn add_port(&self, port: Port) {
        self.change_ports(|ports| ports.push(Arc::new(port)));
    }

    fn change_ports(&self, change: impl FnOnce(&mut Vec<Arc<Port>>)) {
        change(&mut self.ports.write());
        self.have_ports_changed.store(true, Release);
        self.wake_up.signal();
    }

    #[inline]
    fn update_ports(&self, inbox: &mut Inbox) {
        if self.have_ports_changed.load(Relaxed) && self.have_ports_changed.swap(false, Acquire) {
            inbox.set_ports(&self.ports.read());
        }
    }

    fn port(&self, protocol: Protocol, address: IpAddr) -> Option<Arc<Port>> {
        let ports = self.ports.read();
        let is_it = |port: &Port| (port.protocol, port.address) == (protocol, address);
        ports.iter().find(|port| is_it(port) && !port.is_stale()).cloned()
    }
}

impl Links for HostLinks {
    type Routes = RouteCache;
    type Control = ControlPlane;
    type Inbox = Inbox;
    type ShortReader<'a> = inbox::ShortCursor<'a>;

    #[inline]
    fn slot(&self) -> Slot {
        self.slot
    }

    #[inline]
    fn transmitter<'a>(
        &'a self,
        routes: &'a mut RouteCache,
        now: Time,
        may_wait: bool,
    ) -> impl PacketSink + 'a {
        Transmitter::new(self, routes, now).may_wait(may_wait)
    }

    #[inline(always)]
    fn allows_short(&self) -> bool {
        !self.tap.is_on()
    }

    #[inline(always)]
    fn receive_short(
        &self,
        inbox: &mut Self::Inbox,
        take: impl FnMut(&mut Self::ShortReader<'_>) -> Option<()>,
    ) -> bool {
        inbox.drain_short(take)
    }

    #[inline]
    fn receive(
        &self,
        inbox: &mut Inbox,
        scope: Scope,
        deliver: &mut impl FnMut(&Packet<'_>),
    ) -> bool {
        if self.copier.needs_thread() {
            self.wake();
        }
        self.update_ports(inbox);
        match scope {
            Scope::All => inbox.drain_all(deliver),
            _ => inbox.drain(scope == Scope::Each, deliver),
        }
    }

    #[inline]
    fn admit(&self, packet: &Packet<'_>, is_for_us: impl FnOnce() -> bool) -> bool {
        !self.tap.is_on() || self.tap.admit(packet, is_for_us)
    }

    fn relay(&self, slot: Slot, packet: &Packet<'_>) {
        let address = packet.envelope.dst;
        let relayed = self.local_peer(address, address, slot).is_ok_and(|peer| peer.relay(packet));
        self.counters().increment(if relayed {
            Counter::RelayedPackets
        } else {
            Counter::UnknownQpPackets
        });
    }

    /// Native UET has no common socket.
    fn reaches_all(&self, Packet { envelope, .. }: &Packet<'_>) -> bool {
        envelope.protocol == Protocol::UetIp && !self.is_shared_memory(envelope.src)
    }

    /// Takes the peer's buffer to be like our own. Where it is smaller, loss will tell.
    fn capacity(&self, Path { envelope, .. }: &Path) -> u32 {
        const RING: u32 = 768 << 10;
        const MOST: u32 = 1 << 20;
        let port = self
            .port(envelope.protocol, envelope.src)
            .filter(|_| !self.is_shared_memory(envelope.dst));
        port.map_or(RING, |port| (port.receive_buffer / 4 * 3).min(MOST))
    }

    fn listen(&self, protocol: Protocol, address: IpAddr, peer: Option<IpAddr>) -> Result<()> {
        self.open_port(protocol, address, peer)
    }

    fn join_group(&self, group: IpAddr) -> Result<()> {
        self.add_port(Port::multicast(group, &self.config)?);
        Ok(())
    }

    fn leave_group(&self, inbox: &mut Inbox, group: IpAddr) {
        self.change_ports(|ports| ports.retain(|port| port.address != group));
        self.update_ports(inbox);
    }

    fn set_down(&self, is_down: bool) {
        self.tap.set_down(is_down);
    }

    #[inline]
    fn has_packet_faults(&self) -> bool {
        self.tap.has_faults()
    }

    fn is_cut_off(&self, address: IpAddr) -> bool {
        self.tap.is_cut_off(address)
    }

    fn has_rings_to(&self, address: IpAddr) -> bool {
        self.is_shared_memory(address)
    }

    fn stalled_since(&self, address: IpAddr, slot: Slot, now: Time) -> Option<Time> {
        if self.is_cut_off(address) {
            return None;
        }
        self.probes.stalled_since(&self.epoll, address, slot, now)
    }

    fn wake_napping_peers(&self, keeps_polling: bool) {
        self.routes.wake_napping_peers(keeps_polling);
    }

    fn share_xrc_table(
        &self,
        members: (u32, SlotSet),
        len: usize,
        deadline: Time,
    ) -> Result<Option<Arc<Mapping>>> {
        Ok(self.find_xrc_table(members, len, deadline)?.map(Arc::new))
    }

    fn wake_process(&self, slot: Slot) {
        drop(local_peer::call(self.first_address(), slot));
    }

    fn wake(&self) {
        self.wake_up.signal();
    }

    fn end_nap_in(&self, time: Duration) {
        self.nap_timer.set(time);
    }

    fn wait(
        &self,
        control: &mut ControlPlane,
        receiver: &impl Receiver,
        sleep: Sleep,
        timeout: Option<Duration>,
    ) -> Scope {
        control.wait(self, receiver, sleep, timeout)
    }

    fn serve(&self, control: &mut ControlPlane, receiver: &impl Receiver) {
        control.serve(self, receiver);
    }

    fn try_send_delayed(&self) -> Option<()> {
        self.try_release_all_delayed()
    }
}
