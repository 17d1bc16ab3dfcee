//! A simulated network in virtual time, and the verbs objects of a simulated host.

use super::{
    Context, FIRST_LINE, Fill, Form, NotSent, Packet, PacketSink, Path, Peer, Peers, Process,
    RingId, Short, ShortSink, ShortWriter, Transmit, Transport,
};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::host::interfaces::{DeviceInfo, Interface};
use crate::host::settings::Limits;
use crate::host::sync::Mutex;
use crate::memory::{Chunks, Dest, Lender, Paged, Region};
use crate::verbs::*;
use crate::wire::Slot;
use crate::wire::{self, ip::Envelope, ip::Protocol};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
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
    pub form: Form,
    pub ring: RingId,
}

/// Simulated processes share this one's memory, and pull from it with the real system call.
static LENDER: LazyLock<Arc<Lender>> =
    LazyLock::new(|| Lender::of_this_process().expect("process_vm_readv is allowed").into());

impl Datagram {
    pub fn new(envelope: Envelope, bytes: Vec<u8>) -> Self {
        Self { envelope, bytes, form: Form::Packet, ring: RingId::NONE }
    }

    /// What a [`PacketSink`] has been given.
    pub fn filled<E>(
        (path, form): (&Path, Form),
        header: &[u8],
        len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), E>,
    ) -> Result<Self, NotSent<E>> {
        let is_padded = (path.envelope.protocol, form) == (Protocol::Roce, Form::Packet);
        let mut bytes = header.to_vec();
        bytes.resize(header.len() + len + if is_padded { wire::roce::padding(len) } else { 0 }, 0);
        fill(bytes[header.len()..][..len].as_mut().into()).map_err(NotSent::Failed)?;
        Ok(Self { form, ..Self::new(path.envelope, bytes) })
    }

    pub fn packet(&self) -> Packet<'_> {
        let (form, ring, lender) =
            (self.form, self.ring, (self.form == Form::Loan).then(|| &*LENDER));
        Packet { form, ring, lender, ..Packet::new(self.envelope, &self.bytes) }
    }

    pub fn short(&self) -> Option<Short<'_>> {
        let is_short = self.form == Form::Descriptor
            && self.bytes.len() <= FIRST_LINE + wire::local::MAX_SHORT_DATA as usize;
        is_short.then(|| Short { ring: self.ring, bytes: self.bytes[..].into() })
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
    pub best_form: Form,
    /// The most packets that `send_run` takes, and how many it has taken.
    pub longest_run: u32,
    pub sent_in_runs: u32,
    pub before_send: Box<dyn Fn()>,
    pub peers: Arc<Peers>,
    in_flight: BTreeMap<(Time, u64), Datagram>,
    /// What short writers have pushed.
    pushed: Arc<Mutex<Vec<Datagram>>>,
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
            best_form: Form::Packet,
            longest_run: 7,
            sent_in_runs: 0,
            pushed: Arc::default(),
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
        if self.best_form != Form::Packet && !self.woken.0.load(Relaxed) {
            let deadline = transport.transmit_short(|| now);
            let pushed = std::mem::take(&mut *self.pushed.lock());
            pushed.into_iter().for_each(|datagram| self.put(datagram));
            if let Some(deadline) = deadline {
                return deadline;
            }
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

    /// Hands over what has arrived, in the engine's order.
    pub fn deliver(&mut self, datagram: &Datagram, transport: &mut impl Transport) {
        if datagram.short().and_then(|short| transport.handle_short(short, self.now)).is_none() {
            transport.handle_packet(&datagram.packet(), self.now, self);
        }
    }

    fn put(&mut self, datagram: Datagram) {
        self.sent += 1;
        for copy in 0..=u64::from(self.happens(self.faults.duplication)) {
            let late = self.happens(self.faults.reordering);
            let delay = self.latency * if late { self.random.u32(2..20) } else { 1 };
            if !self.happens(self.faults.loss) {
                let datagram = Datagram { ring: RingId(1), ..datagram.clone() };
                self.in_flight.insert((self.now + delay, 2 * self.sent + copy), datagram);
            }
        }
    }

    fn happens(&mut self, probability: f64) -> bool {
        self.random.f64() < probability
    }
}

impl Context for Network {
    fn count(&self, _: Counter) {}

    fn read_clock(&self) -> Time {
        self.now
    }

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
        self.send_descriptor(path, Form::Packet, header, payload_len, fill)
    }

    fn send_run(
        &mut self,
        path: &Path,
        header: &[u8],
        payload_len: usize,
        count: u32,
        fill: impl FnOnce(Chunks<'_>) -> bool,
    ) -> u32 {
        (self.before_send)();
        let (len, count) = (header.len() + payload_len, count.min(self.longest_run));
        let mut bytes = vec![0; len * count as usize];
        if self.happens(self.faults.blocking) || !fill(Dest::from(&mut bytes[..]).chunks(len)) {
            return 0;
        }
        bytes.chunks(len).for_each(|packet| self.put(Datagram::new(path.envelope, packet.into())));
        self.sent_in_runs += count;
        count
    }

    fn best_form(&mut self, _: &Path) -> Form {
        self.best_form
    }

    fn short_writer(&mut self, path: &Path) -> Option<Arc<dyn ShortWriter>> {
        Some(Arc::new(Pusher(path.envelope, self.pushed.clone())))
    }

    fn send_descriptor<E>(
        &mut self,
        path: &Path,
        form: Form,
        header: &[u8],
        len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), E>,
    ) -> Result<(), NotSent<E>> {
        (self.before_send)();
        if self.happens(self.faults.blocking) || form > self.best_form {
            return Err(NotSent::Blocked);
        }
        Datagram::filled((path, form), header, len, fill).map(|datagram| self.put(datagram))
    }
}

struct Pusher(Envelope, Arc<Mutex<Vec<Datagram>>>);

impl ShortSink for Pusher {
    fn push(&self, bytes: &[u8]) -> bool {
        self.1
            .lock()
            .push(Datagram { form: Form::Descriptor, ..Datagram::new(self.0, bytes.into()) });
        true
    }
}

impl ShortWriter for Pusher {
    fn push_many(&self, fill: Fill<'_>) -> bool {
        fill(self, None)
    }

    fn is_gone(&self) -> bool {
        false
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
    /// If the region is on demand.
    pub paged: Option<Paged>,
}

impl Host {
    pub fn new(address: IpAddr, memory_len: usize) -> Self {
        Self::on(&Self::adapter(address), memory_len, false)
    }

    pub fn adapter(address: IpAddr) -> Arc<Adapter> {
        Adapter::new(Self::device(address), Limits::default())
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

    pub fn on(adapter: &Arc<Adapter>, memory_len: usize, is_on_demand: bool) -> Self {
        let (paged, memory) = is_on_demand.then(|| Paged::new(memory_len)).unzip();
        let (pd, memory) =
            (Pd::new(adapter).unwrap(), memory.unwrap_or_else(|| Region::allocate(memory_len)));
        let mut access = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_CHANGE;
        access.set(Access::ON_DEMAND, is_on_demand);
        Self {
            address: adapter.info.primary(),
            cq: Cq::new(adapter, 1 << 14, CqOptions::default(), Box::new(drop)).unwrap(),
            mr: Mr::new(&pd, MrSpec { memory: memory.clone(), iova: 0, access }).unwrap(),
            pd,
            memory,
            events: Arc::default(),
            paged,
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
            blocks_own_multicast: false,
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
