//! RoCEv2 queue pairs: the RC, UC and UD services of InfiniBand (IBTA chapter 9).

#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod inbound;
mod outbound;
mod requester;
mod responder;
mod retry;
#[cfg(test)]
mod tests;
mod unreliable;

pub use retry::Loss;

use super::{Outlet, Path};
use crate::host::Result;
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::host::log::{debug, warning};
use crate::memory::Source;
use crate::verbs::{
    AddressVector, AttrMask, Data, Event, Operation, Qp, QpAttr, QpState, QpType, SendQueue, SendWr,
};
use crate::wire::ip::{Envelope, Protocol};
use crate::wire::roce::{self, Headers, Psn, Qpn, Service};
use inbound::Inbound;
use requester::Requester;
use responder::Responder;
use unreliable::Sender;

/// What a QP may send in one call.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    /// How many more request packets may leave.
    pub packets: u32,
    /// An ACK is requested at least once in this many.
    pub ack_every: u32,
    /// Whether the link never loses a packet, so that resending early is of no use.
    pub lossless: bool,
}

/// A parsed packet.
#[derive(Clone, Copy, Debug)]
pub struct Arrival<'a> {
    pub envelope: &'a Envelope,
    pub headers: &'a Headers,
    pub payload: Source<'a>,
    /// From the BTH to the end of the ICRC.
    pub len: usize,
}

/// The peer of a connected QP.
#[derive(Clone, Copy, Debug)]
struct Connection {
    path: Path,
    dest_qp: Qpn,
}

impl Connection {
    fn new(vector: &AddressVector, local: u32, remote: u32) -> Self {
        let dest_qp = Qpn::new(remote);
        let envelope = Envelope {
            protocol: Protocol::Roce,
            src: vector.src,
            dst: vector.dst,
            src_port: roce::source_port(vector.flow_label, Qpn::new(local), dest_qp),
            traffic_class: vector.traffic_class,
            hop_limit: vector.hop_limit,
        };
        Self { path: Path { envelope, slot: dest_qp.slot() }, dest_qp }
    }
}

