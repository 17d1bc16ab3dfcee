//! When a thread that looks for packets in vain gives up its CPU.
//!
//! The peer that it waits for may need this very CPU, so it yields early. But a yield to an
//! unrelated busy process costs a whole time slice, so after one of those it holds on longer.

use crate::host::clock::{self, Time};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const SOONEST_NS: u64 = 2_000;
const LATEST_NS: u64 = 200_000;
/// A peer gives the CPU back within this.
const BRIEF_NS: u64 = 500_000;
/// A yield that returns within this found nobody else to run.
const ALONE_NS: u64 = 1_000;
const LATEST_WHEN_ALONE_NS: u64 = 20_000;

/// Threads may share one: a lost update does no harm.
#[derive(Default)]
pub struct Courtesy {
    /// The last packet or yield.
    since: AtomicU64,
    patience: AtomicU64,
}

impl Courtesy {
    #[inline]
    pub fn was_useful(&self, now: Time) {
        self.since.store(now.0, Relaxed);
    }

    /// Yields if it is time to. Returns false if that gave the CPU away for long.
    #[inline]
    pub fn was_in_vain(&self, now: Time) -> bool {
        now.0.saturating_sub(self.since.load(Relaxed)) <= self.patience.load(Relaxed)
            || self.give_way(now)
    }

    #[cold]
    fn give_way(&self, now: Time) -> bool {
        std::thread::yield_now();
        let (back, patience) = (clock::now().0, self.patience.load(Relaxed));
        let away = back.saturating_sub(now.0);
        let patience = match away {
            0..ALONE_NS => (2 * patience).min(LATEST_WHEN_ALONE_NS),
            ALONE_NS..BRIEF_NS => patience / 2,
            _ => LATEST_NS,
        };
        self.patience.store(patience.max(SOONEST_NS), Relaxed);
        self.since.store(back, Relaxed);
        away < BRIEF_NS
    }
}
