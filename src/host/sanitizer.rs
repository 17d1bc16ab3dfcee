//! Telling ThreadSanitizer what the device orders among the program's threads.
//!
//! What one thread does before it posts a request happens before what another does once it has polled
//! the completion. The sanitizer sees none of our locks, and would report a race between the two.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU8;

/// `__tsan_release` or `__tsan_acquire`, to which the address is only a name.
pub type Annotation = extern "C" fn(address: *const c_void);

static ANNOTATIONS: OnceLock<[Annotation; 2]> = OnceLock::new();

pub fn watch(release: Annotation, acquire: Annotation) {
    let _ = ANNOTATIONS.set([release, acquire]);
}

/// Whether the program is built with ThreadSanitizer.
#[inline]
pub fn is_watching() -> bool {
    ANNOTATIONS.get().is_some()
}

/// What leads from one thread to another. Threads that have none in common stay unordered, so a race
/// between them is still found.
#[derive(Clone, Copy)]
pub enum Order {
    /// From the making of a CQ, a QP or an SRQ to an event.
    Event,
    /// From a call of rdma_cm to the later ones.
    Cm,
    /// From a request to a completion that does not name its queue: an SRQ, or an RU sender.
    UnnamedQueue,
    /// From a request on the QP with this number to a completion.
    Qp(u32),
}

impl Order {
    #[inline]
    pub fn release(self) {
        ANNOTATIONS.get().inspect(|[release, _]| release(self.address()));
    }

    #[inline]
    pub fn acquire(self) {
        ANNOTATIONS.get().inspect(|[_, acquire]| acquire(self.address()));
    }

    fn address(self) -> *const c_void {
        // The bits above these are the slot, which the QPs of a process share.
        const QPS: usize = 1 << 17;
        static NAMES: [AtomicU8; QPS + 3] = [const { AtomicU8::new(0) }; _];
        let index = match self {
            Self::Qp(number) => number as usize % QPS,
            Self::Event => QPS,
            Self::Cm => QPS + 1,
            Self::UnnamedQueue => QPS + 2,
        };
        NAMES[index].as_ptr().cast()
    }
}
