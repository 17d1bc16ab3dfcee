//! What one process's objects on a device share: the port, the limits and the key space.

use super::adversary::Adversary;
use super::job_list::JobList;
use super::keys::Keys;
use super::ru::PidHold;
use crate::host::claim::{self, Claims, Kernel};
use crate::host::counters::{self, Counters};
use crate::host::interfaces::{DeviceInfo, GidEntry, Snapshot};
use crate::host::quota::Quota;
use crate::host::settings::{Features, Limits};
use crate::host::sync::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use crate::host::trace::Trace;
use crate::host::{self, Error, Result, ensure, error, settings};
use crate::wire::roce::Pkey;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::*};

/// A device has one port.
pub const PORT: u32 = 1;

/// What the limits count.
#[derive(Clone, Copy, Debug)]
pub(super) enum Resource {
    Pd,
    Mr,
    Mw,
    Cq,
    Qp,
    Srq,
    Ah,
    LockedMemory,
    DeviceMemory,
}

#[derive(Debug)]
pub struct Adapter {
    pub info: DeviceInfo,
    pub limits: Limits,
    pub claims: Arc<dyn Claims>,
    pub counters: &'static Counters,
    pub(super) trace: Option<Arc<Trace>>,
    pub adversary: Option<Adversary>,
    used: [AtomicU64; Resource::DeviceMemory as usize + 1],
    /// With the addresses that the device is ready to use.
    snapshot: RwLock<Snapshot>,
    /// How often those have changed, or a job key has ended.
    route_changes: AtomicU64,
    /// By their upper 24 bits.
    keys: Mutex<FxHashMap<u32, u32>>,
    qp_numbers: Mutex<FxHashSet<u32>>,
    pub(super) job_keys: Mutex<Quota>,
    pub jobs: JobList,
    /// The multicast GIDs that QPs are attached to, by the IP group that carries each.
    pub mgids: RwLock<FxHashMap<IpAddr, [u8; 16]>>,
}

impl Adapter {
    /// One with the kernel's claims, the device's counters and the adversary of the settings.
    pub fn new(info: DeviceInfo, limits: Limits) -> Arc<Self> {
        let counters = counters::of_device(&info.name);
        Self::with(info, limits, Arc::new(Kernel), counters, Adversary::new(settings::get()))
    }

    pub fn with(
        info: DeviceInfo,
        limits: Limits,
        claims: Arc<dyn Claims>,
        counters: &'static Counters,
        adversary: Option<Adversary>,
    ) -> Arc<Self> {
        let job_keys =
            Mutex::new(Quota::new(claims.clone(), claim::name(info.primary(), "job-keys")));
        Arc::new(Self {
            snapshot: RwLock::new(info.last_seen()),
            info,
            limits,
            claims,
            counters,
            trace: settings::get().trace.as_deref().and_then(Trace::open).map(Arc::new),
            adversary,
            used: Default::default(),
            route_changes: AtomicU64::new(0),
            keys: Mutex::default(),
            qp_numbers: Mutex::default(),
            job_keys,
            jobs: JobList::default(),
            mgids: RwLock::default(),
        })
    }

    pub fn check_port(&self, port: u32) -> Result<()> {
        ensure!(port == PORT, EINVAL, "port {port} does not exist; {} has port 1", self.info.name);
        Ok(())
    }

    pub(super) fn pkey(&self, index: u16) -> Result<Pkey> {
        let (table, name) = (&self.info.pkeys, &self.info.name);
        table.get(usize::from(index)).copied().ok_or_else(|| {
            error!(EINVAL, "pkey_index is {index}; the last of {name} is {}", table.len() - 1)
        })
    }

    /// Fails if the NIC that is imitated lacks the feature.
    #[inline]
    pub fn require(&self, feature: Features) -> Result<()> {
        if self.limits.has(feature) { Ok(()) } else { Err(self.lacks(feature)) }
    }

    #[cold]
    fn lacks(&self, feature: Features) -> Error {
        let (name, noun) = (&self.info.name, feature.noun());
        let profile = self.info.profile.source.as_deref().unwrap_or_default();
        error!(EOPNOTSUPP, "{name} has no {noun}, since it is like {profile}")
    }

    /// The entry that a QP, an AH or a job names as its source.
    pub fn source_gid(&self, index: u8) -> Result<GidEntry> {
        let (name, last) = (&self.info.name, self.info.profile.gid_table_len() - 1);
        let entry = self.snapshot().gids.get(usize::from(index)).copied();
        entry
            .ok_or_else(|| {
                error!(EINVAL, "sgid_index is {index}, but {name} has GIDs 0 to {last}")
            })?
            .ok_or_else(|| error!(ENODATA, "GID {index} of {name} is empty; see `ferrule info`"))
    }

