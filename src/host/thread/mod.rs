//! Our threads and the application's: signals, cancellation and scheduling.

mod count;
mod signals;

pub use count::find_count;
pub use signals::{NoSignals, without_write_signals};

use super::fd::{self, syscall};
use super::fork::Generation;
use super::tuning::{FORCED_YIELD, FORK_WAIT, TIME_SLICE, TIMER_SLACK};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::cell::Cell;
use std::io;
use std::num::NonZero;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Once};
use std::thread::JoinHandle;
use std::time::Duration;

unsafe extern "C" {
    fn pthread_setcancelstate(state: libc::c_int, old: *mut libc::c_int) -> libc::c_int;
}

/// Holds off cancellation of the calling thread, for calls into libibverbs or another provider.
/// Our own calls of libc need none: see `standin/hooks/imports.c`.
pub struct NoCancel(libc::c_int);

impl NoCancel {
    pub fn begin() -> Self {
        const PTHREAD_CANCEL_DISABLE: libc::c_int = 1;
        let mut old = 0;
        // SAFETY: `old` is a valid place for the result.
        unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut old) };
        Self(old)
    }
}

impl Drop for NoCancel {
    fn drop(&mut self) {
        // SAFETY: restores a state that the same function reported.
        unsafe { pthread_setcancelstate(self.0, &mut 0) };
    }
}

/// Starts a thread that never takes one of the application's signals, and does not keep its process
/// alive.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let _guard = NoSignals::begin();
    // Not on the new thread: if the program forked meanwhile, its child would wait for it for ever.
    set_panic_hook();
    // The caller may be a thread that is not counted.
    count::add();
    let has_started = Arc::new(AtomicBool::new(false));
    let flag = has_started.clone();
    let spawned =
        std::thread::Builder::new().name(name.into()).stack_size(stack_size()).spawn(move || {
            let _count = count::AddAtEnd;
            flag.store(true, Relaxed);
            work();
        });
    if spawned.is_ok() {
        count::remove();
        // The program may fork next, and a sanitizer holds locks of its own while a thread starts.
        wait_until(FORK_WAIT, || has_started.load(Relaxed));
    }
    count::remove();
    spawned
}

/// A forked child asks for more than its parent did, and for less than a quarter of the usual 8 MiB,
/// so that glibc does not give it the stack of a thread that it has lost. The new thread would have
/// that one's id, at which GCC's ThreadSanitizer ends the process.
fn stack_size() -> usize {
    (1 << 20) + Generation::current().depth() as usize % 16 * (64 << 10)
}

thread_local!(static CAUGHT: Cell<Option<String>> = const { Cell::new(None) });

fn set_panic_hook() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| match CAUGHT.try_with(Cell::take) {
            Ok(Some(_)) => CAUGHT.set(Some(info.to_string().replace('\n', " "))),
            _ => usual(info),
        }));
    });
}

/// Gives a panic's message and place as one line, which nothing has printed.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    set_panic_hook();
    let outer = CAUGHT.replace(Some(String::new()));
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    let message = CAUGHT.replace(outer);
    outcome.map_err(|_| message.unwrap_or_default())
}

/// Lets other threads have the CPU. A real-time thread has to sleep for that, since its yield
/// passes over all of lower priority.
pub fn yield_now() {
    if is_real_time() { fd::sleep(FORCED_YIELD) } else { std::thread::yield_now() }
}

/// Waits for another thread to end a short step, and returns whether it has. Async-signal-safe.
///
/// There is a limit because the caller may be a signal handler, above that very step. It counts
/// our own sleeps, so time in which the process was stopped does not count.
#[inline]
pub fn wait_until(limit: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    is_done() || keep_waiting(limit, is_done)
}

#[cold]
fn keep_waiting(limit: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    const SPINS: u128 = 200;
    (0..SPINS + limit.as_nanos() / FORCED_YIELD.as_nanos()).any(|round| {
        if round < SPINS {
            std::hint::spin_loop()
        } else {
            fd::sleep(FORCED_YIELD)
        }
        is_done()
    })
}

/// Asks for the shortest time slice, with which a waking thread preempts one that spins, and
/// for punctual timers. Kernels before 6.12 ignore the first.
pub fn prefer_latency() {
    const SLICE_NS: u64 = TIME_SLICE.as_nanos() as u64;
    const TIMER_SLACK_NS: u64 = TIMER_SLACK.as_nanos() as u64;
    // SAFETY: `attributes` is a plain C structure of the size given; the rest are integers.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&attributes);
        if syscall!(SYS_sched_getattr, 0, &raw mut attributes, size, 0).is_ok() {
            attributes.sched_runtime = SLICE_NS;
            let _ = syscall!(SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
    let _ = rustix::thread::set_current_timer_slack(NonZero::new(TIMER_SLACK_NS));
}

/// From now on, waking the calling thread takes no CPU from a thread that is running.
pub fn never_preempt() {
    let priority = libc::sched_param { sched_priority: 0 };
    // SAFETY: the kernel only reads `priority`.
    let _ = unsafe { syscall!(SYS_sched_setscheduler, 0, libc::SCHED_BATCH, &raw const priority) };
}

/// Whether the calling thread may run on more than one.
pub fn has_several_cpus() -> bool {
    sched_getaffinity(None).is_ok_and(|cpus| cpus.count() > 1)
}

pub fn own_cpu() -> usize {
    // SAFETY: the call has no arguments.
    unsafe { libc::sched_getcpu() as usize }
}

/// If the calling thread is on `cpu`, moves it to another of those that it may use.
pub fn leave_cpu(cpu: usize) {
    if own_cpu() == cpu
        && cpu < CpuSet::MAX_CPU
        && let Ok(all) = sched_getaffinity(None)
    {
        let mut others = all;
        others.unset(cpu);
        // The move can take a while, in which the program may choose other CPUs for all its threads.
        if sched_setaffinity(None, &others).and_then(|()| sched_getaffinity(None)) == Ok(others) {
            let _ = sched_setaffinity(None, &all);
        }
    }
}

/// Whether the calling thread's policy is `SCHED_FIFO`, `SCHED_RR` or `SCHED_DEADLINE`.
pub fn is_real_time() -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { syscall!(SYS_sched_getscheduler, 0) }.is_ok_and(|policy| {
        let policy = policy as libc::c_int & !libc::SCHED_RESET_ON_FORK;
        matches!(policy, libc::SCHED_FIFO | libc::SCHED_RR | libc::SCHED_DEADLINE)
    })
}

/// Tells the calling thread from the others that are alive.
pub fn own_id() -> usize {
    // SAFETY: the call has no arguments and cannot fail.
    unsafe { libc::pthread_self() as usize }
}

pub fn effective_uid() -> u32 {
    // SAFETY: the call has no arguments and cannot fail.
    unsafe { libc::geteuid() }
}
