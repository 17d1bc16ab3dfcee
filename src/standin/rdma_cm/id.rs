//! An `rdma_cm_id`: its way from an address to a listener or a connection.

use super::address::{DeviceAddr, wildcard};
use super::bind_addr::BindAddr;
use super::channel::Mailbox;
use super::event::{self, Pending};
use super::ports::{Binding, Sharing};
use crate::host::clock::Time;
use crate::host::{Result, ensure, error, log};
use crate::transport::cm::{CmRoute, Event, EventHandler, Listener, Manager, Offer, Service};
use crate::verbs::QpType;
use crate::wire::cm::{CommId, IpHeader, ServiceId};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    Connecting(CommId),
}

/// What `rdma_set_option` sets.
#[derive(Clone, Copy, Default)]
pub struct Options {
    pub traffic_class: u8,
    pub reuse_address: bool,
    pub one_family_only: Option<bool>,
    pub ack_timeout: Option<u8>,
}

impl Options {
    /// The default is the system's for IPV6_V6ONLY.
    fn is_for_one_family(&self) -> bool {
        let default = || std::fs::read("/proc/sys/net/ipv6/bindv6only");
        self.one_family_only.unwrap_or_else(|| default().is_ok_and(|text| text.starts_with(b"1")))
    }
}

/// Dropping it ends whatever it has under way.
pub struct Id {
    pub mailbox: Arc<Mailbox>,
    /// The program's name for it; zero in a request that is not yet accepted.
    pub uid: u64,
    pub port_space: u16,
    pub kind: QpType,
    pub options: Options,
    pub stage: Stage,
    pub events_reported: u32,
    /// The two addresses as the program sees them.
    pub local: Option<SocketAddr>,
    pub remote: Option<SocketAddr>,
    /// Absent while it is bound to an address that no device has, such as a wildcard.
    pub device_addr: Option<DeviceAddr>,
    /// From when the address is resolved.
    pub route: Option<CmRoute>,
    /// The one that it has offered to its peer.
    pub qp_number: Option<u32>,
    /// An unanswered request shares its listener's, so that copies of it still come here.
    binding: Option<Arc<Binding>>,
}

impl Id {
    pub fn new(mailbox: Arc<Mailbox>, uid: u64, port_space: u16, kind: QpType) -> Self {
        Self {
            mailbox,
            uid,
            port_space,
            kind,
            options: Options::default(),
            stage: Stage::Idle,
            events_reported: 0,
            local: None,
            remote: None,
            device_addr: None,
            route: None,
            qp_number: None,
            binding: None,
        }
    }

    /// The id of a request that this listener has received.
    pub fn offspring(
        &self,
        mailbox: Arc<Mailbox>,
        id: CommId,
        header: IpHeader,
        route: CmRoute,
    ) -> Self {
        let port = self.local.map_or(0, |local| local.port());
        let mut child = Self::new(mailbox, 0, self.port_space, self.kind);
        (child.stage, child.binding) = (Stage::Connecting(id), self.binding.clone());
        (child.device_addr, child.route) = (self.receiver(&route, id), Some(route));
        child.local = Some(child.scoped(SocketAddr::new(header.dst, port)));
        child.remote = Some(child.scoped(header.src));
        child
    }

    /// Where this listener has received a request.
    fn receiver(&self, route: &CmRoute, request: CommId) -> Option<DeviceAddr> {
        self.binding.as_ref()?.receiver(route.src, request)
    }

    /// A link-local address is of no use without its interface.
    fn scoped(&self, mut address: SocketAddr) -> SocketAddr {
        if let (SocketAddr::V6(v6), Some(device_addr)) = (&mut address, self.device_addr)
            && v6.ip().is_unicast_link_local()
        {
            v6.set_scope_id(device_addr.info().index().get());
        }
        address
    }

    fn expect(&self, stage: Stage) -> Result<()> {
        ensure!(self.stage == stage, EINVAL, "the id is {:?} and must be {stage:?}", self.stage);
        Ok(())
    }

    pub fn device_addr(&self) -> Result<DeviceAddr> {
        self.device_addr.ok_or_else(|| error!(EINVAL, "the id is not bound to a device"))
    }

    /// The device that it is bound to, or all those that it listens on.
    pub fn devices(&self) -> impl Iterator<Item = DeviceAddr> {
        let binding = self.binding.iter().filter(|_| self.stage == Stage::Listening);
        let listening = binding.flat_map(|it| it.services()).map(|(addr, _)| addr.device_addr);
        self.device_addr.into_iter().chain(listening)
    }

