//! `--pcap`, as tshark reads it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::cases;
use crate::harness::{
    Host, Link, Network, TCP_PORT, c_program, on_each_link, scratch_dir, variants,
};

const SENT: &str = "sll.pkttype == 4";

/// A line of `names` for each packet that matches `filter`. Tshark must accept the whole file.
pub fn fields(host: &Host, file: &Path, filter: &str, names: &str) -> Vec<String> {
    let tshark = host
        .command("tshark -n -o ip.check_checksum:TRUE -o udp.check_checksum:TRUE -T fields -r")
        .arg(file);
    let names = names.split_whitespace().flat_map(|name| ["-e", name]);
    tshark.args(["-Y", filter]).args(names).run().stdout.lines().map(String::from).collect()
}

/// The IP packets of a capture of Ethernet or of cooked frames.
pub fn packets(file: &Path) -> Vec<Vec<u8>> {
    let (bytes, mut packets) = (fs::read(file).unwrap(), Vec::new());
    let link_header = if bytes[20] == 1 { 14 } else { 16 };
    let mut rest = &bytes[24..];
    while !rest.is_empty() {
        let len = u32::from_le_bytes(rest[8..12].try_into().unwrap()) as usize;
        packets.push(rest[16..][link_header..len].to_vec());
        rest = &rest[16 + len..];
    }
    packets
}

/// Checks a trailer by the specifications' words, and not with the library's code.
pub fn has_valid_trailer(packet: &[u8]) -> bool {
    let (body, trailer) = packet.split_last_chunk::<4>().unwrap();
    let (addresses, protocol, udp) =
        if body[0] >> 4 == 4 { (12, body[9], 20) } else { (8, body[6], 40) };
    let mut masked = body.to_vec();
    if protocol == 17 {
        masked[udp + 6..udp + 8].fill(0);
    }
    if protocol != 17 || body[udp + 2..][..2] == 4793u16.to_be_bytes() {
        return crc32c::crc32c(&masked[addresses..]) == u32::from_be_bytes(*trailer);
    }
    let variant: &[usize] = if udp == 20 { &[1, 8, 10, 11] } else { &[1, 2, 3, 7] };
    variant.iter().chain(&[udp + 6, udp + 7, udp + 12]).for_each(|&at| masked[at] = 0xff);
    masked[0] |= if udp == 20 { 0 } else { 0x0f };
    crc32fast::hash(&[&[0xff; 8], &masked[..]].concat()) == u32::from_le_bytes(*trailer)
}

