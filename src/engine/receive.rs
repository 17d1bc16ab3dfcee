//! Handing each packet that arrives to its owner.

use super::ru::RuStation;
use super::station::Active;
use super::{Engine, Stations};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::host::log::debug;
use crate::host::sync::MutexGuard;
use crate::link::{Flow, RouteCache, Transmitter};
use crate::transport::roce::Arrival;
use crate::transport::{Outlet, Packet, Path};
use crate::wire::TRAILER;
use crate::wire::ip::Protocol;
use crate::wire::roce::{self, Headers, Opcode, Operation, Qpn, Service};
use std::time::Duration;

/// A NIC's interrupt would have woken a program long before it fell this far behind. So when a
/// UC or UD message finds no receive and this many completions wait, the program has merely not
/// had the CPU, and the link waits a while for it.
const BEHIND: u64 = 16;
const WAIT_FOR_PROGRAM: Duration = Duration::from_millis(100);

/// One pass over arrived packets. A QP stays locked while packets for it follow one another, and
/// transmits when they end, so that one ACK covers them.
struct Pass<'a> {
    engine: &'a Engine,
    stations: &'a Stations,
    now: Time,
    current: Option<(Qpn, MutexGuard<'a, Option<Active>>)>,
    /// Never held together with `current`.
    ru: Option<MutexGuard<'a, RuStation>>,
}

impl Engine {
    /// Receives what has arrived, unless another thread is doing so. Returns whether anything had.
    #[inline]
    pub(super) fn receive(&self, now: Time, thorough: bool) -> bool {
        let Some(mut inbox) = self.links.inbox.try_lock() else { return false };
        inbox.collect(thorough)
            && self.pass(now, |pass| inbox.drain(&mut |packet| pass.deliver(packet, false))) > 0
    }

    /// Receives a packet that the switchboard has read.
    pub(super) fn receive_stray(&self, packet: &Packet<'_>, was_relayed: bool, now: Time) {
        // Packets that came straight to us may have been sent before it.
        let mut inbox = self.links.inbox.lock();
        inbox.collect(true);
        self.pass(now, |pass| {
            inbox.drain(&mut |packet| pass.deliver(packet, false));
            pass.deliver(packet, was_relayed);
        });
    }

    #[inline]
    fn pass<T>(&self, now: Time, work: impl FnOnce(&mut Pass<'_>) -> T) -> T {
        let stations = self.stations.read();
        let mut pass = Pass { engine: self, stations: &stations, now, current: None, ru: None };
        let outcome = work(&mut pass);
        pass.finish_run();
        outcome
    }
}

impl Pass<'_> {
    #[inline]
    fn deliver(&mut self, packet: &Packet<'_>, was_relayed: bool) -> Flow {
        let tap = &self.engine.links.tap;
        if tap.is_on() {
            return tap.receive(packet, || self.dispatch(packet, was_relayed));
        }
        self.dispatch(packet, was_relayed)
    }

    #[inline]
    fn dispatch(&mut self, packet: &Packet<'_>, was_relayed: bool) -> Flow {
        let links = &self.engine.links;
        match crate::link::slot_of(packet.envelope.protocol, packet.head) {
            // The kernel has coalesced it with ours, or cannot steer.
            Some(slot)
                if slot != links.slot && !was_relayed && !packet.envelope.dst.is_multicast() =>
            {
                links.relay(slot, packet);
            }
            _ if packet.envelope.protocol == Protocol::Roce => {
                return self.deliver_roce(packet, was_relayed);
            }
            _ => self.deliver_uet(packet, was_relayed),
        }
        Flow::Taken
    }

    #[inline]
    fn deliver_uet(&mut self, packet: &Packet<'_>, was_relayed: bool) {
        let engine = self.engine;
        if !self.ru.as_mut().is_some_and(|ru| ru.endpoint.has_pdc_of(packet)) {
            self.finish_run();
        }
        let ru = self.ru.get_or_insert_with(|| {
            let pid_on_fep = engine.pdcs.endpoint_for(packet);
            let station = pid_on_fep.and_then(|pid_on_fep| self.stations.ru.get(&pid_on_fep));
            station.map_or(&engine.vacant, |station| station).lock()
        });
        ru.receive(engine, packet, was_relayed, self.now);
    }

