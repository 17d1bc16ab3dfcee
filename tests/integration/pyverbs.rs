//! rdma-core's own test suite, held against what Soft-RoCE achieves in it.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use crate::harness::{Family, Link, Network, Run, User, checkout, on_each_link, tools};

/// Words of each reason for a skip, and the absent feature that `docs/verbs.md` must list for it.
const ABSENT: [(&str, &str); 10] = [
    ("huge pages", "huge pages"),
    ("QP type 8", "Raw packet QPs"),
    ("Raw Packet QP", "Raw packet QPs"),
    ("dmabuf", "dma-buf"),
    ("/dev/dri", "dma-buf"),
    ("CC_DMA_BOUNCE", "bounce buffers"),
    ("No PHC", "PTP clock"),
    ("Extended CQ", "Tag matching"),
    ("Importing a device", "Importing"),
    ("object imports", "Importing"),
];

/// Each test's result and reason.
fn results(table: &str) -> BTreeMap<&str, (&str, &str)> {
    let rows = table.lines().map(|line| {
        let mut cells = line.split('\t');
        let mut next = || cells.next().unwrap_or_default();
        (next(), (next(), next()))
    });
    rows.collect()
}

fn suite(link: Link) {
    check_suite(link, |run| run);
}

/// The one that `scripts/test` has unpacked, with its own Python and libraries. `rdma` and `ip` are
/// the system's.
fn newest(link: Link) {
    let usr = tools().join("pyverbs/usr");
    let libraries = usr.join(format!("lib/{}-linux-gnu", std::env::consts::ARCH));
    let mut files = fs::read_dir(&libraries).unwrap().map(|entry| entry.unwrap());
    let loader = files.find(|file| file.file_name().to_string_lossy().starts_with("ld-linux"));
    check_suite(link, |run| {
        let run = run.arg(loader.unwrap().path()).arg("--library-path").arg(libraries);
        run.arg(usr.join("bin/python3"))
    });
}

fn check_suite(link: Link, add_python: impl FnOnce(Run) -> Run) {
    // The rdma_cm tests want an interface other than loopback. All traffic stays on the server.
    let network = Network::veth(link, Family::V4);
    let network = if link == Link::Raw { network.checked() } else { network };
    let tools = checkout().join("tests/tools");
    let python = add_python(network.server.as_user(User::Root).ferrule(""));
    let run = python.arg(tools.join("pyverbs-suite"));
    let finished = run.time_limit(Duration::from_secs(300)).run();
    if link == Link::Auto {
        // Multicast always takes a socket, and the suite sends 31 such datagrams.
        let sent =
            ["shm", "raw", "udp"].map(|name| finished.counters[&format!("{name}_tx_packets")]);
        assert!(matches!(sent, [(1000..), 0, 31]), "{sent:?}");
    } else {
        finished.counters.assert_only(link);
    }

    let ours = results(&finished.stdout);
    let passes = |prefix: &str| {
        ours.iter()
            .filter(|(name, (result, _))| name.starts_with(prefix) && *result == "pass")
            .count()
    };
    assert!(passes("tests.") >= 138, "{finished}");
    assert!(passes("tests.test_rdmacm.") >= 10, "{finished}");

    let soft_roce = fs::read_to_string(tools.join("rxe-pyverbs-results.tsv")).unwrap();
    for (name, _) in results(&soft_roce).iter().filter(|(_, (result, _))| *result == "pass") {
        // Later releases have renamed some.
        assert!(ours.get(name).is_none_or(|it| it.0 == "pass"), "Soft-RoCE passes {name}");
    }

    let docs = fs::read_to_string(checkout().join("docs/verbs.md")).unwrap();
    let (_, absent) = docs.split_once("## Absent").unwrap();
    for (name, (_, reason)) in ours.iter().filter(|(_, (result, _))| *result != "pass") {
        let feature = ABSENT.iter().find(|(words, _)| reason.contains(words));
        assert!(feature.is_some_and(|(_, feature)| absent.contains(feature)), "{name}: {reason}");
    }
}
on_each_link!(suite, newest);
