//! The sending half of one direction of a PDC: the packets without a result, which of them are
//! lost, and how many more may leave.
//!
//! A packet is lost when one sent well after it has arrived. A time-out proves nothing, for peers
//! are descheduled all the time: it sends one packet again, and the ACK of that reveals the rest.

use super::entropy::Entropy;
use super::nscc::{Feedback, Nscc};
use super::{Io, WINDOW};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::transport::retry::{Expiry, Limit, RetryTimer};
use crate::transport::window::{Demand, WindowShare};
use crate::transport::{Context, Path, Process};
use crate::wire::uet::Psn;
use crate::wire::uet::pds::{self, Ack, Mode, Nack, NackCode, NackMeaning, Subject};
use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

/// Until the peer answers, only the no-op that opens the PDC may leave.
const OPENING_WINDOW: u32 = 1;
/// The window of a peer that has stated none. The reference implementation takes no more.
const UNSTATED_WINDOW: u32 = 128;
/// A small packet takes about this much of a socket's buffer.
const MIN_CHARGE: u32 = 1024;
/// What a nominal byte costs the peer's window, as `packet_cost` reckons for a full packet.
const COST: u32 = 2;
const MIN_REORDERING: u64 = 3;
/// How often NACKs bring about a further resend at once, while nothing gets through.
const QUICK_RESENDS: u8 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    InFlight,
    Lost,
    /// The peer has the packet, but we do not know its result.
    Arrived,
    Done,
}

struct Sent<T> {
    content: T,
    sent_at: Time,
    /// The place of its latest transmission among all of this direction.
    order: u64,
    charge: u16,
    transmissions: u8,
    state: State,
}

/// `T` is what the owner needs to build a packet again.
pub struct Outbound<T> {
    /// The PSN of `packets[0]`. Every packet before it has its result.
    base: Psn,
    packets: VecDeque<Sent<T>>,
    peer_window: u32,
    /// The peer's window starts after this PSN. It has said so of the second, which is earlier while we
    /// count on a Clear.
    window_after: Psn,
    peer_cack: Psn,
    /// A cumulative PSN tells only that packets have arrived, and not that they have succeeded.
    pub needs_each_ack: bool,
    /// Whether the peer is known to say which transmission an ACK answers.
    echoes_retx: bool,
    quick_resends: u8,
    in_flight: u32,
    full_packet: u32,
    lost: u32,
    /// No packet before this one is lost.
    first_lost: Psn,
    /// One lost packet may leave whatever the window says.
    probing: bool,
    since_ack_request: u32,
    next_order: u64,
    /// The order and time of the latest transmission that is known to have arrived.
    newest_arrival: (u64, Time),
    /// By how many packets one may be overtaken before it counts as lost.
    reordering: u64,
    pub timer: RetryTimer,
    /// Its part of the window that all PDCs to one process share, and what that allows in this turn.
    share: Option<WindowShare>,
    allowance: u32,
    nscc: Nscc,
    pub entropy: Entropy,
}

impl<T: Copy> Outbound<T> {
    pub fn new(start: Psn, mode: Mode, full_packet: u32, max_packets: u32, now: Time) -> Self {
        let full_packet = full_packet.max(MIN_CHARGE);
        Self {
            base: start,
            packets: VecDeque::new(),
            peer_window: OPENING_WINDOW,
            window_after: start - 1,
            peer_cack: start - 1,
            needs_each_ack: false,
            echoes_retx: false,
            quick_resends: 0,
            in_flight: 0,
            full_packet,
            lost: 0,
            first_lost: start,
            probing: false,
            since_ack_request: 0,
            next_order: 1,
            newest_arrival: (0, now),
            reordering: MIN_REORDERING,
            timer: RetryTimer::new(start.0),
            share: None,
            allowance: 0,
            nscc: Nscc::new(full_packet, max_packets * full_packet, now),
            entropy: Entropy::new(mode, start.0 as u16),
        }
    }

    /// The peer is known to have the PDC.
    pub fn establish(&mut self) {
        self.peer_window = self.peer_window.max(UNSTATED_WINDOW);
    }

