//! The claims by which the processes that share a table know of each other. Since a claim ends with
//! its holder, they also tell who has been killed.

use super::DomainId;
use crate::host::claim::{self, AnyClaim, Claims};
use crate::host::{Result, error};
use crate::verbs::Adapter;
use crate::wire::{Slot, SlotSet};
use std::sync::Arc;

/// One user's processes on one device that have opened an XRC domain.
#[derive(Clone, Debug)]
pub struct Members {
    pub user: u32,
    claims: Arc<dyn Claims>,
    prefix: String,
}

impl Members {
    pub fn new(adapter: &Adapter, user: u32) -> Self {
        let prefix = claim::name(adapter.info.primary(), format_args!("xrc/{user}"));
        Self { user, claims: adapter.claims.clone(), prefix }
    }

    /// Joining, creating and opening need the lock. Executing requests and letting go do not.
    pub fn try_lock(&self) -> Result<Option<AnyClaim>> {
        Ok(self.claims.take(&format!("{}/lock", self.prefix))?)
    }

    pub(super) fn join(&self, slot: Slot) -> Result<AnyClaim> {
        let name = self.member_name(slot);
        self.claims.take(&name)?.ok_or_else(|| error!(EBUSY, "{name} is taken"))
    }

    pub fn all(&self) -> Result<SlotSet> {
        let is_held = self.claims.prober()?;
        Ok(Slot::all().filter(|slot| is_held(&self.member_name(*slot))).collect())
    }

    /// Without a descriptor to ask with, a process is taken to be there.
    pub fn has_any(&self, slots: SlotSet) -> bool {
        self.claims.prober().map_or(!slots.is_empty(), |is_held| {
            slots.iter().any(|slot| is_held(&self.member_name(slot)))
        })
    }

    /// `None` while the slot's last holder is still ending.
    pub fn open_domain(&self, domain: DomainId, slot: Slot) -> Result<Option<AnyClaim>> {
        Ok(self.claims.take(&self.domain_name(domain, slot))?)
    }

    /// A domain exists while any process has it open.
    pub fn has_domain(&self, domain: DomainId) -> Result<bool> {
        let is_held = self.claims.prober()?;
        Ok(Slot::all().any(|slot| is_held(&self.domain_name(domain, slot))))
    }

    fn member_name(&self, slot: Slot) -> String {
        format!("{}/{slot}", self.prefix)
    }

    fn domain_name(&self, DomainId([device, inode]): DomainId, slot: Slot) -> String {
        format!("{}/{device:x}:{inode:x}/{slot}", self.prefix)
    }
}
