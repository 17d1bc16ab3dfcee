//! An object as the program holds it: the public C structure, with our state behind it.
//!
//! The program and libibverbs write to the C structure as they please, so Rust reaches it through
//! raw pointers only.

use super::context::{Context, ensure_not_inherited};
use super::provider;
use super::sys::ibv_context;
use crate::host::fork::Generation;
use crate::host::{Result, ensure, error};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

#[repr(C)]
struct Handle<T: Object> {
    public: T::Public,
    generation: Generation,
    state: T,
}

/// The state of one kind of object.
pub trait Object: Sized + Send + Sync {
    /// What the program's pointer leads to.
    type Public;
    /// Its name in messages.
    const NAME: &str;

    /// # Safety
    /// The object is alive, and may be another provider's.
    unsafe fn context_of(public: *const Self::Public) -> *mut ibv_context {
        // SAFETY: the context is the first member, unless an implementation says otherwise.
        unsafe { *public.cast() }
    }

    /// Gives the object to the program.
    fn publish(self, context: &Context, public: Self::Public) -> *mut Self::Public {
        let handle = Handle { public, generation: Generation::current(), state: self };
        let handle = Box::into_raw(Box::new(handle));
        context.adopt(handle as usize, free::<Self>);
        handle.cast()
    }

    /// The state of an object that reached us through its own context's functions.
    ///
    /// # Safety
    /// The object is ours, of this kind, and alive for `'a`.
    #[inline]
    unsafe fn trusted<'a, P>(public: *const P) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &(*public.cast::<Handle<Self>>()).state }
    }

    /// The same, unless a forked child has inherited it.
    ///
    /// # Safety
    /// As for `trusted`.
    #[inline]
    unsafe fn usable<'a, P>(public: *const P) -> Result<&'a Self> {
        // SAFETY: the caller's promise.
        unsafe {
            ensure_not_inherited((*public.cast::<Handle<Self>>()).generation)?;
            Ok(Self::trusted(public))
        }
    }

    /// The state of any object that the program names.
    ///
    /// # Safety
    /// The pointer is null, or some provider's object of this kind that is alive for `'a`.
    #[inline]
    unsafe fn of<'a, P>(public: *const P) -> Result<&'a Self> {
        ensure!(!public.is_null(), EINVAL, "the {} is NULL", Self::NAME);
        // SAFETY: the caller's promise, and then the test.
        unsafe {
            if !provider::is_ours(Self::context_of(public.cast())) {
                return Err(error!(EOPNOTSUPP, "the {} is not Ferrule's", Self::NAME).expected());
            }
            Self::usable(public)
        }
    }

    /// The same, for an argument that must belong to `context`.
    ///
    /// # Safety
    /// As for `of`.
    unsafe fn within<'a, P>(context: *mut ibv_context, public: *const P) -> Result<&'a Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let is_foreign = !public.is_null() && Self::context_of(public.cast()) != context;
            ensure!(!is_foreign, EINVAL, "the {} is of another context", Self::NAME);
            Self::of(public)
        }
    }

    /// Frees the object, unless `prepare` refuses.
    ///
    /// # Safety
    /// As for `of`, and nothing uses the object once this succeeds.
    unsafe fn destroy<P>(public: *mut P, prepare: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let state = match Self::of(public) {
                // A child that cleans up on its way out must leave its parent's object alone.
                Err(error) if error.errno() == libc::EIO => return Ok(()),
                state => state?,
            };
            prepare(state)?;
            Context::even_if_inherited(Self::context_of(public.cast()))?.disown(public as usize);
            free::<Self>(public as usize);
        }
        Ok(())
    }
}

/// # Safety
/// `publish` returned the address, and nothing uses the object any more.
unsafe fn free<T: Object>(address: usize) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(address as *mut Handle<T>) });
}

/// A value for a structure's `handle`, which programs use only to tell objects apart.
pub fn next_number() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_add(1, Relaxed)
}
