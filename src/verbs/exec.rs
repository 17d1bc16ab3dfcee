//! Executing work requests: the rules for access, receives, atomics and receive completions.
//!
//! Every QP type and transport comes here. A transport maps an [`Error`] to its own NAK or return
//! code. `job` is the JobID that an RU request carries.

use super::access_error::AccessError;
use super::address::Sender;
use super::check::stale;
use super::cq::{Completion, CompletionFlags, CompletionOpcode, Status};
use super::keys::Accessor;
use super::observers::Observers;
use super::qp::Qp;
use super::recv::RecvWqe;
use super::send::{Operation, Payload, Remote, SendWqe};
use super::types::{Access, QpType, Sge};
use crate::host::settings::Features;
use crate::memory::{Incoming, Loan, Source};
use std::fmt::{self, Display};
use std::sync::atomic::{self, AtomicU64, Ordering::SeqCst};

/// Why a request of our own fails.
#[derive(Debug)]
pub struct WrError {
    pub status: Status,
    pub reason: String,
}

impl WrError {
    #[cold]
    pub fn new(status: Status, reason: impl Display) -> Self {
        Self { status, reason: reason.to_string() }
    }
}

impl From<AccessError> for WrError {
    fn from(error: AccessError) -> Self {
        Self::new(Status::LocalProtection, error)
    }
}

/// Why a peer's request is not executed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// Nothing has changed, and the peer may try again.
    NoReceive,
    /// The QP's `qp_access_flags` lack this right.
    QpAccess(Access),
    /// The NIC that is imitated lacks it.
    Unsupported(Features),
    RemoteKey(AccessError),
    Misaligned {
        address: u64,
    },
    TooLong {
        len: u32,
    },
    ReceiveTooShort {
        needed: u64,
        capacity: u64,
    },
    ReceiveKey(AccessError),
    Invalidation {
        key: u32,
    },
}

impl Error {
    /// The status of the posted receive, if the error ends it.
    pub fn receive_status(&self) -> Option<Status> {
        match self {
            Self::ReceiveTooShort { .. } => Some(Status::LocalLength),
            Self::ReceiveKey(_) => Some(Status::LocalProtection),
            Self::Invalidation { .. } => Some(Status::LocalAccess),
            _ => None,
        }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoReceive => f.write_str("no receive is posted"),
            Self::QpAccess(needed) => write!(f, "qp_access_flags lack {needed}"),
            Self::Unsupported(feature) => write!(f, "the profile has no {}", feature.noun()),
            Self::RemoteKey(error) | Self::ReceiveKey(error) => error.fmt(f),
            Self::Misaligned { address } => write!(f, "{address:#x} is not aligned for an atomic"),
            Self::TooLong { len } => write!(f, "a read of {len} bytes exceeds max_msg_sz"),
            Self::ReceiveTooShort { needed, capacity } => {
                write!(f, "the message needs at least {needed} bytes; the receive has {capacity}")
            }
            Self::Invalidation { key } => {
                write!(f, "key {key:#x} is not of a type 2 window that this QP may invalidate")
            }
        }
    }
}

/// What happens once, before a request's first packet: its checks, or all of a local operation.
#[inline]
pub fn begin_request(
    qp: &Qp,
    wqe: &SendWqe,
    payload: Payload<'_>,
    mtu: u32,
) -> Result<(), WrError> {
    let (len, limit) = (wqe.len, qp.pd.adapter().limits.max_msg_size);
    let wrong_length =
        |rule| WrError::new(Status::LocalLength, format_args!("{len} bytes; {rule}"));
    match &wqe.wr.operation {
        Operation::Bind(bind) => {
            let bound = qp.pd.keys_mut().bind(bind, qp.number);
            bound.map_err(|error| WrError::new(Status::MwBind, error))
        }
        &Operation::LocalInvalidate { key } => {
            qp.pd.keys_mut().invalidate(key, qp.number).map_err(|error| {
                let is_foreign = error.errno() == libc::EACCES;
                WrError::new(
                    if is_foreign { Status::MwBind } else { Status::LocalQpOperation },
                    error,
                )
            })
        }
        Operation::CompareSwap { .. }
        | Operation::FetchAdd { .. }
        | Operation::AtomicWrite { .. }
            if len != 8 =>
        {
            Err(wrong_length(format_args!("an atomic has 8")))
        }
        _ if len > limit => Err(wrong_length(format_args!("max_msg_sz is {limit}"))),
        // A NIC needs the keys of a read or an atomic only for the answer, so the target acts first.
        operation if operation.fetches() => Ok(()),
        // A single packet's keys are checked as it is filled.
        _ if len > mtu => Ok(qp.pd.keys().check_local(payload.sges(), Access::empty())?),
        _ => Ok(()),
    }
}