    pub fn bind(&mut self, mut address: SocketAddr) -> Result<()> {
        self.expect(Stage::Idle)?;
        let sharing = match address.port() {
            _ if self.options.reuse_address => Sharing::Reusable,
            0 => Sharing::Ephemeral,
            _ => Sharing::Exclusive,
        };
        if !DeviceAddr::exactly(address).is_some_and(|it| it.is_current()) {
            DeviceAddr::refresh();
        }
        let addrs = BindAddr::all(address, || self.options.is_for_one_family())?;
        let (is_wildcard, port) = (is_wildcard(address), (self.port_space, address.port()));
        let binding = Binding::new(&addrs, is_wildcard, port, sharing)?;
        address.set_port(binding.port());
        // As in Linux, loopback names no device. Libfabric would otherwise tell peers to use it.
        self.device_addr = DeviceAddr::exactly(address);
        (self.stage, self.local, self.binding) =
            (Stage::Bound, Some(address), Some(Arc::new(binding)));
        Ok(())
    }

    pub fn listen(&mut self) -> Result<()> {
        match self.stage {
            Stage::Idle => self.bind((Ipv4Addr::UNSPECIFIED, 0).into())?,
            // As with a socket, listening again only changes the backlog.
            Stage::Listening => return Ok(()),
            _ => self.expect(Stage::Bound)?,
        }
        let binding = self.binding.clone().expect("a bound id has a port");
        binding.monopolise()?;
        let outcomes = binding.services().into_iter().map(|(addr, it)| self.listen_on(addr, it));
        // One address is enough: another program may have the sockets on the others.
        outcomes.reduce(Result::or).transpose()?;
        self.stage = Stage::Listening;
        if self.local.is_some_and(is_wildcard) {
            DeviceAddr::refresh();
            self.cover_new_addresses();
        }
        Ok(())
    }

    fn listen_on(&self, addr: BindAddr, service: Service) -> Result<()> {
        let device = addr.device_addr.open()?;
        device.prepare_cm(service.address, None)?;
        let listener =
            Listener { owner: self.owner(), kind: self.kind, is_private: addr.is_private };
        device.manage(|manager, _| manager.listen(service, listener));
        if self.local.is_some_and(is_wildcard) {
            device.watch_host(super::cover_new_addresses);
        }
        Ok(())
    }

    /// Has a listener on a wildcard hear at the addresses that have come since it was bound.
    pub fn cover_new_addresses(&self) {
        let wildcard = self.local.filter(|&local| is_wildcard(local));
        let (Stage::Listening, Some(local), Some(binding)) = (self.stage, wildcard, &self.binding)
        else {
            return;
        };
        let (before, wanted) =
            (binding.services(), BindAddr::all(local, || self.options.is_for_one_family()));
        let is_new = |addr: &BindAddr| before.iter().all(|(known, _)| known != addr);
        for addr in wanted.into_iter().flatten().filter(is_new) {
            let cover = || -> Result<()> {
                let port = binding.port();
                ensure!(binding.take(&[addr], false)?, EADDRINUSE, "port {port} is in use");
                binding.monopolise()?;
                binding.services().pop().map_or(Ok(()), |(addr, it)| self.listen_on(addr, it))
            };
            if let Err(error) = cover() {
                log::warning!("cannot listen on {} too: {error}", addr.device_addr.address);
            }
        }
    }

    /// As in Linux, the call fails if there is no route, and an event says if it is over no device.
    /// The id stays as it is bound.
    pub fn resolve_address(&mut self, src: Option<SocketAddr>, dst: SocketAddr) -> Result<()> {
        if self.stage == Stage::Idle {
            if let Some(src) = src.filter(|src| src.port() != 0 || !src.ip().is_unspecified()) {
                self.bind(src)?;
            }
        } else {
            self.expect(Stage::Bound)?;
        }
        let is_mixed = self.local.is_some_and(|local| local.is_ipv4() != dst.is_ipv4());
        ensure!(!is_mixed, EINVAL, "the id is bound to another address family than {dst} has");
        let wanted = dst.ip().to_canonical();
        let this_host = if wanted.is_unspecified() {
            DeviceAddr::first(wanted)
        } else {
            DeviceAddr::behind_loopback(wanted)
        };
        let is_routed = this_host.is_none() && !wanted.is_multicast();
        if let Some(bound) = self.device_addr.filter(|bound| is_routed && bound.is_like(wanted)) {
            bound.check_route(dst)?;
        }
        let source = match self.device_addr.or(this_host) {
            Some(device_addr) => Ok(device_addr),
            None => DeviceAddr::toward(dst)?,
        };
        let event = match source.and_then(|it| self.set_route(it, dst, this_host.is_some())) {
            Ok(()) => Pending::plain(event::ADDR_RESOLVED, 0),
            Err(error) => {
                log::refusal("rdma_resolve_addr", &error);
                Pending::plain(event::ADDR_ERROR, -error.errno())
            }
        };
        self.mailbox.post(event);
        Ok(())
    }

