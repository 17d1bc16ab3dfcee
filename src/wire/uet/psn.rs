//! Packet sequence numbers and their 32-bit wraparound.

use std::ops::{Add, AddAssign, Sub};

/// A packet sequence number. It has no total order: compare by [`Psn::since`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Psn(pub u32);

impl Psn {
    /// How far this is ahead of `other`; negative if it is behind.
    pub fn since(self, other: Psn) -> i32 {
        self.0.wrapping_sub(other.0) as i32
    }

    pub fn is_after(self, other: Psn) -> bool {
        self.since(other) > 0
    }

    pub fn earlier(self, other: Psn) -> Psn {
        if self.is_after(other) { other } else { self }
    }

    pub fn later(self, other: Psn) -> Psn {
        if self.is_after(other) { self } else { other }
    }

    pub(super) fn offset_by(self, offset: i16) -> Psn {
        Psn(self.0.wrapping_add_signed(offset.into()))
    }

    /// The 16-bit form in which headers give one PSN relative to another. Windows are far smaller
    /// than its range.
    pub(super) fn offset_from(self, base: Psn) -> i16 {
        self.since(base) as i16
    }
}

impl Add<u32> for Psn {
    type Output = Psn;

    fn add(self, count: u32) -> Psn {
        Psn(self.0.wrapping_add(count))
    }
}

impl AddAssign<u32> for Psn {
    fn add_assign(&mut self, count: u32) {
        *self = *self + count;
    }
}

impl Sub<u32> for Psn {
    type Output = Psn;

    fn sub(self, count: u32) -> Psn {
        Psn(self.0.wrapping_sub(count))
    }
}
