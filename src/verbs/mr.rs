//! Memory regions.

use super::adapter::{Adapter, KeyLease, Pd, Resource, Ticket};
use super::check;
use super::job::JobKey;
use super::keys::{Entry, Holder, MrEntry, WIDE};
use super::types::Access;
use crate::host::settings::Features;
use crate::host::{Result, bail, ensure, error};
use crate::memory::Region;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct MrSpec {
    /// Checked for writing if `access` has `LOCAL_WRITE`.
    pub memory: Region,
    /// Ignored with `ZERO_BASED`.
    pub iova: u64,
    pub access: Access,
}

impl MrSpec {
    /// The rules for access flags, which come before any look at the memory.
    pub fn check_access(adapter: &Adapter, access: Access) -> Result<()> {
        let unknown = access.bits() & !Access::all().bits();
        ensure!(unknown == 0, EINVAL, "access flags {unknown:#x} are unknown");
        if access.contains(Access::FLUSH_PERSISTENT) {
            return Err(error!(EOPNOTSUPP, "there is no persistent memory").expected());
        }
        if access.contains(Access::ON_DEMAND) {
            adapter.require(Features::ON_DEMAND)?;
        }
        ensure!(
            access.contains(Access::LOCAL_WRITE) || !access.intersects(Access::REMOTE_CHANGE),
            EINVAL,
            "REMOTE_WRITE and REMOTE_ATOMIC need LOCAL_WRITE; access is {:#x}",
            access.bits()
        );
        Ok(())
    }

    fn into_mr_entry(self, adapter: &Adapter) -> Result<MrEntry> {
        let Self { memory, iova, access } = self;
        Self::check_access(adapter, access)?;
        let iova = if access.contains(Access::ZERO_BASED) { 0 } else { iova };
        let len = memory.len();
        ensure!(
            iova.checked_add(len).is_some(),
            EINVAL,
            "{len} bytes from iova {iova:#x} wrap around"
        );
        let memory = memory.with_paging(access.contains(Access::ON_DEMAND))?;
        let memory =
            if access.contains(Access::LOCAL_WRITE) { memory.to_writable()? } else { memory };
        Ok(MrEntry { memory, iova, access, qp: None, job: None })
    }
}

/// What Ultra Ethernet adds to `ibv_reg_mr_ex`.
#[derive(Debug, Default)]
pub struct MrOptions<'a> {
    /// Peers reach the region only with this key's JobID.
    pub job_key: Option<Arc<JobKey>>,
    /// A remote key of the caller's choice.
    pub rkey: Option<u64>,
    /// `cur_mr`, of which the new region is a part.
    pub parent: Option<&'a Mr>,
}

impl MrEntry {
    /// Checks that a derived region gives no more than this one, its parent.
    fn check_derived(&self, derived: &Self) -> Result<()> {
        let (hints, len) =
            (Access::ZERO_BASED | Access::HUGETLB | Access::OPTIONAL, derived.memory.len());
        let extra = derived.access - self.access - hints;
        ensure!(extra.is_empty(), EINVAL, "cur_mr lacks the access flags {:#x}", extra.bits());
        let is_alike = derived.memory.is_on_demand() == self.memory.is_on_demand();
        ensure!(is_alike, EINVAL, "cur_mr is on demand, so a region derived from it must be too");
        let is_inside = |start, outer| start >= outer && start + len <= outer + self.memory.len();
        let (address, iova) = (derived.memory.address(), derived.iova);
        let fits = is_inside(address, self.memory.address());
        ensure!(fits, EINVAL, "{len} bytes from address {address:#x} are not all inside cur_mr");
        // Either may be zero-based without the other, and offsets do not compare with addresses.
        let fits = is_inside(iova, self.iova)
            || derived.access.contains(Access::ZERO_BASED)
            || (self.access.contains(Access::ZERO_BASED) && iova == address);
        ensure!(fits, EINVAL, "{len} bytes from iova {iova:#x} are not all inside cur_mr");
        if let Some(job) = self.job.filter(|&job| Some(job) != derived.job) {
            bail!(EINVAL, "cur_mr is of job {job}, so a region derived from it must be too");
        }
        Ok(())
    }
}