    pub fn snapshot(&self) -> RwLockReadGuard<'_, Snapshot> {
        self.snapshot.read()
    }

    /// Returns whether an address has come or gone.
    pub fn set_snapshot(&self, now: Snapshot) -> bool {
        let mut snapshot = self.snapshot.write();
        let has_changed = snapshot.interface.addresses != now.interface.addresses;
        *snapshot = now;
        self.note_route_change();
        has_changed
    }

    pub(super) fn note_route_change(&self) {
        self.route_changes.fetch_add(1, Release);
    }

    #[inline(always)]
    pub(super) fn route_changes(&self) -> u64 {
        self.route_changes.load(Acquire)
    }

    pub(super) fn take(self: &Arc<Self>, resource: Resource, amount: u64) -> Result<Ticket> {
        let limits = &self.limits;
        let (name, limit) = match resource {
            Resource::Pd => ("max_pd", limits.max_pd.into()),
            Resource::Mr => ("max_mr", limits.max_mr.into()),
            Resource::Mw => ("max_mw", limits.max_mw.into()),
            Resource::Cq => ("max_cq", limits.max_cq.into()),
            Resource::Qp => ("max_qp", limits.max_qp.into()),
            Resource::Srq => ("max_srq", limits.max_srq.into()),
            Resource::Ah => ("max_ah", limits.max_ah.into()),
            Resource::LockedMemory => ("FERRULE_MAX_LOCKED_MEMORY", limits.max_locked_memory),
            Resource::DeviceMemory => ("max_dm_size", limits.max_dm_size),
        };
        let add = |used: u64| used.checked_add(amount).filter(|&total| total <= limit);
        match self.used[resource as usize].fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => Ok(Ticket { adapter: self.clone(), resource, amount }),
            Err(used) => {
                Err(error!(ENOMEM, "{name} is {limit}; {used} in use, {amount} more asked for"))
            }
        }
    }

    pub(super) fn lease_qp_number(self: &Arc<Self>, number: u32) -> Option<NumberLease> {
        self.qp_numbers.lock().insert(number).then(|| NumberLease { adapter: self.clone(), number })
    }

    /// An unpredictable key whose upper 24 bits no live key of this adapter has. It leaves the
    /// small numbers to programs that choose their own.
    pub(super) fn new_key(self: &Arc<Self>) -> KeyLease {
        let mut keys = self.keys.lock();
        // The limits leave half of the indices free, so this takes two tries on average.
        loop {
            let key = host::random() as u32;
            if let (1.., Entry::Vacant(place)) = (key >> 24, keys.entry(key >> 8)) {
                return KeyLease { adapter: self.clone(), key: *place.insert(key) };
            }
        }
    }

    /// Whether `new_key` has given it to an object of any PD.
    pub(super) fn has_key(&self, key: u32) -> bool {
        self.keys.lock().get(&(key >> 8)) == Some(&key)
    }
}

/// A share of a limit, returned on drop.
#[derive(Debug)]
pub(super) struct Ticket {
    adapter: Arc<Adapter>,
    resource: Resource,
    amount: u64,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.adapter.used[self.resource as usize].fetch_sub(self.amount, Relaxed);
    }
}

#[derive(Debug)]
pub(super) struct KeyLease {
    adapter: Arc<Adapter>,
    pub key: u32,
}

impl Drop for KeyLease {
    fn drop(&mut self) {
        self.adapter.keys.lock().remove(&(self.key >> 8));
    }
}

#[derive(Debug)]
pub(super) struct NumberLease {
    adapter: Arc<Adapter>,
    number: u32,
}

impl Drop for NumberLease {
    fn drop(&mut self) {
        self.adapter.qp_numbers.lock().remove(&self.number);
    }
}

/// A protection domain. It owns the table of its keys, so a key of another domain is not found.
#[derive(Debug)]
pub struct Pd {
    ticket: Ticket,
    keys: RwLock<Keys>,
    pub(super) pid: Mutex<Option<PidHold>>,
}

impl Pd {
    pub fn new(adapter: &Arc<Adapter>) -> Result<Arc<Self>> {
        let ticket = adapter.take(Resource::Pd, 1)?;
        Ok(Arc::new(Self { ticket, keys: RwLock::default(), pid: Mutex::default() }))
    }

    pub fn adapter(&self) -> &Arc<Adapter> {
        &self.ticket.adapter
    }

    /// Differs from that of every other live domain.
    #[inline]
    pub fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Memory is copied under this guard, so deregistration waits for copies in progress.
    #[inline]
    pub fn keys(&self) -> RwLockReadGuard<'_, Keys> {
        self.keys.read()
    }

    pub fn keys_mut(&self) -> RwLockWriteGuard<'_, Keys> {
        let keys = self.keys.write();
        self.adapter().finish_stores();
        keys
    }
}
