//! Unmodified verbs programs between the hosts.

use super::{Kind, machine, on_each_kind, script};
use crate::harness::{Finished, Host, Link, both_cores};

/// Host 0 serves, and host 1 connects once `ferrule stats` or `ss` shows a listener there.
pub(super) const PAIR: &str = r#"((FERRULE_RANK)) || exec $1
    until "$0" exec 0 -- ss -Hltn | grep -q :18515 || "$0" stats --host 0 | grep -q LISTEN; do
        sleep 0.02
    done
    exec $1 ${2:-${FERRULE_HOSTS%%,*}}"#;

#[track_caller]
pub(super) fn assert_perftest(finished: &Finished, link: Link) {
    assert_eq!(finished.stdout.matches(" 65536      100 ").count(), 2, "{finished}");
    assert_eq!(finished.counters.processes, 2, "{finished}");
    assert!(finished.counters["rx_packets"] >= 100 * 65536 / 4096, "{finished}");
    finished.counters.assert_only(link);
}

fn pair(machine: &Host, options: &str, line: &str, server: &str) -> Finished {
    let _cores = both_cores();
    let finished = script(machine, &format!("-n 2 {options}"), PAIR).args([line, server]).run();
    assert!(!finished.stderr.contains("ferrule"), "{finished}");
    finished
}

fn perftest(kind: Kind) {
    for line in ["ib_write_bw", "ib_read_bw -d ferrule1", "ib_send_bw -R"] {
        let options = format!("--nics 2 --require-traffic {}", kind.option());
        let finished = pair(&machine(), &options, &format!("{line} -F -n 100"), "");
        assert_perftest(&finished, Link::Udp);
    }
}
on_each_kind!(perftest);

#[test]
fn hosts_have_their_own_partitions() {
    // The server is in host 1's partition as a limited member, or not at all.
    let line = "ib_write_bw -F -n 100 --pkey_index 1 -u 12";
    let finished = pair(&machine(), "--pkeys 0xffff,0x0001,host1=0x8002,0x8001", line, "");
    assert_perftest(&finished, Link::Udp);

    let apart = script(&machine(), "-n 2 --pkeys 0xffff,0x8002,host1=0xffff,0x8001", PAIR);
    let finished = apart.arg(line).spawn().wait();
    let reason = "its P_Key is 0x8001, ours 0x8002: it is of another partition";
    assert!(finished.stderr.contains(reason) && !finished.status.success(), "{finished}");
    assert!(finished.counters["pkey_violations"] > 0, "{finished}");

    let finished = machine().cluster("-n 2 --pkeys host2=0x8001", "true").spawn().wait();
    assert!(finished.stderr.contains("names host2, but the last is host1"), "{finished}");
}

#[test]
fn raw_sockets_need_no_root() {
    assert_perftest(&pair(&machine(), "--link raw", "ib_write_bw -F -n 100", "host0"), Link::Raw);
}

#[test]
fn the_bytes_arrive_over_ipv6() {
    let finished = pair(&machine(), "", "ibv_rc_pingpong -g 2 -c -e -n 20 -s 50000", "host0");
    assert!(finished.stdout.contains("GID fe80::aff:fe00:2"), "{finished}");
    assert!(!finished.stdout.contains("invalid data"), "{finished}");
    finished.counters.assert_only(Link::Udp);
}

#[test]
fn within_a_host_traffic_takes_shared_memory() {
    let line = r#"ib_write_bw -F -n 100 &
        until ss -Hltn | grep -q :18515; do sleep 0.02; done; ib_write_bw -F -n 100 host0; wait"#;
    let _cores = both_cores();
    script(&machine(), "-n 2 --head", line).run().counters.assert_only(Link::Auto);
}
