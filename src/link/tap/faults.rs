//! Choosing each packet's fate, and keeping the packets that are to leave later.
//!
//! The fate of a device's Nth packet depends on the seed and on N alone. The pacer's
//! notifications are numbered apart, since their places among the others depend on timing.

use crate::host::clock::Time;
use crate::host::counters::{Counter, PROCESS};
use crate::host::settings::Faults;
use crate::host::tuning::REORDER_WAIT;
use crate::link::socket::checksum::{self, IpId, Leeway};
use crate::transport::Path;
use crate::wire::ip::{ECN_CE, Envelope, Protocol};
use crate::wire::roce;
use std::collections::VecDeque;

/// With this many packets on their way, senders wait.
const MAX_QUEUED: usize = 1 << 14;
/// Damage spares a packet's first bytes, which steer it to the process that is to count it.
const SPARED_BYTES: usize = 12;

/// A packet with its own copy of its bytes.
#[derive(Clone)]
pub struct DelayedPacket {
    pub path: Path,
    /// The headers and the payload, without padding or trailer.
    pub bytes: Vec<u8>,
    pub header_len: usize,
    pub damage: Option<Damage>,
}

/// One flipped bit.
#[derive(Clone, Copy)]
pub struct Damage(u32);

impl Damage {
    /// Takes a bit that the checksum reveals even to a receiver that has to guess the IPv4 id.
    pub fn apply(self, envelope: &Envelope, ip_id: u16, sealed: &mut [u8]) {
        let bits = 8 * sealed.len().saturating_sub(SPARED_BYTES);
        for bit in (0..bits).map(|step| (self.0 as usize + step) % bits) {
            let (byte, mask) = (SPARED_BYTES + bit / 8, 1 << (bit % 8));
            sealed[byte] ^= mask;
            if checksum::verify(envelope, IpId { value: ip_id, leeway: Leeway::Any }, sealed)
                .is_none()
            {
                return;
            }
            sealed[byte] ^= mask;
        }
    }
}

pub struct FaultInjector {
    faults: Faults,
    random: fastrand::Rng,
    random_for_notifications: fastrand::Rng,
    /// The packets in the order in which they leave, each with its earliest time.
    queue: VecDeque<(Time, DelayedPacket)>,
    /// Whether the last of them waits to be overtaken.
    last_is_late: bool,
}

impl FaultInjector {
    pub fn new(faults: Faults, seed: u64) -> Self {
        let [random, random_for_notifications] = [seed, !seed].map(fastrand::Rng::with_seed);
        Self {
            faults,
            random,
            random_for_notifications,
            queue: VecDeque::new(),
            last_is_late: false,
        }
    }

    /// Goes on as a new one would. What is queued waits no longer than the new delay.
    pub fn replace(&mut self, faults: Faults, seed: u64, now: Time) {
        let latest = faults.delay.as_ref().map_or(now, |delay| now + *delay.end());
        let queue = self.queue.drain(..).map(|(due, packet)| (due.min(latest), packet)).collect();
        *self = Self { queue, ..Self::new(faults, seed) };
    }

    pub fn is_idle(&self) -> bool {
        !self.faults.any() && self.queue.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.queue.len() < MAX_QUEUED
    }

    /// Decides a packet's fate, and queues what is left of it.
    pub fn accept(&mut self, mut packet: DelayedPacket, now: Time) {
        let Faults { drop, duplicate, reorder, corrupt, ecn, .. } = self.faults;
        let is_notification =
            packet.path.envelope.protocol == Protocol::Roce && roce::is_notification(&packet.bytes);
        let random =
            if is_notification { &mut self.random_for_notifications } else { &mut self.random };
        // Every number is drawn for every packet, so that one fault does not shift another.
        let [drop, duplicate, reorder, corrupt, ecn] =
            [drop, duplicate, reorder, corrupt, ecn].map(|rate| random.f64() < rate);
        let (damage, spread) = (Damage(random.u32(..)), random.f64());
        if drop {
            return PROCESS.increment(Counter::InjectedDrops);
        }
        let mut due = now;
        if let Some(delay) = &self.faults.delay {
            due = now + *delay.start() + (*delay.end() - *delay.start()).mul_f64(spread);
            PROCESS.increment(Counter::InjectedDelays);
        }
        if ecn {
            packet.path.envelope.traffic_class |= ECN_CE;
            PROCESS.increment(Counter::InjectedEcnMarks);
        }
        let overtaken = std::mem::take(&mut self.last_is_late).then(|| self.queue.pop_back());
        if duplicate {
            self.queue.push_back((due, packet.clone()));
            PROCESS.increment(Counter::InjectedDuplicates);
        }
        if corrupt {
            packet.damage = Some(damage);
            PROCESS.increment(Counter::InjectedCorruptions);
        }
        if let Some((_, overtaken)) = overtaken.flatten() {
            self.queue.extend([(due, packet), (due, overtaken)]);
            PROCESS.increment(Counter::InjectedReorders);
        } else {
            self.queue.push_back((if reorder { due + REORDER_WAIT } else { due }, packet));
            self.last_is_late = reorder;
        }
    }

