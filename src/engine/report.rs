//! This process's part of a port's counters.

use super::Engine;
use super::host::Host;
use crate::host::clock;
use crate::host::counters::{Counters, Counts};
use crate::host::ledger::{Ledger, Report};
use crate::host::log::debug;
use crate::link::Links;

/// When the device was opened, and what the process had counted on it before.
pub struct Baseline {
    opened_at: u64,
    counts: Counts,
}

impl Baseline {
    /// The slot has been claimed.
    pub fn new(counters: &Counters) -> Self {
        Self { opened_at: clock::now().0, counts: counters.counts() }
    }
}

impl Engine<Host> {
    /// Nothing counts bytes as they pass through a ring, since its positions tell.
    pub(super) fn count_ring_bytes(&self) {
        self.links.count_ring_bytes();
        if let Some(mut worker) = self.briefly(|| self.worker.try_lock()) {
            worker.inbox.count_ring_bytes();
        }
    }

    pub(super) fn report(&self) -> Report {
        self.count_ring_bytes();
        let (Baseline { opened_at, counts }, now) =
            (&self.platform.baseline, self.adapter.counters.counts());
        Report {
            address: self.adapter.info.primary(),
            slot: self.links.slot().number(),
            opened_at: *opened_at,
            counts: std::array::from_fn(|index| now[index].saturating_sub(counts[index])),
        }
    }

    /// Leaves the counts for those who read them once the device is closed.
    pub(super) fn save_report(&self) {
        let report = self.report();
        if report.counts.iter().any(|&count| count > 0)
            && let Err(error) = Ledger::open().and_then(|mut ledger| ledger.enter(&report))
        {
            debug!("cannot save the port's counters: {error}");
        }
    }
}
