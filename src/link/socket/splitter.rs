//! Splitting datagrams, which may be bursts, into checked packets.

#[cfg(any(test, fuzzing))]
pub mod fuzz;

use super::checksum::{self, IpId};
use crate::host::counters::{Counter, Counters};
use crate::link::tss;
use crate::transport::Packet;
use crate::wire::ip::Envelope;
use crate::wire::{MAX_PACKET, TRAILER, uet};

/// What is known of a datagram besides its bytes.
pub struct Datagram {
    pub envelope: Envelope,
    /// Of its next packet.
    pub id: IpId,
    /// The length of its packets, once that is known.
    pub segment: Option<usize>,
}

pub struct GroSplitter {
    counters: &'static Counters,
    /// The packet length in the last burst that we had to split ourselves.
    last_segment: usize,
}

impl GroSplitter {
    pub fn new(counters: &'static Counters) -> Self {
        Self { counters, last_segment: 0 }
    }

    /// Returns how many packets it has delivered.
    pub fn split(
        &mut self,
        mut datagram: Datagram,
        mut bytes: &[u8],
        deliver: &mut impl FnMut(&Packet<'_>),
    ) -> u64 {
        let mut delivered = 0;
        loop {
            let ((len, id), trailer) = match tss::is_encrypted(&datagram.envelope, bytes) {
                true => (datagram.next_encrypted(bytes), 0),
                false => (datagram.next_packet(bytes, &mut self.last_segment), TRAILER),
            };
            if let Some(id) = id {
                deliver(&Packet::new(datagram.envelope, &bytes[..len - trailer]));
                (datagram.id.value, delivered) = (id, delivered + 1);
            } else {
                let is_runt = len < checksum::MIN_PACKET;
                self.counters.increment(if is_runt {
                    Counter::MalformedPackets
                } else {
                    Counter::CrcErrors
                });
            }
            (datagram.id, bytes) = (IpId::after(datagram.id.value), &bytes[len..]);
            if bytes.is_empty() {
                return delivered;
            }
        }
    }
}

impl Datagram {
    /// The same as `next_packet`. Only its owner can check it, but ciphertext never imitates a header: those
    /// of a burst are equal up to their counts.
    fn next_encrypted(&mut self, bytes: &[u8]) -> (usize, Option<u16>) {
        const SHARED: usize = uet::tss::OWNER_OFFSET + 2;
        let find = || {
            let (header, rest) = bytes.split_at_checked(SHARED)?;
            Some(SHARED + memchr::memmem::find(rest, header)?)
        };
        self.segment = self.segment.or_else(find);
        let len = self.segment.map_or(bytes.len(), |segment| segment.min(bytes.len()));
        (len, (checksum::MIN_PACKET..=MAX_PACKET).contains(&len).then_some(self.id.value))
    }

    /// The length of the next packet in `bytes`, and its IPv4 id if it is sound.
    fn next_packet(&mut self, bytes: &[u8], hint: &mut usize) -> (usize, Option<u16>) {
        let len = self.segment.map_or(bytes.len(), |segment| segment.min(bytes.len()));
        let fits = (checksum::MIN_PACKET..=MAX_PACKET).contains(&len);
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
