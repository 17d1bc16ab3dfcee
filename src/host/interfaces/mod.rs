//! Which devices exist: their interfaces, addresses and GID tables.

mod device;
mod gids;
mod kernel;

pub use device::{DeviceInfo, LiveIndex, Snapshot};
pub use gids::GidEntry;
pub use kernel::{Changes, find_route, is_ethernet, route_interface, scan};

use super::clock::Time;
use super::fd::Fd;
use super::settings::{self, Netdev};
use super::{Result, bail, error, log, probes};
use std::net::IpAddr;
use std::ops::Deref;

/// A network interface as the kernel describes it now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub mtu: u32,
    pub running: bool,
    pub loopback: bool,
    /// IPv4 first, link-local last.
    pub addresses: Vec<IpAddr>,
}

impl Interface {
    /// Loopback has every 127.x.y.z.
    pub fn has(&self, address: IpAddr) -> bool {
        self.addresses.contains(&address)
            || (self.loopback && address.is_ipv4() && address.is_loopback())
    }

    pub fn is_routable(&self) -> bool {
        !self.addresses.iter().copied().all(is_link_local)
    }
}

/// Every interface of the network namespace, by index.
pub struct Scan {
    begun: Time,
    interfaces: Vec<Interface>,
}

impl Deref for Scan {
    type Target = [Interface];

    fn deref(&self) -> &[Interface] {
        &self.interfaces
    }
}

/// Whether its socket addresses name an interface.
pub fn is_scoped(address: IpAddr) -> bool {
    address.is_ipv6() && is_link_local(address)
}

fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => v4.is_link_local(),
        IpAddr::V6(v6) => v6.is_unicast_link_local(),
    }
}

/// This process's devices, fixed at the first call. A bad setting leaves none, and says why.
pub fn devices() -> &'static [DeviceInfo] {
    static DEVICES: once_cell::sync::Lazy<Vec<DeviceInfo>> = once_cell::sync::Lazy::new(|| {
        if !settings::are_valid() {
            return Vec::new();
        }
        discover(settings::get()).inspect_err(|error| log::warning!("{error}")).unwrap_or_default()
    });
    &DEVICES
}

/// Has each of [`devices`] follow its interface, from one scan.
pub fn refresh() -> Result<Scan> {
    let (devices, all) = (devices(), scan()?);
    devices.iter().for_each(|device| drop(device.follow(&all)));
    Ok(all)
}

/// The devices that these settings select.
pub fn discover(settings: &settings::Settings) -> Result<Vec<DeviceInfo>> {
    let all = scan()?;
    let chosen = select(&settings.netdev, &all, kernel::default_route_interface())?;
    log::debug!("the devices are on {chosen:?}");
    let native =
        settings.link != settings::Link::Udp && may_open_raw_sockets() && probes::filters_work();
    let describe = |(number, interface)| {
        let mut device = DeviceInfo::like(settings.profile.clone(), number, interface, native);
        device.is_narrowed = matches!(settings.netdev.get(number), Some(Netdev::Address(_)));
        device.pkeys = settings.pkeys.of_host(super::identity::rank()).into();
        device.follow(&all);
        device.shares_primary = device.needs_scope(device.primary());
        device
    };
    Ok(chosen.into_iter().enumerate().map(describe).collect())
}

/// Whether we have CAP_NET_RAW. The probe is a socket that can receive nothing.
pub fn may_open_raw_sockets() -> bool {
    Fd::socket(libc::AF_INET, libc::SOCK_RAW, libc::IPPROTO_RAW).is_ok()
}

