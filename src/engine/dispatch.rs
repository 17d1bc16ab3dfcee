//! The work that belongs to no caller: packets that have arrived, and deadlines that have passed.
//!
//! One thread at a time does it, and is the *dispatcher* meanwhile. On the way of a message nobody
//! waits for that role, and the dispatcher waits for no station: it puts a busy one off, keeps its
//! packets and comes back. Stations reach it through their doorbells.

use super::backlog::Backlog;
use super::notice::Owner;
use super::receive::Pass;
use super::ru::ActiveRu;
use super::stations::Stations;
use super::timers::Timers;
use super::{Engine, Visit};
use crate::host::clock::{self, Time};
use crate::host::counters::Counter;
use crate::host::sync::Mutex;
use crate::link::{Addressee, Flow, Receiver};
use crate::transport::Packet;
use crate::transport::uet::{Directory, Finder};
use std::sync::Arc;

pub struct Dispatcher {
    pub stations: Stations,
    /// Takes the UET packets that are for no station of ours.
    pub vacant: Mutex<ActiveRu>,
    pub pdcs: Finder,
    pub backlog: Backlog,
    timers: Timers,
    /// Threads read the clock before they come here, but a timer that has fired must stay due.
    latest: Time,
}

impl Engine {
    /// Does the work that is due, unless another thread is doing it. Returns whether packets had
    /// arrived. `thorough` reads even the sockets that have long been silent.
    #[inline]
    pub(super) fn advance(&self, now: Time, thorough: bool) -> bool {
        self.try_dispatch(now, |dispatcher, visit| {
            let received = dispatcher.receive(visit, thorough);
            // After receiving, so that an ACK that is already here stops its timer.
            if !received || thorough || dispatcher.timers.is_overdue(now) {
                while let Some(owner) = dispatcher.timers.pop_due(now) {
                    dispatcher.call_on(owner, visit);
                }
            }
            received
        })
    }

    /// Like `advance`, but leaves the timers alone.
    pub(super) fn receive(&self, now: Time, thorough: bool) {
        self.try_dispatch(now, |dispatcher, visit| dispatcher.receive(visit, thorough));
    }

    /// Has the dispatcher let go of the stations that are gone, though no packet may ever come.
    pub(super) fn tidy(&self) {
        self.try_dispatch(clock::now(), |_, _| false);
    }

    /// Receives every packet that has arrived, as a NIC would have by now.
    pub(super) fn receive_queued(&self) {
        self.after_queued(clock::now(), |_| ());
    }

