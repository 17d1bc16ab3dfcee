//! The data path as a program with ThreadSanitizer gets it, so that no other pays for that.
//!
//! Each function is the usual one, and says what it orders. See [`crate::host::sanitizer`].

use super::cq::{self, Queue};
use super::handle::Object;
use super::sys::*;
use super::{builder, cq_ex, post};
use crate::host::sanitizer::Order;
use std::ffi::c_int;

/// The provider's functions that differ, by the name of their slot.
pub const FUNCTIONS: &[(&str, *const ())] = &[
    ("post_send", post_send as *const ()),
    ("post_recv", post_recv as *const ()),
    ("post_srq_recv", post_srq_recv as *const ()),
    ("poll_cq", poll_cq as *const ()),
];

/// # Safety
/// The QP is alive.
unsafe fn release_send(qp: *const ibv_qp) {
    // SAFETY: the caller's promise.
    let (number, kind) = unsafe { ((*qp).qp_num, (*qp).qp_type) };
    Order::Qp(number).release();
    if kind == IBV_QPT_RU {
        Order::UnnamedQueue.release();
    }
}

fn acquire(completion: &ibv_wc) {
    Order::Qp(completion.qp_num).acquire();
    Order::UnnamedQueue.acquire();
    if completion.opcode & IBV_WC_RECV != 0 {
        // The sender may be a thread of this process.
        Order::Qp(completion.src_qp).acquire();
    }
}

unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        release_send(qp);
        post::post_send(qp, wr, bad_wr)
    }
}

pub unsafe extern "C" fn complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        release_send(qp.cast());
        builder::complete(qp)
    }
}

unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        Order::Qp((*qp).qp_num).release();
        post::post_recv(qp, wr, bad_wr)
    }
}

unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    Order::UnnamedQueue.release();
    // SAFETY: the verb's contract.
    unsafe { post::post_srq_recv(srq, wr, bad_wr) }
}

unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, limit: c_int, wc: *mut ibv_wc) -> c_int {
    // SAFETY: the verb's contract, and the poll has filled that many entries.
    unsafe {
        let count = cq::poll_cq(cq, limit, wc);
        (0..count).for_each(|index| acquire(&*wc.add(index as usize)));
        count
    }
}

pub unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> c_int {
    // SAFETY: the verb's contract.
    unsafe { acquire_current(cq, cq_ex::start_poll(cq, attr)) }
}

pub unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the verb's contract.
    unsafe { acquire_current(cq, cq_ex::next_poll(cq)) }
}

/// # Safety
/// This thread has just got `result` from a poll of the queue.
unsafe fn acquire_current(cq: *mut ibv_cq_ex, result: c_int) -> c_int {
    if result == 0 {
        // SAFETY: a success leaves the thread inside the section.
        acquire(&(&*unsafe { Queue::trusted(cq).cursor.value() }).into());
    }
    result
}
