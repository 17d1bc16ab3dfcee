//! Locks that outlive a panic, and the atomics by which the engine's threads meet.
//!
//! A panic is caught at the C boundary and fails one call. Poisoning would turn it into the
//! failure of every later call, those that clean up included, and its checks show in the latency.
//!
//! In a simulation, a thread may be preempted at each use of these.

#[cfg(test)]
pub use super::preemption::atomic;
#[cfg(test)]
use super::preemption::lock as acquire;
#[cfg(test)]
use super::preemption::try_lock as try_acquire;
use super::thread;
use rustix_futex_sync as futex;
pub use rustix_futex_sync::{MutexGuard, RwLockReadGuard, RwLockWriteGuard};
#[cfg(not(test))]
pub use std::sync::atomic;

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

    #[inline(always)]
    pub fn lock(&self) -> SpinGuard<'_, T> {
        acquire(|| self.0.try_lock().unwrap_or_else(|| self.wait()), || self.0.try_lock())
    }

    #[cold]
    fn wait(&self) -> SpinGuard<'_, T> {
        self.0.lock()
    }

    #[inline]
    pub fn try_lock(&self) -> Option<SpinGuard<'_, T>> {
        try_acquire(|| self.0.try_lock())
    }
}

#[derive(Debug, Default)]
pub struct Mutex<T: ?Sized>(futex::Mutex<T>);

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self(futex::Mutex::new(value))
    }
}

impl<T: ?Sized> Mutex<T> {
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        acquire(|| self.0.lock(), || self.0.try_lock())
    }

    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        try_acquire(|| self.0.try_lock())
    }

    /// Outwaits a holder that is running and has a few instructions to go, but no other.
    #[inline]
    pub fn try_lock_briefly(&self) -> Option<MutexGuard<'_, T>> {
        try_acquire(|| self.0.try_lock().or_else(|| self.spin()))
    }

    #[cold]
    fn spin(&self) -> Option<MutexGuard<'_, T>> {
        const TRIES: usize = 32;
        (0..TRIES).find_map(|_| {
            std::hint::spin_loop();
            self.0.try_lock()
        })
    }
}

/// Unlocks, and then acts as a sequentially consistent fence.
#[inline(always)]
pub fn unlock_and_fence<T>(guard: MutexGuard<'_, T>) {
    use std::sync::atomic::{Ordering::SeqCst, compiler_fence, fence};
    drop(guard);
    // rustix-futex-sync unlocks with a swap, to learn of waiters. On x86 that is a full barrier.
    if cfg!(target_arch = "x86_64") { compiler_fence(SeqCst) } else { fence(SeqCst) }
}

#[derive(Debug, Default)]
pub struct RwLock<T>(futex::RwLock<T>);

impl<T> RwLock<T> {
    pub const fn new(value: T) -> Self {
        Self(futex::RwLock::new(value))
    }

    #[inline]
    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        acquire(|| self.0.read(), || self.0.try_read())
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, T> {
        acquire(|| self.0.write(), || self.0.try_write())
    }
}
