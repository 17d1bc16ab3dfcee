//! What a host has of its own, and what it can reach.

use std::collections::BTreeSet;
use std::fs;

use super::{Kind, machine, on_each_kind, script, sorted_lines, tool};
use crate::harness::{Family, Link, Network, User, prefix, scratch_dir, variants};

fn no_two_hosts_look_alike(user: User) {
    let machine = machine().as_user(user);
    let marks = "hostname; cat /proc/sys/kernel/random/boot_id /sys/class/net/eth?/address
                 readlink /proc/self/ns/{net,ipc}; stat --format %d /dev/shm; exit 0";
    let outside = || machine.command_as(user, "bash -c").arg(marks).run().stdout;
    let before = outside();
    let finished = script(&machine, "-n 3 --nics 2", marks).run();
    let distinct: BTreeSet<_> = finished.stdout.lines().collect();
    assert_eq!((distinct.len(), &*finished.stderr), (3 * 7, ""), "{finished}");
    assert!(before.lines().all(|mark| !distinct.contains(mark)), "{before}{finished}");
    assert_eq!(outside(), before);
}
variants!(no_two_hosts_look_alike { nobody: User::Nobody, root: User::Root });

#[test]
fn a_command_gains_no_privilege() {
    let line = "echo $(id -u) $(grep CapEff /proc/self/status)";
    let finished = script(&machine(), "-n 1", line).run();
    assert_eq!(finished.stdout, "65534 CapEff: 0000000000000000\n");
}

fn each_host_knows_its_place(kind: Kind) {
    let line = r#"echo $FERRULE_RANK $FERRULE_SIZE $FERRULE_HOSTS \
                  $(ibv_devinfo -v | grep -o '::ffff:[0-9.]*' | uniq)"#;
    let finished = script(&machine(), &format!("-n 2 --nics 2 {}", kind.option()), line).run();
    let expected = match kind {
        Kind::Isolated => [
            "0 2 10.0.0.1,10.0.0.2 ::ffff:10.0.0.1 ::ffff:10.1.0.1",
            "1 2 10.0.0.1,10.0.0.2 ::ffff:10.0.0.2 ::ffff:10.1.0.2",
        ],
        Kind::Loopback => [
            "0 2 127.10.0.1,127.10.0.2 ::ffff:127.10.0.1 ::ffff:127.10.1.1",
            "1 2 127.10.0.1,127.10.0.2 ::ffff:127.10.0.2 ::ffff:127.10.1.2",
        ],
    };
    assert_eq!((sorted_lines(&finished), &*finished.stderr), (expected.into(), ""));
}
on_each_kind!(each_host_knows_its_place);

/// A refusal is an answer from the other host. ARP would overflow its table at this size.
#[test]
fn each_of_many_hosts_reaches_every_other_by_name() {
    let line = r#"for ((rank = 0; rank < FERRULE_SIZE; rank++)); do
                      true 3<>/dev/tcp/host$rank/9
                  done 2>&1 | grep -c 'connect: Connection refused'"#;
    assert_eq!(script(&machine(), "-n 64", line).run().stdout, "64\n".repeat(64));
}

#[test]
fn the_most_hosts_and_the_most_nics_start() {
    let finished = script(&machine(), "-n 128", "echo ${FERRULE_HOSTS##*,}").run();
    assert_eq!((finished.stdout, &*finished.stderr), ("10.0.0.128\n".repeat(128), ""));
    let finished = script(&machine(), "-n 2 --nics 8", "ibv_devinfo | grep -c PORT_ACTIVE").run();
    assert_eq!(finished.stdout, "8\n8\n");
}

#[test]
fn nothing_outside_can_be_reached() {
    let network = Network::veth(Link::Auto, Family::V4);
    let knock = "for to in 192.0.2.1 192.0.2.2 2001:db8::2; do true 3<>/dev/tcp/$to/9; done; true";
    let outside = network.server.command("bash -c").arg(knock).run();
    assert_eq!(outside.stderr.matches("connect: Connection refused").count(), 3, "{outside}");
    let inside = script(&network.server, "-n 1", knock).run();
    assert_eq!(inside.stderr.matches("connect: Network is unreachable").count(), 3, "{inside}");
}

#[test]
fn where_namespaces_are_refused_one_line_says_what_is_shared() {
    let refusing = "echo 0 >/proc/sys/user/max_user_namespaces &&
        exec setpriv --bounding-set=-all \"$0\" cluster -n 2 -- printenv FERRULE_NETDEV";
    let shell = machine().command("unshare --map-root-user sh -c").arg(refusing);
    let finished = shell.arg(prefix().join("bin/ferrule")).run();
    assert_eq!(sorted_lines(&finished), ["127.10.0.1", "127.10.0.2"]);
    let [line] = finished.stderr.lines().collect::<Vec<_>>()[..] else { panic!("{finished}") };
    assert!(line.contains("user namespace") && line.contains("host name, TCP ports"), "{line}");
}

/// With no folder that may hold programs, a lone command keeps the library in its memory.
#[test]
fn hosts_never_lose_the_library() {
    let machine = machine();
    let setup = r#"mount -t tmpfs tmpfs /mnt; cp "$0" /mnt
        for place in /tmp /var/tmp /dev/shm; do mount -t tmpfs -o noexec tmpfs $place; done"#;
    machine.command("sh -ec").arg(setup).arg(prefix().join("bin/ferrule")).run();
    let line = "env -u TMPDIR -u XDG_RUNTIME_DIR /mnt/ferrule cluster -n 2 -- ibv_devinfo";
    let finished = machine.command_as(machine.user, line).run();
    assert_eq!(finished.stdout.matches("PORT_ACTIVE").count(), 2, "{finished}");
    assert!(finished.stderr.starts_with("ferrule: cannot read /proc/"), "{finished}");
}

