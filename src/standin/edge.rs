//! The functions that the C hooks call. cbindgen declares them in `standin.h`.
//!
//! A hook disables cancellation and preserves `errno` around each.

use super::{tree, uverbs};
use crate::abi::{self, entry};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;

/// The descriptor is not one of Ferrule's, so the call is the kernel's.
pub const STANDIN_NOT_OURS: c_int = -1;

/// Registers the provider if libibverbs has been loaded. Returns whether all went well.
#[unsafe(no_mangle)]
extern "C" fn standin_register() -> bool {
    entry::fast("registering the provider", abi::register).is_ok()
}

/// Writes into `buffer` where `path` lies in the generated tree. Returns whether it did.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_redirect(
    path: *const c_char,
    buffer: *mut c_char,
    size: usize,
) -> bool {
    // SAFETY: the hook has found the path to be a C string, and the buffer is its own.
    let (path, buffer) = unsafe { (CStr::from_ptr(path), buffer.cast::<u8>()) };
    // Libibverbs starts its discovery here, and may have been opened since our constructor ran.
    if path == c"/sys/class/infiniband_verbs" {
        standin_register();
    }
    let Ok(root) = entry::fast("making the device tree", tree::root) else { return false };
    let moved = [root.as_os_str().as_bytes(), path.to_bytes_with_nul()].concat();
    let fits = moved.len() <= size;
    if fits {
        // SAFETY: the buffer holds `size` bytes.
        unsafe { buffer.copy_from_nonoverlapping(moved.as_ptr(), moved.len()) };
    }
    fits
}

/// Answers `RDMA_VERBS_IOCTL` with 0, an errno or `STANDIN_NOT_OURS`.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_ioctl(fd: c_int, request: *mut c_void) -> c_int {
    let Some(context) = abi::Context::by_descriptor(fd) else { return STANDIN_NOT_OURS };
    // SAFETY: libibverbs has built the request for the kernel, which would follow it as we do.
    let request = unsafe { uverbs::Request::new(request.cast()) };
    entry::status(request.verb(), || uverbs::answer(&context, &request))
}

/// The process is about to end without running its exit handlers. Returns whether all went well.
#[unsafe(no_mangle)]
extern "C" fn standin_exit() -> bool {
    std::panic::catch_unwind(crate::engine::at_exit).is_ok()
}
