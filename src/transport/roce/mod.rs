//! RoCEv2 queue pairs: the RC, XRC, UC and UD services of InfiniBand (IBTA chapter 9).

mod descriptor;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod inbound;
mod middle;
mod outbound;
mod requester;
mod responder;

#[cfg(test)]
mod tests;
mod timeouts;
mod unreliable;
pub mod xrc;

use super::{
    Context, Form, Handled, Packet, Path, Peers, RingId, Short, ShortWriter, Transmit, Transport,
};
use crate::host::Result;
use crate::host::clock::{Clock, Time};
use crate::host::counters::Counter;
use crate::host::log::{debug, warning};
use crate::host::tuning::DESCHEDULED;
use crate::memory::Incoming;
use crate::verbs::{
    AddressVector, AttrMask, Data, Event, Qp, QpAttr, QpState, QpType, RequestFault, SendQueue,
    SendWr, Sge,
};
use crate::wire::ip::{Envelope, Protocol};
use crate::wire::local::RoceDescriptor;
use crate::wire::roce::{
    self, Extra, Headers, Opcode, Operation, Pkey, Psn, Qpn, Service, Srqn, XrcEth,
};
use descriptor::Run;
use inbound::Inbound;
use requester::Requester;
use responder::Responder;
use std::sync::Arc;
use unreliable::{MarkAnswers, Sender};

/// A NIC's interrupt would have woken a program long before this many completions waited.
const BEHIND: u64 = 16;

/// A parsed packet or descriptor.
#[derive(Clone, Copy, Debug)]
pub struct Arrival<'a> {
    pub envelope: &'a Envelope,
    pub headers: &'a Headers,
    pub payload: Incoming<'a>,
    /// `None` for a packet.
    run: Option<Run>,
}

impl Arrival<'_> {
    /// How many packets it stands for.
    #[inline]
    fn packets(&self) -> u32 {
        self.run.map_or(1, |run| outbound::packet_count(self.payload.len() as u32, run.mtu))
    }

    /// The payload of the first of them.
    #[inline]
    fn first_len(&self) -> u32 {
        (self.payload.len() as u32).min(self.run.map_or(u32::MAX, |run| run.mtu))
    }
}

