//! Which addresses of which devices a bound address covers.

use super::address::{DeviceAddr, scope_of};
use crate::host::log::{debug, warning};
use crate::host::{Error, Result, ensure, error, interfaces};
use rustix::process::{Resource, getrlimit};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// The descriptors that an open device takes, and that listening on each of its addresses adds.
const PER_DEVICE: usize = 4;
const PER_ADDRESS: usize = 11;
/// A wildcard takes no more than one part in so many of the process's descriptors.
const SHARE: usize = 3;

/// One way in to a bound address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct BindAddr {
    pub device_addr: DeviceAddr,
    /// The family that programs on both sides see.
    pub is_ipv6: bool,
    /// It is loopback that stands for `device_addr`.
    pub is_private: bool,
}

impl BindAddr {
    pub fn new(device_addr: DeviceAddr, seen_as: IpAddr) -> Self {
        let is_private = seen_as.is_loopback() && !device_addr.address.is_loopback();
        Self { device_addr, is_ipv6: seen_as.is_ipv6(), is_private }
    }

    /// What a program binds to when it names an address.
    pub fn all(named: SocketAddr, is_for_one_family: impl Fn() -> bool) -> Result<Vec<Self>> {
        let address = named.ip().to_canonical();
        if !address.is_unspecified() {
            let lacks_scope = interfaces::is_scoped(address) && scope_of(named).is_none();
            ensure!(!lacks_scope, EINVAL, "{address} is link-local, and its sin6_scope_id is 0");
            let device_addr =
                DeviceAddr::exactly(named).or_else(|| DeviceAddr::behind_loopback(address));
            return Ok(vec![Self::new(device_addr.ok_or_else(|| unavailable(address))?, address)]);
        }
        let mut addrs: Vec<_> = DeviceAddr::all().map(|it| Self::new(it, it.address)).collect();
        for loopback in [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()] {
            let device_addr =
                DeviceAddr::behind_loopback(loopback).filter(|it| !it.is_like(loopback));
            addrs.extend(device_addr.map(|device_addr| Self::new(device_addr, loopback)));
        }
        let takes_both = address.is_ipv6() && !is_for_one_family();
        addrs.retain(|addr| takes_both || addr.is_ipv6 == address.is_ipv6());
        ensure!(!addrs.is_empty(), ENODEV, "no device has an address of that family");
        keep_affordable(&mut addrs);
        Ok(addrs)
    }
}

/// A host of containers has an interface for each, and their devices would take all the program's
/// descriptors. They come last, and have only link-local addresses as a rule.
fn keep_affordable(addrs: &mut Vec<BindAddr>) {
    let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    let mut devices: Vec<_> = addrs.iter().map(|addr| addr.device_addr.device).collect();
    devices.sort_unstable();
    devices.dedup();
    let info = |device: usize| &interfaces::devices()[device];
    let totals = devices.iter().scan(0, |total, &device| {
        *total += PER_DEVICE + PER_ADDRESS * info(device).addresses().len();
        Some(*total)
    });
    let affordable = totals.take_while(|&total| total <= limit / SHARE).count().max(1);
    let Some(&first_left_out) = devices.get(affordable) else { return };
    addrs.retain(|addr| addr.device_addr.device < first_left_out);

    let reason = format!(
        "a wildcard leaves out {} and the devices after it, which would take too many of the \
         {limit} descriptors; raise `ulimit -n`, or choose devices with --netdev",
        info(first_left_out).name
    );
    if info(first_left_out).interface.is_routable() {
        warning!("{reason}");
    } else {
        debug!("{reason}");
    }
}

/// Libfabric finds devices by binding to every address of the host, so only others are a surprise.
fn unavailable(address: IpAddr) -> Error {
    let ours: Vec<_> = DeviceAddr::all().map(|device_addr| device_addr.address).collect();
    let reason = format!("no device has {address}; they have {ours:?}");
    if interfaces::scan().is_ok_and(|all| all.iter().any(|it| !it.loopback && it.has(address))) {
        error!(ENODEV, "{reason}").expected()
    } else {
        error!(EADDRNOTAVAIL, "{reason}")
    }
}
