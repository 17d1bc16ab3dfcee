//! The trailer of either protocol, and finding the packets in a burst that arrived unsplit.

use super::pair;
use crate::wire::ip::{Envelope, Protocol};
use crate::wire::{self, TRAILER, icrc, roce, uet};

pub const MIN_PACKET: usize = roce::BTH_LEN + TRAILER;
pub const MAX_PACKET: usize = wire::MAX_HEADER + wire::MAX_PAYLOAD + TRAILER;

/// The IPv4 id of a packet.
#[derive(Clone, Copy, Debug)]
pub struct IpId {
    pub value: u16,
    /// Otherwise it is a guess.
    pub is_known: bool,
}

/// Writes the trailer into the last bytes of `packet`.
pub fn seal(envelope: &Envelope, ip_id: u16, packet: &mut [u8]) {
    if let Some((body, trailer)) = packet.split_last_chunk_mut() {
        *trailer = match envelope.protocol {
            Protocol::Roce => icrc::compute(envelope, ip_id, body),
            Protocol::UetUdp | Protocol::UetIp => uet_trailer(envelope, body),
        };
    }
}

/// Adds a trailer to a packet that travels alone.
pub fn sealed(envelope: &Envelope, mut packet: Vec<u8>) -> Vec<u8> {
    packet.extend([0; TRAILER]);
    seal(envelope, 0, &mut packet);
    packet
}

/// The reverse of `sealed`, if the trailer is right.
pub fn unsealed<'a>(envelope: &Envelope, packet: &'a [u8]) -> Option<&'a [u8]> {
    verify(envelope, IpId { value: 0, is_known: true }, packet)?;
    Some(&packet[..packet.len() - TRAILER])
}

/// Returns the packet's IPv4 id if its trailer is right.
pub fn verify(envelope: &Envelope, id: IpId, packet: &[u8]) -> Option<u16> {
    let (body, trailer) = packet.split_last_chunk()?;
    match envelope.protocol {
        Protocol::Roce => icrc::verify(envelope, id.value, id.is_known, packet),
        Protocol::UetUdp | Protocol::UetIp => {
            (uet_trailer(envelope, body) == *trailer).then_some(id.value)
        }
    }
}

fn uet_trailer(envelope: &Envelope, body: &[u8]) -> [u8; TRAILER] {
    uet::crc(envelope.src, envelope.dst, &envelope.framing(body.len() + TRAILER), body)
        .to_be_bytes()
}

/// The bytes that all packets of a burst have in common: the QP, or the PDC ids (but for the
/// part that counts packets under SYN).
pub fn flow(protocol: Protocol, packet: &[u8]) -> Option<&[u8]> {
    match protocol {
        Protocol::Roce => packet.get(roce::DEST_QP_OFFSET..roce::DEST_QP_OFFSET + 3),
        Protocol::UetUdp | Protocol::UetIp => packet.get(8..10),
    }
}

/// The length of the first packet in `bytes`, if that is a burst. The next packet repeats the
/// flow or is the ACK of a pair, and the checksum confirms the boundary. `hint` is tried first.
pub fn first_of_burst(envelope: &Envelope, id: IpId, bytes: &[u8], hint: usize) -> Option<usize> {
    /// Payload can imitate the flow at any offset, and each try costs a checksum.
    const MAX_TRIES: usize = 1100;
    let ours = flow(envelope.protocol, bytes)?;
    let step = if envelope.protocol == Protocol::Roce { 4 } else { 1 };
    let lengths = MIN_PACKET..=bytes.len().checked_sub(MIN_PACKET)?.min(MAX_PACKET);
    // Linux numbers the segments of a burst from 0, so here the id is never open to choice.
    let id = IpId { is_known: true, ..id };
    let hint = lengths.contains(&hint).then_some(hint);
    hint.into_iter()
        .chain(lengths.step_by(step))
        .filter(|&len| {
            flow(envelope.protocol, &bytes[len..]) == Some(ours)
                || pair::is_turned(envelope.protocol, bytes, len)
        })
        .take(MAX_TRIES)
        .find(|&len| verify(envelope, id, &bytes[..len]).is_some())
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
            let (burst, id) = (packet.repeat(3), IpId { value: 0, is_known: false });
            assert_eq!(first_of_burst(&envelope, id, &burst, 64), Some(packet.len()));
            assert_eq!(first_of_burst(&envelope, id, &packet, 0), None);
        }
    }
}
