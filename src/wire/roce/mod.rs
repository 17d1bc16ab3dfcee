//! The InfiniBand transport headers that RoCEv2 carries (IBTA 9.2 and 9.3).

mod layout;
mod numbers;
mod opcode;

pub use numbers::{Pkey, Psn, Qpn, Srqn};
pub use opcode::{Extra, Opcode, Operation, Position, Service, XRC_OPCODES, XRC_RESPONSES};

use super::infiniband::Addressing;
use layout::Layout;

pub const BTH_LEN: usize = 12;
/// Where the BTH keeps the three bytes of the destination QP number.
pub const DEST_QP_OFFSET: usize = 5;
pub const XRCETH_LEN: usize = 4;
/// In the XRCETH's reserved first byte: see [`XrcEth::unsteered`].
pub const UNSTEERED: u8 = 1;
/// The BTH, an XRCETH and an AtomicETH.
pub const MAX_HEADERS_LEN: usize = 44;

const SOLICITED: u32 = 1 << 23;
const MIGRATED: u32 = 1 << 22;
const PAD_SHIFT: u32 = 20;
const VERSION_MASK: u32 = 0xf << 16;
const ACK_REQUEST: u32 = 1 << 31;
/// Of the seven reserved bits before the PSN, which receivers ignore.
const RESERVED_SHIFT: u32 = 24;
pub const RESERVED_MAX: u8 = 0x7f;

/// Why a responder refused a request (IBTA 9.7.5.2.4).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    Sequence = 0,
    InvalidRequest = 1,
    RemoteAccess = 2,
    RemoteOperation = 3,
    /// On XRC: the SRQ is not of the QP's domain.
    InvalidRdRequest = 4,
}

/// The first byte of an AETH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// We give no end-to-end credits, and ignore those we get.
    Ack,
    /// Receiver not ready, with the code of the time to wait.
    Rnr(u8),
    Nak(Nak),
}

impl Syndrome {
    fn decode(byte: u8) -> Option<Self> {
        Some(match byte {
            0x00..0x20 => Self::Ack,
            0x20..0x40 => Self::Rnr(byte & 0x1f),
            0x60 => Self::Nak(Nak::Sequence),
            0x61 => Self::Nak(Nak::InvalidRequest),
            0x62 => Self::Nak(Nak::RemoteAccess),
            0x63 => Self::Nak(Nak::RemoteOperation),
            0x64 => Self::Nak(Nak::InvalidRdRequest),
            _ => return None,
        })
    }

    fn encode(self) -> u8 {
        match self {
            Self::Ack => 0x1f,
            Self::Rnr(timer) => 0x20 | (timer & 0x1f),
            Self::Nak(code) => 0x60 | code as u8,
        }
    }
}

/// What follows the BTH of each XRC request (IBTA 9.3.2).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct XrcEth(u32);

impl XrcEth {
    #[inline]
    pub fn new(srq: Srqn) -> Self {
        Self(srq.get())
    }

    /// Of a copy for any process that can answer, in case none has the SRQ's slot.
    pub fn unsteered(self) -> Self {
        Self(self.0 | u32::from(UNSTEERED) << 24)
    }

    /// That of a packet that has not been parsed, if it has one.
    pub fn of(packet: &[u8]) -> Option<Self> {
        Reader(packet.get(BTH_LEN..).filter(|_| is_xrc_request(packet))?).u32().map(Self)
    }

    #[inline]
    pub fn srq(self) -> Srqn {
        Srqn::new(self.0)
    }

    /// The process that its packet goes to.
    pub fn slot(self) -> Option<super::Slot> {
        (self != self.unsteered()).then_some(self.srq().slot())
    }
}

