//! What a process's endpoints on one device have in common: the PDC ids, and the record of which
//! endpoint has each PDC. Senders and receivers come here only after some PDC has opened or ended.

use super::starts::Starts;
use crate::host::claim::{self, AnyClaim};
use crate::host::clock::Time;
use crate::host::sync::Mutex;
use crate::host::sync::atomic::{AtomicU64, Ordering::SeqCst};
use crate::host::tuning::PDC_RECLAIM;
use crate::transport::Context;
use crate::wire::Slot;
use crate::wire::ip::Envelope;
use crate::wire::uet::pds::{self, Destination};
use crate::wire::uet::{Pds, Psn};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, VecDeque};
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::Waker;

/// The most PDCs that peers can have open with one process.
const MAX_TARGETS: usize = 1 << 14;
/// How many ended PDCs are remembered, so that a late copy of a first packet is not executed again.
const REMEMBERED: usize = 4096;
/// So many of the latest foreign PDCs have a claim, which takes three descriptors.
const MAX_CLAIMS: usize = 32;
/// The most packets that are kept for foreign PDCs. Each such PDC counts as one too.
const MAX_KEPT: usize = 4096;

/// What the SYN packets of one PDC have in common. The start PSN tells a restarted initiator from
/// its predecessor.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Opening {
    pub(super) initiator: IpAddr,
    pub(super) spdcid: u16,
    pub(super) start: Psn,
}

impl Opening {
    pub fn of(envelope: &Envelope, spdcid: u16, start: Psn) -> Self {
        Self { initiator: envelope.src, spdcid, start }
    }

    /// `None` unless the packet is a SYN.
    pub fn of_syn(envelope: &Envelope, pds: &Pds) -> Option<Self> {
        let (Pds::Request(pds::Request { psn, spdcid, destination, .. })
        | Pds::Control(pds::Control { psn, spdcid, destination, .. })) = *pds
        else {
            return None;
        };
        let Destination::Syn { offset } = destination else { return None };
        Some(Self::of(envelope, spdcid, psn - u32::from(offset)))
    }
}

/// A foreign PDC's SYN packets may name PIDonFEPs of several processes. All go to the one with this claim.
pub fn claim_name(Envelope { src, dst, .. }: &Envelope, spdcid: u16) -> String {
    claim::name(*dst, format_args!("pdc/{:x}/{spdcid}", FxBuildHasher.hash_one(src)))
}

/// The right to keep a packet.
#[derive(Clone, Default)]
pub struct Allowance(Arc<()>);

impl Allowance {
    /// Another, unless there are too many.
    pub fn take(&self) -> Option<Self> {
        (Arc::strong_count(&self.0) <= MAX_KEPT).then(|| self.clone())
    }
}

/// An endpoint is named by its PIDonFEP.
pub struct Directory {
    allowance: Allowance,
    records: Mutex<Records>,
    /// How many PDCs have ended. While that stays the same, so does the endpoint of an id.
    endings: AtomicU64,
    /// How often the endpoints were asked to close PDCs.
    shortages: AtomicU64,
}

struct Records {
    slot: Slot,
    /// An id is the slot and nine bits that are unique for the peer's address.
    by_id: FxHashMap<(IpAddr, u16), u16>,
    by_opening: FxHashMap<Opening, u16>,
    last_number: u8,
    /// With when they ended, and when the last did that is no longer among them.
    ended: FxHashMap<Opening, Time>,
    ended_in_order: VecDeque<Opening>,
    forgotten_until: Time,
    /// The endpoints that have a QP.
    holders: BTreeSet<u16>,
    /// By the initiator's address and id.
    claims: VecDeque<((IpAddr, u16), AnyClaim)>,
    starts: Starts,
    /// The peer for which ids last ran out, and when.
    shortage: Option<(IpAddr, Time)>,
    /// Of the endpoints that have had a PDC.
    wakers: FxHashMap<u16, Waker>,
}

impl Records {
    fn note_ended(&mut self, opening: Opening, now: Time) {
        if self.ended.insert(opening, now).is_none() {
            self.ended_in_order.push_back(opening);
        }
        if self.ended_in_order.len() > REMEMBERED
            && let Some(oldest) = self.ended_in_order.pop_front()
        {
            self.forgotten_until =
                self.forgotten_until.max(self.ended.remove(&oldest).unwrap_or(now));
        }
    }
}

impl Directory {
    pub fn new(slot: Slot, random: u8) -> Self {
        let records = Mutex::new(Records {
            slot,
            by_id: FxHashMap::default(),
            by_opening: FxHashMap::default(),
            last_number: random,
            ended: FxHashMap::default(),
            ended_in_order: VecDeque::new(),
            forgotten_until: Time(0),
            holders: BTreeSet::new(),
            claims: VecDeque::new(),
            starts: Starts::default(),
            shortage: None,
            wakers: FxHashMap::default(),
        });
        let (endings, shortages) = (AtomicU64::new(0), AtomicU64::new(0));
        Self { allowance: Allowance::default(), records, endings, shortages }
    }

    pub(super) fn allowance(&self) -> Allowance {
        self.allowance.clone()
    }

