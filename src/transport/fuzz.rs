//! What the fuzz targets share: two honest peers, and a script that meddles with their packets.
//!
//! Random bytes would rarely get past a PSN or a key, so most hostile packets are real ones with
//! a few bytes changed. Whatever the script does, nothing may panic, no byte outside the granted
//! region may change, the peers must come to rest, and each send must complete exactly once.

use super::Form;
use super::sim::{Datagram, Faults, Host, Network};
use crate::host::{claim, clock::Time};
use crate::verbs::{Access, CompletionOpcode, Mr, MrSpec, Operation, Remote, Sge};
use crate::wire;
use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

/// A fuzzer's input, read as a series of choices. Past its end all are zero.
pub struct Script<'a>(pub &'a [u8]);

impl<'a> Script<'a> {
    pub fn is_over(&self) -> bool {
        self.0.is_empty()
    }

    /// The best that two processes on one device take.
    pub fn local_form(&mut self) -> Form {
        if self.byte().is_multiple_of(4) { Form::Loan } else { Form::Descriptor }
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn flag(&mut self) -> bool {
        self.byte() & 1 == 1
    }

    /// `limit` is at most 65536.
    pub fn below(&mut self, limit: usize) -> usize {
        let high = if limit > 256 { self.byte() } else { 0 };
        usize::from(u16::from_be_bytes([high, self.byte()])) % limit
    }

    pub fn word(&mut self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|_| self.byte()))
    }

    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let len = self.below(most + 1).min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }
}

/// The two ends of a transport, numbered 0 and 1.
pub trait Peers {
    /// The longest run of headers worth changing.
    const HEADERS: usize = wire::MAX_HEADER;

    /// Does something that a program might.
    fn act(&mut self, script: &mut Script<'_>, now: Time);
    fn receive(&mut self, datagram: &Datagram, network: &mut Network);
    /// Lets both ends send; returns when they next want to.
    fn run(&mut self, network: &mut Network) -> Time;
    /// Ends whatever is meant to go on for ever.
    fn finish(&mut self, _now: Time) {}
}

/// Plays the script, then leaves the peers alone until they are at rest.
pub fn meddle<P: Peers>(peers: &mut P, best_form: Form, script: &mut Script<'_>) {
    const MOST_HELD: usize = 64;
    const MOST_ROUNDS: usize = 100_000;
    let mut network = Network::new(0, Faults::default());
    (network.latency, network.capacity) = (Duration::ZERO, 0);
    network.best_form = best_form;
    let mut held = VecDeque::<Datagram>::new();
    while !script.is_over() {
        let (choice, mut arrivals) = (script.below(16), Vec::new());
        match choice {
            0..4 => peers.act(script, network.now),
            4..7 => arrivals.extend(held.pop_front()),
            7 => arrivals.extend(held.drain(..)),
            8 => arrivals.extend(held.remove(script.below(8))),
            9 => arrivals.extend(held.get(script.below(8)).cloned()),
            10 => _ = held.pop_front(),
            11 => network.now = network.now + Duration::from_micros(1 << script.below(25)),
            12 => network.faults.blocking = if script.below(4) == 1 { 0.5 } else { 0.0 },
            // The original may follow its forgery.
            13 => arrivals.extend(held.front().cloned()),
            _ => arrivals.extend(held.pop_front()),
        }
        for mut datagram in arrivals {
            if choice >= 13 {
                forge(&mut datagram, P::HEADERS, script);
            }
            peers.receive(&datagram, &mut network);
        }
        peers.run(&mut network);
        held.extend(std::iter::from_fn(|| network.receive()));
        held.truncate(MOST_HELD);
    }

    network.faults = Faults::default();
    peers.finish(network.now);
    for _ in 0..MOST_ROUNDS {
        while let Some(datagram) = held.pop_front() {
            peers.receive(&datagram, &mut network);
        }
        let next = peers.run(&mut network);
        held.extend(std::iter::from_fn(|| network.receive()));
        network.now = match next {
            // Packets take time, or peers that keep refusing each other would never give up.
            _ if !held.is_empty() => network.now + Duration::from_micros(500),
            Time::NEVER => return,
            _ => next.max(network.now),
        };
    }
    panic!("the peers do not come to rest");
}

fn forge(datagram: &mut Datagram, headers: usize, script: &mut Script<'_>) {
    let Datagram { envelope, bytes, form, .. } = datagram;
    for _ in 0..=script.below(3) {
        // A packet to its own address is forwarded, and has another inside.
        let headers = if envelope.src == envelope.dst { 2 * headers } else { headers };
        let (at, change) = (script.below(headers), script.byte());
        match (script.below(12), bytes.get_mut(at)) {
            (0..4, Some(byte)) => *byte ^= change,
            (4..6, Some(byte)) => *byte = byte.wrapping_add(change % 8).wrapping_sub(4),
            (6..8, Some(byte)) => *byte = change,
            (8, _) => bytes.resize(script.below(wire::MAX_HEADER + wire::MAX_PAYLOAD), change),
            (9, _) => bytes.resize((bytes.len() + usize::from(change % 16)).saturating_sub(8), 0),
            (10, _) if *form != Form::Packet => *form = [Form::Descriptor, Form::Loan][at % 2],
            (10, _) => (envelope.traffic_class, envelope.src_port) = (change, at as u16),
            _ => {
                let at = at.min(bytes.len());
                bytes.splice(at.., script.bytes(headers).iter().copied());
            }
        }
    }
}

/// A host whose memory holds an open region and a read-only one between guards, and the account
/// of its sends.
pub struct Guarded {
    pub host: Host,
    open: Mr,
    read_only: Mr,
    /// Some messages are long enough for a loan.
    has_long: bool,
    posted: u64,
    pending: BTreeSet<u64>,
}

impl Guarded {
    const PART: usize = 72 << 10;
    const LONG: usize = Self::PART;
    const OPEN: usize = Self::PART;
    const READ_ONLY: usize = 2 * Self::PART;
    const LEN: usize = 4 * Self::PART;
    /// In an on-demand region, this page comes and goes.
    const HOLE: usize = Self::OPEN + Self::PART - 1;
    const GUARD: u8 = 0xa5;
    const RECEIVE_ID: u64 = u64::MAX;