/// All headers of one packet. The opcode says which fields are on the wire; the others are zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headers {
    pub opcode: Opcode,
    pub solicited: bool,
    pub migrated: bool,
    pub ack_request: bool,
    pub pkey: Pkey,
    pub dest_qp: Qpn,
    pub psn: Psn,
    pub xrc: XrcEth,
    /// DETH.
    pub qkey: u32,
    pub addressing: Addressing,
    pub src_qp: Qpn,
    /// RETH and AtomicETH.
    pub address: u64,
    pub rkey: u32,
    pub length: u32,
    /// AtomicETH's swap or add value, or AtomicAckETH's original value.
    pub operand: u64,
    pub compare: u64,
    /// AETH.
    pub syndrome: Syndrome,
    pub msn: u32,
    /// ImmDt, IETH or FETH. Beside an AETH it is the BTH's reserved bits, in which a responder under
    /// `ferrule check` gives its `max_dest_rd_atomic`.
    pub word: u32,
}

impl Headers {
    /// The second word of the DETH.
    #[inline]
    pub fn source(&self) -> u32 {
        u32::from(self.addressing.bits()) << 24 | self.src_qp.get()
    }

    #[inline]
    pub fn split_source(word: u32) -> (Addressing, Qpn) {
        (Addressing::from_bits_retain((word >> 24) as u8), Qpn::new(word))
    }

    #[inline]
    pub fn new(opcode: Opcode, dest_qp: Qpn, psn: Psn) -> Self {
        Self {
            opcode,
            solicited: false,
            migrated: false,
            ack_request: false,
            pkey: Pkey::DEFAULT,
            dest_qp,
            psn,
            xrc: XrcEth::default(),
            qkey: 0,
            addressing: Addressing::empty(),
            src_qp: Qpn::new(0),
            address: 0,
            rkey: 0,
            length: 0,
            operand: 0,
            compare: 0,
            syndrome: Syndrome::Ack,
            msn: 0,
            word: 0,
        }
    }

    /// Whether it is an unreliable packet whose sender wants to hear that it was read.
    #[inline]
    pub fn is_marked(&self) -> bool {
        self.migrated && self.ack_request && !self.opcode.service.is_reliable()
    }

    #[inline]
    pub fn set_marked(&mut self, is_marked: bool) {
        (self.migrated, self.ack_request) = (is_marked, is_marked);
    }

    /// Parses the start of a packet that is `len` bytes long without its ICRC. Returns the
    /// headers and where the payload lies.
    #[inline(always)]
    pub fn parse(start: &[u8], len: usize) -> Option<(Self, std::ops::Range<usize>)> {
        let mut input = Reader(start);
        let (first, second, third) = (input.u32()?, input.u32()?, input.u32()?);
        let opcode = Opcode::decode((first >> 24) as u8)?;
        let mut headers = Self {
            solicited: first & SOLICITED != 0,
            migrated: first & MIGRATED != 0,
            ack_request: third & ACK_REQUEST != 0,
            pkey: Pkey(first as u16),
            ..Self::new(opcode, Qpn::new(second), Psn::new(third))
        };
        let layout = Layout::of((first >> 24) as u8);
        if layout.contains(Layout::XRCETH) {
            headers.xrc = XrcEth(input.u32()?);
        }
        if layout.contains(Layout::DETH) {
            headers.qkey = input.u32()?;
            (headers.addressing, headers.src_qp) = Self::split_source(input.u32()?);
        }
        if layout.contains(Layout::FETH) {
            headers.word = input.u32()?;
        }
        if layout.intersects(Layout::RETH | Layout::ATOMIC_ETH) {
            (headers.address, headers.rkey) = (input.u64()?, input.u32()?);
        }
        if layout.contains(Layout::RETH) {
            headers.length = input.u32()?;
        }
        if layout.contains(Layout::ATOMIC_ETH) {
            (headers.operand, headers.compare) = (input.u64()?, input.u64()?);
        }
        if layout.contains(Layout::AETH) {
            let word = input.u32()?;
            headers.syndrome = Syndrome::decode((word >> 24) as u8)?;
            headers.msn = word & 0x00ff_ffff;
            headers.word = third >> RESERVED_SHIFT & u32::from(RESERVED_MAX);
        }
        if layout.contains(Layout::ATOMIC_ACK_ETH) {
            headers.operand = input.u64()?;
        }
        if layout.contains(Layout::EXTRA) {
            headers.word = input.u32()?;
        }
        if layout.contains(Layout::RESERVED) {
            input.take::<12>()?;
            headers.src_qp = Qpn::new(input.u32()?);
        }

        let payload_at = start.len() - input.0.len();
        let payload_len = len.checked_sub(payload_at + (first >> PAD_SHIFT & 3) as usize)?;
        let valid = first & VERSION_MASK == 0
            && len.is_multiple_of(4)
            && (payload_len == 0 || opcode.has_payload());
        valid.then_some((headers, payload_at..payload_at + payload_len))
    }

