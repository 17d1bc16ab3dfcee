//! Keeping our copies apart from the program's calls that may take their pages away.

use crate::host::thread;
use crate::host::tuning::{COPIES_TURN, GATE_WAIT};
use std::sync::atomic::{AtomicU64, Ordering::*};

/// The three counts in a gate's word.
const COPY: u64 = 1;
const WAITING_COPY: u64 = 1 << 21;
const CALL: u64 = 1 << 42;

/// Admits any number of copies or any number of calls, and never both.
#[derive(Debug, Default)]
pub struct Gate(AtomicU64);

/// A copy in progress. Its thread must not allocate or free, which is a call.
pub struct Copying<'a>(&'a Gate);

impl Gate {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// `None` if a call does not end.
    #[inline]
    pub fn begin_copy(&self) -> Option<Copying<'_>> {
        // Pairs with `end_call`.
        (self.0.fetch_add(COPY, Acquire) < CALL || self.await_calls()).then(|| Copying(self))
    }

    /// `None` during a call.
    #[inline(always)]
    pub fn try_copy(&self) -> Option<Copying<'_>> {
        let (word, copying) = (self.0.fetch_add(COPY, Acquire), Copying(self));
        (word < CALL).then_some(copying)
    }

    #[cold]
    fn await_calls(&self) -> bool {
        self.0.fetch_add(WAITING_COPY - COPY, Relaxed);
        let enter = |word| (word < CALL).then_some(word + COPY);
        let has_entered =
            thread::wait_until(GATE_WAIT, || self.0.fetch_update(Acquire, Relaxed, enter).is_ok());
        self.0.fetch_sub(WAITING_COPY, Relaxed);
        has_entered
    }

    /// For calls that come so thick that they would overlap for ever.
    #[inline]
    pub fn let_copies_go_first(&self) {
        thread::wait_until(COPIES_TURN, || self.0.load(Relaxed) % CALL < WAITING_COPY);
    }

    /// Stops new copies, and waits for those in progress.
    #[inline]
    pub fn begin_call(&self) {
        // Both pair with the drop of `Copying`.
        if !self.0.fetch_add(CALL, Acquire).is_multiple_of(WAITING_COPY) {
            thread::wait_until(GATE_WAIT, || self.0.load(Acquire).is_multiple_of(WAITING_COPY));
        }
    }

    /// After `begin_call`: waits for the copies in progress however long they take.
    pub fn outwait_copies(&self) {
        while !thread::wait_until(GATE_WAIT, || self.0.load(Acquire).is_multiple_of(WAITING_COPY)) {
        }
    }

    #[inline]
    pub fn end_call(&self) {
        self.0.fetch_sub(CALL, Release);
    }

    /// Forgets the calls that are inside.
    pub fn forget_calls(&self) {
        self.0.fetch_and(CALL - 1, Relaxed);
    }

    /// Forgets all who are inside.
    pub fn reset(&self) {
        self.0.store(0, Relaxed);
    }
}

impl Copying<'_> {
    #[inline(always)]
    pub fn is_inside(&self, gate: &Gate) -> bool {
        std::ptr::eq(self.0, gate)
    }
}

impl Drop for Copying<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.0.fetch_sub(COPY, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_and_calls_never_meet_and_both_get_their_turns() {
        const ROUNDS: usize = 2000;
        let (gate, [copies, calls]) = (Gate::new(), <[AtomicU64; 2]>::default());
        let stay = |own: &AtomicU64, other: &AtomicU64| {
            own.fetch_add(1, SeqCst);
            std::thread::yield_now();
            assert_eq!(other.load(SeqCst), 0);
            own.fetch_sub(1, SeqCst);
        };
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    for _ in 0..ROUNDS {
                        let _copying = gate.begin_copy().unwrap();
                        stay(&copies, &calls);
                    }
                });
                scope.spawn(|| {
                    for _ in 0..ROUNDS {
                        gate.let_copies_go_first();
                        gate.begin_call();
                        stay(&calls, &copies);
                        gate.end_call();
                    }
                });
            }
        });
    }
}
