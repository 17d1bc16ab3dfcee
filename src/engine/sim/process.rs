//! A simulated process: an engine with its progress thread, and the verbs objects of a program.

use super::links::{Conditions, Network, Port, SimLinks, network};
use super::scheduler::{self, ThreadId, now, point, random};
use crate::engine::backoff::PollBackoff;
use crate::engine::{Device, DomainFile, Engine, Platform, QueuePair, XrcDomain, XrcQueue};
use crate::host::claim::{AnyClaim, Claims, IsHeld};
use crate::host::clock::Time;
use crate::host::counters::{Counter, Counters};
use crate::host::settings::Settings;
use crate::link::Links;
use crate::transport::sim::Host;
use crate::verbs::xrc::DomainId;
use crate::verbs::*;
use crate::wire::Slot;
use crate::wire::roce::Pkey;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

const ADDRESS: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1));
const MAX_PROCESSES: usize = 4;
/// A full member of the default partition, and both kinds of another.
const PKEYS: [Pkey; 3] = [Pkey::DEFAULT, Pkey(0x8001), Pkey(0x0001)];
pub const MEMORY: usize = 256 << 10;
pub const DEPTH: u32 = 64;
pub const MTU: u32 = 1024;
/// `ack_timeout` 14 with 7 retries.
pub const RETRIES: Duration = Duration::from_nanos(8 * (4096 << 14));

pub struct Sim;

impl Platform for Sim {
    type Links = SimLinks;
    type Thread = ThreadId;

    fn now(&self) -> Time {
        let time = now();
        point();
        time
    }

    fn random(&self) -> u64 {
        random(|random| random.u64(..))
    }

    fn yield_now(&self) {
        scheduler::sleep(Duration::from_micros(1));
    }

    fn sleep(&self, time: Duration) {
        scheduler::sleep(time);
    }

    fn with_backoff<T>(&self, action: impl FnOnce(&mut PollBackoff) -> T) -> T {
        scheduler::with_backoff(action)
    }

    fn is_real_time(&self) -> bool {
        false
    }

    fn has_lost_descriptors(&self) -> bool {
        false
    }

    fn serve(_: &Engine<Self>) {}
}

thread_local! {
    /// With the process that holds each.
    static CLAIMS: RefCell<BTreeMap<String, usize>> = RefCell::default();
    static COUNTERS: &'static [Counters; MAX_PROCESSES] = Box::leak(Box::new([const { Counters::new() }; MAX_PROCESSES]));
}

/// Those of one process.
#[derive(Debug)]
struct SimClaims(usize);

#[derive(Debug)]
struct SimClaim(String);

impl Claims for SimClaims {
    fn take(&self, name: &str) -> io::Result<Option<AnyClaim>> {
        let is_free = CLAIMS.with_borrow_mut(|claims| {
            !claims.contains_key(name) && claims.insert(name.into(), self.0).is_none()
        });
        Ok(is_free.then(|| Box::new(SimClaim(name.into())) as AnyClaim))
    }

    fn prober(&self) -> io::Result<IsHeld<'_>> {
        Ok(Box::new(|name| CLAIMS.with_borrow(|claims| claims.contains_key(name))))
    }
}

impl Drop for SimClaim {
    fn drop(&mut self) {
        CLAIMS.with_borrow_mut(|claims| claims.remove(&self.0));
    }
}

pub struct Process {
    pub number: usize,
    pub device: Arc<Device<Sim>>,
    /// Its PD, with a region for all of its memory.
    pub host: Host,
    job_key: RefCell<Option<Arc<JobKey>>>,
    next_ru_index: Cell<u16>,
}

/// Starts processes on an empty network, lets `play` use them, and ends them.
pub fn with_processes<const N: usize>(
    conditions: Conditions,
    settings: &Settings,
    play: impl FnOnce(&[Rc<Process>; N]),
) {
    with_processes_of((MEMORY, false), conditions, settings, play);
}

