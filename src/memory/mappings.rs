//! The program's calls that change its mappings, and which registered pages they take.

use super::pages::{Call, Pages};
use super::registry::{self, Class, Registry};
use super::unmapping::Unmapping;
use crate::host::address_space::{self, pages_of};
use std::ops::Range;

/// A call that is being made on some pages. It must be given to [`Change::end`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Change {
    start: usize,
    end: usize,
    /// The registry's time when it began, or 0 if it concerns no pinned region. One that is made
    /// meanwhile is of the new pages.
    began: u64,
    stops_copies: bool,
    unmapping: Unmapping,
}

/// What a call has done.
#[derive(Clone, Copy, Debug)]
pub enum Effect {
    /// It has failed, and changed nothing.
    Nothing,
    /// The pages have gone, but for those that hold the first `kept` bytes.
    Unmapped {
        kept: usize,
    },
    /// Private pages have lost their content. Shared ones are still the same pages.
    Dropped,
    Protected {
        may_read: bool,
        may_write: bool,
    },
    /// It may have unmapped some of the pages.
    Holes,
    /// It has failed, perhaps halfway.
    Unknown,
}

impl Change {
    /// With `stops_copies`, the device keeps off the pages until the end.
    pub fn begin(range: Range<usize>, stops_copies: bool) -> Self {
        let range = if range.is_empty() { 0..0 } else { pages_of(&range) };
        let unmapping = if stops_copies { Unmapping::of(&range) } else { Unmapping::UNWATCHED };
        let mut change =
            Self { start: range.start, end: range.end, began: 0, stops_copies, unmapping };
        if registry::may_overlap(&Class::PINNED, &range) {
            let registry = Registry::lock();
            change.began = registry.now();
            if stops_copies {
                registry.for_each(&Class::PINNED, &range, |node, _| node.value.begin_call());
            }
        }
        change
    }

    pub fn concerns_a_region(&self) -> bool {
        self.began != 0 || self.unmapping != Unmapping::UNWATCHED
    }

    pub fn end(self, effect: Effect, call: Call) {
        self.unmapping.end();
        if self.began == 0 {
            return;
        }
        let loss = match effect {
            Effect::Nothing | Effect::Protected { .. } => call.unseen(),
            _ => call.here(),
        };
        let (registry, range) = (Registry::lock(), self.start..self.end);
        let lose =
            |part: Range<usize>| self.mark(&registry, &part, |pages| pages.lose(&part, loss));
        let protect = |part: Range<usize>, rights| {
            self.mark(&registry, &part, |pages| pages.protect(&part, rights, call));
        };
        match effect {
            Effect::Nothing => {}
            Effect::Unmapped { kept } => {
                lose(pages_of(&(0..range.start.saturating_add(kept))).end..range.end);
            }
            Effect::Protected { may_read, may_write } => {
                protect(range.clone(), (may_read, may_write))
            }
            Effect::Dropped | Effect::Holes | Effect::Unknown => {
                let mut kept_to = range.start;
                let has_map = address_space::for_each_area(&range, |area| {
                    if area.is_shared || !matches!(effect, Effect::Dropped) {
                        lose(std::mem::replace(&mut kept_to, area.range.end)..area.range.start);
                    }
                    if matches!(effect, Effect::Unknown) {
                        protect(area.range, (area.is_readable, area.is_writable));
                    }
                });
                if has_map.is_ok() || matches!(effect, Effect::Dropped) {
                    lose(kept_to..range.end);
                }
            }
        }
        if self.stops_copies {
            registry.for_each(&Class::PINNED, &range, |node, _| {
                if node.serial() < self.began {
                    node.value.gate.end_call();
                }
            });
        }
    }

    fn mark(&self, registry: &Registry, part: &Range<usize>, mark: impl Fn(&Pages)) {
        registry.for_each(&Class::PINNED, part, |node, pages| {
            if node.serial() < self.began && !part.is_empty() {
                mark(pages);
                node.value.guard.recall();
            }
        });
    }
}

/// How far the System V segment that is attached at `start` reaches, if it may have been registered.
pub fn attached_length(start: usize) -> usize {
    let (above, mut end) = (start..usize::MAX, start);
    if registry::may_overlap(&Class::PINNED, &above) || registry::has(Class::OnDemand) {
        // Parts of it may have been unmapped, or given other rights. The kernel knows the rest by
        // their offsets.
        let _ = address_space::for_each_area(&above, |area| {
            if area.is_shared && area.offset == (area.range.start - start) as u64 {
                end = area.range.end;
            }
        });
    }
    end - start
}
