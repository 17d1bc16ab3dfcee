//! What the hooks of the mapping calls and of the allocator call. None of it can panic.

use crate::host::fd::syscall;
use crate::host::fork;
use crate::memory::heap::{self, Block};
use crate::memory::mappings::{self, Change, Effect};
use crate::memory::{Call, Unmapping};
use std::ffi::{CStr, c_char, c_int, c_void};

/// The program is about to make a call on these pages. One of the next five functions must follow.
#[unsafe(no_mangle)]
extern "C" fn standin_change_pages(start: *const c_void, len: usize, stops_copies: bool) -> Change {
    Change::begin(start.addr()..start.addr().saturating_add(len), stops_copies)
}

#[unsafe(no_mangle)]
extern "C" fn standin_pages_unchanged(change: Change) {
    change.end(Effect::Nothing, Call::Munmap);
}

/// They have gone, but for those that hold the first `kept` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_pages_unmapped(change: Change, call: *const c_char, kept: usize) {
    // SAFETY: the hook passes its own name, as do the others.
    unsafe { end(change, call, Effect::Unmapped { kept }) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn standin_pages_dropped(change: Change, call: *const c_char) {
    // SAFETY: as above.
    unsafe { end(change, call, Effect::Dropped) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn standin_pages_protected(change: Change, call: *const c_char, rights: c_int) {
    let (may_read, may_write) = (rights & libc::PROT_READ != 0, rights & libc::PROT_WRITE != 0);
    // SAFETY: as above.
    unsafe { end(change, call, Effect::Protected { may_read: may_read || may_write, may_write }) }
}

/// The memory map says which have gone and, with `rights`, how the others are protected.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_pages_unknown(change: Change, call: *const c_char, rights: bool) {
    // SAFETY: as above.
    unsafe { end(change, call, if rights { Effect::Unknown } else { Effect::Holes }) }
}

/// # Safety
/// `call` is a C string.
unsafe fn end(change: Change, call: *const c_char, effect: Effect) {
    if change.concerns_a_region() {
        // SAFETY: the caller's promise.
        let call = Call::named(unsafe { CStr::from_ptr(call) }.to_bytes());
        change.end(effect, call.unwrap_or(Call::Munmap));
    }
}

/// The program is about to truncate the file that `fstatat` would find. `standin_file_truncated` must follow.
#[unsafe(no_mangle)]
extern "C" fn standin_truncate_file(fd: c_int, path: *const c_char, len: i64) -> Unmapping {
    // SAFETY: zero is a valid `stat`, which is all that the kernel writes. It checks the path itself.
    Unmapping::of_file(|| unsafe {
        let mut status: libc::stat = std::mem::zeroed();
        syscall!(SYS_newfstatat, fd, path, &raw mut status, libc::AT_EMPTY_PATH).ok()?;
        (len < status.st_size).then_some(status.st_ino)
    })
}

#[unsafe(no_mangle)]
extern "C" fn standin_file_truncated(call: Unmapping) {
    call.end();
}

/// The length of the System V segment at `start`, or 0 if no region can be in it.
#[unsafe(no_mangle)]
extern "C" fn standin_attached_length(start: *const c_void) -> usize {
    mappings::attached_length(start.addr())
}

/// Addresses in which blocks can be freed unwatched, while the registry has this version.
#[repr(C)]
struct Unwatched {
    version: u64,
    start: usize,
    end: usize,
}

/// Whether a block of glibc's can be freed unwatched. If so, `known` says which others can.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_is_unwatched(block: *const c_void, known: *mut Unwatched) -> bool {
    // SAFETY: the program is about to free the block, and `known` is the hook's own.
    unsafe {
        let Some((range, version)) = Block::at(block.cast()).unwatched_range() else {
            return fork::is_early_in_child();
        };
        known.write(Unwatched { version, start: range.start, end: range.end });
    }
    true
}

#[unsafe(no_mangle)]
unsafe extern "C" fn standin_free(block: *mut c_void, free: unsafe extern "C" fn(*mut c_void)) {
    // SAFETY: it is the program's call, to glibc.
    unsafe {
        Block::at(block.cast()).release(Call::Free, || {
            free(block);
            None
        });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn standin_realloc(
    block: *mut c_void,
    size: usize,
    realloc: unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void,
) -> *mut c_void {
    let mut resized = std::ptr::null_mut();
    // SAFETY: it is the program's call, to glibc, which leaves the block alone if it fails.
    unsafe {
        Block::at(block.cast()).release(Call::Realloc, || {
            resized = realloc(block, size);
            (resized == block || resized.is_null() && size != 0).then(|| Block::at(block.cast()))
        });
    }
    resized
}

#[unsafe(no_mangle)]
unsafe extern "C" fn standin_malloc_trim(
    padding: usize,
    malloc_trim: unsafe extern "C" fn(usize) -> c_int,
) -> c_int {
    let mut has_released = 0;
    // SAFETY: it is the program's call.
    heap::trim(|| has_released = unsafe { malloc_trim(padding) });
    has_released
}

/// We are about to call a sanitizer's allocator.
#[unsafe(no_mangle)]
extern "C" fn standin_begin_allocating() {
    fork::ALLOCATIONS.begin();
}

#[unsafe(no_mangle)]
extern "C" fn standin_end_allocating() {
    fork::ALLOCATIONS.end();
}
