//! `ferrule provider`: stock libibverbs loads Ferrule by itself, with no preloading.

use std::path::PathBuf;

use tempfile::TempDir;

use crate::harness::{
    Counters, Host, Link, Run, TCP_PORT, User, both_cores, c_program, prefix, scratch_dir,
};

/// A host with a `/dev` and an `/etc/libibverbs.d` of its own.
struct Machine {
    host: Host,
    ferrule: PathBuf,
    stats: TempDir,
}

impl Machine {
    fn new() -> Self {
        let (host, dev) = (Host::new(Link::Udp), scratch_dir());
        let script = r#"mount -t tmpfs -o mode=755 tmpfs "$0"
            for name in null urandom; do : >"$0/$name"; mount --bind "/dev/$name" "$0/$name"; done
            mount --rbind "$0" /dev
            mount -t tmpfs -o mode=755 tmpfs /etc/libibverbs.d"#;
        host.command("sh -ec").arg(script).arg(dev.path()).run();
        host.command("umount --recursive").arg(dev.path()).run();
        Self { host, ferrule: prefix().join("bin/ferrule"), stats: scratch_dir() }
    }

    /// Runs `script` after the documented command.
    fn run_as(&self, user: User, options: &str, script: &str) -> Run {
        let provider =
            format!(r#""$0" provider --netdev lo --link udp --stats-dir "$1" {options}"#);
        let script = format!(r#"variables=$({provider}); eval "$variables"; {script}"#);
        self.host.command_as(user, "sh -ec").arg(script).args([&self.ferrule, self.stats.path()])
    }

    fn run(&self, script: &str) -> Run {
        self.run_as(User::Root, "", script)
    }
}

#[track_caller]
fn assert_shows_the_device(devinfo: Run) {
    let finished = devinfo.run();
    for text in ["ferrule0", "PORT_ACTIVE", "::ffff:127.0.0.1, RoCE v2"] {
        assert!(finished.stdout.contains(text), "{text} in {finished}");
    }
    assert_eq!(finished.stderr, "");
}

/// The stock rxe provider takes any device whose name starts like its own, if it is loaded first.
#[test]
fn a_profile_keeps_its_devices_from_the_stock_providers() {
    let machine = Machine::new();
    machine.host.command("sh -c").arg("echo driver rxe >/etc/libibverbs.d/rxe.driver").run();
    for (profile, name) in [("soft-roce", "rxe0"), ("connectx-6", "mlx5_0")] {
        let options = format!("--system --like {profile}");
        let devinfo = machine.run_as(User::Root, &options, "ibv_devinfo -v").run();
        for text in [name, "PORT_ACTIVE", "::ffff:127.0.0.1, RoCE v2"] {
            assert!(devinfo.stdout.contains(text), "{text} in {devinfo}");
        }
    }
}

#[test]
fn nothing_changes_until_someone_asks() {
    let machine = Machine::new();
    let others_see_nothing = || {
        let finished = machine.host.command("ibv_devinfo").run_to_failure();
        assert!(!finished.to_string().contains("ferrule0"), "{finished}");
    };
    others_see_nothing();
    assert_shows_the_device(machine.run_as(User::Root, "--system", "ibv_devinfo -v"));
    others_see_nothing();
}

#[test]
fn root_is_needed_only_once() {
    let machine = Machine::new();
    assert_shows_the_device(machine.run("ibv_devinfo -v"));
    assert_shows_the_device(machine.run_as(User::Nobody, "", "ibv_devinfo -v"));
}

#[test]
fn by_a_driver_file() {
    let machine = Machine::new();
    let script = r#"test -z "${RDMAV_DRIVERS-}${LD_PRELOAD-}"; ibv_devinfo -v"#;
    assert_shows_the_device(machine.run_as(User::Root, "--system", script));

    // The shipped file relies on the loader's search path.
    let copy = machine.host.command("cp").arg(prefix().join("share/ferrule/ferrule.driver"));
    copy.arg("/etc/libibverbs.d").run();
    let devinfo = machine.run("unset RDMAV_DRIVERS; ibv_devinfo -v");
    assert_shows_the_device(devinfo.env("LD_LIBRARY_PATH", prefix().join("lib/libibverbs")));
}

#[test]
fn from_the_command_alone() {
    let (mut machine, dir) = (Machine::new(), scratch_dir());
    machine.host.command("cp").args([&machine.ferrule, dir.path()]).run();
    machine.ferrule = dir.path().join("ferrule");
    assert_shows_the_device(machine.run("ibv_devinfo -v").env("XDG_RUNTIME_DIR", dir.path()));
}

#[test]
fn polling_perftest() {
    let (machine, _cores) = (Machine::new(), both_cores());
    let mut server = machine.run("exec ib_write_bw -F -n 200").spawn();
    server.wait_until_listening(TCP_PORT);
    let client = machine.run("exec ib_write_bw -F -n 200 127.0.0.1").run();
    for side in [client, server.finish()] {
        assert!(side.stdout.contains(" 65536      200 "), "{side}");
        assert_eq!(side.stderr, "");
    }
    let counters = Counters::read(machine.stats.path());
    assert_eq!(counters.processes, 2);
    counters.assert_only(Link::Udp);
}

#[test]
fn what_it_lacks_names_the_cure() {
    let machine = Machine::new();
    for (line, lack) in [
        ("ibv_rc_pingpong -g 0 -e", "no completion channels"),
        ("rping -s -a 127.0.0.1", "no rdma_cm"),
    ] {
        let finished = machine.run(line).run_to_failure();
        let messages: Vec<_> =
            finished.stderr.lines().filter(|it| it.contains("ferrule[")).collect();
        let names_both =
            |message: &str| message.contains(lack) && message.contains("`ferrule run`");
        assert!(matches!(messages[..], [message] if names_both(message)), "{finished}");
    }
}

#[test]
fn another_devices_file_is_left_alone() {
    let machine = Machine::new();
    machine.host.command("install -D /dev/null /dev/infiniband/uverbs0").run();
    let finished = machine.run("true").run_to_failure();
    assert!(finished.stderr.contains("uverbs0 belongs to another device"), "{finished}");
}

#[test]
fn a_kernel_with_rdma_support_is_refused() {
    let provider = Machine::new().run("true").env("LD_PRELOAD", c_program("librdma-kernel.so"));
    let finished = provider.run_to_failure();
    assert!(finished.stderr.contains("the kernel's devices; use `ferrule run`"), "{finished}");
}
