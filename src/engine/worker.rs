//! The work that belongs to no caller: packets that have arrived, and deadlines that have passed.
//!
//! One thread at a time has the worker. A poll only tries for it, and the worker only tries an
//! endpoint's lock: it keeps a busy endpoint's packets, and comes back by its timer.

use super::backlog::Backlog;
use super::endpoint::{Endpoint, EndpointId, EndpointLock, Shared};
use super::receive::RxBatch;
use super::table::EndpointTable;
use super::{Engine, Platform};
use crate::host::clock::Time;
use crate::host::settings::Encryption;
use crate::host::sync::MutexGuard;
use crate::host::tuning::OVERDUE;
use crate::host::{Result, error};
use crate::link::tss::{Opener, Rejections, ReplayWindows};
use crate::link::{Addressee, Links, Receiver, Scope};
use crate::transport::uet::{self, Directory, Finder};
use crate::transport::{Packet, TimerQueue};
use rustc_hash::FxHashMap;
use std::any::Any;
use std::ops::DerefMut;
use std::sync::{Arc, Weak};

pub type Inbox<P> = <<P as Platform>::Links as Links>::Inbox;

pub struct Worker<P: Platform> {
    pub inbox: Inbox<P>,
    pub endpoints: EndpointTable<P>,
    /// Those that a new RU QP may join, by PIDonFEP.
    pub ru_endpoints: FxHashMap<u16, Shared<uet::Endpoint, P>>,
    state: WorkerState<P>,
}

/// What changes while packets are received.
pub struct WorkerState<P: Platform> {
    /// It never has a QP, and so refuses every packet.
    pub stray: Endpoint<uet::Endpoint, P>,
    pub pdcs: Finder,
    /// With `--uet-key`.
    pub decryption: Option<Box<(Opener, ReplayWindows)>>,
    pub rejections: Rejections,
    pub backlog: Backlog,
    pub timers: TimerQueue<EndpointId>,
    pub retired: Vec<EndpointId>,
    pub last_cm_packet: Time,
    /// Threads read the clock before they come here, but time must not go back.
    now: Time,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Step {
    pub has_worked: bool,
    /// See [`crate::transport::Handled::OneSided`].
    pub one_sided: bool,
}

impl<P: Platform> Worker<P> {
    pub fn new(
        directory: &Arc<Directory>,
        cm: Arc<dyn EndpointLock<P>>,
        engine: &Weak<Engine<P>>,
        encryption: Option<&Encryption>,
    ) -> Self {
        let stray = uet::Endpoint::new(uet::Config::default(), directory.clone());
        let state = WorkerState {
            stray: Endpoint::new(stray, EndpointId::Stray, engine),
            pdcs: Finder::new(directory.clone()),
            decryption: encryption.map(|it| Box::new((Opener::new(it), ReplayWindows::default()))),
            rejections: Rejections::default(),
            backlog: Backlog::default(),
            timers: TimerQueue::default(),
            retired: Vec::new(),
            last_cm_packet: Time(0),
            now: Time(0),
        };
        let mut endpoints = EndpointTable::new();
        endpoints.insert(EndpointId::Cm, cm);
        Self { inbox: Default::default(), endpoints, ru_endpoints: FxHashMap::default(), state }
    }

    pub fn deadline(&self) -> Time {
        self.state.timers.earliest()
    }

    pub fn remove(&mut self, id: EndpointId) {
        self.endpoints.remove(id);
        if let EndpointId::Ru(pid_on_fep) = id {
            self.ru_endpoints.remove(&pid_on_fep);
        }
        self.state.timers.set(id, Time::NEVER);
        self.state.backlog.remove(id);
    }

    #[inline]
    fn batch<T>(
        &mut self,
        engine: &Engine<P>,
        now: Time,
        work: impl FnOnce(&mut RxBatch<'_, P>, &mut Inbox<P>) -> T,
    ) -> T {
        let guard = engine.fail_on_panic();
        self.state.now = self.state.now.max(now);
        let mut batch = RxBatch::new(engine, self.state.now, &self.endpoints, &mut self.state);
        let outcome = work(&mut batch, &mut self.inbox);
        batch.finish();
        drop(batch);
        while let Some(id) = self.state.retired.pop() {
            self.remove(id);
        }
        guard.disarm();
        outcome
    }
}

impl<P: Platform> Engine<P> {
    /// Does a bounded amount of what is due; `None` if another thread is doing that.
    #[inline(never)]
    pub(super) fn try_step(&self, now: Time, scope: Scope) -> Option<Step> {
        self.try_step_inline(now, scope)
    }

