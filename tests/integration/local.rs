//! The local transport: that programs cannot tell it from the wire, and when it is chosen.

use crate::c_tests::verbs_tests;
use crate::debugging;
use crate::harness::{Finished, Host, Link, Network, Run, TCP_PORT, User};
use crate::harness::{both_cores, has_other_users, scratch_dir};
use crate::ru_tools::tool;

/// The topics that are run here.
pub const TOPICS: &[&str] = &["differential", "lending"];

#[track_caller]
fn run_in_turn(command: Run) -> Finished {
    let _cores = both_cores();
    command.run()
}

#[test]
fn random_programs_see_the_same_on_every_path() {
    let run = |link, options| {
        let command = verbs_tests(&Host::new(link), "differential").options(options);
        let finished = run_in_turn(command.env("FERRULE_LOG", "off"));
        finished.counters.assert_only(link);
        finished
    };
    let wire = run(Link::Udp, "");
    for outcome in
        ["RNR retry", "transport retry", "bad response", "local length", "invalid RD", "event: "]
    {
        assert!(wire.stdout.contains(outcome), "no program ends with {outcome}");
    }
    assert!(wire.counters["on_demand_accesses"] > 1000, "{:?}", wire.counters);
    for (options, pulls) in [("", true), ("--single-copy off", false)] {
        let local = run(Link::Auto, options);
        assert!(local.counters["shm_rx_descriptors"] > 5000, "{:?}", local.counters);
        assert_eq!(local.counters["pulled_bytes"] > 0, pulls, "{:?}", local.counters);
        let [expected, found] = [&wire, &local].map(|it| it.stdout.split("seed ").skip(1));
        for (expected, found) in expected.zip(found) {
            // The last line says how long it took.
            let [expected, found] = [expected, found].map(|it| it.split("\nok ").next().unwrap());
            assert!(expected == found, "with packets, {expected}\nwith `{options}`, {found}");
        }
    }
}

#[test]
fn loans_can_be_taken_back() {
    let finished = run_in_turn(debugging::cases(&Host::new(Link::Auto), "lending"));
    finished.counters.assert_only(Link::Auto);
    assert!(finished.counters["pulled_bytes"] > 50 << 20, "{finished}");
    assert!(finished.counters["copy_thread_bytes"] > 0 || !has_two_cpus(), "{finished}");
}

fn has_two_cpus() -> bool {
    std::thread::available_parallelism().unwrap().get() > 1
}

#[test]
fn a_second_thread_shares_a_stream_of_long_messages() {
    for test in ["write_bw", "read_bw", "send_bw"] {
        let command = format!("perf {test} -s 1000003 -n 400 --check");
        let ends =
            Network::loopback(Link::Auto).run_pair_with(TCP_PORT, |host| tool(host, &command));
        let shared: u64 = ends.iter().map(|end| end.counters["copy_thread_bytes"]).sum();
        assert!(shared > 0 || !has_two_cpus(), "{}{}", ends[0], ends[1]);
    }
}

const WRITES: &str = "ib_write_bw -F -s 1048576 -n 20";

/// Returns the counters of the server, and of the client.
fn write_with(options: [&str; 2]) -> [Finished; 2] {
    let network = Network::loopback(Link::Auto);
    let command = |host: &Host| {
        host.ferrule(WRITES).options(options[usize::from(std::ptr::eq(host, &network.client))])
    };
    network.run_pair_with(TCP_PORT, command)
}

#[test]
fn descriptors_count_as_the_packets_that_they_stand_for() {
    for (options, pulls) in
        [(["", ""], true), (["--single-copy off", ""], false), (["", "--single-copy off"], false)]
    {
        let [server, client] = write_with(options);
        let (packets, descriptors) = (20 << 8, server.counters["shm_rx_descriptors"]);
        assert!((1..packets / 2).contains(&descriptors), "{server}");
        assert!(client.counters["shm_tx_packets"] >= packets, "{client}");
        assert_eq!(server.counters["shm_rx_packets"], client.counters["shm_tx_packets"]);
        assert_eq!(server.counters["pulled_bytes"] > 15 << 20, pulls, "{server}");
        assert_eq!(server.counters["pulled_bytes"] > 0, pulls, "{server}");
    }
}

#[test]
fn a_capture_or_a_fault_at_either_end_means_packets() {
    let dir = scratch_dir();
    for option in [&format!("--pcap {}/side.pcap", dir.path().display()), "--duplicate 1%"] {
        for options in [[option, ""], ["", option]] {
            for end in write_with(options) {
                assert_eq!(end.counters["shm_rx_descriptors"], 0, "{options:?}: {end}");
            }
        }
    }
}

#[test]
fn a_socket_link_or_another_user_at_either_end_means_packets() {
    let (_cores, host) = (both_cores(), Host::new(Link::Auto));
    let mut by_socket = host.clone();
    by_socket.link = Link::Udp;
    let others = [Some(by_socket), has_other_users().then(|| host.as_user(User::Root))];
    for other in others.iter().flatten() {
        for [server, client] in [[&host, other], [other, &host]] {
            for command in [
                |host: &Host| host.ferrule("ib_send_bw -F -s 8 -n 100"),
                |host: &Host| tool(host, "perf send_bw -s 8 -n 100 --check"),
            ] {
                let mut server = command(server).spawn();
                server.wait_until_listening(TCP_PORT);
                for end in [command(client).arg(&host.address).run(), server.finish()] {
                    assert!(end.counters["rx_packets"] > 0, "{end}");
                    assert_eq!(end.counters["shm_rx_descriptors"], 0, "{end}");
                }
            }
        }
    }
}
