//! The RU queue pairs and PDCs of one PIDonFEP, and the way from a request to its PDC.

mod describe;
mod descriptors;
mod open;
mod receive;
mod schedule;

use super::Io;
use super::channel::{self, Channel};
use super::directory::Directory;
use super::foreign::Delegates;
use super::initiator::Initiator;
use super::initiator::short::{ShortMessage, is_short};
use super::message::Message;
use super::outbound::Outbound;
use super::pdc::{Pdc, Role};
use super::qps::{QpKey, Qps};
use super::table::{Flow, Table};
use crate::host::Result;
use crate::host::clock::{Clock, Time};
use crate::transport::{Context, Path, TimerQueue};
use crate::verbs::{AttrMask, Destination, QpAttr, QpState, RuNumber, RuQp};
use crate::wire::TRAILER;
use crate::wire::ip::{ECN_CE, Envelope, IPV6_HEADER, UDP_HEADER};
use crate::wire::uet::Psn;
use crate::wire::uet::pds::Mode;
use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;

/// Among the timers, in place of a PDC's key.
const DELEGATES: usize = usize::MAX;
/// The PDS and SES headers of a request.
const REQUEST_HEADERS: usize = 56;
/// All but the payload of a request over IPv6.
const IPV6_OVERHEAD: u32 = (IPV6_HEADER + UDP_HEADER + REQUEST_HEADERS + TRAILER) as u32;

#[derive(Clone, Copy, Debug, Default)]
pub struct Config {
    /// That of all its QPs.
    pub pid_on_fep: u16,
    /// The port's.
    pub mtu: u32,
    /// The most full packets in flight to a process on our own address, and to any other.
    pub local_window: u32,
    pub remote_window: u32,
    pub seed: u64,
    /// See [`crate::host::clock::identity`].
    pub clock: u64,
    pub is_encrypted: bool,
}

pub struct Endpoint {
    config: Config,
    random: fastrand::Rng,
    qps: Qps,
    /// Since when it has had a QP without a break, and so has held its PIDonFEP.
    held_since: Time,
    pub(super) table: Table,
    delegates: Delegates,
    /// PDCs that something has happened to.
    ready: VecDeque<usize>,
    /// PDCs that have only short messages to answer, and to send.
    short_targets: Vec<usize>,
    short_initiators: Vec<usize>,
    last_route: Option<LastRoute>,
    /// PDCs that wait for room on their link or in their peer's window.
    blocked: Vec<usize>,
    /// A PDC's entry is replaced only by an earlier one; a deadline that has moved later is found
    /// when its entry comes up. So traffic does not touch the queue.
    timers: TimerQueue<usize>,
    /// For [`Directory::new_shortage`].
    shortages: u64,
    #[cfg(test)]
    pub(super) start_psn: Option<Psn>,
}

/// Where the last request went. It lasts no longer than its PDC serves the flow.
#[derive(Clone, Copy)]
struct LastRoute {
    qp: QpKey,
    pdc: usize,
    to: RuNumber,
    job_id: u32,
}

impl Endpoint {
    pub fn new(config: Config, directory: Arc<Directory>) -> Self {
        Self {
            table: Table::new(directory, config.pid_on_fep),
            config,
            random: fastrand::Rng::with_seed(config.seed),
            qps: Qps::new(config.pid_on_fep),
            held_since: Time::NEVER,
            delegates: Delegates::default(),
            ready: VecDeque::new(),
            short_targets: Vec::new(),
            short_initiators: Vec::new(),
            last_route: None,
            blocked: Vec::new(),
            timers: TimerQueue::default(),
            shortages: 0,
            #[cfg(test)]
            start_psn: None,
        }
    }

    pub fn add_qp(&mut self, qp: RuQp, now: Time) -> QpKey {
        if self.qps.is_empty() {
            self.held_since = now;
            self.table.directory.add_holder(self.config.pid_on_fep);
        }
        self.qps.insert(qp)
    }

    /// Sends that are posted on it leave after [`Endpoint::posted`].
    #[inline]
    pub fn qp(&mut self, key: QpKey) -> &mut RuQp {
        &mut self.qps[key]
    }

    pub fn qps(&self) -> impl Iterator<Item = (QpKey, &RuQp)> {
        self.qps.iter()
    }

