//! Simulated links: a full socket drops a packet, and a full ring refuses it until it has long gone unread.

use super::scheduler::{self, ThreadId, any_time, now, one_in, one_of, point, random};
use crate::host::Result;
use crate::host::clock::Time;
use crate::host::mapping::Mapping;
use crate::host::tuning::STOPPED;
use crate::link::{Links, Receiver, Scope, ShortReader, Sleep};
use crate::memory::Dest;
use crate::transport::sim::Datagram;
use crate::transport::{
    Fill, Form, NotSent, Packet, PacketSink, Path, RingId, Short, ShortSink, ShortWriter,
    packet_cost,
};
use crate::wire::ip::Protocol;
use crate::wire::{Slot, SlotSet, local, roce, uet};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

/// What a thread takes to get going once it is woken.
pub const WAKE_UP: Duration = Duration::from_micros(10);

#[derive(Clone, Copy, Debug, Default)]
pub struct Conditions {
    pub is_ring: bool,
    /// Of a ring that neither delays, repeats nor reorders.
    pub best_form: Form,
    /// Of each process's queue, as `packet_cost` counts.
    pub capacity: u32,
    pub delay: Duration,
    /// Probabilities for each packet.
    pub loss: f64,
    pub duplication: f64,
    pub reordering: f64,
}

impl Conditions {
    pub fn any() -> Self {
        let rate = || one_of(&[0.0, 0.0, 0.01, 0.05]);
        let is_ring = one_in(2);
        let mut conditions =
            Self { is_ring, capacity: one_of(&[12 << 10, 48 << 10, 1 << 20]), ..Self::default() };
        if !is_ring || one_in(4) {
            conditions.delay = any_time(Duration::from_millis(20));
            (conditions.loss, conditions.duplication, conditions.reordering) =
                (rate(), rate(), rate());
        } else {
            conditions.best_form =
                one_of(&[Form::Packet, Form::Descriptor, Form::Loan, Form::Loan]);
            // As when a port is down for a moment.
            conditions.loss = if conditions.best_form == Form::Packet { 0.0 } else { rate() };
        }
        conditions
    }
}

struct Queued {
    arrives_at: Time,
    datagram: Datagram,
    was_relayed: bool,
}

/// All processes are on one address, and a process's number is its slot.
#[derive(Default)]
pub struct Port {
    /// In the order of arrival.
    queue: VecDeque<Queued>,
    full_since: Option<Time>,
    /// The progress thread, while it waits.
    waiter: Option<(ThreadId, Sleep)>,
    is_woken: bool,
    nap_ends: Time,
    /// When the oldest unanswered probe was sent.
    probed_at: Option<Time>,
    pub is_dead: bool,
    pub is_down: bool,
    /// How often the progress thread has watched and napped, and how many packets a full queue dropped.
    pub wake_ups: u64,
    pub naps: u64,
    pub overflows: u64,
    /// How often reading went from the active sockets to all, as a timer that is due demands.
    pub full_reads: u64,
    reads_all: bool,
    /// The next call of `receive` panics.
    pub is_poisoned: bool,
    /// The worker often finds that another thread has the ring that it wants.
    pub has_busy_rings: bool,
}

#[derive(Default)]
pub struct Network {
    pub conditions: Conditions,
    pub ports: Vec<Port>,
    /// Descriptors that their ring's reader cannot see yet.
    pub unshown: Vec<(Slot, Datagram)>,
    pub xrc_table: Option<Arc<Mapping>>,
}

thread_local! {
    static NETWORK: RefCell<Network> = RefCell::default();
}

pub fn network<T>(action: impl FnOnce(&mut Network) -> T) -> T {
    NETWORK.with_borrow_mut(action)
}

impl Port {
    fn wake(&mut self) {
        self.is_woken = true;
        self.waiter.inspect(|&(thread, _)| scheduler::wake(thread, now() + WAKE_UP));
    }

    fn has_packet(&self) -> bool {
        self.queue.front().is_some_and(|queued| queued.arrives_at <= now())
    }

    /// Packets that are still on their way take no room, unless they go straight into a ring.
    fn has_room(&self, conditions: &Conditions) -> bool {
        let until = now() + if conditions.delay > WAKE_UP { Duration::ZERO } else { WAKE_UP };
        let there = self.queue.iter().take_while(|queued| queued.arrives_at <= until);
        there.map(|queued| packet_cost(queued.datagram.bytes.len() as u32)).sum::<u32>()
            < conditions.capacity
    }
}