fn select(wanted: &[Netdev], all: &[Interface], default: Option<u32>) -> Result<Vec<Interface>> {
    let usable: Vec<_> = all.iter().filter(|i| i.running && !i.addresses.is_empty()).collect();
    if wanted.is_empty() {
        let only_loopback = usable.iter().all(|interface| interface.loopback);
        let mut chosen: Vec<_> =
            usable.into_iter().filter(|i| only_loopback || !i.loopback).cloned().collect();
        chosen.sort_by_key(|it| (!it.is_routable(), Some(it.index) != default, it.index));
        if chosen.is_empty() {
            bail!(ENODEV, "no interface is up and has an address; try `ip link set lo up`");
        }
        return Ok(chosen);
    }
    let mut chosen: Vec<Interface> = Vec::new();
    for netdev in wanted {
        let found = usable.iter().find_map(|interface| narrow(interface, netdev));
        let found = found.ok_or_else(|| {
            let names: Vec<_> = usable.iter().map(|interface| &*interface.name).collect();
            let names = names.join(", ");
            error!(
                ENODEV,
                "FERRULE_NETDEV (--netdev): '{netdev}' is not a running interface with an \
                 address, nor an address of one; accepted: {names}, or one of their addresses"
            )
        })?;
        let overlaps = |other: &Interface| {
            other.index == found.index
                && other.addresses.iter().any(|&a| found.addresses.contains(&a))
        };
        if chosen.iter().any(overlaps) {
            bail!(
                EINVAL,
                "FERRULE_NETDEV (--netdev): '{netdev}' repeats an address; name each once"
            );
        }
        chosen.push(found);
    }
    Ok(chosen)
}

fn narrow(interface: &Interface, netdev: &Netdev) -> Option<Interface> {
    match *netdev {
        Netdev::Name(ref name) => (*name == interface.name).then(|| interface.clone()),
        Netdev::Address(address) => interface
            .has(address)
            .then(|| Interface { addresses: vec![address], ..interface.clone() }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interface(index: u32, name: &str, addresses: &[&str]) -> Interface {
        let addresses = addresses.iter().map(|text| text.parse().unwrap()).collect();
        let loopback = name == "lo";
        Interface { name: name.into(), index, mtu: 1500, running: true, loopback, addresses }
    }

    fn machine() -> Vec<Interface> {
        vec![
            interface(1, "lo", &["127.0.0.1", "::1"]),
            interface(2, "near", &["169.254.0.1", "fe80::1"]),
            interface(3, "a", &["10.0.0.1", "fe80::1"]),
            interface(4, "b", &["10.0.1.1"]),
            interface(6, "bare", &[]),
            Interface { running: false, ..interface(5, "down", &["10.0.2.1"]) },
        ]
    }

    fn names(chosen: Result<Vec<Interface>>) -> Vec<String> {
        chosen.unwrap().into_iter().map(|interface| interface.name).collect()
    }

    #[test]
    fn routable_interfaces_lead_and_loopback_is_the_last_resort() {
        assert_eq!(names(select(&[], &machine(), Some(4))), ["b", "a", "near"]);
        assert_eq!(names(select(&[], &machine()[..1], None)), ["lo"]);
    }

    #[test]
    fn a_scan_that_was_overtaken_changes_nothing() {
        let [before, after] = ["10.0.0.1", "10.0.0.2"].map(|it| interface(2, "a", &[it]));
        let device = DeviceInfo::new(0, before.clone(), false);
        let newest = device.follow(&Scan { begun: Time(2), interfaces: vec![after.clone()] });
        assert_eq!(newest.interface, after);
        assert_eq!(device.follow(&Scan { begun: Time(1), interfaces: vec![before] }), newest);
    }

    #[test]
    fn any_loopback_address_is_a_host() {
        let address = "127.4.5.6".parse().unwrap();
        let chosen = select(&[Netdev::Address(address)], &machine(), None).unwrap();
        assert_eq!(chosen[0].addresses, [address]);
    }

    #[test]
    fn an_unusable_interface_is_refused_with_the_choices() {
        let error = select(&[Netdev::Name("down".into())], &machine(), None).unwrap_err();
        assert!(
            error.to_string().contains("'down'") && error.to_string().contains("lo, near, a, b")
        );
    }

    #[test]
    fn interfaces_that_share_an_address_can_both_be_named() {
        let named =
            |names: [&str; 2]| select(&names.map(|it| Netdev::Name(it.into())), &machine(), None);
        assert_eq!(names(named(["near", "a"])), ["near", "a"]);
        assert!(named(["a", "a"]).is_err());
    }
}
