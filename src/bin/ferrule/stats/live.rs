//! `ferrule stats`: each live process with its devices and counters.

use super::device::{self, ShownTables};
use super::text::{items, plain};
use super::{Stats, bad_input};
use crate::{Failure, print};
use ferrule::host::identity;
use ferrule::link::cluster::{self, Cluster};
use ferrule::link::survey::{self, NoAnswer, Reply, Survey};
use serde_json::{Value, json};
use std::io::{self, IsTerminal};
use std::ops::Range;
use std::time::{Duration, Instant};
use std::{env, thread};

const STATS_TIMEOUT: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// The processes at one moment.
struct Round {
    processes: Vec<Value>,
    time: Instant,
}

pub fn show(options: &Stats, pids: &[u32]) -> Result<(), Failure> {
    let is_inside = env::var_os(cluster::VARIABLE).is_some_and(|folder| !folder.is_empty());
    let cluster = (is_inside || options.cluster.is_some() || options.host.is_some())
        .then(|| Cluster::find(options.cluster.as_deref()).map_err(bad_input))
        .transpose()?;
    let (ranks, place) = match (&cluster, &options.host) {
        (Some(cluster), Some(host)) => {
            let rank = cluster.rank(host).map_err(bad_input)?;
            (rank..rank + 1, format!("on {}", cluster::host_name(rank)))
        }
        (Some(cluster), None) => (0..cluster.size(), "in the cluster".into()),
        (None, _) => (0..0, "in this network namespace".into()),
    };
    let request = json!({ "command": "stats" });
    let (mut survey, mut previous) = (Survey::new(&request, pids), None);
    loop {
        let time = Instant::now();
        let processes = match &cluster {
            Some(cluster) => gather_hosts(cluster, ranks.clone(), &request, pids)?,
            None => gather(survey.run(STATS_TIMEOUT)?),
        };
        let round = Round { time, processes };
        if !print(&render(options, &place, &round, previous.as_ref()))? {
            return Ok(());
        }
        if !options.watch {
            return match pids.iter().find(|&&pid| round.find(&pid.into()).is_none()) {
                None => Ok(()),
                Some(&pid) if cluster.is_none() => Err(survey::not_found(pid).into()),
                Some(pid) => {
                    Err(format!("process {pid} has no Ferrule device open {place}").into())
                }
            };
        }
        thread::sleep(options.interval.saturating_sub(round.time.elapsed()));
        previous = Some(round);
    }
}

fn render(options: &Stats, place: &str, round: &Round, previous: Option<&Round>) -> String {
    if options.json {
        let all = Value::from(&round.processes[..]);
        return if options.watch { format!("{all}\n") } else { format!("{all:#}\n") };
    }
    let mut shown = ShownTables::new();
    let texts = round.processes.iter().map(|process| {
        let before = previous.and_then(|previous| {
            Some((previous.find(&process["pid"])?, round.time - previous.time))
        });
        process_lines(process, before, &mut shown).join("\n") + "\n"
    });
    let mut text = texts.collect::<Vec<_>>().join("\n");
    if text.is_empty() && (options.watch || options.subjects.is_empty()) {
        text = format!("No process has a Ferrule device open {place}.\n");
    }
    match (options.watch, io::stdout().is_terminal()) {
        (true, true) => format!("{CLEAR_SCREEN}{text}"),
        (true, false) => text + "\n",
        (false, _) => text,
    }
}

impl Round {
    fn find(&self, pid: &Value) -> Option<&Value> {
        self.processes.iter().find(|process| process["pid"] == *pid)
    }
}

/// Asks all hosts at once, so that stopped processes cost the time-out only once.
fn gather_hosts(
    cluster: &Cluster,
    ranks: Range<usize>,
    request: &Value,
    pids: &[u32],
) -> Result<Vec<Value>, Failure> {
    let mut processes = Vec::new();
    let surveys = cluster.survey(ranks.clone(), request, pids, STATS_TIMEOUT)?;
    for (rank, replies) in ranks.zip(surveys) {
        for mut process in gather(replies) {
            (process["rank"], process["host"]) = (rank.into(), cluster::host_name(rank).into());
            processes.push(process);
        }
    }
    Ok(processes)
}

/// Joins the replies of each process's devices.
fn gather(replies: Vec<Reply>) -> Vec<Value> {
    // All the processes of a PID namespace that we cannot see have the id 0.
    let by_process = replies.chunk_by(|one, next| one.pid == next.pid && one.pid != 0);
    let describe = |replies: &[Reply]| {
        let Reply { pid, uid, answer } = &replies[0];
        let mut process = json!({ "pid": pid, "uid": uid, "command": identity::command(pid) });
        match answer {
            Ok(answer) => {
                let answers = replies.iter().filter_map(|reply| reply.answer.as_ref().ok());
                let mut devices: Vec<_> = answers.clone().map(|it| it["device"].clone()).collect();
                devices.sort_by_key(|device| plain(&device["name"]));
                process["status"] = "ok".into();
                process["devices"] = devices.into();
                // A device brings only its own part of them up to date as it answers.
                for (name, _) in answer["counters"].as_object().into_iter().flatten() {
                    let counts = answers.clone().filter_map(|it| it["counters"][name].as_u64());
                    process["counters"][name] = counts.max().into();
                }
            }
            Err(NoAnswer::Forbidden) => process["status"] = "forbidden".into(),
            Err(NoAnswer::Silent) => process["status"] = "silent".into(),
        }
        process
    };
    by_process.map(describe).collect()
}

fn process_lines(
    process: &Value,
    before: Option<(&Value, Duration)>,
    shown: &mut ShownTables,
) -> Vec<String> {
    let [pid, command, uid] = ["pid", "command", "uid"].map(|key| plain(&process[key]));
    let host = process["host"].as_str().map(|host| format!(" on {host}")).unwrap_or_default();
    let title = format!("process {pid} ({command}, uid {uid}){host}");
    let mut lines = vec![match process["status"].as_str() {
        Some("forbidden") => format!("{title} {}", NoAnswer::Forbidden.explanation()),
        Some("silent") => format!("{title} {}", NoAnswer::Silent.explanation()),
        _ => title,
    }];
    for device in items(&process["devices"]) {
        lines.extend(device::lines(process, device, shown));
    }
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
