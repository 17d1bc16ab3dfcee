//! `ferrule cluster`: runs a command on several hosts.
//!
//! The launcher forks a supervisor, and that forks an agent for each host. The launcher stays where
//! it is, and has the agents start its commands just as `ferrule exec` does.

mod agent;
mod append;
mod commands;
pub mod environment;
mod folder;
mod inherited;
pub mod job;
mod labels;
mod layout;
mod mpi;
mod namespaces;
mod network;
mod processes;
pub mod remote;
mod supervisor;

use crate::options::Options;
use crate::requirements::Requirements;
use crate::run::{self, Variables};
use crate::signals::Signals;
use crate::{Failure, child, library};
use append::AppendMode;
use commands::Commands;
use ferrule::host::fd;
use ferrule::host::settings::Link;
use ferrule::link::cluster;
use job::JobPlan;
use labels::Labels;
use layout::{Layout, MAX_HOSTS, MAX_NICS};
use rustix::fs::FileType;
use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use supervisor::Hosts;

#[derive(clap::Args)]
pub struct Launch {
    /// The number of hosts, up to 128
    #[arg(short = 'n', long, value_name = "N", allow_negative_numbers = true,
          value_parser = |text: &str| count(text, MAX_HOSTS))]
    hosts: u8,
    /// The number of NICs in each host, up to 8. Each is a device, on a network of its own
    #[arg(long, value_name = "K", default_value = "1", allow_negative_numbers = true,
          value_parser = |text: &str| count(text, MAX_NICS))]
    nics: u8,
    /// Give every host the Ultra Ethernet job with this JobID, as `ferrule job` does on one
    #[arg(long, value_name = "ID")]
    job: Option<u32>,
    /// The size of that job's address table. Default: the largest
    #[arg(long, value_name = "N", requires = "job")]
    entries: Option<u32>,
    /// Run the command on host 0 alone, as for mpirun
    #[arg(long)]
    head: bool,
    /// Put its host's name before each line of output
    #[arg(long)]
    label: bool,
    /// Let the other hosts' commands run to their end when one has failed
    #[arg(long)]
    keep_going: bool,
    /// Make no namespaces, and give each host only addresses on loopback
    #[arg(long)]
    loopback: bool,
    /// Run no command. Print FERRULE_CLUSTER and FERRULE_HOSTS, and stay until a signal, or the end of a pipe on the input
    #[arg(long, conflicts_with_all = ["command", "head"])]
    hold: bool,
    /// The command and its arguments
    #[arg(required_unless_present = "hold", trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    requirements: Requirements,
    #[command(flatten)]
    options: Options,
}

fn count(text: &str, most: u8) -> Result<u8, String> {
    let count = text.trim().parse().ok().filter(|count| (1..=most).contains(count));
    count.ok_or_else(|| format!("accepted: 1 to {most}"))
}

/// What the hosts are made from.
pub struct Plan {
    layout: Layout,
    /// The names of each host's devices.
    devices: Vec<String>,
    /// Our settings and what we add for our commands, which hold for those of `ferrule exec` too.
    variables: Variables,
    job: Option<JobPlan>,
    needs_raw_sockets: bool,
    library: PathBuf,
    /// Each host must find the paths in these where we do.
    words: Vec<OsString>,
}

impl Plan {
    /// Whether a `/dev/shm` of the host's own would hide a file, or lose one.
    fn uses_shared_memory(&self, folder: &Path) -> bool {
        let is_in_it = |path: &str| Path::new(path).starts_with(namespaces::SHARED_MEMORY);
        let mut words = self.words.iter().map(AsRef::as_ref).chain([folder, &self.library]);
        // A word may be an option, as in `--output=PATH`.
        words.any(|word| word.to_string_lossy().splitn(2, '=').any(is_in_it))
    }
}