    /// Forgets what was sent before the PDC is open, unless the peer asks for that again and again.
    pub fn restart(&mut self, start: Psn) -> bool {
        let may_resend = self.may_resend_at_once(true);
        if may_resend {
            self.packets.clear();
            (self.base, self.first_lost, self.in_flight, self.lost) = (start, start, 0, 0);
            (self.window_after, self.peer_cack) = (start - 1, start - 1);
        }
        may_resend
    }

    pub fn next_psn(&self) -> Psn {
        self.base + self.packets.len() as u32
    }

    pub fn clear_psn(&self) -> Psn {
        self.base - 1
    }

    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    /// The content of a packet that has no result yet.
    pub fn unresolved(&self, psn: Psn) -> Option<T> {
        let packet = self.packets.get(self.index(psn)?)?;
        (packet.state != State::Done).then_some(packet.content)
    }

    /// Whether the packets from `psn` on are all still on their way, as far as we know.
    pub fn is_untouched_from(&self, psn: Psn) -> bool {
        let is_untouched = |packet: &Sent<T>| matches!(packet.state, State::InFlight | State::Lost);
        self.index(psn).is_some_and(|first| self.packets.iter().skip(first).all(is_untouched))
    }

    /// `path` is known once the peer has answered. Until then only one packet leaves anyway.
    #[inline]
    pub fn begin_turn(&mut self, path: Option<&Path>, now: Time, cx: &impl Context) {
        let Some(path) = path else {
            return self.allowance = u32::MAX;
        };
        let share = self.share.get_or_insert_with(|| WindowShare::new(path, cx));
        let demand = Demand {
            in_flight: COST * self.in_flight,
            next_cost: COST * self.full_packet,
            owes_ack_request: self.since_ack_request > 0,
            is_borrowing: false,
        };
        self.allowance = share.allowance(demand, &mut self.timer, now);
    }

    /// `has_more`: new packets are ready. `awaits_data`: the peer owes us some.
    #[inline]
    pub fn end_turn(&mut self, has_more: bool, awaits_data: bool, limit: Limit, now: Time) {
        if awaits_data || !self.packets.is_empty() {
            self.timer.start(now, limit)
        } else {
            self.timer.stop()
        }
        let cost = COST * self.full_packet;
        let refused = ((has_more || self.lost > 0) && self.allowance < cost).then_some(cost);
        if let Some(share) = &mut self.share {
            share.update(COST * self.in_flight, refused, &self.timer, now);
        }
    }

    #[inline]
    pub fn waits_for_window(&self) -> bool {
        self.share.as_ref().is_some_and(WindowShare::is_waiting)
    }

    /// Whether a new packet may leave.
    pub fn has_room(&self) -> bool {
        self.lost == 0 && self.psns_left() > 0 && self.fits(1)
    }

    /// The PSN to clear, if nothing else makes room in the peer's window. The caller has to send it. Since
    /// it may be lost, one packet follows, whose ACK tells.
    #[inline]
    pub fn take_clear(&mut self) -> Option<Psn> {
        let is_needed = self.psns_left() <= 0
            && self.clear_psn() != self.window_after
            && (self.window_after == self.peer_cack || self.packets.is_empty());
        is_needed.then(|| {
            self.window_after += 1;
            self.clear_psn()
        })
    }

    #[inline]
    fn psns_left(&self) -> i32 {
        (self.window_after + self.peer_window + 1).since(self.next_psn())
    }

    /// Whether the next packet should ask for an ACK, to keep the window moving.
    pub fn needs_ack(&self) -> bool {
        self.since_ack_request + self.full_packet >= self.nscc.window() / 4
            || !self.fits(2)
            || self.psns_left() <= 1
            || self.needs_each_ack
    }

    /// The packet with [`Outbound::next_psn`] has left.
    pub fn sent(&mut self, content: T, nominal_size: u32, ack_requested: bool, now: Time) {
        let charge = nominal_size.max(MIN_CHARGE);
        self.since_ack_request = if ack_requested { 0 } else { self.since_ack_request + charge };
        let order = self.launch(charge);
        self.packets.push_back(Sent {
            content,
            sent_at: now,
            order,
            charge: charge as u16,
            transmissions: 1,
            state: State::InFlight,
        });
    }