    /// With `is_this_host`, `dst` is a wildcard or a loopback address that stands for the device.
    fn set_route(
        &mut self,
        device_addr: DeviceAddr,
        dst: SocketAddr,
        is_this_host: bool,
    ) -> Result<()> {
        let wanted = dst.ip().to_canonical();
        let peer = if is_this_host { device_addr.address } else { wanted };
        let src = device_addr.address;
        ensure!(
            device_addr.is_like(peer) || peer.is_multicast(),
            ENETUNREACH,
            "{src} cannot reach {peer}"
        );

        let mut local = self.local.unwrap_or((wildcard(dst.ip()), 0).into());
        if self.device_addr.is_none() {
            local.set_ip(match (src, dst) {
                _ if is_this_host || !device_addr.is_like(wanted) => dst.ip(),
                (IpAddr::V4(v4), SocketAddr::V6(_)) => v4.to_ipv6_mapped().into(),
                _ => src,
            });
        }
        if self.binding.is_none() {
            let addr = BindAddr::new(device_addr, local.ip().to_canonical());
            let binding = Binding::new(&[addr], false, (self.port_space, 0), Sharing::Ephemeral)?;
            local.set_port(binding.port());
            self.binding = Some(Arc::new(binding));
        }
        (self.device_addr, self.route) = (Some(device_addr), Some(device_addr.route_to(peer)));
        (self.local, self.remote) = (Some(self.scoped(local)), Some(dst));
        self.stage = Stage::AddressResolved;
        Ok(())
    }

    pub fn resolve_route(&mut self) -> Result<()> {
        self.expect(Stage::AddressResolved)?;
        if let (Some(route), Some(local), Some(remote)) = (&mut self.route, self.local, self.remote)
        {
            // Linux's choice, which spreads connections over the paths of a network.
            route.flow_label = (u32::from(local.port()) * 31 + u32::from(remote.port())) & 0xf_ffff;
            route.traffic_class = self.options.traffic_class;
        }
        self.stage = Stage::RouteResolved;
        self.mailbox.post(Pending::plain(event::ROUTE_RESOLVED, 0));
        Ok(())
    }

    pub fn connect(&mut self, offer: &Offer) -> Result<()> {
        self.expect(Stage::RouteResolved)?;
        let (Some(mut route), Some(local), Some(remote)) = (self.route, self.local, self.remote)
        else {
            unreachable!("a resolved id has a route and both addresses");
        };
        ensure!(!route.dst.is_multicast(), EINVAL, "{} is a multicast group", route.dst);
        route.ack_timeout = self.options.ack_timeout.unwrap_or(route.ack_timeout);
        let src = SocketAddr::new(local.ip().to_canonical(), local.port());
        let header = IpHeader { src, dst: remote.ip().to_canonical() };
        let service = (ServiceId::new(self.port_space, remote.port()), header);

        let (device, owner) = (self.device_addr()?.open()?, self.owner());
        device.prepare_cm(route.src, Some(route.dst))?;
        let id =
            device.manage(|manager, now| manager.connect(route, service, offer, owner, now))?;
        (self.stage, self.qp_number) = (Stage::Connecting(id), Some(offer.qpn.get()));
        Ok(())
    }

    pub fn accept(&mut self, uid: u64, offer: &Offer) -> Result<()> {
        let owner = self.owner();
        self.with_connection(|manager, id, now| manager.accept(id, offer, owner, now))?;
        (self.uid, self.binding, self.qp_number) = (uid, None, Some(offer.qpn.get()));
        Ok(())
    }

    pub fn reject(&mut self, reason: u16, private_data: &[u8]) -> Result<()> {
        self.with_connection(|manager, id, now| manager.reject(id, reason, private_data, now))?;
        self.binding = None;
        Ok(())
    }

    pub fn with_connection<T>(
        &self,
        action: impl FnOnce(&mut Manager, CommId, Time) -> Result<T>,
    ) -> Result<T> {
        let Stage::Connecting(id) = self.stage else {
            // Programs disconnect on their way out, whether they have connected or not.
            return Err(error!(EINVAL, "the id has no connection").expected());
        };
        self.device_addr()?.open()?.manage(|manager, now| action(manager, id, now))
    }

    fn owner(&self) -> EventHandler {
        let mailbox = self.mailbox.clone();
        Arc::new(move |event| mailbox.post(Pending::Connection(event)))
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        match (self.stage, &self.binding) {
            (Stage::Connecting(id), _) => release(self.device_addr, id),
            (Stage::Listening, Some(binding)) => {
                for (addr, service) in binding.services() {
                    if let Ok(device) = addr.device_addr.open() {
                        device.manage(|manager, _| manager.stop_listening(&service));
                    }
                }
            }
            _ => {}
        }
        for unread in self.mailbox.withdraw(|_| true) {
            if let Pending::Connection(Event::Request { id, route, .. }) = unread {
                release(self.receiver(&route, id), id);
            }
        }
    }
}

fn release(device_addr: Option<DeviceAddr>, id: CommId) {
    if let Some(Ok(device)) = device_addr.map(|device_addr| device_addr.open()) {
        device.manage(|manager, now| manager.release(id, now));
    }
}

fn is_wildcard(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_unspecified()
}
