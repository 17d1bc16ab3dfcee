//! What both ends of a PDC do alike: they address the peer, admit its packets and answer them.

use super::inbound::{Cause, Guaranteed, Inbound, Novelty};
use super::local::Rings;
use super::outbound::Outbound;
use super::{Blocked, Io, MAX_ACK_DATA, WINDOW};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::memory::Source;
use crate::transport::{Context, Path};
use crate::wire::ip::{ECN_CAPABLE, ECN_CE, Envelope};
use crate::wire::uet::pds::{self, ControlKind, Destination, Mode, NackCode, Subject};
use crate::wire::uet::ses::{self, ResponseOpcode, ReturnCode};
use crate::wire::uet::{self, Pds, Psn, Ses};
use crate::wire::{Slot, TRAILER};
use arrayvec::ArrayVec;

/// A parsed packet.
pub struct Arrival<'a> {
    pub envelope: &'a Envelope,
    pub ses: &'a Ses,
    pub payload: Source<'a>,
    /// From the PDS header up to the trailer.
    pub len: usize,
}

impl Arrival<'_> {
    pub fn is_ecn_marked(&self) -> bool {
        self.envelope.traffic_class & ECN_CE == ECN_CE
    }

    pub fn cause(&self, psn: Psn, retransmitted: bool, now: Time) -> Cause {
        let ecn_marked = self.is_ecn_marked();
        Cause { psn, retransmitted, ecn_marked, entropy: self.envelope.src_port, arrived_at: now }
    }

    /// The way back to the PDC that sent it.
    pub fn reply_path(&self, spdcid: u16) -> Path {
        let traffic_class = self.envelope.traffic_class & !ECN_CE;
        let envelope = Envelope { traffic_class, ..self.envelope.answer() };
        Path { envelope, slot: Some(Slot::of_pdc(spdcid)) }
    }
}

/// What the SES layer answers to a packet.
#[derive(Clone)]
pub enum Reply {
    /// A later ACK may stand in for this one.
    Plain(Ses),
    Guaranteed(Ses, ArrayVec<u8, MAX_ACK_DATA>),
}

/// A packet's size as congestion control counts it.
pub fn nominal_size(envelope: &Envelope, len: usize) -> u32 {
    (envelope.protocol.framing_len() + len + TRAILER + 40) as u32
}

/// Sends headers alone. If the link has no room, that is one more loss.
pub fn send_bare(cx: &mut impl Context, path: &Path, pds: &Pds, ses: &Ses) {
    let _ = cx.send_bytes(path, &uet::headers(pds, ses), Source::EMPTY);
}

/// `ids` are ours, or 0 if we have no PDC, and the peer's.
pub fn nack(cause: &Cause, code: NackCode, (spdcid, dpdcid): (u16, u16), payload: u32) -> Pds {
    let Cause { psn, retransmitted, ecn_marked, .. } = *cause;
    Pds::Nack(pds::Nack { ecn_marked, retransmitted, code, psn, spdcid, dpdcid, payload })
}

/// An ACK that says nothing beyond its subject and `cack_psn`.
pub fn plain_ack(cause: &Cause, cack_psn: Psn, (spdcid, dpdcid): (u16, u16)) -> pds::Ack {
    pds::Ack {
        ecn_marked: cause.ecn_marked,
        retransmitted: cause.retransmitted,
        close_requested: false,
        clear_requested: false,
        cack_psn,
        subject: Subject::Packet(cause.psn),
        spdcid,
        dpdcid,
        state: None,
        next_start: None,
    }
}

/// What a duplicate gets whose response was not kept.
fn default_response(message_id: u16) -> Ses {
    Ses::Response(ses::Response {
        opcode: ResponseOpcode::DEFAULT,
        code: ReturnCode::NULL,
        message_id,
        generation: 0,
        job_id: 0,
        modified_length: 0,
    })
}

pub struct Channel {
    pub path: Path,
    pub mode: Mode,
    pub start: Psn,
    /// 0 until one is free.
    pub local_id: u16,
    pub remote_id: Option<u16>,
    /// Until the peer has shown that it is Ferrule. See [`uet::vendor`].
    pub is_foreign: bool,
    pub inbound: Inbound,
    /// An ACK leaves when the packets at hand end.
    pub owes_ack: bool,
    /// What the next ACK names.
    owed: Option<(Cause, Ses)>,
    /// ACKs that no later one can stand in for, until the packets at hand end and the link has room.
    /// Others wait behind them.
    unsent: Vec<(Cause, Ses)>,
    /// The cumulative PSN of the last ACK.
    sent_cack: Psn,
    /// Whether ACKs ask the initiator to close the PDC.
    pub wants_close: bool,
    /// When the peer was last heard, or the silence began to matter.
    pub heard_at: Time,
    pub rings: Rings,
}