/// What `ibv_rereg_mr` is asked to change.
#[derive(Debug, Default)]
pub struct MrChange {
    pub pd: Option<Arc<Pd>>,
    pub memory: Option<Region>,
    pub access: Option<Access>,
}

/// Dropping it deregisters it, and waits for copies in progress.
#[derive(Debug)]
pub struct Mr {
    pd: Arc<Pd>,
    lease: KeyLease,
    locked: Option<Ticket>,
    chosen_rkey: Option<u64>,
    job_key: Option<Arc<JobKey>>,
    /// Shared with its parent and with the regions derived from it.
    family: Arc<()>,
    _ticket: Ticket,
}

/// Counts the memory that a NIC would pin for a region.
fn lock(adapter: &Arc<Adapter>, memory: &Region) -> Result<Ticket> {
    let (len, most) = (memory.len(), adapter.limits.max_mr_size);
    let is_implicit = len == u64::MAX;
    ensure!(len <= most || is_implicit, EINVAL, "length is {len}; max_mr_size is {most}");
    adapter.take(Resource::LockedMemory, if memory.is_on_demand() { 0 } else { len })
}

impl Mr {
    pub fn new(pd: &Arc<Pd>, spec: MrSpec) -> Result<Self> {
        Self::with_options(pd, spec, MrOptions::default())
    }

    pub fn with_options(pd: &Arc<Pd>, spec: MrSpec, options: MrOptions<'_>) -> Result<Self> {
        let MrOptions { job_key, rkey, parent } = options;
        if rkey.is_some() || parent.is_some() {
            pd.adapter().require(Features::RU)?;
        }
        ensure!(rkey != Some(0), EINVAL, "a chosen rkey cannot be 0");
        let job = job_key.as_ref().map(|key| key.job_id_in(pd)).transpose()?;
        let mr_entry = MrEntry { job, ..spec.into_mr_entry(pd.adapter())? };
        let locked = match parent {
            None => Some(lock(pd.adapter(), &mr_entry.memory)?),
            Some(parent) => {
                let keys = pd.keys();
                let outer =
                    keys.find(parent.key().into()).and_then(|entry| entry.mr_entry.as_ref());
                let foreign = || error!(EINVAL, "cur_mr is of another PD, or has no memory");
                outer.ok_or_else(foreign)?.check_derived(&mr_entry)?;
                None
            }
        };
        let mut mr = Self::enter(pd, Holder::Region, Some(mr_entry), locked, parent)?;
        if let Some(rkey) = rkey {
            pd.keys_mut().choose(rkey, mr.key())?;
        }
        (mr.chosen_rkey, mr.job_key) = (rkey, job_key);
        Ok(mr)
    }

    pub fn null(pd: &Arc<Pd>) -> Result<Self> {
        pd.adapter().require(Features::NULL_MR)?;
        Self::enter(pd, Holder::Null, None, None, None)
    }

    fn enter(
        pd: &Arc<Pd>,
        holder: Holder,
        mr_entry: Option<MrEntry>,
        locked: Option<Ticket>,
        parent: Option<&Self>,
    ) -> Result<Self> {
        let ticket = pd.adapter().take(Resource::Mr, 1)?;
        let family = parent.map_or_else(Arc::default, |parent| parent.family.clone());
        let parent = parent.map(Self::key);
        let lease = pd
            .keys_mut()
            .add(pd.adapter(), Entry { key: 0, holder, mr_entry, parent, children: 0 });
        Ok(Self {
            pd: pd.clone(),
            lease,
            locked,
            chosen_rkey: None,
            job_key: None,
            family,
            _ticket: ticket,
        })
    }

    pub fn pd(&self) -> &Arc<Pd> {
        &self.pd
    }