/// Each has so many bytes of `memory`, on demand or not.
pub fn with_processes_of<const N: usize>(
    memory: (usize, bool),
    conditions: Conditions,
    settings: &Settings,
    play: impl FnOnce(&[Rc<Process>; N]),
) {
    let ports = (0..N).map(|_| Port::default()).collect();
    network(|network| *network = Network { conditions, ports, ..Network::default() });
    CLAIMS.take();
    let processes = std::array::from_fn(|number| Rc::new(Process::start(number, memory, settings)));
    play(&processes);
    scheduler::set_preemption(None);
    for process in &processes {
        scheduler::stop(process.number, Time(0));
        process.device.engine.shutdown.stop();
        process.device.engine.links.wake();
    }
    processes.iter().for_each(|process| scheduler::join(process.device.thread));
}

impl Process {
    fn start(number: usize, (len, is_on_demand): (usize, bool), settings: &Settings) -> Self {
        let counters = COUNTERS.with(|&all| &all[number]);
        counters.reset();
        let mut device = Host::device(ADDRESS);
        device.pkeys = PKEYS.into();
        let adapter = Adapter::with(
            device,
            settings.limits,
            Arc::new(SimClaims(number)),
            counters,
            Adversary::new(settings),
        );
        let engine =
            Engine::new(Sim, SimLinks(Slot::new(number).unwrap()), adapter.clone(), settings);
        let (host, its_engine) = (Host::on(&adapter, len, is_on_demand), engine.clone());
        let events = host.events.clone();
        engine.port.subscribe(Arc::new(Box::new(move |event| events.lock().push(event))));
        let device =
            Arc::new(Device { engine, thread: scheduler::spawn(number, move || its_engine.run()) });
        Self { number, device, host, job_key: None.into(), next_ru_index: 0.into() }
    }

    pub fn spawn(&self, body: impl FnOnce() + 'static) -> ThreadId {
        scheduler::spawn(self.number, body)
    }

    /// Its threads never run again, as far as any other process can tell.
    pub fn kill(&self) {
        network(|network| network.ports[self.number].is_dead = true);
        CLAIMS.with_borrow_mut(|claims| claims.retain(|_, holder| *holder != self.number));
        scheduler::stop(self.number, Time::NEVER);
    }

    pub fn stop_for(&self, time: Duration) {
        scheduler::stop(self.number, now() + time);
    }

    pub fn counter(&self, counter: Counter) -> u64 {
        self.device.adapter().counters.get(counter)
    }

    pub fn port<T>(&self, action: impl FnOnce(&mut Port) -> T) -> T {
        network(|network| action(&mut network.ports[self.number]))
    }

    /// The one that all share.
    pub fn xrc_domain(&self) -> Arc<XrcDomain<Sim>> {
        let file =
            DomainFile { id: DomainId([1, 1]), inode: None, may_be_new: true, must_be_new: false };
        self.device.open_xrc_domain(Some(file)).unwrap()
    }

    /// A job lives in the kernel, where other tests have theirs.
    fn job_key(&self) -> Arc<JobKey> {
        let new_job = |_| {
            Job::new(
                self.device.adapter(),
                &JobAttr {
                    id: fastrand::u32(..1 << 24),
                    max_addr_entries: 1,
                    ..JobAttr::default()
                },
            )
            .ok()
        };
        let new_key = || JobKey::new(&self.host.pd, &(0..100).find_map(new_job).unwrap()).unwrap();
        self.job_key.borrow_mut().get_or_insert_with(new_key).clone()
    }
}

/// A QP with a CQ of its own, and where its requests go.
pub struct End {
    pub qp: QueuePair<Sim>,
    pub cq: Arc<Cq>,
    pub process: Rc<Process>,
    pub xrc: Option<XrcEnd>,
    target: Target,
    peer_key: u64,
}

/// What receives beside an XRC send QP.
pub struct XrcEnd {
    qp: QueuePair<Sim>,
    srq: Arc<Srq>,
    queue: XrcQueue<Sim>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Rc,
    Xrc,
    Ru,
    OrderedRu,
    Ud,
}

impl Kind {
    pub fn is_like_rc(self) -> bool {
        matches!(self, Self::Rc | Self::Xrc)
    }
}

