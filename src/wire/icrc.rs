//! RoCEv2's invariant CRC (IBTA annex A17.3.3): CRC-32 over the IP, UDP and transport headers
//! and the payload, with the fields that routers may change set to all ones.

use super::TRAILER;
use super::crc::Crc;
use super::ip::{Envelope, IPV4_HEADER, IPV6_HEADER, UDP_HEADER};
use super::roce::BTH_LEN;

/// The masked stand-in for InfiniBand's local route header.
const LRH: usize = 8;
const FLOW_LABEL_MASK: u32 = 0xf_ffff;

/// The trailer for `packet`, which runs from the BTH to the end of the padding.
pub fn compute(envelope: &Envelope, ip_id: u16, packet: &[u8]) -> [u8; TRAILER] {
    compute_with(envelope, ip_id, packet, Crc::append)
}

/// The same, with a stand-in for [`Crc::append`] for the bytes behind the BTH.
#[inline]
pub fn compute_with(
    envelope: &Envelope,
    ip_id: u16,
    packet: &[u8],
    append: impl FnOnce(Crc, u32, &[u8]) -> u32,
) -> [u8; TRAILER] {
    let len = packet.len() + TRAILER;
    let (bth, rest) = packet.split_first_chunk().unwrap_or((&[0; BTH_LEN], packet));
    // The lengths are constants in each branch, so that the headers are put together in registers.
    let mut head = [0xff; LRH + IPV6_HEADER + UDP_HEADER + BTH_LEN];
    let mut begin = |ip: &[u8]| {
        let (udp_at, bth_at) = (LRH + ip.len(), LRH + ip.len() + UDP_HEADER);
        head[LRH..udp_at].copy_from_slice(ip);
        head[udp_at..udp_at + 6].copy_from_slice(&envelope.udp_header(len)[..6]);
        head[bth_at..bth_at + BTH_LEN].copy_from_slice(bth);
        head[bth_at + 4] = 0xff;
        Crc::Ieee.append(0, &head[..bth_at + BTH_LEN])
    };
    let masked = Envelope { traffic_class: 0xff, hop_limit: 0xff, ..*envelope };
    let value = match masked.ipv4_header(len, ip_id, 0xffff) {
        Some(ip) => begin(&ip),
        None => begin(&masked.ipv6_header(len, FLOW_LABEL_MASK)),
    };
    append(Crc::Ieee, value, rest).to_le_bytes()
}

/// Checks a packet that still has its trailer, and returns the IPv4 id that it was sent with.
///
/// A UDP socket does not show the id. If `guess` is wrong and `exact` is false, the id is solved
/// for, which spends 16 of the checksum's 32 bits.
pub fn verify(envelope: &Envelope, guess: u16, exact: bool, packet: &[u8]) -> Option<u16> {
    let (body, trailer) = packet.split_last_chunk::<TRAILER>()?;
    let difference =
        u32::from_le_bytes(compute(envelope, guess, body)) ^ u32::from_le_bytes(*trailer);
    if difference == 0 {
        return Some(guess);
    }
    if exact || envelope.dst.is_ipv6() {
        return None;
    }
    // A CRC is linear: undo the shifting by every byte from the id on, and what remains is the
    // difference of the two ids.
    let from_id = IPV4_HEADER - 4 + UDP_HEADER + body.len();
    let residue = (0..UNSHIFT.len())
        .filter(|bit| from_id >> bit & 1 == 1)
        .fold(difference, |residue, bit| Crc::Ieee.multiply(residue, UNSHIFT[bit]));
    u16::try_from(residue).ok().map(|change| guess ^ change.swap_bytes())
}

/// Entry n is x^(-8 * 2^n): it undoes 2^n bytes.
const UNSHIFT: [u32; 17] = {
    let mut table = [0; 17];
    let mut n = 0;
    while n < table.len() {
        table[n] = Crc::Ieee.power(Crc::Ieee.inverse_of_x(), 8 << n);
        n += 1;
    }
    table
};

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::captures;

    #[test]
    fn reproduces_every_captured_trailer() {
        for frame in captures::VALID.into_iter().flat_map(captures::read) {
            let (body, trailer) = frame.packet.split_last_chunk().unwrap();
            assert_eq!(&compute(&frame.envelope, frame.id, body), trailer);
        }
    }

    #[test]
    fn solves_for_an_id_that_the_socket_hides() {
        for frame in captures::VALID.into_iter().flat_map(captures::read) {
            assert_eq!(verify(&frame.envelope, 7, false, &frame.packet), Some(frame.id));
        }
    }

    #[test]
    fn refuses_a_flipped_bit() {
        let frame = &captures::read("rc-send")[0];
        for byte in (0..frame.packet.len()).filter(|&byte| byte != 4) {
            let mut packet = frame.packet.clone();
            packet[byte] ^= 0x10;
            assert_eq!(verify(&frame.envelope, frame.id, false, &packet), None);
        }
    }

    #[test]
    fn agrees_with_soft_roce_on_which_packets_are_damaged() {
        let frames = captures::read("udp-socket-ud");
        let damaged = frames.iter().filter(|frame| {
            // Some were sent without DF, which no RoCEv2 sender does; rxe dropped those too.
            frame.ip[6] != 0x40 || verify(&frame.envelope, frame.id, true, &frame.packet).is_none()
        });
        assert_eq!((damaged.count(), frames.len()), (19, 102));
    }
}
