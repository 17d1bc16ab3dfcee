//! What only RU queue pairs have: more attributes at creation, semantics and attached regions.

use super::context::Context;
use super::entry::{self, input, output};
use super::gids;
use super::handle::Object;
use super::job::Key;
use super::mr::Registration;
use super::qp::QueuePair;
use super::qp_attr;
use super::sys::*;
use crate::host::{Result, ensure, error};
use crate::verbs::{Order, RuInit, Semantics, SemanticsMask, Usage};
use std::ffi::c_int;

pub const INIT_MASK: u32 = IBV_QP_INIT_ATTR_QP_ATTR
    | IBV_QP_INIT_ATTR_QP_SEMANTICS
    | IBV_QP_INIT_ATTR_SRC_ID
    | IBV_QP_INIT_ATTR_JKEY;

/// # Safety
/// The verb's contract, by which `attr` has the members that its `comp_mask` names.
pub unsafe fn init(
    context: *mut ibv_context,
    attr: *const ibv_qp_init_attr_ex,
    create_flags: u32,
) -> Result<RuInit> {
    gids::show_uet_types();
    let mut init = RuInit::default();
    // SAFETY: the caller's promise.
    unsafe {
        let has = |bit| (*attr).comp_mask & bit != 0;
        if create_flags & IBV_QP_CREATE_SOURCE_QPN != 0 {
            init.number = Some((*attr).source_qpn);
        }
        if has(IBV_QP_INIT_ATTR_JKEY) {
            init.job_key = Some(Key::within(context, (*attr).job_key)?.key.clone());
        }
        if has(IBV_QP_INIT_ATTR_SRC_ID) {
            init.src_id = (*attr).src_id;
        }
        if has(IBV_QP_INIT_ATTR_QP_SEMANTICS) {
            init.semantics = input((*attr).qp_semantics, "qp_semantics")?.into();
        }
        if has(IBV_QP_INIT_ATTR_QP_ATTR) {
            let first = input((*attr).qp_attr, "qp_attr")?;
            (init.attr, init.attr_mask) = qp_attr::from_c(first, (*attr).qp_attr_mask)?;
        }
    }
    Ok(init)
}

impl From<&ibv_qp_semantics> for Semantics {
    fn from(semantics: &ibv_qp_semantics) -> Self {
        Self {
            mask: SemanticsMask::from_bits_retain(semantics.comp_mask),
            order: Order::from_bits_retain(semantics.msg_order),
            max_raw_size: semantics.max_rdma_raw_size,
            max_war_size: semantics.max_rdma_war_size,
            max_waw_size: semantics.max_rdma_waw_size,
            max_pdu: semantics.max_pdu,
            imm_data_size: semantics.imm_data_size,
            usage: Usage::from_bits_retain(semantics.usage_flags),
        }
    }
}

impl From<Semantics> for ibv_qp_semantics {
    fn from(semantics: Semantics) -> Self {
        Self {
            comp_mask: semantics.mask.bits(),
            msg_order: semantics.order.bits(),
            max_rdma_raw_size: semantics.max_raw_size,
            max_rdma_war_size: semantics.max_war_size,
            max_rdma_waw_size: semantics.max_waw_size,
            max_pdu: semantics.max_pdu,
            imm_data_size: semantics.imm_data_size,
            usage_flags: semantics.usage.bits(),
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_qp_semantics(
    context: *mut ibv_context,
    qp_type: ibv_qp_type,
    port: u32,
    sgid_index: u8,
    semantics: *mut ibv_qp_semantics,
    len: usize,
) -> c_int {
    const SIZE: usize = size_of::<ibv_qp_semantics>();
    gids::show_uet_types();
    // SAFETY: the verb's contract, by which `semantics` has `len` bytes.
    entry::status("ibv_query_qp_semantics", || unsafe {
        let adapter = Context::of(context)?.adapter();
        ensure!(len >= SIZE, EINVAL, "qp_semantic_len is {len}; the structure has {SIZE} bytes");
        let place = output(semantics, "qp_semantics")?;
        if qp_type != IBV_QPT_RU {
            return Err(error!(EOPNOTSUPP, "only RU has semantics to query").expected());
        }
        *place = Semantics::query(adapter, port, sgid_index)?.into();
        semantics.add(1).cast::<u8>().write_bytes(0, len - SIZE);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_attach_mr(qp: *mut ibv_qp, mr: *mut ibv_mr) -> c_int {
    // SAFETY: the verb's contract.
    entry::status("ibv_attach_mr", || unsafe {
        let (pair, region) = (QueuePair::of(qp)?, Registration::within((*qp).context, mr)?);
        ensure!(!region.is_device_memory(), EINVAL, "an MR of device memory cannot be attached");
        pair.qp.attach_mr(&region.lock())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_detach_mr(qp: *mut ibv_qp, mr: *mut ibv_mr) -> c_int {
    // SAFETY: the verb's contract.
    entry::status("ibv_detach_mr", || unsafe {
        QueuePair::of(qp)?.qp.detach_mr(&Registration::within((*qp).context, mr)?.lock())
    })
}
