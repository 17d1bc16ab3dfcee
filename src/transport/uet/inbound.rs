//! The receiving half of one direction of a PDC: which PSNs have arrived, which responses are
//! guaranteed, and the ACK that is owed.

use super::{MAX_ACK_DATA, WINDOW};
use crate::host::clock::Time;
use crate::wire::uet::pds::{self, AckState};
use crate::wire::uet::{Psn, Ses};
use arrayvec::ArrayVec;
use std::collections::VecDeque;

const SACK_BITS: i32 = 64;
/// An ACK does not wait for the end of a batch after this many packets, nor after this many bytes
/// if it was asked for.
const MAX_COALESCED: u32 = 64;
const MAX_COALESCED_BYTES: u32 = 60 << 10;

/// A response that the initiator must see, kept until it says that it has.
pub struct Guaranteed {
    pub psn: Psn,
    pub response: Ses,
    pub data: ArrayVec<u8, MAX_ACK_DATA>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Novelty {
    New,
    Duplicate,
    BeyondWindow,
}

/// The packet that an ACK names.
#[derive(Clone, Copy)]
pub struct Cause {
    pub psn: Psn,
    pub retransmitted: bool,
    pub ecn_marked: bool,
    pub entropy: u16,
    pub arrived_at: Time,
}

/// Arrivals that no ACK has reported yet.
struct Unreported {
    lowest: Psn,
    highest: Psn,
    count: u32,
    bytes: u32,
}

pub struct Inbound {
    /// The first PSN that has not arrived.
    expected: Psn,
    /// A ring with a bit for each PSN from `expected` on.
    early: [u64; WINDOW as usize / 64],
    early_count: u16,
    /// In PSN order.
    guaranteed: VecDeque<Guaranteed>,
    received_bytes: u32,
    unreported: Option<Unreported>,
}

impl Inbound {
    pub fn new(start: Psn) -> Self {
        Self {
            expected: start,
            early: Default::default(),
            early_count: 0,
            guaranteed: VecDeque::new(),
            received_bytes: 0,
            unreported: None,
        }
    }

    pub fn expected(&self) -> Psn {
        self.expected
    }

    /// Stops short of the first guaranteed response, for passing a PSN implies its success.
    pub fn cack(&self) -> Psn {
        match self.guaranteed.front() {
            Some(first) if self.expected.is_after(first.psn) => first.psn - 1,
            _ => self.expected - 1,
        }
    }

    pub fn has_guaranteed(&self) -> bool {
        !self.guaranteed.is_empty()
    }

    pub fn has_gap(&self) -> bool {
        self.early_count > 0
    }

    pub fn novelty(&self, psn: Psn) -> Novelty {
        if psn.since(self.cack()) > WINDOW as i32 {
            Novelty::BeyondWindow
        } else if self.has_arrived(psn) {
            Novelty::Duplicate
        } else {
            Novelty::New
        }
    }

    /// Records a packet that is [`Novelty::New`].
    pub fn arrive(&mut self, psn: Psn, nominal_size: u32) {
        self.received_bytes = self.received_bytes.wrapping_add(nominal_size);
        let unreported = self.unreported.get_or_insert(Unreported {
            lowest: psn,
            highest: psn,
            count: 0,
            bytes: 0,
        });
        (unreported.lowest, unreported.highest) =
            (psn.earlier(unreported.lowest), psn.later(unreported.highest));
        unreported.count += 1;
        unreported.bytes += nominal_size;

        if psn != self.expected {
            self.toggle_early(psn);
            self.early_count += 1;
            return;
        }
        self.expected += 1;
        while self.has_gap() && self.has_arrived(self.expected) {
            self.toggle_early(self.expected);
            self.early_count -= 1;
            self.expected += 1;
        }
    }

    /// Whether one ACK could no longer report `psn` along with what is unreported now.
    pub fn must_report_before(&self, psn: Psn) -> bool {
        self.unreported.as_ref().is_some_and(|unreported| {
            let base = self.sack_base(psn.earlier(unreported.lowest));
            psn.later(unreported.highest).since(base) >= SACK_BITS
        })
    }

    pub fn is_unreported(&self, psn: Psn) -> bool {
        let covers = |it: &Unreported| !it.lowest.is_after(psn) && !psn.is_after(it.highest);
        self.unreported.as_ref().is_some_and(covers)
    }

    pub fn has_coalesced_enough(&self, asked: bool) -> bool {
        self.unreported.as_ref().is_some_and(|unreported| {
            unreported.count >= MAX_COALESCED || (asked && unreported.bytes >= MAX_COALESCED_BYTES)
        })
    }

    pub fn guarantee(&mut self, response: Guaranteed) {
        let at = self.guaranteed.partition_point(|other| response.psn.is_after(other.psn));
        self.guaranteed.insert(at, response);
    }

    pub fn guaranteed(&self, psn: Psn) -> Option<&Guaranteed> {
        let at = self.guaranteed.partition_point(|other| psn.is_after(other.psn));
        self.guaranteed.get(at).filter(|found| found.psn == psn)
    }

