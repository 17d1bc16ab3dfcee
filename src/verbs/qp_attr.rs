//! A QP's attributes, and which of them each state change needs and allows (IBTA 11.2.5.2).

use super::adapter::Adapter;
use super::address::AhAttr;
use super::types::{Access, QpState, QpType};
use crate::host::{Result, bail, ensure};
use crate::wire::roce::Pkey;

bitflags::bitflags! {
    /// `enum ibv_qp_attr_mask`
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct AttrMask: u32 {
        const STATE = 1 << 0;
        const CUR_STATE = 1 << 1;
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        const ACCESS_FLAGS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const AV = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRY_CNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RQ_PSN = 1 << 12;
        const MAX_QP_RD_ATOMIC = 1 << 13;
        const ALT_PATH = 1 << 14;
        const MIN_RNR_TIMER = 1 << 15;
        const SQ_PSN = 1 << 16;
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        const PATH_MIG_STATE = 1 << 18;
        const CAP = 1 << 19;
        const DEST_QPN = 1 << 20;
        const RATE_LIMIT = 1 << 25;
    }
}

impl std::fmt::Display for AttrMask {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut names: Vec<_> =
            self.iter_names().map(|(name, _)| format!("IBV_QP_{name}")).collect();
        let unknown = self.bits() & !Self::all().bits();
        names.extend((unknown != 0).then(|| format!("{unknown:#x}")));
        f.write_str(&names.join(" | "))
    }
}

/// `struct ibv_qp_attr`, without the alternate path that this device does not have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpAttr {
    pub state: QpState,
    /// The state that the caller takes the QP to be in.
    pub cur_state: QpState,
    /// `enum ibv_mtu`
    pub path_mtu: u32,
    /// `enum ibv_mig_state`
    pub path_mig_state: u32,
    pub qkey: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub dest_qp_num: u32,
    pub access: Access,
    pub ah: AhAttr,
    pub pkey_index: u16,
    /// What the port's table has there.
    pub pkey: Pkey,
    pub en_sqd_async_notify: bool,
    pub sq_draining: bool,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
}

impl AttrMask {
    const RETRIES: Self = Self::RETRY_CNT.union(Self::RNR_RETRY).union(Self::MAX_QP_RD_ATOMIC);
    const RESPONDER: Self = Self::MAX_DEST_RD_ATOMIC.union(Self::MIN_RNR_TIMER);

    /// Without those of the half that an XRC QP lacks. Linux ignores them, and programs rely on that.
    pub fn applicable_to(self, kind: QpType) -> Self {
        match kind {
            QpType::XrcSend => self - Self::RESPONDER,
            QpType::XrcRecv => self - Self::RETRIES,
            _ => self,
        }
    }
}

/// The attributes that a state change needs and those that it also allows, besides the state.
/// `None` if there is no such change.
fn transition(kind: QpType, from: QpState, to: QpState) -> Option<(AttrMask, AttrMask)> {
    use {AttrMask as M, QpState::*};
    let none = M::empty();
    let port = M::PKEY_INDEX | M::PORT;
    let migration = M::ALT_PATH | M::PATH_MIG_STATE;
    let connection = M::AV | M::PATH_MTU | M::DEST_QPN | M::RQ_PSN;
    let (requester, responder) = (M::TIMEOUT | M::RETRIES, M::RESPONDER);
    let running = M::CUR_STATE | M::QKEY | M::ACCESS_FLAGS | M::MIN_RNR_TIMER | migration;
    let (needed, allowed) = match (from, to) {
        (_, Reset | Error) => (none, none),
        (Reset, Init) => (port | M::QKEY | M::ACCESS_FLAGS, none),
        (Init, Init) => (none, port | M::QKEY | M::ACCESS_FLAGS),
        (Init, Rtr) => {
            (connection | responder, M::PKEY_INDEX | M::QKEY | M::ACCESS_FLAGS | M::ALT_PATH)
        }
        (Rtr, Rts) => (M::SQ_PSN | requester, running),
        (Rts | Sqd, Rts) => (none, running),
        (Rts, Sqd) => (none, M::EN_SQD_ASYNC_NOTIFY),
        (Sqd, Sqd) if kind == QpType::Rc || kind.is_xrc() => {
            (none, port | M::AV | M::ACCESS_FLAGS | requester | responder | migration)
        }
        (Sqd, Sqd) => (none, M::PKEY_INDEX | M::QKEY | M::AV | M::ACCESS_FLAGS | migration),
        (Sqe, Rts) => (none, M::CUR_STATE | M::QKEY | M::ACCESS_FLAGS),
        _ => return None,
    };
    let foreign = match kind {
        QpType::Ud => M::ACCESS_FLAGS | connection | migration | requester | responder,
        QpType::Uc => M::QKEY | requester | responder,
        _ => M::QKEY,
    };
    Some(((needed - foreign).applicable_to(kind), allowed - foreign))
}

