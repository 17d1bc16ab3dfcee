//! The fields that the dissector must show, going by our parser.

use std::path::Path;

use ferrule::wire::TRAILER;
use ferrule::wire::ip::Protocol;
use ferrule::wire::uet::atomic::Atomic;
use ferrule::wire::uet::pds::{self, ControlKind, Destination, Mode, Subject};
use ferrule::wire::uet::ses::{self, Format, Opcode, Position};
use ferrule::wire::uet::{self, Error, Packet, Pds, Psn, Ses, tss, vendor};

use super::frame::Frame;
use super::tshark::{self, Fields, MALFORMED};
use crate::debugging::pcap::has_valid_trailer;

/// What our parser skips, in some headers at least. `examples` checks these.
pub const NOT_PARSED: &str = "pds.pdc_info pds.ccc_id pds.credit_target pds.vendor_code \
    pds.cc_type pds.ccx_type pds.cc_state pds.credit pds.ooo_count ses.hd ses.som ses.list \
    ses.response_opcode \
    atomic.operation atomic.datatype atomic.control atomic.compare atomic.swap \
    rendezvous.eager_length rendezvous.generation rendezvous.pid_on_fep \
    rendezvous.resource_index rendezvous.offset rendezvous.key";

const ACK_CCX: u8 = 9;
const NACK_CCX: u8 = 12;
const ROD_CC_REQUEST: u8 = 14;

/// Has tshark read `capture`, which holds `frames`, and compares every field of each UET packet.
/// Returns what it showed for each frame.
pub fn compare(capture: &Path, frames: &[Frame]) -> Vec<Fields> {
    let packets = tshark::fields(capture);
    assert_eq!(packets.len(), frames.len());
    for (frame, shown) in frames.iter().zip(&packets) {
        let fault = match frame.protocol() {
            Protocol::Roce => shown.keys().find(|name| *name != MALFORMED).cloned(),
            _ => difference(frame, shown),
        };
        if let Some(fault) = fault {
            panic!("{fault}\nshown: {shown:?}\n{} bytes of {}", frame.kept, hex(&frame.ip));
        }
    }
    packets
}

fn difference(frame: &Frame, shown: &Fields) -> Option<String> {
    let expected = match Expected::of(frame) {
        Ok(Expected(expected)) => expected,
        Err(Error::Truncated) if frame.is_whole() && !frame.packet().is_empty() => {
            let is_noted = shown.contains_key(MALFORMED) || shown.contains_key("unknown");
            return (!is_noted).then(|| "our parser finds it too short".into());
        }
        Err(_) => return None,
    };
    let missing = expected.keys().find(|name| frame.is_whole() && !shown.contains_key(*name));
    let wrong = shown.iter().find(|&(name, value)| match expected.get(name) {
        Some(whole) if !frame.is_whole() && ["payload", "tss.ciphertext"].contains(&&**name) => {
            !whole.starts_with(value)
        }
        Some(expected) => expected != value,
        None => !NOT_PARSED.split(' ').any(|skipped| skipped == name),
    });
    let name = missing.or(wrong.map(|(name, _)| name))?;
    Some(format!("{name} is {:?}, not {:?}", shown.get(name), expected.get(name)))
}

fn hex(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(3 * bytes.len());
    for byte in bytes {
        text.push(b"0123456789abcdef"[usize::from(byte >> 4)].into());
        text.push(b"0123456789abcdef"[usize::from(byte & 0xf)].into());
        text.push(':');
    }
    text.pop();
    text
}

struct Expected(Fields);

impl Expected {
    fn of(frame: &Frame) -> Result<Self, Error> {
        let (mut fields, bytes) = (Self(Fields::new()), frame.packet());
        let trailer_len = if tss::is_encrypted(bytes) { tss::TAG_LEN } else { TRAILER };
        let (body, trailer) =
            bytes.split_at(bytes.len().checked_sub(trailer_len).ok_or(Error::Truncated)?);
        fields.number("entropy", frame.entropy());
        if tss::is_encrypted(bytes) {
            fields.tss(body, trailer)?;
        } else {
            fields.clear(body)?;
            fields.crc(trailer, has_valid_trailer(&frame.ip));
        }
        Ok(fields)
    }

