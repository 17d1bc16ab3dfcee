//! Lending registered memory to another process on this host, which pulls it with one copy.
//!
//! Only a region's owner writes to it, so the lender does nothing but say where the bytes are. It can
//! recall a loan at any time without waiting: a loan names [`Guard`]s in the lender's memory, which the
//! borrower reads before the bytes and again after them.

use super::pull::{Pull, PullError};
use super::{Copier, Dest, Source};
use crate::host::counters::{Counter, PROCESS};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A word whose change recalls the loans that were made under it.
#[derive(Debug, Default)]
pub struct Guard(AtomicU64);

/// Where a guard is, and what it holds while a loan stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Stamp {
    pub(super) address: u64,
    pub(super) value: u64,
}

impl Guard {
    pub const fn of(value: u64) -> Self {
        Self(AtomicU64::new(value))
    }

    /// One that its address never holds again: once it is freed, after an `exec`, or under a reused
    /// process id.
    pub fn unique() -> Self {
        Self::of(crate::host::random())
    }

    #[inline(always)]
    pub(super) fn value(&self) -> u64 {
        self.0.load(Acquire)
    }

    pub fn stamp(&self) -> Stamp {
        Stamp { address: self.0.as_ptr() as u64, value: self.value() }
    }

    /// No store that follows this can be seen by a pull that succeeds.
    #[inline]
    pub fn recall(&self) {
        self.0.fetch_add(1, SeqCst);
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Loan {
    address: u64,
    len: u64,
    /// Of the registration and of the QP.
    stamps: [Stamp; 2],
}

impl Loan {
    /// The most that one loan covers, so that a pull is a bounded step.
    pub const MAX_LEN: u32 = 1 << 20;

    pub(super) fn new(bytes: Range<usize>, stamps: [Stamp; 2]) -> Self {
        Self { address: bytes.start as u64, len: bytes.len() as u64, stamps }
    }

    /// What the loan at the end of a record lends, or 0 if there is none.
    pub fn len_in(record: Source<'_>) -> u32 {
        let (mut loan, end) = ([0; size_of::<Self>()], record.len());
        let loan = record.slice(end.saturating_sub(loan.len())..end).read_start(&mut loan);
        Self::read_from_bytes(loan).map_or(0, |loan| loan.len().min(Self::MAX_LEN))
    }

    pub fn len(&self) -> u32 {
        self.len as u32
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn shortened(self, len: u32) -> Self {
        Self { len: self.len.min(len.into()), ..self }
    }
}

/// A process whose memory we can read. Its id comes from the kernel.
#[derive(Debug)]
pub struct Lender {
    pid: u32,
    is_refused: AtomicBool,
    copier: Arc<Copier>,
}

/// The loan no longer stands, or its bytes cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recalled;

impl Lender {
    /// `None` unless the kernel lets us read a guard of that process.
    pub fn of(pid: u32, sample: Stamp, copier: Arc<Copier>) -> Option<Self> {
        let lender = Self { pid, is_refused: false.into(), copier };
        lender.check([sample; 2]).ok().map(|()| lender)
    }

    #[cfg(any(test, fuzzing))]
    pub fn of_this_process() -> Option<Self> {
        let guard = Guard::unique();
        Self::of(std::process::id(), std::hint::black_box(&guard).stamp(), Arc::default())
    }

    /// Whether the kernel has since refused, as it does once either process changes its user.
    pub fn is_refused(&self) -> bool {
        self.is_refused.load(Relaxed)
    }

    fn check(&self, stamps: [Stamp; 2]) -> Result<(), Recalled> {
        self.read(0, [Dest::empty(), Dest::empty()], stamps)
    }

    fn read(&self, address: u64, parts: [Dest<'_>; 2], stamps: [Stamp; 2]) -> Result<(), Recalled> {
        let outcome = self.copier.pull(Pull { pid: self.pid, address, parts, stamps });
        if outcome == Err(PullError::Refused) {
            self.is_refused.store(true, Relaxed);
        }
        outcome.map_err(|_| Recalled)
    }
}

/// A loan that has reached its borrower.
#[derive(Clone, Copy, Debug)]
pub struct Borrowed<'a> {
    lender: &'a Lender,
    loan: Loan,
}

impl<'a> Borrowed<'a> {
    /// `None` if `bytes` are not a loan.
    pub fn parse(lender: &'a Lender, bytes: Source<'_>) -> Option<Self> {
        let loan = Loan::read_from_bytes(bytes.read_start(&mut [0; size_of::<Loan>() + 1])).ok()?;
        (1..=Loan::MAX_LEN.into()).contains(&loan.len).then_some(Self { lender, loan })
    }

    /// Like [`Dest::deliver`], the end is stored last, and only if the loan still stands.
    fn pull(&self, offset: usize, mut dest: Dest<'_>) -> Result<(), Recalled> {
        let (Loan { address, stamps, .. }, len) = (self.loan, dest.len());
        // The lender's program may long since have put something else there.
        self.lender.check(stamps)?;
        let mut end = [0; 8];
        let end = &mut end[..len.min(8)];
        let parts = [dest.take(len - end.len()), (&mut *end).into()];
        self.lender.read(address.wrapping_add(offset as u64), parts, stamps)?;
        dest.deliver((&*end).into());
        PROCESS.add(Counter::PulledBytes, len as u64);
        Ok(())
    }
}

/// The data that a peer has sent, or lent.
#[derive(Clone, Copy, Debug)]
pub enum Incoming<'a> {
    Here(Source<'a>),
    Lent(&'a Borrowed<'a>),
}

impl Incoming<'_> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        match self {
            Self::Here(source) => source.len(),
            Self::Lent(borrowed) => borrowed.loan.len as usize,
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The data, if it is here and has exactly that length.
    pub fn to_array<const N: usize>(self) -> Option<[u8; N]> {
        let Self::Here(source) = self else { return None };
        source.read_start(&mut [0; N]).try_into().ok().filter(|_| source.len() == N)
    }

    /// Fills `dest` from `offset` on, as [`Dest::deliver`] does. Panics if there are too few bytes.
    #[inline(always)]
    pub fn deliver(self, offset: usize, dest: Dest<'_>) -> Result<(), Recalled> {
        match self {
            Self::Here(source) => {
                let part = source.slice(offset..offset + dest.len());
                dest.deliver(part);
                Ok(())
            }
            Self::Lent(borrowed) => borrowed.pull(offset, dest),
        }
    }
}

impl<'a> From<Source<'a>> for Incoming<'a> {
    #[inline(always)]
    fn from(source: Source<'a>) -> Self {
        Self::Here(source)
    }
}