    /// The end of the `input` says whether its memory is on demand.
    pub fn new(best_form: Form, input: &[u8]) -> Self {
        let is_on_demand = input.last().is_some_and(|byte| byte % 8 == 1);
        let host = Host::on(&Host::adapter(claim::unused_address()), Self::LEN, is_on_demand);
        host.write(0, &vec![Self::GUARD; Self::LEN]);
        host.write(Self::OPEN, &vec![0; Self::PART]);
        let register = |at: usize, mut access: Access| {
            access.set(Access::ON_DEMAND, is_on_demand);
            let memory = host.memory.part(at as u64, Self::PART as u64).unwrap();
            Mr::new(&host.pd, MrSpec { memory, iova: at as u64, access }).unwrap()
        };
        let everything = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_CHANGE;
        let open = register(Self::OPEN, everything | Access::FLUSH_GLOBAL);
        let read_only = register(Self::READ_ONLY, Access::REMOTE_READ);
        Self {
            host,
            open,
            read_only,
            has_long: best_form == Form::Loan,
            posted: 0,
            pending: BTreeSet::new(),
        }
    }

    /// Mostly at one of the open region's ends.
    fn place(&self, len: usize, script: &mut Script<'_>) -> (u64, u64) {
        let (at, region) = match script.below(32) {
            0..12 => (Self::OPEN, &self.open),
            12..30 => (Self::OPEN + Self::PART - len, &self.open),
            30 => (script.below(Self::LEN), &self.open),
            _ => (Self::READ_ONLY, &self.read_only),
        };
        (at as u64, region.key().into())
    }

    fn sge(&self, len: usize, script: &mut Script<'_>) -> Sge {
        let (address, key) = self.place(len, script);
        Sge { address, len: len as u32, key }
    }

    /// The id and the memory of a receive.
    pub fn receive(&self, script: &mut Script<'_>) -> (u64, Vec<Sge>) {
        let lens = if self.has_long { &[Self::LONG][..] } else { &[script.below(64), 2048] };
        (Self::RECEIVE_ID, lens.iter().map(|&len| self.sge(len, script)).collect())
    }

    /// The id, the operation and the memory of a send, which may not suit the QP.
    pub fn send(&self, script: &mut Script<'_>) -> (u64, Operation, Sge) {
        if let Some(paged) = &self.host.paged {
            paged.set_hole(Self::HOLE, script.below(4) == 1);
        }
        let kind = script.below(13);
        let len = match script.below(4) {
            _ if kind > 9 => 8,
            0 => script.below(32),
            1 if self.has_long => Self::LONG - 256 * script.below(256),
            1 => 256 * script.below(8),
            _ => script.below(2200),
        };
        let (address, key) = self.place(len, script);
        let (remote, immediate) = (Remote { address, key }, script.flag().then_some(7));
        let operation = match kind {
            0..3 => Operation::Send { immediate },
            3..6 => Operation::Write { remote, immediate },
            6..9 => Operation::Read { remote },
            9 => Operation::Flush { remote, len: len as u32, placement: 1, selectivity: 0 },
            10 => Operation::FetchAdd { remote, add: 1 },
            11 => Operation::CompareSwap { remote, compare: 0, swap: 1 },
            _ => Operation::AtomicWrite { remote },
        };
        (self.posted + 1, operation, self.sge(len, script))
    }

    /// The QP has taken the latest send.
    pub fn note_posted(&mut self) {
        self.posted += 1;
        self.pending.insert(self.posted);
    }

    pub fn take_completions(&mut self) {
        for completion in self.host.completions() {
            let is_receive = completion.wr_id == Self::RECEIVE_ID
                || completion.opcode == CompletionOpcode::ReceiveWriteImmediate;
            assert!(is_receive || self.pending.remove(&completion.wr_id), "{completion:?}");
        }
    }

    pub fn check(mut self) {
        self.host.paged.iter().for_each(|paged| paged.set_hole(Self::HOLE, false));
        self.take_completions();
        assert!(self.pending.is_empty(), "sends {:?} never completed", self.pending);
        for at in (0..Self::LEN).step_by(Self::PART).filter(|&at| at != Self::OPEN) {
            let is_intact = self.host.read(at, Self::PART) == vec![Self::GUARD; Self::PART];
            assert!(is_intact, "the bytes from {at} on have changed");
        }
    }
}

/// Runs a target on the inputs that once broke it, and on seeded random ones.
#[cfg(test)]
pub fn replay(name: &str, target: fn(&[u8])) {
    let folder = format!("{}/fuzz/findings/{name}", env!("CARGO_MANIFEST_DIR"));
    for finding in std::fs::read_dir(folder).into_iter().flatten() {
        let path = finding.unwrap().path();
        println!("{}", path.display());
        target(&std::fs::read(path).unwrap());
    }
    for seed in 0..2000 {
        let mut input = [0; 600];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        assert!(std::panic::catch_unwind(|| target(&input)).is_ok(), "seed {seed}");
    }
}
