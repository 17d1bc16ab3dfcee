//! Every registration of the process, by address, for the hooks to find.

use super::gate::Gate;
use super::intervals::{self, Tree};
use super::loan::Guard;
use super::pages::Pages;
use super::unmapping;
use crate::host::fork::{self, Generation};
use crate::host::thread::{self, NoSignals};
use crate::host::tuning::SIGNALS_BLOCKED;
use crate::host::{Result, error};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU64, Ordering::*, fence};

/// Where a registration stands with `malloc`. See [`super::heap`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// No block that it overlaps has been freed.
    InUse,
    /// A block has, in the heap that ends at the program break.
    FreedInMainHeap,
    /// A block has, in a heap that glibc mapped for threads.
    FreedInThreadHeap,
    /// It has no pages of its own, and so may lie in any heap.
    OnDemand,
}

impl Class {
    pub const PINNED: [Self; 3] = [Self::InUse, Self::FreedInMainHeap, Self::FreedInThreadHeap];
    const COUNT: usize = Self::OnDemand as usize + 1;

    /// What every `free` in the class's heaps passes, since any may trim them.
    #[inline]
    pub fn gate(self) -> Option<&'static Gate> {
        (self as usize).checked_sub(1).and_then(|index| HEAP_GATES.get(index))
    }
}

#[derive(Default)]
pub struct Entry {
    pub gate: Gate,
    /// It never goes back, since a node outlives its registrations.
    pub guard: Guard,
    class: AtomicU8,
    /// Its [`Registration`]'s, while it is in a tree.
    pages: AtomicPtr<Pages>,
}

impl Entry {
    /// Keeps copies off its pages until the gate's `end_call`, those of other processes too.
    pub fn begin_call(&self) {
        self.gate.begin_call();
        self.guard.recall();
    }

    /// Ends its loans and shortcuts, and waits for this process's copies.
    pub fn recall(&self) {
        self.begin_call();
        self.gate.outwait_copies();
        self.gate.end_call();
    }

    /// It changes only during a call at the gate.
    #[inline]
    pub fn class(&self) -> Class {
        match self.class.load(Relaxed) {
            0 => Class::InUse,
            1 => Class::FreedInMainHeap,
            2 => Class::FreedInThreadHeap,
            _ => Class::OnDemand,
        }
    }
}

pub type Node = intervals::Node<Entry>;

/// Zero until the first registration, and odd while a tree is being changed. The hooks of `free`
/// and `realloc` read it.
#[unsafe(export_name = "standin_registry_version")]
static VERSION: AtomicU64 = AtomicU64::new(0);
static TREES: [Tree<Entry>; Class::COUNT] = [const { Tree::new() }; _];
static HEAP_GATES: [Gate; Class::PINNED.len() - 1] = [const { Gate::new() }; _];
static SPARE: Tree<Entry> = Tree::new();
static IS_LOCKED: AtomicBool = AtomicBool::new(false);

#[inline]
pub fn has(class: Class) -> bool {
    TREES[class as usize].root().is_some()
}

/// Reads the trees without the lock; gives the answer and the version for which it holds.
#[inline]
pub fn peek<T>(read: impl FnOnce(&[Tree<Entry>; Class::COUNT]) -> Option<T>) -> Option<(T, u64)> {
    let version = VERSION.load(Acquire); // pairs with the end of `change`
    let answer = read(&TREES).filter(|_| version.is_multiple_of(2))?;
    fence(Acquire); // pairs with the fence in `change`
    (VERSION.load(Relaxed) == version).then_some((answer, version))
}

/// False if no registration of these classes overlaps `range`.
#[inline]
pub fn may_overlap(classes: &[Class], range: &Range<usize>) -> bool {
    let is_clear = |tree: &Tree<Entry>| tree.gap_around(range).is_some();
    !range.is_empty()
        && !fork::is_early_in_child()
        && peek(|trees| classes.iter().all(|&it| is_clear(&trees[it as usize])).then_some(()))
            .is_none()
}

/// The lock. Its holder allocates nothing, and waits for nothing but copies.
pub struct Registry {
    _signals: NoSignals,
}

impl Registry {
    pub fn lock() -> Self {
        loop {
            let signals = NoSignals::begin();
            if thread::wait_until(SIGNALS_BLOCKED, || !IS_LOCKED.swap(true, Acquire)) {
                return Self { _signals: signals };
            }
        }
    }

    /// Higher than the serial of every registration so far, and lower than those to come.
    pub fn now(&self) -> u64 {
        VERSION.load(Relaxed) + 1
    }

