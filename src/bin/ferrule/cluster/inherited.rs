//! What a command would inherit from its client, if that were its parent.

use crate::signals;
use rustix::fs::Mode;
use rustix::process::umask;
use std::os::unix::process::CommandExt;
use std::process::Command;

#[derive(Clone, Copy)]
pub struct Inherited {
    pub umask: u32,
    /// A bit for each number. A shell's background job ignores SIGINT, for one.
    pub ignored_signals: u32,
}

/// Rust ignores SIGPIPE in us, whatever we have inherited.
fn signal_numbers() -> impl Iterator<Item = i32> {
    (1..32).filter(|&signal| signal != libc::SIGPIPE)
}

impl Inherited {
    pub fn ours() -> Self {
        let mask = umask(Mode::all());
        umask(mask);
        let ignored = signal_numbers().filter(|&signal| signals::is_ignored(signal));
        Self { umask: mask.bits(), ignored_signals: ignored.map(|signal| 1u32 << signal).sum() }
    }

    pub fn pass_to(self, command: &mut Command) {
        let in_child = move || {
            umask(Mode::from_bits_retain(self.umask));
            for signal in signal_numbers() {
                let is_ignored = self.ignored_signals & 1 << signal != 0;
                // SAFETY: neither action is a function.
                unsafe {
                    libc::signal(signal, if is_ignored { libc::SIG_IGN } else { libc::SIG_DFL })
                };
            }
            Ok(())
        };
        // SAFETY: the closure makes only system calls.
        unsafe { command.pre_exec(in_child) };
    }
}
