//! Healthy work goes on beside dead peers, stopped processes, long delays and crowded cores: the
//! topics of `c-tests/` that check the engine's rules.

use std::thread;
use std::time::Duration;

use crate::c_tests::verbs_tests;
use crate::harness::{
    Counters, Finished, Host, Link, Run, User, both_cores, has_other_users, on_each_link, variants,
};

/// The topics that are run here.
pub const TOPICS: &[&str] = &[
    "delays",
    "isolation",
    "last_ack",
    "polling",
    "realtime",
    "releases",
    "scale",
    "stops",
    "teardown",
    "watching",
];

/// For commands of several cases, which take seconds unless the machine is crowded.
const TIME_LIMIT: Duration = Duration::from_secs(240);

/// Like `on_each_link`, for tests that take seconds.
macro_rules! on_shared_memory_and_udp {
    ($($test:ident),+ $(,)?) => {$(
        variants!($test { auto: Link::Auto, udp: Link::Udp });
    )+};
}

/// For cases that sleep through most of their time, and need not take a turn.
#[track_caller]
fn run(link: Link, cases: &str) -> Finished {
    let finished = verbs_tests(&Host::new(link), cases).run();
    finished.counters.assert_only(link);
    finished
}

/// For cases that keep the cores busy, and in which no request may fail.
#[track_caller]
fn run_in_turn(link: Link, cases: &str) -> Finished {
    let command = verbs_tests(&Host::new(link), cases).time_limit(TIME_LIMIT);
    let _cores = both_cores();
    let finished = command.run();
    finished.counters.assert_only(link);
    assert_eq!(finished.counters["error_completions"], 0, "{finished}");
    finished
}

/// For counts of packets sent again. A busy machine can spoil one run, with an answer that really
/// is late, while a fault spoils every run.
#[track_caller]
fn assert_in_one_of_three_runs(
    link: Link,
    command: impl Fn() -> Run,
    holds: impl Fn(&Counters) -> bool,
) {
    let mut transcripts = Vec::new();
    for _ in 0..3 {
        let finished = command().run();
        finished.counters.assert_only(link);
        if holds(&finished.counters) {
            return;
        }
        transcripts.push(finished.to_string());
    }
    panic!("too many packets were sent again:\n{}", transcripts.join("\n"));
}

fn the_last_signaled_request(link: Link) {
    let finished = run(link, "last_ack.a_signaled_request_succeeds");
    assert_eq!(finished.counters["error_completions"], 0, "{finished}");
}

fn the_last_unsignaled_request(link: Link) {
    let finished = run(link, "last_ack.an_unsignaled_request_gives_no_error");
    assert_eq!(finished.counters["error_completions"], 16, "one probe a responder: {finished}");
}

fn unreliable_receivers(link: Link) {
    let cases = "isolation.an_unreliable_queue_pair_has_unpolled_completions_and_no_receive \
                 isolation.the_peers_of_unreliable_queue_pairs_are_destroyed \
                 isolation.an_unreliable_stream_to_a_program_that_is_behind_loses_nothing";
    run_in_turn(link, cases);
}

on_each_link!(the_last_signaled_request, the_last_unsignaled_request, unreliable_receivers);

fn watching_memory(link: Link) {
    run_in_turn(link, "watching");
}

fn many_pollers(link: Link) {
    run_in_turn(link, "polling.no_thread_of_256_fails_or_starves");
}

fn an_empty_poll_does_not_sleep(link: Link) {
    run_in_turn(link, "polling.an_empty_poll_does_not_sleep_beside_busy_loops");
}

fn a_realtime_poller(link: Link) {
    if !has_other_users() {
        return eprintln!("skipped: the root of a user namespace cannot choose SCHED_FIFO");
    }
    let command = verbs_tests(&Host::new(link).as_user(User::Root), "realtime");
    let _cores = both_cores();
    command.run().counters.assert_only(link);
}

fn dead_peers(link: Link) {
    let cases = "isolation.a_hundred_peers_are_destroyed \
                 isolation.the_process_of_a_hundred_peers_is_killed";
    let finished = run(link, cases);
    assert_eq!(finished.counters["error_completions"], 200, "{finished}");
}

