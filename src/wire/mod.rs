//! Packet layouts and checksums. Nothing here has state.
#![forbid(unsafe_code)]

#[cfg(test)]
pub(crate) mod captures;
pub mod cm;
pub mod crc;
pub mod icrc;
pub mod infiniband;
pub mod ip;
pub mod local;
pub mod roce;
mod slot;
pub mod uet;

pub use slot::{Slot, SlotSet};

/// The longest run of transport headers that any packet we accept can have.
pub const MAX_HEADER: usize = 96;
/// The largest payload of one packet.
pub const MAX_PAYLOAD: usize = 4096;
/// Leaves room for encryption, and for a UET packet that is forwarded inside another.
pub const MAX_PACKET: usize = MAX_PAYLOAD + 256;
/// Both protocols end a packet with a 32-bit checksum.
pub const TRAILER: usize = 4;
