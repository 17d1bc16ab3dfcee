//! The cluster's own processes, and ending all that they have started.

use crate::signals;
use ferrule::host::tuning::{AGENT_WAIT, SETUP_RETRY};
use ferrule::host::{clock, fd};
use rustix::process::{self, Pid, WaitOptions};
use serde_json::{Value, json};
use std::collections::HashMap;
use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::panic::{self, AssertUnwindSafe};
use std::process::ExitStatus;

/// A forked copy of this process. It reports once, and works until the connection closes, as it
/// does however its parent ends.
pub struct Child {
    pid: Pid,
    stream: UnixStream,
}

/// The child's end of the connection.
pub struct Parent(UnixStream);

impl Child {
    /// Call it with one thread. The child has its own process group, so that it outlives whatever
    /// ends ours, and it inherits the orphans among its descendants.
    pub fn fork(work: impl FnOnce(Parent)) -> io::Result<Self> {
        let (stream, theirs) = UnixStream::pair()?;
        // SAFETY: this process has one thread.
        match unsafe { libc::fork() } {
            ..0 => Err(io::Error::last_os_error()),
            0 => {
                drop(stream);
                let _ = process::setpgid(None, None);
                let _ = process::set_child_subreaper(Some(process::getpid()));
                let outcome = panic::catch_unwind(AssertUnwindSafe(|| work(Parent(theirs))));
                // SAFETY: the call takes no pointer.
                unsafe { libc::_exit(outcome.is_err().into()) }
            }
            pid => Ok(Self { pid: Pid::from_raw(pid).expect("it is positive"), stream }),
        }
    }

    pub fn wait_for_report(&self) -> Result<Value, String> {
        let mut line = String::new();
        let _ = BufReader::new(&self.stream).read_line(&mut line);
        let mut report: Value =
            serde_json::from_str(&line).map_err(|_| "a process of the cluster has died")?;
        report["error"].as_str().map(Into::into).map_or_else(|| Ok(report["done"].take()), Err)
    }

    /// Becomes ready when the child has ended.
    pub fn readable(&self) -> libc::pollfd {
        readable(&self.stream)
    }

    pub fn end(&self) {
        let _ = self.stream.shutdown(Shutdown::Write);
        let _ = process::waitpid(Some(self.pid), WaitOptions::empty());
    }
}

impl Parent {
    pub fn report(&self, outcome: Result<Value, String>) {
        let report = outcome.map_or_else(|it| json!({ "error": it }), |it| json!({ "done": it }));
        let _ = (&self.0).write_all(format!("{report}\n").as_bytes());
    }

    /// Becomes ready when the child is to end.
    pub fn readable(&self) -> libc::pollfd {
        readable(&self.0)
    }
}

pub fn readable(fd: &impl AsRawFd) -> libc::pollfd {
    libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 }
}

/// Passes each child that has ended to `ended`, and returns whether any other is left.
pub fn reap(mut ended: impl FnMut(i32, ExitStatus)) -> bool {
    loop {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) => {
                ended(pid.as_raw_pid(), ExitStatus::from_raw(status.as_raw()))
            }
            Ok(None) => return true,
            Err(_) => return false,
        }
    }
}

/// For a [`Child`]. Returns whether all have died, which one in uninterruptible sleep may not.
pub fn kill_descendants(mut ended: impl FnMut(i32, ExitStatus)) -> bool {
    let deadline = clock::now() + AGENT_WAIT / 2;
    while reap(&mut ended) {
        if clock::now() > deadline {
            return false;
        }
        // None may live to see another die.
        let found = descendants();
        for signal in [libc::SIGSTOP, libc::SIGKILL] {
            found.iter().for_each(|&pid| signals::send(pid, signal));
        }
        fd::sleep(SETUP_RETRY);
    }
    true
}

/// Parents come before their children.
fn descendants() -> Vec<i32> {
    let with_parent = |entry: fs::DirEntry| {
        let pid: i32 = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The command's name may hold anything. The state and the parent follow it.
        let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        Some((pid, fields.split_whitespace().nth(1)?.parse::<i32>().ok()?))
    };
    let mut children: HashMap<_, Vec<_>> = HashMap::new();
    for (pid, parent) in
        fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(with_parent)
    {
        children.entry(parent).or_default().push(pid);
    }
    let mut found = children.remove(&process::getpid().as_raw_pid()).unwrap_or_default();
    let mut next = 0;
    while let Some(pid) = found.get(next) {
        found.extend(children.remove(pid).unwrap_or_default());
        next += 1;
    }
    found
}
