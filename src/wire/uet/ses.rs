//! Headers of the semantic sublayer (SES), which turns packets into messages.

use super::{Error, HeaderBytes, flag, put, take};
use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const NO_HEADER: u8 = 0;
const SMALL_REQUEST: u8 = 1;
const MEDIUM_REQUEST: u8 = 2;
const STANDARD_REQUEST: u8 = 3;
const RESPONSE: u8 = 4;
const RESPONSE_WITH_DATA: u8 = 5;

const DELIVERY_COMPLETE: u8 = 0x20;
const INITIATOR_ERROR: u8 = 0x10;
const RELATIVE: u8 = 0x08;
const HAS_HEADER_DATA: u8 = 0x04;
const END_OF_MESSAGE: u8 = 0x02;
const START_OF_MESSAGE: u8 = 0x01;

const CODE_MASK: u8 = 0x3f;
const INDEX_MASK: u16 = 0xfff;
const PAYLOAD_LEN_MASK: u16 = 0x3fff;

/// The bits of a JobID that travel.
pub const JOB_ID_MASK: u32 = 0xff_ffff;
/// The bit of a key which says that RUDI may use the region, and so repeat a write.
pub const IDEMPOTENT_KEY: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ses {
    None,
    Request(Request),
    Response(Response),
    Data(Data),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opcode(pub u8);

impl Opcode {
    pub const NO_OP: Self = Self(0x00);
    pub const WRITE: Self = Self(0x01);
    pub const READ: Self = Self(0x02);
    pub const ATOMIC: Self = Self(0x03);
    pub const FETCHING_ATOMIC: Self = Self(0x04);
    pub const SEND: Self = Self(0x05);
    pub const DATAGRAM_SEND: Self = Self(0x07);
    pub const DEFERRABLE_SEND: Self = Self(0x08);
    pub const TAGGED_SEND: Self = Self(0x09);
    pub const DEFERRABLE_TAGGED_SEND: Self = Self(0x0b);
    /// Ends a failed message early.
    pub const ABORT: Self = Self(0x0f);
}

impl std::fmt::Display for Opcode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        const NAMES: [&str; 16] = [
            "no-op",
            "write",
            "read",
            "atomic",
            "fetching atomic",
            "send",
            "rendezvous send",
            "datagram send",
            "deferrable send",
            "tagged send",
            "tagged rendezvous send",
            "deferrable tagged send",
            "ready-to-restart",
            "tagged atomic",
            "tagged fetching atomic",
            "abort",
        ];
        match NAMES.get(usize::from(self.0)) {
            Some(name) => f.write_str(name),
            None => write!(f, "opcode {:#04x}", self.0),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReturnCode(pub u8);

impl ReturnCode {
    /// No status: what a duplicate of a packet that succeeded may get.
    pub const NULL: Self = Self(0x00);
    pub const OK: Self = Self(0x01);
    pub const WRONG_GENERATION: Self = Self(0x02);
    pub const DISABLED: Self = Self(0x03);
    pub const DISABLED_GENERATION: Self = Self(0x04);
    /// No receive is posted.
    pub const NO_MATCH: Self = Self(0x05);
    pub const UNSUPPORTED_OPERATION: Self = Self(0x06);
    pub const UNSUPPORTED_SIZE: Self = Self(0x07);
    pub const TRANSLATION_PERMISSION: Self = Self(0x09);
    pub const NO_TRANSLATION: Self = Self(0x0b);
    pub const OUT_OF_RANGE: Self = Self(0x0c);
    pub const HOST_ACCESS_FAILED: Self = Self(0x0e);
    /// An atomic's operation, datatype or size is not supported.
    pub const ATOMIC_OPERATION: Self = Self(0x0f);
    pub const ATOMIC_DATATYPE: Self = Self(0x10);
    pub const ATOMIC_SIZE: Self = Self(0x11);
    pub const ATOMIC_UNALIGNED: Self = Self(0x12);
    pub const PERMISSION_VIOLATION: Self = Self(0x17);
    pub const OPERATION_VIOLATION: Self = Self(0x18);
    pub const BAD_INDEX: Self = Self(0x19);
    pub const BAD_PID: Self = Self(0x1a);
    pub const BAD_JOB: Self = Self(0x1b);
    pub const BAD_KEY: Self = Self(0x1c);
    pub const BAD_ADDRESS: Self = Self(0x1d);
    pub const CANCELLED: Self = Self(0x1e);
    pub const UNDELIVERABLE: Self = Self(0x1f);
    pub const TOO_LONG: Self = Self(0x22);
    pub const INITIATOR_ERROR: Self = Self(0x23);

    pub fn is_success(self) -> bool {
        matches!(self, Self::NULL | Self::OK)
    }
}

/// The small and the medium header are the start of the standard one, for a message of one packet.
/// They have its length in place of a message id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Small,
    Medium,
    Standard,
}

/// All packets of a message differ only in `position` and `last`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub format: Format,
    pub opcode: Opcode,
    pub delivery_complete: bool,
    /// The initiator could not fetch the payload, which must not be used.
    pub initiator_error: bool,
    pub relative: bool,
    pub position: Position,
    pub last: bool,
    pub message_id: u16,
    pub generation: u8,
    pub job_id: u32,
    pub pid_on_fep: u16,
    pub resource_index: u16,
    pub buffer_offset: u64,
    pub initiator: u32,
    pub key: u64,
    /// The length of the whole message.
    pub length: u32,
}

