//! What a process still owes when it exits: its ACKs and its counters.

use super::Engine;
use super::device::OPEN;
use crate::host::log::{self, warning};
use crate::host::thread::{self, NoCancel};
use crate::host::{clock, counters, fd, settings};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// The process that has opened a device and has not yet been through `at_exit`. A child made by
/// `vfork` shares this memory, so only the process id tells it apart.
static DEBTOR: AtomicU32 = AtomicU32::new(0);

pub(super) fn register() {
    static ONCE: std::sync::Once = std::sync::Once::new();
    extern "C" fn handler() {
        at_exit();
    }
    DEBTOR.store(std::process::id(), Relaxed);
    ONCE.call_once(|| thread::at_exit(handler));
}

/// Does nothing in a process that has not opened a device, or when called again.
pub fn at_exit() {
    if DEBTOR.compare_exchange(std::process::id(), 0, Relaxed, Relaxed).is_err() {
        return;
    }
    let _guard = NoCancel::begin();
    let _ = std::panic::catch_unwind(|| {
        if let Some(open) = OPEN.existing().and_then(|open| briefly(|| open.try_lock())) {
            for device in open.iter().filter_map(|(_, device)| device.upgrade()) {
                device.engine.wind_down();
                std::mem::forget(device);
            }
        }
        write_counters();
        log::confess();
    });
}

/// Tries a lock for a moment only: a signal handler may be exiting from under its holder.
pub(super) fn briefly<T>(mut try_lock: impl FnMut() -> Option<T>) -> Option<T> {
    (0..50).find_map(|_| {
        try_lock().or_else(|| {
            fd::sleep(Duration::from_millis(1));
            None
        })
    })
}

impl Engine {
    /// Sends what peers would otherwise wait for in vain.
    pub(super) fn wind_down(&self) {
        let mut was_interrupted = false;
        for station in briefly(|| self.stations.try_read()).iter().flat_map(|all| all.values()) {
            match briefly(|| station.try_lock()) {
                Some(mut guard) => drop(guard.as_mut().map(|active| active.settle_debts(self))),
                None => was_interrupted = true,
            }
        }
        match briefly(|| self.ru.try_lock()) {
            Some(mut ru) => ru.settle_debts(self),
            None => was_interrupted = true,
        }
        // After the ACKs, which a peer would not take once it has disconnected.
        was_interrupted |= !self.wind_down_cm();
        briefly(|| self.links.try_release_all_delayed());
        // Packets for a neighbour that name no slot are waiting in our own ring to be relayed.
        if !was_interrupted {
            self.receive(clock::now(), false);
        }
    }
}

fn write_counters() {
    let Some(folder) = &settings::get().stats_dir else { return };
    let path = folder.join(format!("{}.json", std::process::id()));
    let written = std::fs::create_dir_all(folder)
        .and_then(|()| std::fs::write(&path, counters::json() + "\n"));
    if let Err(error) = written {
        warning!("FERRULE_STATS_DIR (--stats-dir): cannot write {}: {error}", path.display());
    }
}
