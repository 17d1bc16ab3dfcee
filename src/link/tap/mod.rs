//! The tap: faults on purpose, capture, and a port that is down.
//!
//! Every packet of every link and protocol passes one test, [`Tap::is_on`], in each direction.
//! All else here runs only when that holds. Faults strike the packets that a process sends.

mod capture;
mod faults;
mod send;

use crate::host::counters::{Counter, PROCESS};
use crate::host::settings::Settings;
use crate::host::sync::Mutex;
use crate::transport::Packet;
use capture::Capture;
use faults::FaultInjector;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub struct Tap {
    is_on: AtomicBool,
    is_cut: AtomicBool,
    /// Its lock comes before the capture's, and both before those of the links.
    injector: Option<Mutex<FaultInjector>>,
    capture: Option<&'static Mutex<Capture>>,
}

impl Tap {
    pub(super) fn new(settings: &Settings) -> Self {
        let injector =
            settings.faults.any().then(|| Mutex::new(FaultInjector::announced(settings)));
        let capture = settings.pcap.as_deref().map(Capture::of_process);
        Self {
            is_on: AtomicBool::new(injector.is_some() || capture.is_some()),
            is_cut: AtomicBool::new(false),

            injector,
            capture,
        }
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    /// Whether there are faults or a capture, which know only packets.
    pub fn needs_packets(&self) -> bool {
        self.injector.is_some() || self.capture.is_some()
    }

    /// Stops all packets in both directions, or lets them pass again.
    pub fn cut(&self, is_cut: bool) {
        self.is_cut.store(is_cut, Relaxed);
        self.is_on.store(is_cut || self.needs_packets(), Relaxed);
    }

    /// Whether a packet is lost because the port is down. Counts it if so.
    fn swallows(&self) -> bool {
        let is_cut = self.is_cut.load(Relaxed);
        PROCESS.add(Counter::PortDownDrops, is_cut.into());
        is_cut
    }

    /// Whether a packet that has arrived passes.
    #[cold]
    #[inline(never)]
    pub fn admit(&self, packet: &Packet<'_>, is_for_us: impl FnOnce() -> bool) -> bool {
        let passes = !self.swallows();
        if let Some(capture) = self.capture.filter(|_| passes) {
            let is_for_us = is_for_us();
            capture.lock().received(packet, is_for_us);
        }
        passes
    }
}
