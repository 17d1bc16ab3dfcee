//! Which PDC acts when: ACKs, timers, and turns at sending.

use super::{DELEGATES, Endpoint, enlist};
use crate::host::clock::{Clock, Time};
use crate::host::counters::Counter;
use crate::host::tuning::PDC_RECLAIM;
use crate::transport::uet::Io;
use crate::transport::uet::pdc::{self, Pdc, Role};
use crate::transport::uet::receiver::LOCAL;
use crate::transport::{Context, Form, Handled, Packet, Short, TURN, Transmit, Transport};
use crate::verbs::{Origin, QpState};
use crate::wire::ip::Envelope;
use crate::wire::uet::Psn;

impl Transport for Endpoint {
    #[inline]
    fn handle_packet(&mut self, packet: &Packet<'_>, now: Time, cx: &mut impl Context) -> Handled {
        match packet.form {
            Form::Packet => self.receive(packet, now, cx),
            Form::Descriptor | Form::Loan => self.receive_descriptor(packet, now, cx),
        }
    }

    #[inline(always)]
    fn handle_short(&mut self, short: Short<'_>, now: Time) -> Option<Handled> {
        self.receive_short(short, now)
    }

    #[inline(always)]
    fn transmit_short(&mut self, now: impl Clock) -> Option<Time> {
        self.take_short_turns(now)
    }

    fn handle_timeout(&mut self, now: Time, cx: &mut impl Context) {
        while let Some(key) = self.timers.pop_due(now) {
            if key == DELEGATES {
                self.delegates.expire(now, &mut self.qps);
                self.timers.set(DELEGATES, self.delegates.deadline());
                continue;
            }
            let pdc = &mut self.table.pdcs[key];
            pdc.timer = Time::NEVER;
            pdc.expire(&mut Io { now, cx, qps: &mut self.qps });
            enlist(&mut self.ready, key, pdc);
        }
    }

    #[inline]
    fn poll_transmit(&mut self, now: Time, cx: &mut impl Context) -> Transmit {
        self.enlist_short();
        for key in self.blocked.drain(..) {
            self.table.pdcs[key].is_blocked = false;
            enlist(&mut self.ready, key, &mut self.table.pdcs[key]);
        }
        if let Some(peer) = self.table.directory.new_shortage(&mut self.shortages) {
            let has_id_there = |Pdc { channel, .. }: &Pdc| {
                channel.known_path().is_some_and(|path| path.envelope.dst == peer)
            };
            self.wind_down(now, cx, has_id_there);
        }
        let (mut outcome, mut packets) = (self.send_acks(now, cx), 0);
        loop {
            while let Some(key) = self.qps.overrun.pop() {
                self.stop_qp(key);
            }
            if packets >= TURN {
                return Transmit::More;
            }
            let Some(key) = self.ready.pop_front() else { return outcome };
            self.table.pdcs[key].is_ready = false;
            match self.take_turn(key, now, cx) {
                Transmit::More => packets += pdc::TURN,
                other => outcome = outcome.max(other),
            }
        }
    }

    #[inline]
    fn poll_timeout(&self) -> Time {
        self.timers.earliest()
    }

    fn shut_down(&mut self, now: Time, cx: &mut impl Context) {
        self.wind_down(now, cx, |_| true);
    }

    fn fail(&mut self) {
        self.qps.release_reports();
        let in_use = self.qps.iter().filter(|(_, ru)| ru.qp.state() != QpState::Reset);
        for key in in_use.map(|(key, _)| key).collect::<Vec<_>>() {
            self.fail_qp(key);
        }
    }

    /// It outlasts its QPs until their PDCs have closed.
    fn is_finished(&self) -> bool {
        self.qps.is_empty() && self.table.pdcs.is_empty()
    }
}

