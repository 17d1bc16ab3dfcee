//! Under gVisor and qemu-user, whose sockets do less than Linux's, and not always with an error.

use std::env::consts::ARCH;

use tempfile::TempDir;

use crate::harness::{Counters, Family, Host, Link, Network, Run, TCP_PORT, User};
use crate::harness::{both_cores, c_program, has_other_users, prefix, scratch_dir};
use crate::harness::{on_each_link, variants};
use crate::rdma_cm::wait_for_listener;

/// Each has a program and its cases. Between them several processes share an address.
const CASES: [(&str, &str); 2] = [
    (
        "verbs-tests",
        "processes.slots_are_used_again job_sharing.one_live_table ru_gids.udp multicast \
         regions.bad_registrations",
    ),
    (
        "cm-tests",
        "channels.readable_exactly_while_events_wait connections.parameters_and_private_data_arrive \
         channels.closing_it_ends_its_ids_and_frees_its_number \
         datagrams.each_process_in_a_group_gets_one_copy",
    ),
];

#[track_caller]
fn assert_took(counters: &Counters, link: Link) {
    assert!(counters[link.counter()] > 0, "{counters:?}");
    assert_eq!((counters["crc_errors"], counters["malformed_packets"]), (0, 0), "{counters:?}");
}

#[track_caller]
fn assert_findings(report: &str, findings: &[&str]) {
    for finding in findings {
        assert!(report.lines().any(|line| line.starts_with(finding)), "{finding}:\n{report}");
    }
}

/// The `ferrule` command in a sandbox that has only loopback, and that can write to `dir`.
fn in_gvisor(dir: &TempDir, flags: &str) -> Run {
    Host::new(Link::Auto)
        .command("runsc --network=none --ignore-cgroups --root")
        .arg(dir.path().join("runsc"))
        .line(if has_other_users() { "" } else { "--rootless" })
        .line(flags)
        .line("do --force-overlay=false")
        .arg(prefix().join("bin/ferrule"))
}

/// With raw sockets on offer, which are of no use since their filters are ignored.
fn gvisor(link: Link) {
    for (program, cases) in CASES {
        let (dir, program, _cores) = (scratch_dir(), c_program(program), both_cores());
        let run = format!("run --netdev lo --link {} --stats-dir", link.name());
        in_gvisor(&dir, "--net-raw")
            .line(&run)
            .arg(dir.path())
            .arg("--")
            .arg(program)
            .line(cases)
            .run();
        let counters = Counters::read(dir.path());
        assert_took(&counters, link);
        assert_eq!(counters["raw_rx_packets"], 0, "{counters:?}");
    }
}
variants!(gvisor { auto: Link::Auto, udp: Link::Udp });

#[test]
fn the_doctor_under_gvisor() {
    let report = in_gvisor(&scratch_dir(), "--net-raw").arg("doctor").run().stdout;
    let findings = ["ok  shm link", "ok  udp link", "no  raw link", "no  steering", "no  send off"];
    assert_findings(&report, &findings);
}

/// gVisor accepts `IP_PMTUDISC_DO`, and still numbers its packets and lets them be fragmented.
#[test]
fn a_raw_socket_takes_packets_with_the_ip_header_of_gvisor() {
    let mut network = Network::veth(Link::Udp, Family::V4);
    (network.server.link, network.server.user) = (Link::Auto, User::Root);
    let rule = "udp dport 4791 ip frag-off set 0 ip id set 0x4f9e";
    let chain = format!("chain test {{ type filter hook output priority 0; {rule}; }}");
    network.client.command("nft").arg(format!("table ip test {{\n{chain}\n}}")).run();

    let mut server = network.server.ferrule("rping -s -C 3 -V").spawn();
    wait_for_listener(&mut server, 7174);
    network.client.ferrule("rping -c -C 3 -V -a 192.0.2.1").run();
    let server = server.finish();
    assert!(server.counters["raw_rx_packets"] > 0, "{server}");
    assert_took(&server.counters, Link::Udp);
}

fn emulator() -> String {
    format!("qemu-{ARCH}")
}

fn qemu_user(link: Link) {
    for (program, cases) in CASES {
        let command = Host::new(link).ferrule(&emulator()).arg(c_program(program)).line(cases);
        let _cores = both_cores();
        assert_took(&command.run().counters, link);
    }
}

/// A process that keeps the port's group alive is the first to join it, and decides on steering.
fn emulated_and_native_processes_share_an_address(link: Link) {
    let network = Network::loopback(link);
    let (host, emulated) = (network.server.at("127.0.0.1"), emulator());
    for first in ["", &emulated] {
        let mut keeper = host.ferrule(first).line("/usr/bin/ibv_ud_pingpong -g 0 -p 7000").spawn();
        keeper.wait_until_listening(7000);
        for (server, client) in [("", &*emulated), (&emulated, "")] {
            let line = "/usr/bin/ibv_rc_pingpong -g 0 -e -c -n 50 -s 20000";
            let mut server = host.ferrule(server).line(line).spawn();
            server.wait_until_listening(TCP_PORT);
            let client = host.ferrule(client).line(line).arg("127.0.0.1").run();
            for finished in [server.finish(), client] {
                finished.counters.assert_only(link);
                assert!(!finished.stdout.contains("invalid data"), "{finished}");
            }
        }
    }
}

on_each_link!(qemu_user, emulated_and_native_processes_share_an_address);

#[test]
fn the_doctor_under_qemu_user() {
    let doctor = Host::new(Link::Auto).command(&emulator()).arg(prefix().join("bin/ferrule"));
    let findings = ["ok  shm link", "ok  udp link", "ok  raw link", "no  steering", "no  single"];
    assert_findings(&doctor.arg("doctor").run().stdout, &findings);
}