pub fn files_in(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// 40001 bytes leave as a burst, and end with padding.
fn each_process_captures_single_packets(network: &Network) {
    let dir = scratch_dir();
    let options = format!("--pcap {}/run.pcap", dir.path().display());
    let line = "ibv_rc_pingpong -g 0 -n 3 -s 40001";
    let sides = network.run_pair_with(TCP_PORT, |host| host.ferrule(line).options(&options));

    let files = files_in(dir.path());
    assert!(files.len() == 2 && files.contains(&dir.path().join("run.pcap")), "{files:?}");
    for side in sides {
        let named = |file: &&PathBuf| side.stderr.contains(&format!("to {},", file.display()));
        let file = files.iter().find(named).cloned().unwrap_or(dir.path().join("run.pcap"));
        let names = "sll.pkttype infiniband.bth.opcode _ws.malformed _ws.expert.severity";
        let lines = fields(&network.server, &file, "frame", names);
        let count =
            |start: &str| lines.iter().filter(|line| line.starts_with(start)).count() as u64;
        assert_eq!(count("4\t"), side.counters["tx_packets"], "{side}");
        assert_eq!(count("0\t"), side.counters["rx_packets"], "{side}");
        let kinds: BTreeSet<_> = lines.iter().map(|line| &line[2..]).collect();
        assert_eq!(kinds, BTreeSet::from(["0\t\t", "1\t\t", "2\t\t", "17\t\t"]));
        assert!(packets(&file).iter().all(|packet| has_valid_trailer(packet)));
    }
}
variants!(each_process_captures_single_packets {
    shm: &Network::loopback(Link::Auto),
    raw: &Network::loopback(Link::Raw),
    udp: &Network::veth(Link::Udp, Family::V4),
    udp_ipv6: &Network::veth(Link::Udp, Family::V6),
});

fn only_corrupted_packets_have_a_wrong_trailer(link: Link) {
    let dir = scratch_dir();
    let file = dir.path().join("mixed.pcap");
    let options = format!("--corrupt 3% --pcap {}", file.display());
    let host = Host::new(link);
    let finished = cases(&host, "faults.reliable_services_mend_it").options(&options).run();
    let wrong = packets(&file).iter().filter(|packet| !has_valid_trailer(packet)).count();
    assert_eq!(wrong as u64, finished.counters["injected_corruptions"], "{finished}");
    let ports: BTreeSet<_> = fields(&host, &file, SENT, "udp.dstport").into_iter().collect();
    assert_eq!(ports, BTreeSet::from(["4791".into(), "4793".into()]));
}
on_each_link!(only_corrupted_packets_have_a_wrong_trailer);

#[test]
fn native_ru_is_captured() {
    let (host, dir) = (Host::new(Link::Raw), scratch_dir());
    let file = dir.path().join("native.pcap");
    let options = format!("--pcap {}", file.display());
    let sent = cases(&host, "ru_gids.native").options(&options).run().counters["tx_packets"];
    let filter = format!("{SENT} && (ip.proto == 253 || ipv6.nxt == 253)");
    assert_eq!(fields(&host, &file, &filter, "frame.number").len() as u64, sent);
    assert!(packets(&file).iter().all(|packet| has_valid_trailer(packet)));
}

#[test]
fn a_capture_outlives_a_crash_and_spares_an_older_file() {
    let (network, dir) = (Network::loopback(Link::Auto), scratch_dir());
    let older = dir.path().join("crash.pcap");
    fs::write(&older, "older").unwrap();
    let line = "ibv_rc_pingpong -g 0 -e -n 200000 -s 1";
    let mut server = network.server.ferrule(line).spawn();
    server.wait_until_listening(TCP_PORT);
    let client = network.client.ferrule(line).options(&format!("--pcap {}", older.display()));
    let mut client = client.arg(&network.tcp_address).spawn();

    let file = dir.path().join(format!("crash.{}.pcap", client.id()));
    client.wait_for("a capture", |_| fs::metadata(&file).is_ok_and(|file| file.len() > 20_000));
    // Stopped first, since only a kill from outside could land in the middle of a write.
    client.signal(libc::SIGSTOP);
    client.wait_for("the stop", |client| {
        let tasks = files_in(Path::new(&format!("/proc/{}/task", client.id())));
        tasks.iter().all(|task| fs::read_to_string(task.join("stat")).unwrap().contains(") T "))
    });
    client.signal(libc::SIGKILL);
    assert!(!client.wait().status.success());
    assert!(fields(&network.client, &file, "infiniband", "frame.number").len() > 200);
    assert_eq!(fs::read_to_string(&older).unwrap(), "older");
}

#[test]
fn a_capture_that_cannot_be_written_gets_one_line_and_stops_nothing() {
    let (host, dir) = (Host::new(Link::Auto), scratch_dir());
    let (absent, limited) = (dir.path().join("absent/a.pcap"), dir.path().join("b.pcap"));
    for file in [&absent, &limited] {
        let program = c_program("verbs-tests");
        // More than a ring, which is a file too.
        let command =
            host.ferrule(&format!("prlimit --fsize=600000 env FERRULE_PCAP={}", file.display()));
        let finished = command.arg(program).arg("faults.reliable_services_mend_it").run();
        let [line] = finished.stderr.lines().collect::<Vec<_>>()[..] else { panic!("{finished}") };
        assert!(line.contains("FERRULE_PCAP") && line.contains(&*file.to_string_lossy()));
    }
    assert!(packets(&limited).len() > 100);
}
