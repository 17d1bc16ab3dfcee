//! Memory regions.

use super::adapter::{KeyLease, Pd, Resource, Ticket};
use super::keys::{Entry, Grant, Holder, WIDE};
use super::types::Access;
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
    pub fn check_access(access: Access) -> Result<()> {
        let unknown = access.bits() & !Access::all().bits();
        ensure!(unknown == 0, EINVAL, "access flags {unknown:#x} are unknown");
        if access.intersects(Access::ON_DEMAND | Access::FLUSH_PERSISTENT) {
            return Err(
                error!(EOPNOTSUPP, "there is no on-demand paging or persistent memory").expected()
            );
        }
        ensure!(
            access.contains(Access::LOCAL_WRITE) || !access.intersects(Access::REMOTE_CHANGE),
            EINVAL,
            "REMOTE_WRITE and REMOTE_ATOMIC need LOCAL_WRITE; access is {:#x}",
            access.bits()
        );
        Ok(())
    }

    fn into_grant(self) -> Result<Grant> {
        let Self { memory, iova, access } = self;
        Self::check_access(access)?;
        let iova = if access.contains(Access::ZERO_BASED) { 0 } else { iova };
        let len = memory.len();
        ensure!(
            iova.checked_add(len).is_some(),
            EINVAL,
            "{len} bytes from iova {iova:#x} wrap around"
        );
        let memory =
            if access.contains(Access::LOCAL_WRITE) { memory.to_writable()? } else { memory };
        Ok(Grant { memory, iova, access, qp: None, job: None })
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
    _ticket: Ticket,
}

impl Mr {
    pub fn new(pd: &Arc<Pd>, spec: MrSpec) -> Result<Self> {
        let locked = pd.adapter().take(Resource::LockedMemory, spec.memory.len())?;
        Self::enter(pd, Holder::Region, Some(spec.into_grant()?), Some(locked))
    }

    pub fn null(pd: &Arc<Pd>) -> Result<Self> {
        Self::enter(pd, Holder::Null, None, None)
    }

    fn enter(
        pd: &Arc<Pd>,
        holder: Holder,
        grant: Option<Grant>,
        locked: Option<Ticket>,
    ) -> Result<Self> {
        let ticket = pd.adapter().take(Resource::Mr, 1)?;
        let lease = pd.adapter().new_key();
        pd.keys_mut().insert(Entry { key: lease.key, holder, grant, parent: None, children: 0 });
        Ok(Self { pd: pd.clone(), lease, locked, _ticket: ticket })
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

    /// EBUSY unless it may be deregistered now.
    pub fn ensure_unused(&self) -> Result<()> {
        let key = self.key();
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
        self.ensure_unused()?;
        let key = self.key();
        let entry = self.pd.keys().find(key.into()).cloned();
        let Some(Entry { grant: Some(old), .. }) = &entry else {
            bail!(EINVAL, "MR {key:#x} has no memory to re-register");
        };
        let adapter = self.pd.adapter();
        let pd = change.pd.unwrap_or_else(|| self.pd.clone());
        ensure!(Arc::ptr_eq(pd.adapter(), adapter), EINVAL, "the new PD is of another device");
        let locked =
            change.memory.as_ref().map(|new| adapter.take(Resource::LockedMemory, new.len()));
        let locked = locked.transpose()?;
        let spec = MrSpec {
            iova: change.memory.as_ref().map_or(old.iova, Region::address),
            memory: change.memory.unwrap_or_else(|| old.memory.clone()),
            access: change.access.unwrap_or(old.access),
        };
        let grant = Some(spec.into_grant()?);

        if !Arc::ptr_eq(&pd, &self.pd) {
            self.pd.keys_mut().remove(key);
        }
        pd.keys_mut().insert(Entry {
            key,
            holder: Holder::Region,
            grant,
            parent: None,
            children: 0,
        });
        self.pd = pd;
        self.locked = locked.or(self.locked.take());
        Ok(())
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        self.pd.keys_mut().remove(self.key());
    }
}
