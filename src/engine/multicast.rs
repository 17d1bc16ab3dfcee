//! Which of this process's UD queue pairs are attached to which multicast groups.

use super::{Engine, Platform};
use crate::host::settings::Features;
use crate::host::sync::{Mutex, RwLock};
use crate::host::{Result, bail, ensure};
use crate::link::Links;
use rustc_hash::FxHashMap;
use std::net::IpAddr;
use std::sync::Arc;

#[derive(Default)]
pub struct Groups {
    members: RwLock<FxHashMap<IpAddr, Arc<[u32]>>>,
    /// Held across a change, which may take the worker and so cannot hold `members`.
    changing: Mutex<()>,
}

impl Groups {
    pub fn members(&self, group: IpAddr) -> Arc<[u32]> {
        self.members.read().get(&group).cloned().unwrap_or_default()
    }

    pub fn of(&self, qp: u32) -> Vec<IpAddr> {
        let members = self.members.read();
        members.iter().filter(|(_, qps)| qps.contains(&qp)).map(|(&group, _)| group).collect()
    }
}

impl<P: Platform> Engine<P> {
    /// Attaching twice is the same as attaching once (IBTA 11.3.1).
    pub(super) fn attach(&self, gid: [u8; 16], qp: u32) -> Result<()> {
        self.adapter.require(Features::MULTICAST)?;
        let group = self.adapter.address_of(gid);
        ensure!(group.is_multicast(), EINVAL, "{group} is not a multicast GID");
        ensure!(
            group.is_ipv4() || !self.adapter.info.interface.loopback,
            EOPNOTSUPP,
            "Linux has no IPv6 multicast on loopback; use an IPv4 group such as ::ffff:239.1.2.3"
        );
        let (limits, _changing) = (&self.adapter.limits, self.groups.changing.lock());
        let members = self.groups.members(group);
        if members.contains(&qp) {
            return Ok(());
        }
        let (most_qps, most_groups) = (limits.max_mcast_qp_attach, limits.max_mcast_grp);
        ensure!(members.len() < most_qps as usize, ENOMEM, "max_mcast_qp_attach is {most_qps}");
        if members.is_empty() {
            let groups = self.groups.members.read().len();
            ensure!(groups < most_groups as usize, ENOMEM, "max_mcast_grp is {most_groups}");
            self.links.join_group(group)?;
            self.adapter.mgids.write().insert(group, gid);
        }
        self.groups.members.write().insert(group, members.iter().copied().chain([qp]).collect());
        Ok(())
    }

    pub(super) fn detach(&self, group: IpAddr, qp: u32) -> Result<()> {
        let _changing = self.groups.changing.lock();
        let mut members = self.groups.members(group).to_vec();
        let Some(index) = members.iter().position(|&member| member == qp) else {
            bail!(EINVAL, "QP {qp:#x} is not attached to {group}");
        };
        members.remove(index);
        if members.is_empty() {
            self.groups.members.write().remove(&group);
            self.adapter.mgids.write().remove(&group);
            self.links.leave_group(&mut self.worker.lock().inbox, group);
        } else {
            self.groups.members.write().insert(group, members.into());
        }
        Ok(())
    }
}
