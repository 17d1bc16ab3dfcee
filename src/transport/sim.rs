//! A simulated network in virtual time, and the verbs objects of a simulated host.

use super::{
    Context, NotSent, Packet, PacketSink, Path, Peer, Peers, Process, Transmit, Transport,
};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::host::interfaces::{DeviceInfo, Interface};
use crate::host::settings::Limits;
use crate::host::sync::Mutex;
use crate::memory::{Dest, Region};
use crate::verbs::*;
use crate::wire::Slot;
use crate::wire::{self, ip::Envelope, ip::Protocol};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Wake, Waker};
use std::time::Duration;

/// Probabilities for each packet.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    pub loss: f64,
    pub duplication: f64,
    pub reordering: f64,
    /// The link answers `Blocked`.
    pub blocking: f64,
}

#[derive(Clone, Debug)]
pub struct Datagram {
    pub envelope: Envelope,
    pub bytes: Vec<u8>,
}

impl Datagram {
    pub fn packet(&self) -> Packet<'_> {
        Packet::new(self.envelope, &self.bytes)
    }
}

pub struct Network {
    pub now: Time,
    pub faults: Faults,
    pub latency: Duration,
    /// How many packets were ever sent.
    pub sent: u64,
    pub random: fastrand::Rng,
    /// Of each peer's window.
    pub capacity: u32,
    pub before_send: Box<dyn Fn()>,
    pub peers: Arc<Peers>,
    in_flight: BTreeMap<(Time, u64), Datagram>,
    woken: Arc<Woken>,
    waker: Waker,
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl Network {
    pub fn new(seed: u64, faults: Faults) -> Self {
        let woken = Arc::<Woken>::default();
        Self {
            capacity: 1 << 20,
            before_send: Box::new(|| ()),
            peers: Arc::default(),
            waker: woken.clone().into(),
            woken,
            now: Time(1_000_000_000),
            faults,
            latency: Duration::from_micros(5),
            sent: 0,
            random: fastrand::Rng::with_seed(seed),
            in_flight: BTreeMap::new(),
        }
    }

    /// `NEVER` if nothing is on its way.
    pub fn next_arrival(&self) -> Time {
        self.in_flight.first_key_value().map_or(Time::NEVER, |(&(time, _), _)| time)
    }

    /// The next packet that has arrived by now.
    pub fn receive(&mut self) -> Option<Datagram> {
        let next = self.in_flight.first_entry()?;
        (next.key().0 <= self.now).then(|| next.remove())
    }

    /// Runs a transport until it rests, and returns when it next wants to run.
    pub fn drive(&mut self, transport: &mut impl Transport) -> Time {
        let now = self.now;
        if transport.poll_timeout() <= now {
            transport.handle_timeout(now, self);
        }
        loop {
            let outcome = transport.poll_transmit(now, self);
            if outcome != Transmit::More && !self.woken.0.swap(false, Relaxed) {
                let retry = if outcome == Transmit::Blocked {
                    now + Duration::from_micros(20)
                } else {
                    Time::NEVER
                };
                return retry.min(transport.poll_timeout());
            }
        }
    }

    fn happens(&mut self, probability: f64) -> bool {
        self.random.f64() < probability
    }
}

impl Context for Network {
    fn count(&self, _: Counter) {}

    fn peer(&self, path: &Path) -> Arc<Peer> {
        self.peers.get(path, || self.capacity)
    }

    fn waker(&self) -> &Waker {
        &self.waker
    }

    /// Every peer is on another host.
    fn slot_with_pid(&self, _: IpAddr, _: u16) -> Option<Slot> {
        None
    }

    fn stalled_since(&self, _: IpAddr, _: Process) -> Option<Time> {
        None
    }

    fn peer_timeout(&self) -> Duration {
        Duration::ZERO
    }