    /// Whether its PDC `id` is joined to `peer_id` at `peer`, or may yet be.
    pub fn has_pdc(&mut self, id: u16, peer: IpAddr, peer_id: u16) -> bool {
        let key = self.table.find(peer, id);
        key.is_some_and(|key| self.table.pdcs[key].channel.remote_id.is_none_or(|it| it == peer_id))
    }

    pub fn modify_qp(&mut self, key: QpKey, attr: &QpAttr, mask: AttrMask) -> Result<()> {
        let qp = &mut self.qps[key].qp;
        qp.apply(qp.plan(attr, mask)?);
        if qp.state() != QpState::Rts {
            self.stop_qp(key);
        }
        Ok(())
    }

    /// Puts a QP into the error state.
    pub fn fail_qp(&mut self, key: QpKey) {
        self.qps[key].qp.enter_error();
        self.stop_qp(key);
    }

    pub fn remove_qp(&mut self, key: QpKey, now: Time, cx: &mut impl Context) -> RuQp {
        self.release(key);
        let qp = self.qps.remove(key);
        if self.qps.is_empty() {
            // The PIDonFEP's next holder may be another process, which only a new PDC would find.
            self.wind_down(now, cx, |_| true);
            self.table.directory.remove_holder(self.config.pid_on_fep);
            self.delegates = Delegates::default();
        }
        qp
    }

    /// Has the chosen PDCs closed as soon as their messages allow.
    fn wind_down(&mut self, now: Time, cx: &mut impl Context, chosen: impl Fn(&Pdc) -> bool) {
        let mut io = Io { now, cx, qps: &mut self.qps };
        for (key, pdc) in self.table.pdcs.iter_mut().filter(|(_, pdc)| chosen(pdc)) {
            match &mut pdc.role {
                Role::Initiator(initiator, _) => initiator.drain(),
                Role::Target(target) => target.request_close(&mut pdc.channel, &mut io),
                Role::Closing { .. } | Role::Ended => {}
            }
            enlist(&mut self.ready, key, pdc);
        }
    }

    fn stop_qp(&mut self, key: QpKey) {
        self.release(key);
        self.qps[key].finish_stop();
    }

    /// Makes every PDC let go of a QP's requests and receives. Their ids limit how many there are.
    fn release(&mut self, qp: QpKey) {
        self.delegates.cancel(qp, &mut self.qps);
        for (key, pdc) in &mut self.table.pdcs {
            let has_changed = match &mut pdc.role {
                Role::Initiator(initiator, _) if !initiator.is_idle() => {
                    initiator.disown(qp, &self.qps);
                    true
                }
                Role::Target(target) => target.cancel(Some(qp), &mut self.qps),
                _ => false,
            };
            if has_changed {
                enlist(&mut self.ready, key, pdc);
            }
        }
    }

    /// Takes over the sends that were posted on a QP, and says how many there were.
    #[inline(always)]
    pub fn posted(&mut self, key: QpKey, now: impl Clock) -> u32 {
        let count = self.qps[key].sends.staged() as u32;
        if count == 1 {
            self.post_next(key, now);
        } else {
            self.post_list(key, now());
        }
        count
    }

    #[inline(never)]
    fn post_list(&mut self, key: QpKey, now: Time) {
        while self.qps[key].sends.staged() > 0 {
            self.post_next(key, || now);
        }
    }

    #[inline(always)]
    fn post_next(&mut self, key: QpKey, now: impl Clock) {
        if let Some(entry) = self.qps[key].sends.next_staged()
            && !self.post_short(key, entry)
        {
            self.post(key, entry, now());
        }
    }

