//! `ferrule stats`: the processes that are alive, or those that have left counters in a folder.

mod device;
mod folder;
mod live;
mod text;

use crate::Failure;
use std::path::PathBuf;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Stats {
    /// Show only these processes, or sum up the runs in these folders of --stats-dir
    #[arg(value_name = "PID|DIR")]
    subjects: Vec<PathBuf>,
    /// Print a JSON array with an object for each process; with --watch, one array a line
    #[arg(long)]
    json: bool,
    /// Repeat until interrupted, and show how fast the counters grow
    #[arg(long)]
    watch: bool,
    /// Seconds between the rounds of --watch
    #[arg(long, value_name = "SECONDS", default_value = "1", requires = "watch", value_parser = seconds)]
    interval: Duration,
    /// Show every host of the cluster with this folder. Default: the one that we are in
    #[arg(long, value_name = "FOLDER")]
    cluster: Option<PathBuf>,
    /// Show only this host of the cluster: its rank, name or address
    #[arg(long, value_name = "HOST")]
    host: Option<String>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().filter(|seconds| (0.01..=86400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it must be from 0.01 to 86400")
}

impl Stats {
    pub fn execute(self) -> Result<(), Failure> {
        let pids = self.subjects.iter().filter_map(|subject| subject.to_str()?.parse().ok());
        let pids: Vec<u32> = pids.collect();
        if pids.len() == self.subjects.len() {
            return live::show(&self, &pids);
        }
        if !pids.is_empty() {
            return Err(bad_input("give process ids or folders; a folder named 7 is ./7"));
        }
        if self.watch || self.cluster.is_some() || self.host.is_some() {
            return Err(bad_input("--watch, --cluster and --host are not for a folder"));
        }
        folder::show(&self.subjects, self.json)
    }
}

fn bad_input(message: impl ToString) -> Failure {
    Failure { message: message.to_string(), status: 2 }
}
