//! A receive QP as it executes the requests for one SRQ: an RC responder that takes its attributes and
//! its PSN from the shared table, and gives back what has changed.

use crate::host::Result;
use crate::host::clock::Time;
use crate::transport::roce::{Arrival, RoceQp};
use crate::transport::{Context, Handled, RingId, Transmit, Transport};
use crate::verbs::xrc::{Entry, Progress, ReceiveQp};
use crate::verbs::{AttrMask, Event, Notify, Qp, QpAttr, QpState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub struct SrqResponder {
    roce: RoceQp,
    /// As the table had it when we last looked or wrote.
    known: Progress,
    /// A bit for each event that the QP has raised and the table has yet to get.
    raised: Arc<AtomicU32>,
    /// We have taken the QP to the error state, and not yet said that its last receive has ended.
    owes_last_event: bool,
    /// It has had a request since it last sent all that it had to.
    may_owe_answer: bool,
}

fn bit_of(event: Event) -> u32 {
    1 << event as u32
}

impl SrqResponder {
    pub fn new(
        entry: Entry<'_>,
        (qp, known): (ReceiveQp, Progress),
        make_qp: impl FnOnce(Notify) -> Result<Qp>,
    ) -> Result<Self> {
        let raised = Arc::<AtomicU32>::default();
        let bits = raised.clone();
        let notify = Box::new(move |event| _ = bits.fetch_or(bit_of(event), Relaxed));
        let roce = RoceQp::new(make_qp(notify)?)?;
        let mut new = Self { roce, known, raised, owes_last_event: false, may_owe_answer: false };
        new.take_attributes(qp);
        new.roce.responder.catch_up(&mut new.roce.inbound, known.psn, entry.msn());
        Ok(new)
    }

    pub fn qp(&self) -> &Qp {
        &self.roce.qp
    }

    /// If so it must stay, though its connection has ended.
    pub fn owes_nak(&self) -> bool {
        self.may_owe_answer && self.qp().has_failed()
    }

    fn take_attributes(&mut self, ReceiveQp { attr, peer, .. }: ReceiveQp) {
        // It has no send queue to drain.
        let state = if attr.state == QpState::Rtr { QpState::Rtr } else { QpState::Rts };
        self.roce.modify((QpAttr { state, ..attr }, peer), AttrMask::empty());
    }

    /// Takes in what others have done. After false its connection has ended, and so has it.
    pub fn follow(&mut self, entry: Entry<'_>) -> bool {
        let mut now = entry.progress();
        if (now.version, now.epoch) != (self.known.version, self.known.epoch) {
            let qp;
            (qp, now) = entry.load();
            if now.epoch == self.known.epoch && !self.qp().has_failed() {
                self.take_attributes(qp);
            }
        }
        if now.epoch != self.known.epoch || !now.state.receives() || entry.users().is_empty() {
            return false;
        }
        if now.psn != self.known.psn {
            self.roce.responder.catch_up(&mut self.roce.inbound, now.psn, entry.msn());
        }
        (self.known, self.roce.established) = (now, now.is_established);
        true
    }

    /// `follow` must come just before.
    pub fn receive(
        &mut self,
        entry: Entry<'_>,
        arrival: &Arrival<'_>,
        now: Time,
        cx: &mut impl Context,
    ) -> Handled {
        let handled = self.roce.receive(arrival, RingId::NONE, now, cx);
        self.may_owe_answer = true;
        let (known, psn) = (&mut self.known, self.roce.inbound.expected);
        if self.roce.established && !known.is_established {
            entry.establish(known.epoch);
        }
        if std::mem::replace(&mut known.psn, psn) != psn {
            entry.advance(known.epoch, psn, self.roce.responder.msn);
        }
        self.share_failure(entry);
        handled
    }

    pub fn transmit(&mut self, entry: Entry<'_>, cx: &mut impl Context) -> Transmit {
        let RoceQp { qp, inbound, responder, connection, .. } = &mut self.roce;
        let outcome =
            connection.map_or(Transmit::Done, |to| responder.transmit(qp, inbound, &to, cx));
        responder.release_reports(qp, cx);
        self.roce.apply_state();
        self.may_owe_answer = outcome != Transmit::Done;
        self.share_failure(entry);
        outcome
    }

    fn share_failure(&mut self, entry: Entry<'_>) {
        self.owes_last_event |= self.qp().has_failed() && entry.fail(self.known.epoch);
    }

    /// Passes its events on to all users. Returns whether there were any.
    pub fn share_events(&mut self, entry: Entry<'_>) -> bool {
        // Each of a QP's responders raises the last one, but only that which has failed it tells.
        let mut raised = self.raised.swap(0, Relaxed) & !bit_of(Event::LastWqeReached);
        if self.owes_last_event && self.qp().held_reports() == 0 {
            self.owes_last_event = false;
            raised |= bit_of(Event::LastWqeReached);
        }
        // The entry may be another connection's by now.
        if raised != 0 && entry.progress().epoch == self.known.epoch {
            let events = Entry::EVENTS.into_iter().filter(|&event| raised & bit_of(event) != 0);
            events.for_each(|event| entry.raise(event));
        }
        raised != 0
    }

    /// Flushes the receive of a message that has begun.
    pub fn end(&mut self) {
        self.roce.fail();
    }
}