    #[inline(always)]
    pub(super) fn try_step_inline(&self, now: Time, scope: Scope) -> Option<Step> {
        let mut worker = self.worker.try_lock()?;
        let (guard, state) = (self.fail_on_panic(), &mut worker.state);
        state.now = state.now.max(now);
        // What is kept for a busy endpoint must not be overtaken.
        let (latest, is_clear) = (state.now, state.backlog.is_empty());
        let (short, has_more) = match is_clear && self.links.allows_short() {
            true => self.receive_short(&mut worker, latest),
            false => (Step::default(), true),
        };
        guard.disarm();
        if short.has_worked && self.wait.on_arrival() {
            self.links.wake();
        }
        if has_more
            || scope != Scope::Active
            || worker.deadline() <= now
            || !self.pending.is_empty()
        {
            let Step { has_worked, one_sided } = self.step(&mut worker, now, scope);
            return Some(Step {
                has_worked: has_worked | short.has_worked,
                one_sided: one_sided | short.one_sided,
            });
        }
        Some(short)
    }

    #[inline(never)]
    fn step(&self, worker: &mut Worker<P>, now: Time, scope: Scope) -> Step {
        let deadline = worker.deadline();
        // A peer is blamed only once we have read all that it has sent.
        let scope = match deadline {
            _ if deadline > now => scope,
            _ if now - deadline < OVERDUE => Scope::Each,
            _ => Scope::All,
        };
        worker.batch(self, now, |batch, inbox| {
            let has_received =
                self.links.receive(inbox, scope, &mut |packet| batch.deliver(packet));
            if has_received && self.wait.on_arrival() {
                self.links.wake();
            }
            let has_pending = !self.pending.is_empty();
            if has_pending {
                self.pending.drain(|index| {
                    batch.give_turn(EndpointId::from_index(index, self.links.slot()))
                });
            }
            if deadline <= now && (scope == Scope::All || !has_received) {
                batch.fire_timers();
            }
            Step { has_worked: has_received || has_pending, one_sided: batch.saw_one_sided }
        })
    }

    /// Lets `look` use an endpoint whose transport is a `T`; `None` if there is no such endpoint.
    /// The worker is free between tries, and while it is held the endpoint cannot be destroyed.
    pub(super) fn with_endpoint<T: 'static, R>(
        &self,
        id: EndpointId,
        mut look: impl FnMut(&mut Endpoint<T, P>) -> R,
    ) -> Result<Option<R>> {
        let try_once = || {
            let worker = self.worker.lock();
            let Some(endpoint) = worker.endpoints.get(id) else { return Some(None) };
            let endpoint: &mut dyn Any = &mut *endpoint.try_lock()?;
            Some(endpoint.downcast_mut().map(&mut look))
        };
        self.briefly(try_once)
            .ok_or_else(|| error!(EBUSY, "a thread is stalled inside the QP; try again"))
    }

    /// Receives every packet that has arrived, as a NIC would have by now, and then does `work`.
    pub(super) fn after_arrivals<T>(&self, work: impl FnOnce(&mut RxBatch<'_, P>) -> T) -> T {
        self.worker.lock().batch(self, self.platform.now(), |batch, inbox| {
            batch.retry_backlog();
            self.links.receive(inbox, Scope::All, &mut |packet| batch.deliver(packet));
            work(batch)
        })
    }
}

impl<P: Platform> Receiver<Inbox<P>> for Engine<P> {
    fn inbox(&self) -> impl DerefMut<Target = Inbox<P>> {
        MutexGuard::map(self.worker.lock(), |worker| &mut worker.inbox)
    }

    fn try_inbox(&self) -> Option<impl DerefMut<Target = Inbox<P>>> {
        Some(MutexGuard::map(self.worker.try_lock()?, |worker| &mut worker.inbox))
    }

    /// Packets that came straight to us may have been sent before it.
    fn receive(&self, packet: &Packet<'_>) {
        self.after_arrivals(|batch| batch.deliver(packet));
    }

    fn has(&self, addressee: Addressee) -> bool {
        match addressee {
            Addressee::Qp(number) => {
                self.worker.lock().endpoints.get(EndpointId::Qp(number)).is_some()
                    || self.knows_xrc_qp(number)
            }
            Addressee::Connection(id) => self.cm.lock().transport.manager.has(id),
            Addressee::Pdc { id, peer, peer_id } => {
                self.pdcs.endpoint_with_id(peer, id).is_some_and(|pid| {
                    let has_pdc = |ru: &mut Endpoint<uet::Endpoint, P>| {
                        ru.transport.has_pdc(id, peer, peer_id)
                    };
                    matches!(self.with_endpoint(EndpointId::Ru(pid), has_pdc), Ok(Some(true)))
                })
            }
        }
    }

    fn catch_up(&self) -> bool {
        self.after_arrivals(|batch| !batch.has_busy_endpoint())
    }
}
