//! A live device as text: its queue pairs, PDCs, jobs and CM ids.

use super::text::{align, items, plain};
use serde_json::Value;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

/// The most PDCs of a PIDonFEP, keys of a job and entries of its table. JSON has more.
const MAX_ROWS: usize = 32;
/// The most QPs that a line names.
const MAX_NAMED: usize = 4;

/// Each is a heading and a key.
type Columns = &'static [(&'static str, &'static str)];

const QPS: Columns = &[
    ("QP", "number"),
    ("TYPE", "type"),
    ("STATE", "state"),
    ("LINK", "link"),
    ("PEER", "peer"),
    ("PEER QP", "peer_qp"),
    ("MTU", "path_mtu"),
    ("SENDS", "sends"),
    ("RECVS", "receives"),
];
const CM_IDS: Columns = &[
    ("CM ID", "handle"),
    ("TYPE", "qp_type"),
    ("STATE", "state"),
    ("LOCAL", "local"),
    ("REMOTE", "remote"),
    ("QP", "qp"),
];
const PDCS: Columns = &[
    ("PDC", "id"),
    ("ROLE", "role"),
    ("MODE", "mode"),
    ("STATE", "state"),
    ("QP", "qp"),
    ("LINK", "link"),
    ("PEER", "peer"),
    ("PEER PID", "peer_pid_on_fep"),
    ("PEER QP", "peer_qp"),
    ("PEER PDC", "peer_id"),
    ("PACKETS", "outstanding"),
];
const TABLE: Columns =
    &[("INDEX", "index"), ("PEER", "peer"), ("PEER QP", "peer_qp"), ("GID", "gid_index")];

/// By host, device address and JobID, the process under which a job's table stands.
pub type ShownTables = HashMap<[String; 3], String>;

pub fn lines(process: &Value, device: &Value, shown: &mut ShownTables) -> Vec<String> {
    let [name, netdev, addresses, slot, port, local, remote] =
        ["name", "netdev", "addresses", "slot", "port", "local_link", "remote_link"]
            .map(|key| plain(&device[key]));
    let links = if local == remote { local } else { format!("{local} and {remote}") };
    let encryption = device["uet_key_mode"].as_str().map(|mode| format!(", RU encrypted ({mode})"));
    let (links, qps) = (links + &encryption.unwrap_or_default(), items(&device["qps"]));
    let mut body = table(qps, QPS);
    for pdcs in items(&device["pdcs"]).chunk_by(|a, b| a["pid_on_fep"] == b["pid_on_fep"]) {
        let pid = &pdcs[0]["pid_on_fep"];
        body.push(format!("PDCs of PIDonFEP {}{}", plain(pid), users(qps, "pid_on_fep", pid)));
        body.extend(indent(abridge(pdcs, pdcs.len(), |pdcs| table(pdcs, PDCS))));
    }
    for job in items(&device["jobs"]) {
        let name = [&process["host"], &device["addresses"][0], &job["id"]].map(plain);
        let shown_under = match shown.entry(name) {
            Entry::Occupied(first) => Some(&**first.into_mut()),
            Entry::Vacant(place) => {
                place.insert(plain(&process["pid"]));
                None
            }
        };
        body.extend(job_lines(job, qps, shown_under));
    }
    body.extend(table(items(&device["cm_ids"]), CM_IDS));
    let title = format!("{name} on {netdev} ({addresses}): port {port}, slot {slot}, {links}");
    indent([title].into_iter().chain(indent(body))).collect()
}

fn job_lines(job: &Value, qps: &[Value], shown_under: Option<&str>) -> Vec<String> {
    let [id, entries, most] = ["id", "entries", "max_entries"].map(|key| plain(&job[key]));
    let mut title = format!("job {id}: {entries} of {most} entries in use");
    let key_line = |key| format!("key {}{}", hexadecimal(key, 8), users(qps, "jkey", key));
    let (keys, entries) = (items(&job["keys"]), job["entries"].as_u64().unwrap_or(0) as usize);
    let mut body = abridge(keys, keys.len(), |keys| keys.iter().map(key_line).collect());
    match shown_under.filter(|_| entries > 0) {
        Some(pid) => title += &format!(", as under process {pid}"),
        None => body.extend(abridge(items(&job["table"]), entries, |rows| table(rows, TABLE))),
    }
    [title].into_iter().chain(indent(body)).collect()
}

/// Ends a line with the QPs whose `key` has this value.
fn users(qps: &[Value], key: &str, value: &Value) -> String {
    let mut users = qps.iter().filter(|qp| qp[key] == *value);
    let named: Vec<_> = users.by_ref().take(MAX_NAMED).map(|qp| cell(qp, "number")).collect();
    match (named.len(), named.join(" "), users.count()) {
        (0, ..) => String::new(),
        (1, named, _) => format!(", for QP {named}"),
        (_, named, 0) => format!(", for QPs {named}"),
        (_, named, more) => format!(", for QPs {named} and {more} more"),
    }
}

/// The lines of the first objects of `count`, and one for the rest.
fn abridge<'a>(
    objects: &'a [Value],
    count: usize,
    lines: impl FnOnce(&'a [Value]) -> Vec<String>,
) -> Vec<String> {
    let mut lines = lines(&objects[..objects.len().min(MAX_ROWS)]);
    lines.extend((count > MAX_ROWS).then(|| format!("and {} more", count - MAX_ROWS)));
    lines
}

fn indent(lines: impl IntoIterator<Item = String>) -> impl Iterator<Item = String> {
    lines.into_iter().map(|line| format!("  {line}"))
}

/// A row for each object, under headings if there is any.
fn table(objects: &[Value], columns: Columns) -> Vec<String> {
    let row = |object| columns.iter().map(|(_, key)| cell(object, key)).collect();
    let mut rows: Vec<Vec<String>> = objects.iter().map(row).collect();
    if !rows.is_empty() {
        rows.insert(0, columns.iter().map(|&(heading, _)| heading.into()).collect());
    }
    align(&rows, columns.len())
}

fn cell(object: &Value, key: &str) -> String {
    match key {
        "qp" | "peer_qp" if object["mode"] == "RUD" => "any".into(),
        "number" | "qp" | "peer_qp" => hexadecimal(&object[key], 6),
        "id" | "peer_id" => hexadecimal(&object[key], 4),
        _ => plain(&object[key]),
    }
}

fn hexadecimal(value: &Value, digits: usize) -> String {
    value.as_u64().map_or_else(|| plain(value), |number| format!("0x{number:0digits$x}"))
}
