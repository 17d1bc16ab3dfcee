//! What the hooks of the calls that take a path or read a file call.

use crate::abi::{self, entry};
use crate::standin::{live, paths, sysfs, tree};
use std::ffi::{CStr, c_char, c_int};
use std::os::fd::BorrowedFd;

/// The size of the buffers for paths.
pub const STANDIN_PATH_SIZE: usize = 512;

const _: () = assert!(STANDIN_PATH_SIZE == paths::MAX_PATH);

/// Returns whether `text` fits.
///
/// # Safety
/// `buffer` has `STANDIN_PATH_SIZE` bytes.
unsafe fn store(text: &[u8], buffer: *mut c_char) -> bool {
    let fits = text.len() < STANDIN_PATH_SIZE;
    if fits {
        // SAFETY: the caller's promise.
        unsafe {
            buffer.copy_from(text.as_ptr().cast(), text.len());
            buffer.add(text.len()).write(0);
        }
    }
    fits
}

/// Writes into `buffer` the real path to use for `path`. Returns false if it does not concern the tree.
/// `is_public` says whether the tree was last entered by a public path, before and after.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_locate(
    at: c_int,
    path: *const c_char,
    is_public: &mut bool,
    buffer: *mut c_char,
) -> bool {
    // SAFETY: the hook has found the path to be a C string.
    let path = unsafe { CStr::from_ptr(path) }.to_bytes();
    let root = || {
        // Without netlink, libibverbs starts its discovery here.
        if path == sysfs::UVERBS_CLASS.as_bytes() {
            abi::note_discovery();
        }
        // The one folder whose entries can change.
        let names_netdev = path.windows(b"device/net".len()).any(|part| part == b"device/net");
        let root = if names_netdev { tree::with_present_names } else { tree::root };
        entry::fast("making the device tree", root).ok()
    };
    let mut real = paths::Path::new();
    let is_ours = paths::locate((at, path), is_public, &root, &mut real).is_some();
    // SAFETY: the buffer is the hook's own.
    is_ours && unsafe { store(&real, buffer) }
}

/// The end of a real path in the tree, which is how programs know it. Null for any other.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_public_path(path: *const c_char) -> *const c_char {
    // SAFETY: libc or `standin_locate` has made the string.
    let path = unsafe { CStr::from_ptr(path) }.to_bytes();
    tree::public_part(path).map_or(std::ptr::null(), |part| part.as_ptr().cast())
}

/// Writes into `buffer` the path of the `index`th top folder that belongs in the real folder `fd`.
/// Returns whether there is one.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_top_in(fd: c_int, index: usize, buffer: *mut c_char) -> bool {
    let mut folder = paths::Path::new();
    let top = paths::folder_of(fd, &mut folder).and_then(|()| paths::tops_in(&folder).nth(index));
    // SAFETY: the buffer is the hook's own.
    top.is_some_and(|top| unsafe { store(top.as_bytes(), buffer) })
}

/// Opens the live file with this public path. Returns 0, an errno or `STANDIN_NOT_OURS`.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_open_live(
    path: *const c_char,
    is_kept: bool,
    fd: &mut c_int,
) -> c_int {
    // SAFETY: `standin_public_path` has returned it.
    let path = unsafe { CStr::from_ptr(path) }.to_string_lossy();
    let opened = entry::slow(&path, || {
        let Some(file) = live::open(&path).transpose()? else { return Ok(super::STANDIN_NOT_OURS) };
        *fd = if is_kept { file.into_inheritable()? } else { file.into_raw() };
        Ok(0)
    });
    opened.unwrap_or_else(|errno| errno)
}

/// Brings a live file up to date. Returns 0, an errno or `STANDIN_NOT_OURS`.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_refresh_live(fd: c_int) -> c_int {
    // SAFETY: the program is about to read the descriptor, and the hook has checked that it is not -1.
    let (fd, mut name) = (unsafe { BorrowedFd::borrow_raw(fd) }, live::Name::new());
    let Some(path) = live::path_of(fd, &mut name) else { return super::STANDIN_NOT_OURS };
    entry::status(path, || live::refresh(fd, path))
}

/// Gives a live file the numbers that its path has.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_identify_live(fd: c_int, device: &mut u64, inode: &mut u64) {
    // SAFETY: the hook has just found the descriptor open.
    let (fd, mut name) = (unsafe { BorrowedFd::borrow_raw(fd) }, live::Name::new());
    if let Some(path) = live::path_of(fd, &mut name)
        && let Ok(identity) = entry::slow(path, || live::identity(path))
    {
        [*device, *inode] = identity;
    }
}
