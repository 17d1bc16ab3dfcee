//! The trailer of either protocol, and finding the packets in a burst that arrived unsplit.

use super::send::MAX_PACKETS;
use crate::link::tss;
use crate::wire::crc::Crc;
use crate::wire::ip::{Envelope, Protocol};
use crate::wire::{MAX_PACKET, TRAILER, icrc, roce, uet};

pub const MIN_PACKET: usize = roce::BTH_LEN + TRAILER;

/// The IPv4 id that a packet is expected to have.
#[derive(Clone, Copy, Debug)]
pub struct IpId {
    pub value: u16,
    pub leeway: Leeway,
}

/// Which other ids it may have. Each bit of leeway is a bit less of the ICRC's check, so Ferrule's
/// own packets have a UDP checksum wherever a receiver gives them any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leeway {
    None,
    /// Its place in a burst, by which Linux numbers what an unconnected UDP socket sends.
    Burst,
    /// Soft-RoCE and NICs count their packets, from anywhere.
    Any,
}

impl IpId {
    pub fn exactly(value: u16) -> Self {
        Self { value, leeway: Leeway::None }
    }

    /// For a packet from a UDP socket, which does not show the id. Kernels and NICs never send from
    /// RoCE's own port, and our UDP sockets always do.
    pub fn hidden(envelope: &Envelope) -> Self {
        let is_from_socket = Some(envelope.src_port) == envelope.protocol.udp_port();
        Self { value: 0, leeway: if is_from_socket { Leeway::Burst } else { Leeway::Any } }
    }

    /// For the packet behind one with id `previous` in a datagram. Coalescing may have joined
    /// bursts, and keeps only the first id.
    pub fn after(previous: u16) -> Self {
        Self { value: previous.wrapping_add(1), leeway: Leeway::Burst }
    }

    fn allows(self, id: u16) -> bool {
        id == self.value
            || match self.leeway {
                Leeway::None => false,
                Leeway::Burst => usize::from(id) < MAX_PACKETS,
                Leeway::Any => true,
            }
    }
}

/// Writes the trailer into the last bytes of `packet`.
pub fn seal(envelope: &Envelope, ip_id: u16, packet: &mut [u8]) {
    seal_with(envelope, ip_id, packet, Crc::append);
}

/// The same, with a stand-in for [`Crc::append`] for the part that has the payload.
#[inline]
pub fn seal_with(
    envelope: &Envelope,
    ip_id: u16,
    packet: &mut [u8],
    append: impl FnOnce(Crc, u32, &[u8]) -> u32,
) {
    if let Some((body, trailer)) = packet.split_last_chunk_mut() {
        *trailer = match envelope.protocol {
            Protocol::Roce => icrc::compute_with(envelope, ip_id, body, append),
            Protocol::UetUdp | Protocol::UetIp => uet_trailer(envelope, body, append),
        };
    }
}

/// Adds a trailer to a packet that travels alone. An encrypted one has its tag instead.
pub fn sealed(envelope: &Envelope, mut packet: Vec<u8>) -> Vec<u8> {
    if !tss::is_encrypted(envelope, &packet) {
        packet.extend([0; TRAILER]);
        seal(envelope, 0, &mut packet);
    }
    packet
}

/// The reverse of `sealed`, if the trailer is right.
pub fn unsealed<'a>(envelope: &Envelope, packet: &'a [u8]) -> Option<&'a [u8]> {
    if tss::is_encrypted(envelope, packet) {
        return Some(packet);
    }
    verify(envelope, IpId::exactly(0), packet)?;
    Some(&packet[..packet.len() - TRAILER])
}

/// Returns the packet's IPv4 id if its trailer is right.
pub fn verify(envelope: &Envelope, id: IpId, packet: &[u8]) -> Option<u16> {
    let (body, trailer) = packet.split_last_chunk()?;
    match envelope.protocol {
        Protocol::Roce => {
            let is_exact = id.leeway == Leeway::None;
            icrc::verify(envelope, id.value, is_exact, packet).filter(|&found| id.allows(found))
        }
        Protocol::UetUdp | Protocol::UetIp => {
            (uet_trailer(envelope, body, Crc::append) == *trailer).then_some(id.value)
        }
    }
}

