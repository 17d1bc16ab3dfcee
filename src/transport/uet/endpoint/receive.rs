//! Finding the PDC of a packet, or opening one for it.

use super::{Endpoint, enlist};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::transport::uet::channel::{self, Arrival, Channel};
use crate::transport::uet::directory::Opening;
use crate::transport::uet::pdc::{self, Pdc, Role};
use crate::transport::uet::placement::{Refusal, response};
use crate::transport::uet::target::Target;
use crate::transport::uet::{Io, WINDOW};
use crate::transport::{Context, Handled, Packet, RingId};
use crate::verbs::Origin;
use crate::wire::uet::pds::{self, ControlKind, Destination, NackCode};
use crate::wire::uet::ses::{self, Opcode, Position, ReturnCode};
use crate::wire::uet::{self, Pds, Ses};

impl Endpoint {
    #[inline]
    pub(super) fn receive(
        &mut self,
        packet: &Packet<'_>,
        now: Time,
        cx: &mut impl Context,
    ) -> Handled {
        let Ok(uet::Packet { pds, ses, payload }) = uet::Packet::parse(packet.head) else {
            cx.count(Counter::MalformedPackets);
            return Handled::Done;
        };
        let (envelope, len) = (&packet.envelope, packet.bytes.len());
        let payload = packet.bytes.slice(packet.head.len() - payload.len()..len);
        let arrival = Arrival { envelope, ses: &ses, payload, len };

        let (destination, refusable) = match pds {
            Pds::Request(pds::Request { destination, psn, retransmitted, spdcid, .. }) => {
                (destination, Some((psn, retransmitted, spdcid)))
            }
            Pds::Control(pds::Control {
                destination, psn, retransmitted, spdcid, kind, ..
            }) => {
                (destination, (kind != ControlKind::CLEAR).then_some((psn, retransmitted, spdcid)))
            }
            Pds::Ack(pds::Ack { dpdcid, .. }) | Pds::Nack(pds::Nack { dpdcid, .. }) => {
                (Destination::Pdc(dpdcid), None)
            }
            Pds::Rudi(_) | Pds::Uud => {
                cx.count(Counter::MalformedPackets);
                return Handled::Done;
            }
        };
        let found = match destination {
            Destination::Pdc(id) => {
                self.table.find(envelope.src, id).map(Some).ok_or(NackCode::UNKNOWN_PDC)
            }
            Destination::Syn { offset } => self.open_target(&pds, offset, &arrival, now, cx),
        };

        let mut io = Io { now, cx, qps: &mut self.qps };
        let outcome = found.and_then(|key| {
            let Some(key) = key else { return Ok(()) };
            let pdc = &mut self.table.pdcs[key];
            enlist(&mut self.ready, key, pdc);
            pdc.channel.rings.has_answered |= packet.ring != RingId::NONE;
            match &pds {
                Pds::Request(request) => {
                    io.qps.origin = Origin { sender: key as u32, psn: request.psn.0 };
                    pdc.on_request(request, &arrival, &mut io)?;
                }
                Pds::Ack(ack) => pdc.on_ack(ack, &arrival, &mut io),
                Pds::Nack(nack) => pdc.on_nack(nack, &arrival, &mut io),
                Pds::Control(control) => pdc.on_control(control, &arrival, &mut io)?,
                Pds::Rudi(_) | Pds::Uud => {}
            }
            Ok(())
        });
        if let (Err(code), Some(subject)) = (outcome, refusable) {
            pdc::refuse(&arrival, subject, code, &mut io);
        }
        match ses {
            Ses::Request(request) if is_one_sided(&request) => Handled::OneSided,
            _ => Handled::Done,
        }
    }

    /// Finds or makes the PDC of a SYN packet; `None` if the packet was answered without one.
    fn open_target(
        &mut self,
        pds: &Pds,
        offset: u16,
        arrival: &Arrival<'_>,
        now: Time,
        cx: &mut impl Context,
    ) -> Result<Option<usize>, NackCode> {
        let (Pds::Request(pds::Request { psn, spdcid, mode, retransmitted, .. })
        | Pds::Control(pds::Control { psn, spdcid, mode, retransmitted, .. })) = *pds
        else {
            return Err(NackCode::INVALID_SYN);
        };
        let start = psn - u32::from(offset);
        let opening = Opening::of(arrival.envelope, spdcid, start);
        if let Some(key) = self.table.opened_by(&opening) {
            return Ok(Some(key));
        }
        // A control packet does not say which process it is for.
        let Ses::Request(request) = arrival.ses else { return Err(NackCode::INVALID_SYN) };
        if spdcid == 0 || u32::from(offset) >= WINDOW || self.table.directory.has_ended(&opening) {
            return Err(NackCode::INVALID_SYN);
        }
        let path = arrival.reply_path(spdcid);
        if !self.qps.has_pid(request.pid_on_fep) {
            let code = Refusal::Code(ReturnCode::BAD_PID).report(request, arrival.envelope.src, cx);
            let ack =
                channel::plain_ack(&arrival.cause(psn, retransmitted, now), start - 1, (0, spdcid));
            channel::send_bare(cx, &path, &Pds::Ack(ack), &response(request, code, 0));
            return Ok(None);
        }

        let target = Target::new(self.outbound(&path.envelope, mode, start, now));
        let mut channel = Channel::new(path, mode, start, now);
        channel.establish(spdcid);
        let key =
            self.table.add_target(opening, Pdc::new(channel, Role::Target(target)), cx.waker());
        if key.is_none() {
            self.table.directory.report_shortage(path.envelope.dst, now);
            return Err(NackCode::NO_PDC);
        }
        cx.count(Counter::PdcsOpened);
        Ok(key)
    }
}

fn is_one_sided(request: &ses::Request) -> bool {
    match (request.opcode, request.position) {
        (Opcode::WRITE, Position::First { header_data }) => header_data.is_none(),
        (opcode, _) => matches!(
            opcode,
            Opcode::WRITE | Opcode::READ | Opcode::ATOMIC | Opcode::FETCHING_ATOMIC
        ),
    }
}