impl End {
    pub fn new(kind: Kind, process: &Rc<Process>) -> Self {
        let Process { device, host, number, next_ru_index, .. } = &**process;
        let cq = Cq::new(device.adapter(), 255, CqOptions::default(), Box::new(drop)).unwrap();
        let init =
            |kind| QpInit { send_cq: cq.clone(), recv_cq: cq.clone(), ..host.qp_init(kind, DEPTH) };
        let qp = match kind {
            Kind::Rc => device.create_qp(init(QpType::Rc)),
            Kind::Xrc => device.create_qp(init(QpType::XrcSend)),
            Kind::Ud => device.create_qp(init(QpType::Ud)),
            Kind::Ru | Kind::OrderedRu => {
                let order = if kind == Kind::Ru { Order::empty() } else { Order::all() };
                let semantics = Semantics {
                    mask: SemanticsMask::MSG_ORDER | SemanticsMask::PDU,
                    order,
                    max_pdu: MTU,
                    ..Semantics::default()
                };
                let index = next_ru_index.replace(next_ru_index.get() + 1);
                let number = Some(RuNumber::from_parts(false, index, *number as u16 + 1).get());
                device.create_ru_qp(
                    init(QpType::Ru),
                    RuInit { number, semantics, ..RuInit::default() },
                )
            }
        };
        let xrc = (kind == Kind::Xrc).then(|| {
            let (domain, srq) =
                (process.xrc_domain(), Srq::new(&host.pd, DEPTH, 1, Box::new(drop)).unwrap());
            let (qp, queue) = (domain.create_qp(Box::new(drop)), domain.add_srq(&srq, &cq));
            XrcEnd { qp: qp.unwrap(), srq, queue: queue.unwrap() }
        });
        Self {
            qp: qp.unwrap(),
            xrc,
            cq,
            process: process.clone(),
            target: Target::Connected,
            peer_key: 0,
        }
    }

    /// Its next requests are for the peer's memory and, on XRC, for its SRQ.
    pub fn aim_at(&mut self, peer: &Self) {
        self.peer_key = peer.process.host.mr.key().into();
        self.target = peer.xrc.as_ref().map_or(self.target, |xrc| Target::Srq(xrc.queue.number));
    }

    /// On XRC.
    pub fn receive_qp(&self) -> Option<&QueuePair<Sim>> {
        self.xrc.as_ref().map(|xrc| &xrc.qp)
    }

    pub fn set_receive_state(&self, state: QpState) {
        let attr = QpAttr { state, ..QpAttr::default() };
        self.receive_qp().unwrap().modify(&attr, AttrMask::STATE).unwrap();
    }

    fn connect(&mut self, kind: Kind, peer: &Self, (psn, pkey_index): (u32, u16)) {
        use AttrMask as M;
        self.aim_at(peer);
        let (Process { host, device, .. }, qpn) = (&*self.process, peer.qp.number());
        let ah = host.ah_attr(ADDRESS);
        let masks = match kind {
            Kind::Rc | Kind::Xrc => [
                M::ACCESS_FLAGS,
                M::AV
                    | M::PATH_MTU
                    | M::DEST_QPN
                    | M::RQ_PSN
                    | M::MAX_DEST_RD_ATOMIC
                    | M::MIN_RNR_TIMER,
                M::TIMEOUT | M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC,
            ],
            Kind::Ud => {
                self.target = Target::Datagram {
                    vector: ah.resolve(device.adapter()).unwrap(),
                    pd: host.pd.id(),
                    qpn,
                    qkey: 0,
                };
                [M::QKEY, M::empty(), M::empty()]
            }
            Kind::Ru | Kind::OrderedRu => {
                let address =
                    RuAddress::Handle(PeerAttr { ah, qpn }.resolve(device.adapter()).unwrap());
                return self.target = Target::Job { address, jkey: self.process.job_key().value() };
            }
        };
        let attr = QpAttr {
            ah,
            port_num: 1,
            pkey_index,
            path_mtu: QpAttr::mtu_code(MTU),
            dest_qp_num: qpn,
            rq_psn: psn,
            sq_psn: psn,
            access: Access::REMOTE_READ | Access::REMOTE_CHANGE,
            max_rd_atomic: 4,
            max_dest_rd_atomic: 4,
            min_rnr_timer: 12,
            timeout: 14,
            retry_cnt: 7,
            rnr_retry: 7,
            ..QpAttr::default()
        };
        let steps = [
            (QpState::Init, M::PKEY_INDEX | M::PORT),
            (QpState::Rtr, M::empty()),
            (QpState::Rts, M::SQ_PSN),
        ];
        for ((state, always), mask) in steps.into_iter().zip(masks) {
            let (attr, mask) = (QpAttr { state, ..attr }, M::STATE | always | mask);
            self.receive_qp().inspect(|qp| qp.modify(&attr, mask).unwrap());
            let dest_qp_num = peer.receive_qp().map_or(qpn, QueuePair::number);
            self.qp.modify(&QpAttr { dest_qp_num, ..attr }, mask).unwrap();
        }
    }

