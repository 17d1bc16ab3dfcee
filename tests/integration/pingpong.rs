//! The pingpong examples of rdma-core, unmodified and checking their data.

use crate::harness::{Network, on_each_ipv6_network, on_each_network, variants};

const ITERATIONS: u64 = 300;

fn run(network: &Network, kind: &str, options: &str) {
    // The default size of the UD example is more than a 1500-byte interface carries.
    let size = if kind == "ud" { 1024 } else { 12000 };
    let line = format!("ibv_{kind}_pingpong -g 0 -c -n {ITERATIONS} -s {size} {options}");
    for side in network.run_pair(&line) {
        assert!(side.stdout.contains(&format!("{ITERATIONS} iters in")), "{side}");
        // A failed check is reported, but does not change the exit status.
        assert!(!side.stdout.contains("invalid data"), "{side}");
        assert_eq!(side.stderr, "", "{side}");
        assert!(side.counters[network.link.counter()] >= ITERATIONS, "{side}");
        let is_on_demand = side.counters["on_demand_accesses"] >= ITERATIONS;
        assert_eq!(is_on_demand, options.contains("-o"), "{side}");
    }
}

fn run_each_kind(network: &Network, options: &str) {
    for kind in ["rc", "uc", "ud", "srq"] {
        run(network, kind, options);
    }
}

fn polling(network: &Network) {
    run_each_kind(network, "");
}

fn events(network: &Network) {
    run_each_kind(network, "-e");
}

fn builders_timestamps_and_device_memory(network: &Network) {
    for option in ["--new_send", "--ts", "--dm"] {
        run(network, "rc", option);
    }
}

/// Prefetched, and implicit.
fn on_demand(network: &Network) {
    for options in ["-o -P", "-o -O"] {
        run(network, "rc", options);
    }
}

on_each_network!(polling, events, builders_timestamps_and_device_memory, on_demand);

fn in_every_way(network: &Network) {
    polling(network);
    events(network);
    builders_timestamps_and_device_memory(network);
    on_demand(network);
}
variants!(in_every_way {
    checked: &Network::loopback(Link::Udp).checked(),
    adversarial: &Network::loopback(Link::Udp).adversarial(),
});

fn ipv6(network: &Network) {
    run_each_kind(network, "");
}
on_each_ipv6_network!(ipv6);
