//! The states of one connection (IBTA 12.9), and the repetition of its messages.

use super::answers::{disconnect_reply, refusal, rejection};
use super::outbox::Outbox;
use super::terms::starting_psn;
use super::{Absence, CmRoute, Event, EventHandler, Offer, Origin, Service, Surroundings, Terms};
use crate::host::clock::Time;
use crate::host::{Result, bail, ensure, error};
use crate::verbs::QpType;
use crate::wire::cm::*;
use crate::wire::roce::Qpn;
use std::time::Duration;

/// A time on the wire.
const fn duration(exponent: u8) -> Duration {
    Duration::from_nanos(4096 << exponent)
}

/// An unanswered message is sent 15 more times, which takes about 11 seconds.
const MAX_RETRIES: u8 = 15;
const QUICK_RETRIES: u8 = 8;
const QUICK_RETRY: Duration = duration(16);
const RESPONSE_EXPONENT: u8 = 18;
const SLOW_RETRY: Duration = duration(RESPONSE_EXPONENT);
/// How long a program may take to answer a message that has arrived: 69 seconds, as in Linux.
const SERVICE_EXPONENT: u8 = 24;
pub const SERVICE_TIME: Duration = duration(SERVICE_EXPONENT);
/// By then no packet of an ended connection is still on its way.
const TIME_WAIT: Duration = duration(19);
/// What we promise as the longest delay of an ACK.
const ACK_DELAY_EXPONENT: u8 = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// We have sent a REQ or a SIDR_REQ.
    Requesting,
    /// One has arrived, and the program has yet to answer.
    Requested,
    /// We have sent a REP.
    Replying,
    /// One has arrived, and the program has yet to confirm.
    Replied,
    Established,
    /// We have sent a DREQ.
    Disconnecting,
    /// The peer has left, and the program has yet to disconnect.
    Abandoned,
    TimeWait,
    Closed,
}

/// What a connection needs of its manager.
pub struct Context<'a> {
    pub now: Time,
    pub guid: u64,
    pub outbox: &'a mut Outbox,
    pub random: &'a mut fastrand::Rng,
}

pub(super) struct Connection {
    pub id: CommId,
    pub remote_id: CommId,
    pub state: State,
    pub terms: Terms,
    /// What the peer asked for, if it was the peer that asked.
    pub request: Option<(Origin, Service)>,
    /// The message to repeat, if it or its answer is lost.
    pub last: Option<Mad>,
    pub deadline: Time,
    /// When the peer's offer arrived.
    pub since: Time,
    qpn: Qpn,
    transaction: u64,
    retries: u8,
    /// Until when the peer has asked us to wait.
    extension: Option<Time>,
    owner: Option<EventHandler>,
    is_released: bool,
}

impl Connection {
    fn new(id: CommId, state: State, terms: Terms) -> Self {
        Self {
            id,
            remote_id: CommId::UNKNOWN,
            state,
            terms,
            request: None,
            last: None,
            deadline: Time::NEVER,
            since: Time::NEVER,
            qpn: Qpn::default(),
            transaction: 0,
            retries: 0,
            extension: None,
            owner: None,
            is_released: false,
        }
    }

    pub fn active(id: CommId, route: CmRoute, offer: &Offer, owner: EventHandler) -> Self {
        let terms = Terms::new(id, route, offer);
        Self { qpn: offer.qpn, owner: Some(owner), ..Self::new(id, State::Requesting, terms) }
    }

    pub fn passive(id: CommId, terms: Terms, origin: Origin, service: Service, now: Time) -> Self {
        Self {
            remote_id: origin.id,
            request: Some((origin, service)),
            since: now,
            transaction: origin.transaction,
            ..Self::new(id, State::Requested, terms)
        }
    }

    /// Whether it is up, with a Ferrule process at the other end. An XRC receive QP may outlive that.
    pub fn is_watched(&self) -> bool {
        matches!(self.state, State::Established | State::Disconnecting)
            && self.terms.kind != QpType::XrcSend
            && self.terms.peer.is_some_and(|(_, psn)| psn == starting_psn(self.remote_id))
    }

    /// Whether neither the program nor the peer has any more use for it.
    pub fn is_finished(&self) -> bool {
        self.is_released && self.state != State::Disconnecting
    }

    // What the program does.

