//! The `ibv_wr_*` functions.

mod batch;

pub use batch::Builder;

use super::handle::Object;
use super::library::VERBS_QP_EX;
use super::post::{List, convert, datagram_target, ru_address};
use super::qp::QueuePair;
use super::section::Section;
use super::sys::*;
use super::{entry, mw, provider, sanitized};
use crate::host::settings::Features;
use crate::host::{Result, ensure, error, sanitizer};
use crate::memory::Source;
use crate::verbs::{Data, MwKind, Operation, QpType, Remote, Sge, Target};
use crate::wire::roce::Srqn;
use std::ffi::{c_int, c_uint, c_void};
use std::mem::offset_of;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// The `send_ops_flags` that a type of queue pair supports.
pub fn operations(kind: QpType) -> u32 {
    let send = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    let write = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    let windows = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV;
    let rc_only = IBV_QP_EX_WITH_SEND_WITH_INV
        | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
        | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
        | IBV_QP_EX_WITH_ATOMIC_WRITE
        | IBV_QP_EX_WITH_FLUSH;
    let wide = IBV_QP_EX_WITH_SEND_WITH_IMM64
        | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM64
        | IBV_QP_EX_WITH_RDMA_WRITE64_WITH_IMM
        | IBV_QP_EX_WITH_RDMA_WRITE64_WITH_IMM64;
    match kind {
        QpType::Ud => send,
        QpType::Uc => send | write | windows,
        QpType::XrcRecv => 0,
        QpType::Rc | QpType::XrcSend => send | write | windows | IBV_QP_EX_WITH_RDMA_READ | rc_only,
        QpType::Ru => send | write | IBV_QP_EX_WITH_RDMA_READ | wide,
    }
}

/// What a NIC must have for a QP with these `send_ops_flags`.
pub fn features(operations: u64) -> Features {
    let atomics = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
    let mut features = Features::EXTENDED_QPS;
    for (flags, feature) in [
        (atomics, Features::ATOMICS),
        (IBV_QP_EX_WITH_ATOMIC_WRITE, Features::ATOMIC_WRITE),
        (IBV_QP_EX_WITH_FLUSH, Features::FLUSH),
        (IBV_QP_EX_WITH_BIND_MW, Features::WINDOWS),
    ] {
        features.set(feature, operations & u64::from(flags) != 0);
    }
    features
}

/// Where the slots lie that rdma-core 44 and 45 appended, whether or not our header has them.
const ATOMIC_WRITE_SLOT: usize = offset_of!(ibv_qp_ex, wr_abort) + size_of::<usize>();
const FLUSH_SLOT: usize = ATOMIC_WRITE_SLOT + size_of::<usize>();

type AtomicWrite = unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, *const c_void);
type Flush = unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, usize, u8, u8);

/// Makes a queue pair an extended one. Libibverbs' own structure ends at `flags_offset`.
///
/// # Safety
/// The queue pair is ours and has a builder, and the program does not have it yet.
pub unsafe fn install(qp: *mut ibv_qp_ex, flags_offset: usize) {
    // SAFETY: the caller's promise; all three offsets lie before the end of the gap.
    unsafe {
        *qp = ibv_qp_ex {
            qp_base: (&raw const (*qp).qp_base).read(),
            wr_start: Some(start),
            wr_complete: Some(if sanitizer::is_watching() {
                sanitized::complete
            } else {
                complete
            }),
            wr_abort: Some(abort),
            wr_send: Some(send),
            wr_send_imm: Some(send_imm),
            wr_send_imm64: Some(send_imm64),
            wr_send_inv: Some(send_inv),
            wr_rdma_read: Some(read::<u32>),
            wr_rdma_read64: Some(read::<u64>),
            wr_rdma_write: Some(write::<u32>),
            wr_rdma_write64: Some(write::<u64>),
            wr_rdma_write_imm: Some(write_imm::<u32>),
            wr_rdma_write64_imm: Some(write_imm::<u64>),
            wr_rdma_write_imm64: Some(write_imm64::<u32>),
            wr_rdma_write64_imm64: Some(write_imm64::<u64>),
            wr_atomic_cmp_swp: Some(compare_swap),
            wr_atomic_fetch_add: Some(fetch_add),
            wr_bind_mw: Some(bind_mw),
            wr_local_inv: Some(local_inv),
            wr_set_sge: Some(set_sge::<u32>),
            wr_set_sge64: Some(set_sge::<u64>),
            wr_set_sge_list: Some(set_sge_list::<ibv_sge>),
            wr_set_sge64_list: Some(set_sge_list::<ibv_sge64>),
            wr_set_inline_data: Some(set_inline_data),
            wr_set_inline_data_list: Some(set_inline_data_list),
            wr_set_ud_addr: Some(set_ud_addr),
            wr_set_xrc_srqn: Some(set_xrc_srqn),
            wr_set_ru_addr: Some(set_ru_addr),
            wr_set_job_key: Some(set_job_key),
            ..Default::default()
        };
        if ATOMIC_WRITE_SLOT < flags_offset {
            qp.byte_add(ATOMIC_WRITE_SLOT).cast::<AtomicWrite>().write(atomic_write);
        }
        if FLUSH_SLOT < flags_offset {
            qp.byte_add(FLUSH_SLOT).cast::<Flush>().write(flush);
        }
        qp.byte_add(flags_offset).cast::<u32>().write(VERBS_QP_EX);
    }
}

