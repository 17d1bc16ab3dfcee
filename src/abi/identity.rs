//! What a device says about itself, in the structures of `<infiniband/verbs.h>`.

use super::sys::*;
use crate::host::counters::{self, Counter};
use crate::host::interfaces::DeviceInfo;
use crate::host::profile::Profile;
use crate::host::settings::{Features, Limits};
use crate::verbs::{Operation, QpAttr, QpType, Remote};
use std::ffi::c_int;

/// There is no subnet manager, but a port that is active always names one.
pub fn sm_lid(profile: &Profile) -> u16 {
    profile.is_infiniband.into()
}

pub fn port_capabilities(profile: &Profile) -> u32 {
    IBV_PORT_CM_SUP | if profile.is_infiniband { 0 } else { IBV_PORT_IP_BASED_GIDS }
}

/// The kernel's bits, for which libibverbs has no names.
const IBV_DEVICE_FLUSH_GLOBAL: u64 = 1 << 38;
const IBV_DEVICE_ATOMIC_WRITE: u64 = 1 << 40;

macro_rules! named {
    ($($bit:ident $(if $feature:ident)?,)+) => {
        &[$((stringify!($bit), $bit as u64, Features::empty()$(.union(Features::$feature))?),)+]
    };
}

const CAPABILITIES: &[(&str, u64, Features)] = named![
    IBV_DEVICE_BAD_PKEY_CNTR,
    IBV_DEVICE_BAD_QKEY_CNTR,
    IBV_DEVICE_CURR_QP_STATE_MOD,
    IBV_DEVICE_PORT_ACTIVE_EVENT,
    IBV_DEVICE_SYS_IMAGE_GUID,
    IBV_DEVICE_RC_RNR_NAK_GEN,
    IBV_DEVICE_SRQ_RESIZE if SRQ_RESIZE,
    IBV_DEVICE_MEM_WINDOW if WINDOWS,
    IBV_DEVICE_XRC if XRC,
    IBV_DEVICE_MEM_MGT_EXTENSIONS,
    IBV_DEVICE_MEM_WINDOW_TYPE_2B if WINDOWS,
    IBV_DEVICE_FLUSH_GLOBAL if FLUSH,
    IBV_DEVICE_ATOMIC_WRITE if ATOMIC_WRITE,
    IBV_DEVICE_RU if RU,
    IBV_DEVICE_IMM64 if RU,
    IBV_DEVICE_KEY64 if RU,
    IBV_DEVICE_USER_RKEY if RU,
    IBV_DEVICE_MR_UNRESTRICTED if RU,
    IBV_DEVICE_MR_JOB_RESTRICTED if RU,
    IBV_DEVICE_MR_QP_RESTRICTED if RU,
    IBV_DEVICE_MR_QP_JOB_RESTRICTED if RU,
];

/// The bits of `device_cap_flags_ex` that are set, by name.
pub fn capabilities(limits: &Limits) -> impl Iterator<Item = (&'static str, u64)> {
    let present = CAPABILITIES.iter().filter(|(.., needed)| limits.has(*needed));
    present.map(|&(name, bit, _)| (name, bit))
}

pub fn capability_flags(limits: &Limits) -> u64 {
    capabilities(limits).fold(0, |all, (_, bit)| all | bit)
}

/// `enum ibv_odp_transport_cap_bits`: a type of QP has on-demand paging for all that it can do.
fn on_demand_operations(limits: &Limits, kind: QpType) -> u32 {
    // Older headers lack these two.
    const FLUSH: u32 = 1 << 6;
    const ATOMIC_WRITE: u32 = 1 << 7;

    let (remote, none) = (Remote { address: 0, key: 0 }, Features::empty());
    let sends = [
        (IBV_ODP_SUPPORT_SEND, Operation::Send { immediate: None }),
        (IBV_ODP_SUPPORT_WRITE, Operation::Write { remote, immediate: None }),
        (IBV_ODP_SUPPORT_READ, Operation::Read { remote }),
        (IBV_ODP_SUPPORT_ATOMIC, Operation::FetchAdd { remote, add: 0 }),
        (FLUSH, Operation::Flush { remote, len: 0, placement: 0, selectivity: 0 }),
        (ATOMIC_WRITE, Operation::AtomicWrite { remote }),
    ];
    let sends = sends.into_iter().filter(|(_, operation)| operation.is_valid_on(kind));
    let own_queue = (!kind.is_xrc()).then_some((IBV_ODP_SUPPORT_RECV, none));
    let receives = own_queue.into_iter().chain([(IBV_ODP_SUPPORT_SRQ_RECV, Features::SRQS)]);
    (sends.map(|(bit, operation)| (bit, operation.feature().unwrap_or(none))).chain(receives))
        .filter(|&(_, needed)| limits.has(Features::ON_DEMAND | kind.feature() | needed))
        .fold(0, |all, (bit, _)| all | bit)
}

fn odp_caps(limits: &Limits) -> ibv_odp_caps {
    let general = IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT;
    let general_caps = if limits.has(Features::ON_DEMAND) { general.into() } else { 0 };
    let mut caps = ibv_odp_caps { general_caps, ..Default::default() };
    caps.per_transport_caps.rc_odp_caps = on_demand_operations(limits, QpType::Rc);
    caps.per_transport_caps.uc_odp_caps = on_demand_operations(limits, QpType::Uc);
    caps.per_transport_caps.ud_odp_caps = on_demand_operations(limits, QpType::Ud);
    caps
}

