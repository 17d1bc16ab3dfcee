//! The jobs and PDCs in `ferrule stats`, with the cases of `c-tests/ru_listed.c`.

use serde_json::{Value, json};

use super::tool;
use crate::c_tests::verbs_tests;
use crate::harness::{Host, Link, Process, on_each_link};

fn start(host: &Host, case: &str, options: &str) -> Process {
    let mut process = verbs_tests(host, &format!("ru_listed.{case}")).options(options).spawn();
    process.wait_for_output("ready\n");
    process
}

/// The first device of each process that answers.
fn devices(host: &Host) -> Vec<Value> {
    let json = tool(host, host.user, "stats --json").run().stdout;
    let processes: Vec<Value> = serde_json::from_str(&json).unwrap();
    processes.iter().filter_map(|process| process["devices"].get(0).cloned()).collect()
}

/// With one space between columns. A process that is starved for a second shows nothing.
fn text(host: &Host, process: &mut Process, is_complete: impl Fn(&str) -> bool) -> String {
    let mut text = String::new();
    process.wait_for("a complete answer", |_| {
        let output = tool(host, host.user, "stats").run().stdout;
        let lines = output.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" "));
        text = Vec::from_iter(lines).join("\n");
        is_complete(&text)
    });
    text
}

fn columns(objects: &Value, keys: &[&str]) -> Vec<Value> {
    let row = |object: &Value| keys.iter().map(|&key| object[key].clone()).collect();
    objects.as_array().unwrap().iter().map(row).collect()
}

fn unordered_qps_share_a_pdc_and_an_ordered_one_has_its_own(link: Link) {
    let (host, mut device) = (Host::new(link), Value::Null);
    let mut process = start(&host, "pdcs", "");
    let is_settled = |pdcs: &Vec<Value>| {
        pdcs.len() == 4 && pdcs.iter().all(|pdc| pdc["state"] == "idle" && pdc["outstanding"] == 0)
    };
    process.wait_for("four idle PDCs", |_| {
        device = devices(&host).pop().unwrap_or_default();
        device["pdcs"].as_array().is_some_and(is_settled)
    });

    let keys = ["pid_on_fep", "role", "mode", "qp", "peer_pid_on_fep", "peer_qp"];
    let mut pdcs = columns(&device["pdcs"], &keys);
    pdcs.sort_by_key(Value::to_string);
    let expected = [
        json!([1, "initiator", "ROD", 0x3001, 2, 0x1002]),
        json!([1, "initiator", "RUD", null, 2, null]),
        json!([2, "target", "ROD", null, null, null]),
        json!([2, "target", "RUD", null, null, null]),
    ];
    assert_eq!(pdcs, expected);
    let other_ends = columns(&device["pdcs"], &["mode", "peer_id", "id"]);
    for pdc in columns(&device["pdcs"], &["mode", "id", "peer_id"]) {
        assert!(other_ends.contains(&pdc) && pdc[1] != pdc[2], "{device:#}");
    }

    let output = process.output("stdout");
    let words = output.lines().find_map(|line| line.strip_prefix("keys ")).unwrap().split(' ');
    let [ours, theirs] = Vec::from_iter(words.map(|key| key.parse::<u32>().unwrap()))[..] else {
        panic!("{output}")
    };
    let qps = [(0x1001, 1, ours), (0x1002, 2, theirs), (0x2001, 1, ours), (0x3001, 1, ours)];
    assert_eq!(columns(&device["qps"], &["number", "pid_on_fep", "jkey"]), qps.map(|it| json!(it)));
    let keys = [ours.min(theirs), ours.max(theirs)];
    assert_eq!(columns(&device["jobs"], &["id", "keys"]), [json!([42, keys])]);

    let text = text(&host, &mut process, |text| text.matches(" idle ").count() == 4);
    let link = if link == Link::Auto { "shm" } else { link.name() };
    for part in [
        "PDCs of PIDonFEP 1, for QPs 0x001001 0x002001 0x003001\n".into(),
        format!(" initiator RUD idle any {link} 127.0.0.1 2 any 0x"),
        format!(" initiator ROD idle 0x003001 {link} 127.0.0.1 2 0x001002 0x"),
        format!("key {theirs:#010x}, for QP 0x001002\n"),
    ] {
        assert!(text.contains(&part), "{part} in\n{text}");
    }
}
on_each_link!(unordered_qps_share_a_pdc_and_an_ordered_one_has_its_own);

#[test]
fn a_pdc_without_an_answer_is_opening_and_counts_its_packet() {
    let host = Host::new(Link::Udp);
    start(&host, "unanswered_writes", "--drop 100%").wait_for("the PDC", |_| {
        let of = |device: &Value| columns(&device["pdcs"], &["state", "peer_id", "outstanding"]);
        devices(&host).iter().flat_map(of).eq([json!(["opening", null, 1])])
    });
}

#[test]
fn a_table_shows_its_entries_once_and_a_long_one_its_first() {
    let (host, mut found) = (Host::new(Link::Auto), Vec::new());
    let mut process = start(&host, "tables", "");
    process.wait_for("both processes", |_| {
        found = devices(&host);
        found.len() == 2
    });
    found.sort_by_key(|device| device["jobs"].as_array().unwrap().len());

    let entry =
        |index| json!({ "index": index, "peer": "127.0.0.9", "peer_qp": index, "gid_index": 0 });
    let job = |id, entries, table: Value| json!({ "id": id, "keys": [], "max_entries": 65536, "entries": entries, "table": table });
    let sparse = job(42, 2, json!([entry(7), entry(65535)]));
    assert_eq!(found[0]["jobs"], json!([sparse]));
    assert_eq!(found[1]["jobs"], json!([sparse, job(43, 65536, (0..4096).map(entry).collect())]));

    let text = text(&host, &mut process, |text| text.matches("job 42").count() == 2);
    for part in [
        "job 42: 2 of 65536 entries in use\nINDEX PEER PEER QP GID\n7 127.0.0.9 0x000007 0\n65535 ",
        "job 42: 2 of 65536 entries in use, as under process ",
        "\n31 127.0.0.9 0x00001f 0\nand 65504 more",
    ] {
        assert!(text.contains(part), "{part} in\n{text}");
    }
}