    fn number(&mut self, name: &str, value: impl Into<i128>) {
        self.0.insert(name.into(), value.into().to_string());
    }

    fn bytes(&mut self, name: &str, bytes: &[u8]) {
        self.0.insert(name.into(), hex(bytes));
    }

    fn mark(&mut self, name: &str) {
        self.bytes(name, &[]);
    }

    fn rest(&mut self, name: &str, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.bytes(name, bytes);
            self.number("payload_length", bytes.len() as u64);
        }
    }

    /// A PSN that travels as its distance from `base`.
    fn relative(&mut self, name: &str, psn: Psn, base: Psn) {
        self.number(name, psn.0);
        self.number(&format!("{name}_offset"), psn.since(base));
    }

    fn crc(&mut self, trailer: &[u8], is_valid: bool) {
        self.number("crc", u32::from_be_bytes(trailer.try_into().unwrap()));
        self.number("crc.status", is_valid);
        if !is_valid {
            self.mark("crc.bad");
        }
    }

    fn tss(&mut self, body: &[u8], tag: &[u8]) -> Result<(), Error> {
        let header = tss::Header::parse(body)?;
        self.mark("tss");
        self.number("pds.type", header.emit()[0] >> 3);
        self.number("tss.sp", header.ssi.is_some());
        self.number("tss.an", header.uses_second_key);
        self.number("tss.sdi", header.sdi);
        if let Some(ssi) = header.ssi {
            self.number("tss.ssi", ssi);
        }
        self.number("tss.epoch", header.epoch);
        self.number("tss.counter", header.counter);
        self.rest("tss.ciphertext", &body[header.size()..]);
        self.bytes("tss.tag", tag);
        Ok(())
    }

    fn clear(&mut self, body: &[u8]) -> Result<(), Error> {
        let Packet { pds, ses, payload } = Packet::parse(body)?;
        // The parser does not tell the longer forms from those that the encoder writes.
        let written = uet::headers(&pds, &ses);
        let kind = match body[0] >> 3 {
            kind @ (ACK_CCX | NACK_CCX..=ROD_CC_REQUEST) => kind,
            _ => written[0] >> 3,
        };
        self.mark("pds");
        self.number("pds.type", kind);
        if !matches!(pds, Pds::Nack(_) | Pds::Control(_)) {
            self.number("pds.next_header", u16::from_be_bytes([written[0], written[1]]) >> 7 & 0xf);
        }
        match pds {
            Pds::Request(request) => self.pds_request(request),
            Pds::Ack(ack) => self.ack(ack),
            Pds::Nack(nack) => self.nack(nack),
            Pds::Control(control) => self.control(control),
            Pds::Rudi(rudi) => {
                self.number("pds.m", rudi.ecn_marked);
                self.number("pds.retx", rudi.retransmitted);
                self.number("pds.packet_id", rudi.id);
            }
            Pds::Uud => {}
        }
        // It also leaves extensions and a NACK's extended state in the payload.
        let extension = match ses {
            Ses::Request(request) => {
                self.ses_request(request);
                self.extension(request, payload)
            }
            Ses::Response(response) => {
                self.response(response);
                0
            }
            Ses::Data(data) => {
                self.data(data);
                0
            }
            Ses::None if kind == NACK_CCX => 16,
            Ses::None => 0,
        };
        self.rest("payload", payload.get(extension..).ok_or(Error::Truncated)?);
        Ok(())
    }

    fn pdc_ids(&mut self, psn: Psn, spdcid: u16, destination: Destination) {
        self.number("pds.psn", psn.0);
        self.number("pds.spdcid", spdcid);
        self.number("pds.syn", matches!(destination, Destination::Syn { .. }));
        match destination {
            Destination::Pdc(id) => self.number("pds.dpdcid", id),
            Destination::Syn { offset } => {
                self.number("pds.start_psn_offset", offset);
                self.number("pds.start_psn", (psn - offset.into()).0);
            }
        }
    }

    fn pds_request(&mut self, request: pds::Request) {
        self.number("pds.retx", request.retransmitted);
        self.number("pds.ar", request.ack_requested);
        self.relative("pds.clear_psn", request.clear_psn, request.psn);
        self.pdc_ids(request.psn, request.spdcid, request.destination);
    }

    fn ack(&mut self, ack: pds::Ack) {
        self.number("pds.m", ack.ecn_marked);
        self.number("pds.retx", ack.retransmitted);
        self.number("pds.probe", matches!(ack.subject, Subject::Probe { .. }));
        self.number("pds.close_requested", ack.close_requested);
        self.number("pds.clear_requested", ack.clear_requested);
        match ack.subject {
            Subject::Packet(psn) => self.relative("pds.ack_psn", psn, ack.cack_psn),
            Subject::Probe { opaque } => self.number("pds.probe_opaque", opaque),
        }
        self.number("pds.cack_psn", ack.cack_psn.0);
        self.number("pds.spdcid", ack.spdcid);
        self.number("pds.dpdcid", ack.dpdcid);
        if let Some(Psn(psn)) = ack.next_start {
            self.number("pds.expected_psn", psn);
        }
        match ack.state {
            Some(state) => self.ack_state(state, ack.cack_psn),
            None => self.number("pds.has_expected_psn", ack.next_start.is_some()),
        }
    }

    fn ack_state(&mut self, state: pds::AckState, cack_psn: Psn) {
        self.number("pds.ferrule", state.is_from_ferrule);
        self.number("pds.mpr", state.window);
        self.relative("pds.sack_psn", state.sack_base, cack_psn);
        self.number("pds.sack_bitmap", state.sack);
        if let Some(nscc) = state.nscc {
            self.number("pds.cc_type", 0);
            self.number("pds.service_time", nscc.service_time);
            self.number("pds.restore_cwnd", nscc.restore_window);
            self.number("pds.rcv_cwnd_pend", nscc.window_penalty);
            self.number("pds.rcvd_bytes", nscc.received);
            self.number("pds.ooo_count", nscc.out_of_order);
        }
    }

    fn nack(&mut self, nack: pds::Nack) {
        self.mark("nack");
        self.number("pds.m", nack.ecn_marked);
        self.number("pds.retx", nack.retransmitted);
        self.number("pds.nt", false);
        self.number("pds.nack_code", nack.code.0);
        self.number("pds.psn", nack.psn.0);
        self.number("pds.spdcid", nack.spdcid);
        self.number("pds.dpdcid", nack.dpdcid);
        self.number("pds.payload", nack.payload);
    }

    fn control(&mut self, control: pds::Control) {
        self.number("pds.control", control.kind.0);
        self.number("pds.rod", control.mode == Mode::Rod);
        self.number("pds.retx", control.retransmitted);
        self.number("pds.ar", control.ack_requested);
        self.number("pds.probe_opaque", control.probe_opaque);
        self.pdc_ids(control.psn, control.spdcid, control.destination);
        self.number("pds.payload", control.payload);
        if matches!(control.kind, ControlKind::CLEAR | ControlKind::CLEAR_REQUEST) {
            self.number("pds.clear_psn", control.payload);
        }
    }

    fn tokens(&mut self, both: u64) {
        self.number("ses.initiator_token", both >> 32);
        self.number("ses.target_token", both as u32);
    }

    fn ses_request(&mut self, request: ses::Request) {
        const READY_TO_RESTART: Opcode = Opcode(0x0c);
        let ses::Request { format, opcode, .. } = request;
        self.mark("ses");
        self.number("ses.opcode", opcode.0);
        self.number("ses.version", 0);
        self.number("ses.dc", request.delivery_complete);
        self.number("ses.ie", request.initiator_error);
        self.number("ses.rel", request.relative);
        self.number("ses.eom", request.last);
        self.number("ses.generation", request.generation);
        self.number("ses.job_id", request.job_id);
        self.number("ses.pid_on_fep", request.pid_on_fep);
        self.number("ses.resource_index", request.resource_index);
        self.position(request);
        if format != Format::Medium || !self.0.contains_key("ses.header_data") {
            match opcode {
                Opcode::DEFERRABLE_SEND | Opcode::DEFERRABLE_TAGGED_SEND => {
                    self.tokens(request.buffer_offset);
                }
                _ => self.number("ses.buffer_offset", request.buffer_offset),
            }
        }
        if format != Format::Small {
            self.number("ses.initiator", request.initiator);
            match opcode {
                READY_TO_RESTART => self.tokens(request.key),
                _ => self.number("ses.key", request.key),
            }
        }
        if (opcode, request.key) == (Opcode::NO_OP, vendor::OPENING_KEY) {
            self.mark("ses.ferrule");
        }
    }

    fn position(&mut self, request: ses::Request) {
        if request.format == Format::Standard {
            self.number("ses.som", matches!(request.position, Position::First { .. }));
            self.number("ses.message_id", request.message_id);
            self.number("ses.request_length", request.length);
        } else {
            self.number("ses.payload_length", request.length);
        }
        match request.position {
            Position::First { .. } if request.format == Format::Small => {}
            Position::First { header_data } => {
                self.number("ses.hd", header_data.is_some());
                if let Some(data) = header_data {
                    self.number("ses.header_data", data);
                }
            }
            Position::Later { offset, payload_len } => {
                self.number("ses.message_offset", offset);
                self.number("ses.payload_length", payload_len);
            }
        }
    }

    /// Returns how much of `payload` it takes.
    fn extension(&mut self, request: ses::Request, payload: &[u8]) -> usize {
        match request.opcode.0 {
            0x03 | 0x04 | 0x0d | 0x0e => {
                self.mark("atomic");
                match Atomic::parse(payload, request.length) {
                    Ok(Atomic::Sum(_)) => self.number("atomic.operation", 0x02),
                    Ok(Atomic::SwapIfEqual { compare, swap }) => {
                        self.number("atomic.operation", 0x0d);
                        self.bytes("atomic.compare", &u128::from(compare).to_be_bytes());
                        self.bytes("atomic.swap", &u128::from(swap).to_be_bytes());
                    }
                    Err(_) => {}
                }
                let is_swap = payload.len() == 36 && (0x0d..=0x13).contains(&payload[0]);
                if is_swap { 36 } else { 4 }
            }
            0x06 | 0x0a => {
                self.mark("rendezvous");
                24
            }
            _ => 0,
        }
    }

    fn outcome(&mut self, code: ses::ReturnCode, message_id: u16, job_id: u32) {
        self.mark("ses");
        self.number("ses.version", 0);
        self.number("ses.return_code", code.0);
        self.number("ses.message_id", message_id);
        self.number("ses.job_id", job_id);
        if !code.is_success() {
            self.mark("refused");
        }
    }

    fn response(&mut self, response: ses::Response) {
        self.outcome(response.code, response.message_id, response.job_id);
        self.number("ses.response_opcode", response.opcode.0);
        self.number("ses.generation", response.generation);
        self.number("ses.modified_length", response.modified_length);
    }

    fn data(&mut self, data: ses::Data) {
        self.outcome(data.code, data.read_id, data.job_id);
        self.number("ses.response_id", data.response_id);
        self.number("ses.payload_length", data.payload_len);
        self.number("ses.modified_length", data.modified_length);
        self.number("ses.message_offset", data.offset);
    }
}
