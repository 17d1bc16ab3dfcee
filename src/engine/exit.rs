//! What a process still owes when it exits: its ACKs and its counters.

use super::Engine;
use super::device::OPEN;
use crate::host::file::{self, File};
use crate::host::log::{self, warning};
use crate::host::thread::{self, NoCancel};
use crate::host::{clock, counters, fd, settings};
use arrayvec::ArrayVec;
use std::ffi::CStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::*};
use std::time::Duration;

/// How long an exit waits for a progress thread.
const PATIENCE: Duration = Duration::from_secs(1);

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
        let mut is_stuck = false;
        if let Some(open) = OPEN.existing().and_then(|open| briefly(|| open.try_lock())) {
            for device in open.iter().filter_map(|(_, device)| device.upgrade()) {
                is_stuck |= device.is_running() && !device.engine.await_farewell();
                std::mem::forget(device);
            }
        }
        write_counters();
        if !is_stuck {
            log::confess();
        }
    });
}

/// The progress thread's part in an exit. The exiting thread may be in a signal handler, above any
/// lock of ours or of `malloc`'s, so all that it does is wait, and not for ever.
#[derive(Default)]
pub struct Farewell {
    is_wanted: AtomicBool,
    is_done: AtomicBool,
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
    fn await_farewell(&self) -> bool {
        let deadline = clock::now() + PATIENCE;
        self.farewell.is_wanted.store(true, SeqCst);
        self.links.bell.ring();
        while !self.farewell.is_done.load(SeqCst) && !self.has_failed() {
            if clock::now() > deadline {
                return false;
            }
            fd::sleep(Duration::from_micros(100));
        }
        true
    }

    /// The progress thread calls this whenever it wakes.
    pub(super) fn answer_exit(&self) {
        if self.farewell.is_wanted.load(SeqCst) && !self.farewell.is_done.load(SeqCst) {
            self.wind_down();
            self.farewell.is_done.store(true, SeqCst);
        }
    }

    /// Sends what peers would otherwise wait for in vain.
    pub(super) fn wind_down(&self) {
        let mut was_interrupted = false;
        if let Some(stations) = briefly(|| self.stations.try_read()) {
            for station in stations.roce.values() {
                match briefly(|| station.active.try_lock()) {
                    Some(mut guard) => drop(guard.as_mut().map(|active| active.settle_debts(self))),
                    None => was_interrupted = true,
                }
            }
            for station in stations.ru.values() {
                match briefly(|| station.active.try_lock()) {
                    Some(mut ru) => ru.settle_debts(self),
                    None => was_interrupted = true,
                }
            }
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

/// Allocates nothing for a path of ordinary length: a signal may have interrupted `malloc`.
fn write_counters() {
    let Some(folder) = &settings::get().stats_dir else { return };
    let write = || -> io::Result<()> {
        std::fs::create_dir_all(folder)?;
        let mut buffer = ArrayVec::<u8, { libc::PATH_MAX as usize }>::new();
        for tag in file::tags() {
            buffer.clear();
            buffer.write_all(folder.as_os_str().as_bytes())?;
            write!(buffer, "/{tag}.json\0")?;
            let path =
                CStr::from_bytes_with_nul(&buffer).map_err(|_| io::ErrorKind::InvalidInput)?;
            if let Some(mut file) = File::create_new(path, 0o666)? {
                buffer.clear();
                counters::write_json(&mut buffer)?;
                return file.append(&buffer);
            }
        }
        Err(io::ErrorKind::AlreadyExists.into())
    };
    if let Err(error) = write() {
        let (folder, pid) = (folder.display(), std::process::id());
        warning!("FERRULE_STATS_DIR (--stats-dir): cannot write {folder}/{pid}.json: {error}");
    }
}
