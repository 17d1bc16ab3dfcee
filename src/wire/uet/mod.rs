//! Ultra Ethernet Transport packets: the PDS and SES headers and the CRC trailer.
//!
//! ```text
//! IP | UDP or entropy header | PDS | [SES | payload] | CRC-32C
//! ```

pub mod atomic;
pub mod pds;
mod psn;
pub mod ses;
#[cfg(test)]
mod tests;
pub mod tss;
pub mod vendor;

use std::net::IpAddr;

use arrayvec::ArrayVec;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Slot;
use super::crc::Crc;

pub use pds::Pds;
pub use psn::Psn;
pub use ses::Ses;

/// The length of the header that takes UDP's place in native framing.
pub const ENTROPY_HEADER_LEN: usize = 4;
/// Room for any PDS header followed by any SES header.
pub const MAX_HEADER_LEN: usize = 76;

/// The PDS and SES headers of one packet, as sent.
pub type HeaderBytes = ArrayVec<u8, MAX_HEADER_LEN>;

/// The header that precedes PDS in native framing.
pub fn entropy_header(entropy: u16) -> [u8; ENTROPY_HEADER_LEN] {
    (u32::from(entropy) << 16).to_be_bytes()
}

/// The CRC of what comes before the PDS header. The trailer continues it over the packet, and holds
/// it with its most significant byte first.
///
/// `framing` is the UDP header with a checksum of 0, or the entropy header.
pub fn header_crc(src: IpAddr, dst: IpAddr, framing: &[u8]) -> u32 {
    Crc::Castagnoli.append(0, &covered_headers(src, dst, framing))
}

/// What the CRC or the tag covers before the first transport header. There is room for a TSS header.
#[inline]
fn covered_headers(src: IpAddr, dst: IpAddr, framing: &[u8]) -> ArrayVec<u8, 56> {
    let mut head = ArrayVec::new();
    let mut append = |bytes: &[u8]| head.try_extend_from_slice(bytes).expect("IPv6 and UDP fit");
    for address in [src, dst] {
        match address {
            IpAddr::V4(address) => append(&address.octets()),
            IpAddr::V6(address) => append(&address.octets()),
        }
    }
    append(framing);
    head
}

/// The process that a packet is for, among those on its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    InSlot(Slot),
    WithPid(u16),
}

impl Owner {
    /// As far as the headers in clear say.
    pub fn of(packet: &[u8]) -> Option<Self> {
        if let Some(id) = pds::named_pdc(packet) {
            return Some(Self::InSlot(Slot::of_pdc(id)));
        }
        if tss::is_encrypted(packet) {
            return tss::Header::parse(packet).ok()?.owner();
        }
        match Packet::parse(packet).ok()? {
            Packet { pds: Pds::Rudi(rudi @ pds::Rudi { is_response: true, .. }), .. } => {
                Some(Self::InSlot(Slot::of_pdc(vendor::Forwarder::of(rudi.id).pdc)))
            }
            Packet { ses: Ses::Request(request), .. } => Some(Self::WithPid(request.pid_on_fep)),
            _ => None,
        }
    }
}

/// Why bytes are not a packet that we can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The packet ends inside a header.
    Truncated,
    /// A PDS type, SES format or SES version that we do not speak.
    Unsupported,
}

/// A packet from its PDS header up to its trailer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    pub pds: Pds,
    pub ses: Ses,
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    #[inline(always)]
    pub fn parse(mut bytes: &'a [u8]) -> Result<Self, Error> {
        let (pds, next_header) = Pds::parse(&mut bytes)?;
        let ses = Ses::parse(next_header, &mut bytes)?;
        Ok(Self { pds, ses, payload: bytes })
    }
}

/// Lays out a packet's headers. NACKs and control packets take `Ses::None`.
#[inline(always)]
pub fn headers(pds: &Pds, ses: &Ses) -> HeaderBytes {
    let mut bytes = HeaderBytes::new();
    pds.emit(ses.next_header(), &mut bytes);
    ses.emit(&mut bytes);
    bytes
}

#[inline]
fn take<T: FromBytes>(bytes: &mut &[u8]) -> Result<T, Error> {
    let (layout, rest) = T::read_from_prefix(bytes).map_err(|_| Error::Truncated)?;
    *bytes = rest;
    Ok(layout)
}

#[inline]
fn put<T: IntoBytes + Immutable>(bytes: &mut HeaderBytes, layout: T) {
    bytes.try_extend_from_slice(layout.as_bytes()).expect("MAX_HEADER_LEN covers every header");
}

/// `bit` if `set`, else 0.
fn flag<T: Default>(set: bool, bit: T) -> T {
    if set { bit } else { T::default() }
}
