//! The process that makes a cluster's hosts, and removes them when the launcher has gone.

use super::agent::Agent;
use super::folder::Folder;
use super::layout::Layout;
use super::{Plan, mpi, namespaces, processes};
use crate::child::{Child, Parent};
use crate::signals::Signals;
use ferrule::host::claim::{self, Claim};
use ferrule::host::fd;
use ferrule::link::cluster::Cluster;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

/// Dropping it ends every process of the cluster.
pub struct Hosts {
    pub cluster: Cluster,
    /// The files that an isolated host could not have of its own.
    pub shared_files: Vec<String>,
    pub supervisor: Child,
}

impl Hosts {
    pub fn start(plan: &Plan, is_isolated: bool, signals: &Signals) -> Result<Self, String> {
        let supervisor = Child::fork(|launcher| {
            if let Err(reason) = supervise(plan, is_isolated, signals, &launcher) {
                launcher.report(Err(reason));
            }
        });
        let supervisor = supervisor.map_err(cannot_start)?;
        let described = supervisor.wait_for_report().and_then(|report| {
            let folder = Path::new(report["folder"].as_str().unwrap_or_default());
            let cluster = Cluster::open(folder).map_err(cannot_start)?;
            Ok((cluster, names(&report["shared"]).collect()))
        });
        let (cluster, shared_files) = described.inspect_err(|_| supervisor.end())?;
        Ok(Self { cluster, shared_files, supervisor })
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.supervisor.end();
        // The supervisor may have been killed.
        let _ = fs::remove_dir_all(self.cluster.folder());
    }
}

fn names(list: &Value) -> impl Iterator<Item = String> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).map(Into::into)
}

pub fn cannot_start(error: impl std::fmt::Display) -> String {
    format!("cannot start the hosts: {error}")
}

fn supervise(
    plan: &Plan,
    is_isolated: bool,
    signals: &Signals,
    launcher: &Parent,
) -> Result<(), String> {
    let folder = Folder::create()?;
    let (loopback, _claim) = (!is_isolated).then(claim_addresses).transpose()?.unzip();
    let layout = Layout { loopback, ..plan.layout };
    if is_isolated {
        namespaces::enter_cluster(layout)?;
        // The library's copy in the launcher's memory is closed to another user namespace.
        fs::File::open(&plan.library).map_err(|error| {
            format!("cannot read {} from a user namespace: {error}", plan.library.display())
        })?;
    }
    let mut agents = Vec::new();
    let started = start_agents(plan, layout, &folder, signals, &mut agents).map(|shared| {
        launcher.report(Ok(json!({ "folder": folder.path, "shared": Vec::from_iter(shared) })));
        let mut fds = vec![launcher.readable(), signals.readable()];
        fds.extend(agents.iter().map(Child::readable));
        // An agent never speaks again, so it has died.
        while !signals.take_ending() {
            fd::poll(&mut fds, None);
            if fds.iter().any(|it| it.revents != 0 && it.fd != signals.readable().fd) {
                break;
            }
        }
    });
    processes::kill_descendants(|_, _| {});
    started
}

/// The addresses 127.N.0.0/16, for the first N that no other cluster has.
fn claim_addresses() -> Result<(u8, Claim), String> {
    for number in 10..=254 {
        let name = claim::name([127, number, 0, 0].into(), "cluster");
        if let Some(claim) = Claim::take(&name).map_err(cannot_start)? {
            return Ok((number, claim));
        }
    }
    Err(cannot_start("other clusters have all the addresses on loopback"))
}

/// Returns the files that hosts have to share.
fn start_agents(
    plan: &Plan,
    layout: Layout,
    folder: &Folder,
    signals: &Signals,
    agents: &mut Vec<Child>,
) -> Result<BTreeSet<String>, String> {
    let addresses = (0..layout.size).map(|rank| layout.all_addresses(rank)).collect();
    let cluster =
        Cluster::new(folder.path.clone(), layout.is_isolated(), addresses, plan.devices.clone());
    mpi::write_files(layout, &folder.path).map_err(cannot_start)?;
    for rank in 0..layout.size {
        let agent = Child::fork(|supervisor| {
            // Each must see its own connection close.
            agents.clear();
            Agent::run(plan, layout, rank, &cluster, signals, &supervisor);
        });
        agents.push(agent.map_err(cannot_start)?);
    }
    let mut shared = BTreeSet::new();
    for agent in agents {
        shared.extend(names(&agent.wait_for_report()?));
    }
    cluster.publish().and_then(|()| folder.open_to_others()).map_err(cannot_start)?;
    Ok(shared)
}
