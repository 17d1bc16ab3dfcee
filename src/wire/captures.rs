//! Reads the captures in `tests/captures` for unit tests.

use super::ip::{Envelope, IPV4_HEADER, IPV6_HEADER, Ipv4Header, PROTOCOL_UET, Protocol};

/// The captures in which every packet came from Soft-RoCE or was accepted by it.
pub const VALID: [&str; 14] = [
    "cm-reject-no-listener",
    "cm-reject",
    "cm-rping",
    "rc-access-nak",
    "rc-atomic",
    "rc-read",
    "rc-rnr-nak",
    "rc-send-multi",
    "rc-send",
    "rc-write-imm",
    "rc-write",
    "uc",
    "ud-send",
    "udp-socket-rc",
];

pub struct Frame {
    pub envelope: Envelope,
    pub id: u16,
    pub ip: Vec<u8>,
    pub udp: Vec<u8>,
    /// From the first transport header to the end of the trailer.
    pub packet: Vec<u8>,
}

impl Frame {
    fn parse(datagram: &[u8]) -> Self {
        let word = |at: usize| u16::from_be_bytes([datagram[at], datagram[at + 1]]);
        let (header, protocol, start, end) = match Ipv4Header::parse(datagram) {
            Some(header) => (header, datagram[9], IPV4_HEADER, usize::from(word(2))),
            None => {
                let [src, dst] =
                    [8, 24].map(|at| <[u8; 16]>::try_from(&datagram[at..at + 16]).unwrap().into());
                let header =
                    Ipv4Header { src, dst, id: 0, traffic_class: 0, hop_limit: datagram[7] };
                (header, datagram[6], IPV6_HEADER, IPV6_HEADER + usize::from(word(4)))
            }
        };
        let Ipv4Header { src, dst, id, traffic_class, hop_limit } = header;
        let protocol = if protocol == PROTOCOL_UET { Protocol::UetIp } else { Protocol::Roce };
        let (udp, packet) = datagram[start..end].split_at(protocol.framing_len());
        Self {
            envelope: Envelope {
                protocol,
                src,
                dst,
                src_port: word(start),
                traffic_class,
                hop_limit,
            },
            id,
            ip: datagram[..start].to_vec(),
            udp: udp.to_vec(),
            packet: packet.to_vec(),
        }
    }
}

pub fn read(name: &str) -> Vec<Frame> {
    const FILE_HEADER: usize = 24;
    const RECORD_HEADER: usize = 16;
    const ETHERNET_HEADER: usize = 14;

    let path = format!("{}/tests/captures/{name}.pcap", env!("CARGO_MANIFEST_DIR"));
    let file = std::fs::read(path).unwrap();
    let mut rest = &file[FILE_HEADER..];
    let mut frames = Vec::new();
    while !rest.is_empty() {
        let len = u32::from_le_bytes(rest[8..12].try_into().unwrap()) as usize;
        let datagram = &rest[RECORD_HEADER..][ETHERNET_HEADER..len];
        frames.push(Frame::parse(datagram));
        rest = &rest[RECORD_HEADER + len..];
    }
    assert!(!frames.is_empty());
    frames
}
