//! Reads the Soft-RoCE captures in `tests/captures` for unit tests.

use super::ip::{Envelope, Ipv4Header, Protocol};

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
    /// From the BTH to the end of the ICRC.
    pub packet: Vec<u8>,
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
        let datagram = &datagram[..usize::from(u16::from_be_bytes([datagram[2], datagram[3]]))];
        let Ipv4Header { src, dst, id, traffic_class, hop_limit } =
            Ipv4Header::parse(datagram).unwrap();
        let src_port = u16::from_be_bytes([datagram[20], datagram[21]]);
        let protocol = Protocol::Roce;
        frames.push(Frame {
            envelope: Envelope { protocol, src, dst, src_port, traffic_class, hop_limit },
            id,
            ip: datagram[..20].to_vec(),
            udp: datagram[20..28].to_vec(),
            packet: datagram[28..].to_vec(),
        });
        rest = &rest[RECORD_HEADER + len..];
    }
    assert!(!frames.is_empty());
    frames
}
