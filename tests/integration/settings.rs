//! Settings, and what a bad one does.

use crate::c_tests::verbs_tests;
use crate::harness::{Family, Host, Link, Network, Run, TCP_PORT, User, prefix};

fn launcher(host: &Host, line: &str) -> Run {
    host.command_as(User::Nobody, "").arg(prefix().join("bin/ferrule")).line(line)
}

fn preloaded(host: &Host, line: &str) -> Run {
    host.command_as(User::Nobody, line).env("LD_PRELOAD", prefix().join("lib/libferrule.so"))
}

/// Ferrule's lines, apart from what the program says of having no device.
fn complaints(stderr: &str) -> Vec<&str> {
    stderr.lines().filter(|line| line.starts_with("ferrule")).collect()
}

#[test]
fn a_bad_value_gets_one_line_with_its_name_and_the_accepted_values() {
    let host = Host::new(Link::Auto);
    for (option, variable, accepted) in [
        ("--link", "FERRULE_LINK", &["auto", "raw", "udp"][..]),
        ("--log", "FERRULE_LOG", &["off", "warn", "debug"]),
        ("--offload", "FERRULE_OFFLOAD", &["on", "off"]),
        ("--netdev", "FERRULE_NETDEV", &["lo"]),
    ] {
        for command in [
            launcher(&host, &format!("run {option} bogus -- ibv_devinfo")),
            launcher(&host, "run -- ibv_devinfo").env(variable, "bogus"),
            preloaded(&host, "ibv_devinfo").env(variable, "bogus"),
        ] {
            let finished = command.run_to_failure();
            let [line] = complaints(&finished.stderr)[..] else { panic!("{finished}") };
            assert!(line.contains(option) || line.contains(variable), "{finished}");
            assert!(line.contains("bogus"), "{finished}");
            assert!(accepted.iter().all(|value| line.contains(value)), "{finished}");
            assert_eq!(finished.stdout, "");
        }
    }
}

#[test]
fn an_option_overrides_its_variable() {
    let command = launcher(&Host::new(Link::Auto), "run --netdev 127.0.0.5 -- ibv_devinfo -v");
    let finished = command.env("FERRULE_NETDEV", "127.0.0.6").run();
    assert!(finished.stdout.contains("::ffff:127.0.0.5"), "{finished}");
}

#[test]
fn the_launcher_becomes_the_command() {
    let process = Host::new(Link::Auto).ferrule("sh -c").arg("echo $$; exit 7").spawn();
    let pid = process.id();
    let finished = process.wait();
    assert_eq!((finished.status.code(), finished.stdout), (Some(7), format!("{pid}\n")));
}

#[test]
fn the_raw_link_names_the_privilege_that_it_lacks() {
    let host = Host::new(Link::Raw).as_user(User::Nobody);
    let finished = verbs_tests(&host, "atomics.values").run_to_failure();
    assert!(finished.stderr.contains("CAP_NET_RAW"), "{finished}");
}

#[test]
fn auto_sends_to_other_hosts_on_udp_sockets_whoever_the_user_is() {
    for user in [User::Root, User::Nobody] {
        // The network's own link is the one that the traffic must take.
        let mut network = Network::veth(Link::Udp, Family::V4);
        for host in [&mut network.server, &mut network.client] {
            (host.link, host.user) = (Link::Auto, user);
        }
        network.run_pair("ibv_rc_pingpong -g 0 -n 20");
    }
}

#[test]
fn the_two_socket_links_talk_to_each_other() {
    let network = Network::veth(Link::Raw, Family::V4);
    let mut unprivileged = network.client.as_user(User::Nobody);
    unprivileged.link = Link::Udp;

    let line = "ibv_rc_pingpong -g 0 -c -n 20 -s 100000";
    let mut server = network.server.ferrule(line).spawn();
    server.wait_until_listening(TCP_PORT);
    unprivileged.ferrule(line).arg(&network.tcp_address).run().counters.assert_only(Link::Udp);
    let server = server.finish();
    server.counters.assert_only(Link::Raw);
    assert!(!server.stdout.contains("invalid data"), "{server}");
}

#[test]
fn two_users_on_one_address_meet_in_shared_memory() {
    let mut network = Network::loopback(Link::Auto);
    network.server.user = User::Root;
    let [server, _] = network.run_pair("ibv_rc_pingpong -g 0 -c -n 20 -s 100000");
    assert!(!server.stdout.contains("invalid data"), "{server}");
}