    /// The oldest lost packet, if it may leave now.
    pub fn next_lost(&mut self) -> Option<(Psn, T)> {
        if self.lost == 0 || !(self.probing || self.fits(1)) {
            return None;
        }
        let from = self.index(self.first_lost).unwrap_or(0);
        let index = from + self.packets.range(from..).position(|sent| sent.state == State::Lost)?;
        self.first_lost = self.base + index as u32;
        Some((self.first_lost, self.packets[index].content))
    }

    /// The packet from [`Outbound::next_lost`] has left.
    pub fn resent(&mut self, psn: Psn, io: &Io<impl Context>) {
        let Some(index) = self.index(psn) else { return };
        let order = self.launch(self.packets[index].charge.into());
        let packet = &mut self.packets[index];
        (packet.state, packet.order, packet.sent_at) = (State::InFlight, order, io.now);
        packet.transmissions = packet.transmissions.saturating_add(1);
        self.lost -= 1;
        self.probing = false;
        io.cx.count(Counter::Retransmits);
    }

    /// Whether the ACK speaks only of packets that were sent, and not too long ago.
    pub fn is_plausible(&self, ack: &Ack) -> bool {
        let was_sent = |psn: Psn| (1..=2 * WINDOW as i32).contains(&self.next_psn().since(psn));
        was_sent(ack.cack_psn)
            && match ack.subject {
                Subject::Packet(psn) => was_sent(psn),
                Subject::Probe { .. } => true,
            }
    }

    /// Takes in a plausible ACK. `has_result` says whether it carries its subject's result;
    /// `resolved` is told of each packet that now has one.
    pub fn acknowledge(
        &mut self,
        ack: &Ack,
        has_result: bool,
        now: Time,
        mut resolved: impl FnMut(T),
    ) {
        let subject = match ack.subject {
            Subject::Packet(psn) => self.index(psn),
            Subject::Probe { .. } => None,
        };
        self.echoes_retx |= ack.retransmitted || ack.state.is_some_and(|it| it.is_from_ferrule);
        let rtt = subject.and_then(|index| self.time_subject(index, ack.retransmitted, now));
        let mut acked_bytes = 0;
        if let Some(index) = subject {
            let state = if has_result { State::Done } else { State::Arrived };
            acked_bytes += self.advance(index, state, &mut resolved);
        }
        let implied = if self.needs_each_ack { State::Arrived } else { State::Done };
        for index in 0..self.index(ack.cack_psn).map_or(0, |last| last + 1) {
            acked_bytes += self.advance(index, implied, &mut resolved);
        }
        if let Some(state) = &ack.state {
            if state.window != 0 {
                self.peer_window = WINDOW.min(u32::from(state.window) * pds::WINDOW_UNIT);
            }
            let covered = (ack.cack_psn.since(state.sack_base) + 1).max(0) as u32;
            let mut sack = state.sack & u64::MAX.checked_shl(covered).unwrap_or(0);
            while sack != 0 {
                if let Some(index) = self.index(state.sack_base + sack.trailing_zeros()) {
                    acked_bytes += self.advance(index, State::Arrived, &mut resolved);
                }
                sack &= sack - 1;
            }
        }
        self.drop_done();
        self.detect_losses();
        self.peer_cack = self.peer_cack.later(ack.cack_psn.earlier(self.clear_psn()));
        self.window_after = self.window_after.later(self.peer_cack);

        let report = ack.state.and_then(|state| state.nscc).unwrap_or_default();
        let service_time = Duration::from_nanos(128 * u64::from(report.service_time));
        let feedback = Feedback {
            acked_bytes,
            rtt: rtt.and_then(|rtt| rtt.checked_sub(service_time)),
            ecn_marked: ack.ecn_marked,
            window_penalty: report.window_penalty,
            restore_window: report.restore_window,
            in_flight: self.in_flight,
        };
        self.nscc.on_ack(&feedback, now);
    }

