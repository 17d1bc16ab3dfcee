//! `ferrule cluster` and `ferrule exec`, as `nobody` unless a test says otherwise.

mod containers;
mod endings;
mod exec;
mod hosts;
pub mod jobs;
pub mod mpi;
mod programs;

use crate::harness::{Finished, Host, Link, Process, Run, prefix};

/// How the hosts are made.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Isolated,
    Loopback,
}

impl Kind {
    pub fn option(self) -> &'static str {
        match self {
            Self::Isolated => "",
            Self::Loopback => "--loopback",
        }
    }
}

/// Makes a module of two tests from each `fn(Kind)`.
macro_rules! on_each_kind {
    ($($test:ident),+ $(,)?) => {$(
        $crate::harness::variants!($test {
            isolated: $crate::cluster::Kind::Isolated,
            loopback: $crate::cluster::Kind::Loopback,
        });
    )+};
}
use on_each_kind;

fn machine() -> Host {
    Host::new(Link::Auto)
}

/// The `ferrule` command itself.
fn tool(machine: &Host, line: &str) -> Run {
    machine.command_as(machine.user, "").arg(prefix().join("bin/ferrule")).line(line)
}

/// A cluster whose command is a script, which has the `ferrule` command as `$0`.
fn script(machine: &Host, options: &str, script: &str) -> Run {
    machine.cluster(options, "bash -c").arg(script).arg(prefix().join("bin/ferrule"))
}

fn sorted_lines(finished: &Finished) -> Vec<&str> {
    let mut lines: Vec<_> = finished.stdout.lines().collect();
    lines.sort();
    lines
}

/// Waits for `count` lines of output.
fn wait_for_lines(process: &mut Process, count: usize) -> Vec<String> {
    process
        .wait_for("its lines", |process| process.output("stdout").matches('\n').count() >= count);
    process.output("stdout").lines().map(Into::into).collect()
}
