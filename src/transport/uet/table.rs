//! An endpoint's PDCs, their ids, and the three ways in which they are found.

use super::pdc::Pdc;
use crate::verbs::RuNumber;
use crate::wire::Slot;
use crate::wire::ip::{Envelope, Protocol};
use rustc_hash::{FxHashMap, FxHashSet};
use slab::Slab;
use std::collections::VecDeque;
use std::hash::Hash;
use std::net::IpAddr;

/// The most PDCs that peers can have open with one endpoint.
const MAX_TARGETS: usize = 1 << 14;
/// How many ended PDCs are remembered, so that a late copy of a first packet is not executed again.
const REMEMBERED: usize = 4096;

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

/// What the SYN packets of one PDC have in common. The start PSN tells a restarted initiator from
/// its predecessor.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Opening {
    initiator: IpAddr,
    spdcid: u16,
    start: u32,
}

impl Opening {
    pub fn of(envelope: &Envelope, spdcid: u16, start: u32) -> Self {
        Self { initiator: envelope.src, spdcid, start }
    }
}

/// Each role has half of the ids, so that initiators waiting for targets cannot use them all up.
#[derive(Clone, Copy)]
pub enum Half {
    Initiators = 0,
    Targets = 1 << 8,
}

/// A map to PDCs that remembers its last answer, since packets and requests come in runs.
struct Index<K> {
    all: FxHashMap<K, usize>,
    last: Option<(K, usize)>,
}

impl<K: Copy + Eq + Hash> Index<K> {
    fn new() -> Self {
        Self { all: FxHashMap::default(), last: None }
    }

    #[inline]
    fn get(&mut self, name: &K) -> Option<usize> {
        match &self.last {
            Some((last, key)) if last == name => Some(*key),
            _ => Some(self.last.insert((*name, *self.all.get(name)?)).1),
        }
    }

    fn remove(&mut self, name: &K) {
        self.all.remove(name);
        self.last = None;
    }
}

pub struct Table {
    pub pdcs: Slab<Pdc>,
    by_flow: Index<Flow>,
    by_opening: FxHashMap<Opening, usize>,
    /// An id is the slot and nine bits that are unique for the peer's address.
    by_id: Index<(IpAddr, u16)>,
    slot: Slot,
    last_number: u8,
    ended: FxHashSet<Opening>,
    ended_in_order: VecDeque<Opening>,
}

impl Table {
    pub fn new(slot: Slot, random: u8) -> Self {
        Self {
            pdcs: Slab::new(),
            by_flow: Index::new(),
            by_opening: FxHashMap::default(),
            by_id: Index::new(),
            slot,
            last_number: random,
            ended: FxHashSet::default(),
            ended_in_order: VecDeque::new(),
        }
    }

    /// The PDC that a packet names by id.
    #[inline]
    pub fn find(&mut self, envelope: &Envelope, id: u16) -> Option<usize> {
        self.by_id.get(&(envelope.src, id))
    }

    /// The initiator that takes new messages of `flow`.
    #[inline]
    pub fn serving(&mut self, flow: &Flow) -> Option<usize> {
        self.by_flow.get(flow)
    }

    pub fn add_initiator(&mut self, flow: Flow, pdc: Pdc) -> usize {
        let key = self.pdcs.insert(pdc);
        self.by_flow.all.insert(flow, key);
        key
    }

    /// The initiator of `flow` takes no more messages.
    pub fn end_flow(&mut self, flow: &Flow) {
        self.by_flow.remove(flow);
    }

    pub fn opened_by(&self, opening: &Opening) -> Option<usize> {
        self.by_opening.get(opening).copied()
    }

    pub fn has_ended(&self, opening: &Opening) -> bool {
        self.ended.contains(opening)
    }

    /// Gives the PDC an id, if one is free.
    pub fn assign_id(&mut self, key: usize, half: Half) -> bool {
        let channel = &mut self.pdcs[key].channel;
        for _ in 0..=u8::MAX {
            self.last_number = self.last_number.wrapping_add(1);
            let id = u16::from(self.slot.number()) << 9 | half as u16 | u16::from(self.last_number);
            let name = (channel.path.envelope.dst, id);
            if id != 0 && !self.by_id.all.contains_key(&name) {
                self.by_id.all.insert(name, key);
                channel.local_id = id;
                return true;
            }
        }
        false
    }

    /// Returns `None` if there is no room.
    pub fn add_target(&mut self, opening: Opening, pdc: Pdc) -> Option<usize> {
        let key = self.pdcs.insert(pdc);
        if self.by_opening.len() == MAX_TARGETS || !self.assign_id(key, Half::Targets) {
            self.pdcs.remove(key);
            return None;
        }
        self.by_opening.insert(opening, key);
        Some(key)
    }

    /// An initiator's flow must have ended before.
    pub fn remove(&mut self, key: usize) {
        let channel = self.pdcs.remove(key).channel;
        let peer = channel.path.envelope.reversed();
        self.by_id.remove(&(peer.src, channel.local_id));
        let opening = Opening::of(&peer, channel.remote_id.unwrap_or(0), channel.start.0);
        if self.opened_by(&opening) == Some(key) {
            self.by_opening.remove(&opening);
            if self.ended_in_order.len() == REMEMBERED {
                self.ended_in_order.pop_front().inspect(|oldest| _ = self.ended.remove(oldest));
            }
            self.ended.insert(opening);
            self.ended_in_order.push_back(opening);
        }
    }
}
