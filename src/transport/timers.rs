//! Deadlines, earliest first.

use crate::host::clock::Time;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::hash::Hash;

/// Each key has at most one.
pub struct TimerQueue<K> {
    order: BTreeSet<(Time, K)>,
    deadlines: FxHashMap<K, Time>,
    earliest: Time,
}

impl<K> Default for TimerQueue<K> {
    fn default() -> Self {
        Self { order: BTreeSet::new(), deadlines: FxHashMap::default(), earliest: Time::NEVER }
    }
}

impl<K: Copy + Hash + Ord> TimerQueue<K> {
    /// `NEVER` stops the timer.
    pub fn set(&mut self, key: K, deadline: Time) {
        if let Some(old) = self.deadlines.remove(&key) {
            self.order.remove(&(old, key));
        }
        if deadline != Time::NEVER {
            self.deadlines.insert(key, deadline);
            self.order.insert((deadline, key));
        }
        self.earliest = self.order.first().map_or(Time::NEVER, |&(deadline, _)| deadline);
    }

    #[inline]
    pub fn earliest(&self) -> Time {
        self.earliest
    }

    pub fn pop_due(&mut self, now: Time) -> Option<K> {
        let &(_, key) = self.order.first().filter(|(deadline, _)| *deadline <= now)?;
        self.set(key, Time::NEVER);
        Some(key)
    }
}
