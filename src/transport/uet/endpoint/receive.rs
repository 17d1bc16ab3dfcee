//! Handing a packet to its PDC, or serving it without one.

use super::{DELEGATES, Endpoint, enlist};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::transport::uet::channel::Arrival;
use crate::transport::uet::foreign::Forwarding;
use crate::transport::uet::pdc::{self, Pdc, Role};
use crate::transport::uet::{Io, connectionless};
use crate::transport::{Context, Handled, Packet, RingId};
use crate::verbs::Origin;
use crate::wire::ip;
use crate::wire::uet::pds::{self, ControlKind, Destination, NackCode, Subject};
use crate::wire::uet::ses::{self, Opcode, Position};
use crate::wire::uet::vendor::{self, Forwarder};
use crate::wire::uet::{self, Pds, Ses};

/// Of a request whose completion waits for no ACK of ours.
const NO_PDC: Origin = Origin { sender: u32::MAX >> 1, psn: 0 };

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
            Pds::Rudi(_) | Pds::Uud => return self.receive_alone(&pds, &arrival, now, cx),
        };
        let found = match destination {
            Destination::Pdc(id) => {
                self.table.find(envelope.src, id).map(Some).ok_or(NackCode::UNKNOWN_PDC)
            }
            Destination::Syn { offset } => self.on_syn(&pds, offset, &arrival, now, cx),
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
                Pds::Ack(ack) if ack.spdcid == 0 && pdc.channel.remote_id.is_some() => {
                    if let Role::Initiator(initiator, _) = &mut pdc.role
                        && ack.subject == Subject::Packet(pdc.channel.start)
                    {
                        initiator.on_holder(&pdc.channel, &arrival, self.config.clock, &mut io);
                    }
                }
                Pds::Ack(ack) => {
                    pdc.on_ack(ack, &arrival, &mut io);
                    if let (Some(next), Role::Ended) = (ack.next_start, &pdc.role) {
                        self.table.directory.with_starts(|starts| starts.raise(next));
                    }
                }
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
            // The program does not poll for what is forwarded.
            Ses::Request(request) if request.pid_on_fep != self.qps.pid_on_fep => Handled::OneSided,
            _ => Handled::Done,
        }
    }

    /// Takes a packet of RUDI or UUD.
    #[cold]
    fn receive_alone(
        &mut self,
        pds: &Pds,
        arrival: &Arrival<'_>,
        now: Time,
        cx: &mut impl Context,
    ) -> Handled {
        self.qps.origin = NO_PDC;
        let is_local = arrival.envelope.src == arrival.envelope.dst;
        let io = &mut Io { now, cx, qps: &mut self.qps };
        match (pds, arrival.ses) {
            (Pds::Uud, Ses::Request(request)) => {
                connectionless::serve_uud(request, arrival, io);
                return Handled::Done;
            }
            (Pds::Rudi(rudi), Ses::Request(request))
                if !(rudi.is_response || is_local && request.opcode == vendor::FORWARDED) =>
            {
                connectionless::serve_rudi(rudi, request, arrival, io)
            }
            (Pds::Rudi(rudi), _) if is_local => self.receive_forwarded(rudi, arrival, now, cx),
            _ => cx.count(Counter::MalformedPackets),
        }
        Handled::OneSided
    }

    fn receive_forwarded(
        &mut self,
        rudi: &pds::Rudi,
        arrival: &Arrival<'_>,
        now: Time,
        cx: &mut impl Context,
    ) {
        let bytes = arrival.payload.to_vec();
        let Some(forwarding) = Forwarding::parse(&bytes) else {
            return cx.count(Counter::MalformedPackets);
        };
        let io = &mut Io { now, cx, qps: &mut self.qps };
        if !rudi.is_response {
            let was_empty = self.delegates.is_empty();
            let ours = (&*self.table.directory, self.random.u32(..));
            self.delegates.on_request((rudi, arrival), &forwarding, ours, io);
            if was_empty {
                self.timers.set(DELEGATES, self.delegates.deadline());
            }
            return;
        }
        let initiator = ip::address_of(forwarding.header.initiator);
        let Some(key) = self.table.find(initiator, Forwarder::of(rudi.id).pdc) else { return };
        let pdc = &mut self.table.pdcs[key];
        enlist(&mut self.ready, key, pdc);
        if let Pdc { role: Role::Target(target), channel, .. } = pdc {
            io.qps.origin.sender = key as u32;
            target.on_forwarded_answer(channel, &forwarding, io);
        }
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
