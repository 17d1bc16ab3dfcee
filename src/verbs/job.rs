//! Jobs, their address tables and job keys.

use super::adapter::{Adapter, KeyLease, PORT, Pd};
use super::address::{AddressVector, AhAttr};
use super::job_list::JobListing;
use super::ru::RuNumber;
use crate::host::fd::Fd;
use crate::host::settings::{Features, Limits};
use crate::host::shared_job::{Exporter, Record, SharedJob, Watch};
use crate::host::{Error, Result, ensure, error, interfaces};
use crate::wire::ip::Protocol;
use crate::wire::uet::ses::JOB_ID_MASK;
use std::os::fd::RawFd;
use std::sync::Arc;

/// `struct ibv_job_attr`
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct JobAttr {
    pub id: u32,
    pub max_addr_entries: u32,
    /// 0 means the first.
    pub port_num: u32,
    pub sgid_index: u8,
}

impl JobAttr {
    /// The rules that need no look at a device's port.
    pub fn check(&self, limits: &Limits) -> Result<()> {
        let Self { id, max_addr_entries: entries, .. } = *self;
        ensure!(id <= JOB_ID_MASK, EINVAL, "JobID {id:#x} does not fit the 24 bits of a request");
        let most = limits.max_addr_entries;
        let fits = (1..=most).contains(&entries);
        ensure!(fits, EINVAL, "max_addr_entries is {entries}; it must be from 1 to {most}");
        Ok(())
    }
}

/// `struct ibv_ah_attr_ex`: an RU queue pair somewhere.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeerAttr {
    pub ah: AhAttr,
    pub qpn: u32,
}

/// A checked [`PeerAttr`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// In this order the compiler tests the number apart from the unused bytes of an IPv4 address, which
// Valgrind would report to users as undefined.
#[repr(C)]
pub struct RuPeer {
    pub qpn: RuNumber,
    pub vector: AddressVector,
}

impl PeerAttr {
    pub fn resolve(&self, adapter: &Adapter) -> Result<RuPeer> {
        adapter.require(Features::RU)?;
        let mut vector = self.ah.resolve(adapter)?;
        ensure!(!vector.dst.is_multicast(), EINVAL, "RU cannot send to the group {}", vector.dst);
        if vector.protocol == Protocol::Roce {
            vector.protocol = Protocol::UetUdp;
        }
        Ok(RuPeer { vector, qpn: RuNumber::new(self.qpn)? })
    }

    /// Never all zero once resolved, for the port is not.
    fn to_record(self) -> Record {
        let Self { ah, qpn } = self;
        let gid = u128::from_be_bytes(ah.dgid);
        let AhAttr { port_num, sgid_index, hop_limit, traffic_class, sl, static_rate, .. } = ah;
        let bytes =
            [port_num, sgid_index, hop_limit, traffic_class, sl, ah.src_path_bits, static_rate, 0];
        let numbers = u64::from(qpn) << 32 | u64::from(ah.flow_label);
        [(gid >> 64) as u64, gid as u64, numbers, u64::from_be_bytes(bytes), ah.dlid.into()]
    }

    pub(super) fn from_record([gid_high, gid_low, numbers, bytes, dlid]: Record) -> Option<Self> {
        let [port_num, sgid_index, hop_limit, traffic_class, sl, src_path_bits, static_rate, _] =
            bytes.to_be_bytes();
        let ah = AhAttr {
            dgid: (u128::from(gid_high) << 64 | u128::from(gid_low)).to_be_bytes(),
            flow_label: numbers as u32,
            dlid: dlid as u16,
            is_global: true,
            sgid_index,
            hop_limit,
            traffic_class,
            sl,
            src_path_bits,
            static_rate,
            port_num,
        };
        (port_num != 0).then_some(Self { ah, qpn: (numbers >> 32) as u32 })
    }
}

/// The kernel leaves jobs to their administrator. We do so only on request.
fn check_privilege(adapter: &Adapter) -> Result<()> {
    let is_allowed = !adapter.limits.privileged_jobs || interfaces::may_open_raw_sockets();
    ensure!(is_allowed, EPERM, "this needs CAP_NET_RAW, since FERRULE_PRIVILEGED_JOBS is on");
    Ok(())
}

/// One handle to a job. The job lasts while any process has a handle or an exported descriptor.
#[derive(Debug)]
pub struct Job {
    shared: SharedJob,
    adapter: Arc<Adapter>,
}

impl Job {
    pub fn new(adapter: &Arc<Adapter>, attr: &JobAttr) -> Result<Arc<Self>> {
        let JobAttr { id, max_addr_entries: entries, port_num, sgid_index } = *attr;
        adapter.require(Features::RU)?;
        check_privilege(adapter)?;
        attr.check(&adapter.limits)?;
        adapter.check_port(port_num.max(PORT))?;
        adapter.source_gid(sgid_index)?;
        let (device, limit) = (adapter.info.primary(), adapter.limits.max_job_ids);
        Ok(Self::hold(adapter, SharedJob::create(device, id, sgid_index, entries, limit)?))
    }

