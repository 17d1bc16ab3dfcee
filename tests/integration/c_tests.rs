//! Runs the topics of `c-tests/`, and checks the counters that they leave.

use std::collections::BTreeSet;

use crate::harness::{Finished, Host, Link, Run, both_cores, c_program, on_each_link, variants};
use crate::{
    discovery, encryption, engine, given_up, local, networks, profiles, ru_succession, sockets,
    survival, xrc,
};

/// `cases` are topics or single cases, as `verbs-tests --list` names them.
pub fn verbs_tests(host: &Host, cases: &str) -> Run {
    host.ferrule("").arg(c_program("verbs-tests")).line(cases)
}

/// For cases that send packets.
#[track_caller]
fn run(host: &Host, cases: &str) -> Finished {
    let command = verbs_tests(host, cases);
    let _cores = both_cores();
    let finished = command.run();
    finished.counters.assert_only(host.link);
    finished
}

/// Makes a test of each topic on each link.
macro_rules! topics {
    ($($topic:ident),+ $(,)?) => {
        pub const ON_EACH_LINK: &[&str] = &[$(stringify!($topic)),+];
        $(
            fn $topic(link: Link) {
                run(&Host::new(link), stringify!($topic));
            }
            on_each_link!($topic);
        )+
    };
}

topics!(
    atomics,
    bytes,
    completions,
    datagrams,
    errors,
    events,
    job_sharing,
    objects,
    on_demand,
    posting,
    processes,
    regions,
    retries,
    ru_access,
    ru_domains,
    ru_queue_pairs,
    ru_regions,
    ru_semantics,
    ru_work,
    srq,
    states,
    windows,
);

/// The topics that `debugging` runs.
const DEBUGGING: &[&str] =
    &["explanations", "faults", "imitation", "injection", "outages", "ru_listed"];

/// The topics that the tests below run in some other way.
const SET_APART: &[&str] = &[
    "cluster",
    "device",
    "jobs",
    "limits",
    "malformed",
    "pkeys",
    "ru_gids",
    "ru_habits",
    "ru_patience",
];

#[test]
fn every_topic_is_run() {
    let list = verbs_tests(&Host::new(Link::Auto), "--list").run().stdout;
    let found: BTreeSet<_> = list.lines().map(|case| case.split('.').next().unwrap()).collect();
    let run = [
        ON_EACH_LINK,
        SET_APART,
        DEBUGGING,
        discovery::TOPICS,
        encryption::TOPICS,
        engine::TOPICS,
        given_up::TOPICS,
        local::TOPICS,
        networks::TOPICS,
        profiles::TOPICS,
        ru_succession::TOPICS,
        sockets::TOPICS,
        survival::TOPICS,
        xrc::TOPICS,
    ];
    assert_eq!(found, run.concat().into_iter().collect());
}

fn without_traffic(link: Link) {
    let finished = verbs_tests(&Host::new(link), "device jobs").run();
    assert_eq!(finished.counters["tx_packets"], 0);
}
variants!(without_traffic { as_root: Link::Raw, as_nobody: Link::Auto });

/// Makes a million protection domains, twice.
#[test]
fn default_limits() {
    let command = verbs_tests(&Host::new(Link::Auto), "limits");
    let _cores = both_cores();
    command.run();
}

#[test]
fn lowered_limits() {
    let cases = "limits.jobs limits.job_keys limits.queue_pairs \
                 jobs.the_largest_table_holds_every_entry jobs.bad_allocations";
    let options = "--max-job-ids 5 --max-job-keys 7 --max-addr-entries 100 --max-qp 9";
    verbs_tests(&Host::new(Link::Auto), cases).options(options).run();
}

fn over_ipv6(link: Link) {
    run(&Host::new(link).at("::1"), "bytes datagrams");
}

fn ru_gids(link: Link) {
    run(&Host::new(link), "ru_gids.roce ru_gids.udp");
}

fn ru_patience(link: Link) {
    verbs_tests(&Host::new(link), "ru_patience").run().counters.assert_only(link);
}

fn pkeys(link: Link) {
    let counters = verbs_tests(&Host::new(link), "pkeys").run().counters;
    match link {
        // Multicast takes a socket.
        Link::Auto => assert!(counters["shm_rx_descriptors"] > 500, "{counters:?}"),
        _ => counters.assert_only(link),
    }
}

on_each_link!(over_ipv6, pkeys, ru_gids, ru_patience);

fn without_offload(link: Link) {
    let command = verbs_tests(&Host::new(link), "bytes").options("--offload off");
    let _cores = both_cores();
    command.run().counters.assert_only(link);
}
variants!(without_offload { raw: Link::Raw, udp: Link::Udp });

fn between_two_devices(link: Link) {
    run(&Host::new(link).at("127.0.0.1,127.0.0.2"), "ru_habits datagrams");
}
variants!(between_two_devices { raw: Link::Raw, udp: Link::Udp });

#[test]
fn native_ru() {
    run(&Host::new(Link::Raw), "ru_gids.native");
}

#[test]
fn thirty_two_unprivileged_hosts() {
    // It spends most of its time waiting for the killed one, so it need not take a turn.
    let finished = verbs_tests(&Host::new(Link::Udp), "cluster").run();
    finished.counters.assert_only(Link::Udp);
    assert_eq!(finished.counters.processes, 32, "the killed one leaves counters too");
}

fn malformed_packets(link: Link) {
    let host = Host::new(link).at("127.0.0.1");
    let counters = |case| verbs_tests(&host, &format!("malformed.{case}")).run().counters;

    assert_eq!(counters("a_flipped_bit")["crc_errors"], 3);
    assert_eq!(counters("headers_that_do_not_parse")["malformed_packets"], 6);
    let strays = counters("packets_for_someone_else");
    for name in ["pkey_violations", "unknown_qp_packets", "wrong_source_packets"] {
        assert_eq!(strays[name], 1, "{name} in {strays:?}");
    }
    // A packet that is too short to say which process it is for may reach none.
    let truncated = counters("every_truncation");
    assert!(truncated["crc_errors"] + truncated["malformed_packets"] >= 100, "{truncated:?}");
}
variants!(malformed_packets { raw: Link::Raw, udp: Link::Udp });
