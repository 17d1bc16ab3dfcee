//! Connection management (IBTA 12): listeners, connections and their retries.
//!
//! A [`Manager`] is one process's share of a device's QP 1. It knows QPs by number only; the
//! program moves them through their states with what [`Terms`] tells it.

mod answers;
mod connection;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod outbox;
mod receive;
mod terms;
#[cfg(test)]
mod tests;
mod watch;

pub use terms::{CmRoute, Offer, Terms};

use super::{PacketSink, TimerQueue, Transmit};
use crate::host::clock::Time;
use crate::host::counters::Counters;
use crate::host::{Result, error};
use crate::verbs::QpType;
use crate::wire::Slot;
use crate::wire::cm::{CommId, IpHeader, Mad, ServiceId};
use crate::wire::ip::Envelope;
use crate::wire::roce::Qpn;
use connection::{Connection, Context, State};
use outbox::Outbox;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;
use watch::Watch;

/// How many requests a listener may have that are neither accepted nor rejected. Further ones are
/// dropped, and their senders try again.
pub const MAX_BACKLOG: usize = 4096;
/// How many ended requests are remembered, so that a late copy does not look like a new one.
const MAX_ENDED: usize = 1024;

/// What the owner of a listener or of a connection is told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// To a listener. The new connection has no owner until it is accepted.
    Request {
        id: CommId,
        header: IpHeader,
        route: CmRoute,
        offer: Offer,
    },
    /// The peer has accepted, and waits for [`Manager::confirm`].
    Reply(Offer),
    Established,
    Rejected {
        reason: u16,
        private_data: Vec<u8>,
    },
    /// The answer to a request for a UD service.
    Resolved {
        status: u8,
        qpn: Qpn,
        qkey: u32,
        private_data: Vec<u8>,
    },
    Unreachable,
    Disconnected {
        timed_out: bool,
    },
    TimeWaitOver,
}

/// What ICMP says of a host that does not answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absence {
    /// The host is there, and nothing on it receives RoCE.
    NoProcess,
    NoHost,
}

/// What can be learnt of a peer without its help.
pub trait Surroundings {
    /// Whether a process in our own network namespace manages connections in that slot.
    fn is_here(&self, address: IpAddr, slot: Slot) -> bool;

    /// See [`Context::is_cut_off`].
    fn is_cut_off(&self, _address: IpAddr) -> bool {
        false
    }

    /// Starts to find out, and answers a later call.
    fn why_silent(&mut self, route: &CmRoute) -> Option<Absence>;
}

/// Called with the manager borrowed.
pub type EventHandler = Arc<dyn Fn(Event) + Send + Sync>;

/// What one listener serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Service {
    /// Where its packets arrive.
    pub address: IpAddr,
    pub id: ServiceId,
    /// The family in the request's [`IpHeader`]. It can differ from that of `address` when
    /// loopback stands for another address.
    pub is_ipv6: bool,
}

impl Service {
    /// The service that a request to `address` is for.
    pub fn of(mad: &Mad, address: IpAddr) -> Option<Self> {
        let (id, header) = mad.service()?;
        Some(Self { address, id, is_ipv6: header?.dst.is_ipv6() })
    }
}

pub struct Listener {
    pub owner: EventHandler,
    pub kind: QpType,
    /// It is bound to loopback, so other hosts must not reach it.
    pub is_private: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub slot: Slot,
    pub guid: u64,
    /// How long a peer on another host may be silent before it counts as dead; zero is for ever.
    pub peer_timeout: Duration,
    pub seed: u64,
    pub counters: &'static Counters,
}

/// A request as its sender names it. The id alone would not do: among thousands of connections,
/// a new one soon draws that of one which we still remember.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Origin {
    address: IpAddr,
    id: CommId,
    transaction: u64,
}

impl Origin {
    fn of(envelope: &Envelope, mad: &Mad) -> Self {
        Self { address: envelope.src, id: mad.ids().0, transaction: mad.transaction }
    }
}

/// A request whose connection is gone.
struct Ended {
    origin: Origin,
    forget_at: Time,
    /// Repeated for each copy of the request.
    answer: Option<Box<Mad>>,
}

pub struct Manager {
    config: Config,
    random: fastrand::Rng,
    listeners: FxHashMap<Service, Listener>,
    /// How many connections of each service are in [`State::Requested`].
    backlogs: FxHashMap<Service, usize>,
    connections: FxHashMap<CommId, Connection>,
    /// The connections that peers asked for.
    origins: FxHashMap<Origin, CommId>,
    ended: VecDeque<Ended>,
    deadlines: TimerQueue<CommId>,
    watch: Watch,
    outbox: Outbox,
}

