//! What a forked child keeps: none of our descriptors, counters or process-wide state.

use super::thread;
use super::tuning::FORK_WAIT;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

static GENERATION: AtomicU32 = AtomicU32::new(0);
/// The id of the process that has this generation.
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// Whether our static memory describes the calling process. It does not in a child of `vfork`, nor
/// in one of `fork` until our handler has run.
pub fn is_known_process() -> bool {
    PROCESS.load(Ordering::Relaxed) == std::process::id()
}

/// Whether this is a child of `fork` in which our handler has yet to run. It makes a system call
/// only during a `fork`, or while a standard stream is being replaced.
#[inline]
pub fn is_early_in_child() -> bool {
    DESCRIPTORS.pauses.load(Ordering::Relaxed) != 0 && !is_known_process()
}

/// Tells whether something was made in this process or in an ancestor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    pub fn current() -> Self {
        static WATCHING: std::sync::Once = std::sync::Once::new();
        WATCHING.call_once(|| {
            PROCESS.store(std::process::id(), Ordering::Relaxed);
            // SAFETY: the handlers are async-signal-safe, and the library is never unloaded.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        Self(GENERATION.load(Ordering::Relaxed))
    }

    /// How many forks have led to it.
    pub fn depth(self) -> u32 {
        self.0
    }

    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Ordering::Relaxed)
    }
}

/// A kind of short step of ours that can be paused. Each side counts itself before it looks at the
/// other, and neither waits for ever.
pub struct Steps {
    in_progress: AtomicU32,
    pauses: AtomicU32,
}

/// Making or closing a descriptor, which is open meanwhile but not listed as ours. A forked child
/// would keep that one, and with it a claim or a port. And if a standard stream is closed, it has
/// that number until we have moved it, so `dup2` and `dup3` pause these steps too.
pub static DESCRIPTORS: Steps = Steps::new();

/// A call of a sanitizer's allocator. Unlike others, it leaves a forked child its locks as they are.
pub static ALLOCATIONS: Steps = Steps::new();

impl Steps {
    const fn new() -> Self {
        Self { in_progress: AtomicU32::new(0), pauses: AtomicU32::new(0) }
    }

    pub fn begin(&self) {
        loop {
            self.in_progress.fetch_add(1, Ordering::SeqCst);
            if self.pauses.load(Ordering::SeqCst) == 0 {
                return;
            }
            self.end();
            if !await_zero(&self.pauses) {
                self.in_progress.fetch_add(1, Ordering::SeqCst);
                return;
            }
        }
    }

    pub fn end(&self) {
        count_down(&self.in_progress);
    }

    /// Until [`Self::resume`], none is in progress.
    pub fn pause(&self) {
        self.pauses.fetch_add(1, Ordering::SeqCst);
        await_zero(&self.in_progress);
    }

    pub fn resume(&self) {
        count_down(&self.pauses);
    }

    fn reset(&self) {
        self.in_progress.store(0, Ordering::Relaxed);
        self.pauses.store(0, Ordering::Relaxed);
    }
}

fn await_zero(count: &AtomicU32) -> bool {
    thread::wait_until(FORK_WAIT, || count.load(Ordering::SeqCst) == 0)
}

/// The count is zero if a signal handler has forked since it was raised, and this is the child.
fn count_down(count: &AtomicU32) {
    let _ = count.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |count| count.checked_sub(1));
}

/// One of the steps of [`DESCRIPTORS`], which `fork`, `dup2` and `dup3` wait for.
pub struct DescriptorChange(Generation);

impl DescriptorChange {
    pub fn begin() -> Self {
        let generation = Generation::current();
        DESCRIPTORS.begin();
        Self(generation)
    }
}

impl Drop for DescriptorChange {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            DESCRIPTORS.end();
        }
    }
}

extern "C" fn before_fork() {
    // In this order, since a step of the first kind may allocate.
    DESCRIPTORS.pause();
    ALLOCATIONS.pause();
}

extern "C" fn in_parent() {
    ALLOCATIONS.resume();
    DESCRIPTORS.resume();
}

/// Touches static memory only: after `ibv_fork_init` the child's heap has holes.
extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    PROCESS.store(std::process::id(), Ordering::Relaxed);
    DESCRIPTORS.reset();
    ALLOCATIONS.reset();
    super::descriptors::close_private();
    super::counters::PROCESS.reset();
    super::log::reset();
}

/// A static value that a forked child makes anew. The parent's may be locked by a thread that
/// the child does not have, or lie in a page that it did not inherit.
pub struct PerProcess<T> {
    value: AtomicPtr<T>,
    /// The generation that made `value` plus one, or `MAKING` added to it while that goes on.
    stamp: AtomicU32,
}

const MAKING: u32 = 1 << 31;

impl<T: Default + Send + Sync> PerProcess<T> {
    #[expect(clippy::new_without_default, reason = "it is only ever a static")]
    pub const fn new() -> Self {
        Self { value: AtomicPtr::new(std::ptr::null_mut()), stamp: AtomicU32::new(0) }
    }

    pub fn get(&'static self) -> &'static T {
        let ours = Generation::current().0 + 1;
        loop {
            if let Some(value) = self.existing() {
                return value;
            }
            let start = |seen| (seen & !MAKING != ours).then_some(ours | MAKING);
            if self.stamp.fetch_update(Ordering::Relaxed, Ordering::Relaxed, start).is_ok() {
                self.value.store(Box::into_raw(Box::default()), Ordering::Relaxed);
                self.stamp.store(ours, Ordering::Release); // pairs with `existing`
            } else {
                thread::yield_now();
            }
        }
    }

    /// The value, if this process has made one. Async-signal-safe.
    pub fn existing(&'static self) -> Option<&'static T> {
        let made = self.stamp.load(Ordering::Acquire) == GENERATION.load(Ordering::Relaxed) + 1;
        // SAFETY: the stamp says that this process stored a box, and none is ever freed.
        made.then(|| unsafe { &*self.value.load(Ordering::Relaxed) })
    }
}
