//! Passing a foreign PDC's requests to the other endpoints on our address, and taking their answers.
//!
//! The PDC stays with one endpoint, which treats a request as missing until it has the answer. If either
//! is lost, the initiator sends the request again, so forwarding needs no timer of its own.
//!
//! A holder executes only what names its state for the PDC. It returns any other request with that name,
//! so no copy of a request can be executed by its successor too.

use super::Foreign;
use crate::host::clock::Time;
use crate::host::tuning::PDC_FORGET;
use crate::memory::Source;
use crate::transport::uet::Io;
use crate::transport::uet::channel::{Arrival, Channel, Reply};
use crate::transport::uet::inbound::{Cause, Novelty};
use crate::transport::uet::target::{Returned, Target};
use crate::transport::{Context, Path};
use crate::wire::MAX_PAYLOAD;
use crate::wire::ip::{self, Envelope, Protocol};
use crate::wire::uet::pds::{self, Destination, Subject};
use crate::wire::uet::ses::{self, Response};
use crate::wire::uet::vendor::{self, Forwarded, Forwarder};
use crate::wire::uet::{self, Pds, Ses};
use zerocopy::{FromBytes, IntoBytes};

/// Of a PIDonFEP. Should it end, no other may take over in the middle of a message.
pub struct Holder {
    delegate: u32,
    last_used: Time,
}

/// A request or an answer between two endpoints.
pub struct Forwarding<'a> {
    pub header: Forwarded,
    pub packet: uet::Packet<'a>,
}

impl<'a> Forwarding<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, packet) = Forwarded::read_from_prefix(bytes).ok()?;
        let packet = uet::Packet::parse(packet).ok()?;
        (packet.payload.len() <= MAX_PAYLOAD).then_some(Self { header, packet })
    }

    fn send_request(&self, channel: &Channel, io: &mut Io<impl Context>) {
        let (ours, pid_on_fep) = (channel.path.envelope.src, self.header.pid_on_fep.get());
        let protocol = Protocol::UetUdp;
        let envelope = Envelope { protocol, dst: ours, src_port: 0, ..channel.path.envelope };
        let path = Path { envelope, slot: io.cx.slot_with_pid(ours, pid_on_fep) };
        let id = Forwarder { pdc: channel.local_id, pid_on_fep: io.qps.pid_on_fep }.id();
        let rudi = pds::Rudi { is_response: false, ecn_marked: false, retransmitted: false, id };
        let outer = ses::Request::bare(vendor::FORWARDED, pid_on_fep);
        self.send((&path, rudi), |length| Ses::Request(ses::Request { length, ..outer }), io.cx);
    }

    /// If the link has no room, that is one more loss.
    pub(super) fn send(
        &self,
        (path, rudi): (&Path, pds::Rudi),
        ses: impl FnOnce(u32) -> Ses,
        cx: &mut impl Context,
    ) {
        let uet::Packet { pds, ses: inner, payload } = &self.packet;
        let bytes = [self.header.as_bytes(), &uet::headers(pds, inner), payload].concat();
        let header = uet::headers(&Pds::Rudi(rudi), &ses(bytes.len() as u32));
        let _ = cx.send_bytes(path, &header, Source::from(&bytes[..]));
    }
}

impl Foreign {
    pub(super) fn forward(
        &mut self,
        channel: &Channel,
        cause: &Cause,
        request: &ses::Request,
        arrival: &Arrival<'_>,
        io: &mut Io<impl Context>,
    ) {
        let (pid_on_fep, theirs) = (request.pid_on_fep, channel.path.envelope.dst);
        // The holder forgets its state a while after we have.
        self.holders.retain(|_, holder| io.now - holder.last_used < PDC_FORGET / 2);
        let delegate = self.holders.get_mut(&pid_on_fep).map_or(0, |holder| {
            holder.last_used = io.now;
            holder.delegate
        });
        let header = Forwarded {
            initiator: ip::gid_of(theirs),
            start: channel.start.0.into(),
            delegate: delegate.into(),
            pid_on_fep: pid_on_fep.into(),
            entropy: cause.entropy.into(),
            len: (arrival.len as u16).into(),
            ecn_marked: cause.ecn_marked.into(),
            reserved: 0,
        };
        let pds = Pds::Request(pds::Request {
            mode: channel.mode,
            retransmitted: cause.retransmitted,
            ack_requested: true,
            psn: cause.psn,
            clear_psn: channel.inbound.expected() - 1,
            spdcid: channel.remote_id.unwrap_or(0),
            destination: Destination::Pdc(channel.local_id),
        });
        let packet = uet::Packet { pds, ses: *arrival.ses, payload: &arrival.payload.to_vec() };
        Forwarding { header, packet }.send_request(channel, io);
    }
}

impl Target {
    pub fn on_forwarded_answer(
        &mut self,
        channel: &mut Channel,
        Forwarding { header, packet }: &Forwarding<'_>,
        io: &mut Io<impl Context>,
    ) {
        let is_queue_full = self.is_queue_full();
        let Some(foreign) = self.foreign.as_mut().filter(|_| header.start == channel.start.0)
        else {
            return;
        };
        let (pid_on_fep, delegate) = (header.pid_on_fep.get(), header.delegate.get());
        if matches!(packet.pds, Pds::Request(_)) && delegate != 0 {
            let new = Holder { delegate, last_used: io.now };
            let delegate = foreign.holders.entry(pid_on_fep).or_insert(new).delegate.into();
            let header = Forwarded { delegate, ..*header };
            return Forwarding { header, packet: *packet }.send_request(channel, io);
        }
        let Pds::Ack(ack @ pds::Ack { subject: Subject::Packet(psn), .. }) = packet.pds else {
            return;
        };
        if channel.inbound.novelty(psn) != Novelty::New {
            return;
        }
        let reply = match (packet.ses, packet.payload.try_into()) {
            (ses, Ok(data)) if ack.clear_requested => Reply::Guaranteed(ses, data),
            (Ses::Data(data), _) => {
                let kept = foreign.keep(packet.ses, packet.payload.into());
                let Some(kept) = kept.filter(|_| !is_queue_full) else { return };
                let (key, read_id) = (foreign.data.insert(kept), data.read_id);
                self.queue.push_back(Returned::ForwardedData { key, read_id });
                Reply::Plain(Ses::Response(Response::to_data(&data)))
            }
            (ses, _) => Reply::Plain(ses),
        };
        if delegate == 0 && foreign.holders.contains_key(&pid_on_fep) {
            // The holder has ended, and only a new PDC can reach its successor.
            self.request_close(channel, io);
        }
        let cause = Cause {
            psn,
            retransmitted: ack.retransmitted,
            ecn_marked: header.ecn_marked != 0,
            entropy: header.entropy.get(),
            arrived_at: io.now,
        };
        if channel.admit(&cause, 0, io) {
            channel.accept(cause, header.len.get().into(), reply, (true, false), io);
        }
        self.release_early(channel, io);
    }
}
