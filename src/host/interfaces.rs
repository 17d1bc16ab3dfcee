//! Which devices exist: their interfaces, addresses and GID tables.

use super::fd::{Fd, syscall};
use super::settings::{self, Netdev};
use super::{Result, bail, error, log, thread::NoCancel};
use crate::wire::ip::{self, Protocol};
use rustix::net::netlink::SocketAddrNetlink;
use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Each address costs a few sockets, and GID indices have eight bits.
const MAX_ADDRESSES: usize = 16;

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

/// One Ferrule device: an interface, narrowed to the addresses that we listen on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    /// `ferrule0`, `ferrule1`, ...
    pub name: String,
    pub interface: Interface,
    /// The index is the GID index; one empty entry follows the last.
    pub gids: Vec<GidEntry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    pub address: IpAddr,
    pub protocol: Protocol,
}

impl DeviceInfo {
    /// `interface` has at least one address. Native UET needs raw sockets, so its entries exist
    /// only if `native` is set.
    pub fn new(number: usize, mut interface: Interface, native: bool) -> Self {
        interface.addresses.truncate(MAX_ADDRESSES);
        // Programs default to index 0 and Soft-RoCE scripts say 1, so both are the primary.
        let mut gids = vec![GidEntry { address: interface.addresses[0], protocol: Protocol::Roce }];
        for protocol in Protocol::ALL.into_iter().filter(|&p| native || p != Protocol::UetIp) {
            gids.extend(interface.addresses.iter().map(|&address| GidEntry { address, protocol }));
        }
        Self { name: format!("ferrule{number}"), interface, gids }
    }

    pub fn primary(&self) -> IpAddr {
        self.interface.addresses[0]
    }

    pub fn gid_table_len(&self) -> usize {
        self.gids.len() + 1
    }

    /// A locally administered EUI-64 made from the primary address; librdmacm tells devices
    /// apart by it.
    pub fn guid(&self) -> u64 {
        let gid = u128::from_be_bytes(ip::gid_of(self.primary()));
        let folded = gid as u64 ^ ((gid >> 64) as u64).rotate_left(24);
        0x02 << 56 | (folded ^ folded >> 56) & (u64::MAX >> 8)
    }