    pub fn request(
        &mut self,
        service: ServiceId,
        header: IpHeader,
        offer: &Offer,
        context: &mut Context<'_>,
    ) -> Result<()> {
        let (route, private_data) = (self.terms.route, header.emit(&offer.private_data));
        let message = if offer.kind == QpType::Ud {
            check_length(&offer.private_data, SidrReq::PRIVATE_LEN - IpHeader::LEN)?;
            let (request_id, pkey) = (self.id, route.pkey);
            Message::SidrReq(SidrReq { request_id, pkey, service, private_data })
        } else {
            check_length(&offer.private_data, Req::PRIVATE_LEN - IpHeader::LEN)?;
            let (transport, extended_transport) = match offer.kind {
                QpType::Rc => Req::TRANSPORT_RC,
                QpType::Uc => Req::TRANSPORT_UC,
                QpType::XrcSend => Req::TRANSPORT_XRC,
                kind => bail!(EINVAL, "an id for {} cannot connect", kind.name()),
            };
            Message::Req(Req {
                local_id: self.id,
                service,
                guid: context.guid,
                qpn: offer.qpn,
                responder_resources: offer.responder_resources,
                initiator_depth: offer.initiator_depth,
                remote_response_time: RESPONSE_EXPONENT,
                transport,
                flow_control: offer.flow_control,
                starting_psn: self.terms.receive_psn,
                local_response_time: RESPONSE_EXPONENT,
                retry_count: offer.retry_count,
                pkey: route.pkey,
                mtu: route.mtu,
                rnr_retry_count: offer.rnr_retry_count,
                max_cm_retries: MAX_RETRIES,
                srq: offer.srq,
                extended_transport,
                local_lid: Req::PERMISSIVE_LID,
                remote_lid: Req::PERMISSIVE_LID,
                local_gid: route.src,
                remote_gid: route.dst,
                flow_label: route.flow_label,
                traffic_class: route.traffic_class,
                hop_limit: route.hop_limit,
                ack_timeout: route.ack_timeout,
                private_data,
            })
        };
        self.transaction = context.random.u64(..);
        self.ask(State::Requesting, message, context);
        Ok(())
    }

    pub fn accept(
        &mut self,
        offer: &Offer,
        owner: EventHandler,
        context: &mut Context<'_>,
    ) -> Result<()> {
        self.expect(State::Requested)?;
        if self.terms.kind == QpType::Ud {
            return self.resolve(SidrRep::VALID, offer, context);
        }
        check_length(&offer.private_data, Rep::PRIVATE_LEN)?;
        (self.qpn, self.owner) = (offer.qpn, Some(owner));
        self.terms.responder_resources = offer.responder_resources;
        self.terms.initiator_depth = offer.initiator_depth;
        let (is_xrc, none) = (self.terms.kind == QpType::XrcRecv, Qpn::default());
        let (qpn, xrc_qpn) = if is_xrc { (none, offer.qpn) } else { (offer.qpn, none) };
        let rep = Rep {
            local_id: self.id,
            remote_id: self.remote_id,
            qpn,
            xrc_qpn,
            starting_psn: self.terms.receive_psn,
            responder_resources: offer.responder_resources,
            initiator_depth: offer.initiator_depth,
            ack_delay: ACK_DELAY_EXPONENT,
            flow_control: offer.flow_control,
            rnr_retry_count: offer.rnr_retry_count,
            srq: offer.srq || is_xrc,
            guid: context.guid,
            private_data: offer.private_data.clone(),
        };
        self.ask(State::Replying, Message::Rep(rep), context);
        Ok(())
    }

    pub fn confirm(&mut self, context: &mut Context<'_>) -> Result<()> {
        self.expect(State::Replied)?;
        let rtu = Rtu { local_id: self.id, remote_id: self.remote_id, private_data: Vec::new() };
        self.answer(State::Established, Message::Rtu(rtu), context);
        Ok(())
    }

    pub fn reject(&mut self, reason: u16, data: &[u8], context: &mut Context<'_>) -> Result<()> {
        let subject = match self.state {
            State::Requested if self.terms.kind == QpType::Ud => {
                return self.resolve(SidrRep::REJECTED, &Offer::bare(QpType::Ud, data), context);
            }
            State::Requested => subject::REQ,
            State::Replied => subject::REP,
            State::Requesting | State::Replying if self.terms.kind != QpType::Ud => subject::NONE,
            state => bail!(EINVAL, "there is nothing to reject in the state {state:?}"),
        };
        check_length(data, Rej::PRIVATE_LEN)?;
        let mut rej = rejection((self.id, self.remote_id), subject, reason);
        rej.private_data = data.to_vec();
        if reason == reason::TIMEOUT {
            (rej.info, rej.info_len) = (context.guid, size_of::<u64>() as u8);
        }
        self.answer(State::Closed, Message::Rej(rej), context);
        Ok(())
    }

