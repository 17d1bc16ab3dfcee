//! What is on the wire, as tshark reads it.

use std::collections::BTreeSet;

use tempfile::TempDir;

use crate::c_tests::verbs_tests;
use crate::harness::{Finished, Host, Link, Network, Process, TCP_PORT, scratch_dir, variants};

struct Capture {
    host: Host,
    dumpcap: Process,
    dir: TempDir,
}

impl Capture {
    fn start(host: &Host, interface: &str, filter: &str) -> Self {
        let dir = scratch_dir();
        let command = host.command(&format!("dumpcap -B 16 -i {interface} -f")).arg(filter);
        let mut dumpcap = command.arg("-w").arg(dir.path().join("capture")).spawn();
        dumpcap.wait_for_output("File: ");
        Self { host: host.clone(), dumpcap, dir }
    }

    /// Waits for every packet that `senders` counted, and gives the `fields` of each.
    fn decode(mut self, senders: &[Finished], fields: &str) -> Vec<Vec<String>> {
        let sent: u64 = senders.iter().map(|sender| sender.counters["tx_packets"]).sum();
        self.dumpcap.wait_for_output(&format!("Packets: {sent} "));
        self.dumpcap.signal(libc::SIGINT);
        self.dumpcap.finish();

        let tshark =
            self.host.command("tshark -n -T fields -r").arg(self.dir.path().join("capture"));
        let table =
            tshark.args(fields.split_whitespace().flat_map(|field| ["-e", field])).run().stdout;
        let packets: Vec<Vec<_>> =
            table.lines().map(|line| line.split('\t').map(String::from).collect()).collect();
        assert_eq!(packets.len() as u64, sent);
        packets
    }
}

/// 2501 bytes are a first, a middle and a padded last packet.
const ROCE_RUNS: [(&str, &[u8]); 8] = [
    ("ibv_rc_pingpong -g 0 -n 5 -s 2501", &[0x00, 0x01, 0x02, 0x11]),
    ("ibv_uc_pingpong -g 0 -n 5 -s 2501", &[0x20, 0x21, 0x22]),
    ("ibv_ud_pingpong -g 0 -n 5 -s 501", &[0x64]),
    ("ibv_rc_pingpong -g 0 -n 5 -s 501", &[0x04]),
    ("ib_write_bw -F -x 0 -n 5 -s 2501", &[0x06, 0x07, 0x08]),
    ("ib_read_bw -F -x 0 -n 5 -s 2501", &[0x0c, 0x0d, 0x0e, 0x0f]),
    ("ib_atomic_bw -F -x 0 -n 5 -A CMP_AND_SWAP", &[0x13, 0x12]),
    ("ib_atomic_bw -F -x 0 -n 5 -A FETCH_AND_ADD", &[0x14]),
];

fn tshark_decodes_roce(network: &Network) {
    let capture = Capture::start(&network.server, "veth0", "udp dst port 4791");
    let run =
        |line| network.run_pair_with(TCP_PORT, |host| host.ferrule(line).options("--offload off"));
    let senders: Vec<_> = ROCE_RUNS.iter().flat_map(|(line, _)| run(line)).collect();

    let fields = "infiniband.bth.opcode infiniband.bth.p_key infiniband.bth.padcnt \
                  infiniband.reth.dmalen _ws.malformed";
    let mut opcodes = BTreeSet::new();
    for packet in capture.decode(&senders, fields) {
        let [opcode, pkey, padding, length, malformed] = &packet[..] else { panic!("{packet:?}") };
        let opcode: u8 = opcode.parse().unwrap_or_else(|_| panic!("not RoCE: {packet:?}"));
        let ends_a_message = [0x02, 0x04, 0x08, 0x0f, 0x22, 0x64].contains(&opcode);
        let names_memory = [0x06, 0x0c].contains(&opcode);
        assert_eq!(pkey, "65535", "{packet:?}");
        assert_eq!(padding, if ends_a_message { "3" } else { "0" }, "{packet:?}");
        assert_eq!(length, if names_memory { "2501" } else { "" }, "{packet:?}");
        assert_eq!(malformed, "", "{packet:?}");
        opcodes.insert(opcode);
    }
    assert_eq!(opcodes, ROCE_RUNS.iter().flat_map(|(_, opcodes)| *opcodes).copied().collect());
}
variants!(tshark_decodes_roce {
    raw: &Network::veth(Link::Raw, Family::V4),
    udp: &Network::veth(Link::Udp, Family::V4),
    raw_ipv6: &Network::veth(Link::Raw, Family::V6),
    udp_ipv6: &Network::veth(Link::Udp, Family::V6),
});

/// Every packet of the case must match `filter`, over both versions of IP.
fn check_encapsulation(link: Link, case: &str, filter: &str) {
    let host = Host::new(link);
    let capture = Capture::start(&host, "lo", filter);
    let finished = verbs_tests(&host, case).options("--offload off").run();
    let packets = capture.decode(&[finished], "ip.version");
    let versions: BTreeSet<_> = packets.iter().map(|packet| packet[0].as_str()).collect();
    assert_eq!(versions, BTreeSet::from(["4", "6"]));
}

fn ru_goes_to_udp_port_4793(link: Link) {
    check_encapsulation(link, "ru_gids.udp", "udp dst port 4793");
}
variants!(ru_goes_to_udp_port_4793 { raw: Link::Raw, udp: Link::Udp });

#[test]
fn native_ru_is_ip_protocol_253() {
    check_encapsulation(Link::Raw, "ru_gids.native", "ip proto 253 or ip6 proto 253");
}
