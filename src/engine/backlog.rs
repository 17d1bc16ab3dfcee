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

struct PutOff {
    owner: Owner,
    since: Time,
    /// It is no longer locked, but has asked for a packet to be offered again.
    is_slow: bool,
}

pub struct Backlog {
    owners: Vec<PutOff>,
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
        self.owners.get(index).map(|entry| entry.owner)
    }

    #[inline]
    pub fn has(&self, owner: Owner) -> bool {
        self.owners.iter().any(|entry| entry.owner == owner)
    }

    /// Whether one besides `owner` is busy, and has not been so for long.
    pub fn expects_another_soon(&self, owner: Owner, now: Time) -> bool {
        let mut others = self.owners.iter().filter(|entry| entry.owner != owner);
        others.any(|entry| !entry.is_slow && now - entry.since < PATIENCE)
    }

    /// When to look at the owners again.
    pub fn deadline(&self, now: Time) -> Time {
        let latest = self.owners.iter().map(|entry| entry.since).max();
        latest.map_or(Time::NEVER, |since| timers::retry_time(since, now))
    }

    /// The owner has been found locked.
    pub fn put_off(&mut self, owner: Owner, now: Time) {
        let fresh = PutOff { owner, since: now, is_slow: false };
        match self.owners.iter_mut().find(|entry| entry.owner == owner) {
            Some(entry) if entry.is_slow => *entry = fresh,
            Some(_) => {}
            None => self.owners.push(fresh),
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
        let is_full = self.packets.len() == MAX_PACKETS || start + len > MAX_BYTES;
        let should_wait = |entry: &PutOff| entry.is_slow || is_full && now - entry.since < PATIENCE;
        // A group's other members must not get a second copy.
        if !packet.envelope.dst.is_multicast()
            && self.owners.iter().any(|entry| entry.owner == owner && should_wait(entry))
        {
            return Flow::Wait;
        }
        if is_full {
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
        self.owners.retain_mut(|entry| {
            entry.is_slow |= entry.owner == owner;
            entry.owner != owner || !is_taking
        });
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
        assert!(backlog.has(A) && !backlog.has(B));
        assert_eq!(release(&mut backlog, A, 9), those([3, 5]));
        assert!(backlog.is_empty() && backlog.bytes.is_empty());
    }

    #[test]
    fn a_slow_owner_holds_up_its_link_and_loses_nothing() {
        let (mut backlog, packet) = (Backlog::new(), [0; MAX_PAYLOAD]);
        while keep(&mut backlog, A, &packet, Time(1)) == Flow::Taken {}
        assert!(backlog.expects_another_soon(Owner::Cm, Time(1)));
        assert!(release(&mut backlog, A, 0).is_empty());
        assert!(!backlog.expects_another_soon(Owner::Cm, Time(1)));

        let (envelope, later) = (backlog.packets[0].envelope, Time(1) + 2 * PATIENCE);
        assert_eq!(backlog.keep(A, &Packet::new(envelope, &packet), false, later), Flow::Wait);
        assert_eq!(keep(&mut backlog, A, &packet, later), Flow::Wait, "it is busy anew");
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
