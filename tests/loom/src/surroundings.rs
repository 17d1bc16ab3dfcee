//! What the product's files import, as loom needs it.

pub mod sync {
    pub use real_std::sync::Arc;

    pub mod atomic {
        pub use loom::sync::atomic::{Ordering, fence};

        /// Loom takes a `SeqCst` access for no more than `AcqRel`, but it does model the fence.
        fn strengthen(order: Ordering) {
            if order == Ordering::SeqCst {
                fence(order);
            }
        }

        macro_rules! atomic {
            ($name:ident, $word:ty) => {
                #[derive(Default)]
                pub struct $name(loom::sync::atomic::$name);

                #[allow(dead_code)]
                impl $name {
                    pub fn new(value: $word) -> Self {
                        Self(loom::sync::atomic::$name::new(value))
                    }

                    pub fn load(&self, order: Ordering) -> $word {
                        strengthen(order);
                        self.0.load(order)
                    }

                    pub fn store(&self, value: $word, order: Ordering) {
                        self.0.store(value, order);
                    }

                    pub fn swap(&self, value: $word, order: Ordering) -> $word {
                        self.0.swap(value, order)
                    }

                    pub fn fetch_or(&self, value: $word, order: Ordering) -> $word {
                        self.0.fetch_or(value, order)
                    }
                }
            };
        }
        atomic!(AtomicU8, u8);
        atomic!(AtomicU64, u64);
    }
}

pub mod transport {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Form {
        Packet,
        Descriptor,
        Loan,
    }
}

pub mod link {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Sleep {
        Awake,
        Nap,
        Watch,
    }
}

pub mod host {
    pub use super::sync;
    pub mod clock {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub struct Time(pub u64);

        impl Time {
            pub const NEVER: Self = Self(u64::MAX);
        }
    }

    pub mod mapping {
        use crate::sync::atomic::AtomicU64;
        use real_std::rc::Rc;

        /// Loom's threads are all one real thread.
        #[derive(Clone)]
        pub struct Mapping(pub Rc<[AtomicU64]>);

        impl Mapping {
            pub fn words(&self) -> &[AtomicU64] {
                &self.0
            }
        }
    }
}

/// Loom cannot see plain copies, so the models' packets are empty and their labels stand for the
/// payload: both are written before the stamp, with no ordering of their own.
pub mod memory {
    #[derive(Clone, Copy)]
    pub struct Source<'a>(core::marker::PhantomData<&'a ()>);
    pub struct Dest<'a>(core::marker::PhantomData<&'a ()>);

    impl Source<'_> {
        pub unsafe fn from_raw(_: *const u8, _: usize) -> Self {
            Self(Default::default())
        }

        pub fn slice(self, _: core::ops::Range<usize>) -> Self {
            self
        }

        pub fn read_start(self, _: &mut [u8]) {}
    }

    impl Dest<'_> {
        pub unsafe fn from_raw(_: *mut u8, _: usize) -> Self {
            Self(Default::default())
        }

        pub fn take(&mut self, _: usize) -> Self {
            Self(Default::default())
        }

        pub fn copy_from(self, _: Source<'_>) {}
    }

    impl From<&[u8]> for Source<'_> {
        fn from(_: &[u8]) -> Self {
            Self(Default::default())
        }
    }

    impl From<&mut [u8]> for Dest<'_> {
        fn from(_: &mut [u8]) -> Self {
            Self(Default::default())
        }
    }
}

/// These sizes make a ring of two records.
pub mod wire {
    pub const MAX_HEADER: usize = 0;
    pub const MAX_PAYLOAD: usize = 1;
    pub const MAX_PACKET: usize = MAX_HEADER + MAX_PAYLOAD;

    pub mod local {
        pub const MAX_DATA: u32 = 1;
        pub const MAX_SHORT_DATA: u32 = 0;
    }

    pub mod ip {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Protocol {
            Roce,
        }

        impl Protocol {
            pub const ALL: [Self; 1] = [Self::Roce];
        }
    }
}
