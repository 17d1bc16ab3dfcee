//! The launcher's commands, from their start to the status that stands for them all.

use super::labels::Labels;
use super::remote::{Ending, Remote};
use crate::Failure;
use crate::run::Variables;
use crate::signals::{Caught, ENDING, Signals};
use ferrule::host::clock::{self, Time};
use ferrule::host::fd;
use ferrule::host::tuning::{FAILURE_GRACE, SIGNAL_GRACE};
use ferrule::link::cluster::{Cluster, host_name};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

pub struct Commands {
    /// With their ranks.
    running: Vec<(usize, Remote)>,
    count: usize,
    first_failure: Option<ExitStatus>,
    killed_with_host: usize,
    next_step: Option<(Time, Step)>,
}

#[derive(Clone, Copy)]
enum Step {
    Terminate,
    Kill,
}

impl Commands {
    /// On the first `count` hosts. Only host 0 gets our input.
    pub fn start(
        cluster: &Cluster,
        count: usize,
        words: &[OsString],
        variables: &Variables,
        labels: Option<&Labels>,
    ) -> Result<Self, Failure> {
        let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
        let (nothing, mut running) = (File::open("/dev/null")?, Vec::new());
        for rank in 0..count {
            let input = if rank == 0 { stdin.as_fd() } else { nothing.as_fd() };
            let start =
                |out, err| Remote::start(cluster, rank, words, variables, &[], [input, out, err]);
            let remote = if let Some(labels) = labels {
                let name = host_name(rank);
                let pipes = (labels.pipe(&name, io::stdout())?, labels.pipe(&name, io::stderr())?);
                start(pipes.0.as_fd(), pipes.1.as_fd())
            } else {
                start(stdout.as_fd(), stderr.as_fd())
            };
            running.push((rank, remote?));
        }
        Ok(Self { running, count, first_failure: None, killed_with_host: 0, next_step: None })
    }

    /// Returns when they have ended, or are to be killed with the cluster.
    pub fn wait(mut self, signals: &Signals, keep_going: bool) -> Result<ExitStatus, Failure> {
        let mut interruption = None;
        while !self.running.is_empty() {
            let mut fds = vec![signals.readable()];
            fds.extend(self.running.iter().map(|(_, remote)| remote.readable()));
            let now = clock::now();
            fd::poll(&mut fds, self.next_step.map(|(time, _)| time.max(now) - now));
            while let Some(caught) = signals.take() {
                self.signal(caught);
                caught.stop_if_typed();
                let ends =
                    ENDING.contains(&caught.signal) && !self.is_for_the_command_alone(caught);
                if ends && interruption.is_none() {
                    interruption = Some(caught.signal);
                    self.next_step = Some((clock::now() + SIGNAL_GRACE, Step::Kill));
                }
            }
            let mut endings = Vec::new();
            for (rank, remote) in std::mem::take(&mut self.running) {
                match remote.ending()? {
                    None => self.running.push((rank, remote)),
                    Some(ending) => endings.push((rank, ending)),
                }
            }
            endings.sort_by_key(|(_, ending)| ending.time);
            for (rank, ending) in endings {
                self.note(rank, &ending, interruption.is_some());
            }
            match self.next_step {
                None if self.first_failure.is_some() && !keep_going => {
                    self.next_step = Some((clock::now() + FAILURE_GRACE, Step::Terminate));
                }
                Some((time, Step::Terminate)) if time <= clock::now() => {
                    self.signal(Caught { signal: libc::SIGTERM, is_from_terminal: false });
                    self.next_step = Some((clock::now() + SIGNAL_GRACE, Step::Kill));
                }
                Some((time, Step::Kill)) if time <= clock::now() => break,
                _ => {}
            }
        }
        let ignored = interruption.filter(|_| !self.running.is_empty());
        let all_killed = (self.killed_with_host == self.count).then_some(libc::SIGKILL);
        let signal = ignored.or(all_killed).map(ExitStatus::from_raw);
        Ok(self.first_failure.or(signal).unwrap_or_default())
    }

    fn signal(&self, caught: Caught) {
        self.running.iter().for_each(|(_, remote)| remote.signal(caught));
    }

    /// To a debugger or a shell on the head, Ctrl-C does not mean the end.
    fn is_for_the_command_alone(&self, caught: Caught) -> bool {
        self.count == 1 && caught.is_from_terminal && self.running[0].1.shares_terminal
    }

    /// A test that kills a host is about how the others end.
    fn note(&mut self, rank: usize, &Ending { status, with_host, .. }: &Ending, is_expected: bool) {
        if with_host {
            self.killed_with_host += 1;
        } else if !status.success() && self.first_failure.is_none() {
            self.first_failure = Some(status);
            if self.count > 1 && !is_expected {
                let line =
                    format!("ferrule: the command failed on {}: {status}\n", host_name(rank));
                let _ = io::stderr().write_all(line.as_bytes());
            }
        }
    }
}