/// # Safety
/// The queue pair is ours, alive and extended.
#[inline]
unsafe fn section<'a>(qp: *mut ibv_qp_ex) -> &'a Section<Builder> {
    // SAFETY: the caller's promise; `install` is called only if there is a builder.
    unsafe { QueuePair::trusted(qp).builder.as_ref().unwrap_unchecked() }
}

/// # Safety
/// As for `section`, and this thread has called `ibv_wr_start`.
#[inline]
unsafe fn step(qp: *mut ibv_qp_ex, step: impl FnOnce(&mut Builder) -> Result<()>) {
    // SAFETY: the caller's promise.
    unsafe { section(qp).value() }.step(|builder| {
        catch_unwind(AssertUnwindSafe(|| step(builder))).unwrap_or_else(|_| Err(entry::panicked()))
    });
}

unsafe extern "C" fn start(qp: *mut ibv_qp_ex) {
    // SAFETY: the verb's contract.
    unsafe { section(qp) }.enter();
}

unsafe extern "C" fn abort(qp: *mut ibv_qp_ex) {
    // SAFETY: the verb's contract puts this thread inside the section.
    unsafe {
        section(qp).value().clear();
        section(qp).leave();
    }
}

pub unsafe extern "C" fn complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the verb's contract puts this thread inside the section.
    unsafe {
        let posted = entry::fast("ibv_wr_complete", || {
            QueuePair::usable(qp)?.qp.post_send(|batch| {
                let posted = section(qp).value().finish(batch);
                posted.inspect_err(|_| batch.abort())
            })
        });
        abort(qp);
        posted.err().unwrap_or(0)
    }
}

/// Defines builders, each of which begins a request with the operation that its body gives.
macro_rules! builders {
    ($(fn $name:ident $(<$key:ident>)? ($builder:pat_param $(, $argument:ident: $type:ty)*) $operation:block)+) => {$(
        unsafe extern "C" fn $name $(<$key: Into<u64>>)? (qp: *mut ibv_qp_ex $(, $argument: $type)*) {
            // SAFETY: the verb's contract, for the queue pair and for the arguments.
            unsafe {
                step(qp, |builder| {
                    let $builder = &*builder;
                    let operation = $operation;
                    builder.begin((*qp).wr_id, (*qp).wr_flags, operation)
                })
            }
        }
    )+};
}

#[inline]
fn remote(key: impl Into<u64>, address: u64) -> Remote {
    Remote { address, key: key.into() }
}

builders! {
    fn send(_) {
        Operation::Send { immediate: None }
    }
    fn send_imm(_, imm: u32) {
        Operation::Send { immediate: Some(u32::from_be(imm).into()) }
    }
    fn send_imm64(builder, imm: u64) {
        builder.ensure_kind(QpType::Ru)?;
        Operation::Send { immediate: Some(u64::from_be(imm)) }
    }
    fn send_inv(_, key: u32) {
        Operation::SendInvalidate { key }
    }
    fn read<Key>(_, key: Key, address: u64) {
        Operation::Read { remote: remote(key, address) }
    }
    fn write<Key>(_, key: Key, address: u64) {
        Operation::Write { remote: remote(key, address), immediate: None }
    }
    fn write_imm<Key>(_, key: Key, address: u64, imm: u32) {
        Operation::Write { remote: remote(key, address), immediate: Some(u32::from_be(imm).into()) }
    }
    fn write_imm64<Key>(builder, key: Key, address: u64, imm: u64) {
        builder.ensure_kind(QpType::Ru)?;
        Operation::Write { remote: remote(key, address), immediate: Some(u64::from_be(imm)) }
    }
    fn compare_swap(_, key: u32, address: u64, compare: u64, swap: u64) {
        Operation::CompareSwap { remote: remote(key, address), compare, swap }
    }
    fn fetch_add(_, key: u32, address: u64, add: u64) {
        Operation::FetchAdd { remote: remote(key, address), add }
    }
    fn begin_atomic_write(_, key: u32, address: u64) {
        Operation::AtomicWrite { remote: remote(key, address) }
    }
    fn flush(_, key: u32, address: u64, len: usize, placement: u8, selectivity: u8) {
        let len = len.try_into().map_err(|_| error!(EINVAL, "{len} bytes are too many to flush"))?;
        // Both share a byte on the wire, where any other value would change the other's meaning.
        ensure!((1..=3).contains(&placement), EINVAL, "type is {placement}, not IBV_FLUSH_ flags");
        ensure!(selectivity <= 1, EINVAL, "level is {selectivity}, not IBV_FLUSH_RANGE or _MR");
        Operation::Flush { remote: remote(key, address), len, placement, selectivity }
    }
    fn bind_mw(_, mw: *mut ibv_mw, key: u32, info: *const ibv_mw_bind_info) {
        mw::bind(mw, MwKind::Type2, key, entry::input(info, "bind_info")?)?
    }
    fn local_inv(_, key: u32) {
        Operation::LocalInvalidate { key }
    }
}

