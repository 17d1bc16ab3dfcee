//! What an id tells the program about its route, and about how to set up its QP.

use super::address::DeviceAddr;
use super::id::{Id, Stage};
use super::request::write_address;
use crate::abi::sys::*;
use crate::host::{Result, bail, error};
use crate::transport::cm::{CmRoute, Terms};
use crate::verbs::{Access, AttrMask, QpType};
use crate::wire::infiniband;
use crate::wire::roce::Pkey;

/// RDMA_UDP_QKEY, which every UD queue pair of an id has.
pub const QKEY: u32 = 0x0123_4567;
const PORT: u8 = 1;

pub fn vector(device_addr: DeviceAddr, route: &CmRoute) -> ib_uverbs_ah_attr {
    let (dgid, dlid) = device_addr.name_of(route.dst);
    // Within an InfiniBand subnet there is no GRH.
    if infiniband::address_of_lid(dlid, device_addr.address) == Some(route.dst) {
        return ib_uverbs_ah_attr { dlid, port_num: PORT, ..Default::default() };
    }
    let grh = ib_uverbs_global_route {
        dgid,
        flow_label: route.flow_label,
        sgid_index: device_addr.gid_index(),
        hop_limit: route.hop_limit,
        traffic_class: route.traffic_class,
        reserved: 0,
    };
    ib_uverbs_ah_attr { grh, dlid, is_global: 1, port_num: PORT, ..Default::default() }
}

fn pkey_of(id: &Id, device_addr: DeviceAddr) -> Pkey {
    id.route.map_or(device_addr.pkey(), |route| route.pkey)
}

pub fn route(id: &Id) -> rdma_ucm_query_route_resp {
    const EXACTLY: u8 = 2;
    let mut out = rdma_ucm_query_route_resp {
        src_addr: id.local.map(write_address).unwrap_or_default(),
        dst_addr: id.remote.map(write_address).unwrap_or_default(),
        ..Default::default()
    };
    let Some(device_addr) = id.device_addr else { return out };
    (out.node_guid, out.port_num) = (device_addr.info().guid().to_be(), PORT);
    out.ibdev_index = device_addr.device as u32;
    let path = &mut out.ib_route[0];
    let (sgid, slid) = device_addr.name_of(device_addr.address);
    (path.sgid, path.slid, path.pkey) = (sgid, slid.to_be(), pkey_of(id, device_addr).0.to_be());
    let Some(route) = id.route else { return out };
    let (dgid, dlid) = device_addr.name_of(route.dst);
    (path.dgid, path.dlid) = (dgid, dlid.to_be());
    if id.stage != Stage::AddressResolved && route.mtu != 0 {
        *path = ib_user_path_rec {
            flow_label: route.flow_label.to_be(),
            reversible: 1,
            mtu: route.mtu.into(),
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
            numb_path: 1,
            mtu_selector: EXACTLY,
            rate_selector: EXACTLY,
            packet_life_time_selector: EXACTLY,
            // An ACK has to come back, so the time-out is twice this.
            packet_life_time: route.ack_timeout.saturating_sub(1),
            ..*path
        };
        out.num_paths = 1;
    }
    out
}

/// `rdma_init_qp_attr`
pub fn qp(id: &Id, state: u32) -> Result<ib_uverbs_qp_attr> {
    let device_addr = id.device_addr()?;
    let mut attr = ib_uverbs_qp_attr { qp_state: state, port_num: PORT, ..Default::default() };
    let (pkey, table) = (pkey_of(id, device_addr), &device_addr.info().pkeys);
    attr.pkey_index = table.iter().position(|&entry| entry == pkey).unwrap_or(0) as u16;
    let port = AttrMask::PKEY_INDEX | AttrMask::PORT;
    let mask = if id.kind == QpType::Ud {
        attr.qkey = QKEY;
        port | AttrMask::QKEY
    } else if let Stage::Connecting(_) = id.stage {
        let terms = id.with_connection(|manager, connection, _| {
            manager.terms(connection).ok_or_else(|| error!(EINVAL, "the connection has ended"))
        })?;
        match state {
            IBV_QPS_INIT => {
                attr.qp_access_flags = access(&terms).bits();
                port | AttrMask::ACCESS_FLAGS
            }
            _ => connected(&mut attr, device_addr, &terms, id.options.ack_timeout)?,
        }
    } else {
        port | AttrMask::ACCESS_FLAGS
    };
    attr.qp_attr_mask = (mask | AttrMask::STATE).bits();
    Ok(attr)
}

fn access(terms: &Terms) -> Access {
    let flush = Access::FLUSH_GLOBAL | Access::FLUSH_PERSISTENT;
    match terms.responder_resources {
        0 => Access::REMOTE_WRITE,
        _ => Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC | flush,
    }
}

fn connected(
    attr: &mut ib_uverbs_qp_attr,
    device_addr: DeviceAddr,
    terms: &Terms,
    ack_timeout: Option<u8>,
) -> Result<AttrMask> {
    use AttrMask as M;
    let Some((peer, send_psn)) = terms.peer else { bail!(EINVAL, "the peer has not answered yet") };
    let (always, if_reliable) = match attr.qp_state {
        IBV_QPS_RTR => {
            (attr.ah_attr, attr.path_mtu) =
                (vector(device_addr, &terms.route), terms.route.mtu.into());
            (attr.dest_qp_num, attr.rq_psn) = (peer.get(), terms.receive_psn.get());
            attr.max_dest_rd_atomic = terms.responder_resources;
            (
                M::AV | M::PATH_MTU | M::DEST_QPN | M::RQ_PSN,
                M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER,
            )
        }
        IBV_QPS_RTS => {
            (attr.sq_psn, attr.max_rd_atomic) = (send_psn.get(), terms.initiator_depth);
            (attr.retry_cnt, attr.rnr_retry) = (terms.retry_count, terms.rnr_retry_count);
            attr.timeout = ack_timeout.unwrap_or(terms.route.ack_timeout);
            (M::SQ_PSN, M::TIMEOUT | M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC)
        }
        state => bail!(EINVAL, "qp_state is {state}, and not INIT, RTR or RTS"),
    };
    Ok(if terms.kind == QpType::Uc {
        always
    } else {
        always | if_reliable.applicable_to(terms.kind)
    })
}
