//! The tap: faults on purpose, capture, and a port that is down.
//!
//! Every packet of every link and protocol passes one test, [`Tap::is_on`], in each direction.
//! All else here runs only when that holds. Faults strike the packets that a process sends.

mod capture;
mod faults;
mod send;

use super::Flow;
use super::message::Message;
use super::neighbour::Neighbour;
use crate::host::counters::Counter;
use crate::host::settings::Settings;
use crate::host::sync::Mutex;
use crate::transport::Packet;
use capture::Capture;
use faults::Saboteur;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub struct Tap {
    is_on: AtomicBool,
    is_cut: AtomicBool,
    /// Whether we or a neighbour inject faults, so that even shared memory loses packets.
    is_lossy: AtomicBool,
    /// Its lock comes before the capture's, and both before those of the links.
    saboteur: Option<Mutex<Saboteur>>,
    capture: Option<&'static Mutex<Capture>>,
}

impl Tap {
    pub(super) fn new(settings: &Settings) -> Self {
        let saboteur = settings.faults.any().then(|| Mutex::new(Saboteur::announced(settings)));
        let capture = settings.pcap.as_deref().map(Capture::of_process);
        Self {
            is_on: AtomicBool::new(saboteur.is_some() || capture.is_some()),
            is_cut: AtomicBool::new(false),
            is_lossy: AtomicBool::new(saboteur.is_some()),
            saboteur,
            capture,
        }
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    #[inline]
    pub fn is_lossy(&self) -> bool {
        self.is_lossy.load(Relaxed)
    }

    pub fn is_capturing(&self) -> bool {
        self.capture.is_some()
    }

    /// Stops all packets in both directions, or lets them pass again.
    pub fn cut(&self, is_cut: bool) {
        self.is_cut.store(is_cut, Relaxed);
        self.is_on.store(is_cut || self.saboteur.is_some() || self.capture.is_some(), Relaxed);
    }

    /// Whether a packet is lost because the port is down. Counts it if so.
    fn swallows(&self) -> bool {
        let is_cut = self.is_cut.load(Relaxed);
        Counter::PortDownDrops.add(is_cut.into());
        is_cut
    }

    /// Stands between a link and `deliver`. Only a capture looks at `is_for_us`.
    #[cold]
    #[inline(never)]
    pub fn receive(
        &self,
        packet: &Packet<'_>,
        is_for_us: bool,
        deliver: impl FnOnce() -> Flow,
    ) -> Flow {
        if self.swallows() {
            return Flow::Taken;
        }
        let Some(capture) = self.capture else { return deliver() };
        // First, so that it comes before the answers to it.
        capture.lock().received(packet, is_for_us);
        let flow = deliver();
        if flow == Flow::Wait {
            capture.lock().expect_again(packet);
        }
        flow
    }

    /// Tells a new neighbour if it cannot count on our acknowledgements.
    pub(super) fn introduce(&self, neighbour: &Neighbour) {
        if self.saboteur.is_some() {
            let _ = Message::Lossy.send(&neighbour.socket, &[]);
        }
    }

    pub(super) fn expect_loss(&self) {
        self.is_lossy.store(true, Relaxed);
    }
}
