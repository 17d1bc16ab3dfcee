//! IP packets with UET in them, as a capture has them.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};

use ferrule::wire::ip::{Envelope, IPV4_HEADER, IPV6_HEADER, PROTOCOL_UDP, Protocol};
use ferrule::wire::{TRAILER, uet};

#[derive(Clone, Debug)]
pub struct Frame {
    /// The whole IP packet.
    pub ip: Vec<u8>,
    /// How much of it is in the capture.
    pub kept: usize,
}

impl Frame {
    /// What the capture lacks is filled with zeros.
    pub fn captured(mut ip: Vec<u8>) -> Self {
        let (kept, word) = (ip.len(), |at| usize::from(u16::from_be_bytes([ip[at], ip[at + 1]])));
        let whole = if ip[0] >> 4 == 4 { word(2) } else { IPV6_HEADER + word(4) };
        ip.resize(whole, 0);
        Self { ip, kept: kept.min(whole) }
    }

    /// Frames `packet`, which has its trailer. Successive values of `turn` give each framing over
    /// each version of IP.
    pub fn around(packet: &[u8], turn: usize) -> Self {
        let envelope = envelope(turn);
        let len = packet.len();
        Self::captured([&envelope.ip_header(len, 0), &*envelope.framing(len), packet].concat())
    }

    /// The same, and adds a CRC.
    pub fn with_crc(packet: &[u8], turn: usize) -> Self {
        let envelope = envelope(turn);
        let framing = envelope.framing(packet.len() + TRAILER);
        let start = uet::header_crc(envelope.src, envelope.dst, &framing);
        Self::around(&[packet, &crc32c::crc32c_append(start, packet).to_be_bytes()].concat(), turn)
    }

    pub fn is_whole(&self) -> bool {
        self.kept == self.ip.len()
    }

    fn is_ipv4(&self) -> bool {
        self.ip[0] >> 4 == 4
    }

    /// From the UDP or entropy header on.
    fn transport(&self) -> &[u8] {
        &self.ip[if self.is_ipv4() { IPV4_HEADER } else { IPV6_HEADER }..]
    }

    pub fn protocol(&self) -> Protocol {
        let is_udp = self.ip[if self.is_ipv4() { 9 } else { 6 }] == PROTOCOL_UDP;
        let port = is_udp.then(|| u16::from_be_bytes([self.transport()[2], self.transport()[3]]));
        Protocol::ALL.into_iter().find(|protocol| protocol.udp_port() == port).unwrap()
    }

    pub fn entropy(&self) -> u16 {
        u16::from_be_bytes([self.transport()[0], self.transport()[1]])
    }

    /// From the PDS or TSS header to the end of the trailer.
    pub fn packet(&self) -> &[u8] {
        &self.transport()[self.protocol().framing_len()..]
    }

    /// With only the first `len` bytes of [`Self::packet`] in the capture.
    pub fn cut(&self, len: usize) -> Self {
        Self { kept: self.ip.len() - self.packet().len() + len, ..self.clone() }
    }
}

fn envelope(turn: usize) -> Envelope {
    let address = |host: u8| match turn % 4 {
        0 | 1 => IpAddr::from(Ipv4Addr::new(192, 0, 2, host)),
        _ => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into()).into(),
    };
    Envelope {
        protocol: [Protocol::UetUdp, Protocol::UetIp][turn % 2],
        src: address(1),
        dst: address(2),
        src_port: 0xc001 + (turn % 16) as u16,
        traffic_class: 0,
        hop_limit: 64,
    }
}

/// Writes a capture into `dir`.
pub fn write(dir: &Path, frames: &[Frame]) -> PathBuf {
    const LINKTYPE_RAW: u32 = 101;
    let header = [0xa1b2_c3d4, 4 << 16 | 2, 0, 0, 1 << 16, LINKTYPE_RAW];
    let mut bytes = header.map(u32::to_le_bytes).concat();
    for Frame { ip, kept } in frames {
        bytes.extend([0, 0, *kept as u32, ip.len() as u32].map(u32::to_le_bytes).concat());
        bytes.extend(&ip[..*kept]);
    }
    let file = dir.join("built.pcap");
    fs::write(&file, bytes).unwrap();
    file
}
