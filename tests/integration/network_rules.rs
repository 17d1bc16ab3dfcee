//! Every packet obeys the host's routes, firewall and IPsec policies, and damage on the wire is
//! caught.

use crate::harness::{Family, Finished, Host, Link, Network, TCP_PORT, User};
use crate::harness::{on_each_link, prefix, variants};
use crate::rdma_cm::wait_for_listener;

/// UC keeps sending with no answer, so it gets as far as bursts.
const STREAM: &str = "ib_write_bw -F -c UC -n 50";
const STREAM_PACKETS: u64 = 50 * 64;

/// Root may have raw sockets, whatever the link.
fn as_root(link: Link) -> Network {
    let mut network = Network::veth(link, Family::V4);
    (network.server.user, network.client.user) = (User::Root, User::Root);
    network
}

fn run_all(host: &Host, lines: &[&str]) {
    lines.iter().for_each(|line| drop(host.command(line).run()));
}

/// Returns the server, then the client.
fn stream(network: &Network) -> [Finished; 2] {
    let mut server = network.server.ferrule(STREAM).spawn();
    server.wait_until_listening(TCP_PORT);
    let client = network.client.ferrule(STREAM).arg(&network.tcp_address).run();
    [server.finish(), client]
}

/// Adds a chain with one rule, whose counter `counted` reads.
fn add_rule(host: &Host, family: &str, hook: &str, rule: &str) {
    let chain = format!("chain test {{ type filter hook {hook} priority 0; {rule}; }}");
    host.command("nft").arg(format!("table {family} test {{\n{chain}\n}}")).run();
}

/// Counts the packets for these ports that reach the server over `veth0`.
fn watch_wire(network: &Network) {
    add_rule(&network.server, "netdev", "ingress device veth0", "udp dport { 4791, 4793 } counter");
}

fn counted(host: &Host, unit: &str) -> u64 {
    let rules = host.command("nft list ruleset").run().stdout;
    let mut words = rules.split_whitespace().skip_while(|&word| word != "counter");
    words.find(|&word| word == unit);
    words.next().expect(&rules).parse().unwrap()
}

fn a_firewall_stops_bursts(link: Link) {
    for hook in ["output", "input"] {
        let network = as_root(link);
        let guarded = if hook == "output" { &network.client } else { &network.server };
        add_rule(guarded, "ip", hook, "udp dport 4791 drop");
        let [server, client] = stream(&network);
        let dealt_with = client.counters[if hook == "output" { "tx_errors" } else { "tx_packets" }];
        assert_eq!(dealt_with, STREAM_PACKETS, "{client}");
        assert_eq!(server.counters["rx_packets"], 0, "{hook}");
    }
}

fn the_wire_carries_what_a_quota_allows(link: Link) {
    const QUOTA: u64 = 1 << 20;
    let network = as_root(link);
    add_rule(
        &network.client,
        "ip",
        "output",
        &format!("udp dport 4791 quota over {QUOTA} bytes drop"),
    );
    watch_wire(&network);
    stream(&network);
    let carried = counted(&network.server, "bytes");
    assert!((QUOTA / 2..=QUOTA).contains(&carried), "{carried} bytes");
}

/// A second veth pair stands in for the tunnel. The neighbour's entry on the first link remains.
fn packets_take_the_route_into_a_tunnel(link: Link) {
    let network = as_root(link);
    let (server, client) = (&network.server, &network.client);
    stream(&network);
    server
        .command(&format!(
            "ip link add tunnel type veth peer name tunnel netns {}",
            client.namespace_pid()
        ))
        .run();
    for (host, own, other) in [(server, 1, 2), (client, 2, 1)] {
        run_all(
            host,
            &[
                &format!("ip address add 198.51.100.{own}/24 dev tunnel"),
                "ip link set tunnel up",
                &format!("ip route add 192.0.2.{other} via 198.51.100.{other} src 192.0.2.{own}"),
            ],
        );
    }
    watch_wire(&network);
    let [server, _] = stream(&network);
    assert_eq!(counted(&network.server, "packets"), 0);
    assert!(server.counters["rx_packets"] > STREAM_PACKETS / 2, "{server}");
}

on_each_link!(
    a_firewall_stops_bursts,
    the_wire_carries_what_a_quota_allows,
    packets_take_the_route_into_a_tunnel
);