    /// The length of a packet with `payload_len` bytes, from the BTH to the end of the ICRC.
    pub fn packet_len(&self, payload_len: usize) -> usize {
        let headers = self.emit(payload_len, &mut [0; MAX_HEADERS_LEN]).len();
        headers + payload_len + padding(payload_len) + super::TRAILER
    }

    /// Writes the headers of a packet with `payload_len` bytes, which [`padding`] must follow.
    #[inline(always)]
    pub fn emit<'a>(&self, payload_len: usize, buffer: &'a mut [u8; MAX_HEADERS_LEN]) -> &'a [u8] {
        let flag = |set: bool, bit: u32| u32::from(set) * bit;
        let (mut output, code) = (Writer { buffer, len: 0 }, self.opcode.encode());
        output.u32(
            u32::from(code) << 24
                | flag(self.solicited, SOLICITED)
                | flag(self.migrated, MIGRATED)
                | (padding(payload_len) as u32) << PAD_SHIFT
                | u32::from(self.pkey.0),
        );
        output.u32(self.dest_qp.get());
        let layout = Layout::of(code);
        let reserved = flag(layout.contains(Layout::AETH), self.word & u32::from(RESERVED_MAX))
            << RESERVED_SHIFT;
        output.u32(flag(self.ack_request, ACK_REQUEST) | reserved | self.psn.get());
        if layout.contains(Layout::XRCETH) {
            output.u32(self.xrc.0);
        }
        if layout.contains(Layout::DETH) {
            output.u32(self.qkey).u32(self.source());
        }
        if layout.contains(Layout::FETH) {
            output.u32(self.word);
        }
        if layout.contains(Layout::RETH) {
            output.u64(self.address).u32(self.rkey).u32(self.length);
        }
        if layout.contains(Layout::ATOMIC_ETH) {
            output.u64(self.address).u32(self.rkey).u64(self.operand).u64(self.compare);
        }
        if layout.contains(Layout::AETH) {
            output.u32(u32::from(self.syndrome.encode()) << 24 | (self.msn & 0x00ff_ffff));
        }
        if layout.contains(Layout::ATOMIC_ACK_ETH) {
            output.u64(self.operand);
        }
        if layout.contains(Layout::EXTRA) {
            output.u32(self.word);
        }
        if layout.contains(Layout::RESERVED) {
            output.u64(0).u64(self.src_qp.get().into());
        }
        let len = output.len;
        &buffer[..len]
    }
}

/// How many zero bytes bring a payload to a multiple of four.
pub const fn padding(payload_len: usize) -> usize {
    payload_len.wrapping_neg() % 4
}

/// Changes the PSN of a BTH that has been written.
#[inline]
pub fn set_psn(bth: &mut [u8], psn: Psn) {
    bth[BTH_LEN - 3..BTH_LEN].copy_from_slice(&psn.get().to_be_bytes()[1..]);
}

/// The destination of a packet that has not been parsed.
#[inline]
pub fn dest_qp(packet: &[u8]) -> Option<Qpn> {
    Reader(packet.get(DEST_QP_OFFSET - 1..)?).u32().map(Qpn::new)
}

/// The P_Key of a packet that has not been parsed.
pub fn pkey(packet: &[u8]) -> Option<u16> {
    Reader(packet).u32().map(|word| word as u16)
}

/// Whether a packet that has not been parsed is a congestion notification.
#[inline]
pub fn is_notification(packet: &[u8]) -> bool {
    packet.first() == Some(&opcode::CNP)
}

/// The same for one without a mark.
#[inline]
pub fn is_plain_notification(packet: &[u8]) -> bool {
    is_notification(packet)
        && Headers::parse(packet, packet.len()).is_none_or(|(headers, _)| !headers.is_marked())
}