pub fn device_attr(info: &DeviceInfo, limits: &Limits) -> ibv_device_attr_ex {
    /// Timestamps count nanoseconds.
    const CLOCK_KHZ: u64 = 1_000_000;
    /// 4.096 µs times two to this power, about 17 ms: a responder may have to wait for a CPU.
    const ACK_DELAY: u8 = 12;

    let int = |limit: u32| c_int::try_from(limit).unwrap_or(c_int::MAX);
    let (profile, capabilities) = (&info.profile, capability_flags(limits));
    let has_clock = limits.has(Features::TIMESTAMPS);
    let rd_atomic = u32::from(limits.max_rd_atomic);
    let mut orig_attr = ibv_device_attr {
        node_guid: info.guid().to_be(),
        sys_image_guid: info.guid().to_be(),
        max_mr_size: limits.max_mr_size,
        page_size_cap: 0xffff_f000,
        vendor_id: profile.vendor_id,
        vendor_part_id: profile.vendor_part_id,
        hw_ver: profile.hw_ver,
        device_cap_flags: capabilities as u32,
        max_qp: int(limits.max_qp),
        max_qp_wr: int(limits.max_qp_wr),
        max_sge: int(limits.max_sge),
        max_sge_rd: int(limits.max_sge),
        max_cq: int(limits.max_cq),
        max_cqe: int(limits.max_cqe),
        max_mr: int(limits.max_mr),
        max_pd: int(limits.max_pd),
        max_qp_rd_atom: int(rd_atomic),
        max_qp_init_rd_atom: int(rd_atomic),
        max_res_rd_atom: int(rd_atomic.saturating_mul(limits.max_qp)),
        atomic_cap: if limits.has(Features::ATOMICS) { IBV_ATOMIC_HCA } else { IBV_ATOMIC_NONE },
        max_mw: int(limits.max_mw),
        max_mcast_grp: int(limits.max_mcast_grp),
        max_mcast_qp_attach: int(limits.max_mcast_qp_attach),
        max_total_mcast_qp_attach: int(limits
            .max_mcast_grp
            .saturating_mul(limits.max_mcast_qp_attach)),
        max_ah: int(limits.max_ah),
        max_srq: int(limits.max_srq),
        max_srq_wr: int(limits.max_srq_wr),
        max_srq_sge: int(limits.max_srq_sge),
        max_pkeys: info.pkeys.len() as u16,
        local_ca_ack_delay: ACK_DELAY,
        phys_port_cnt: 1,
        ..Default::default()
    };
    orig_attr
        .fw_ver
        .iter_mut()
        .zip(profile.fw_ver.bytes())
        .for_each(|(place, byte)| *place = byte as _);
    ibv_device_attr_ex {
        orig_attr,
        odp_caps: odp_caps(limits),
        xrc_odp_caps: on_demand_operations(limits, QpType::XrcSend),
        completion_timestamp_mask: if has_clock { u64::MAX } else { 0 },
        hca_core_clock: if has_clock { CLOCK_KHZ } else { 0 },
        device_cap_flags_ex: capabilities,
        max_dm_size: limits.max_dm_size,
        phys_port_cnt_ex: 1,
        max_job_ids: limits.max_job_ids,
        max_job_keys: limits.max_job_keys,
        max_addr_entries: limits.max_addr_entries,
        ..Default::default()
    }
}

pub fn port_attr(info: &DeviceInfo, limits: &Limits, is_up: bool) -> ibv_port_attr {
    const PHYS_DISABLED: u8 = 3;
    const PHYS_LINK_UP: u8 = 5;
    const GRH_REQUIRED: u8 = 1;

    let profile = &info.profile;
    let (link_layer, flags) = match profile.is_infiniband {
        true => (IBV_LINK_LAYER_INFINIBAND, 0),
        false => (IBV_LINK_LAYER_ETHERNET, GRH_REQUIRED),
    };
    let count = |it| counters::of_device(&info.name).get(it).try_into().unwrap_or(u32::MAX);
    ibv_port_attr {
        state: if is_up { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
        phys_state: if is_up { PHYS_LINK_UP } else { PHYS_DISABLED },
        max_mtu: QpAttr::mtu_code(limits.max_mtu),
        active_mtu: QpAttr::mtu_code(info.active_mtu()),
        gid_tbl_len: profile.gid_table_len() as c_int,
        port_cap_flags: port_capabilities(profile),
        lid: info.lid(),
        sm_lid: sm_lid(profile),
        max_msg_sz: limits.max_msg_size,
        pkey_tbl_len: info.pkeys.len() as u16,
        // Of this process.
        bad_pkey_cntr: count(Counter::PkeyViolations),
        qkey_viol_cntr: count(Counter::QkeyViolations),
        max_vl_num: 1,
        active_width: profile.rate.width,
        active_speed: profile.rate.speed,
        link_layer: link_layer as u8,
        flags,
        ..Default::default()
    }
}
