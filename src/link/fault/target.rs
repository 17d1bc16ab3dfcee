//! Bringing a fault to a process, to a host or to a whole cluster.

use super::journal::Lock;
use super::{FOLLOW_HOST, FOR_HOST, Injection, combine};
use crate::host::log::warning;
use crate::host::tuning::FAULT_WAIT;
use crate::host::{Error, Result, ensure, error};
use crate::link::cluster::Cluster;
use crate::link::survey::{self, NoAnswer, Reply, Survey};
use serde_json::{Value, json};
use std::ops::Range;
use std::path::Path;

pub enum Target {
    /// With the cluster in which to look for it, if it is not in our network namespace.
    Process(u32, Option<Cluster>),
    Hosts(Cluster, Range<usize>),
}

impl Target {
    /// `name` is a process id, a host's name or address, or `all`. Hosts must have the `device`.
    pub fn find(name: &str, device: Option<&str>, folder: Option<&Path>) -> Result<Self> {
        let (name, cluster) = (name.trim(), Cluster::find(folder));
        if let Ok(pid) = name.parse() {
            ensure!(
                pid != 0,
                EINVAL,
                "0 is no process: name a host as in host0, or run this in the process's PID namespace"
            );
            return Ok(Self::Process(
                pid,
                if folder.is_some() { Some(cluster?) } else { cluster.ok() },
            ));
        }
        let cluster = cluster.map_err(|error| {
            error.about(format_args!("'{}' is no process id", name.escape_debug()))
        })?;
        let ranks = match name.eq_ignore_ascii_case("all") {
            true => 0..cluster.size(),
            false => cluster.rank(name).map(|rank| rank..rank + 1)?,
        };
        device.map_or(Ok(()), |name| check_device(&cluster, ranks.clone(), name))?;
        Ok(Self::Hosts(cluster, ranks))
    }

    /// When this returns, the fault is in force in every process that runs.
    pub fn inject(&self, injection: &Injection) -> Result<()> {
        let mut request = injection.to_json();
        match self {
            Self::Process(pid, cluster) => {
                let mut replies = Survey::new(&request, &[*pid]).run(FAULT_WAIT)?;
                if let Some(cluster) = cluster.as_ref().filter(|_| replies.is_empty()) {
                    // A cluster that has ended has no such process either.
                    replies =
                        ask(cluster, 0..cluster.size(), &request, &[*pid]).unwrap_or_default();
                }
                combine(replies.iter().map(outcome)).unwrap_or_else(|| {
                    let is_rank = cluster.as_ref().is_some_and(|it| (*pid as usize) < it.size());
                    let hint =
                        if is_rank { format!("; the host is host{pid}") } else { String::new() };
                    Err(error!(ESRCH, "{}{hint}", survey::not_found(*pid)))
                })
            }
            Self::Hosts(cluster, ranks) if injection.fault.names_qps() => {
                request[FOR_HOST] = true.into();
                let replies = ask(cluster, ranks.clone(), &request, &[])?;
                combine(replies.iter().map(outcome_on_host))
                    .unwrap_or_else(|| Err(error!(ENOENT, "no process there has a device open")))
            }
            Self::Hosts(cluster, ranks) => {
                let lock = Lock::take(cluster.folder())?;
                for rank in ranks.clone() {
                    lock.change(rank, |journal| {
                        journal.add(injection.clone());
                        Ok(())
                    })?;
                }
                drop(lock);
                tell_hosts(cluster, ranks.clone())
            }
        }
    }
}

fn ask(
    cluster: &Cluster,
    ranks: impl IntoIterator<Item = usize>,
    request: &Value,
    pids: &[u32],
) -> Result<Vec<Reply>> {
    let mut replies: Vec<_> =
        cluster.survey(ranks, request, pids, FAULT_WAIT)?.into_iter().flatten().collect();
    // A process is silent on each of its devices and addresses.
    replies.sort_by_key(|reply| reply.pid);
    replies.dedup_by(|a, b| a.pid == b.pid && a.answer.is_err() && b.answer.is_err());
    Ok(replies)
}

/// Has the hosts' devices take what is new in their journals. Each answers with its name.
fn follow(cluster: &Cluster, ranks: impl IntoIterator<Item = usize>) -> Result<Vec<Reply>> {
    ask(cluster, ranks, &json!({ "command": FOLLOW_HOST }), &[])
}

/// After a change to their journals.
pub(super) fn tell_hosts(cluster: &Cluster, ranks: impl IntoIterator<Item = usize>) -> Result<()> {
    follow(cluster, ranks)?.iter().try_for_each(outcome_on_host)
}

/// A command with settings of its own may have other names than its cluster.
fn check_device(cluster: &Cluster, ranks: Range<usize>, name: &str) -> Result<()> {
    let has_it = |reply: &Reply| reply.answer.as_ref().is_ok_and(|answer| answer["device"] == name);
    let exists =
        cluster.devices.iter().any(|it| it == name) || follow(cluster, ranks)?.iter().any(has_it);
    let (name, accepted) = (name.escape_debug(), cluster.devices.join(", "));
    ensure!(exists, ENODEV, "there is no device '{name}'; accepted: {accepted}");
    Ok(())
}

fn outcome_on_host(reply: &Reply) -> Result<()> {
    let Reply { pid, answer: Err(why @ NoAnswer::Silent), .. } = reply else {
        return outcome(reply);
    };
    warning!("process {pid} {}, and takes the change when it goes on", why.explanation());
    Ok(())
}

fn outcome(Reply { pid, answer, .. }: &Reply) -> Result<()> {
    let answer = answer.as_ref().map_err(|why| {
        let errno = if *why == NoAnswer::Forbidden { libc::EPERM } else { libc::ETIMEDOUT };
        Error::new(errno, format_args!("process {pid} {}", why.explanation()))
    })?;
    let Some(refusal) = answer["error"].as_str() else { return Ok(()) };
    let errno = answer["errno"].as_i64().filter(|errno| (1..4096).contains(errno));
    let refusal = refusal.replace(char::is_control, "?");
    Err(Error::new(
        errno.map_or(libc::EIO, |it| it as i32),
        format_args!("process {pid}: {refusal}"),
    ))
}
