//! `--job`: each host's agent allocates the job on its NICs, and its commands inherit it.

use super::layout::{Layout, RANK};
use crate::Failure;
use crate::job::{self, InheritedJob};
use ferrule::host::fd::{self, Fd};
use ferrule::host::settings::{Features, Settings};
use ferrule::host::shared_job::SharedJob;
use ferrule::host::tuning::AGENT_WAIT;
use ferrule::host::{Error, Result};
use ferrule::link::cluster::{self, Channel, Cluster};
use ferrule::verbs::JobAttr;
use serde_json::json;
use std::env;

/// The request by which a process gets its host's descriptor again.
pub const REQUEST: &str = "job";

#[derive(Clone, Copy)]
pub struct JobPlan {
    attr: JobAttr,
    max_job_ids: u32,
}

impl JobPlan {
    /// Refuses what every host would.
    pub fn new(id: u32, entries: Option<u32>, settings: &Settings) -> Result<Self, Failure> {
        let refusal = |cause: &str| Failure { message: format!("--job: {cause}"), status: 2 };
        if !settings.limits.has(Features::RU) {
            return Err(refusal("the NIC of --like has no Ultra Ethernet"));
        }
        let attr = job::attr(id, entries, settings);
        attr.check(&settings.limits).map_err(|error| refusal(&error.to_string()))?;
        Ok(Self { attr, max_job_ids: settings.limits.max_job_ids })
    }

    /// Call it in the host's network namespace. A device's claims go by its first address.
    pub fn allocate(self, layout: Layout, rank: u8) -> Result<InheritedJob> {
        let JobAttr { id, sgid_index, max_addr_entries: entries, .. } = self.attr;
        let create = |nic| {
            SharedJob::create(layout.ipv4(rank, nic), id, sgid_index, entries, self.max_job_ids)
        };
        let jobs = (0..layout.nics).map(create).collect::<Result<Vec<_>>>()?;
        Ok(InheritedJob::new(id, SharedJob::export_all(&jobs)?)?)
    }
}

/// The agent's answer to [`REQUEST`].
pub fn answer(client: &Channel, job: Option<InheritedJob>) {
    let Some(InheritedJob { id, descriptor }) = job else {
        return client.answer(Ok(json!({})));
    };
    let sent = Fd::duplicate(descriptor).and_then(|fd| client.send(&json!({ "id": id }), &[&fd]));
    if let Err(cause) = sent {
        client.answer(Err(Error::system(&cause, format_args!("cannot pass the job on"))));
    }
}

/// For a process whose parent has closed the descriptor.
pub fn of_this_host() -> Result<InheritedJob, Failure> {
    let no_job = || {
        let message = "give --id, or run this in a cluster that has --job".into();
        Failure { message, status: 2 }
    };
    let (folder, rank) =
        env::var_os(cluster::VARIABLE).zip(env::var(RANK).ok()).ok_or_else(no_job)?;
    let cluster = Cluster::open(folder.as_ref())?;
    let agent = cluster.connect(cluster.rank(&rank)?)?;
    agent.send(&json!({ "command": REQUEST }), &[])?;
    fd::poll(&mut [agent.0.fd().readable()], Some(AGENT_WAIT));
    let (answer, mut fds) = agent.receive().map_err(|_| "the cluster does not answer")?;
    if let Some(reason) = answer["error"].as_str() {
        return Err(reason.into());
    }
    let id = answer["id"].as_u64().ok_or_else(no_job)? as u32;
    Ok(InheritedJob::new(id, fds.pop().ok_or("no descriptor is left for the job")?)?)
}
