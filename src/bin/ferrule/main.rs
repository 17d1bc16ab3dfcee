//! The `ferrule` command: the launcher and the tools. Each subcommand has a file of its own.

mod run;

use std::process::ExitCode;

use clap::Parser;

/// A software RDMA device for libibverbs: RoCEv2 and Ultra Ethernet in user space.
#[derive(Parser)]
#[command(name = "ferrule", version)]
enum Command {
    /// Run a command with Ferrule's devices
    Run(run::Run),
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
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure { message, status }) => {
            eprintln!("ferrule: {message}");
            ExitCode::from(status)
        }
    }
}
