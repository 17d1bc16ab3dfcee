//! Who does the worker's steps: a poll that finds its CQ empty, or the progress thread.

use super::backoff::Action;
use super::worker::Step;
use super::{Engine, Platform};
use crate::host::clock::Time;
use crate::host::thread;
use crate::host::tuning::{
    DESCHEDULED, FORCED_YIELD, LINGER, LONGEST_NAP, NAP, OVERDUE, SPIN, YIELDS_FAIL, retry_delay,
};
use crate::link::{Links, Scope, Sleep};
use crate::verbs::Cq;
use std::time::Duration;

/// A yield that took long shows that the thread shares its CPU. It then does not linger for this
/// many times as long, so that finding out again costs little.
const NO_LINGER_FACTOR: u32 = 32;

impl<P: Platform> Engine<P> {
    /// The work of a poll that found its CQ empty.
    #[inline(never)]
    pub(super) fn assist(&self, cq: &Cq) {
        let now = self.platform.now();
        let step = self.try_step_inline(now, Scope::Active);
        let completions = cq.backlog();
        if completions == 0 {
            return self.assist_further(cq, now, step);
        }
        self.count_poll(now, completions);
        self.platform.with_backoff(|backoff| backoff.found_work(now, true));
        if step.is_some_and(|step| !step.one_sided) {
            self.await_reply(cq, now);
        }
    }

    #[inline(always)]
    fn count_poll(&self, now: Time, completions: u64) {
        self.wait.count_polls(1 + completions);
        if self.wait.may_extend_nap(now, const { NAP.checked_div(2).unwrap() }) {
            self.links.end_nap_in(NAP);
        }
    }

    /// For a poll whose first step has brought no completion.
    #[inline(never)]
    fn assist_further(&self, cq: &Cq, now: Time, step: Option<Step>) {
        // What came may have been an ACK, with the program's message behind it.
        let has_worked = step.is_some_and(|step| step.has_worked);
        let last_step = if has_worked { self.try_step(now, Scope::Active) } else { step };
        if last_step.is_none() && cq.expects_completion() {
            self.await_completion(cq, now);
        }
        let completions = cq.backlog();
        self.count_poll(now, completions);
        if completions > 0 || has_worked {
            return self.platform.with_backoff(|backoff| backoff.found_work(now, completions > 0));
        }
        match self.platform.with_backoff(|backoff| backoff.found_nothing(now, step.is_none())) {
            Action::Spin => return,
            Action::WakePeers => return self.links.wake_napping_peers(true),
            Action::SleepIfRealTime if !self.platform.is_real_time() => return,
            Action::Yield => self.platform.yield_now(),
            Action::SleepIfRealTime => self.platform.sleep(FORCED_YIELD),
            Action::Sleep(time) => self.platform.sleep(time),
        }
        if step.is_none() {
            let now = self.platform.now();
            self.platform.with_backoff(|backoff| backoff.resume(now));
        }
    }

    /// Another thread is between sending an ACK and adding its completion. With a NIC the receiver
    /// has its completion by the time that the sender has, and programs rely on that.
    #[cold]
    fn await_completion(&self, cq: &Cq, since: Time) {
        let mut now = since;
        while cq.expects_completion()
            && cq.backlog() == 0
            && now - since < DESCHEDULED
            && self.try_step(now, Scope::Active).is_none()
        {
            match now - since {
                waited if waited < SPIN => {}
                waited if waited < YIELDS_FAIL => self.platform.yield_now(),
                waited => self.platform.sleep(retry_delay(waited)),
            }
            now = self.platform.now();
        }
    }

    /// The progress thread's whole life.
    pub(super) fn run(&self) {
        let mut control = Default::default();
        let panic =
            thread::catch_panic(|| self.work_and_wait(&mut control, || self.has_failed())).err();
        if panic.is_some() || self.has_failed() {
            self.fail(panic);
            // It goes on with its port down, so that peers do not take the process for a stopped one
            // and rdma_cm's calls time out.
            let has_no_links = || self.platform.has_lost_descriptors();
            let _ = thread::catch_panic(|| self.work_and_wait(&mut control, has_no_links));
        }
    }

    fn work_and_wait(
        &self,
        control: &mut <P::Links as Links>::Control,
        must_end: impl Fn() -> bool,
    ) {
        let (mut polls_counted_at, mut lingers_from) = Default::default();
        let mut scope = Scope::Each;
        while !self.shutdown.should_stop() && !must_end() {
            let has_more = self.work(scope, &mut lingers_from);
            self.links.serve(control, self);
            P::serve(self);
            self.look_for_xrc_news();
            self.answer_exit();

            let (sleep, timeout) = self.plan_sleep(has_more);
            let now = self.platform.now();
            if now - polls_counted_at >= NAP {
                polls_counted_at = now;
                self.wait.forget_polls();
            }
            scope = self.links.wait(control, self, sleep, timeout);
            self.wait.end();
            P::after_sleeping(self, now);
        }
    }

    fn plan_sleep(&self, has_more: bool) -> (Sleep, Option<Duration>) {
        if self.wait.announce() == Sleep::Nap {
            self.links.end_nap_in(NAP);
            return (Sleep::Nap, Some(LONGEST_NAP));
        }
        let worker = self.worker.lock();
        if has_more || !self.pending.is_empty() {
            self.wait.end();
            return (Sleep::Awake, Some(Duration::ZERO));
        }
        let deadline = worker.deadline();
        self.wait.watch_until(deadline);
        drop(worker);
        (Sleep::Watch, (deadline != Time::NEVER).then(|| deadline - self.platform.now()))
    }

    /// Works until nothing is left or the program takes over. If the program is not polling, it
    /// lingers for the next packet. Returns true if it has to stop before that.
    fn work(&self, mut scope: Scope, lingers_from: &mut Time) -> bool {
        let (start, polls) = (self.platform.now(), self.wait.recent_polls());
        let (mut now, mut idle_from, mut next_yield) = (start, None, start);
        loop {
            let Some(Step { has_worked, one_sided }) = self.try_step(now, scope) else {
                if scope == Scope::Each {
                    // A socket that the holder does not read would end every sleep at once.
                    drop(self.worker.lock());
                }
                return false;
            };
            if one_sided {
                self.wait.served_one_sided();
                self.reply.served_one_sided();
            }
            if self.wait.recent_polls() > polls || self.wait.may_nap() {
                return false;
            }
            (now, scope) = (self.platform.now(), Scope::Active);
            if has_worked {
                idle_from = Some(now);
            } else if polls > 0
                || now < *lingers_from
                || idle_from.is_none_or(|from| now - from > LINGER)
            {
                return false;
            } else if now >= next_yield {
                self.platform.yield_now();
                let before = std::mem::replace(&mut now, self.platform.now());
                if now - before > LINGER {
                    *lingers_from = now + (now - before).min(NAP) * NO_LINGER_FACTOR;
                }
                next_yield = now + SPIN;
            }
            if now - start > OVERDUE {
                return true;
            }
        }
    }
}
