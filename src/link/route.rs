//! Which link leads to a process, remembered for each that we send to.

use super::neighbour::{Neighbour, is_absent};
use super::pacer::Pacer;
use super::{Links, Port};
use crate::host::log::{debug, warning};
use crate::host::sync::{Mutex, RwLock, SpinLock};
use crate::transport::Path;
use crate::wire::Slot;
use crate::wire::ip::Protocol;
use crate::wire::roce::Psn;
use rustc_hash::FxHashMap;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Weak};

/// Beyond this many, the routes that no sender has cached are forgotten.
const MAX_ROUTES: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    protocol: Protocol,
    src: IpAddr,
    dst: IpAddr,
    slot: Option<Slot>,
}

impl Key {
    fn of(&Path { envelope, slot }: &Path) -> Self {
        Self { protocol: envelope.protocol, src: envelope.src, dst: envelope.dst, slot }
    }
}

pub(super) enum Via {
    Shm(Arc<Neighbour>),
    /// `is_local`: the peer is on this host.
    Socket {
        port: Arc<Port>,
        is_local: bool,
        pacer: SpinLock<Pacer>,
    },
}

pub(super) struct Route {
    key: Key,
    pub via: Via,
}

impl Route {
    #[inline]
    pub fn serves(&self, Path { envelope, slot }: &Path) -> bool {
        let Key { protocol, src, dst, slot: ours } = &self.key;
        (protocol, ours) == (&envelope.protocol, slot)
            && (src, dst) == (&envelope.src, &envelope.dst)
            && !matches!(&self.via, Via::Shm(neighbour) if neighbour.is_gone())
    }
}

/// The routes that one sender has used, so that it comes to the shared table once for each.
#[derive(Default)]
pub struct RouteCache {
    pub(super) last: Option<Arc<Route>>,
    /// These keep no ring of a peer that is gone.
    earlier: FxHashMap<Key, Weak<Route>>,
}

impl RouteCache {
    #[inline]
    pub fn is_shared_memory(&self) -> bool {
        self.last.as_ref().is_some_and(|route| matches!(route.via, Via::Shm(_)))
    }

    pub(super) fn switch(&mut self, links: &Links, path: &Path) {
        if self.earlier.len() == MAX_ROUTES {
            self.earlier.clear();
        }
        self.earlier.extend(self.last.take().map(|last| (last.key, Arc::downgrade(&last))));
        let known = self.earlier.get(&Key::of(path)).and_then(Weak::upgrade);
        self.last = known.filter(|route| route.serves(path)).or_else(|| links.route(path));
    }
}

#[derive(Default)]
pub(super) struct Routes {
    table: RwLock<FxHashMap<Key, Arc<Route>>>,
    neighbours: Mutex<FxHashMap<(IpAddr, IpAddr, Slot), Arc<Neighbour>>>,
}

/// How much may be on its way to one process.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// In bytes of socket buffer; see [`Capacity::cost`].
    pub bytes: u32,
    pub is_shared_memory: bool,
}

impl Capacity {
    /// What a packet takes of a socket's buffer, which the kernel allocates in powers of two.
    pub const fn cost(payload: u32) -> u32 {
        2 * payload + 512
    }
}

impl Links {
    /// Takes the peer's buffer to be like our own. Where it is smaller, loss will tell.
    pub fn capacity(&self, path: &Path) -> Capacity {
        const RING: u32 = 768 << 10;
        const MOST: u32 = 1 << 20;
        let is_shared_memory = self.is_shared_memory(path.envelope.dst);
        let port =
            self.port(path.envelope.protocol, path.envelope.src).filter(|_| !is_shared_memory);
        let bytes = port.map_or(RING, |port| (port.receive_buffer / 4 * 3).min(MOST));
        Capacity { bytes, is_shared_memory }
    }

