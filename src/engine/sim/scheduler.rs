//! Simulated threads, which take turns on one real thread in the order of their virtual times.
//!
//! Each has a CPU of its own, and may lose it for a while at every lock, atomic and clock reading.

use crate::engine::backoff::PollBackoff;
use crate::host::clock::Time;
use crate::host::preemption::SWITCH;
use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, Yielder};
use std::cell::RefCell;
use std::time::Duration;

/// A schedule that takes more switches than this has a thread that spins or waits in vain.
const MOST_SWITCHES: u64 = 20_000_000;
/// A thread keeps running until another is this far behind it, which saves switches.
const SKEW: u64 = 200;

pub type ThreadId = usize;

struct Thread {
    /// Taken while it runs, and gone once it has ended.
    coroutine: Option<Coroutine<(), (), ()>>,
    yielder: *const Yielder<(), ()>,
    process: usize,
    ready_at: Time,
    /// Whether `wake` may end its sleep.
    is_parked: bool,
    backoff: PollBackoff,
}

/// How often a thread is preempted, as one in so many points, and the longest time.
#[derive(Clone, Copy)]
pub struct Preemption {
    pub one_in: u32,
    pub longest: Duration,
}

#[derive(Default)]
struct Scheduler {
    now: Time,
    random: fastrand::Rng,
    preemption: Option<Preemption>,
    threads: Vec<Thread>,
    current: ThreadId,
    /// When the earliest of the other threads is ready.
    others_at: Time,
    /// By process. One that was killed stays stopped until the schedule ends.
    stopped_until: Vec<Time>,
    stacks: Vec<DefaultStack>,
}

thread_local! {
    static SCHEDULER: RefCell<Scheduler> = RefCell::default();
}

fn with<T>(action: impl FnOnce(&mut Scheduler) -> T) -> T {
    SCHEDULER.with_borrow_mut(action)
}

impl Scheduler {
    fn ready_at(&self, thread: &Thread) -> Time {
        thread.ready_at.max(self.stopped_until.get(thread.process).copied().unwrap_or_default())
    }

    /// Makes the earliest thread the current one. `None` if all have ended.
    fn pick(&mut self) -> Option<Coroutine<(), (), ()>> {
        let live =
            || self.threads.iter().enumerate().filter(|(_, thread)| thread.coroutine.is_some());
        let (time, id) = live().map(|(id, thread)| (self.ready_at(thread), id)).min()?;
        assert!(time != Time::NEVER, "every thread waits for ever");
        let others =
            live().filter(|&(other, _)| other != id).map(|(_, thread)| self.ready_at(thread)).min();
        (self.now, self.current, self.others_at) =
            (self.now.max(time), id, others.unwrap_or(Time::NEVER));
        self.threads[id].is_parked = false;
        self.threads[id].coroutine.take()
    }
}

/// Runs `scenario` as the first thread, until all threads have ended.
pub fn play(seed: u64, scenario: fn()) {
    struct Abandon;
    impl Drop for Abandon {
        fn drop(&mut self) {
            SWITCH.set(None);
            // After a failure, their destructors would wait for each other's locks.
            with(|it| it.threads.drain(..).for_each(|thread| std::mem::forget(thread.coroutine)));
        }
    }
    let _guard = Abandon;
    with(|it| {
        let stacks = std::mem::take(&mut it.stacks);
        *it = Scheduler {
            now: Time(1_000_000_000),
            random: fastrand::Rng::with_seed(seed),
            stacks,
            ..Scheduler::default()
        };
    });
    spawn(usize::MAX, scenario);
    SWITCH.set(Some(switch));
    for _ in 0..MOST_SWITCHES {
        let Some(mut coroutine) = with(Scheduler::pick) else { return };
        coroutine.resume(());
        with(|it| match coroutine.done() {
            true => it.stacks.push(coroutine.into_stack()),
            false => it.threads[it.current].coroutine = Some(coroutine),
        });
    }
    panic!("the schedule does not end");
}

