//! The port spaces, which every process on an address shares.
//!
//! A port is held across processes by a claim, which costs three descriptors on each address. So
//! only an id that listens or has named its port has one. The others set a mark.

use super::address::DeviceAddr;
use super::bind_addr::BindAddr;
use crate::host::claim::SignedClaim;
use crate::host::fork::PerProcess;
use crate::host::marks::Marks;
use crate::host::sync::Mutex;
use crate::host::{self, Error, Result, bail, error};
use crate::transport::cm::Service;
use crate::wire::cm::{CommId, ServiceId};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::net::IpAddr;

/// Linux's usual `ip_local_port_range`.
const FIRST_EPHEMERAL: usize = 32768;
const EPHEMERAL_COUNT: usize = 28232;
/// After so many random ports that were taken, all are tried in turn.
const RANDOM_TRIES: usize = 64;
/// An ephemeral port is used again once so many others have been freed after it.
const REUSE_DELAY: usize = 256;

static PORTS: PerProcess<Mutex<Ports>> = PerProcess::new();

/// A service, and the interface if its address needs one.
type Key = (Service, Option<u32>);

#[derive(Default)]
struct Ports {
    /// How this process's ids use each service.
    uses: FxHashMap<Key, Use>,
    /// Open while there are any.
    marks: Option<Marks>,
    /// For each address and port space, by the key of its port 0.
    ephemeral: FxHashMap<Key, Ephemeral>,
}

/// Chooses ports so as to leave few gaps. The kernel merges the marks of consecutive ports, and
/// searches the rest one by one.
#[derive(Default)]
struct Ephemeral {
    /// Counts from `FIRST_EPHEMERAL`.
    last: Option<usize>,
    freed: VecDeque<u16>,
}

impl Ephemeral {
    fn next(&mut self, is_random: bool) -> u16 {
        if self.freed.len() > REUSE_DELAY
            && let Some(port) = self.freed.pop_front()
        {
            return port;
        }
        let next = self.last.filter(|_| !is_random).map_or(host::random() as usize, |it| it + 1);
        (FIRST_EPHEMERAL + *self.last.insert(next % EPHEMERAL_COUNT)) as u16
    }
}

struct Use {
    count: usize,
    sharing: Sharing,
    is_wildcard: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    Exclusive,
    /// RDMA_OPTION_ID_REUSEADDR: shared with its like until one of them listens.
    Reusable,
    /// Exclusive, on a port of our choice. Most such ids never listen.
    Ephemeral,
}

/// What a mark says of the ids that use a service.
#[derive(Clone, Copy)]
enum Mark {
    Unshared,
    Reusable,
    /// Decides only which error the next id gets.
    Wildcard,
}

impl Mark {
    fn of(sharing: Sharing) -> Self {
        if sharing == Sharing::Reusable { Self::Reusable } else { Self::Unshared }
    }

    fn number(self, (service, scope): &Key) -> i64 {
        let Service { address, is_ipv6, id } = service;
        let space = format!("{address}/{scope:?}/{is_ipv6}/{:x}", id.0 >> 16);
        let space = i64::from(crc32fast::hash(space.as_bytes())) << 2 | self as i64;
        space << 16 | i64::from(id.port())
    }
}

impl Ports {
    /// Returns whether it has set a mark. An exclusive use shows by its claim, which has one
    /// winner.
    fn add(&mut self, key: Key, sharing: Sharing) -> bool {
        self.uses.entry(key).or_insert(Use { count: 0, sharing, is_wildcard: false }).count += 1;
        self.marks = self.marks.take().or_else(|| Marks::open().ok());
        sharing != Sharing::Exclusive && self.set(Mark::of(sharing), &key)
    }

    fn note_wildcard(&mut self, key: Key) {
        self.uses.entry(key).and_modify(|known| known.is_wildcard = true);
        self.set(Mark::Wildcard, &key);
    }

