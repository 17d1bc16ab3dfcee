//! Why an access to memory was refused, and the words for it.

use super::types::Access;
use crate::memory::{Hole, LostPage, Recalled, Region, Unreachable};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessError {
    UnknownKey {
        key: u64,
    },
    Rights {
        key: u64,
        needed: Access,
        granted: Access,
    },
    Range {
        key: u64,
        address: u64,
        len: u64,
        start: u64,
        size: u64,
    },
    Qp {
        key: u64,
        allowed: u32,
    },
    Job {
        key: u64,
        allowed: u32,
    },
    /// The program has given up a page of the `size` bytes at `start`.
    Lost {
        key: u64,
        start: u64,
        size: u64,
        page: LostPage,
    },
    /// In an on-demand region.
    Hole {
        key: u64,
        hole: Hole,
    },
    Changing {
        key: u64,
    },
    /// In a zero-based region, an SGE's address is both an offset and a virtual address.
    Ambiguous {
        key: u64,
        address: u64,
    },
    /// The fault lies with the peer's loan, and the data has to come again as packets.
    Recalled,
}

impl From<Recalled> for AccessError {
    fn from(Recalled: Recalled) -> Self {
        Self::Recalled
    }
}

impl AccessError {
    #[cold]
    pub(super) fn of(key: u64, memory: &Region, why: Unreachable) -> Self {
        match why {
            Unreachable::Outside => Self::UnknownKey { key },
            Unreachable::Lost(page) => {
                Self::Lost { key, start: memory.address(), size: memory.len(), page }
            }
            Unreachable::Hole(hole) => Self::Hole { key, hole },
            Unreachable::Changing => Self::Changing { key },
        }
    }
}

impl fmt::Display for AccessError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::UnknownKey { key } => write!(f, "key {key:#x} is not a live key of the QP's PD"),
            Self::Rights { key, needed, granted } => {
                write!(f, "key {key:#x} lacks {}; it has {granted}", needed - granted)
            }
            Self::Range { key, address, len, start, size } => write!(
                f,
                "{address:#x}..{:#x} is outside {start:#x}..{:#x}, the region of key {key:#x}",
                address.wrapping_add(len),
                start.wrapping_add(size)
            ),
            Self::Qp { key, allowed } => write!(f, "key {key:#x} works only on QP {allowed:#x}"),
            Self::Job { key, allowed } => write!(f, "key {key:#x} works only in job {allowed}"),
            Self::Lost { key, start, size, page } => write!(
                f,
                "the region of key {key:#x} is {start:#x}..{:#x}, and {page}",
                start + size
            ),
            Self::Hole { key, hole } => {
                write!(f, "the region of key {key:#x} is on demand, and {hole}")
            }
            Self::Changing { key } => {
                write!(f, "a call that may give up the pages of key {key:#x} does not end")
            }
            Self::Recalled => f.write_str("the peer's memory can no longer be read"),
            Self::Ambiguous { key, address } => write!(
                f,
                "{address:#x} could be an offset or an address in the zero-based region of key \
                 {key:#x}; register the buffer again without IBV_ACCESS_ZERO_BASED for local use"
            ),
        }
    }
}
