use super::keys::{Context, Direction, Keys, derive};
use super::replay::{MAX_SENDERS, WINDOW};
use super::*;
use crate::host::settings::{Encryption, Key, KeyMode};
use crate::transport::Packet;
use crate::wire::captures;
use crate::wire::uet::tss::{HEADER_LEN, Header};
use crate::wire::uet::{self, Pds};
use proptest::prelude::*;
use std::collections::HashSet;
use std::net::IpAddr;

/// The reference implementation's public test key.
const KEY: &str = "07e9724958d9e1f710f594e18e11fd8d4a3582c256ccfecfc5eb1902e556bed4";
/// The first packet of each capture: a send of 4 bytes with an immediate.
const SEND: &str = "118cffff52f640d100010000050f0000000000010000000f000000000000000000000010\
                    00000000000000001122334455667788000000041f262d34";

fn bytes(text: &str) -> Vec<u8> {
    hex::decode(text).unwrap()
}

fn settings(mode: KeyMode) -> Encryption {
    Encryption {
        key: Key::new(bytes(KEY).try_into().unwrap()),
        mode,
        rekey_mask: Encryption::DEFAULT_REKEY_MASK,
    }
}

fn envelope() -> Envelope {
    captures::read("uet/tss-direct")[0].envelope
}

fn sealed(sealer: &Sealer, envelope: &Envelope) -> Vec<u8> {
    let mut packet = [vec![0; HEADER_LEN], bytes(SEND), vec![0; OVERHEAD - HEADER_LEN]].concat();
    sealer.seal(envelope, &mut packet);
    packet
}

/// The keys are from the reference implementation's unit test.
#[test]
fn keys_are_derived_as_the_uec_does() {
    let domain_key = bytes("34448a064292601b11a0978f56a2d34cf3fc35ede1a6bc04f8db3e5243a2b0ca");
    for (label, context, key, mask) in [
        (
            b"U1",
            "1dc0000074e5c0a82a01",
            "151b4ddb30112971ddeff3213000ee74d8f18aac2135601f1e5215e505fed449",
            "a7c6992c26b0bd5dd5c20e0c",
        ),
        (
            b"U1",
            "000000001dc0000074e520010cb0000000000fc0000000000abc",
            "55d1ee8647bd53fad0e5325795af18e7559b7d42a895edf70f9c170341e8f767",
            "9c96a5752fb5669ccd5ded3f",
        ),
        (
            b"U2",
            "1dc000000000c0a82a01",
            "245e67ab286218530edd53c26ea9ec33c96b35192d0a0eb54d08be281c5d304b",
            "02d5ee33684201990e1629e0",
        ),
        (
            b"U2",
            "000000001dc00000000020010cb0000000000fc0000000000abc",
            "b59002ad3e6a9ae5864878730070f8916e43e5011acaa4be3504256185f24d97",
            "209a3d29581028fb0da2749e",
        ),
    ] {
        let derived = derive(domain_key[..].try_into().unwrap(), label, &bytes(context));
        assert_eq!((hex::encode(derived.0), hex::encode(derived.1)), (key.into(), mask.into()));
    }
}

#[test]
fn every_captured_packet_opens_with_its_key_mode_and_no_other() {
    use KeyMode::*;
    for (name, of_a, of_b) in [
        ("direct", Direct, Direct),
        ("direct-ssi", Direct, Direct),
        ("direct-ipv6", Direct, Direct),
        ("cluster", Cluster, Cluster),
        ("cluster-ssi", Cluster, Cluster),
        ("cluster-ssi-ipv6", Cluster, Cluster),
        ("server", Client, Server),
        ("server-ssi", Client, Server),
        ("1rtt", Direct, Direct),
        ("close", Direct, Direct),
    ] {
        let frames = captures::read(&format!("uet/tss-{name}"));
        let mut texts = Vec::new();
        for frame in frames.iter().filter(|frame| is_encrypted(&frame.envelope, &frame.packet)) {
            let mode = if frame.envelope.src == frames[0].envelope.src { of_b } else { of_a };
            let packet = Packet::new(frame.envelope, &frame.packet);
            texts.push(Opener::new(&settings(mode)).open(&packet).expect(name).1.bytes.to_vec());
            let other = if mode == Direct { Cluster } else { Direct };
            assert_eq!(
                Opener::new(&settings(other)).open(&packet).err(),
                Some(Rejection::WrongTag)
            );
        }
        assert!(texts.len() >= frames.len() - 1, "{name}");
        assert!(name == "close" || texts[0] == bytes(SEND), "{name}");
        let has_next_start = |text: &Vec<u8>| matches!(uet::Packet::parse(text).unwrap().pds, Pds::Ack(ack) if ack.next_start.is_some());
        assert_eq!(texts.iter().filter(|text| has_next_start(text)).count() > 0, name == "close");
    }
}

