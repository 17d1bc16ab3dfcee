//! The end of a device: after a panic, or when the program has closed its descriptors.

use super::{Engine, Platform};
use crate::host::log::warning;
use crate::host::sync::atomic::{AtomicBool, Ordering::SeqCst};
use crate::host::{Result, ensure, thread};
use crate::link::Links;
use crate::verbs::Event;

#[derive(Default)]
pub struct Failure {
    has_panicked: AtomicBool,
}

/// A panic in the worker may have lost packets or timers, whichever thread had it.
pub struct FailOnPanic<'a, P: Platform>(&'a Engine<P>);

impl<P: Platform> FailOnPanic<'_, P> {
    #[inline]
    pub fn disarm(self) {
        std::mem::forget(self);
    }
}

impl<P: Platform> Drop for FailOnPanic<'_, P> {
    fn drop(&mut self) {
        self.0.failure.has_panicked.store(true, SeqCst);
        self.0.links.wake();
    }
}

impl<P: Platform> Engine<P> {
    #[inline]
    pub(super) fn fail_on_panic(&self) -> FailOnPanic<'_, P> {
        FailOnPanic(self)
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.has_panicked.load(SeqCst) || self.platform.has_lost_descriptors()
    }

    pub(super) fn ensure_working(&self) -> Result<()> {
        let name = &self.adapter.info.name;
        ensure!(
            !self.platform.has_lost_descriptors(),
            EIO,
            "the program closed a descriptor of {name}; open it again"
        );
        ensure!(!self.has_failed(), EIO, "{name} has had an internal error; open it again");
        Ok(())
    }

    /// Stops all traffic and flushes every QP, as a NIC's fatal error does. `panic` is the progress
    /// thread's own.
    pub(super) fn fail(&self, panic: Option<String>) {
        let name = &self.adapter.info.name;
        if self.platform.has_lost_descriptors() {
            warning!("the program closed a descriptor of {name}, which stops working");
        } else {
            self.failure.has_panicked.store(true, SeqCst);
            let panic = panic.map(|panic| format!(" ({panic})")).unwrap_or_default();
            warning!("{name} stops working after an internal error{panic}; please report it");
        }
        self.set_port_down(true);
        self.leave_xrc_domains();
        let _ = thread::catch_panic(|| self.port.raise(Event::DeviceFatal));
        for (_, endpoint) in self.worker.lock().endpoints.iter() {
            let _ = thread::catch_panic(|| endpoint.lock().fail());
        }
    }
}
