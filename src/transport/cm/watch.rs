//! Noticing that a peer's process has been killed.
//!
//! A kernel disconnects on behalf of a dead process, but a Ferrule peer leaves nobody to do so.
//! So while we have connections to one, we ask it once a second about the oldest of them. If the
//! process is gone, another on its address denies the connection, or its host says that nobody
//! is left, or there is silence. In our own network namespace
//! its claim tells us more: that a silent process is only stopped.

use super::connection::Connection;
use super::{Absence, Manager, Surroundings};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::host::log::debug;
use crate::host::tuning::{CM_PROBE, CM_PROBE_AGAIN};
use crate::wire::Slot;
use crate::wire::cm::{CommId, Mad};
use rustc_hash::FxHashMap;
use std::net::IpAddr;

type Process = (IpAddr, Slot);

#[derive(Clone, Copy, Default)]
struct Watched {
    /// Counted rather than timed, since it may be we who were stopped.
    unanswered: u32,
    was_here: bool,
}

#[derive(Default)]
pub struct Watch {
    next: Option<Time>,
    peers: FxHashMap<Process, Watched>,
}

impl Watch {
    pub fn start(&mut self, now: Time) {
        self.next.get_or_insert(now + CM_PROBE);
    }

    pub fn deadline(&self) -> Time {
        self.next.unwrap_or(Time::NEVER)
    }
}

fn process_of(connection: &Connection) -> Option<Process> {
    let slot = connection.remote_id.slot().filter(|_| connection.is_watched())?;
    Some((connection.terms.route.dst, slot))
}

impl Manager {
    pub(super) fn check_peers(&mut self, now: Time, surroundings: &mut impl Surroundings) {
        let mut watched: FxHashMap<Process, Vec<(Time, CommId)>> = FxHashMap::default();
        for connection in self.connections.values() {
            if let Some(process) = process_of(connection) {
                watched.entry(process).or_default().push((connection.since, connection.id));
            }
        }
        self.watch.peers.retain(|process, _| watched.contains_key(process));
        let (timeout, mut interval) = (self.config.peer_timeout, None);

        for (process @ (address, slot), connections) in watched {
            let Some(&(_, oldest)) = connections.iter().min() else { continue };
            let route = self.connections[&oldest].terms.route;
            let peer = self.watch.peers.entry(process).or_default();
            let is_here = surroundings.is_here(address, slot);
            peer.was_here |= is_here || address.is_loopback() || address == route.src;
            let has_claim = peer.was_here && !surroundings.is_cut_off(address);
            let is_dead = match (has_claim, peer.unanswered) {
                (true, _) => !is_here,
                (false, 0) => false,
                (false, count) => {
                    (!timeout.is_zero() && CM_PROBE_AGAIN * count >= timeout)
                        || surroundings.why_silent(&route) == Some(Absence::NoProcess)
                }
            };
            if is_dead {
                debug!("the process in slot {slot} of {address} is gone");
                self.watch.peers.remove(&process);
                connections.into_iter().for_each(|(_, id)| self.bury(id, now));
                continue;
            }
            let is_doubtful = peer.unanswered > 0 && !has_claim && !timeout.is_zero();
            let wanted = if is_doubtful { CM_PROBE_AGAIN } else { CM_PROBE };
            interval = Some(wanted.min(interval.unwrap_or(CM_PROBE)));
            peer.unanswered = peer.unanswered.saturating_add(1);
            self.probe(oldest);
        }
        self.watch.next = interval.map(|interval| now + interval);
    }

    pub(super) fn take_probe_answer(&mut self, id: CommId, is_known: bool, now: Time) {
        let Some(process) = process_of(&self.connections[&id]) else { return };
        self.watch.peers.entry(process).or_default().unanswered = 0;
        if !is_known {
            self.bury(id, now);
            // The slot may have a new process by now, so the younger connections are asked about.
            let others = self.connections.values().filter(|it| process_of(it) == Some(process));
            if let Some((_, next)) = others.map(|it| (it.since, it.id)).min() {
                self.probe(next);
            }
        }
    }

    fn probe(&mut self, id: CommId) {
        let Connection { terms, remote_id, .. } = self.connections[&id];
        self.outbox.push(&terms.route, remote_id, &Mad::probe(id, remote_id));
    }

    fn bury(&mut self, id: CommId, now: Time) {
        self.config.counters.increment(Counter::CmLostPeers);
        self.update(id, now, |connection, _| connection.lose_peer(false, now));
    }
}
