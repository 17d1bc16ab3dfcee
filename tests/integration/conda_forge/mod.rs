//! What needs programs from conda-forge, which `scripts/test` installs.

mod glibc;
mod releases;

use crate::cluster::{Kind, jobs, mpi};
use crate::harness::{Host, Link, checkout, scratch_dir, tools};

#[test]
fn the_github_actions_example_is_valid() {
    let actionlint =
        Host::new(Link::Auto).command("").arg(tools().join("actionlint/bin/actionlint"));
    actionlint.arg(checkout().join("examples/github-actions.yml")).run();
}

#[test]
fn open_mpi_5_runs_across_a_cluster() {
    let (machine, folder) = (Host::new(Link::Auto).checked(), scratch_dir());
    let (prefix, compiler) = (tools().join("openmpi-5.0"), machine.command(""));
    let compiler = compiler.arg(prefix.join("bin/mpicc")).env("OMPI_CC", "cc");
    let program = mpi::compile(compiler, folder.path());
    mpi::allreduce(&machine, Kind::Isolated, 4, &prefix.join("bin/mpirun"), &program);
}

#[test]
fn the_ranks_of_open_mpi_5_have_the_clusters_job() {
    let mpirun = tools().join("openmpi-5.0/bin/mpirun");
    jobs::ranks_have_the_job(&Host::new(Link::Auto), Kind::Isolated, &mpirun);
}
