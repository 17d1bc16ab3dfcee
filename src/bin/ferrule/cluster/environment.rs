//! The variables of a command on a host: its client's, the cluster's and the host's own.

use super::layout::{Layout, NETDEV};
use super::mpi;
use crate::job::{DESCRIPTOR_VARIABLE, ID_VARIABLE, InheritedJob};
use crate::run::Variables;
use ferrule::host::{Error, Result, proof};
use ferrule::link::cluster::{self, Cluster};
use std::collections::HashMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::Path;

pub fn is_ours(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b"FERRULE_")
}

/// For a client of another cluster than the one around it: removes the variables that hold only
/// for that one. Call it before any thread starts.
pub fn leave_cluster_around() {
    let Some(folder) = env::var_os(cluster::VARIABLE) else { return };
    let is_isolated = Cluster::open(folder.as_ref()).is_ok_and(|it| it.is_isolated);
    let defaults =
        [mpi::variables(is_isolated, folder.as_ref()), mpi::job_variables(folder.as_ref())]
            .concat();
    let unchanged = env::vars_os().filter(|it| {
        defaults.contains(it) || mpi::names_temporary_folder(folder.as_ref(), &it.0, &it.1)
    });
    for name in unchanged.map(|(name, _)| name).chain([NETDEV.into(), cluster::VARIABLE.into()]) {
        // SAFETY: this process has one thread.
        unsafe { env::remove_var(name) };
    }
}

pub struct Environment<'a> {
    pub layout: Layout,
    pub rank: u8,
    pub folder: &'a Path,
    /// The launcher's settings, and all else that it adds for its own commands.
    pub of_cluster: &'a Variables,
    pub job: Option<InheritedJob>,
}

impl Environment<'_> {
    /// The client's variables win if it is in the cluster, since they began as the cluster's. Another
    /// client's settings win only if they are among its `options`.
    pub fn of_command(
        &self,
        mut of_client: Variables,
        options: &[String],
    ) -> Result<HashMap<OsString, OsString>> {
        let mut defaults = mpi::variables(self.layout.is_isolated(), self.folder);
        defaults.extend(self.job.iter().flat_map(|_| mpi::job_variables(self.folder)));
        let temporary = mpi::temporary_folder(self.folder, self.rank);
        defaults.push((mpi::TEMPORARY_FOLDER_VARIABLE.into(), temporary.into()));
        of_client.retain(|(name, value)| !mpi::names_temporary_folder(self.folder, name, value));
        let mut all = HashMap::from_iter(defaults.into_iter().chain(of_client));
        let is_outside = !all.contains_key(OsStr::new(cluster::VARIABLE));
        for (name, ours) in self.of_cluster {
            let value = all.entry(name.clone()).or_insert_with(|| ours.clone());
            if !is_outside || !is_ours(name) || value == ours {
                continue;
            }
            if name == proof::VARIABLE {
                value.extend([":".as_ref(), &**ours]);
            } else if !options.iter().any(|option| name == &**option) {
                value.clone_from(ours);
            }
        }
        let netdev = all.remove(OsStr::new(NETDEV)).unwrap_or_default();
        let nics = self.layout.chosen_nics(&netdev.to_string_lossy());
        let nics = nics.map_err(|reason| Error::new(libc::ENODEV, format_args!("{reason}")))?;
        all.extend(self.layout.variables(self.rank, &nics, self.folder));
        // The client's descriptors do not come along.
        if all.remove(OsStr::new(DESCRIPTOR_VARIABLE)).is_some() {
            all.remove(OsStr::new(ID_VARIABLE));
        }
        let of_job = self.job.into_iter().flat_map(InheritedJob::variables);
        all.extend(of_job.map(|(name, value)| (name.into(), value.into())));
        Ok(all)
    }
}
