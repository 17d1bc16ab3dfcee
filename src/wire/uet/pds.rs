//! Headers of the packet delivery sublayer (PDS), which makes packets reliable.
//!
//! `spdcid` is always the PDC's id at the sender of a packet, `dpdcid` its id at the receiver.

use super::{Error, HeaderBytes, Psn, flag, put, take};
use zerocopy::network_endian::{I16, U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const RUD_REQUEST: u16 = 2;
const ROD_REQUEST: u16 = 3;
const RUDI_REQUEST: u16 = 4;
const RUDI_RESPONSE: u16 = 5;
const UUD_REQUEST: u16 = 6;
const ACK: u16 = 7;
const ACK_CC: u16 = 8;
const ACK_CCX: u16 = 9;
const NACK: u16 = 10;
const CONTROL: u16 = 11;
const NACK_CCX: u16 = 12;
const RUD_CC_REQUEST: u16 = 13;
const ROD_CC_REQUEST: u16 = 14;

/// Sets of types: those that name the receiver's PDC, and those that do unless SYN is set.
pub const REPLIES: u32 = 1 << ACK | 1 << ACK_CC | 1 << ACK_CCX | 1 << NACK | 1 << NACK_CCX;
pub const REQUESTS: u32 =
    1 << RUD_REQUEST | 1 << ROD_REQUEST | 1 << CONTROL | 1 << RUD_CC_REQUEST | 1 << ROD_CC_REQUEST;

const HAS_NEXT_START: u16 = 0x40;
const ECN_MARKED: u16 = 0x20;
const CONTROL_IS_ROD: u16 = 0x20;
const RETRANSMITTED: u16 = 0x10;
const ACK_REQUESTED: u16 = 0x08;
const ANSWERS_PROBE: u16 = 0x08;
const NACK_OF_RUDI: u16 = 0x08;
pub const SYN: u16 = 0x04;
const CLOSE_REQUESTED: u16 = 0x04;
const CLEAR_REQUESTED: u16 = 0x02;

const CC_TYPE_NSCC: u8 = 0;
/// A reserved bit beside the type.
const FROM_FERRULE: u8 = 0x01;
const RESTORE_CWND: u32 = 1 << 31;

/// The largest distance from its start PSN at which a packet can still open a PDC.
pub const MAX_SYN_OFFSET: u16 = 0xfff;
/// The unit of [`AckState::window`], in PSNs.
pub const WINDOW_UNIT: u32 = 128;
/// The values that [`Nscc::received`] can take.
pub const RECEIVED_MASK: u32 = 0xff_ffff;

/// The receiver's id of the PDC, in a packet that has not been parsed and is not a SYN.
#[inline]
pub fn named_pdc(packet: &[u8]) -> Option<u16> {
    let (common, _) = CommonLayout::read_from_prefix(packet).ok()?;
    let prologue = common.prologue.get();
    let naming = if prologue & SYN == 0 { REPLIES | REQUESTS } else { REPLIES };
    (naming & 1 << (prologue >> 11) != 0).then(|| common.dpdcid.get())
}

/// The sender's id of the PDC, in a packet that has not been parsed.
pub fn source_pdc(packet: &[u8]) -> Option<u16> {
    Some(CommonLayout::read_from_prefix(packet).ok()?.0.spdcid.get())
}

/// Whether a packet that has not been parsed is a request, and no control packet or reply.
pub fn is_request(packet: &[u8]) -> bool {
    packet.first().is_some_and(|byte| REQUESTS & !(1 << CONTROL) & 1 << (byte >> 3) != 0)
}

/// How a packet delivery context (PDC) orders its packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    /// Reliable, unordered delivery.
    Rud,
    /// Reliable, ordered delivery.
    Rod,
}

