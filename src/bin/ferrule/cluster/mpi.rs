//! What `mpirun` must be told in order to put its ranks on the cluster's hosts and use their devices.

use super::folder;
use super::layout::Layout;
use crate::exec::RSH;
use crate::run::Variables;
use ferrule::host::thread::effective_uid;
use ferrule::link::cluster::host_name;
use std::ffi::OsStr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// Open MPI closes all descriptors before it starts a rank, so in a cluster with a job it runs this
/// script instead. It also looks for a program in the working folder.
const START_RANK: &str = "start-rank";
const START_RANK_TEXT: &str = r#"program=$1
shift
command -v "$program" >/dev/null || program=./$program
exec "${0%/*}/ferrule" job -- "$program" "$@"
"#;
const OPEN_MPI_HOSTS: &str = "open-mpi-hosts";
const HYDRA_HOSTS: &str = "hosts";
const TEMPORARY_FOLDERS: &str = "open-mpi";
pub const TEMPORARY_FOLDER_VARIABLE: &str = "OMPI_MCA_orte_tmpdir_base";

pub fn write_files(layout: Layout, folder: &Path) -> io::Result<()> {
    [RSH, "ferrule"].iter().try_for_each(|name| symlink(env::current_exe()?, folder.join(name)))?;
    folder::write(folder, START_RANK, START_RANK_TEXT)?;
    let name = |rank: u8| match layout.is_isolated() {
        true => host_name(rank.into()),
        false => layout.ipv4(rank, 0).to_string(),
    };
    for (file, ending) in [(OPEN_MPI_HOSTS, " slots=1\n"), (HYDRA_HOSTS, "\n")] {
        let lines: String = (0..layout.size).map(|rank| name(rank) + ending).collect();
        folder::write(folder, file, &lines)?;
    }
    (0..layout.size).try_for_each(|rank| fs::create_dir_all(temporary_folder(folder, rank)))
}

/// Open MPI names its temporary files by the host name, which other clusters have too, and on
/// loopback the other hosts.
pub fn temporary_folder(folder: &Path, rank: u8) -> PathBuf {
    folder.join(TEMPORARY_FOLDERS).join(rank.to_string())
}

/// Whether a variable names that folder for one of the cluster's hosts.
pub fn names_temporary_folder(folder: &Path, name: &OsStr, value: &OsStr) -> bool {
    name == TEMPORARY_FOLDER_VARIABLE && Path::new(value).starts_with(folder)
}

/// More defaults, for a cluster with a job.
pub fn job_variables(folder: &Path) -> Variables {
    let agent = format!("/bin/sh {}", folder.join(START_RANK).display());
    let names = ["OMPI_MCA_orte_fork_agent", "PRTE_MCA_odls_base_exec_agent"];
    names.into_iter().map(|name| (name.into(), (&agent).into())).collect()
}

/// Defaults, which the user's own variables and options override.
pub fn variables(is_isolated: bool, folder: &Path) -> Variables {
    let [rsh, open_mpi_hosts, hydra_hosts] =
        [RSH, OPEN_MPI_HOSTS, HYDRA_HOSTS].map(|name| folder.join(name).display().to_string());
    let mut variables = vec![
        // Open MPI 4. A scheduler around us knows nothing of our hosts.
        ("OMPI_MCA_plm", "rsh"),
        ("OMPI_MCA_ras", "^slurm,tm,lsf,gridengine"),
        ("OMPI_MCA_plm_rsh_agent", &*rsh),
        ("OMPI_MCA_orte_default_hostfile", &open_mpi_hosts),
        // Our rsh passes the environment on. As options, the head's values would override a host's.
        ("OMPI_MCA_plm_rsh_pass_environ_mca_params", "0"),
        ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
        // Each host would bind its first rank to the same core.
        ("OMPI_MCA_hwloc_base_binding_policy", "none"),
        ("OMPI_MCA_mpi_yield_when_idle", "1"),
        // Debian excludes UCX, and Open MPI itself takes it only for Mellanox devices.
        ("OMPI_MCA_pml", ""),
        ("OMPI_MCA_osc", ""),
        ("OMPI_MCA_opal_common_ucx_tls", "any"),
        ("OMPI_MCA_opal_common_ucx_devices", "any"),
        // Open MPI 5
        ("PRTE_MCA_plm", "ssh"),
        ("PRTE_MCA_plm_ssh_agent", &rsh),
        ("PRTE_MCA_prte_default_hostfile", &open_mpi_hosts),
        ("PRTE_MCA_rmaps_default_mapping_policy", "slot:oversubscribe"),
        ("PRTE_MCA_hwloc_default_binding_policy", "none"),
        // MPICH and its relatives
        ("HYDRA_RMK", "user"),
        ("HYDRA_LAUNCHER", "rsh"),
        ("HYDRA_LAUNCHER_EXEC", &rsh),
        ("HYDRA_HOST_FILE", &hydra_hosts),
        // Our rsh passes the environment on. Hydra would pass the head's rank and addresses too.
        ("HYDRA_ENV", "none"),
    ];
    if effective_uid() == 0 {
        variables
            .extend([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    }
    if !is_isolated {
        variables.extend([
            // UCX takes the hosts for one, and would use shared memory or the machine's network.
            ("UCX_TLS", "^sm,tcp"),
            // So would Open MPI, which names its shared memory by the host name.
            ("OMPI_MCA_btl", "self,tcp"),
            ("OMPI_MCA_btl_tcp_if_include", "lo"),
            ("OMPI_MCA_oob_tcp_if_include", "lo"),
            ("HYDRA_IFACE", "lo"),
        ]);
    }
    variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}