    fn resolve(&mut self, status: u8, offer: &Offer, context: &mut Context<'_>) -> Result<()> {
        check_length(&offer.private_data, SidrRep::PRIVATE_LEN)?;
        let rep = SidrRep {
            request_id: self.remote_id,
            status,
            qpn: offer.qpn,
            service: self.request.map(|(_, service)| service.id).unwrap_or_default(),
            qkey: offer.qkey,
            private_data: offer.private_data.clone(),
        };
        self.answer(State::Closed, Message::SidrRep(rep), context);
        Ok(())
    }

    pub fn establish(&mut self) -> Result<()> {
        if self.state == State::Established {
            return Err(error!(EISCONN, "it is already established").expected());
        }
        self.expect(State::Replying)?;
        self.report(State::Established, Event::Established);
        Ok(())
    }

    /// Does nothing to a connection that is not up, as in Linux.
    pub fn disconnect(&mut self, context: &mut Context<'_>) {
        match (self.state, self.terms.peer) {
            (State::Established, Some((remote_qpn, _))) => {
                let (local_id, remote_id) = (self.id, self.remote_id);
                let dreq = Dreq { local_id, remote_id, remote_qpn, private_data: Vec::new() };
                self.transaction = context.random.u64(..);
                self.ask(State::Disconnecting, Message::Dreq(dreq), context);
            }
            (State::Abandoned, _) => self.start_time_wait(context.now),
            _ => {}
        }
    }

    pub fn release(&mut self, context: &mut Context<'_>) {
        (self.owner, self.is_released) = (None, true);
        let reason = match self.state {
            State::Requesting => reason::TIMEOUT,
            _ => reason::CONSUMER,
        };
        // As in Linux, an XRC receive QP stays connected for its other users.
        let stays = (self.terms.kind, self.state) == (QpType::XrcRecv, State::Established);
        if !stays && self.reject(reason, &[], context).is_err() {
            self.disconnect(context);
        }
    }

    // What the peer does.

    /// Takes a message that names this connection.
    pub fn receive(&mut self, mad: &Mad, context: &mut Context<'_>) {
        use State::*;
        let is_datagram = self.terms.kind == QpType::Ud;
        match (&mad.message, self.state) {
            (Message::SidrRep(rep), Requesting) if is_datagram => {
                let SidrRep { status, qpn, qkey, private_data, .. } = rep.clone();
                self.report(Closed, Event::Resolved { status, qpn, qkey, private_data });
            }
            (Message::SidrReq(_), Closed) => self.repeat(context),
            _ if is_datagram => {}

            (Message::Req(_), Requested) => self.ask_for_time(subject::REQ, context),
            (Message::Rep(_), Replied) => self.ask_for_time(subject::REP, context),
            (Message::Req(_), Replying | Closed) | (Message::Rep(_), Established | Closed) => {
                self.repeat(context);
            }
            (Message::Mra(mra), Requesting | Replying) => {
                self.extension.get_or_insert(context.now + duration(mra.service_time));
            }
            (Message::Rep(rep), Requesting) => {
                let offer = Offer::of_reply(self.terms.kind, rep);
                self.terms.agree(&offer, rep.starting_psn);
                (self.remote_id, self.since) = (rep.local_id, context.now);
                self.report(Replied, Event::Reply(offer));
            }
            (Message::Rtu(_), Replying) => self.report(Established, Event::Established),
            // Once established, it comes from a peer that never got our RTU.
            (Message::Rej(rej), Requesting | Requested | Replying | Replied | Established) => {
                let Rej { reason, private_data, .. } = rej.clone();
                self.report(Closed, Event::Rejected { reason, private_data });
            }
            (Message::Dreq(dreq), _) if dreq.remote_qpn == self.qpn => {
                if self.state == Replying {
                    // Only an established peer disconnects, so its RTU is lost or late.
                    self.report(Established, Event::Established);
                }
                // Linux holds the DREP back until the program disconnects too, if it ever does.
                context.outbox.push(&self.terms.route, self.remote_id, &disconnect_reply(mad));
                self.lose_peer(false, context.now);
            }
            (Message::Drep(_) | Message::Rej(_), Disconnecting) => {
                self.lose_peer(false, context.now);
            }
            _ => {}
        }
    }

