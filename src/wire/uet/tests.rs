use proptest::prelude::*;

use super::pds::{self, Destination, Mode, Subject};
use super::ses::{self, Opcode, Position, ResponseOpcode, ReturnCode};
use super::*;

const INITIATOR: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));
const TARGET: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 2));

fn crc(src: IpAddr, dst: IpAddr, framing: &[u8], packet: &[u8]) -> u32 {
    Crc::Castagnoli.append(header_crc(src, dst, framing), packet)
}

fn hex(text: &str) -> Vec<u8> {
    hex::decode(String::from_iter(text.split_whitespace())).unwrap()
}

fn emit(packet: &Packet) -> Vec<u8> {
    [&headers(&packet.pds, &packet.ses), packet.payload].concat()
}

/// Checks both directions of the codec against `text`, and gives the bytes.
fn check(text: &str, packet: Packet) -> Vec<u8> {
    let bytes = hex(text);
    assert_eq!(emit(&packet), bytes);
    assert_eq!(Packet::parse(&bytes), Ok(packet));
    bytes
}

const ACK: pds::Ack = pds::Ack {
    ecn_marked: false,
    retransmitted: false,
    close_requested: false,
    clear_requested: false,
    cack_psn: Psn(0x12345),
    subject: Subject::Packet(Psn(0x12345)),
    spdcid: 9,
    dpdcid: 1,
    state: None,
    next_start: None,
};

#[test]
fn a_send_that_opens_a_pdc() {
    let pds = Pds::Request(pds::Request {
        mode: Mode::Rud,
        retransmitted: false,
        ack_requested: true,
        psn: Psn(0x12345),
        clear_psn: Psn(0x12344),
        spdcid: 1,
        destination: Destination::Syn { offset: 0 },
    });
    let ses = Ses::Request(ses::Request {
        format: ses::Format::Standard,
        opcode: Opcode::SEND,
        delivery_complete: false,
        initiator_error: false,
        relative: true,
        position: Position::First { header_data: Some(0x1122_3344_5566_7788) },
        last: true,
        message_id: 7,
        generation: 0,
        job_id: 1,
        pid_on_fep: 2,
        resource_index: 15,
        buffer_offset: 0,
        initiator: 16,
        key: 0,
        length: 4,
    });
    let bytes = check(
        "118cffff 00012345 00010000
         050f0007 00000001 0002000f 00000000 00000000 00000010 00000000 00000000
         11223344 55667788 00000004 70696e67",
        Packet { pds, ses, payload: b"ping" },
    );
    assert_eq!(crc(INITIATOR, TARGET, &hex("c00112b9 00480000"), &bytes), 0x1837_bfce);
    assert_eq!(crc(INITIATOR, TARGET, &entropy_header(0xc001), &bytes), 0x5e59_dfbb);
}

#[test]
fn the_ack_of_that_send() {
    let ses = Ses::Response(ses::Response {
        opcode: ResponseOpcode::DEFAULT,
        code: ReturnCode::OK,
        message_id: 7,
        generation: 0,
        job_id: 1,
        modified_length: 4,
    });
    let bytes = check(
        "3a000000 00012345 00090001 00010007 00000001 00000004",
        Packet { pds: Pds::Ack(ACK), ses, payload: &[] },
    );
    assert_eq!(crc(TARGET, INITIATOR, &hex("c00112b9 00240000"), &bytes), 0xc106_9de1);
    assert_eq!(crc(TARGET, INITIATOR, &entropy_header(0xc001), &bytes), 0x9ac6_31d8);
}

#[test]
fn an_ack_with_congestion_state_and_read_data() {
    let nscc = pds::Nscc {
        service_time: 0x0102,
        restore_window: true,
        window_penalty: 3,
        received: 0x04_0506,
        out_of_order: 2,
    };
    let state = pds::AckState {
        window: 8,
        sack_base: Psn(0x12340),
        sack: 0x17f,
        nscc: Some(nscc),
        is_from_ferrule: false,
    };
    let pds = Pds::Ack(pds::Ack {
        ecn_marked: true,
        clear_requested: true,
        subject: Subject::Packet(Psn(0x12348)),
        state: Some(state),
        ..ACK
    });
    let ses = Ses::Data(ses::Data {
        code: ReturnCode::OK,
        response_id: 6,
        job_id: 1,
        read_id: 7,
        payload_len: 2,
        modified_length: 0x1002,
        offset: 0x1000,
    });
    check(
        "42a20003 00012345 00090001 0008fffb 00000000 0000017f 0102 83040506 0002
         02010006 00000001 00070002 00001002 00001000 6869",
        Packet { pds, ses, payload: b"hi" },
    );
}

