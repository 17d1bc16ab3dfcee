//! `ibv_advise_mr`: faulting in the pages of on-demand regions ahead of their use.

use super::adapter::Pd;
use super::keys::{self, Holder};
use super::types::{Access, Sge};
use crate::host::settings::Features;
use crate::host::{Result, bail, ensure, error};
use crate::memory::Region;

/// `enum ibv_advise_mr_advice`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    Prefetch,
    PrefetchWrite,
    /// The device sees the pages that the CPU sees, so there is nothing to do.
    PrefetchNoFault,
}

impl Pd {
    /// A hole is an error only if the caller `awaits` the outcome, as with a NIC that does the work later.
    pub fn advise(&self, advice: Advice, list: &[Sge], awaits: bool) -> Result<()> {
        self.adapter().require(Features::ON_DEMAND)?;
        ensure!(!list.is_empty(), EINVAL, "num_sge is 0");
        let write = advice == Advice::PrefetchWrite;
        // The keys are not locked meanwhile, since this can take seconds.
        let parts = list.iter().map(|sge| self.advised_part(sge, write));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        if advice == Advice::PrefetchNoFault {
            return Ok(());
        }
        for hole in parts.iter().filter_map(|part| part.prefetch(write).err()) {
            ensure!(!awaits, EFAULT, "{hole}");
        }
        Ok(())
    }

    fn advised_part(&self, sge: &Sge, write: bool) -> Result<Region> {
        let (keys, key) = (self.keys(), sge.key);
        let Some(entry) = keys.find(key) else {
            let exists = keys::narrow(key).is_some_and(|key| self.adapter().has_key(key));
            ensure!(!exists, EPERM, "key {key:#x} is of another PD");
            bail!(ENOENT, "key {key:#x} is not a live key");
        };
        let access = entry.mr_entry.as_ref().map_or(Access::empty(), |it| it.access);
        let is_on_demand = entry.holder == Holder::Region && access.contains(Access::ON_DEMAND);
        ensure!(is_on_demand, EINVAL, "key {key:#x} is not of an on-demand region");
        let is_allowed = !write || access.contains(Access::LOCAL_WRITE);
        ensure!(is_allowed, EPERM, "key {key:#x} lacks LOCAL_WRITE");
        let place = keys.local(sge, Access::empty()).map_err(|why| error!(EFAULT, "{why}"))?;
        let part = place.and_then(|(memory, offset)| memory.part(offset, sge.len.into()));
        Ok(part.expect("the entry lies in a region"))
    }
}
