//! Which packets meet which faults: a device has an injector, and a QP may have its own.

use super::faults::{DelayedPacket, FaultInjector};
use crate::host::clock::{self, Time};
use crate::host::fork::PerProcess;
use crate::host::log::warning;
use crate::host::settings::{Faults, Settings};
use crate::link::cluster;
use rustc_hash::FxBuildHasher;
use std::collections::BTreeMap;
use std::env;
use std::hash::BuildHasher;
use std::sync::OnceLock;

pub struct Injectors {
    common: FaultInjector,
    by_qp: BTreeMap<u32, FaultInjector>,
    /// What the settings ask for, with its seed.
    initial: (Faults, u64),
}

fn announce(seed: u64) {
    warning!("injecting faults with --seed {seed}");
}

/// A cluster's processes all have the same, so that one `--seed` can repeat a run.
fn default_seed() -> u64 {
    let of_cluster = |folder| Faults::seed_from(FxBuildHasher.hash_one(folder));
    env::var_os(cluster::VARIABLE).map_or_else(Faults::fresh_seed, of_cluster)
}

impl Injectors {
    /// Tells the user the process's seed, the first time that it has faults.
    pub fn new(settings: &Settings) -> Self {
        static SEED: PerProcess<OnceLock<u64>> = PerProcess::new();
        let faults = settings.faults.clone();
        let seed = *SEED.get().get_or_init(|| {
            let seed = settings.seed.unwrap_or_else(default_seed);
            if faults.any() {
                announce(seed);
            }
            seed
        });
        let common = FaultInjector::new(faults.clone(), seed);
        Self { common, by_qp: BTreeMap::new(), initial: (faults, seed) }
    }

    /// For the packets of `sender`.
    pub fn of(&mut self, sender: Option<u32>) -> &mut FaultInjector {
        sender.and_then(|qp| self.by_qp.get_mut(&qp)).unwrap_or(&mut self.common)
    }

    /// For one QP or, given `None`, for the packets that have no injector of their own.
    pub fn set(&mut self, qp: Option<u32>, faults: Faults, seed: Option<u64>) {
        let seed = seed.unwrap_or(self.initial.1);
        if faults.any() {
            announce(seed);
        }
        if let Some(qp) = qp {
            self.by_qp.entry(qp).or_insert_with(|| FaultInjector::new(Faults::default(), seed));
        }
        self.of(qp).replace(faults, seed, clock::now());
    }

    /// The QP's number may go to another. What it has sent stays on its way.
    pub fn forget(&mut self, qp: u32) {
        if self.by_qp.contains_key(&qp) {
            self.set(Some(qp), Faults::default(), None);
        }
    }

    /// Goes back to what the settings ask for.
    pub fn reset(&mut self) {
        let ((faults, seed), now) = (self.initial.clone(), clock::now());
        self.common.replace(faults, seed, now);
        self.by_qp.values_mut().for_each(|injector| injector.replace(Faults::default(), seed, now));
    }

    /// Drops the QPs' injectors that have no more to do, and returns whether any has.
    pub fn trim(&mut self) -> bool {
        self.by_qp.retain(|_, injector| !injector.is_idle());
        !self.by_qp.is_empty() || !self.common.is_idle()
    }

    /// See [`FaultInjector::deadline`].
    pub fn deadline(&self) -> Option<Time> {
        self.by_qp.values().chain([&self.common]).filter_map(FaultInjector::deadline).min()
    }

    /// See [`FaultInjector::release`].
    pub fn release(&mut self, time: Time, mut send: impl FnMut(&DelayedPacket) -> bool) {
        for injector in [&mut self.common].into_iter().chain(self.by_qp.values_mut()) {
            injector.release(time, &mut send);
        }
    }
}
