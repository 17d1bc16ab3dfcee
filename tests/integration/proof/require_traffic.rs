//! `--require-traffic`.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use super::{ending, tool};
use crate::harness::{
    Finished, Host, Link, Run, TCP_PORT, User, both_cores, c_program, has_other_users, prefix,
    scratch_dir, wait_until,
};

/// The script has `$0` for the command `ferrule`, and `$1` for a program with traffic.
fn script(host: &Host, text: &str) -> Run {
    let command = tool(host, "run --netdev lo --require-traffic -- sh -c").arg(text);
    let traffic = format!("{} atomics.values", c_program("verbs-tests").display());
    command.arg(prefix().join("bin/ferrule")).arg(traffic)
}

#[track_caller]
fn assert_no_traffic(command: Run) -> Finished {
    let finished = command.run_to_failure();
    assert_eq!(finished.status.code(), Some(67), "{finished}");
    assert_eq!(finished.stderr.matches("no message went through Ferrule").count(), 1);
    finished
}

#[test]
fn a_device_or_a_connection_is_no_message() {
    let (host, dir) = (Host::new(Link::Auto), scratch_dir());
    for launcher in ["run --netdev lo", "job --netdev lo --id 7", "cluster -n 2"] {
        assert_no_traffic(tool(&host, launcher).line("--require-traffic -- ibv_devinfo"));
    }
    let connections = host.ferrule("").options("--require-traffic").arg(c_program("guest-tests"));
    let finished = assert_no_traffic(connections.arg("write_signals.connections_under_a_limit"));
    assert!(finished.counters["cm_tx_packets"] > 0, "{finished}");

    let options = format!("--require-traffic --stats-dir {}", dir.path().display());
    let killed = ending(&host, "by_a_kill").options(&options);
    let _cores = both_cores();
    killed.run();
    assert_no_traffic(host.ferrule("ibv_devinfo").options(&options));
}

#[test]
fn the_target_of_writes_has_traffic() {
    let host = Host::new(Link::Auto);
    let side = || tool(&host, "run --netdev lo --require-traffic -- ib_write_bw -x 0 -s 8 -n 5");
    let _cores = both_cores();
    let mut server = side().spawn();
    server.wait_until_listening(TCP_PORT);
    side().arg("127.0.0.1").run();
    server.finish();
}

#[test]
fn any_descendant_counts() {
    let host = Host::new(Link::Auto).as_user(User::Root);
    script(&host, "(ulimit -f 0; cd /; $1) 2>&1 | cat").run();
    if has_other_users() {
        script(&host, "umask 077; setpriv --reuid=65534 --regid=65534 --clear-groups $1").run();
    }
}

#[test]
fn launchers_nest() {
    let host = Host::new(Link::Auto);
    script(&host, r#""$0" run --require-traffic $1"#).run();
    script(&host, r#"$1; "$0" run --require-traffic true; test $? = 67"#).run();
}

#[test]
fn each_launcher_wants_its_own_bytes() {
    // Each side sends 1000 bytes, and receives as many.
    const SCRIPT: &str = r#"line="ibv_rc_pingpong -g 0 -e -n 10 -s 100"
        $line & until ss -ltn | grep -q :18515; do sleep 0.01; done; $line 127.0.0.1; wait"#;
    for (outer, inner, status) in [(1, 2000, 0), (2001, 1, 67), (1, 2001, 67)] {
        let launcher = |bytes| format!("run --netdev lo --require-traffic={bytes} --");
        let command = tool(&Host::new(Link::Auto), &launcher(outer));
        let command = command.arg(prefix().join("bin/ferrule")).line(&launcher(inner));
        let finished = command.line("sh -c").arg(SCRIPT).spawn().wait();
        assert_eq!(finished.status.code(), Some(status), "{finished}");
        assert_eq!(
            finished.stderr.contains("no process had 2001 bytes"),
            status != 0,
            "{finished}"
        );
    }
}

#[test]
fn the_command_keeps_its_status_and_gets_the_signals() {
    let host = Host::new(Link::Auto);
    let status_of = |text| script(&host, text).spawn().wait().status;
    assert_eq!(status_of("exit 3").code(), Some(3));
    assert_eq!(status_of("kill -TERM $$").signal(), Some(libc::SIGTERM));
    let caught = "trap 'exit 9' INT; kill -INT $PPID; while sleep 0.01; do :; done";
    assert_eq!(status_of(caught).code(), Some(9));
    let absent = tool(&host, "run --require-traffic /absent").run_to_failure();
    assert_eq!(absent.status.code(), Some(127));
}

#[test]
fn nothing_is_left_even_by_a_killed_launcher() {
    let host = Host::new(Link::Auto);
    for end in ["$1", "exit 1", "kill -TERM $$", "kill -KILL 0", "kill -KILL $PPID; exec sleep 600"]
    {
        let process = script(&host, &format!("echo $FERRULE_PROOF; {end}")).spawn();
        let stdout = process.wait().stdout;
        let outer = Path::new(stdout.lines().next().unwrap()).parent().unwrap();
        assert!(!outer.exists() || end.contains("KILL") && wait_until(|| !outer.exists()), "{end}");
    }
}
