//! What only two Ferrule endpoints say to each other, in fields and opcodes that UET leaves free.
//!
//! An initiator opens each PDC with a no-op whose key is [`OPENING_KEY`]. A target that knows it
//! sets a reserved bit in its ACKs. Any other peer is *foreign*, and is sent none of the rest.

use super::ses::{Opcode, Request};
use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const OPENING_KEY: u64 = u64::from_be_bytes(*b"Ferrule\x01");

/// Asks the holder of a PIDonFEP whether it has a PDC. It is a SYN of that PDC, with the target's id
/// of it as the key. A holder that lacks it answers with an ACK from no PDC, whose data is an [`Absence`].
pub const HOLDER_QUERY: Opcode = Opcode(0x30);

/// Takes a request of a foreign PDC to the holder of its PIDonFEP, on the same address. It is a RUDI
/// request whose id is a [`Forwarder`], and whose payload is a [`Forwarded`] and the packet. The
/// response has the same before the packet's ACK, or before the packet itself if that named no delegate.
pub const FORWARDED: Opcode = Opcode(0x31);

/// Whether a SYN with this request comes from Ferrule.
pub fn is_ferrule_syn(request: &Request) -> bool {
    (request.opcode, request.key) == (Opcode::NO_OP, OPENING_KEY) || request.opcode == HOLDER_QUERY
}

/// Since when no process can have executed a packet of the PDC. Times are in nanoseconds.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Absence {
    /// Tells the sender's clock from others.
    pub clock: U64,
    pub since: U64,
    pub now: U64,
}

/// A foreign PDC's id at its target, and the endpoint that has it.
#[derive(Clone, Copy)]
pub struct Forwarder {
    pub pdc: u16,
    pub pid_on_fep: u16,
}

impl Forwarder {
    pub fn of(id: u32) -> Self {
        Self { pdc: (id >> 16) as u16, pid_on_fep: id as u16 & 0xfff }
    }

    pub fn id(self) -> u32 {
        u32::from(self.pdc) << 16 | u32::from(self.pid_on_fep)
    }
}

/// The holder returns it as it came, but for `delegate`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Forwarded {
    /// The initiator's GID, and the PDC's start PSN.
    pub initiator: [u8; 16],
    pub start: U32,
    /// Names the state that the holder keeps for the PDC; 0 if none is known.
    pub delegate: U32,
    /// Of the request.
    pub pid_on_fep: U16,
    pub entropy: U16,
    pub len: U16,
    pub ecn_marked: u8,
    pub reserved: u8,
}
