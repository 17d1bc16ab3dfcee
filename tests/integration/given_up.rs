//! What a program has given up stays out of reach: its memory, its descriptors and its slot.

use crate::c_tests::verbs_tests;
use crate::debugging::pcap::fields;
use crate::harness::{Host, Link, Network, TCP_PORT, User, both_cores, c_program, has_other_users};
use crate::harness::{on_each_link, prefix, scratch_dir, variants};

/// The topics that are run here.
pub const TOPICS: &[&str] = &["allocators", "descriptors", "heap", "mappings", "successors"];

#[track_caller]
fn run(link: Link, cases: &str) {
    let command = verbs_tests(&Host::new(link), cases);
    let _cores = both_cores();
    command.run().counters.assert_only(link);
}

fn memory(link: Link) {
    run(link, "allocators heap mappings");
}

fn descriptors(link: Link) {
    run(link, "descriptors");
}

fn successors(link: Link) {
    run(
        link,
        "successors.a_first_ru_message_reaches_one_process \
         successors.a_reconnected_queue_pair_takes_nothing_of_the_old_connection",
    );
}

on_each_link!(memory, descriptors, successors);

/// A linked allocator comes after the hooks, and a preloaded one before them.
fn under_another_allocator((allocator, comes_first): (&str, bool)) {
    let mut libraries =
        [prefix().join("lib/libferrule.so").display().to_string(), allocator.into()];
    if comes_first {
        libraries.reverse();
    }
    let command =
        Host::new(Link::Auto).ferrule("env").arg(format!("LD_PRELOAD={}", libraries.join(":")));
    // They give pages back at once only when asked to.
    let command =
        command.env("MALLOC_CONF", "dirty_decay_ms:0").env("TCMALLOC_AGGRESSIVE_DECOMMIT", "1");
    let finished =
        command.arg(c_program("verbs-tests")).line("allocators mappings.unmapped forks").run();
    assert!(!finished.stderr.contains("cannot be preloaded"), "{finished}");
    finished.counters.assert_only(Link::Auto);
}
variants!(under_another_allocator {
    jemalloc_linked: ("libjemalloc.so.2", false),
    jemalloc_preloaded: ("libjemalloc.so.2", true),
    tcmalloc_linked: ("libtcmalloc_minimal.so.4", false),
});

#[test]
fn another_user_gets_only_the_payload_that_is_meant_for_them() {
    if !has_other_users() {
        return eprintln!("skipped: this user namespace has only one user");
    }
    let host = Host::new(Link::Auto).as_user(User::Root);
    let cases = "successors.another_user_is_the_peer successors.another_user_is_the_peer_of_many \
                 successors.another_user_takes_the_slot";
    verbs_tests(&host, cases).run().counters.assert_only(Link::Auto);
    let finished = host.ferrule("").arg(c_program("cm-tests")).arg("users").run();
    assert!(finished.counters["shm_tx_packets"] > 0, "{finished}");
}

/// On sockets the packets reach whoever has the port next, as on any host.
#[test]
fn a_capture_has_no_payload_that_was_meant_for_another_process() {
    let (network, dir) = (Network::loopback(Link::Udp), scratch_dir());
    let (file, host) = (dir.path().join("successor.pcap"), network.server.at("127.0.0.2"));
    let stream = "ib_write_bw -F -c UC -D 100 --rate_limit_type SW --rate_limit 0.1";
    let mut server = host.ferrule(stream).spawn();
    server.wait_until_listening(TCP_PORT);
    let mut client = network.client.ferrule("stdbuf -oL").line(stream).arg("127.0.0.1").spawn();
    client.wait_for_output("#bytes");
    drop(server);

    let successor = host.ferrule("ibv_ud_pingpong -g 0 -e");
    let mut successor = successor.options(&format!("--pcap {}", file.display())).spawn();
    successor.wait_for("a capture", |_| file.metadata().is_ok_and(|file| file.len() > 1000));
    successor.signal(libc::SIGSTOP);
    // The cooked header, IP, UDP and the BTH.
    let lengths = fields(&host, &file, "sll.pkttype == 0 && frame.len > 1000", "frame.cap_len");
    assert!(!lengths.is_empty() && lengths.iter().all(|len| len == "56"), "{lengths:?}");
}
