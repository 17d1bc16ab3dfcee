//! What RoCE and UET have in common when they send descriptors to a process on the same device.
//!
//! A descriptor stands for a run of packets, and only ever does what those would have done. One that
//! its target cannot execute as it is gets *declined*, and its message comes again as packets. So
//! each error is found and reported by the code that handles the wire.

use super::{Form, NotSent, Packet, PacketSink, Path};
use crate::memory::{Borrowed, Incoming, Loan, Source};
use crate::verbs::{Payload, Qp};
use crate::wire::local::MAX_SHORT_DATA;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A shorter run is copied through the ring sooner than the kernel could start on it.
pub const LEAST_LOAN: u32 = 64 << 10;

/// What follows a descriptor.
#[derive(Clone, Copy, Debug)]
pub enum Body<'a> {
    Data(Source<'a>),
    Loan(Borrowed<'a>),
}

impl<'a> Body<'a> {
    /// `None` if it is malformed.
    #[inline(always)]
    pub fn of(packet: &Packet<'a>, descriptor_len: usize) -> Option<Self> {
        let bytes = packet.bytes.slice(descriptor_len..packet.bytes.len());
        match packet.form {
            Form::Loan => Borrowed::parse(packet.lender?, bytes).map(Self::Loan),
            _ => Some(Self::Data(bytes)),
        }
    }

    #[inline(always)]
    pub fn data(&self) -> Incoming<'_> {
        match self {
            Self::Data(source) => Incoming::Here(*source),
            Self::Loan(borrowed) => Incoming::Lent(borrowed),
        }
    }
}

pub fn send_loan<E>(
    sink: &mut impl PacketSink,
    path: &Path,
    descriptor: &[u8],
    loan: &Loan,
) -> Result<(), NotSent<E>> {
    sink.send_descriptor(path, Form::Loan, descriptor, size_of::<Loan>(), |dest| {
        dest.copy_from(loan.as_bytes().into());
        Ok(())
    })
}

/// The bytes of a record that share a cache line with its stamp.
pub const FIRST_LINE: usize = 48;

/// Tells the rings that a process has ever read apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RingId(pub u64);

impl RingId {
    pub const NONE: Self = Self(0);
}

/// A descriptor that is still in its ring. It has no envelope, so only a transport that has already
/// had one from that ring can tell who has sent it.
#[derive(Clone, Copy, Debug)]
pub struct Short<'a> {
    pub ring: RingId,
    /// The writer can still change them.
    pub bytes: Source<'a>,
}

impl<'a> Short<'a> {
    /// Takes a private copy of the next bytes.
    #[inline(always)]
    pub fn read<T: FromBytes + IntoBytes>(&mut self) -> Option<T> {
        let (mut value, len) = (T::new_zeroed(), self.bytes.len());
        if len < size_of::<T>() {
            return None;
        }
        self.bytes.slice(0..size_of::<T>()).read_start(value.as_mut_bytes());
        self.bytes = self.bytes.slice(size_of::<T>()..len);
        Some(value)
    }
}

/// Our end of a ring whose reader takes descriptors. It must not be used while a [`PacketSink`] is.
pub trait ShortWriter: Send + Sync {
    /// Appends the first `len` bytes of `line`. Returns false if it cannot do that at once. The reader
    /// may not see a record until one `is_last`.
    fn push_line(&self, line: &[u8; FIRST_LINE], len: usize, is_last: bool) -> bool;

    /// The same for a record that is longer.
    fn push(&self, bytes: &[u8], is_last: bool) -> bool;

    /// Lets the reader see all records, when the one that was to be the last does not come.
    fn flush(&self);

    /// Whether its reader has ended.
    fn is_gone(&self) -> bool;
}

/// Sends a descriptor and the `len` bytes of `payload`, at most [`MAX_SHORT_DATA`]. Returns false if it
/// has not.
#[inline(always)]
pub fn send_short<D: IntoBytes + Immutable>(
    writer: &dyn ShortWriter,
    descriptor: D,
    (qp, payload, len): (&Qp, Payload<'_>, usize),
    is_last: bool,
) -> bool {
    #[inline(never)]
    fn send_longer(
        writer: &dyn ShortWriter,
        descriptor: &[u8],
        qp: &Qp,
        (payload, len): (Payload<'_>, usize),
        is_last: bool,
    ) -> bool {
        let mut bytes = [0; FIRST_LINE + MAX_SHORT_DATA as usize];
        let bytes = &mut bytes[..descriptor.len() + len];
        let (head, data) = bytes.split_at_mut(descriptor.len());
        head.copy_from_slice(descriptor);
        payload.read_short(qp, data) && writer.push(bytes, is_last)
    }

    let (mut line, total) = (line_of(&descriptor), size_of::<D>() + len);
    match line.get_mut(size_of::<D>()..total) {
        Some(data) => payload.read_short(qp, data) && writer.push_line(&line, total, is_last),
        None => send_longer(writer, &line[..size_of::<D>()], qp, (payload, len), is_last),
    }
}

/// Sends a descriptor alone, as the last record.
#[inline(always)]
pub fn send_bare<D: IntoBytes + Immutable>(writer: &dyn ShortWriter, descriptor: D) -> bool {
    writer.push_line(&line_of(&descriptor), size_of::<D>(), true)
}

#[inline(always)]
fn line_of<D: IntoBytes + Immutable>(descriptor: &D) -> [u8; FIRST_LINE] {
    let mut line = [0; FIRST_LINE];
    line[..size_of::<D>()].copy_from_slice(descriptor.as_bytes());
    line
}
