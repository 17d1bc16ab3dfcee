//! Captures of real traffic: our own, and those of another implementation.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use ferrule::wire::ip::Protocol;
use ferrule::wire::uet::tss;

use super::frame::Frame;
use super::parsed;
use super::tshark::{Fields, MALFORMED};
use crate::debugging::{cases, pcap};
use crate::harness::{Finished, Host, Link, checkout, scratch_dir, variants};
use crate::ru_tools::tool;

/// A changed bit can also make its type that of TSS, which has no CRC.
fn is_damaged(fields: &Fields) -> bool {
    let has_our_sdi = fields.get("tss.sdi") == Some(&tss::SDI.to_string());
    fields.contains_key("crc.bad") || fields.contains_key("tss") && !has_our_sdi
}

/// Each UET packet with its fields. Only a damaged one may be malformed or unknown.
fn decode(capture: &Path) -> Vec<(Frame, Fields)> {
    let frames: Vec<_> = pcap::packets(capture).into_iter().map(Frame::captured).collect();
    let shown = parsed::compare(capture, &frames);
    let mut packets: Vec<_> = frames.into_iter().zip(shown).collect();
    packets.retain(|(frame, _)| frame.protocol() != Protocol::Roce);
    for (_, fields) in packets.iter().filter(|(_, fields)| !is_damaged(fields)) {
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
    let damaged = packets.iter().filter(|(_, fields)| is_damaged(fields));
    assert_eq!(damaged.count(), sum("injected_corruptions"));
    packets
}

fn capture_cases(link: Link, names: &str) -> Vec<(Frame, Fields)> {
    capture(link, |host, pcap| vec![cases(host, names).options(pcap).run()])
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
         ses.message_offset ses.response_id ses.ferrule pds.ferrule=1 crc.status=1",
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
    let packets = capture(Link::Udp, |host, pcap| {
        let options = format!("--drop 5% --corrupt 5% --seed 1 {pcap}");
        let perf =
            || tool(host, "perf write_bw --check --ordered -n 40 -s 1000 -m 256").options(&options);
        let server = perf().spawn();
        vec![perf().arg(&host.address).run(), server.finish()]
    });
    assert_seen(&packets, "pds.type=3 pds.retx=1 pds.nack_code=13 crc.bad");
}

fn encrypted((link, case): (Link, &str)) {
    let dir = scratch_dir();
    let key = dir.path().join("key");
    let packets = capture(link, |host, pcap| {
        let script = r#"umask 077 && printf %064d 7 >"$0""#;
        host.command_as(host.user, "sh -c").arg(script).arg(&key).run();
        vec![cases(host, case).options(&format!("--uet-key {} {pcap}", key.display())).run()]
    });
    // The process talks to itself, so a packet that is shown twice must be the same both times.
    let mut by_counter = BTreeMap::new();
    for (_, fields) in &packets {
        let name = ["tss.ssi", "tss.epoch", "tss.counter"].map(|name| &fields[name]);
        let first = by_counter.entry(name).or_insert(fields);
        assert_eq!(first["tss.tag"], fields["tss.tag"], "{name:?}");
    }
    assert!(by_counter.len() < packets.len());
    // The payload of 1 byte, with its headers.
    assert_seen(&packets, "payload_length=57");
}
variants!(encrypted {
    udp: (Link::Udp, "ru_gids.udp"),
    native: (Link::Raw, "ru_gids.native"),
    shm: (Link::Auto, "ru_gids.udp"),
});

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
    assert!(packets.iter().all(|(_, fields)| !is_damaged(fields)));
    assert_seen(
        &packets,
        "tss.sp=0 tss.ssi=1001 pds.type=3 pds.type=4 pds.type=5 pds.type=6 pds.type=7 pds.type=9 \
         pds.nack_code=23 pds.control=4 ses.initiator_token=1 ses.opcode=12 atomic.compare",
    );
}
