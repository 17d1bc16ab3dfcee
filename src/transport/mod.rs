//! The protocols, as state machines.
//!
//! Each takes packets, work requests and the time, and gives packets, completions and its next
//! deadline. None has a socket, a clock or a thread.
#![forbid(unsafe_code)]

mod ack_delay;
pub mod cm;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod roce;
#[cfg(any(test, fuzzing))]
pub mod sim;
pub mod uet;

pub use ack_delay::AckDelay;

use crate::memory::{Dest, Source};
use crate::verbs::Denial;
use crate::wire::Slot;
use crate::wire::ip::Envelope;

/// Where a packet goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub envelope: Envelope,
    /// The process at the destination, if the packet's own numbers name it.
    pub slot: Option<Slot>,
}

/// A packet that has arrived and passed its checksum.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    pub envelope: Envelope,
    /// A private copy of the start of `bytes`, long enough for any header. Headers are parsed
    /// from here only, since a peer can still change a shared ring.
    pub head: &'a [u8],
    /// From the first transport header up to the trailer.
    pub bytes: Source<'a>,
}

impl<'a> Packet<'a> {
    /// For bytes that nobody else can change.
    #[inline]
    pub fn new(envelope: Envelope, bytes: &'a [u8]) -> Self {
        Self {
            envelope,
            head: &bytes[..bytes.len().min(crate::wire::MAX_HEADER)],
            bytes: bytes.into(),
        }
    }
}

/// Why a packet was not sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotSent {
    /// The link to that peer has no room now. Others may have.
    Blocked,
    /// Its payload could not be read.
    Denied(Denial),
}

/// Takes the packets that a transport sends. Success promises no delivery.
pub trait Outlet {
    /// Sends `header` and `payload_len` bytes that `fill` copies straight into the link's
    /// buffer. The link adds RoCE's padding and the trailer.
    ///
    /// The link may take a lock that other senders hold while they lock a PD's keys. So keys are
    /// locked inside `fill`, and never around this call.
    fn send(
        &mut self,
        path: &Path,
        header: &[u8],
        payload_len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), Denial>,
    ) -> Result<(), NotSent>;

    /// Whether the peer sees each packet as it is sent, rather than an ACK together with its answer.
    fn is_piecemeal(&self) -> bool {
        true
    }

    /// Sends a packet whose payload is at hand.
    #[inline]
    fn send_bytes(
        &mut self,
        path: &Path,
        header: &[u8],
        payload: Source<'_>,
    ) -> Result<(), NotSent> {
        self.send(path, header, payload.len(), |dest| {
            dest.copy_from(payload);
            Ok(())
        })
    }
}
