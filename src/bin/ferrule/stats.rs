//! `ferrule stats`: each live process with its devices, queue pairs, CM ids and counters.

use crate::Failure;
use ferrule::link::survey::{self, NoAnswer, Reply, Survey};
use serde_json::{Value, json};
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::time::{Duration, Instant};

const STATS_TIMEOUT: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Stats {
    /// Show only these processes
    #[arg(value_name = "PID")]
    pids: Vec<u32>,
    /// Print a JSON array with an object for each process; with --watch, one array a line
    #[arg(long)]
    json: bool,
    /// Repeat until interrupted, and show how fast the counters grow
    #[arg(long)]
    watch: bool,
    /// Seconds between the rounds of --watch
    #[arg(long, value_name = "SECONDS", default_value = "1", requires = "watch", value_parser = seconds)]
    interval: Duration,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().filter(|seconds| (0.01..=86400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it must be from 0.01 to 86400")
}

/// The processes at one moment.
struct Round {
    processes: Vec<Value>,
    time: Instant,
}

impl Stats {
    pub fn execute(self) -> Result<(), Failure> {
        let mut survey = Survey::new(&json!({ "command": "stats" }), &self.pids);
        let mut previous = None;
        loop {
            let round =
                Round { time: Instant::now(), processes: gather(survey.run(STATS_TIMEOUT)?) };
            match io::stdout().write_all(self.render(&round, previous.as_ref()).as_bytes()) {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
                written => written?,
            }
            if !self.watch {
                let is_missing = |pid: &&u32| round.find(&(**pid).into()).is_none();
                let missing = self.pids.iter().find(is_missing);
                return missing.map_or(Ok(()), |&pid| Err(survey::not_found(pid).into()));
            }
            std::thread::sleep(self.interval.saturating_sub(round.time.elapsed()));
            previous = Some(round);
        }
    }

    fn render(&self, round: &Round, previous: Option<&Round>) -> String {
        if self.json {
            let all = Value::from(&round.processes[..]);
            return if self.watch { format!("{all}\n") } else { format!("{all:#}\n") };
        }
        let texts = round.processes.iter().map(|process| {
            let before = previous.and_then(|previous| {
                Some((previous.find(&process["pid"])?, round.time - previous.time))
            });
            process_lines(process, before).join("\n") + "\n"
        });
        let mut text = texts.collect::<Vec<_>>().join("\n");
        if text.is_empty() && (self.watch || self.pids.is_empty()) {
            text = "No process has a Ferrule device open in this network namespace.\n".into();
        }
        match (self.watch, io::stdout().is_terminal()) {
            (true, true) => format!("{CLEAR_SCREEN}{text}"),
            (true, false) => text + "\n",
            (false, _) => text,
        }
    }
}

impl Round {
    fn find(&self, pid: &Value) -> Option<&Value> {
        self.processes.iter().find(|process| process["pid"] == *pid)
    }
}

/// Joins the replies of each process's devices.
fn gather(replies: Vec<Reply>) -> Vec<Value> {
    // All the processes of a PID namespace that we cannot see have the id 0.
    let by_process = replies.chunk_by(|one, next| one.pid == next.pid && one.pid != 0);
    let describe = |replies: &[Reply]| {
        let Reply { pid, uid, answer } = &replies[0];
        let command = std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        let mut process = json!({ "pid": pid, "uid": uid, "command": command.trim_end() });
        match answer {
            Ok(answer) => {
                let answers = replies.iter().filter_map(|reply| reply.answer.as_ref().ok());
                let mut devices: Vec<_> = answers.map(|answer| answer["device"].clone()).collect();
                devices.sort_by_key(|device| plain(&device["name"]));
                process["status"] = "ok".into();
                process["devices"] = devices.into();
                process["counters"] = answer["counters"].clone();
            }
            Err(NoAnswer::Forbidden) => process["status"] = "forbidden".into(),
            Err(NoAnswer::Silent) => process["status"] = "silent".into(),
        }
        process
    };
    by_process.map(describe).collect()
}

/// A value as text. It came from another process, so it gets no say over the terminal.
fn plain(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.replace(char::is_control, "?"),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(" "),
        other => other.to_string(),
    }
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn process_lines(process: &Value, before: Option<(&Value, Duration)>) -> Vec<String> {
    let [pid, command, uid] = ["pid", "command", "uid"].map(|key| plain(&process[key]));
    let title = format!("process {pid} ({command}, uid {uid})");
    let mut lines = vec![match process["status"].as_str() {
        Some("forbidden") => format!("{title} {}", NoAnswer::Forbidden.explanation()),
        Some("silent") => format!("{title} {}", NoAnswer::Silent.explanation()),
        _ => title,
    }];
    lines.extend(items(&process["devices"]).iter().flat_map(device_lines));
    for (name, value) in process["counters"].as_object().into_iter().flatten() {
        let Some(count) = value.as_u64().filter(|&count| count > 0) else { continue };
        let rate = before.and_then(|(before, elapsed)| {
            let growth = count.checked_sub(before["counters"][name].as_u64()?)?;
            Some(format!("{:>12.0}/s", growth as f64 / elapsed.as_secs_f64()))
        });
        lines.push(format!(
            "  {:<26}{count:>14}{}",
            name.escape_debug().to_string(),
            rate.unwrap_or_default()
        ));
    }
    lines
}

fn device_lines(device: &Value) -> Vec<String> {
    const QPS: &[(&str, &str)] = &[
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
    const CM_IDS: &[(&str, &str)] = &[
        ("CM ID", "handle"),
        ("TYPE", "qp_type"),
        ("STATE", "state"),
        ("LOCAL", "local"),
        ("REMOTE", "remote"),
        ("QP", "qp"),
    ];
    let [name, netdev, addresses, slot, port, local, remote] =
        ["name", "netdev", "addresses", "slot", "port", "local_link", "remote_link"]
            .map(|key| plain(&device[key]));
    let links = if local == remote { local } else { format!("{local} and {remote}") };
    let title = format!("  {name} on {netdev} ({addresses}): port {port}, slot {slot}, {links}");
    [vec![title], table(&device["qps"], QPS), table(&device["cm_ids"], CM_IDS)].concat()
}

/// A row for each object, under headings if there is any. A column is a heading and a key.
fn table(objects: &Value, columns: &[(&str, &str)]) -> Vec<String> {
    let cell = |object: &Value, key: &str| match object[key].as_u64() {
        Some(number) if matches!(key, "number" | "peer_qp" | "qp") => format!("{number:#08x}"),
        _ => plain(&object[key]),
    };
    let row = |object| columns.iter().map(|(_, key)| cell(object, key)).collect();
    let mut rows: Vec<Vec<String>> = items(objects).iter().map(row).collect();
    if !rows.is_empty() {
        rows.insert(0, columns.iter().map(|&(heading, _)| heading.into()).collect());
    }
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: Vec<_> = (0..columns.len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("  {cell:<width$}"));
        format!("  {}", cells.collect::<String>().trim_end())
    };
    rows.iter().map(line).collect()
}
