//! A RoCE queue pair at work: its state machine, joined to a link, a budget and a timer.

use super::budget::Budget;
use super::cork::{self, Cork, Verdict};
use super::notice::{Alarm, Notice, Owner};
use super::{Engine, Visit, timers};
use crate::host::clock::Time;
use crate::host::sync::Mutex;
use crate::link::{Capacity, RouteCache};
use crate::transport::roce::{RoceQp, Window};
use crate::verbs::QpType;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

/// UC and UD send this many packets at a time, so that a long message does not keep the caller
/// from receiving.
const UNRELIABLE_TURN: Window = Window { packets: 256, ack_every: 0, lossless: false };

pub struct Station {
    /// Empty once the QP has been destroyed.
    pub active: Mutex<Option<Active>>,
    pub notice: Arc<Notice>,
    /// Its turn at the budget came while it was busy.
    missed_turn: AtomicBool,
}

pub struct Active {
    pub roce: RoceQp,
    pub route: RouteCache,
    /// Since when the link has waited for the program to post a receive.
    pub starved_since: Option<Time>,
    /// RC only, from RTR on.
    budget: Option<Arc<Budget>>,
    /// Our part of the budget.
    held: u32,
    is_waiting: bool,
    blocked_since: Option<Time>,
    alarm: Alarm,
    cork: Cork,
    station: Weak<Station>,
}

impl Station {
    pub fn new(roce: RoceQp) -> Arc<Self> {
        let notice = Notice::new(Owner::Qp(roce.qp.number));
        Arc::new_cyclic(|station| {
            let active = Active {
                roce,
                route: RouteCache::default(),
                starved_since: None,
                budget: None,
                held: 0,
                is_waiting: false,
                blocked_since: None,
                alarm: Alarm::new(&notice),
                cork: Cork::default(),
                station: station.clone(),
            };
            Self { active: Mutex::new(Some(active)), notice, missed_turn: false.into() }
        })
    }

    /// Lets `change` act on the QP, then sends what it can.
    pub fn run(&self, visit: Visit<'_>, change: impl FnOnce(&mut Active)) {
        let turns = self.active.lock().as_mut().and_then(|active| {
            change(active);
            active.transmit(visit, false)
        });
        Turns::give(turns, visit);
    }
}

/// A budget with room for the QPs that wait for it. They run once the caller holds no QP.
#[must_use]
pub struct Turns(Arc<Budget>);

impl Turns {
    #[inline]
    pub fn give(turns: Option<Self>, visit: Visit<'_>) {
        if let Some(turns) = turns {
            turns.go_round(visit);
        }
    }

    fn go_round(self, visit: Visit<'_>) {
        while let Some(next) = self.0.next_turn() {
            let Some(station) = next.upgrade() else { continue };
            let Some(mut guard) = station.active.try_lock_briefly() else {
                station.missed_turn.store(true, SeqCst);
                station.notice.summon(visit.engine);
                continue;
            };
            if let Some(active) = guard.as_mut()
                && active.budget.as_ref().is_some_and(|budget| Arc::ptr_eq(budget, &self.0))
            {
                // This loop gives the turns that follow.
                drop(active.transmit(visit, true));
            }
        }
    }
}

impl Active {
    /// Joins the budget for the QP's peer, after a change of state or of peer.
    pub fn reconnect(&mut self, engine: &Engine) -> Option<Turns> {
        let path = self.roce.path().filter(|_| self.roce.qp.kind == QpType::Rc);
        let budget = path.map(|path| engine.budgets.for_path(&engine.links, path));
        if budget.as_ref().map(Arc::as_ptr) == self.budget.as_ref().map(Arc::as_ptr) {
            return None;
        }
        let turns = self.leave_budget();
        self.budget = budget;
        turns
    }

    pub fn leave_budget(&mut self) -> Option<Turns> {
        let budget = self.budget.take()?;
        budget.settle(std::mem::take(&mut self.held), 0);
        self.is_waiting = false;
        Some(Turns(budget))
    }

