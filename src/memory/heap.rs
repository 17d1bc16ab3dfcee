//! The calls of glibc's allocator, which unmaps and drops pages without passing through a hook.
//! Other allocators do pass through them.
//!
//! A block with a mapping of its own goes when it is freed. Any other leaves its pages in a heap,
//! and a registration there stays good, as the caches of UCX and MPI expect. But any later `free`
//! in that heap may trim them off its top. So from then on each of those keeps the registration's
//! copies out, and looks afterwards at where the heap ends. Every `free` keeps out those of
//! on-demand regions.

use super::mappings::{Change, Effect};
use super::pages::{Call, Loss, Pages};
use super::registry::{self, Class, Registry};
use super::unmapping::Unmapping;
use crate::host::address_space::{self, page_size, pages_of};
use crate::host::fork;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const FREED: [Class; 2] = [Class::FreedInMainHeap, Class::FreedInThreadHeap];
/// The size and alignment of a heap for threads.
const THREAD_HEAP: usize = 64 << 20;

/// The end of the highest page of the main heap that is freed, registered and still there.
static MAIN_TOP: AtomicUsize = AtomicUsize::new(0);
/// That page in each of the other heaps, up to the first zero, perhaps with `IS_FIRST_HEAP`. Both
/// change under the registry's lock.
static THREAD_TOPS: [AtomicUsize; 4096] = [const { AtomicUsize::new(0) }; 4096];

/// The heap is its arena's first, which is never unmapped. So its header can always be read.
const IS_FIRST_HEAP: usize = 1;

/// How glibc's `heap_info` starts.
#[repr(C)]
struct HeapHeader {
    arena: usize,
    previous: usize,
    size: usize,
}

/// What the two words before a block say about it.
#[derive(Clone, Debug)]
pub struct Block {
    bytes: Range<usize>,
    home: Home,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Home {
    OwnMapping { start: usize },
    Heap(Class),
}

impl Block {
    /// # Safety
    /// Glibc's allocator has returned `address`, which has not been freed.
    #[inline]
    pub unsafe fn at(address: *const u8) -> Self {
        const HEADER: usize = 2 * size_of::<usize>();
        const FLAGS: usize = 7;
        const IS_MMAPPED: usize = 2;
        const NON_MAIN_ARENA: usize = 4;
        // SAFETY: the caller's promise. Other threads change the lowest flag.
        let word = |back: usize| unsafe { address.cast::<usize>().sub(back).read_volatile() };
        let (start, size) = (address.addr(), word(1));
        let end = (start - HEADER).saturating_add(size & !FLAGS);
        if size & IS_MMAPPED != 0 {
            let home = Home::OwnMapping { start: (start - HEADER).saturating_sub(word(2)) };
            return Self { bytes: start..end, home };
        }
        let is_main = size & NON_MAIN_ARENA == 0 && start < program_break();
        let class = if is_main { Class::FreedInMainHeap } else { Class::FreedInThreadHeap };
        // It has the use of the next block's first word.
        Self { bytes: start..end.saturating_add(size_of::<usize>()), home: Home::Heap(class) }
    }

    /// If the block can be freed unwatched: the addresses in which any block can, and the version
    /// of the registry for which that holds.
    #[inline]
    pub fn unwatched_range(&self) -> Option<(Range<usize>, u64)> {
        registry::peek(|[in_use, freed @ ..]| {
            let is_watched = |class| registry::has(class) || registry::has(Class::OnDemand);
            if matches!(self.home, Home::Heap(class) if is_watched(class)) {
                return None;
            }
            let gap = in_use.gap_around(&self.bytes)?;
            let is_any_freed = freed.iter().any(|tree| tree.root().is_some());
            match self.home {
                _ if !is_any_freed => Some(gap),
                Home::Heap(_) => Some(0..0),
                Home::OwnMapping { .. } => None,
            }
        })
    }

    /// Lets `act` free or resize the block. It gives the block if that is still in its place.
    pub fn release(&self, call: Call, act: impl FnOnce() -> Option<Self>) {
        match self.home {
            Home::OwnMapping { start } => {
                let change = Change::begin(start..self.bytes.end, true);
                let kept = act().map_or(0, |block| block.bytes.end.saturating_sub(start));
                change.end(Effect::Unmapped { kept }, call);
            }
            Home::Heap(class) => without_copies(&[class], || {
                if registry::peek(|[in_use, ..]| in_use.gap_around(&self.bytes)).is_none() {
                    self.reclassify_registrations(class, call);
                }
                act();
                look_for_trim(class, call);
            }),
        }
    }

    /// False too if glibc is tuned to make heaps of another size.
    fn is_in_first_heap(&self) -> bool {
        let heap = thread_heap_of(self.bytes.start).start;
        address_space::populate(&(heap..heap + 1), false).is_ok() && {
            // SAFETY: the kernel has just found the page readable.
            let HeapHeader { arena, previous, size } = unsafe { header_of(heap) };
            previous == 0
                && arena.wrapping_sub(heap) < page_size()
                && self.bytes.start - heap < size
        }
    }

