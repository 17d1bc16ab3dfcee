//! Keeping the copies of on-demand regions apart from the calls that could take their pages.
//!
//! An implicit region overlaps every call, so the region's own gate will not do. A call that knows its
//! pages only passes one gate, and leaves their range for later copies to see. So however long it
//! takes, it holds up no copy of other pages.

use super::gate::{Copying, Gate};
use super::registry::{self, Class};
use crate::host::tuning::GATE_WAIT;
use crate::host::{address_space, thread};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

const PLACES: usize = 64;
/// In place of an end: the call is on a file, and the start is its inode. It may be mapped meanwhile.
const FILE: usize = usize::MAX;

static GATE: Gate = Gate::new();
/// The starts and ends of calls in progress. An end of 0 marks a free place. They are filled in at the gate.
static RANGES: [[AtomicUsize; 2]; PLACES] = [const { [const { AtomicUsize::new(0) }; 2] }; _];
static ENDED: AtomicU64 = AtomicU64::new(0);

/// A call in progress, by its place in `RANGES`. It must be given to [`Unmapping::end`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Unmapping {
    place: usize,
}

impl Unmapping {
    /// It concerns no on-demand region.
    pub(super) const UNWATCHED: Self = Self { place: usize::MAX };
    /// It has no place, and keeps all copies out.
    const AT_GATE: Self = Self { place: PLACES };

    pub(super) fn of(pages: &Range<usize>) -> Self {
        if !registry::may_overlap(&[Class::OnDemand], pages) {
            return Self::UNWATCHED;
        }
        Self::with_place(pages.start, pages.end)
    }

    /// For a call that cuts a file short, if `inode` says so. That is asked only if there is a region.
    pub fn of_file(inode: impl FnOnce() -> Option<u64>) -> Self {
        let inode = registry::has(Class::OnDemand).then(inode).flatten();
        inode.map_or(Self::UNWATCHED, |inode| Self::with_place(inode as usize, FILE))
    }

    fn with_place(start: usize, end: usize) -> Self {
        let call = Self::stop_copies();
        let take = |range: &[AtomicUsize; 2]| range[1].compare_exchange(0, end, SeqCst, SeqCst);
        let Some(place) = RANGES.iter().position(|range| take(range).is_ok()) else { return call };
        RANGES[place][0].store(start, SeqCst);
        GATE.end_call();
        Self { place }
    }

    /// For a `free`, which may trim any heap of its arena.
    pub(super) fn anywhere() -> Self {
        if registry::has(Class::OnDemand) { Self::stop_copies() } else { Self::UNWATCHED }
    }

    fn stop_copies() -> Self {
        GATE.let_copies_go_first();
        GATE.begin_call();
        Self::AT_GATE
    }

    pub fn end(self) {
        if self != Self::UNWATCHED {
            ENDED.fetch_add(1, SeqCst);
            match RANGES.get(self.place) {
                Some([_, end]) => end.store(0, SeqCst),
                None => GATE.end_call(),
            }
        }
    }
}

/// While this stays the same, what has been found out about the mappings still holds.
pub(super) fn calls_ended() -> u64 {
    ENDED.load(SeqCst)
}

/// Holds off the calls on `bytes`. `None` if one does not end.
pub(super) fn begin_copy(bytes: &Range<usize>) -> Option<Copying<'static>> {
    let overlaps = |[start, end]: &[AtomicUsize; 2]| match end.load(SeqCst) {
        FILE => may_map(bytes, start.load(SeqCst) as u64),
        end => bytes.start < end && start.load(SeqCst) < bytes.end,
    };
    let mut copying = None;
    // It waits outside the gate, since one call may have to pass that twice, as `mremap` does.
    thread::wait_until(GATE_WAIT, || {
        let Some(entered) = GATE.begin_copy() else { return true };
        copying = Some(entered).filter(|_| !RANGES.iter().any(overlaps));
        copying.is_some()
    });
    copying
}

#[cold]
fn may_map(bytes: &Range<usize>, inode: u64) -> bool {
    let mut is_found = false;
    address_space::for_each_area(bytes, |area| is_found |= area.inode == inode).is_err() || is_found
}

/// In a forked child.
pub(super) fn forget_calls() {
    GATE.reset();
    RANGES.iter().for_each(|[_, end]| end.store(0, SeqCst));
}
