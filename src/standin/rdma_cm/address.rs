//! Which device, and which of its addresses, a program's socket address means.

use crate::engine::Device;
use crate::host::fork::PerProcess;
use crate::host::interfaces::{self, DeviceInfo};
use crate::host::sync::Mutex;
use crate::host::{Error, Result, error};
use rustc_hash::FxHashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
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
            return Ok(device.clone());
        }
        let device = Device::open(self.device)?;
        open.insert(self.device, device.clone());
        Ok(device)
    }

    pub fn gid_index(&self) -> u8 {
        self.info().gid_index(self.address).unwrap_or(0) as u8
    }

    /// `enum ibv_mtu`
    pub fn mtu(&self) -> u8 {
        (self.info().active_mtu() / 128).ilog2() as u8
    }

    pub fn all() -> impl Iterator<Item = Self> {
        interfaces::devices().iter().enumerate().flat_map(|(device, info)| {
            info.interface.addresses.iter().map(move |&address| Self { device, address })
        })
    }

    pub fn exactly(address: IpAddr) -> Option<Self> {
        Self::all().find(|device_addr| device_addr.address == address)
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

    /// Where packets to `peer` leave from, by the kernel's routes.
    pub fn toward(peer: SocketAddr) -> Result<Self> {
        let address = peer.ip().to_canonical();
        if let Some(device_addr) = Self::exactly(address) {
            return Ok(device_addr);
        }
        let source = route_source(peer);
        let routed = source.as_ref().ok().and_then(|&source| Self::on_interface_of(source));
        // A group can be joined on any device, and a small namespace has no route to one.
        let any = || Self::first(address).filter(|_| address.is_multicast());
        routed.or_else(any).ok_or_else(|| match source {
            Ok(source) => error!(ENODEV, "the route to {address} is from {source}, on no device"),
            Err(cause) => Error::system(&cause, format_args!("there is no route to {address}")),
        })
    }

    /// A device can be narrowed to another address of the interface than the route prefers.
    fn on_interface_of(source: IpAddr) -> Option<Self> {
        let find = |has: &dyn Fn(&DeviceInfo) -> bool| {
            Self::all().find(|device_addr| device_addr.is_like(source) && has(device_addr.info()))
        };
        Self::exactly(source).or_else(|| find(&|info| info.interface.has(source))).or_else(|| {
            let interface = interfaces::scan().ok()?.into_iter().find(|it| it.has(source))?;
            find(&|info| info.interface.name == interface.name)
        })
    }
}

pub fn wildcard(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// Connecting a UDP socket looks the route up and sends nothing.
fn route_source(mut peer: SocketAddr) -> std::io::Result<IpAddr> {
    peer.set_ip(peer.ip().to_canonical());
    peer.set_port(peer.port().max(1));
    let socket = UdpSocket::bind((wildcard(peer.ip()), 0))?;
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}
