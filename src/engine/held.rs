//! An owner that the dispatcher has locked, and what it does with a packet.

use super::Visit;
use super::cm::Desk;
use super::ru::ActiveRu;
use super::station::{Active, Turns};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::host::log::debug;
use crate::host::sync::MutexGuard;
use crate::link::{Flow, RouteCache};
use crate::transport::roce::Arrival;
use crate::transport::{Outlet, Packet, Path};
use crate::wire::TRAILER;
use crate::wire::ip::Envelope;
use crate::wire::roce::{self, Headers, Opcode, Operation, Qpn, Service};
use std::time::Duration;

/// A NIC's interrupt would have woken a program long before it fell this far behind. So when a
/// UC or UD message finds no receive and this many completions wait, the program has merely not
/// had the CPU, and the link waits a while for it.
const BEHIND: u64 = 16;
const WAIT_FOR_PROGRAM: Duration = Duration::from_millis(100);

pub enum Held<'a> {
    Roce(MutexGuard<'a, Option<Active>>),
    AbsentRoce,
    Ru(MutexGuard<'a, ActiveRu>),
    /// In the place of a UET endpoint that is absent.
    Vacant(MutexGuard<'a, ActiveRu>),
    Cm(MutexGuard<'a, Desk>),
}

impl Held<'_> {
    #[inline]
    pub fn receive(&mut self, visit: Visit<'_>, packet: &Packet<'_>, was_relayed: bool) -> Flow {
        let active = match self {
            Self::Roce(guard) => guard.as_mut(),
            Self::AbsentRoce => None,
            Self::Ru(ru) | Self::Vacant(ru) => {
                ru.receive(visit, packet, was_relayed);
                return Flow::Taken;
            }
            Self::Cm(desk) => {
                return with_arrival(packet, |arrival| {
                    desk.receive(visit, packet, arrival, was_relayed);
                    Flow::Taken
                });
            }
        };
        with_arrival(packet, |arrival| receive_roce(active, arrival, visit))
    }

    /// Sends what the packets have caused, and unlocks. `is_called_on`: the owner has a deadline to
    /// see to, or may have missed one.
    #[inline]
    pub fn finish(self, visit: Visit<'_>, is_called_on: bool) {
        match self {
            Self::Roce(mut guard) => {
                let turns = guard.as_mut().and_then(|active| match is_called_on {
                    true => active.catch_up(visit),
                    false => active.transmit(visit, false),
                });
                drop(guard);
                Turns::give(turns, visit);
            }
            Self::AbsentRoce => {}
            Self::Ru(mut ru) if is_called_on => ru.catch_up(visit),
            Self::Ru(mut ru) | Self::Vacant(mut ru) => ru.transmit(visit),
            Self::Cm(mut desk) => desk.catch_up(visit),
        }
    }
}

/// Parses a RoCE packet for `receive`.
#[inline]
pub fn with_arrival(packet: &Packet<'_>, receive: impl FnOnce(&Arrival<'_>) -> Flow) -> Flow {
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
