//! UC and UD (IBTA 9.8): a send completes when it has left, and what cannot be received is
//! dropped without a word to the sender.

use super::inbound::{Inbound, Refusal};
use super::outbound::{self, Failure, Segment, psn_count};
use super::{Arrival, Connection};
use crate::host::counters::Counter;
use crate::host::log::{debug, warning};
use crate::transport::Outlet;
use crate::verbs::{Completion, CompletionFlags, Qp, QpState, SendQueue, Status, Target};
use crate::wire::ip::Protocol;
use crate::wire::roce::{Psn, Qpn, Service};

/// In a request's Q_Key: use the QP's own instead (IBTA 10.2.5).
const OWN_QKEY: u32 = 1 << 31;

#[derive(Debug, Default)]
pub struct Sender {
    psn: Psn,
    /// How many packets of the oldest request have left.
    sent: u32,
}

impl Sender {
    pub fn starting_at(psn: Psn) -> Self {
        Self { psn, sent: 0 }
    }

    pub fn next_psn(&self) -> Psn {
        self.psn
    }

    pub fn is_drained(&self) -> bool {
        self.sent == 0
    }

    /// Sends up to `limit` packets; returns whether more are ready.
    pub fn transmit(
        &mut self,
        qp: &mut Qp,
        sq: &mut SendQueue,
        to: Option<&Connection>,
        mut limit: u32,
        out: &mut impl Outlet,
    ) -> bool {
        while sq.head() != sq.tail()
            && (qp.state() == QpState::Rts || (qp.state() == QpState::Sqd && self.sent > 0))
        {
            if limit == 0 {
                return true;
            }
            limit -= 1;
            let status = match self.step(qp, sq, to, out) {
                Ok(false) => continue,
                Ok(true) => Status::Success,
                Err(None) => return true,
                Err(Some(Failure { status, reason })) => {
                    qp.explain(sq.wqe(sq.head()).wr.wr_id, status, format_args!("{reason}"));
                    // Only the send queue stops (IBTA 10.3.1.6).
                    qp.attr.state = QpState::Sqe;
                    status
                }
            };
            self.sent = 0;
            sq.complete(qp, status);
        }
        false
    }

    /// Sends a packet; returns whether that ends the request. `Err(None)`: the link is full.
    fn step(
        &mut self,
        qp: &Qp,
        sq: &SendQueue,
        to: Option<&Connection>,
        out: &mut impl Outlet,
    ) -> Result<bool, Option<Failure>> {
        let (wqe, payload, mtu) = (sq.wqe(sq.head()), sq.payload(sq.head()), qp.attr.mtu());
        if self.sent == 0 {
            outbound::begin(qp, wqe, payload)?;
        }
        let total = psn_count(wqe, mtu);
        if total == 0 {
            return Ok(true);
        }
        let (segment, path) = match (wqe.wr.target, to) {
            (_, Some(to)) => {
                (Segment::new(Service::Uc, to, wqe, self.psn, self.sent * mtu, mtu), to.path)
            }
            (Target::Datagram { .. }, _) if total > 1 => {
                let reason =
                    format_args!("{} bytes; a datagram has at most the MTU, {mtu}", wqe.len);
                return Err(Some(Failure::new(Status::LocalLength, reason)));
            }
            (Target::Datagram { pd, .. }, _) if pd != qp.pd.id() => {
                let reason = "its AH is of another PD than the QP";
                return Err(Some(Failure::new(Status::LocalQpOperation, reason)));
            }
            (Target::Datagram { vector, qpn, qkey, .. }, _)
                if vector.protocol == Protocol::Roce =>
            {
                let to = Connection::new(&vector, qp.number, qpn);
                let mut segment = Segment::new(Service::Ud, &to, wqe, self.psn, 0, mtu);
                segment.headers.qkey = if qkey & OWN_QKEY == 0 { qkey } else { qp.attr.qkey };
                segment.headers.src_qp = Qpn::new(qp.number);
                (segment, to.path)
            }
            _ => {
                return Err(Some(Failure::new(Status::LocalQpOperation, "its AH has no RoCE GID")));
            }
        };
        segment.send(qp, &path, payload, out).map_err(Failure::of)?;
        (self.psn, self.sent) = (self.psn + 1, self.sent + 1);
        Ok(self.sent == total)
    }
}

/// A gap loses the rest of its message, and any first packet starts afresh (IBTA 9.8.2.2).
pub fn receive_connected(qp: &mut Qp, inbound: &mut Inbound, arrival: &Arrival<'_>) {
    let (psn, is_first) = (arrival.headers.psn, arrival.headers.opcode.position.is_first());
    let in_order = std::mem::replace(&mut inbound.expected, psn + 1) == psn;
    if !in_order {
        Counter::OutOfSequencePackets.increment();
    }
    if is_first || !in_order {
        inbound.abandon_message();
    }
    if (is_first || !inbound.is_between_messages())
        && let Err(refusal) = inbound.accept(qp, arrival)
    {
        inbound.abandon_message();
        refuse(qp, inbound, arrival, &refusal);
    }
}

pub fn receive_datagram(qp: &mut Qp, inbound: &mut Inbound, arrival: &Arrival<'_>) {
    let Arrival { envelope, headers, payload, len } = *arrival;
    if headers.qkey != qp.attr.qkey {
        Counter::QkeyViolations.increment();
        let (number, from, theirs, ours) = (qp.number, envelope.src, headers.qkey, qp.attr.qkey);
        return warning!(
            "QP {number:#x} drops a datagram from {from}: its Q_Key is {theirs:#x}, ours {ours:#x}"
        );
    }
    let grh = envelope.grh(len);
    // The payload goes first, since its length check covers both.
    let placed = inbound
        .claim_receive(qp)
        .and_then(|()| inbound.fill_receive(qp, grh.len() as u32, payload))
        .and_then(|()| inbound.fill_receive(qp, 0, grh[..].into()));
    if let Err(refusal) = placed {
        return refuse(qp, inbound, arrival, &refusal);
    }
    let completion = Completion {
        byte_len: (grh.len() + payload.len()) as u32,
        src_qp: headers.src_qp.get(),
        flags: CompletionFlags::GRH,
        // Mellanox NICs give the packet's type here on RoCE, and UCX relies on it.
        sl: if envelope.src.is_ipv4() { 2 } else { 1 },
        ..Completion::default()
    };
    inbound.complete(qp, headers, completion);
}

/// Only a fault of our own receive harms the QP.
#[cold]
fn refuse(qp: &mut Qp, inbound: &mut Inbound, arrival: &Arrival<'_>, refusal: &Refusal) {
    let (number, from) = (qp.number, arrival.envelope.src);
    match refusal {
        Refusal::NoReceive => {
            Counter::NoReceiveDrops.increment();
            debug!("QP {number:#x} drops a message from {from}: no receive is posted");
        }
        Refusal::Error(violation) if violation.status.is_some() => {
            inbound.fail(qp, from, violation)
        }
        Refusal::Error(violation) => {
            Counter::RefusedRequests.increment();
            warning!("QP {number:#x} drops a message from {from}: {}", violation.reason);
        }
    }
}
