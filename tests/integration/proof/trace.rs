//! `--trace`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::{Value, json};

use super::{ending, json_in, own_counts, tool};
use crate::c_tests::verbs_tests;
use crate::harness::{
    Finished, Host, Link, Run, TCP_PORT, both_cores, c_program, scratch_dir, variants,
};

fn traced(command: Run, file: &Path) -> Finished {
    let _cores = both_cores();
    command.options(&format!("--trace {}", file.display())).run()
}

/// The arguments of each request's two events, with its track and process. It checks their pairing.
fn requests(file: &Path) -> Vec<Value> {
    let (events, mut begun, mut all) = (json_in(file), BTreeMap::new(), Vec::new());
    for event in events.as_array().unwrap().iter().filter(|event| event["ph"] != "M") {
        let id = event["id2"]["local"].as_str().unwrap();
        if event["ph"] == "b" {
            assert!(begun.insert(id, (event, all.len())).is_none(), "{event}");
            all.push(json!({ "name": event["name"], "pid": event["pid"] }));
        }
        let (begin, index) = begun[id];
        assert!(all[index]["status"].is_null(), "{event}");
        assert!(begin["name"] == event["name"] && begin["ts"].as_f64() <= event["ts"].as_f64());
        assert_eq!(begin["args"]["wr_id"], event["args"]["wr_id"]);
        all[index].as_object_mut().unwrap().extend(event["args"].as_object().unwrap().clone());
    }
    all
}

fn values(requests: &[Value], key: &str) -> BTreeSet<String> {
    requests.iter().filter_map(|request| Some(request[key].as_str()?.into())).collect()
}

/// How many succeeded that are messages, and their bytes.
fn sent(requests: &[Value]) -> (u64, u64) {
    let is_message = |request: &&Value| {
        let opcode = request["opcode"].as_str().unwrap();
        !opcode.starts_with("RECV") && !["BIND_MW", "LOCAL_INV"].contains(&opcode)
    };
    let good = requests.iter().filter(is_message).filter(|it| it["status"] == "SUCCESS");
    good.fold((0, 0), |(count, bytes), it| (count + 1, bytes + it["bytes"].as_u64().unwrap()))
}

fn every_request_is_there_after_a_kill(link: Link) {
    let dir = scratch_dir();
    let file = dir.path().join("trace.json");
    let [pid, messages, bytes] = own_counts(&traced(ending(&Host::new(link), "by_a_kill"), &file));
    let all = requests(&file);
    assert_eq!(sent(&all), (messages, bytes));
    assert!(all.iter().all(|request| request["pid"] == pid));

    let kinds = values(&all, "name").into_iter().map(|name| name[..3].trim().to_owned());
    assert_eq!(Vec::from_iter(BTreeSet::from_iter(kinds)), ["RC", "RU", "SRQ", "UC", "UD"]);
    let opcodes = "ATOMIC_FETCH_AND_ADD RDMA_READ RDMA_WRITE RDMA_WRITE_WITH_IMM RECV \
                   RECV_RDMA_WITH_IMM SEND SEND_WITH_IMM";
    assert_eq!(Vec::from_iter(values(&all, "opcode")).join(" "), opcodes);
    let count = |key: &str, value: Value| all.iter().filter(|it| it[key] == value).count();
    assert_eq!(count("signaled", false.into()), 8);

    let others = all.iter().filter(|request| request["status"] != "SUCCESS");
    let others: Value = others.map(|it| json!([it["wr_id"], it["status"]])).collect();
    assert_eq!(
        others,
        json!([["0x4d", "WR_FLUSH_ERR"], ["0x5e4d", "REM_ACCESS_ERR"], ["0x63", null]])
    );
}
variants!(every_request_is_there_after_a_kill { udp: Link::Udp, auto: Link::Auto });

#[test]
fn the_verbs_work_as_ever_and_the_trace_agrees_with_the_counters() {
    let dir = scratch_dir();
    let file = dir.path().join("trace.json");
    let command = verbs_tests(&Host::new(Link::Auto), "posting srq windows states");
    let (counters, all) = (traced(command, &file).counters, requests(&file));
    assert_eq!(sent(&all), (counters["tx_messages"], counters["tx_message_bytes"]));
    assert!(values(&all, "status").contains("DISCARDED"));
    assert!(values(&all, "opcode").contains("BIND_MW"));
}

#[test]
fn a_cluster_has_one_trace() {
    let (host, dir) = (Host::new(Link::Auto), scratch_dir());
    let file = dir.path().join("trace.json");
    let command = tool(&host, "cluster -n 3 --trace").arg(&file).arg(c_program("verbs-tests"));
    command.arg("atomics.values").run();
    let events = json_in(&file);
    let names = events.as_array().unwrap().iter().map(|event| event["args"].clone());
    let expected = (0..3).map(|rank| format!("verbs-tests on host{rank}"));
    assert_eq!(values(&Vec::from_iter(names), "name"), expected.collect());
    assert_eq!(sent(&requests(&file)).0 % 3, 0);
}

#[test]
fn runs_share_a_file_only_while_they_overlap() {
    let (host, dir) = (Host::new(Link::Auto), scratch_dir());
    let file = dir.path().join("trace.json");
    let side = || host.ferrule("ibv_rc_pingpong -g 0 -e -n 500 -s 2").env("FERRULE_TRACE", &file);
    for name in ["trace.json", "trace.2.json"] {
        let mut server = side().spawn();
        server.wait_until_listening(TCP_PORT);
        let client = side().arg("127.0.0.1").run();
        assert_eq!(client.stderr.contains("tracing to"), name != "trace.json", "{client}");
        server.finish();
        assert_eq!(sent(&requests(&dir.path().join(name))), (1000, 2000));
    }

    let (mine, link) = (dir.path().join("mine.json"), dir.path().join("link.json"));
    host.command_as(host.user, "cp /etc/passwd").arg(&mine).run();
    symlink(&mine, &link).unwrap();
    for taken in [file, mine, link] {
        let before = fs::read(&taken).unwrap();
        let stderr = traced(verbs_tests(&host, "atomics.values"), &taken).stderr;
        let chosen = stderr.split_once("tracing to ").and_then(|it| it.1.split_once(','));
        assert!(sent(&requests(Path::new(chosen.expect(&stderr).0))).0 > 0);
        assert!(fs::read(&taken).unwrap() == before);
    }
}

#[test]
fn it_can_lie_in_a_new_folder_of_counters() {
    let (host, dir) = (Host::new(Link::Auto), scratch_dir());
    let (folder, file) = (dir.path().join("new"), dir.path().join("new/run.json"));
    let command = tool(&host, "run --netdev lo --stats-dir").arg(&folder).arg("--trace").arg(&file);
    command.arg(c_program("verbs-tests")).arg("atomics.values").run();
    assert!(sent(&requests(&file)).0 > 0);
}

#[test]
fn memory_does_not_grow() {
    let dir = scratch_dir();
    let file = dir.path().join("trace.json");
    traced(verbs_tests(&Host::new(Link::Auto), "footprint.requests_leave_nothing"), &file);
    assert_eq!(requests(&file).len(), 10_000);
}

#[test]
fn a_limit_on_files_ends_only_the_trace() {
    let (host, dir) = (Host::new(Link::Auto), scratch_dir());
    let file = dir.path().join("trace.json");
    let finished = traced(
        host.ferrule("prlimit --fsize=40000").arg(c_program("verbs-tests")).arg("posting"),
        &file,
    );
    assert!(finished.stderr.contains("so the trace ends: File too large"), "{finished}");
    assert!(!requests(&file).is_empty());
}