    /// Something other than an ACK has shown that a packet succeeded. Says whether that is news.
    pub fn resolve(&mut self, psn: Psn, now: Time) -> bool {
        let Some(index) = self.index(psn) else { return false };
        // The ACKs of earlier packets may still be on their way, so this implies no loss.
        let (newest_arrival, mut is_news) = (self.newest_arrival, false);
        let (transmissions, sent_at) =
            (self.packets[index].transmissions, self.packets[index].sent_at);
        self.advance(index, State::Done, &mut |_| is_news = true);
        if is_news && transmissions == 1 {
            self.timer.measure(now - sent_at);
        }
        self.newest_arrival = newest_arrival;
        self.drop_done();
        is_news
    }

    /// An answer has come back on the path of `entropy`.
    pub fn note_path(&mut self, congested: bool, entropy: u16) {
        if congested {
            self.entropy.avoid(entropy);
        }
    }

    /// Takes in a NACK that leaves the PDC usable.
    pub fn refuse(&mut self, nack: &Nack, now: Time) {
        let Some(index) = self.index(nack.psn) else { return };
        if nack.code == NackCode::OUT_OF_ORDER {
            // Go back N. Only the first of these packets says anything about congestion.
            let Some(missing) = self.index(Psn(nack.payload)) else { return };
            let early = &self.packets[index];
            let is_current = nack.retransmitted == (early.transmissions > 1);
            if is_current
                && self.packets[missing].order < early.order
                && self.may_resend_at_once(nack.retransmitted)
            {
                self.lose(missing);
                for index in missing + 1..self.packets.len() {
                    self.mark_lost(index);
                }
            }
            return;
        }
        let Sent { state, transmissions, charge, .. } = self.packets[index];
        match nack.code.meaning() {
            // A Clear has been lost.
            _ if nack.code == NackCode::BEYOND_WINDOW => self.window_after = self.peer_cack,
            NackMeaning::Lost if state == State::Arrived => {
                self.packets[index].state = State::InFlight;
                self.in_flight += u32::from(charge);
                self.mark_lost(index);
            }
            // The time-out is the delay that a busy receiver asks for.
            NackMeaning::Busy | NackMeaning::Fatal | NackMeaning::Nothing => {}
            _ if state != State::InFlight || !self.may_resend_at_once(transmissions > 1) => {}
            NackMeaning::Trimmed => {
                self.mark_lost(index);
                self.nscc.on_trim(charge.into(), self.in_flight, now);
            }
            NackMeaning::Lost => self.lose(index),
        }
    }

    /// After a NACK. If not, the resend waits for the time-out.
    fn may_resend_at_once(&mut self, was_resent: bool) -> bool {
        self.quick_resends = self.quick_resends.saturating_add(was_resent.into());
        !was_resent || self.quick_resends <= QUICK_RESENDS
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.timer.deadline().min(self.share.as_ref().map_or(Time::NEVER, WindowShare::deadline))
    }

    /// Ends a wait that has run out.
    pub fn expire(
        &mut self,
        limit: Limit,
        peer: (IpAddr, Option<Process>),
        io: &Io<impl Context>,
    ) -> Option<Expiry> {
        let expiry = self.timer.expire(io.now, limit, peer, io.cx)?;
        io.cx.count(Counter::Timeouts);
        self.entropy.change();
        (self.window_after, self.quick_resends) = (self.peer_cack, QUICK_RESENDS - 1);
        self.probe();
        Some(expiry)
    }

    /// Lets the oldest packet that may be missing leave again.
    pub fn probe(&mut self) {
        let missing = |sent: &Sent<T>| matches!(sent.state, State::InFlight | State::Lost);
        if let Some(index) = self.packets.iter().position(missing) {
            self.mark_lost(index).inspect(|&charge| self.nscc.on_loss(charge));
            self.probing = true;
        }
    }

    /// The oldest packets that have arrived and whose results are missing for no visible reason.
    pub fn awaiting_results(&self) -> impl Iterator<Item = (Psn, T)> {
        (self.packets.iter().zip(0..))
            .take_while(|(sent, _)| matches!(sent.state, State::Arrived | State::Done))
            .filter(|(sent, _)| sent.state == State::Arrived)
            .map(|(sent, index)| (self.base + index, sent.content))
    }

    pub fn trim(&mut self) {
        self.packets.shrink_to_fit();
    }