    /// The other end is no more.
    pub fn lose_peer(&mut self, timed_out: bool, now: Time) {
        let before = self.state;
        if matches!(before, State::Replied | State::Established | State::Disconnecting) {
            self.report(State::Abandoned, Event::Disconnected { timed_out });
        }
        if before == State::Disconnecting {
            self.start_time_wait(now);
        }
    }

    pub fn expire(&mut self, context: &mut Context<'_>, surroundings: &mut impl Surroundings) {
        let is_extended = self.extension.is_some_and(|until| context.now < until);
        let is_unheard = self.state == State::Requesting && self.extension.is_none();
        let absence = is_unheard.then(|| surroundings.why_silent(&self.terms.route)).flatten();
        match (self.state, absence) {
            (State::TimeWait, _) => self.report(State::Closed, Event::TimeWaitOver),
            // What that host's kernel would answer, if it had a device.
            (_, Some(Absence::NoProcess)) => {
                if let Some(request) = self.last.take() {
                    let message = refusal(&request, reason::INVALID_SERVICE_ID);
                    self.receive(&Mad { message, ..request }, context);
                }
            }
            (_, None) if self.retries < MAX_RETRIES || is_extended => {
                self.retries = self.retries.saturating_add(1);
                self.repeat(context);
                self.await_answer(context);
            }
            (State::Disconnecting, _) => self.lose_peer(true, context.now),
            _ => {
                // A peer that is merely slow should not go on alone.
                let _ = self.reject(reason::TIMEOUT, &[], context);
                (self.state, self.deadline) = (State::Closed, Time::NEVER);
                self.tell_owner(Event::Unreachable);
            }
        }
    }

    // The steps that those are made of.

    fn expect(&self, state: State) -> Result<()> {
        ensure!(self.state == state, EINVAL, "the connection is {:?}, not {state:?}", self.state);
        Ok(())
    }

    fn enter(&mut self, state: State, last: Option<Mad>) {
        (self.state, self.last) = (state, last);
        (self.deadline, self.retries, self.extension) = (Time::NEVER, 0, None);
    }

    fn report(&mut self, state: State, event: Event) {
        self.enter(state, None);
        self.tell_owner(event);
    }

    fn tell_owner(&self, event: Event) {
        if let Some(owner) = &self.owner {
            owner(event);
        }
    }

    fn start_time_wait(&mut self, now: Time) {
        self.enter(State::TimeWait, None);
        self.deadline = now + TIME_WAIT;
    }

    /// Sends a message that is repeated only if the peer repeats itself.
    fn answer(&mut self, state: State, message: Message, context: &mut Context<'_>) {
        let mad = Mad { transaction: self.transaction, message };
        context.outbox.push(&self.terms.route, self.remote_id, &mad);
        self.enter(state, Some(mad));
    }

    /// Sends a message that is repeated until it is answered.
    fn ask(&mut self, state: State, message: Message, context: &mut Context<'_>) {
        self.answer(state, message, context);
        self.await_answer(context);
    }

    fn await_answer(&mut self, context: &mut Context<'_>) {
        let wait = if self.retries < QUICK_RETRIES { QUICK_RETRY } else { SLOW_RETRY };
        // Spread out, so that a burst that overflowed a socket does not come again as one.
        self.deadline = context.now + wait.mul_f64(0.75 + context.random.f64() / 2.0);
    }

    fn repeat(&self, context: &mut Context<'_>) {
        if let Some(last) = &self.last {
            context.outbox.push_again(&self.terms.route, self.remote_id, last);
        }
    }

    fn ask_for_time(&self, subject: u8, context: &mut Context<'_>) {
        let message = Message::Mra(Mra {
            local_id: self.id,
            remote_id: self.remote_id,
            subject,
            service_time: SERVICE_EXPONENT,
            private_data: Vec::new(),
        });
        let mad = Mad { transaction: self.transaction, message };
        context.outbox.push(&self.terms.route, self.remote_id, &mad);
    }
}

fn check_length(private_data: &[u8], most: usize) -> Result<()> {
    let len = private_data.len();
    ensure!(len <= most, EINVAL, "private_data_len is {len}, and this message holds {most}");
    Ok(())
}
