//! How the processes that share an address divide its identifiers.

/// One process's place on an address: the top seven bits of its QP numbers and PDC ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Slot(u8);

impl Slot {
    pub const COUNT: usize = 128;

    pub fn new(number: usize) -> Option<Self> {
        (number < Self::COUNT).then_some(Self(number as u8))
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    /// The slot named by the most significant byte of an identifier.
    pub const fn from_top_byte(byte: u8) -> Self {
        Self(byte >> 1)
    }

    pub const fn of_pdc(id: u16) -> Self {
        Self::from_top_byte((id >> 8) as u8)
    }

    pub const fn number(self) -> u8 {
        self.0
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SlotSet(pub u128);

impl SlotSet {
    pub fn of(slot: Slot) -> Self {
        Self(1 << slot.0)
    }

    pub fn contains(self, slot: Slot) -> bool {
        self.0 & Self::of(slot).0 != 0
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn iter(mut self) -> impl Iterator<Item = Slot> {
        std::iter::from_fn(move || {
            Slot::new(self.0.trailing_zeros() as usize).inspect(|_| self.0 &= self.0 - 1)
        })
    }
}

impl FromIterator<Slot> for SlotSet {
    fn from_iter<I: IntoIterator<Item = Slot>>(slots: I) -> Self {
        Self(slots.into_iter().fold(0, |all, slot| all | Self::of(slot).0))
    }
}

impl std::fmt::Display for Slot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
