//! The one driver of every transport: it joins one to the links and to its timer.

use super::coalesce::{TxCoalescer, Verdict};
use super::{Engine, Platform};
use crate::host::claim::{AnyClaim, SignedClaim};
use crate::host::clock::{Clock, Time};
use crate::host::counters::Counter;
use crate::host::sync::Mutex;
use crate::host::sync::atomic::Ordering::Relaxed;
use crate::host::tuning::{self, COALESCE};
use crate::link::{Links, ShortReader};
use crate::memory::{Chunks, Dest};
use crate::transport::{
    Context, Form, Handled, NotSent, Packet, PacketSink, Path, Peer, Process, ShortWriter,
    Transmit, Transport,
};
use crate::verbs::{self, RuNumber};
use crate::wire::Slot;
use crate::wire::local;
use crate::wire::roce::Qpn;
use std::any::Any;
use std::cell::Cell;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum EndpointId {
    /// A RoCE queue pair, by number.
    Qp(u32),
    /// The RU queue pairs of a PD, which share their PDCs, by PIDonFEP.
    Ru(u16),
    /// The receiving side of XRC.
    Xrc,
    Cm,
    /// Takes the packets that are for no other.
    Stray,
}

impl EndpointId {
    const FIRST_RU: usize = Qpn::PER_SLOT as usize;
    const XRC: usize = Self::FIRST_RU + RuNumber::PIDS as usize;
    const CM: usize = Self::XRC + 1;
    pub const COUNT: usize = Self::CM + 2;

    #[inline(always)]
    pub fn index(self) -> usize {
        match self {
            Self::Qp(number) => (number % Qpn::PER_SLOT) as usize,
            Self::Ru(pid_on_fep) => Self::FIRST_RU + usize::from(pid_on_fep),
            Self::Xrc => Self::XRC,
            Self::Cm => Self::CM,
            Self::Stray => Self::CM + 1,
        }
    }

    /// Of a descriptor's [`local::addressee`].
    pub fn of_descriptor(addressee: u32) -> Self {
        if addressee & local::XRC_REQUEST != 0 {
            Self::Xrc
        } else if addressee & local::RU == 0 {
            Self::Qp(Qpn::new(addressee).get())
        } else {
            Self::Ru(addressee as u16 % RuNumber::PIDS)
        }
    }

    /// The index of that if the descriptor can be short. Otherwise it is some other endpoint's, or none's.
    #[inline(always)]
    pub fn index_of_descriptor(addressee: u32) -> usize {
        (addressee % Qpn::PER_SLOT) as usize + (addressee / local::RU) as usize * Self::FIRST_RU
    }

    pub fn from_index(index: usize, slot: Slot) -> Self {
        match index {
            ..Self::FIRST_RU => Self::Qp(u32::from(slot.number()) * Qpn::PER_SLOT + index as u32),
            Self::FIRST_RU..Self::XRC => Self::Ru((index - Self::FIRST_RU) as u16),
            Self::XRC => Self::Xrc,
            Self::CM => Self::Cm,
            _ => Self::Stray,
        }
    }
}

type Reader<'a, P> = <<P as Platform>::Links as Links>::ShortReader<'a>;
pub type Shared<T, P> = Arc<Mutex<Endpoint<T, P>>>;

pub struct Endpoint<T, P: Platform> {
    pub transport: T,
    /// The worker has let go of it, because its transport was finished.
    pub is_retired: bool,
    id: EndpointId,
    routes: <P::Links as Links>::Routes,
    waker: Waker,
    /// The earliest time that the worker has been asked for. A deadline that keeps moving away thus
    /// costs one timer for each expiry, and not one for each packet.
    timer: Time,
    /// Since when a link has had no room for it.
    blocked_since: Option<Time>,
    coalescer: TxCoalescer,
    /// Under `--adversarial`, it has no turn at sending before this.
    held_until: Option<Time>,
}

struct EndpointWaker<P: Platform>(Weak<Engine<P>>, EndpointId);

impl<P: Platform> Wake for EndpointWaker<P> {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().inspect(|engine| engine.schedule(self.1, Time(0)));
    }
}

impl<T: Transport, P: Platform> Endpoint<T, P> {
    pub fn new(transport: T, id: EndpointId, engine: &Weak<Engine<P>>) -> Self {
        Self {
            transport,
            id,
            is_retired: false,
            routes: Default::default(),
            waker: Arc::new(EndpointWaker(engine.clone(), id)).into(),
            timer: Time::NEVER,
            blocked_since: None,
            coalescer: TxCoalescer::default(),
            held_until: None,
        }
    }

