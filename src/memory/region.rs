//! Ranges of memory that were found accessible when they were registered, and the way into them.

use super::gate::{Copying, Gate};
use super::pages::LostPage;
use super::registry::{Class, Registration};
use super::shortcut::{ReadShortcut, Shortcut, WriteShortcut};
use super::{Dest, Guard, Loan, Source, heap, stack};
use crate::host::address_space::{self, populate};
use crate::host::{Result, ensure};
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
    backing: Backing,
}

#[derive(Clone, Debug)]
enum Backing {
    Application(Arc<Registration>),
    /// Keeps it alive.
    Own {
        _words: Arc<[AtomicU64]>,
        guard: Arc<Guard>,
    },
}

/// Why a part of a region cannot be read or written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreachable {
    /// It is outside the region, or the region is not for writing.
    Outside,
    Lost(LostPage),
    /// A call of the program's that may give its pages up does not end.
    Changing,
}

impl Region {
    /// Checks that the application's memory is mapped with the needed rights; EFAULT if not.
    ///
    /// # Safety
    /// While this region or a part of it is in use, the application gives the range up only through
    /// calls that the hooks see.
    pub unsafe fn of_application(start: usize, len: usize, writable: bool) -> Result<Self> {
        ensure!(
            start.checked_add(len).is_some(),
            EINVAL,
            "{len} bytes from {start:#x} wrap around"
        );
        check(start, len, writable)?;
        let backing = Backing::Application(Arc::new(Registration::new(start..start + len)?));
        stack::watch_this_thread();
        Ok(Self { start, len, writable, backing })
    }

    /// Memory of the application's that it never gives up.
    pub fn of_static(words: &'static [AtomicU64]) -> Result<Self> {
        // SAFETY: it stays mapped, and atomics may be written.
        unsafe { Self::of_application(words.as_ptr() as usize, size_of_val(words), true) }
    }

    /// Zeroed memory of our own.
    pub fn allocate(len: usize) -> Self {
        let _words: Arc<[AtomicU64]> = (0..len.div_ceil(8)).map(|_| AtomicU64::new(0)).collect();
        Self {
            start: _words.as_ptr() as usize,
            len,
            writable: true,
            backing: Backing::Own { _words, guard: Arc::new(Guard::unique()) },
        }
    }

