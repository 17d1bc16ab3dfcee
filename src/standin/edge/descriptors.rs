//! What the hooks of the calls that close descriptors call. None of it can panic.

use crate::host::{descriptors, fork};
use std::ffi::c_uint;

/// The program is about to close or replace the descriptors from `first` to `last`.
#[unsafe(no_mangle)]
extern "C" fn standin_give_up_descriptors(first: c_uint, last: c_uint) {
    descriptors::give_up(first as usize..=last as usize);
}

/// The program is about to replace a standard stream. If that is closed, a new descriptor of ours has
/// its number until we have moved it. Returns whether to call `standin_end_replacing_stream`.
#[unsafe(no_mangle)]
extern "C" fn standin_begin_replacing_stream() -> bool {
    let has_our_threads = fork::is_known_process();
    if has_our_threads {
        fork::DESCRIPTORS.pause();
    }
    has_our_threads
}

#[unsafe(no_mangle)]
extern "C" fn standin_end_replacing_stream() {
    fork::DESCRIPTORS.resume();
}

/// The program has chosen a file for its stderr.
#[unsafe(no_mangle)]
extern "C" fn standin_stderr_replaced() {
    descriptors::set_stderr_closed(false);
}
