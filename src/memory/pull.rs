//! One read of another process's memory, which counts only if its guards still stand afterwards.

use super::{Dest, Stamp};
use crate::host::fd::syscall;

#[derive(Debug)]
pub struct Pull<'a> {
    pub pid: u32,
    pub address: u64,
    /// They are filled from `address` on.
    pub parts: [Dest<'a>; 2],
    pub stamps: [Stamp; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PullError {
    /// The kernel does not let us read that process, or its main thread has gone.
    Refused,
    /// A guard has changed, or the bytes are gone.
    Recalled,
}

impl Pull<'_> {
    pub fn len(&self) -> usize {
        self.parts[0].len() + self.parts[1].len()
    }

    /// Splits off about half of the first part, with the same guards.
    pub fn take_half(&mut self) -> Self {
        const CACHE_LINE: usize = 64;
        let len = self.parts[0].len() / 2 / CACHE_LINE * CACHE_LINE;
        let half = Self { parts: [self.parts[0].take(len), Dest::empty()], ..*self };
        self.address = self.address.wrapping_add(len as u64);
        half
    }

    /// The kernel reads in order: the bytes, and then the guards.
    pub fn run(self) -> Result<(), PullError> {
        let (mut found, len) = ([0u64; 2], self.len());
        let Self { pid, address, parts, stamps } = self;
        let iovec = |start: u64, iov_len| libc::iovec { iov_base: start as *mut _, iov_len };
        let [body, end] = parts.map(|part| iovec(part.address(), part.len()));
        let ours = [body, end, iovec(found.as_mut_ptr() as u64, size_of_val(&found))];
        let theirs =
            [iovec(address, len), iovec(stamps[0].address, 8), iovec(stamps[1].address, 8)];
        // SAFETY: the kernel writes only to `ours`, which are `Dest`s and a local array.
        match unsafe {
            syscall!(SYS_process_vm_readv, pid, ours.as_ptr(), 3, theirs.as_ptr(), 3, 0)
        } {
            Ok(read) if read == len + size_of_val(&found) && found == stamps.map(|it| it.value) => {
                Ok(())
            }
            Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::ESRCH)) => {
                Err(PullError::Refused)
            }
            _ => Err(PullError::Recalled),
        }
    }
}