/// A queue pair with its protocol state.
pub struct RoceQp {
    pub qp: Qp,
    sq: SendQueue,
    connection: Option<Connection>,
    inbound: Inbound,
    /// RC only.
    requester: Requester,
    responder: Responder,
    /// UC and UD only.
    sender: Sender,
    /// Whether a packet has arrived since RTR.
    established: bool,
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
            established: false,
        })
    }

    /// Where a connected QP's packets go, from RTR on.
    #[inline]
    pub fn path(&self) -> Option<&Path> {
        self.connection.as_ref().map(|connection| &connection.path)
    }

    /// Carries out what [`Qp::plan`] returned for `mask`.
    pub fn modify(&mut self, plan: (QpAttr, Option<AddressVector>), mask: AttrMask) {
        self.qp.apply(plan);
        let Qp { number, attr, peer, .. } = self.qp;
        self.connection = peer.map(|vector| Connection::new(&vector, number, attr.dest_qp_num));
        if attr.state == QpState::Reset {
            self.sq.clear();
            (self.inbound, self.requester, self.responder, self.sender, self.established) =
                Default::default();
        }
        if mask.contains(AttrMask::RQ_PSN) {
            self.inbound.expected = Psn::new(attr.rq_psn);
        }
        if mask.contains(AttrMask::SQ_PSN) {
            self.requester = Requester::starting_at(Psn::new(attr.sq_psn));
            self.sender = Sender::starting_at(Psn::new(attr.sq_psn));
        }
        self.settle();
    }

    /// Brings the PSNs in the attributes up to date, for a query.
    pub fn refresh_attr(&mut self) {
        let is_rc = self.qp.kind == QpType::Rc;
        let next = if is_rc { self.requester.next_new_psn() } else { self.sender.next_psn() };
        (self.qp.attr.sq_psn, self.qp.attr.rq_psn) = (next.get(), self.inbound.expected.get());
    }

    /// Queues a request. `posted` must follow before anything else is called.
    #[inline]
    pub fn post(&mut self, wr: &SendWr, data: Data<'_>) -> Result<()> {
        self.sq.post(&self.qp, wr, data)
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
        self.sq.truncate(mark);
    }

    #[inline]
    pub fn posted(&mut self) {
        self.settle();
    }

    /// What was posted is about to leave, and an ACK that waits for an answer should join it.
    #[inline]
    pub fn answer_at(&mut self, now: Time) {
        self.responder.ack.answered(now);
    }

    /// Whether there is certainly nothing to send.
    #[inline]
    pub fn is_quiet(&self, now: Time) -> bool {
        self.sq.head() == self.sq.tail() && !self.responder.has_due(now)
    }

    /// Whether responses should be sent before requests.
    ///
    /// With a NIC, a send completes before the answer to it is received, and programs rely on
    /// that. A plain write completes nothing at the peer. It goes first, so that a peer that polls
    /// for its ACK, and will then watch its memory, has the data by then.
    #[inline]
    pub fn responses_lead(&self) -> bool {
        let Self { sq, .. } = self;
        sq.head() == sq.tail()
            || !matches!(
                sq.wqe(sq.tail() - 1).wr.operation,
                Operation::Write { immediate: None, .. }
            )
    }

    /// Sends requests, as far as the window and the link allow. Returns whether more are ready.
    #[inline]
    pub fn send_requests(&mut self, now: Time, window: Window, out: &mut impl Outlet) -> bool {
        let Self { qp, sq, connection, .. } = self;
        if sq.head() == sq.tail() {
            return false;
        }
        let more = match (qp.kind, connection) {
            (QpType::Rc, Some(to)) => self.requester.transmit(qp, sq, to, now, window, out),
            (_, to) => self.sender.transmit(qp, sq, to.as_ref(), window.packets, out),
        };
        self.settle();
        more
    }

    /// Sends the responses that are due. Returns whether the link held some back.
    #[inline]
    pub fn send_responses(&mut self, now: Time, out: &mut impl Outlet) -> bool {
        let Some(to) = &self.connection else { return false };
        if !self.responder.has_due(now) {
            return false;
        }
        let blocked = self.responder.transmit(&mut self.qp, &self.inbound, to, now, out).is_err();
        self.settle();
        blocked
    }

    /// Makes an ACK that is owed due at once, because the QP is about to stop.
    pub fn hurry_ack(&mut self) {
        if self.responder.ack.deadline() != Time::NEVER {
            self.responder.ack.owe_now();
        }
    }

    #[inline]
    pub fn receive(&mut self, arrival: &Arrival<'_>, now: Time, out: &mut impl Outlet) {
        if let Err(counter) = self.admit(arrival) {
            self.explain_drop(arrival, counter);
            return counter.increment();
        }
        let Self { qp, sq, inbound, .. } = self;
        match (qp.kind, &self.connection) {
            (QpType::Rc, Some(to)) if arrival.headers.opcode.is_response() => {
                self.requester.receive(qp, sq, to, arrival, now);
            }
            (QpType::Rc, Some(to)) => self.responder.receive(qp, inbound, to, arrival, now, out),
            (QpType::Uc, _) => unreliable::receive_connected(qp, inbound, arrival),
            _ => unreliable::receive_datagram(qp, inbound, arrival),
        }
        self.settle();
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
                "QP {number:#x} drops a packet from {src}: its P_Key is {:#x}, ours {:#x}",
                arrival.headers.pkey,
                roce::DEFAULT_PKEY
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
        let service = match self.qp.kind {
            QpType::Rc => Service::Rc,
            QpType::Uc => Service::Uc,
            _ => Service::Ud,
        };
        if !self.qp.state().receives() || arrival.headers.opcode.service != service {
            return Err(Counter::UnknownQpPackets);
        }
        // The top bit tells full from limited membership, and our key has it.
        if arrival.headers.pkey | 0x8000 != roce::DEFAULT_PKEY {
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

    /// Handles the requester's timer if it has run out.
    pub fn expire(&mut self, now: Time) {
        if let Some(to) = &self.connection {
            self.requester.expire(&mut self.qp, &mut self.sq, to, now);
            self.settle();
        }
    }

    /// When `expire` and `send_responses` should next be called.
    #[inline]
    pub fn deadline(&self) -> Time {
        self.requester.deadline().min(self.responder.ack.deadline())
    }

    /// How many packets count against the budget for the peer.
    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.requester.in_flight()
    }

    /// Whether a loss was found since the last call.
    #[inline]
    pub fn take_loss(&mut self) -> Option<Loss> {
        self.requester.take_loss()
    }

    /// Does what the QP's state demands of the queues.
    #[inline]
    fn settle(&mut self) {
        if self.qp.state() != QpState::Rts {
            self.settle_slowly();
        }
    }

    fn settle_slowly(&mut self) {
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
                self.inbound.flush(qp);
                qp.finish_flush();
            }
            _ => {}
        }
    }
}
