//! Partitions between the hosts of a cluster.
//!
//! Each device drops the packets to and from the other side, which works in any cluster and can be
//! counted. Where hosts have network namespaces, their kernels drop all else.

use super::journal::Lock;
use super::{Fault, target};
use crate::host::{Result, ensure};
use crate::link::cluster::Cluster;
use std::collections::BTreeSet;

/// Two groups of hosts that have none in common.
pub struct Sides<'a> {
    cluster: &'a Cluster,
    ranks: [BTreeSet<usize>; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Cut {
    Nothing,
    Rdma,
    Everything,
}

impl<'a> Sides<'a> {
    /// Each side is a host, or several with commas between them.
    pub fn find(cluster: &'a Cluster, a: &str, b: &str) -> Result<Self> {
        let ranks =
            |side: &str| side.split(',').map(|host| cluster.rank(host)).collect::<Result<_>>();
        let ranks: [BTreeSet<_>; 2] = [ranks(a)?, ranks(b)?];
        let common = ranks[0].intersection(&ranks[1]).next();
        ensure!(common.is_none(), EINVAL, "host{} is on both sides", common.unwrap_or(&0));
        Ok(Self { cluster, ranks })
    }

    pub fn partition(&self, is_rdma_only: bool) -> Result<()> {
        self.set(if is_rdma_only { Cut::Rdma } else { Cut::Everything })
    }

    pub fn heal(&self) -> Result<()> {
        self.set(Cut::Nothing)
    }

    fn set(&self, cut: Cut) -> Result<()> {
        let [a, b] = &self.ranks;
        let hosts = a.iter().map(|&rank| (rank, b)).chain(b.iter().map(|&rank| (rank, a)));
        set(self.cluster, hosts, cut)
    }
}

pub fn heal_all(cluster: &Cluster) -> Result<()> {
    let all = (0..cluster.size()).collect();
    set(cluster, (0..cluster.size()).map(|rank| (rank, &all)), Cut::Nothing)
}

/// For each host, sets what is cut between it and some others.
fn set<'a>(
    cluster: &Cluster,
    hosts: impl Iterator<Item = (usize, &'a BTreeSet<usize>)>,
    cut: Cut,
) -> Result<()> {
    let (lock, mut ranks) = (Lock::take(cluster.folder())?, Vec::new());
    for (rank, others) in hosts {
        ranks.push(rank);
        lock.change(rank, |journal| {
            let theirs =
                others.iter().flat_map(|&other| cluster.addresses(other)).copied().collect();
            let before = journal.cut_off();
            let after = if cut == Cut::Nothing { &before - &theirs } else { &before | &theirs };
            if after != before {
                journal.add(Fault::Partition(after.into_iter().collect()).into());
            }
            let before = std::mem::take(&mut journal.cut);
            journal.cut = if cut == Cut::Everything { &before | others } else { &before - others };
            if journal.cut != before {
                cluster.cut(rank, &Vec::from_iter(journal.cut.iter().copied()))?;
            }
            Ok(())
        })?;
    }
    drop(lock);
    target::tell_hosts(cluster, ranks)
}