/// Where a packet lies in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    First { header_data: Option<u64> },
    Later { offset: u32, payload_len: u16 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResponseOpcode(pub u8);

impl ResponseOpcode {
    /// Success, which a later cumulative ACK may imply instead.
    pub const DEFAULT: Self = Self(0);
    pub const RESPONSE: Self = Self(1);
    pub const WITH_DATA: Self = Self(2);
    /// The packet has arrived, and its result follows later.
    pub const PENDING: Self = Self(3);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Response {
    pub opcode: ResponseOpcode,
    pub code: ReturnCode,
    pub message_id: u16,
    pub generation: u8,
    pub job_id: u32,
    /// The accepted length of the whole message; 0 on an error.
    pub modified_length: u32,
}

/// A response with data: one chunk of a read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Data {
    pub code: ReturnCode,
    pub response_id: u16,
    pub job_id: u32,
    /// The message id of the read.
    pub read_id: u16,
    pub payload_len: u16,
    pub modified_length: u32,
    pub offset: u32,
}

/// The eight bytes that open every header.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct CommonLayout {
    opcode: u8,
    /// Two bits of version, then a request's flags or a response's return code.
    detail: u8,
    message_id: U16,
    /// Eight bits of generation, 24 of JobID.
    job: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RequestLayout {
    pid_on_fep: U16,
    resource_index: U16,
    buffer_offset: U64,
    initiator: U32,
    key: U64,
    /// Header data in a first packet; in a later one, its payload length and offset.
    position: U64,
    length: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct DataLayout {
    read_id: U16,
    payload_len: U16,
    modified_length: U32,
    offset: U32,
}

impl CommonLayout {
    fn new(opcode: u8, detail: u8, message_id: u16, generation: u8, job_id: u32) -> Self {
        let job = u32::from(generation) << 24 | job_id & JOB_ID_MASK;
        Self { opcode, detail, message_id: message_id.into(), job: job.into() }
    }
}

impl RequestLayout {
    /// Fills in what a short format lacks.
    #[cold]
    fn take_start(format: Format, length: u16, bytes: &mut &[u8]) -> Result<(Format, Self), Error> {
        let start = bytes.split_off(..format.layout_len()).ok_or(Error::Truncated)?;
        let mut layout = Self::new_zeroed();
        layout.as_mut_bytes()[..start.len()].copy_from_slice(start);
        // In a medium one, header data takes the place of the offset.
        (layout.position, layout.length) =
            (layout.buffer_offset, u32::from(length & PAYLOAD_LEN_MASK).into());
        Ok((format, layout))
    }
}

impl Format {
    /// How much of a [`RequestLayout`] it has.
    fn layout_len(self) -> usize {
        match self {
            Self::Small => std::mem::offset_of!(RequestLayout, initiator),
            Self::Medium => std::mem::offset_of!(RequestLayout, position),
            Self::Standard => size_of::<RequestLayout>(),
        }
    }
}

impl Request {
    /// One without data, which names nothing but a PIDonFEP.
    pub fn bare(opcode: Opcode, pid_on_fep: u16) -> Self {
        Self {
            format: Format::Standard,
            opcode,
            delivery_complete: false,
            initiator_error: false,
            relative: false,
            position: Position::First { header_data: None },
            last: true,
            message_id: 0,
            generation: 0,
            job_id: 0,
            pid_on_fep,
            resource_index: 0,
            buffer_offset: 0,
            initiator: 0,
            key: 0,
            length: 0,
        }
    }

    pub fn has_immediate(&self) -> bool {
        matches!(self.position, Position::First { header_data: Some(_) })
    }

    /// Where in the message this packet's bytes begin.
    pub fn offset(&self) -> u32 {
        match self.position {
            Position::First { .. } => 0,
            Position::Later { offset, .. } => offset,
        }
    }
}

impl Response {
    /// The default response to a packet of read data.
    pub fn to_data(data: &Data) -> Self {
        Self {
            opcode: ResponseOpcode::DEFAULT,
            code: ReturnCode::OK,
            message_id: data.response_id,
            generation: 0,
            job_id: data.job_id,
            modified_length: data.modified_length,
        }
    }
}

impl Data {
    /// For `len` bytes that belong to no job.
    pub fn bare(id: u16, len: u16) -> Self {
        Self {
            code: ReturnCode::OK,
            response_id: id,
            job_id: 0,
            read_id: id,
            payload_len: len,
            modified_length: len.into(),
            offset: 0,
        }
    }
}

impl Ses {
    pub(super) fn next_header(&self) -> u8 {
        match self {
            Self::None => NO_HEADER,
            Self::Request(Request { format: Format::Small, .. }) => SMALL_REQUEST,
            Self::Request(Request { format: Format::Medium, .. }) => MEDIUM_REQUEST,
            Self::Request(Request { format: Format::Standard, .. }) => STANDARD_REQUEST,
            Self::Response(_) => RESPONSE,
            Self::Data(_) => RESPONSE_WITH_DATA,
        }
    }

    #[inline(always)]
    pub(super) fn parse(next_header: u8, bytes: &mut &[u8]) -> Result<Self, Error> {
        if next_header == NO_HEADER {
            return Ok(Self::None);
        }
        let common: CommonLayout = take(bytes)?;
        if common.detail & !CODE_MASK != 0 {
            return Err(Error::Unsupported);
        }
        let (opcode, message_id) = (common.opcode & CODE_MASK, common.message_id.get());
        let (generation, job_id) = ((common.job.get() >> 24) as u8, common.job.get() & JOB_ID_MASK);
        let has = |bit| common.detail & bit != 0;

        match next_header {
            SMALL_REQUEST | MEDIUM_REQUEST | STANDARD_REQUEST => {
                let (format, layout) = match next_header {
                    STANDARD_REQUEST => (Format::Standard, take(bytes)?),
                    MEDIUM_REQUEST => RequestLayout::take_start(Format::Medium, message_id, bytes)?,
                    _ => RequestLayout::take_start(Format::Small, message_id, bytes)?,
                };
                let (word, is_standard) = (layout.position.get(), format == Format::Standard);
                let position = if has(START_OF_MESSAGE) || !is_standard {
                    Position::First { header_data: has(HAS_HEADER_DATA).then_some(word) }
                } else {
                    let payload_len = (word >> 32) as u16 & PAYLOAD_LEN_MASK;
                    Position::Later { offset: word as u32, payload_len }
                };
                Ok(Self::Request(Request {
                    format,
                    opcode: Opcode(opcode),
                    delivery_complete: has(DELIVERY_COMPLETE),
                    initiator_error: has(INITIATOR_ERROR),
                    relative: has(RELATIVE),
                    position,
                    last: has(END_OF_MESSAGE),
                    message_id: flag(is_standard, message_id),
                    generation,
                    job_id,
                    pid_on_fep: layout.pid_on_fep.get() & INDEX_MASK,
                    resource_index: layout.resource_index.get() & INDEX_MASK,
                    buffer_offset: layout.buffer_offset.get(),
                    initiator: layout.initiator.get(),
                    key: layout.key.get(),
                    length: layout.length.get(),
                }))
            }
            RESPONSE => Ok(Self::Response(Response {
                opcode: ResponseOpcode(opcode),
                code: ReturnCode(common.detail),
                message_id,
                generation,
                job_id,
                modified_length: take::<U32>(bytes)?.get(),
            })),
            RESPONSE_WITH_DATA => {
                let layout: DataLayout = take(bytes)?;
                Ok(Self::Data(Data {
                    code: ReturnCode(common.detail),
                    response_id: message_id,
                    job_id,
                    read_id: layout.read_id.get(),
                    payload_len: layout.payload_len.get() & PAYLOAD_LEN_MASK,
                    modified_length: layout.modified_length.get(),
                    offset: layout.offset.get(),
                }))
            }
            _ => Err(Error::Unsupported),
        }
    }

    #[inline(always)]
    pub(super) fn emit(&self, bytes: &mut HeaderBytes) {
        match *self {
            Self::None => {}
            Self::Request(request) => {
                let (position_flags, position) = match request.position {
                    Position::First { header_data: None } => (START_OF_MESSAGE, 0),
                    Position::First { header_data: Some(data) } => {
                        (START_OF_MESSAGE | HAS_HEADER_DATA, data)
                    }
                    Position::Later { offset, payload_len } => {
                        (0, u64::from(payload_len) << 32 | u64::from(offset))
                    }
                };
                let flags = flag(request.delivery_complete, DELIVERY_COMPLETE)
                    | flag(request.initiator_error, INITIATOR_ERROR)
                    | flag(request.relative, RELATIVE)
                    | flag(request.last, END_OF_MESSAGE)
                    | position_flags;
                let Request { format, opcode, message_id, generation, job_id, .. } = request;
                let id =
                    if format == Format::Standard { message_id } else { request.length as u16 };
                put(bytes, CommonLayout::new(opcode.0, flags, id, generation, job_id));
                let layout = RequestLayout {
                    pid_on_fep: request.pid_on_fep.into(),
                    resource_index: request.resource_index.into(),
                    buffer_offset: request.buffer_offset.into(),
                    initiator: request.initiator.into(),
                    key: request.key.into(),
                    position: position.into(),
                    length: request.length.into(),
                };
                put(bytes, layout);
                bytes.truncate(bytes.len() + format.layout_len() - size_of::<RequestLayout>());
            }
            Self::Response(response) => {
                let Response { opcode, code, message_id, generation, job_id, .. } = response;
                put(bytes, CommonLayout::new(opcode.0, code.0, message_id, generation, job_id));
                put(bytes, U32::new(response.modified_length));
            }
            Self::Data(data) => {
                let opcode = ResponseOpcode::WITH_DATA.0;
                put(
                    bytes,
                    CommonLayout::new(opcode, data.code.0, data.response_id, 0, data.job_id),
                );
                let layout = DataLayout {
                    read_id: data.read_id.into(),
                    payload_len: data.payload_len.into(),
                    modified_length: data.modified_length.into(),
                    offset: data.offset.into(),
                };
                put(bytes, layout);
            }
        }
    }
}