    /// Does what its timer, or a turn that it missed, may have brought the dispatcher here for.
    pub fn catch_up(&mut self, visit: Visit<'_>) -> Option<Turns> {
        if self.alarm.take_if_due(visit.now) {
            self.roce.expire(visit.now);
        }
        let has_turn = self.station.upgrade().is_some_and(|it| it.missed_turn.swap(false, SeqCst));
        self.transmit(visit, has_turn)
    }

    /// Sends the requests that have just been posted, or lets them wait for more.
    #[inline]
    pub fn after_post(&mut self, engine: &Engine, count: u32) -> Option<Turns> {
        self.roce.posted();
        let uses_ring =
            self.budget.as_ref().map_or(self.route.is_shared_memory(), |b| b.is_shared_memory());
        match self.cork.posted(count, self.cork.time(), uses_ring) {
            Verdict::Send(sending) => {
                self.roce.answer_at(sending.now);
                let turns = self.transmit(engine.visit_at(sending.now), false);
                self.cork.sent(sending);
                return turns;
            }
            Verdict::StartWaiting(now) => {
                self.alarm.set_for_next_poll(engine, now + cork::WAIT, now);
            }
            Verdict::Wait => {}
        }
        None
    }

    /// Sends what is due and allowed, and sets the timer for what is not.
    #[inline]
    pub fn transmit(&mut self, visit: Visit<'_>, has_turn: bool) -> Option<Turns> {
        let Visit { engine, now, .. } = visit;
        self.is_waiting &= !has_turn;
        let cost = Capacity::cost(self.roce.qp.attr.mtu());
        self.account(cost, now);
        self.cork.release();
        if self.roce.is_quiet(now) {
            self.blocked_since = None;
            return self.wait_until(engine, self.roce.deadline(), now);
        }
        let mut window =
            self.budget.as_ref().map_or(UNRELIABLE_TURN, |b| b.window(self.held, cost, has_turn));
        window.lossless &= !engine.links.tap.is_lossy();
        let before = self.roce.in_flight();

        let mut out = visit.transmitter(&mut self.route);
        if self.roce.responses_lead() {
            self.roce.send_responses(now, &mut out);
        }
        let has_more = self.roce.send_requests(now, window, &mut out);
        let mut is_blocked = self.roce.send_responses(now, &mut out);
        let made_progress = out.has_sent();
        drop(out);
        self.account(cost, now);

        match &self.budget {
            Some(budget)
                if has_more && self.roce.in_flight().saturating_sub(before) >= window.packets =>
            {
                if !std::mem::replace(&mut self.is_waiting, true) {
                    budget.wait(self.station.clone(), has_turn && window.packets == 0);
                }
            }
            _ => is_blocked |= has_more,
        }
        let mut deadline = self.roce.deadline();
        if is_blocked {
            let since = self.blocked_since.filter(|_| !made_progress).unwrap_or(now);
            let retry = timers::retry_time(since, now);
            // An ACK that is due and blocked waits for the retry too.
            deadline = if deadline <= now { retry } else { deadline.min(retry) };
            self.blocked_since = Some(since);
        } else {
            self.blocked_since = None;
        }
        self.wait_until(engine, deadline, now)
    }

    #[inline]
    fn wait_until(&mut self, engine: &Engine, deadline: Time, now: Time) -> Option<Turns> {
        self.alarm.set(engine, deadline, now);
        self.budget.as_ref().filter(|budget| budget.has_turn_to_give()).cloned().map(Turns)
    }

    /// Brings our part of the budget up to date.
    #[inline]
    fn account(&mut self, cost: u32, now: Time) {
        let Some(budget) = &self.budget else { return };
        let held = self.roce.in_flight().saturating_mul(cost);
        match self.roce.take_loss() {
            Some(loss) => budget.cut(loss, now),
            None if held < self.held => budget.reward(self.held - held),
            None => {}
        }
        if held != self.held {
            budget.settle(std::mem::replace(&mut self.held, held), held);
        }
    }

    /// Sends the ACK that is owed and the requests that were held back, before the QP stops.
    pub fn settle_debts(&mut self, engine: &Engine) -> Option<Turns> {
        self.roce.hurry_ack();
        self.transmit(engine.visit(), false)
    }
}