    /// A peer has read our unreliable packets up to the marked one with this PSN. `sender` has
    /// the routes of the QP that sent it, if that still exists.
    pub fn confirm(&self, sender: Option<&RouteCache>, peer: IpAddr, psn: Psn) {
        let confirm = |route: &Arc<Route>| match &route.via {
            Via::Socket { pacer, .. } if route.key.dst == peer => pacer.lock().confirm(psn),
            _ => false,
        };
        let is_confirmed = sender.is_some_and(|RouteCache { last, earlier }| {
            let earlier = earlier.iter().filter(|(key, _)| key.dst == peer);
            let mut earlier = earlier.filter_map(|(_, route)| route.upgrade());
            last.iter().any(confirm) || earlier.any(|route| confirm(&route))
        });
        if !is_confirmed {
            self.routes.table.read().values().for_each(|route| _ = confirm(route));
        }
    }

    /// `None` if the packet can only be dropped. A neighbour that exists but cannot be given a
    /// ring, for want of descriptors or memory, is reached by socket.
    fn route(&self, path: &Path) -> Option<Arc<Route>> {
        let key @ Key { protocol, src, dst, slot } = Key::of(path);
        if let Some(route) = self.routes.table.read().get(&key).filter(|route| route.serves(path)) {
            return Some(route.clone());
        }
        // A packet that names no slot comes to us, and we relay it like one from a socket.
        let neighbour =
            self.is_shared_memory(dst).then(|| self.neighbour(src, dst, slot.unwrap_or(self.slot)));
        let via = if let Some(Ok(neighbour)) = neighbour {
            Via::Shm(neighbour)
        } else if matches!(neighbour, Some(Err(error)) if is_absent(&error)) {
            return None;
        } else if let Some(port) = self.port(protocol, src) {
            let is_local = dst.is_loopback() || self.addresses.contains(&dst);
            Via::Socket { port, is_local, pacer: SpinLock::new(Pacer::new(!dst.is_multicast())) }
        } else {
            warning!(
                "cannot reach {dst}: the sockets on {src} could not be had, most likely because \
                 another user has them; use another address, or see FERRULE_LOG=debug"
            );
            return None;
        };
        let (route, mut table) = (Arc::new(Route { key, via }), self.routes.table.write());
        if table.len() >= MAX_ROUTES && table.len() == table.capacity() {
            table.retain(|_, route| Arc::strong_count(route) > 1);
        }
        table.insert(key, route.clone());
        Some(route)
    }

    pub(super) fn neighbour(
        &self,
        src: IpAddr,
        dst: IpAddr,
        slot: Slot,
    ) -> io::Result<Arc<Neighbour>> {
        let mut neighbours = self.routes.neighbours.lock();
        if let Some(known) = neighbours.get(&(src, dst, slot)).filter(|known| !known.is_gone()) {
            return Ok(known.clone());
        }
        let connected = Neighbour::connect(src, dst, slot).inspect_err(|error| {
            if is_absent(error) {
                debug!("no process has slot {slot} of {dst}");
            } else {
                warning!("cannot share memory with slot {slot} of {dst}: {error}");
            }
        });
        let neighbour = Arc::new(connected?);
        self.tap.introduce(&neighbour);
        neighbours.insert((src, dst, slot), neighbour.clone());
        self.bell.ring();
        Ok(neighbour)
    }

    /// The neighbours to watch for a hang-up. Forgets those that are gone, with their rings.
    pub(super) fn live_neighbours(&self, into: &mut Vec<Arc<Neighbour>>) {
        let mut neighbours = self.routes.neighbours.lock();
        let before = neighbours.len();
        neighbours.retain(|_, neighbour| !neighbour.is_gone());
        if neighbours.len() < before {
            let is_gone = |route: &Route| matches!(&route.via, Via::Shm(n) if n.is_gone());
            self.routes.table.write().retain(|_, route| !is_gone(route));
        }
        into.clear();
        into.extend(neighbours.values().cloned());
    }
}
