//! A way into a region that needs no lock and no look-up, for as long as nothing happens to it.

use super::gate::Copying;
use super::registry::Entry;
use super::{Dest, Source};

/// It keeps nothing alive. Whatever recalls the region's loans also ends it.
#[derive(Clone, Copy)]
pub(super) struct Shortcut {
    entry: &'static Entry,
    /// What the entry's guard held when all the pages were there.
    guard: u64,
    start: usize,
    len: u64,
}

impl Shortcut {
    /// # Safety
    /// The caller is inside the entry's gate. Until its guard changes, the range stays as accessible as
    /// its users need.
    pub(super) unsafe fn new(entry: &'static Entry, start: usize, len: usize) -> Self {
        Self { entry, guard: entry.guard.value(), start, len: len as u64 }
    }

    /// The address of `len` bytes at `offset`, which may be copied while the second part lasts.
    #[inline(always)]
    fn enter(&self, offset: u64, len: usize) -> Option<(usize, Copying<'static>)> {
        if self.len.checked_sub(offset)? < len as u64 {
            return None;
        }
        let copying = self.entry.gate.try_copy()?;
        if self.entry.guard.value() == self.guard {
            Some((self.start + offset as usize, copying))
        } else {
            None
        }
    }
}

/// Returns false from its copies if they have to go the long way.
#[derive(Clone, Copy)]
pub struct ReadShortcut(pub(super) Shortcut);

#[derive(Clone, Copy)]
pub struct WriteShortcut(pub(super) Shortcut);

impl ReadShortcut {
    #[inline(always)]
    pub fn read(&self, offset: u64, dest: &mut [u8]) -> bool {
        let Some((at, _copying)) = self.0.enter(offset, dest.len()) else { return false };
        // SAFETY: `enter` has checked the range and the guard, and we are inside the gate.
        unsafe { Source::from_raw(at as _, dest.len()) }.copy_to(dest);
        true
    }
}

impl WriteShortcut {
    /// Checks `len` bytes, and stores `data` at their start. See [`Dest::deliver`].
    #[inline(always)]
    pub fn deliver(&self, offset: u64, len: usize, data: Source<'_>) -> bool {
        if data.len() > len {
            return false;
        }
        let Some((at, _copying)) = self.0.enter(offset, len) else { return false };
        // SAFETY: `enter` has checked the range and the guard, and we are inside the gate.
        unsafe { Dest::from_raw(at as _, data.len()) }.deliver(data);
        true
    }
}