    #[inline(never)]
    fn post(&mut self, qp: QpKey, entry: u32, now: Time) {
        let last =
            self.last_route.filter(|last| last.qp == qp && self.qps[qp].may_follow_last(entry));
        let Some((LastRoute { pdc: key, to, job_id, .. }, is_lost)) =
            last.map(|last| (last, false)).or_else(|| self.route(qp, entry, now))
        else {
            return self.qps.completed(qp);
        };
        if !is_lost
            && is_short(self.qps[qp].sends.wqe(entry))
            && self.add_short(key, ShortMessage { qp, entry, to, job_id, since: now })
        {
            return;
        }
        let pdc = &mut self.table.pdcs[key];
        if let Role::Initiator(initiator, _) = &mut pdc.role {
            initiator.on_post(&mut pdc.channel, now);
            initiator.lengthen(&self.qps);
            let mut message = Message::new(qp, &self.qps[qp], entry, (to, job_id), now);
            (message.is_lost, message.needs_packets) = (is_lost, is_lost);
            // The active MTU leaves room for RoCE's headers, and over IPv6 a request's are longer.
            let Envelope { src, dst, .. } = pdc.channel.path.envelope;
            if dst.is_ipv6() && src != dst && !message.is_read() {
                let room = self.qps[qp].qp.pd.adapter().info.interface_mtu();
                message.mtu >>= u32::from(message.mtu + IPV6_OVERHEAD > room);
            }
            match &self.qps[qp].qp.pd.adapter().adversary {
                Some(adversary) if pdc.channel.mode == Mode::Rud && !message.follows_reads => {
                    let waiting = &mut initiator.waiting;
                    let unfenced = waiting.iter().rev().take_while(|it| !it.follows_reads);
                    waiting.insert(waiting.len() - adversary.passes(unfenced), message);
                }
                _ => initiator.waiting.push_back(message),
            }
        }
        enlist(&mut self.ready, key, pdc);
    }

    /// Also says whether a fault takes the request's first packet. `None` if it has failed.
    fn route(&mut self, qp: QpKey, entry: u32, now: Time) -> Option<(LastRoute, bool)> {
        let route = self.qps[qp].route(entry)?;
        let pdc = self.initiator_for(&route, qp, now);
        self.last_route = Some(LastRoute { qp, pdc, to: route.peer.qpn, job_id: route.job_id });
        self.last_route.zip(Some(route.is_lost))
    }

    #[inline]
    fn initiator_for(&mut self, route: &Destination, qp: QpKey, now: Time) -> usize {
        let (ru, vector, qpn) = (&self.qps[qp], route.peer.vector, route.peer.qpn);
        let flow = Flow {
            src: vector.src,
            dst: vector.dst,
            protocol: vector.protocol,
            traffic_class: vector.traffic_class & !ECN_CE,
            pid_on_fep: qpn.pid_on_fep(),
            ordered: (!ru.semantics.order.is_empty()).then(|| (ru.number(), qpn)),
        };
        match self.table.serving(&flow) {
            Some(key) => key,
            None => self.open_initiator(flow, vector.hop_limit, VecDeque::new(), now),
        }
    }

    fn open_initiator(
        &mut self,
        flow: Flow,
        hop_limit: u8,
        waiting: VecDeque<Message>,
        now: Time,
    ) -> usize {
        let Flow { src, dst, protocol, traffic_class, .. } = flow;
        let mode = if flow.ordered.is_some() { Mode::Rod } else { Mode::Rud };
        let start = match self.random.u32(..) {
            random if self.config.is_encrypted => {
                self.table.directory.with_starts(|starts| starts.propose(random))
            }
            random => Psn(random),
        };
        #[cfg(test)]
        let start = self.start_psn.take().unwrap_or(start);
        let mut envelope = Envelope { protocol, src, dst, src_port: 0, traffic_class, hop_limit };
        let mut initiator = Initiator::new(self.outbound(&envelope, mode, start, now));
        envelope.src_port = initiator.outbound.entropy.value();
        initiator.waiting = waiting;
        let channel = Channel::new(Path { envelope, slot: None }, mode, start, now);

        self.table.add_initiator(flow, Pdc::new(channel, Role::Initiator(initiator, flow)))
    }

    fn outbound<T: Copy>(
        &self,
        envelope: &Envelope,
        mode: Mode,
        start: Psn,
        now: Time,
    ) -> Outbound<T> {
        let Config { mtu, local_window, remote_window, .. } = self.config;
        let full_packet = channel::nominal_size(envelope, REQUEST_HEADERS + mtu as usize);
        let packets = if envelope.src == envelope.dst { local_window } else { remote_window };
        Outbound::new(start, mode, full_packet, packets, now)
    }
}

#[inline]
fn enlist(ready: &mut VecDeque<usize>, key: usize, pdc: &mut Pdc) {
    pdc.is_short = false;
    if !std::mem::replace(&mut pdc.is_ready, true) {
        ready.push_back(key);
    }
}
