//! Memory windows: binding and invalidation (IBTA 10.6.7).

use super::adapter::{KeyLease, Pd, Resource, Ticket};
use super::keys::{Entry, Holder, Keys, MrEntry};
use super::types::Access;
use crate::host::settings::Features;
use crate::host::{Result, bail, ensure, error};
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MwKind {
    /// Bound with `ibv_bind_mw`, and open to every QP of the PD.
    Type1 = 1,
    /// Bound with a work request, open to that QP alone, and ended by invalidation (type 2B).
    Type2 = 2,
}

/// Dropping it deallocates it, which also unbinds it.
#[derive(Debug)]
pub struct Mw {
    pd: Arc<Pd>,
    lease: KeyLease,
    _ticket: Ticket,
}

impl Mw {
    pub fn new(pd: &Arc<Pd>, kind: MwKind) -> Result<Self> {
        pd.adapter().require(Features::WINDOWS)?;
        let ticket = pd.adapter().take(Resource::Mw, 1)?;
        let lease = pd.keys_mut().add(pd.adapter(), unbound(0, kind));
        Ok(Self { pd: pd.clone(), lease, _ticket: ticket })
    }

    /// The key before the first bind. Each bind chooses a new low byte.
    pub fn key(&self) -> u32 {
        self.lease.key
    }
}

impl Drop for Mw {
    fn drop(&mut self) {
        self.pd.keys_mut().remove(self.key());
    }
}

fn unbound(key: u32, kind: MwKind) -> Entry {
    Entry { key, holder: Holder::Window(kind), mr_entry: None, parent: None, children: 0 }
}

/// A request to bind a window. It names objects by key, so it may outlive them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bind {
    /// The window's new key: any key of that window with the wanted low byte.
    pub key: u32,
    /// Zero if there is none, which unbinds a type 1 window.
    pub region_key: u32,
    pub address: u64,
    pub len: u64,
    pub access: Access,
}

impl Keys {
    pub(super) fn bind(&mut self, bind: &Bind, qp: u32) -> Result<()> {
        let Bind { key, region_key, address, len, access } = *bind;
        let Some(&mut Entry { holder: Holder::Window(kind), parent, .. }) = self.by_index(key)
        else {
            bail!(EINVAL, "key {key:#x} is not of a window in the QP's PD");
        };
        let zero_based = access.contains(Access::ZERO_BASED);
        if kind == MwKind::Type2 {
            ensure!(parent.is_none(), EINVAL, "window {key:#x} is bound; invalidate it first");
            ensure!(len > 0, EINVAL, "a type 2 window cannot be empty");
        }

        let mut entry = unbound(key, kind);
        if len > 0 {
            let Some(Entry { holder: Holder::Region, mr_entry: Some(region), .. }) =
                self.find(region_key.into())
            else {
                bail!(EINVAL, "key {region_key:#x} is not of a region in the QP's PD");
            };
            let has_addresses = !region.access.contains(Access::ZERO_BASED);
            ensure!(has_addresses, EINVAL, "region {region_key:#x} is zero-based");
            let mut needed = Access::MW_BIND;
            needed.set(Access::LOCAL_WRITE, access.intersects(Access::REMOTE_CHANGE));
            let offset = region.admit(region_key.into(), region.iova, address, len, needed);
            let offset = offset.map_err(|error| error!(EINVAL, "{error}"))?;
            entry.parent = Some(region_key);
            entry.mr_entry = region.memory.part(offset, len).map(|memory| MrEntry {
                memory,
                iova: if zero_based { 0 } else { address },
                access,
                qp: (kind == MwKind::Type2).then_some(qp),
                job: region.job,
            });
        }
        self.remove(key);
        self.insert(entry);
        Ok(())
    }

    /// Ends a type 2 window's binding. Any other QP than the one that bound it gets EACCES.
    pub(super) fn invalidate(&mut self, key: u32, qp: u32) -> Result<()> {
        let Some(Entry { holder: Holder::Window(MwKind::Type2), mr_entry, .. }) =
            self.find(key.into())
        else {
            bail!(EINVAL, "key {key:#x} is not of a type 2 window in the QP's PD");
        };
        if let Some(owner) = mr_entry.as_ref().and_then(|mr_entry| mr_entry.qp) {
            ensure!(owner == qp, EACCES, "window {key:#x} was bound through QP {owner:#x}");
        }
        self.remove(key);
        self.insert(unbound(key, MwKind::Type2));
        Ok(())
    }
}
