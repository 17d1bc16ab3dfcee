//! Who runs when: this joins links, transports and timers.
//!
//! Posting transmits and polling receives, on the caller's thread. A progress thread does the
//! same work whenever the program does not.
//!
//! Locks nest in this order: the dispatcher, the inbox, one station, then any leaf (a CQ, a key
//! table, a ring, the table of stations, the directory of PDCs). A sender takes a key table inside
//! a ring, so never the other way round.
#![forbid(unsafe_code)]

mod backlog;
mod budget;
mod cm;
mod control;
mod cork;
mod courtesy;
mod device;
mod dispatch;
mod doorbells;
mod exit;
mod fatal;
mod held;
mod multicast;
mod notice;
mod port_state;
mod progress;
mod qp;
mod receive;
mod ru;
mod sleep;
mod station;
mod stations;
mod timers;

pub use device::Device;
pub use exit::at_exit;
pub use port_state::Subscription;
pub use qp::{QueuePair, SendBatch};

use crate::host::clock::{self, Time};
use crate::host::sync::{Mutex, RwLock};
use crate::link::{Links, RouteCache, Transmitter};
use crate::transport::uet::Directory;
use crate::verbs::Adapter;
use std::sync::Arc;

/// One device's state in this process, shared by the program's threads and the progress thread.
struct Engine {
    adapter: Arc<Adapter>,
    links: Links,
    stations: RwLock<stations::Stations>,
    dispatcher: Mutex<dispatch::Dispatcher>,
    doorbells: doorbells::Doorbells,
    pdcs: Arc<Directory>,
    pdc_shortage: Arc<notice::Notice>,
    budgets: budget::Budgets,
    groups: multicast::Groups,
    cm: cm::Cm,
    port: port_state::PortState,
    progress: progress::Progress,
    farewell: exit::Farewell,
    /// The descriptors that the program had taken before the device was opened.
    earlier_losses: u64,
}

/// The circumstances in which a station is put to work.
#[derive(Clone, Copy)]
struct Visit<'a> {
    engine: &'a Engine,
    now: Time,
    /// Whether the thread works for this station alone, and so holds up no other if it waits.
    may_wait: bool,
}

impl Engine {
    /// A visit by the program, through one of its calls.
    #[inline]
    fn visit_at(&self, now: Time) -> Visit<'_> {
        Visit { engine: self, now, may_wait: true }
    }

    fn visit(&self) -> Visit<'_> {
        self.visit_at(clock::now())
    }
}

impl<'a> Visit<'a> {
    #[inline]
    fn transmitter(self, route: &'a mut RouteCache) -> Transmitter<'a> {
        Transmitter::new(&self.engine.links, route, self.now).may_wait(self.may_wait)
    }
}