impl Network {
    /// Shows what a ring's writer has pushed, and `more` behind it.
    fn publish(&mut self, (ring, slot): (RingId, Slot), more: Option<Datagram>) {
        let earlier: Vec<_> =
            self.unshown.extract_if(.., |(to, it)| (it.ring, *to) == (ring, slot)).collect();
        for datagram in earlier.into_iter().map(|(_, datagram)| datagram).chain(more) {
            self.put(slot, Datagram { ring, ..datagram }, false);
        }
    }

    /// For how long a ring has been full.
    fn full_for(&mut self, slot: Slot) -> Option<Duration> {
        let Self { conditions, ports, .. } = self;
        let port = ports
            .get_mut(usize::from(slot.number()))
            .filter(|port| conditions.is_ring && !port.is_dead)?;
        port.full_since = (!port.has_room(conditions)).then(|| port.full_since.unwrap_or(now()));
        port.full_since.map(|since| now() - since)
    }

    fn put(&mut self, slot: Slot, datagram: Datagram, was_relayed: bool) {
        if super::is_single_seed() {
            eprintln!("{:?} to slot {slot}: {}", now(), describe(&datagram));
        }
        let conditions @ Conditions { delay, loss, duplication, reordering, .. } = self.conditions;
        let happens =
            |probability| probability > 0.0 && random(|random| random.f64()) < probability;
        let Some(port) =
            self.ports.get_mut(usize::from(slot.number())).filter(|port| !port.is_dead)
        else {
            return;
        };
        for _ in 0..=u8::from(happens(duplication)) {
            if !conditions.is_ring && !port.has_room(&conditions) {
                port.overflows += 1;
            } else if !happens(loss) {
                let arrives_at =
                    now() + delay + if happens(reordering) { 3 * WAKE_UP } else { Duration::ZERO };
                let place = port.queue.partition_point(|queued| queued.arrives_at <= arrives_at);
                port.queue
                    .insert(place, Queued { arrives_at, datagram: datagram.clone(), was_relayed });
                if let Some((thread, Sleep::Watch)) = port.waiter {
                    scheduler::wake(thread, arrives_at + WAKE_UP);
                }
            }
        }
    }
}

fn describe(Datagram { envelope, bytes, form, .. }: &Datagram) -> String {
    match envelope.protocol {
        _ if *form != Form::Packet => format!("{form:?} of {}: {:02x?}", bytes.len(), &bytes[..32]),
        Protocol::Roce => format!("{:?}", roce::Headers::parse(bytes, bytes.len())),
        _ => format!("{:?}", uet::Packet::parse(bytes).map(|packet| (packet.pds, packet.ses))),
    }
}

#[derive(Clone, Copy)]
pub struct SimLinks(pub Slot);

impl SimLinks {
    fn ring(&self) -> RingId {
        RingId(u64::from(self.0.number()) + 1)
    }

    fn port<T>(&self, action: impl FnOnce(&mut Port) -> T) -> T {
        network(|network| action(&mut network.ports[usize::from(self.0.number())]))
    }
}

/// Like a socket's batch, it keeps its packets until it is flushed.
struct Transmitter<'a> {
    links: &'a SimLinks,
    batch: Vec<(Slot, Datagram)>,
    may_be_locked: bool,
}

impl PacketSink for Transmitter<'_> {
    fn send<E>(
        &mut self,
        path: &Path,
        header: &[u8],
        len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), E>,
    ) -> Result<(), NotSent<E>> {
        self.send_descriptor(path, Form::Packet, header, len, fill)
    }

    fn best_form(&mut self, path: &Path) -> Form {
        let is_open = path.slot.is_some() && self.links.allows_short();
        if is_open { network(|network| network.conditions.best_form) } else { Form::Packet }
    }

    fn short_writer(&mut self, path: &Path) -> Option<Arc<dyn ShortWriter>> {
        (self.best_form(path) != Form::Packet).then(|| Arc::new(Writer(*self.links, *path)) as _)
    }

    fn send_descriptor<E>(
        &mut self,
        path: &Path,
        form: Form,
        header: &[u8],
        len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), E>,
    ) -> Result<(), NotSent<E>> {
        let slot = path.slot.unwrap_or(self.links.0);
        let full_for = network(|network| network.full_for(slot));
        let is_locked = self.may_be_locked && random(|random| random.bool());
        if is_locked || full_for.is_some_and(|time| time < STOPPED) || form > self.best_form(path) {
            return Err(NotSent::Blocked);
        }
        let datagram = Datagram::filled((path, form), header, len, fill)?;
        match full_for {
            None => self.batch.push((slot, datagram)),
            Some(_) => network(|network| network.ports[usize::from(slot.number())].overflows += 1),
        }
        Ok(())
    }

    fn flush(&mut self) {
        if !self.batch.is_empty() {
            point();
            if !self.links.port(|port| port.is_dead || port.is_down) {
                network(|network| {
                    self.batch.drain(..).for_each(|(slot, datagram)| {
                        network.publish((self.links.ring(), slot), Some(datagram))
                    })
                });
            }
            self.batch.clear();
        }
    }
}