impl Manager {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            random: fastrand::Rng::with_seed(config.seed),
            listeners: FxHashMap::default(),
            backlogs: FxHashMap::default(),
            connections: FxHashMap::default(),
            origins: FxHashMap::default(),
            ended: VecDeque::new(),
            deadlines: TimerQueue::default(),
            watch: Watch::default(),
            outbox: Outbox::new(config.counters),
        }
    }

    /// The caller has made sure that the service is free.
    pub fn listen(&mut self, service: Service, listener: Listener) {
        self.listeners.insert(service, listener);
    }

    /// Requests that have been reported stay until they are released.
    pub fn stop_listening(&mut self, service: &Service) {
        self.listeners.remove(service);
    }

    /// Whether a request is for a listener of ours, or repeats one that a listener has had.
    pub fn expects(&self, envelope: &Envelope, request: &Mad) -> bool {
        Service::of(request, envelope.dst).is_some_and(|it| self.listeners.contains_key(&it))
            || self.origins.contains_key(&Origin::of(envelope, request))
    }

    /// Asks for a connection or, if the offer is of a UD queue pair, for the service's QP.
    pub fn connect(
        &mut self,
        route: CmRoute,
        (service, header): (ServiceId, IpHeader),
        offer: &Offer,
        owner: EventHandler,
        now: Time,
    ) -> Result<CommId> {
        let id = self.unused_id();
        self.connections.insert(id, Connection::active(id, route, offer, owner));
        let sent =
            self.change(id, now, |new, context| new.request(service, header, offer, context));
        sent.inspect_err(|_| drop(self.connections.remove(&id)))?;
        Ok(id)
    }

    pub fn accept(
        &mut self,
        id: CommId,
        offer: &Offer,
        owner: EventHandler,
        now: Time,
    ) -> Result<()> {
        self.change(id, now, |connection, context| connection.accept(offer, owner, context))
    }

    /// Answers [`Event::Reply`], once the QP is ready.
    pub fn confirm(&mut self, id: CommId, now: Time) -> Result<()> {
        self.change(id, now, Connection::confirm)
    }

    pub fn reject(&mut self, id: CommId, reason: u16, data: &[u8], now: Time) -> Result<()> {
        self.change(id, now, |connection, context| connection.reject(reason, data, context))
    }

    /// The QP has received a packet, which shows that the peer is ready.
    pub fn establish(&mut self, id: CommId, now: Time) -> Result<()> {
        self.change(id, now, |connection, _| connection.establish())
    }

    pub fn disconnect(&mut self, id: CommId, now: Time) -> Result<()> {
        self.change(id, now, |connection, context| {
            connection.disconnect(context);
            Ok(())
        })
    }

    /// The owner has no more use for a connection. The peer is told, and the owner hears nothing
    /// further.
    pub fn release(&mut self, id: CommId, now: Time) {
        self.update(id, now, Connection::release);
    }

    /// Releases everything, as the kernel does for a process that ends.
    pub fn release_all(&mut self, now: Time) {
        self.listeners.clear();
        for id in self.connections.keys().copied().collect::<Vec<_>>() {
            self.release(id, now);
        }
    }

    pub fn has(&self, id: CommId) -> bool {
        self.connections.contains_key(&id)
    }

    /// `None` once the connection has ended.
    pub fn terms(&self, id: CommId) -> Option<Terms> {
        self.connections.get(&id).filter(|it| it.state != State::Closed).map(|it| it.terms)
    }

    /// Does what is due.
    pub fn expire(&mut self, now: Time, surroundings: &mut impl Surroundings) {
        while let Some(id) = self.deadlines.pop_due(now) {
            self.update(id, now, |connection, context| connection.expire(context, surroundings));
        }
        if self.watch.deadline() <= now {
            self.check_peers(now, surroundings);
        }
    }

    pub fn transmit(&mut self, out: &mut impl PacketSink) -> Transmit {
        self.outbox.transmit(out)
    }

    pub fn deadline(&self) -> Time {
        self.deadlines.earliest().min(self.watch.deadline())
    }

    /// At random, so that messages for an earlier connection, or process, find nothing.
    fn unused_id(&mut self) -> CommId {
        loop {
            let id = CommId::in_slot(self.config.slot, self.random.u32(..));
            if !self.connections.contains_key(&id) {
                return id;
            }
        }
    }

    fn change(
        &mut self,
        id: CommId,
        now: Time,
        action: impl FnOnce(&mut Connection, &mut Context<'_>) -> Result<()>,
    ) -> Result<()> {
        self.update(id, now, action).unwrap_or_else(|| Err(error!(EINVAL, "it has no connection")))
    }

    /// Lets `action` change a connection, and brings the indexes up to date with it.
    fn update<T>(
        &mut self,
        id: CommId,
        now: Time,
        action: impl FnOnce(&mut Connection, &mut Context<'_>) -> T,
    ) -> Option<T> {
        let connection = self.connections.get_mut(&id)?;
        let was_waiting = connection.state == State::Requested;
        self.deadlines.set(id, Time::NEVER);
        let (outbox, random, guid) = (&mut self.outbox, &mut self.random, self.config.guid);
        let outcome = action(connection, &mut Context { now, guid, outbox, random });

        if let Some((_, service)) = connection.request
            && was_waiting
            && connection.state != State::Requested
            && let Some(backlog) = self.backlogs.get_mut(&service)
        {
            *backlog -= 1;
            if *backlog == 0 {
                self.backlogs.remove(&service);
            }
        }
        if connection.is_watched() {
            self.watch.start(now);
        }
        if connection.is_finished() {
            self.forget(id, now);
        } else {
            self.deadlines.set(id, connection.deadline);
        }
        Some(outcome)
    }

    fn forget(&mut self, id: CommId, now: Time) {
        let Some(connection) = self.connections.remove(&id) else { return };
        let Some((origin, _)) = connection.request else { return };
        self.origins.remove(&origin);
        if self.ended.len() == MAX_ENDED {
            self.ended.pop_front();
        }
        let (forget_at, answer) = (now + connection::SERVICE_TIME, connection.last.map(Box::new));
        self.ended.push_back(Ended { origin, forget_at, answer });
    }
}
