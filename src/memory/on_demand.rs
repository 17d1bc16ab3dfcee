//! On-demand paging: regions that have whatever the program has mapped at the time of an access.
//!
//! Nothing is kept for a page. Each access asks the kernel to fault its pages in, and holds off the
//! calls that could take them away again.
//!
//! The kernel does not make the copy, though it would then report every hole itself: it may store a
//! word byte by byte, so that a program sees half a flag, and it has no atomics.

use super::gate::Copying;
use super::{Unreachable, unmapping};
use crate::host::address_space::{is_mapped, page_size, populate};
use crate::host::counters::{Counter, PROCESS};
use std::io::ErrorKind;
use std::ops::Range;

/// A request's first part looks for holes so far ahead, so that what a refused one stores does not
/// depend on the size of its packets. To look further would not be a bounded step.
const LOOK_AHEAD: usize = 1 << 20;

/// The first page that cannot be read or, for a write, written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hole {
    pub page: usize,
    pub is_write: bool,
}

impl std::fmt::Display for Hole {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let access = if self.is_write { "written" } else { "read" };
        write!(f, "nothing that can be {access} is mapped at {:#x}", self.page)
    }
}

/// Before a `part` of a `whole` request is copied.
pub(super) fn begin_copy(
    whole: &Range<usize>,
    part: Range<usize>,
    write: bool,
) -> Result<Option<Copying<'static>>, Unreachable> {
    let ahead = if part.start == whole.start { whole.len().min(LOOK_AHEAD) } else { 0 };
    let calls = unmapping::calls_ended();
    // No call is held off yet: a fault can be slow, or be served by a thread that makes one.
    fault_in(part.start..part.end.max(part.start + ahead), write).map_err(Unreachable::Hole)?;
    if part.is_empty() {
        return Ok(None);
    }
    let copying = unmapping::begin_copy(&part).ok_or(Unreachable::Changing)?;
    if unmapping::calls_ended() != calls {
        fault_in(part, write).map_err(Unreachable::Hole)?;
    }
    Ok(Some(copying))
}

/// It allocates nothing.
pub(super) fn fault_in(range: Range<usize>, is_write: bool) -> Result<(), Hole> {
    let is_present = |end| match populate(&(range.start..end), is_write) {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            is_mapped(&(range.start..end), is_write) == Some(true)
        }
        outcome => outcome.is_ok(),
    };
    if range.is_empty() {
        return Ok(());
    }
    PROCESS.increment(Counter::OnDemandAccesses);
    if is_present(range.end) {
        return Ok(());
    }
    let (mut present, mut absent) = (range.start, range.end);
    while absent - present > 1 {
        let middle = present.midpoint(absent);
        *if is_present(middle) { &mut present } else { &mut absent } = middle;
    }
    Err(Hole { page: present - present % page_size(), is_write })
}

/// Memory for simulations, in which a page can be taken away. It must outlive the use of its region.
#[cfg(any(test, fuzzing))]
pub struct Paged(crate::host::mapping::Mapping);

#[cfg(any(test, fuzzing))]
impl Paged {
    pub fn new(len: usize) -> (Self, super::Region) {
        let memory = crate::host::mapping::Mapping::private(len).unwrap();
        // SAFETY: only `set_hole` changes the mapping, and no simulated thread stops inside a copy.
        let region = unsafe { super::Region::on_demand(memory.words().as_ptr().addr(), len) };
        (Self(memory), region.and_then(|it| it.to_writable()).unwrap())
    }

    /// For the page that has `offset`.
    pub fn set_hole(&self, offset: usize, is_hole: bool) {
        let page = self.0.words()[offset / page_size() * page_size() / 8].as_ptr();
        let rights = if is_hole { libc::PROT_NONE } else { libc::PROT_READ | libc::PROT_WRITE };
        // SAFETY: the page is ours, and nothing but the region reaches it.
        assert_eq!(unsafe { libc::mprotect(page.cast(), page_size(), rights) }, 0);
    }
}
