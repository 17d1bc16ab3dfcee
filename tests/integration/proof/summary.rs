//! `ferrule stats DIR`, and `ferrule stats` in a cluster.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

use serde_json::Value;

use super::{json_in, processes, tool};
use crate::harness::{Host, Link, TCP_PORT, c_program, checkout, prefix, scratch_dir};

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

#[test]
fn a_cluster_is_shown_by_host_while_it_runs_and_afterwards() {
    const SCRIPT: &str = r#"line="ibv_rc_pingpong -g 0 -e -n 10 -s 100"
        "$0" exec host1 $line >&2 &
        until "$0" exec host1 ss -ltn | grep -q :18515; do sleep 0.01; done
        "$0" stats --json && "$0" stats --host 0 >&2 && $line host1 >&2 && wait"#;
    let (host, dir) = (Host::new(Link::Auto), scratch_dir());
    let command = tool(&host, "cluster -n 2 --head --require-traffic --stats-dir").arg(dir.path());
    let finished = command.line("-- sh -c").arg(SCRIPT).arg(prefix().join("bin/ferrule")).run();
    let live: Vec<Value> = serde_json::from_str(&finished.stdout).unwrap();
    assert!(live.len() == 1 && live[0]["host"] == "host1", "{finished}");
    assert!(finished.stderr.contains("No process has a Ferrule device open on host0"));

    let table = tool(&host, "stats").arg(dir.path()).run().stdout;
    let rows: Vec<_> = table.lines().map(words).collect();
    assert_eq!(rows[0], words("PID HOST COMMAND STATUS SENT BYTES RECEIVED BYTES PACKETS ERRORS"));
    assert_eq!(rows[1][1..8], words("host0 ibv_rc_pingpong exited 10 1000 10 1000"));
    assert_eq!(rows[2][..3], [&live[0]["pid"].to_string(), "host1", "ibv_rc_pingpong"]);
    assert_eq!(rows[3][..5], words("total 20 2000 20 2000"));

    let files = fs::read_dir(dir.path()).unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(tool(&host, "stats").args(files).arg(dir.path()).run().stdout, table);
}

#[test]
fn live_counters_have_the_messages_with_no_setting() {
    let host = Host::new(Link::Auto);
    let side = || tool(&host, "run --netdev lo -- ibv_rc_pingpong -g 0 -e -n 10000000 -s 3");
    let mut server = side().spawn();
    server.wait_until_listening(TCP_PORT);
    let _client = side().arg("127.0.0.1").spawn();
    server.wait_for("messages", |server| {
        let stdout = tool(&host, &format!("stats --json {}", server.id())).run().stdout;
        let counters = &serde_json::from_str::<Value>(&stdout).unwrap()[0]["counters"];
        let count = |name| counters[name].as_u64().unwrap_or(0);
        assert_eq!(count("tx_message_bytes"), 3 * count("tx_messages"));
        count("tx_messages") > 0 && count("rx_messages") > 0
    });
}

#[test]
fn a_command_s_name_stays_text() {
    const NAME: &[u8] = b"a\"b\\\n\x1b[31m\xff \xc3\xa9 and a long end";
    const TEXT: &str = "a\"b\\\n\x1b[31m\\xff \u{e9} and a long end";
    let (host, dir) = (Host::new(Link::Auto), scratch_dir());
    let program = dir.path().join(OsStr::from_bytes(NAME));
    let (folder, trace) = (dir.path().join("stats"), dir.path().join("trace.json"));
    symlink(c_program("verbs-tests"), &program).unwrap();
    let command = tool(&host, "run --netdev lo --stats-dir").arg(&folder).arg("--trace");
    command.arg(&trace).arg(program).arg("atomics.values").run();

    assert_eq!(processes(&host, &folder)[0]["command"], TEXT);
    let host_name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    assert_eq!(json_in(&trace)[1]["args"]["name"], format!("{TEXT} on {}", host_name.trim()));
    let table = tool(&host, "stats").arg(&folder).run().stdout;
    assert!(
        table.lines().count() == 3 && table.contains("a\"b\\??[31m\\xff \u{e9} and"),
        "{table}"
    );
}

#[test]
fn the_files_of_earlier_releases_open_whole() {
    let (host, dir) = (Host::new(Link::Auto), scratch_dir());
    for release in ["248a7a3", "6ef05cb"] {
        let file = dir.path().join("812.json");
        fs::copy(checkout().join(format!("tests/counters/{release}.json")), &file).unwrap();
        let process = &processes(&host, dir.path())[0];
        assert_eq!(process["counters"], json_in(&file));
        assert!(process["messages"].is_null() && process["errors"] == 0, "{process}");

        let table = tool(&host, "stats").arg(dir.path()).run().stdout;
        let count = |name| process["counters"][name].as_u64().unwrap();
        let row = format!("812 - - exited - - - - {} 0", count("tx_packets") + count("rx_packets"));
        assert_eq!(words(table.lines().nth(1).unwrap()), words(&row));
    }
}

#[test]
fn what_cannot_be_summed_up_is_named() {
    let (host, dir) = (Host::new(Link::Auto), scratch_dir());
    let stats = || tool(&host, "stats").arg(dir.path());
    assert!(stats().run().stdout.starts_with("No process"));
    let absent = tool(&host, "stats").arg(dir.path().join("absent")).run_to_failure();
    assert!(absent.status.code() == Some(2) && absent.stderr.contains("absent"), "{absent}");

    tool(&host, "run --netdev lo --stats-dir").arg(dir.path()).arg("ibv_devinfo").run();
    fs::write(dir.path().join("package.json"), r#"{"version": 1}"#).unwrap();
    host.command("mkfifo").arg(dir.path().join("pipe.json")).run();
    let foreign = stats().run();
    assert!(foreign.stderr.contains("package.json") && foreign.stderr.contains("pipe.json"));

    for text in ["", r#"{"tx_packets": 1"#, r#"{"tx_packets": -1}"#, "[]", &"[".repeat(100_000)] {
        fs::write(dir.path().join("0.json"), text).unwrap();
        let damaged = stats().run_to_failure();
        assert!(
            damaged.stderr.contains("/0.json") && damaged.stdout == foreign.stdout,
            "{damaged}"
        );
    }
}
