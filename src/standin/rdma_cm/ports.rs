//! The port spaces, which every process on an address shares.
//!
//! A port is held across processes by a claim, which costs two descriptors on each address. So
//! only an id that may come to listen has one, and the source port of a connection does not:
//! nothing is delivered by it, and each slot draws from a range of its own first.

use super::address::Place;
use crate::host::claim::SignedClaim;
use crate::host::fork::PerProcess;
use crate::host::sync::Mutex;
use crate::host::{self, Error, Result, bail, ensure, error, interfaces};
use crate::transport::cm::Service;
use crate::wire::Slot;
use crate::wire::cm::ServiceId;
use rustc_hash::FxHashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Linux's usual `ip_local_port_range`.
const FIRST_EPHEMERAL: usize = 32768;
const EPHEMERAL_COUNT: usize = 28232;
const PER_SLOT: usize = EPHEMERAL_COUNT / Slot::COUNT;

/// How this process's ids use each service.
static USES: PerProcess<Mutex<FxHashMap<Service, Use>>> = PerProcess::new();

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

/// One way in to a bound address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Door {
    pub place: Place,
    /// The family that programs on both sides see.
    pub is_ipv6: bool,
    /// It is loopback that stands for `place`.
    pub is_private: bool,
}

impl Door {
    pub fn new(place: Place, seen_as: IpAddr) -> Self {
        let is_private = seen_as.is_loopback() && !place.address.is_loopback();
        Self { place, is_ipv6: seen_as.is_ipv6(), is_private }
    }

    /// The doors of an address that a program binds to.
    pub fn all(address: IpAddr, one_family_only: bool) -> Result<Vec<Self>> {
        if !address.is_unspecified() {
            let place = Place::exactly(address).or_else(|| Place::behind_loopback(address));
            return Ok(vec![Self::new(place.ok_or_else(|| unavailable(address))?, address)]);
        }
        let mut doors: Vec<_> = Place::all().map(|it| Self::new(it, it.address)).collect();
        for loopback in [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()] {
            let place = Place::behind_loopback(loopback).filter(|it| !it.is_like(loopback));
            doors.extend(place.map(|place| Self::new(place, loopback)));
        }
        let takes_both = address.is_ipv6() && !one_family_only;
        doors.retain(|door| takes_both || door.is_ipv6 == address.is_ipv6());
        ensure!(!doors.is_empty(), ENODEV, "no device has an address of that family");
        Ok(doors)
    }

    fn service(&self, id: ServiceId) -> Service {
        Service { address: self.place.address, id, is_ipv6: self.is_ipv6 }
    }
}

/// A port on one address or on all. Dropping it frees the port.
pub struct Binding {
    id: ServiceId,
    doors: Vec<Door>,
    claims: Mutex<Vec<SignedClaim>>,
}

impl Binding {
    /// Port 0 asks for any that is free.
    pub fn new(doors: &[Door], port_space: u16, port: u16, sharing: Sharing) -> Result<Self> {
        let take = |port| Self::take(doors, ServiceId::new(port_space, port), sharing);
        if port != 0 {
            return take(port)?.ok_or_else(|| in_use(port));
        }
        let slot = usize::from(doors[0].place.open()?.slot().number());
        let start = host::random() as usize % PER_SLOT;
        for step in 0..EPHEMERAL_COUNT {
            let offset = if step < PER_SLOT { (start + step) % PER_SLOT } else { step };
            let port = (FIRST_EPHEMERAL + (slot * PER_SLOT + offset) % EPHEMERAL_COUNT) as u16;
            let id = ServiceId::new(port_space, port);
            if !USES.get().lock().contains_key(&doors[0].service(id))
                && let Some(binding) = take(port)?
            {
                return Ok(binding);
            }
        }
        bail!(EADDRNOTAVAIL, "all {EPHEMERAL_COUNT} ephemeral ports are in use")
    }

    fn take(doors: &[Door], id: ServiceId, sharing: Sharing) -> Result<Option<Self>> {
        let mut uses = USES.get().lock();
        for door in doors {
            let service = door.service(id);
            let is_shared =
                |known: &Use| (known.sharing, sharing) == (Sharing::Reusable, Sharing::Reusable);
            if !uses.get(&service).is_none_or(is_shared)
                || door.place.open()?.is_service_claimed(&service)?
            {
                return Ok(None);
            }
        }
        for door in doors {
            uses.entry(door.service(id)).or_insert(Use { count: 0, sharing }).count += 1;
        }
        drop(uses);
        let binding = Self { id, doors: doors.to_vec(), claims: Mutex::default() };
        Ok((sharing != Sharing::Exclusive || binding.claim()?).then_some(binding))
    }

    /// Makes the port this id's alone, so that it can listen.
    pub fn monopolise(&self) -> Result<()> {
        let is_alone = self.services().all(|(_, service)| USES.get().lock()[&service].count == 1);
        if is_alone && self.claim()? { Ok(()) } else { Err(in_use(self.port())) }
    }

    fn claim(&self) -> Result<bool> {
        let mut claims = self.claims.lock();
        if claims.is_empty() {
            let all = self.services().map(|(door, it)| door.place.open()?.claim_service(&it));
            *claims = all.collect::<Result<Option<_>>>()?.unwrap_or_default();
        }
        Ok(!claims.is_empty())
    }

    pub fn port(&self) -> u16 {
        self.id.port()
    }

    pub fn services(&self) -> impl Iterator<Item = (Door, Service)> {
        self.doors.iter().map(|door| (*door, door.service(self.id)))
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        let mut uses = USES.get().lock();
        for (_, service) in self.services() {
            if let Some(known) = uses.get_mut(&service) {
                known.count -= 1;
                if known.count == 0 {
                    uses.remove(&service);
                }
            }
        }
    }
}

/// Programs try port after port, so this is no surprise.
fn in_use(port: u16) -> Error {
    error!(EADDRINUSE, "port {port} is in use").expected()
}

/// Libfabric finds devices by binding to every address of the host, so only others are a surprise.
fn unavailable(address: IpAddr) -> Error {
    let ours: Vec<_> = Place::all().map(|place| place.address).collect();
    let reason = format!("no device has {address}; they have {ours:?}");
    if interfaces::scan().is_ok_and(|all| all.iter().any(|it| !it.loopback && it.has(address))) {
        error!(ENODEV, "{reason}").expected()
    } else {
        error!(EADDRNOTAVAIL, "{reason}")
    }
}
