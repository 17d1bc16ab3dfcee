//! Everything that packets for this process arrive on.

use super::ring::{self, Corrupt};
use super::socket::{Port, SocketReader};
use crate::host::counters::Counter;
use crate::host::log::warning;
use crate::host::mapping::Mapping;
use crate::transport::Packet;
use crate::wire::{self, ip::Envelope};
use std::net::IpAddr;
use std::sync::Arc;

/// The most packets that one ring gives in one pass. A lone writer should get its ACKs early, so
/// that it keeps copying. Each of many may have to be woken, which should be worth a whole window.
const LONE_TURN: u64 = 32;
const SHARED_TURN: u64 = 128;
/// More packets than a ring or a socket holds, yet an end if a peer keeps sending.
const MOST_QUEUED: u64 = 1 << 15;
/// A socket that has been silent for this many passes is read only now and then, so that its
/// system call does not slow down a program that uses shared memory. The interval counts passes and
/// packets, since a pass over many busy rings is long.
const WARM_PASSES: u32 = 1 << 14;
const COLD_INTERVAL: u64 = 512;

/// What the receiver of a packet wants next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Taken,
    /// Offer this packet again later, and none behind it until then.
    Wait,
}

pub(super) struct Ring {
    /// The switchboard's name for the connection that it came on.
    pub caller: u64,
    pub reader: ring::Reader<Mapping>,
    pub src: IpAddr,
    pub dst: IpAddr,
    /// Its writer has gone, or it is corrupt. It is removed once it is empty.
    pub closed: bool,
}

#[derive(Default)]
pub struct Inbox {
    rings: Vec<Ring>,
    /// Each with the pass in which it last gave a packet.
    sockets: Vec<(SocketReader, u32)>,
    pass: u32,
    /// How much of `COLD_INTERVAL` has gone by.
    neglect: u64,
}

impl Inbox {
    /// Fetches from the sockets; returns whether there is anything to `drain`. `thorough` reads
    /// even those that have long been silent.
    #[inline]
    pub fn collect(&mut self, thorough: bool) -> bool {
        let mut found = self.rings.iter().any(|ring| ring.reader.watch());
        self.pass = self.pass.wrapping_add(1);
        let all =
            thorough || self.neglect >= COLD_INTERVAL || self.rings.is_empty() && self.is_cold();
        self.neglect = if all { 0 } else { self.neglect + 1 };
        for (socket, last_packet) in &mut self.sockets {
            if (all || self.pass.wrapping_sub(*last_packet) < WARM_PASSES) && socket.collect() {
                (found, *last_packet) = (true, self.pass);
            }
        }
        found
    }

    fn is_cold(&self) -> bool {
        self.sockets
            .iter()
            .all(|(_, last_packet)| self.pass.wrapping_sub(*last_packet) >= WARM_PASSES)
    }

    /// Offers `deliver` some of the packets that have arrived; returns how many are dealt with.
    #[inline]
    pub fn drain(&mut self, deliver: &mut impl FnMut(&Packet<'_>) -> Flow) -> u64 {
        let is_shared = self.rings.iter().filter(|ring| ring.reader.has_packet()).nth(1).is_some();
        let turn = if is_shared { SHARED_TURN } else { LONE_TURN };
        let rings = self.rings.iter_mut().filter(|ring| ring.reader.has_packet());
        let taken: u64 = rings.map(|ring| ring.drain(turn, deliver)).sum();
        self.neglect += taken;
        let sockets = self.sockets.iter_mut().filter(|(socket, _)| socket.has_packet());
        taken + sockets.map(|(socket, _)| socket.drain(deliver)).sum::<u64>()
    }

    /// Offers `deliver` every packet that has arrived, and perhaps some that come meanwhile.
    pub fn drain_all(&mut self, deliver: &mut impl FnMut(&Packet<'_>) -> Flow) {
        self.rings.iter_mut().for_each(|ring| _ = ring.drain(MOST_QUEUED, deliver));
        for (socket, _) in &mut self.sockets {
            let mut taken = 0;
            while taken < MOST_QUEUED
                && socket.collect()
                && let count @ 1.. = socket.drain(deliver)
            {
                taken += count;
            }
        }
    }

    /// Asks the writers of all rings to ring for their next packet. Returns false if a packet is
    /// already waiting here.
    pub fn announce_sleep(&mut self) -> bool {
        self.rings
            .retain(|ring| !ring.closed || ring.reader.peek().is_ok_and(|next| next.is_some()));
        self.rings.iter().all(|ring| ring.reader.announce_sleep())
            && !self.sockets.iter().any(|(socket, _)| socket.has_packet())
    }

    pub fn cancel_sleep(&self) {
        self.rings.iter().for_each(|ring| ring.reader.cancel_sleep());
    }

    pub(super) fn add_ring(&mut self, ring: Ring) {
        self.rings.push(ring);
    }

    pub(super) fn close_ring(&mut self, caller: u64) {
        self.rings.iter_mut().for_each(|ring| ring.closed |= ring.caller == caller);
        self.rings.retain(|ring| !ring.closed || ring.reader.has_packet());
    }

    pub(super) fn add_port(&mut self, port: Arc<Port>) {
        self.sockets.push((SocketReader::own(port), self.pass.wrapping_sub(WARM_PASSES)));
    }

    pub(super) fn remove_port(&mut self, address: IpAddr) {
        self.sockets.retain(|(socket, _)| socket.port.address != address);
    }
}

impl Ring {
    #[inline]
    fn drain(&mut self, turn: u64, deliver: &mut impl FnMut(&Packet<'_>) -> Flow) -> u64 {
        let (mut taken, mut head) = (0, [0; wire::MAX_HEADER]);
        while taken < turn {
            let (label, bytes) = match self.reader.peek() {
                Ok(Some(packet)) => packet,
                Ok(None) => break,
                Err(Corrupt) => {
                    if !std::mem::replace(&mut self.closed, true) {
                        Counter::MalformedPackets.increment();
                        warning!("a process on {} has damaged its ring; ignoring it", self.src);
                    }
                    break;
                }
            };
            let ring::Label { protocol, src_port, traffic_class, hop_limit } = label;
            let envelope = Envelope {
                protocol,
                src: self.src,
                dst: self.dst,
                src_port,
                traffic_class,
                hop_limit,
            };
            if deliver(&Packet { envelope, head: bytes.read_start(&mut head), bytes }) == Flow::Wait
            {
                break;
            }
            self.reader.pop(bytes.len());
            taken += 1;
        }
        Counter::ShmRxPackets.add(taken);
        taken
    }
}
