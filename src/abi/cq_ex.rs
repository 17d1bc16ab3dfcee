//! Polling an extended CQ: `ibv_start_poll`, `ibv_next_poll`, the readers and `ibv_end_poll`.

use super::cq::{Queue, immediate_word};
use super::handle::Object;
use super::sys::*;
use super::{entry, sanitized};
use crate::host::sanitizer::is_watching;
use crate::host::{clock, ensure};
use std::ffi::c_int;

/// A structure with nothing but its functions.
pub fn functions() -> ibv_cq_ex {
    /// A function that gives one value of the current completion.
    macro_rules! reader {
        ($type:ty, |$completion:pat_param| $value:expr) => {{
            unsafe extern "C" fn read(cq: *mut ibv_cq_ex) -> $type {
                // SAFETY: the verb's contract puts this thread inside the section.
                let $completion = unsafe { &*Queue::trusted(cq).cursor.value() };
                $value
            }
            Some(read)
        }};
    }
    ibv_cq_ex {
        start_poll: Some(if is_watching() { sanitized::start_poll } else { start_poll }),
        next_poll: Some(if is_watching() { sanitized::next_poll } else { next_poll }),
        end_poll: Some(end_poll),
        read_opcode: reader!(u32, |it| it.opcode as u32),
        read_vendor_err: reader!(u32, |_| 0),
        read_byte_len: reader!(u32, |it| it.byte_len),
        read_imm_data: reader!(u32, |it| immediate_word(it)),
        read_qp_num: reader!(u32, |it| it.qp_num),
        read_src_qp: reader!(u32, |it| it.src_qp),
        read_wc_flags: reader!(u32, |it| it.flags.bits().into()),
        read_slid: reader!(u32, |it| it.slid.into()),
        read_sl: reader!(u8, |it| it.sl),
        read_dlid_path_bits: reader!(u8, |it| it.dlid_path_bits),
        read_completion_ts: reader!(u64, |it| it.timestamp),
        read_completion_wallclock_ns: reader!(u64, |it| clock::since_epoch(clock::Time(
            it.timestamp
        ))),
        read_imm64_data: reader!(u64, |it| it.immediate.to_be()),
        read_job_id: reader!(u32, |it| it.job()),
        read_src_id: reader!(u32, |it| it.src_qp),
        ..Default::default()
    }
}

/// Moves the cursor to the next completion; ENOENT if there is none.
///
/// # Safety
/// The queue is alive, and this thread is inside its section.
#[inline]
unsafe fn advance(verb: &str, cq: *mut ibv_cq_ex, receives: bool) -> c_int {
    // SAFETY: the caller's promise.
    let polled = entry::fast(verb, || unsafe {
        let queue = Queue::trusted(cq);
        let take = |completion: &_| {
            let cursor = queue.cursor.value();
            *cursor = *completion;
            ((*cq).wr_id, (*cq).status) = (cursor.wr_id, cursor.status as u32);
        };
        Ok(if receives { queue.device.poll(&queue.cq, 1, take) } else { queue.cq.poll(1, take) })
    });
    match polled {
        Ok(0) => libc::ENOENT,
        Ok(_) => 0,
        Err(errno) => errno,
    }
}

pub unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> c_int {
    const VERB: &str = "ibv_start_poll";
    // SAFETY: the verb's contract.
    let queue = entry::fast(VERB, || unsafe {
        ensure!(attr.as_ref().is_none_or(|attr| attr.comp_mask == 0), EINVAL, "comp_mask is not 0");
        Queue::usable(cq)
    });
    let queue = match queue {
        Ok(queue) => queue,
        Err(errno) => return errno,
    };
    queue.cursor.enter();
    // SAFETY: we have just entered. After a failure the program does not call `ibv_end_poll`.
    unsafe {
        let result = advance(VERB, cq, true);
        if result != 0 {
            queue.cursor.leave();
        }
        result
    }
}

/// Every batch ends with a failure here, which must not cost a look at the links.
pub unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the verb's contract puts this thread inside the section.
    unsafe { advance("ibv_next_poll", cq, false) }
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: the verb's contract puts this thread inside the section.
    unsafe { Queue::trusted(cq).cursor.leave() }
}