impl Channel {
    pub fn new(path: Path, mode: Mode, start: Psn, now: Time) -> Self {
        Self {
            path,
            mode,
            start,
            local_id: 0,
            remote_id: None,
            is_foreign: true,
            inbound: Inbound::new(start),
            rings: Rings::default(),
            owes_ack: false,
            owed: None,
            unsent: Vec::new(),
            sent_cack: start - 1,
            wants_close: false,
            heard_at: now,
        }
    }

    /// Where its packets go, once it is known which process that is.
    #[inline]
    pub fn known_path(&self) -> Option<&Path> {
        self.remote_id.map(|_| &self.path)
    }

    pub fn establish(&mut self, remote_id: u16) {
        (self.remote_id, self.path.slot) = (Some(remote_id), Some(Slot::of_pdc(remote_id)));
    }

    /// Before anything has arrived.
    pub fn restart(&mut self, start: Psn) {
        (self.start, self.inbound, self.sent_cack) = (start, Inbound::new(start), start - 1);
    }

    pub fn trim(&mut self) {
        self.rings.outgoing = None;
        self.inbound.trim();
        self.unsent.shrink_to_fit();
    }

    fn ids(&self) -> (u16, u16) {
        (self.local_id, self.remote_id.unwrap_or(0))
    }

    fn destination(&self, psn: Psn) -> Destination {
        let syn = Destination::Syn { offset: psn.since(self.start) as u16 };
        self.remote_id.map_or(syn, Destination::Pdc)
    }

    fn path_with(&self, entropy: u16) -> Path {
        Path { envelope: Envelope { src_port: entropy, ..self.path.envelope }, ..self.path }
    }

    /// The path and the PDS header of a request.
    #[inline]
    pub fn request<T: Copy>(
        &self,
        outbound: &Outbound<T>,
        psn: Psn,
        ack_requested: bool,
    ) -> (Path, Pds) {
        let retransmitted = psn != outbound.next_psn();
        let request = pds::Request {
            mode: self.mode,
            retransmitted,
            ack_requested: ack_requested || retransmitted,
            psn,
            clear_psn: outbound.clear_psn(),
            spdcid: self.local_id,
            destination: self.destination(psn),
        };
        let mut path = self.path_with(outbound.entropy.value());
        path.envelope.traffic_class |= ECN_CAPABLE;
        (path, Pds::Request(request))
    }

    pub fn send_clear(&self, clear_psn: Psn, cx: &mut impl Context) {
        self.send_control(ControlKind::CLEAR, (Psn(0), false), clear_psn.0, cx);
    }

    /// Sends a control packet that takes up a PSN.
    pub fn send_sequenced(&self, kind: ControlKind, psn: Psn, resent: bool, cx: &mut impl Context) {
        self.send_control(kind, (psn, resent), 0, cx);
    }

    fn send_control(
        &self,
        kind: ControlKind,
        (psn, retransmitted): (Psn, bool),
        payload: u32,
        cx: &mut impl Context,
    ) {
        let Some(remote_id) = self.remote_id else { return };
        let control = pds::Control {
            kind,
            mode: self.mode,
            retransmitted,
            ack_requested: kind != ControlKind::CLEAR,
            probe_opaque: 0,
            psn,
            spdcid: self.local_id,
            destination: Destination::Pdc(remote_id),
            payload,
        };
        send_bare(cx, &self.path, &Pds::Control(control), &Ses::None);
    }

    /// Sends a Clear if the peer's window is full behind responses that we have. A request could not
    /// clear them, since the window may be checked first.
    #[inline]
    pub fn open_window<T: Copy>(&self, outbound: &mut Outbound<T>, cx: &mut impl Context) {
        if let Some(clear_psn) = outbound.take_clear() {
            self.send_clear(clear_psn, cx);
        }
    }

