//! The owners that the dispatcher found busy, and the packets that it keeps for them meanwhile.

use super::notice::Owner;
use super::timers;
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::link::Flow;
use crate::memory::Dest;
use crate::transport::Packet;
use crate::wire::ip::Envelope;
use std::time::Duration;

/// More than one peer's window. The pages are used only as far as they fill.
const MAX_BYTES: usize = 1 << 20;
const MAX_PACKETS: usize = 1024;
/// With no room left, a packet holds up its link until its owner has been busy for this long.
const PATIENCE: Duration = Duration::from_millis(100);

struct Kept {
    owner: Owner,
    envelope: Envelope,
    was_relayed: bool,
    len: usize,
}

#[derive(Default)]
pub struct Backlog {
    /// Each with the time since which it has been busy.
    owners: Vec<(Owner, Time)>,
    /// In order of arrival, with their bytes end to end.
    packets: Vec<Kept>,
    bytes: Vec<u8>,
}

impl Backlog {
    pub fn new() -> Self {
        Self {
            // An owner is busy because a thread is in it.
            owners: Vec::with_capacity(64),
            packets: Vec::with_capacity(MAX_PACKETS),
            bytes: Vec::with_capacity(MAX_BYTES),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.owners.is_empty()
    }

    pub fn owner(&self, index: usize) -> Option<Owner> {
        self.owners.get(index).map(|&(owner, _)| owner)
    }

    #[inline]
    pub fn busy_since(&self, owner: Owner) -> Option<Time> {
        self.owners.iter().find(|&&(busy, _)| busy == owner).map(|&(_, since)| since)
    }

    /// When to look at the owners again.
    pub fn deadline(&self, now: Time) -> Time {
        self.owners.last().map_or(Time::NEVER, |&(_, since)| timers::retry_time(since, now))
    }

    pub fn put_off(&mut self, owner: Owner, now: Time) {
        if self.busy_since(owner).is_none() {
            self.owners.push((owner, now));
        }
    }

    /// For an owner that has been put off.
    #[cold]
    pub fn keep(
        &mut self,
        owner: Owner,
        packet: &Packet<'_>,
        was_relayed: bool,
        now: Time,
    ) -> Flow {
        let (start, len) = (self.bytes.len(), packet.bytes.len());
        if self.packets.len() == MAX_PACKETS || start + len > MAX_BYTES {
            // A group's other members must not get a second copy.
            let may_wait = !packet.envelope.dst.is_multicast();
            if may_wait && self.busy_since(owner).is_some_and(|since| now - since < PATIENCE) {
                return Flow::Wait;
            }
            Counter::BusyQpDrops.increment();
            return Flow::Taken;
        }
        self.bytes.resize(start + len, 0);
        Dest::from(&mut self.bytes[start..]).copy_from(packet.bytes);
        // The owner was chosen by these, and a peer may since have changed its ring.
        self.bytes[start..][..packet.head.len()].copy_from_slice(packet.head);
        self.packets.push(Kept { owner, envelope: packet.envelope, was_relayed, len });
        Counter::BusyQpPackets.increment();
        Flow::Taken
    }

    /// Offers `deliver` the owner's packets, each with whether it was relayed. Returns whether it
    /// took them all; then the owner is no longer put off.
    pub fn release(
        &mut self,
        owner: Owner,
        mut deliver: impl FnMut(&Packet<'_>, bool) -> Flow,
    ) -> bool {
        let (mut read, mut written, mut is_taking) = (0, 0, true);
        self.packets.retain(|kept| {
            let place = read..read + kept.len;
            read = place.end;
            if kept.owner == owner && is_taking {
                let packet = Packet::new(kept.envelope, &self.bytes[place.clone()]);
                is_taking = deliver(&packet, kept.was_relayed) == Flow::Taken;
                if is_taking {
                    return false;
                }
            }
            if written != place.start {
                self.bytes.copy_within(place, written);
            }
            written += kept.len;
            true
        });
        self.bytes.truncate(written);
        self.owners.retain(|&(busy, _)| busy != owner || !is_taking);
        is_taking
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{MAX_PAYLOAD, captures};

    const A: Owner = Owner::Qp(2);
    const B: Owner = Owner::Ru(2);

    fn keep(backlog: &mut Backlog, owner: Owner, bytes: &[u8], now: Time) -> Flow {
        backlog.put_off(owner, now);
        let envelope = captures::read("rc-send")[0].envelope;
        backlog.keep(owner, &Packet::new(envelope, bytes), false, now)
    }

    /// Takes up to `limit` packets.
    fn release(backlog: &mut Backlog, owner: Owner, limit: usize) -> Vec<Vec<u8>> {
        let mut taken = Vec::new();
        backlog.release(owner, |packet, _| {
            if taken.len() == limit {
                return Flow::Wait;
            }
            taken.push(packet.bytes.to_vec());
            Flow::Taken
        });
        taken
    }

    #[test]
    fn each_owner_gets_its_own_packets_in_order_however_many_it_takes_at_once() {
        let mut backlog = Backlog::new();
        let packets: Vec<_> = (1..=6).map(|n| vec![n; 50 * usize::from(n)]).collect();
        for (packet, owner) in packets.iter().zip([A, B, A, A, B, A]) {
            assert_eq!(keep(&mut backlog, owner, packet, Time(1)), Flow::Taken);
        }
        let those = |indices: [usize; 2]| indices.map(|index| packets[index].clone());
        assert_eq!(release(&mut backlog, A, 2), those([0, 2]));
        assert_eq!(release(&mut backlog, B, 9), those([1, 4]));
        assert_eq!((backlog.busy_since(A), backlog.busy_since(B)), (Some(Time(1)), None));
        assert_eq!(release(&mut backlog, A, 9), those([3, 5]));
        assert!(backlog.is_empty() && backlog.bytes.is_empty());
    }

    #[test]
    fn when_it_is_full_a_packet_waits_unless_its_owner_has_long_been_busy() {
        let (mut backlog, packet, later) = (Backlog::new(), [0; MAX_PAYLOAD], Time(1) + PATIENCE);
        for _ in 0..MAX_BYTES / MAX_PAYLOAD {
            assert_eq!(keep(&mut backlog, A, &packet, Time(1)), Flow::Taken);
        }
        assert_eq!(keep(&mut backlog, A, &packet, Time(1)), Flow::Wait);
        assert_eq!(keep(&mut backlog, A, &packet, later), Flow::Taken);
        assert_eq!(keep(&mut backlog, B, &packet, later), Flow::Wait);
        assert_eq!(release(&mut backlog, A, usize::MAX).len(), MAX_BYTES / MAX_PAYLOAD);
    }
}
