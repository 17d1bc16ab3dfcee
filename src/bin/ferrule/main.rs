//! The `ferrule` command: the launcher and the tools. Each subcommand has a file of its own.

mod info;
mod options;
mod provider;
mod run;

use std::process::ExitCode;

use clap::Parser;

/// A software RDMA device for libibverbs: RoCEv2 and Ultra Ethernet in user space.
#[derive(Parser)]
#[command(name = "ferrule", version)]
enum Command {
    /// Run a command with Ferrule's devices
    Run(run::Run),
    /// Show each device's limits, capabilities and GIDs
    Info(info::Info),
    /// Set Ferrule up as a plain libibverbs plug-in: eval "$(ferrule provider)"
    ///
    /// Links /dev/infiniband/uverbsN to /dev/null, which needs root the first time, and prints the
    /// variables that make libibverbs load Ferrule without preloading. Programs then have no
    /// rdma_cm and no completion channels; `ferrule run` gives them both.
    Provider(provider::Provider),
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

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(run) => run.execute(),
        Command::Info(info) => info.execute(),
        Command::Provider(provider) => provider.execute(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure { message, status }) => {
            eprintln!("ferrule: {message}");
            ExitCode::from(status)
        }
    }
}