    pub fn pair(kind: Kind, processes: [&Rc<Process>; 2]) -> [Self; 2] {
        Self::pair_with_pkeys(kind, processes, [0, 0])
    }

    /// With indices into [`PKEYS`].
    pub fn pair_with_pkeys(kind: Kind, processes: [&Rc<Process>; 2], pkeys: [u16; 2]) -> [Self; 2] {
        let ([mut a, mut b], psn) = (
            processes.map(|process| Self::new(kind, process)),
            0xff_ffff - random(|random| random.u32(..100)),
        );
        a.connect(kind, &b, (psn, pkeys[0]));
        b.connect(kind, &a, (psn, pkeys[1]));
        [a, b]
    }

    pub fn remote(&self, offset: usize) -> Remote {
        Remote { address: offset as u64, key: self.peer_key }
    }

    /// `local` is an offset in the process's memory and a length.
    pub fn post(&self, wr_id: u64, operation: Operation, local: (usize, usize)) {
        let wr = SendWr { wr_id, flags: SendFlags::empty(), operation, target: self.target };
        let sge = self.process.host.sge(local.0, local.1);
        self.qp.post_send(|batch| batch.post(&wr, Data::Sges(&[sge]))).unwrap();
    }

    pub fn write(&self, wr_id: u64, offset: usize, len: usize) {
        self.post(
            wr_id,
            Operation::Write { remote: self.remote(offset), immediate: None },
            (offset, len),
        );
    }

    /// A read or a write at the start of both memories.
    pub fn transfer(&self, wr_id: u64, is_read: bool, len: usize) {
        if is_read {
            self.post(wr_id, Operation::Read { remote: self.remote(0) }, (0, len))
        } else {
            self.write(wr_id, 0, len)
        }
    }

    /// A receive whose id is its offset.
    pub fn post_receive(&self, offset: usize, len: usize) {
        let (wr_id, sges) = (offset as u64, &[self.process.host.sge(offset, len)]);
        match &self.xrc {
            Some(xrc) => xrc.srq.post(wr_id, sges).unwrap(),
            None => self.qp.post_receive(|qp| qp.post_receive(wr_id, sges)).unwrap(),
        }
    }

    pub fn poll(&self) -> Option<Completion> {
        let mut found = None;
        self.process.device.poll(&self.cq, 1, |completion| found = Some(*completion));
        found
    }

    /// Spins at first, and then polls ever more seldom, so that long waits take few steps.
    pub fn next(&self) -> Completion {
        let start = now();
        loop {
            if let Some(completion) = self.poll() {
                return completion;
            }
            assert!(now() - start < Duration::from_secs(120), "a completion does not come");
            scheduler::sleep(Duration::from_micros(1).max((now() - start) / 16));
        }
    }

    /// How long a small write takes to succeed.
    pub fn time_write(&self) -> Duration {
        let start = now();
        self.write(0, 0, 8);
        assert_eq!(self.next().status, Status::Success);
        now() - start
    }
}
