//! Endpoints on a simulated network, in virtual time.

mod foreign;
mod lifetime;
mod local;
mod reliability;
mod semantics;
mod succession;

use super::{Config, Directory, Endpoint, QpKey};
use crate::host::clock::Time;
use crate::transport::Transport;
use crate::transport::sim::{Datagram, Faults, Host, Network};
use crate::verbs::*;
use crate::wire::Slot;
use crate::wire::ip::Protocol;
use crate::wire::uet::{self, Pds};
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

const MTU: usize = 4096;
const JOB: u32 = 42;
const PID: u16 = 5;
const DEPTH: u32 = 512;
const HARSH: Faults = Faults { loss: 0.1, duplication: 0.1, reordering: 0.1, blocking: 0.02 };

/// One process with one QP.
struct Node {
    endpoint: Endpoint,
    qp: QpKey,
    cq: Arc<Cq>,
    /// Its entry among the world's timers.
    wakes_at: Time,
}

/// Sees each packet as it arrives, and may change it; `false` drops it.
type Tap = Box<dyn FnMut(&mut Datagram, Time) -> bool>;

/// The nodes have addresses of their own, but share one PD and one memory.
struct World {
    net: Network,
    /// `None` while it is down.
    nodes: Vec<Option<Node>>,
    timers: BTreeSet<(Time, usize)>,
    tap: Tap,
    semantics: Semantics,
    /// For the nodes that start from now on.
    config: Config,
    job: Arc<Job>,
    key: Arc<JobKey>,
    host: Host,
}

fn address(node: usize) -> IpAddr {
    Ipv4Addr::from(0x0a00_0000 + node as u32).into()
}

fn number(node: usize) -> RuNumber {
    RuNumber::from_parts(true, node as u16, PID)
}

fn ordered() -> Semantics {
    Semantics { mask: SemanticsMask::MSG_ORDER, order: Order::all(), ..Semantics::default() }
}

fn pds(datagram: &Datagram) -> Pds {
    uet::Packet::parse(&datagram.bytes).unwrap().pds
}

fn rewrite(datagram: &mut Datagram, change: impl FnOnce(&mut Pds, &mut uet::Ses)) {
    let mut packet = uet::Packet::parse(&datagram.bytes).unwrap();
    change(&mut packet.pds, &mut packet.ses);
    datagram.bytes = [&uet::headers(&packet.pds, &packet.ses), packet.payload].concat();
}

/// Hands node 1 a packet at once.
fn inject(world: &mut World, datagram: &Datagram) {
    let endpoint = &mut world.nodes[1].as_mut().unwrap().endpoint;
    endpoint.handle_packet(&datagram.packet(), world.net.now, &mut world.net);
}

fn bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

impl World {
    fn new(nodes: usize, seed: u64, faults: Faults, semantics: Semantics) -> Self {
        let host = Host::new(crate::host::claim::unused_address(), 16 << 20);
        let attr = JobAttr { id: JOB, max_addr_entries: 65536, ..JobAttr::default() };
        let job = Job::new(host.pd.adapter(), &attr).unwrap();
        let mut world = Self {
            net: Network::new(seed, faults),
            nodes: (0..nodes).map(|_| None).collect(),
            timers: BTreeSet::new(),
            tap: Box::new(|_, _| true),
            semantics,
            config: Config::default(),
            key: JobKey::new(&host.pd, &job).unwrap(),
            job,
            host,
        };
        (0..nodes).for_each(|node| world.start(node));
        world
    }

    fn pair() -> Self {
        Self::new(2, 1, Faults::default(), Semantics::default())
    }

    fn new_qp(&self, number: RuNumber, cq: &Arc<Cq>, src_id: u32) -> RuQp {
        let (send_cq, recv_cq) = (cq.clone(), cq.clone());
        let init = QpInit { send_cq, recv_cq, ..self.host.qp_init(QpType::Ru, DEPTH) };
        let (number, job_key) = (Some(number.get()), Some(self.key.clone()));
        let ru = RuInit { number, job_key, src_id, semantics: self.semantics, ..RuInit::default() };
        RuQp::new(init, ru, Slot::new(0).unwrap()).unwrap()
    }

    fn start(&mut self, node: usize) {
        let (slot, seed) = (Slot::new(node % Slot::COUNT).unwrap(), self.net.random.u64(..));
        let config = Config {
            pid_on_fep: PID,
            mtu: MTU as u32,
            local_window: 48,
            remote_window: 48,
            seed,
            ..self.config
        };
        let directory = Arc::new(Directory::new(slot, seed as u8));
        let cq = Cq::new(self.host.pd.adapter(), 2047, CqOptions::default(), Box::new(drop));
        let (mut endpoint, cq) = (Endpoint::new(config, directory), cq.unwrap());
        let qp = endpoint.add_qp(self.new_qp(number(node), &cq, node as u32), self.net.now);
        self.nodes[node] = Some(Node { endpoint, qp, cq, wakes_at: Time::NEVER });
    }