impl Drop for Transmitter<'_> {
    fn drop(&mut self) {
        self.flush();
    }
}

struct Writer(SimLinks, Path);

/// The reader does not see its records yet.
struct Batch<'a>(&'a Writer);

impl ShortSink for Batch<'_> {
    fn push(&self, bytes: &[u8]) -> bool {
        point();
        let (Writer(links, Path { envelope, slot }), form) = (self.0, Form::Descriptor);
        let (slot, ring) = (slot.expect("it has a ring"), links.ring());
        if links.port(|port| port.has_busy_rings) && random(|random| random.bool())
            || network(|network| network.full_for(slot)).is_some()
        {
            return false;
        }
        network(|network| {
            network
                .unshown
                .push((slot, Datagram { form, ring, ..Datagram::new(*envelope, bytes.into()) }))
        });
        true
    }
}

impl ShortSink for Writer {
    fn push(&self, bytes: &[u8]) -> bool {
        self.push_many(&mut |batch, _| batch.push(bytes))
    }
}

impl ShortWriter for Writer {
    fn push_many(&self, fill: Fill<'_>) -> bool {
        let is_pushed = fill(&Batch(self), None);
        if !self.0.port(|port| port.is_dead) {
            network(|network| self.1.slot.map(|slot| network.publish((self.0.ring(), slot), None)));
        }
        is_pushed
    }

    fn is_gone(&self) -> bool {
        false
    }
}

/// With what is left of its turn.
pub struct Reader(SimLinks, usize);

impl Reader {
    fn current(&self) -> Option<Datagram> {
        self.0.port(|port| {
            port.queue.front().filter(|_| port.has_packet()).map(|queued| queued.datagram.clone())
        })
    }
}

impl ShortReader for Reader {
    fn take<T>(&mut self, handle: impl FnOnce(Short<'_>) -> Option<T>) -> Option<T> {
        let outcome = handle(self.current()?.short()?)?;
        self.0.port(|port| port.queue.pop_front());
        self.1 -= 1;
        Some(outcome)
    }

    fn addressee(&self) -> u32 {
        self.current().and_then(|datagram| local::addressee(&datagram.bytes)).unwrap_or(0)
    }

    fn has_next(&self) -> bool {
        self.1 > 0 && self.0.port(|port| port.has_packet())
    }
}

impl Links for SimLinks {
    type Routes = ();
    type Control = ();
    type Inbox = ();
    type ShortReader<'a> = Reader;

    fn allows_short(&self) -> bool {
        !self.port(|port| port.is_down)
    }

    fn receive_short(&self, (): &mut (), mut take: impl FnMut(&mut Reader) -> Option<()>) -> bool {
        if network(|network| network.conditions.best_form) == Form::Packet
            || self.port(|port| port.is_poisoned)
        {
            return true;
        }
        point();
        let mut reader = Reader(*self, random(|random| random.usize(1..32)));
        while reader.has_next() {
            if take(&mut reader).is_none() {
                return true;
            }
        }
        false
    }

    fn slot(&self) -> Slot {
        self.0
    }

    fn transmitter<'a>(&'a self, (): &'a mut (), _: Time, may_wait: bool) -> impl PacketSink + 'a {
        let may_be_locked = !may_wait && self.port(|port| port.has_busy_rings);
        Transmitter { links: self, batch: Vec::new(), may_be_locked }
    }

