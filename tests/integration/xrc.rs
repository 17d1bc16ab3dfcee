//! XRC: its topics of `c-tests/`, the stock programs that share a domain, and its packets.

use std::collections::BTreeSet;
use std::fs;

use crate::c_tests::verbs_tests;
use crate::dissector::tshark;
use crate::harness::{Finished, Host, Link, Network, TCP_PORT, User, both_cores, has_other_users};
use crate::harness::{on_each_link, on_each_network, prefix, scratch_dir, variants};

/// The topics that are run here.
pub const TOPICS: &[&str] = &["xrc", "xrc_sharing", "xrc_users"];

const STREAM: &str = "xrc_sharing.each_message_reaches_the_process_of_its_srq";

/// They wait for time-outs most of the time, so they need not take a turn.
fn topics(link: Link) {
    verbs_tests(&Host::new(link), "xrc xrc_sharing").run().counters.assert_only(link);
}

/// The kernel steers each request to its SRQ's process, and shared memory takes descriptors.
fn the_way_is_straight(link: Link) {
    let counters = verbs_tests(&Host::new(link), STREAM).run().counters;
    assert!(counters["relayed_packets"] <= counters["timeouts"], "{counters:?}");
    assert_eq!(counters["shm_rx_descriptors"] > 300, link == Link::Auto, "{counters:?}");
    assert_eq!(counters["pulled_bytes"] > 0, link == Link::Auto, "{counters:?}");
}

fn on_a_bad_network(link: Link) {
    let faults = "--drop 3% --duplicate 3% --reorder 3%";
    let command = verbs_tests(&Host::new(link), STREAM).options(faults);
    let _cores = both_cores();
    assert!(command.run().counters["retransmits"] > 0);
}

on_each_link!(topics, the_way_is_straight, on_a_bad_network);

#[test]
fn each_user_has_their_own_domains() {
    if !has_other_users() {
        return eprintln!("skipped: this user namespace has only one user");
    }
    let host = Host::new(Link::Auto).as_user(User::Root);
    verbs_tests(&host, "xrc_users").run().counters.assert_only(Link::Auto);
}

/// Stock programs leave them, and only their owner can open them again. The tests that make them have
/// a [`Network`], and so take turns.
pub fn remove_domain_files() {
    for suffix in ["", "_client", "_server"] {
        let _ = fs::remove_file(format!("/tmp/xrc_domain{suffix}"));
    }
}

/// The server answers each client through all their receive QPs in turn, so a message is executed
/// by another process than the one that has its QP.
fn xsrq_pingpong(network: &Network) {
    const CLIENTS: u64 = 3;
    const MESSAGES: u64 = 300;
    let start = |host: &Host, line: &str| {
        let command = host.ferrule("ibv_xsrq_pingpong -g 0 -s 3000 -n");
        command.arg(MESSAGES.to_string()).line(line).spawn()
    };
    remove_domain_files();
    for waiting in ["", "-e"] {
        let mut server = start(&network.server, &format!("{waiting} -c {CLIENTS}"));
        server.wait_until_listening(TCP_PORT);
        let line = format!("{waiting} {}", network.tcp_address);
        let clients: Vec<_> = (0..CLIENTS).map(|_| start(&network.client, &line)).collect();
        let clients = clients.into_iter().map(|client| (client.finish(), MESSAGES));
        for (end, messages) in
            Vec::from_iter(clients.chain([(server.finish(), CLIENTS * MESSAGES)]))
        {
            assert!(end.stdout.ends_with("success\n"), "{end}");
            assert_eq!(end.counters["rx_messages"], messages, "{end}");
            end.counters.assert_only(network.link);
        }
    }
    remove_domain_files();
}
on_each_network!(xsrq_pingpong);

