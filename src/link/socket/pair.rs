//! Letting an ACK and the answer behind it share one burst, between processes of one host.
//!
//! That saves a system call at each end of a round trip. Only the last packet of a burst may be
//! shorter, so the two travel in the other order, and the receiver turns them back.

use crate::wire::ip::Protocol;
use crate::wire::{TRAILER, roce, uet};

/// Whether two packets are such a pair, in the order in which they were sent. The first has its
/// trailer; of a UET answer, the headers are enough.
pub fn is_pair(protocol: Protocol, ack: &[u8], answer: &[u8]) -> bool {
    match protocol {
        Protocol::Roce => roce::is_ack_and_answer(ack, answer),
        Protocol::UetUdp | Protocol::UetIp => {
            ack.len() == uet::pds::USUAL_ACK_LEN + TRAILER
                && uet::pds::is_ack_and_answer(ack, answer)
        }
    }
}

/// Whether a burst is a pair that was turned round, with an answer of `len` bytes.
pub fn is_turned(protocol: Protocol, burst: &[u8], len: usize) -> bool {
    burst.len() <= 2 * len && is_pair(protocol, &burst[len..], &burst[..len])
}

#[cfg(test)]
mod tests {
    use crate::link::socket::checksum;
    use crate::wire::ip::{Envelope, Protocol};
    use crate::wire::{captures, uet};

    #[test]
    fn an_unsplit_uet_pair_is_cut_unless_its_ack_reports_congestion() {
        let envelope =
            Envelope { protocol: Protocol::UetUdp, ..captures::read("rc-send")[0].envelope };
        let packet = |prologue: u16, pdc: u8, len: usize| {
            let mut bytes = vec![pdc; len];
            bytes[..2].copy_from_slice(&prologue.to_be_bytes());
            checksum::sealed(&envelope, bytes)
        };
        let request = packet(0x1188, 1, 64);
        for (prologue, cut) in [(0x4200, Some(request.len())), (0x4220, None)] {
            let burst = [&request[..], &packet(prologue, 2, uet::pds::USUAL_ACK_LEN)].concat();
            assert_eq!(checksum::first_of_burst(&envelope, 0, &burst, 0), cut);
        }
    }
}
