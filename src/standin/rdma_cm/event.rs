//! Events, and how each looks to librdmacm.

use super::attributes::{self, QKEY};
use super::id::Id;
use crate::abi::sys::*;
use crate::transport::cm::{CmRoute, Event, Offer};
use crate::verbs::QpType;
use crate::wire::cm::SidrRep;
use crate::wire::roce::Qpn;
use std::net::IpAddr;

// `enum rdma_cm_event_type`, which the kernel's headers leave to librdmacm's.
pub const ADDR_RESOLVED: u32 = 0;
pub const ADDR_ERROR: u32 = 1;
pub const ROUTE_RESOLVED: u32 = 2;
const CONNECT_REQUEST: u32 = 4;
const CONNECT_RESPONSE: u32 = 5;
const UNREACHABLE: u32 = 7;
const REJECTED: u32 = 8;
const ESTABLISHED: u32 = 9;
const DISCONNECTED: u32 = 10;
const MULTICAST_JOIN: u32 = 12;
const TIMEWAIT_EXIT: u32 = 15;
pub const USER: u32 = 18;
pub const INTERNAL: u32 = 19;

/// An event that the program has not read.
pub enum Pending {
    Plain { event: u32, status: i32, argument: [u32; 2] },
    Joined { handle: u32, group: IpAddr },
    Connection(Event),
}

impl Pending {
    pub fn plain(event: u32, status: i32) -> Self {
        Self::Plain { event, status, argument: [0; 2] }
    }

    /// All but whom it is for.
    pub fn describe(&self, id: &Id) -> rdma_ucm_event_resp {
        let mut out = rdma_ucm_event_resp::default();
        let (event, status) = match self {
            &Self::Plain { event, status, argument: [qp_num, qkey] } => {
                out.param.conn = rdma_ucm_conn_param { qp_num, qkey, ..Default::default() };
                (event, status)
            }
            &Self::Joined { group, .. } => {
                let route = id.device_addr.map(|device_addr| CmRoute {
                    traffic_class: id.options.traffic_class,
                    ..device_addr.route_to(group)
                });
                out.param.ud = datagram(id, route, (Qpn::MULTICAST, QKEY), &[]);
                (MULTICAST_JOIN, 0)
            }
            Self::Connection(event) => describe_connection(event, id, &mut out),
        };
        (out.event, out.status) = (event, status as u32);
        out
    }
}

fn describe_connection(event: &Event, id: &Id, out: &mut rdma_ucm_event_resp) -> (u32, i32) {
    match event {
        Event::Request { offer, .. } if offer.kind == QpType::Ud => {
            out.param.ud = datagram(id, None, (offer.qpn, offer.qkey), &offer.private_data);
            (CONNECT_REQUEST, 0)
        }
        Event::Request { offer, .. } => {
            out.param.conn = connected(offer);
            (CONNECT_REQUEST, 0)
        }
        Event::Reply(offer) => {
            out.param.conn = connected(offer);
            (CONNECT_RESPONSE, 0)
        }
        Event::Established => (ESTABLISHED, 0),
        Event::Rejected { reason, private_data } => {
            out.param.conn = connected(&Offer::bare(id.kind, private_data));
            (REJECTED, (*reason).into())
        }
        &Event::Resolved { status, qpn, qkey, ref private_data } => {
            let is_valid = status == SidrRep::VALID;
            out.param.ud = datagram(id, id.route.filter(|_| is_valid), (qpn, qkey), private_data);
            (if is_valid { ESTABLISHED } else { UNREACHABLE }, status.into())
        }
        Event::Unreachable => (UNREACHABLE, -libc::ETIMEDOUT),
        Event::Disconnected { timed_out: false } => (DISCONNECTED, 0),
        Event::Disconnected { timed_out: true } => (DISCONNECTED, -libc::ETIMEDOUT),
        Event::TimeWaitOver => (TIMEWAIT_EXIT, 0),
    }
}

fn padded(data: &[u8]) -> ([u8; 256], u8) {
    let mut bytes = [0; 256];
    bytes[..data.len()].copy_from_slice(data);
    (bytes, data.len() as u8)
}

fn connected(offer: &Offer) -> rdma_ucm_conn_param {
    let (private_data, private_data_len) = padded(&offer.private_data);
    rdma_ucm_conn_param {
        qp_num: offer.qpn.get(),
        private_data,
        private_data_len,
        srq: offer.srq.into(),
        responder_resources: offer.responder_resources,
        initiator_depth: offer.initiator_depth,
        flow_control: offer.flow_control.into(),
        retry_count: offer.retry_count,
        rnr_retry_count: offer.rnr_retry_count,
        ..Default::default()
    }
}

fn datagram(
    id: &Id,
    route: Option<CmRoute>,
    (qpn, qkey): (Qpn, u32),
    data: &[u8],
) -> rdma_ucm_ud_param {
    let (private_data, private_data_len) = padded(data);
    let vector = id
        .device_addr
        .zip(route)
        .map(|(device_addr, route)| attributes::vector(device_addr, &route));
    rdma_ucm_ud_param {
        qp_num: qpn.get(),
        qkey,
        ah_attr: vector.unwrap_or_default(),
        private_data,
        private_data_len,
        ..Default::default()
    }
}
