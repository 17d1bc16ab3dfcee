//! What a response, or the lack of one, means for the outstanding requests.

use super::{Position, Requester, awaits_response};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::host::log::warning;
use crate::memory::Source;
use crate::transport::retry::Expiry;
use crate::transport::roce::outbound::{packet_count, psn_count};
use crate::transport::roce::{Arrival, Connection, timeouts};
use crate::transport::{Context, Form, Process};
use crate::verbs::exec::WrError;
use crate::verbs::{AccessError, Operation, Qp, QpState, SendQueue, SendWqe, Status};
use crate::wire::roce::{self, Nak, Psn, Syndrome};

const RNR_RETRY_FOREVER: u8 = 7;

impl Requester {
    pub fn receive(
        &mut self,
        qp: &mut Qp,
        sq: &mut SendQueue,
        to: &Connection,
        arrival: &Arrival<'_>,
        now: Time,
    ) {
        let (psn, syndrome) = (arrival.headers.psn, arrival.headers.syndrome);
        if psn.since(self.unacked) + arrival.packets() > self.next_new.since(self.unacked) {
            return; // a duplicate, or for a packet never sent
        }
        self.is_short = false;
        let is_ack = arrival.headers.opcode.operation == roce::Operation::Ack;
        let through = if is_ack && syndrome == Syndrome::Ack { psn + 1 } else { psn };
        if !self.acknowledge(qp, sq, through, now) {
            // It passes over a response that is missing: an implied NAK (IBTA 9.7.5.2.5).
            if !std::mem::replace(&mut self.gap_handled, true) {
                self.go_back_for_gap(sq, now);
            }
            return;
        }
        if qp.state() == QpState::Error {
            return;
        }
        let (peer, peer_qp) = (to.path.envelope.dst, to.dest_qp.get());
        let refused = |status, what| {
            let reason = format_args!("QP {peer_qp:#x} at {peer} {what}; its own log says more");
            Err(WrError::new(status, reason))
        };
        let outcome = match syndrome {
            _ if !is_ack => self.take_response(qp, sq, arrival, now),
            Syndrome::Ack => Ok(()),
            Syndrome::Rnr(code) => self.wait_for_receiver(qp, sq, to, code, now),
            Syndrome::Nak(Nak::Sequence) => return self.go_back_for_gap(sq, now),
            Syndrome::Nak(Nak::InvalidRequest) => refused(
                Status::RemoteInvalidRequest,
                format_args!(
                    "found it invalid: check the length of its receive, its qp_access_flags, an \
                     atomic's alignment, and that its path MTU is {}",
                    qp.attr.mtu()
                ),
            ),
            Syndrome::Nak(Nak::RemoteAccess) => refused(
                Status::RemoteAccess,
                format_args!("refused the rkey, the range or the rights"),
            ),
            Syndrome::Nak(Nak::InvalidRdRequest) => refused(
                Status::RemoteInvalidRdRequest,
                format_args!("has no SRQ {:#x} in its XRC domain", to.srq.get()),
            ),
            Syndrome::Nak(Nak::RemoteOperation) => {
                refused(Status::RemoteOperation, format_args!("could not use its posted receive"))
            }
        };
        if let Err(failure) = outcome {
            fail(qp, sq, &failure);
        }
    }

