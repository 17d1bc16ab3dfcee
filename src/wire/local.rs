//! Descriptors: what processes on one device exchange in place of packets.
//!
//! They are in the machine's own byte order, and have no checksum. The data or its loan follows.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most data that follows one descriptor.
pub const MAX_DATA: u32 = 16 << 10;

/// The most data of a short descriptor: the smallest MTU, so that it always stands for one packet.
pub const MAX_SHORT_DATA: u32 = 256;

/// Where every descriptor has its *addressee*: [`RU`] and a PIDonFEP, or a QP number that may have
/// [`EXTENDED`] and [`XRC_REQUEST`] with it.
pub const ADDRESSEE_OFFSET: usize = 4;

pub const RU: u32 = 1 << 24;
/// A [`RoceExtension`] follows the descriptor, which is therefore never a short one.
pub const EXTENDED: u32 = 2 << 24;
pub const XRC_REQUEST: u32 = 4 << 24;

#[inline(always)]
pub fn addressee(head: &[u8]) -> Option<u32> {
    head.get(ADDRESSEE_OFFSET..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

/// Stands for a run of RoCE packets: consecutive ones of one message.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RoceDescriptor {
    /// As in the BTH, if the run were one packet.
    pub opcode: u8,
    pub flags: u8,
    /// The sender's path MTU, which says how many packets it stands for.
    pub mtu: u16,
    pub dest_qp: u32,
    /// Of the first packet.
    pub psn: u32,
    /// The immediate, or the key to invalidate.
    pub word: u32,
    /// On UD, the sender's QP number.
    pub address: u64,
    /// The rkey, or on UD the Q_Key.
    pub key: u32,
    /// Of a whole write, or of a read.
    pub length: u32,
}

impl RoceDescriptor {
    pub const SOLICITED: u8 = 1 << 0;
    pub const ACK_REQUEST: u8 = 1 << 1;
    pub const MIGRATED: u8 = 1 << 2;
    /// A read may be answered with a loan: nothing that could change its bytes is sent behind it.
    pub const TAKES_LOAN: u8 = 1 << 3;

    #[inline(always)]
    pub fn of(head: &[u8]) -> Option<Self> {
        Self::read_from_prefix(head).ok().map(|(descriptor, _)| descriptor)
    }
}

/// What only some RoCE descriptors need.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RoceExtension {
    pub srq: u32,
    pub pkey: u16,
    pub reserved: u16,
}

/// Stands for a run of packets of one RU message, or answers such descriptors. Those of a PDC are
/// numbered apart from its packets.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RuDescriptor {
    /// One of the kinds below, with its flags.
    pub kind: u8,
    /// How often the target has stopped taking the PDC's descriptors.
    pub epoch: u8,
    /// A request's own number. In an answer, that of the first request that has not been executed.
    pub sequence: u16,
    pub addressee: u32,
    pub dpdcid: u16,
    pub spdcid: u16,
    /// The QP's resource index, with [`Self::RELATIVE`].
    pub index: u16,
    /// The sender's PIDonFEP.
    pub from: u16,
    pub job_id: u32,
    /// In a read, the sender's MTU.
    pub src_id: u32,
    /// In a read, how many bytes it asks for. In a [`RuPlainWrite`], the address.
    pub immediate: u64,
}

impl RuDescriptor {
    pub const SEND: u8 = 0;
    pub const WRITE: u8 = 1;
    pub const READ: u8 = 2;
    /// Asks for a `STOP`.
    pub const QUERY: u8 = 3;
    pub const ACK: u8 = 4;
    /// Answers the read that has its `sequence`.
    pub const DATA: u8 = 5;
    /// An ACK after which nothing more of its epoch is executed.
    pub const STOP: u8 = 6;
    /// Answers the request that has its `sequence`: there is no such PDC.
    pub const UNKNOWN: u8 = 7;
    pub const KIND: u8 = 7;

    pub const WITH_IMMEDIATE: u8 = 1 << 3;
    /// It is the start of a [`RuPart`]. Otherwise it is a whole short message, or has no data.
    pub const PART: u8 = 1 << 4;
    /// A read may be answered with a loan.
    pub const TAKES_LOAN: u8 = 1 << 5;

    pub const RELATIVE: u16 = 1 << 15;
}

/// A whole short write without an immediate. A word of data fits its cache line.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RuPlainWrite {
    pub descriptor: RuDescriptor,
    pub key: u64,
}

/// A whole short write with one.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RuWrite {
    pub descriptor: RuDescriptor,
    pub key: u64,
    pub address: u64,
}

/// Any part of a message, or of a read's data.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RuPart {
    pub descriptor: RuDescriptor,
    /// These three are of the whole message.
    pub key: u64,
    pub address: u64,
    pub length: u32,
    pub offset: u32,
}
