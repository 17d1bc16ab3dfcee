//! Big-endian fields that start at any bit, as the specification's tables give them.

use super::{CommId, ServiceId};
use crate::wire::ip;
use crate::wire::roce::{Pkey, Psn, Qpn};
use std::net::{IpAddr, Ipv6Addr};

#[derive(Clone, Copy)]
pub struct Field {
    byte: usize,
    /// Counted from the most significant.
    bit: usize,
    width: usize,
}

impl Field {
    pub const fn new(byte: usize, bit: usize, width: usize) -> Self {
        Self { byte, bit, width }
    }

    fn span(self) -> std::ops::Range<usize> {
        self.byte..self.byte + (self.bit + self.width).div_ceil(8)
    }

    /// How many bits of its last byte follow the field.
    fn shift(self) -> usize {
        8 * self.span().len() - self.bit - self.width
    }

    fn mask(self) -> u128 {
        u128::MAX >> (128 - self.width)
    }

    pub fn get<T: Bits>(self, bytes: &[u8]) -> T {
        let word = bytes[self.span()].iter().fold(0, |word, &byte| word << 8 | u128::from(byte));
        T::from_bits(word >> self.shift() & self.mask())
    }

    /// The field must still be zero.
    pub fn set<T: Bits>(self, bytes: &mut [u8], value: T) {
        let word = (value.to_bits() & self.mask()) << self.shift();
        let places = bytes[self.span()].iter_mut().rev();
        places.zip(word.to_le_bytes()).for_each(|(place, byte)| *place |= byte);
    }
}

/// What a field can hold.
pub trait Bits {
    fn from_bits(bits: u128) -> Self;
    fn to_bits(self) -> u128;
}

macro_rules! bits {
    ($($type:ty: $from:expr, $to:expr;)+) => {$(
        impl Bits for $type {
            fn from_bits(bits: u128) -> Self {
                $from(bits)
            }

            fn to_bits(self) -> u128 {
                $to(self)
            }
        }
    )+};
}

bits! {
    bool: |bits| bits != 0, u128::from;
    u8: |bits| bits as u8, u128::from;
    u16: |bits| bits as u16, u128::from;
    u32: |bits| bits as u32, u128::from;
    u64: |bits| bits as u64, u128::from;
    Qpn: |bits| Qpn::new(bits as u32), |qpn: Qpn| qpn.get().into();
    Psn: |bits| Psn::new(bits as u32), |psn: Psn| psn.get().into();
    Pkey: |bits| Pkey(bits as u16), |pkey: Pkey| pkey.0.into();
    CommId: |bits| CommId(bits as u32), |id: CommId| id.0.into();
    ServiceId: |bits| ServiceId(bits as u64), |id: ServiceId| id.0.into();
    Ipv6Addr: Ipv6Addr::from_bits, Ipv6Addr::to_bits;
    IpAddr: |bits| ip::address_of(u128::to_be_bytes(bits)),
        |address| u128::from_be_bytes(ip::gid_of(address));
}