    #[inline]
    fn deliver_roce(&mut self, packet: &Packet<'_>, was_relayed: bool) -> Flow {
        let Packet { envelope, head, bytes } = packet;
        let Some((headers, payload)) = Headers::parse(head, bytes.len()) else {
            debug!("a RoCE packet from {} is malformed: {head:02x?}", envelope.src);
            Counter::MalformedPackets.increment();
            return Flow::Taken;
        };
        let arrival = Arrival {
            envelope,
            headers: &headers,
            payload: bytes.slice(payload),
            len: bytes.len() + TRAILER,
        };
        if headers.opcode.service == Service::Cnp {
            self.engine.links.confirm(envelope.src, headers.psn);
        } else if envelope.dst.is_multicast() {
            if headers.dest_qp == Qpn::MULTICAST && headers.opcode.service == Service::Ud {
                self.finish_run();
                for member in self.engine.groups.members(envelope.dst) {
                    self.offer(Qpn::new(member), &arrival, false);
                }
            }
        } else if headers.dest_qp == Qpn::GSI {
            self.finish_run();
            self.engine.receive_mad(packet, &arrival, was_relayed, self.now);
        } else {
            return self.offer(headers.dest_qp, &arrival, true);
        }
        Flow::Taken
    }

    #[inline]
    fn offer(&mut self, number: Qpn, arrival: &Arrival<'_>, may_wait: bool) -> Flow {
        if self.current.as_ref().is_none_or(|(current, _)| *current != number) {
            self.finish_run();
            self.current =
                self.stations.roce.get(&number.get()).map(|station| (number, station.lock()));
        }
        let (engine, now, headers) = (self.engine, self.now, arrival.headers);
        let mut sender = headers.src_qp;
        if let Some(active) = self.current.as_mut().and_then(|(_, guard)| guard.as_mut()) {
            if headers.opcode.service != Service::Rc && may_wait && active.should_wait(headers, now)
            {
                return Flow::Wait;
            }
            if headers.opcode.service == Service::Uc {
                sender = Qpn::new(active.roce.qp.attr.dest_qp_num);
            }
            active.roce.receive(
                arrival,
                now,
                &mut Transmitter::new(&engine.links, &mut active.route, now),
            );
        } else {
            debug!(
                "a packet from {} is for QP {:#x}, which does not exist",
                arrival.envelope.src,
                number.get()
            );
            Counter::UnknownQpPackets.increment();
        }
        if headers.is_marked() && sender.slot().is_some() {
            self.answer_mark(arrival, sender);
        }
        Flow::Taken
    }

    /// Tells a sender of unreliable packets how far we have read; see `link::pacer`.
    #[cold]
    fn answer_mark(&self, arrival: &Arrival<'_>, sender: Qpn) {
        let opcode = Opcode::only(Service::Cnp, Operation::Notification);
        let headers = Headers::new(opcode, sender, arrival.headers.psn);
        let path = Path { envelope: arrival.envelope.answer(), slot: sender.slot() };
        let (mut buffer, mut route) = ([0; roce::MAX_HEADERS_LEN], RouteCache::default());
        let mut out = Transmitter::new(&self.engine.links, &mut route, self.now);
        let _ = out.send(&path, headers.emit(0, &mut buffer), 0, |_| Ok(()));
    }

    /// Lets go of the current QP. Call this before taking any other lock of a QP's rank.
    #[inline]
    fn finish_run(&mut self) {
        if let Some(mut ru) = self.ru.take() {
            ru.transmit(self.engine, self.now);
        }
        let Some((_, mut guard)) = self.current.take() else { return };
        let turns = guard.as_mut().and_then(|active| active.transmit(self.engine, self.now, false));
        drop(guard);
        if let Some(turns) = turns {
            turns.give_with(self.engine, self.now, |number| {
                self.stations.roce.get(&number).cloned()
            });
        }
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
