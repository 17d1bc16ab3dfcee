//! Finding the connection or the listener that a message is for, and answering when there is none.

use super::answers::{disconnect_reply, refusal, rejection};
use super::connection::Connection;
use super::connection::State::{Disconnecting, Established, Replying};
use super::{CmRoute, Event, MAX_BACKLOG, Manager, Offer, Origin, Service, Terms};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::verbs::QpType;
use crate::wire::cm::*;
use crate::wire::ip::Envelope;
use crate::wire::roce::Pkey;

impl Manager {
    /// Takes a message that is for this process, or for none that exists. `pkey` is the port's
    /// key that matches its own.
    pub fn receive(&mut self, envelope: &Envelope, pkey: Pkey, mad: &Mad, now: Time) {
        // The addresses that the packet really has count, whatever GIDs it names.
        let route = CmRoute::new(envelope.dst, envelope.src, pkey, 0);
        self.config.counters.increment(Counter::CmRxPackets);
        let id = self.find(envelope, mad);
        let answer = match (&mad.message, id) {
            (Message::Probe, _) => {
                let state = id.map(|id| self.connections[&id].state);
                let is_known = matches!(state, Some(Replying | Established | Disconnecting));
                // A Get that names no connection is an ordinary one.
                Message::ProbeAnswer { is_known: is_known || mad.ids().1 == CommId::UNKNOWN }
            }
            (&Message::ProbeAnswer { is_known }, Some(id)) => {
                return self.take_probe_answer(id, is_known, now);
            }
            (_, Some(id)) => {
                self.update(id, now, |connection, context| connection.receive(mad, context));
                return;
            }
            (Message::Req(_) | Message::SidrReq(_), None) => {
                let Some(answer) = self.take_request(envelope, route, mad, now) else { return };
                answer
            }
            (Message::Rep(rep), None) => {
                let ids = (rep.remote_id, rep.local_id);
                Message::Rej(rejection(ids, subject::REP, reason::INVALID_COMM_ID))
            }
            (Message::Dreq(_), None) => disconnect_reply(mad).message,
            (_, None) => return,
        };
        self.outbox.push(
            &route,
            mad.ids().0,
            &Mad { transaction: mad.transaction, message: answer },
        );
    }

    fn find(&self, envelope: &Envelope, mad: &Mad) -> Option<CommId> {
        let (theirs, ours) = mad.ids();
        if ours == CommId::UNKNOWN {
            return self.origins.get(&Origin::of(envelope, mad)).copied();
        }
        let connection = self.connections.get(&ours)?;
        let ids_agree = connection.remote_id == theirs || connection.remote_id == CommId::UNKNOWN;
        (ids_agree && connection.terms.route.dst == envelope.src).then_some(ours)
    }

    /// Hands a request to its listener, or returns what to answer in its place.
    fn take_request(
        &mut self,
        envelope: &Envelope,
        route: CmRoute,
        mad: &Mad,
        now: Time,
    ) -> Option<Message> {
        let origin = Origin::of(envelope, mad);
        let mut ended = self.ended.iter().rev().take_while(|ended| now < ended.forget_at);
        if let Some(ended) = ended.find(|ended| ended.origin == origin) {
            return ended.answer.as_ref().map(|answer| answer.message.clone());
        }
        let (service, header, route, offer) = match self.examine(route, mad) {
            Ok(request) => request,
            Err(reason) => return Some(refusal(mad, reason)),
        };
        let backlog = self.backlogs.entry(service).or_default();
        if *backlog == MAX_BACKLOG {
            self.config.counters.increment(Counter::CmBacklogDrops);
            return None;
        }
        *backlog += 1;

        let id = self.unused_id();
        let mut terms = Terms::new(id, route, &offer);
        if let Message::Req(req) = &mad.message {
            terms.agree(&offer, req.starting_psn);
        }
        self.connections.insert(id, Connection::passive(id, terms, origin, service, now));
        self.origins.insert(origin, id);
        (self.listeners[&service].owner)(Event::Request { id, header, route, offer });
        None
    }

    /// What a request asks of which listener, or the reason to reject it.
    fn examine(
        &self,
        route: CmRoute,
        mad: &Mad,
    ) -> Result<(Service, IpHeader, CmRoute, Offer), u16> {
        let find = || {
            let (service, header) = (Service::of(mad, route.src)?, mad.service()?.1?);
            let listener = self.listeners.get(&service)?;
            let is_allowed = !listener.is_private || route.src == route.dst;
            is_allowed.then_some((service, header, listener.kind))
        };
        let (service, header, kind) = find().ok_or(reason::INVALID_SERVICE_ID)?;
        match (&mad.message, kind) {
            (Message::SidrReq(req), QpType::Ud) => {
                Ok((service, header, route, Offer::bare(kind, &req.private_data[IpHeader::LEN..])))
            }
            (Message::Req(req), _) => {
                match ((req.transport, req.extended_transport), kind) {
                    (Req::TRANSPORT_RC, QpType::Rc)
                    | (Req::TRANSPORT_UC, QpType::Uc)
                    | (Req::TRANSPORT_XRC, QpType::XrcRecv) => {}
                    _ => return Err(reason::INVALID_TRANSPORT),
                }
                if !(1..=5).contains(&req.mtu) {
                    return Err(reason::INVALID_MTU);
                }
                let &Req { mtu, traffic_class, hop_limit, flow_label, ack_timeout, .. } = req;
                let route =
                    CmRoute { mtu, traffic_class, hop_limit, flow_label, ack_timeout, ..route };
                Ok((service, header, route, Offer::of_request(kind, req)))
            }
            _ => Err(reason::INVALID_TRANSPORT),
        }
    }
}
