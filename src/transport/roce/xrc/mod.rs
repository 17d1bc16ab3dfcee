//! The receiving side of XRC in one process: its SRQs, and the receive QPs that it has open or executes
//! requests for.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod responder;

use super::{Arrival, with_arrival};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::host::log::debug;
use crate::host::tuning::XRC_USER_SEEN;
use crate::host::{Result, ensure};
use crate::transport::{Context, Handled, Packet, Transmit, Transport};
use crate::verbs::xrc::{DomainId, Entry, Placeholders, ReceiveQp, Table, XrcSrq, is_receive_qp};
use crate::verbs::{Cq, Event, Notify, QpState, Srq};
use crate::wire::SlotSet;
use crate::wire::roce::{Qpn, Srqn};
use responder::SrqResponder;
use rustc_hash::FxHashMap;
use slab::Slab;
use std::collections::hash_map;
use std::sync::Arc;

/// A receive QP's number, and the SRQ that its requests name. Without one they are refused.
type Key = (u32, Option<Srqn>);

/// One handle of the program's.
struct User {
    notify: Arc<Notify>,
    /// The [`Entry::event_counts`] that it has been told of.
    told: [u64; Entry::EVENTS.len()],
}

/// What this process has of a receive QP.
#[derive(Default)]
struct Share {
    users: Slab<User>,
    responders: FxHashMap<Option<Srqn>, SrqResponder>,
    /// Until when its users in other processes count as alive.
    lives_until: Time,
}

pub struct Receiver {
    table: Arc<Table>,
    placeholders: Arc<Placeholders>,
    srqs: FxHashMap<Srqn, XrcSrq>,
    next_srq: u32,
    qps: FxHashMap<u32, Share>,
    /// The responders that may have something to send.
    active: Vec<Key>,
    /// The processes that have news, and do not know it.
    to_wake: SlotSet,
}

impl Receiver {
    pub fn new(table: Arc<Table>, placeholders: Arc<Placeholders>, random: u32) -> Self {
        let (srqs, qps, active, to_wake) = Default::default();
        Self { table, placeholders, srqs, next_srq: random, qps, active, to_wake }
    }

    pub fn add_srq(&mut self, srq: Arc<Srq>, cq: Arc<Cq>, domain: DomainId) -> Result<Srqn> {
        const MOST: usize = Qpn::PER_SLOT as usize / 2;
        ensure!(self.srqs.len() < MOST, ENOMEM, "a process can have {MOST} XRC SRQs");
        // Numbers go round, as those of QPs do.
        loop {
            self.next_srq = self.next_srq.wrapping_add(1);
            let number = Qpn::in_slot(self.table.slot, self.next_srq).map(|it| Srqn::new(it.get()));
            if let Some(number) = number.filter(|number| !self.srqs.contains_key(number)) {
                self.srqs.insert(number, XrcSrq { srq, cq, domain, number });
                return Ok(number);
            }
        }
    }

    pub fn remove_srq(&mut self, srq: Srqn) {
        for number in Vec::from_iter(self.qps.keys().copied()) {
            self.qps.entry(number).and_modify(|share| _ = share.responders.remove(&Some(srq)));
            self.follow(number);
        }
        self.srqs.remove(&srq);
    }

    /// Makes this process a user of a receive QP. Returns what `close` needs.
    pub fn open(&mut self, number: u32, notify: Arc<Notify>) -> usize {
        let entry = self.table.entry(number);
        entry.set_user(true);
        self.qps
            .entry(number)
            .or_default()
            .users
            .insert(User { notify, told: entry.event_counts() })
    }

    pub fn close(&mut self, number: u32, user: usize) {
        let Some(share) = self.qps.get_mut(&number) else { return };
        share.users.remove(user);
        if share.users.is_empty() {
            self.table.entry(number).set_user(false);
        }
        if self.table.entry(number).users().is_empty() {
            self.announce(number);
        }
        self.follow(number);
    }

