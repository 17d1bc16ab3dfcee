//! Which PDC acts when: timers, ACKs that are held back, and turns at sending.

use super::{Endpoint, enlist};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::transport::Outlet;
use crate::transport::uet::Io;
use crate::transport::uet::directory::RECLAIM_INTERVAL;
use crate::transport::uet::pdc::{Pdc, Role};
use crate::wire::ip::Envelope;
use std::cmp::Reverse;
use std::net::IpAddr;
use std::time::Duration;

/// How soon a link that had no room is tried again.
const BLOCKED_RETRY: Duration = Duration::from_micros(100);

impl Endpoint {
    /// When [`Endpoint::run`] should next be called if nothing else happens.
    #[inline]
    pub fn deadline(&self) -> Time {
        self.timers.peek().map_or(Time::NEVER, |&Reverse((time, _))| time).min(self.ack_due)
    }

    /// Handles the timers that have run out, and sends all that may leave.
    #[inline]
    pub fn run(&mut self, now: Time, out: &mut impl Outlet) {
        while let Some(&Reverse((time, key))) = self.timers.peek()
            && time <= now
        {
            self.timers.pop();
            if let Some(pdc) = self.table.pdcs.get_mut(key).filter(|pdc| pdc.timer == time) {
                pdc.timer = Time::NEVER;
                pdc.expire(&mut Io { now, out, qps: &mut self.qps });
                enlist(&mut self.ready, key, pdc);
            }
        }
        self.note_owed_acks();
        // A peer that polls for its ACK, and will then watch its memory, must have the data by then.
        let write_leads = std::mem::take(&mut self.posted_plain_write) && out.is_piecemeal();
        if !write_leads {
            self.send_acks(now, now, out);
        }
        loop {
            while let Some(key) = self.qps.overrun.pop() {
                self.stop_qp(key);
            }
            let Some(key) = self.ready.pop_front() else { break };
            self.table.pdcs[key].is_ready = false;
            self.take_turn(key, now, out);
        }
        if write_leads {
            self.send_acks(now, now, out);
        }
    }

    /// Sends every ACK that is owed, due or not.
    pub(super) fn hurry_acks(&mut self, now: Time, out: &mut impl Outlet) {
        self.note_owed_acks();
        self.send_acks(Time::NEVER, now, out);
    }

    #[inline]
    fn note_owed_acks(&mut self) {
        for &key in &self.ready {
            let pdc = &mut self.table.pdcs[key];
            let due = pdc.channel.ack.deadline();
            self.ack_due = self.ack_due.min(due);
            if due != Time::NEVER && !std::mem::replace(&mut pdc.is_owing, true) {
                self.owing.push(key);
            }
        }
    }

    /// Sends the ACKs that are due by `until`.
    #[inline]
    fn send_acks(&mut self, until: Time, now: Time, out: &mut impl Outlet) {
        if until < self.ack_due {
            return;
        }
        self.ack_due = Time::NEVER;
        let mut io = Io { now, out, qps: &mut self.qps };
        self.owing.retain(|&key| {
            let pdc = &mut self.table.pdcs[key];
            let due = match pdc.channel.ack.deadline() {
                due if due > until => due,
                _ if pdc.channel.send_owed_ack(&mut io).is_ok() => Time::NEVER,
                _ => now + BLOCKED_RETRY,
            };
            self.ack_due = self.ack_due.min(due);
            pdc.is_owing = due != Time::NEVER;
            pdc.is_owing
        });
    }

    #[inline]
    fn take_turn(&mut self, key: usize, now: Time, out: &mut impl Outlet) {
        let channel = &self.table.pdcs[key].channel;
        let Envelope { dst, hop_limit, .. } = channel.path.envelope;
        let has_id = channel.local_id != 0 || self.table.assign_id(key, None);
        if !has_id {
            self.reclaim_ids(dst, now, out);
        }
        let pdc = &mut self.table.pdcs[key];
        let mut io = Io { now, out, qps: &mut self.qps };
        let retry_at = match has_id.then(|| pdc.transmit(&mut io)) {
            Some(Ok(true)) => {
                enlist(&mut self.ready, key, pdc);
                return;
            }
            Some(Ok(false)) => Time::NEVER,
            Some(Err(_)) => now + BLOCKED_RETRY,
            None => {
                pdc.channel.heard_at = now;
                now + RECLAIM_INTERVAL
            }
        };

        if let Role::Initiator(initiator, flow) = &mut pdc.role
            && let (flow, Some(rest)) = (*flow, initiator.take_rest())
        {
            pdc.close(&mut io);
            self.table.end_flow(&flow);
            if !rest.is_empty() {
                let successor = self.open_initiator(flow, hop_limit, rest, now);
                enlist(&mut self.ready, successor, &mut self.table.pdcs[successor]);
            }
        }
        let pdc = &mut self.table.pdcs[key];
        if matches!(pdc.role, Role::Ended) {
            if pdc.is_owing {
                self.owing.retain(|&other| other != key);
            }
            Counter::PdcsClosed.increment();
            return self.table.remove(key);
        }
        let deadline = pdc.deadline(now).min(retry_at);
        if deadline < pdc.timer {
            pdc.timer = deadline;
            self.timers.push(Reverse((deadline, key)));
        }
    }

    /// A PDC with `peer` waits for an id.
    pub(super) fn reclaim_ids(&mut self, peer: IpAddr, now: Time, out: &mut impl Outlet) {
        if self.table.directory.report_shortage(peer, now) {
            self.has_shortage = true;
            self.give_up_ids(peer, now, out);
        }
    }

    /// Whether the process's other endpoints should [give up](Self::give_up_ids) ids too.
    #[inline]
    pub fn take_shortage(&mut self) -> bool {
        std::mem::take(&mut self.has_shortage)
    }

    /// Has the PDCs with `peer` closed.
    pub fn give_up_ids(&mut self, peer: IpAddr, now: Time, out: &mut impl Outlet) {
        self.wind_down(now, out, |Pdc { channel, .. }| {
            channel.path.envelope.dst == peer && channel.remote_id.is_some()
        });
    }
}
