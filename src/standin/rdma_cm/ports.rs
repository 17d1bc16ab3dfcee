//! The port spaces, which every process on an address shares.
//!
//! A port is held across processes by a claim, which costs three descriptors on each address. So
//! only an id that may come to listen has one. The others set a mark.

use super::address::DeviceAddr;
use crate::host::claim::SignedClaim;
use crate::host::fork::PerProcess;
use crate::host::marks::Marks;
use crate::host::sync::Mutex;
use crate::host::{self, Error, Result, bail, ensure, error, interfaces};
use crate::transport::cm::Service;
use crate::wire::cm::ServiceId;
use rustc_hash::FxHashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Linux's usual `ip_local_port_range`.
const FIRST_EPHEMERAL: usize = 32768;
const EPHEMERAL_COUNT: usize = 28232;
/// After so many random ports that were taken, all are tried in turn.
const RANDOM_TRIES: usize = 64;

static PORTS: PerProcess<Mutex<Ports>> = PerProcess::new();

#[derive(Default)]
struct Ports {
    /// How this process's ids use each service.
    uses: FxHashMap<Service, Use>,
    /// Open while there are any.
    marks: Option<Marks>,
    /// Counts from `FIRST_EPHEMERAL`. The kernel merges the marks of consecutive ports.
    last_ephemeral: Option<usize>,
}

struct Use {
    count: usize,
    sharing: Sharing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    Exclusive,
    /// RDMA_OPTION_ID_REUSEADDR: shared with its like until one of them listens.
    Reusable,
    /// The source port of a connection.
    Source,
}

/// A service's mark for ids that are `Reusable`, or for the others.
fn mark(service: &Service, is_reusable: bool) -> i64 {
    let space = format!("{}/{}/{:x}", service.address, service.is_ipv6, service.id.0 >> 16);
    let space = i64::from(crc32fast::hash(space.as_bytes())) << 1 | i64::from(is_reusable);
    space << 16 | i64::from(service.id.port())
}

impl Ports {
    fn next_ephemeral(&mut self, is_random: bool) -> u16 {
        let next = self
            .last_ephemeral
            .filter(|_| !is_random)
            .map_or(host::random() as usize, |last| last + 1);
        (FIRST_EPHEMERAL + *self.last_ephemeral.insert(next % EPHEMERAL_COUNT)) as u16
    }

    /// Returns whether it has set a mark. An exclusive use shows by its claim, which has one
    /// winner.
    fn add(&mut self, service: Service, sharing: Sharing) -> bool {
        self.uses.entry(service).or_insert(Use { count: 0, sharing }).count += 1;
        self.marks = self.marks.take().or_else(|| Marks::open().ok());
        let mark = mark(&service, sharing == Sharing::Reusable);
        sharing != Sharing::Exclusive
            && self.marks.as_ref().is_some_and(|marks| marks.set(mark).is_ok())
    }

    fn remove(&mut self, service: &Service) {
        let Some(known) = self.uses.get_mut(service) else { return };
        known.count -= 1;
        if known.count == 0 {
            self.marks
                .as_ref()
                .inspect(|marks| marks.clear(mark(service, known.sharing == Sharing::Reusable)));
            self.uses.remove(service);
            self.marks.take_if(|_| self.uses.is_empty());
        }
    }

    /// With `shares`, the reusable ids of other processes do not count.
    fn is_used_elsewhere(&self, service: &Service, shares: bool) -> bool {
        let is_marked = |is_reusable| {
            self.marks
                .as_ref()
                .is_some_and(|marks| marks.is_set_by_another(mark(service, is_reusable)))
        };
        is_marked(false) || !shares && is_marked(true)
    }
}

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
    pub fn all(address: IpAddr, one_family_only: bool) -> Result<Vec<Self>> {
        if !address.is_unspecified() {
            let device_addr =
                DeviceAddr::exactly(address).or_else(|| DeviceAddr::behind_loopback(address));
            return Ok(vec![Self::new(device_addr.ok_or_else(|| unavailable(address))?, address)]);
        }
        let mut addrs: Vec<_> = DeviceAddr::all().map(|it| Self::new(it, it.address)).collect();
        for loopback in [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()] {
            let device_addr =
                DeviceAddr::behind_loopback(loopback).filter(|it| !it.is_like(loopback));
            addrs.extend(device_addr.map(|device_addr| Self::new(device_addr, loopback)));
        }
        let takes_both = address.is_ipv6() && !one_family_only;
        addrs.retain(|addr| takes_both || addr.is_ipv6 == address.is_ipv6());
        ensure!(!addrs.is_empty(), ENODEV, "no device has an address of that family");
        Ok(addrs)
    }

    fn service(&self, id: ServiceId) -> Service {
        Service { address: self.device_addr.address, id, is_ipv6: self.is_ipv6 }
    }
}

