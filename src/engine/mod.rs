//! Who runs when: this joins links, transports and timers.
//!
//! Posting transmits and polling receives, on the caller's thread. A progress thread does the
//! same work whenever the program does not.
//!
//! Locks nest in this order: the worker, one endpoint, a ring, and then any leaf (a CQ, a key
//! table, a peer's window, the directory of PDCs).
#![cfg_attr(not(test), forbid(unsafe_code))]

mod addresses;
mod backlog;
mod backoff;
mod cm;
mod coalesce;
mod control;
mod device;
mod endpoint;
mod exit;
mod fatal;
mod faults;
mod host;
mod multicast;
mod pending;
mod port_state;
mod progress;
mod qp;
mod receive;
mod reply;
mod report;
mod short;
#[cfg(test)]
mod sim;
mod table;
mod wait;
mod worker;
mod xrc;

pub use control::{CM_IDS, OBJECTS};
pub use device::Device;
pub use exit::at_exit;
pub use faults::inject_here;
pub use port_state::Subscription;
pub use qp::{QueuePair, SendBatch};
pub use xrc::{DomainFile, XrcDomain, XrcQueue};

use crate::host::clock::Time;
use crate::host::settings::Settings;
use crate::host::sync::Mutex;
use crate::host::sync::atomic::{AtomicU8, AtomicU32};
use crate::host::tuning;
use crate::link::Links;
use crate::transport::Peers;
use crate::transport::uet::Directory;
use crate::verbs::{Adapter, RuNumber};
use backoff::PollBackoff;
use endpoint::{Endpoint, EndpointId, Shared};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

/// The machine that an engine runs on, real or simulated. Its claims and counters come with the
/// [`Adapter`].
pub trait Platform: Sized + Send + Sync + 'static {
    type Links: Links;
    /// Dropping it ends the progress thread.
    type Thread;

    fn now(&self) -> Time;

    fn random(&self) -> u64;

    fn yield_now(&self);

    fn sleep(&self, time: Duration);

    /// Whether the calling thread has a real-time policy.
    fn is_real_time(&self) -> bool;

    /// The calling thread's own.
    fn with_backoff<T>(&self, action: impl FnOnce(&mut PollBackoff) -> T) -> T;

    /// Whether the program has closed a descriptor that the links need.
    fn has_lost_descriptors(&self) -> bool;

    /// The platform's own work, which the progress thread does whenever it wakes.
    fn serve(engine: &Engine<Self>);

    /// The progress thread has woken, and has not yet looked at a packet.
    fn after_sleeping(_: &Engine<Self>, _since: Time) {}

    /// The program is about to get this QP.
    fn after_creating(_: &QueuePair<Self>) {}

    /// The QP with this number has sent its last packet.
    fn after_destroying(_: &Engine<Self>, _qp: u32) {}

    /// The device has sent its last packet.
    fn after_shutdown(_: &Engine<Self>) {}
}

/// One device's state in this process, shared by the program's threads and the progress thread.
pub struct Engine<P: Platform> {
    platform: P,
    links: P::Links,
    adapter: Arc<Adapter>,
    peer_timeout: Duration,
    encrypts_uet: bool,
    worker: Mutex<worker::Worker<P>>,
    /// The endpoints that the worker should look at.
    pending: pending::PendingSet,
    wait: wait::Wait,
    reply: reply::ReplyWait,
    peers: Peers,
    pdcs: Arc<Directory>,
    /// By PIDonFEP, the slot that was last found to hold it.
    last_holders: Box<[AtomicU8]>,
    groups: multicast::Groups,
    cm: Shared<cm::CmState, P>,
    /// From the first XRC domain on.
    xrc: OnceLock<xrc::Membership<P>>,
    port: port_state::PortState,
    addresses: addresses::Addresses,
    shutdown: exit::Shutdown,
    failure: fatal::Failure,
    next_qp: AtomicU32,
    this: Weak<Self>,
}

impl<P: Platform> Engine<P> {
    fn new(platform: P, links: P::Links, adapter: Arc<Adapter>, settings: &Settings) -> Arc<Self> {
        let peer_timeout = settings
            .peer_timeout
            .map_or(tuning::PEER_TIMEOUT, |seconds| Duration::from_secs(seconds.into()));
        let pdcs = Arc::new(Directory::new(links.slot(), platform.random() as u8));
        let cm = cm::CmState::new(&adapter, links.slot(), peer_timeout, platform.random());
        Arc::new_cyclic(|this| {
            let cm = Arc::new(Mutex::new(Endpoint::new(cm, EndpointId::Cm, this)));
            Self {
                worker: Mutex::new(worker::Worker::new(
                    &pdcs,
                    cm.clone(),
                    this,
                    settings.encryption.as_ref(),
                )),
                pending: pending::PendingSet::new(EndpointId::COUNT),
                // At random, so that packets for the slot's last owner find no QP.
                next_qp: AtomicU32::new(platform.random() as u32),
                this: this.clone(),
                wait: Default::default(),
                reply: Default::default(),
                peers: Default::default(),
                last_holders: (0..RuNumber::PIDS).map(|_| AtomicU8::new(0)).collect(),
                groups: Default::default(),
                xrc: OnceLock::new(),
                port: Default::default(),
                addresses: Default::default(),
                shutdown: Default::default(),
                failure: Default::default(),
                platform,
                links,
                adapter,
                peer_timeout,
                encrypts_uet: settings.encryption.is_some(),
                pdcs,
                cm,
            }
        })
    }

    /// Has the worker look at an endpoint: at the next poll, and by `deadline` if there is none.
    #[inline(never)]
    fn schedule(&self, id: EndpointId, deadline: Time) {
        self.pending.insert(id.index());
        self.on_deadline(deadline);
    }

    #[inline]
    fn on_deadline(&self, deadline: Time) {
        if self.wait.on_deadline(deadline) {
            self.links.wake();
        }
    }

    /// Tries a lock for a while only: its holder may be stalled, or below a signal handler.
    fn briefly<T>(&self, mut try_lock: impl FnMut() -> Option<T>) -> Option<T> {
        const TRIES: u32 = 50;
        (0..TRIES).find_map(|_| {
            try_lock().or_else(|| {
                self.platform.sleep(tuning::LOCK_WAIT / TRIES);
                None
            })
        })
    }
}
