//! The two 32-bit CRCs of the trailers, and arithmetic modulo their polynomials.
//!
//! A polynomial is a word in which bit 31 is x^0.

use super::ip::Protocol;

/// The polynomial 1.
pub const ONE: u32 = 1 << 31;
/// The polynomial x.
pub const X: u32 = ONE >> 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crc {
    /// Ethernet's CRC-32.
    Ieee,
    /// CRC-32C.
    Castagnoli,
}

impl Crc {
    pub fn of(protocol: Protocol) -> Self {
        match protocol {
            Protocol::Roce => Self::Ieee,
            Protocol::UetUdp | Protocol::UetIp => Self::Castagnoli,
        }
    }

    /// The CRC of a message whose start has the CRC `value`, and whose rest is `bytes`. That of no bytes is 0.
    #[inline]
    pub fn append(self, value: u32, bytes: &[u8]) -> u32 {
        match self {
            Self::Ieee => {
                let mut hasher = crc32fast::Hasher::new_with_initial(value);
                hasher.update(bytes);
                hasher.finalize()
            }
            Self::Castagnoli => crc32c::crc32c_append(value, bytes),
        }
    }

    /// Without its x^32.
    const fn polynomial(self) -> u32 {
        match self {
            Self::Ieee => 0xedb8_8320,
            Self::Castagnoli => 0x82f6_3b78,
        }
    }

    pub const fn inverse_of_x(self) -> u32 {
        self.polynomial() << 1 | 1
    }

    pub const fn multiply(self, mut a: u32, mut b: u32) -> u32 {
        let mut product = 0;
        while a != 0 {
            product ^= b * (a >> 31);
            a <<= 1;
            b = (b >> 1) ^ (self.polynomial() * (b & 1));
        }
        product
    }

    pub const fn power(self, mut base: u32, mut exponent: usize) -> u32 {
        let mut product = ONE;
        while exponent != 0 {
            if exponent & 1 == 1 {
                product = self.multiply(product, base);
            }
            (base, exponent) = (self.multiply(base, base), exponent >> 1);
        }
        product
    }
}
