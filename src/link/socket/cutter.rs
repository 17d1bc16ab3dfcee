//! Cutting datagrams, which may be bursts, into checked packets.

#[cfg(any(test, fuzzing))]
pub mod fuzz;

use super::checksum::{self, IpId};
use super::pair;
use crate::host::counters::Counter;
use crate::link::Flow;
use crate::transport::Packet;
use crate::wire::TRAILER;
use crate::wire::ip::Envelope;
use std::collections::VecDeque;
use std::ops::Range;

/// What is left of a datagram.
pub struct Pending {
    pub envelope: Envelope,
    pub bytes: Range<usize>,
    pub id: IpId,
    /// The length of its packets, once that is known.
    pub segment: Option<usize>,
}

pub struct Cutter {
    pending: VecDeque<Pending>,
    /// The packet length in the last burst that we had to cut ourselves.
    last_segment: usize,
}

impl Cutter {
    /// For up to `datagrams` at a time, of which a pair splits in two.
    pub fn new(datagrams: usize) -> Self {
        Self { pending: VecDeque::with_capacity(datagrams + 1), last_segment: 0 }
    }

    pub fn add(&mut self, datagram: Pending) {
        self.pending.push_back(datagram);
    }

    pub fn has_packet(&self) -> bool {
        !self.pending.is_empty()
    }

    /// The datagrams lie in `buffer`. Returns how many packets were taken, and how many dropped.
    pub fn drain(
        &mut self,
        buffer: &[u8],
        deliver: &mut impl FnMut(&Packet<'_>) -> Flow,
    ) -> (u64, u64) {
        let (mut taken, mut dropped) = (0, 0);
        while let Some(pending) = self.pending.front_mut() {
            let bytes = &buffer[pending.bytes.clone()];
            let (len, id) = pending.next_packet(bytes, &mut self.last_segment);
            if let Some(id) = id {
                if pair::is_turned(pending.envelope.protocol, bytes, len) {
                    let (cut, id) = (pending.bytes.start + len, IpId::after(id));
                    let ack = Pending { bytes: cut..pending.bytes.end, id, ..*pending };
                    pending.bytes.end = cut;
                    self.pending.push_front(ack);
                    continue;
                }
                if deliver(&Packet::new(pending.envelope, &bytes[..len - TRAILER])) == Flow::Wait {
                    break;
                }
                (pending.id.value, taken) = (id, taken + 1);
            } else {
                let is_runt = len < checksum::MIN_PACKET;
                if is_runt { Counter::MalformedPackets } else { Counter::CrcErrors }.increment();
                dropped += 1;
            }
            pending.id = IpId::after(pending.id.value);
            pending.bytes.start += len;
            if pending.bytes.is_empty() {
                self.pending.pop_front();
            }
        }
        (taken, dropped)
    }
}

impl Pending {
    /// The length of the next packet in `bytes`, and its IPv4 id if it is sound.
    fn next_packet(&mut self, bytes: &[u8], hint: &mut usize) -> (usize, Option<u16>) {
        let len = self.segment.map_or(bytes.len(), |segment| segment.min(bytes.len()));
        let fits = (checksum::MIN_PACKET..=checksum::MAX_PACKET).contains(&len);
        let verify = |id| fits.then(|| checksum::verify(&self.envelope, id, &bytes[..len]))?;
        if self.segment.is_some() {
            return (len, verify(self.id));
        }
        // Solving for the id comes last, since one burst in 65536 would pass for a packet.
        if let Some(id) = verify(IpId::exactly(self.id.value)) {
            return (len, Some(id));
        }
        if let Some(first) = checksum::first_of_burst(&self.envelope, self.id.value, bytes, *hint) {
            (self.segment, *hint) = (Some(first), first);
            return (first, Some(self.id.value));
        }
        (len, verify(self.id))
    }
}
