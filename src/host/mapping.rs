//! Memory shared between processes through a sealed memfd, or with a file.

use super::fd::Fd;
use super::fork::{DescriptorChange, Generation};
use super::thread;
use portable_atomic::AtomicU128;
use rustix::fs::{self, MemfdFlags, SealFlags, SeekFrom};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use std::ffi::{CStr, c_void};
use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

/// A file that cannot shrink cannot make its readers fault.
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);
const PROTECTION: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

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
    /// Whether `ulimit -f` lets `create` make one of this length.
    pub fn fits_limit(len: usize) -> bool {
        getrlimit(Resource::Fsize).current.is_none_or(|limit| len as u64 <= limit)
    }

    /// One that no other process can open, and that no limit on files applies to.
    pub fn private(len: usize) -> io::Result<Self> {
        // SAFETY: the new mapping replaces none.
        let base =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, PROTECTION, MapFlags::PRIVATE) };
        Self::at(base?, len)
    }

    /// Returns the mapping and the descriptor from which another process can `open` it.
    pub fn create(name: &CStr, len: usize) -> io::Result<(Self, Fd)> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = Fd::create(|| fs::memfd_create(name, flags))?;
        thread::without_write_signals(|| fs::ftruncate(file.raw(), len as u64))?;
        fs::fcntl_add_seals(file.raw(), SEALS)?;
        Ok((Self::open(&file)?, file))
    }

    /// Maps all of a file made by `create`; anything else gives EINVAL.
    pub fn open(file: &Fd) -> io::Result<Self> {
        if !fs::fcntl_get_seals(file.raw())?.contains(SEALS) {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        Self::of_file(file)
    }

    /// Maps all of any file. If that is ever cut short, an access gives SIGBUS.
    pub(super) fn of_file(file: &Fd) -> io::Result<Self> {
        let _guard = DescriptorChange::begin();
        let len = fs::seek(file.raw(), SeekFrom::End(0))? as usize;
        // SAFETY: the new mapping replaces none, and the advice changes none of its bytes.
        let base = unsafe {
            // Not libc's `mmap`: UCX hooks it and takes locks of its own there.
            let base = mm::mmap(ptr::null_mut(), len, PROTECTION, MapFlags::SHARED, file.raw(), 0)?;
            let _ = mm::madvise(base, len, Advice::LinuxDontFork);
            base
        };
        Self::at(base, len)
    }

    fn at(base: *mut c_void, len: usize) -> io::Result<Self> {
        let base = NonNull::new(base.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self { base, len, generation: Generation::current() })
    }

    /// The memory as words; none in a forked child.
    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        let count = if self.generation.is_inherited() { 0 } else { self.len / 8 };
        // SAFETY: the mapping is page-aligned and lives as long as `self`; atomics tolerate
        // other writers.
        unsafe { std::slice::from_raw_parts(self.base.as_ptr().cast(), count) }
    }

    /// The same in pairs, for a mapping whose single words are never used.
    pub(super) fn double_words(&self) -> &[AtomicU128] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts(self.base.as_ptr().cast(), self.words().len() / 2) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            // SAFETY: the mapping is ours, and every borrow of it has ended.
            let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.len) };
        }
    }
}
