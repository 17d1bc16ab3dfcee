//! `ferrule perf` and `ferrule job`.

use crate::harness::{
    Finished, Host, Link, Network, Run, TCP_PORT, both_cores, on_each_link, on_each_network, prefix,
};
use serde_json::Value;

pub fn tool(host: &Host, line: &str) -> Run {
    host.ferrule("").arg(prefix().join("bin/ferrule")).line(line)
}

fn results(finished: &Finished) -> Vec<Value> {
    let report: Value = serde_json::from_str(&finished.stdout).unwrap();
    assert_eq!(report["checked"], true);
    report["results"].as_array().unwrap().clone()
}

fn every_test_moves_the_right_bytes(network: &Network) {
    for (line, figure) in [
        ("send_lat -I 64", "median_us"),
        ("write_lat -s 5000", "median_us"),
        ("read_lat -s 16", "median_us"),
        ("send_bw -r 8", "mib_per_s"),
        ("write_bw -l 7 -b --ordered", "mib_per_s"),
        ("read_bw -m 512 -s 100000", "mib_per_s"),
    ] {
        let line = format!("perf {line} -n 100 --check --json");
        let [server, client] = network.run_pair_with(TCP_PORT, |host| tool(host, &line));
        assert!(results(&client)[0][figure].as_f64().unwrap() > 0.0, "{client}");
        assert!(client.counters["tx_packets"] >= 100, "{client}");
        assert_eq!(results(&server).len(), 1);
    }
}
on_each_network!(every_test_moves_the_right_bytes);

/// Long enough for bursts, which on one host join each ACK to the answer behind it.
fn a_long_ping_pong_loses_nothing(network: &Network) {
    let line = "perf send_lat -n 2000 --check --json";
    for side in network.run_pair_with(TCP_PORT, |host| tool(host, line)) {
        assert_eq!(results(&side).len(), 1);
        assert!(side.counters["rx_packets"] >= 2000, "{side}");
        for counter in ["crc_errors", "malformed_packets", "out_of_sequence_packets"] {
            assert_eq!(side.counters[counter], 0, "{side}");
        }
    }
}
on_each_network!(a_long_ping_pong_loses_nothing);

fn many_ranks(link: Link) {
    const RANKS: u64 = 5;
    let (host, _cores) = (Host::new(link), both_cores());
    for (pattern, flows) in [("write_bw", RANKS - 1), ("send_bw --all-to-all", RANKS * (RANKS - 1))]
    {
        let line = format!("perf {pattern} --ranks {RANKS} -n 50 --check --json");
        let server = tool(&host, &line).spawn();
        let clients: Vec<_> =
            (1..RANKS).map(|_| tool(&host, &line).arg("127.0.0.1").spawn()).collect();
        let mut pdcs = 0;
        for rank in clients.into_iter().chain([server]) {
            let rank = rank.finish();
            assert!(results(&rank)[0]["slowest_mib_per_s"].as_f64().unwrap() > 0.0, "{rank}");
            rank.counters.assert_only(link);
            pdcs += rank.counters["pdcs_opened"];
        }
        assert!(pdcs >= 2 * flows, "{pdcs} PDCs for {pattern}");
    }
}
on_each_link!(many_ranks);

#[test]
fn ranks_with_different_options_say_which() {
    let host = Host::new(Link::Auto);
    let _server = tool(&host, "perf send_bw -n 7").spawn();
    let client = tool(&host, "perf send_bw -n 8 127.0.0.1").run_to_failure();
    assert!(client.stderr.contains("`iters: 8` here, `iters: 7` on the other side"), "{client}");
}

#[test]
fn a_job_is_handed_down_and_lasts_as_long_as_its_command() {
    let (host, _cores) = (Host::new(Link::Auto), both_cores());
    let script = r#"echo "job $UET_JOB_ID"
        "$0" job --id 7 -- true && exit 1
        "$0" perf send_bw -n 10 --check & "$0" perf send_bw -n 10 --check 127.0.0.1 && wait $!"#;
    let ferrule = prefix().join("bin/ferrule");
    let finished = tool(&host, "job --id 7 -- sh -c").arg(script).arg(ferrule).run();
    assert!(finished.stdout.starts_with("job 7\n"), "{finished}");
    assert!(finished.stderr.contains("job 7 exists already"), "{finished}");
    finished.counters.assert_only(Link::Auto);

    let again = tool(&host, "job --id 7 -- sh -c").arg("exit 3").run_to_failure();
    assert_eq!(again.status.code(), Some(3), "{again}");
}