    /// When the next packet is to leave.
    pub fn deadline(&self) -> Option<Time> {
        self.queue.front().map(|&(due, _)| due)
    }

    /// Offers `send` the packets that are due at `time`, until it returns false for one.
    pub fn release(&mut self, time: Time, mut send: impl FnMut(&DelayedPacket) -> bool) {
        while self.queue.front().is_some_and(|(due, packet)| *due <= time && send(packet)) {
            self.queue.pop_front();
        }
        self.last_is_late &= !self.queue.is_empty();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::captures;
    use std::time::Duration;

    #[test]
    fn a_notification_shifts_the_fate_of_no_other_packet() {
        const CNP: u8 = 0x81;
        let path = Path { envelope: captures::read("rc-send")[0].envelope, slot: None };
        let survivors = |notified_at: u8| {
            let mut injector = FaultInjector::new(Faults { drop: 0.5, ..Faults::default() }, 1);
            let (before, after) = (0..notified_at, notified_at..100);
            for first in before.chain([CNP]).chain(after) {
                let packet =
                    DelayedPacket { path, bytes: vec![first], header_len: 1, damage: None };
                injector.accept(packet, Time(0));
            }
            let firsts = injector.queue.iter().map(|(_, packet)| packet.bytes[0]);
            firsts.filter(|&first| first != CNP).collect::<Vec<_>>()
        };
        assert_eq!(survivors(10), survivors(90));
    }

    /// The numbers of the packets that leave when 0 to `count` are sent at one instant.
    fn outcome(faults: &Faults, seed: u64, count: usize, until: Time) -> Vec<usize> {
        let path = Path { envelope: captures::read("rc-send")[0].envelope, slot: None };
        let (mut injector, mut numbers) = (FaultInjector::new(faults.clone(), seed), Vec::new());
        for number in 0..count {
            let packet =
                DelayedPacket { path, bytes: Vec::new(), header_len: number, damage: None };
            injector.accept(packet, Time(0));
        }
        injector.release(until, |packet| {
            numbers.push(packet.header_len);
            true
        });
        numbers
    }

    #[test]
    fn the_seed_decides_which_packets_are_dropped() {
        let faults = Faults { drop: 0.05, ..Faults::default() };
        let [first, again, other] = [1, 1, 2].map(|seed| outcome(&faults, seed, 10_000, Time(0)));
        assert!(first == again && first != other);
        assert!((9400..9600).contains(&first.len()), "{} are left", first.len());
    }

    #[test]
    fn a_reordered_packet_follows_the_next_or_leaves_alone_after_a_while() {
        let faults = Faults { reorder: 1.0, ..Faults::default() };
        assert_eq!(outcome(&faults, 0, 5, Time(0)), [1, 0, 3, 2]);
        assert_eq!(outcome(&faults, 0, 5, Time(0) + REORDER_WAIT), [1, 0, 3, 2, 4]);
    }

    #[test]
    fn a_varying_delay_keeps_the_order() {
        let (least, most) = (Duration::from_millis(2), Duration::from_millis(9));
        let faults = Faults { delay: Some(least..=most), duplicate: 1.0, ..Faults::default() };
        assert_eq!(outcome(&faults, 0, 3, Time(0) + least / 2), [0; 0]);
        assert_eq!(outcome(&faults, 0, 3, Time(0) + most), [0, 0, 1, 1, 2, 2]);
    }
}
