//! What the kernel would say of a device: sysfs and NETLINK_RDMA, through unmodified tools.

use serde_json::{Value, json};

use crate::debugging::cases;
use crate::harness::{
    Family, Host, Link, Network, Process, User, both_cores, c_program, on_each_link, prefix,
    scratch_dir, variants,
};

/// The C topics that run here.
pub const TOPICS: &[&str] = &["bystanders", "live_files", "netlink", "port_counters", "spellings"];

const PORT: &str = "/sys/class/infiniband/ferrule0/ports/1";

fn run_topics(host: &Host, topics: &str) {
    let command = cases(host, topics);
    let _cores = both_cores();
    command.run();
}

fn spellings_and_netlink(user: User) {
    run_topics(&Host::new(Link::Auto).as_user(user), "spellings netlink");
}
variants!(spellings_and_netlink { as_root: User::Root, as_nobody: User::Nobody });

#[test]
fn other_files_are_left_alone() {
    let (host, tests) = (Host::new(Link::Auto), c_program("verbs-tests"));
    host.command("").arg(&tests).arg("bystanders").run();
    run_topics(&host, "bystanders");
    let preloading = host.ferrule("sh -c").arg(r#"LD_PRELOAD="$LD_PRELOAD $0" "$1" bystanders"#);
    preloading.arg(c_program("libold-dlsym.so")).arg(&tests).run();
}

#[test]
fn live_files() {
    run_topics(&Host::new(Link::Auto).as_user(User::Root), "live_files");
}

fn port_counters(link: Link) {
    run_topics(&Host::new(link), "port_counters");
}
on_each_link!(port_counters);

#[test]
fn shells_and_their_tools_find_the_device() {
    const DEVICE: &str = "/sys/devices/virtual/infiniband/ferrule0";
    let host = Host::new(Link::Auto);
    for (script, expected) in [
        ("echo /sys/class/infini*/f*", "/sys/class/infiniband/ferrule0"),
        ("ls /sys/class | grep -x infiniband", "infiniband"),
        ("ls -l /sys/class/infiniband/ | grep -o 'devices/.*'", &DEVICE[5..]),
        ("readlink -f /sys/class/infiniband/ferrule0", DEVICE),
        ("cd /sys/class/infiniband/ferrule0 && pwd -P", DEVICE),
        ("cd /sys/class/infiniband/ferrule0/ports && realpath ..", DEVICE),
        ("cd /sys/class && cd infiniband/*/ports/1 && cat state", "4: ACTIVE"),
        (&format!("read -r line <{PORT}/phys_state; echo $line"), "5: LinkUp"),
        (&format!("f=$(mktemp) && cp {PORT}/state $f && cat $f && rm $f"), "4: ACTIVE"),
        (&format!("test -s {PORT}/state && stat -f -c %n {PORT}"), PORT),
        ("find /sys/devices/virtual -name ferrule0 2>/dev/null || :", DEVICE),
        ("find /sys/class/infiniband/*/ -name parent -type f -exec cat {} +", "lo"),
        (&format!("grep -rlx lo {PORT}/gid_attrs 2>/dev/null | grep -c 'ndevs/0$'"), "1"),
        (&format!("cat {PORT}/gid_attrs/types/63 2>&1 | grep -c 'Invalid argument'"), "1"),
    ] {
        for shell in ["sh", "bash"] {
            let finished = host.ferrule(shell).args(["-c", script]).run();
            assert_eq!((finished.stdout.trim(), &*finished.stderr), (expected, ""), "{script}");
        }
    }
}

#[test]
fn python_finds_the_device() {
    let script = "
import glob, os, pathlib
device, = pathlib.Path('/sys/class/infiniband').iterdir()
print(device.resolve(), (device / 'ports/1/state').read_text().strip())
print(*glob.glob('/dev/infini*/uverbs*'), 'infiniband' in os.listdir('/sys/class'))
print(sum('port_xmit_data' in files for _, _, files, _ in os.fwalk(device.resolve())))";
    let finished = Host::new(Link::Auto).ferrule("/usr/bin/python3 -c").arg(script).run();
    let expected = "/sys/devices/virtual/infiniband/ferrule0 4: ACTIVE\n\
                    /dev/infiniband/uverbs0 True\n1\n";
    assert_eq!(finished.stdout, expected);
}

/// Under its real path the tree is an ordinary folder, which does not lead to the real `/sys`.
#[test]
fn the_tree_can_be_removed() {
    let script = format!(
        "export TMPDIR=$(mktemp -d) XDG_RUNTIME_DIR=; cat {PORT}/state
         find /dev/infiniband $TMPDIR -name lo -o -name null | wc -l; rm -r $TMPDIR"
    );
    let finished = Host::new(Link::Auto).ferrule("sh -ec").arg(script).run();
    assert_eq!(finished.stdout, "4: ACTIVE\n1\n");
}

#[test]
fn the_temporary_folder_can_be_archived_and_copied() {
    let script = format!(
        "export TMPDIR=$PWD/tmp XDG_RUNTIME_DIR=; mkdir tmp copy; cat {PORT}/state
         tar -cf archive tmp; tar -xf archive -C copy; cp -r tmp other
         diff -r --no-dereference tmp copy/tmp; find other -name phys_state | wc -l"
    );
    let dir = scratch_dir();
    let command = Host::new(Link::Auto).ferrule("sh -ec").arg(format!("cd $0; {script}"));
    let finished = command.arg(dir.path()).run();
    assert_eq!((&*finished.stdout, &*finished.stderr), ("4: ACTIVE\n1\n", ""));
}

fn rdma(host: &Host, line: &str) -> Vec<Value> {
    let finished = host.ferrule("rdma -j -d").line(line).run();
    assert_eq!(finished.stderr, "");
    serde_json::from_str(&finished.stdout).unwrap_or_else(|_| panic!("{finished}"))
}

#[track_caller]
fn assert_has(object: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(object[key], *value, "{key} in {object}");
    }
}