#[test]
fn a_nack_and_a_control_packet() {
    let nack = Pds::Nack(pds::Nack {
        ecn_marked: false,
        retransmitted: true,
        code: pds::NackCode::OUT_OF_ORDER,
        psn: Psn(5),
        spdcid: 9,
        dpdcid: 1,
        payload: 3,
    });
    check(
        "50100d00 00000005 00090001 00000003",
        Packet { pds: nack, ses: Ses::None, payload: &[] },
    );
    let close = Pds::Control(pds::Control {
        kind: pds::ControlKind::CLOSE,
        mode: Mode::Rud,
        retransmitted: false,
        ack_requested: true,
        probe_opaque: 0,
        psn: Psn(6),
        spdcid: 1,
        destination: Destination::Pdc(9),
        payload: 0,
    });
    check(
        "5a080000 00000006 00010009 00000000",
        Packet { pds: close, ses: Ses::None, payload: &[] },
    );
}

#[test]
fn rudi_uud_and_the_ack_of_an_encrypted_close() {
    let rudi = pds::Rudi { is_response: false, ecn_marked: false, retransmitted: false, id: 6 };
    let request = |opcode| ses::Request {
        relative: true,
        message_id: 1,
        job_id: 1,
        resource_index: 15,
        initiator: 16,
        ..ses::Request::bare(opcode, 0)
    };
    let read = ses::Request {
        position: Position::Later { offset: 0x800, payload_len: 52 },
        buffer_offset: 5,
        key: 0x8001 << 48,
        length: 2100,
        ..request(Opcode::READ)
    };
    check(
        "21800000 00000006 020a0001 00000001 0000000f 00000000 00000005 00000010 80010000 00000000
         00000034 00000800 00000834",
        Packet { pds: Pds::Rudi(rudi), ses: Ses::Request(read), payload: &[] },
    );
    let pds = Pds::Rudi(pds::Rudi { is_response: true, ..rudi });
    check("28000000 00000006", Packet { pds, ses: Ses::None, payload: &[] });
    let small = ses::Request {
        format: ses::Format::Small,
        message_id: 0,
        length: 2,
        ..request(Opcode::SEND)
    };
    check(
        "30800000 050b0002 00000001 0000000f 00000000 00000000 6869",
        Packet {
            pds: Pds::Uud,
            ses: Ses::Request(ses::Request { initiator: 0, ..small }),
            payload: b"hi",
        },
    );
    let pds = Pds::Ack(pds::Ack {
        cack_psn: Psn(0x52f6_40d1),
        subject: Subject::Packet(Psn(0x52f6_40d2)),
        spdcid: 1,
        next_start: Some(Psn(0x52f6_40d2)),
        ..ACK
    });
    check("38400001 52f640d1 00010001 52f640d2", Packet { pds, ses: Ses::None, payload: &[] });
}

#[test]
fn the_crc_covers_ipv6_addresses_in_one_run() {
    let (src, dst) = (std::net::Ipv6Addr::LOCALHOST, "2001:db8::2".parse().unwrap());
    let run = [&src.octets()[..], &std::net::Ipv6Addr::octets(&dst), b"head", b"body"].concat();
    assert_eq!(crc(src.into(), dst.into(), b"head", b"body"), crc32c::crc32c(&run));
}

/// Random bytes that are mostly packets: the PDS type and the next header are likely ones.
fn plausible_bytes() -> impl Strategy<Value = Vec<u8>> {
    (2..15u16, 0..7u16, proptest::collection::vec(any::<u8>(), 90)).prop_map(
        |(kind, next_header, mut bytes)| {
            let prologue = kind << 11 | next_header << 7 | u16::from(bytes[1] & 0x7f);
            bytes[..2].copy_from_slice(&prologue.to_be_bytes());
            // SES version 0 wherever that header may begin, and NSCC in an ACK_CC.
            for ses_start in [4, 8, 12, 16, 32] {
                bytes[ses_start + 1] &= 0x3f;
            }
            bytes[12] &= 0x0f;
            bytes
        },
    )
}

proptest! {
    #[test]
    fn what_parses_survives_a_round_trip(bytes in plausible_bytes()) {
        const ACK_CCX: u8 = 9;
        if let Ok(packet) = Packet::parse(&bytes) && bytes[0] >> 3 != ACK_CCX {
            let again = emit(&packet);
            prop_assert_eq!(Packet::parse(&again), Ok(packet));
        }
    }

    #[test]
    fn a_packet_cut_inside_its_headers_is_refused(bytes in plausible_bytes()) {
        if let Ok(packet) = Packet::parse(&bytes) {
            for len in 0..bytes.len() - packet.payload.len() {
                prop_assert_eq!(Packet::parse(&bytes[..len]), Err(Error::Truncated));
            }
        }
    }

    #[test]
    fn psn_order_holds_across_the_wrap(before_wrap in 0..1000u32, distance in 1..1u32 << 31) {
        let earlier = Psn(u32::MAX - before_wrap);
        let later = earlier + distance;
        prop_assert_eq!(later.since(earlier), distance as i32);
        prop_assert!(later.is_after(earlier) && !earlier.is_after(later));
        prop_assert_eq!(later - distance, earlier);
    }
}
