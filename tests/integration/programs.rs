//! Unmodified programs that connect through librdmacm. `docs/programs.md` lists them.

use crate::harness::{
    Finished, Link, Network, Process, TCP_PORT, on_each_ipv6_network, on_each_network,
};
use crate::rdma_cm::wait_for_listener;

/// The port of most of librdmacm's examples.
const EXAMPLE_PORT: u16 = 7471;

/// Makes a module of tests from each `fn(&Network)`: shared memory with and without the single
/// copy, and sockets between hosts. One of them is under `--check`.
macro_rules! near_and_far {
    ($($test:ident),+ $(,)?) => {$(
        $crate::harness::variants!($test {
            auto_loopback: &Network::loopback(Link::Auto),
            auto_two_copies_checked: &Network::loopback(Link::Auto).without_single_copy().checked(),
            udp_veth: &Network::veth(Link::Udp, Family::V4),
        });
    )+};
}

fn listening(network: &Network, line: &str, port: u16) -> Process {
    let mut server = network.server.ferrule(line).spawn();
    wait_for_listener(&mut server, port);
    server
}

/// Fio and qperf destroy objects that are in use, which a NIC refuses too. And a sender that gets
/// ahead of the receives meets rdma_cm's RNR timer.
#[track_caller]
fn assert_quiet(finished: &Finished) {
    let is_ours = |line: &&str| line.contains("ferrule[");
    let is_for_that =
        |line: &str| ["; destroy ", "were withheld", "655 ms"].iter().any(|it| line.contains(it));
    assert!(finished.stderr.lines().filter(is_ours).all(is_for_that), "{finished}");
}

/// Runs `client`, in which `SERVER` stands for the address, and then awaits the server. The
/// client must have connected, and at least `packets` must have crossed this network's link.
#[track_caller]
fn run(network: &Network, server: Process, client: &str, packets: u64) -> Finished {
    let client = network.client.ferrule(&client.replace("SERVER", &network.server.address)).run();
    let server = server.finish();
    client.counters.assert_only(network.link);
    server.counters.assert_only(network.link);
    assert!(client.counters["cm_rx_packets"] > 0, "{client}");
    assert!(client.counters["tx_packets"] + client.counters["rx_packets"] >= packets, "{client}");
    assert_quiet(&server);
    assert_quiet(&client);
    client
}

fn rping(network: &Network) {
    let server = format!("rping -s -C 20 -S 5000 -V -a {}", network.server.address);
    let server = listening(network, &server, 7174);
    let client = run(network, server, "rping -c -C 20 -S 5000 -V -v -a SERVER", 20 * 8);
    assert_eq!(client.stdout.matches("ping data: rdma-ping-").count(), 20, "{client}");
}
on_each_network!(rping);

fn rdma_xserver(network: &Network) {
    let server = listening(network, "rdma_xserver -c x", EXAMPLE_PORT);
    let client = run(network, server, "rdma_xclient -c x -s SERVER", 5);
    assert_eq!(client.counters["tx_messages"], 1, "{client}");
}
near_and_far!(rdma_xserver);

#[test]
fn rping_checked() {
    rping(&Network::loopback(Link::Auto).checked());
}

fn rping_over_ipv6(network: &Network) {
    rping(network);
}
on_each_ipv6_network!(rping_over_ipv6);

fn rping_with_its_own_queue_pair(network: &Network) {
    let server = listening(network, "rping -s -q -C 5 -V", 7174);
    run(network, server, "rping -c -q -C 5 -V -a SERVER", 5 * 8);
}

fn ucmatose(network: &Network) {
    // Eight connections with a type of service, which migrate to another channel before they end.
    let line = "ucmatose -c 8 -C 20 -t 32 -m";
    run(network, listening(network, line, EXAMPLE_PORT), &format!("{line} -s SERVER"), 8 * 40);
}

fn udaddy(network: &Network) {
    run(network, listening(network, "udaddy -c 4", 7174), "udaddy -c 4 -s SERVER", 4 * 20);
}

fn mckey(network: &Network) {
    let line = "stdbuf -oL mckey -m 239.1.2.3 -C 10 -b";
    let mut receivers =
        [(); 2].map(|()| network.server.ferrule(line).arg(&network.server.address).spawn());
    // It posts its receives before it joins, and then sleeps, as the sender will.
    receivers.iter_mut().for_each(|receiver| receiver.wait_for_output("joined dgid"));
    let sender = network.client.ferrule(line).arg(&network.client.address).arg("-s").run();
    assert_eq!(sender.counters["tx_packets"], 10, "{sender}");
    sender.assert_quiet();
    for receiver in receivers.map(Process::finish) {
        assert_eq!(receiver.counters["rx_packets"], 10, "{receiver}");
    }
}

fn rdma_server(network: &Network) {
    let server = listening(network, "rdma_server", EXAMPLE_PORT);
    let client = run(network, server, "rdma_client -s SERVER", 6);
    assert!(client.stdout.contains("rdma_client: end 0"), "{client}");
}

fn rstream(network: &Network) {
    let line = "rstream -I 2 -C 20 -S 100000 -T verify";
    run(network, listening(network, line, EXAMPLE_PORT), &format!("{line} -s SERVER"), 1000);
}

fn perftest(network: &Network) {
    for test in ["write_bw -q 4", "read_bw", "atomic_lat", "send_lat -c UD"] {
        let line = format!("ib_{test} -R -F -n 100");
        run(network, listening(network, &line, TCP_PORT), &format!("{line} SERVER"), 200);
    }
}

fn qperf(network: &Network) {
    let tests = "rc_bw rc_bi_bw rc_lat rc_rdma_read_bw rc_rdma_read_lat rc_rdma_write_bw \
                 rc_rdma_write_lat rc_rdma_write_poll_lat rc_compare_swap_mr rc_fetch_add_mr \
                 ver_rc_compare_swap ver_rc_fetch_add";
    let mut server = network.server.ferrule("qperf").spawn();
    server.wait_until_listening(19765);
    let client = network.client.ferrule("qperf -cm1 -t 1").arg(&network.server.address);
    let client = client.line(tests).run();
    assert_eq!(client.stdout.matches(" = ").count(), 12, "{client}");
    assert!(client.counters["cm_tx_packets"] >= 12 * 3, "{client}");
    client.counters.assert_only(network.link);
    assert_quiet(&client);
}
crate::harness::variants!(qperf {
    auto_loopback: &Network::loopback(Link::Auto),
    auto_two_copies_checked: &Network::loopback(Link::Auto).without_single_copy().checked(),
});

fn fio(network: &Network) {
    // A forked job would leave the process group, and outlive a test that fails.
    let job = "fio --thread --name=job --ioengine=rdma --port=8998 --bs=64k --size=4m";
    for verb in ["write", "read", "send"] {
        // Fio allows no RNR retry, so the server posts a receive for every message.
        let server = listening(network, &format!("{job} --rw=read --iodepth=64"), 8998);
        let line = format!("{job} --rw=write --iodepth=4 --hostname=SERVER --verb={verb}");
        let client = run(network, server, &line, 1024);
        assert!(client.stdout.contains("io=4096KiB"), "{client}");
        let pulls = verb == "read" && network.link == Link::Auto && network.client.single_copy;
        assert_eq!(client.counters["pulled_bytes"] > 0, pulls, "{client}");
    }
}

near_and_far!(
    rping_with_its_own_queue_pair,
    ucmatose,
    udaddy,
    mckey,
    rdma_server,
    rstream,
    perftest,
    fio
);
