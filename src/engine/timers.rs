//! The deadlines of a device, earliest first.

use crate::host::clock::Time;
use crate::host::sync::SpinLock;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// How long a stream of packets may keep timers from firing.
const OVERDUE: Duration = Duration::from_micros(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// A RoCE queue pair, by number.
    Qp(u32),
    /// The connection manager.
    Cm,
    /// A UET endpoint, by PIDonFEP.
    Ru(u16),
    /// The ids of the PDCs with some peer have run out.
    PdcIds,
}

type Heap = BinaryHeap<Reverse<(Time, Timer)>>;

pub struct Timers {
    heap: SpinLock<Heap>,
    earliest: AtomicU64,
    /// How many owners have gone since the heap was last rid of their timers. Under its lock.
    departed: AtomicU64,
}

impl Default for Timers {
    fn default() -> Self {
        let (earliest, departed) = (AtomicU64::new(Time::NEVER.0), AtomicU64::new(0));
        Self { heap: SpinLock::default(), earliest, departed }
    }
}

impl Timers {
    /// Returns whether it is now the earliest.
    pub fn add(&self, timer: Timer, deadline: Time) -> bool {
        let mut heap = self.heap.lock();
        heap.push(Reverse((deadline, timer)));
        // Sequentially consistent, like the progress thread's state: it sees this deadline
        // before it sleeps, or the caller sees that it sleeps.
        self.earliest.fetch_min(deadline.0, Ordering::SeqCst) > deadline.0
    }

    #[inline]
    pub fn earliest(&self) -> Time {
        Time(self.earliest.load(Ordering::SeqCst))
    }

    #[inline]
    pub fn is_overdue(&self, now: Time) -> bool {
        self.earliest() + OVERDUE <= now
    }

    #[inline]
    pub fn pop_due(&self, now: Time) -> Option<Timer> {
        if self.earliest() > now {
            return None;
        }
        let mut heap = self.heap.lock();
        heap.peek().filter(|Reverse((deadline, _))| *deadline <= now)?;
        let Reverse((_, timer)) = heap.pop()?;
        self.publish_earliest(&heap);
        Some(timer)
    }

    /// Now and then drops the timers of owners that are gone, so that the heap follows the number
    /// of owners and not how fast they come and go.
    pub fn owner_left(&self, has_owner: impl Fn(Timer) -> bool) {
        let mut heap = self.heap.lock();
        let departed = self.departed.load(Ordering::Relaxed) + 1;
        let is_worthwhile = departed > heap.len() as u64 / 4;
        self.departed.store(if is_worthwhile { 0 } else { departed }, Ordering::Relaxed);
        if is_worthwhile {
            heap.retain(|&Reverse((_, timer))| has_owner(timer));
            self.publish_earliest(&heap);
        }
    }

    fn publish_earliest(&self, heap: &Heap) {
        let next = heap.peek().map_or(Time::NEVER, |Reverse((deadline, _))| *deadline);
        self.earliest.store(next.0, Ordering::SeqCst);
    }
}

/// The earliest deadline that an owner has in [`Timers`]. With it, an owner whose deadline keeps
/// moving away adds a timer once per expiry rather than once per packet.
#[derive(Clone, Copy, Debug)]
pub struct Alarm(Time);

impl Default for Alarm {
    fn default() -> Self {
        Self(Time::NEVER)
    }
}

impl Alarm {
    /// Returns the time to add a timer for, if `deadline` needs one.
    #[inline]
    pub fn set(&mut self, deadline: Time, now: Time) -> Option<Time> {
        // Never now, or firing it could go on for ever.
        let deadline = deadline.max(Time(now.0 + 1));
        (deadline < self.0).then(|| {
            self.0 = deadline;
            deadline
        })
    }

    /// Call when a timer fires. Returns false for one that an earlier deadline has replaced.
    pub fn ring(&mut self, now: Time) -> bool {
        let is_due = self.0 <= now;
        if is_due {
            self.0 = Time::NEVER;
        }
        is_due
    }
}
