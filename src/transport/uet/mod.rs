//! Ultra Ethernet Transport: RU queue pairs over RUD and ROD, and the target's side of RUDI and UUD.
//!
//! An [`Endpoint`] holds the RU QPs of one PIDonFEP, and so of one PD, with the packet delivery
//! contexts (PDCs) that they share. A PDC opens with its first packet and closes when it has been
//! idle. It joins an `initiator`, which sends messages, to a `target`, which sends only responses
//! and the data of reads. A [`Finder`] says which endpoint a packet is for.

mod atomic;
mod channel;
mod connectionless;
mod directory;
mod endpoint;
mod entropy;
mod execute;
mod finder;
mod foreign;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod inbound;
mod initiator;
mod local;
mod message;
mod nscc;
mod outbound;
mod pdc;
mod placement;
mod qps;
mod read;
mod receiver;
mod starts;
mod table;
mod target;
#[cfg(test)]
mod tests;

pub use directory::Directory;
pub use endpoint::{Config, Endpoint};
pub use finder::{Finder, syn_claim};
pub use qps::QpKey;

use crate::host::clock::Time;

/// How many PSNs may be outstanding in one direction of a PDC.
const WINDOW: u32 = 1024;
/// A read of up to this many bytes is answered in its ACK.
const MAX_ACK_DATA: usize = 16;

/// What a PDC works with.
struct Io<'a, C> {
    now: Time,
    cx: &'a mut C,
    qps: &'a mut qps::Qps,
}

/// The link has no room for this peer now.
struct Blocked;
