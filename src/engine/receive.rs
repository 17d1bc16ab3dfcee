//! Handing each packet that arrives to its owner.

use super::Visit;
use super::backlog::Backlog;
use super::dispatch::Dispatcher;
use super::held::{self, Held};
use super::notice::Owner;
use super::ru::ActiveRu;
use super::stations::Stations;
use crate::host::sync::{Mutex, MutexGuard};
use crate::link::Flow;
use crate::transport::Packet;
use crate::transport::uet::Finder;
use crate::wire::ip::{Envelope, Protocol};
use crate::wire::roce::{self, Qpn, Service};

/// One pass of the dispatcher. An owner stays locked while packets for it follow one another, and
/// transmits when they end, so that one ACK covers them.
pub struct Pass<'a> {
    visit: Visit<'a>,
    stations: &'a Stations,
    vacant: &'a Mutex<ActiveRu>,
    pdcs: &'a mut Finder,
    backlog: &'a mut Backlog,
    run: Option<Run<'a>>,
}

struct Run<'a> {
    owner: Owner,
    held: Held<'a>,
    is_called_on: bool,
}

impl<'a> Pass<'a> {
    #[inline]
    pub fn make<T>(
        dispatcher: &'a mut Dispatcher,
        visit: Visit<'a>,
        work: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let Dispatcher { stations, vacant, pdcs, backlog, .. } = dispatcher;
        let mut pass = Self { visit, stations, vacant, pdcs, backlog, run: None };
        let outcome = work(&mut pass);
        pass.finish_run();
        outcome
    }

    pub fn call_on(&mut self, owner: Owner) {
        if let Some(run) = self.run_for(owner) {
            run.is_called_on = true;
        }
    }

    #[inline]
    pub fn deliver(&mut self, packet: &Packet<'_>, was_relayed: bool) -> Flow {
        let tap = &self.visit.engine.links.tap;
        if tap.is_on() {
            let is_for_us = !tap.is_capturing() || self.is_for_us(packet);
            return tap.receive(packet, is_for_us, || self.sort(packet, was_relayed));
        }
        self.sort(packet, was_relayed)
    }

    /// False if the QP, PDC or PIDonFEP that it names is not of this process.
    #[cold]
    fn is_for_us(&mut self, packet: &Packet<'_>) -> bool {
        let stations = &self.visit.engine.stations;
        if packet.envelope.protocol != Protocol::Roce {
            return self
                .pdcs
                .endpoint_for(packet)
                .is_some_and(|pid| stations.read().ru.contains_key(&pid));
        }
        let named = roce::dest_qp(packet.head).filter(|number| number.slot().is_some());
        named.is_none_or(|number| stations.read().roce.contains_key(&number.get()))
    }

    #[inline]
    fn sort(&mut self, packet: &Packet<'_>, was_relayed: bool) -> Flow {
        let (engine, Envelope { protocol, dst, .. }) = (self.visit.engine, packet.envelope);
        // The kernel has coalesced it with ours, or cannot steer.
        if let Some(slot) = crate::link::slot_of(protocol, packet.head)
            && slot != engine.links.slot
            && !was_relayed
            && !dst.is_multicast()
        {
            engine.links.relay(slot, packet);
            return Flow::Taken;
        }
        let owner = match (protocol, roce::dest_qp(packet.head)) {
            (Protocol::UetUdp | Protocol::UetIp, _) => {
                self.pdcs.endpoint_for(packet).map_or(Owner::Uet, Owner::Ru)
            }
            _ if dst.is_multicast() => return self.multicast(packet),
            (_, Some(number)) if number != Qpn::GSI => Owner::Qp(number.get()),
            // It also counts those that are too short to name a QP.
            _ => Owner::Cm,
        };
        self.offer(owner, packet, was_relayed)
    }

    #[inline(never)]
    fn multicast(&mut self, packet: &Packet<'_>) -> Flow {
        held::with_arrival(packet, |arrival| {
            let headers = arrival.headers;
            if headers.dest_qp == Qpn::MULTICAST && headers.opcode.service == Service::Ud {
                for &member in self.visit.engine.groups.members(packet.envelope.dst).iter() {
                    self.offer(Owner::Qp(member), packet, false);
                }
            }
            Flow::Taken
        })
    }

    #[inline]
    fn offer(&mut self, owner: Owner, packet: &Packet<'_>, was_relayed: bool) -> Flow {
        let visit = self.visit;
        match self.run_for(owner) {
            Some(run) => run.held.receive(visit, packet, was_relayed),
            None => self.backlog.keep(owner, packet, was_relayed, visit.now),
        }
    }

    /// Begins or continues the owner's run, or else puts it off.
    #[inline]
    fn run_for(&mut self, owner: Owner) -> Option<&mut Run<'a>> {
        if self.run.as_ref().is_none_or(|run| run.owner != owner) {
            self.finish_run();
            self.run = self.begin_run(owner);
        }
        self.run.as_mut()
    }

    #[inline]
    fn begin_run(&mut self, owner: Owner) -> Option<Run<'a>> {
        let (visit, was_put_off) = (self.visit, self.backlog.has(owner));
        let Some(mut held) = self.try_lock(owner, was_put_off) else {
            self.backlog.put_off(owner, visit.now);
            return None;
        };
        let deliver = |packet: &Packet<'_>, was_relayed| held.receive(visit, packet, was_relayed);
        if was_put_off && !self.backlog.release(owner, deliver) {
            held.finish(visit, true);
            return None;
        }
        Some(Run { owner, held, is_called_on: was_put_off })
    }

    /// `None` if the owner is busy, or is so new that we have yet to answer its doorbell.
    #[inline]
    fn try_lock(&self, owner: Owner, was_put_off: bool) -> Option<Held<'a>> {
        fn try_lock<T>(lock: &Mutex<T>, was_put_off: bool) -> Option<MutexGuard<'_, T>> {
            if was_put_off { lock.try_lock() } else { lock.try_lock_briefly() }
        }
        let Visit { engine, now, .. } = self.visit;
        let is_absent = || !engine.doorbells.has_rung(owner.doorbell());
        match owner {
            Owner::Qp(number) => match self.stations.roce.get(&number) {
                Some(station) => try_lock(&station.active, was_put_off).map(Held::Roce),
                None => is_absent().then_some(Held::AbsentRoce),
            },
            Owner::Ru(pid) => match self.stations.ru.get(&pid).filter(|it| !it.notice.is_gone()) {
                Some(station) => try_lock(&station.active, was_put_off).map(Held::Ru),
                None => is_absent().then(|| Held::Vacant(self.vacant.lock())),
            },
            Owner::Uet => Some(Held::Vacant(self.vacant.lock())),
            // A disconnection must not overtake the connection's last packets.
            Owner::Cm if self.backlog.expects_another_soon(owner, now) => None,
            Owner::Cm => try_lock(&engine.cm.desk, was_put_off).map(Held::Cm),
        }
    }

    #[inline]
    fn finish_run(&mut self) {
        if let Some(run) = self.run.take() {
            run.held.finish(self.visit, run.is_called_on);
        }
    }
}
