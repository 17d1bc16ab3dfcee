//! What the hooks of the calls on a NETLINK_RDMA socket call.

use crate::abi::entry;
use crate::standin::netlink;
use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;

const CALL: &str = "NETLINK_RDMA";

/// The parts of a datagram that are not empty.
///
/// # Safety
/// `parts` leads to `count` of `struct iovec`, which last for `'a`.
unsafe fn buffers<'a>(parts: *const c_void, count: usize) -> impl Iterator<Item = &'a libc::iovec> {
    // SAFETY: the caller's promise.
    let parts = (0..count).map(move |index| unsafe { &*parts.cast::<libc::iovec>().add(index) });
    parts.filter(|part| part.iov_len > 0)
}

/// The program has a new socket. Returns 0 or an errno.
#[unsafe(no_mangle)]
extern "C" fn standin_netlink_open() -> c_int {
    entry::status(CALL, || {
        netlink::forget_closed();
        Ok(())
    })
}

/// Takes a datagram. Returns its length, or a negative errno.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_netlink_send(fd: c_int, parts: *const c_void, count: usize) -> isize {
    // SAFETY: the hook has found the socket open, and the program has built the rest for the kernel.
    let sent = entry::slow(CALL, || unsafe {
        let mut datagram = Vec::<u8>::new();
        for part in buffers(parts, count) {
            datagram.extend(std::slice::from_raw_parts(part.iov_base.cast::<u8>(), part.iov_len));
        }
        netlink::send(BorrowedFd::borrow_raw(fd), &datagram).map(|()| datagram.len() as isize)
    });
    sent.unwrap_or_else(|errno| -errno as isize)
}

/// Copies as much of the next datagram as fits. Returns its whole length, 0 if there is none, or a
/// negative errno.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_netlink_receive(
    fd: c_int,
    parts: *const c_void,
    count: usize,
    peeks: bool,
) -> isize {
    // SAFETY: as for sending.
    let received = entry::slow(CALL, || unsafe {
        let datagram = netlink::receive(BorrowedFd::borrow_raw(fd), peeks)?.unwrap_or_default();
        let mut rest = &datagram[..];
        for part in buffers(parts, count) {
            let now;
            (now, rest) = rest.split_at(part.iov_len.min(rest.len()));
            part.iov_base.copy_from(now.as_ptr().cast(), now.len());
        }
        Ok(datagram.len() as isize)
    });
    received.unwrap_or_else(|errno| -errno as isize)
}
