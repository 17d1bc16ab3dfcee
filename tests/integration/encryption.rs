//! `--uet-key`, between Ferrule's own processes.

use crate::c_tests::verbs_tests;
use crate::debugging::pcap::packets;
use crate::harness::{Counters, Family, Host, Link, Network, Run, TCP_PORT, both_cores, prefix};
use crate::harness::{on_each_link, scratch_dir, variants};
use crate::ru_tools::tool;
use ferrule::wire::uet::tss::Header;
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

pub const TOPICS: &[&str] = &["ru_encryption"];

const KEY: &str = "8d3f1a6c0b7e4d2915aacc03f6e8b7015c9d2e4f60718293a4b5c6d7e8f90a1b";
const DROPS: [&str; 3] = ["tss_cleartext_drops", "tss_auth_failures", "tss_replays"];

/// A file of the host's user. `text` is a format of `printf`.
fn key_file(host: &Host, folder: &Path, name: &str, text: &str) -> PathBuf {
    let path = folder.join(name);
    let script = r#"umask 077 && printf "$0" >"$1""#;
    host.command_as(host.user, "sh -c").arg(script).arg(text).arg(&path).run();
    path
}

fn with_keys(host: &Host, folder: &Path, case: &str) -> Run {
    verbs_tests(host, &format!("ru_encryption.{case}"))
        .env("KEY_FILE_1", key_file(host, folder, "1", KEY))
        .env("KEY_FILE_2", key_file(host, folder, "2", &KEY.replace('8', "9")))
}

#[track_caller]
fn assert_no_drops(counters: &Counters) {
    assert_eq!(DROPS.map(|name| counters[name]), [0; 3], "{counters:?}");
}

fn perf_under_loss((network, modes): (&Network, [&str; 2])) {
    let folder = scratch_dir();
    let key = key_file(&network.server, folder.path(), "key", KEY);
    for test in
        ["write_bw -s 1048576 -n 20", "read_bw -s 100000 -n 50", "send_bw -b --ordered -n 50"]
    {
        let modes = RefCell::new(modes.iter());
        let command = |host: &Host| {
            let mode = modes.borrow_mut().next().unwrap();
            let line = format!("perf {test} --check --drop 2% --uet-key-mode {mode} --uet-key");
            tool(host, &line).arg(&key)
        };
        let [server, client] = network.run_pair_with(TCP_PORT, command);
        assert!(server.counters["retransmits"] + client.counters["retransmits"] > 0, "{client}");
        [server, client].iter().for_each(|side| assert_no_drops(&side.counters));
    }
}
variants!(perf_under_loss {
    raw_loopback: (&Network::loopback(Link::Raw), ["cluster"; 2]),
    udp_loopback: (&Network::loopback(Link::Udp), ["cluster"; 2]),
    auto_loopback: (&Network::loopback(Link::Auto), ["cluster"; 2]),
    raw_veth: (&Network::veth(Link::Raw, Family::V4), ["direct"; 2]),
    udp_veth_ipv6: (
        &Network::veth(Link::Udp, Family::V6).with_tcp_on_device(),
        ["server", "client"]
    ),
});

/// The port's MTU is 2048, and leaves room for the headers of RoCE alone.
#[test]
fn full_packets_fit_a_tight_link() {
    let (network, folder) =
        (Network::veth(Link::Udp, Family::V6).with_tcp_on_device(), scratch_dir());
    let key = key_file(&network.server, folder.path(), "key", KEY);
    for host in [&network.server, &network.client] {
        host.command("ip link set veth0 mtu 2144").run();
    }
    for test in ["write_bw", "read_bw"] {
        let line = format!("perf {test} -n 10 --check --uet-key");
        for side in network.run_pair_with(TCP_PORT, |host| tool(host, &line).arg(&key)) {
            assert_eq!(side.counters["tx_errors"], 0, "{side}");
        }
    }
}

fn changed_bits_are_dropped_and_explained_once(link: Link) {
    let (network, folder) = (Network::loopback(link), scratch_dir());
    let key = key_file(&network.server, folder.path(), "key", KEY);
    let line = "perf write_bw -n 50 --check --corrupt 5% --uet-key";
    let [server, _] = network.run_pair_with(TCP_PORT, |host| tool(host, line).arg(&key));
    assert!(server.counters["tss_auth_failures"] > 1, "{server}");
    assert_eq!(server.stderr.matches("it fails authentication").count(), 1, "{server}");
}

fn strangers(link: Link) {
    let (host, folder) = (Host::new(link), scratch_dir());
    let counters =
        with_keys(&host, folder.path(), "a_peer_without_our_key_gets_no_data").run().counters;
    counters.assert_only(link);
    assert!(
        counters["tss_cleartext_drops"] > 0 && counters["tss_auth_failures"] > 1,
        "{counters:?}"
    );
    assert_eq!([counters["rx_messages"], counters["tss_replays"]], [0, 0]);
}

fn neighbours(link: Link) {
    let (host, folder) = (Host::new(link), scratch_dir());
    let command = with_keys(&host, folder.path(), "neighbours_keep_to_their_own_keys");
    let _cores = both_cores();
    command.run().counters.assert_only(link);
}

