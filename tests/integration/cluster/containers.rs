//! The fallback, where users meet it: under Docker's defaults.

use super::programs::{PAIR, assert_perftest};
use crate::harness::docker::Container;
use crate::harness::{Link, both_cores};

#[test]
fn perftest_runs_across_a_cluster_in_an_unprivileged_container() {
    let container = Container::start("none", "--user 65534:65534");
    let _cores = both_cores();
    let launcher = container.cluster("-n 2", "bash -c").arg(PAIR);
    let finished = launcher.args(["ferrule", "ib_write_bw -F -n 100"]).run();
    assert_perftest(&finished, Link::Udp);
    assert_eq!(finished.stderr.lines().count(), 1, "{finished}");
    assert!(finished.stderr.contains("the hosts are addresses on loopback"), "{finished}");
}