    /// The largest InfiniBand MTU, in bytes, whose packets fit the interface.
    pub fn active_mtu(&self) -> u32 {
        // IPv6, UDP, the longest UET request header and the trailer.
        const OVERHEAD: u32 = 40 + 8 + 56 + 4;
        let room = self.interface.mtu.saturating_sub(OVERHEAD).clamp(256, 4096);
        (1 << room.ilog2()).min(settings::get().limits.max_mtu)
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

/// The devices that these settings select.
pub fn discover(settings: &settings::Settings) -> Result<Vec<DeviceInfo>> {
    let _guard = NoCancel::begin();
    let chosen = select(&settings.netdev, scan()?, default_route_interface().as_deref())?;
    log::debug!("the devices are on {chosen:?}");
    let native = settings.link != settings::Link::Udp && may_open_raw_sockets();
    Ok(chosen.into_iter().enumerate().map(|(n, it)| DeviceInfo::new(n, it, native)).collect())
}

/// Whether we have CAP_NET_RAW. The probe is a socket that can receive nothing.
pub fn may_open_raw_sockets() -> bool {
    Fd::socket(libc::AF_INET, libc::SOCK_RAW, libc::IPPROTO_RAW).is_ok()
}

fn select(wanted: &[Netdev], all: Vec<Interface>, default: Option<&str>) -> Result<Vec<Interface>> {
    let usable: Vec<_> = all.into_iter().filter(|i| i.running && !i.addresses.is_empty()).collect();
    if wanted.is_empty() {
        let only_loopback = usable.iter().all(|interface| interface.loopback);
        let mut chosen: Vec<_> =
            usable.into_iter().filter(|i| only_loopback || !i.loopback).collect();
        chosen.sort_by_key(|interface| (Some(&*interface.name) != default, interface.index));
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
        let overlaps =
            |other: &Interface| other.addresses.iter().any(|a| found.addresses.contains(a));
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

impl Interface {
    /// Loopback has every 127.x.y.z.
    pub fn has(&self, address: IpAddr) -> bool {
        self.addresses.contains(&address)
            || (self.loopback && address.is_ipv4() && address.is_loopback())
    }
}

/// Becomes readable when an interface or an address changes.
pub struct Changes(Fd);

impl Changes {
    pub fn subscribe() -> std::io::Result<Self> {
        let socket = Fd::socket(libc::AF_NETLINK, libc::SOCK_RAW, libc::NETLINK_ROUTE)?;
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        rustix::net::bind(socket.raw(), &SocketAddrNetlink::new(0, groups as u32))?;
        Ok(Self(socket))
    }

    pub fn fd(&self) -> &Fd {
        &self.0
    }

    pub fn clear(&self) {
        self.0.discard_queued();
    }
}

/// Every interface of the network namespace.
pub fn scan() -> Result<Vec<Interface>> {
    let _guard = NoCancel::begin();
    let mut list = std::ptr::null_mut();
    // SAFETY: `list` is a valid place for the result.
    if unsafe { libc::getifaddrs(&mut list) } != 0 {
        let cause = std::io::Error::last_os_error();
        return Err(super::Error::system(&cause, format_args!("cannot list the interfaces")));
    }
    let mut interfaces: Vec<Interface> = Vec::new();
    let mut next = list;
    // SAFETY: the list is valid until it is freed below.
    while let Some(entry) = unsafe { next.as_ref() } {
        next = entry.ifa_next;
        // SAFETY: every entry has a name.
        let label = unsafe { CStr::from_ptr(entry.ifa_name) }.to_string_lossy();
        // An IPv4 alias such as `eth0:1` belongs to its interface.
        let name = label.split(':').next().unwrap_or_default();
        let at = interfaces.iter().position(|known| known.name == name).unwrap_or_else(|| {
            interfaces.push(describe(name, entry.ifa_flags as i32));
            interfaces.len() - 1
        });
        // SAFETY: the pointer is null or leads to an address of the family that it states.
        interfaces[at].addresses.extend(unsafe { ip_address(entry.ifa_addr) });
    }
    // SAFETY: the list came from `getifaddrs`, and nothing borrows from it any more.
    unsafe { libc::freeifaddrs(list) };
    for interface in &mut interfaces {
        interface.addresses.sort_by_key(|address| match address {
            IpAddr::V4(_) => 0,
            IpAddr::V6(v6) => 1 + u8::from(v6.is_unicast_link_local()),
        });
    }
    Ok(interfaces)
}

fn describe(name: &str, flags: i32) -> Interface {
    let socket = Fd::socket(libc::AF_INET, libc::SOCK_DGRAM, 0).ok();
    let query = |command: libc::c_ulong| {
        // SAFETY: zero is a valid `ifreq`, and both commands leave one int at the union's start.
        unsafe {
            let mut request: libc::ifreq = std::mem::zeroed();
            let letters = request.ifr_name.iter_mut().take(libc::IFNAMSIZ - 1).zip(name.bytes());
            letters.for_each(|(place, byte)| *place = byte as _);
            syscall!(SYS_ioctl, *socket.as_ref()?.raw(), command, &raw mut request).ok()?;
            Some(request.ifr_ifru.ifru_mtu as u32)
        }
    };
    Interface {
        name: name.into(),
        index: query(libc::SIOCGIFINDEX).unwrap_or(0),
        mtu: query(libc::SIOCGIFMTU).unwrap_or(1500),
        running: flags & libc::IFF_UP != 0 && flags & libc::IFF_RUNNING != 0,
        loopback: flags & libc::IFF_LOOPBACK != 0,
        addresses: Vec::new(),
    }
}

/// # Safety
/// `address` is null or points to a socket address as long as its family requires.
pub unsafe fn ip_address(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the caller's promise.
    unsafe {
        match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                let v4 = address.cast::<libc::sockaddr_in>().read_unaligned().sin_addr.s_addr;
                Some(Ipv4Addr::from(u32::from_be(v4)).into())
            }
            libc::AF_INET6 => {
                let v6 = address.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr;
                Some(Ipv6Addr::from(v6).into())
            }
            _ => None,
        }
    }
}

/// The interface of the best IPv4 default route, or else of the best IPv6 one.
fn default_route_interface() -> Option<String> {
    let best = |file: &str, [name, prefix, metric]: [usize; 3]| {
        let table = std::fs::read_to_string(file).ok()?;
        let routes = table.lines().filter_map(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let is_default = fields.get(prefix)?.bytes().all(|digit| digit == b'0');
            // Read as hexadecimal, decimal metrics keep their order.
            let metric = u64::from_str_radix(fields.get(metric)?, 16).ok()?;
            let name = *fields.get(name)?;
            (is_default && name != "lo").then(|| (metric, name.to_owned()))
        });
        routes.min().map(|(_, name)| name)
    };
    best("/proc/net/route", [0, 7, 6]).or_else(|| best("/proc/net/ipv6_route", [9, 1, 5]))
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
            interface(2, "a", &["10.0.0.1"]),
            interface(3, "b", &["10.0.1.1"]),
            interface(4, "bare", &[]),
            Interface { running: false, ..interface(5, "down", &["10.0.2.1"]) },
        ]
    }

    fn names(chosen: Result<Vec<Interface>>) -> Vec<String> {
        chosen.unwrap().into_iter().map(|interface| interface.name).collect()
    }

    #[test]
    fn the_default_route_leads_and_loopback_is_the_last_resort() {
        assert_eq!(names(select(&[], machine(), Some("b"))), ["b", "a"]);
        assert_eq!(names(select(&[], machine()[..1].to_vec(), None)), ["lo"]);
    }

    #[test]
    fn any_loopback_address_is_a_host() {
        let address = "127.4.5.6".parse().unwrap();
        let chosen = select(&[Netdev::Address(address)], machine(), None).unwrap();
        assert_eq!(chosen[0].addresses, [address]);
    }

    #[test]
    fn an_unusable_interface_is_refused_with_the_choices() {
        let error = select(&[Netdev::Name("down".into())], machine(), None).unwrap_err();
        assert!(error.to_string().contains("'down'") && error.to_string().contains("lo, a, b"));
    }

    #[test]
    fn the_gid_table_starts_with_the_primary_address_twice() {
        let device = DeviceInfo::new(0, machine().remove(0), false);
        let table: Vec<_> = device.gids.iter().map(|g| (g.address.is_ipv4(), g.protocol)).collect();
        let (roce, uet) = (Protocol::Roce, Protocol::UetUdp);
        assert_eq!(table, [(true, roce), (true, roce), (false, roce), (true, uet), (false, uet)]);
        assert_eq!((device.gid_table_len(), device.active_mtu()), (6, 1024));
    }
}
