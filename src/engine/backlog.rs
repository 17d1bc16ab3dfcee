//! The endpoints that the worker has to come back to, and the packets that it keeps for them.

use super::endpoint::EndpointId;
use crate::host::clock::Time;
use crate::host::tuning::DESCHEDULED;
use crate::memory::Lender;
use crate::transport::{Form, Handled, Packet};
use crate::wire::ip::Envelope;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::sync::Arc;

/// For one endpoint, more than a peer's window; and for all. A packet counts for at least `LEAST`.
const MAX_BYTES_EACH: usize = 2 << 20;
const MAX_BYTES: usize = 16 << 20;
const LEAST: usize = 512;
/// So many emptied queues are kept, so that a brief wait allocates nothing.
const SPARE: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// A thread is inside the endpoint.
    Busy,
    /// It has asked for a packet to be offered again.
    Declined,
}

struct Entry {
    reason: Reason,
    since: Time,
    queue: Queue,
}

/// A [`Packet`] without its bytes.
struct Kept {
    envelope: Envelope,
    was_relayed: bool,
    form: Form,
    lender: Option<Arc<Lender>>,
    len: usize,
}

#[derive(Default)]
struct Queue {
    packets: VecDeque<Kept>,
    /// Their bytes end to end, from `start` on.
    bytes: Vec<u8>,
    start: usize,
    charged: usize,
}

#[derive(Default)]
pub struct Backlog {
    entries: FxHashMap<EndpointId, Entry>,
    charged: usize,
    spare: Vec<Queue>,
}

impl Backlog {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn reason(&self, id: EndpointId) -> Option<Reason> {
        self.entries.get(&id).map(|entry| entry.reason)
    }

    pub fn ids(&self) -> Vec<EndpointId> {
        self.entries.keys().copied().collect()
    }

    /// The busy endpoints, each with when it was first found so.
    pub fn busy(&self) -> impl Iterator<Item = (EndpointId, Time)> {
        self.entries
            .iter()
            .filter(|(_, entry)| entry.reason == Reason::Busy)
            .map(|(&id, entry)| (id, entry.since))
    }

    /// Whether a packet that came for the CM at `arrival` has to wait for those of a busy endpoint:
    /// a disconnection must not overtake the connection's last packets.
    pub fn is_ahead_of_cm(&self, arrival: Time, now: Time) -> bool {
        self.busy().any(|(id, since)| {
            id != EndpointId::Cm && since <= arrival && now - since < DESCHEDULED
        })
    }

    /// Returns since when the endpoint has taken nothing.
    pub fn put_off(&mut self, id: EndpointId, reason: Reason, now: Time) -> Time {
        let new = || Entry { reason, since: now, queue: self.spare.pop().unwrap_or_default() };
        let entry = self.entries.entry(id).or_insert_with(new);
        entry.reason = reason;
        entry.since
    }

    /// For an endpoint that has been put off. Returns false if there is no room.
    #[cold]
    pub fn keep(&mut self, id: EndpointId, packet: &Packet<'_>) -> bool {
        let (len, charge) = (packet.bytes.len(), packet.bytes.len().max(LEAST));
        let has_room = |entry: &&mut Entry| {
            entry.queue.charged + charge <= MAX_BYTES_EACH && self.charged + charge <= MAX_BYTES
        };
        let Some(Entry { queue, .. }) = self.entries.get_mut(&id).filter(has_room) else {
            return false;
        };
        if queue.start > queue.bytes.len() / 2 {
            queue.bytes.drain(..std::mem::take(&mut queue.start));
        }
        let end = queue.bytes.len();
        queue.bytes.resize(end + len, 0);
        packet.bytes.read_start(&mut queue.bytes[end..]);
        // The endpoint was chosen by these, and a peer may since have changed its ring.
        queue.bytes[end..][..packet.head.len()].copy_from_slice(packet.head);
        let Packet { envelope, was_relayed, form, lender, .. } = *packet;
        queue.packets.push_back(Kept { envelope, was_relayed, form, lender: lender.cloned(), len });
        (queue.charged, self.charged) = (queue.charged + charge, self.charged + charge);
        true
    }