impl Endpoint {
    /// The program gets the completions that they stand for, once they have left.
    #[inline]
    fn send_acks(&mut self, now: Time, cx: &mut impl Context) -> Transmit {
        let mut outcome = Transmit::Done;
        for &key in &self.ready {
            let pdc = &mut self.table.pdcs[key];
            if pdc.send_answers(&mut Io { now, cx, qps: &mut self.qps }).is_err() {
                block(&mut self.blocked, key, pdc);
                outcome = Transmit::Blocked;
            }
        }
        if self.qps.held_reports() > 0 {
            cx.flush();
        }
        if outcome == Transmit::Done {
            self.qps.release_reports();
        } else {
            self.qps.release_answered(|Origin { sender, psn }| {
                self.table.pdcs.get((sender & !LOCAL) as usize).is_none_or(|pdc| match &pdc.role {
                    Role::Target(target) if sender & LOCAL != 0 => {
                        target.receiver.has_answered(psn as u16)
                    }
                    _ => pdc.channel.has_answered(Psn(psn)),
                })
            });
        }
        outcome
    }

    #[inline]
    fn take_turn(&mut self, key: usize, now: Time, cx: &mut impl Context) -> Transmit {
        let Envelope { dst, hop_limit, .. } = self.table.pdcs[key].channel.path.envelope;
        let has_id = self.has_id(key, cx);
        let pdc = &mut self.table.pdcs[key];
        let mut io = Io { now, cx, qps: &mut self.qps };
        let (mut outcome, mut retry_at) = (Transmit::Done, Time::NEVER);
        match has_id.then(|| pdc.transmit(&mut io)) {
            Some(Ok(true)) => {
                enlist(&mut self.ready, key, pdc);
                return Transmit::More;
            }
            Some(Ok(false)) => {}
            Some(Err(_)) => outcome = Transmit::Blocked,
            None => {
                self.table.directory.report_shortage(dst, now);
                (pdc.channel.heard_at, retry_at) = (now, now + PDC_RECLAIM);
            }
        }
        if outcome == Transmit::Blocked || pdc.waits_for_window() {
            block(&mut self.blocked, key, pdc);
        }
        if let Role::Initiator(initiator, flow) = &mut pdc.role
            && let (flow, Some(rest)) = (*flow, initiator.take_rest())
        {
            pdc.close(&mut io);
            self.table.end_flow(&flow);
            self.last_route = None;
            if !rest.is_empty() {
                let successor = self.open_initiator(flow, hop_limit, rest, now);
                enlist(&mut self.ready, successor, &mut self.table.pdcs[successor]);
            }
        }
        let pdc = &mut self.table.pdcs[key];
        pdc.is_short = !pdc.is_blocked && pdc.takes_short();
        if matches!(pdc.role, Role::Ended) {
            self.remove_pdc(key, now, cx);
        } else if let deadline = pdc.deadline(now).min(retry_at)
            && deadline < pdc.timer
        {
            pdc.timer = deadline;
            self.timers.set(key, deadline);
        }
        outcome
    }

    /// An initiator is opened when it gets its id.
    #[inline]
    fn has_id(&mut self, key: usize, cx: &impl Context) -> bool {
        self.table.pdcs[key].channel.local_id != 0
            || self
                .table
                .assign_id(key, None, cx.waker())
                .then(|| cx.count(Counter::PdcsOpened))
                .is_some()
    }

    fn remove_pdc(&mut self, key: usize, now: Time, cx: &mut impl Context) {
        let pdc = &self.table.pdcs[key];
        if pdc.is_blocked {
            self.blocked.retain(|&other| other != key);
        }
        if pdc.channel.local_id != 0 {
            cx.count(Counter::PdcsClosed);
        }
        self.timers.set(key, Time::NEVER);
        self.table.remove(key, now);
        // Its route may lead to a process that no other PDC talks to, and would keep that one's ring.
        cx.forget_routes();
    }
}

fn block(blocked: &mut Vec<usize>, key: usize, pdc: &mut Pdc) {
    if !std::mem::replace(&mut pdc.is_blocked, true) {
        blocked.push(key);
    }
}
