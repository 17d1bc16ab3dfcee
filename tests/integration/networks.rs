//! GID tables, and hosts with real networks.

use crate::c_tests::verbs_tests;
use crate::harness::{Host, Link, Network, Run, User, c_program, on_each_link, variants};

pub const TOPICS: &[&str] = &["gids", "interfaces"];

fn gids(link: Link) {
    let host = Host::new(link);
    for host in [host.at("127.0.0.1"), host] {
        verbs_tests(&host, "gids").run().counters.assert_only(link);
    }
}

fn interfaces(link: Link) {
    let host = Host::new(link).as_user(User::Root);
    verbs_tests(&host, "interfaces").run().counters.assert_only(link);
}

on_each_link!(gids, interfaces);

fn perftest_on_index_3(network: &Network) {
    network.run_pair("ib_write_bw -F -n 100 -x 3");
}
variants!(perftest_on_index_3 { udp: &Network::veth(Link::Udp, Family::V4) });

#[test]
fn uet_types_show_only_to_those_who_know_them() {
    let host = Host::new(Link::Raw);
    let client = || host.ferrule("").arg(c_program("gid-types"));
    let highest = |command: Run| command.run().stdout;
    assert_eq!(highest(client()), "RoCE v2\n");
    assert_eq!(highest(client().options("--uet-gids on")), "UET\n");
    assert_eq!(highest(client().arg("verb")), "UET\n");
    assert_eq!(highest(client().arg(c_program("libuses-ferrule.so"))), "UET\n");
}
