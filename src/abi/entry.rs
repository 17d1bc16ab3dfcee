//! What every entry point shares: no panic reaches C, a refusal is explained once, and each verb
//! reports it by its own convention.

use crate::host::thread::NoCancel;
use crate::host::{Error, Result, error, failed_calls, log};
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs a verb of the data path, which calls no library but libc. Fails with the errno.
#[inline(always)]
pub fn fast<T>(verb: &str, body: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
    match catch_unwind(AssertUnwindSafe(|| failed_calls::admit(verb).and_then(|()| body()))) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(error)) => Err(refuse(verb, error)),
        Err(_) => Err(refuse(verb, panicked())),
    }
}

/// What a verb fails with after a panic, whose own message has said where.
pub fn panicked() -> Error {
    error!(EIO, "an internal error; please report it")
}

/// Runs any other verb. Fails with the errno.
pub fn slow<T>(verb: &str, body: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
    let _guard = NoCancel::begin();
    fast(verb, body)
}

/// For a verb that returns 0 or an errno.
pub fn status(verb: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    slow(verb, body).err().unwrap_or(0)
}

/// For a verb that returns an object, or null.
pub fn object<T>(verb: &str, body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    slow(verb, body).unwrap_or(std::ptr::null_mut())
}

/// Sets `errno` even where the verb also returns it: programs call `perror` after any verb, and
/// the kernel's providers leave it set.
#[cold]
fn refuse(verb: &str, error: Error) -> c_int {
    log::refusal(verb, &error);
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = error.errno() };
    error.errno()
}

/// An argument that must not be null.
///
/// # Safety
/// The pointer is null or valid for `'a`.
#[inline]
pub unsafe fn input<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or_else(|| error!(EINVAL, "{name} is NULL"))
}

/// A place for a result, which must not be null.
///
/// # Safety
/// The pointer is null or valid, and not otherwise used, for `'a`.
#[inline]
pub unsafe fn output<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_mut() }.ok_or_else(|| error!(EINVAL, "{name} is NULL"))
}

/// Refuses the bits of `value` beyond `supported`, as a feature that the device lacks.
pub fn only(name: &str, value: impl Into<u64>, supported: impl Into<u64>) -> Result<()> {
    match value.into() & !supported.into() {
        0 => Ok(()),
        rest => Err(error!(EOPNOTSUPP, "{name} has unsupported bits {rest:#x}").expected()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_errno() {
        assert_eq!(status("test", || panic!("on purpose")), libc::EIO);
        assert!(object::<u8>("test", || Err(error!(EBUSY, "on purpose"))).is_null());
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EBUSY));
    }
}