    fn relay(&mut self, _: Slot, _: &Packet<'_>) {
        unreachable!("each address has one process")
    }
}

impl PacketSink for Network {
    fn send<E>(
        &mut self,
        path: &Path,
        header: &[u8],
        payload_len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), E>,
    ) -> Result<(), NotSent<E>> {
        (self.before_send)();
        if self.happens(self.faults.blocking) {
            return Err(NotSent::Blocked);
        }
        let mut bytes = [header, &vec![0; payload_len]].concat();
        fill(bytes[header.len()..].as_mut().into()).map_err(NotSent::Failed)?;
        if path.envelope.protocol == Protocol::Roce {
            bytes.resize(bytes.len() + wire::roce::padding(payload_len), 0);
        }
        self.sent += 1;
        for copy in 0..=u64::from(self.happens(self.faults.duplication)) {
            let late = self.happens(self.faults.reordering);
            let delay = self.latency * if late { self.random.u32(2..20) } else { 1 };
            if !self.happens(self.faults.loss) {
                let datagram = Datagram { envelope: path.envelope, bytes: bytes.clone() };
                self.in_flight.insert((self.now + delay, 2 * self.sent + copy), datagram);
            }
        }
        Ok(())
    }
}

/// A device with a PD, a CQ and one zero-based region that allows everything.
pub struct Host {
    pub address: IpAddr,
    pub pd: Arc<Pd>,
    pub cq: Arc<Cq>,
    pub mr: Mr,
    pub memory: Region,
    pub events: Arc<Mutex<Vec<Event>>>,
}

impl Host {
    pub fn new(address: IpAddr, memory_len: usize) -> Self {
        Self::on(&Adapter::new(Self::device(address), Limits::default()), memory_len)
    }

    pub fn device(address: IpAddr) -> DeviceInfo {
        let interface = Interface {
            mtu: 9000,
            running: true,
            addresses: vec![address],
            ..Interface::default()
        };
        DeviceInfo::new(0, interface, true)
    }

    pub fn on(adapter: &Arc<Adapter>, memory_len: usize) -> Self {
        let (pd, memory) = (Pd::new(adapter).unwrap(), Region::allocate(memory_len));
        let access = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_CHANGE;
        Self {
            address: adapter.info.primary(),
            cq: Cq::new(adapter, 1 << 14, CqOptions::default(), Box::new(drop)).unwrap(),
            mr: Mr::new(&pd, MrSpec { memory: memory.clone(), iova: 0, access }).unwrap(),
            pd,
            memory,
            events: Arc::default(),
        }
    }

    pub fn qp_init(&self, kind: QpType, depth: u32) -> QpInit {
        let events = self.events.clone();
        QpInit {
            kind,
            pd: self.pd.clone(),
            send_cq: self.cq.clone(),
            recv_cq: self.cq.clone(),
            srq: None,
            caps: QpCaps {
                max_send_wr: depth,
                max_recv_wr: depth,
                max_send_sge: 4,
                max_recv_sge: 4,
                max_inline_data: 64,
            },
            signal_all: true,
            notify: Box::new(move |event| events.lock().push(event)),
        }
    }

    /// The attributes of an address vector from this host to `peer`.
    pub fn ah_attr(&self, peer: IpAddr) -> AhAttr {
        AhAttr { dgid: wire::ip::gid_of(peer), is_global: true, port_num: 1, ..AhAttr::default() }
    }

    pub fn sge(&self, offset: usize, len: usize) -> Sge {
        Sge { address: offset as u64, len: len as u32, key: self.mr.key().into() }
    }

    pub fn remote(&self, offset: usize) -> Remote {
        Remote { address: offset as u64, key: self.mr.key().into() }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.memory
            .write(offset as u64, bytes.len() as u64, |dest| dest.copy_from(bytes.into()))
            .unwrap();
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        self.memory.read(offset as u64, len as u64, |source| source.to_vec()).unwrap()
    }

    pub fn completions(&self) -> Vec<Completion> {
        let mut all = Vec::new();
        self.cq.poll(usize::MAX, |completion| all.push(*completion));
        all
    }
}
