//! Memory shared between processes through a sealed memfd.

use super::fd::{Fd, syscall};
use super::fork::{Generation, NoFork};
use std::ffi::CStr;
use std::io;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

/// A file that cannot shrink cannot make its readers fault.
const SEALS: i32 = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;

/// A shared mapping, zeroed at first. A forked child does not inherit it.
#[derive(Debug)]
pub struct Mapping {
    base: NonNull<u8>,
    len: usize,
    generation: Generation,
}

// SAFETY: the memory is reached only through atomics and raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Returns the mapping and the descriptor from which another process can `open` it.
    pub fn create(name: &CStr, len: usize) -> io::Result<(Self, Fd)> {
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        // SAFETY: the name is a C string; the other calls take no pointer.
        let file = unsafe {
            let guard = NoFork::begin();
            let file = Fd::adopt(syscall!(SYS_memfd_create, name.as_ptr(), flags)?);
            drop(guard);
            syscall!(SYS_ftruncate, *file.raw(), len)?;
            syscall!(SYS_fcntl, *file.raw(), libc::F_ADD_SEALS, SEALS)?;
            file
        };
        Ok((Self::open(&file)?, file))
    }

    /// Maps all of a file made by `create`; anything else gives EINVAL.
    pub fn open(file: &Fd) -> io::Result<Self> {
        let _guard = NoFork::begin();
        // SAFETY: the calls take no pointer, and the new mapping replaces none.
        unsafe {
            if syscall!(SYS_fcntl, *file.raw(), libc::F_GET_SEALS)? as i32 & SEALS != SEALS {
                return Err(io::Error::from_raw_os_error(libc::EINVAL));
            }
            let len = syscall!(SYS_lseek, *file.raw(), 0, libc::SEEK_END)?;
            let protection = libc::PROT_READ | libc::PROT_WRITE;
            // Not libc's `mmap`: UCX hooks it and takes locks of its own there.
            let base = syscall!(SYS_mmap, 0, len, protection, libc::MAP_SHARED, *file.raw(), 0)?;
            let _ = syscall!(SYS_madvise, base, len, libc::MADV_DONTFORK);
            let base = NonNull::new(base as *mut u8).ok_or(io::ErrorKind::AddrNotAvailable)?;
            Ok(Self { base, len, generation: Generation::current() })
        }
    }

    /// The memory as words; none in a forked child.
    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        let count = if self.generation.is_inherited() { 0 } else { self.len / 8 };
        // SAFETY: the mapping is page-aligned and lives as long as `self`; atomics tolerate
        // other writers.
        unsafe { std::slice::from_raw_parts(self.base.as_ptr().cast(), count) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            // SAFETY: the mapping is ours, and every borrow of it has ended.
            let _ = unsafe { syscall!(SYS_munmap, self.base.as_ptr(), self.len) };
        }
    }
}
