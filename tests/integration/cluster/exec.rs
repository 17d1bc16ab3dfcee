//! `ferrule exec` and the cluster's `rsh`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use super::{Kind, machine, on_each_kind, script, tool, wait_for_lines};
use crate::harness::{Host, Process, User, has_other_users, wait_until};

/// With the option that names it.
fn idle_cluster(machine: &Host, options: &str) -> (Process, String) {
    let line = "echo $FERRULE_CLUSTER; exec sleep 80";
    let mut cluster = script(machine, &format!("-n 2 --head {options}"), line).spawn();
    let folder = wait_for_lines(&mut cluster, 1).remove(0);
    (cluster, format!("--cluster {folder}"))
}

fn it_passes_on_the_streams_the_folder_the_variables_and_the_status(kind: Kind) {
    let line = r#"cd /usr; export MINE=$1
        echo input | "$0" exec host1 -- sh -c 'echo $(cat) $PWD $FERRULE_RANK; exit 4'; echo $?
        "$0" exec 1 -- sh -c 'test "$0" = "$MINE" && printf %s "$0" | wc -c' "$1"
        $FERRULE_CLUSTER/rsh ${FERRULE_HOSTS#*,} echo '$FERRULE_RANK;' echo '"a  b"'
        echo unread | $FERRULE_CLUSTER/rsh -n me@host1 -l me cat\; echo '$FERRULE_RANK'"#;
    let odd = OsStr::from_bytes(b"'\" \n\xff$x");
    let finished =
        script(&machine(), &format!("-n 2 --head {}", kind.option()), line).arg(odd).run();
    assert_eq!((&*finished.stdout, &*finished.stderr), ("input /usr 1\n4\n7\n1\na  b\n1\n", ""));
}
on_each_kind!(it_passes_on_the_streams_the_folder_the_variables_and_the_status);

#[test]
fn from_outside_it_has_the_settings_of_the_cluster_and_then_its_own() {
    let machine = machine();
    let (_cluster, named) = idle_cluster(&machine, "--nics 2 --max-sge 3 --max-qp 5");
    let line = format!("exec {named} --max-qp 7 --netdev eth1 host1 -- ibv_devinfo -v");
    let devices = tool(&machine, &line).env("FERRULE_MAX_SGE", "9").run().stdout.replace('\t', "");
    for expected in ["\nmax_sge:3\n", "\nmax_qp:7\n", "::ffff:10.1.0.2"] {
        assert!(devices.contains(expected) && !devices.contains("10.0.0.2"), "{devices}");
    }
}

#[test]
fn from_outside_it_keeps_the_clusters_seed_and_profile() {
    let machine = machine();
    let (_cluster, named) = idle_cluster(&machine, "--seed 5 --like connectx-6");
    let line = format!("exec {named} --drop 1% 1 -- printenv FERRULE_SEED UCX_IB_DEVICE_SPECS");
    assert_eq!(tool(&machine, &line).run().stdout, "5\n0x15b3:0x101b:Ferrule\n");
}

#[test]
fn its_command_has_its_umask_and_ignores_what_it_ignores() {
    let line = r#"umask 027; trap '' HUP; "$0" exec 0 -- sh -c 'umask; kill -HUP $$; echo alive'"#;
    assert_eq!(script(&machine(), "-n 1", line).run().stdout, "0027\nalive\n");
}

#[test]
fn a_folder_that_the_host_lacks_is_named() {
    let line = r#"mkdir /dev/shm/mine; cd /dev/shm/mine; "$0" exec 1 -- true"#;
    let finished = script(&machine(), "-n 2 --head", line).run_to_failure();
    assert!(finished.stderr.contains(r#"cannot enter "/dev/shm/mine" on host1"#), "{finished}");
}

#[test]
fn its_signals_reach_the_command_and_its_death_kills_that() {
    let machine = machine();
    let (_cluster, named) = idle_cluster(&machine, "");
    let line = "trap 'exit 3' TERM; echo $$; sleep 80 & wait";
    for (signal, code) in [(libc::SIGTERM, Some(3)), (libc::SIGKILL, None)] {
        let mut exec = tool(&machine, &format!("exec {named} 1 -- sh -c")).arg(line).spawn();
        let command = Path::new("/proc").join(&wait_for_lines(&mut exec, 1)[0]);
        exec.signal(signal);
        let status = exec.wait().status;
        assert_eq!((status.code(), status.signal().is_some()), (code, code.is_none()));
        assert!(wait_until(|| !command.exists()));
    }
}

#[test]
fn a_bad_host_or_folder_is_refused() {
    let machine = machine();
    let (_cluster, named) = idle_cluster(&machine, "");
    for (arguments, cause) in [
        (format!("{named} host2"), "host0 to host1"),
        (format!("{named} 10.0.0.3"), "host0 to host1"),
        (format!("{named} --netdev eth1 host1"), "accepted: eth0"),
        ("--cluster /proc host0".into(), "no cluster runs"),
    ] {
        let finished =
            tool(&machine, &format!("exec {arguments} -- echo started")).run_to_failure();
        assert_eq!((finished.status.code(), &*finished.stdout), (Some(2), ""), "{finished}");
        assert!(finished.stderr.contains(cause), "{finished}");
    }
}

#[test]
fn another_user_can_run_nothing_there() {
    let machine = machine();
    let (_cluster, named) = idle_cluster(&machine.as_user(User::Root), "");
    let finished = tool(&machine, &format!("exec {named} 0 -- true")).spawn().wait();
    // In a namespace that has one user, `nobody` is that user too.
    assert_eq!(
        finished.stderr.contains("belongs to another user"),
        has_other_users(),
        "{finished}"
    );
    assert_eq!(finished.status.success(), !has_other_users(), "{finished}");
}