    #[cfg(test)]
    pub fn heap_size(&self) -> usize {
        self.packets.capacity() * size_of::<Sent<T>>()
    }

    fn index(&self, psn: Psn) -> Option<usize> {
        usize::try_from(psn.since(self.base)).ok().filter(|&index| index < self.packets.len())
    }

    fn fits(&self, packets: u32) -> bool {
        self.in_flight + packets * self.full_packet <= self.nscc.window()
            && COST * packets * self.full_packet <= self.allowance
    }

    fn launch(&mut self, charge: u32) -> u64 {
        self.in_flight += charge;
        self.allowance = self.allowance.saturating_sub(COST * charge);
        self.entropy.sent(charge);
        self.next_order += 1;
        self.next_order - 1
    }

    /// Learns what it can from the packet that an ACK names, and gives the round trip if it is
    /// certain which transmission was answered.
    fn time_subject(&mut self, index: usize, resent: bool, now: Time) -> Option<Duration> {
        let packet = &self.packets[index];
        // Of a peer that never says so, nothing else would reveal the rest of a run of losses.
        let may_be_resent = resent || !self.echoes_retx;
        if may_be_resent && packet.transmissions > 1 && packet.order > self.newest_arrival.0 {
            self.newest_arrival = (packet.order, packet.sent_at);
        }
        let is_news = matches!(packet.state, State::InFlight | State::Lost);
        if !is_news || packet.transmissions != 1 + u8::from(resent) {
            if is_news && !may_be_resent {
                // The original arrived after all. Unless a time-out sent the copy, it was overtaken.
                self.reordering += u64::from(!self.timer.has_expired() && self.reordering < 64);
            }
            return None;
        }
        let rtt = now - packet.sent_at;
        self.timer.measure(rtt);
        if resent {
            self.timer.on_loss();
        }
        Some(rtt)
    }

    /// Moves a packet on to `Arrived` or `Done`, and gives its charge if its arrival is news.
    fn advance(&mut self, index: usize, state: State, resolved: &mut impl FnMut(T)) -> u32 {
        let packet = &mut self.packets[index];
        if packet.state == State::Done || packet.state == state {
            return 0;
        }
        let before = std::mem::replace(&mut packet.state, state);
        let charge = if before == State::Arrived { 0 } else { u32::from(packet.charge) };
        match before {
            State::InFlight => self.in_flight -= charge,
            State::Lost => self.lost -= 1,
            State::Arrived | State::Done => {}
        }
        if packet.transmissions == 1 && packet.order > self.newest_arrival.0 {
            self.newest_arrival = (packet.order, packet.sent_at);
        }
        if state == State::Done {
            resolved(packet.content);
        }
        self.timer.progress();
        self.quick_resends = 0;
        charge
    }

    fn drop_done(&mut self) {
        while self.packets.front().is_some_and(|sent| sent.state == State::Done) {
            self.packets.pop_front();
            self.base += 1;
        }
    }

    fn detect_losses(&mut self) {
        let (newest, newest_sent_at) = self.newest_arrival;
        let round_trip = self.timer.mean_round_trip();
        for index in 0..self.packets.len() {
            let packet = &self.packets[index];
            if packet.order >= newest {
                // First transmissions leave in PSN order, so all that follows is newer still.
                if packet.transmissions == 1 {
                    break;
                }
            } else if packet.state == State::InFlight
                && (packet.order + self.reordering <= newest
                    || packet.sent_at + round_trip < newest_sent_at)
            {
                self.lose(index);
            }
        }
    }

    fn lose(&mut self, index: usize) {
        if let Some(charge) = self.mark_lost(index) {
            self.nscc.on_loss(charge);
            self.timer.on_loss();
        }
    }

    /// Gives the packet's charge if it was in flight.
    fn mark_lost(&mut self, index: usize) -> Option<u32> {
        let packet = &mut self.packets[index];
        if packet.state != State::InFlight {
            return None;
        }
        packet.state = State::Lost;
        let psn = self.base + index as u32;
        self.first_lost = if self.lost == 0 { psn } else { psn.earlier(self.first_lost) };
        self.lost += 1;
        self.in_flight -= u32::from(packet.charge);
        Some(packet.charge.into())
    }
}
