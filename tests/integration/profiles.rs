//! `--like`: each built-in NIC under real programs, what the tools show of it, and users' files.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::c_tests::verbs_tests;
use crate::harness::{
    Family, Host, Link, Network, Run, TCP_PORT, User, both_cores, c_program, prefix, scratch_dir,
    variants,
};
use crate::rdma_cm::wait_for_listener;

pub const TOPICS: &[&str] = &["profiles"];

const NAMES: [&str; 5] = ["connectx-6", "connectx-6-container", "e810", "soft-roce", "infiniband"];
const ITERATIONS: u64 = 50;

fn like(host: &Host, profile: &str, line: &str) -> Run {
    host.ferrule(line).options(&format!("--like {profile}"))
}

fn launcher(host: &Host, line: &str) -> Run {
    host.command_as(User::Nobody, "").arg(prefix().join("bin/ferrule")).line(line)
}

/// Runs its arguments on the first host, and with that host's address on the second once it listens.
const PAIR: &str = r#"
    [ "$FERRULE_RANK" = 0 ] && exec "$@"
    case "$*" in
        *" -R "*) listeners="rdma resource show cm_id state LISTEN" ;;
        *) listeners="ss -Hlt" ;;
    esac
    until "$0" exec host0 -- $listeners | grep -q .; do sleep 0.05; done
    exec "$@" "${FERRULE_HOSTS%%,*}"
"#;

