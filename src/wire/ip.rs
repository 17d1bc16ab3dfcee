//! The IP and UDP headers around a transport packet, and GIDs as addresses.

use arrayvec::ArrayVec;
use std::net::{IpAddr, Ipv6Addr};

pub const UDP_HEADER: usize = 8;
pub const IPV4_HEADER: usize = 20;
pub const IPV6_HEADER: usize = 40;
pub const PROTOCOL_UDP: u8 = 17;
/// The experimental protocol number that the UET reference implementation uses.
pub const PROTOCOL_UET: u8 = 253;
/// The ECN field of a traffic class, and its "congestion experienced" value.
pub const ECN_CE: u8 = 0b11;
pub const ECN_CAPABLE: u8 = 0b10;
/// What Linux takes from the route when a program gives none.
pub const DEFAULT_HOP_LIMIT: u8 = 64;
const DONT_FRAGMENT: u16 = 0x4000;

/// What a packet is, and so how it is framed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Roce,
    UetUdp,
    UetIp,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Roce, Self::UetUdp, Self::UetIp];

    pub const fn udp_port(self) -> Option<u16> {
        match self {
            Self::Roce => Some(4791),
            Self::UetUdp => Some(4793),
            Self::UetIp => None,
        }
    }

    pub const fn ip_protocol(self) -> u8 {
        if self.udp_port().is_some() { PROTOCOL_UDP } else { PROTOCOL_UET }
    }

    /// Length of the UDP or entropy header.
    pub const fn framing_len(self) -> usize {
        if self.udp_port().is_some() { UDP_HEADER } else { 4 }
    }
}

/// Everything below the transport headers: what a sender chooses and a receiver learns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub protocol: Protocol,
    /// Of the same family as `dst`.
    pub src: IpAddr,
    pub dst: IpAddr,
    /// The UDP source port, or UET's entropy value.
    pub src_port: u16,
    /// DSCP and ECN.
    pub traffic_class: u8,
    pub hop_limit: u8,
}

impl Envelope {
    /// The UDP header (with no checksum) or entropy header of a packet of `len` bytes, counted
    /// from its first transport header to the end of its trailer.
    #[inline]
    pub fn framing(&self, len: usize) -> ArrayVec<u8, UDP_HEADER> {
        let mut header = ArrayVec::from(self.udp_header(len));
        header.truncate(self.protocol.framing_len());
        header
    }

    #[inline]
    pub(super) fn udp_header(&self, len: usize) -> [u8; UDP_HEADER] {
        let port = u64::from(self.protocol.udp_port().unwrap_or(0));
        let word = u64::from(self.src_port) << 48 | port << 32 | ((len + UDP_HEADER) as u64) << 16;
        word.to_be_bytes()
    }

    /// The framing of this very packet, with a checksum if it is UDP.
    pub fn checked_framing(&self, packet: &[u8]) -> ArrayVec<u8, UDP_HEADER> {
        let mut header = self.framing(packet.len());
        if self.protocol.udp_port().is_some() {
            // The 0xffff that maps an IPv4 address is a zero in this arithmetic.
            let (src, dst, len) = (gid_of(self.src), gid_of(self.dst), &header[4..6]);
            let checksum =
                internet_checksum(&[&src, &dst, len, &[0, PROTOCOL_UDP], &header, packet]);
            header[6..]
                .copy_from_slice(&if checksum == 0 { u16::MAX } else { checksum }.to_be_bytes());
        }
        header
    }

    /// The IP header of such a packet. `id` matters to IPv4 alone.
    pub fn ip_header(&self, len: usize, id: u16) -> ArrayVec<u8, IPV6_HEADER> {
        let unchecked = self.ipv4_header(len, id, 0);
        match unchecked.and_then(|header| self.ipv4_header(len, id, internet_checksum(&[&header])))
        {
            Some(header) => header.into_iter().collect(),
            None => self.ipv6_header(len, 0).into(),
        }
    }

    /// `None` if the addresses are of IPv6.
    #[inline]
    pub(super) fn ipv4_header(
        &self,
        len: usize,
        id: u16,
        checksum: u16,
    ) -> Option<[u8; IPV4_HEADER]> {
        let (IpAddr::V4(src), IpAddr::V4(dst)) = (self.src, self.dst) else { return None };
        let len = IPV4_HEADER + self.protocol.framing_len() + len;
        let mut bytes = [0; IPV4_HEADER];
        bytes[..2].copy_from_slice(&[0x45, self.traffic_class]);
        bytes[2..4].copy_from_slice(&(len as u16).to_be_bytes());
        bytes[4..6].copy_from_slice(&id.to_be_bytes());
        bytes[6..8].copy_from_slice(&DONT_FRAGMENT.to_be_bytes());
        bytes[8..10].copy_from_slice(&[self.hop_limit, self.protocol.ip_protocol()]);
        bytes[10..12].copy_from_slice(&checksum.to_be_bytes());
        bytes[12..16].copy_from_slice(&src.octets());
        bytes[16..].copy_from_slice(&dst.octets());
        Some(bytes)
    }