    fn reclassify_registrations(&self, class: Class, call: Call) {
        let registry = Registry::lock();
        while let Some(range) = registry.reclassify_one(&self.bytes, class) {
            // So that only a page that has been dropped is empty.
            let _ = address_space::populate(&range, false);
            let end = pages_of(&range).end;
            if class == Class::FreedInMainHeap {
                MAIN_TOP.fetch_max(end.min(main_heap_end()), Relaxed);
            } else {
                let heap = thread_heap_of(self.bytes.start);
                let flag = if heap.contains(&(end - 1)) && self.is_in_first_heap() {
                    IS_FIRST_HEAP
                } else {
                    0
                };
                raise_thread_top(&registry, (end - page_size()) | flag, call);
            }
        }
    }
}

/// Lets `act` call `malloc_trim`, which drops free pages anywhere in any heap.
pub fn trim(act: impl FnOnce()) {
    without_copies(&FREED, || {
        act();
        if FREED.into_iter().any(registry::has) && !fork::is_early_in_child() {
            let (loss, registry) = (Call::MallocTrim.here(), Registry::lock());
            for class in FREED {
                lose_empty_pages(&registry, class, &(0..usize::MAX), loss);
            }
        }
    });
}

/// Before a copy. Glibc also trims where no hook sees it, as when a thread exits.
#[cold]
pub(super) fn look_for_unseen_trim(class: Class, pages: &Pages, range: &Range<usize>) {
    let lose = |part| pages.lose(&part, Call::Free.unseen());
    let Range { start, end } = pages_of(range);
    if class == Class::FreedInMainHeap {
        if main_heap_end() < end {
            lose(main_heap_end()..end);
        }
        return;
    }
    let (last, mut is_trimmed) = (end.saturating_sub(page_size()).max(start), false);
    address_space::for_each_empty_page(last..end, |_| is_trimmed = true);
    if is_trimmed {
        address_space::for_each_empty_page(start..end, |page| lose(page..page + 1));
    }
}

/// The highest address of the main heap, rounded up to a page.
#[inline]
fn main_heap_end() -> usize {
    pages_of(&(0..program_break())).end
}

#[inline]
fn program_break() -> usize {
    unsafe extern "C" {
        static __curbrk: usize;
    }
    // SAFETY: it is a word that glibc stores whole.
    unsafe { (&raw const __curbrk).read_volatile() }
}

fn without_copies(classes: &[Class], act: impl FnOnce()) {
    let gates = || classes.iter().filter_map(|class| class.gate());
    for gate in gates() {
        gate.let_copies_go_first();
        gate.begin_call();
    }
    let unmapping = Unmapping::anywhere();
    act();
    unmapping.end();
    gates().for_each(|gate| gate.end_call());
}

fn look_for_trim(class: Class, call: Call) {
    if class == Class::FreedInMainHeap {
        let end = main_heap_end();
        if end < MAIN_TOP.load(Relaxed) {
            let (loss, registry) = (call.here(), Registry::lock());
            let trimmed = end..MAIN_TOP.load(Relaxed);
            registry.for_each(&[class], &trimmed, |_, pages| pages.lose(&trimmed, loss));
            MAIN_TOP.fetch_min(end, Relaxed);
        }
        return;
    }
    // The list closes up towards its start, so this order misses no entry.
    for top in thread_tops().iter().rev().map(|top| top.load(Relaxed)) {
        if top != 0 && !is_still_there(top) {
            let (loss, registry, heap) = (call.here(), Registry::lock(), thread_heap_of(top));
            lose_empty_pages(&registry, class, &heap, loss);
            let mut highest = None;
            registry.for_each(&[class], &heap, |_, pages| {
                highest = highest.max(pages.last_kept(&heap))
            });
            set_thread_top(&heap, highest.map(|page| page | top & IS_FIRST_HEAP));
        }
    }
}

/// `top` is an entry of `THREAD_TOPS`.
fn is_still_there(top: usize) -> bool {
    if top & IS_FIRST_HEAP == 0 {
        return address_space::is_resident(top);
    }
    let heap = thread_heap_of(top).start;
    // SAFETY: a first heap stays mapped.
    top - heap < unsafe { header_of(heap) }.size
}

/// # Safety
/// The page at `heap` is readable.
unsafe fn header_of(heap: usize) -> HeapHeader {
    // SAFETY: the caller's promise. Glibc stores each word whole.
    unsafe { (heap as *const HeapHeader).read_volatile() }
}

fn lose_empty_pages(registry: &Registry, class: Class, within: &Range<usize>, loss: Loss) {
    registry.for_each(&[class], within, |node, pages| {
        address_space::for_each_empty_page(pages_of(&node.range()), |page| {
            pages.lose(&(page..page + 1), loss)
        });
    });
}

fn thread_heap_of(address: usize) -> Range<usize> {
    let start = address - address % THREAD_HEAP;
    start..start + THREAD_HEAP
}

fn thread_tops() -> &'static [AtomicUsize] {
    &THREAD_TOPS[..THREAD_TOPS.iter().take_while(|top| top.load(Relaxed) != 0).count()]
}

fn raise_thread_top(registry: &Registry, page: usize, call: Call) {
    let (heap, tops) = (thread_heap_of(page), thread_tops());
    let place = tops.iter().find(|top| heap.contains(&top.load(Relaxed)));
    match place.or(THREAD_TOPS.get(tops.len())) {
        Some(top) => _ = top.fetch_max(page, Relaxed),
        None => registry.for_each(&[Class::FreedInThreadHeap], &heap, |_, pages| {
            pages.lose(&heap, call.unseen())
        }),
    }
}

fn set_thread_top(heap: &Range<usize>, page: Option<usize>) {
    let tops = thread_tops();
    let Some(top) = tops.iter().find(|top| heap.contains(&top.load(Relaxed))) else { return };
    let last = &tops[tops.len() - 1];
    top.store(page.unwrap_or(last.load(Relaxed)), Relaxed);
    if page.is_none() {
        last.store(0, Relaxed);
    }
}