#[test]
fn rdma_shows_the_device() {
    let network = Network::veth(Link::Udp, Family::V4);
    let host = &network.server;
    let text = |line| host.ferrule(line).run().stdout;
    assert_eq!(
        text("rdma link").trim(),
        "link ferrule0/1 state ACTIVE physical_state LINK_UP netdev veth0"
    );
    assert_has(&rdma(host, "link show")[0], json!({ "ifname": "ferrule0", "netdev": "veth0" }));
    let guid = text("cat /sys/class/infiniband/ferrule0/node_guid");
    let device = json!({ "ifindex": 0, "node_type": "ca", "node_guid": guid.trim() });
    assert_has(&rdma(host, "dev")[0], device);
    assert!(text("rdma system").contains("copy-on-fork on"));
    for line in ["statistic qp show", "statistic mr", "statistic mode", "resource show qp"] {
        assert_eq!(rdma(host, line), [Value::Null; 0], "{line}");
    }
    assert!(text("rdma statistic qp mode").contains("auto off"));

    for line in [
        "dev set ferrule0 name other",
        "link add rxe0 type rxe netdev veth0",
        "link delete ferrule0",
        "system set netns shared",
        "statistic qp set link ferrule0/1 auto type on",
    ] {
        let refused = host.ferrule("rdma").line(line).run_to_failure();
        assert!(refused.stderr.contains("Operation not supported"), "{refused}");
    }
}

/// Asks until there are `count`, since a QP that is busy for long is left out.
fn await_objects(host: &Host, query: &str, count: usize, process: &mut Process) -> Vec<Value> {
    let mut found = Vec::new();
    process.wait_for(query, |_| {
        found = rdma(host, &format!("resource show {query}"));
        found.len() == count
    });
    found
}

#[test]
fn rdma_and_stats_show_a_connection() {
    let network = Network::loopback(Link::Auto);
    let host = &network.server;
    let mut server = host.ferrule("rping -s -P -a 127.0.0.1 -p 7000").spawn();
    await_objects(host, "cm_id state LISTEN", 1, &mut server);
    let mut client = host.ferrule("rping -c -a 127.0.0.1 -p 7000").spawn();
    client.wait_for("traffic", |_| rdma(host, "statistic")[0]["sent_pkts"].as_u64() > Some(100));

    let (pid, qps) = (client.id(), await_objects(host, "qp state RTS", 2, &mut client));
    let [ours, theirs] =
        [pid, server.id()].map(|pid| qps.iter().find(|qp| qp["pid"] == pid).unwrap());
    assert_has(ours, json!({ "type": "RC", "comm": "rping", "rqpn": theirs["lqpn"] }));
    let pd = await_objects(host, &format!("pd pdn {}", ours["pdn"]), 1, &mut client);
    assert_eq!(pd[0]["pid"], pid);
    let id = await_objects(host, &format!("cm_id pid {pid}"), 1, &mut client);
    assert_has(&id[0], json!({ "state": "CONNECT", "ps": "TCP", "lqpn": ours["lqpn"] }));
    assert_eq!(id[0]["dst-addr"], "127.0.0.1:7000");
    client.wait_for("the summary", |_| {
        let summary = &rdma(host, "resource")[0];
        ["qp", "cq", "cm_id"].map(|kind| summary[kind].as_u64()) == [2, 2, 3].map(Some)
    });
    // Each 127.x.y.z is a host of its own.
    assert_has(&rdma(&host.at("127.0.0.9"), "resource")[0], json!({ "qp": 0, "cm_id": 0 }));

    server.wait_for("the listener in `ferrule stats`", |_| {
        let stats = host.command("").arg(prefix().join("bin/ferrule")).arg("stats").run().stdout;
        let mut rows = stats.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        rows.any(|row| row.ends_with(&["RC", "LISTEN", "127.0.0.1:7000", "-", "-"]))
    });
}

fn perftest_reports_a_counter(link: Link) {
    const PAYLOAD: u64 = 100 * 65536;
    let network = Network::loopback(link);
    let [_, client] = network.run_pair("ib_write_bw -F -n 100 -W counters/port_xmit_data");
    let line = client.stdout.lines().find_map(|it| it.split_once("counters/port_xmit_data="));
    let words: u64 = line.unwrap_or_else(|| panic!("{client}")).1.trim().parse().unwrap();
    assert!(4 * words >= PAYLOAD, "{client}");

    // Both processes have exited, and what they sent is all that the port has.
    let read = |name| network.client.ferrule(&format!("cat {PORT}/counters/{name}")).run().stdout;
    let sent = 4 * read("port_xmit_data").trim().parse::<u64>().unwrap();
    assert!(sent >= 4 * words && sent < 2 * client.counters["tx_bytes"], "{sent} and {client}");
}
on_each_link!(perftest_reports_a_counter);
