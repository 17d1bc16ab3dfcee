//! Keeping signals from the calling thread for a while. All of this is async-signal-safe.

use crate::host::fd::{syscall, timespec};
use libc::{c_int, sigset_t};
use std::time::Duration;

/// Holds off the calling thread's signals.
pub struct NoSignals(sigset_t);

impl NoSignals {
    pub fn begin() -> Self {
        // SAFETY: the set is a plain C structure.
        unsafe {
            let mut all = std::mem::zeroed();
            libc::sigfillset(&mut all);
            Self::of(&all)
        }
    }

    fn of(signals: &sigset_t) -> Self {
        // SAFETY: the sets are plain C structures.
        unsafe {
            let mut old = std::mem::zeroed();
            libc::pthread_sigmask(libc::SIG_BLOCK, signals, &mut old);
            Self(old)
        }
    }
}

impl Drop for NoSignals {
    fn drop(&mut self) {
        // SAFETY: restores a mask that the same function reported.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, std::ptr::null_mut()) };
    }
}

/// Runs `write`, whose calls give only EFBIG beyond `ulimit -f`, and only EPIPE on a pipe that nobody
/// reads. The signals that come with those would end someone else's process.
pub fn without_write_signals<T>(write: impl FnOnce() -> T) -> T {
    const SIGNALS: [c_int; 2] = [libc::SIGXFSZ, libc::SIGPIPE];
    let _blocked = NoSignals::of(&set_of(&SIGNALS));
    // One that is pending already is the program's.
    let were_pending = SIGNALS.map(is_pending);
    let outcome = write();
    for (signal, was_pending) in SIGNALS.into_iter().zip(were_pending) {
        if !was_pending {
            discard(signal);
        }
    }
    outcome
}

fn set_of(signals: &[c_int]) -> sigset_t {
    // SAFETY: the set is a plain C structure.
    unsafe {
        let mut set = std::mem::zeroed();
        signals.iter().for_each(|&signal| _ = libc::sigaddset(&mut set, signal));
        set
    }
}

fn is_pending(signal: c_int) -> bool {
    let mut pending = set_of(&[]);
    // SAFETY: the set is a valid place for the result.
    unsafe { libc::sigpending(&mut pending) == 0 && libc::sigismember(&pending, signal) == 1 }
}

fn discard(signal: c_int) {
    const KERNEL_SET_SIZE: usize = 8;
    let (set, at_once) = (set_of(&[signal]), timespec(Duration::ZERO));
    // SAFETY: the kernel only reads the set and the time.
    let _ = unsafe {
        syscall!(SYS_rt_sigtimedwait, &raw const set, 0, &raw const at_once, KERNEL_SET_SIZE)
    };
}