    /// Leaves `fd` open.
    pub fn import(adapter: &Arc<Adapter>, fd: RawFd) -> Result<Arc<Self>> {
        adapter.require(Features::RU)?;
        Ok(Self::hold(adapter, SharedJob::import(adapter.info.primary(), fd)?))
    }

    fn hold(adapter: &Arc<Adapter>, shared: SharedJob) -> Arc<Self> {
        let job = Self { shared, adapter: adapter.clone() };
        adapter.jobs.add_handle(JobListing::new(job.attr(), job.shared.table.clone()));
        Arc::new(job)
    }

    /// A descriptor that can be imported while `exporter` lasts; a context has one for its life.
    pub fn export(&self, exporter: &Exporter) -> Result<Fd> {
        self.shared.export(Some(exporter))
    }

    /// A descriptor that can be imported for as long as it is open.
    pub fn export_for_good(&self) -> Result<Fd> {
        self.shared.export(None)
    }

    pub fn id(&self) -> u32 {
        self.shared.id
    }

    pub fn attr(&self) -> JobAttr {
        let SharedJob { id, entries, sgid_index, .. } = self.shared;
        JobAttr { id, max_addr_entries: entries, port_num: PORT, sgid_index }
    }

    pub fn insert(&self, index: u32, peer: &PeerAttr) -> Result<()> {
        check_privilege(&self.adapter)?;
        peer.resolve(&self.adapter)?;
        self.shared.table.write(index, peer.to_record()).ok_or_else(|| self.beyond_table(index))
    }

    pub fn remove(&self, index: u32) -> Result<()> {
        check_privilege(&self.adapter)?;
        self.shared.table.write(index, Record::default()).ok_or_else(|| self.beyond_table(index))
    }

    pub fn query(&self, index: u32) -> Result<PeerAttr> {
        self.peer_in(index, self.shared.table.read(index))
    }

    /// The same, with the means to tell whether that still holds.
    pub(super) fn watch(&self, index: u32) -> Result<(PeerAttr, Option<Watch>)> {
        let watch = self.shared.table.watch(index);
        Ok((self.peer_in(index, watch.as_ref().map(|watch| watch.record))?, watch))
    }

    fn peer_in(&self, index: u32, record: Option<Record>) -> Result<PeerAttr> {
        let record = record.ok_or_else(|| self.beyond_table(index))?;
        let empty = || error!(ENOENT, "entry {index} of job {} is empty", self.id()).expected();
        PeerAttr::from_record(record).ok_or_else(empty)
    }

    fn beyond_table(&self, index: u32) -> Error {
        let SharedJob { id, entries, .. } = self.shared;
        error!(EINVAL, "addr_idx is {index}, but job {id} has {entries} entries")
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.adapter.jobs.remove_handle(self.id());
    }
}

/// Lets the objects and requests of one PD name a job.
#[derive(Debug)]
pub struct JobKey {
    pd: Arc<Pd>,
    lease: KeyLease,
    job_id: u32,
}

impl JobKey {
    pub fn new(pd: &Arc<Pd>, job: &Arc<Job>) -> Result<Arc<Self>> {
        let adapter = pd.adapter();
        let same_device = Arc::ptr_eq(adapter, &job.adapter);
        ensure!(same_device, EINVAL, "the job is of another device than the PD");
        let (name, limit) = (&adapter.info.name, adapter.limits.max_job_keys);
        if !adapter.job_keys.lock().take(limit)? {
            return Err(error!(ENOSPC, "{name} has its {limit} job keys already").expected());
        }
        let lease = adapter.new_key();
        pd.keys_mut().jobs.insert(lease.key, job.clone());
        adapter.jobs.add_key(job.id(), lease.key);
        Ok(Arc::new(Self { pd: pd.clone(), lease, job_id: job.id() }))
    }

    /// The `jkey` of work requests.
    pub fn value(&self) -> u32 {
        self.lease.key
    }

    /// The JobID, for an object of `pd` that is to hold this key.
    pub(super) fn job_id_in(&self, pd: &Arc<Pd>) -> Result<u32> {
        ensure!(Arc::ptr_eq(&self.pd, pd), EINVAL, "job key {:#x} is of another PD", self.value());
        Ok(self.job_id)
    }
}

impl Drop for JobKey {
    fn drop(&mut self) {
        self.pd.adapter().jobs.remove_key(self.job_id, self.lease.key);
        self.pd.keys_mut().jobs.remove(&self.lease.key);
        self.pd.adapter().note_route_change();
        self.pd.adapter().job_keys.lock().give_back();
    }
}
