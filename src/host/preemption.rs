//! The points at which a simulation may switch threads: every lock and atomic of [`super::sync`].

use std::cell::Cell;

/// Lets other simulated threads run. Its argument counts the caller's failed tries of a lock.
pub type Switch = fn(u32);

thread_local! {
    pub static SWITCH: Cell<Option<Switch>> = const { Cell::new(None) };
}

fn point() {
    SWITCH.get().inspect(|switch| switch(0));
}

/// Simulated threads share one real thread, so none may block.
pub(super) fn lock<G>(lock: impl FnOnce() -> G, try_once: impl Fn() -> Option<G>) -> G {
    let Some(switch) = SWITCH.get() else { return lock() };
    (0..)
        .find_map(|tries| {
            switch(tries);
            try_once()
        })
        .inspect(|_| point())
        .expect("it is endless")
}

pub(super) fn try_lock<G>(try_once: impl FnOnce() -> Option<G>) -> Option<G> {
    point();
    try_once().inspect(|_| point())
}

pub mod atomic {
    pub use std::sync::atomic::Ordering;

    macro_rules! atomic {
        ($name:ident, $word:ty $(, $method:ident)*) => {
            #[derive(Debug, Default)]
            pub struct $name(std::sync::atomic::$name);

            impl $name {
                pub const fn new(value: $word) -> Self {
                    Self(std::sync::atomic::$name::new(value))
                }

                pub fn load(&self, order: Ordering) -> $word {
                    super::point();
                    self.0.load(order)
                }

                pub fn store(&self, value: $word, order: Ordering) {
                    super::point();
                    self.0.store(value, order);
                }

                $(pub fn $method(&self, value: $word, order: Ordering) -> $word {
                    super::point();
                    self.0.$method(value, order)
                })*
            }
        };
    }
    atomic!(AtomicBool, bool, swap);
    atomic!(AtomicU8, u8, swap);
    atomic!(AtomicU32, u32, swap, fetch_add, fetch_sub);
    atomic!(AtomicU64, u64, swap, fetch_or, fetch_add);
}
