//! A receive QP's attributes as the table keeps them. Its state and its PSN are kept apart.

use super::{DomainId, ReceiveQp};
use crate::verbs::{Access, AddressVector, AhAttr, QpAttr};
use crate::wire::infiniband::Addressing;
use crate::wire::ip::{self, Protocol};
use crate::wire::roce::Pkey;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const WORDS: usize = size_of::<Stored>() / size_of::<u64>();

/// It has what the indices into the GID and P_Key tables stand for, since another process may have
/// other tables.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Stored {
    domain: [u64; 2],
    dgid: [u8; 16],
    src: [u8; 16],
    dst: [u8; 16],
    number: u32,
    dest_qp_num: u32,
    sq_psn: u32,
    access: u32,
    flow_label: u32,
    dlid: u16,
    pkey_index: u16,
    pkey: u16,
    path_mtu: u8,
    max_dest_rd_atomic: u8,
    min_rnr_timer: u8,
    port_num: u8,
    timeout: u8,
    sgid_index: u8,
    hop_limit: u8,
    traffic_class: u8,
    sl: u8,
    src_path_bits: u8,
    static_rate: u8,
    is_global: u8,
    has_peer: u8,
    peer_hop_limit: u8,
    peer_traffic_class: u8,
    reserved: [u8; 3],
    peer_flow_label: u32,
}

pub fn pack(&ReceiveQp { number, domain, attr, peer }: &ReceiveQp) -> [u64; WORDS] {
    let ah = attr.ah;
    let mut stored = Stored {
        domain: domain.0,
        dgid: ah.dgid,
        number,
        dest_qp_num: attr.dest_qp_num,
        sq_psn: attr.sq_psn,
        access: attr.access.bits(),
        flow_label: ah.flow_label,
        dlid: ah.dlid,
        pkey_index: attr.pkey_index,
        pkey: attr.pkey.0,
        path_mtu: attr.path_mtu as u8,
        max_dest_rd_atomic: attr.max_dest_rd_atomic,
        min_rnr_timer: attr.min_rnr_timer,
        port_num: attr.port_num,
        timeout: attr.timeout,
        sgid_index: ah.sgid_index,
        hop_limit: ah.hop_limit,
        traffic_class: ah.traffic_class,
        sl: ah.sl,
        src_path_bits: ah.src_path_bits,
        static_rate: ah.static_rate,
        is_global: ah.is_global.into(),
        ..Stored::default()
    };
    if let Some(peer) = peer {
        (stored.has_peer, stored.src, stored.dst) = (1, ip::gid_of(peer.src), ip::gid_of(peer.dst));
        (stored.peer_hop_limit, stored.peer_traffic_class, stored.peer_flow_label) =
            (peer.hop_limit, peer.traffic_class, peer.flow_label);
    }
    zerocopy::transmute!(stored)
}

/// Any words give attributes that do no harm.
pub fn unpack(words: [u64; WORDS]) -> ReceiveQp {
    let stored: Stored = zerocopy::transmute!(words);
    let (src, dst) = (ip::address_of(stored.src), ip::address_of(stored.dst));
    let has_peer = stored.has_peer != 0 && src.is_ipv4() == dst.is_ipv4();
    let ah = AhAttr {
        dgid: stored.dgid,
        flow_label: stored.flow_label,
        sgid_index: stored.sgid_index,
        hop_limit: stored.hop_limit,
        traffic_class: stored.traffic_class,
        dlid: stored.dlid,
        sl: stored.sl,
        src_path_bits: stored.src_path_bits,
        static_rate: stored.static_rate,
        is_global: stored.is_global != 0,
        port_num: if has_peer { stored.port_num } else { 0 },
    };
    let attr = QpAttr {
        ah,
        dest_qp_num: stored.dest_qp_num,
        sq_psn: stored.sq_psn,
        access: Access::from_bits_retain(stored.access),
        pkey_index: stored.pkey_index,
        pkey: Pkey(stored.pkey),
        path_mtu: stored.path_mtu.clamp(1, 5).into(),
        max_dest_rd_atomic: stored.max_dest_rd_atomic,
        min_rnr_timer: stored.min_rnr_timer,
        port_num: stored.port_num,
        timeout: stored.timeout,
        ..QpAttr::default()
    };
    let peer = has_peer.then_some(AddressVector {
        src,
        dst,
        protocol: Protocol::Roce,
        // Only datagrams use it.
        addressing: Addressing::empty(),
        traffic_class: stored.peer_traffic_class,
        hop_limit: stored.peer_hop_limit,
        flow_label: stored.peer_flow_label,
    });
    ReceiveQp { number: stored.number, domain: DomainId(stored.domain), attr, peer }
}