    /// See [`Entry::replace`]. Other processes see new attributes with the QP's next packet, but have to
    /// hear of its connection's end.
    pub fn replace(&mut self, from: QpState, qp: &ReceiveQp) -> bool {
        let (number, to) = (qp.number, qp.attr.state);
        if !self.qps.contains_key(&number) || !self.table.entry(number).replace(from, qp) {
            return false;
        }
        match to {
            QpState::Error if from != to => self.end_connection(number, &[Event::LastWqeReached]),
            QpState::Reset => self.end_connection(number, &[]),
            _ => {}
        }
        true
    }

    fn end_connection(&mut self, number: u32, events: &[Event]) {
        events.iter().for_each(|&event| self.table.entry(number).raise(event));
        self.announce(number);
        self.follow(number);
    }

    /// Fails one of [`Self::opened`] as a NIC does after an internal error. Returns false if it is not in use.
    pub fn fail_qp(&mut self, number: u32) -> bool {
        let entry = self.table.entry(number);
        let has_failed = entry.fail(entry.progress().epoch);
        if has_failed {
            self.end_connection(number, &[Event::QpFatal, Event::LastWqeReached]);
        }
        has_failed
    }

    /// The numbers of the receive QPs that the program has open.
    pub fn opened(&self) -> Vec<u32> {
        self.qps.iter().filter(|(_, it)| !it.users.is_empty()).map(|(&number, _)| number).collect()
    }

    /// See [`crate::verbs::Qp::publish_messages`].
    pub fn publish_messages(&self) {
        let responders = self.qps.values().flat_map(|share| share.responders.values());
        responders.for_each(|responder| responder.qp().publish_messages());
    }

    fn announce(&mut self, number: u32) {
        self.to_wake.0 |= self.table.entry(number).announce().0;
    }

    /// Brings what we have of a receive QP up to date with the table.
    fn follow(&mut self, number: u32) {
        let hash_map::Entry::Occupied(mut place) = self.qps.entry(number) else { return };
        let (Share { users, responders, .. }, entry) = (place.get_mut(), self.table.entry(number));
        responders.retain(|_, responder| {
            let goes_on = responder.owes_nak() || responder.follow(entry);
            if !goes_on {
                responder.end();
            }
            goes_on
        });
        let counts = entry.event_counts();
        for (_, User { notify, told }) in users.iter_mut() {
            for (index, event) in Entry::EVENTS.into_iter().enumerate() {
                if std::mem::replace(&mut told[index], counts[index]) != counts[index] {
                    notify(event);
                }
            }
        }
        if users.is_empty() && responders.is_empty() {
            place.remove();
            // The entry may have a successor, which we watch too.
            let successor = entry.load().0.number;
            entry.set_watcher(self.qps.contains_key(&successor));
        }
    }

    /// The responder for a request, up to date. `None` if no QP receives it.
    fn responder_for(&mut self, number: u32, srq: Srqn, now: Time) -> Option<Key> {
        let (table, known) = (&*self.table, self.qps.get_mut(&number));
        let entry = is_receive_qp(number).then(|| table.entry(number))?;
        if let Some(share) =
            known.filter(|share| now < share.lives_until || !share.users.is_empty())
            && share.responders.get_mut(&Some(srq)).is_some_and(|it| it.follow(entry))
        {
            return Some((number, Some(srq)));
        }
        self.prepare_responder(number, srq, now)
    }