/// Parses a packet or a descriptor for `receive`; `None` if it is malformed.
#[inline]
pub fn with_arrival<T>(
    packet: &Packet<'_>,
    mut receive: impl FnMut(&Arrival<'_>) -> T,
) -> Option<T> {
    let Packet { envelope, head, bytes, .. } = packet;
    let outcome = match packet.form {
        Form::Packet => Headers::parse(head, bytes.len()).map(|(headers, payload)| {
            receive(&Arrival {
                envelope,
                headers: &headers,
                payload: bytes.slice(payload).into(),
                run: None,
            })
        }),
        Form::Descriptor | Form::Loan => descriptor::with_arrival(packet, receive),
    };
    if outcome.is_none() {
        debug!("a RoCE packet from {} is malformed: {head:02x?}", envelope.src);
    }
    outcome
}

/// Takes a congestion notification, or a packet for a QP that does not exist.
pub fn handle_without_qp(packet: &Packet<'_>, peers: &Peers, cx: &mut impl Context) {
    let parsed = with_arrival(packet, |arrival @ &Arrival { envelope, headers, .. }| {
        let (src, number) = (envelope.src, headers.dest_qp.get());
        if headers.opcode.service != Service::Cnp {
            debug!("a packet from {src} is for QP {number:#x}, which does not exist");
            cx.count(Counter::UnknownQpPackets);
        } else if !headers.is_marked() {
            return peers.confirm(src, (number, headers.psn));
        }
        MarkAnswers::default().answer(arrival, headers.src_qp, cx);
    });
    parsed.unwrap_or_else(|| cx.count(Counter::MalformedPackets));
}

#[inline]
fn service_of(kind: QpType) -> Service {
    match kind {
        QpType::Rc => Service::Rc,
        QpType::Uc => Service::Uc,
        QpType::XrcSend | QpType::XrcRecv => Service::Xrc,
        QpType::Ud | QpType::Ru => Service::Ud,
    }
}

/// The peer of a connected QP, or of a datagram.
#[derive(Clone, Copy, Debug)]
struct Connection {
    path: Path,
    dest_qp: Qpn,
    service: Service,
    pkey: Pkey,
    /// On an XRC send QP, that of the outstanding requests.
    srq: Srqn,
}

impl Connection {
    fn new(qp: &Qp, vector: &AddressVector, remote: u32) -> Self {
        let dest_qp = Qpn::new(remote);
        let envelope = Envelope {
            protocol: Protocol::Roce,
            src: vector.src,
            dst: vector.dst,
            src_port: roce::source_port(vector.flow_label, Qpn::new(qp.number), dest_qp),
            traffic_class: vector.traffic_class,
            hop_limit: vector.hop_limit,
        };
        let path = Path { envelope, slot: dest_qp.slot() };
        Self { path, dest_qp, service: service_of(qp.kind), pkey: qp.attr.pkey, srq: Srqn::new(0) }
    }

    /// XRC requests go to the process that has their SRQ.
    fn aim_at(&mut self, srq: Srqn) {
        (self.srq, self.path.slot) = (srq, Some(srq.slot()));
    }

    /// Of a message of one packet.
    #[inline]
    fn headers(&self, operation: Operation, psn: Psn) -> Headers {
        let opcode = Opcode::only(self.service, operation);
        let xrc = XrcEth::new(self.srq);
        Headers { pkey: self.pkey, xrc, ..Headers::new(opcode, self.dest_qp, psn) }
    }
}

/// A queue pair with its protocol state.
pub struct RoceQp {
    pub qp: Qp,
    sq: SendQueue,
    connection: Option<Connection>,
    inbound: Inbound,
    /// RC and XRC only.
    requester: Requester,
    responder: Responder,
    /// UC and UD only.
    sender: Sender,
    marks: MarkAnswers,
    /// Since when a UC or UD message has waited for the program to post a receive.
    starved_since: Option<Time>,
    /// Whether a packet has arrived since RTR.
    established: bool,
    /// Only for RC with the default P_Key: the ring on which the peer's descriptors come, and the way back.
    peer_ring: RingId,
    writer: Option<Arc<dyn ShortWriter>>,
}

/// Whether its state asks nothing of the queues.
#[inline(always)]
fn is_working(qp: &Qp) -> bool {
    matches!(qp.state(), QpState::Rtr | QpState::Rts)
}

impl RoceQp {
    pub fn new(qp: Qp) -> Result<Self> {
        Ok(Self {
            sq: SendQueue::new(&qp)?,
            qp,
            connection: None,
            inbound: Inbound::default(),
            requester: Requester::default(),
            responder: Responder::default(),
            sender: Sender::default(),
            marks: MarkAnswers::default(),
            starved_since: None,
            established: false,
            peer_ring: RingId::NONE,
            writer: None,
        })
    }

    /// Carries out what [`Qp::plan`] returned for `mask`.
    pub fn modify(&mut self, plan: (QpAttr, Option<AddressVector>), mask: AttrMask) {
        self.qp.apply(plan);
        let Qp { attr, peer, .. } = self.qp;
        let srq = self.connection.map(|old| old.srq).unwrap_or_default();
        self.connection = peer.map(|vector| Connection::new(&self.qp, &vector, attr.dest_qp_num));
        if let (QpType::XrcSend, Some(to)) = (self.qp.kind, &mut self.connection) {
            to.aim_at(srq);
        }
        if attr.state == QpState::Reset {
            self.qp.faults.renumber(self.sq.tail());
            self.sq.clear();
            (self.inbound, self.requester, self.responder, self.sender, self.established) =
                Default::default();
        }
        (self.peer_ring, self.writer) = (RingId::NONE, None);
        self.requester.on_modify(mask.contains(AttrMask::AV));
        if mask.contains(AttrMask::RQ_PSN) {
            self.inbound.expected = Psn::new(attr.rq_psn);
        }
        if mask.contains(AttrMask::SQ_PSN) {
            self.requester = Requester::starting_at(Psn::new(attr.sq_psn));
            self.sender = Sender::starting_at(Psn::new(attr.sq_psn));
        }
        self.apply_state();
    }

    /// Has the `nth` request from now meet a fault.
    pub fn add_fault(&mut self, nth: u64, fault: RequestFault) {
        self.qp.faults.insert(self.sq.tail(), nth, fault);
        self.requester.on_modify(false);
    }

    /// Brings the PSNs in the attributes up to date, for a query.
    pub fn refresh_attr(&mut self) {
        let is_rc = self.qp.kind.sends_as_rc();
        let next = if is_rc { self.requester.next_new_psn() } else { self.sender.next_psn() };
        (self.qp.attr.sq_psn, self.qp.attr.rq_psn) = (next.get(), self.inbound.expected.get());
    }

    /// Queues a request. `posted` must follow before anything else is called.
    #[inline]
    pub fn post(&mut self, wr: &SendWr, data: Data<'_>) -> Result<()> {
        self.sq.post(&self.qp, wr, data)
    }

    /// See [`SendQueue::try_post`].
    #[inline(always)]
    pub fn try_post(&mut self, wr: &SendWr, sge: Sge) -> bool {
        self.sq.try_post(&self.qp, wr, sge)
    }

    /// Marks the start of a batch of posts, for `take_back`.
    #[inline]
    pub fn mark(&self) -> u64 {
        self.sq.tail()
    }

    /// How many posted sends have not completed.
    pub fn outstanding_sends(&self) -> u64 {
        self.sq.tail() - self.sq.head()
    }

    pub fn take_back(&mut self, mark: u64) {
        self.sq.truncate(&self.qp, mark);
    }

    /// Returns how many requests there are since `mark`.
    #[inline]
    pub fn posted(&mut self, mark: u64) -> u32 {
        self.apply_state();
        (self.sq.tail() - mark) as u32
    }

    #[inline(always)]
    fn receive(
        &mut self,
        arrival: &Arrival<'_>,
        ring: RingId,
        now: Time,
        cx: &mut impl Context,
    ) -> Handled {
        let Headers { opcode, src_qp, .. } = *arrival.headers;
        if opcode.service == Service::Cnp {
            // A pacer's query. It comes here so as not to overtake the packets that wait for us.
            self.marks.answer(arrival, src_qp, cx);
            return Handled::Done;
        }
        if !opcode.service.is_reliable() && self.waits_for_program(arrival, now) {
            return Handled::Later;
        }
        self.qp.count_run(Counter::ShmRxPackets, arrival.packets());
        if let Err(counter) = self.admit(arrival) {
            self.explain_drop(arrival, counter);
            self.qp.count(counter);
        } else {
            let Self { qp, sq, inbound, .. } = self;
            if arrival.run.is_some() && (qp.kind, qp.attr.pkey) == (QpType::Rc, Pkey::DEFAULT) {
                self.peer_ring = ring;
            }
            match (qp.kind, &self.connection) {
                (QpType::Rc | QpType::XrcSend, Some(to)) if opcode.is_response() => {
                    self.requester.receive(qp, sq, to, arrival, now)
                }
                (QpType::Rc | QpType::XrcRecv, Some(to)) if !opcode.is_response() => {
                    self.responder.receive(qp, inbound, to, arrival, cx)
                }
                (QpType::Uc, _) => unreliable::receive_connected(qp, inbound, arrival),
                (QpType::Ud, _) => unreliable::receive_datagram(qp, inbound, arrival),
                // It is for the half that an XRC QP lacks.
                _ => qp.count(Counter::UnknownQpPackets),
            }
            self.apply_state();
        }
        match opcode.service {
            Service::Uc => self.marks.answer(arrival, Qpn::new(self.qp.attr.dest_qp_num), cx),
            Service::Ud => self.marks.answer(arrival, src_qp, cx),
            _ => {}
        }
        let completes = opcode.operation == Operation::Send || opcode.extra == Extra::Immediate;
        if completes || opcode.is_response() { Handled::Done } else { Handled::OneSided }
    }

    /// When a UC or UD message finds no receive and the program is far behind, it has merely not had
    /// the CPU. So the message waits a while for it.
    fn waits_for_program(&mut self, arrival: &Arrival<'_>, now: Time) -> bool {
        let (qp, opcode) = (&self.qp, arrival.headers.opcode);
        if qp.recv_cq.backlog() < BEHIND {
            self.starved_since = None;
            return false;
        }
        let takes_receive = match opcode.operation {
            Operation::Send => opcode.position.is_first(),
            _ => opcode.extra == Extra::Immediate,
        };
        takes_receive
            && !qp.has_receive()
            && !arrival.envelope.dst.is_multicast()
            && now - *self.starved_since.get_or_insert(now) < DESCHEDULED
    }

    #[cold]
    fn explain_drop(&self, arrival: &Arrival<'_>, counter: Counter) {
        let (number, Envelope { src, dst, .. }) = (self.qp.number, arrival.envelope);
        match (counter, &self.qp.peer) {
            (Counter::WrongSourcePackets, Some(peer)) => warning!(
                "QP {number:#x} drops a packet from {src} to {dst}, since it is connected from {} \
                 to {}; compare the GID indices at both ends",
                peer.src,
                peer.dst
            ),
            (Counter::PkeyViolations, _) => warning!(
                "QP {number:#x} drops a packet from {src}: {}",
                arrival.headers.pkey.why_not(&[self.qp.attr.pkey])
            ),
            // Correct programs cause these, as a connection starts or ends.
            _ => debug!(
                "QP {number:#x}, which is {:?} and in {:?}, drops a packet of {:?} from {src}",
                self.qp.kind,
                self.qp.state(),
                arrival.headers.opcode.service
            ),
        }
    }

    /// The checks whose failure drops a packet silently (IBTA 9.6.1).
    #[inline]
    fn admit(&mut self, arrival: &Arrival<'_>) -> Result<(), Counter> {
        let service = service_of(self.qp.kind);
        if !self.qp.state().receives() || arrival.headers.opcode.service != service {
            return Err(Counter::UnknownQpPackets);
        }
        if !arrival.headers.pkey.matches(self.qp.attr.pkey) {
            return Err(Counter::PkeyViolations);
        }
        if let Some(Connection { path: Path { envelope: ours, .. }, .. }) = &self.connection {
            if (arrival.envelope.src, arrival.envelope.dst) != (ours.dst, ours.src) {
                return Err(Counter::WrongSourcePackets);
            }
            if !std::mem::replace(&mut self.established, true) && self.qp.state() == QpState::Rtr {
                self.qp.raise(Event::CommunicationEstablished);
            }
        }
        Ok(())
    }

    /// Does what the QP's state demands of the queues.
    #[inline]
    fn apply_state(&mut self) {
        if self.qp.state() != QpState::Rts {
            self.apply_other_state();
        }
    }

    #[inline(never)]
    fn apply_other_state(&mut self) {
        let Self { qp, sq, .. } = self;
        // First, since it may overrun the CQ and so lead to the error state.
        if qp.state() == QpState::Sqe {
            sq.flush(qp);
        }
        match qp.state() {
            QpState::Sqd if self.requester.is_drained(sq) && self.sender.is_drained() => {
                qp.finish_drain();
            }
            QpState::Error => {
                self.requester = Requester::starting_at(self.requester.next_new_psn());
                sq.flush(qp);
                self.inbound.receive.flush(qp);
                qp.finish_flush();
            }
            _ => {}
        }
    }
}

impl Transport for RoceQp {
    #[inline]
    fn handle_packet(&mut self, packet: &Packet<'_>, now: Time, cx: &mut impl Context) -> Handled {
        with_arrival(packet, |arrival| self.receive(arrival, packet.ring, now, cx)).unwrap_or_else(
            || {
                self.qp.count(Counter::MalformedPackets);
                Handled::Done
            },
        )
    }

    #[inline(always)]
    fn handle_short(&mut self, mut short: Short<'_>, _: Time) -> Option<Handled> {
        let Self { qp, sq, inbound, .. } = self;
        let descriptor: RoceDescriptor = short.read()?;
        if (short.ring, descriptor.dest_qp) != (self.peer_ring, qp.number) || !is_working(qp) {
            return None;
        }
        if descriptor.opcode == requester::short::ACK {
            return self
                .requester
                .receive_short_ack(qp, sq, Psn::new(descriptor.psn))
                .map(|()| Handled::Done);
        }
        if !self.responder.owes_ack()
            && let Some(writer) = &self.writer
        {
            writer.prefetch();
        }
        self.responder.receive_short(qp, inbound, &descriptor, short.bytes)
    }

    #[inline(always)]
    fn transmit_short(&mut self, now: impl Clock) -> Option<Time> {
        let Self { qp, sq, inbound, writer: Some(writer), .. } = self else { return None };
        self.responder.transmit_short(qp, inbound, &**writer)?;
        if is_working(qp) { self.requester.transmit_short(qp, sq, &**writer, now) } else { None }
    }

    fn handle_timeout(&mut self, now: Time, cx: &mut impl Context) {
        if let Some(to) = &self.connection {
            self.requester.expire(&mut self.qp, &mut self.sq, to, now, cx);
            self.apply_state();
        }
    }

    /// Responses go first: with a NIC a send completes before the answer to it is received, and
    /// programs rely on that.
    #[inline]
    fn poll_transmit(&mut self, now: Time, cx: &mut impl Context) -> Transmit {
        let Self { qp, sq, inbound, responder, .. } = self;
        let outcome = match (qp.kind, &mut self.connection) {
            (kind @ (QpType::Rc | QpType::XrcSend), Some(to)) => {
                if kind == QpType::XrcSend {
                    self.requester.follow_srq(sq, to);
                }
                self.writer.take_if(|writer| writer.is_gone());
                if self.peer_ring != RingId::NONE && self.writer.is_none() {
                    self.writer = cx.short_writer(&to.path);
                }
                let responses = responder.transmit(qp, inbound, to, cx);
                let outcome = responses.max(self.requester.transmit(qp, sq, to, now, cx));
                let can_turn = kind == QpType::XrcSend && self.requester.next_srq(sq, to).is_some();
                if can_turn { Transmit::More } else { outcome }
            }
            (_, to) => {
                let answers = self.marks.transmit(cx);
                answers.max(self.sender.transmit(qp, sq, to.as_ref(), now, cx))
            }
        };
        responder.release_reports(qp, cx);
        self.apply_state();
        outcome
    }

    #[inline(always)]
    fn poll_timeout(&self) -> Time {
        self.requester.deadline()
    }

    fn fail(&mut self) {
        self.qp.release_reports();
        if self.qp.state() != QpState::Reset {
            self.qp.enter_error();
            self.apply_state();
        }
    }
}