    /// Places a read or atomic response that has the oldest unacknowledged PSN.
    fn take_response(
        &mut self,
        qp: &mut Qp,
        sq: &mut SendQueue,
        arrival: &Arrival<'_>,
        now: Time,
    ) -> Result<(), WrError> {
        if let depth @ 1.. = arrival.headers.word as u8 {
            qp.on_peer_depth(depth);
        }
        let (wqe, mtu) = (sq.wqe(sq.head()), qp.attr.mtu());
        let offset = self.unacked.since(self.head_psn) * mtu;
        let (original, count) = (arrival.headers.operand.to_ne_bytes(), arrival.packets());
        let (data, expected) = match (wqe.wr.operation, arrival.headers.opcode.operation) {
            (Operation::Read { .. }, roce::Operation::ReadResponse) => {
                (arrival.payload, (count * mtu).min(wqe.len - offset))
            }
            (
                Operation::AtomicWrite { .. } | Operation::Flush { .. },
                roce::Operation::ReadResponse,
            ) => (arrival.payload, 0),
            (
                Operation::CompareSwap { .. } | Operation::FetchAdd { .. },
                roce::Operation::AtomicAck,
            ) => (Source::from(&original[..]).into(), 8),
            (_, other) => {
                return Err(WrError::new(
                    Status::BadResponse,
                    format_args!("the answer is a {other:?}"),
                ));
            }
        };
        if data.len() != expected as usize || count != packet_count(expected, mtu) {
            let len = data.len();
            let reason = format_args!(
                "a response has {len} bytes instead of {expected}; our path MTU is {mtu}, is the peer's?"
            );
            return Err(WrError::new(Status::BadResponse, reason));
        }
        match sq.payload(sq.head()).write(&qp.pd, offset, data) {
            Err(AccessError::Recalled) => {
                self.gap_handled = true;
                self.go_back(sq);
                return Ok(());
            }
            stored => stored?,
        }
        self.advance(wqe, mtu, count, now);
        self.acknowledge(qp, sq, self.unacked, now);
        Ok(())
    }

    /// Takes everything before `through` as delivered and completes what that finishes. Returns
    /// false if it had to stop at a request that awaits its own response.
    #[inline]
    pub(super) fn acknowledge(
        &mut self,
        qp: &mut Qp,
        sq: &mut SendQueue,
        through: Psn,
        now: Time,
    ) -> bool {
        while qp.state() != QpState::Error {
            if let Some((_, failure)) = self.doomed.take_if(|(number, _)| *number == sq.head()) {
                fail(qp, sq, &failure);
            } else if sq.head() < self.begun {
                let wqe = sq.wqe(sq.head());
                let end = self.head_psn + psn_count(wqe, qp.attr.mtu());
                let step = through.since(self.unacked).min(end.since(self.unacked));
                if step > 0 && !awaits_response(wqe) {
                    self.advance(wqe, qp.attr.mtu(), step, now);
                }
                if self.unacked == end {
                    self.head_psn = end;
                    sq.complete(qp, Status::Success);
                    continue;
                }
            }
            break;
        }
        // Packets sent before we went back may have arrived after all.
        if self.cursor < sq.head() || self.next.precedes(self.unacked) {
            self.go_back(sq);
        }

        self.unacked == through
    }

    /// The next `count` PSNs, which are of `wqe`, have been answered.
    #[inline]
    fn advance(&mut self, wqe: &SendWqe, mtu: u32, count: u32, now: Time) {
        let cost = self.cost(wqe, mtu, self.unacked.since(self.head_psn), count);
        self.unacked = self.unacked + count;
        // The cost has changed since they left if the peer's best form has.
        self.in_flight =
            if self.unacked == self.next { 0 } else { self.in_flight.saturating_sub(cost) };
        if self.awaited.front().is_some_and(|&end| !self.unacked.precedes(end)) {
            self.awaited.pop_front();
        }
        if let Some((_, sent_at)) = self.timed.take_if(|(psn, _)| psn.precedes(self.unacked)) {
            if self.is_ambiguous {
                self.timer.guess(now - sent_at)
            } else {
                self.timer.measure(now - sent_at)
            }
        }
        (self.gap_handled, self.rnr_naks, self.rnr_until) = (false, 0, None);
        self.probes.clear();
        // The window would hear of this only with the next long request, when it is no longer news.
        if cost == 0 { self.timer.stop() } else { self.timer.progress() }
    }

