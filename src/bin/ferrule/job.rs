//! `ferrule job`: allocates a job and hands it to a command, as a scheduler would.

use crate::Failure;
use crate::cluster;
use crate::options::{Options, find_device};
use crate::requirements::Requirements;
use crate::run;
use ferrule::host::fd::Fd;
use ferrule::host::interfaces;
use ferrule::host::settings::Settings;
use ferrule::verbs::{self, Adapter, JobAttr};
use std::ffi::OsString;
use std::io;
use std::os::fd::RawFd;

/// Names the descriptor to give to `ibv_import_job`.
pub const DESCRIPTOR_VARIABLE: &str = "UET_JOB_FD";
pub const ID_VARIABLE: &str = "UET_JOB_ID";

#[derive(clap::Args)]
pub struct Job {
    /// The JobID. Default: the job that the cluster around this command has from --job
    #[arg(long, value_name = "N")]
    id: Option<u32>,
    /// The size of the address table. Default: the largest
    #[arg(long, value_name = "N", requires = "id")]
    entries: Option<u32>,
    /// The device. Default: the first
    #[arg(short = 'd', long, value_name = "NAME", requires = "id")]
    ib_dev: Option<String>,
    /// The job's source GID
    #[arg(short = 'x', long, value_name = "N", default_value_t = 0, requires = "id")]
    gid_index: u8,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    requirements: Requirements,
    #[command(flatten)]
    options: Options,
}

/// A job that every command which we start inherits.
#[derive(Clone, Copy)]
pub struct InheritedJob {
    pub id: u32,
    pub descriptor: RawFd,
}

impl InheritedJob {
    pub fn new(id: u32, exported: Fd) -> io::Result<Self> {
        Ok(Self { id, descriptor: exported.into_inheritable()? })
    }

    pub fn variables(self) -> [(&'static str, String); 2] {
        [(DESCRIPTOR_VARIABLE, self.descriptor.to_string()), (ID_VARIABLE, self.id.to_string())]
    }
}

/// The job that the options ask for, with the first GID as its source.
pub fn attr(id: u32, entries: Option<u32>, settings: &Settings) -> JobAttr {
    let max_addr_entries = entries.unwrap_or(settings.limits.max_addr_entries);
    JobAttr { id, max_addr_entries, ..JobAttr::default() }
}

impl Job {
    pub fn execute(self) -> Result<(), Failure> {
        let settings = self.options.apply()?;
        let job = match self.id {
            Some(id) => self.allocate(id, &settings)?,
            None => cluster::job::of_this_host()?,
        };
        run::exec(&self.command, settings, &self.requirements, &job.variables())
    }

    fn allocate(&self, id: u32, settings: &Settings) -> Result<InheritedJob, Failure> {
        let mut devices = interfaces::discover(settings)?;
        let device = devices.swap_remove(find_device(&devices, self.ib_dev.as_deref())?);
        let attr = JobAttr { sgid_index: self.gid_index, ..attr(id, self.entries, settings) };
        let job = verbs::Job::new(&Adapter::new(device, settings.limits), &attr)?;
        Ok(InheritedJob::new(id, job.export_for_good()?)?)
    }
}
