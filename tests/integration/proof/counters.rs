//! The files of `--stats-dir`, however their processes end.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::{ending, json_in, own_counts, processes, tool};
use crate::harness::{
    Counters, Host, Link, TCP_PORT, User, both_cores, c_program, prefix, scratch_dir, variants,
};

fn every_message_outlasts_any_ending(link: Link) {
    let (host, dir) = (Host::new(link), scratch_dir());
    for (case, status) in [
        ("by_exit", "exited"),
        ("without_handlers", "exited"),
        ("by_a_kill", "no exit"),
        ("by_a_crash", "no exit"),
        ("by_exec", "no exit"),
        ("as_go_does", "no exit"),
    ] {
        let folder = dir.path().join(case).join("stats");
        let command = ending(&host, case).options(&format!("--stats-dir {}", folder.display()));
        let _cores = both_cores();
        let finished = command.run();
        let ([pid, messages, bytes], counters) = (own_counts(&finished), Counters::read(&folder));
        counters.assert_only(link);
        for way in ["tx", "rx"] {
            let count = |name| counters[&*format!("{way}_{name}")];
            let found = (count("messages"), count("message_bytes"));
            assert_eq!(found, (messages, bytes), "{case}: {counters:?}");
            assert!(count("packets") > messages && count("bytes") > bytes, "{case}: {counters:?}");
        }
        assert_eq!(json_in(&folder.join(format!("{pid}.json")))["error_completions"], 1);

        let [process] = &processes(&host, &folder)[..] else { panic!("{finished}") };
        let numbers = ["pid", "messages", "bytes", "errors"].map(|key| process[key].as_u64());
        assert_eq!(numbers, [pid, 2 * messages, 2 * bytes, 1].map(Some));
        assert_eq!([&process["command"], &process["status"]], ["guest-tests", status]);
    }
}
variants!(every_message_outlasts_any_ending { udp: Link::Udp, auto: Link::Auto });

#[test]
fn a_message_counts_once_under_faults() {
    let host = Host::new(Link::Auto);
    for test in ["send_bw", "write_bw", "read_bw"] {
        let ru = format!("{} perf {test} -s 9000 -n 50", prefix().join("bin/ferrule").display());
        for line in [ru, format!("ib_{test} -x 0 -s 9000 -n 50")] {
            let side = || host.ferrule(&line).options("--drop 3% --duplicate 10%");
            let _cores = both_cores();
            let mut server = side().spawn();
            server.wait_until_listening(TCP_PORT);
            let (client, server) = (side().arg("127.0.0.1").run(), server.finish());
            assert!(client.counters["tx_message_bytes"] >= 50 * 9000, "{client}");
            for name in ["messages", "message_bytes"] {
                let sent = client.counters[&*format!("tx_{name}")];
                assert_eq!(server.counters[&*format!("rx_{name}")], sent, "{client}\n{server}");
            }
        }
    }
}

#[test]
fn a_forked_child_counts_in_a_file_of_its_own_with_no_launcher() {
    let (host, dir) = (Host::new(Link::Auto), scratch_dir());
    let library = format!("LD_PRELOAD={}", prefix().join("lib/libferrule.so").display());
    (host.command_as(host.user, "env FERRULE_NETDEV=lo").arg(library))
        .env("FERRULE_STATS_DIR", dir.path())
        .arg(c_program("guest-tests"))
        .arg("endings.of_a_child_of_a_process_with_traffic")
        .run();
    let found = processes(&host, dir.path());
    let sent = |status: &str| {
        let process = found.iter().find(|process| process["status"] == status).unwrap();
        process["counters"]["tx_messages"].clone()
    };
    assert_eq!([sent("exited"), sent("no exit")], [2, 5]);
}

#[test]
fn containers_with_one_pid_keep_a_file_each() {
    let (host, dir) = (Host::new(Link::Auto).as_user(User::Root), scratch_dir());
    let container = |port: u16| {
        let command = host.command("unshare --pid --uts --kill-child --mount-proc sh -c");
        let command = command.arg(r#"hostname "$0" && exec "$@""#).arg(format!("box{port}"));
        let command = command.arg(prefix().join("bin/ferrule")).line("run --netdev lo --stats-dir");
        let line = format!("-- ibv_rc_pingpong -g 0 -p {port}");
        let mut server = command.arg(dir.path()).line(&line).spawn();
        server.wait_until_listening(port);
        server
    };
    drop([container(TCP_PORT), container(TCP_PORT + 1)]);
    let found = processes(&host, dir.path());
    assert_eq!(found.len(), 2);
    for ((process, name), port) in found.iter().zip(["1.json", "1-2.json"]).zip(TCP_PORT..) {
        assert_eq!(process["host"], format!("box{port}"));
        assert_eq!(process["file"], dir.path().join(name).to_str().unwrap());
        assert!(process["pid"] == 1 && process["command"] == "ibv_rc_pingpong", "{process}");
    }
}

#[test]
fn a_live_file_is_read_only_and_comes_back_if_it_is_removed() {
    let (host, dir) = (Host::new(Link::Auto), scratch_dir());
    let (kept, emptied) = (dir.path().join("kept"), dir.path().join("emptied"));
    let side = |folder: &std::path::Path| {
        tool(&host, "run --netdev lo --stats-dir").arg(folder).line("ibv_rc_pingpong -g 0 -e -n 7")
    };
    let mode = |process: &serde_json::Value| {
        fs::metadata(process["file"].as_str().unwrap()).unwrap().permissions().mode()
    };
    let mut server = side(&emptied).spawn();
    server.wait_until_listening(TCP_PORT);
    let running = &processes(&host, &emptied)[0];
    assert!(running["status"] == "running" && mode(running) & 0o222 == 0, "{running}");

    fs::remove_dir_all(&emptied).unwrap();
    side(&kept).arg("127.0.0.1").run();
    server.finish();
    for folder in [kept, emptied] {
        let [process] = &processes(&host, &folder)[..] else { panic!("{folder:?}") };
        assert!(process["status"] == "exited" && mode(process) & 0o200 != 0, "{process}");
        assert_eq!(process["messages"], 14);
    }
}

#[test]
fn a_disk_that_is_or_becomes_full_stops_nothing() {
    const SCRIPT: &str = r#"mount -t tmpfs -o size=$0 tmpfs "$1"; folder=$1; shift
        head -c 4096 /dev/zero >"$folder/filler"
        FERRULE_STATS_DIR=$folder "$@" && cat "$folder"/*.json"#;
    let (host, dir) = (Host::new(Link::Auto).as_user(User::Root), scratch_dir());
    let run_in = |size: &str| {
        let command = host.ferrule("unshare --mount sh -c").args([SCRIPT, size]).arg(dir.path());
        let _cores = both_cores();
        command.arg(c_program("guest-tests")).arg("endings.by_exit").spawn().wait()
    };
    let full = run_in("4k");
    assert!(full.stdout.contains("ok ") && full.stderr.contains("No space left"), "{full}");
    let filled = run_in("8k");
    let expected = format!(r#""tx_messages": {} "#, own_counts(&filled)[1]);
    assert!(filled.stdout.contains(&expected), "{filled}");
}
