//! What all senders to one socket or ring have in common.

use super::Path;
use super::pacer::{Mark, Pacer};
use super::window::PeerWindow;
use crate::host::sync::{RwLock, SpinLock};
use crate::wire::Slot;
use crate::wire::ip::Protocol;
use rustc_hash::FxHashMap;
use std::net::IpAddr;
use std::sync::Arc;

/// Beyond this many, the peers that no sender holds are forgotten.
const MAX_PEERS: usize = 4096;

type Key = (Protocol, IpAddr, IpAddr, Option<Slot>);

#[inline]
fn key_of(&Path { envelope, slot }: &Path) -> Key {
    (envelope.protocol, envelope.src, envelope.dst, slot)
}

pub struct Peer {
    key: Key,
    /// For RC and RU.
    pub(super) window: PeerWindow,
    /// For UC and UD.
    pub(super) pacer: SpinLock<Pacer>,
}

impl Peer {
    #[inline]
    pub(super) fn is_at(&self, path: &Path) -> bool {
        self.key == key_of(path)
    }
}

#[derive(Default)]
pub struct Peers(RwLock<FxHashMap<Key, Arc<Peer>>>);

impl Peers {
    /// `capacity` gives what a new peer is taken to hold, as [`super::packet_cost`] counts.
    pub fn get(&self, path: &Path, capacity: impl FnOnce() -> u32) -> Arc<Peer> {
        let key = key_of(path);
        if let Some(known) = self.0.read().get(&key) {
            return known.clone();
        }
        let (capacity, can_answer) = (capacity(), !path.envelope.dst.is_multicast());
        let mut peers = self.0.write();
        if peers.len() >= MAX_PEERS && peers.len() == peers.capacity() {
            peers.retain(|_, peer| Arc::strong_count(peer) > 1);
        }
        let (window, pacer) = (PeerWindow::new(capacity), Pacer::new(capacity, can_answer));
        let new = || Arc::new(Peer { key, window, pacer: SpinLock::new(pacer) });
        peers.entry(key).or_insert_with(new).clone()
    }

    /// A process at `address` has read up to a mark. Its answer does not say which process it is.
    pub(super) fn confirm(&self, address: IpAddr, mark: Mark) {
        let peers = self.0.read();
        let mut candidates = peers.values().filter(|peer| peer.key.2 == address);
        candidates.any(|peer| peer.pacer.lock().confirm(mark));
    }
}
