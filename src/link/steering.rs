//! Which process a packet belongs to: once in Rust, and once as classic BPF for the kernel.

use crate::wire::Slot;
use crate::wire::ip::{IPV4_HEADER, Protocol};
use crate::wire::roce;
use crate::wire::uet::{Owner, pds, tss};
use libc::{
    BPF_A, BPF_ABS, BPF_ADD, BPF_ALU, BPF_AND, BPF_B, BPF_H, BPF_JA, BPF_JEQ, BPF_JGT, BPF_JMP,
};
use libc::{
    BPF_JGE, BPF_JSET, BPF_LD, BPF_LSH, BPF_MISC, BPF_RET, BPF_RSH, BPF_TAX, BPF_W, BPF_X,
    sock_filter,
};

const PDS_TYPE_SHIFT: u32 = 3;
const PDS_DEST_PDC: usize = 10;

/// The slot that a packet's numbers name: for an XRC request, that of its SRQ. Packets for QP 1,
/// for a multicast group or for a PDC that does not exist yet name none.
#[inline]
pub fn slot_of(protocol: Protocol, packet: &[u8]) -> Option<Slot> {
    match protocol {
        Protocol::Roce if roce::is_xrc_request(packet) => slot_of_srq(packet),
        Protocol::Roce => roce::dest_qp(packet)?.slot(),
        Protocol::UetUdp | Protocol::UetIp => {
            pds::named_pdc(packet).map(Slot::of_pdc).or_else(|| {
                let Owner::InSlot(slot) = tss::Header::parse(packet).ok()?.owner()? else {
                    return None;
                };
                Some(slot)
            })
        }
    }
}

#[inline(never)]
fn slot_of_srq(packet: &[u8]) -> Option<Slot> {
    roce::dest_qp(packet)?.slot().and(roce::XrcEth::of(packet)?.slot())
}

/// A socket's place in its `SO_REUSEPORT` group. Place 0 is the common socket.
pub fn place(slot: Slot) -> usize {
    usize::from(slot.number()) + 1
}

const fn step(code: u32, k: u32) -> sock_filter {
    jump(code, k, 0, 0)
}

/// Skips `jt` steps if the test holds, and `jf` if not.
const fn jump(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt, jf, k }
}

/// Leaves the [`place`] of a packet whose transport header starts at `at` in the accumulator, or
/// returns `unnamed`.
fn find_place(protocol: Protocol, at: u32, unnamed: u32) -> Vec<sock_filter> {
    let byte = |offset: usize| step(BPF_LD | BPF_B | BPF_ABS, at + offset as u32);
    let mut program = match protocol {
        Protocol::Roce => vec![
            step(BPF_LD | BPF_W | BPF_ABS, at + roce::DEST_QP_OFFSET as u32 - 1),
            step(BPF_ALU | BPF_AND, roce::Qpn::MULTICAST.get()),
            jump(BPF_JMP | BPF_JGT, roce::Qpn::GSI.get(), 1, 0),
            step(BPF_RET, unnamed),
            byte(0),
            jump(BPF_JMP | BPF_JGE, (*roce::XRC_OPCODES.start()).into(), 0, 8),
            jump(BPF_JMP | BPF_JGT, (*roce::XRC_OPCODES.end()).into(), 7, 0),
            jump(BPF_JMP | BPF_JGE, (*roce::XRC_RESPONSES.start()).into(), 0, 1),
            jump(BPF_JMP | BPF_JGT, (*roce::XRC_RESPONSES.end()).into(), 0, 5),
            // It has an XRCETH.
            byte(roce::BTH_LEN),
            jump(BPF_JMP | BPF_JSET, roce::UNSTEERED.into(), 0, 1),
            step(BPF_RET, unnamed),
            byte(roce::BTH_LEN + 1),
            step(BPF_JMP | BPF_JA, 1),
            byte(roce::DEST_QP_OFFSET),
        ],
        Protocol::UetUdp | Protocol::UetIp => vec![
            step(BPF_LD | BPF_W | BPF_ABS, at),
            jump(BPF_JMP | BPF_JEQ, tss::OUR_WORD, 0, 5),
            byte(tss::OWNER_OFFSET),
            step(BPF_ALU | BPF_RSH, 4),
            jump(BPF_JMP | BPF_JEQ, tss::NAMES_SLOT.into(), 0, 11),
            byte(tss::OWNER_OFFSET + 1),
            step(BPF_JMP | BPF_JA, 11),
            // It is in clear, or has no owner.
            byte(0),
            step(BPF_ALU | BPF_RSH, PDS_TYPE_SHIFT),
            step(BPF_MISC | BPF_TAX, 0),
            step(BPF_LD, 1),
            step(BPF_ALU | BPF_LSH | BPF_X, 0),
            jump(BPF_JMP | BPF_JSET, pds::REPLIES, 4, 0),
            jump(BPF_JMP | BPF_JSET, pds::REQUESTS, 0, 2),
            byte(1),
            jump(BPF_JMP | BPF_JSET, pds::SYN.into(), 0, 1),
            step(BPF_RET, unnamed),
            byte(PDS_DEST_PDC),
        ],
    };
    program.extend([step(BPF_ALU | BPF_RSH, 1), step(BPF_ALU | BPF_ADD, 1)]);
    program
}

/// Chooses the socket in a UDP group. It sees the UDP payload.
pub fn group_program(protocol: Protocol) -> Vec<sock_filter> {
    let mut program = find_place(protocol, 0, 0);
    program.push(step(BPF_RET | BPF_A, 0));
    program
}

const ACCEPT: u32 = u32::MAX;
const DROP: u32 = 0;

pub fn drop_all() -> Vec<sock_filter> {
    vec![step(BPF_RET, DROP)]
}

/// Filters a raw socket, which gets every packet of its IP protocol, and the IP header only on
/// IPv4. Given no slot, it accepts all on the port.
///
/// Over UDP, packets that name no slot are left to the group's common socket. Native UET has no
/// such socket, so every process gets a copy of them.
pub fn raw_filter(protocol: Protocol, is_ipv4: bool, slot: Option<Slot>) -> Vec<sock_filter> {
    let framing = if is_ipv4 { IPV4_HEADER as u32 } else { 0 };
    let unless_equal = |value| [jump(BPF_JMP | BPF_JEQ, value, 1, 0), step(BPF_RET, DROP)];
    let mut program = Vec::new();
    if let Some(port) = protocol.udp_port() {
        program.push(step(BPF_LD | BPF_H | BPF_ABS, framing + 2));
        program.extend(unless_equal(port.into()));
    }
    if let Some(slot) = slot {
        let unnamed = if protocol == Protocol::UetIp { ACCEPT } else { DROP };
        program.extend(find_place(protocol, framing + protocol.framing_len() as u32, unnamed));
        program.extend(unless_equal(place(slot) as u32));
    }
    program.push(step(BPF_RET, ACCEPT));
    program
}
