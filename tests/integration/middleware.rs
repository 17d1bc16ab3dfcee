//! libfabric, UCX and Open MPI. Each can fall back to TCP, so the counters are the proof.

use crate::harness::{Family, Finished, Link, Network, User, c_program, variants};

const ITERATIONS: u64 = 100;

fn libfabric(network: &Network) {
    // A datagram must fit the path MTU, and the larger size makes `rdm` use RDMA reads.
    let cases = [("msg", 64), ("msg", 100_000), ("rdm", 64), ("rdm", 300_000), ("dgram", 512)];
    for (endpoint, size) in cases {
        let provider = if endpoint == "rdm" { "verbs;ofi_rxm" } else { "verbs" };
        let line = format!("fi_pingpong -p {provider} -c -e {endpoint} -S {size} -I 20");
        let [server, client] = network.run_pair_with(47592, |host| host.ferrule(&line));
        assert!(client.stdout.contains("=20"), "{client}");
        assert!(server.counters["rx_packets"] >= 20 * (1 + size / 1024), "{server}");
        [server, client].iter().for_each(Finished::assert_quiet);
    }
}
// It ignores loopback interfaces.
variants!(libfabric {
    auto_veth: &Network::veth(Link::Auto, Family::V4).on_one_host(),
    auto_two_copies_checked: &Network::veth(Link::Auto, Family::V4)
        .on_one_host()
        .without_single_copy()
        .checked(),
    raw_veth: &Network::veth(Link::Raw, Family::V4),
    udp_veth: &Network::veth(Link::Udp, Family::V4),
});

/// Unlike a pingpong, this gives rxm messages that it does not expect.
#[test]
fn open_mpi_over_libfabric() {
    let network = Network::veth(Link::Auto, Family::V4).checked();
    let mpirun = network
        .server
        .as_user(User::Root)
        .ferrule("mpirun --allow-run-as-root --oversubscribe --bind-to none -np 3")
        .line("--mca pml cm --mca mtl ofi --mca btl self --mca mpi_yield_when_idle 1")
        .env("FI_PROVIDER", "verbs;ofi_rxm")
        .arg(c_program("mpi-allreduce"))
        .run();
    assert_eq!(mpirun.stdout.matches("of 3 has the right sums").count(), 3, "{mpirun}");
    assert!(mpirun.counters["shm_tx_packets"] >= 4096, "{mpirun}");
    mpirun.assert_quiet();
}

fn ucx(network: &Network) {
    // UCX sets RC up over UD.
    let (rc, ud) = ("rc_verbs,ud_verbs", "ud_verbs");
    let cases = [
        (rc, "tag_lat -s 8"),
        (rc, "tag_lat -s 8 -E sleep"),
        (rc, "tag_bw -s 100000"),
        (rc, "ucp_put_bw -s 4096"),
        (rc, "ucp_get -s 4096"),
        (ud, "tag_lat -s 8"),
        (ud, "tag_bw -s 20000"),
    ];
    for (transports, test) in cases {
        let line = format!("ucx_perftest -n {ITERATIONS} -w 10 -t {test}");
        let [server, client] =
            network.run_pair_with(13337, |host| host.ferrule(&line).env("UCX_TLS", transports));
        assert!(client.stdout.contains("Final:"), "{client}");
        assert!(server.counters["rx_packets"] >= ITERATIONS, "{server}");
        [server, client].iter().for_each(Finished::assert_quiet);
    }
}
variants!(ucx {
    auto_loopback: &Network::loopback(Link::Auto),
    auto_two_copies_checked: &Network::loopback(Link::Auto).without_single_copy().checked(),
    udp_veth: &Network::veth(Link::Udp, Family::V4),
});

/// Not with `UCX_IB_REG_METHODS=odp`, after which UCX 1.13 crashes as it ends (its issue 8735).
fn ucx_on_demand(network: &Network) {
    for (test, prefetches) in [("ucp_put_bw -s 4096", "y"), ("ucp_get -s 100000", "n")] {
        let line = format!("ucx_perftest -n {ITERATIONS} -w 10 -B -t {test}");
        let [server, client] = network.run_pair_with(13337, |host| {
            let command = host.ferrule(&line).env("UCX_TLS", "rc_verbs,ud_verbs");
            command.env("UCX_IB_ODP_MAX_SIZE", "inf").env("UCX_IB_ODP_PREFETCH", prefetches)
        });
        assert!(client.stdout.contains("Final:"), "{client}");
        assert!(server.counters["on_demand_accesses"] >= ITERATIONS, "{server}");
        [server, client].iter().for_each(Finished::assert_quiet);
    }
}
variants!(ucx_on_demand {
    auto_loopback: &Network::loopback(Link::Auto),
    raw_veth: &Network::veth(Link::Raw, Family::V4),
    udp_veth: &Network::veth(Link::Udp, Family::V4),
});

/// Two ranks on each host. `mpirun` starts all four, and two of them change namespace.
fn open_mpi(network: &Network) {
    let program = c_program("mpi-allreduce");
    let mpirun = network
        .server
        .as_user(User::Root)
        .ferrule("mpirun --allow-run-as-root --oversubscribe --bind-to none")
        .line("--mca pml ucx --mca btl self --mca osc ucx --mca mpi_yield_when_idle 1")
        .line("--mca opal_common_ucx_tls any --mca opal_common_ucx_devices any")
        .env("UCX_TLS", "rc_verbs,ud_verbs,self")
        .env("PMIX_MCA_ptl_tcp_remote_connections", "1")
        .env("PMIX_MCA_ptl_tcp_if_include", "veth0")
        .line("-np 2")
        .arg(&program)
        .line(&format!(": -np 2 nsenter --net --mount --target={}", network.client.namespace_pid()))
        .arg(&program)
        .run();

    assert_eq!(mpirun.stdout.matches("of 4 has the right sums").count(), 4, "{mpirun}");
    mpirun.assert_quiet();
    // The largest allreduce alone moves 2 MiB each way, in packets of 1 KiB.
    let links =
        if network.link == Link::Auto { &[Link::Auto, Link::Udp][..] } else { &[network.link] };
    for link in links {
        assert!(mpirun.counters[link.counter()] >= 4096, "{mpirun}");
    }
}
variants!(open_mpi {
    auto_veth: &Network::veth(Link::Auto, Family::V4),
    auto_two_copies_checked: &Network::veth(Link::Auto, Family::V4).without_single_copy().checked(),
    udp_veth: &Network::veth(Link::Udp, Family::V4),
});
