//! A critical section that one verb opens and another closes, so that no guard can hold it.

use std::cell::UnsafeCell;

pub struct Section<T> {
    /// A real mutex, because the program runs its own code inside. Absent if it has promised to
    /// use one thread at a time.
    mutex: Option<UnsafeCell<libc::pthread_mutex_t>>,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only inside the section.
unsafe impl<T: Send> Sync for Section<T> {}

impl<T> Section<T> {
    pub fn new(value: T, single_threaded: bool) -> Self {
        let mutex = (!single_threaded).then_some(UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER));
        Self { mutex, value: UnsafeCell::new(value) }
    }

    #[inline]
    pub fn enter(&self) {
        if let Some(mutex) = &self.mutex {
            // SAFETY: the mutex is initialised, and does not move while it is borrowed.
            unsafe { libc::pthread_mutex_lock(mutex.get()) };
        }
    }

    /// # Safety
    /// This thread is inside the section, and has no other reference to the value.
    #[inline]
    #[expect(clippy::mut_from_ref, reason = "the section makes it exclusive")]
    pub unsafe fn value(&self) -> &mut T {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.value.get() }
    }

    /// # Safety
    /// This thread is inside the section.
    #[inline]
    pub unsafe fn leave(&self) {
        if let Some(mutex) = &self.mutex {
            // SAFETY: the caller's promise.
            unsafe { libc::pthread_mutex_unlock(mutex.get()) };
        }
    }
}
