//! Telling the launchers above this process that it has had traffic.
//!
//! A launcher that must know makes a folder and adds it to a variable. The answer is a symbolic link
//! there: it outlasts the process, takes no descriptor to make, and only a mount can hide it.

use super::log::warning;
use super::settings;
use rustix::io::Errno;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The folders, separated as in `PATH`. Each has as its extension the bytes that its launcher wants.
pub const VARIABLE: &str = "FERRULE_PROOF";
/// The name of the link.
pub const TRAFFIC: &str = "traffic";

/// The payload of our messages, while any launcher waits.
static BYTES: AtomicU64 = AtomicU64::new(0);
/// How much it will be when the next launcher is to be told.
static NEXT: AtomicU64 = AtomicU64::new(0);
const NOBODY_WAITS: u64 = u64::MAX;

#[inline]
pub fn is_awaited() -> bool {
    NEXT.load(Relaxed) != NOBODY_WAITS && !settings::get().proof_folders.is_empty()
}

/// One message or more have gone through Ferrule.
#[cold]
pub fn add_traffic(bytes: u64) {
    let total = BYTES.fetch_add(bytes, Relaxed) + bytes;
    if total < NEXT.load(Relaxed) {
        return;
    }
    let mut next = NOBODY_WAITS;
    for folder in &settings::get().proof_folders {
        match folder.extension().and_then(|it| it.to_str()?.parse().ok()) {
            Some(wanted) if total < wanted => next = next.min(wanted),
            _ => tell(folder),
        }
    }
    NEXT.fetch_max(next, Relaxed);
}

fn tell(folder: &Path) {
    match rustix::fs::symlink(".", folder.join(TRAFFIC)) {
        // A launcher that has ended has removed its folder.
        Ok(()) | Err(Errno::EXIST | Errno::NOENT) => {}
        Err(error) => {
            warning!("cannot tell the launcher of traffic: {}: {error}", folder.display())
        }
    }
}
