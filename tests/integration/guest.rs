//! Living in someone else's process: the topics of `c-tests/guest`, and what the library calls.

use std::collections::BTreeSet;
use std::path::Path;

use crate::harness::{
    Finished, Host, Link, Run, both_cores, c_program, on_each_link, prefix, scratch_dir,
};

fn guest_tests(host: &Host, cases: &str) -> Run {
    host.ferrule("").arg(c_program("guest-tests")).line(cases)
}

#[track_caller]
fn run(link: Link, cases: &str) -> Finished {
    let command = guest_tests(&Host::new(link), cases);
    let _cores = both_cores();
    let finished = command.run();
    finished.counters.assert_only(link);
    finished
}

#[test]
fn every_topic_is_run() {
    let list = guest_tests(&Host::new(Link::Auto), "--list").run().stdout;
    let found: BTreeSet<_> = list.lines().map(|case| case.split('.').next().unwrap()).collect();
    // `conda_forge` runs `rsockets`, and `proof` runs `endings`.
    let run = [
        "cancellation",
        "children",
        "endings",
        "exits",
        "last_thread",
        "rsockets",
        "write_signals",
    ];
    assert_eq!(found, run.into());
}

fn cancellation(link: Link) {
    run(link, "cancellation");
}

fn children(link: Link) {
    run(link, "children");
}

fn last_thread(link: Link) {
    let counters = run(link, "last_thread").counters;
    assert_eq!(counters.processes, 9, "six that end with their last thread, and three parents");
}

fn exits(link: Link) {
    for (case, handlers) in [
        ("exits.six_kinds_of_handler", 6),
        ("exits.the_first_verb_is_in_a_handler", 1),
        ("exits.a_handler_of_quick_exit", 1),
        ("exits.under_dlopen_and_dlclose", 2),
    ] {
        let finished = run(link, case);
        let counted = (finished.counters.processes, finished.counters["no_receive_drops"]);
        assert_eq!(counted, (1, handlers), "{finished}");
    }
}

on_each_link!(cancellation, children, last_thread, exits);

#[test]
fn write_signals() {
    let dir = scratch_dir();
    let command = guest_tests(&Host::new(Link::Auto), "write_signals");
    let finished = command.run();
    // A limited process has no ring to send on. The file of its counters is older than the limit.
    let counters = &finished.counters;
    assert!(counters["udp_tx_packets"] > 0 && counters["shm_tx_packets"] > 0, "{finished}");
    assert_eq!(counters.processes, 9, "{finished}");

    let capture = format!("--pcap {}", dir.path().join("all.pcap").display());
    let command = guest_tests(&Host::new(Link::Udp), "write_signals").options(&capture);
    let finished = command.run();
    assert!(finished.stderr.contains("so the capture ends: File too large"), "{finished}");
}

#[test]
fn a_limit_on_files_from_the_start() {
    // Through a pipe, so that the program's own output is not limited.
    const SCRIPT: &str = r#"(ulimit -f "$0" && exec "$@") 2>&1 | cat"#;
    let dir = scratch_dir();
    let host = Host::new(Link::Auto).at("127.0.0.99");
    let limited = |kib: &str, program: &Path, arguments: &str| {
        let command = host.ferrule("bash -o pipefail -c").arg(SCRIPT).arg(kib).arg(program);
        command.line(arguments).env("XDG_RUNTIME_DIR", dir.path())
    };
    let assert_refused = |command: Run| {
        let finished = command.run_to_failure();
        assert!(finished.stdout.contains("raise `ulimit -f`"), "{finished}");
        assert_eq!(finished.status.code(), Some(1), "{finished}");
    };
    let program = c_program("guest-tests");
    // The tree has yet to be written.
    assert_refused(limited("0", &program, "children.after_the_parent_has_listed_the_devices"));

    let _cores = both_cores();
    let finished = limited("100", &program, "cancellation children").run();
    finished.counters.assert_only(Link::Udp);
    assert!(!finished.stdout.contains("File too large"), "{finished}");
    limited("0", &program, "children").run();

    // The command alone has to unpack its library.
    let alone = dir.path().join("ferrule");
    host.command("cp").arg(prefix().join("bin/ferrule")).arg(&alone).run();
    assert_refused(limited("100", &alone, "run true"));
}

/// Those of POSIX and of glibc that Rust or C could plausibly call, without `64` or a fortified
/// spelling's additions.
const CANCELLATION_POINTS: &str = "
    accept accept4 aio_suspend clock_nanosleep close connect copy_file_range creat epoll_pwait
    epoll_pwait2 epoll_wait eventfd_read eventfd_write fallocate fcntl fdatasync fsync getrandom lockf
    mq_receive mq_send msgrcv msgsnd msync nanosleep open openat pause poll ppoll pread preadv preadv2
    pselect pthread_clockjoin_np pthread_cond_clockwait pthread_cond_timedwait pthread_cond_wait
    pthread_join pthread_testcancel pthread_timedjoin_np pwrite pwritev pwritev2 read readv recv
    recvfrom recvmmsg recvmsg select sem_clockwait sem_timedwait sem_wait send sendmmsg sendmsg sendto
    sigsuspend sigtimedwait sigwait sigwaitinfo sleep splice sync_file_range system tcdrain tee usleep
    vmsplice wait wait4 waitid waitpid write writev
    dprintf fclose fflush fgets fopen fprintf fputs fread fscanf fwrite getaddrinfo getgrgid_r
    getifaddrs getline getnameinfo getpwuid_r if_nameindex perror printf puts syslog";

/// Librspreload would turn such a socket into calls of rdma_cm, from inside one.
const NEW_SOCKETS: &str = "socket epoll_create epoll_create1";

#[test]
fn the_library_calls_no_cancellation_point_and_makes_no_socket_through_libc() {
    let last_words = |line: &str| -> BTreeSet<String> {
        let command = Host::new(Link::Auto).command(line).arg(prefix().join("lib/libferrule.so"));
        let output = command.run().stdout;
        let words = output.lines().filter_map(|line| line.split_whitespace().last());
        words.map(|word| word.split('@').next().unwrap().into()).collect()
    };
    // Unlike the undefined symbols, the relocations also show calls of our own hooks.
    let (called, symbols) = (last_words("objdump --dynamic-reloc"), last_words("nm"));
    assert!(called.contains("pthread_join") && called.contains("malloc"), "{called:?}");

    let is_forbidden = |name: &&String| {
        let plain = name.trim_start_matches('_').replace("64", "");
        let plain = plain.trim_end_matches("_chk").trim_end_matches("_2");
        [CANCELLATION_POINTS, NEW_SOCKETS].join(" ").split_whitespace().any(|it| it == plain)
    };
    // Of a name that is wrapped, the linker has left only the wrapper's own call.
    let is_bare = |name: &&String| !symbols.contains(&format!("__wrap_{name}"));
    let found: Vec<_> = called.iter().filter(is_forbidden).filter(is_bare).collect();
    assert!(found.is_empty(), "use rustix for {found:?}, or see src/standin/hooks/imports.c");
}

#[test]
fn a_variable_for_the_programs_openssl_does_not_reach_our_cryptographic_library() {
    // No CPU has all of these features.
    let every_feature = "0xffffffffffffffff";
    let command = Host::new(Link::Auto).ferrule("").line("ibv_devinfo");
    let finished = command.env("OPENSSL_ia32cap", every_feature).run();
    assert!(finished.stdout.contains("ferrule0"), "{finished}");
}
