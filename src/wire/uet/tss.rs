//! The header of the transport security sublayer (TSS), which stays in clear.
//!
//! ```text
//! IP | UDP or entropy header | TSS | encrypted PDS, SES and payload | tag
//! ```
//!
//! With the PDS header hidden, nothing would say which process a packet is for. So Ferrule counts in the
//! low 32 bits of the counter only, and names the [`Owner`] in the 16 above.

use super::{Error, Owner, covered_headers, flag, take};
use crate::wire::Slot;
use crate::wire::ip::Envelope;
use arrayvec::ArrayVec;
use zerocopy::network_endian::{U32, U64};

const TYPE: u32 = 1;
const HAS_SSI: u32 = 1 << 26;
const SECOND_KEY: u32 = 1 << 24;
const SDI_MASK: u32 = 0xff_ffff;
const COUNTER_MASK: u64 = (1 << 48) - 1;

/// The only secure domain, as in the reference implementation.
pub const SDI: u32 = 1;
/// Of a header with an SSI, which all of ours have.
pub const HEADER_LEN: usize = 16;
pub const TAG_LEN: usize = 16;

/// The first word of our headers.
pub const OUR_WORD: u32 = TYPE << 27 | HAS_SSI | SDI;
/// Where their 16 bits of owner are. The top four say what the others hold: a slot in bits 7 to 1,
/// or a PIDonFEP.
pub const OWNER_OFFSET: usize = 10;
pub const NAMES_SLOT: u16 = 0xe;
const NAMES_PID: u16 = 0xf;
/// The bits beside a slot, which may be anything.
const BESIDE_SLOT: u16 = 0x0f01;

#[inline]
pub fn is_encrypted(packet: &[u8]) -> bool {
    packet.first().is_some_and(|&byte| u32::from(byte >> 3) == TYPE)
}

/// The top 16 bits of a counter. Those that `owner` leaves free are taken from `random`.
pub fn owner_bits(owner: Option<Owner>, random: u16) -> u16 {
    match owner {
        Some(Owner::InSlot(slot)) => {
            NAMES_SLOT << 12 | u16::from(slot.number()) << 1 | random & BESIDE_SLOT
        }
        Some(Owner::WithPid(pid_on_fep)) => NAMES_PID << 12 | pid_on_fep,
        None => random >> 1,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The secure domain.
    pub sdi: u32,
    /// The association number: which of the domain's two keys is in use.
    pub uses_second_key: bool,
    /// The sender's identity, if that is not its address.
    pub ssi: Option<u32>,
    pub epoch: u16,
    /// Of 48 bits.
    pub counter: u64,
}

impl Header {
    pub fn parse(mut bytes: &[u8]) -> Result<Self, Error> {
        let word = take::<U32>(&mut bytes)?.get();
        if word >> 27 != TYPE {
            return Err(Error::Unsupported);
        }
        let ssi = (word & HAS_SSI != 0).then(|| take::<U32>(&mut bytes)).transpose()?;
        let stamp = take::<U64>(&mut bytes)?.get();
        Ok(Self {
            sdi: word & SDI_MASK,
            uses_second_key: word & SECOND_KEY != 0,
            ssi: ssi.map(U32::get),
            epoch: (stamp >> 48) as u16,
            counter: stamp & COUNTER_MASK,
        })
    }

    #[inline]
    pub fn emit(&self) -> ArrayVec<u8, HEADER_LEN> {
        let flags = flag(self.ssi.is_some(), HAS_SSI) | flag(self.uses_second_key, SECOND_KEY);
        let (word, stamp) =
            (u128::from(TYPE << 27 | flags | self.sdi) << 96, u128::from(self.stamp()));
        let rest = self.ssi.map_or(stamp << 32, |ssi| u128::from(ssi) << 64 | stamp);
        let mut bytes = ArrayVec::from((word | rest).to_be_bytes());
        bytes.truncate(self.size());
        bytes
    }

    pub fn size(&self) -> usize {
        HEADER_LEN - flag(self.ssi.is_none(), size_of::<u32>())
    }

    /// The epoch and the counter, as they are sent.
    pub fn stamp(&self) -> u64 {
        u64::from(self.epoch) << 48 | self.counter
    }

    pub fn owner(&self) -> Option<Owner> {
        let bits = self.ssi.and(Some((self.counter >> 32) as u16))?;
        match bits >> 12 {
            NAMES_SLOT => Some(Owner::InSlot(Slot::from_top_byte(bits as u8))),
            NAMES_PID => Some(Owner::WithPid(bits & 0xfff)),
            _ => None,
        }
    }
}

/// What the tag covers in clear, for a packet of `len` bytes from its `header` to the end of its tag.
#[inline]
pub fn associated_data(envelope: &Envelope, header: &[u8], len: usize) -> ArrayVec<u8, 56> {
    let mut bytes = covered_headers(envelope.src, envelope.dst, &envelope.framing(len));
    bytes.try_extend_from_slice(header).expect("it has room for a TSS header");
    bytes
}
