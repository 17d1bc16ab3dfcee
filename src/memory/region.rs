//! Ranges of memory that were found accessible when they were registered.

use super::{Dest, Source};
use crate::host::fd::syscall;
use crate::host::{Result, ensure, thread::NoCancel};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

/// Larger regions are checked against the memory map and left to fault in as they are used.
const POPULATE_UP_TO: usize = 64 << 20;

#[derive(Clone, Debug)]
pub struct Region {
    start: usize,
    len: usize,
    writable: bool,
    /// Keeps memory of our own alive.
    _backing: Option<Arc<[AtomicU64]>>,
}

impl Region {
    /// Checks that the application's memory is mapped with the needed rights; EFAULT if not.
    ///
    /// # Safety
    /// The application keeps the range mapped while this region or a part of it is in use.
    pub unsafe fn of_application(start: usize, len: usize, writable: bool) -> Result<Self> {
        ensure!(
            start.checked_add(len).is_some(),
            EINVAL,
            "{len} bytes from {start:#x} wrap around"
        );
        let region = Self { start, len, writable: false, _backing: None };
        region.check(writable)?;
        Ok(Self { writable, ..region })
    }

    /// Zeroed memory of our own.
    pub fn allocate(len: usize) -> Self {
        let backing: Arc<[AtomicU64]> = (0..len.div_ceil(8)).map(|_| AtomicU64::new(0)).collect();
        Self { start: backing.as_ptr() as usize, len, writable: true, _backing: Some(backing) }
    }

    /// The same range, checked for writing.
    pub fn to_writable(&self) -> Result<Self> {
        if !self.writable {
            self.check(true)?;
        }
        Ok(Self { writable: true, ..self.clone() })
    }

    pub fn address(&self) -> u64 {
        self.start as u64
    }

    pub fn len(&self) -> u64 {
        self.len as u64
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    fn locate(&self, offset: u64, len: u64) -> Option<usize> {
        (offset.checked_add(len)? <= self.len()).then(|| self.start + offset as usize)
    }

    pub fn part(&self, offset: u64, len: u64) -> Option<Self> {
        Some(Self { start: self.locate(offset, len)?, len: len as usize, ..self.clone() })
    }

    #[inline]
    pub fn source(&self, offset: u64, len: u64) -> Option<Source<'_>> {
        let start = self.locate(offset, len)?;
        // SAFETY: `locate` keeps the span inside the region, which is readable.
        Some(unsafe { Source::from_raw(start as *const u8, len as usize) })
    }

    #[inline]
    pub fn dest(&self, offset: u64, len: u64) -> Option<Dest<'_>> {
        let start = self.locate(offset, len).filter(|_| self.writable)?;
        // SAFETY: `locate` keeps the span inside the region, which was checked for writing.
        Some(unsafe { Dest::from_raw(start as *mut u8, len as usize) })
    }

    fn check(&self, write: bool) -> Result<()> {
        let Self { start, len, .. } = *self;
        let accessible = len == 0 || is_accessible(&(start..start + len), write);
        let rights = if write { "writable" } else { "readable" };
        ensure!(
            accessible,
            EFAULT,
            "the {len} bytes at {start:#x} are not all mapped and {rights}"
        );
        Ok(())
    }
}

fn is_accessible(range: &Range<usize>, write: bool) -> bool {
    let is_small = range.len() <= POPULATE_UP_TO;
    let probed = if is_small { range.start } else { range.end - 1 }..range.end;
    match populate(&probed, write) {
        Ok(()) if is_small => true,
        // Mapped, but an access would raise SIGBUS, as past the end of a file.
        Err(error) if error.raw_os_error() == Some(libc::EFAULT) => false,
        _ => is_mapped(range, write).unwrap_or_else(|| populate(range, write).is_ok()),
    }
}

/// Faults the pages in, as pinning would. Fails on missing rights, and before Linux 5.14.
fn populate(range: &Range<usize>, write: bool) -> std::io::Result<()> {
    let advice = if write { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: this advice changes no byte and no mapping.
    unsafe {
        let start = range.start & !(libc::sysconf(libc::_SC_PAGESIZE) as usize - 1);
        syscall!(SYS_madvise, start, range.end - start, advice).map(drop)
    }
}

/// Returns `None` without `/proc`.
fn is_mapped(range: &Range<usize>, write: bool) -> Option<bool> {
    let _guard = NoCancel::begin();
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let mut covered = range.start;
    for line in String::from_utf8_lossy(&maps).lines() {
        let (bounds, rights) = line.split_once(' ')?;
        let (from, to) = bounds.split_once('-')?;
        let mapping = usize::from_str_radix(from, 16).ok()?..usize::from_str_radix(to, 16).ok()?;
        if mapping.contains(&covered) && rights.starts_with(if write { "rw" } else { "r" }) {
            covered = mapping.end;
        }
    }
    Some(covered >= range.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_outside_a_region_can_be_reached() {
        let region = Region::allocate(100);
        assert!(region.dest(0, 100).is_some() && region.source(100, 0).is_some());
        assert!(region.dest(1, 100).is_none() && region.source(u64::MAX, 2).is_none());
        assert!(region.part(10, 10).unwrap().source(5, 6).is_none());
    }

    #[test]
    fn unmapped_and_read_only_memory_is_refused() {
        static CONSTANT: [u8; 64] = [1; 64];
        let constant = CONSTANT.as_ptr() as usize;
        // SAFETY: a static stays mapped, and the other regions are refused.
        unsafe {
            let readable = Region::of_application(constant, 64, false).unwrap();
            assert!(readable.dest(0, 1).is_none());
            assert_eq!(readable.to_writable().unwrap_err().errno(), libc::EFAULT);
            assert_eq!(Region::of_application(8, 64, false).unwrap_err().errno(), libc::EFAULT);
            assert!(Region::of_application(8, 1 << 40, false).is_err());
        }
    }
}