/// The memory that a whole write or read names.
#[derive(Clone, Copy, Debug, Default)]
pub struct Range {
    pub key: u64,
    pub address: u64,
    pub len: u32,
}

impl Range {
    /// Without its first `len` bytes.
    #[inline]
    pub fn after(self, len: u32) -> Self {
        Self { address: self.address.wrapping_add(len.into()), len: self.len - len, ..self }
    }
}

#[inline]
fn accessor(qp: &Qp, job: Option<u32>, needed: Access) -> Result<Accessor, Error> {
    if !qp.attr.access.contains(needed) {
        return Err(Error::QpAccess(needed));
    }
    Ok(Accessor { qp: qp.number, job })
}

fn require(qp: &Qp, feature: Features) -> Result<(), Error> {
    if qp.pd.adapter().limits.has(feature) { Ok(()) } else { Err(Error::Unsupported(feature)) }
}

/// Stores `data` at `offset` of a write, within which it must lie. Each part checks the whole
/// range, so a refused write changes nothing. An empty write's key is ignored (IBTA C9-88).
#[inline]
pub fn write(
    qp: &Qp,
    job: Option<u32>,
    range: Range,
    offset: u32,
    data: Incoming<'_>,
) -> Result<(), Error> {
    let (Range { key, address, len }, needed) = (range, Access::REMOTE_WRITE);
    let by = accessor(qp, job, needed)?;
    if len == 0 {
        return Ok(());
    }
    let (offset, data) = match &qp.observers {
        Some(observers) => observe_write(qp, observers, by, range, (offset, data))?,
        None => (offset, data),
    };
    let bytes = ((address, len.into()), offset as usize..offset as usize + data.len());
    let stored = qp.pd.keys().write_remote(key, bytes, needed, by, |dest| data.deliver(0, dest));
    stored.and_then(|delivered| Ok(delivered?)).map_err(Error::RemoteKey)
}

/// Gives what is left to store, and its offset.
#[cold]
fn observe_write<'a>(
    qp: &Qp,
    observers: &Observers,
    by: Accessor,
    range: Range,
    (offset, data): (u32, Incoming<'a>),
) -> Result<(u32, Incoming<'a>), Error> {
    let (Range { key, address, len }, adapter) = (range, qp.pd.adapter());
    if offset == 0 || qp.kind == QpType::Ru {
        observers.on_write(qp, range);
    }
    let (Some(adversary), Incoming::Here(data)) = (&adapter.adversary, data) else {
        return Ok((offset, data));
    };
    let (keys, needed) = (qp.pd.keys(), Access::REMOTE_WRITE);
    let bytes = ((address, len.into()), offset as usize..offset as usize + data.len());
    keys.write_remote(key, bytes, needed, by, |_| ()).map_err(Error::RemoteKey)?;
    let late = match keys.relaxed_part(key, address + u64::from(offset), data.len() as u64) {
        Some(place) => adversary.put_off(place, data),
        None => {
            adapter.finish_stores();
            0
        }
    };
    Ok((offset + late as u32, data.slice(late..data.len()).into()))
}

/// The same as [`write`] at offset 0, by the key that the QP has used last. Returns false if that would fail.
#[inline(always)]
pub fn write_short(qp: &Qp, job: Option<u32>, range: Range, data: Source<'_>) -> bool {
    #[inline(never)]
    fn write_and_remember(qp: &Qp, job: Option<u32>, range: Range, data: Source<'_>) -> bool {
        let last = &qp.keys_after_observers().remote_write;
        if let Some(observers) = &qp.observers {
            observers.on_write(qp, range);
            if last.deliver(range.key, (range.address, range.len), data) {
                return true;
            }
        }
        last.set(qp.pd.keys().known_remote_write(range.key, qp.number));
        write(qp, job, range, 0, data.into()).is_ok()
    }

    accessor(qp, job, Access::REMOTE_WRITE).is_ok()
        && (qp.last_keys.remote_write.deliver(range.key, (range.address, range.len), data)
            || write_and_remember(qp, job, range, data))
}

/// Makes the checks of [`write`], and stores nothing.
pub fn check_write(qp: &Qp, job: Option<u32>, range: Range) -> Result<(), Error> {
    write(qp, job, range, 0, Source::EMPTY.into())
}