fn libfabric(network: &Network) {
    for size in [64, 300_000] {
        let line = format!("fi_pingpong -p verbs;ofi_rxm -c -e rdm -S {size} -I 20");
        let dir = scratch_dir();
        let trace = dir.path().join("trace.json");
        let ends = network.run_pair_with(47592, |host| {
            let command = host.ferrule(&line).options(&format!("--trace {}", trace.display()));
            command.env("FI_VERBS_PREFER_XRC", "1").env("FI_OFI_RXM_USE_SRX", "1")
        });
        assert!(ends[1].stdout.contains("=20"), "{}", ends[1]);
        ends.iter().for_each(Finished::assert_quiet);
        let mut traces = fs::read_dir(dir.path()).unwrap().map(|file| file.unwrap().path());
        assert!(traces.any(|file| fs::read_to_string(file).unwrap().contains("XRC_SEND QP")));
    }
}
variants!(libfabric {
    auto_veth: &Network::veth(Link::Auto, Family::V4).on_one_host(),
    udp_veth: &Network::veth(Link::Udp, Family::V4),
});

/// It names the opcodes by itself, and the headers behind the BTH with our script.
#[test]
fn tshark_decodes_the_packets() {
    let (host, dir) = (Host::new(Link::Udp), scratch_dir());
    let (capture, script) = (dir.path().join("xrc.pcap"), prefix().join("share/ferrule/xrc.lua"));
    let printed = host.command("").arg(prefix().join("bin/ferrule")).line("dissector xrc").run();
    assert!(printed.stdout == fs::read_to_string(&script).unwrap());
    let case = verbs_tests(&host, "xrc.one_of_each_packet");
    let said = case.options(&format!("--pcap {}", capture.display())).run().stdout;
    let [srq, address, key] = [1, 2, 3].map(|word| said.split(' ').nth(word).unwrap());

    let alone = tshark::command(dir.path(), &capture).line("-O infiniband").run().stdout;
    let named = alone.lines().filter_map(|line| line.split_once("Connection (XRC) - "));
    assert_eq!(BTreeSet::from_iter(named.map(|(_, name)| name)).len(), 21, "{alone}");

    let names = "infiniband.bth.opcode xrc.srq xrc.va xrc.rkey xrc.length xrc.immediate \
                 xrc.swap_add xrc.compare xrc.syndrome xrc.original xrc.payload";
    let tshark = tshark::command(dir.path(), &capture).line("-T fields -Y xrc -X");
    let tshark = tshark.arg(format!("lua_script:{}", script.display()));
    let table = tshark.args(names.split_whitespace().flat_map(|name| ["-e", name])).run().stdout;
    // The payload gives way to its length.
    let row = |line: &str| {
        let (fields, payload) = line.rsplit_once('\t').unwrap();
        format!("{} {}", Vec::from_iter(fields.split_whitespace()).join(" "), payload.len() / 2)
    };
    let (place, imm, ack) = (format!("{srq} {address} {key}"), "0x12345678", "0x1f");
    let expected = [
        format!("160 {srq} 1024"),
        format!("161 {srq} 1024"),
        format!("162 {srq} 1"),
        format!("163 {srq} {imm} 1"),
        format!("164 {srq} 5"),
        format!("165 {srq} {imm} 5"),
        format!("166 {place} 2049 1024"),
        format!("167 {srq} 1024"),
        format!("168 {srq} 1"),
        format!("169 {srq} {imm} 1"),
        format!("170 {place} 5 5"),
        format!("171 {place} 5 {imm} 5"),
        format!("172 {place} 2049 0"),
        format!("172 {place} 5 0"),
        format!("173 {ack} 1024"),
        "174 1024".into(),
        format!("175 {ack} 1"),
        format!("176 {ack} 5"),
        format!("177 {ack} 0"),
        format!("178 {ack} 7 0"),
        format!("178 {ack} 9 0"),
        format!("179 {place} 9 7 0"),
        format!("180 {place} 2 0 0"),
    ];
    assert_eq!(BTreeSet::from_iter(table.lines().map(row)), expected.into());
}
