//! `ferrule fault`: breaks something in a running process.

use crate::Failure;
use ferrule::link::survey::{self, Survey};
use serde_json::json;
use std::time::Duration;

const FAULT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(clap::Subcommand)]
pub enum Fault {
    /// Take the port down for one process: IBV_EVENT_PORT_ERR, and no packet passes
    PortDown(Target),
    /// Undo port-down: IBV_EVENT_PORT_ACTIVE
    PortUp(Target),
    /// Move a queue pair to the error state: IBV_EVENT_QP_FATAL, and its work is flushed
    Qp {
        #[command(flatten)]
        target: Target,
        /// The queue pair's number, in decimal or after 0x; `ferrule stats` lists them
        #[arg(value_parser = qp_number)]
        number: u32,
    },
}

#[derive(clap::Args)]
pub struct Target {
    /// The process, which must be yours unless you are root
    pid: u32,
    /// Only this device, by the name that the process knows. Default: all that it has open
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
}

fn qp_number(text: &str) -> Result<u32, std::num::ParseIntError> {
    let text = text.trim().to_lowercase();
    text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u32::from_str_radix(digits, 16))
}

impl Fault {
    pub fn execute(self) -> Result<(), Failure> {
        let (command, Target { pid, device }, qp) = match self {
            Self::PortDown(target) => ("port-down", target, None),
            Self::PortUp(target) => ("port-up", target, None),
            Self::Qp { target, number } => ("fail-qp", target, Some(number)),
        };
        if pid == 0 {
            return Err("run this in the PID namespace of the process, where it has an id".into());
        }
        let request = json!({ "command": command, "device": device, "qp": qp });
        let mut refusals = Vec::new();
        for reply in Survey::new(&request, &[pid]).run(FAULT_TIMEOUT)? {
            let answer = reply.answer.map_err(|why| format!("process {pid} {}", why.explanation()));
            match answer?["error"].as_str() {
                Some(refusal) => refusals.push(refusal.replace(char::is_control, "?")),
                // The others are the devices that the request was not for.
                None => return Ok(()),
            }
        }
        if refusals.is_empty() {
            return Err(survey::not_found(pid).into());
        }
        Err(format!("process {pid}: {}", refusals.join("; ")).into())
    }
}
