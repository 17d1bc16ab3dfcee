//! Handing each packet that arrives to its owner.

use super::Visit;
use super::backlog::Backlog;
use super::dispatch::Dispatcher;
use super::notice::Owner;
use super::ru::ActiveRu;
use super::station::{Active, Turns};
use super::stations::Stations;
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::host::log::debug;
use crate::host::sync::{Mutex, MutexGuard};
use crate::link::{Flow, RouteCache};
use crate::transport::roce::Arrival;
use crate::transport::uet::Finder;
use crate::transport::{Outlet, Packet, Path};
use crate::wire::TRAILER;
use crate::wire::ip::{Envelope, Protocol};
use crate::wire::roce::{self, Headers, Opcode, Operation, Qpn, Service};
use std::time::Duration;

/// A NIC's interrupt would have woken a program long before it fell this far behind. So when a
/// UC or UD message finds no receive and this many completions wait, the program has merely not
/// had the CPU, and the link waits a while for it.
const BEHIND: u64 = 16;
const WAIT_FOR_PROGRAM: Duration = Duration::from_millis(100);

/// One pass of the dispatcher. A station stays locked while packets for it follow one another,
/// and transmits when they end, so that one ACK covers them.
pub struct Pass<'a> {
    visit: Visit<'a>,
    stations: &'a Stations,
    vacant: &'a Mutex<ActiveRu>,
    pdcs: &'a mut Finder,
    backlog: &'a mut Backlog,
    run: Option<Run<'a>>,
}

struct Run<'a> {
    /// `None` for UET packets that are for no PIDonFEP.
    owner: Option<Owner>,
    held: Held<'a>,
    /// It has a deadline to see to, or may have missed one.
    is_called_on: bool,
}

enum Held<'a> {
    Roce(MutexGuard<'a, Option<Active>>),
    NoRoce,
    Ru(MutexGuard<'a, ActiveRu>),
    Vacant(MutexGuard<'a, ActiveRu>),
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
        if let Some(run) = self.run_for(Some(owner)) {
            run.is_called_on = true;
        }
    }

    #[inline]
    pub fn deliver(&mut self, packet: &Packet<'_>, was_relayed: bool) -> Flow {
        let tap = &self.visit.engine.links.tap;
        if tap.is_on() {
            return tap.receive(packet, || self.sort(packet, was_relayed));
        }
        self.sort(packet, was_relayed)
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
        if protocol != Protocol::Roce {
            let owner = self.pdcs.endpoint_for(packet).map(Owner::Ru);
            return self.offer(owner, packet, was_relayed);
        }
        match roce::dest_qp(packet.head) {
            Some(number) if number != Qpn::GSI && !dst.is_multicast() => {
                self.offer(Some(Owner::Qp(number.get())), packet, was_relayed)
            }
            _ => with_arrival(packet, |arrival| self.sort_unusual(packet, arrival, was_relayed)),
        }
    }

    /// For a RoCE packet that names no QP of the program's.
    fn sort_unusual(
        &mut self,
        packet: &Packet<'_>,
        arrival: &Arrival<'_>,
        was_relayed: bool,
    ) -> Flow {
        let (engine, headers, dst) = (self.visit.engine, arrival.headers, packet.envelope.dst);
        if !dst.is_multicast() {
            self.finish_run();
            engine.receive_mad(packet, arrival, was_relayed, self.visit.now);
        } else if headers.dest_qp == Qpn::MULTICAST && headers.opcode.service == Service::Ud {
            for &member in engine.groups.members(dst).iter() {
                self.offer(Some(Owner::Qp(member)), packet, was_relayed);
            }
        }
        Flow::Taken
    }

    #[inline]
    fn offer(&mut self, owner: Option<Owner>, packet: &Packet<'_>, was_relayed: bool) -> Flow {
        let visit = self.visit;
        match (self.run_for(owner), owner) {
            (Some(run), _) => run.held.receive(visit, packet, was_relayed),
            (None, Some(owner)) => self.backlog.keep(owner, packet, was_relayed, visit.now),
            (None, None) => Flow::Taken,
        }
    }

    /// Begins or continues the owner's run, or else puts it off.
    #[inline]
    fn run_for(&mut self, owner: Option<Owner>) -> Option<&mut Run<'a>> {
        if self.run.as_ref().is_none_or(|run| run.owner != owner) {
            self.finish_run();
            self.run = match owner {
                Some(owner) => self.begin_run(owner),
                None => {
                    Some(Run { owner, held: Held::Vacant(self.vacant.lock()), is_called_on: false })
                }
            };
        }
        self.run.as_mut()
    }

    #[inline]
    fn begin_run(&mut self, owner: Owner) -> Option<Run<'a>> {
        let (visit, was_put_off) = (self.visit, self.backlog.busy_since(owner).is_some());
        let Some(held) = self.try_lock(owner, was_put_off) else {
            self.backlog.put_off(owner, visit.now);
            return None;
        };
        let mut run = Run { owner: Some(owner), held, is_called_on: was_put_off };
        let deliver = |packet: &Packet<'_>, relayed| run.held.receive(visit, packet, relayed);
        if was_put_off && !self.backlog.release(owner, deliver) {
            run.finish(visit);
            return None;
        }
        Some(run)
    }

    /// `None` if the station is busy, or is so new that we have yet to answer its doorbell.
    #[inline]
    fn try_lock(&self, owner: Owner, was_put_off: bool) -> Option<Held<'a>> {
        fn try_lock<T>(lock: &Mutex<T>, was_put_off: bool) -> Option<MutexGuard<'_, T>> {
            if was_put_off { lock.try_lock() } else { lock.try_lock_briefly() }
        }
        let is_absent = || !self.visit.engine.doorbells.has_rung(owner.doorbell());
        match owner {
            Owner::Qp(number) => match self.stations.roce.get(&number) {
                Some(station) => try_lock(&station.active, was_put_off).map(Held::Roce),
                None => is_absent().then_some(Held::NoRoce),
            },
            Owner::Ru(pid) => match self.stations.ru.get(&pid).filter(|it| !it.notice.is_gone()) {
                Some(station) => try_lock(&station.active, was_put_off).map(Held::Ru),
                None => is_absent().then(|| Held::Vacant(self.vacant.lock())),
            },
            Owner::Cm | Owner::PdcIds => Some(Held::NoRoce),
        }
    }

    /// Lets go of the current station. Call this before taking any other lock of its rank.
    #[inline]
    fn finish_run(&mut self) {
        if let Some(run) = self.run.take() {
            run.finish(self.visit);
        }
    }
}

