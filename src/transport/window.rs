//! How much all RC QPs, or all PDCs, may have in flight to one process.
//!
//! Nothing pauses a sender here as PFC would, and what overflows the peer's socket is lost. So
//! senders share a window and wait for it in turn. Three rules keep one whose peer QP is gone from
//! holding up the rest:
//!
//! - A sender that gets no answer loses its part after a round trip. While the window is nearly
//!   empty that hinders nobody, and so it waits for the sender's first resend and costs no timer.
//! - Until a sender has had an answer, the turn that it waits for is one packet.
//! - The first packet of a sender that was idle may exceed the window a little, and pass those who
//!   wait, up to a window's worth for each of them.

use super::retry::RetryTimer;
use super::{Context, Path, Peer};
use crate::host::clock::Time;
use crate::host::sync::SpinLock;
use crate::host::sync::atomic::{AtomicBool, AtomicU32, Ordering::*};
use crate::host::tuning::WINDOW_LEASE;
use crate::wire::MAX_PAYLOAD;
use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

/// What a packet takes of a socket's buffer, which the kernel allocates in powers of two.
#[inline]
pub const fn packet_cost(payload: u32) -> u32 {
    if payload < 256 { 1024 } else { 2 * payload + 512 }
}

const LARGEST_PACKET: u32 = packet_cost(MAX_PAYLOAD as u32);
/// As many as fit one datagram.
const BURST: u32 = (u16::MAX as u32 / MAX_PAYLOAD as u32) * LARGEST_PACKET;
const SMALLEST_WINDOW: u32 = 4 * LARGEST_PACKET;
/// So much may stay in use and still leave room for any turn, however far the window shrinks.
const NEARLY_EMPTY: u32 = SMALLEST_WINDOW / 2;

pub struct PeerWindow {
    capacity: u32,
    size: AtomicU32,
    /// Sequentially consistent with `has_waiters`: of one who frees and one who starts to wait, at
    /// least one sees the other.
    used: AtomicU32,
    has_waiters: AtomicBool,
    /// What has passed the first waiter.
    passed: AtomicU32,
    queue: SpinLock<Queue>,
}

#[derive(Default)]
struct Queue {
    waiters: VecDeque<Arc<Waiter>>,
    halved_at: Time,
}

struct Waiter {
    waker: Waker,
    /// Zero once it has left. Both change under the queue's lock, but for taking a grant.
    wanted: AtomicU32,
    granted: AtomicU32,
}

impl PeerWindow {
    pub fn new(capacity: u32) -> Self {
        let (capacity, (used, has_waiters, passed, queue)) =
            (capacity.max(SMALLEST_WINDOW), Default::default());
        Self { capacity, size: AtomicU32::new(capacity), used, has_waiters, passed, queue }
    }

    #[inline]
    fn may_pass(&self, cost: u32) -> bool {
        if !self.has_waiters.load(Relaxed) {
            return true;
        }
        let passed = self.passed.load(Relaxed);
        self.passed.store(passed.saturating_add(cost), Relaxed);
        passed < self.size.load(Relaxed)
    }

    /// Gives what is free to those who wait.
    #[inline]
    fn serve_waiters(&self) {
        while self.has_waiters.load(SeqCst)
            && let Some(waiter) = self.grant_next()
        {
            waiter.waker.wake_by_ref();
        }
    }

    fn grant_next(&self) -> Option<Arc<Waiter>> {
        let waiters = &mut self.queue.lock().waiters;
        while waiters.front().is_some_and(|waiter| waiter.wanted.load(Relaxed) == 0) {
            waiters.pop_front();
        }
        let size = self.size.load(Relaxed);
        let free = size.saturating_sub(self.used.load(SeqCst));
        let turn =
            waiters.front().map(|waiter| waiter.wanted.load(Relaxed).min(longest_turn(size)));
        let served = turn.filter(|&turn| turn <= free).and_then(|turn| {
            self.used.fetch_add(turn, SeqCst);
            self.passed.store(0, Relaxed);
            waiters.pop_front().inspect(|waiter| waiter.granted.store(turn, SeqCst))
        });
        self.has_waiters.store(!waiters.is_empty(), SeqCst);
        served
    }
}

/// A burst holds one sender's packets and is answered by one ACK, so a small turn would make room
/// for no more than another small one.
#[inline]
fn least_turn(size: u32) -> u32 {
    BURST.min(longest_turn(size))
}

