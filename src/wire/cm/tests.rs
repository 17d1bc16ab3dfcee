use super::*;
use crate::wire::{TRAILER, captures};
use proptest::prelude::*;
use std::net::IpAddr;

/// The headers and payload of each packet of a capture.
fn packets(name: &str) -> Vec<(Headers, Vec<u8>)> {
    let split = |frame: captures::Frame| {
        let (headers, payload) =
            Headers::parse(&frame.packet, frame.packet.len() - TRAILER).unwrap();
        (headers, frame.packet[payload].to_vec())
    };
    captures::read(name).into_iter().map(split).collect()
}

/// The messages of a capture, each of which must come out again as Linux sent it.
fn messages(name: &str) -> Vec<Message> {
    let check = |(seen, payload): (Headers, Vec<u8>)| {
        assert_eq!(Headers { ack_request: false, ..seen }, headers(Pkey::DEFAULT, seen.psn));
        let mad = Mad::parse(payload.as_slice().try_into().unwrap()).unwrap();
        assert_eq!(mad.emit().as_slice(), payload, "{mad:?}");
        mad.message
    };
    packets(name).into_iter().filter(|(seen, _)| seen.dest_qp == Qpn::GSI).map(check).collect()
}

#[test]
fn a_connection_of_linux_reads_as_wireshark_reads_it() {
    use Message as M;
    let all = messages("cm-rping");
    let [M::Req(req), M::Rep(rep), M::Rtu(rtu), M::Dreq(dreq), M::Drep(drep)] = &all[..] else {
        panic!("{all:?}");
    };
    assert_eq!((req.local_id, rep.local_id), (CommId(0xce7c_0987), CommId(0x0c99_5dbb)));
    assert_eq!(req.service, ServiceId::new(0x106, 7174));
    assert_eq!((req.qpn.get(), req.starting_psn.get(), req.mtu), (0x1b, 0x58_81d8, 3));
    assert_eq!((req.retry_count, req.rnr_retry_count, req.max_cm_retries), (7, 7, 15));
    assert_eq!((req.local_response_time, req.ack_timeout, req.hop_limit), (20, 19, 64));
    assert_eq!(req.remote_gid, IpAddr::from([192, 0, 2, 2]));
    assert_eq!((rep.guid, rep.ack_delay, rep.rnr_retry_count), (0xc0ff_fe00_0202, 15, 7));
    assert_eq!((rtu.local_id, rtu.remote_id), (req.local_id, rep.local_id));
    assert_eq!((dreq.remote_qpn, drep.remote_id), (rep.qpn, dreq.local_id));

    let header = IpHeader { src: "192.0.2.1:35030".parse().unwrap(), dst: req.remote_gid };
    assert_eq!(IpHeader::parse(&req.private_data), Some(header));
    assert_eq!(header.emit(&[0; 56]), req.private_data);

    // The client sends first, and starts at the PSN that the server named.
    let first = packets("cm-rping").into_iter().find(|(seen, _)| seen.dest_qp != Qpn::GSI);
    assert_eq!(first.unwrap().0.psn, rep.starting_psn);
}

#[test]
fn rejections_of_linux_have_their_reason_and_private_data() {
    let rejection = |name| match messages(name).pop() {
        Some(Message::Rej(rej)) => rej,
        other => panic!("{other:?}"),
    };
    let (refused, absent) = (rejection("cm-reject"), rejection("cm-reject-no-listener"));
    assert_eq!((refused.reason, refused.subject), (reason::CONSUMER, subject::REQ));
    assert!(refused.private_data.starts_with(b"no thanks\0"));
    assert_eq!((absent.reason, absent.local_id), (reason::INVALID_SERVICE_ID, CommId::UNKNOWN));
}

#[test]
fn private_data_has_the_lengths_of_the_specification() {
    assert_eq!([Req::PRIVATE_LEN, Rep::PRIVATE_LEN, Rej::PRIVATE_LEN], [92, 196, 148]);
    assert_eq!([SidrReq::PRIVATE_LEN, SidrRep::PRIVATE_LEN], [216, 136]);
}

proptest! {
    #[test]
    fn whatever_parses_survives_a_round_trip(
        mut bytes in any::<[u8; MAD_LEN]>(),
        (method, attribute) in prop_oneof![
            (Just(SEND), 0x10..=0x18u8), Just((GET, 1)), Just((GET_RESPONSE, 1))
        ],
    ) {
        bytes[..4].copy_from_slice(&[1, 7, 2, method]);
        bytes[16..18].copy_from_slice(&[0, attribute]);
        let mad = Mad::parse(&bytes).unwrap();
        prop_assert_eq!(Mad::parse(&mad.emit()), Some(mad));
    }

    #[test]
    fn an_id_names_its_slot(slot in 0..Slot::COUNT, bits: u32) {
        let slot = Slot::new(slot).unwrap();
        prop_assert_eq!(CommId::in_slot(slot, bits).slot(), Some(slot));
    }
}
