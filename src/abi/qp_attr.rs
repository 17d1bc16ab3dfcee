//! The conversions of a queue pair's attributes.

use super::sys::*;
use crate::host::{Result, bail, error};
use crate::verbs::{Access, AttrMask, QpAttr, QpCaps, QpState, QpType};

pub fn qp_type(number: ibv_qp_type) -> Result<QpType> {
    Ok(match number {
        IBV_QPT_RC => QpType::Rc,
        IBV_QPT_UC => QpType::Uc,
        IBV_QPT_UD => QpType::Ud,
        IBV_QPT_XRC_SEND => QpType::XrcSend,
        IBV_QPT_XRC_RECV => QpType::XrcRecv,
        IBV_QPT_RU => QpType::Ru,
        IBV_QPT_RAW_PACKET | IBV_QPT_DRIVER => {
            return Err(error!(
                EOPNOTSUPP,
                "qp_type is {number}; the device has RC, UC, UD, XRC and RU"
            )
            .expected());
        }
        _ => bail!(EINVAL, "qp_type is {number}, not an IBV_QPT_ value"),
    })
}

impl From<ibv_qp_cap> for QpCaps {
    fn from(cap: ibv_qp_cap) -> Self {
        let ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } =
            cap;
        Self { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
    }
}

impl From<QpCaps> for ibv_qp_cap {
    fn from(caps: QpCaps) -> Self {
        let QpCaps { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } = caps;
        Self { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
    }
}

/// Reads a change. Members outside the mask may hold anything, so nothing may depend on them:
/// librdmacm leaves them uninitialised, and a memory checker would blame the program.
pub fn from_c(attr: &ibv_qp_attr, mask: i32) -> Result<(QpAttr, AttrMask)> {
    let mask = AttrMask::from_bits_retain(mask as u32);
    let state = |bit, name, number: ibv_qp_state| {
        if !mask.contains(bit) {
            return Ok(QpState::default());
        }
        let state = QpState::ALL.get(number as usize).copied();
        state.ok_or_else(|| error!(EINVAL, "{name} is {number}, which is no state"))
    };
    let attr = QpAttr {
        state: state(AttrMask::STATE, "qp_state", attr.qp_state)?,
        cur_state: state(AttrMask::CUR_STATE, "cur_qp_state", attr.cur_qp_state)?,
        path_mtu: attr.path_mtu,
        path_mig_state: attr.path_mig_state,
        qkey: attr.qkey,
        rq_psn: attr.rq_psn,
        sq_psn: attr.sq_psn,
        dest_qp_num: attr.dest_qp_num,
        access: Access::from_bits_retain(attr.qp_access_flags),
        ah: (&attr.ah_attr).into(),
        pkey_index: attr.pkey_index,
        en_sqd_async_notify: attr.en_sqd_async_notify != 0,
        max_rd_atomic: attr.max_rd_atomic,
        max_dest_rd_atomic: attr.max_dest_rd_atomic,
        min_rnr_timer: attr.min_rnr_timer,
        port_num: attr.port_num,
        timeout: attr.timeout,
        retry_cnt: attr.retry_cnt,
        rnr_retry: attr.rnr_retry,
        ..QpAttr::default()
    };
    Ok((attr, mask))
}

pub fn to_c(attr: &QpAttr, caps: QpCaps) -> ibv_qp_attr {
    let mut answer = ibv_qp_attr {
        qp_state: attr.state as u32,
        cur_qp_state: attr.state as u32,
        path_mtu: attr.path_mtu,
        path_mig_state: attr.path_mig_state,
        qkey: attr.qkey,
        rq_psn: attr.rq_psn,
        sq_psn: attr.sq_psn,
        dest_qp_num: attr.dest_qp_num,
        qp_access_flags: attr.access.bits(),
        cap: caps.into(),
        pkey_index: attr.pkey_index,
        en_sqd_async_notify: attr.en_sqd_async_notify.into(),
        sq_draining: attr.sq_draining.into(),
        max_rd_atomic: attr.max_rd_atomic,
        max_dest_rd_atomic: attr.max_dest_rd_atomic,
        min_rnr_timer: attr.min_rnr_timer,
        port_num: attr.port_num,
        timeout: attr.timeout,
        retry_cnt: attr.retry_cnt,
        rnr_retry: attr.rnr_retry,
        ..Default::default()
    };
    answer.ah_attr.set(&attr.ah);
    answer
}
