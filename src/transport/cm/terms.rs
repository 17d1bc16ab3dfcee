//! What the two ends of a connection offer, and what they settle on.

use crate::transport::Path;
use crate::verbs::QpType;
use crate::wire::cm::{CommId, IpHeader, Rep, Req};
use crate::wire::ip::{DEFAULT_HOP_LIMIT, Envelope, Protocol};
use crate::wire::roce::{Pkey, Psn, Qpn};
use std::net::IpAddr;

/// The way from us to the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CmRoute {
    pub src: IpAddr,
    pub dst: IpAddr,
    /// Our own.
    pub pkey: Pkey,
    /// `enum ibv_mtu`
    pub mtu: u8,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub flow_label: u32,
    /// The QP's `timeout`.
    pub ack_timeout: u8,
}

impl CmRoute {
    /// About half a second, as in Linux.
    pub const DEFAULT_ACK_TIMEOUT: u8 = 17;

    pub fn new(src: IpAddr, dst: IpAddr, pkey: Pkey, mtu: u8) -> Self {
        let (hop_limit, ack_timeout) = (DEFAULT_HOP_LIMIT, Self::DEFAULT_ACK_TIMEOUT);
        Self { src, dst, pkey, mtu, traffic_class: 0, hop_limit, flow_label: 0, ack_timeout }
    }

    /// Where messages for the connection that the peer calls `id` go.
    pub fn path(&self, id: CommId) -> Path {
        // The source port that Soft-RoCE derives from QP number 1.
        const SRC_PORT: u16 = 0xd872;
        let envelope = Envelope {
            protocol: Protocol::Roce,
            src: self.src,
            dst: self.dst,
            src_port: SRC_PORT,
            traffic_class: self.traffic_class,
            hop_limit: DEFAULT_HOP_LIMIT,
        };
        Path { envelope, slot: id.slot() }
    }
}

/// One end's QP and wishes: `struct rdma_conn_param`. In a peer's offer the two depths are
/// already swapped, so that they are what we would need to match it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    pub kind: QpType,
    pub qpn: Qpn,
    /// UD only.
    pub qkey: u32,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: bool,
    pub retry_count: u8,
    /// For the other end's QP.
    pub rnr_retry_count: u8,
    pub srq: bool,
    pub private_data: Vec<u8>,
}

impl Offer {
    /// An offer of nothing but private data.
    pub fn bare(kind: QpType, private_data: &[u8]) -> Self {
        Self {
            kind,
            qpn: Qpn::default(),
            qkey: 0,
            responder_resources: 0,
            initiator_depth: 0,
            flow_control: false,
            retry_count: 0,
            rnr_retry_count: 0,
            srq: false,
            private_data: private_data.to_vec(),
        }
    }

    pub(super) fn of_request(kind: QpType, req: &Req) -> Self {
        Self {
            qpn: req.qpn,
            responder_resources: req.initiator_depth,
            initiator_depth: req.responder_resources,
            flow_control: req.flow_control,
            retry_count: req.retry_count,
            rnr_retry_count: req.rnr_retry_count,
            srq: req.srq,
            ..Self::bare(kind, &req.private_data[IpHeader::LEN..])
        }
    }

    pub(super) fn of_reply(kind: QpType, rep: &Rep) -> Self {
        Self {
            qpn: if kind == QpType::XrcSend { rep.xrc_qpn } else { rep.qpn },
            responder_resources: rep.initiator_depth,
            initiator_depth: rep.responder_resources,
            flow_control: rep.flow_control,
            rnr_retry_count: rep.rnr_retry_count,
            srq: rep.srq,
            ..Self::bare(kind, &rep.private_data)
        }
    }
}

/// The attributes that our QP needs for a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub kind: QpType,
    pub route: CmRoute,
    pub receive_psn: Psn,
    /// The peer's QP and the PSN that it expects, once it has told us.
    pub peer: Option<(Qpn, Psn)>,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
}

impl Terms {
    pub(super) fn new(id: CommId, route: CmRoute, offer: &Offer) -> Self {
        Self {
            kind: offer.kind,
            route,
            receive_psn: starting_psn(id),
            peer: None,
            responder_resources: offer.responder_resources,
            initiator_depth: offer.initiator_depth,
            retry_count: offer.retry_count,
            rnr_retry_count: 0,
        }
    }

    /// Takes in the peer's offer.
    pub(super) fn agree(&mut self, offer: &Offer, psn: Psn) {
        self.peer = Some((offer.qpn, psn));
        self.responder_resources = offer.responder_resources;
        self.initiator_depth = offer.initiator_depth;
        self.rnr_retry_count = offer.rnr_retry_count;
    }
}

/// As random as the id. Every release of Ferrule derives it this way, which is how one knows
/// another without a private field on the wire; see `watch`.
pub(super) fn starting_psn(id: CommId) -> Psn {
    Psn::new(id.0.wrapping_mul(0x9e37_79b1) >> 8)
}