    fn go_back(&mut self, sq: &SendQueue) {
        (self.next, self.cursor, self.cursor_psn) = (self.unacked, sq.head(), self.head_psn);
        (self.in_flight, self.timed) = (0, None);
        self.awaited.clear();
        self.probes.clear();
    }

    fn go_back_for_gap(&mut self, sq: &SendQueue, now: Time) {
        // A ring is never congested. Most likely a descriptor was declined.
        if self.form == Form::Packet {
            self.timer.on_loss();
            self.window.as_ref().inspect(|window| window.on_loss(&self.timer, now));
        }
        self.go_back(sq);
    }

    fn wait_for_receiver(
        &mut self,
        qp: &Qp,
        sq: &SendQueue,
        to: &Connection,
        code: u8,
        now: Time,
    ) -> Result<(), WrError> {
        qp.count(Counter::RnrNaksReceived);
        if self.rnr_until.is_some() {
            return Ok(());
        }
        self.go_back(sq);
        self.timer.progress();
        (self.rnr_naks, self.rnr_until) =
            (self.rnr_naks.saturating_add(1), Some(now + timeouts::rnr_wait(code)));
        let (peer, peer_qp, tries) = (to.path.envelope.dst, to.dest_qp.get(), qp.attr.rnr_retry);
        if tries == RNR_RETRY_FOREVER || self.rnr_naks <= tries {
            if code == 0 && !std::mem::replace(&mut self.has_explained_rnr_wait, true) {
                warning!(
                    "QP {:#x}: wr_id {:#x} waits 655 ms for each retry, since QP {peer_qp:#x} at {peer} \
                     has no receive posted and a min_rnr_timer of 0, the longest; post receives \
                     sooner, or set IBV_QP_MIN_RNR_TIMER there",
                    qp.number,
                    sq.wqe(sq.head()).wr.wr_id
                );
            }
            return Ok(());
        }
        let reason =
            format_args!("QP {peer_qp:#x} at {peer} has no receive posted; rnr_retry is {tries}");
        Err(WrError::new(Status::RnrRetryExceeded, reason))
    }

    /// Silence proves no loss, so a time-out does not go back. It sends the oldest and the newest
    /// packet again, and the responder's NAK tells whether more are missing.
    pub fn expire(
        &mut self,
        qp: &mut Qp,
        sq: &mut SendQueue,
        to: &Connection,
        now: Time,
        cx: &impl Context,
    ) {
        self.rnr_until.take_if(|until| *until <= now);
        self.is_short &= now < self.timer.deadline();
        let process = (to.path.envelope.dst, to.path.slot.map(Process::InSlot));
        match self.timer.expire(now, timeouts::limit(&qp.attr), process, cx) {
            None => {}
            Some(Expiry::Resend) => {
                qp.count(Counter::Timeouts);
                let oldest =
                    Position { request: sq.head(), first: self.head_psn, psn: self.unacked };
                let newest = Some(self.newest).filter(|newest| oldest.psn.precedes(newest.psn));
                if self.next != self.unacked {
                    self.probes = newest.into_iter().chain([oldest]).collect();
                }
                (self.is_ambiguous, self.gap_handled) = (true, false);
            }
            Some(Expiry::GiveUp { after }) => {
                let (peer, peer_qp) = (to.path.envelope.dst, to.dest_qp.get());
                let reason = format_args!(
                    "QP {peer_qp:#x} at {peer} did not answer PSN {:#x} for {after:.0?}; is it alive, \
                     in RTR or RTS, connected to us and expecting that PSN?",
                    self.unacked.get()
                );
                fail(qp, sq, &WrError::new(Status::RetryExceeded, reason));
            }
        }
    }
}

/// Ends the oldest request with an error, which takes the QP to the error state.
#[cold]
fn fail(qp: &mut Qp, sq: &mut SendQueue, failure: &WrError) {
    qp.announce_error(sq.wqe(sq.head()).wr.wr_id, failure);
    qp.enter_error();
    sq.complete(qp, failure.status);
}