/// Checks a read, and shows its bytes to `take`, which must not allocate.
#[inline]
pub fn read<T>(
    qp: &Qp,
    job: Option<u32>,
    range: Range,
    take: impl FnOnce(Source<'_>) -> T,
) -> Result<T, Error> {
    read_part(qp, job, range, 0..range.len as usize, take)
}

/// Makes the checks of [`read`] alone.
pub fn check_read(qp: &Qp, job: Option<u32>, range: Range) -> Result<(), Error> {
    read_part(qp, job, range, 0..0, |_| ())
}

/// Checks a whole read, and shows a `part` that lies within it.
#[inline]
pub fn read_part<T>(
    qp: &Qp,
    job: Option<u32>,
    range: Range,
    part: std::ops::Range<usize>,
    take: impl FnOnce(Source<'_>) -> T,
) -> Result<T, Error> {
    let (Range { key, address, len }, needed) = (range, Access::REMOTE_READ);
    let by = accessor(qp, job, needed)?;
    if len > qp.pd.adapter().limits.max_msg_size {
        return Err(Error::TooLong { len });
    }
    if len == 0 {
        return Ok(take(Source::EMPTY));
    }
    let bytes = ((address, len.into()), part);
    qp.pd.keys().read_remote(key, bytes, needed, by, take).map_err(Error::RemoteKey)
}

/// Lends the bytes of a read. `None` if they have to be copied, or if [`read`] would refuse.
pub fn lend(qp: &Qp, job: Option<u32>, range: Range) -> Option<Loan> {
    let (by, guard) = (accessor(qp, job, Access::REMOTE_READ).ok()?, qp.loan_guard());
    qp.pd.keys().lend_remote(range.key, (range.address, range.len.into()), by, guard)
}

#[derive(Clone, Copy, Debug)]
pub enum Atomic {
    FetchAdd(u64),
    CompareSwap { compare: u64, swap: u64 },
    Write(u64),
}

/// Returns what the word held before.
pub fn atomic(qp: &Qp, job: Option<u32>, remote: Remote, atomic: Atomic) -> Result<u64, Error> {
    let is_write = matches!(atomic, Atomic::Write(_));
    require(qp, if is_write { Features::ATOMIC_WRITE } else { Features::ATOMICS })?;
    let needed = if is_write { Access::REMOTE_WRITE } else { Access::REMOTE_ATOMIC };
    let (by, Remote { address, key }) = (accessor(qp, job, needed)?, remote);
    if !address.is_multiple_of(8) {
        return Err(Error::Misaligned { address });
    }
    qp.pd.adapter().finish_stores();
    let apply = |word: &AtomicU64| match atomic {
        Atomic::FetchAdd(add) => word.fetch_add(add, SeqCst),
        Atomic::CompareSwap { compare, swap } => {
            word.compare_exchange(compare, swap, SeqCst, SeqCst).unwrap_or_else(|found| found)
        }
        Atomic::Write(value) => word.swap(value, SeqCst),
    };
    let original = qp
        .pd
        .keys()
        .write_remote(key, ((address, 8), 0..8), needed, by, |dest| dest.into_atomic().map(apply));
    original.map_err(Error::RemoteKey)?.ok_or(Error::Misaligned { address })
}

/// Earlier writes are already in memory, so a flush is a fence. `needed` is its placement type.
pub fn flush(qp: &Qp, range: Range, needed: Access, is_whole_region: bool) -> Result<(), Error> {
    require(qp, Features::FLUSH)?;
    let (by, keys) = (accessor(qp, None, needed)?, qp.pd.keys());
    let whole = keys.remote_extent(range.key).filter(|_| is_whole_region);
    let extent = whole.unwrap_or((range.address, range.len.into()));
    keys.read_remote(range.key, (extent, 0..0), needed, by, |_| ()).map_err(Error::RemoteKey)?;
    atomic::fence(SeqCst);
    Ok(())
}

pub fn invalidate(qp: &Qp, key: u32) -> Result<(), Error> {
    qp.pd.keys_mut().invalidate(key, qp.number).map_err(|_| Error::Invalidation { key })
}

/// What ends a message that takes a receive or has an immediate.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delivery {
    pub is_write: bool,
    pub len: u32,
    pub immediate: Option<u64>,
    pub invalidated: Option<u32>,
    /// The sender's QP number, or on RU its source id.
    pub src_qp: u32,
    pub job_id: u32,
    pub is_solicited: bool,
    /// On UD.
    pub sender: Sender,
}

/// The posted receive that an arriving message uses, once it has taken one.
#[derive(Debug, Default)]
pub struct Receive {
    wqe: Option<RecvWqe>,
    /// Its entries, if it has several.
    list: Vec<Sge>,
}

impl Receive {
    #[inline]
    pub fn is_claimed(&self) -> bool {
        self.wqe.is_some()
    }

    /// Takes the next posted receive, unless it has one.
    #[inline]
    pub fn claim(&mut self, qp: &mut Qp) -> Result<&[Sge], Error> {
        let wqe = match &mut self.wqe {
            Some(wqe) => wqe,
            none => {
                let wqe = none.insert(qp.take_receive().ok_or(Error::NoReceive)?);
                qp.observers.iter().for_each(|it| it.on_receive_taken(qp, wqe));
                if wqe.list_len > 0 {
                    self.list = qp.spare_lists.pop().unwrap_or_default();
                    std::mem::swap(&mut self.list, &mut qp.taken_list);
                }
                wqe
            }
        };
        Ok(if wqe.list_len == 0 { std::slice::from_ref(&wqe.sge) } else { &self.list })
    }

    /// Returns the `wr_id` of the claimed receive.
    #[inline(always)]
    pub fn end(&mut self, qp: &mut Qp) -> Option<u64> {
        let wqe = self.wqe.take()?;
        if wqe.list_len > 0 {
            qp.spare_lists.push(std::mem::take(&mut self.list));
        }
        Some(wqe.wr_id)
    }

    /// Stores `data` at `offset` of a message that has at least `needed` bytes.
    #[inline]
    pub fn store(
        &mut self,
        qp: &mut Qp,
        offset: u32,
        data: Incoming<'_>,
        needed: u64,
    ) -> Result<(), Error> {
        let sges = self.claim(qp)?;
        let capacity = Sge::total(sges);
        if needed > capacity {
            return Err(Error::ReceiveTooShort { needed, capacity });
        }
        let stored = qp.receive_pd().keys().scatter(sges, offset.into(), data);
        stored.map_err(|error| {
            self.wqe.inspect(|wqe| stale::on_failed_receive(qp.number, wqe, &error));
            Error::ReceiveKey(error)
        })
    }

    /// Stores all of a short send, and gives the `wr_id` for [`complete`]. After `None`, `store` would
    /// fail.
    #[inline(always)]
    pub fn store_short(&mut self, qp: &mut Qp, data: Source<'_>) -> Option<u64> {
        if !self.is_claimed()
            && let Some(wr_id) = qp.fill_receive(data)
        {
            return Some(wr_id);
        }
        self.store_and_remember(qp, data)
    }

    #[inline(never)]
    fn store_and_remember(&mut self, qp: &mut Qp, data: Source<'_>) -> Option<u64> {
        if let [only] = self.claim(qp).ok()? {
            let last = &qp.keys_after_observers().receive;
            if last.deliver(only.key, (only.address, only.len), data) {
                return self.end(qp);
            }
            last.set(qp.receive_pd().keys().known_receive(only.key));
        }
        self.store(qp, 0, data.into(), data.len() as u64).ok()?;
        self.end(qp)
    }

    /// On RU, a write with an immediate may complete without having claimed a receive.
    #[inline]
    pub fn complete(&mut self, qp: &mut Qp, delivery: Delivery) {
        let wr_id = self.end(qp).unwrap_or(0);
        complete(qp, wr_id, delivery);
    }

    /// Ends the claimed receive with an error, and says why.
    #[cold]
    pub fn fail(&mut self, qp: &mut Qp, status: Status, reason: impl Display) {
        let Some(wr_id) = self.end(qp) else { return };
        qp.explain(wr_id, status, format_args!("{reason}"));
        qp.fail_receive(wr_id, status);
    }

    pub fn flush(&mut self, qp: &mut Qp) {
        if let Some(wr_id) = self.end(qp) {
            qp.fail_receive(wr_id, Status::Flushed);
        }
    }

    /// Makes the claimed receive the next to be taken again: its message has failed through no
    /// fault of the receive's.
    pub fn give_back(&mut self, qp: &mut Qp) {
        if let Some(wqe) = self.wqe {
            qp.put_back_receive(wqe, &self.list);
            self.end(qp);
        }
    }
}

/// Reports a receive that has ended well.
#[inline(always)]
pub fn complete(qp: &mut Qp, wr_id: u64, delivery: Delivery) {
    let Delivery { is_write, immediate, invalidated, sender, .. } = delivery;
    let mut flags = CompletionFlags::empty();
    flags.set(CompletionFlags::WITH_IMM, immediate.is_some());
    flags.set(CompletionFlags::WITH_INV, invalidated.is_some());
    flags.set(CompletionFlags::GRH, sender.has_grh);
    let completion = Completion {
        wr_id,
        opcode: if is_write {
            CompletionOpcode::ReceiveWriteImmediate
        } else {
            CompletionOpcode::Receive
        },
        byte_len: delivery.len,
        immediate: immediate.or(invalidated.map(u64::from)).unwrap_or(0),
        src_qp: delivery.src_qp,
        job_id: delivery.job_id,
        slid: sender.slid,
        sl: sender.sl,
        flags,
        ..Completion::default()
    };
    qp.complete_receive(completion, delivery.is_solicited);
}