    /// After a time-out: asks again for results whose ACKs were lost.
    pub fn query_results<T: Copy>(
        &self,
        outbound: &Outbound<T>,
        message_id: impl Fn(T) -> u16,
        cx: &mut impl Context,
    ) {
        // As a rule, a few answers move the cumulative PSN past the rest.
        let at_once = if outbound.needs_each_ack { 128 } else { 16 };
        let mut awaiting = outbound.awaiting_results().take(at_once).peekable();
        if awaiting.peek().is_some() {
            self.send_clear(outbound.clear_psn(), cx);
        }
        for (psn, content) in awaiting {
            // A query is about a packet that was sent before, and its answer must say so.
            self.send_control(
                ControlKind::ACK_REQUEST,
                (psn, true),
                message_id(content).into(),
                cx,
            );
        }
    }

    pub fn send_nack(&self, cause: &Cause, code: NackCode, cx: &mut impl Context) {
        let payload = if self.mode == Mode::Rod { self.inbound.expected().0 } else { 0 };
        let nack = nack(cause, code, self.ids(), payload);
        send_bare(cx, &self.path_with(cause.entropy), &nack, &Ses::None);
    }

    /// Whether a packet is new and may be executed. A duplicate is answered here.
    #[inline]
    pub fn admit(&mut self, cause: &Cause, message_id: u16, io: &mut Io<impl Context>) -> bool {
        match self.inbound.novelty(cause.psn) {
            Novelty::BeyondWindow => false,
            Novelty::Duplicate => {
                io.cx.count(Counter::DuplicatePackets);
                if cause.retransmitted {
                    // The original's ACK goes first, or the sender would take it for lost.
                    let _ = self.send_owed_ack(io);
                    self.repeat_response(cause, message_id, io);
                }
                false
            }
            Novelty::New => {
                self.heard_at = io.now;
                if cause.psn != self.inbound.expected() {
                    io.cx.count(Counter::OutOfSequencePackets);
                }
                if self.inbound.must_report_before(cause.psn) {
                    let _ = self.send_owed_ack(io);
                }
                true
            }
        }
    }

    /// Records a packet that was admitted and executed. It is acknowledged if it has `asked`
    /// for that, ends a message or fills a gap.
    #[inline]
    pub fn accept(
        &mut self,
        cause: Cause,
        len: usize,
        reply: Reply,
        (asked, ends_message): (bool, bool),
        io: &mut Io<impl Context>,
    ) {
        let fills_gap = self.inbound.has_gap() && cause.psn == self.inbound.expected();
        self.inbound.arrive(cause.psn, nominal_size(&self.path.envelope, len));
        match reply {
            // The sender learns from the flags of a packet's own ACK. And behind a guaranteed
            // response, nothing else tells its result. Only Ferrule is known to make do with less than it
            // has asked for.
            Reply::Plain(response)
                if cause.retransmitted
                    || cause.ecn_marked
                    || self.inbound.has_guaranteed()
                    || asked && self.is_foreign =>
            {
                self.send_own_ack(cause, response, io)
            }
            Reply::Plain(response) => {
                self.owed = Some((cause, response));
                self.owes_ack |= asked || ends_message || fills_gap;
                if self.inbound.has_coalesced_enough(asked) {
                    let _ = self.send_owed_ack(io);
                }
            }
            Reply::Guaranteed(response, data) => {
                self.inbound.guarantee(Guaranteed { psn: cause.psn, response, data });
                // Those of a run of short reads then share a system call.
                self.queue_own_ack(cause, default_response(0));
            }
        }
    }

    /// Handles the control packets that mean the same at both ends.
    pub fn on_control(&mut self, control: &pds::Control, cause: Cause, io: &mut Io<impl Context>) {
        match control.kind {
            ControlKind::NOOP | ControlKind::NEGOTIATION | ControlKind::CLOSE_REQUEST => {
                if self.admit(&cause, 0, io) {
                    self.accept(cause, 0, Reply::Plain(Ses::None), (true, false), io);
                }
            }
            ControlKind::ACK_REQUEST => match self.inbound.novelty(cause.psn) {
                Novelty::Duplicate => self.repeat_response(&cause, control.payload as u16, io),
                _ => self.send_nack(&cause, NackCode::NOT_RECEIVED, io.cx),
            },
            ControlKind::CLEAR => {
                let (clear_psn, before) = (Psn(control.payload), self.inbound.cack());
                self.inbound.clear(clear_psn);
                // The packets that were held up behind those responses now have their results.
                if self.inbound.cack().is_after(clear_psn.later(before)) {
                    let _ = self.send_ack(&Cause { psn: before, ..cause }, &Ses::None, io);
                }
            }
            ControlKind::PROBE => {
                let subject = Subject::Probe { opaque: control.probe_opaque };
                let state = Some(self.inbound.state_from(Psn(control.payload), &cause, io.now));
                let ack = plain_ack(&cause, self.inbound.cack(), self.ids());
                let ack = Pds::Ack(pds::Ack { subject, state, ..ack });
                send_bare(io.cx, &self.path_with(cause.entropy), &ack, &Ses::None);
            }
            _ => io.cx.count(Counter::MalformedPackets),
        }
    }