impl Run<'_> {
    #[inline]
    fn finish(self, visit: Visit<'_>) {
        match self.held {
            Held::Roce(mut guard) => {
                let turns = guard.as_mut().and_then(|active| match self.is_called_on {
                    true => active.catch_up(visit),
                    false => active.transmit(visit, false),
                });
                drop(guard);
                Turns::give(turns, visit);
            }
            Held::Ru(mut ru) if self.is_called_on => ru.catch_up(visit),
            Held::Ru(mut ru) | Held::Vacant(mut ru) => ru.transmit(visit),
            Held::NoRoce => {}
        }
    }
}

impl Held<'_> {
    #[inline]
    fn receive(&mut self, visit: Visit<'_>, packet: &Packet<'_>, was_relayed: bool) -> Flow {
        let active = match self {
            Self::Roce(guard) => guard.as_mut(),
            Self::NoRoce => None,
            Self::Ru(ru) | Self::Vacant(ru) => {
                ru.receive(visit, packet, was_relayed);
                return Flow::Taken;
            }
        };
        with_arrival(packet, |arrival| receive_roce(active, arrival, visit))
    }
}

/// Parses a RoCE packet for `receive`.
#[inline]
fn with_arrival(packet: &Packet<'_>, receive: impl FnOnce(&Arrival<'_>) -> Flow) -> Flow {
    let Packet { envelope, head, bytes } = packet;
    let Some((headers, payload)) = Headers::parse(head, bytes.len()) else {
        debug!("a RoCE packet from {} is malformed: {head:02x?}", envelope.src);
        Counter::MalformedPackets.increment();
        return Flow::Taken;
    };
    let (payload, len) = (bytes.slice(payload), bytes.len() + TRAILER);
    receive(&Arrival { envelope, headers: &headers, payload, len })
}

#[inline]
fn receive_roce(active: Option<&mut Active>, arrival: &Arrival<'_>, visit: Visit<'_>) -> Flow {
    let (headers, Envelope { src, dst, .. }) = (arrival.headers, arrival.envelope);
    if headers.opcode.service == Service::Cnp {
        visit.engine.links.confirm(active.map(|active| &active.route), *src, headers.psn);
        return Flow::Taken;
    }
    let Some(active) = active else {
        debug!("a packet from {src} is for QP {:#x}, which does not exist", headers.dest_qp.get());
        Counter::UnknownQpPackets.increment();
        answer_mark(arrival, headers.src_qp, visit, &mut RouteCache::default());
        return Flow::Taken;
    };
    let is_unreliable = headers.opcode.service != Service::Rc;
    if is_unreliable && !dst.is_multicast() && active.should_wait(headers, visit.now) {
        return Flow::Wait;
    }
    active.roce.receive(arrival, visit.now, &mut visit.transmitter(&mut active.route));
    if is_unreliable {
        let is_connected = headers.opcode.service == Service::Uc;
        let sender =
            if is_connected { Qpn::new(active.roce.qp.attr.dest_qp_num) } else { headers.src_qp };
        answer_mark(arrival, sender, visit, &mut active.route);
    }
    Flow::Taken
}

/// Tells a sender of unreliable packets how far we have read, if it asks; see `link::pacer`.
fn answer_mark(arrival: &Arrival<'_>, sender: Qpn, visit: Visit<'_>, route: &mut RouteCache) {
    if arrival.headers.is_marked() && sender.slot().is_some() {
        let opcode = Opcode::only(Service::Cnp, Operation::Notification);
        let headers = Headers::new(opcode, sender, arrival.headers.psn);
        let path = Path { envelope: arrival.envelope.answer(), slot: sender.slot() };
        let (mut buffer, mut out) = ([0; roce::MAX_HEADERS_LEN], visit.transmitter(route));
        let _ = out.send(&path, headers.emit(0, &mut buffer), 0, |_| Ok(()));
    }
}

impl Active {
    fn should_wait(&mut self, headers: &Headers, now: Time) -> bool {
        let qp = &self.roce.qp;
        let takes_receive = match headers.opcode.operation {
            Operation::Send => headers.opcode.position.is_first(),
            _ => headers.opcode.extra == roce::Extra::Immediate,
        };
        if qp.recv_cq.backlog() < BEHIND {
            self.starved_since = None;
            return false;
        }
        takes_receive
            && !qp.has_receive()
            && now - *self.starved_since.get_or_insert(now) < WAIT_FOR_PROGRAM
    }
}