/// And neither the key nor a payload is in any output.
fn no_iv_is_used_twice(link: Link) {
    const TSS: usize = 20 + 8;
    let (host, keys, outputs) = (Host::new(link), scratch_dir(), scratch_dir());
    let options = format!("--log debug --pcap {}/a.pcap", outputs.path().display());
    for _restart in 0..2 {
        let finished = with_keys(&host, keys.path(), "forks_and_restarts").options(&options).run();
        finished.counters.assert_only(link);
        assert_no_drops(&finished.counters);
        assert!(!finished.stderr.to_lowercase().contains(&KEY[..16]), "{finished}");
    }
    let (mut texts, mut senders) = (HashMap::new(), HashSet::new());
    let key = hex::decode(KEY).unwrap();
    for file in fs::read_dir(outputs.path()).unwrap() {
        for packet in packets(&file.unwrap().path()) {
            // It is there as it was sent, and as it was received.
            let Header { ssi, epoch, counter, .. } = Header::parse(&packet[TSS..]).unwrap();
            let text = packet[TSS..].to_vec();
            assert_eq!(*texts.entry((ssi, epoch, counter)).or_insert(text.clone()), text);
            assert!(!text.windows(8).any(|bytes| bytes == &key[..8] || bytes == b"Ferrule\x01"));
            senders.insert((ssi, epoch));
        }
    }
    assert!(senders.len() >= 2 * 9 && texts.len() >= 2 * 16 * 8, "{senders:?}");
}

on_each_link!(
    changed_bits_are_dropped_and_explained_once,
    strangers,
    neighbours,
    no_iv_is_used_twice
);

#[test]
fn a_cluster_encrypts() {
    let (host, folder) = (Host::new(Link::Udp), scratch_dir());
    key_file(&host, folder.path(), "key", KEY);
    let script = r#"cd / && exec "$0" perf write_bw -n 10 --check $(test $FERRULE_RANK = 0 || echo ${FERRULE_HOSTS%%,*})"#;
    let options = format!("-n 2 --uet-key {0}/key --pcap {0}/a.pcap", folder.path().display());
    let _cores = both_cores();
    host.cluster(&options, "sh -c").arg(script).arg(prefix().join("bin/ferrule")).run();
    let packets = packets(&folder.path().join("a.pcap"));
    assert!(
        packets.len() > 100 && packets.iter().all(|packet| Header::parse(&packet[28..]).is_ok())
    );
}

#[test]
fn a_key_file_is_read_as_people_save_it() {
    let (network, folder) = (Network::loopback(Link::Udp), scratch_dir());
    let saved = format!("\\357\\273\\277 {}\\r\\n\\r\\n", KEY.to_uppercase());
    let files = [("plain", KEY), ("saved", &saved)]
        .map(|(name, text)| key_file(&network.server, folder.path(), name, text));
    let files = RefCell::new(files.iter());
    network.run_pair_with(TCP_PORT, |host| {
        tool(host, "perf send_lat -n 10 --uet-key").arg(files.borrow_mut().next().unwrap())
    });
}

#[test]
fn a_bad_key_is_refused_with_its_cause_and_never_shown() {
    let (host, folder) = (Host::new(Link::Auto), scratch_dir());
    let file = |name, text: &str| key_file(&host, folder.path(), name, text).display().to_string();
    let readable = file("readable", KEY);
    host.command("chmod 640").arg(&readable).run();
    for (value, cause) in [
        (readable, "others can read or write"),
        (file("short", &KEY[1..]), "has 63 digits"),
        (file("long", &KEY.repeat(2)), "has 128 digits"),
        (file("empty", ""), "has 0 digits"),
        (file("prefixed", &format!("0x{KEY}")), "other than a hex digit as character 2"),
        (file("wide", "8\\0d\\0"), "is not ASCII or UTF-8 text"),
        (folder.path().display().to_string(), "not a regular file"),
        ("/nowhere".into(), "No such file"),
        (KEY.into(), "a file's name and not the key itself"),
        (String::new(), "accepted: the path of a file"),
    ] {
        let refused = host.ferrule("true").env("FERRULE_UET_KEY", value).run_to_failure();
        assert!(
            refused.stderr.contains(cause) && !refused.stderr.contains(&KEY[8..24]),
            "{refused}"
        );
    }
    let refused = host.ferrule("true").options("--uet-key-mode direct").run_to_failure();
    assert!(refused.stderr.contains("encrypts nothing"), "{refused}");
}

#[test]
fn stats_show_that_there_is_a_key_and_none_of_it() {
    let (host, folder) = (Host::new(Link::Auto), scratch_dir());
    let key = key_file(&host, folder.path(), "key", KEY);
    let mut server = tool(&host, "perf send_lat --uet-key").arg(key).spawn();
    server.wait_until_listening(TCP_PORT);
    for (line, shown) in [("stats", "RU encrypted (cluster)"), ("stats --json", "\"cluster\"")] {
        let stats = host.command("").arg(prefix().join("bin/ferrule")).line(line).run();
        assert!(stats.stdout.contains(shown) && !stats.stdout.contains(&KEY[..8]), "{stats}");
    }
}
