//! UC and UD (IBTA 9.8): a send completes when its link has it, and what cannot be received is
//! dropped without a word to the sender.

use super::descriptor;
use super::inbound::{self, Inbound, Refusal};
use super::outbound::{Segment, psn_count};
use super::{Arrival, Connection};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::host::log::{debug, warning};
use crate::memory::Source;
use crate::transport::NotSent;
use crate::transport::pacer::Verdict;
use crate::transport::{Context, Form, Path, Peer, TURN, Transmit, packet_cost};
use crate::verbs::exec::{self, Delivery, WrError};
use crate::verbs::{Qp, QpState, SendQueue, Status, Target};
use crate::wire::local::MAX_DATA;
use crate::wire::roce::{self, Headers, Opcode, Operation, Psn, Qpn, Service};
use std::sync::Arc;

/// In a request's Q_Key: use the QP's own instead (IBTA 10.2.5).
const OWN_QKEY: u32 = 1 << 31;

#[derive(Default)]
pub struct Sender {
    psn: Psn,
    /// How many packets of the oldest request have left.
    sent: u32,
    /// Where the last packet went.
    peer: Option<Arc<Peer>>,
}

impl Sender {
    pub fn starting_at(psn: Psn) -> Self {
        Self { psn, sent: 0, peer: None }
    }

    pub fn next_psn(&self) -> Psn {
        self.psn
    }

    pub fn is_drained(&self) -> bool {
        self.sent == 0
    }

    #[inline(never)]
    pub fn transmit(
        &mut self,
        qp: &mut Qp,
        sq: &mut SendQueue,
        to: Option<&Connection>,
        now: Time,
        cx: &mut impl Context,
    ) -> Transmit {
        let mut turn = 0..TURN;
        while sq.head() != sq.tail()
            && (qp.state() == QpState::Rts || (qp.state() == QpState::Sqd && self.sent > 0))
        {
            if turn.next().is_none() {
                return Transmit::More;
            }
            let status = match self.step(qp, sq, to, now, cx) {
                Ok(false) => continue,
                Ok(true) => Status::Success,
                Err(NotSent::Blocked) => return Transmit::Blocked,
                Err(NotSent::Failed(error)) => {
                    // Only the send queue stops (IBTA 10.3.1.6).
                    qp.attr.state = QpState::Sqe;
                    qp.announce_error(sq.wqe(sq.head()).wr.wr_id, &error);
                    error.status
                }
            };
            self.sent = 0;
            sq.complete(qp, status);
        }
        Transmit::Done
    }

    /// Sends a packet; returns whether that ends the request.
    fn step(
        &mut self,
        qp: &mut Qp,
        sq: &SendQueue,
        to: Option<&Connection>,
        now: Time,
        cx: &mut impl Context,
    ) -> Result<bool, NotSent<WrError>> {
        let (wqe, payload, mtu) = (sq.wqe(sq.head()), sq.payload(sq.head()), qp.attr.mtu());
        let mut is_lost = false;
        if self.sent == 0 {
            is_lost = qp.meet_fault(sq.head()).map_err(NotSent::Failed)?;
            exec::begin_request(qp, wqe, payload, mtu).map_err(NotSent::Failed)?;
        }
        let total = psn_count(wqe, mtu);
        if total == 0 {
            return Ok(true);
        }
        let (mut segment, path) = match (wqe.wr.target, to) {
            (_, Some(to)) => {
                let form = cx.best_form(&to.path).min(Form::Descriptor);
                let span = if form == Form::Packet { mtu } else { MAX_DATA };
                (Segment::new(to, wqe, self.psn, self.sent * mtu, span).in_form(form), to.path)
            }
            (Target::Datagram { .. }, _) if total > 1 => {
                let reason =
                    format_args!("{} bytes; a datagram has at most the MTU, {mtu}", wqe.len);
                return Err(NotSent::Failed(WrError::new(Status::LocalLength, reason)));
            }
            (Target::Datagram { pd, .. }, _) if pd != qp.pd.id() => {
                let reason = "its AH is of another PD than the QP";
                return Err(NotSent::Failed(WrError::new(Status::LocalQpOperation, reason)));
            }
            (Target::Datagram { vector, qpn, qkey, .. }, _) => {
                let to = Connection::new(qp, &vector, qpn);
                let mut segment = Segment::new(&to, wqe, self.psn, 0, mtu);
                segment.headers.qkey = if qkey & OWN_QKEY == 0 { qkey } else { qp.attr.qkey };
                segment.headers.src_qp = Qpn::new(qp.number);
                segment.headers.addressing = vector.addressing;
                (segment.in_form(cx.best_form(&to.path).min(Form::Descriptor)), to.path)
            }
            _ => {
                return Err(NotSent::Failed(WrError::new(
                    Status::LocalQpOperation,
                    "its AH has no RoCE GID",
                )));
            }
        };
        if is_lost {
            // Without its first packet the others would come to nothing.
            qp.count(Counter::InjectedDrops);
            self.psn = self.psn + total;
            return Ok(true);
        }
        let peer =
            self.peer.take().filter(|peer| peer.is_at(&path)).unwrap_or_else(|| cx.peer(&path));
        let count = segment.packets(mtu);
        let (pacer, cost) = (&self.peer.insert(peer).pacer, count * packet_cost(wqe.len.min(mtu)));
        let verdict = pacer.lock().admit(qp.number, cost, now);
        if verdict == Verdict::Wait {
            return Err(NotSent::Blocked);
        }
        if verdict == Verdict::Query {
            let query = notification(segment.headers.dest_qp, self.psn);
            segment = Segment::empty(Headers { src_qp: Qpn::new(qp.number), ..query });
        }
        segment.headers.set_marked(verdict != Verdict::Send);
        segment.send_after(qp, &path, payload, cx, || {
            pacer.lock().sent((qp.number, self.psn), cost, verdict, now)
        })?;
        if verdict == Verdict::Query {
            return Err(NotSent::Blocked);
        }
        (self.psn, self.sent) = (self.psn + count, self.sent + count);
        Ok(self.sent == total)
    }
}