    fn remove(&mut self, key: &Key) {
        let Some(known) = self.uses.get_mut(key) else { return };
        known.count -= 1;
        if known.count == 0 {
            if let Some(marks) = &self.marks {
                marks.clear(Mark::of(known.sharing).number(key));
                if known.is_wildcard {
                    marks.clear(Mark::Wildcard.number(key));
                }
            }
            self.uses.remove(key);
            self.marks.take_if(|_| self.uses.is_empty());
        }
    }

    fn set(&self, mark: Mark, key: &Key) -> bool {
        self.marks.as_ref().is_some_and(|marks| marks.set(mark.number(key)).is_ok())
    }

    /// With `shares`, the reusable ids of other processes do not count.
    fn is_used_elsewhere(&self, key: &Key, shares: bool) -> bool {
        let is_marked = |mark: Mark| {
            self.marks.as_ref().is_some_and(|marks| marks.is_set_by_another(mark.number(key)))
        };
        is_marked(Mark::Unshared) || !shares && is_marked(Mark::Reusable)
    }

    fn has_wildcard(&self, key: &Key) -> bool {
        self.uses.get(key).is_some_and(|known| known.is_wildcard)
            || Marks::open().is_ok_and(|marks| marks.is_set_by_another(Mark::Wildcard.number(key)))
    }
}

/// A port on one address or on all. Dropping it frees the port.
pub struct Binding {
    id: ServiceId,
    sharing: Sharing,
    is_wildcard: bool,
    /// A wildcard gains more as the devices do.
    holds: Mutex<Vec<Hold>>,
    /// Which of [`Ports::ephemeral`] gets the port back.
    chosen_by: Option<Key>,
}

/// A binding's use of its port on one address.
struct Hold {
    addr: BindAddr,
    key: Key,
    claim: Option<SignedClaim>,
}

impl Binding {
    /// Port 0 asks for any that is free. There is at least one address.
    pub fn new(
        addrs: &[BindAddr],
        is_wildcard: bool,
        (port_space, port): (u16, u16),
        sharing: Sharing,
    ) -> Result<Self> {
        let on = |port| {
            let id = ServiceId::new(port_space, port);
            Self { id, sharing, is_wildcard, holds: Mutex::default(), chosen_by: None }
        };
        if port != 0 {
            let binding = on(port);
            let is_taken = binding.take(addrs, sharing == Sharing::Reusable)?;
            return if is_taken { Ok(binding) } else { Err(binding.in_use(addrs)) };
        }
        let space = key(&addrs[0], ServiceId::new(port_space, 0));
        // The ports that were freed come first, and may all have been taken since.
        for attempt in 0..RANDOM_TRIES + 2 * EPHEMERAL_COUNT {
            let is_random = (1..RANDOM_TRIES).contains(&attempt);
            let port = PORTS.get().lock().ephemeral.entry(space).or_default().next(is_random);
            let mut binding = on(port);
            if binding.take(addrs, false)? {
                binding.chosen_by = Some(space);
                return Ok(binding);
            }
        }
        bail!(EADDRNOTAVAIL, "all {EPHEMERAL_COUNT} ephemeral ports are in use")
    }

    /// Takes the port on all of `addrs` or on none. With `shares`, reusable ids may have it already.
    pub fn take(&self, addrs: &[BindAddr], shares: bool) -> Result<bool> {
        let take = |&addr| Hold::take(addr, self.id, self.sharing, shares);
        let Some(holds) = addrs.iter().map(take).collect::<Result<Option<Vec<_>>>>()? else {
            return Ok(false);
        };
        if self.is_wildcard {
            holds.iter().for_each(|hold| PORTS.get().lock().note_wildcard(hold.key));
        }
        self.holds.lock().extend(holds);
        Ok(true)
    }