    fn kill(&mut self, node: usize) {
        self.nodes[node] = None;
    }

    fn node(&mut self, node: usize) -> &mut Node {
        self.nodes[node].as_mut().unwrap()
    }

    fn qp(&mut self, node: usize) -> &mut RuQp {
        let Node { endpoint, qp, .. } = self.node(node);
        endpoint.qp(*qp)
    }

    fn target(&self, from: usize, to: usize, qpn: RuNumber) -> Target {
        let vector = AddressVector {
            src: address(from),
            dst: address(to),
            protocol: Protocol::UetUdp,
            addressing: Default::default(),
            traffic_class: 0,
            hop_limit: 64,
            flow_label: 0,
        };
        Target::Job { address: RuAddress::Handle(RuPeer { vector, qpn }), jkey: self.key.value() }
    }

    fn post_wr(&mut self, from: usize, wr: SendWr, local: Sge) {
        self.qp(from).post_send(&wr, Data::Sges(&[local])).unwrap();
        let now = self.net.now;
        let Node { endpoint, qp, .. } = self.node(from);
        endpoint.posted(*qp, || now);
        self.run_node(from);
    }

    /// `local` is an offset in the memory and a length.
    fn post(
        &mut self,
        (from, to): (usize, usize),
        wr_id: u64,
        operation: Operation,
        local: (usize, usize),
    ) {
        let target = self.target(from, to, number(to));
        let wr = SendWr { wr_id, flags: SendFlags::empty(), operation, target };
        self.post_wr(from, wr, self.host.sge(local.0, local.1));
    }

    /// A send whose immediate is its id.
    fn send(&mut self, nodes: (usize, usize), id: u64, local: (usize, usize)) {
        self.post(nodes, id, Operation::Send { immediate: Some(id) }, local);
    }

    fn write(&mut self, nodes: (usize, usize), id: u64, local: (usize, usize), to: usize) {
        let remote = self.host.remote(to);
        self.post(nodes, id, Operation::Write { remote, immediate: Some(id) }, local);
    }

    fn read(&mut self, nodes: (usize, usize), id: u64, local: (usize, usize), from: usize) {
        self.post(nodes, id, Operation::Read { remote: self.host.remote(from) }, local);
    }

    /// Has a PDC opened, so that the next message leaves at once.
    fn open(&mut self, nodes: (usize, usize)) {
        let write = Operation::Write { remote: self.host.remote(0), immediate: None };
        self.post(nodes, 0, write, (0, 0));
        self.run_ms(1);
        assert_eq!(self.statuses(nodes.0), [(0, Status::Success)]);
    }

    /// A receive whose id is its offset.
    fn receive(&mut self, node: usize, offset: usize, len: usize) {
        let sge = self.host.sge(offset, len);
        self.qp(node).qp.post_receive(offset as u64, &[sge]).unwrap();
    }

    fn completions(&mut self, node: usize) -> Vec<Completion> {
        let mut all = Vec::new();
        self.node(node).cq.poll(usize::MAX, |completion| all.push(*completion));
        all
    }

    fn statuses(&mut self, node: usize) -> Vec<(u64, Status)> {
        self.completions(node).iter().map(|done| (done.wr_id, done.status)).collect()
    }

    fn pdcs(&mut self, node: usize) -> usize {
        self.node(node).endpoint.table.pdcs.len()
    }

    fn run_node(&mut self, index: usize) {
        let Some(node) = &mut self.nodes[index] else { return };

        self.timers.remove(&(node.wakes_at, index));
        node.wakes_at = self.net.drive(&mut node.endpoint);
        assert!(node.wakes_at > self.net.now, "node {index} would spin");
        self.timers.insert((node.wakes_at, index));
    }

    fn run_for(&mut self, time: Duration) {
        let end = self.net.now + time;
        loop {
            let timer = self.timers.first().map_or(Time::NEVER, |&(time, _)| time);
            let now = timer.min(self.net.next_arrival()).min(end);
            self.net.now = now;
            let mut woken = BTreeSet::new();
            while let Some(mut datagram) = self.net.receive() {
                let IpAddr::V4(dst) = datagram.envelope.dst else { unreachable!() };
                let index = (dst.to_bits() & 0xffff) as usize;
                if (self.tap)(&mut datagram, now)
                    && let Some(node) = &mut self.nodes[index]
                {
                    node.endpoint.handle_packet(&datagram.packet(), now, &mut self.net);
                    woken.insert(index);
                }
            }
            while self.timers.first().is_some_and(|&(time, _)| time <= now) {
                woken.extend(self.timers.pop_first().map(|(_, index)| index));
            }
            woken.into_iter().for_each(|index| self.run_node(index));
            if now == end {
                return;
            }
        }
    }

    fn run_ms(&mut self, milliseconds: u64) {
        self.run_for(Duration::from_millis(milliseconds));
    }
}
