//! `ferrule fault`: breaks something while programs run, and mends it.

use crate::Failure;
use crate::options::argument;
use clap::{ArgMatches, Command};
use ferrule::host::{self, settings};
use ferrule::link::cluster::Cluster;
use ferrule::link::fault::{self, Injection, PacketFaults, Qps, Sides};
use ferrule::verbs::RequestFault;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Fault {
    #[command(subcommand)]
    kind: Kind,
    /// The cluster's folder. Default: FERRULE_CLUSTER, or else your only running cluster
    #[arg(long, global = true, value_name = "FOLDER")]
    cluster: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Kind {
    /// Take the port down: IBV_EVENT_PORT_ERR, and no packet passes
    PortDown(Target),
    /// Undo port-down: IBV_EVENT_PORT_ACTIVE
    PortUp(Target),
    /// Fail a queue pair, with IBV_EVENT_QP_FATAL and its work flushed, or one of its requests
    Qp {
        #[command(flatten)]
        target: Target,
        /// A number as `ferrule stats` lists it, `next` for the next that is created, or `all`
        qp: Qps,
        /// Not now, but at the Nth request that is posted to its send queue from now on
        #[arg(long, value_name = "N")]
        request: Option<u64>,
        /// End that request with an error such as RETRY_EXC_ERR, which has its usual effect on the QP
        #[arg(long, requires = "request")]
        status: Option<String>,
        /// Only lose the first packet of the Nth request from now, once
        #[arg(long, value_name = "N", conflicts_with = "request")]
        lose: Option<u64>,
    },
    /// From now on the packets that the target sends meet these faults, and no others
    Packets {
        #[command(flatten)]
        target: Target,
        /// Only those of one queue pair: a number, or `next` for the next that is created
        #[arg(long)]
        qp: Option<Qps>,
        #[command(flatten)]
        options: PacketOptions,
    },
    /// Undo port-down, packets, and the faults that still wait for their requests
    Clear(Target),
    /// Lose all packets between two hosts of a cluster, or between two groups
    Partition {
        /// A host's name, rank or address; or several, comma separated
        a: String,
        /// The other side
        b: String,
        /// Let TCP and all else pass, as it does anyway in a cluster on loopback
        #[arg(long)]
        rdma_only: bool,
    },
    /// Undo a partition or, with no argument, all of them
    Heal {
        /// A host's name, rank or address; or several, comma separated
        #[arg(requires = "b")]
        a: Option<String>,
        /// The other side
        b: Option<String>,
    },
    /// Kill all the processes of a host. The cluster goes on, and `ferrule exec` starts new ones
    Kill {
        /// Its name, rank or address
        host: String,
    },
}

#[derive(clap::Args)]
struct Target {
    /// A process id, the name or address of a cluster's host, or `all` for all its hosts. Processes
    /// must be yours unless you are root
    target: String,
    /// Only this device, by the name that programs know. Default: all
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
}

/// For what is wrong with the arguments.
fn refused(error: host::Error) -> Failure {
    Failure { message: error.to_string(), status: 2 }
}

impl Target {
    fn inject(
        self,
        fault: host::Result<fault::Fault>,
        folder: Option<&Path>,
    ) -> Result<(), Failure> {
        let injection = Injection { fault: fault.map_err(refused)?, device: self.device };
        let target = fault::Target::find(&self.target, injection.device.as_deref(), folder);
        Ok(target.map_err(refused)?.inject(&injection)?)
    }
}

impl Fault {
    pub fn execute(self) -> Result<(), Failure> {
        use fault::Fault;
        let folder = self.cluster.as_deref();
        let cluster = || Cluster::find(folder).map_err(refused);
        match self.kind {
            Kind::PortDown(target) => target.inject(Ok(Fault::Port { is_down: true }), folder),
            Kind::PortUp(target) => target.inject(Ok(Fault::Port { is_down: false }), folder),
            Kind::Qp { target, qp, request, status, lose } => {
                let fault = match (lose, request) {
                    (Some(nth), _) => Fault::request(qp, nth, RequestFault::Lose),
                    (_, Some(nth)) => (status.as_deref())
                        .map_or(Ok(RequestFault::FAIL_QP), fault::ending_with)
                        .and_then(|fault| Fault::request(qp, nth, fault)),
                    _ => Fault::fail_qp(qp),
                };
                target.inject(fault, folder)
            }
            Kind::Packets { target, qp, options } => {
                let faults =
                    PacketFaults::new(options.0.iter().map(|(name, text)| (*name, &**text)));
                let qps = qp.unwrap_or(Qps::All);
                target.inject(faults.map(|faults| Fault::Packets { qps, faults }), folder)
            }
            Kind::Clear(target) => target.inject(Ok(Fault::Clear), folder),
            Kind::Partition { a, b, rdma_only } => {
                Ok(Sides::find(&cluster()?, &a, &b).map_err(refused)?.partition(rdma_only)?)
            }
            Kind::Heal { a: Some(a), b: Some(b) } => {
                Ok(Sides::find(&cluster()?, &a, &b).map_err(refused)?.heal()?)
            }
            Kind::Heal { .. } => Ok(fault::heal_all(&cluster()?)?),
            Kind::Kill { host } => {
                let cluster = cluster()?;
                Ok(cluster.kill(cluster.rank(&host).map_err(refused)?)?)
            }
        }
    }
}

/// The settings for faults in packets that were given, with their values.
struct PacketOptions(Vec<(&'static str, String)>);

impl clap::Args for PacketOptions {
    fn augment_args(command: Command) -> Command {
        let wanted = settings::ALL.iter().filter(|it| PacketFaults::OPTIONS.contains(&it.option));
        command.args(wanted.map(argument))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for PacketOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |name| Some((name, matches.get_one::<String>(name)?.clone()));
        Ok(Self(PacketFaults::OPTIONS.into_iter().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}
