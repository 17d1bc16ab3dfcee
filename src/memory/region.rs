//! Ranges of registered memory, and the way into them.

use super::gate::{Copying, Gate};
use super::on_demand::{self, Hole};
use super::pages::LostPage;
use super::registry::{Class, Registration};
use super::shortcut::{ReadShortcut, Shortcut, WriteShortcut};
use super::{Dest, Guard, Loan, Source, heap, stack};
use crate::host::address_space::{is_mapped, populate};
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
    Hole(Hole),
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
        Self::register(start, len, writable, false)
    }

    /// Whatever the application has mapped there at the time of each access.
    ///
    /// # Safety
    /// As for `of_application`.
    pub unsafe fn on_demand(start: usize, len: usize) -> Result<Self> {
        Self::register(start, len, false, true)
    }

    fn register(start: usize, len: usize, writable: bool, is_on_demand: bool) -> Result<Self> {
        ensure!(
            start.checked_add(len).is_some(),
            EINVAL,
            "{len} bytes from {start:#x} wrap around"
        );
        if !is_on_demand {
            check(start, len, writable)?;
        }
        let registration = Registration::new(start..start + len, is_on_demand)?;
        stack::watch_this_thread();
        Ok(Self { start, len, writable, backing: Backing::Application(Arc::new(registration)) })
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

    /// The same range, on demand or with the pages that it has now.
    pub fn with_paging(self, is_on_demand: bool) -> Result<Self> {
        if is_on_demand == self.is_on_demand() {
            return Ok(self);
        }
        let is_applications = matches!(self.backing, Backing::Application(_));
        ensure!(is_applications, EINVAL, "device memory has no on-demand paging");
        Self::register(self.start, self.len, false, is_on_demand)
    }

    pub fn is_on_demand(&self) -> bool {
        self.class() == Class::OnDemand
    }

    fn class(&self) -> Class {
        match &self.backing {
            Backing::Application(registration) => registration.entry().class(),
            Backing::Own { .. } => Class::InUse,
        }
    }

    /// Faults in all the pages of an on-demand region.
    pub fn prefetch(&self, write: bool) -> Result<(), Hole> {
        on_demand::fault_in(self.start..self.start + self.len, write)
    }

    /// The same range, checked for writing.
    pub fn to_writable(&self) -> Result<Self> {
        if !self.writable && !self.is_on_demand() {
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
        self.read_part((offset, len), 0..len as usize, read)
    }

    /// Checks a request for `len` bytes, and shows a `part` of them, which must lie within.
    #[inline(always)]
    pub fn read_part<T>(
        &self,
        (offset, len): (u64, u64),
        part: Range<usize>,
        read: impl FnOnce(Source<'_>) -> T,
    ) -> Result<T, Unreachable> {
        let (whole, part) = self.locate_part((offset, len), part)?;
        let _copying = self.begin_copy(whole, part.clone(), false)?;
        // SAFETY: `locate_part` keeps the span inside the region. `begin_copy` has found it readable,
        // and keeps it so.
        Ok(read(unsafe { Source::from_raw(part.start as *const u8, part.end - part.start) }))
    }

    /// Shows `len` bytes to `write`, on the same terms.
    #[inline(always)]
    pub fn write<T>(
        &self,
        offset: u64,
        len: u64,
        write: impl FnOnce(Dest<'_>) -> T,
    ) -> Result<T, Unreachable> {
        self.write_part((offset, len), 0..len as usize, write)
    }

    #[inline(always)]
    pub fn write_part<T>(
        &self,
        (offset, len): (u64, u64),
        part: Range<usize>,
        write: impl FnOnce(Dest<'_>) -> T,
    ) -> Result<T, Unreachable> {
        let (whole, part) = self.locate_part((offset, len), part)?;
        if !self.writable {
            return Err(Unreachable::Outside);
        }
        let _copying = self.begin_copy(whole, part.clone(), true)?;
        // SAFETY: `locate_part` keeps the span inside the region. `begin_copy` has found it writable,
        // and keeps it so.
        Ok(write(unsafe { Dest::from_raw(part.start as *mut u8, part.end - part.start) }))
    }

    /// The addresses of a request, and of a part of it.
    #[inline(always)]
    fn locate_part(
        &self,
        (offset, len): (u64, u64),
        part: Range<usize>,
    ) -> Result<(Range<usize>, Range<usize>), Unreachable> {
        let start = self.locate(offset, len).ok_or(Unreachable::Outside)?;
        assert!(part.start <= part.end && part.end <= len as usize);
        Ok((start..start + len as usize, start + part.start..start + part.end))
    }

    /// Lets another process pull `len` bytes, for as long as `guard` and the region's own stand.
    /// `None` if they cannot be read, or are in a heap, where any `free` might take them.
    pub fn lend(&self, offset: u64, len: u64, guard: &Guard) -> Option<Loan> {
        let start = self.locate(offset, len)?;
        let bytes = start..start + len as usize;
        // The pull itself finds a hole in an on-demand region.
        let checked = if self.is_on_demand() { start..start } else { bytes.clone() };
        let _copying = self.begin_copy(checked, start..start, false).ok()?;
        let is_freed = !matches!(self.class(), Class::InUse | Class::OnDemand);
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
        part: Range<usize>,
        write: bool,
    ) -> Result<[Option<Copying<'_>>; 2], Unreachable> {
        let Backing::Application(registration) = &self.backing else { return Ok([None, None]) };
        let entry = registration.entry();
        let copying = entry.gate.begin_copy().ok_or(Unreachable::Changing)?;
        if entry.class() == Class::InUse && registration.pages().is_unchanged_from(range.start) {
            return Ok([None, Some(copying)]);
        }
        check_pages(registration, copying, (range, part), write)
    }
}

#[cold]
fn check_pages<'a>(
    registration: &'a Registration,
    copying: Copying<'a>,
    (range, part): (Range<usize>, Range<usize>),
    write: bool,
) -> Result<[Option<Copying<'a>>; 2], Unreachable> {
    let (entry, mut copying) = (registration.entry(), [None, Some(copying)]);
    if entry.class() == Class::OnDemand {
        drop(copying);
        return Ok([on_demand::begin_copy(&range, part, write)?, None]);
    }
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
