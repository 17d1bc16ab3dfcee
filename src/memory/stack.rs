//! Registrations on a thread's stack, which glibc drops or gives to another thread when it ends.

use super::pages::Call;
use super::registry::{self, Class, Registry};
use once_cell::race::OnceBox;
use std::ffi::c_void;
use std::ops::Range;

/// The destructors of a thread's keys run up to four times. We act late, so that those of the program
/// can still use its regions, but before the last round, in which a sanitizer forgets the thread.
const ROUNDS: usize = 3;

fn key() -> Option<libc::pthread_key_t> {
    // No thread waits for another to make it, so neither does a forked child.
    static KEY: OnceBox<Option<libc::pthread_key_t>> = OnceBox::new();
    *KEY.get_or_init(|| {
        let mut key = 0;
        // SAFETY: `key` is a valid place for the result, and the library is never unloaded.
        Box::new(
            (unsafe { libc::pthread_key_create(&mut key, Some(thread_ends)) } == 0).then_some(key),
        )
    })
}

/// The calling thread has registered memory, which may be on its stack.
pub fn watch_this_thread() {
    await_round(1);
}

fn await_round(round: usize) {
    // SAFETY: the key exists, and its value is only a number.
    key().map(|key| unsafe { libc::pthread_setspecific(key, round as *const c_void) });
}

extern "C" fn thread_ends(round: *mut c_void) {
    if round.addr() < ROUNDS {
        return await_round(round.addr() + 1);
    }
    let Some(stack) = own_stack().filter(|it| registry::may_overlap(&Class::PINNED, it)) else {
        return;
    };
    Registry::lock().for_each(&Class::PINNED, &stack, |node, pages| {
        // One that reaches beyond it is of memory from which the program makes stacks.
        if stack.start <= node.range().start && node.range().end <= stack.end {
            node.value.begin_call();
            pages.lose(&stack, Call::ThreadExit.unseen());
            node.value.gate.end_call();
        }
    });
}

/// `None` for the main thread, whose stack stays.
fn own_stack() -> Option<Range<usize>> {
    if rustix::thread::gettid() == rustix::process::getpid() {
        return None;
    }
    // SAFETY: the attributes are read only once they are filled, and are destroyed after that.
    unsafe {
        let (mut attributes, mut start, mut len) = (std::mem::zeroed(), std::ptr::null_mut(), 0);
        if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) != 0 {
            return None;
        }
        libc::pthread_attr_getstack(&attributes, &mut start, &mut len);
        libc::pthread_attr_destroy(&mut attributes);
        Some(start.addr()..start.addr() + len)
    }
}
