//! Telling the launchers above this process what has happened in it.
//!
//! A launcher that must know makes a folder and adds it to a variable. A fact is a symbolic link
//! there: it outlasts the process, takes no descriptor to make, and only a mount can hide it.

use super::log::warning;
use super::settings;
use rustix::io::Errno;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The folders, separated as in `PATH`.
pub const VARIABLE: &str = "FERRULE_PROOF";

/// A message has gone through Ferrule.
pub static TRAFFIC: Fact = Fact { name: "traffic", is_recorded: AtomicBool::new(false) };

pub struct Fact {
    /// Of its link.
    pub name: &'static str,
    is_recorded: AtomicBool,
}

impl Fact {
    #[inline]
    pub fn is_awaited(&self) -> bool {
        !self.is_recorded.load(Relaxed) && !settings::get().proof_folders.is_empty()
    }

    #[cold]
    pub fn record(&self) {
        for folder in &settings::get().proof_folders {
            match rustix::fs::symlink(".", folder.join(self.name)) {
                // A launcher that has ended has removed its folder.
                Ok(()) | Err(Errno::EXIST | Errno::NOENT) => {}
                Err(error) => {
                    let (name, folder) = (self.name, folder.display());
                    warning!("cannot tell the launcher of {name}: {folder}: {error}");
                }
            }
        }
        self.is_recorded.store(true, Relaxed);
    }
}
