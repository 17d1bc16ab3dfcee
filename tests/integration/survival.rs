//! Bad networks, bad neighbours and bad habits: the survival topics of `c-tests/`.

use std::time::Duration;
use std::{fs, thread};

use crate::c_tests::verbs_tests;
use crate::harness::{
    Host, Link, User, both_cores, c_program, has_other_users, on_each_link, scratch_dir, variants,
};

/// The topics that are run here.
pub const TOPICS: &[&str] =
    &["footprint", "forks", "interruptions", "neighbours", "races", "stalls", "streams"];

/// Each command here is many cases, which take seconds unless the machine is crowded.
const TIME_LIMIT: Duration = Duration::from_secs(400);

/// Every case of a topic but those named.
fn all_but(topic: &str, exceptions: &[&str]) -> String {
    let list = verbs_tests(&Host::new(Link::Auto), "--list").arg(topic).run().stdout;
    let cases: Vec<_> = list.lines().filter(|case| !exceptions.contains(case)).collect();
    assert_eq!(cases.len() + exceptions.len(), list.lines().count(), "{list}");
    cases.join(" ")
}

#[track_caller]
fn run(link: Link, cases: &str) {
    let command = verbs_tests(&Host::new(link), cases).time_limit(TIME_LIMIT);
    let _cores = both_cores();
    command.run().counters.assert_only(link);
}

/// These spend their time asleep, so they need not take a turn.
const KILLED: &str = "neighbours.peers_are_killed_at_random_moments";
const IDLE: &str = "footprint.an_idle_device_never_wakes";

fn killed_peers(link: Link) {
    verbs_tests(&Host::new(link), KILLED).run().counters.assert_only(link);
}

fn idle(link: Link) {
    verbs_tests(&Host::new(link), IDLE).run().counters.assert_only(link);
}

fn neighbours(link: Link) {
    run(link, &all_but("neighbours", &[KILLED]));
}

fn footprint(link: Link) {
    run(link, &all_but("footprint", &[IDLE]));
}

fn forks(link: Link) {
    run(link, "forks");
}

fn interruptions(link: Link) {
    run(link, "interruptions");
}

fn races(link: Link) {
    run(link, "races");
}

/// Most of its time is spent asleep too.
fn stalls(link: Link) {
    let counters = verbs_tests(&Host::new(link), "stalls").run().counters;
    counters.assert_only(link);
    assert!(counters["busy_qp_packets"] > 0 && counters["busy_qp_drops"] > 0, "{counters:?}");
}

on_each_link!(killed_peers, idle, neighbours, footprint, forks, interruptions, races, stalls);

/// Two devices, behind a firewall that drops the packets which `condition` selects.
struct Firewalled(Host);

impl Firewalled {
    fn new(link: Link, condition: &str) -> Self {
        let host = Host::new(link).at("127.0.0.1,127.0.0.2");
        let rules = format!(
            "table ip test {{
                set unreachable {{ type ipv4_addr; flags timeout; }}
                chain input {{
                    type filter hook input priority 0;
                    udp dport {{ 4791, 4793 }} {condition} counter drop;
                }}
            }}"
        );
        host.command("nft").arg(rules).run();
        Self(host)
    }

    fn dropped(&self) -> u64 {
        let rules = self.0.command("nft list chain ip test input").run().stdout;
        let mut words = rules.split_whitespace().skip_while(|&word| word != "packets");
        words.nth(1).expect(&rules).parse().unwrap()
    }
}

fn five_percent_loss((link, case): (Link, &str)) {
    let network = Firewalled::new(link, "numgen random mod 100 < 5");
    let command = verbs_tests(&network.0, case);
    let _cores = both_cores();
    let finished = command.run();
    finished.counters.assert_only(link);
    assert!(network.dropped() >= 5 && finished.counters["retransmits"] >= 5, "{finished}");
}

