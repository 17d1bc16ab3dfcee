//! Discovery: what `ibv_devinfo` and `ferrule info` show.

use crate::harness::{Family, Host, Link, Network, User, prefix, variants};

/// The values of every `name: value` line.
fn values<'a>(report: &'a str, name: &str) -> Vec<&'a str> {
    report
        .lines()
        .filter_map(|line| line.trim().strip_prefix(name)?.strip_prefix(':'))
        .map(str::trim)
        .collect()
}

fn shows_an_active_port(user: User) {
    let finished = Host::new(Link::Auto).as_user(user).ferrule("ibv_devinfo -v").run();
    for (name, value) in [
        ("hca_id", "ferrule0"),
        ("phys_port_cnt", "1"),
        ("state", "PORT_ACTIVE (4)"),
        ("phys_state", "LINK_UP (5)"),
        ("link_layer", "Ethernet"),
        ("active_mtu", "4096 (5)"),
        ("GID[  0]", "::ffff:127.0.0.1, RoCE v2"),
        ("GID[  1]", "::ffff:127.0.0.1, RoCE v2"),
        ("GID[  2]", "::1, RoCE v2"),
    ] {
        assert_eq!(values(&finished.stdout, name), [value], "{name} in {finished}");
    }
    assert_eq!(finished.stderr, "");
    assert_eq!(finished.counters.processes, 1);
    assert_eq!(finished.counters["tx_packets"], 0);
}
variants!(shows_an_active_port { as_root: User::Root, as_nobody: User::Nobody });

#[test]
fn nobody_has_no_privileges() {
    let finished = Host::new(Link::Udp).ferrule("cat /proc/self/status").run();
    assert_eq!(values(&finished.stdout, "CapEff"), ["0000000000000000"]);
    assert_eq!(values(&finished.stdout, "Uid"), ["65534\t65534\t65534\t65534"]);
    assert_eq!(finished.counters.processes, 0, "cat opens no device");
}

#[test]
fn the_mtu_and_gids_follow_the_interface() {
    let network = Network::veth(Link::Udp, Family::V4);
    let report = network.server.ferrule("ibv_devinfo -v").run().stdout;
    assert_eq!(values(&report, "active_mtu"), ["1024 (3)"]);
    assert_eq!(values(&report, "GID[  0]"), ["::ffff:192.0.2.1, RoCE v2"]);
    assert_eq!(values(&report, "GID[  2]"), ["2001:db8::1, RoCE v2"]);
}

#[test]
fn each_address_of_a_list_is_a_device() {
    let host = Host::new(Link::Udp).at("127.0.0.7,127.1.2.3");
    let report = host.ferrule("ibv_devinfo -v").run().stdout;
    assert_eq!(values(&report, "hca_id"), ["ferrule0", "ferrule1"]);
    assert_eq!(
        values(&report, "GID[  0]"),
        ["::ffff:127.0.0.7, RoCE v2", "::ffff:127.1.2.3, RoCE v2"]
    );
    let guids = values(&report, "node_guid");
    assert_ne!(guids[0], guids[1]);
}

#[test]
fn preloading_alone_lists_loopback_only_when_nothing_else_is_up() {
    let first_gids = |host: &Host| {
        let library = prefix().join("lib/libferrule.so");
        let report = host.command("ibv_devinfo -v").env("LD_PRELOAD", library).run().stdout;
        values(&report, "GID[  0]").join(" ")
    };
    assert_eq!(first_gids(&Host::new(Link::Auto)), "::ffff:127.0.0.1, RoCE v2");
    let network = Network::veth(Link::Auto, Family::V4);
    assert_eq!(first_gids(&network.client), "::ffff:192.0.2.2, RoCE v2");
}

#[test]
fn info_names_the_ultra_ethernet_attributes() {
    let host = Host::new(Link::Auto);
    let info = host.command_as(User::Nobody, "").arg(prefix().join("bin/ferrule"));
    let finished = info.arg("info").env("FERRULE_NETDEV", "lo").run();
    for (limit, least) in
        [("max_job_ids", 256), ("max_job_keys", 1024), ("max_addr_entries", 65536)]
    {
        let line = finished.stdout.lines().find(|line| line.contains(limit));
        let value = line.and_then(|line| line.split_whitespace().last()?.parse::<u32>().ok());
        assert!(value.is_some_and(|value| value >= least), "{limit} in {finished}");
    }
    for capability in ["RU", "IMM64", "KEY64", "USER_RKEY"] {
        assert!(finished.stdout.contains(capability), "{capability} in {finished}");
    }
}
