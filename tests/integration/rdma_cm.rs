//! Connection management: the topics of `c-tests/cm`, and what takes two hosts to see.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use crate::harness::{Family, Finished, Host, Link, Network, Process, Run, User};
use crate::harness::{both_cores, c_program, on_each_link, scratch_dir, variants};

const RPING_PORT: u16 = 7174;

/// Waits for the claims that show an rdma_cm listener in the command's namespace.
#[track_caller]
pub fn wait_for_listener(process: &mut Process, port: u16) {
    let suffix = format!("{port:04x}");
    process.wait_for(&format!("an rdma_cm listener on port {port}"), |process| {
        let table = fs::read_to_string(format!("/proc/{}/net/unix", process.id()));
        let table = table.unwrap_or_default();
        table.contains("/cm/")
            && table.lines().any(|socket| socket.contains("/service/") && socket.ends_with(&suffix))
    });
}

fn cm_tests(host: &Host, cases: &str) -> Run {
    host.ferrule("").options("--peer-timeout 1").arg(c_program("cm-tests")).line(cases)
}

#[track_caller]
fn run(host: &Host, cases: &str) -> Finished {
    let finished = cm_tests(host, cases).run();
    match host.link {
        // Multicast, and requests to other hosts, take a socket.
        Link::Auto => assert!(finished.counters["shm_tx_packets"] > 0, "{finished}"),
        link => finished.counters.assert_only(link),
    }
    assert!(finished.counters["cm_rx_packets"] > 0, "{finished}");
    finished
}

const IN_ONE_RUN: &str = "addresses channels connections datagrams pkeys ports stalls xrc";

fn calls(link: Link) {
    run(&Host::new(link), IN_ONE_RUN);
}

fn peers(link: Link) {
    let finished = run(&Host::new(link), "peers cycles.a_crowd_costs_no_descriptors");
    assert!(finished.counters["cm_lost_peers"] >= 2, "one was killed, and one called exec");
}

fn networks(link: Link) {
    let finished = cm_tests(&Host::new(link).as_user(User::Root), "networks").run();
    assert!(finished.counters["cm_rx_packets"] > 0, "{finished}");
}

on_each_link!(calls, peers, networks);

#[test]
fn every_topic_is_run() {
    let list = cm_tests(&Host::new(Link::Auto), "--list").run().stdout;
    let found: BTreeSet<_> = list.lines().map(|case| case.split('.').next().unwrap()).collect();
    assert_eq!(
        found,
        IN_ONE_RUN
            .split(' ')
            .chain(["peers", "cycles", "networks", "partitions", "users"])
            .collect()
    );
}

#[test]
fn ten_thousand_cycles() {
    let command = cm_tests(&Host::new(Link::Auto), "cycles.ten_thousand_leave_nothing_behind");
    let _cores = both_cores();
    let finished = command.time_limit(Duration::from_secs(300)).run();
    assert!(finished.counters["cm_rx_packets"] >= 5 * 10_000, "{finished}");
}

#[test]
fn over_ipv6() {
    run(&Host::new(Link::Udp).at("::1"), "connections datagrams.a_service_is_resolved");
}

#[test]
fn on_a_device_that_is_not_loopback() {
    let network = Network::veth(Link::Auto, Family::V4);
    run(&network.server, "addresses datagrams");
}

fn rping_server(network: &Network, options: &str) -> Process {
    let mut server = network.server.ferrule("stdbuf -oL rping -s -v").options(options).spawn();
    wait_for_listener(&mut server, RPING_PORT);
    server
}

fn rping_client(network: &Network, line: &str) -> Run {
    network.client.ferrule("rping -c").line(line).line("-a").arg(&network.server.address)
}

fn nobody_listens(network: &Network) {
    let expect = |client: Run, event: &str| {
        let client = client.run_to_failure();
        assert!(client.stderr.contains(event), "{client}");
    };
    // Without a process, the host's ICMP speaks for it.
    expect(rping_client(network, "-C 1"), "RDMA_CM_EVENT_REJECTED, error 8");
    let _bystander = rping_server(network, "");
    expect(rping_client(network, "-C 1 -p 7"), "RDMA_CM_EVENT_REJECTED, error 8");
    expect(network.client.ferrule("rping -c -a 192.0.2.99"), "RDMA_CM_EVENT_UNREACHABLE");
}
variants!(nobody_listens { udp: &Network::veth(Link::Udp, Family::V4) });

/// The client is killed in mid-flight. Its host says so with ICMP, unless it is `silent`.
fn a_killed_peer_disconnects(silent: bool) {
    let network = Network::veth(Link::Udp, Family::V4);
    let mut server = rping_server(&network, "--peer-timeout 2");
    let client = rping_client(&network, "").spawn();
    server.wait_for_output("rdma-ping-3:");
    if silent {
        network.client.command("ip address flush dev veth0").run();
    }
    drop(client);
    let server = server.wait();
    assert!(server.stderr.contains("DISCONNECT EVENT"), "{server}");
    assert_eq!(server.counters["cm_lost_peers"], 1, "{server}");
}
variants!(a_killed_peer_disconnects { with_its_host: true, alone: false });

#[test]
fn lost_messages_are_repeated() {
    let network = Network::veth(Link::Udp, Family::V4);
    let faults = "--drop 20% --duplicate 10% --seed 1";
    let mut server = network.server.ferrule("ucmatose -c 20 -C 0").options(faults).spawn();
    wait_for_listener(&mut server, 7471);
    let client = network.client.ferrule("ucmatose -c 20 -C 0 -s 192.0.2.1").options(faults).run();
    assert!(client.counters["cm_retransmits"] > 0, "{client}");
    server.finish();
}

#[test]
fn tshark_reads_the_standard_exchange() {
    let (network, dir) = (Network::veth(Link::Udp, Family::V4), scratch_dir());
    let capture = dir.path().join("rping.pcap");
    // The client does not wait for the last message.
    let server = rping_server(&network, &format!("--pcap {}", capture.display()));
    rping_client(&network, "-C 1").run();
    server.finish();

    let tshark = "tshark -n -Y infiniband.mad.method==3 -T fields -e _ws.col.Info \
                  -e infiniband.cm.req.serviceid.dport -e infiniband.cm.req.ip_cm.dip4 -r";
    let table = network.client.command(tshark).arg(capture).run().stdout;
    assert!(table.starts_with("CM: ConnectRequest\t0x1c06\t192.0.2.1\n"), "{table}");
    for message in ["ConnectReply", "ReadyToUse", "DisconnectRequest", "DisconnectReply"] {
        assert!(table.contains(message), "{table}");
    }
}
