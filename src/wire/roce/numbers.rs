//! The 24-bit numbers of the transport headers.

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