/// Where a server and its client run, both as `nobody`.
#[derive(Clone, Copy)]
enum Place {
    OneHost,
    /// With these options.
    Cluster(&'static str),
}

/// Each iteration must carry `size` bytes over the link that belongs to the place. Returns the output.
#[track_caller]
fn run_pair(place: Place, profile: &str, line: &str, size: u64) -> String {
    let (host, _cores) = (Host::new(Link::Auto), both_cores());
    let line = format!("{line} -s {size} -n {ITERATIONS}");
    let (link, runs) = match place {
        Place::OneHost => {
            let mut server = like(&host, profile, &line).spawn();
            match &line {
                line if line.contains(" -R ") => wait_for_listener(&mut server, TCP_PORT),
                _ => server.wait_until_listening(TCP_PORT),
            }
            let client = like(&host, profile, &line).arg(&host.address).run();
            (Link::Auto, vec![client, server.finish()])
        }
        Place::Cluster(options) => {
            // The outer `ferrule run` is only there to collect the counters.
            let ferrule = prefix().join("bin/ferrule");
            let cluster = host.ferrule("env -u FERRULE_NETDEV -u LD_PRELOAD").arg(&ferrule);
            let cluster =
                cluster.line(&format!("cluster -n 2 {options} --like {profile} -- sh -c"));
            (Link::Udp, vec![cluster.arg(PAIR).arg(ferrule).line(&line).run()])
        }
    };
    let sum = |name: &str| runs.iter().map(|run| run.counters[name]).sum::<u64>();
    assert!(sum("rx_bytes") >= ITERATIONS * size, "{}", runs[0]);
    assert!(sum(link.counter()) >= ITERATIONS, "{}", runs[0]);
    for run in &runs {
        assert!(!run.stderr.contains("ferrule["), "{run}");
    }
    runs.iter().map(|run| &*run.stdout).collect()
}

#[test]
fn verbs() {
    let _cores = both_cores();
    let within = verbs_tests(&Host::new(Link::Auto), "profiles").run();
    assert!(within.counters["shm_tx_packets"] > 0, "{within}");
    let between = verbs_tests(&Host::new(Link::Udp).at("127.0.0.1,127.0.0.2"), "profiles").run();
    between.counters.assert_only(Link::Udp);
}

/// Perftest finds the IPv4 RoCE v2 entry by itself, and so does rdma_cm.
fn perftest(place: Place) {
    for (profile, index) in NAMES.into_iter().zip([Some(3), Some(7), Some(1), Some(1), None]) {
        let output = run_pair(place, profile, "ib_send_bw -F", 5000);
        let shown = output.lines().find_map(|it| it.strip_prefix(" GID index       : "));
        assert_eq!(shown.map(|index| index.parse().unwrap()), index, "{output}");
    }
    for profile in ["connectx-6-container", "infiniband"] {
        run_pair(place, profile, "ib_read_bw -R -F", 5000);
    }
}

fn ucx(place: Place) {
    for profile in NAMES {
        // As on the real ones: UCX's RC needs an SRQ, and it passes over a port whose GID 0 is empty.
        let transports = if profile == "e810" { "ud_verbs" } else { "ib" };
        let index = if profile == "connectx-6-container" { "7" } else { "auto" };
        let line = format!(
            "env UCX_TLS={transports} UCX_IB_GID_INDEX={index} ucx_perftest -p {TCP_PORT} -w 5 -t tag_bw"
        );
        let output = run_pair(place, profile, &line, 20000);
        assert!(output.contains("Final:") && !output.contains("UCX  "), "{output}");
    }
}

fn pingpongs_need_no_gid_on_infiniband(place: Place) {
    for kind in ["rc", "uc", "ud", "srq"] {
        let output = run_pair(place, "infiniband", &format!("ibv_{kind}_pingpong -c"), 1024);
        assert!(!output.contains("invalid data"), "{output}");
    }
}

macro_rules! in_each_place {
    ($($test:ident),+) => {$(
        variants!($test {
            one_host: super::Place::OneHost,
            cluster: super::Place::Cluster("--nics 2"),
            loopback_cluster: super::Place::Cluster("--loopback"),
        });
    )+};
}
in_each_place!(perftest, ucx, pingpongs_need_no_gid_on_infiniband);

#[test]
fn plain_qperf_runs_on_infiniband() {
    let network = Network::veth(Link::Udp, Family::V4);
    let mut server = like(&network.server, "infiniband", "qperf").spawn();
    server.wait_until_listening(19765);
    let client = like(&network.client, "infiniband", "qperf -t 1").arg(&network.server.address);
    let client = client.line("rc_lat ud_lat").run();
    assert_eq!(client.stdout.matches("latency").count(), 2, "{client}");
    client.counters.assert_only(Link::Udp);
}

fn perftest_multicast(options: &'static str) {
    run_pair(Place::Cluster(options), "connectx-6", "ib_send_bw -F -c UD -g -x 0", 512);
}
variants!(perftest_multicast { cluster: "", loopback_cluster: "--loopback" });

#[test]
fn an_e810_executes_no_atomic_for_a_peer() {
    let network = Network::loopback(Link::Auto);
    let line = "ib_atomic_bw -F -x 1 -o 1 -n 5";
    let mut server = like(&network.server, "e810", line).spawn();
    server.wait_until_listening(TCP_PORT);
    let client = network.client.ferrule(line).arg(&network.tcp_address).run_to_failure();
    assert!(client.stderr.contains("REM_INV_REQ_ERR"), "{client}");
    server.wait_for_output("the profile has no atomics");
}

/// It prefers UCX to its own transports only on a device whose driver is Mellanox's. Debian's
/// configuration takes that choice away, so `pml` gives it back.
#[test]
fn open_mpi_chooses_a_connectx_by_itself() {
    let host = Host::new(Link::Auto).as_user(User::Root);
    let line = "mpirun --allow-run-as-root --oversubscribe --bind-to none -np 2 \
                --mca pml ucx,ob1 --mca mpi_yield_when_idle 1";
    let mpirun = like(&host, "connectx-6", line).env("UCX_TLS", "ib,self");
    let _cores = both_cores();
    let mpirun = mpirun.arg(c_program("mpi-allreduce")).run();
    assert_eq!(mpirun.stdout.matches("of 2 has the right sums").count(), 2, "{mpirun}");
    assert!(mpirun.counters["shm_tx_packets"] >= 1024, "{mpirun}");
}

#[test]
fn ucx_keeps_to_the_plain_verbs() {
    let listing = like(&Host::new(Link::Auto), "connectx-6", "ucx_info -d").run();
    assert!(listing.stdout.contains("Transport: rc_verbs"), "{listing}");
    assert!(listing.stdout.contains("System device: mlx5_0"), "{listing}");
    assert!(!listing.stdout.contains("_mlx5") && !listing.stdout.contains("UCX  "), "{listing}");
    // Older releases go by their table of PCI ids alone, which is also where a priority comes from.
    let transport = listing.stdout.split_once("Transport: rc_verbs").unwrap().1;
    let priority = transport.split_once("device priority: ").unwrap().1;
    assert!(priority.starts_with("0\n"), "{listing}");
}

#[test]
fn the_views_of_each_profile_agree() {
    let host = Host::new(Link::Auto).at("127.0.0.1,127.0.0.2");
    for profile in NAMES {
        let line = format!("info --json --netdev {} --like {profile}", host.netdev);
        let info: Value = serde_json::from_str(&launcher(&host, &line).run().stdout).unwrap();
        let (device, nic) = (&info[1], &info[1]["like"]);
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
        let (name, lid) = (text(&device["name"]), nic["lid"].as_u64().unwrap());
        assert!(name.ends_with('1'), "{info}");

        let devinfo = like(&host, profile, &format!("ibv_devinfo -v -d {name}")).run();
        let field = |key: &str| {
            let value = devinfo.stdout.lines().find_map(|line| line.trim().strip_prefix(key));
            value.unwrap_or_else(|| panic!("{key} {devinfo}")).trim().to_string()
        };
        for key in ["vendor_id", "vendor_part_id", "fw_ver", "link_layer", "gid_tbl_len"] {
            assert_eq!(field(&format!("{key}:")), text(&nic[key]), "{devinfo}");
        }
        for key in ["max_qp", "max_sge", "max_qp_rd_atom", "max_cqe", "max_srq"] {
            assert_eq!(field(&format!("{key}:")), text(&device["limits"][key]), "{devinfo}");
        }
        assert_eq!(field("port_lid:"), lid.to_string());

        let last = device["gids"].as_array().unwrap().last().unwrap();
        let script = format!(
            "cd /sys/class/infiniband/{name}; pwd -P; \
             cat fw_ver device/numa_node ports/1/lid ports/1/rate ports/1/gid_attrs/types/{}",
            last["index"]
        );
        let parent = nic["pci_path"].as_str().unwrap_or("/sys/devices/virtual");
        let expected = [
            format!("{parent}/infiniband/{name}"),
            text(&nic["fw_ver"]),
            text(&nic["numa_node"]),
            format!("{lid:#x}"),
            text(&nic["rate"]),
            text(&last["type"]).replace("IB", "IB/RoCE v1"),
        ];
        let sysfs = like(&host, profile, "sh -c").arg(script).run();
        assert!(sysfs.stdout.lines().eq(&expected), "{expected:?} {sysfs}");

        let link = like(&host, profile, &format!("rdma -j link show {name}/1")).run();
        let link: Value = serde_json::from_str(&link.stdout).unwrap();
        let (key, expected) = if lid == 0 { ("netdev", json!("lo")) } else { ("lid", json!(lid)) };
        assert_eq!(link[0][key], expected, "{link}");
    }
}

#[test]
fn a_printed_profile_is_a_start_for_a_file() {
    let (host, folder) = (Host::new(Link::Auto), scratch_dir());
    let listing = launcher(&host, "profiles").run();
    assert!(listing.stdout.lines().map(|line| line.split(' ').next().unwrap()).eq(NAMES));
    let file = folder.path().join("nic.toml");
    fs::write(&file, launcher(&host, "profiles connectx-6").run().stdout).unwrap();
    let info = |profile: &Path| {
        let text = launcher(&host, "info --netdev lo --like").arg(profile).run().stdout;
        text.replace(profile.to_str().unwrap(), "")
    };
    assert_eq!(info(&file), info("connectx-6".as_ref()));
}

#[test]
fn a_file_places_devices_and_keeps_ru_after_the_folder_changes() {
    let (host, folder) = (Host::new(Link::Auto), scratch_dir());
    let text = "base = 'connectx-6'\nname = ['nic_a', 'nic_b']\nfeatures.ru = true\n\
                [pci]\npath = ['0abc:3b:00.0', 'pci0abc:ae/0abc:ae:00.0/0abc:af:00.1']\n\
                numa_node = [0, 1]\n";
    fs::write(folder.path().join("my nic.toml"), text).unwrap();
    let run = |script: &str| {
        let ferrule = prefix().join("bin/ferrule");
        let command = host.command_as(User::Nobody, "env -C").args([folder.path(), &ferrule]);
        let command = command.line("run --netdev 127.0.0.1,127.0.0.2,127.0.0.3 --like");
        command.arg("my nic.toml").line("-- sh -c").arg(format!("cd /; {script}")).run().stdout
    };
    let places = run("for nic in /sys/class/infiniband/*; do
                          echo $(realpath $nic) $(cat $(realpath $nic/device)/numa_node)
                      done");
    let expected = "/sys/devices/pci0abc:3b/0abc:3b:00.0/infiniband/nic_a 0\n\
                    /sys/devices/pci0abc:ae/0abc:ae:00.0/0abc:af:00.1/infiniband/nic_b 1\n\
                    /sys/devices/pci0abd:ae/0abd:ae:00.0/0abd:af:00.1/infiniband/nic_b1 1\n";
    assert_eq!(places, expected);

    let (ru, example) = (folder.path().join("my nic.toml"), "ru_gids.roce");
    let finished = verbs_tests(&host, example).env("FERRULE_LIKE", ru).run();
    finished.counters.assert_only(Link::Auto);
}

#[test]
fn a_bad_profile_is_refused_before_anything_starts() {
    let (host, folder) = (Host::new(Link::Auto), scratch_dir());
    let path = |name: &str| folder.path().join(name);
    fs::write(path("key"), "base = 'e810'\n[limits]\nmax_sg = 4\n").unwrap();
    fs::write(path("value"), "# Ours\nlink_layer = 'iWARP'\n").unwrap();
    fs::write(path("utf-16"), b"\xff\xfen\0a\0m\0e\0").unwrap();
    fs::File::create(path("huge")).unwrap().set_len(1 << 30).unwrap();
    host.command("mkfifo").arg(path("fifo")).run();
    for (profile, reason) in [
        ("connectx-7".into(), &*format!("accepted: {}, or the path", NAMES.join(", "))),
        (path("key"), "line 3: 'max_sg' is not a key in [limits]; accepted: max_qp, "),
        (path("value"), "line 2: link_layer cannot be 'iWARP'; accepted: Ethernet, InfiniBand"),
        (path("utf-16"), "save it as UTF-8"),
        (path("huge"), "more than 65536 bytes"),
        (path("fifo"), "not a regular file"),
        (path(""), "not a regular file"),
    ] {
        let refused = launcher(&host, "run --like").arg(profile).line("echo ran").run_to_failure();
        assert_eq!((refused.status.code(), &*refused.stdout), (Some(2), ""), "{refused}");
        assert!(
            refused.stderr.lines().count() == 1 && refused.stderr.contains(reason),
            "{refused}"
        );
    }
    assert_eq!(launcher(&host, "profiles connectx-7").run_to_failure().status.code(), Some(2));
}
