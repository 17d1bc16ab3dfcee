//! What a target does only for an initiator that is not Ferrule.
//!
//! Such a peer may put any request in a SYN, use one PDC for every PIDonFEP on our address, and in ROD
//! resend only what it is told to.

mod delegate;
mod forward;

pub use delegate::Delegates;
pub use forward::Forwarding;

use super::Io;
use super::channel::{Arrival, Channel};
use super::directory::Allowance;
use super::inbound::Cause;
use super::target::Target;
use crate::host::counters::Counter;
use crate::memory::Source;
use crate::transport::Context;
use crate::wire::MAX_PAYLOAD;
use crate::wire::uet::pds::{self, Destination, Mode, NackCode};
use crate::wire::uet::{Psn, Ses, ses};
use rustc_hash::FxHashMap;
use slab::Slab;

pub struct Foreign {
    allowance: Allowance,
    /// The first PSN of the return direction that left once the initiator was known to have our id.
    identified_from: Option<Psn>,
    /// The PSN that we expected when we last asked it to close.
    asked_to_close_at: Option<Psn>,
    /// In ROD, the packets that wait for an earlier one.
    early: FxHashMap<Psn, Early>,
    /// The last missing packet that needs no further NACK.
    known_gap: Option<Psn>,
    /// By PIDonFEP.
    holders: FxHashMap<u16, forward::Holder>,
    /// Read data from those, until it is acknowledged.
    pub data: Slab<Kept>,
}

/// A copy of a packet from its SES header on.
pub struct Kept {
    pub ses: Ses,
    payload: Vec<u8>,
    _allowance: Allowance,
}

impl Kept {
    pub fn payload(&self) -> Source<'_> {
        self.payload[..].into()
    }
}

struct Early {
    cause: Cause,
    asked: bool,
    len: usize,
    packet: Kept,
}

impl Foreign {
    pub fn new(allowance: Allowance) -> Self {
        let (identified_from, asked_to_close_at, early, known_gap, holders, data) =
            Default::default();
        Self { allowance, identified_from, asked_to_close_at, early, known_gap, holders, data }
    }

    /// `None` if the process keeps too many.
    fn keep(&self, ses: Ses, payload: Source<'_>) -> Option<Kept> {
        Some(Kept { _allowance: self.allowance.take()?, ses, payload: payload.to_vec() })
    }

    pub fn has_shown_our_id(&mut self, next_psn: Psn) {
        self.identified_from.get_or_insert(next_psn);
    }

    /// It learns that only from an ACK, and refuses read data until then.
    pub fn may_have_lacked_our_id(&self, psn: Psn) -> bool {
        self.identified_from.is_none_or(|first| first.is_after(psn))
    }

    /// It is asked again only if it has gone on using the PDC.
    pub fn must_ask_to_close(&mut self, channel: &Channel) -> bool {
        let expected = channel.inbound.expected();
        self.asked_to_close_at.replace(expected) != Some(expected)
    }
}

impl Target {
    /// Takes a packet that is new.
    #[inline(never)]
    pub fn on_foreign_request(
        &mut self,
        channel: &mut Channel,
        pds: &pds::Request,
        request: &ses::Request,
        arrival: &Arrival<'_>,
        io: &mut Io<impl Context>,
    ) {
        let Some(foreign) = &mut self.foreign else { return };
        let is_syn = matches!(pds.destination, Destination::Syn { .. });
        if !is_syn {
            foreign.has_shown_our_id(self.outbound.next_psn());
        }
        // ACKs leave before read data, so that of a SYN brings our id in time.
        let asked = pds.ack_requested || is_syn;
        let (cause, expected) =
            (arrival.cause(pds.psn, pds.retransmitted, io.now), channel.inbound.expected());
        if channel.mode == Mode::Rud || pds.psn == expected {
            self.execute_or_forward(channel, (cause, asked), request, arrival, io);
            return self.release_early(channel, io);
        }
        if foreign.early.contains_key(&pds.psn) {
            io.cx.count(Counter::DuplicatePackets);
        } else if let Some(packet) = foreign.keep(*arrival.ses, arrival.payload) {
            foreign.early.insert(pds.psn, Early { cause, asked, len: arrival.len, packet });
        }
        // Each NACK uses up one of the reference implementation's retries.
        if foreign.known_gap.replace(expected) != Some(expected) {
            channel.send_nack(&cause, NackCode::OUT_OF_ORDER, io.cx);
        }
    }

    fn execute_or_forward(
        &mut self,
        channel: &mut Channel,
        (cause, asked): (Cause, bool),
        request: &ses::Request,
        arrival: &Arrival<'_>,
        io: &mut Io<impl Context>,
    ) {
        match &mut self.foreign {
            // No Payload MTU of ours is so long, and it would fit no forwarded packet.
            _ if arrival.payload.len() > MAX_PAYLOAD => io.cx.count(Counter::MalformedPackets),
            Some(foreign) if request.pid_on_fep != io.qps.pid_on_fep => {
                // It counts as missing until its answer comes.
                foreign.known_gap = Some(cause.psn);
                foreign.forward(channel, &cause, request, arrival, io);
            }
            _ => self.execute(channel, (cause, asked), request, arrival, io),
        }
    }

    /// Goes on with the packets that are no longer early.
    pub fn release_early(&mut self, channel: &mut Channel, io: &mut Io<impl Context>) {
        let envelope = &channel.path.envelope.reversed();
        while let Some(foreign) = &mut self.foreign
            && let Some(early) = foreign.early.remove(&channel.inbound.expected())
            && let Early { cause, asked, len, packet } = &early
            && let Ses::Request(request) = &packet.ses
        {
            let arrival =
                Arrival { envelope, ses: &packet.ses, payload: packet.payload(), len: *len };
            io.qps.origin.psn = cause.psn.0;
            self.execute_or_forward(channel, (*cause, *asked), request, &arrival, io);
        }
    }
}