    /// Makes the port this id's alone, so that it can listen.
    pub fn monopolise(&self) -> Result<()> {
        let mut holds = self.holds.lock();
        let claims: Option<Vec<_>> = holds.iter().map(Hold::claim_alone).collect::<Result<_>>()?;
        let Some(claims) = claims else {
            return Err(self.in_use(&holds.iter().map(|hold| hold.addr).collect::<Vec<_>>()));
        };
        for (hold, claim) in holds.iter_mut().zip(claims) {
            hold.claim = hold.claim.take().or(claim);
        }
        Ok(())
    }

    /// As in Linux's `cma_check_port`, the error says whether either id has a wildcard. Programs try
    /// port after port, so it is no surprise.
    fn in_use(&self, addrs: &[BindAddr]) -> Error {
        let (port, ports) = (self.port(), PORTS.get().lock());
        if self.is_wildcard || addrs.iter().any(|addr| ports.has_wildcard(&key(addr, self.id))) {
            error!(EADDRNOTAVAIL, "port {port} is in use, and one of the two has a wildcard")
        } else {
            error!(EADDRINUSE, "port {port} is in use")
        }
        .expected()
    }

    pub fn port(&self) -> u16 {
        self.id.port()
    }

    pub fn services(&self) -> Vec<(BindAddr, Service)> {
        self.holds.lock().iter().map(|hold| (hold.addr, hold.key.0)).collect()
    }

    /// Where a request has come in. Devices that share an address have different slots.
    pub fn receiver(&self, address: IpAddr, request: CommId) -> Option<DeviceAddr> {
        let has_it = |it: &DeviceAddr| {
            it.address == address && it.open().is_ok_and(|it| Some(it.slot()) == request.slot())
        };
        self.holds.lock().iter().map(|hold| hold.addr.device_addr).find(has_it)
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        if let Some(space) = self.chosen_by {
            PORTS.get().lock().ephemeral.entry(space).or_default().freed.push_back(self.port());
        }
    }
}

fn key(addr: &BindAddr, id: ServiceId) -> Key {
    let (address, is_ipv6) = (addr.device_addr.address, addr.is_ipv6);
    (Service { address, id, is_ipv6 }, addr.device_addr.scope())
}

impl Hold {
    fn take(addr: BindAddr, id: ServiceId, sharing: Sharing, shares: bool) -> Result<Option<Self>> {
        let (key, mut ports) = (key(&addr, id), PORTS.get().lock());
        if !ports.uses.get(&key).is_none_or(|known| shares && known.sharing == Sharing::Reusable) {
            return Ok(None);
        }
        // Each process shows its own use before it looks for others'.
        let is_marked = ports.add(key, sharing);
        drop(ports);
        let (mut hold, (service, scope)) = (Self { addr, key, claim: None }, key);
        let device = addr.device_addr.open()?;
        let is_free = if is_marked || shares {
            !device.is_service_claimed(&service, scope)?
        } else {
            hold.claim = device.claim_service(&service, scope)?;
            hold.claim.is_some()
        };
        let is_free = is_free && !PORTS.get().lock().is_used_elsewhere(&key, shares);
        Ok(is_free.then_some(hold))
    }

    /// `None` if another id uses the port too. Otherwise gives a claim, unless it has one already.
    fn claim_alone(&self) -> Result<Option<Option<SignedClaim>>> {
        let Use { count, sharing, .. } = PORTS.get().lock().uses[&self.key];
        if count > 1 {
            return Ok(None);
        }
        if self.claim.is_some() {
            return Ok(Some(None));
        }
        let claim = self.addr.device_addr.open()?.claim_service(&self.key.0, self.key.1)?;
        // Any other id has had the port alone, so a mark on it is of a process that is only trying it.
        let is_shared =
            sharing == Sharing::Reusable && PORTS.get().lock().is_used_elsewhere(&self.key, false);
        Ok(claim.filter(|_| !is_shared).map(Some))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        PORTS.get().lock().remove(&self.key);
    }
}
