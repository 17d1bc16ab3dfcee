//! Explained errors, captures, faults on demand, and the commands that look into a process.

mod commands;
mod faults;
mod injection;
mod messages;
pub mod pcap;
mod reference;
mod ru_stats;

use crate::harness::{Host, Run, User, prefix};

/// The `ferrule` command itself.
fn tool(host: &Host, user: User, line: &str) -> Run {
    host.command_as(user, "").arg(prefix().join("bin/ferrule")).line(line)
}

fn with_ferrule_on_path(command: Run) -> Run {
    command.env("PATH", format!("{}/bin:/usr/sbin:/usr/bin:/sbin:/bin", prefix().display()))
}

/// C cases that run `ferrule` and `ip` themselves.
pub fn cases(host: &Host, names: &str) -> Run {
    with_ferrule_on_path(crate::c_tests::verbs_tests(host, names))
}