    fn receive(&self, (): &mut (), scope: Scope, deliver: &mut impl FnMut(&Packet<'_>)) -> bool {
        point();
        assert!(!self.port(|port| std::mem::take(&mut port.is_poisoned)), "on purpose");
        self.port(|port| {
            let did_before = std::mem::replace(&mut port.reads_all, scope != Scope::Active);
            port.full_reads += u64::from(port.reads_all && !did_before);
        });
        let turn = if scope == Scope::All {
            self.port(|port| port.queue.len())
        } else {
            random(|random| random.usize(1..32))
        };
        let next = || self.port(|port| port.has_packet().then(|| port.queue.pop_front())?);
        let packets = std::iter::from_fn(next).take(turn);
        packets
            .map(|Queued { datagram, was_relayed, .. }| {
                deliver(&Packet { was_relayed, ..datagram.packet() })
            })
            .count()
            > 0
    }

    fn admit(&self, _: &Packet<'_>, _: impl FnOnce() -> bool) -> bool {
        !self.port(|port| port.is_down)
    }

    fn relay(&self, slot: Slot, packet: &Packet<'_>) {
        network(|network| {
            network.put(slot, Datagram::new(packet.envelope, packet.bytes.to_vec()), true)
        });
    }

    fn reaches_all(&self, _: &Packet<'_>) -> bool {
        false
    }

    fn capacity(&self, _: &Path) -> u32 {
        network(|network| network.conditions.capacity / 4 * 3)
    }

    fn listen(&self, _: Protocol, _: IpAddr, _: Option<IpAddr>) -> Result<()> {
        Ok(())
    }

    fn join_group(&self, _: IpAddr) -> Result<()> {
        crate::host::bail!(EOPNOTSUPP, "the simulated network has no multicast")
    }

    fn leave_group(&self, (): &mut (), _: IpAddr) {}

    fn set_down(&self, is_down: bool) {
        self.port(|port| port.is_down = is_down);
    }

    fn has_rings_to(&self, _: IpAddr) -> bool {
        network(|network| network.conditions.is_ring)
    }

    fn stalled_since(&self, _: IpAddr, slot: Slot, now: Time) -> Option<Time> {
        network(|network| {
            let port =
                network.ports.get_mut(usize::from(slot.number())).filter(|port| !port.is_dead)?;
            port.wake();
            Some(*port.probed_at.get_or_insert(now))
        })
    }

    fn wake_napping_peers(&self, _: bool) {
        network(|Network { conditions, ports, .. }| {
            let is_napping = |port: &&mut Port| {
                matches!(port.waiter, Some((_, Sleep::Nap))) && port.has_packet()
            };
            ports.iter_mut().filter(|_| conditions.is_ring).filter(is_napping).for_each(Port::wake);
        });
    }

    fn share_xrc_table(
        &self,
        (_, members): (u32, SlotSet),
        len: usize,
        _: Time,
    ) -> Result<Option<Arc<Mapping>>> {
        network(|network| {
            if members.is_empty() {
                network.xrc_table = Some(Mapping::private(len)?.into());
            }
            Ok(network.xrc_table.clone())
        })
    }

    fn wake_process(&self, slot: Slot) {
        SimLinks(slot).wake();
    }

    fn wake(&self) {
        point();
        self.port(Port::wake);
    }

    fn end_nap_in(&self, time: Duration) {
        point();
        self.port(|port| port.nap_ends = now() + time);
    }

    fn wait(
        &self,
        (): &mut (),
        receiver: &impl Receiver<()>,
        sleep: Sleep,
        timeout: Option<Duration>,
    ) -> Scope {
        if sleep != Sleep::Awake {
            drop(receiver.inbox()); // the real links tell their rings' writers here
        }
        point();
        let deadline = self.port(|port| {
            port.waiter = Some((scheduler::current(), sleep));
            let packet = port
                .queue
                .front()
                .filter(|_| sleep == Sleep::Watch)
                .map_or(Time::NEVER, |queued| queued.arrives_at);
            if port.is_woken {
                now()
            } else {
                timeout.map_or(Time::NEVER, |time| now() + time).min(packet)
            }
        });
        if sleep == Sleep::Nap {
            let end = |port: &mut Port| (!port.is_woken).then_some(deadline.min(port.nap_ends));
            while let Some(end) = self.port(end).filter(|&end| end > now()) {
                scheduler::park(end);
            }
        } else {
            scheduler::park(deadline);
        }
        self.port(|port| {
            port.naps += u64::from(sleep == Sleep::Nap);
            port.wake_ups += u64::from(sleep == Sleep::Watch);
            (port.waiter, port.is_woken) = (None, false);
        });
        Scope::Each
    }

    fn serve(&self, (): &mut (), receiver: &impl Receiver<()>) {
        if self.port(|port| port.probed_at.is_some()) && receiver.catch_up() {
            self.port(|port| port.probed_at = None);
        }
    }

    fn try_send_delayed(&self) -> Option<()> {
        Some(())
    }
}
