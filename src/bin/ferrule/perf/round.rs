//! Moving and timing the messages of one size.
//!
//! Without `--check` all messages share one buffer, as in perftest, and make one round. With it
//! each has its own, and a round is as many as there are buffers: they are filled before it and
//! compared after it, outside the measured time.

use super::group::Group;
use super::rank::{Rank, Request};
use super::{Plan, Verb};
use crate::Failure;
use ferrule::memory::Source;
use ferrule::verbs::{Completion, CompletionOpcode};
use std::hint::black_box;
use std::time::{Duration, Instant};

/// About the most memory for the buffers of one direction.
const CHECKED_MEMORY: u64 = 32 << 20;
/// Longer than any request takes to fail.
const STALLED: Duration = Duration::from_secs(20);

/// The buffers in a rank's memory: those that data leaves, then those that it arrives in.
#[derive(Clone, Copy)]
pub struct Layout {
    size: u32,
    stride: u64,
    ranks: u64,
    /// For each rank and direction.
    slots: u64,
}

impl Layout {
    pub fn new(plan: &Plan, size: u32) -> Self {
        let stride = u64::from(size).next_multiple_of(64);
        let ranks = if plan.check { plan.ranks.into() } else { 1 };
        let most = if plan.check { plan.iters.into() } else { 1 };
        Self { size, stride, ranks, slots: (CHECKED_MEMORY / ranks / stride).clamp(1, most) }
    }

    pub fn len(&self) -> u64 {
        2 * self.ranks * self.slots * self.stride
    }

    fn outgoing(&self, peer: u32, message: u32) -> u64 {
        if self.ranks == 1 {
            return 0;
        }
        (u64::from(peer) * self.slots + u64::from(message) % self.slots) * self.stride
    }

    fn incoming(&self, peer: u32, message: u32) -> u64 {
        self.len() / 2 + self.outgoing(peer, message)
    }
}

/// What one rank measured.
#[derive(Default)]
pub struct Times {
    /// How many requests it posted, and how long they took.
    pub messages: u64,
    pub busy: Duration,
    /// Of each message, at the client of a latency test.
    pub latencies: Vec<Duration>,
}

/// The last byte of a message, for which a write's target watches.
fn marker(message: u32) -> u8 {
    (message % 255 + 1) as u8
}

/// The bytes that rank `from` has for rank `to`.
fn content(from: u32, to: u32, message: u32, size: u32) -> Vec<u8> {
    let mut bytes = vec![marker(message); size as usize];
    let seed = u64::from(from) << 48 | u64::from(to) << 32 | u64::from(message);
    fastrand::Rng::with_seed(seed).fill(&mut bytes[..size as usize - 1]);
    bytes
}

pub fn run(rank: &Rank, group: &mut Group, plan: &Plan, layout: Layout) -> Result<Times, Failure> {
    let me = group.rank;
    // Each starts with its successor, so that they do not all start with the same target.
    let others = (1..plan.ranks).map(|step| (me + step) % plan.ranks);
    let targets: Vec<_> = others.clone().filter(|&peer| plan.sends(me, peer)).collect();
    let senders: Vec<_> = others.filter(|&peer| plan.sends(peer, me)).collect();
    let per_round = if plan.check { layout.slots as u32 } else { plan.iters };
    let mut times = Times::default();
    for first in (0..plan.iters).step_by(per_round as usize) {
        let count = per_round.min(plan.iters - first);
        let mut round = Round {
            rank,
            plan,
            layout,
            me,
            targets: &targets,
            senders: &senders,
            first,
            count,
            posted: 0,
            completed: 0,
            receives_posted: 0,
            received: 0,
            deliveries: Vec::new(),
            completions: Vec::new(),
        };
        round.prepare()?;
        group.barrier()?;
        let start = Instant::now();
        if plan.is_latency() {
            round.ping_pong(&mut times.latencies)?;
        } else {
            round.stream()?;
        }
        times.busy += start.elapsed();
        times.messages += round.posted;
        round.wait(|round| round.received == round.receives())?;
        group.barrier()?;
        if plan.check {
            round.verify()?;
        }
    }
    Ok(times)
}