unsafe extern "C" fn atomic_write(
    qp: *mut ibv_qp_ex,
    key: u32,
    address: u64,
    value: *const c_void,
) {
    // SAFETY: the verb's contract, by which `value` has eight bytes.
    unsafe {
        begin_atomic_write(qp, key, address);
        set_inline_data(qp, value.cast_mut(), size_of::<u64>());
    }
}

/// Our header's `ibv_wr_atomic_write`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_wr_atomic_write(
    qp: *mut ibv_qp_ex,
    key: u32,
    address: u64,
    value: *const c_void,
) {
    // SAFETY: the verb's contract. A provider that granted the operation has filled its slot.
    unsafe {
        let is_ours = provider::is_ours((*qp).qp_base.context);
        let build: AtomicWrite =
            if is_ours { atomic_write } else { *qp.byte_add(ATOMIC_WRITE_SLOT).cast() };
        build(qp, key, address, value);
    }
}

/// Our header's `ibv_wr_flush`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_wr_flush(
    qp: *mut ibv_qp_ex,
    key: u32,
    address: u64,
    len: usize,
    placement: u8,
    selectivity: u8,
) {
    // SAFETY: the verb's contract. A provider that granted the operation has filled its slot.
    unsafe {
        let is_ours = provider::is_ours((*qp).qp_base.context);
        let build: Flush = if is_ours { flush } else { *qp.byte_add(FLUSH_SLOT).cast() };
        build(qp, key, address, len, placement, selectivity);
    }
}

unsafe extern "C" fn set_sge<Key: Into<u64>>(qp: *mut ibv_qp_ex, key: Key, address: u64, len: u32) {
    let list = [Sge { address, len, key: key.into() }];
    // SAFETY: the verb's contract.
    unsafe { step(qp, |builder| builder.set_data(Data::Sges(&list))) }
}

unsafe extern "C" fn set_sge_list<C>(qp: *mut ibv_qp_ex, count: usize, array: *const C)
where
    Sge: for<'a> From<&'a C>,
{
    // SAFETY: the verb's contract.
    unsafe {
        step(qp, |builder| {
            let mut list = List::new();
            convert(array, count as i64, &mut list, |sge| sge.into())?;
            builder.set_data(Data::Sges(&list))
        })
    }
}

unsafe extern "C" fn set_inline_data(qp: *mut ibv_qp_ex, addr: *mut c_void, length: usize) {
    // SAFETY: the verb's contract.
    unsafe { set_inline_data_list(qp, 1, &ibv_data_buf { addr, length }) }
}

unsafe extern "C" fn set_inline_data_list(
    qp: *mut ibv_qp_ex,
    count: usize,
    array: *const ibv_data_buf,
) {
    // SAFETY: the verb's contract, by which each buffer is readable.
    unsafe {
        step(qp, |builder| {
            let mut list = List::new();
            convert(array, count as i64, &mut list, |part| {
                Source::from_raw(part.addr.cast(), part.length)
            })?;
            builder.set_data(Data::Inline(&list))
        })
    }
}

unsafe extern "C" fn set_ud_addr(qp: *mut ibv_qp_ex, ah: *mut ibv_ah, qpn: u32, qkey: u32) {
    // SAFETY: the verb's contract.
    unsafe { step(qp, |builder| builder.set_target(QpType::Ud, datagram_target(ah, qpn, qkey)?)) }
}

unsafe extern "C" fn set_xrc_srqn(qp: *mut ibv_qp_ex, srq: u32) {
    // SAFETY: the verb's contract.
    unsafe { step(qp, |builder| builder.set_target(QpType::XrcSend, Target::Srq(Srqn::new(srq)))) }
}

unsafe extern "C" fn set_ru_addr(qp: *mut ibv_qp_ex, ah: *mut ibv_ah_ex, index: c_uint) {
    // SAFETY: the verb's contract.
    unsafe { step(qp, |builder| builder.set_ru_address(ru_address(ah, index)?)) }
}

unsafe extern "C" fn set_job_key(qp: *mut ibv_qp_ex, jkey: u32) {
    // SAFETY: the verb's contract.
    unsafe { step(qp, |builder| builder.set_job_key(jkey)) }
}
