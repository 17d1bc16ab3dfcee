//! How much all RC queue pairs together may have in flight to one process.
//!
//! Nothing pauses a sender here as PFC would, and what overflows the peer's socket is lost. So
//! its QPs share a window, wait for it in turn, and cut it when packets are lost.

use super::station::Station;
use crate::host::clock::Time;
use crate::host::sync::{Mutex, SpinLock};
use crate::link::{Capacity, Links};
use crate::transport::Path;
use crate::transport::roce::{Loss, Window};
use crate::wire::{MAX_PAYLOAD, Slot};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::*};
use std::sync::{Arc, Weak};
use std::time::Duration;

const LARGEST_PACKET: u32 = Capacity::cost(MAX_PAYLOAD as u32);
/// As many as fit one datagram.
const BURST: u32 = (u16::MAX as u32 / MAX_PAYLOAD as u32) * LARGEST_PACKET;
const SMALLEST_WINDOW: u32 = 4 * LARGEST_PACKET;
/// One overflow hits many QPs, and should cut the window once.
const BETWEEN_CUTS: Duration = Duration::from_micros(200);

pub struct Budget {
    capacity: Capacity,
    window: AtomicU32,
    used: AtomicU32,
    /// The length of the queue.
    waiting: AtomicUsize,
    /// The QPs that wait for their turn, and the time of the last cut.
    queue: SpinLock<(VecDeque<Weak<Station>>, Time)>,
}

impl Budget {
    fn new(mut capacity: Capacity) -> Self {
        capacity.bytes = capacity.bytes.max(SMALLEST_WINDOW);
        let (used, waiting, queue) = Default::default();
        Self { capacity, window: capacity.bytes.into(), used, waiting, queue }
    }

    pub fn is_shared_memory(&self) -> bool {
        self.capacity.is_shared_memory
    }

    /// The least of `window` that is worth a turn. A burst holds one QP's packets and is answered
    /// by one ACK, so on a socket a small turn makes room for no more than another small one.
    #[inline]
    fn least_turn(&self, window: u32) -> u32 {
        let burst = if self.capacity.is_shared_memory { LARGEST_PACKET } else { BURST };
        burst.min(window / 2).max(window / 8)
    }

    /// What is free, once that is worth a turn.
    #[inline]
    fn free(&self) -> u32 {
        let window = self.window.load(Relaxed);
        // Sequentially consistent with `waiting`: of one who frees and one who starts to wait,
        // at least one sees the other.
        let free = window.saturating_sub(self.used.load(SeqCst));
        if free >= self.least_turn(window) { free } else { 0 }
    }

    /// The window of a QP that holds `held` and whose packets cost `cost` each.
    #[inline]
    pub fn window(&self, held: u32, cost: u32, has_turn: bool) -> Window {
        let (window, used) = (self.window.load(Relaxed), self.used.load(Relaxed));
        let may_send = has_turn || self.waiting.load(Relaxed) == 0;
        // Many QPs with a few packets each would fill it without ever asking for an ACK.
        let is_crowded = used.saturating_sub(held) > (window - self.least_turn(window)) / 2;
        Window {
            packets: if may_send { self.free() / cost } else { 0 },
            ack_every: if is_crowded { 1 } else { window / cost / 4 },
            lossless: self.capacity.is_shared_memory,
        }
    }

    /// A QP that held `before` now holds `after`.
    #[inline]
    pub fn settle(&self, before: u32, after: u32) {
        self.used.fetch_add(after.wrapping_sub(before), SeqCst);
    }

    /// Widens the window by half a packet for each window's worth that is acknowledged.
    #[inline]
    pub fn reward(&self, acknowledged: u32) {
        let window = self.window.load(Relaxed);
        if window < self.capacity.bytes {
            let gain = u64::from(acknowledged) * u64::from(LARGEST_PACKET / 2) / u64::from(window);
            self.window.store((window + gain as u32).min(self.capacity.bytes), Relaxed);
        }
    }

    pub fn cut(&self, loss: Loss, now: Time) {
        let last_cut = &mut self.queue.lock().1;
        if now - *last_cut >= BETWEEN_CUTS {
            *last_cut = now;
            let window = self.window.load(Relaxed);
            let window = if loss == Loss::Gap { window / 2 } else { window / 4 * 3 };
            self.window.store(window.max(SMALLEST_WINDOW), Relaxed);
        }
    }

    /// `keeps_place`: its turn has come, but others had taken the room by the time that it ran.
    pub fn wait(&self, station: Weak<Station>, keeps_place: bool) {
        let queue = &mut self.queue.lock().0;
        if keeps_place {
            queue.push_front(station)
        } else {
            queue.push_back(station)
        }
        self.waiting.store(queue.len(), SeqCst);
    }

    #[inline]
    pub fn has_turn_to_give(&self) -> bool {
        self.waiting.load(SeqCst) > 0 && self.free() > 0
    }

    /// The QP whose turn it is, if there is something for it.
    pub fn next_turn(&self) -> Option<Weak<Station>> {
        self.has_turn_to_give().then(|| {
            let queue = &mut self.queue.lock().0;
            let next = queue.pop_front();
            self.waiting.store(queue.len(), SeqCst);
            next
        })?
    }
}

type Peer = (IpAddr, Option<Slot>);

/// A budget lives as long as a QP is connected to its process.
#[derive(Default)]
pub struct Budgets(Mutex<FxHashMap<Peer, Weak<Budget>>>);

impl Budgets {
    pub fn for_path(&self, links: &Links, path: &Path) -> Arc<Budget> {
        let (peer, mut budgets) = ((path.envelope.dst, path.slot), self.0.lock());
        if let Some(budget) = budgets.get(&peer).and_then(Weak::upgrade) {
            return budget;
        }
        if budgets.len() == budgets.capacity() {
            budgets.retain(|_, budget| budget.strong_count() > 0);
        }
        let budget = Arc::new(Budget::new(links.capacity(path)));
        budgets.insert(peer, Arc::downgrade(&budget));
        budget
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The packets that may leave when `used` of 36 are in flight.
    fn allowed(used: u32, is_shared_memory: bool) -> u32 {
        let budget = Budget::new(Capacity { bytes: 36 * LARGEST_PACKET, is_shared_memory });
        budget.settle(0, used * LARGEST_PACKET);
        budget.window(0, LARGEST_PACKET, true).packets
    }

    #[test]
    fn a_turn_on_a_socket_waits_for_room_for_a_burst() {
        assert_eq!([21, 22].map(|used| allowed(used, false)), [15, 0]);
        assert_eq!(allowed(22, true), 14);
    }
}