    #[inline]
    pub(super) fn ipv6_header(&self, len: usize, flow_label: u32) -> [u8; IPV6_HEADER] {
        let first = 6 << 28 | u32::from(self.traffic_class) << 20 | flow_label;
        let mut bytes = [0; IPV6_HEADER];
        bytes[..4].copy_from_slice(&first.to_be_bytes());
        bytes[4..6].copy_from_slice(&((self.protocol.framing_len() + len) as u16).to_be_bytes());
        bytes[6..8].copy_from_slice(&[self.protocol.ip_protocol(), self.hop_limit]);
        bytes[8..24].copy_from_slice(&gid_of(self.src));
        bytes[24..].copy_from_slice(&gid_of(self.dst));
        bytes
    }

    /// The 40 bytes that a UD receive starts with. An IPv4 header takes the second half
    /// (IBTA annex A17.4.5.2).
    pub fn grh(&self, len: usize) -> [u8; IPV6_HEADER] {
        let header = self.ip_header(len, 0);
        let mut grh = [0; IPV6_HEADER];
        grh[IPV6_HEADER - header.len()..].copy_from_slice(&header);
        grh
    }

    /// The envelope of an answer that starts its own way back, with nothing of this one's.
    pub fn answer(&self) -> Self {
        Self { traffic_class: 0, hop_limit: DEFAULT_HOP_LIMIT, ..self.reversed() }
    }

    /// The same envelope, the other way.
    pub fn reversed(&self) -> Self {
        Self { src: self.dst, dst: self.src, ..*self }
    }
}

/// The fields of an IPv4 header that a receiver needs.
#[derive(Clone, Copy, Debug)]
pub struct Ipv4Header {
    pub src: IpAddr,
    pub dst: IpAddr,
    /// Zero if the packet may be fragmented. Both protocols forbid that, so its sender's kernel has
    /// written another header than it was asked for, as gVisor does.
    pub id: u16,
    pub traffic_class: u8,
    pub hop_limit: u8,
}

impl Ipv4Header {
    /// Returns `None` for anything but the option-less header that both protocols require.
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let header: &[u8; IPV4_HEADER] = packet.first_chunk()?;
        let address = |at: usize| IpAddr::from([0, 1, 2, 3].map(|i| header[at + i]));
        let word = |at: usize| u16::from_be_bytes([header[at], header[at + 1]]);
        (header[0] == 0x45).then(|| Self {
            src: address(12),
            dst: address(16),
            id: if word(6) & DONT_FRAGMENT != 0 { word(4) } else { 0 },
            traffic_class: header[1],
            hop_limit: header[8],
        })
    }
}

/// Only the last part may have an odd length. The sum is the same in either byte order (RFC 1071).
#[inline]
fn internet_checksum(parts: &[&[u8]]) -> u16 {
    let mut sum = 0;
    for part in parts {
        let ((words, rest), mut last) = (part.as_chunks(), [0; 4]);
        last[..rest.len()].copy_from_slice(rest);
        sum += words
            .iter()
            .chain([&last])
            .map(|&word| u64::from(u32::from_ne_bytes(word)))
            .sum::<u64>();
    }
    while sum >> 16 != 0 {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    !u16::from_be(sum as u16)
}

/// An address as a GID: IPv4 is mapped into `::ffff:0:0/96`.
pub fn gid_of(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
        IpAddr::V6(v6) => v6.octets(),
    }
}

/// The address that a GID names. Besides the mapped form, IPv4 appears as
/// `ff0e::ffff:a.b.c.d` in multicast GIDs and as `::a.b.c.d` in Ultra Ethernet programs.
pub fn address_of(gid: [u8; 16]) -> IpAddr {
    match gid {
        [0xff, 0x0e, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, a @ 224..240, b, c, d]
        | [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, a @ 1..=255, b, c, d] => IpAddr::from([a, b, c, d]),
        _ => Ipv6Addr::from(gid).to_canonical(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::captures;

    #[test]
    fn headers_equal_those_of_soft_roce() {
        for frame in captures::read("rc-send-multi") {
            assert_eq!(frame.envelope.ip_header(frame.packet.len(), frame.id)[..], frame.ip);
            assert_eq!(frame.envelope.framing(frame.packet.len())[..], frame.udp);
        }
    }

    #[test]
    fn every_spelling_of_an_ipv4_gid_is_understood() {
        for (gid, address) in [
            ("::ffff:10.0.0.1", "10.0.0.1"),
            ("::10.0.0.1", "10.0.0.1"),
            ("ff0e::ffff:239.1.2.3", "239.1.2.3"),
            ("::1", "::1"),
            ("ff0e::1", "ff0e::1"),
        ] {
            let gid = gid.parse::<Ipv6Addr>().unwrap().octets();
            assert_eq!(address_of(gid), address.parse::<IpAddr>().unwrap());
        }
    }
}