/// Up to half, so that one sender fills its part while another's is read. Shorter turns are slower,
/// since each begins with a sender whose state has left the cache.
#[inline]
pub fn longest_turn(size: u32) -> u32 {
    whole_bursts(size / 2)
}

/// A remainder would cost a datagram and an ACK of its own.
#[inline]
fn whole_bursts(room: u32) -> u32 {
    if room < BURST { room } else { room - room % BURST }
}

/// Where a sender stands at the start of a turn, as [`packet_cost`] counts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    pub in_flight: u32,
    pub next_cost: u32,
    /// Its last packet has asked for no ACK.
    pub owes_ack_request: bool,
    /// What it has in flight are reads that the peer answers with loans.
    pub is_borrowing: bool,
}

/// One sender's part of a window. Each turn at sending is `allowance` and then `update`.
pub struct WindowShare {
    peer: Arc<Peer>,
    waiter: Arc<Waiter>,
    charged: u32,
    is_waiting: bool,
    /// It has had an answer since it was last idle.
    is_answered: bool,
    lease_ends: Time,
    /// When its part last changed, the window was not nearly empty.
    may_hinder: bool,
    /// Its lease has ended. It sends nothing new until it is answered.
    has_lapsed: bool,
}

impl WindowShare {
    pub fn new(path: &Path, cx: &impl Context) -> Self {
        let (waker, (wanted, granted)) = (cx.waker().clone(), Default::default());
        Self {
            peer: cx.peer(path),
            waiter: Arc::new(Waiter { waker, wanted, granted }),
            charged: 0,
            is_waiting: false,
            is_answered: false,
            lease_ends: Time::NEVER,
            may_hinder: false,
            has_lapsed: false,
        }
    }

    #[inline]
    pub fn size(&self) -> u32 {
        self.peer.window.size.load(Relaxed)
    }

    /// When it needs a turn.
    #[inline]
    pub fn deadline(&self) -> Time {
        if self.may_hinder { self.lease_ends } else { Time::NEVER }
    }

    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.is_waiting
    }

    /// Whether a sender with nothing to send can leave it as it is.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.charged == 0 && !(self.is_waiting || self.has_lapsed)
    }

    /// How much more the sender may send.
    #[inline]
    pub fn allowance(&mut self, demand: Demand, timer: &mut RetryTimer, now: Time) -> u32 {
        let Demand { in_flight, next_cost, owes_ack_request, is_borrowing } = demand;
        let mut room = self.room(in_flight, next_cost, timer, now);
        if in_flight > 0 && is_borrowing && room < longest_turn(self.size()) {
            // A lender sleeps while we pull. Asking for several loans at once wakes it once.
            room = 0;
        }
        // Only a packet that asks for an ACK frees the window again.
        if in_flight > 0 && owes_ack_request { room.max(next_cost) } else { room }
    }

    /// What the other senders leave for one whose next packet has this `cost`.
    #[inline]
    fn room(&mut self, in_flight: u32, cost: u32, timer: &mut RetryTimer, now: Time) -> u32 {
        let window = &self.peer.window;
        let size = window.size.load(Relaxed);
        if timer.take_progress() {
            (self.is_answered, self.has_lapsed, self.lease_ends) = (true, false, Time::NEVER);
            if size < window.capacity {
                // Half a packet for each window's worth that is acknowledged.
                let gain = u64::from(self.charged.saturating_sub(in_flight))
                    * u64::from(LARGEST_PACKET / 2)
                    / u64::from(size);
                window.size.store((size + gain as u32).min(window.capacity), Relaxed);
            }
        }
        self.has_lapsed = in_flight > 0 && (self.has_lapsed || now >= self.lease_ends);
        if self.is_waiting {
            let granted = self.waiter.granted.swap(0, SeqCst);
            (self.charged, self.is_waiting) = (self.charged + granted, granted == 0);
            return granted;
        }
        let used = window.used.load(Relaxed).saturating_sub(self.charged) + in_flight;
        let free = if window.has_waiters.load(Relaxed) { 0 } else { size.saturating_sub(used) };
        // A window is at most three quarters of a buffer. Long packets leave some of the rest.
        let spare = if cost == packet_cost(0) { size / 3 } else { size / 4 };
        match in_flight {
            _ if self.has_lapsed => 0,
            1.. if free < least_turn(size) => 0,
            1.. if cost == LARGEST_PACKET => whole_bursts(free),
            0 if !self.is_answered && used + cost <= size + spare && window.may_pass(cost) => {
                free.max(cost)
            }
            _ => free,
        }
    }

    /// `refused` is the cost of a packet for which the allowance was too small.
    #[inline]
    pub fn update(&mut self, in_flight: u32, refused: Option<u32>, timer: &RetryTimer, now: Time) {
        let window = &self.peer.window;
        let charged = if self.has_lapsed { 0 } else { in_flight };
        if charged == 0 {
            self.lease_ends = Time::NEVER;
        } else if self.lease_ends == Time::NEVER {
            self.lease_ends = now + timer.round_trip() + WINDOW_LEASE;
        }
        if charged != self.charged {
            let change = charged.wrapping_sub(self.charged);
            let used = window.used.fetch_add(change, SeqCst).wrapping_add(change);
            (self.charged, self.may_hinder) = (charged, used > NEARLY_EMPTY);
        }
        // With packets in flight, their ACK brings the sender back.
        if in_flight == 0 && !self.is_waiting {
            self.is_answered &= refused.is_some();
            if let Some(cost) = refused {
                let mut queue = window.queue.lock();
                self.waiter.wanted.store(if self.is_answered { u32::MAX } else { cost }, Relaxed);
                queue.waiters.push_back(self.waiter.clone());
                window.has_waiters.store(true, SeqCst);
                self.is_waiting = true;
            }
        }
        window.serve_waiters();
    }

    /// Halves the window, down to one burst: shorter ones would only cost the peer more system calls.
    /// One overflow hits many senders, so once in a round trip is enough.
    pub fn on_loss(&self, timer: &RetryTimer, now: Time) {
        let window = &self.peer.window;
        let halved_at = &mut window.queue.lock().halved_at;
        if now - *halved_at > timer.round_trip() {
            *halved_at = now;
            window.size.store((self.size() / 2).max(BURST.min(window.capacity)), Relaxed);
        }
    }
}