fn a_partition_heals((link, case): (Link, &str)) {
    // The kernel ends it, so a slow test cannot make it outlast the retries.
    const PARTITION: Duration = Duration::from_secs(1);
    let (network, dir) = (Firewalled::new(link, "ip daddr @unreachable"), scratch_dir());
    let stop_file = dir.path().join("stop");
    let mut stream = verbs_tests(&network.0, case).env("STOP_FILE", &stop_file).spawn();
    stream.wait_for_output("flowing");

    let timeout = format!("timeout {}s", PARTITION.as_secs());
    let hosts = format!("{{ 127.0.0.1 {timeout}, 127.0.0.2 {timeout} }}");
    network.0.command("nft add element ip test unreachable").arg(hosts).run();
    thread::sleep(PARTITION);
    fs::write(stop_file, "").unwrap();

    let finished = stream.finish();
    finished.counters.assert_only(link);
    assert!(network.dropped() > 0 && finished.counters["timeouts"] > 0, "{finished}");
}

macro_rules! for_rc_and_ru_on_sockets {
    ($($test:ident),+) => {$(
        variants!($test {
            rc_raw: (Link::Raw, "streams.rc"),
            rc_udp: (Link::Udp, "streams.rc"),
            ru_raw: (Link::Raw, "streams.ru"),
            ru_udp: (Link::Udp, "streams.ru"),
        });
    )+};
}
for_rc_and_ru_on_sockets!(five_percent_loss, a_partition_heals);

#[test]
fn another_user_cannot_pose_as_a_remote_host() {
    if !has_other_users() {
        return eprintln!("skipped: this user namespace has only one user");
    }
    let host = Host::new(Link::Auto).at("127.0.0.1").as_user(User::Root);
    let finished = verbs_tests(&host, "malformed.another_user_cannot_pose_as_a_remote_host").run();
    assert_eq!(finished.counters["wrong_source_packets"], 1);
}

fn packets_allocate_nothing(link: Link) {
    let command =
        Host::new(link).ferrule("valgrind --fair-sched=yes --leak-check=no --trace-malloc=yes");
    let command = command.arg(c_program("verbs-tests")).arg("footprint.steady_traffic");
    let finished = command.time_limit(TIME_LIMIT).run();
    finished.counters.assert_only(link);
    let count = |trace: &str| trace.matches("alloc(").count() + trace.matches("memalign(").count();
    assert!(count(&finished.stderr) > 1000, "the trace lacks even the set-up: {finished}");
    let rests = finished.stderr.split("steady traffic begins").skip(1);
    let traces: Vec<_> =
        rests.map(|rest| rest.split_once("steady traffic ends").unwrap().0).collect();
    assert_eq!(traces.len(), 4, "one for each type of QP");
    for trace in traces {
        // A buffer may still grow, or a timer fire. One allocation in each round would make 498.
        assert!(count(trace) < 200, "{trace}");
    }
    assert!(finished.counters["tx_packets"] > 30_000, "{finished}");
}
on_each_link!(packets_allocate_nothing);

/// Valgrind fails a case that reads freed or undefined memory, or passes any to the kernel. Its
/// search for leaks would take minutes over a mapping that is longer than its file.
fn under_valgrind((link, program, cases): (Link, &str, &str)) {
    let valgrind = "valgrind --quiet --error-exitcode=1 --fair-sched=yes --leak-check=no";
    let command = Host::new(link).ferrule(valgrind).arg(c_program(program)).line(cases);
    command.time_limit(TIME_LIMIT).run().counters.assert_only(link);
}
// It runs one thread at a time, so the cases that move megabytes or fork in a loop are left out.
variants!(under_valgrind {
    objects: (Link::Auto, "verbs-tests", "device objects regions states windows srq events"),
    work: (Link::Raw, "verbs-tests", "atomics completions errors posting datagrams retries"),
    jobs: (Link::Auto, "verbs-tests", "jobs job_sharing ru_access ru_regions"),
    ru: (Link::Udp, "verbs-tests", "ru_queue_pairs ru_semantics ru_work streams.ru"),
    races: (
        Link::Udp,
        "verbs-tests",
        "races.eight_threads_share_queue_pairs_and_completion_queues \
         races.the_target_deregisters races.the_initiator_deregisters \
         races.queue_pairs_are_destroyed_in_mid_message \
         forks.a_child_can_destroy_what_it_inherited_and_not_use_it \
         interruptions.no_verb_is_a_cancellation_point"
    ),
    xrc: (
        Link::Udp,
        "verbs-tests",
        "xrc.one_batch_for_several_srqs xrc.completions_go_with_their_srq xrc.what_each_half_lacks \
         on_demand.an_atomic_and_a_window"
    ),
    rdma_cm: (Link::Udp, "cm-tests", "addresses channels connections datagrams"),
});