    /// Answers the Close that ends the PDC.
    pub fn confirm_close(&self, cause: &Cause, cx: &mut impl Context) {
        let ack = Pds::Ack(plain_ack(cause, cause.psn, self.ids()));
        send_bare(cx, &self.path_with(cause.entropy), &ack, &Ses::None);
    }

    /// Asks the initiator to close the PDC as soon as it can.
    pub fn request_close(&mut self, io: &mut Io<impl Context>) {
        self.wants_close = true;
        let cause = Cause {
            psn: self.inbound.cack(),
            retransmitted: false,
            ecn_marked: false,
            entropy: self.path.envelope.src_port,
            arrived_at: io.now,
        };
        let (cause, response) = self.owed.unwrap_or((cause, Ses::None));
        let _ = self.send_ack(&cause, &response, io);
    }

    /// Whether the peer has been sent all the answer that a packet needs.
    pub fn has_answered(&self, psn: Psn) -> bool {
        let is_unsent = || self.unsent.iter().any(|(cause, _)| cause.psn == psn);
        !self.owes_ack
            || !psn.is_after(self.sent_cack)
            || !(self.inbound.is_unreported(psn) || is_unsent())
    }

    #[inline]
    pub fn send_owed_ack(&mut self, io: &mut Io<impl Context>) -> Result<(), Blocked> {
        if !self.unsent.is_empty() {
            self.send_unsent_acks(io)?;
        }
        if let Some((cause, response)) = self.owed {
            self.send_ack(&cause, &response, io).inspect_err(|_| self.owes_ack = true)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn send_unsent_acks(&mut self, io: &mut Io<impl Context>) -> Result<(), Blocked> {
        let mut unsent = std::mem::take(&mut self.unsent);
        let has_left =
            |(cause, response): &&(Cause, Ses)| self.send_ack(cause, response, io).is_ok();
        let sent = unsent.iter().take_while(has_left).count();
        unsent.drain(..sent);
        self.unsent = unsent;
        if self.unsent.is_empty() {
            return Ok(());
        }
        self.owes_ack = true;
        Err(Blocked)
    }

    /// Sends the response of a packet that has arrived, or a default one if it was not kept.
    fn repeat_response(&mut self, cause: &Cause, message_id: u16, io: &mut Io<impl Context>) {
        if self.inbound.cack().since(cause.psn) <= WINDOW as i32 {
            self.heard_at = io.now;
            self.send_own_ack(*cause, default_response(message_id), io);
        }
    }

    fn send_own_ack(&mut self, cause: Cause, response: Ses, io: &mut Io<impl Context>) {
        if !self.unsent.is_empty() || self.send_ack(&cause, &response, io).is_err() {
            self.queue_own_ack(cause, response);
        }
    }

    fn queue_own_ack(&mut self, cause: Cause, response: Ses) {
        if self.unsent.len() < WINDOW as usize {
            self.unsent.push((cause, response));
            self.owes_ack = true;
        }
    }

    /// A guaranteed response of that packet takes the place of `response`.
    #[inline]
    fn send_ack(
        &mut self,
        cause: &Cause,
        response: &Ses,
        io: &mut Io<impl Context>,
    ) -> Result<(), Blocked> {
        let (kept, state) = (self.inbound.guaranteed(cause.psn), self.inbound.state(cause, io.now));
        let ack = pds::Ack {
            close_requested: self.wants_close && kept.is_none(),
            clear_requested: kept.is_some(),
            state: Some(pds::AckState { is_from_ferrule: !self.is_foreign, ..state }),
            ..plain_ack(cause, self.inbound.cack(), self.ids())
        };
        let (response, data) =
            kept.map_or((response, &[][..]), |kept| (&kept.response, &kept.data));
        let header = uet::headers(&Pds::Ack(ack), response);
        let path = self.path_with(cause.entropy);
        io.cx.send_bytes(&path, &header, data.into()).map_err(|_| Blocked)?;
        self.inbound.reported();
        self.sent_cack = ack.cack_psn;
        (self.owed, self.owes_ack) = (None, !self.unsent.is_empty());
        Ok(())
    }
}