fn dead_peers_without_a_timeout(link: Link) {
    run_in_turn(link, "isolation.a_hundred_peers_are_destroyed_and_awaited_for_ever");
}

/// The reader is a UDP socket whatever the link, and the bystanders use the link.
fn a_long_foreign_read(link: Link) {
    let host = Host::new(link).at("127.0.0.1");
    let command = verbs_tests(&host, "isolation.a_foreign_peer_reads_a_gibibyte");
    let _cores = both_cores();
    let finished = command.run();
    assert!(finished.counters[link.counter()] > 0, "{finished}");
    assert!(finished.counters["udp_tx_packets"] > 2000, "{finished}");
    assert_eq!(finished.counters["error_completions"], 0, "{finished}");
}

fn all_to_all((link, case): (Link, &str)) {
    let finished = run_in_turn(link, case);
    assert_eq!(finished.counters.processes, 128, "{finished}");
    assert!(finished.counters["rx_packets"] >= 128 * 128, "{finished}");
}
variants!(all_to_all {
    rc_auto: (Link::Auto, "scale.all_to_all_on_rc"),
    rc_udp: (Link::Udp, "scale.all_to_all_on_rc"),
    ru_auto: (Link::Auto, "scale.all_to_all_on_ru"),
    ru_udp: (Link::Udp, "scale.all_to_all_on_ru"),
});

#[test]
fn domains_share_the_window_of_a_socket() {
    let host = Host::new(Link::Udp);
    let case = "scale.many_domains_write_to_one_process";
    let _cores = both_cores();
    assert_in_one_of_three_runs(
        Link::Udp,
        || verbs_tests(&host, case).options("--socket-buffer 212992"),
        |counters| counters["retransmits"] < counters["tx_packets"] / 50,
    );
}

/// The four streams run side by side, since they only wait.
fn delayed_streams((link, delay): (Link, &str)) {
    const DATA_PACKETS: u64 = 1024;
    let stream = |case: &str| {
        let host = Host::new(link);
        assert_in_one_of_three_runs(
            link,
            || verbs_tests(&host, &format!("delays.{case}")).options(&format!("--delay {delay}")),
            // One read request that is sent again brings many responses, so both are counted.
            |counters| {
                counters["retransmits"] < DATA_PACKETS / 25
                    && counters["tx_packets"] < DATA_PACKETS * 5 / 2
            },
        );
    };
    thread::scope(|scope| {
        for case in ["rc_writes", "rc_reads", "ru_writes", "ru_reads"] {
            scope.spawn(move || stream(case));
        }
    });
}
variants!(delayed_streams {
    auto_5ms: (Link::Auto, "5ms"),
    auto_20ms: (Link::Auto, "20ms"),
    auto_100ms: (Link::Auto, "100ms"),
    udp_5ms: (Link::Udp, "5ms"),
    udp_20ms: (Link::Udp, "20ms"),
    udp_100ms: (Link::Udp, "100ms"),
});

/// Each case sleeps for seconds, so they run side by side, each on a host of its own.
fn stopped_processes(link: Link) {
    let cases = [
        ("a_stopped_requester_does_not_blame_its_peer", 0),
        ("requests_wait_for_a_stopped_peer", 0),
        ("the_peer_timeout_ends_the_wait", 2),
        ("a_peer_that_is_gone_gets_only_the_retries", 8),
    ];
    let start = |case| verbs_tests(&Host::new(link), &format!("stops.{case}")).spawn();
    for (process, errors) in cases.map(|(case, errors)| (start(case), errors)) {
        let finished = process.finish();
        finished.counters.assert_only(link);
        assert_eq!(finished.counters["error_completions"], errors, "{finished}");
    }
}

fn another_release(link: Link) {
    verbs_tests(&Host::new(link), "releases").run().counters.assert_only(link);
}
on_each_link!(another_release);

on_shared_memory_and_udp!(
    watching_memory,
    many_pollers,
    an_empty_poll_does_not_sleep,
    a_realtime_poller,
    dead_peers,
    dead_peers_without_a_timeout,
    a_long_foreign_read,
    stopped_processes,
);

#[test]
fn teardown_takes_linear_time() {
    let finished = verbs_tests(&Host::new(Link::Auto), "teardown").run();
    finished.counters.assert_only(Link::Auto);
}