pub fn spawn(process: usize, body: impl FnOnce() + 'static) -> ThreadId {
    with(|it| {
        let stack = it.stacks.pop().unwrap_or_default();
        let coroutine = Coroutine::with_stack(stack, |yielder: &Yielder<(), ()>, ()| {
            with(|it| it.threads[it.current].yielder = yielder);
            body();
        });
        let (yielder, backoff) = (std::ptr::null(), PollBackoff::NEW);
        it.threads.push(Thread {
            coroutine: Some(coroutine),
            yielder,
            process,
            ready_at: it.now,
            is_parked: false,
            backoff,
        });
        it.others_at = it.now;
        it.threads.len() - 1
    })
}

fn suspend(until: Time, is_parked: bool) {
    let yielder = with(|it| {
        if until.0.saturating_sub(SKEW) <= it.others_at.0 && until != Time::NEVER && !is_parked {
            it.now = it.now.max(until);
            return None;
        }
        let thread = &mut it.threads[it.current];
        (thread.ready_at, thread.is_parked) = (until, is_parked);
        Some(thread.yielder)
    });
    // SAFETY: it is that of the running coroutine, on whose stack it lives until that ends.
    yielder.inspect(|&yielder| unsafe { &*yielder }.suspend(()));
}

fn switch(failed_tries: u32) {
    if std::thread::panicking() {
        return;
    }
    let until = with(|it| {
        let preempted = it.preemption.filter(|preemption| it.random.u32(..preemption.one_in) == 0);
        let away = match preempted {
            Some(preemption) => preemption.longest.as_nanos() as u64 >> it.random.u32(..16),
            None if failed_tries > 0 => 100 << (failed_tries / 2).min(14),
            None => it.random.u64(5..40),
        };
        Time(it.now.0 + away)
    });
    suspend(until, false);
}

/// A point at which the thread may be preempted.
pub fn point() {
    SWITCH.get().inspect(|switch| switch(0));
}

pub fn now() -> Time {
    with(|it| it.now)
}

pub fn random<T>(draw: impl FnOnce(&mut fastrand::Rng) -> T) -> T {
    with(|it| draw(&mut it.random))
}

pub fn one_of<T: Copy>(choices: &[T]) -> T {
    choices[random(|random| random.usize(..choices.len()))]
}

pub fn one_in(count: u32) -> bool {
    random(|random| random.u32(..count) == 0)
}

/// Times of every order of magnitude up to `longest`.
pub fn any_time(longest: Duration) -> Duration {
    random(|random| longest.mul_f64(random.f64()) / (1 << random.u32(..16)))
}

pub fn set_preemption(preemption: Option<Preemption>) {
    with(|it| it.preemption = preemption);
}

pub fn sleep(time: Duration) {
    suspend(now() + time, false);
}

pub fn current() -> ThreadId {
    with(|it| it.current)
}

/// Sleeps until `deadline`, or an earlier time given to `wake`.
pub fn park(deadline: Time) {
    suspend(deadline, true);
}

pub fn wake(thread: ThreadId, time: Time) {
    with(|it| {
        if it.threads[thread].is_parked {
            it.threads[thread].ready_at = it.threads[thread].ready_at.min(time);
            it.others_at = it.others_at.min(time);
        }
    });
}

/// Stops every thread of a process where it is, the caller's too; `Time(0)` lets them go on.
pub fn stop(process: usize, until: Time) {
    let is_own = with(|it| {
        it.stopped_until.resize(it.stopped_until.len().max(process + 1), Time(0));
        (it.stopped_until[process], it.others_at) = (until, it.now);
        it.threads[it.current].process == process
    });
    if is_own {
        sleep(Duration::from_micros(1));
    }
}

pub fn join(thread: ThreadId) {
    let start = now();
    while with(|it| it.threads[thread].coroutine.is_some()) {
        sleep(Duration::from_micros(20).max((now() - start) / 8));
    }
}

pub fn with_backoff<T>(action: impl FnOnce(&mut PollBackoff) -> T) -> T {
    with(|it| action(&mut it.threads[it.current].backoff))
}