#[test]
fn a_change_in_any_bit_or_address_is_noticed() {
    let (envelope, settings) = (envelope(), settings(KeyMode::Cluster));
    let (mut packet, mut opener) =
        (sealed(&Sealer::new(&settings).unwrap(), &envelope), Opener::new(&settings));
    let mut opens = |envelope, packet: &[u8]| opener.open(&Packet::new(envelope, packet)).is_ok();
    assert!(opens(envelope, &packet));
    assert!(!opens(envelope.reversed(), &packet));
    assert!(!opens(Envelope { src_port: 1, ..envelope }, &packet));
    for bit in 0..8 * packet.len() {
        packet[bit / 8] ^= 1 << (bit % 8);
        assert!(!opens(envelope, &packet), "bit {bit}");
        packet[bit / 8] ^= 1 << (bit % 8);
    }
}

/// Senders with one address and one key stand for directions, neighbours, forks and restarts.
#[test]
fn no_key_and_iv_are_used_twice_and_cluster_keys_never_return() {
    use KeyMode::*;
    let v6: IpAddr = "2001:db8::1".parse().unwrap();
    for mode in [Direct, Cluster, Server, Client] {
        for envelope in [envelope(), Envelope { src: v6, dst: v6, ..envelope() }] {
            let (settings, mut used) = (settings(mode), HashSet::new());
            let keys = &mut Keys::default();
            // The last runs over the end of its 32 bits.
            let senders = (0..20).map(|_| Sealer::new(&settings).unwrap());
            for sealer in
                senders.chain([Sealer::starting_at(&settings, u128::from(u32::MAX - 300))])
            {
                let mut contexts = Vec::new();
                for _ in 0..768 {
                    let header = Header::parse(&sealed(&sealer, &envelope)).unwrap();
                    let context = Context::of(&settings, &header, &envelope, Direction::Outgoing);
                    let iv = keys.get(&settings, context).iv(&header, envelope.src);
                    assert!(used.insert((context, *iv.as_ref())));
                    contexts.push(context);
                }
                contexts.dedup();
                assert!(mode != Cluster || (3..=4).contains(&contexts.len()));
            }
        }
    }
    let (settings, header) = (settings(Cluster), header_with(0));
    let context = |counter| {
        Context::of(&settings, &Header { counter, ..header }, &envelope(), Direction::Outgoing)
    };
    assert!((8..32).all(|bit| context(1 << bit) != context(0)));
}

fn header_with(count: u32) -> Header {
    Header { sdi: 1, uses_second_key: false, ssi: Some(1), epoch: 0, counter: count.into() }
}

#[test]
fn an_epoch_more_than_16_behind_is_refused() {
    let (envelope, settings) = (envelope(), settings(KeyMode::Direct));
    for (epoch, is_taken) in [(0x7fff, true), (0xfff0, true), (0xffef, false), (0x8000, false)] {
        let (header, mut text) = (Header { epoch, ..header_with(0) }, bytes(SEND));
        let covered = uet::tss::associated_data(&envelope, &header.emit(), text.len() + OVERHEAD);
        let context = Context::of(&settings, &header, &envelope, Direction::Outgoing);
        let key = Keys::default().get(&settings, context);
        let iv = key.iv(&header, envelope.src);
        key.cipher
            .seal_in_place_append_tag(iv, aws_lc_rs::aead::Aad::from(covered), &mut text)
            .unwrap();
        let packet = [&header.emit()[..], &text].concat();
        let rejection = Opener::new(&settings).open(&Packet::new(envelope, &packet)).err();
        assert_eq!(rejection, (!is_taken).then_some(Rejection::OldEpoch));
    }
}

#[test]
fn the_senders_that_were_heard_last_are_remembered() {
    let (mut windows, src) = (ReplayWindows::default(), envelope().src);
    let of = |ssi: usize| Header { ssi: Some(ssi as u32), ..header_with(0) };
    for ssi in (0..MAX_SENDERS).chain([0, MAX_SENDERS]) {
        windows.admit(src, &of(ssi));
    }
    assert_eq!([0, 2, 1].map(|ssi| windows.admit(src, &of(ssi))), [false, false, true]);
}

proptest! {
    #[test]
    fn a_packet_is_admitted_once_unless_it_is_too_late(
        steps in proptest::collection::vec(prop_oneof![-70..70, -9000..9000, 0..40_000], 1..200),
    ) {
        let (mut windows, mut seen) = (ReplayWindows::default(), HashSet::new());
        let (src, mut count, mut highest) = (IpAddr::from([10; 4]), 1u32 << 24, 0u32);
        for step in steps {
            count = count.wrapping_add_signed(step);
            let is_new = highest.saturating_sub(count) < WINDOW && seen.insert(count);
            highest = highest.max(count);
            prop_assert_eq!(windows.admit(src, &header_with(count)), is_new);
        }
    }
}
