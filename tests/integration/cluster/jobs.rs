//! `--job`: every process on every host can import the job.

use std::path::Path;

use serde_json::{Value, json};

use super::{Kind, machine, on_each_kind, script, sorted_lines, tool};
use crate::harness::{Finished, Host, Link, both_cores, c_program, scratch_dir};

/// Host 0 prints its server's state, and then starts the client on host 1.
const PERF: &str = r#"perf="$0 perf write_bw -n 50 --check --json -d $1"
    $perf >/dev/null &
    until state=$("$0" stats --json); [[ $state = *'"RU"'* ]]; do sleep 0.02; done
    until server=$(ss -Hltn | grep -o '[0-9.]*:18515'); do sleep 0.02; done
    "$0" exec host1 -- $perf "${server%:*}" >/dev/null && wait $! && echo "$state""#;

fn perf_has_relative_numbers_on_each_nic(kind: Kind) {
    let (machine, _cores) = (machine(), both_cores());
    for device in ["ferrule0", "ferrule7"] {
        let options = format!("-n 2 --nics 8 --head --job 42 --entries 5 {}", kind.option());
        let finished = script(&machine, &options, PERF).arg(device).run();
        let processes: Value = serde_json::from_str(&finished.stdout).unwrap();
        let found = &processes[0]["devices"][0];
        let (qp, job) = (&found["qps"][0], &found["jobs"][0]);
        assert_eq!(found["name"], device);
        assert!(qp["number"].as_u64().unwrap() < 1 << 31, "{qp}");
        assert_eq!(json!([qp["job_id"], job["id"], job["max_entries"]]), json!([42, 42, 5]));
        assert!(finished.counters["rx_packets"] >= 50 * 65536 / 4096, "{finished}");
        finished.counters.assert_only(Link::Udp);
        assert_eq!(finished.stderr, "");
    }
}

const CASE: &str = "ru_listed.inherited_job";

#[track_caller]
fn assert_both_have_the_job(finished: &Finished) {
    let mut lines = sorted_lines(finished);
    lines.retain(|line| line.starts_with("host "));
    assert_eq!(lines, ["host 0 has job 7", "host 1 has job 7"], "{finished}");
}

fn each_command_has_the_job(kind: Kind) {
    let options = format!("-n 2 --nics 2 --job 7 {}", kind.option());
    for line in [r#"exec "$@""#, r#"exec {UET_JOB_FD}<&-; "$0" job -- "$@""#] {
        let command = script(&machine(), &options, line).arg(c_program("verbs-tests"));
        assert_both_have_the_job(&command.arg(CASE).run());
    }
}

pub fn ranks_have_the_job(machine: &Host, kind: Kind, mpirun: &Path) {
    let (options, home) = (format!("-n 2 --head --job 7 {}", kind.option()), scratch_dir());
    let ranks = machine.cluster(&options, "env -C").arg(c_program("")).arg(mpirun);
    // Open MPI also looks in the working folder.
    let program = if mpirun.ends_with("mpirun.mpich") { "./verbs-tests" } else { "verbs-tests" };
    let ranks = ranks.line("-np 2").args([program, CASE]).env("HOME", home.path());
    assert_both_have_the_job(&ranks.run());
}

fn mpi_ranks_have_the_job(kind: Kind) {
    for mpirun in ["mpirun.openmpi", "mpirun.mpich"] {
        ranks_have_the_job(&machine(), kind, mpirun.as_ref());
    }
}
on_each_kind!(
    perf_has_relative_numbers_on_each_nic,
    each_command_has_the_job,
    mpi_ranks_have_the_job
);

#[test]
fn a_cluster_inside_does_not_get_the_job() {
    let inner = r#""$0" cluster -n 1 --loopback -- printenv"#;
    let finished = script(&machine(), "-n 1 --job 7 --loopback", inner).run();
    assert!(finished.stdout.contains("FERRULE_RANK=0"), "{finished}");
    assert!(!finished.stdout.contains("UET_JOB_") && !finished.stdout.contains("start-rank"));
}

#[test]
fn a_bad_job_is_refused_before_anything_starts() {
    let machine = machine();
    for (line, cause) in [
        ("cluster -n 2 --job 16777216", "does not fit the 24 bits"),
        ("cluster -n 2 --job 1 --entries 0", "it must be from 1 to 65536"),
        ("cluster -n 2 --entries 4", "--job <ID>"),
        ("cluster -n 2 --job 1 --like e810", "has no Ultra Ethernet"),
        ("job", "give --id"),
    ] {
        let finished = tool(&machine, line).line("-- echo started").run_to_failure();
        assert!(finished.stderr.contains(cause), "{finished}");
        assert_eq!((finished.status.code(), &*finished.stdout), (Some(2), ""), "{finished}");
    }
    let finished = script(&machine, "-n 1", r#""$0" job -- true"#).run_to_failure();
    assert!(finished.stderr.contains("a cluster that has --job"), "{finished}");
}