fn notification(dest_qp: Qpn, psn: Psn) -> Headers {
    Headers::new(Opcode::only(Service::Cnp, Operation::Notification), dest_qp, psn)
}

/// The marks that have arrived and whose answers have not left. See [`crate::transport::pacer`].
#[derive(Default)]
pub struct MarkAnswers(Vec<(Path, Qpn, Psn)>);

impl MarkAnswers {
    const MAX: usize = 256;

    /// Tells a sender how far we have read, if it asks.
    #[inline]
    pub fn answer(&mut self, arrival: &Arrival<'_>, sender: Qpn, cx: &mut impl Context) {
        if arrival.headers.is_marked() && sender.slot().is_some() {
            let path = Path { envelope: arrival.envelope.answer(), slot: sender.slot() };
            let answer = (path, sender, arrival.headers.psn);
            if !Self::send(answer, cx) && self.0.len() < Self::MAX {
                self.0.push(answer);
            }
        }
    }

    #[inline(never)]
    pub fn transmit(&mut self, cx: &mut impl Context) -> Transmit {
        self.0.retain(|&answer| !Self::send(answer, cx));
        if self.0.is_empty() { Transmit::Done } else { Transmit::Blocked }
    }

    fn send((path, sender, psn): (Path, Qpn, Psn), cx: &mut impl Context) -> bool {
        let headers = notification(sender, psn);
        cx.send_bytes(&path, headers.emit(0, &mut [0; roce::MAX_HEADERS_LEN]), Source::EMPTY)
            .is_ok()
    }
}

/// A gap loses the rest of its message, and any first packet starts afresh (IBTA 9.8.2.2).
pub fn receive_connected(qp: &mut Qp, inbound: &mut Inbound, arrival: &Arrival<'_>) {
    let (psn, is_first) = (arrival.headers.psn, arrival.headers.opcode.position.is_first());
    let in_order = std::mem::replace(&mut inbound.expected, psn + arrival.packets()) == psn;
    if !in_order {
        qp.count(Counter::OutOfSequencePackets);
    }
    if is_first || !in_order {
        inbound.abandon_message();
    }
    if (is_first || !inbound.is_between_messages())
        && let Err(refusal) = inbound.accept(qp, arrival)
    {
        if arrival.packets() > 1 {
            // Nothing is sent again, so its packets get as far as they can now.
            inbound.expected = psn;
            return descriptor::for_each_packet(arrival, |packet| {
                if qp.state().receives() {
                    receive_connected(qp, inbound, packet);
                }
            });
        }
        inbound.abandon_message();
        refuse(qp, inbound, arrival, &refusal);
    }
}

pub fn receive_datagram(qp: &mut Qp, inbound: &mut Inbound, arrival: &Arrival<'_>) {
    let Arrival { envelope, headers, payload, .. } = *arrival;
    if qp.blocks_own_multicast
        && envelope.dst.is_multicast()
        && headers.src_qp.get() == qp.number
        && qp.pd.adapter().snapshot().interface.addresses.contains(&envelope.src)
    {
        return;
    }
    if headers.qkey != qp.attr.qkey {
        qp.count(Counter::QkeyViolations);
        let (number, from, theirs, ours) = (qp.number, envelope.src, headers.qkey, qp.attr.qkey);
        return warning!(
            "QP {number:#x} drops a datagram from {from}: its Q_Key is {theirs:#x}, ours {ours:#x}"
        );
    }
    let (len, receive) = (headers.packet_len(payload.len()), &mut inbound.receive);
    let (grh, sender) = qp.pd.adapter().describe_datagram(envelope, headers.addressing, len);
    let total = (grh.len() + payload.len()) as u32;
    let placed = (receive.store(qp, grh.len() as u32, payload, total.into()))
        .and_then(|()| receive.store(qp, 0, Source::from(&grh[..]).into(), total.into()));
    if let Err(error) = placed {
        return refuse(qp, inbound, arrival, &error.into());
    }
    qp.count_message(payload.len() as u32);
    let delivery = inbound::delivery(headers, total, headers.src_qp.get());
    receive.complete(qp, Delivery { sender, ..delivery });
}

/// Only a fault of our own receive harms the QP.
#[cold]
fn refuse(qp: &mut Qp, inbound: &mut Inbound, arrival: &Arrival<'_>, refusal: &Refusal) {
    let (number, from) = (qp.number, arrival.envelope.src);
    match refusal {
        Refusal::NoReceive => {
            qp.count(Counter::NoReceiveDrops);
            debug!("QP {number:#x} drops a message from {from}: no receive is posted");
        }
        Refusal::Error(violation) if violation.status.is_some() => {
            inbound.fail(qp, from, violation)
        }
        Refusal::Error(violation) => {
            violation.count(qp, from);
            warning!("QP {number:#x} drops a message from {from}: {}", violation.reason);
        }
    }
}
