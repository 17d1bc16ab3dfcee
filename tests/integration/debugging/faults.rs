//! Faults in packets, calls, ports and queue pairs, and lowered limits.

use super::cases;
use super::pcap::fields;
use crate::harness::{Host, Link, Network, TCP_PORT, on_each_link, scratch_dir, variants};

const EVERY_FAULT: &str =
    "--drop 5% --duplicate 0.05 --reorder 5% --corrupt 5% --ecn 5% --delay 0-200us";

fn reliable_services_mend_every_fault(link: Link) {
    let command = cases(&Host::new(link), "faults.reliable_services_mend_it");
    let finished = command.options(EVERY_FAULT).run();
    for name in [
        "injected_drops",
        "injected_duplicates",
        "injected_reorders",
        "injected_corruptions",
        "injected_ecn_marks",
        "injected_delays",
        "crc_errors",
        "duplicate_packets",
        "retransmits",
    ] {
        assert!(finished.counters[name] > 0, "no {name}: {finished}");
    }
    assert_eq!(finished.counters["tx_packets"], finished.counters[link.counter()]);
}

fn each_fault_does_what_it_says(link: Link) {
    let host = Host::new(link);
    let counters = |case| cases(&host, &format!("faults.{case}")).run().counters;

    let dropped = counters("every_datagram_is_dropped");
    assert_eq!((dropped["injected_drops"], dropped["tx_packets"]), (200, 0));
    let corrupted = counters("every_datagram_is_corrupted");
    assert_eq!((corrupted[link.counter()], corrupted["crc_errors"]), (20, 20));
    assert_eq!(counters("every_datagram_comes_twice")[link.counter()], 40);
    assert_eq!(counters("datagrams_change_places")["injected_reorders"], 10);
    counters("every_datagram_is_marked").assert_only(link);
    counters("a_delay_needs_no_polling").assert_only(link);
}

fn ports_and_queue_pairs_fail_on_command(link: Link) {
    let finished = cases(&Host::new(link), "outages").run();
    assert!(finished.counters["port_down_drops"] >= 2, "{finished}");
    finished.counters.assert_only(link);
}

on_each_link!(
    reliable_services_mend_every_fault,
    each_fault_does_what_it_says,
    ports_and_queue_pairs_fail_on_command,
);

#[test]
fn the_printed_seed_repeats_the_faults() {
    let (host, dir) = (Host::new(Link::Auto), scratch_dir());
    let run = |name: &str, options: &str| {
        let file = dir.path().join(name);
        let options = format!("--drop 30% --pcap {} {options}", file.display());
        let stderr = cases(&host, "faults.some_datagrams").options(&options).run().stderr;
        let seed = stderr.trim().split_once("--seed ").expect("the seed is printed").1.to_owned();
        let sent_datagrams = "sll.pkttype == 4 && infiniband.bth.opcode == 0x64";
        (seed, fields(&host, &file, sent_datagrams, "infiniband.bth.psn"))
    };
    let (seed, survivors) = run("first", "");
    assert!((100..180).contains(&survivors.len()), "seed {seed} left {}", survivors.len());
    assert_eq!(run("again", &format!("--seed {seed}")), (seed.clone(), survivors.clone()));
    assert_ne!(run("other", &format!("--seed 1{seed}")).1, survivors);
}

/// The client's faults strike both its requests and its acknowledgements. Perftest's ends wait for
/// each other before they leave, so the last resend finds its peer.
fn one_faulty_end(network: &Network) {
    let line = "ib_send_bw -F -x 0 -b -n 100 -s 10000";
    let mut server = network.server.ferrule(line).spawn();
    server.wait_until_listening(TCP_PORT);
    let client = network.client.ferrule(line).options("--drop 5% --corrupt 5%");
    let (client, server) = (client.arg(&network.tcp_address).run(), server.finish());
    client.counters.assert_only(network.link);
    assert!(client.counters["retransmits"] > 0, "{client}");
    assert!(server.counters["crc_errors"] > 0, "{server}");
    assert!(server.counters["crc_errors"] <= client.counters["injected_corruptions"]);
}
variants!(one_faulty_end {
    shm: &Network::loopback(Link::Auto),
    udp: &Network::veth(Link::Udp, Family::V4),
    raw_ipv6: &Network::veth(Link::Raw, Family::V6),
});

#[test]
fn shared_memory_is_not_lossless_to_a_peer_with_faults() {
    let finished = cases(&Host::new(Link::Auto), "faults.a_peer_loses_its_acknowledgements").run();
    let counters = &finished.counters;
    assert!(counters["injected_drops"] > 0 && counters["retransmits"] > 0, "{finished}");
}

fn connection_management_has_faults_too(link: Link) {
    let (host, dir) = (Host::new(link), scratch_dir());
    let mut server = host.ferrule("rping -s -C 2").spawn();
    server.wait_for("a listener", |server| {
        let sockets = std::fs::read_to_string(format!("/proc/{}/net/unix", server.id()));
        sockets.is_ok_and(|sockets| sockets.contains("ferrule/127.0.0.1/service/"))
    });
    let client = || host.ferrule("rping -c -C 2 -V -a 127.0.0.1");
    let refused = client().options("--fail-call rdma_resolve_addr:1:ENETDOWN").run_to_failure();
    assert!(refused.stderr.contains("rdma_resolve_addr: Network is down"), "{refused}");

    let file = dir.path().join("cm.pcap");
    client().options(&format!("--duplicate 100% --pcap {}", file.display())).run();
    server.finish();
    let filter = "sll.pkttype == 4 && infiniband.cm.req";
    let requests = fields(&host, &file, filter, "infiniband.bth.psn");
    assert!(requests.len() >= 2 && requests[0] == requests[1], "{requests:?}");
}
on_each_link!(connection_management_has_faults_too);

#[test]
fn named_calls_fail() {
    let names = "faults.the_nth_call_fails faults.a_failed_call_has_no_effect";
    assert_eq!(cases(&Host::new(Link::Auto), names).run().counters["injected_call_failures"], 10);
}

#[test]
fn a_nic_and_the_kernel_can_be_imitated() {
    cases(&Host::new(Link::Raw), "imitation").run();
}