/// How a packet names the PDC at its receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    Pdc(u16),
    /// The sender does not know the id yet. The PDC started `offset` PSNs before this packet.
    Syn {
        offset: u16,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pds {
    Request(Request),
    Ack(Ack),
    Nack(Nack),
    Control(Control),
    Rudi(Rudi),
    /// Unreliable, unordered delivery: a datagram, which is not answered.
    Uud,
}

/// Reliable, unordered delivery of idempotent requests. Each has one response, and there is no PDC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rudi {
    pub is_response: bool,
    pub ecn_marked: bool,
    pub retransmitted: bool,
    pub id: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub mode: Mode,
    pub retransmitted: bool,
    pub ack_requested: bool,
    pub psn: Psn,
    /// The sender has the result of every packet up to this one.
    pub clear_psn: Psn,
    pub spdcid: u16,
    pub destination: Destination,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ack {
    pub ecn_marked: bool,
    pub retransmitted: bool,
    pub close_requested: bool,
    /// The response is guaranteed: the target keeps it until it is cleared.
    pub clear_requested: bool,
    /// Every packet up to this one has arrived and has no uncleared response.
    pub cack_psn: Psn,
    pub subject: Subject,
    pub spdcid: u16,
    pub dpdcid: u16,
    /// Present in ACK_CC.
    pub state: Option<AckState>,
    /// With TSS, the ACK of a Close may say where the initiator's next PDC has to start.
    pub next_start: Option<Psn>,
}

/// What caused an ACK.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Packet(Psn),
    Probe { opaque: u16 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AckState {
    /// The receive window in units of [`WINDOW_UNIT`]; 0 if not stated.
    pub window: u8,
    pub sack_base: Psn,
    /// Bit `i` is set if `sack_base + i` has arrived. A clear bit says nothing.
    pub sack: u64,
    /// Absent if the receiver runs another kind of congestion control.
    pub nscc: Option<Nscc>,
    /// See [`super::vendor`].
    pub is_from_ferrule: bool,
}

/// What a receiver reports to the sender's congestion control.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Nscc {
    /// How long the receiver held the ACK, in units of 128 ns.
    pub service_time: u16,
    pub restore_window: bool,
    /// Back-pressure, from 0 to 127.
    pub window_penalty: u8,
    /// The PDC's running total in units of 256 bytes, within [`RECEIVED_MASK`].
    pub received: u32,
    pub out_of_order: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nack {
    pub ecn_marked: bool,
    pub retransmitted: bool,
    pub code: NackCode,
    pub psn: Psn,
    /// 0 if the receiver has no PDC for the packet.
    pub spdcid: u16,
    pub dpdcid: u16,
    pub payload: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NackCode(pub u8);

impl NackCode {
    pub const TRIMMED: Self = Self(0x01);
    pub const NO_PDC: Self = Self(0x04);
    pub const NO_RESPONSE_SLOT: Self = Self(0x08);
    pub const NO_MESSAGE_STATE: Self = Self(0x09);
    pub const NO_RESOURCE: Self = Self(0x0a);
    pub const BEYOND_WINDOW: Self = Self(0x0b);
    pub const OUT_OF_ORDER: Self = Self(0x0d);
    pub const UNKNOWN_PDC: Self = Self(0x0e);
    pub const PDC_MISMATCH: Self = Self(0x0f);
    pub const NOT_RECEIVED: Self = Self(0x12);
    pub const INVALID_SYN: Self = Self(0x15);
    pub const MODE_MISMATCH: Self = Self(0x16);
    /// The payload is the PSN at which the PDC has to start.
    pub const NEW_START: Self = Self(0x17);

    pub fn meaning(self) -> NackMeaning {
        match self.0 {
            0x01..=0x03 => NackMeaning::Trimmed,
            0x04..=0x0a => NackMeaning::Busy,
            0x0b | 0x0d | 0x12 | 0x14 | 0x1a | 0xfd | 0xfe => NackMeaning::Lost,
            0x0e..=0x11 | 0x13 | 0x15 | 0x16 | 0x19 | 0xff => NackMeaning::Fatal,
            _ => NackMeaning::Nothing,
        }
    }
}

/// What a NACK asks of the sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NackMeaning {
    /// A congested switch cut the packet short: send it again.
    Trimmed,
    /// The receiver is out of something: send the packet again after a while.
    Busy,
    /// Send the packet again.
    Lost,
    /// The PDC is of no more use.
    Fatal,
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Control {
    pub kind: ControlKind,
    pub mode: Mode,
    pub retransmitted: bool,
    pub ack_requested: bool,
    pub probe_opaque: u16,
    pub psn: Psn,
    pub spdcid: u16,
    pub destination: Destination,
    pub payload: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ControlKind(pub u8);

impl ControlKind {
    pub const NOOP: Self = Self(0);
    pub const ACK_REQUEST: Self = Self(1);
    pub const CLEAR: Self = Self(2);
    pub const CLEAR_REQUEST: Self = Self(3);
    pub const CLOSE: Self = Self(4);
    pub const CLOSE_REQUEST: Self = Self(5);
    pub const PROBE: Self = Self(6);
    pub const NEGOTIATION: Self = Self(9);
}

/// The twelve bytes that open every header of a PDC.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct CommonLayout {
    /// Five bits of type, four of next header or control kind, seven of flags.
    prologue: U16,
    /// A PSN offset, a NACK's codes or a probe's opaque value.
    detail: U16,
    psn: U32,
    spdcid: U16,
    dpdcid: U16,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct AckStateLayout {
    cc_type: u8,
    window: u8,
    sack_offset: I16,
    sack: U64,
    service_time: U16,
    /// One bit to restore the window, seven of penalty, 24 of received bytes.
    received: U32,
    out_of_order: U16,
}

impl Destination {
    fn parse(flags: u16, field: u16) -> Self {
        if flags & SYN == 0 {
            Self::Pdc(field)
        } else {
            Self::Syn { offset: field & MAX_SYN_OFFSET }
        }
    }

    fn flag_and_field(self) -> (u16, u16) {
        match self {
            Self::Pdc(id) => (0, id),
            Self::Syn { offset } => (SYN, offset & MAX_SYN_OFFSET),
        }
    }
}

impl AckState {
    fn parse(layout: AckStateLayout, cack_psn: Psn) -> Self {
        let received = layout.received.get();
        let nscc = Nscc {
            service_time: layout.service_time.get(),
            restore_window: received & RESTORE_CWND != 0,
            window_penalty: ((received & !RESTORE_CWND) >> 24) as u8,
            received: received & RECEIVED_MASK,
            out_of_order: layout.out_of_order.get(),
        };
        Self {
            window: layout.window,
            sack_base: cack_psn.offset_by(layout.sack_offset.get()),
            sack: layout.sack.get(),
            nscc: (layout.cc_type >> 4 == CC_TYPE_NSCC).then_some(nscc),
            is_from_ferrule: layout.cc_type & FROM_FERRULE != 0,
        }
    }

    fn layout(&self, cack_psn: Psn) -> AckStateLayout {
        let nscc = self.nscc.unwrap_or_default();
        let received = flag(nscc.restore_window, RESTORE_CWND)
            | u32::from(nscc.window_penalty) << 24
            | nscc.received & RECEIVED_MASK;
        AckStateLayout {
            cc_type: CC_TYPE_NSCC << 4 | flag(self.is_from_ferrule, FROM_FERRULE),
            window: self.window,
            sack_offset: self.sack_base.offset_from(cack_psn).into(),
            sack: self.sack.into(),
            service_time: nscc.service_time.into(),
            received: received.into(),
            out_of_order: nscc.out_of_order.into(),
        }
    }
}

impl Pds {
    /// Takes the header off `bytes`, and gives it with the format of the SES header that follows.
    #[inline(always)]
    pub(super) fn parse(bytes: &mut &[u8]) -> Result<(Self, u8), Error> {
        let prologue = take::<U16>(&mut { *bytes })?.get();
        let (kind, next_header) = (prologue >> 11, (prologue >> 7 & 0xf) as u8);
        let has = |bit| prologue & bit != 0;
        if matches!(kind, RUDI_REQUEST..=UUD_REQUEST) {
            let _prologue_and_reserved: U32 = take(bytes)?;
            if kind == UUD_REQUEST {
                return Ok((Self::Uud, next_header));
            }
            let rudi = Rudi {
                is_response: kind == RUDI_RESPONSE,
                ecn_marked: has(ECN_MARKED),
                retransmitted: has(RETRANSMITTED),
                id: take::<U32>(bytes)?.get(),
            };
            return Ok((Self::Rudi(rudi), next_header));
        }
        let common: CommonLayout = take(bytes)?;
        let mode = |is_rod| if is_rod { Mode::Rod } else { Mode::Rud };
        let (detail, psn) = (common.detail.get(), Psn(common.psn.get()));
        let (spdcid, dpdcid) = (common.spdcid.get(), common.dpdcid.get());
        let retransmitted = has(RETRANSMITTED);

        match kind {
            RUD_REQUEST | ROD_REQUEST | RUD_CC_REQUEST | ROD_CC_REQUEST => {
                if matches!(kind, RUD_CC_REQUEST | ROD_CC_REQUEST) {
                    let _credit_target: U32 = take(bytes)?;
                }
                let request = Request {
                    mode: mode(matches!(kind, ROD_REQUEST | ROD_CC_REQUEST)),
                    retransmitted,
                    ack_requested: has(ACK_REQUESTED),
                    psn,
                    clear_psn: psn.offset_by(detail as i16),
                    spdcid,
                    destination: Destination::parse(prologue, dpdcid),
                };
                Ok((Self::Request(request), next_header))
            }
            ACK | ACK_CC | ACK_CCX => {
                let mut state = None;
                if kind != ACK {
                    let state = state.insert(AckState::parse(take(bytes)?, psn));
                    if kind == ACK_CCX {
                        let _extended_state: U64 = take(bytes)?;
                        state.nscc = None;
                    }
                }
                let next_start = (kind == ACK && has(HAS_NEXT_START)).then(|| take::<U32>(bytes));
                let ack = Ack {
                    ecn_marked: has(ECN_MARKED),
                    retransmitted,
                    close_requested: has(CLOSE_REQUESTED),
                    clear_requested: has(CLEAR_REQUESTED),
                    cack_psn: psn,
                    subject: if has(ANSWERS_PROBE) {
                        Subject::Probe { opaque: detail }
                    } else {
                        Subject::Packet(psn.offset_by(detail as i16))
                    },
                    spdcid,
                    dpdcid,
                    state,
                    next_start: next_start.transpose()?.map(|psn| Psn(psn.get())),
                };
                Ok((Self::Ack(ack), next_header))
            }
            NACK | NACK_CCX if !has(NACK_OF_RUDI) => {
                let nack = Nack {
                    ecn_marked: has(ECN_MARKED),
                    retransmitted,
                    code: NackCode((detail >> 8) as u8),
                    psn,
                    spdcid,
                    dpdcid,
                    payload: take::<U32>(bytes)?.get(),
                };
                Ok((Self::Nack(nack), 0))
            }
            CONTROL => {
                let control = Control {
                    kind: ControlKind(next_header),
                    mode: mode(has(CONTROL_IS_ROD)),
                    retransmitted,
                    ack_requested: has(ACK_REQUESTED),
                    probe_opaque: detail,
                    psn,
                    spdcid,
                    destination: Destination::parse(prologue, dpdcid),
                    payload: take::<U32>(bytes)?.get(),
                };
                Ok((Self::Control(control), 0))
            }
            _ => Err(Error::Unsupported),
        }
    }

    #[inline(always)]
    pub(super) fn emit(&self, next_header: u8, bytes: &mut HeaderBytes) {
        let prologue =
            |kind: u16, next: u8, flags: u16| U16::new(kind << 11 | u16::from(next) << 7 | flags);
        match self {
            Self::Request(request) => {
                let kind = if request.mode == Mode::Rod { ROD_REQUEST } else { RUD_REQUEST };
                let (syn, dpdcid) = request.destination.flag_and_field();
                let flags = flag(request.retransmitted, RETRANSMITTED)
                    | flag(request.ack_requested, ACK_REQUESTED)
                    | syn;
                let common = CommonLayout {
                    prologue: prologue(kind, next_header, flags),
                    detail: (request.clear_psn.offset_from(request.psn) as u16).into(),
                    psn: request.psn.0.into(),
                    spdcid: request.spdcid.into(),
                    dpdcid: dpdcid.into(),
                };
                put(bytes, common);
            }
            Self::Ack(ack) => {
                let kind = if ack.state.is_some() { ACK_CC } else { ACK };
                let (probe, detail) = match ack.subject {
                    Subject::Packet(psn) => (0, psn.offset_from(ack.cack_psn) as u16),
                    Subject::Probe { opaque } => (ANSWERS_PROBE, opaque),
                };
                let flags = flag(ack.ecn_marked, ECN_MARKED)
                    | flag(ack.retransmitted, RETRANSMITTED)
                    | flag(ack.close_requested, CLOSE_REQUESTED)
                    | flag(ack.clear_requested, CLEAR_REQUESTED)
                    | flag(ack.next_start.is_some(), HAS_NEXT_START)
                    | probe;
                let common = CommonLayout {
                    prologue: prologue(kind, next_header, flags),
                    detail: detail.into(),
                    psn: ack.cack_psn.0.into(),
                    spdcid: ack.spdcid.into(),
                    dpdcid: ack.dpdcid.into(),
                };
                put(bytes, common);
                if let Some(state) = &ack.state {
                    put(bytes, state.layout(ack.cack_psn));
                } else if let Some(Psn(next_start)) = ack.next_start {
                    put(bytes, U32::new(next_start));
                }
            }
            Self::Nack(nack) => {
                let flags =
                    flag(nack.ecn_marked, ECN_MARKED) | flag(nack.retransmitted, RETRANSMITTED);
                let common = CommonLayout {
                    prologue: prologue(NACK, 0, flags),
                    detail: (u16::from(nack.code.0) << 8).into(),
                    psn: nack.psn.0.into(),
                    spdcid: nack.spdcid.into(),
                    dpdcid: nack.dpdcid.into(),
                };
                put(bytes, common);
                put(bytes, U32::new(nack.payload));
            }
            Self::Control(control) => {
                let (syn, dpdcid) = control.destination.flag_and_field();
                let flags = flag(control.mode == Mode::Rod, CONTROL_IS_ROD)
                    | flag(control.retransmitted, RETRANSMITTED)
                    | flag(control.ack_requested, ACK_REQUESTED)
                    | syn;
                let common = CommonLayout {
                    prologue: prologue(CONTROL, control.kind.0, flags),
                    detail: control.probe_opaque.into(),
                    psn: control.psn.0.into(),
                    spdcid: control.spdcid.into(),
                    dpdcid: dpdcid.into(),
                };
                put(bytes, common);
                put(bytes, U32::new(control.payload));
            }
            Self::Rudi(rudi) => {
                let kind = if rudi.is_response { RUDI_RESPONSE } else { RUDI_REQUEST };
                let flags =
                    flag(rudi.ecn_marked, ECN_MARKED) | flag(rudi.retransmitted, RETRANSMITTED);
                put(bytes, [prologue(kind, next_header, flags), U16::ZERO]);
                put(bytes, U32::new(rudi.id));
            }
            Self::Uud => put(bytes, [prologue(UUD_REQUEST, next_header, 0), U16::ZERO]),
        }
    }
}