/// Checks that `mask` suits a RoCE QP's change of state.
pub(super) fn check_transition(
    kind: QpType,
    from: QpState,
    to: QpState,
    mask: AttrMask,
) -> Result<()> {
    let Some((needed, allowed)) = transition(kind, from, to) else {
        bail!(
            EINVAL,
            "there is no change from {from:?} to {to:?}; the way up is Reset, Init, Rtr, Rts"
        );
    };
    let (missing, extra) = (needed - mask, mask - needed - allowed - AttrMask::STATE);
    ensure!(missing.is_empty(), EINVAL, "{from:?} to {to:?} on {kind:?} also needs {missing}");
    ensure!(extra.is_empty(), EINVAL, "{from:?} to {to:?} on {kind:?} does not take {extra}");
    Ok(())
}

impl QpAttr {
    /// The path MTU in bytes.
    #[inline]
    pub fn mtu(&self) -> u32 {
        128 << self.path_mtu
    }

    /// The `enum ibv_mtu` for a number of bytes.
    pub fn mtu_code(bytes: u32) -> u32 {
        bytes.ilog2() - 7
    }

    /// These attributes with the fields in `mask`, other than the state, taken from `new`.
    pub(super) fn updated(&self, new: &Self, mask: AttrMask, adapter: &Adapter) -> Result<Self> {
        ensure!(
            !(mask.contains(AttrMask::ALT_PATH)
                || mask.contains(AttrMask::PATH_MIG_STATE) && new.path_mig_state != 0),
            EOPNOTSUPP,
            "there is no automatic path migration"
        );
        let mut merged = *self;
        macro_rules! take {
            ($($bit:ident $field:ident $(<= $limit:expr)?,)+) => {$(
                if mask.contains(AttrMask::$bit) {
                    $(ensure!(
                        new.$field <= $limit,
                        EINVAL,
                        "{} is {}; the most is {}", stringify!($field), new.$field, $limit
                    );)?
                    merged.$field = new.$field;
                }
            )+};
        }
        take! {
            EN_SQD_ASYNC_NOTIFY en_sqd_async_notify,
            ACCESS_FLAGS access,
            PORT port_num,
            PKEY_INDEX pkey_index,
            QKEY qkey,
            AV ah,
            PATH_MTU path_mtu,
            TIMEOUT timeout <= 31,
            RETRY_CNT retry_cnt <= 7,
            RNR_RETRY rnr_retry <= 7,
            MIN_RNR_TIMER min_rnr_timer <= 31,
            MAX_QP_RD_ATOMIC max_rd_atomic <= adapter.limits.max_rd_atomic,
            MAX_DEST_RD_ATOMIC max_dest_rd_atomic <= adapter.limits.max_rd_atomic,
            RQ_PSN rq_psn,
            SQ_PSN sq_psn,
            DEST_QPN dest_qp_num,
        }
        for number in [&mut merged.rq_psn, &mut merged.sq_psn, &mut merged.dest_qp_num] {
            *number &= 0x00ff_ffff;
        }

        if mask.contains(AttrMask::PORT) {
            adapter.check_port(new.port_num.into())?;
        }
        if mask.contains(AttrMask::PKEY_INDEX) {
            merged.pkey = adapter.pkey(new.pkey_index)?;
        }
        let access = merged.access.bits();
        ensure!(
            Access::from_bits(access).is_some(),
            EINVAL,
            "qp_access_flags {access:#x} are unknown"
        );
        if mask.contains(AttrMask::PATH_MTU) {
            // One above the active MTU is taken, as Soft-RoCE takes it. Only a wire can fail it.
            let (code, most) = (new.path_mtu, adapter.limits.max_mtu);
            ensure!((1..=5).contains(&code), EINVAL, "path_mtu is {code}, not an IBV_MTU_ value");
            ensure!(new.mtu() <= most, EINVAL, "path_mtu is {}; max_mtu is {most}", new.mtu());
        }
        Ok(merged)
    }
}
