//! What a process still owes when it exits: a word to its peers, and its counters.

use super::host::OPEN;
use super::{Engine, Platform};
use crate::host::sync::atomic::AtomicBool;
use crate::host::tuning::{EXIT_WAIT, LOCK_WAIT};
use crate::host::{log, stats_dir, thread};
use crate::link::{Links, Scope};
use std::sync::atomic::{AtomicU32, Ordering::*};

/// The process that has opened a device and has not yet been through `at_exit`. A child made by
/// `vfork` shares this memory, so only the process id tells it apart.
static DEBTOR: AtomicU32 = AtomicU32::new(0);

pub(super) fn register() {
    DEBTOR.store(std::process::id(), Relaxed);
}

/// For the very end of the process, after which no verb works.
/// Does nothing in a process that has not opened a device, or when called again.
pub fn at_exit() {
    if DEBTOR.compare_exchange(std::process::id(), 0, Relaxed, Relaxed).is_err() {
        return;
    }
    let _ = std::panic::catch_unwind(|| {
        let mut is_stuck = false;
        let mut open = None;
        thread::wait_until(LOCK_WAIT, || {
            open = OPEN.existing().and_then(|open| open.try_lock());
            open.is_some()
        });
        if let Some(open) = open {
            for device in open.iter().filter_map(|(_, device)| device.upgrade()) {
                is_stuck |= device.thread.is_running() && !device.engine.await_shutdown();
                std::mem::forget(device);
            }
        }
        stats_dir::finish();
        if !is_stuck {
            log::confess();
        }
    });
}

/// The progress thread's part in an exit. The exiting thread may be in a signal handler, above any
/// lock of ours or of `malloc`'s, so all that it does is wait, and not for ever.
#[derive(Default)]
pub struct Shutdown {
    is_wanted: AtomicBool,
    is_done: AtomicBool,
    should_stop: AtomicBool,
}

impl Shutdown {
    pub fn stop(&self) {
        self.should_stop.store(true, SeqCst);
    }

    pub fn should_stop(&self) -> bool {
        self.should_stop.load(SeqCst)
    }
}

impl<P: Platform> Engine<P> {
    fn await_shutdown(&self) -> bool {
        self.shutdown.is_wanted.store(true, SeqCst);
        self.links.wake();
        thread::wait_until(EXIT_WAIT, || self.shutdown.is_done.load(SeqCst) || self.has_failed())
    }

    /// The progress thread calls this whenever it wakes.
    pub(super) fn answer_exit(&self) {
        if self.shutdown.is_wanted.load(SeqCst) && !self.shutdown.is_done.load(SeqCst) {
            self.shut_down();
            self.shutdown.is_done.store(true, SeqCst);
        }
    }

    /// Sends what peers would otherwise wait for in vain.
    pub(super) fn shut_down(&self) {
        if let Some(worker) = self.briefly(|| self.worker.try_lock()) {
            // The disconnections go last, since a peer takes nothing after them.
            for (_, endpoint) in worker.endpoints.iter() {
                if let Some(mut endpoint) = self.briefly(|| endpoint.try_lock()) {
                    endpoint.shut_down(self);
                }
            }
        }
        self.briefly(|| self.links.try_send_delayed());
        // Packets for a local peer that name no slot are waiting in our own ring to be relayed.
        self.briefly(|| self.try_step(self.platform.now(), Scope::All));
        P::after_shutdown(self);
    }
}
