//! Keeping our threads out of glibc's count, so that a process ends with the program's last thread.
//!
//! The thread that takes the count to zero calls `exit(0)`. Glibc has no call for a thread that should
//! not count, but from 2.34 it exports the count itself, for debuggers.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

static COUNT: OnceLock<&AtomicU32> = OnceLock::new();

/// Takes the loader's lock, and so is for the library's constructor.
pub fn find_count() {
    let (name, version) = (c"__nptl_nthreads", c"GLIBC_PRIVATE");
    // SAFETY: the symbol is a static `unsigned int`, which glibc changes atomically.
    unsafe {
        match libc::dlvsym(libc::RTLD_DEFAULT, name.as_ptr(), version.as_ptr()) {
            count if count.is_null() => _ = libc::dlerror(), // The program must not find it there.
            count => _ = COUNT.set(AtomicU32::from_ptr(count.cast())),
        }
    }
}

/// Counts one thread more.
pub fn add() {
    // At zero the exit handlers are running, and no thread may take it there a second time.
    let raised = |count: u32| Some(count.max(1) + 1);
    COUNT.get().map(|count| count.fetch_update(SeqCst, SeqCst, raised));
}

/// Counts one thread less, as its end would.
pub fn remove() {
    if COUNT.get().is_some_and(|count| count.fetch_sub(1, SeqCst) == 1) {
        // SAFETY: the program's last thread has ended, and has left this call to us.
        unsafe { libc::exit(0) };
    }
}

/// Counts the thread that drops it, for glibc to take off as that thread ends.
pub struct AddAtEnd;

impl Drop for AddAtEnd {
    fn drop(&mut self) {
        add();
    }
}
