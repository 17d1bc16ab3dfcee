//! The BTH opcode (IBTA 9.2.1): a service in the top three bits, an operation in the rest.

use std::ops::RangeInclusive;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Rc = 0x00,
    Uc = 0x20,
    Ud = 0x60,
    /// Congestion notification (annex A17.9.3).
    Cnp = 0x80,
    Xrc = 0xa0,
}

impl Service {
    #[inline]
    pub const fn is_reliable(self) -> bool {
        matches!(self, Self::Rc | Self::Xrc)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send,
    Write,
    Read,
    ReadResponse,
    Ack,
    AtomicAck,
    CompareSwap,
    FetchAdd,
    Flush,
    AtomicWrite,
    Notification,
}

/// Where a packet stands in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    First,
    Middle,
    Last,
    Only,
}

impl Position {
    pub const fn new(first: bool, last: bool) -> Self {
        match (first, last) {
            (true, false) => Self::First,
            (false, false) => Self::Middle,
            (false, true) => Self::Last,
            (true, true) => Self::Only,
        }
    }

    pub const fn is_first(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    pub const fn is_last(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }
}

/// The four extra bytes that may end a message's headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extra {
    None,
    Immediate,
    Invalidate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opcode {
    pub service: Service,
    pub operation: Operation,
    pub position: Position,
    pub extra: Extra,
}

pub(super) const CNP: u8 = 0x81;
/// The opcodes of XRC, and those among them that have no XRCETH.
pub const XRC_OPCODES: RangeInclusive<u8> = 0xa0..=0xbf;
pub const XRC_RESPONSES: RangeInclusive<u8> = 0xad..=0xb2;

/// Every operation with its low five bits. UC has those below 0x0c, UD has 0x04 and 0x05, and XRC
/// has all.
const TABLE: [(u8, Operation, Position, Extra); 25] = {
    use {Extra::*, Operation::*, Position::*};
    [
        (0x00, Send, First, None),
        (0x01, Send, Middle, None),
        (0x02, Send, Last, None),
        (0x03, Send, Last, Immediate),
        (0x04, Send, Only, None),
        (0x05, Send, Only, Immediate),
        (0x06, Write, First, None),
        (0x07, Write, Middle, None),
        (0x08, Write, Last, None),
        (0x09, Write, Last, Immediate),
        (0x0a, Write, Only, None),
        (0x0b, Write, Only, Immediate),
        (0x0c, Read, Only, None),
        (0x0d, ReadResponse, First, None),
        (0x0e, ReadResponse, Middle, None),
        (0x0f, ReadResponse, Last, None),
        (0x10, ReadResponse, Only, None),
        (0x11, Ack, Only, None),
        (0x12, AtomicAck, Only, None),
        (0x13, CompareSwap, Only, None),
        (0x14, FetchAdd, Only, None),
        (0x16, Send, Last, Invalidate),
        (0x17, Send, Only, Invalidate),
        (0x1c, Flush, Only, None),
        (0x1d, AtomicWrite, Only, None),
    ]
};

const fn index(operation: Operation, position: Position, extra: Extra) -> usize {
    (operation as usize) << 4 | (position as usize) << 2 | extra as usize
}

/// The table in both directions, for look-up by index. What it lacks encodes as reserved.
static LOOKUP: ([Option<Opcode>; 256], [u8; 256]) = {
    const RESERVED: u8 = 0x1f;
    let (mut decode, mut encode) = ([None; 256], [RESERVED; 256]);
    let mut row = 0;
    while row < TABLE.len() {
        let (code, operation, position, extra) = TABLE[row];
        let opcode = Opcode { service: Service::Rc, operation, position, extra };
        encode[index(operation, position, extra)] = code;
        decode[code as usize] = Some(opcode);
        decode[Service::Xrc as usize + code as usize] =
            Some(Opcode { service: Service::Xrc, ..opcode });
        if code < 0x0c {
            decode[Service::Uc as usize + code as usize] =
                Some(Opcode { service: Service::Uc, ..opcode });
        }
        if code == 0x04 || code == 0x05 {
            decode[Service::Ud as usize + code as usize] =
                Some(Opcode { service: Service::Ud, ..opcode });
        }
        row += 1;
    }
    decode[CNP as usize] = Some(Opcode::only(Service::Cnp, Operation::Notification));
    encode[index(Operation::Notification, Position::Only, Extra::None)] = CNP & RESERVED;
    (decode, encode)
};

impl Opcode {
    /// The opcode of a message of one packet.
    pub const fn only(service: Service, operation: Operation) -> Self {
        Self { service, operation, position: Position::Only, extra: Extra::None }
    }

    #[inline]
    pub const fn decode(byte: u8) -> Option<Self> {
        LOOKUP.0[byte as usize]
    }

    #[inline]
    pub const fn encode(self) -> u8 {
        self.service as u8 | LOOKUP.1[index(self.operation, self.position, self.extra)]
    }

    /// Whether a responder sends it.
    pub const fn is_response(self) -> bool {
        matches!(self.operation, Operation::ReadResponse | Operation::Ack | Operation::AtomicAck)
    }

    /// Whether it has an XRCETH.
    #[inline]
    pub const fn names_srq(self) -> bool {
        matches!(self.service, Service::Xrc) && !self.is_response()
    }

    pub const fn has_payload(self) -> bool {
        use Operation::*;
        matches!(self.operation, Send | Write | ReadResponse | AtomicWrite)
    }
}