    #[inline(never)]
    fn prepare_responder(&mut self, number: u32, srq: Srqn, now: Time) -> Option<Key> {
        self.follow(number);
        let (table, entry) = (&*self.table, self.table.entry(number));
        let seen @ (qp, progress) = entry.load();
        if qp.number != number || !progress.state.receives() || table.has_left() {
            return None;
        }
        if !entry.has_live_user() {
            self.qps.remove(&number)?.responders.values_mut().for_each(SrqResponder::end);
            return None;
        }
        if srq.slot() != table.slot && table.members.has_any(SlotSet::of(srq.slot())) {
            return None;
        }
        let ours = self.srqs.get(&srq).filter(|ours| ours.domain == qp.domain);
        let (share, key) = (self.qps.entry(number).or_default(), ours.map(|_| srq));
        share.lives_until = now + XRC_USER_SEEN;
        entry.set_watcher(true);
        let responder = match share.responders.entry(key) {
            hash_map::Entry::Occupied(known) => known.into_mut(),
            hash_map::Entry::Vacant(place) => {
                let make_qp = |notify| match ours {
                    Some(ours) => ours.qp_for(number, notify),
                    None => self.placeholders.qp_for_refusals(number, notify),
                };
                place.insert(SrqResponder::new(entry, seen, make_qp).ok()?)
            }
        };
        responder.follow(entry).then_some((number, key))
    }

    fn receive(&mut self, arrival: &Arrival<'_>, now: Time, cx: &mut impl Context) -> Handled {
        let (number, srq) = (arrival.headers.dest_qp.get(), arrival.headers.xrc.srq());
        // Answers keep their order from one SRQ to the next.
        if let Some(last) = self.active.pop_if(|last| *last != (number, Some(srq)))
            && self.transmit(last, cx) != Transmit::Done
        {
            self.active.push(last);
        }
        let is_request = arrival.headers.opcode.names_srq();
        let Some(key) = is_request.then(|| self.responder_for(number, srq, now)).flatten() else {
            let src = arrival.envelope.src;
            debug!("a packet from {src} is for XRC QP {number:#x}, which does not receive");
            cx.count(Counter::UnknownQpPackets);
            return Handled::Done;
        };
        if !self.active.contains(&key) {
            self.active.push(key);
        }
        let responder = self.qps.get_mut(&number).and_then(|it| it.responders.get_mut(&key.1));
        responder.expect("it was just found").receive(self.table.entry(number), arrival, now, cx)
    }

    /// A turn for a responder that is not among the active ones.
    fn transmit(&mut self, (number, srq): Key, cx: &mut impl Context) -> Transmit {
        let responder = self.qps.get_mut(&number).and_then(|it| it.responders.get_mut(&srq));
        let Some(responder) = responder else { return Transmit::Done };
        let entry = self.table.entry(number);
        let outcome = responder.transmit(entry, cx);
        if responder.share_events(entry) || responder.qp().has_failed() {
            self.announce(number);
            self.follow(number);
        }
        outcome
    }
}

impl Transport for Receiver {
    fn handle_packet(&mut self, packet: &Packet<'_>, now: Time, cx: &mut impl Context) -> Handled {
        with_arrival(packet, |arrival| self.receive(arrival, now, cx)).unwrap_or_else(|| {
            cx.count(Counter::MalformedPackets);
            Handled::Done
        })
    }

    fn handle_timeout(&mut self, _: Time, _: &mut impl Context) {}

    fn poll_transmit(&mut self, _: Time, cx: &mut impl Context) -> Transmit {
        if self.table.take_news() {
            Vec::from_iter(self.qps.keys().copied()).into_iter().for_each(|it| self.follow(it));
        }
        let mut outcome = Transmit::Done;
        for _ in 0..self.active.len() {
            let key = self.active.remove(0);
            let its_outcome = self.transmit(key, cx);
            self.active.extend((its_outcome != Transmit::Done).then_some(key));
            outcome = outcome.max(its_outcome);
        }
        std::mem::take(&mut self.to_wake).iter().for_each(|slot| cx.wake_process(slot));
        outcome
    }

    fn poll_timeout(&self) -> Time {
        Time::NEVER
    }

    /// The receive QPs go on for their other users.
    fn fail(&mut self) {
        self.opened().into_iter().for_each(|number| self.follow(number));
        self.table.leave();
        for (number, mut share) in self.qps.drain() {
            share.responders.values_mut().for_each(SrqResponder::end);
            if self.table.entry(number).progress().can_fail() {
                share.users.iter().for_each(|(_, user)| (user.notify)(Event::LastWqeReached));
            }
        }
    }
}
