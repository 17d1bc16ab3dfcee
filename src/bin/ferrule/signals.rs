//! Signals, for the subcommands that stay as the parent of a command.

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, c_int, sigset_t};
use rustix::process::{Signal, getppid, set_parent_process_death_signal};
use std::cell::Cell;
use std::mem::zeroed;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::{io, iter};

/// Those that ask a program to end.
pub const ENDING: [c_int; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];

/// Keeps SIGCHLD, and the signals that are meant for the command, from acting on this process.
pub struct Signals {
    fd: OwnedFd,
    original_mask: sigset_t,
    was_asked_to_end: Cell<bool>,
}

#[derive(Clone, Copy)]
pub struct Caught {
    pub signal: c_int,
    /// A terminal signals its whole foreground process group.
    pub is_from_terminal: bool,
}

impl Caught {
    /// Once it has been passed on, Ctrl-Z must stop us too.
    pub fn stop_if_typed(self) {
        if self.signal == libc::SIGTSTP && self.is_from_terminal {
            send(std::process::id() as i32, libc::SIGSTOP);
        }
    }
}

impl Signals {
    /// Call it before any thread starts. One that is ignored, as under `nohup`, stays so.
    pub fn catch() -> io::Result<Self> {
        Self::catch_also(&[])
    }

    /// For a command that is not in our process group.
    pub fn catch_with_stops() -> io::Result<Self> {
        Self::catch_also(&[libc::SIGTSTP, libc::SIGCONT])
    }

    fn catch_also(more: &[c_int]) -> io::Result<Self> {
        // SAFETY: the sets are plain C structures, and the descriptor is new.
        unsafe {
            libc::signal(SIGCHLD, libc::SIG_DFL);
            let (mut set, mut original_mask) = (zeroed(), zeroed());
            for &signal in [SIGCHLD, SIGUSR1, SIGUSR2].iter().chain(&ENDING).chain(more) {
                if !is_ignored(signal) {
                    libc::sigaddset(&mut set, signal);
                }
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &set, &mut original_mask);
            match libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                ..0 => Err(io::Error::last_os_error()),
                fd => Ok(Self {
                    fd: OwnedFd::from_raw_fd(fd),
                    original_mask,
                    was_asked_to_end: false.into(),
                }),
            }
        }
    }

    pub fn readable(&self) -> libc::pollfd {
        libc::pollfd { fd: self.fd.as_raw_fd(), events: libc::POLLIN, revents: 0 }
    }

    /// The next one that has arrived. A forked child gets its own here.
    pub fn take(&self) -> Option<Caught> {
        // SAFETY: the structure is plain C, and the kernel writes no more than its size.
        let caught = unsafe {
            let mut info: libc::signalfd_siginfo = zeroed();
            let len = libc::read(self.fd.as_raw_fd(), (&raw mut info).cast(), size_of_val(&info));
            (len > 0).then_some(Caught {
                signal: info.ssi_signo as c_int,
                // A hang-up goes to the session's leader alone.
                is_from_terminal: info.ssi_code == libc::SI_KERNEL
                    && info.ssi_signo != SIGHUP as u32,
            })
        }?;
        self.was_asked_to_end.update(|was| was || ENDING.contains(&caught.signal));
        Some(caught)
    }

    /// Whether any that has been taken has asked us to end.
    pub fn was_asked_to_end(&self) -> bool {
        self.was_asked_to_end.get()
    }

    /// Takes those that have arrived, up to one that asks us to end. Returns whether there was one.
    pub fn take_ending(&self) -> bool {
        iter::from_fn(|| self.take()).any(|caught| ENDING.contains(&caught.signal))
    }

    /// Has `command` start with the signal mask that we had, and die with the calling thread.
    pub fn prepare(&self, command: &mut Command) {
        let (mask, parent) = (self.original_mask, rustix::process::getpid());
        let in_child = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() != Some(parent) {
                return Err(io::ErrorKind::Interrupted.into());
            }
            // SAFETY: the call reads a set that it has filled in itself.
            unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &mask, std::ptr::null_mut()) };
            Ok(())
        };
        // SAFETY: the closure makes only system calls.
        unsafe { command.pre_exec(in_child) };
    }
}

pub fn is_ignored(signal: c_int) -> bool {
    // SAFETY: the action is a plain C structure.
    unsafe {
        let mut action: libc::sigaction = zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// A negative `pid` names a process group.
pub fn send(pid: i32, signal: c_int) {
    // SAFETY: the call takes no pointer.
    unsafe { libc::kill(pid, signal) };
}

/// Ends this process as the signal would have, so that a shell's loop ends too. A core would only
/// replace the command's.
pub fn die_of(signal: c_int) -> ! {
    let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
    // SAFETY: the set is a plain C structure.
    unsafe {
        let mut set = zeroed();
        libc::sigaddset(&mut set, signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, std::ptr::null_mut());
        libc::raise(signal);
    }
    // The first process of a container is immune.
    std::process::exit(128 + signal)
}

/// What a shell makes of it.
pub fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
