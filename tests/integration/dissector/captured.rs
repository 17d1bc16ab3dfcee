//! Captures of real traffic: our own, and those of another implementation.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use ferrule::wire::ip::Protocol;

use super::frame::Frame;
use super::parsed;
use super::tshark::{Fields, MALFORMED};
use crate::debugging::{cases, pcap};
use crate::harness::{Finished, Host, Link, checkout, scratch_dir, variants};
use crate::ru_tools::tool;

/// Each UET packet with its fields. Only one with a bad CRC may be malformed or unknown.
fn decode(capture: &Path) -> Vec<(Frame, Fields)> {
    let frames: Vec<_> = pcap::packets(capture).into_iter().map(Frame::captured).collect();
    let shown = parsed::compare(capture, &frames);
    let mut packets: Vec<_> = frames.into_iter().zip(shown).collect();
    packets.retain(|(frame, _)| frame.protocol() != Protocol::Roce);
    for (_, fields) in packets.iter().filter(|(_, fields)| !fields.contains_key("crc.bad")) {
        assert!(fields.contains_key("pds.type"), "{fields:?}");
        assert!(!fields.contains_key(MALFORMED) && !fields.contains_key("unknown"), "{fields:?}");
    }
    packets
}

/// Gives `run` the option that captures, and decodes all that its processes sent and received.
fn capture(link: Link, run: impl FnOnce(&Host, &str) -> Vec<Finished>) -> Vec<(Frame, Fields)> {
    let dir = scratch_dir();
    let sides = run(&Host::new(link), &format!("--pcap {}/run.pcap", dir.path().display()));
    let packets: Vec<_> =
        pcap::files_in(dir.path()).iter().flat_map(|capture| decode(capture)).collect();
    let sum = |name| sides.iter().map(|side| side.counters[name]).sum::<u64>() as usize;
    // A relayed packet is received once, and may be in two captures.
    let counted = sum(link.counter()) + sum("rx_packets");
    let range = counted..=counted + sum("relayed_packets");
    assert!(range.contains(&packets.len()), "{} packets, not {range:?}", packets.len());
    let damaged = packets.iter().filter(|(_, fields)| fields.contains_key("crc.bad"));
    assert_eq!(damaged.count(), sum("injected_corruptions"));
    packets
}

fn capture_cases(link: Link, names: &str) -> Vec<(Frame, Fields)> {
    capture(link, |host, pcap| vec![cases(host, names).options(pcap).run()])
}

/// Both sides of `ferrule perf`, on UDP.
fn capture_perf(line: &str, options: &str) -> Vec<(Frame, Fields)> {
    capture(Link::Udp, |host, pcap| {
        let perf = || tool(host, "perf --check").line(line).options(options).options(pcap);
        let server = perf().spawn();
        vec![perf().arg(&host.address).run(), server.finish()]
    })
}

/// Each of `wanted` is `name=value`, or a name alone.
#[track_caller]
fn assert_seen(packets: &[(Frame, Fields)], wanted: &str) {
    for word in wanted.split_whitespace() {
        let (name, value) = word.split_once('=').map_or((word, None), |(n, v)| (n, Some(v)));
        let mut shown = packets.iter().filter_map(|(_, fields)| fields.get(name));
        assert!(shown.any(|shown| value.is_none_or(|value| shown == value)), "no {word}");
    }
}

fn assert_both_families(packets: &[(Frame, Fields)], protocol: Protocol) {
    let kinds = packets.iter().map(|(frame, _)| (frame.ip[0] >> 4, frame.protocol() == protocol));
    assert_eq!(kinds.collect::<BTreeSet<_>>(), BTreeSet::from([(4, true), (6, true)]));
}

fn every_operation((link, protocol): (Link, Protocol)) {
    let case = if protocol == Protocol::UetIp { "ru_gids.native" } else { "ru_gids.udp" };
    let packets = capture_cases(link, case);
    assert_both_families(&packets, protocol);
    assert_seen(
        &packets,
        "pds.type=2 pds.type=8 pds.syn=1 ses.opcode=1 ses.opcode=2 ses.opcode=5 ses.header_data \
         ses.message_offset ses.response_id crc.status=1",
    );
}
variants!(every_operation {
    udp: (Link::Udp, super::Protocol::UetUdp),
    native: (Link::Raw, super::Protocol::UetIp),
    shm: (Link::Auto, super::Protocol::UetUdp),
});

#[test]
fn refusals() {
    let names = "ru_access.refusals_do_not_disturb_the_requests_around_them \
                 ru_work.an_unknown_number_is_an_invalid_request";
    let packets = capture_cases(Link::Udp, names);
    assert_seen(&packets, "refused ses.return_code=28 pds.clear_requested=1 pds.control=4");
    // The request for a PIDonFEP that nobody has.
    assert!(packets.iter().any(|(frame, _)| !frame.is_whole()));
}

#[test]
fn ordered_delivery_under_loss_and_damage() {
    let faults = "--drop 5% --corrupt 5% --seed 1";
    let packets = capture_perf("write_bw --ordered -n 40 -s 1000 -m 256", faults);
    assert_seen(&packets, "pds.type=3 pds.retx=1 pds.nack_code=13 crc.bad");
}

#[test]
fn another_implementation() {
    let (dir, mut all) = (scratch_dir(), Vec::new());
    for file in pcap::files_in(&checkout().join("tests/captures/uet")) {
        if file.extension().is_some_and(|extension| extension == "pcap") {
            // They all have the same header.
            all.extend(&fs::read(file).unwrap()[if all.is_empty() { 0 } else { 24 }..]);
        }
    }
    let capture = dir.path().join("all.pcap");
    fs::write(&capture, all).unwrap();
    let packets = decode(&capture);
    assert!(packets.iter().all(|(_, fields)| !fields.contains_key("crc.bad")));
    assert_seen(
        &packets,
        "tss.sp=0 tss.ssi=1001 pds.type=3 pds.type=4 pds.type=5 pds.type=6 pds.type=7 pds.type=9 \
         pds.nack_code=23 pds.control=4 ses.initiator_token=1 ses.opcode=12 atomic.compare",
    );
}