struct Round<'a> {
    rank: &'a Rank,
    plan: &'a Plan,
    layout: Layout,
    me: u32,
    /// The ranks for which we post requests, and those that post them for us.
    targets: &'a [u32],
    senders: &'a [u32],
    /// The numbers of its messages between any two ranks.
    first: u32,
    count: u32,
    posted: u64,
    completed: u64,
    receives_posted: u64,
    received: u64,
    /// The immediate and the buffer of each send that has arrived, if they are to be checked.
    deliveries: Vec<(u64, u64)>,
    completions: Vec<Completion>,
}

impl Round<'_> {
    fn requests(&self) -> u64 {
        self.targets.len() as u64 * u64::from(self.count)
    }

    fn receives(&self) -> u64 {
        let senders = if self.plan.verb() == Verb::Send { self.senders.len() } else { 0 };
        senders as u64 * u64::from(self.count)
    }

    /// The ranks that our data goes to, and those that we get data from.
    fn sinks_and_sources(&self) -> (&[u32], &[u32]) {
        match self.plan.verb() {
            Verb::Read => (self.senders, self.targets),
            _ => (self.targets, self.senders),
        }
    }

    /// Each message of the round with each of `peers`.
    fn messages<'p>(&self, peers: &'p [u32]) -> impl Iterator<Item = (u32, u32)> + use<'p> {
        let numbers = self.first..self.first + self.count;
        peers.iter().flat_map(move |&peer| numbers.clone().map(move |message| (peer, message)))
    }

    fn store(&self, offset: u64, bytes: &[u8]) {
        let stored =
            self.rank.memory.write(offset, bytes.len() as u64, |dest| dest.copy_from(bytes.into()));
        stored.expect("the layout fits the memory");
    }

    fn prepare(&mut self) -> Result<(), Failure> {
        let half = self.layout.len() / 2;
        self.rank.memory.write(half, half, |dest| dest.zero()).expect("the layout fits the memory");
        if self.plan.check {
            for (peer, message) in self.messages(self.sinks_and_sources().0) {
                let bytes = content(self.me, peer, message, self.layout.size);
                self.store(self.layout.outgoing(peer, message), &bytes);
            }
        }
        self.post_receives()
    }

    #[inline]
    fn post_receives(&mut self) -> Result<(), Failure> {
        let wanted = self.receives().min(self.received + u64::from(self.plan.rx_depth));
        while self.receives_posted < wanted {
            let index = if self.plan.check { self.receives_posted } else { 0 };
            let offset = self.layout.len() / 2 + index * self.layout.stride;
            self.rank.post_receive(offset, self.layout.size)?;
            self.receives_posted += 1;
        }
        Ok(())
    }

    fn post(&mut self, count: u64) -> Result<(), Failure> {
        let Self { layout, me, plan, targets, .. } = *self;
        let request = |index: u64| {
            let peer = targets[(index % targets.len() as u64) as usize];
            let message = self.first + (index / targets.len() as u64) as u32;
            let (local, remote) = match plan.verb() {
                Verb::Read => (layout.incoming(peer, message), layout.outgoing(me, message)),
                _ => (layout.outgoing(peer, message), layout.incoming(me, message)),
            };
            let immediate = plan.check.then_some(u64::from(me) << 32 | u64::from(message));
            Request { peer, local, remote, len: layout.size, immediate }
        };
        self.rank.post(plan.verb(), (self.posted..self.posted + count).map(request))?;
        self.posted += count;
        Ok(())
    }

    fn poll(&mut self) -> Result<(), Failure> {
        // Not right after their completions, where they would hold up an answer.
        self.post_receives()?;
        self.rank.poll(&mut self.completions)?;
        for completion in &self.completions {
            if completion.opcode != CompletionOpcode::Receive {
                self.completed += 1;
                continue;
            }
            self.received += 1;
            if self.plan.check {
                self.deliveries.push((completion.immediate, completion.wr_id));
            }
        }
        Ok(())
    }

    fn wait(&mut self, is_done: impl Fn(&Self) -> bool) -> Result<(), Failure> {
        self.spin(|round| Ok(is_done(round) || round.poll().map(|()| false)?))
    }

    /// Repeats `step` until it says that it is done.
    fn spin(&mut self, step: impl Fn(&mut Self) -> Result<bool, Failure>) -> Result<(), Failure> {
        let mut last_progress = None;
        loop {
            for _ in 0..1 << 16 {
                if step(self)? {
                    return Ok(());
                }
            }
            let progress = self.completed + self.received;
            last_progress.take_if(|&mut (before, _)| before != progress);
            if last_progress.get_or_insert((progress, Instant::now())).1.elapsed() > STALLED {
                return Err(format!("nothing has arrived for {STALLED:?}").into());
            }
        }
    }

    /// Returns when our own requests have completed.
    fn stream(&mut self) -> Result<(), Failure> {
        let depth = u64::from(self.plan.tx_depth);
        while self.posted < self.requests() {
            let count =
                u64::from(self.plan.post_list).min(depth).min(self.requests() - self.posted);
            self.wait(|round| round.posted - round.completed + count <= depth)?;
            self.post(count)?;
        }
        self.wait(|round| round.completed == round.posted)
    }

    fn ping_pong(&mut self, latencies: &mut Vec<Duration>) -> Result<(), Failure> {
        let is_client = self.me != 0;
        let trips = if self.plan.verb() == Verb::Read { 1 } else { 2 };
        let mut start = Instant::now();
        for message in self.first..self.first + self.count {
            if is_client {
                self.ping(message)?;
            }
            self.await_message(message)?;
            if is_client {
                let began = std::mem::replace(&mut start, Instant::now());
                latencies.push((start - began) / trips);
            } else if !self.targets.is_empty() {
                self.ping(message)?;
            }
        }
        self.wait(|round| round.completed == round.posted)
    }

    fn ping(&mut self, message: u32) -> Result<(), Failure> {
        let last_byte =
            self.layout.outgoing(1 - self.me, message) + u64::from(self.layout.size) - 1;
        let depth = u64::from(self.plan.tx_depth);
        self.wait(|round| round.posted - round.completed < depth)?;
        if self.plan.verb() != Verb::Write {
            return self.post(1);
        }
        self.store(last_byte, &[marker(message)]);
        self.post(1)?;
        // Like ib_write_lat, which then watches its memory and leaves the CQ alone.
        self.wait(|round| round.completed == round.posted)
    }

    fn await_message(&mut self, message: u32) -> Result<(), Failure> {
        let earlier = u64::from(message - self.first);
        let last_byte =
            self.layout.incoming(1 - self.me, message) + u64::from(self.layout.size) - 1;
        match self.plan.verb() {
            Verb::Send => self.wait(|round| round.received > earlier),
            Verb::Read => self.wait(|round| round.completed == round.posted),
            Verb::Write => self.spin(|round| {
                let is_marked =
                    |byte: Source<'_>| black_box(byte).read_start(&mut [0]) == [marker(message)];
                Ok(round.rank.memory.read(last_byte, 1, is_marked) == Ok(true))
            }),
        }
    }

    fn verify(&mut self) -> Result<(), Failure> {
        self.deliveries.sort_unstable();
        let Layout { size, .. } = self.layout;
        for (peer, message) in self.messages(self.sinks_and_sources().1) {
            let mut offset = self.layout.incoming(peer, message);
            if self.plan.verb() == Verb::Send {
                let name = u64::from(peer) << 32 | u64::from(message);
                let found = self.deliveries.binary_search_by_key(&name, |&(name, _)| name);
                let missing = |_| format!("message {message} from rank {peer} did not arrive");
                offset = self.deliveries[found.map_err(missing)?].1;
            }
            let arrived = self.rank.memory.read(offset, size.into(), |source| source.to_vec());
            let arrived = arrived.map_err(|_| "no such buffer")?;
            let expected = content(peer, self.me, message, size);
            if let Some(at) = arrived.iter().zip(&expected).position(|(a, b)| a != b) {
                return Err(
                    format!("byte {at} of message {message} from rank {peer} is wrong").into()
                );
            }
        }
        Ok(())
    }
}