    /// The worker may not wait for a link, since that would hold up other endpoints.
    #[inline]
    pub fn context<'a>(
        &'a mut self,
        engine: &'a Engine<P>,
        now: Time,
        may_wait: bool,
    ) -> (&'a mut T, EndpointContext<'a, P, impl PacketSink + use<'a, T, P>>) {
        let mut sink = engine.links.transmitter(&mut self.routes, now, may_wait);
        if let EndpointId::Qp(number) = self.id {
            sink.set_sender(Some(number));
        }
        (
            &mut self.transport,
            EndpointContext { engine, sink, waker: &self.waker, now, has_sent: false },
        )
    }

    /// Lets the program change the transport, after what it has posted and before what that causes.
    pub fn change<R>(&mut self, engine: &Engine<P>, change: impl FnOnce(&mut T, Time) -> R) -> R {
        let now = engine.platform.now();
        self.transmit(engine, now);
        let outcome = change(&mut self.transport, now);
        self.transmit(engine, now);
        outcome
    }

    /// See [`TxCoalescer::batch_time`].
    #[inline]
    pub fn batch_time(&self) -> Option<Time> {
        self.coalescer.batch_time()
    }

    /// Lets `post` add requests and count them. They leave now, or wait a moment for more.
    #[inline(always)]
    pub fn post(&mut self, engine: &Engine<P>, post: impl FnOnce(&mut T) -> u32) {
        // Reading the clock takes a tenth of a short message's latency, so that leaves first if it can.
        let reading = Cell::new(Time::NEVER);
        let began = || {
            if reading.get() == Time::NEVER {
                reading.set(engine.platform.now());
            }
            reading.get()
        };
        let count = post(&mut self.transport);
        match self.coalescer.posted(count, began) {
            Verdict::Wait => {}
            Verdict::StartWaiting => engine.schedule(self.id, began() + COALESCE),
            Verdict::Send(streak) => {
                let ended = if engine.links.allows_short() && self.transmit_short(engine, began) {
                    began()
                } else {
                    self.transmit_posted(engine, began());
                    engine.platform.now()
                };
                if engine.wait.expects_event() {
                    // No poll will come to notice an unread packet.
                    engine.links.wake_napping_peers(false);
                }
                self.coalescer.sent(streak, began(), ended);
            }
        }
    }

    fn transmit_posted(&mut self, engine: &Engine<P>, now: Time) {
        self.hold(engine, now);
        self.try_transmit(engine, now);
    }

    /// That is how buffers are fetched late, reads answered late, and QPs overtaken.
    #[inline]
    fn hold(&mut self, engine: &Engine<P>, now: Time) {
        if let Some(adversary) = &engine.adapter.adversary {
            self.held_until.get_or_insert_with(|| now + adversary.hold_time());
        }
    }

    /// A turn at sending on the program's thread, which ends any hold.
    pub fn transmit(&mut self, engine: &Engine<P>, now: Time) {
        self.held_until = self.held_until.and(Some(now));
        self.try_transmit(engine, now);
    }

    fn try_transmit(&mut self, engine: &Engine<P>, now: Time) {
        if self.take_turn(engine, now, true) {
            engine.schedule(self.id, self.timer);
        }
    }

    /// The rest of [`EndpointLock::receive_short`]'s records.
    #[inline(never)]
    fn receive_more(&mut self, now: Time, reader: &mut Reader<'_, P>) -> bool {
        let mut one_sided = false;
        while reader.has_next()
            && let Some(handled) = reader.take(
                #[inline(always)]
                |short| self.transport.handle_short(short, now),
            )
        {
            one_sided |= handled == Handled::OneSided;
        }
        one_sided
    }

    /// Returns whether that has done all that a turn would.
    #[inline(always)]
    fn transmit_short(&mut self, engine: &Engine<P>, now: impl Clock) -> bool {
        let Some(deadline) = self.transport.transmit_short(now) else { return false };
        self.coalescer.clear(now());
        self.blocked_since = None;
        if deadline < self.timer {
            self.timer = deadline;
            engine.schedule(self.id, deadline);
        }
        true
    }

    /// Returns whether `timer` has become earlier.
    #[inline(never)]
    fn take_turn(&mut self, engine: &Engine<P>, now: Time, may_wait: bool) -> bool {
        self.coalescer.clear(now);
        if let Some(end) = self.held_until {
            if now < end {
                return self.ask_for_timer(end);
            }
            self.held_until = None;
            engine.adapter.finish_stores();
        }
        let (transport, mut cx) = self.context(engine, now, may_wait);
        let (outcome, has_sent) = (transport.poll_transmit(now, &mut cx), cx.has_sent);
        drop(cx);
        let mut deadline = self.transport.poll_timeout();
        let blocked_since = self.blocked_since.take().filter(|_| !has_sent).unwrap_or(now);
        match outcome {
            Transmit::Done => {}
            Transmit::More => engine.schedule(self.id, now),
            Transmit::Blocked => {
                self.blocked_since = Some(blocked_since);
                deadline = deadline.min(now + tuning::retry_delay(now - blocked_since));
            }
        }
        // Never now, or firing it could go on for ever.
        self.ask_for_timer(deadline.max(Time(now.0 + 1)))
    }

    /// Returns whether `timer` has become earlier.
    fn ask_for_timer(&mut self, deadline: Time) -> bool {
        let is_earlier = deadline < self.timer;
        self.timer = self.timer.min(deadline);
        is_earlier
    }
}