impl Launch {
    pub fn execute(self) -> Result<(), Failure> {
        environment::leave_cluster_around();
        let settings = self.options.apply()?;
        let layout = Layout { size: self.hosts, nics: self.nics, loopback: None };
        let netdev = env::var(layout::NETDEV).unwrap_or_default();
        let nics = layout.chosen_nics(&netdev).map_err(|message| Failure { message, status: 2 })?;
        if let Some(rank) = settings.pkeys.last_rank().filter(|&rank| rank >= self.hosts.into()) {
            let message =
                format!("--pkeys names host{rank}, but the last is host{}", self.hosts - 1);
            return Err(Failure { message, status: 2 });
        }
        let job = self.job.map(|id| JobPlan::new(id, self.entries, &settings)).transpose()?;

        let library = library::find()?;
        let mut variables = run::environment(&settings, &library)?;
        let watchers = self.requirements.begin()?;
        variables
            .extend(watchers.variables().into_iter().chain(run::seed_variable(&settings, true)));
        let ours = env::vars_os().filter(|(name, _)| environment::is_ours(name));
        let variables = Vec::from_iter(ours.chain(variables).collect::<BTreeMap<_, _>>());
        let words = variables.iter().map(|(_, value)| value).chain(&self.command).cloned();
        let words = words.chain(env::current_dir().map(Into::into)).collect();
        let devices = (0..nics.len()).map(|nic| settings.profile.device_name(nic)).collect();
        let plan = Plan {
            layout,
            devices,
            variables,
            job,
            needs_raw_sockets: settings.link == Link::Raw,
            library,
            words,
        };

        let status = self.run(&plan)?;
        watchers.end_as(status)
    }

    fn run(&self, plan: &Plan) -> Result<ExitStatus, Failure> {
        let signals = if self.hold { Signals::catch()? } else { Signals::catch_with_stops()? };
        let hosts = self.start_hosts(plan, &signals)?;
        if self.hold {
            return hold(&hosts, &signals);
        }
        let count = if self.head { 1 } else { self.hosts.into() };
        let labels = self.label.then(Labels::new).transpose()?;
        let _append = (count > 1).then(AppendMode::set).transpose()?;
        let status =
            Commands::start(&hosts.cluster, count, &self.command, &plan.variables, labels.as_ref())
                .and_then(|commands| commands.wait(&signals, self.keep_going));
        // Their processes keep the labels' pipes open.
        drop(hosts);
        labels.into_iter().for_each(|labels| labels.finish(&signals));
        status
    }

    fn start_hosts(&self, plan: &Plan, signals: &Signals) -> Result<Hosts, Failure> {
        if self.loopback {
            return Ok(Hosts::start(plan, false, signals)?);
        }
        let (hosts, shared) = match Hosts::start(plan, true, signals) {
            Ok(hosts) if hosts.shared_files.is_empty() => return Ok(hosts),
            Ok(hosts) => {
                let files = hosts.shared_files.join(", ");
                (hosts, format!("mounts are refused here, so the hosts share {files}"))
            }
            Err(reason) => {
                let shared = format!(
                    "{reason}; so the hosts are addresses on loopback, and share this machine's \
                     host name, TCP ports, network and shared memory"
                );
                (Hosts::start(plan, false, signals)?, shared)
            }
        };
        eprintln!("ferrule: {shared}");
        Ok(hosts)
    }
}

/// `--hold`
fn hold(hosts: &Hosts, signals: &Signals) -> Result<ExitStatus, Failure> {
    let cluster = &hosts.cluster;
    let addresses: Vec<_> =
        (0..cluster.size()).map(|it| cluster.addresses(it)[0].to_string()).collect();
    let (folder, addresses) = (cluster.folder().display(), addresses.join(","));
    writeln!(io::stdout(), "{}={folder}\nFERRULE_HOSTS={addresses}", cluster::VARIABLE)?;
    // A background job has `/dev/null`, or a terminal that it may not read.
    let stdin = io::stdin();
    let kind = FileType::from_raw_mode(rustix::fs::fstat(&stdin).map_err(io::Error::from)?.st_mode);
    let watched = if matches!(kind, FileType::Fifo | FileType::Socket) { 3 } else { 2 };
    loop {
        let mut fds = [signals.readable(), hosts.supervisor.readable(), child::readable(&stdin)];
        fd::poll(&mut fds[..watched], None);
        let [_, has_ended, has_input] = fds.map(|it| it.revents != 0);
        if signals.take_ending()
            || has_input && matches!(rustix::io::read(&stdin, &mut [0; 4096]), Ok(0) | Err(_))
        {
            return Ok(ExitStatus::default());
        }
        if has_ended {
            return Err("the cluster has ended".into());
        }
    }
}
