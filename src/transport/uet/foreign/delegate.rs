//! Executing the requests that another endpoint forwards from a foreign PDC, each once.

use super::Forwarding;
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::host::tuning::PDC_FORGET;
use crate::transport::Context;
use crate::transport::uet::channel::{Arrival, Reply, plain_ack};
use crate::transport::uet::directory::{Directory, Opening};
use crate::transport::uet::execute::execute;
use crate::transport::uet::placement::{Placement, Refusal, Rejection, response};
use crate::transport::uet::qps::{QpKey, Qps};
use crate::transport::uet::{Io, WINDOW};
use crate::wire::ip;
use crate::wire::uet::ses::{self, ReturnCode};
use crate::wire::uet::vendor::{Forwarded, Forwarder};
use crate::wire::uet::{self, Pds, Psn, Ses, pds};
use rustc_hash::FxHashMap;
use std::net::IpAddr;

/// The most PDCs of other endpoints that one remembers. It is not told when they close.
const MAX_DELEGATES: usize = 1024;

#[derive(Default)]
pub struct Delegates(FxHashMap<Opening, Delegate>);

/// Our part of one PDC.
struct Delegate {
    /// Never 0.
    name: u32,
    forwarder: u32,
    placement: Placement,
    /// The forwarder has the answers up to this PSN.
    clear_psn: Psn,
    /// Those after it, but for reads, which are executed again.
    answers: FxHashMap<Psn, Reply>,
    heard_at: Time,
}

impl Delegates {
    pub fn on_request(
        &mut self,
        (rudi, arrival): (&pds::Rudi, &Arrival<'_>),
        forwarding: &Forwarding<'_>,
        (directory, random): (&Directory, u32),
        io: &mut Io<impl Context>,
    ) {
        let &Forwarding { header, packet } = forwarding;
        let (Pds::Request(pds), Ses::Request(request)) = (packet.pds, packet.ses) else {
            return io.cx.count(Counter::MalformedPackets);
        };
        let (from, start) = (ip::address_of(header.initiator), Psn(header.start.get()));
        let (opening, named) =
            (Opening { initiator: from, spdcid: pds.spdcid, start }, header.delegate);
        let is_holder = io.qps.has_pid(request.pid_on_fep);
        if is_holder && named == 0 && !self.0.contains_key(&opening) {
            self.make_room(io.qps);
            // Should the forwarder end, a SYN of that PDC must not have us execute its request again.
            directory.refuse_from_now(opening, io.now);
            self.0.insert(opening, Delegate::new(random.max(1), rudi.id, &pds, io.now));
        }
        let path = arrival.reply_path(Forwarder::of(rudi.id).pdc);
        let respond = |name: u32, packet: uet::Packet<'_>, cx: &mut _| {
            Forwarding { header: Forwarded { delegate: name.into(), ..header }, packet }.send(
                (&path, pds::Rudi { is_response: true, ..*rudi }),
                |len| Ses::Data(ses::Data::bare(0, len as u16)),
                cx,
            )
        };
        let delegate = match self.0.get_mut(&opening).filter(|known| known.forwarder == rudi.id) {
            _ if !is_holder => Err(ReturnCode::BAD_PID),
            Some(known) if named == 0 => {
                known.heard_at = io.now;
                return respond(known.name, packet, io.cx);
            }
            Some(known) if named == known.name => Ok(known),
            // It may have been executed, or the start of its message, by our predecessor or for another
            // forwarder.
            _ => Err(ReturnCode::UNDELIVERABLE),
        };
        let (name, answer) = match delegate {
            Ok(delegate) => {
                (delegate.name, delegate.answer(&pds, &request, packet.payload, from, io))
            }
            Err(code) => {
                Refusal::Code(code).report_once(&request, from, io.cx);
                let (ses, data) = (response(&request, code, 0), Vec::new());
                (0, Some(Answer { is_guaranteed: true, ses, data }))
            }
        };
        let Some(Answer { is_guaranteed, ses, data }) = answer else { return };
        let cause = arrival.cause(pds.psn, pds.retransmitted, io.now);
        let ack = plain_ack(&cause, pds.psn, (0, pds.spdcid));
        let ack = Pds::Ack(pds::Ack { ecn_marked: false, clear_requested: is_guaranteed, ..ack });
        respond(name, uet::Packet { pds: ack, ses, payload: &data }, io.cx);
    }

    fn make_room(&mut self, qps: &mut Qps) {
        if self.0.len() == MAX_DELEGATES
            && let Some((&oldest, _)) = self.0.iter().min_by_key(|(_, it)| it.heard_at)
            && let Some(mut delegate) = self.0.remove(&oldest)
        {
            delegate.placement.cancel(None, qps);
        }
    }

    /// Fails the messages for `qp`.
    pub fn cancel(&mut self, qp: QpKey, qps: &mut Qps) {
        self.0.values_mut().for_each(|delegate| delegate.placement.cancel(Some(qp), qps));
    }

    /// Forgets the PDCs that have long been silent.
    pub fn expire(&mut self, now: Time, qps: &mut Qps) {
        let silent = self.0.extract_if(|_, delegate| now >= delegate.heard_at + PDC_FORGET);
        silent.for_each(|(_, mut delegate)| delegate.placement.cancel(None, qps));
    }

    pub fn deadline(&self) -> Time {
        self.0.values().map(|it| it.heard_at + PDC_FORGET).min().unwrap_or(Time::NEVER)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

struct Answer {
    is_guaranteed: bool,
    ses: Ses,
    data: Vec<u8>,
}

impl Answer {
    fn of(reply: Reply) -> Self {
        match reply {
            Reply::Plain(ses) => Self { is_guaranteed: false, ses, data: Vec::new() },
            Reply::Guaranteed(ses, data) => Self { is_guaranteed: true, ses, data: data.to_vec() },
        }
    }
}

impl Delegate {
    fn new(name: u32, forwarder: u32, first: &pds::Request, now: Time) -> Self {
        let (placement, answers) = Default::default();
        Self { name, forwarder, placement, clear_psn: first.clear_psn, answers, heard_at: now }
    }

    /// `None` if the packet is treated as if it had not arrived.
    fn answer(
        &mut self,
        pds: &pds::Request,
        request: &ses::Request,
        payload: &[u8],
        from: IpAddr,
        io: &mut Io<impl Context>,
    ) -> Option<Answer> {
        (self.heard_at, self.clear_psn) = (io.now, self.clear_psn.later(pds.clear_psn));
        self.answers.retain(|psn, _| psn.is_after(self.clear_psn));
        if !(1..=WINDOW as i32).contains(&pds.psn.since(self.clear_psn)) {
            return None;
        }
        if let Some(reply) = self.answers.get(&pds.psn) {
            io.cx.count(Counter::DuplicatePackets);
            return Some(Answer::of(reply.clone()));
        }
        let (packet, mut read) = ((request, payload.into()), None);
        let outcome =
            execute(&mut self.placement, packet, (pds.mode, from), io, |chunk| read = Some(chunk));
        if let Err(Rejection::Malformed) = outcome {
            io.cx.count(Counter::MalformedPackets);
        }
        let (reply, _) = outcome.ok()?;
        if let Some((ses, data)) = read.map(|chunk| chunk.fetch(io.qps)) {
            return Some(Answer { is_guaranteed: false, ses, data });
        }
        self.answers.insert(pds.psn, reply.clone());
        Some(Answer::of(reply))
    }
}