/// The lock of an [`Endpoint`] of any transport.
pub trait EndpointLock<P: Platform>: Send + Sync {
    fn any(&self) -> &Mutex<dyn AnyEndpoint<P>>;

    /// Takes and answers the next records while they are short and its own. Returns whether one was
    /// [`Handled::OneSided`], or `None` if it has taken none.
    fn receive_short(
        &self,
        engine: &Engine<P>,
        now: Time,
        reader: &mut Reader<'_, P>,
    ) -> Option<bool>;
}

impl<T: Transport, P: Platform> EndpointLock<P> for Mutex<Endpoint<T, P>> {
    fn any(&self) -> &Mutex<dyn AnyEndpoint<P>> {
        self
    }

    fn receive_short(
        &self,
        engine: &Engine<P>,
        now: Time,
        reader: &mut Reader<'_, P>,
    ) -> Option<bool> {
        let this = &mut *self.try_lock()?;
        let mut one_sided = reader.take(
            #[inline(always)]
            |short| this.transport.handle_short(short, now),
        )? == Handled::OneSided;
        if reader.has_next() {
            one_sided |= this.receive_more(now, reader);
        }
        if !this.transmit_short(engine, || now) && this.take_turn(engine, now, false) {
            engine.schedule(this.id, this.timer);
        }
        Some(one_sided)
    }
}

/// An [`Endpoint`] of any transport, as the worker sees it.
pub trait AnyEndpoint<P: Platform>: Any + Send {
    fn receive(&mut self, engine: &Engine<P>, now: Time, packet: &Packet<'_>) -> Handled;

    /// Does what is due. All packets that had arrived by `now` must have been received.
    fn expire(&mut self, engine: &Engine<P>, now: Time);

    /// Sends what the calls above have caused. Returns whether its timer has become earlier.
    fn respond(&mut self, engine: &Engine<P>, now: Time) -> bool;

    fn timer(&self) -> Time;

    /// Returns whether the worker should let go of it.
    fn retire_if_finished(&mut self) -> bool;

    fn shut_down(&mut self, engine: &Engine<P>);

    fn fail(&mut self);
}

impl<T: Transport, P: Platform> AnyEndpoint<P> for Endpoint<T, P> {
    fn receive(&mut self, engine: &Engine<P>, now: Time, packet: &Packet<'_>) -> Handled {
        let (transport, mut cx) = self.context(engine, now, false);
        let handled = transport.handle_packet(packet, now, &mut cx);
        drop(cx);
        if handled == Handled::OneSided {
            self.hold(engine, now);
        }
        handled
    }

    fn expire(&mut self, engine: &Engine<P>, now: Time) {
        if self.timer <= now {
            self.timer = Time::NEVER;
            let (transport, mut cx) = self.context(engine, now, false);
            transport.handle_timeout(now, &mut cx);
        }
    }

    fn respond(&mut self, engine: &Engine<P>, now: Time) -> bool {
        !(engine.links.allows_short() && self.transmit_short(engine, || now))
            && self.take_turn(engine, now, false)
    }

    fn timer(&self) -> Time {
        self.timer
    }

    fn retire_if_finished(&mut self) -> bool {
        self.is_retired = self.transport.is_finished();
        self.is_retired
    }

    fn shut_down(&mut self, engine: &Engine<P>) {
        let now = engine.platform.now();
        self.transmit(engine, now);
        let (transport, mut cx) = self.context(engine, now, true);
        transport.shut_down(now, &mut cx);
        drop(cx);
        self.transmit(engine, now);
    }

