//! What RoCE and UET have in common when they send descriptors to a process on the same device.
//!
//! A descriptor stands for a run of packets, and only ever does what those would have done. One that
//! its target cannot execute as it is gets *declined*, and its message comes again as packets. So
//! each error is found and reported by the code that handles the wire.

use super::{Form, NotSent, Packet, PacketSink, Path};
use crate::host::counters::Counter;
use crate::memory::{Borrowed, CopyRun, Incoming, Loan, Source};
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
    (qp, loan): (&Qp, &Loan),
) -> Result<(), NotSent<E>> {
    sink.send_descriptor(path, Form::Loan, descriptor, size_of::<Loan>(), |dest| {
        dest.copy_from(loan.as_bytes().into());
        Ok(())
    })?;
    qp.pd.adapter().counters.add(Counter::TxBytes, loan.len().into());
    Ok(())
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

/// Takes short records. Its methods return false if they cannot do that at once.
pub trait ShortSink {
    /// Appends a record that is longer than [`FIRST_LINE`].
    fn push(&self, bytes: &[u8]) -> bool;

    /// Appends the first `len` bytes of `line`.
    fn push_line(&self, line: &[u8; FIRST_LINE], len: usize) -> bool {
        self.push(&line[..len])
    }
}

/// Pushes records to a sink, which comes with a run for their payloads if it neither allocates nor waits.
pub type Fill<'a> = &'a mut dyn FnMut(&dyn ShortSink, Option<&mut CopyRun>) -> bool;

/// Our end of a ring whose reader takes descriptors. It must not be used while a [`PacketSink`] is.
pub trait ShortWriter: ShortSink + Send + Sync {
    /// Lets `fill` push records that share one lock and one fence. Returns false if the ring is
    /// busy, or else what `fill` does.
    fn push_many(&self, fill: Fill<'_>) -> bool;

    /// Says that an ACK is about to follow, so that its cache line comes while the request is executed.
    fn prefetch(&self) {}

    /// Whether its reader has ended.
    fn is_gone(&self) -> bool;
}

/// Has `send` push a record `count` times, unless it fails.
#[inline(always)]
pub fn send_each(
    writer: &dyn ShortWriter,
    count: u64,
    mut send: impl FnMut(&dyn ShortSink, Option<&mut CopyRun>) -> Option<()>,
) -> Option<()> {
    match count {
        0 => Some(()),
        1 => send(writer, None),
        _ => send_many(writer, count, send).then_some(()),
    }
}

#[inline(never)]
fn send_many(
    writer: &dyn ShortWriter,
    count: u64,
    mut send: impl FnMut(&dyn ShortSink, Option<&mut CopyRun>) -> Option<()>,
) -> bool {
    writer.push_many(&mut |sink, mut run| {
        (0..count).all(|_| send(sink, run.as_deref_mut()).is_some())
    })
}

/// Sends a descriptor and the `len` bytes of `payload`, at most [`MAX_SHORT_DATA`]. Returns false if it
/// has not.
#[inline(always)]
pub fn send_short<D: IntoBytes + Immutable>(
    sink: &dyn ShortSink,
    descriptor: D,
    (qp, payload, len): (&Qp, Payload<'_>, usize),
    run: Option<&mut CopyRun>,
) -> bool {
    #[inline(never)]
    fn send_longer(
        sink: &dyn ShortSink,
        descriptor: &[u8],
        qp: &Qp,
        (payload, len): (Payload<'_>, usize),
        run: Option<&mut CopyRun>,
    ) -> bool {
        let mut bytes = [0; FIRST_LINE + MAX_SHORT_DATA as usize];
        let bytes = &mut bytes[..descriptor.len() + len];
        let (head, data) = bytes.split_at_mut(descriptor.len());
        head.copy_from_slice(descriptor);
        payload.read_short(qp, data, run) && sink.push(bytes)
    }

    let (mut line, total) = (line_of(&descriptor), size_of::<D>() + len);
    match line.get_mut(size_of::<D>()..total) {
        Some(data) => payload.read_short(qp, data, run) && sink.push_line(&line, total),
        None => send_longer(sink, &line[..size_of::<D>()], qp, (payload, len), run),
    }
}

/// Sends a descriptor alone.
#[inline(always)]
pub fn send_bare<D: IntoBytes + Immutable>(sink: &dyn ShortSink, descriptor: D) -> bool {
    sink.push_line(&line_of(&descriptor), size_of::<D>())
}

#[inline(always)]
fn line_of<D: IntoBytes + Immutable>(descriptor: &D) -> [u8; FIRST_LINE] {
    let mut line = [0; FIRST_LINE];
    line[..size_of::<D>()].copy_from_slice(descriptor.as_bytes());
    line
}
