//! Which device, and which of its addresses, a program's socket address means.

use crate::engine::Device;
use crate::host::fd::Fd;
use crate::host::fork::PerProcess;
use crate::host::interfaces::{self, DeviceInfo};
use crate::host::sync::Mutex;
use crate::host::{Error, Result, error};
use crate::transport::cm::CmRoute;
use crate::verbs::QpAttr;
use crate::wire::infiniband::{self, Addressing};
use crate::wire::ip;
use crate::wire::roce::Pkey;
use rustc_hash::FxHashMap;
use rustix::net;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

/// Like librdmacm, we never close a device: its connections may still have a DREQ to repeat.
static OPEN: PerProcess<Mutex<FxHashMap<usize, Arc<Device>>>> = PerProcess::new();

/// One address of one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceAddr {
    pub device: usize,
    pub address: IpAddr,
}

impl DeviceAddr {
    pub fn info(&self) -> &'static DeviceInfo {
        &interfaces::devices()[self.device]
    }

    pub fn open(&self) -> Result<Arc<Device>> {
        let mut open = OPEN.get().lock();
        if let Some(device) = open.get(&self.device) {
            if !device.adapter().snapshot().interface.addresses.contains(&self.address) {
                device.update_addresses();
            }
            return Ok(device.clone());
        }
        let device = Device::open(self.device)?;
        open.insert(self.device, device.clone());
        Ok(device)
    }

    /// The interface, if the address alone does not name the device.
    pub fn scope(&self) -> Option<u32> {
        self.info().needs_scope(self.address).then(|| self.info().index().get())
    }

    /// An empty entry if the device has lost the address.
    pub fn gid_index(&self) -> u8 {
        let last = self.info().profile.gid_table_len() - 1;
        self.info().gid_index(self.address).unwrap_or(last).try_into().unwrap_or(u8::MAX)
    }

    /// The GID and the LID by which the device knows an address, its own or a peer's.
    pub fn name_of(&self, address: IpAddr) -> ([u8; 16], u16) {
        if self.info().profile.is_infiniband {
            (Addressing::INFINIBAND.gid_of(address), infiniband::lid_of(address))
        } else {
            (ip::gid_of(address), 0)
        }
    }

    /// That of the connections which we ask for, and of our groups.
    pub fn pkey(&self) -> Pkey {
        self.info().pkeys[0]
    }

    pub fn route_to(&self, peer: IpAddr) -> CmRoute {
        let mtu = QpAttr::mtu_code(self.info().active_mtu()) as u8;
        CmRoute::new(self.address, peer, self.pkey(), mtu)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        interfaces::devices().iter().enumerate().flat_map(|(device, info)| {
            info.addresses().into_iter().map(move |address| Self { device, address })
        })
    }

    /// Has `all` give the addresses that the kernel has now.
    pub fn refresh() {
        let _ = interfaces::refresh();
    }

    /// Whether a [`Self::refresh`], which reads every interface, would change nothing about it. An
    /// open device follows its interface, but a moment late.
    pub fn is_current(&self) -> bool {
        let is_open = OPEN.get().lock().contains_key(&self.device);
        is_open
            && interfaces::find_route(self.address, None, None).is_some_and(|route| {
                !route.leaves_host && route.interface == Some(self.info().index().get())
            })
    }

    /// The first device that has the address, on its interface if it names one.
    pub fn exactly(address: SocketAddr) -> Option<Self> {
        Self::on(address.ip().to_canonical(), scope_of(address))
    }

    fn on(address: IpAddr, interface: Option<u32>) -> Option<Self> {
        Self::all().find(|it| it.address == address && it.is_on(interface))
    }

    fn is_on(&self, interface: Option<u32>) -> bool {
        interface.is_none_or(|index| index == self.info().index().get())
    }

    /// What stands for this host in the family of `like`: the first address of the first device.
    pub fn first(like: IpAddr) -> Option<Self> {
        Self::all().find(|device_addr| device_addr.is_like(like)).or_else(|| Self::all().next())
    }

    /// As in Linux, a loopback address that no device has stands for the first device. With a
    /// device on loopback it does not, since each 127.x.y.z is then a host of its own.
    pub fn behind_loopback(address: IpAddr) -> Option<Self> {
        let is_taken =
            |device_addr: Self| device_addr.address.is_loopback() && device_addr.is_like(address);
        Self::first(address).filter(|_| address.is_loopback() && !Self::all().any(is_taken))
    }

    pub fn is_like(&self, address: IpAddr) -> bool {
        self.address.is_ipv4() == address.is_ipv4()
    }

    /// Where packets to `peer` leave from, by the kernel's routes. The outer error says that there
    /// is no route, and the inner one that it is over no device.
    pub fn toward(peer: SocketAddr) -> Result<Result<Self>> {
        let address = peer.ip().to_canonical();
        if Self::exactly(peer).is_some_and(|it| !it.is_current()) {
            Self::refresh();
        }
        if let Some(device_addr) = Self::exactly(peer) {
            return Ok(Ok(device_addr));
        }
        let source = route_source(None, peer);
        let routed = source.as_ref().ok().and_then(|&source| Self::sending_from(source, address));
        // A group can be joined on any device, and a small namespace has no route to one.
        let any = || Self::first(address).filter(|_| address.is_multicast());
        match routed.or_else(any) {
            Some(device_addr) => Ok(Ok(device_addr)),
            None => source.map(|source| {
                Err(error!(ENODEV, "the route to {address} is from {}, on no device", source.ip()))
            }),
        }
    }

    /// The device on the interface of the route from `source` to `peer`. It can be narrowed to
    /// another address than the route prefers.
    fn sending_from(source: SocketAddr, peer: IpAddr) -> Option<Self> {
        if let Some(device_addr) = Self::exactly(source).filter(|it| it.scope().is_none()) {
            return Some(device_addr);
        }
        let all = interfaces::refresh().ok()?;
        let holders = all.iter().filter(|it| it.has(source.ip())).map(|it| it.index);
        let routed = scope_of(source).or_else(|| interfaces::route_interface(peer));
        let interface = holders.min_by_key(|&index| Some(index) != routed)?;
        let any = || Self::all().find(|it| it.is_like(source.ip()) && it.is_on(Some(interface)));
        Self::on(source.ip(), Some(interface)).or_else(any)
    }

    /// As in Linux, an IPv4 peer without a route is taken to be on the link of a bound id.
    pub fn check_route(&self, mut peer: SocketAddr) -> Result<()> {
        let mut source = SocketAddr::new(self.address, 0);
        if let (SocketAddr::V6(source), SocketAddr::V6(peer)) = (&mut source, &mut peer) {
            source.set_scope_id(self.info().index().get());
            peer.set_scope_id(source.scope_id());
        }
        match route_source(Some(source), peer) {
            Err(error) if error.errno() == libc::ENETUNREACH && source.is_ipv4() => Ok(()),
            // The source is still tentative.
            Err(error) if error.errno() == libc::EADDRNOTAVAIL => Ok(()),
            outcome => outcome.map(drop),
        }
    }
}

/// The interface that a link-local address names.
pub fn scope_of(address: SocketAddr) -> Option<u32> {
    let SocketAddr::V6(v6) = address else { return None };
    Some(v6.scope_id()).filter(|&index| index != 0 && interfaces::is_scoped(address.ip()))
}

pub fn wildcard(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// Connecting a UDP socket looks the route up and sends nothing.
fn route_source(from: Option<SocketAddr>, mut peer: SocketAddr) -> Result<SocketAddr> {
    peer.set_ip(peer.ip().to_canonical());
    peer.set_port(peer.port().max(1));
    let look_up = || -> io::Result<SocketAddr> {
        let family = if peer.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        let socket = Fd::socket(family, libc::SOCK_DGRAM, 0)?;
        from.map(|from| net::bind(socket.raw(), &from)).transpose()?;
        net::connect(socket.raw(), &peer)?;
        Ok(net::getsockname(socket.raw())?.try_into()?)
    };
    let to = peer.ip();
    look_up().map_err(|cause| Error::system(&cause, format_args!("there is no route to {to}")))
}