    /// Forgets the responses up to `clear_psn`.
    pub fn clear(&mut self, clear_psn: Psn) {
        while self.guaranteed.front().is_some_and(|first| !first.psn.is_after(clear_psn)) {
            self.guaranteed.pop_front();
        }
    }

    /// What an ACK sent at `now` says beyond its cumulative PSN.
    pub fn state(&self, cause: &Cause, now: Time) -> AckState {
        let lowest = self.unreported.as_ref().map_or(cause.psn, |unreported| unreported.lowest);
        self.state_from(lowest, cause, now)
    }

    /// The same, with a SACK that covers `lowest`.
    pub fn state_from(&self, lowest: Psn, cause: &Cause, now: Time) -> AckState {
        let sack_base = self.sack_base(lowest);
        let in_order = self.expected.since(sack_base).clamp(0, SACK_BITS) as u32;
        let mut sack = u64::MAX.checked_shr(64 - in_order).unwrap_or(0);
        if self.has_gap() {
            for bit in in_order..64 {
                sack |= u64::from(self.has_arrived(sack_base + bit)) << bit;
            }
        }
        let held = now - cause.arrived_at;
        let nscc = pds::Nscc {
            service_time: u16::try_from(held.as_nanos() / 128).unwrap_or(u16::MAX),
            restore_window: false,
            window_penalty: 0,
            received: self.received_bytes.div_ceil(256) & pds::RECEIVED_MASK,
            out_of_order: self.early_count,
        };
        let window = (WINDOW / pds::WINDOW_UNIT) as u8;
        AckState { window, sack_base, sack, nscc: Some(nscc), is_from_ferrule: false }
    }

    /// An ACK with [`Inbound::state`] has left.
    pub fn reported(&mut self) {
        self.unreported = None;
    }

    pub fn trim(&mut self) {
        self.guaranteed.shrink_to_fit();
    }

    #[cfg(test)]
    pub fn heap_size(&self) -> usize {
        self.guaranteed.capacity() * size_of::<Guaranteed>()
    }

    fn sack_base(&self, lowest: Psn) -> Psn {
        let first = self.cack() + 1;
        Psn(lowest.later(first).earlier(first + WINDOW).0 & !7)
    }

    fn has_arrived(&self, psn: Psn) -> bool {
        match psn.since(self.expected) {
            ..0 => true,
            ahead if ahead >= WINDOW as i32 => false,
            _ => self.early[(psn.0 % WINDOW / 64) as usize] >> (psn.0 % 64) & 1 != 0,
        }
    }

    fn toggle_early(&mut self, psn: Psn) {
        self.early[(psn.0 % WINDOW / 64) as usize] ^= 1 << (psn.0 % 64);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    fn state(inbound: &Inbound) -> AckState {
        let now = Time(0);
        let psn = inbound.cack();
        let cause =
            Cause { psn, retransmitted: false, ecn_marked: false, entropy: 0, arrived_at: now };
        inbound.state(&cause, now)
    }

    #[test]
    fn a_guaranteed_response_holds_the_cumulative_psn_until_cleared() {
        let mut inbound = Inbound::new(Psn(10));
        for psn in [13, 11, 10, 12] {
            inbound.arrive(Psn(psn), 100);
            if psn % 2 == 1 {
                let data = ArrayVec::new();
                inbound.guarantee(Guaranteed { psn: Psn(psn), response: Ses::None, data });
            }
        }
        assert_eq!(inbound.cack(), Psn(10));
        assert!(inbound.guaranteed(Psn(13)).is_some() && inbound.guaranteed(Psn(12)).is_none());
        inbound.clear(Psn(11));
        assert_eq!(inbound.cack(), Psn(12));
        inbound.clear(Psn(13));
        assert_eq!(inbound.cack(), Psn(13));
    }

    proptest! {
        #[test]
        fn acks_report_exactly_what_arrived(
            before_wrap in 0..300u32,
            arrivals in proptest::collection::vec(prop_oneof![0..40u32, 0..300u32, 0..1500u32], 0..600),
        ) {
            let start = Psn(0) - before_wrap;
            let mut inbound = Inbound::new(start);
            let (mut arrived, mut reported) = (BTreeSet::new(), BTreeSet::new());
            let mut report = |inbound: &mut Inbound| {
                let state = state(inbound);
                reported.extend(0..=inbound.cack().since(start));
                let sacked = (0..64).filter(|bit| state.sack >> bit & 1 != 0);
                reported.extend(sacked.map(|bit| (state.sack_base + bit).since(start)));
                inbound.reported();
            };
            for index in arrivals {
                let first_missing = (0..).find(|index| !arrived.contains(index)).unwrap();
                let novelty = if index as i32 >= first_missing + WINDOW as i32 {
                    Novelty::BeyondWindow
                } else if arrived.insert(index as i32) {
                    Novelty::New
                } else {
                    Novelty::Duplicate
                };
                prop_assert_eq!(&inbound.novelty(start + index), &novelty);
                if novelty == Novelty::New {
                    if inbound.must_report_before(start + index) {
                        report(&mut inbound);
                    }
                    inbound.arrive(start + index, 100);
                }
            }
            report(&mut inbound);
            prop_assert_eq!(reported.split_off(&0), arrived);
        }
    }
}