    fn fail(&mut self) {
        self.transport.fail();
    }
}

/// What the engine gives a transport for one call.
pub struct EndpointContext<'a, P: Platform, S> {
    engine: &'a Engine<P>,
    sink: S,
    waker: &'a Waker,
    now: Time,
    has_sent: bool,
}

impl<P: Platform, S: PacketSink> PacketSink for EndpointContext<'_, P, S> {
    #[inline]
    fn send<E>(
        &mut self,
        path: &Path,
        header: &[u8],
        payload_len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), E>,
    ) -> Result<(), NotSent<E>> {
        self.engine.adapter.finish_stores();
        self.sink.send(path, header, payload_len, fill).inspect(|()| self.has_sent = true)
    }

    #[inline]
    fn send_run(
        &mut self,
        path: &Path,
        header: &[u8],
        payload_len: usize,
        count: u32,
        fill: impl FnOnce(Chunks<'_>) -> bool,
    ) -> u32 {
        self.engine.adapter.finish_stores();
        let count = self.sink.send_run(path, header, payload_len, count, fill);
        self.has_sent |= count > 0;
        count
    }

    #[inline]
    fn best_form(&mut self, path: &Path) -> Form {
        self.sink.best_form(path)
    }

    fn short_writer(&mut self, path: &Path) -> Option<Arc<dyn ShortWriter>> {
        self.sink.short_writer(path)
    }

    #[inline]
    fn send_descriptor<E>(
        &mut self,
        path: &Path,
        form: Form,
        descriptor: &[u8],
        len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), E>,
    ) -> Result<(), NotSent<E>> {
        if form == Form::Loan {
            self.engine.platform.with_backoff(|backoff| backoff.forfeit_spin());
        }
        self.sink
            .send_descriptor(path, form, descriptor, len, fill)
            .inspect(|()| self.has_sent = true)
    }

    #[inline]
    fn set_sender(&mut self, qp: Option<u32>) {
        self.sink.set_sender(qp);
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.sink.flush();
    }

    fn forget_routes(&mut self) {
        self.sink.forget_routes();
    }
}

impl<P: Platform, S: PacketSink> Context for EndpointContext<'_, P, S> {
    fn count(&self, counter: Counter) {
        self.engine.adapter.counters.increment(counter);
    }

    fn read_clock(&self) -> Time {
        self.engine.platform.now()
    }

    fn peer(&self, path: &Path) -> Arc<Peer> {
        self.engine.peers.get(path, || self.engine.links.capacity(path))
    }

    fn waker(&self) -> &Waker {
        self.waker
    }

    fn slot_with_pid(&self, address: IpAddr, pid_on_fep: u16) -> Option<Slot> {
        self.engine
            .links
            .has_rings_to(address)
            .then(|| self.engine.holder_of(address, pid_on_fep))?
    }

    fn stalled_since(&self, address: IpAddr, process: Process) -> Option<Time> {
        let slot = match process {
            Process::InSlot(slot) => slot,
            Process::WithPid(pid_on_fep) => self.engine.holder_of(address, pid_on_fep)?,
        };
        self.engine.links.stalled_since(address, slot, self.now)
    }

    fn has_packet_faults(&self) -> bool {
        self.engine.links.has_packet_faults()
    }

    fn is_cut_off(&self, address: IpAddr) -> bool {
        self.engine.links.is_cut_off(address)
    }

    fn peer_timeout(&self) -> Duration {
        self.engine.peer_timeout
    }

    fn claim(&self, name: &str) -> Option<AnyClaim> {
        let Engine { adapter, links, .. } = self.engine;
        match SignedClaim::take(&*adapter.claims, name, links.slot()) {
            Ok(claim) => Some(Box::new(claim?)),
            // Out of descriptors, we do without.
            Err(_) => Some(Box::new(())),
        }
    }

    fn wake_process(&self, slot: Slot) {
        self.engine.links.wake_process(slot);
    }

    fn relay(&mut self, slot: Slot, packet: &Packet<'_>) {
        self.engine.links.relay(slot, packet);
    }
}

impl<P: Platform> Engine<P> {
    /// The process in our network namespace that has a PIDonFEP on `address`.
    pub(super) fn holder_of(&self, address: IpAddr, pid_on_fep: u16) -> Option<Slot> {
        let is_ours = self.adapter.snapshot().interface.has(address);
        let device = if is_ours { self.adapter.info.primary() } else { address };
        let last = &self.last_holders[usize::from(pid_on_fep) % self.last_holders.len()];
        let name = verbs::pid_claim(device, pid_on_fep);
        let holder = self.adapter.claims.holder(&name, last.load(Relaxed).into());
        holder.inspect(|slot| last.store(slot.number(), Relaxed))
    }
}
