//! A second thread for long pulls, on a CPU that would be idle or polling in vain.
//!
//! The puller offers it one half and copies the other. If the offer still stands by then, it copies
//! that half too. So it never waits for the thread to get a CPU, only for a copy that has begun.

use super::pull::{Pull, PullError};
use crate::host::clock;
use crate::host::counters::{Counter, PROCESS};
use crate::host::sync::Mutex;
use crate::host::thread;
use crate::host::tuning::LINGER;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::{JoinHandle, Thread};

/// In a shorter pull, the second system call and the hand-over cost what the second thread saves.
const LEAST_LEN: usize = 512 << 10;

/// What the pullers of a device share with its [`CopyThread`].
#[derive(Debug, Default)]
pub struct Copier {
    /// The thread holds the lock while it copies.
    half: Mutex<Half>,
    /// It looks here first, so that it is never preempted with the lock and nothing to do.
    has_offer: AtomicBool,
    /// A pull that follows the last within half of that one's time shows a puller that is the bottleneck.
    /// Otherwise the other CPU is needed for the peer's part, and sharing it makes both slower.
    stream_until: AtomicU64,
    pullers_cpu: AtomicUsize,
    is_wanted: AtomicBool,
    should_stop: AtomicBool,
    /// `None` if there will be none.
    thread: OnceLock<Option<Thread>>,
}

#[derive(Debug, Default)]
enum Half {
    #[default]
    None,
    Offered(Pull<'static>),
    Done(Result<(), PullError>),
}

// SAFETY: a `Dest` may be written from any thread.
unsafe impl Send for Half {}

impl Half {
    fn finish(&mut self) -> Option<Result<(), PullError>> {
        match std::mem::take(self) {
            Self::None => None,
            Self::Offered(pull) => Some(pull.run()),
            Self::Done(outcome) => Some(outcome),
        }
    }
}

impl Copier {
    pub(super) fn pull(&self, mut pull: Pull<'_>) -> Result<(), PullError> {
        if pull.len() < LEAST_LEN {
            return pull.run();
        }
        let start = clock::now();
        let is_stream = start.0 < self.stream_until.load(Relaxed);
        self.is_wanted.fetch_or(is_stream, Relaxed);
        // A real-time thread must not wait for an ordinary one.
        let is_shared =
            is_stream && matches!(self.thread.get(), Some(Some(_))) && !thread::is_real_time();
        let outcome = if is_shared { self.share(pull.take_half(), pull) } else { pull.run() };
        let end = clock::now();
        self.stream_until.store((end + (end - start) / 2).0, Relaxed);
        outcome
    }

    /// Whether a [`CopyThread`] should be started. A copy must not allocate, so it cannot do that itself.
    #[inline]
    pub fn needs_thread(&self) -> bool {
        self.is_wanted.load(Relaxed) && self.thread.get().is_none()
    }

    /// Fails if either does.
    fn share(&self, theirs: Pull<'_>, ours: Pull<'_>) -> Result<(), PullError> {
        let Some(mut half) = self.half.try_lock().filter(|half| matches!(**half, Half::None))
        else {
            return theirs.run().and_then(|()| ours.run());
        };
        // SAFETY: the offer is taken back or seen to be done below, and nothing until then panics.
        *half = Half::Offered(unsafe { std::mem::transmute::<Pull<'_>, Pull<'static>>(theirs) });
        drop(half);
        self.pullers_cpu.store(thread::own_cpu(), Relaxed);
        self.has_offer.store(true, Relaxed);
        self.thread.get().and_then(Option::as_ref).inspect(|thread| thread.unpark());
        let outcome = ours.run();
        self.has_offer.store(false, Relaxed);
        let mut half = linger(|| self.half.try_lock()).unwrap_or_else(|| self.half.lock());
        outcome.and(half.finish().unwrap_or(Err(PullError::Recalled)))
    }

    fn run(&self) {
        while !self.should_stop.load(Relaxed) {
            // While all CPUs are busy, the scheduler may leave it waiting behind the puller.
            thread::leave_cpu(self.pullers_cpu.load(Relaxed));
            let offer = || self.has_offer.swap(false, Relaxed).then(|| self.half.try_lock())?;
            let Some(mut half) = linger(offer) else {
                std::thread::park();
                continue;
            };
            if let Half::Offered(pull) = &*half {
                let len = pull.len() as u64;
                *half = half.finish().map_or(Half::None, Half::Done);
                if matches!(*half, Half::Done(Ok(()))) {
                    PROCESS.add(Counter::CopyThreadBytes, len);
                }
            }
            drop(half);
            thread::yield_now();
        }
    }
}

/// Keeps trying for about as long as a sleep and a wake-up would take.
fn linger<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let until = clock::now() + LINGER;
    loop {
        match attempt() {
            None if clock::now() < until => thread::yield_now(),
            outcome => return outcome,
        }
    }
}

/// Dropping it ends the thread.
pub struct CopyThread {
    copier: Arc<Copier>,
    handle: Option<JoinHandle<()>>,
}

impl CopyThread {
    /// It has no thread if the caller has only one CPU, or if none can be had.
    pub fn start(copier: &Arc<Copier>) -> Self {
        let its_copier = copier.clone();
        let work = move || {
            thread::never_preempt();
            its_copier.run();
        };
        let can_help = thread::has_several_cpus();
        let handle = can_help.then(|| thread::spawn("ferrule-copy", work).ok()).flatten();
        copier.thread.get_or_init(|| handle.as_ref().map(|handle| handle.thread().clone()));
        Self { copier: copier.clone(), handle }
    }
}

impl Drop for CopyThread {
    fn drop(&mut self) {
        self.copier.should_stop.store(true, Relaxed);
        if let Some(handle) = self.handle.take() {
            handle.thread().unpark();
            let _ = handle.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{Dest, Guard};

    #[test]
    fn a_shared_pull_is_whole_and_needs_its_guards_whoever_copies() {
        let (copier, guard) = (Arc::<Copier>::default(), Guard::unique());
        let _thread = CopyThread::start(&copier);
        let mut random = fastrand::Rng::with_seed(1);
        let (mut from, mut to) = (vec![0; 4 * LEAST_LEN], vec![0; 2 * LEAST_LEN]);
        random.fill(&mut from);
        for round in 0..200 {
            let (start, len) = (random.usize(..LEAST_LEN), random.usize(LEAST_LEN..2 * LEAST_LEN));
            let (from, stamps) = (&from[start..start + len], [guard.stamp(); 2]);
            let is_recalled = round % 4 == 0;
            if is_recalled {
                guard.recall();
            }
            let (body, end) = to[..len].split_at_mut(len - 8);
            let (pid, parts) = (std::process::id(), [body, end].map(Dest::from));
            let mut pull = Pull { pid, address: from.as_ptr() as u64, parts, stamps };
            let outcome = copier.share(pull.take_half(), pull);
            assert_eq!(outcome.err(), is_recalled.then_some(PullError::Recalled));
            assert!(is_recalled || to[..len] == *from, "round {round}");
        }
    }
}
