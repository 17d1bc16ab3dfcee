//! Who runs when: this joins links, transports and timers.
//!
//! Posting transmits and polling receives, on the caller's thread. A progress thread does the
//! same work whenever the program does not.
//!
//! Locks nest in this order: the inbox, the table of stations, one station, then any leaf (a CQ, a
//! key table, a ring, the timers, the directory of PDCs). A sender takes a key table inside a ring,
//! so never the other way round.
#![forbid(unsafe_code)]

mod budget;
mod cm;
mod control;
mod cork;
mod courtesy;
mod device;
mod exit;
mod multicast;
mod port_state;
mod progress;
mod qp;
mod receive;
mod ru;
mod sleep;
mod station;
mod timers;

pub use device::Device;
pub use exit::at_exit;
pub use port_state::Subscription;
pub use qp::{QueuePair, SendBatch};

use crate::host::clock::Time;
use crate::host::sync::{Mutex, RwLock, SpinLock};
use crate::link::Links;
use crate::transport::uet::Directory;
use crate::verbs::Adapter;
use rustc_hash::FxHashMap;
use station::Station;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use timers::{Timer, Timers};

/// One device's state in this process, shared by the program's threads and the progress thread.
struct Engine {
    adapter: Arc<Adapter>,
    links: Links,
    stations: RwLock<Stations>,
    pdcs: Arc<Directory>,
    /// Takes the UET packets that are for no station of ours.
    vacant: Mutex<ru::RuStation>,
    budgets: budget::Budgets,
    groups: multicast::Groups,
    cm: cm::Cm,
    timers: Timers,
    /// Those that are holding small requests back for company, and whether there are any.
    corked: SpinLock<Vec<Timer>>,
    has_corked: AtomicBool,
    port: port_state::PortState,
    progress: progress::Progress,
    farewell: exit::Farewell,
}

#[derive(Default)]
struct Stations {
    /// By QP number.
    roce: FxHashMap<u32, Arc<Station>>,
    /// By PIDonFEP.
    ru: FxHashMap<u16, ru::SharedRuStation>,
}

impl Stations {
    fn has_owner_of(&self, timer: Timer) -> bool {
        match timer {
            Timer::Qp(number) => self.roce.contains_key(&number),
            Timer::Ru(pid_on_fep) => self.ru.contains_key(&pid_on_fep),
            Timer::Cm | Timer::PdcIds => true,
        }
    }
}

impl Engine {
    fn station(&self, number: u32) -> Option<Arc<Station>> {
        self.stations.read().roce.get(&number).cloned()
    }

    /// Has `timer` fire at `deadline`. Its owner is only asked to look again then, so a timer is
    /// never cancelled.
    fn schedule(&self, timer: Timer, deadline: Time) {
        if self.timers.add(timer, deadline) {
            self.progress.notice_deadline(&self.links);
        }
    }

    /// Does the work that is due; returns whether packets arrived.
    #[inline]
    fn advance(&self, now: Time, thorough: bool) -> bool {
        if self.has_corked.load(Ordering::Relaxed) {
            self.uncork(now);
        }
        let received = self.receive(now, thorough);
        // After receiving, so that an ACK that is already here stops its timer.
        if !received || thorough || self.timers.is_overdue(now) {
            while let Some(timer) = self.timers.pop_due(now) {
                self.fire(timer, now);
            }
        }
        received
    }

    fn fire(&self, timer: Timer, now: Time) {
        match timer {
            Timer::Cm => self.on_cm_timer(now),
            Timer::Ru(pid_on_fep) => self.on_ru_timer(pid_on_fep, now),
            Timer::PdcIds => self.reclaim_pdc_ids(),
            Timer::Qp(number) => {
                if let Some(station) = self.station(number) {
                    station.on_timer(self, now);
                }
            }
        }
    }

    fn cork(&self, owner: Timer) {
        self.corked.lock().push(owner);
        self.has_corked.store(true, Ordering::Relaxed);
    }

    fn uncork(&self, now: Time) {
        self.has_corked.store(false, Ordering::Relaxed);
        while let Some(owner) = { self.corked.lock().pop() } {
            self.fire(owner, now);
        }
    }
}
