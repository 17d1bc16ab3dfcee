//! Packets that the tests make: every header, with random values, and damaged ones.

use std::collections::BTreeSet;

use fastrand::Rng;
use ferrule::wire::uet::ses::Opcode;
use ferrule::wire::uet::{self, Packet, Ses, tss, vendor};

use super::frame::{self, Frame};
use super::parsed;
use super::tshark::{Fields, MALFORMED};
use crate::harness::scratch_dir;

fn compare(frames: &[Frame]) -> Vec<Fields> {
    parsed::compare(&frame::write(scratch_dir().path(), frames), frames)
}

/// Random bytes behind a PDS type and a next header.
fn random(rng: &mut Rng, kind: u16, next_header: u16, len: usize) -> Vec<u8> {
    let prologue = kind << 11 | next_header << 7 | rng.u16(..0x80);
    prologue.to_be_bytes().into_iter().chain((2..).map(|_| rng.u8(..))).take(len).collect()
}

/// Such bytes that our parser accepts, long enough for any headers and extension.
fn accepted(rng: &mut Rng, kind: u16, next_header: u16) -> Vec<u8> {
    let mut tries = (0..1000).map(|_| random(rng, kind, next_header, 120));
    tries.find(|bytes| Packet::parse(bytes).is_ok()).unwrap()
}

/// One of each PDS type with each next header that our parser knows, as our encoder writes it.
/// It has no CC requests and no CCX replies, so those stay as they were drawn.
fn every_header(rng: &mut Rng) -> Vec<Vec<u8>> {
    let mut packets = Vec::new();
    for (kind, next_header) in (2..=14).flat_map(|kind| (0..=5).map(move |next| (kind, next))) {
        let drawn = accepted(rng, kind, next_header);
        let Packet { pds, ses, payload } = Packet::parse(&drawn).unwrap();
        let written = [&uet::headers(&pds, &ses), payload].concat();
        packets.push(if written[0] >> 3 == drawn[0] >> 3 { written } else { drawn });
    }
    packets
}

fn every_opcode(rng: &mut Rng) -> Vec<Vec<u8>> {
    let mut packets = Vec::new();
    for (opcode, format) in (0..64).flat_map(|opcode| (1..=3).map(move |form| (opcode, form))) {
        let drawn = accepted(rng, 2, format);
        let Ok(Packet { pds, ses: Ses::Request(mut request), payload }) = Packet::parse(&drawn)
        else {
            unreachable!()
        };
        request.opcode = Opcode(opcode);
        for key in [request.key, vendor::OPENING_KEY] {
            request.key = key;
            packets.push([&uet::headers(&pds, &Ses::Request(request)), payload].concat());
        }
    }
    packets
}

fn encrypted(rng: &mut Rng, has_ssi: bool) -> Vec<u8> {
    let header = tss::Header {
        sdi: rng.u32(..1 << 24),
        uses_second_key: rng.bool(),
        ssi: has_ssi.then(|| rng.u32(..)),
        epoch: rng.u16(..),
        counter: rng.u64(..1 << 48),
    };
    header.emit().into_iter().chain((0..40).map(|_| rng.u8(..))).collect()
}

fn framed(packets: &[Vec<u8>]) -> Vec<Frame> {
    packets.iter().enumerate().map(|(turn, packet)| Frame::with_crc(packet, turn)).collect()
}

#[test]
fn every_header_that_we_accept() {
    let rng = &mut Rng::with_seed(1);
    let mut packets = every_opcode(rng);
    for round in 0..8 {
        packets.extend(every_header(rng));
        packets.push(encrypted(rng, round % 2 == 0));
    }
    let shown = compare(&framed(&packets));
    assert!(shown.iter().all(|fields| !fields.contains_key(MALFORMED)));
    let kinds: BTreeSet<u8> = shown.iter().map(|it| it["pds.type"].parse().unwrap()).collect();
    assert_eq!(kinds, (1..=14).collect());
}

/// One packet of each PDS type, and those with every SES header and extension behind one.
fn samples(rng: &mut Rng) -> Vec<Vec<u8>> {
    let mut packets = vec![encrypted(rng, false), encrypted(rng, true)];
    packets.extend((2..=14).map(|kind| accepted(rng, kind, kind % 6)));
    let has_extension = |packet: &Vec<u8>| [0x04, 0x06].contains(&packet[12]);
    packets.extend(every_opcode(rng).into_iter().filter(has_extension).step_by(2));
    packets
}

#[test]
fn a_packet_that_the_capture_cuts_off_shows_its_start() {
    for (whole, shown) in each_length(|frame, _, len| frame.cut(len)) {
        assert!(shown.iter().all(|fields| !fields.contains_key(MALFORMED)));
        assert!(shown.windows(2).all(|pair| pair[0].len() <= pair[1].len()));
        let lacking = whole.keys().filter(|name| !shown.last().unwrap().contains_key(*name));
        let lacking: Vec<_> = lacking.collect();
        assert!(lacking == ["crc", "crc.status"] || lacking == ["tss.tag"], "{lacking:?}");
    }
}

#[test]
fn a_packet_that_ends_in_a_header_is_malformed() {
    for (_, shown) in each_length(|frame, turn, len| Frame::around(&frame.packet()[..len], turn)) {
        assert!(shown[1].contains_key(MALFORMED) && shown[1].contains_key("too_short"));
        assert!(!shown.last().unwrap().contains_key(MALFORMED));
    }
}

/// For each sample, what is shown of it whole and of what `shorten` makes for each lesser length.
fn each_length(shorten: impl Fn(&Frame, usize, usize) -> Frame) -> Vec<(Fields, Vec<Fields>)> {
    let wholes = framed(&samples(&mut Rng::with_seed(2)));
    let mut frames = Vec::new();
    for (turn, whole) in wholes.iter().enumerate() {
        frames.push(whole.clone());
        frames.extend((0..whole.packet().len()).map(|len| shorten(whole, turn, len)));
    }
    let mut shown = compare(&frames).into_iter();
    let split = |whole: &Frame| {
        (shown.next().unwrap(), shown.by_ref().take(whole.packet().len()).collect())
    };
    wholes.iter().map(split).collect()
}

#[test]
fn random_bytes_cause_no_error_in_lua() {
    let rng = &mut Rng::with_seed(3);
    let draw = |turn| {
        let (kind, next_header, len) = (rng.u16(..16), rng.u16(..8), rng.usize(1..140));
        let frame = Frame::around(&random(rng, kind, next_header, len), turn);
        if rng.u8(..4) == 0 { frame.cut(rng.usize(..len)) } else { frame }
    };
    let shown = compare(&(0..3000).map(draw).collect::<Vec<_>>());
    for note in ["unknown", "too_short", "crc.bad"] {
        assert!(shown.iter().any(|fields| fields.contains_key(note)), "{note}");
    }
}