    /// Offers `deliver` the endpoint's packets. Returns whether it took them all; then the endpoint
    /// is no longer put off.
    pub fn release(
        &mut self,
        id: EndpointId,
        now: Time,
        mut deliver: impl FnMut(&Packet<'_>) -> Handled,
    ) -> bool {
        let Some(Entry { queue, since, .. }) = self.entries.get_mut(&id) else { return true };
        while let Some(&Kept { envelope, was_relayed, form, ref lender, len }) =
            queue.packets.front()
        {
            let (lender, bytes) = (lender.as_ref(), &queue.bytes[queue.start..][..len]);
            let packet = Packet { was_relayed, form, lender, ..Packet::new(envelope, bytes) };
            if deliver(&packet) == Handled::Later {
                return false;
            }
            queue.packets.pop_front();
            (queue.start, *since) = (queue.start + len, now);
            (queue.charged, self.charged) =
                (queue.charged - len.max(LEAST), self.charged - len.max(LEAST));
        }
        self.remove(id);
        true
    }

    pub fn remove(&mut self, id: EndpointId) {
        let Some(Entry { mut queue, .. }) = self.entries.remove(&id) else { return };
        self.charged -= queue.charged;
        if self.spare.len() < SPARE {
            queue.packets.clear();
            queue.bytes.clear();
            self.spare.push(Queue { start: 0, charged: 0, ..queue });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{MAX_PAYLOAD, captures};

    const A: EndpointId = EndpointId::Qp(2);
    const B: EndpointId = EndpointId::Ru(2);

    fn keeper() -> impl Fn(&mut Backlog, EndpointId, &[u8]) -> bool {
        let envelope = captures::read("rc-send")[0].envelope;
        move |backlog, id, bytes| {
            backlog.put_off(id, Reason::Busy, Time(1));
            backlog.keep(id, &Packet::new(envelope, bytes))
        }
    }

    /// Takes up to `limit` packets.
    fn release(backlog: &mut Backlog, id: EndpointId, limit: usize) -> Vec<Vec<u8>> {
        let mut taken = Vec::new();
        backlog.release(id, Time(2), |packet| {
            if taken.len() == limit {
                return Handled::Later;
            }
            taken.push(packet.bytes.to_vec());
            Handled::Done
        });
        taken
    }

    #[test]
    fn each_endpoint_gets_its_own_packets_in_order_however_many_it_takes_at_once() {
        let (mut backlog, keep) = (Backlog::default(), keeper());
        let packets: Vec<_> = (1..=6).map(|n| vec![n; 350 - 50 * usize::from(n)]).collect();
        for (packet, id) in packets.iter().zip([A, B, A, A, B]) {
            assert!(keep(&mut backlog, id, packet));
        }
        let those = |indices: [usize; 2]| indices.map(|index| packets[index].clone());
        assert_eq!(release(&mut backlog, A, 2), those([0, 2]));
        assert_eq!(release(&mut backlog, B, 9), those([1, 4]));
        assert_eq!([A, B].map(|id| backlog.reason(id)), [Some(Reason::Busy), None]);
        assert!(keep(&mut backlog, A, &packets[5]));
        assert_eq!(release(&mut backlog, A, 9), those([3, 5]));
        assert_eq!((backlog.ids().len(), backlog.charged), (0, 0));
    }

    #[test]
    fn the_cm_waits_only_for_packets_that_came_before_its_own() {
        let (mut backlog, arrival) = (Backlog::default(), Time(10));
        backlog.put_off(A, Reason::Busy, Time(5));
        backlog.put_off(EndpointId::Cm, Reason::Busy, arrival);
        backlog.put_off(B, Reason::Busy, Time(15));
        assert!(backlog.is_ahead_of_cm(arrival, Time(20)));
        assert!(!backlog.is_ahead_of_cm(arrival, Time(5) + DESCHEDULED));
        backlog.remove(A);
        assert!(!backlog.is_ahead_of_cm(arrival, Time(20)));
    }

    #[test]
    fn a_flood_for_one_endpoint_leaves_room_for_another() {
        let (mut backlog, keep, packet) = (Backlog::default(), keeper(), [0; MAX_PAYLOAD]);
        let kept = (0..1000).filter(|_| keep(&mut backlog, A, &packet)).count();
        assert_eq!(kept, MAX_BYTES_EACH / MAX_PAYLOAD);
        assert!(keep(&mut backlog, B, &packet));
    }
}
