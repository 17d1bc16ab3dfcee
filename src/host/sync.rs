//! Locks that outlive a panic.
//!
//! A panic is caught at the C boundary and fails one call. Poisoning would turn it into the
//! failure of every later call, those that clean up included.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{self, Condvar, PoisonError, TryLockError};
use std::time::Duration;

pub use std::sync::{MutexGuard, RwLockReadGuard, RwLockWriteGuard};

/// For short sections that never block or make a system call. A waiter yields, because the
/// holder may have been preempted.
pub type SpinLock<T> = spin::mutex::SpinMutex<T, spin::relax::Yield>;
pub type SpinGuard<'a, T> = spin::mutex::SpinMutexGuard<'a, T, spin::relax::Yield>;

#[derive(Debug, Default)]
pub struct Mutex<T>(sync::Mutex<T>);

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Outwaits a holder that is running and has a few instructions to go, but no other.
    #[inline]
    pub fn try_lock_briefly(&self) -> Option<MutexGuard<'_, T>> {
        const TRIES: usize = 32;
        (0..TRIES).find_map(|_| {
            self.try_lock().or_else(|| {
                std::hint::spin_loop();
                None
            })
        })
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
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn try_read(&self) -> Option<RwLockReadGuard<'_, T>> {
        self.0.try_read().ok()
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, T> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A short sleep that another thread can end. Ending it costs one load when nobody sleeps, and in
/// return a wake-up may be missed: the time limit is what bounds the sleep.
#[derive(Debug, Default)]
pub struct Doze {
    gate: Mutex<()>,
    has_sleepers: AtomicBool,
    woken: Condvar,
}

impl Doze {
    /// Sleeps for `limit` at most, and not at all if `is_over` once a wake-up would be noticed.
    pub fn sleep(&self, limit: Duration, is_over: impl FnOnce() -> bool) {
        let guard = self.gate.lock();
        self.has_sleepers.store(true, Ordering::SeqCst);
        if !is_over() {
            drop(self.woken.wait_timeout(guard, limit));
        }
    }

    #[inline]
    pub fn end(&self) {
        if self.has_sleepers.load(Ordering::Relaxed) {
            self.has_sleepers.store(false, Ordering::Relaxed);
            drop(self.gate.lock());
            self.woken.notify_all();
        }
    }
}