fn a_cluster_can_start_another(kind: Kind) {
    // Rank 0 waits for the end of its input: MPICH's mpirun dies of SIGPIPE if it has gone by then.
    let rank = "printenv FERRULE_NETDEV FERRULE_RANK; [ $FERRULE_RANK != 0 ] || cat";
    let inner = format!(
        r#"exec "$0" cluster -n 3 --head {} -- mpirun.mpich sh -c '{rank}'"#,
        kind.option()
    );
    let finished = script(&machine(), &format!("-n 2 --head {}", kind.option()), &inner).run();
    let expected = match kind {
        Kind::Isolated => ["0", "1", "2", "eth0", "eth0", "eth0"],
        Kind::Loopback => ["0", "1", "127.11.0.1", "127.11.0.2", "127.11.0.3", "2"],
    };
    assert_eq!((sorted_lines(&finished), &*finished.stderr), (expected.into(), ""));
}
on_each_kind!(a_cluster_can_start_another);

#[test]
fn an_inner_cluster_takes_nothing_that_was_made_for_the_outer() {
    let inner =
        r#""$0" cluster -n 1 --nics 3 -- sh -c 'echo $FERRULE_NETDEV $UCX_TLS $HYDRA_IFACE'"#;
    let outer = script(&machine(), "-n 1 --nics 2 --loopback", inner).env("HYDRA_IFACE", "mine");
    assert_eq!(outer.run().stdout, "eth0,eth1,eth2 mine\n");
}

#[test]
fn a_working_folder_need_not_be_ours() {
    let (machine, folder) = (machine(), scratch_dir());
    let script =
        r#"mkdir -p "$1/a/b"; cd "$1/a/b"; chmod 0 ..; "$0" cluster -n 1 -- pwd; chmod 700 "$1/a""#;
    let shell = machine.command_as(machine.user, "sh -ec").arg(script);
    let finished = shell.arg(prefix().join("bin/ferrule")).arg(folder.path()).run();
    assert!(finished.stdout.ends_with("/a/b\n"), "{finished}");
}

fn settings_reach_every_host(kind: Kind) {
    let line = "echo $(ibv_devinfo 2>&1 | grep -o 'seed [0-9]*') $(ibv_devinfo -v | grep -E 'max_sge:|::ffff:' | tr -d '\t')";
    let options = format!("-n 2 --nics 3 {} --netdev eth2 --max-sge 3 --drop 1%", kind.option());
    let finished = script(&machine(), &options, line).run();
    let seed = finished.stdout.split(' ').nth(1).unwrap();
    let network = if kind == Kind::Isolated { "10.2.0" } else { "127.10.2" };
    assert!(seed.parse::<u64>().is_ok() && finished.stdout.lines().count() == 2, "{finished}");
    for (line, number) in sorted_lines(&finished).into_iter().zip(1..) {
        assert!(line.starts_with(&format!("seed {seed} max_sge:3 ")), "{finished}");
        let mut addresses = line.split("::ffff:").skip(1).peekable();
        assert!(addresses.peek().is_some(), "{finished}");
        assert!(addresses.all(|it| it.starts_with(&format!("{network}.{number},"))), "{finished}");
    }
}
on_each_kind!(settings_reach_every_host);

#[test]
fn files_that_are_meant_for_dev_shm_arrive_there() {
    let machine = machine();
    machine.command("mount -t tmpfs tmpfs /dev/shm").run();
    tool(&machine, "cluster -n 2 --stats-dir /dev/shm/new -- ibv_devinfo").run();
    assert_eq!(machine.command("ls /dev/shm/new").run().stdout.matches(".json").count(), 2);
    tool(&machine, "cluster -n 1 -- dd if=/etc/passwd of=/dev/shm/copy").run();
    machine.command("cmp /etc/passwd /dev/shm/copy").run();
}

#[test]
fn bad_input_is_refused_before_anything_starts() {
    let (machine, folder) = (machine(), scratch_dir());
    for (options, cause) in [
        ("", "--hosts"),
        ("-n 0", "1 to 128"),
        ("-n -1", "1 to 128"),
        ("-n 129", "1 to 128"),
        ("-n 99999999999999999999", "1 to 128"),
        ("-n two", "1 to 128"),
        ("-n 2 --nics 0", "1 to 8"),
        ("-n 2 --nics 9", "1 to 8"),
        ("-n 2 --netdev eth1", "accepted: eth0, or lo"),
        ("-n 2 --netdev 192.0.2.1", "accepted: eth0, or lo"),
        ("-n 2 --drop lots", "--drop"),
        ("-n 2 --like connectx-0", "--like"),
        ("-n 2 --stats-dir /proc/absent", "--stats-dir"),
        ("-n 2 --hold", "--hold"),
    ] {
        let launcher = tool(&machine, &format!("cluster {options} -- echo started"));
        let finished = launcher.env("TMPDIR", folder.path()).run_to_failure();
        assert_eq!((finished.status.code(), &*finished.stdout), (Some(2), ""), "{finished}");
        assert!(finished.stderr.contains(cause), "{finished}");
    }
    assert_eq!(tool(&machine, "cluster -n 2").run_to_failure().status.code(), Some(2));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}
