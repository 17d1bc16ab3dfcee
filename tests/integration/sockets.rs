//! The socket links on hosts with two rails or tight MTUs, and in servers that drop root.

use crate::c_tests::verbs_tests;
use crate::harness::{Family, Host, Link, Network, TCP_PORT, User, c_program, has_other_users};
use crate::harness::{on_each_link, prefix, variants};
use crate::rdma_cm::wait_for_listener;

pub const TOPICS: &[&str] = &["mtus", "multicast", "privileges", "rails"];

fn as_root(link: Link) -> Host {
    Host::new(link).as_user(User::Root)
}

/// The link that `link` takes to another device.
fn socket_link(link: Link) -> Link {
    if link == Link::Auto { Link::Udp } else { link }
}

fn rails(link: Link) {
    verbs_tests(&as_root(link), "rails").run().counters.assert_only(socket_link(link));
}

fn mtus(link: Link) {
    let counters = |case| verbs_tests(&as_root(link), case).run().counters;
    let fitting = counters("mtus.the_headers_have_96_bytes");
    fitting.assert_only(socket_link(link));
    assert_eq!(fitting["tx_errors"], 0, "{fitting:?}");
    let too_long = counters("mtus.a_higher_path_mtu_works_until_a_packet_meets_the_wire");
    assert!(too_long["tx_errors"] > 0, "{too_long:?}");
}

fn multicast(link: Link) {
    for netdev in ["127.0.0.1", "127.0.0.1,127.0.0.2"] {
        let finished = verbs_tests(&Host::new(link).at(netdev), "multicast").run();
        assert!(finished.counters[socket_link(link).counter()] >= 2, "{finished}");
    }
}

fn a_server_drops_root(link: Link) {
    if !has_other_users() {
        return eprintln!("skipped: this user namespace has only one user");
    }
    let host = as_root(link);
    let cases = "users.a_server_drops_root users.one_who_has_dropped_root_relays_to_root";
    let connections = host.ferrule("").arg(c_program("cm-tests")).line(cases);
    for finished in [verbs_tests(&host, "privileges").run(), connections.run()] {
        assert!(finished.counters[link.counter()] > 0, "{finished}");
        for counter in ["crc_errors", "malformed_packets", "wrong_source_packets"] {
            assert_eq!(finished.counters[counter], 0, "{counter}: {finished}");
        }
    }
}

on_each_link!(rails, mtus, multicast, a_server_drops_root);

/// The routes of both hosts prefer an interface that ends nowhere.
fn rping_on_the_second_rail(network: &Network) {
    for (host, number) in [(&network.server, 11), (&network.client, 12)] {
        let script = format!(
            "for it in all veth0; do echo 0 >/proc/sys/net/ipv4/conf/$it/rp_filter; done
             ip link add decoy up type veth peer name nowhere
             ip link set nowhere up
             ip address add 192.0.2.{number}/25 dev decoy
             ip address add 2001:db8::{number}/64 dev decoy nodad metric 1"
        );
        host.command("sh -ec").arg(script).run();
    }
    let (near, far) = (&network.client.address, &network.server.address);
    let mut server = network.server.ferrule("rping -s -C 3 -V -a").arg(far).spawn();
    wait_for_listener(&mut server, 7174);
    let client = network.client.ferrule(&format!("rping -c -C 3 -V -I {near} -a {far}")).run();
    client.counters.assert_only(network.link);
    server.finish().counters.assert_only(network.link);
}
variants!(rping_on_the_second_rail {
    udp: &Network::veth(Link::Udp, Family::V4),
    raw_ipv6: &Network::veth(Link::Raw, Family::V6),
});

/// The server is stopped, so its neighbour reads the request from their common socket.
#[test]
fn a_port_that_is_down_relays_the_packets_of_its_neighbours() {
    let network = Network::veth(Link::Udp, Family::V4);
    let host = &network.server;
    let tool = |line: &str| host.command("").arg(prefix().join("bin/ferrule")).line(line).run();
    let mut neighbour = host.ferrule("ibv_ud_pingpong -g 0 -s 8").spawn();
    neighbour.wait_until_listening(TCP_PORT);
    tool(&format!("fault port-down {}", neighbour.id()));
    let mut server = host.ferrule("rping -s -C 3 -V").spawn();
    wait_for_listener(&mut server, 7174);
    server.signal(libc::SIGSTOP);

    let client = network.client.ferrule("rping -c -C 3 -V -a 192.0.2.1").spawn();
    let stats = format!("stats --json {}", neighbour.id());
    neighbour.wait_for("a relayed packet", |_| {
        let found: serde_json::Value = serde_json::from_str(&tool(&stats).stdout).unwrap();
        found[0]["counters"]["relayed_packets"].as_u64() > Some(0)
    });
    server.signal(libc::SIGCONT);
    client.finish();
    server.finish();
}
