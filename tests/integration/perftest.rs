//! Unmodified perftest, with each of its options wherever perftest allows it.

use crate::harness::{
    Finished, Host, Network, TCP_PORT, c_program, on_each_ipv6_network, on_each_network, variants,
};
use crate::xrc::remove_domain_files;

const ITERATIONS: u64 = 200;

/// The size and iteration count in each row of results.
fn rows(client: &Finished) -> Vec<(u64, u64)> {
    let row = |line: &str| {
        let mut columns = line.split_whitespace().map(str::parse);
        Some((columns.next()?.ok()?, columns.next()?.ok()?))
    };
    client.stdout.lines().filter_map(row).collect()
}

/// Runs both ends with a clock that spares them their waits to measure the CPU's frequency.
fn run_pair_quickly(network: &Network, line: &str) -> [Finished; 2] {
    let clock = c_program("libquick-clock.so");
    network.run_pair_with(TCP_PORT, |host: &Host| host.ferrule(line).env("LD_PRELOAD", &clock))
}

/// Runs `ib_<test>` for each of `tests`. With no option, the clock is the real one too.
fn run(network: &Network, tests: &str, options: &str) {
    let run_pair = if options.is_empty() { Network::run_pair } else { run_pair_quickly };
    for test in tests.split_whitespace() {
        let [server, client] =
            run_pair(network, &format!("ib_{test} -F -n {ITERATIONS} {options}"));
        assert!(matches!(rows(&client)[..], [(_, count)] if count >= ITERATIONS), "{client}");
        assert!(client.counters["tx_packets"] >= ITERATIONS, "{client}");
        assert!(server.counters["rx_packets"] >= ITERATIONS, "{server}");
        let is_on_demand = server.counters["on_demand_accesses"] >= ITERATIONS;
        assert_eq!(is_on_demand, options.contains("--odp"), "{server}");
    }
}

fn defaults(network: &Network) {
    run(network, "send_bw write_bw read_bw atomic_bw send_lat write_lat read_lat atomic_lat", "");
}

/// Atomics have only one size.
fn all_sizes(network: &Network) {
    let expected: Vec<_> = (1..=23).map(|power| (1 << power, 5)).collect();
    for test in ["send_bw", "write_bw", "read_bw", "send_lat", "write_lat", "read_lat"] {
        let [_, client] = run_pair_quickly(network, &format!("ib_{test} -F -a -n 5"));
        assert_eq!(rows(&client), expected, "{client}");
    }
}

fn bidirectional(network: &Network) {
    run(network, "send_bw write_bw read_bw atomic_bw", "-b");
}

fn eight_queue_pairs(network: &Network) {
    run(network, "send_bw write_bw read_bw atomic_bw", "-q 8");
}

fn events(network: &Network) {
    run(network, "send_bw read_bw atomic_bw send_lat read_lat atomic_lat", "-e");
}

fn shared_receive_queue(network: &Network) {
    run(network, "send_bw send_lat", "--use-srq");
}

fn unreliable_connected(network: &Network) {
    run(network, "send_bw write_bw send_lat write_lat", "-c UC");
}

fn unreliable_datagram(network: &Network) {
    run(network, "send_bw send_lat", "-c UD");
}

fn on_demand(network: &Network) {
    run(network, "write_bw read_bw send_lat", "--odp");
}

fn xrc(network: &Network) {
    remove_domain_files();
    run(network, "send_bw write_bw read_lat atomic_lat", "-c XRC");
    remove_domain_files();
}

on_each_network!(
    defaults,
    all_sizes,
    bidirectional,
    eight_queue_pairs,
    events,
    shared_receive_queue,
    unreliable_connected,
    unreliable_datagram,
    on_demand,
    xrc,
);

fn all_but_the_sizes(network: &Network) {
    run(
        network,
        "send_bw write_bw read_bw atomic_bw send_lat write_lat read_lat atomic_lat",
        "-x 0",
    );
    bidirectional(network);
    eight_queue_pairs(network);
    events(network);
    shared_receive_queue(network);
    unreliable_connected(network);
    unreliable_datagram(network);
    on_demand(network);
    xrc(network);
}
variants!(all_but_the_sizes {
    checked: &Network::loopback(Link::Auto).checked(),
    adversarial: &Network::loopback(Link::Auto).adversarial(),
});

fn ipv6(network: &Network) {
    run(network, "send_bw write_bw read_bw atomic_lat", "--ipv6 -x 0");
}
on_each_ipv6_network!(ipv6);
