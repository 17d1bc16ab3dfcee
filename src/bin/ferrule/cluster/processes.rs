//! Reaping and ending all that a cluster's own processes have started.

use crate::signals;
use ferrule::host::tuning::{AGENT_WAIT, SETUP_RETRY};
use ferrule::host::{clock, fd};
use rustix::process::{self, WaitOptions};
use std::collections::HashMap;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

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

/// For a subreaper. Returns whether all have died, which one in uninterruptible sleep may not.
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