    pub(super) fn add_holder(&self, endpoint: u16) {
        self.records.lock().holders.insert(endpoint);
    }

    pub(super) fn remove_holder(&self, endpoint: u16) {
        let records = &mut *self.records.lock();
        records.holders.remove(&endpoint);
        // We could open no further PDC for the packets that they bring.
        if records.holders.is_empty() {
            let open =
                FxHashSet::from_iter(records.by_opening.keys().map(|it| (it.initiator, it.spdcid)));
            records.claims.retain(|(initiator, _)| open.contains(initiator));
        }
    }

    /// An endpoint with a QP, and `preferred` if that is one.
    pub(super) fn some_holder(&self, preferred: u16) -> Option<u16> {
        let holders = &self.records.lock().holders;
        holders.get(&preferred).or(holders.first()).copied()
    }

    /// Whether this process is the one to open the foreign PDC of a SYN.
    pub(super) fn claim(&self, envelope: &Envelope, spdcid: u16, cx: &impl Context) -> bool {
        let (initiator, claims) = ((envelope.src, spdcid), &mut self.records.lock().claims);
        if claims.iter().any(|(held, _)| *held == initiator) {
            return true;
        }
        let Some(claim) = cx.claim(&claim_name(envelope, spdcid)) else { return false };
        if claims.len() == MAX_CLAIMS {
            claims.pop_front();
        }
        claims.push_back((initiator, claim));
        true
    }

    pub(super) fn with_starts<T>(&self, action: impl FnOnce(&mut Starts) -> T) -> T {
        action(&mut self.records.lock().starts)
    }

    pub fn endpoint_with_id(&self, peer: IpAddr, id: u16) -> Option<u16> {
        self.records.lock().by_id.get(&(peer, id)).copied()
    }

    pub(super) fn endpoint_opened_by(&self, opening: &Opening) -> Option<u16> {
        self.records.lock().by_opening.get(opening).copied()
    }

    #[inline]
    pub(super) fn endings(&self) -> u64 {
        self.endings.load(SeqCst)
    }

    /// Gives `endpoint` an id for a PDC with `peer`, if one is free. A target has an `opening`.
    pub(super) fn open(
        &self,
        endpoint: u16,
        peer: IpAddr,
        opening: Option<Opening>,
        waker: &Waker,
    ) -> Option<u16> {
        let records = &mut *self.records.lock();
        records.wakers.insert(endpoint, waker.clone());
        if opening.is_some() && records.by_opening.len() == MAX_TARGETS {
            return None;
        }
        // Each role has half of the ids, so that initiators waiting for targets cannot use them up.
        let first = u16::from(records.slot.number()) << 9 | u16::from(opening.is_some()) << 8;
        for _ in 0..=u8::MAX {
            records.last_number = records.last_number.wrapping_add(1);
            let id = first | u16::from(records.last_number);
            if let (1.., Entry::Vacant(free)) = (id, records.by_id.entry((peer, id))) {
                free.insert(endpoint);
                records.by_opening.extend(opening.map(|opening| (opening, endpoint)));
                return Some(id);
            }
        }
        None
    }

    pub(super) fn end(&self, peer: IpAddr, id: u16, opening: Option<Opening>, now: Time) {
        let records = &mut *self.records.lock();
        records.by_id.remove(&(peer, id));
        self.endings.fetch_add(1, SeqCst);
        let Some(opening) = opening else { return };
        records.by_opening.remove(&opening);
        records.claims.retain(|(initiator, _)| *initiator != (opening.initiator, opening.spdcid));
        records.note_ended(opening, now);
    }

    /// For a PDC that another endpoint has.
    pub(super) fn refuse_from_now(&self, opening: Opening, now: Time) {
        self.records.lock().note_ended(opening, now);
    }

    pub(super) fn has_ended(&self, opening: &Opening) -> bool {
        self.records.lock().ended.contains_key(opening)
    }

    /// If this process ever had the PDC, it has not since this time.
    pub(super) fn ended_by(&self, opening: &Opening) -> Time {
        let records = self.records.lock();
        records.ended.get(opening).copied().unwrap_or(records.forgotten_until)
    }

    /// An endpoint has no id for `peer`. Now and then, this has all of them close their PDCs with it.
    pub(super) fn report_shortage(&self, peer: IpAddr, now: Time) {
        let records = &mut *self.records.lock();
        if records.shortage.is_none_or(|(_, since)| now >= since + PDC_RECLAIM) {
            records.shortage = Some((peer, now));
            self.shortages.fetch_add(1, SeqCst);
            records.wakers.values().for_each(Waker::wake_by_ref);
        }
    }

    #[inline(always)]
    pub(super) fn has_new_shortage(&self, seen: u64) -> bool {
        self.shortages.load(SeqCst) != seen
    }

    /// The peer for which ids have run out since `seen` was last brought up to date.
    #[inline]
    pub(super) fn new_shortage(&self, seen: &mut u64) -> Option<IpAddr> {
        let count = self.shortages.load(SeqCst);
        (std::mem::replace(seen, count) != count)
            .then(|| self.records.lock().shortage)?
            .map(|(peer, _)| peer)
    }
}
