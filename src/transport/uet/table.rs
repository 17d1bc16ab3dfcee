//! An endpoint's PDCs, and the three ways in which they are found.

use super::directory::{Directory, Opening};
use super::pdc::Pdc;
use crate::host::clock::Time;
use crate::transport::RingId;
use crate::verbs::RuNumber;
use crate::wire::ip::Protocol;
use crate::wire::local::{RU, RuDescriptor};
use rustc_hash::FxHashMap;
use slab::Slab;
use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::Waker;

/// What the messages that share a PDC have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Flow {
    pub src: IpAddr,
    pub dst: IpAddr,
    pub protocol: Protocol,
    pub traffic_class: u8,
    pub pid_on_fep: u16,
    /// In ROD the two QPs, so that a message that is put off holds up no other pair.
    pub ordered: Option<(RuNumber, RuNumber)>,
}

/// A map that remembers its last answer, since packets and requests come in runs.
pub struct Index<K, V = usize> {
    all: FxHashMap<K, V>,
    last: Option<(K, V)>,
}

impl<K: Copy + Eq + Hash, V: Copy> Index<K, V> {
    pub fn new() -> Self {
        Self { all: FxHashMap::default(), last: None }
    }

    #[inline]
    pub fn get(&mut self, name: &K) -> Option<V> {
        match &self.last {
            Some((last, value)) if last == name => Some(*value),
            _ => Some(self.last.insert((*name, *self.all.get(name)?)).1),
        }
    }

    /// For a name that it does not have.
    pub fn insert(&mut self, name: K, value: V) {
        self.all.insert(name, value);
    }

    fn remove(&mut self, name: &K) {
        self.all.remove(name);
        self.last = None;
    }

    pub fn clear(&mut self) {
        self.all.clear();
        self.last = None;
    }
}

pub struct Table {
    pub pdcs: Slab<Pdc>,
    by_flow: Index<Flow>,
    by_opening: FxHashMap<Opening, usize>,
    by_id: Index<(IpAddr, u16)>,
    /// Those that have had a descriptor.
    by_ring: FxHashMap<(RingId, u16), usize>,
    /// By the low bits of an id, the key that was last found there.
    recent: [u16; 16],
    pub directory: Arc<Directory>,
    /// The endpoint's name there.
    pid_on_fep: u16,
}

impl Table {
    pub fn new(directory: Arc<Directory>, pid_on_fep: u16) -> Self {
        Self {
            pdcs: Slab::new(),
            by_flow: Index::new(),
            by_opening: FxHashMap::default(),
            by_id: Index::new(),
            by_ring: FxHashMap::default(),
            recent: [0; 16],
            directory,
            pid_on_fep,
        }
    }

    /// The PDC that a packet names by id.
    #[inline]
    pub fn find(&mut self, peer: IpAddr, id: u16) -> Option<usize> {
        self.by_id.get(&(peer, id))
    }

    /// The PDC of a descriptor that has come on `ring`, and its key, if it takes short ones.
    #[inline(always)]
    pub fn find_short(&mut self, ring: RingId, named: &RuDescriptor) -> Option<(usize, &mut Pdc)> {
        let &RuDescriptor { addressee, dpdcid: id, spdcid, .. } = named;
        let is_it =
            |Pdc { channel, .. }: &Pdc| (channel.rings.incoming, channel.local_id) == (ring, id);
        let key = self.recent[Self::place_of(id)].into();
        let (key, pdc) = match self.pdcs.get(key) {
            Some(pdc) if is_it(pdc) => (key, &mut self.pdcs[key]),
            _ => {
                let key = self.look_up_by_ring(ring, id)?;
                (key, &mut self.pdcs[key])
            }
        };
        let is_ours = addressee == RU | u32::from(self.pid_on_fep);
        (is_ours && pdc.is_short && pdc.channel.remote_id == Some(spdcid)).then_some((key, pdc))
    }

    /// The two roles count their ids apart, in the bit above the low byte.
    #[inline(always)]
    fn place_of(id: u16) -> usize {
        usize::from(id ^ id >> 5) % 16
    }

    #[inline(never)]
    fn look_up_by_ring(&mut self, ring: RingId, id: u16) -> Option<usize> {
        self.by_ring
            .get(&(ring, id))
            .copied()
            .inspect(|&key| self.recent[Self::place_of(id)] = key as u16)
    }

    /// A descriptor for the PDC has come on `ring`.
    pub fn set_ring(&mut self, key: usize, ring: RingId) {
        let channel = &mut self.pdcs[key].channel;
        if ring != RingId::NONE && ring != channel.rings.incoming {
            self.by_ring.remove(&(channel.rings.incoming, channel.local_id));
            self.by_ring.insert((ring, channel.local_id), key);
            channel.rings.incoming = ring;
        }
    }

    /// The initiator that takes new messages of `flow`.
    #[inline]
    pub fn serving(&mut self, flow: &Flow) -> Option<usize> {
        self.by_flow.get(flow)
    }

    pub fn add_initiator(&mut self, flow: Flow, pdc: Pdc) -> usize {
        let key = self.pdcs.insert(pdc);
        self.by_flow.insert(flow, key);
        key
    }

    /// The initiator of `flow` takes no more messages.
    pub fn end_flow(&mut self, flow: &Flow) {
        self.by_flow.remove(flow);
    }

    pub fn opened_by(&self, opening: &Opening) -> Option<usize> {
        self.by_opening.get(opening).copied()
    }

    /// Gives the PDC an id, if one is free. A target has an `opening`.
    pub fn assign_id(&mut self, key: usize, opening: Option<Opening>, waker: &Waker) -> bool {
        let channel = &mut self.pdcs[key].channel;
        let peer = channel.path.envelope.dst;
        let Some(id) = self.directory.open(self.pid_on_fep, peer, opening, waker) else {
            return false;
        };
        channel.local_id = id;
        self.by_id.insert((peer, id), key);
        self.by_opening.extend(opening.map(|opening| (opening, key)));
        true
    }

    /// Returns `None` if there is no room.
    pub fn add_target(&mut self, opening: Opening, pdc: Pdc, waker: &Waker) -> Option<usize> {
        let key = self.pdcs.insert(pdc);
        if !self.assign_id(key, Some(opening), waker) {
            self.pdcs.remove(key);
            return None;
        }
        Some(key)
    }

    /// An initiator's flow must have ended before.
    pub fn remove(&mut self, key: usize, now: Time) {
        let channel = self.pdcs.remove(key).channel;
        let peer = channel.path.envelope.reversed();
        self.by_id.remove(&(peer.src, channel.local_id));
        self.by_ring.remove(&(channel.rings.incoming, channel.local_id));
        let opening = Opening::of(&peer, channel.remote_id.unwrap_or(0), channel.start);
        let was_target = self.opened_by(&opening) == Some(key);
        if was_target {
            self.by_opening.remove(&opening);
        }
        self.directory.end(peer.src, channel.local_id, was_target.then_some(opening), now);
    }
}