    pub fn for_each(
        &self,
        classes: &[Class],
        range: &Range<usize>,
        mut visit: impl FnMut(&Node, &Pages),
    ) {
        for &class in classes {
            TREES[class as usize].for_each(range, &mut |node| {
                // SAFETY: a registration leaves its tree, under this lock, before its pages go.
                visit(node, unsafe { &*node.value.pages.load(Relaxed) });
            });
        }
    }

    /// Moves one registration that is in use and overlaps `range` to another class, once its
    /// copies in progress have ended. Returns its range.
    pub fn reclassify_one(&self, range: &Range<usize>, class: Class) -> Option<Range<usize>> {
        let node = TREES[Class::InUse as usize].find(range)?;
        node.value.begin_call();
        self.change(|| {
            TREES[Class::InUse as usize].remove(node);
            node.value.class.store(class as u8, Relaxed);
            TREES[class as usize].insert(node);
        });
        node.value.gate.end_call();
        Some(node.range())
    }

    fn change(&self, change: impl FnOnce()) {
        let version = VERSION.load(Relaxed);
        VERSION.store(version + 1, Relaxed);
        fence(Release);
        change();
        VERSION.store(version + 2, Release);
    }

    /// Nodes are never freed, and so stay out of the program's heap.
    fn take_node(&self) -> std::io::Result<&'static Node> {
        const BATCH: usize = 512;
        if SPARE.root().is_none() {
            let (len, rights) = (BATCH * size_of::<Node>(), ProtFlags::READ | ProtFlags::WRITE);
            // SAFETY: the mapping is new and is never unmapped, and zero is a valid node.
            let nodes = unsafe {
                let start = mmap_anonymous(std::ptr::null_mut(), len, rights, MapFlags::PRIVATE)?;
                std::slice::from_raw_parts(start.cast::<Node>(), BATCH)
            };
            nodes.iter().for_each(|node| self.put_aside(node));
        }
        let node = SPARE.root().expect("there is a spare node");
        SPARE.remove(node);
        Ok(node)
    }

    fn put_aside(&self, node: &'static Node) {
        node.assign(0..0, std::ptr::from_ref(node).addr() as u64);
        SPARE.insert(node);
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        IS_LOCKED.store(false, Release);
    }
}

/// A range of the program's memory that the hooks watch over, until this is dropped.
pub struct Registration {
    node: &'static Node,
    pages: Box<Pages>,
    generation: Generation,
}

impl Registration {
    pub fn new(range: Range<usize>, is_on_demand: bool) -> Result<Self> {
        // Not a `Once`, which a fork could leave running. The handler may as well run twice.
        static IS_WATCHING: AtomicBool = AtomicBool::new(false);
        let generation = Generation::current();
        if !IS_WATCHING.load(Acquire) {
            // SAFETY: the handler is async-signal-safe, and the library is never unloaded.
            unsafe { libc::pthread_atfork(None, None, Some(forget_all)) };
            IS_WATCHING.store(true, Release);
        }
        let (class, kept) =
            if is_on_demand { (Class::OnDemand, 0..0) } else { (Class::InUse, range.clone()) };
        let pages = Pages::new(&kept).map(Box::new);
        let pages =
            pages.ok_or_else(|| error!(ENOMEM, "no memory to register {} bytes", range.len()))?;

        let registry = Registry::lock();
        let node = registry.take_node().inspect(|&node| {
            node.assign(range, registry.now());
            node.value.gate.forget_calls();
            node.value.class.store(class as u8, Relaxed);
            node.value.pages.store((&raw const *pages).cast_mut(), Relaxed);
            registry.change(|| TREES[class as usize].insert(node));
        });
        drop(registry);
        Ok(Self { node: node?, pages, generation })
    }

    #[inline]
    pub fn entry(&self) -> &'static Entry {
        &self.node.value
    }

    #[inline]
    pub fn pages(&self) -> &Pages {
        &self.pages
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            self.entry().recall();
            let registry = Registry::lock();
            registry.change(|| TREES[self.entry().class() as usize].remove(self.node));
            registry.put_aside(self.node);
        }
    }
}

impl std::fmt::Debug for Registration {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:#x?}", self.node.range())
    }
}

/// In a forked child, which has neither its parent's regions nor its threads.
extern "C" fn forget_all() {
    TREES.iter().chain([&SPARE]).for_each(Tree::clear);
    HEAP_GATES.iter().for_each(Gate::reset);
    unmapping::forget_calls();
    VERSION.store((VERSION.load(Relaxed) | 1) + 1, Relaxed);
    IS_LOCKED.store(false, Relaxed);
}