/// There is no key yet, as before IKE has finished, so none of the selected packets may pass.
fn demand_ipsec(host: &Host, direction: &str, selector: &str) {
    let policy = format!("src 192.0.2.2 dst 192.0.2.1 proto udp {selector} dir {direction}");
    host.command(&format!("ip xfrm policy add {policy} tmpl proto esp mode transport")).run();
}

fn nothing_leaves_in_the_clear((link, selector): (Link, &str)) {
    let network = as_root(link);
    demand_ipsec(&network.client, "out", selector);
    watch_wire(&network);
    let [server, client] = stream(&network);
    assert_eq!(
        client.counters["tx_packets"] + client.counters["tx_errors"],
        STREAM_PACKETS,
        "{client}"
    );
    assert_eq!((counted(&network.server, "packets"), server.counters["rx_packets"]), (0, 0));
}
variants!(nothing_leaves_in_the_clear {
    auto_by_port: (Link::Auto, "dport 4791"),
    auto_by_protocol: (Link::Auto, ""),
    udp_by_port: (Link::Udp, "dport 4791"),
    raw_by_protocol: (Link::Raw, ""),
});

#[test]
fn no_ru_packet_leaves_in_the_clear() {
    let network = as_root(Link::Auto);
    demand_ipsec(&network.client, "out", "dport 4793");
    watch_wire(&network);
    let with_command = |host: &Host| {
        host.ferrule("").arg(prefix().join("bin/ferrule")).line("perf write_bw -n 10")
    };
    let mut server = with_command(&network.server).spawn();
    server.wait_until_listening(TCP_PORT);
    let client = with_command(&network.client).arg(&network.tcp_address).run_to_failure();
    assert!(client.stderr.contains("did not answer"), "{client}");
    assert_eq!(counted(&network.server, "packets"), 0);
}

fn nothing_is_taken_in_the_clear(link: Link) {
    let network = as_root(link);
    demand_ipsec(&network.server, "in", "dport 4791");
    watch_wire(&network);
    let [server, _] = stream(&network);
    assert!(counted(&network.server, "packets") > 0);
    assert_eq!(server.counters["rx_packets"], 0, "{server}");
}
on_each_link!(nothing_is_taken_in_the_clear);

/// These two bits of a 200-byte write change its ICRC just as another IPv4 id would. The rule
/// leaves a UDP checksum as it was, like a wire.
fn two_flipped_bits_are_caught([sender, receiver]: [(Link, User); 2]) {
    const RPING_PORT: u16 = 7174;
    let mut network = Network::veth(Link::Udp, Family::V4);
    (network.server.link, network.server.user) = sender;
    (network.client.link, network.client.user) = receiver;
    // A veth would vouch for the checksum that it never computed.
    network.server.command("ethtool --offload veth0 tx off").run();
    network.client.command("ethtool --offload veth0 rx off").run();
    let first_write = "udp dport 4791 @th,64,8 0x0a numgen inc mod 1000 0";
    let rule = format!("{first_write} counter @th,808,8 set @th,808,8 ^ 0x11");
    add_rule(&network.client, "netdev", "ingress device veth0", &rule);

    let mut server = network.server.ferrule("rping -s -S 200 -C 1").spawn();
    wait_for_listener(&mut server, RPING_PORT);
    let client = network.client.ferrule("rping -c -S 200 -C 1 -V -a 192.0.2.1").run();
    assert!(!client.stderr.contains("mismatch"), "{client}");
    assert_eq!(counted(&network.client, "packets"), 1);
    assert!(server.finish().counters["retransmits"] > 0, "{client}");
}
variants!(two_flipped_bits_are_caught {
    raw_to_udp: [(Link::Raw, User::Root), (Link::Udp, User::Nobody)],
    raw_to_raw: [(Link::Raw, User::Root), (Link::Raw, User::Root)],
    udp_to_udp: [(Link::Udp, User::Nobody), (Link::Udp, User::Nobody)],
    udp_to_raw: [(Link::Udp, User::Nobody), (Link::Raw, User::Root)],
    root_to_nobody: [(Link::Auto, User::Root), (Link::Auto, User::Nobody)],
    nobody_to_root: [(Link::Auto, User::Nobody), (Link::Auto, User::Root)],
});
