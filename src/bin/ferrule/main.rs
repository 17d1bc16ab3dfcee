//! The `ferrule` command: the launcher and the tools. Each subcommand has a file of its own.

mod check;
mod child;
mod cluster;
mod dissector;
mod doctor;
mod exec;
mod fault;
mod inbox;
mod info;
mod job;
mod library;
mod manual;
mod options;
mod outputs;
mod perf;
mod profiles;
mod proof;
mod provider;
mod requirements;
mod run;
mod signals;
mod stats;

use std::env;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::Parser;

/// A software RDMA device for libibverbs: RoCEv2 and Ultra Ethernet in user space.
#[derive(Parser)]
#[command(name = "ferrule", version)]
enum Command {
    /// Run a command with Ferrule's devices
    Run(run::Run),
    /// Run a command, and find the RDMA mistakes that it gets away with here and not on a NIC
    ///
    /// Each finding goes to stderr with the stacks of its calls, and a summary ends the run. The
    /// exit status is 66 if any finding is no warning, and otherwise the command's own.
    #[command(mut_arg("check", |check| check.default_value("on").hide(true)))]
    Check(run::Run),
    /// Run a command on several hosts, each with its own name, addresses and devices
    Cluster(cluster::Launch),
    /// Run a command on one host of a running cluster
    Exec(exec::Exec),
    /// Show each device's limits, capabilities and GIDs
    Info(info::Info),
    /// List the NICs that --like knows, or print the profile of one
    Profiles(profiles::Profiles),
    /// Run a command in an Ultra Ethernet job, which it imports from the descriptor in UET_JOB_FD
    Job(job::Job),
    /// Measure RU queue pairs: start a server, then a client with the same options and its address
    Perf(perf::Perf),
    /// Show the live processes with their queue pairs, jobs and counters, or sum up a --stats-dir
    Stats(stats::Stats),
    /// Print a Lua script with which Wireshark and tshark decode Ultra Ethernet Transport or XRC
    ///
    /// Save it as uet.lua or xrc.lua in ~/.local/lib/wireshark/plugins, or anywhere else for
    /// `tshark -X lua_script:uet.lua`. The protocols' names in filters are `uet` and `xrc`.
    Dissector(dissector::Dissector),
    /// While programs run: lose packets, fail ports, queue pairs and requests, part or kill hosts
    Fault(fault::Fault),
    /// Try libibverbs, the links and the offloads on loopback, and say how to cure what fails
    Doctor(doctor::Doctor),
    /// Set Ferrule up as a plain libibverbs plug-in: eval "$(ferrule provider)"
    ///
    /// Links /dev/infiniband/uverbsN to /dev/null, which needs root the first time, and prints the
    /// variables that make libibverbs load Ferrule without preloading. Programs then have no
    /// rdma_cm and no completion channels; `ferrule run` gives them both.
    Provider(provider::Provider),
    /// Print the completion script for a shell
    Completions(manual::Completions),
    /// Write the man pages into a folder
    ManPages(manual::ManPages),
}

/// Why a subcommand gave up, and the exit status that says so.
struct Failure {
    message: String,
    status: u8,
}

impl<E: std::fmt::Display> From<E> for Failure {
    fn from(error: E) -> Self {
        Self { message: error.to_string(), status: 1 }
    }
}

/// Returns whether anyone still reads it. One who has seen enough, such as `head`, is no failure.
fn print(text: &str) -> Result<bool, Failure> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => Ok(written.map(|()| true)?),
    }
}

fn main() -> ExitCode {
    let outcome = match Command::parse_from(exec::expand_rsh(env::args_os().collect())) {
        Command::Run(run) | Command::Check(run) => run.execute(),
        Command::Cluster(launch) => launch.execute(),
        Command::Exec(exec) => exec.execute(),
        Command::Info(info) => info.execute(),
        Command::Profiles(profiles) => profiles.execute(),
        Command::Job(job) => job.execute(),
        Command::Perf(perf) => perf.execute(),
        Command::Stats(stats) => stats.execute(),
        Command::Dissector(dissector) => dissector.execute(),
        Command::Fault(fault) => fault.execute(),
        Command::Doctor(doctor) => doctor.execute(),
        Command::Provider(provider) => provider.execute(),
        Command::Completions(completions) => completions.execute(),
        Command::ManPages(pages) => pages.execute(),
    };
    // For the subcommands that open a device themselves.
    ferrule::engine::at_exit();
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure { message, status }) => {
            eprintln!("ferrule: {message}");
            ExitCode::from(status)
        }
    }
}