    /// Both `lkey` and `rkey`.
    pub fn key(&self) -> u32 {
        self.lease.key
    }

    pub fn key64(&self) -> u64 {
        WIDE | u64::from(self.key())
    }

    pub fn rkey64(&self) -> u64 {
        self.chosen_rkey.unwrap_or(self.key64())
    }

    pub fn access(&self) -> Access {
        let keys = self.pd.keys();
        let mr_entry = keys.find(self.key().into()).and_then(|entry| entry.mr_entry.as_ref());
        mr_entry.map_or(Access::empty(), |it| it.access)
    }

    fn attached_qp(&self) -> Option<u32> {
        self.pd.keys().find(self.key().into())?.mr_entry.as_ref()?.qp
    }

    /// EBUSY unless it may be deregistered now.
    pub fn ensure_unused(&self) -> Result<()> {
        let key = self.key();
        if let Some(qp) = self.attached_qp() {
            bail!(EBUSY, "MR {key:#x} is attached to QP {qp:#x}; detach it first");
        }
        let children = self.pd.keys().find(key.into()).map_or(0, |entry| entry.children);
        ensure!(
            children == 0,
            EBUSY,
            "{children} windows or derived regions still use MR {key:#x}"
        );
        Ok(())
    }

    /// Re-registers it under the same keys. A failure changes nothing.
    pub fn change(&mut self, change: MrChange) -> Result<()> {
        self.pd.adapter().require(Features::REREG_MR)?;
        let key = self.key();
        for (applies, why) in [
            (self.attached_qp().is_some(), "is attached to a QP"),
            (self.job_key.is_some(), "has a job key"),
            (Arc::strong_count(&self.family) > 1, "is derived or has derived regions"),
        ] {
            ensure!(!applies, EINVAL, "MR {key:#x} {why}, so it cannot be re-registered");
        }
        self.ensure_unused()?;
        let entry = self.pd.keys().find(key.into()).cloned();
        let Some(Entry { mr_entry: Some(old), .. }) = &entry else {
            bail!(EINVAL, "MR {key:#x} has no memory to re-register");
        };
        let adapter = self.pd.adapter();
        let pd = change.pd.unwrap_or_else(|| self.pd.clone());
        ensure!(Arc::ptr_eq(pd.adapter(), adapter), EINVAL, "the new PD is of another device");
        let has_new_memory = change.memory.is_some();
        let spec = MrSpec {
            iova: change.memory.as_ref().map_or(old.iova, Region::address),
            memory: change.memory.unwrap_or_else(|| old.memory.clone()),
            access: change.access.unwrap_or(old.access),
        };
        let mr_entry = spec.into_mr_entry(adapter)?;
        let pins_anew =
            has_new_memory || mr_entry.memory.is_on_demand() != old.memory.is_on_demand();
        let locked = pins_anew.then(|| lock(adapter, &mr_entry.memory)).transpose()?;
        let mr_entry = Some(mr_entry);

        let is_moving = !Arc::ptr_eq(&pd, &self.pd);
        let mut keys = pd.keys_mut();
        ensure!(!keys.is_chosen(key), EEXIST, "rkey {key:#x} is in use in the new PD");
        if let Some(rkey) = self.chosen_rkey.filter(|_| is_moving) {
            keys.choose(rkey, key)?;
        }
        keys.insert(Entry { key, holder: Holder::Region, mr_entry, parent: None, children: 0 });
        drop(keys);
        check::forget_region(key, &old.memory);
        if is_moving {
            self.leave_pd();
        }
        self.pd = pd;
        self.locked = locked.or(self.locked.take());
        Ok(())
    }

    fn leave_pd(&self) {
        let mut keys = self.pd.keys_mut();
        if let Some(Entry { mr_entry: Some(mr_entry), .. }) = keys.remove(self.key()) {
            check::forget_region(self.key(), &mr_entry.memory);
        }
        if let Some(rkey) = self.chosen_rkey {
            keys.chosen.remove(&rkey);
        }
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        self.leave_pd();
    }
}
