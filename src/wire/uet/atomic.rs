//! The extension and the operands that follow the request header of an atomic.

use super::ses::ReturnCode;

const SUM: u8 = 0x02;
const SWAP_IF_EQUAL: u8 = 0x0d;
/// Both operations do the same to signed and to unsigned words.
const I64: u8 = 0x06;
const U64: u8 = 0x07;

/// The extension, and two operands that are right-aligned in 16 bytes each.
pub const MAX_LEN: usize = 4 + 2 * 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    Sum(u64),
    SwapIfEqual { compare: u64, swap: u64 },
}

impl Atomic {
    /// `length` is the request's, which counts the operands alone.
    pub fn parse(bytes: &[u8], length: u32) -> Result<Self, ReturnCode> {
        let (&[operation, datatype, ..], operands) =
            bytes.split_first_chunk::<4>().ok_or(ReturnCode::ATOMIC_SIZE)?;
        let word = |at: usize| u64::from_be_bytes(std::array::from_fn(|i| operands[at + i]));
        match (operation, datatype, length, operands.len()) {
            (SUM, I64 | U64, 8, 8) => Ok(Self::Sum(word(0))),
            (SWAP_IF_EQUAL, I64 | U64, 32, 32) => {
                Ok(Self::SwapIfEqual { compare: word(8), swap: word(24) })
            }
            (SUM | SWAP_IF_EQUAL, I64 | U64, ..) => Err(ReturnCode::ATOMIC_SIZE),
            (SUM | SWAP_IF_EQUAL, ..) => Err(ReturnCode::ATOMIC_DATATYPE),
            _ => Err(ReturnCode::ATOMIC_OPERATION),
        }
    }
}
