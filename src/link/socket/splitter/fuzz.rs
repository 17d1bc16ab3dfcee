//! The splitter's fuzz target: bursts with any content and a right trailer on each packet, of which
//! some are then damaged.

use super::*;
use crate::transport::fuzz::Script;
use crate::wire::ip::{DEFAULT_HOP_LIMIT, Protocol};

pub fn run(input: &[u8]) {
    let (script, mut splitter) =
        (&mut Script(input), GroSplitter::new(&crate::host::counters::PROCESS));
    while !script.is_over() {
        let address = if script.flag() { [10; 4].into() } else { [10; 16].into() };
        let envelope = Envelope {
            protocol: Protocol::ALL[script.below(Protocol::ALL.len())],
            src: address,
            dst: address,
            src_port: 0xc000,
            traffic_class: 0,
            hop_limit: DEFAULT_HOP_LIMIT,
        };
        let (mut burst, count, segment) = burst(&envelope, script);
        let (segment, is_damaged) = (script.flag().then_some(segment), script.flag());
        if is_damaged {
            let at = script.below(burst.len());
            burst.splice(at..(at + script.below(64)).min(burst.len()), script.bytes(64).to_vec());
        }
        let id = if script.flag() { IpId::exactly(0) } else { IpId::hidden(&envelope) };
        let mut bytes = 0;
        let packets = splitter.split(Datagram { envelope, id, segment }, &burst, &mut |packet| {
            let is_encrypted = tss::is_encrypted(&envelope, packet.head);
            bytes += packet.bytes.len() + if is_encrypted { 0 } else { TRAILER }
        }) as usize;
        assert!(bytes <= burst.len(), "a packet came twice");
        // Without the length of a segment, crafted content can pass for a trailer.
        assert!(is_damaged || segment.is_none() || (packets, bytes) == (count, burst.len()));
    }
}

/// Returns the packets end to end, their number, and the length of all but the last.
fn burst(envelope: &Envelope, script: &mut Script<'_>) -> (Vec<u8>, usize, usize) {
    let segment = checksum::MIN_PACKET + 4 * script.below(32);
    let (count, mut burst, mut packet) = (1 + script.below(4), Vec::new(), vec![0; segment]);
    for id in 0..count {
        packet.iter_mut().zip(script.bytes(16)).for_each(|(byte, new)| *byte = *new);
        if id + 1 == count {
            packet.truncate(checksum::MIN_PACKET + 4 * script.below(32));
        }
        checksum::seal(envelope, id as u16, &mut packet);
        burst.extend(&packet);
    }
    (burst, count, segment)
}

#[test]
fn no_datagram_does_harm() {
    crate::transport::fuzz::replay("burst", run);
}