/// A port on one address or on all. Dropping it frees the port.
pub struct Binding {
    id: ServiceId,
    addrs: Vec<BindAddr>,
    claims: Mutex<Vec<SignedClaim>>,
}

impl Binding {
    /// Port 0 asks for any that is free.
    pub fn new(addrs: &[BindAddr], port_space: u16, port: u16, sharing: Sharing) -> Result<Self> {
        let take =
            |port, shares| Self::take(addrs, ServiceId::new(port_space, port), sharing, shares);
        if port != 0 {
            return take(port, sharing == Sharing::Reusable)?.ok_or_else(|| in_use(port));
        }
        for attempt in 0..RANDOM_TRIES + EPHEMERAL_COUNT {
            let port = PORTS.get().lock().next_ephemeral((1..RANDOM_TRIES).contains(&attempt));
            if let Some(binding) = take(port, false)? {
                return Ok(binding);
            }
        }
        bail!(EADDRNOTAVAIL, "all {EPHEMERAL_COUNT} ephemeral ports are in use")
    }

    /// With `shares`, reusable ids may have the port already.
    fn take(
        addrs: &[BindAddr],
        id: ServiceId,
        sharing: Sharing,
        shares: bool,
    ) -> Result<Option<Self>> {
        let mut ports = PORTS.get().lock();
        let is_shared = |known: &Use| shares && known.sharing == Sharing::Reusable;
        if !addrs.iter().all(|addr| ports.uses.get(&addr.service(id)).is_none_or(is_shared)) {
            return Ok(None);
        }
        // Each process shows its own use before it looks for others'.
        let unmarked = addrs.iter().filter(|addr| !ports.add(addr.service(id), sharing)).count();
        drop(ports);
        let binding = Self { id, addrs: addrs.to_vec(), claims: Mutex::default() };
        let needs_claim = unmarked > 0 && !shares;
        let is_free = if needs_claim { binding.claim()? } else { !binding.is_claimed()? };
        Ok((is_free && !binding.is_used_elsewhere(shares)).then_some(binding))
    }

    /// Makes the port this id's alone, so that it can listen.
    pub fn monopolise(&self) -> Result<()> {
        let is_alone =
            self.services().all(|(_, service)| PORTS.get().lock().uses[&service].count == 1);
        let had_claim = !self.claims.lock().is_empty();
        if is_alone && (had_claim || self.claim()? && !self.is_used_elsewhere(false)) {
            return Ok(());
        }
        if !had_claim {
            self.claims.lock().clear();
        }
        Err(in_use(self.port()))
    }

    fn is_used_elsewhere(&self, shares: bool) -> bool {
        self.services().any(|(_, service)| PORTS.get().lock().is_used_elsewhere(&service, shares))
    }

    fn is_claimed(&self) -> Result<bool> {
        self.services().try_fold(false, |found, (addr, service)| {
            Ok(found || addr.device_addr.open()?.is_service_claimed(&service)?)
        })
    }

    fn claim(&self) -> Result<bool> {
        let mut claims = self.claims.lock();
        if claims.is_empty() {
            let all = self.services().map(|(addr, it)| addr.device_addr.open()?.claim_service(&it));
            *claims = all.collect::<Result<Option<_>>>()?.unwrap_or_default();
        }
        Ok(!claims.is_empty())
    }

    pub fn port(&self) -> u16 {
        self.id.port()
    }

    pub fn services(&self) -> impl Iterator<Item = (BindAddr, Service)> {
        self.addrs.iter().map(|addr| (*addr, addr.service(self.id)))
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        let mut ports = PORTS.get().lock();
        self.services().for_each(|(_, service)| ports.remove(&service));
    }
}

/// Programs try port after port, so this is no surprise.
fn in_use(port: u16) -> Error {
    error!(EADDRINUSE, "port {port} is in use").expected()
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
