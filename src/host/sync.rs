//! Locks that outlive a panic, and the atomics by which the engine's threads meet.
//!
//! A panic is caught at the C boundary and fails one call. Poisoning would turn it into the
//! failure of every later call, those that clean up included.
//!
//! In a simulation, a thread may be preempted at each use of these.

#[cfg(test)]
pub use super::preemption::atomic;
#[cfg(test)]
use super::preemption::lock as acquire;
#[cfg(test)]
use super::preemption::try_lock as try_acquire;
use super::thread;
#[cfg(not(test))]
pub use std::sync::atomic;
use std::sync::{self, PoisonError, TryLockError, TryLockResult};
pub use std::sync::{MutexGuard, RwLockReadGuard, RwLockWriteGuard};

#[cfg(not(test))]
#[inline(always)]
fn acquire<G>(lock: impl FnOnce() -> G, _try_lock: impl Fn() -> Option<G>) -> G {
    lock()
}

#[cfg(not(test))]
#[inline(always)]
fn try_acquire<G>(try_lock: impl FnOnce() -> Option<G>) -> Option<G> {
    try_lock()
}

#[inline]
fn unless_busy<G>(result: TryLockResult<G>) -> Option<G> {
    match result {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// For short sections that never block or make a system call.
#[derive(Debug, Default)]
pub struct SpinLock<T>(spin::mutex::SpinMutex<T, Yield>);
pub type SpinGuard<'a, T> = spin::mutex::SpinMutexGuard<'a, T, Yield>;

/// A waiter yields, because the holder may have been preempted.
pub struct Yield;

impl spin::RelaxStrategy for Yield {
    fn relax() {
        thread::yield_now();
    }
}

impl<T> SpinLock<T> {
    pub const fn new(value: T) -> Self {
        Self(spin::mutex::SpinMutex::new(value))
    }

    #[inline]
    pub fn lock(&self) -> SpinGuard<'_, T> {
        acquire(|| self.0.lock(), || self.0.try_lock())
    }

    #[inline]
    pub fn try_lock(&self) -> Option<SpinGuard<'_, T>> {
        try_acquire(|| self.0.try_lock())
    }
}

#[derive(Debug, Default)]
pub struct Mutex<T: ?Sized>(sync::Mutex<T>);

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }
}

impl<T: ?Sized> Mutex<T> {
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        acquire(
            || self.0.lock().unwrap_or_else(PoisonError::into_inner),
            || unless_busy(self.0.try_lock()),
        )
    }

    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        try_acquire(|| unless_busy(self.0.try_lock()))
    }

    /// Outwaits a holder that is running and has a few instructions to go, but no other.
    #[inline]
    pub fn try_lock_briefly(&self) -> Option<MutexGuard<'_, T>> {
        const TRIES: usize = 32;
        let try_once = |_| {
            unless_busy(self.0.try_lock()).or_else(|| {
                std::hint::spin_loop();
                None
            })
        };
        try_acquire(|| (0..TRIES).find_map(try_once))
    }
}

#[derive(Debug, Default)]
pub struct RwLock<T>(sync::RwLock<T>);

impl<T> RwLock<T> {
    pub const fn new(value: T) -> Self {
        Self(sync::RwLock::new(value))
    }

    #[inline]
    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        acquire(
            || self.0.read().unwrap_or_else(PoisonError::into_inner),
            || unless_busy(self.0.try_read()),
        )
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, T> {
        acquire(
            || self.0.write().unwrap_or_else(PoisonError::into_inner),
            || unless_busy(self.0.try_write()),
        )
    }
}