impl Drop for WindowShare {
    fn drop(&mut self) {
        let window = &self.peer.window;
        let queue = window.queue.lock();
        self.waiter.wanted.store(0, Relaxed);
        window.used.fetch_sub(self.charged + self.waiter.granted.load(SeqCst), SeqCst);
        drop(queue);
        window.serve_waiters();
    }
}

impl std::fmt::Debug for WindowShare {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} of {} bytes", self.charged, self.size())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::sim::{Faults, Network};
    use crate::wire::ip::{Envelope, Protocol};

    /// For the only sender in a window of 120 packets of the largest size. All figures are in such packets.
    fn allowance(in_flight: u32, demand: Demand) -> u32 {
        let mut network = Network::new(1, Faults::default());
        network.capacity = 120 * LARGEST_PACKET;
        let (protocol, src, dst) = (Protocol::Roce, [10, 0, 0, 1].into(), [10, 0, 0, 2].into());
        let envelope = Envelope { protocol, src, dst, src_port: 0, traffic_class: 0, hop_limit: 1 };
        let mut share = WindowShare::new(&Path { envelope, slot: None }, &network);
        let demand =
            Demand { in_flight: in_flight * LARGEST_PACKET, next_cost: LARGEST_PACKET, ..demand };
        share.allowance(demand, &mut RetryTimer::new(0), network.now) / LARGEST_PACKET
    }

    #[test]
    fn a_sender_with_packets_in_flight_gets_whole_bursts() {
        let allowances = [0, 1, 90, 91, 105, 106].map(|sent| allowance(sent, Demand::default()));
        assert_eq!(allowances, [120, 105, 30, 15, 15, 0]);
    }

    #[test]
    fn a_borrower_waits_for_half_the_window() {
        let demand = Demand { is_borrowing: true, ..Demand::default() };
        assert_eq!([0, 60, 61].map(|sent| allowance(sent, demand)), [120, 60, 0]);
    }

    #[test]
    fn a_full_window_lets_through_the_packet_that_asks_for_an_ack() {
        let demand = Demand { owes_ack_request: true, ..Demand::default() };
        assert_eq!([105, 106, 120].map(|sent| allowance(sent, demand)), [15, 1, 1]);
    }

    #[test]
    fn a_turn_is_half_the_window_rounded_down_to_whole_bursts() {
        let packets = |window| longest_turn(window * LARGEST_PACKET) / LARGEST_PACKET;
        assert_eq!([4, 18, 30, 36, 59, 120].map(packets), [2, 9, 15, 15, 15, 60]);
    }
}
