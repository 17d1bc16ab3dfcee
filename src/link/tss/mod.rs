//! Encrypting and authenticating UET packets (TSS), on every link.
//!
//! A packet is encrypted as it leaves, below the faults, and decrypted by the process that it is for. So
//! rings, relays and captures have only ciphertext, and no process has to trust its neighbours.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod keys;
mod opener;
mod replay;
mod sealer;
#[cfg(test)]
mod tests;

pub use opener::{Opener, Rejection, Rejections};
pub use replay::ReplayWindows;
pub use sealer::{OVERHEAD, Sealer, text_of};

use crate::wire::ip::{Envelope, Protocol};
use crate::wire::uet::tss;

#[inline]
pub fn is_encrypted(envelope: &Envelope, packet: &[u8]) -> bool {
    envelope.protocol != Protocol::Roce && tss::is_encrypted(packet)
}
