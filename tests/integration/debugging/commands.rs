//! `ferrule stats`, `ferrule fault` and `ferrule doctor`, from outside the process.

use std::fs;

use serde_json::{Value, json};

use super::tool;
use crate::harness::{
    Host, Link, Network, Process, TCP_PORT, User, has_other_users, on_each_link, scratch_dir,
};

fn stats(host: &Host, user: User) -> Vec<Value> {
    serde_json::from_str(&tool(host, user, "stats --json").run().stdout).unwrap()
}

fn idle_server(host: &Host) -> Process {
    let mut server = host.ferrule("ibv_rc_pingpong -g 0").spawn();
    server.wait_until_listening(TCP_PORT);
    server
}

fn stats_shows_both_ends_of_a_connection(link: Link) {
    let network = Network::loopback(link);
    let (host, line) = (&network.server, "ibv_rc_pingpong -g 0 -e -n 10000000 -s 1");
    assert_eq!(stats(host, host.user), [Value::Null; 0]);
    let mut server = host.ferrule(line).spawn();
    server.wait_until_listening(TCP_PORT);
    let mut client = host.ferrule(line).arg(&network.tcp_address).spawn();

    let mut found = Vec::new();
    client.wait_for("traffic", |_| {
        found = stats(host, host.user);
        found.iter().filter(|it| it["counters"][link.counter()].as_u64() > Some(0)).count() == 2
    });
    let qp_of = |pid: u32| {
        let process = found.iter().find(|process| process["pid"] == pid).unwrap();
        assert_eq!(process["command"], "ibv_rc_pingpong");
        assert_eq!(process["devices"][0]["addresses"], json!(["127.0.0.1", "::1"]));
        &process["devices"][0]["qps"][0]
    };
    let (a, b) = (qp_of(server.id()), qp_of(client.id()));
    let name = if link == Link::Auto { "shm" } else { link.name() };
    for (ours, theirs) in [(a, b), (b, a)] {
        let texts = ["type", "state", "peer", "link"].map(|key| ours[key].as_str().unwrap());
        assert_eq!(texts, ["RC", "RTS", "127.0.0.1", name]);
        assert_eq!(ours["peer_qp"], theirs["number"]);
    }

    let mut watch = tool(host, host.user, "stats --watch --interval 0.05").spawn();
    watch.wait_for_output("/s\n");
}
on_each_link!(stats_shows_both_ends_of_a_connection);

#[test]
fn a_watch_follows_a_process_through_a_stop() {
    let host = Host::new(Link::Auto);
    let server = idle_server(&host);
    server.signal(libc::SIGSTOP);
    let mut watch = tool(&host, host.user, "stats --watch --json --interval 0.05").spawn();
    watch.wait_for_output("\"status\":\"silent\"}]\n");
    server.signal(libc::SIGCONT);
    watch.wait_for_output("\"status\":\"ok\"");
    drop(server);
    watch.wait_for_output("\n[]\n");
}

#[test]
fn a_process_obeys_only_its_user_and_root() {
    let host = Host::new(Link::Auto);
    let of_nobody = idle_server(&host);
    tool(&host, User::Root, &format!("fault port-down {}", of_nobody.id())).run();
    assert_eq!(stats(&host, User::Root)[0]["devices"][0]["port"], "down");
    drop(of_nobody);

    let of_root = idle_server(&host.as_user(User::Root));
    // Where the tests have only one real user, `nobody` is root by another name.
    let is_stranger = has_other_users();
    let attempt = tool(&host, User::Nobody, &format!("fault port-down {}", of_root.id()));
    let attempt = attempt.spawn().wait();
    assert_eq!(attempt.stderr.contains("another user"), is_stranger, "{attempt}");
    assert_eq!(attempt.status.success(), !is_stranger);
    assert_eq!(stats(&host, User::Nobody)[0]["status"] == "forbidden", is_stranger);
    assert_eq!(stats(&host, User::Root)[0]["devices"][0]["port"] == "active", is_stranger);
}

#[test]
fn what_does_not_exist_is_named() {
    let host = Host::new(Link::Auto);
    let server = idle_server(&host);
    let (pid, absent) = (server.id(), host.namespace_pid());
    for (line, complaint) in [
        (format!("stats {absent}"), format!("process {absent} has no Ferrule device")),
        (format!("fault port-up {absent}"), format!("process {absent} has no Ferrule device")),
        (format!("fault qp {pid} 0x2"), "ferrule0 has no QP 0x2".into()),
        (format!("fault port-down {pid} --device ferrule7"), "not ferrule7".into()),
    ] {
        let finished = tool(&host, host.user, &line).run_to_failure();
        assert!(finished.stderr.contains(&complaint), "{finished}");
    }
}

/// The finding on `subject`, with its cure if it has one.
fn finding(report: &str, subject: &str) -> String {
    let mut lines = report.lines().skip_while(|line| !line[4..].starts_with(subject));
    let first = lines.next().unwrap_or_else(|| panic!("nothing on {subject} in\n{report}"));
    format!("{first} {}", lines.next().filter(|line| line.starts_with(' ')).unwrap_or_default())
}

#[test]
fn the_doctor_tries_each_link() {
    let host = Host::new(Link::Auto);
    let report = tool(&host, User::Root, "doctor").run().stdout;
    for subject in
        ["devices", "libibverbs", "shm link", "udp link", "raw link", "steering", "single copy"]
    {
        assert!(finding(&report, subject).starts_with("ok"), "{report}");
    }

    let report = tool(&host, User::Nobody, "doctor").run().stdout;
    let raw = finding(&report, "raw link");
    assert!(raw.starts_with("no") && raw.contains("CAP_NET_RAW") && raw.contains("cure: "));
    tool(&host, User::Nobody, "doctor --link raw").run_to_failure();

    let report = tool(&host, User::Root, "doctor --single-copy off").run().stdout;
    assert!(finding(&report, "single copy").contains("through the ring"), "{report}");

    // Sockets can still be opened, but their packets have no route.
    host.command("ip route del local 127.0.0.0/8 dev lo table local").run();
    let report = tool(&host, User::Nobody, "doctor --link udp").run_to_failure().stdout;
    assert!(finding(&report, "udp link").starts_with("no"), "{report}");
    assert!(finding(&report, "shm link").starts_with("ok"), "{report}");

    host.command("ip link set lo down").run();
    let report = tool(&host, User::Nobody, "doctor").run_to_failure().stdout;
    assert!(finding(&report, "loopback").contains("ip link set lo up"), "{report}");
}

#[test]
fn the_doctor_finds_a_libibverbs_that_is_broken() {
    let dir = scratch_dir();
    fs::write(dir.path().join("libibverbs.so.1"), "not a library").unwrap();
    let doctor = tool(&Host::new(Link::Auto), User::Nobody, "doctor");
    let report = doctor.env("LD_LIBRARY_PATH", dir.path()).run_to_failure().stdout;
    let verbs = finding(&report, "libibverbs");
    assert!(verbs.starts_with("no") && verbs.contains("libibverbs.so.1"), "{report}");
    assert!(verbs.contains("cure: install libibverbs"), "{report}");
}
