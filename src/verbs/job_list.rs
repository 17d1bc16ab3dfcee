//! The jobs that a process has on a device, for `ferrule stats`.
//!
//! A listing refers to no [`super::Job`], so it neither makes one busy nor keeps its JobID taken.

use super::job::{JobAttr, PeerAttr};
use crate::host::shared_job::Table;
use crate::host::sync::Mutex;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Debug)]
pub struct JobListing {
    pub attr: JobAttr,
    /// Those of this process.
    pub keys: BTreeSet<u32>,
    table: Table,
    handles: usize,
}

impl JobListing {
    pub(super) fn new(attr: JobAttr, table: Table) -> Self {
        Self { attr, keys: BTreeSet::new(), table, handles: 0 }
    }

    /// The entries that are not empty, with their indices.
    pub fn peers(&self) -> impl Iterator<Item = (u32, PeerAttr)> {
        let records = self.table.written();
        records.filter_map(|(index, record)| Some((index, PeerAttr::from_record(record)?)))
    }
}

/// By JobID.
#[derive(Debug, Default)]
pub struct JobList(Mutex<BTreeMap<u32, JobListing>>);

impl JobList {
    pub fn all(&self) -> Vec<JobListing> {
        self.0.lock().values().cloned().collect()
    }

    pub(super) fn add_handle(&self, job: JobListing) {
        self.0.lock().entry(job.attr.id).or_insert(job).handles += 1;
    }

    pub(super) fn remove_handle(&self, id: u32) {
        self.0.lock().retain(|_, job| {
            job.handles -= usize::from(job.attr.id == id);
            job.handles > 0
        });
    }

    pub(super) fn add_key(&self, id: u32, key: u32) {
        self.0.lock().entry(id).and_modify(|job| _ = job.keys.insert(key));
    }

    pub(super) fn remove_key(&self, id: u32, key: u32) {
        self.0.lock().entry(id).and_modify(|job| _ = job.keys.remove(&key));
    }
}
