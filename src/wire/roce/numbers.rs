//! The numbers of the transport headers.

use crate::wire::Slot;

const MASK: u32 = 0x00ff_ffff;

/// A packet sequence number. Arithmetic wraps at 24 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Psn(u32);

impl Psn {
    pub const fn new(value: u32) -> Self {
        Self(value & MASK)
    }

    pub const fn get(self) -> u32 {
        self.0
    }

    pub const fn previous(self) -> Self {
        Self::new(self.0.wrapping_sub(1))
    }

    /// How many steps forward lead from `earlier` to this one.
    pub const fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & MASK
    }

    /// Whether this one lies in the half of the number space before `other` (IBTA 9.7.1).
    pub const fn precedes(self, other: Self) -> bool {
        self.since(other) > MASK / 2
    }
}

impl std::ops::Add<u32> for Psn {
    type Output = Self;

    fn add(self, steps: u32) -> Self {
        Self::new(self.0.wrapping_add(steps))
    }
}

/// A RoCE queue pair number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Qpn(u32);

impl Qpn {
    /// The general services QP, which carries connection management.
    pub const GSI: Self = Self(1);
    pub const MULTICAST: Self = Self(MASK);
    /// How many numbers one slot has.
    pub const PER_SLOT: u32 = (MASK + 1) / Slot::COUNT as u32;

    pub const fn new(value: u32) -> Self {
        Self(value & MASK)
    }

    /// Number `index` of a slot, unless InfiniBand reserves it.
    pub fn in_slot(slot: Slot, index: u32) -> Option<Self> {
        let number = Self(u32::from(slot.number()) * Self::PER_SLOT + index % Self::PER_SLOT);
        number.slot().map(|_| number)
    }

    /// The slot that owns this number; none owns the reserved ones.
    pub fn slot(self) -> Option<Slot> {
        (self.0 > Self::GSI.0 && self != Self::MULTICAST)
            .then_some(Slot::from_top_byte((self.0 >> 16) as u8))
    }

    pub const fn get(self) -> u32 {
        self.0
    }
}

/// The number of an XRC SRQ. Like a QP's, it has the slot of its process in its top bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Srqn(u32);

impl Srqn {
    pub const fn new(value: u32) -> Self {
        Self(value & MASK)
    }

    pub const fn slot(self) -> Slot {
        Slot::from_top_byte((self.0 >> 16) as u8)
    }

    pub const fn get(self) -> u32 {
        self.0
    }
}

/// A partition key: 15 bits that name the partition, below one that is set for a full member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pkey(pub u16);

impl Pkey {
    /// Full membership of the default partition.
    pub const DEFAULT: Self = Self(0xffff);
    const FULL: u16 = 1 << 15;

    /// Partition 0 is none.
    pub const fn partition(self) -> u16 {
        self.0 & !Self::FULL
    }

    /// Two limited members cannot talk (IBTA 10.9.3).
    #[inline]
    pub const fn matches(self, other: Self) -> bool {
        self.partition() == other.partition() && (self.0 | other.0) & Self::FULL != 0
    }

    /// The entry of a port's table that answers this key: a full one, if there is a choice.
    pub fn best_match(self, table: &[Self]) -> Option<Self> {
        table.iter().copied().filter(|ours| ours.matches(self)).max_by_key(|ours| ours.0)
    }

    /// For a message about a key that matches none of `ours`.
    pub fn why_not(self, ours: &[Self]) -> String {
        let list = ours.iter().map(Self::to_string).collect::<Vec<_>>().join(", ");
        let cause = match ours.iter().any(|ours| ours.partition() == self.partition()) {
            true => "both are limited members, and one needs bit 0x8000",
            false => "it is of another partition",
        };
        format!("its P_Key is {self}, ours {list}: {cause}")
    }
}

impl Default for Pkey {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl std::fmt::Display for Pkey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:#06x}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn order_and_distance_survive_the_wrap(start: u32, steps in 1..=1u32 << 23) {
            let (earlier, later) = (Psn::new(start), Psn::new(start) + steps);
            prop_assert_eq!(later.since(earlier), steps);
            prop_assert!(earlier.precedes(later));
            prop_assert!(steps == 1 << 23 || !later.precedes(earlier));
        }

        #[test]
        fn a_number_leads_back_to_its_slot(slot in 0..Slot::COUNT, index in 2..Qpn::PER_SLOT - 1) {
            let slot = Slot::new(slot).unwrap();
            prop_assert_eq!(Qpn::in_slot(slot, index).unwrap().slot(), Some(slot));
        }
    }
}
