//! `ferrule stats DIR`: a run summed up by process.

use super::bad_input;
use super::text::{align, plain};
use crate::{Failure, print};
use ferrule::host::stats_dir::summary::{self, Fate, Summary};
use serde_json::{Value, json};
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// Each column of numbers, with the counters whose sum it shows.
const NUMBERS: [(&str, &[&str]); 6] = [
    ("SENT", &["tx_messages"]),
    ("BYTES", &["tx_message_bytes"]),
    ("RECEIVED", &["rx_messages"]),
    ("BYTES", &["rx_message_bytes"]),
    ("PACKETS", &["tx_packets", "rx_packets"]),
    ("ERRORS", &["error_completions"]),
];

pub fn show(folders: &[PathBuf], as_json: bool) -> Result<(), Failure> {
    let (mut paths, mut seen) = (Vec::new(), HashSet::new());
    for folder in folders {
        paths.extend(files_in(folder).map_err(|cause| {
            let is_absent = cause.kind() == io::ErrorKind::NotFound;
            let hint =
                if is_absent { "; a run makes it when a process opens a device" } else { "" };
            bad_input(format!("cannot read the folder {folder:?}: {cause}{hint}"))
        })?);
    }
    paths.retain(|path| path.canonicalize().map_or(true, |real| seen.insert(real)));
    let (mut processes, mut is_whole) = (Vec::new(), true);
    for path in paths {
        match Summary::read(&path) {
            Ok(summary) => processes.push(describe(&path, summary)),
            Err(cause) => {
                eprintln!("ferrule: leaving out {path:?}: {cause}");
                // A file with another kind of name is simply someone else's.
                is_whole &= summary::tag_of(&path).is_none() && !folders.contains(&path);
            }
        }
    }
    processes.sort_by_key(|process| process["rank"].as_u64());
    print(&if as_json { format!("{:#}\n", Value::from(processes)) } else { table(&processes) })?;
    if is_whole { Ok(()) } else { Err("the counters of some processes are missing".into()) }
}

/// A file stands for itself.
fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    if folder.is_file() && summary::may_hold_counters(folder) {
        return Ok(vec![folder.into()]);
    }
    // As in `ferrule stats DIR/*`.
    if folder.is_file() && summary::holds_identity(folder) {
        return Ok(Vec::new());
    }
    let paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| summary::may_hold_counters(path));
    paths.sort_by_cached_key(|path| (summary::tag_of(path), path.clone()));
    Ok(paths)
}

fn describe(path: &Path, Summary { counters, fate, identity }: Summary) -> Value {
    let counters = Value::from(counters);
    json!({
        "pid": identity["pid"].as_u64().or(summary::tag_of(path).map(|(pid, _)| pid.into())),
        "command": identity["command"].as_str(),
        "rank": identity["rank"].as_u64(),
        "host": identity["host"].as_str(),
        "status": match fate {
            Fate::Running => "running",
            Fate::Exited => "exited",
            Fate::Ended => "no exit",
        },
        "messages": sum(&counters, &["tx_messages", "rx_messages"]),
        "bytes": sum(&counters, &["tx_message_bytes", "rx_message_bytes"]),
        "errors": sum(&counters, &["error_completions"]),
        "file": path.to_string_lossy(),
        "counters": counters,
    })
}

/// `None` if the file's release had none of these counters.
fn sum(counters: &Value, names: &[&str]) -> Option<u64> {
    names.iter().filter_map(|name| counters[name].as_u64()).reduce(u64::saturating_add)
}

fn table(processes: &[Value]) -> String {
    if processes.is_empty() {
        return "No process has left counters there.\n".into();
    }
    let keys = ["pid", "host", "command", "status"];
    let row = |labels: Vec<String>, processes: &[Value]| {
        let total = |(_, names): (_, &[&str])| {
            let counts = processes.iter().filter_map(|process| sum(&process["counters"], names));
            plain(&counts.reduce(u64::saturating_add).into())
        };
        [labels, NUMBERS.map(total).into()].concat()
    };
    let headings = keys.into_iter().chain(NUMBERS.map(|(heading, _)| heading));
    let mut rows = vec![headings.map(str::to_uppercase).collect()];
    rows.extend(processes.chunks(1).map(|one| {
        let labels = keys.iter().map(|key| plain(&one[0][key]));
        row(labels.collect(), one)
    }));
    let labels = keys.iter().map(|&key| if key == "pid" { "total" } else { "" }.into());
    rows.push(row(labels.collect(), processes));
    align(&rows, keys.len()).join("\n") + "\n"
}
