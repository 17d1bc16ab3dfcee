//! Which link leads to a process, remembered for each that we send to.

use super::control_plane::Token;
use super::local_peer::{LocalPeer, is_absent};
use super::socket::Egress;
use super::{HostLinks, Port};
use crate::host::clock;
use crate::host::log::{debug, warning};
use crate::host::sync::{Mutex, RwLock};
use crate::transport::Path;
use crate::wire::Slot;
use crate::wire::ip::Protocol;
use rustc_hash::FxHashMap;
use slab::Slab;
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
    Shm(Arc<LocalPeer>),
    Socket { port: Arc<Port>, egress: Egress },
}

pub(super) struct Route {
    key: Key,
    pub via: Via,
}

impl Route {
    #[inline(always)]
    pub fn serves(&self, Path { envelope, slot }: &Path) -> bool {
        let Key { protocol, src, dst, slot: ours } = &self.key;
        (protocol, ours) == (&envelope.protocol, slot)
            && (src, dst) == (&envelope.src, &envelope.dst)
            && !matches!(&self.via, Via::Shm(peer) if peer.is_gone())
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
    #[inline(always)]
    pub(super) fn local_peer(&self) -> Option<&Arc<LocalPeer>> {
        if let Via::Shm(peer) = &self.last.as_ref()?.via { Some(peer) } else { None }
    }

    pub(super) fn switch(&mut self, links: &HostLinks, path: &Path) {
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
    local_peers: Mutex<LocalPeers>,
}

#[derive(Default)]
struct LocalPeers {
    /// By the number in their token, until they hang up.
    all: Slab<Arc<LocalPeer>>,
    by_slot: FxHashMap<(IpAddr, IpAddr, Slot), Arc<LocalPeer>>,
}

impl Routes {
    pub fn wake_napping_peers(&self, keeps_polling: bool) {
        self.local_peers.try_lock().inspect(|peers| {
            peers.all.iter().for_each(|(_, peer)| peer.wake_if_napping(keeps_polling))
        });
    }

    /// A sender keeps the one that it has used last.
    pub fn forget(&self) {
        self.table.write().clear();
    }

    pub fn lack_a_ring(&self) -> bool {
        let now = clock::now();
        self.local_peers.lock().all.iter().any(|(_, peer)| peer.lacks_ring(now))
    }
}

impl HostLinks {
    /// `None` if the packet can only be dropped. A peer that exists but cannot be given a
    /// ring, for want of descriptors or memory or under `ulimit -f`, is reached by socket.
    fn route(&self, path: &Path) -> Option<Arc<Route>> {
        let key @ Key { protocol, src, dst, slot } = Key::of(path);
        if let Some(route) = self.routes.table.read().get(&key).filter(|route| route.serves(path)) {
            return Some(route.clone());
        }
        // No socket sends from a lost address, but the connections within the device can still end.
        let is_within = self.use_shm && self.has_address(dst) && !self.addresses.is_ours(src);
        // A packet that names no slot comes to us, and we relay it like one from a socket.
        let peer = (self.is_shared_memory(dst) || is_within)
            .then(|| self.local_peer(src, dst, slot.unwrap_or(self.slot)))
            .filter(|peer| !peer.as_ref().is_ok_and(|peer| peer.only_relays));
        let via = if let Some(Ok(peer)) = peer {
            Via::Shm(peer)
        } else if matches!(peer, Some(Err(error)) if is_absent(&error)) {
            return None;
        } else if let Some(port) = self.port(protocol, src) {
            let is_local = dst.is_loopback() || self.addresses.is_ours(dst);
            Via::Socket { port, egress: Egress::new(is_local) }
        } else if protocol == Protocol::UetIp {
            warning!(
                "cannot reach {dst}: UET over IP needs CAP_NET_RAW when the first RU QP is made; \
                 make one before dropping root, or use a GID of UET over UDP"
            );
            return None;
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
        // Nothing would remove it if its peer has hung up meanwhile.
        if route.serves(path) {
            table.insert(key, route.clone());
        }
        Some(route)
    }

    pub(super) fn local_peer(
        &self,
        src: IpAddr,
        dst: IpAddr,
        slot: Slot,
    ) -> io::Result<Arc<LocalPeer>> {
        let mut local_peers = self.routes.local_peers.lock();
        if let Some(known) =
            local_peers.by_slot.get(&(src, dst, slot)).filter(|known| !known.is_gone())
        {
            return Ok(known.clone());
        }
        let connected = LocalPeer::connect(src, dst, slot, self.counters()).inspect_err(|error| {
            if is_absent(error) {
                debug!("no process has slot {slot} of {dst}");
            } else {
                warning!("cannot share memory with slot {slot} of {dst}: {error}");
            }
        });
        let peer = Arc::new(connected?);
        self.epoll.add(peer.socket.fd(), Token::LocalPeer(local_peers.all.vacant_key()).into())?;
        local_peers.all.insert(peer.clone());
        local_peers.by_slot.insert((src, dst, slot), peer.clone());
        Ok(peer)
    }

    /// Counts what has been written to the rings since the last call.
    pub fn count_ring_bytes(&self) {
        self.routes.local_peers.lock().all.iter().for_each(|(_, peer)| peer.count_bytes());
    }

    /// A local peer has answered, or hung up. One that is gone is forgotten, with its ring.
    pub(super) fn read_local_peer(&self, number: usize) {
        let Some(peer) = self.routes.local_peers.lock().all.get(number).cloned() else { return };
        peer.read_answers();
        if peer.is_gone() {
            self.epoll.remove(peer.socket.fd());
            let mut peers = self.routes.local_peers.lock();
            peers.all.remove(number).count_bytes();
            peers.by_slot.retain(|_, peer| !peer.is_gone());
            drop(peers);
            let is_gone = |route: &Route| matches!(&route.via, Via::Shm(peer) if peer.is_gone());
            self.routes.table.write().retain(|_, route| !is_gone(route));
        }
    }
}
