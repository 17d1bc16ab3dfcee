//! What the owners of packets and timers tell the dispatcher, without sharing a lock with it.

use super::Engine;
use crate::host::clock::Time;
use crate::verbs::RuNumber;
use crate::wire::Slot;
use crate::wire::roce::Qpn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    /// A RoCE queue pair, by number.
    Qp(u32),
    /// A UET endpoint, by PIDonFEP.
    Ru(u16),
    /// The connection manager.
    Cm,
    /// What the UET endpoints have in common: the packets that are for none, and the PDC ids.
    Uet,
}

impl Owner {
    const FIRST_RU: usize = Qpn::PER_SLOT as usize;
    const CM: usize = Self::FIRST_RU + RuNumber::PIDS as usize;
    const UET: usize = Self::CM + 1;
    pub const DOORBELLS: usize = Self::UET + 1;

    #[inline]
    pub fn doorbell(self) -> usize {
        match self {
            Self::Qp(number) => (number % Qpn::PER_SLOT) as usize,
            Self::Ru(pid_on_fep) => Self::FIRST_RU + usize::from(pid_on_fep % RuNumber::PIDS),
            Self::Cm => Self::CM,
            Self::Uet => Self::UET,
        }
    }

    pub fn of_doorbell(number: usize, slot: Slot) -> Self {
        match number {
            ..Self::FIRST_RU => Self::Qp(u32::from(slot.number()) * Qpn::PER_SLOT + number as u32),
            Self::FIRST_RU..Self::CM => Self::Ru((number - Self::FIRST_RU) as u16),
            Self::CM => Self::Cm,
            _ => Self::Uet,
        }
    }
}

/// The part of an owner that is outside its lock. Whoever writes here then rings its doorbell.
pub struct Notice {
    owner: Owner,
    /// That of its [`Alarm`], until the dispatcher has read it.
    deadline: AtomicU64,
    /// It should be visited by whoever dispatches next.
    is_urgent: AtomicBool,
    is_gone: AtomicBool,
}

impl Notice {
    pub fn new(owner: Owner) -> Arc<Self> {
        let (is_urgent, is_gone) = Default::default();
        Arc::new(Self { owner, deadline: Time::NEVER.0.into(), is_urgent, is_gone })
    }

    fn ring(&self, engine: &Engine) {
        engine.doorbells.ring(self.owner.doorbell());
    }

    fn urge(&self, engine: &Engine) {
        self.is_urgent.store(true, SeqCst);
        self.ring(engine);
    }

    /// Asks for a visit now.
    pub fn summon(&self, engine: &Engine) {
        self.urge(engine);
        engine.progress.notice_deadline(&engine.links, Time(0));
    }

    /// Call under the lock of the engine's table, as the owner joins it.
    pub fn introduce(&self, engine: &Engine) {
        self.ring(engine);
    }

    /// The same as it leaves.
    pub fn withdraw(&self, engine: &Engine) {
        self.is_gone.store(true, SeqCst);
        self.ring(engine);
    }

    #[inline]
    pub fn is_gone(&self) -> bool {
        self.is_gone.load(SeqCst)
    }

    /// The new deadline, which may be `NEVER`, and whether it is urgent.
    pub fn take(&self) -> (Time, bool) {
        (Time(self.deadline.swap(Time::NEVER.0, SeqCst)), self.is_urgent.swap(false, SeqCst))
    }
}

/// The earliest visit that an owner has asked for. With it, an owner whose deadline keeps moving
/// away asks once per expiry rather than once per packet.
pub struct Alarm {
    pub notice: Arc<Notice>,
    set_for: Time,
}

impl Alarm {
    pub fn new(notice: &Arc<Notice>) -> Self {
        Self { notice: notice.clone(), set_for: Time::NEVER }
    }

    /// The owner only looks again at `deadline`, so no visit is ever cancelled.
    #[inline]
    pub fn set(&mut self, engine: &Engine, deadline: Time, now: Time) {
        // Never now, or firing it could go on for ever.
        let deadline = deadline.max(Time(now.0 + 1));
        if deadline < self.set_for {
            self.set_for = deadline;
            self.notice.deadline.store(deadline.0, SeqCst);
            self.notice.ring(engine);
            engine.progress.notice_deadline(&engine.links, deadline);
        }
    }

    /// Asks for a visit when a thread next polls, and at `deadline` if none does.
    pub fn set_for_next_poll(&mut self, engine: &Engine, deadline: Time, now: Time) {
        self.notice.urge(engine);
        self.set(engine, deadline, now);
    }

    /// Call on each visit that may be for it.
    pub fn take_if_due(&mut self, now: Time) -> bool {
        let is_due = self.set_for <= now;
        if is_due {
            self.set_for = Time::NEVER;
        }
        is_due
    }
}