fn uet_trailer(
    envelope: &Envelope,
    body: &[u8],
    append: impl FnOnce(Crc, u32, &[u8]) -> u32,
) -> [u8; TRAILER] {
    let framing = envelope.framing(body.len() + TRAILER);
    let value = uet::header_crc(envelope.src, envelope.dst, &framing);
    append(Crc::Castagnoli, value, body).to_be_bytes()
}

/// The bytes that all packets of a burst have in common: the QP, or the PDC ids (but for the
/// part that counts packets under SYN).
pub fn flow(protocol: Protocol, packet: &[u8]) -> Option<&[u8]> {
    match protocol {
        Protocol::Roce => packet.get(roce::DEST_QP_OFFSET..roce::DEST_QP_OFFSET + 3),
        Protocol::UetUdp | Protocol::UetIp => packet.get(8..10),
    }
}

/// The length of the first packet in `bytes`, if that is a burst. The next packet looks like one,
/// and the checksum confirms the boundary. `id` is the first's, and `hint` is tried first.
pub fn first_of_burst(envelope: &Envelope, id: u16, bytes: &[u8], hint: usize) -> Option<usize> {
    /// Payload can imitate a header at any offset, and each try costs a checksum.
    const MAX_TRIES: usize = 1100;
    let protocol = envelope.protocol;
    let step = if protocol == Protocol::Roce { 4 } else { 1 };
    let lengths = MIN_PACKET..=bytes.len().checked_sub(MIN_PACKET)?.min(MAX_PACKET);
    let looks_like_packet = |len: usize| match protocol {
        // A NIC coalesces the packets of any QPs that share their UDP ports.
        Protocol::Roce => roce::pkey(&bytes[len..]) == roce::pkey(bytes),
        Protocol::UetUdp | Protocol::UetIp => {
            flow(protocol, &bytes[len..]) == flow(protocol, bytes)
        }
    };
    let is_boundary = |&len: &usize| {
        let next = &bytes[len..bytes.len().min(2 * len)];
        // So many tries would weaken the check of a lone packet, but for the second trailer.
        verify(envelope, IpId::exactly(id), &bytes[..len]).is_some()
            && verify(envelope, IpId::after(id), next).is_some()
    };
    let hint = lengths.contains(&hint).then_some(hint);
    let candidates = hint.into_iter().chain(lengths.step_by(step));
    candidates.filter(|&len| looks_like_packet(len)).take(MAX_TRIES).find(is_boundary)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::captures;

    #[test]
    fn a_burst_is_cut_where_the_checksum_says_even_if_payload_imitates_a_header() {
        let frame = &captures::read("rc-send-multi")[0];
        let mut packet = frame.packet.clone();
        packet.copy_within(..roce::BTH_LEN, 64);
        for protocol in Protocol::ALL {
            let envelope = Envelope { protocol, ..frame.envelope };
            seal(&envelope, 0, &mut packet);
            assert_eq!(first_of_burst(&envelope, 0, &packet.repeat(3), 64), Some(packet.len()));
            assert_eq!(first_of_burst(&envelope, 0, &packet, 0), None);
        }
    }

    #[test]
    fn coalesced_packets_of_several_qps_are_cut() {
        let frame = &captures::read("rc-send")[0];
        let for_qp = |qp: u8| {
            let mut packet = frame.packet.clone();
            packet[roce::DEST_QP_OFFSET] = qp;
            seal(&frame.envelope, 0, &mut packet);
            packet
        };
        let coalesced = [2, 4, 6].map(for_qp).concat();
        assert_eq!(first_of_burst(&frame.envelope, 0, &coalesced, 0), Some(frame.packet.len()));
    }

    /// A CRC is linear, so what passes depends on the damage and its place, and not on the content.
    #[test]
    fn no_damage_within_a_byte_passes_for_another_place_in_a_burst() {
        const VARIANT_BYTE: usize = 4;
        let envelope = Envelope { src_port: 4791, ..captures::read("rc-send")[0].envelope };
        let (mut packet, id) = (vec![0; MAX_PACKET], IpId::hidden(&envelope));
        seal(&envelope, 63, &mut packet);
        assert_eq!(verify(&envelope, id, &packet), Some(63));
        for byte in (0..packet.len()).filter(|&byte| byte != VARIANT_BYTE) {
            for bits in 1..=u8::MAX {
                packet[byte] ^= bits;
                assert_eq!(verify(&envelope, id, &packet), None, "{bits:#x} in byte {byte}");
                packet[byte] ^= bits;
            }
        }
    }
}