    fn after_queued(&self, now: Time, then: impl FnOnce(&mut Pass<'_>)) {
        self.dispatcher.lock().serve(self, now, |dispatcher, visit| {
            let mut inbox = self.links.inbox.lock();
            Pass::make(dispatcher, visit, |pass| {
                inbox.drain_all(&mut |packet| pass.deliver(packet, false));
                then(pass);
            });
        });
    }

    #[inline]
    fn try_dispatch(
        &self,
        now: Time,
        work: impl FnOnce(&mut Dispatcher, Visit<'_>) -> bool,
    ) -> bool {
        self.dispatcher.try_lock().is_some_and(|mut it| it.serve(self, now, work))
    }
}

impl Receiver for Engine {
    fn receive(&self, packet: &Packet<'_>, was_relayed: bool) {
        // Packets that came straight to us may have been sent before it.
        self.after_queued(clock::now(), |pass| {
            // It cannot be offered again.
            if pass.deliver(packet, was_relayed) == Flow::Wait {
                Counter::BusyQpDrops.increment();
            }
        });
    }

    fn has(&self, addressee: Addressee) -> bool {
        match addressee {
            Addressee::Qp(number) => self.stations.read().roce.contains_key(&number),
            Addressee::Connection(id) => self.cm.desk.lock().manager.has(id),
            Addressee::Pdc { id, peer, peer_id } => {
                let endpoint = self.pdcs.endpoint_with_id(peer, id);
                let station = endpoint.and_then(|pid| self.stations.read().ru.get(&pid).cloned());
                station.is_some_and(|it| it.active.lock().endpoint.has_pdc(id, peer, peer_id))
            }
        }
    }
}

impl Dispatcher {
    pub fn new(directory: &Arc<Directory>) -> Self {
        Self {
            stations: Stations::default(),
            vacant: Mutex::new(ActiveRu::vacant(directory)),
            pdcs: Finder::new(directory.clone()),
            backlog: Backlog::new(),
            timers: Timers::default(),
            latest: Time(0),
        }
    }

    /// When there is next work to do, of that which no doorbell is still ringing for.
    pub fn deadline(&self, now: Time) -> Time {
        self.timers.earliest().min(self.backlog.deadline(now))
    }

    /// Catches up with the stations, and then does `work`.
    #[inline]
    fn serve<T>(
        &mut self,
        engine: &Engine,
        now: Time,
        work: impl FnOnce(&mut Self, Visit<'_>) -> T,
    ) -> T {
        self.latest = self.latest.max(now);
        let visit = Visit { engine, now: self.latest, may_wait: false };
        if !engine.doorbells.are_silent() {
            self.answer_doorbells(visit);
        }
        if !self.backlog.is_empty() {
            self.revisit(visit);
        }
        let outcome = work(self, visit);
        if !self.backlog.is_empty() {
            engine.progress.notice_deadline(&engine.links, self.backlog.deadline(visit.now));
        }
        outcome
    }

    #[inline]
    fn receive(&mut self, visit: Visit<'_>, thorough: bool) -> bool {
        let Some(mut inbox) = visit.engine.links.inbox.try_lock() else { return false };
        inbox.collect(thorough)
            && Pass::make(self, visit, |pass| inbox.drain(&mut |it| pass.deliver(it, false))) > 0
    }

    fn answer_doorbells(&mut self, visit: Visit<'_>) {
        let engine = visit.engine;
        engine.doorbells.answer(|number| {
            let owner = Owner::of_doorbell(number, engine.links.slot);
            let (deadline, is_urgent) = match owner {
                Owner::Cm => engine.cm.notice.take(),
                Owner::Uet => engine.pdc_shortage.take(),
                Owner::Qp(_) | Owner::Ru(_) => self.read_notice(owner, engine),
            };
            if deadline != Time::NEVER {
                self.timers.add(owner, deadline);
            }
            if is_urgent {
                self.call_on(owner, visit);
            }
        });
    }

    /// A station also rings when it is new, and when it has gone.
    fn read_notice(&mut self, owner: Owner, engine: &Engine) -> (Time, bool) {
        let Self { stations, timers, .. } = self;
        if stations.notice(owner).is_none_or(|notice| notice.is_gone()) {
            let was_known = stations.notice(owner).is_some();
            stations.copy(owner, &engine.stations.read());
            if was_known {
                timers.owner_left(|owner| owner == Owner::Cm || stations.notice(owner).is_some());
            }
        }
        stations.notice(owner).map_or((Time::NEVER, false), |notice| notice.take())
    }

    #[cold]
    fn revisit(&mut self, visit: Visit<'_>) {
        let mut index = 0;
        while let Some(owner) = self.backlog.owner(index) {
            self.call_on(owner, visit);
            // One that has caught up has left the list, and the next has its place.
            index += usize::from(self.backlog.owner(index) == Some(owner));
        }
    }

    /// Lets an owner do whatever is due.
    fn call_on(&mut self, owner: Owner, visit: Visit<'_>) {
        match owner {
            Owner::Uet => {
                let Some(peer) = visit.engine.pdcs.shortage() else { return };
                self.stations.ru.values().for_each(|station| station.give_up_ids(peer, visit));
            }
            Owner::Qp(_) | Owner::Ru(_) | Owner::Cm => {
                Pass::make(self, visit, |pass| pass.call_on(owner))
            }
        }
    }
}