/// Whether a packet that has not been parsed should have an XRCETH.
#[inline(always)]
pub fn is_xrc_request(packet: &[u8]) -> bool {
    #[cold]
    fn is_request(code: u8) -> bool {
        XRC_OPCODES.contains(&code) && !XRC_RESPONSES.contains(&code)
    }
    matches!(packet, &[code, ..] if code >= *XRC_OPCODES.start() && is_request(code))
}

/// The UDP source port that Linux gives a flow: a fold of its flow label or, without one, of its
/// two QP numbers.
pub fn source_port(flow_label: u32, local: Qpn, remote: Qpn) -> u16 {
    let mut label = u64::from(flow_label);
    if label == 0 {
        label = u64::from(local.get()) * u64::from(remote.get());
        label ^= label >> 20;
        label ^= label >> 40;
    }
    let label = label & 0xf_ffff;
    0xc000 | ((label & 0x3fff) ^ (label >> 14)) as u16
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*field)
    }

    fn u32(&mut self) -> Option<u32> {
        self.take().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.take().map(u64::from_be_bytes)
    }
}

struct Writer<'a> {
    buffer: &'a mut [u8; MAX_HEADERS_LEN],
    len: usize,
}

impl Writer<'_> {
    fn put<const N: usize>(&mut self, field: [u8; N]) -> &mut Self {
        self.buffer[self.len..self.len + N].copy_from_slice(&field);
        self.len += N;
        self
    }

    fn u32(&mut self, value: u32) -> &mut Self {
        self.put(value.to_be_bytes())
    }

    fn u64(&mut self, value: u64) -> &mut Self {
        self.put(value.to_be_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{TRAILER, captures};
    use proptest::prelude::*;

    fn parse(frame: &captures::Frame) -> (Headers, std::ops::Range<usize>) {
        Headers::parse(&frame.packet, frame.packet.len() - TRAILER).unwrap()
    }

    #[test]
    fn every_captured_packet_parses_and_is_written_back_the_same() {
        for frame in captures::VALID.into_iter().flat_map(captures::read) {
            let (headers, payload) = parse(&frame);
            let mut buffer = [0; MAX_HEADERS_LEN];
            assert_eq!(headers.emit(payload.len(), &mut buffer), &frame.packet[..payload.start]);
        }
    }

    #[test]
    fn fields_mean_what_the_captured_program_asked_for() {
        let (write, payload) = parse(&captures::read("rc-write-imm")[0]);
        assert_eq!((write.opcode.operation, write.psn), (Operation::Write, Psn::new(0x100)));
        assert_eq!((write.length, write.word, payload.len()), (64, 0x1234_5678, 64));

        assert_eq!(parse(&captures::read("ud-send")[0]).0.qkey, 0x1111_1111);
        assert_eq!(parse(&captures::read("rc-atomic")[0]).0.operand, 1);
        assert_eq!(parse(&captures::read("rc-rnr-nak")[1]).0.syndrome, Syndrome::Rnr(0x1a));
        let (refusal, _) = parse(&captures::read("rc-access-nak")[1]);
        assert_eq!(refusal.syndrome, Syndrome::Nak(Nak::RemoteAccess));
    }

    #[test]
    fn the_source_port_is_that_of_linux() {
        assert_eq!(source_port(0, Qpn::new(17), Qpn::new(17)), 0xc000 + 289);
    }

    proptest! {
        #[test]
        fn whatever_parses_survives_a_round_trip(
            mut packet in prop::collection::vec(any::<u8>(), 2..64),
            opcode in 0..0xc0u8,
        ) {
            (packet[0], packet[1]) = (opcode, packet[1] & 0xf0);
            if let Some((headers, payload)) = Headers::parse(&packet, packet.len()) {
                let xrc = headers.opcode.names_srq().then_some(headers.xrc);
                prop_assert_eq!(XrcEth::of(&packet), xrc);
                let mut buffer = [0; MAX_HEADERS_LEN];
                let written = headers.emit(payload.len(), &mut buffer);
                prop_assert_eq!(Headers::parse(written, packet.len()), Some((headers, payload)));
            }
        }
    }
}
