//! The kernel's Soft-RoCE as the peer, in an emulated guest on a tap.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;

use crate::harness::{Host, Link, Process, TCP_PORT, User, both_cores, checkout, scratch_dir};
use crate::rdma_cm::wait_for_listener;

const OURS: &str = "192.0.2.1";
const GUEST: &str = "192.0.2.2";
const RPING_PORT: u16 = 7174;

/// Each is long enough for Ferrule to start sending in bursts. GID 1 is IPv4 on both sides.
const PROGRAMS: [&str; 9] = [
    "ibv_rc_pingpong -g 1 -c -n 100",
    "ibv_uc_pingpong -g 1 -c -n 100",
    "ibv_ud_pingpong -g 1 -c -n 100 -s 1024",
    "ibv_srq_pingpong -g 1 -c -n 100",
    "ib_send_bw -F -x 1 -n 20",
    "ib_write_bw -F -x 1 -n 20",
    "ib_read_bw -F -x 1 -n 20",
    "ib_atomic_bw -F -x 1 -n 100",
    "rping -C 20 -S 20000 -V",
];

/// A guest that runs commands through `tests/tools/guest-agent`.
struct Guest {
    emulator: Process,
    scratch: TempDir,
    command: usize,
}

impl Guest {
    fn boot(host: &Host) -> Self {
        let (tools, scratch) = (checkout().join("tests/tools"), scratch_dir());
        for line in ["tuntap add tap0 mode tap", &format!("address add {OURS}/24 dev tap0")] {
            host.command(&format!("ip {line}")).run();
        }
        host.command("ip link set tap0 addrgenmode none").run();
        host.command("ip link set tap0 up").run();
        let emulator = host
            .command("")
            .arg(tools.join("rxe-guest"))
            .line(&format!("--tap tap0 --addr {GUEST}/24 --timeout 900 --scratch"))
            .arg(scratch.path())
            .arg("--")
            .arg(tools.join("guest-agent"))
            .time_limit(Duration::from_secs(900))
            .spawn();
        let mut guest = Self { emulator, scratch, command: 0 };
        guest.wait_for(guest.scratch.path().join("booted"));
        guest
    }

    fn file(&self, ending: &str) -> PathBuf {
        self.scratch.path().join(format!("{}.{ending}", self.command))
    }

    #[track_caller]
    fn wait_for(&mut self, file: PathBuf) {
        self.emulator.wait_for(&file.display().to_string(), |_| file.exists());
    }

    fn start(&self, line: &str) {
        fs::write(self.file("draft"), format!("{line}\n")).unwrap();
        fs::rename(self.file("draft"), self.file("command")).unwrap();
    }

    fn serve(&mut self, line: &str) {
        fs::write(self.file("serves"), "").unwrap();
        self.start(line);
        self.wait_for(self.file("listening"));
    }

    /// Waits for the command, which must succeed. Returns its output.
    #[track_caller]
    fn finish(&mut self) -> String {
        self.wait_for(self.file("status"));
        let [command, status, output] = ["command", "status", "output"]
            .map(|name| fs::read_to_string(self.file(name)).unwrap());
        assert_eq!(status.trim(), "0", "{command}{output}");
        self.command += 1;
        output
    }
}

/// The server's and the client's command.
fn lines(program: &str, server: &str) -> [String; 2] {
    if program.starts_with("rping") {
        ["-s", "-c"].map(|role| format!("{program} {role} -a {server}"))
    } else {
        [program.into(), format!("{program} {server}")]
    }
}

#[test]
fn programs_work_in_both_roles_on_both_socket_links() {
    // The first boot would download the kernel, which it cannot do from inside our namespace.
    let fetch = Command::new(checkout().join("tests/tools/rxe-guest")).arg("--fetch").status();
    assert!(fetch.unwrap().success());

    let _cores = both_cores();
    let mut host = Host::new(Link::Raw).at(OURS);
    let mut guest = Guest::boot(&host);
    for (link, user) in [(Link::Raw, User::Root), (Link::Udp, User::Nobody)] {
        (host.link, host.user) = (link, user);
        for program in PROGRAMS {
            let [server, client] = lines(program, GUEST);
            guest.serve(&server);
            let as_client = (host.ferrule(&client).run(), guest.finish());

            let [server, client] = lines(program, OURS);
            let mut server = host.ferrule(&server).spawn();
            if program.starts_with("rping") {
                wait_for_listener(&mut server, RPING_PORT);
            } else {
                server.wait_until_listening(TCP_PORT);
            }
            guest.start(&client);
            // If the client fails, it is the one that says why.
            let theirs = guest.finish();
            let as_server = (server.finish(), theirs);

            for (ours, theirs) in [as_client, as_server] {
                ours.counters.assert_only(link);
                assert!(ours.counters["rx_packets"] > 0, "{ours}");
                assert_eq!(ours.counters["malformed_packets"], 0, "{ours}");
                // The pingpongs report wrong bytes and still exit with 0.
                assert!(!ours.stdout.contains("invalid data"), "{ours}");
                assert!(!theirs.contains("invalid data"), "{theirs}");
            }
        }
    }
    guest.start("exit");
    guest.emulator.finish();
}