    /// The same range, checked for writing.
    pub fn to_writable(&self) -> Result<Self> {
        if !self.writable {
            check(self.start, self.len, true)?;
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

    /// Shows `len` bytes to `read`. If they are the application's, it must not allocate or free.
    #[inline(always)]
    pub fn read<T>(
        &self,
        offset: u64,
        len: u64,
        read: impl FnOnce(Source<'_>) -> T,
    ) -> Result<T, Unreachable> {
        let start = self.locate(offset, len).ok_or(Unreachable::Outside)?;
        let _copying = self.begin_copy(start..start + len as usize, false)?;
        // SAFETY: `locate` keeps the span inside the region, which is readable, and `begin_copy`
        // keeps it so.
        Ok(read(unsafe { Source::from_raw(start as *const u8, len as usize) }))
    }

    /// Shows `len` bytes to `write`, on the same terms.
    #[inline(always)]
    pub fn write<T>(
        &self,
        offset: u64,
        len: u64,
        write: impl FnOnce(Dest<'_>) -> T,
    ) -> Result<T, Unreachable> {
        let start =
            self.locate(offset, len).filter(|_| self.writable).ok_or(Unreachable::Outside)?;
        let _copying = self.begin_copy(start..start + len as usize, true)?;
        // SAFETY: `locate` keeps the span inside the region, which was checked for writing, and
        // `begin_copy` keeps it so.
        Ok(write(unsafe { Dest::from_raw(start as *mut u8, len as usize) }))
    }

    /// Lets another process pull `len` bytes, for as long as `guard` and the region's own stand.
    /// `None` if they cannot be read, or are in a heap, where any `free` might take them.
    pub fn lend(&self, offset: u64, len: u64, guard: &Guard) -> Option<Loan> {
        let start = self.locate(offset, len)?;
        let bytes = start..start + len as usize;
        let _copying = self.begin_copy(bytes.clone(), false).ok()?;
        let is_freed =
            matches!(&self.backing, Backing::Application(it) if it.entry().class() != Class::InUse);
        (!is_freed).then(|| Loan::new(bytes, [self.guard().stamp(), guard.stamp()]))
    }

    /// `None` unless all of it is the application's, and nothing has happened to it.
    pub fn read_shortcut(&self) -> Option<ReadShortcut> {
        self.shortcut().map(ReadShortcut)
    }

    pub fn write_shortcut(&self) -> Option<WriteShortcut> {
        self.shortcut().filter(|_| self.writable).map(WriteShortcut)
    }

    fn shortcut(&self) -> Option<Shortcut> {
        let Backing::Application(registration) = &self.backing else { return None };
        let (entry, _copying) = (registration.entry(), registration.entry().gate.try_copy()?);
        // SAFETY: we are inside the gate, and keep it only if the pages are as they were registered.
        // Any change to them, and the registration's end, changes the guard.
        let shortcut = unsafe { Shortcut::new(entry, self.start, self.len) };
        (entry.class() == Class::InUse && registration.pages().is_unchanged_from(self.start))
            .then_some(shortcut)
    }

    /// Ends the loans and shortcuts of all its parts, and of the region that it is a part of.
    pub fn recall(&self) {
        match &self.backing {
            Backing::Application(registration) => registration.entry().recall(),
            Backing::Own { guard, .. } => guard.recall(),
        }
    }

    fn guard(&self) -> &Guard {
        match &self.backing {
            Backing::Application(registration) => &registration.entry().guard,
            Backing::Own { guard, .. } => guard,
        }
    }

    /// Checks that the program still has the pages, and holds off the calls that could change that.
    #[inline(always)]
    fn begin_copy(
        &self,
        range: Range<usize>,
        write: bool,
    ) -> Result<[Option<Copying<'_>>; 2], Unreachable> {
        let Backing::Application(registration) = &self.backing else { return Ok([None, None]) };
        let entry = registration.entry();
        let copying = entry.gate.begin_copy().ok_or(Unreachable::Changing)?;
        if entry.class() == Class::InUse && registration.pages().is_unchanged_from(range.start) {
            return Ok([None, Some(copying)]);
        }
        check_pages(registration, copying, range, write)
    }
}

#[cold]
fn check_pages<'a>(
    registration: &'a Registration,
    copying: Copying<'a>,
    range: Range<usize>,
    write: bool,
) -> Result<[Option<Copying<'a>>; 2], Unreachable> {
    let (entry, mut copying) = (registration.entry(), [None, Some(copying)]);
    if let Some(heap) = entry.class().gate() {
        // A heap's gate comes before a registration's.
        drop(copying);
        let enter = |gate: &'a Gate| gate.begin_copy().ok_or(Unreachable::Changing);
        copying = [Some(enter(heap)?), Some(enter(&entry.gate)?)];
        heap::look_for_unseen_trim(entry.class(), registration.pages(), &range);
    }
    registration.pages().check(&range, write).map_err(Unreachable::Lost)?;
    Ok(copying)
}

fn check(start: usize, len: usize, write: bool) -> Result<()> {
    let accessible = len == 0 || is_accessible(&(start..start + len), write);
    let rights = if write { "writable" } else { "readable" };
    ensure!(accessible, EFAULT, "the {len} bytes at {start:#x} are not all mapped and {rights}");
    Ok(())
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

/// Returns `None` without `/proc`.
fn is_mapped(range: &Range<usize>, write: bool) -> Option<bool> {
    let mut covered = range.start;
    address_space::for_each_area(range, |area| {
        if area.range.start == covered && area.is_readable && (area.is_writable || !write) {
            covered = area.range.end;
        }
    })
    .ok()?;
    Some(covered == range.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_outside_a_region_can_be_reached() {
        let region = Region::allocate(100);
        assert!(region.write(0, 100, |_| ()).is_ok() && region.read(100, 0, |_| ()).is_ok());
        assert!(region.write(1, 100, |_| ()).is_err() && region.read(u64::MAX, 2, |_| ()).is_err());
        assert!(region.part(10, 10).unwrap().read(5, 6, |_| ()).is_err());
    }

    #[test]
    fn device_memory_that_takes_the_place_of_older_does_not_revive_its_loans() {
        let [old, new] = [(); 2].map(|()| Region::allocate(100).guard().stamp());
        assert_ne!(old.value, new.value);
    }

    #[test]
    fn unmapped_and_read_only_memory_is_refused() {
        static CONSTANT: [u8; 64] = [1; 64];
        let constant = CONSTANT.as_ptr() as usize;
        // SAFETY: a static stays mapped, and the other regions are refused.
        unsafe {
            let readable = Region::of_application(constant, 64, false).unwrap();
            assert!(readable.write(0, 1, |_| ()).is_err());
            assert_eq!(readable.to_writable().unwrap_err().errno(), libc::EFAULT);
            assert_eq!(Region::of_application(8, 64, false).unwrap_err().errno(), libc::EFAULT);
            assert!(Region::of_application(8, 1 << 40, false).is_err());
        }
    }
}
