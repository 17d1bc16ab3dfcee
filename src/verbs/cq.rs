//! Completion queues.

use super::adapter::{Adapter, Resource, Ticket};
use super::check::CqCheck;
use super::fifo::Fifo;
use super::types::{Event, Notify};
use crate::host::log::warning;
use crate::host::sync::atomic::{
    AtomicBool, AtomicU32, AtomicU64,
    Ordering::{Acquire, Relaxed},
};
use crate::host::sync::{SpinGuard, SpinLock};
use crate::host::{Result, check, clock, ensure, error};
use crate::wire::roce::Srqn;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// `enum ibv_wc_status`
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Status {
    #[default]
    Success = 0,
    LocalLength = 1,
    LocalQpOperation = 2,
    LocalProtection = 4,
    Flushed = 5,
    MwBind = 6,
    BadResponse = 7,
    LocalAccess = 8,
    RemoteInvalidRequest = 9,
    RemoteAccess = 10,
    RemoteOperation = 11,
    RetryExceeded = 12,
    RnrRetryExceeded = 13,
    RemoteInvalidRdRequest = 15,
    General = 21,
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Success => "SUCCESS",
            Self::LocalLength => "LOC_LEN_ERR",
            Self::LocalQpOperation => "LOC_QP_OP_ERR",
            Self::LocalProtection => "LOC_PROT_ERR",
            Self::Flushed => "WR_FLUSH_ERR",
            Self::MwBind => "MW_BIND_ERR",
            Self::BadResponse => "BAD_RESP_ERR",
            Self::LocalAccess => "LOC_ACCESS_ERR",
            Self::RemoteInvalidRequest => "REM_INV_REQ_ERR",
            Self::RemoteAccess => "REM_ACCESS_ERR",
            Self::RemoteOperation => "REM_OP_ERR",
            Self::RetryExceeded => "RETRY_EXC_ERR",
            Self::RnrRetryExceeded => "RNR_RETRY_EXC_ERR",
            Self::RemoteInvalidRdRequest => "REM_INV_RD_REQ_ERR",
            Self::General => "GENERAL_ERR",
        })
    }
}

/// `enum ibv_wc_opcode`
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum CompletionOpcode {
    #[default]
    Send = 0,
    Write = 1,
    Read = 2,
    CompareSwap = 3,
    FetchAdd = 4,
    BindMw = 5,
    LocalInvalidate = 6,
    Flush = 8,
    AtomicWrite = 9,
    Receive = 128,
    ReceiveWriteImmediate = 129,
}

bitflags::bitflags! {
    /// `enum ibv_wc_flags`
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct CompletionFlags: u8 {
        const GRH = 1 << 0;
        const WITH_IMM = 1 << 1;
        const WITH_INV = 1 << 3;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Completion {
    pub wr_id: u64,
    /// The immediate as a number (not in network order), or the invalidated key.
    pub immediate: u64,
    /// Nanoseconds on the monotonic clock, if the CQ was asked for them.
    pub timestamp: u64,
    pub byte_len: u32,
    pub qp_num: u32,
    /// The sender's QP number, or on RU its source id.
    pub src_qp: u32,
    /// On XRC, the [`Completion::tag_of`] its SRQ.
    pub job_id: u32,
    pub status: Status,
    pub opcode: CompletionOpcode,
    pub flags: CompletionFlags,
    pub sl: u8,
    pub slid: u16,
    /// These are zero unless they are undefined.
    pub pkey_index: u8,
    pub dlid_path_bits: u8,
}

impl Completion {
    const XRC: u32 = 1 << 31;

    /// It is neither a job's id nor a QP's number.
    pub fn tag_of(srq: Srqn) -> u32 {
        Self::XRC | srq.get()
    }

    /// Zero unless it is of RU.
    pub fn job(&self) -> u32 {
        if self.job_id & Self::XRC == 0 { self.job_id } else { 0 }
    }

    /// What takes it along as it is destroyed: its XRC SRQ, or else its QP.
    fn owner(&self) -> u32 {
        if self.job_id & Self::XRC == 0 { self.qp_num } else { self.job_id }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct CqOptions {
    pub timestamps: bool,
    /// When full, lose the oldest entry rather than fail.
    pub ignore_overrun: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Armed {
    No,
    Solicited,
    Any,
}

/// How things stood when a CQ was armed.
#[derive(Clone, Copy)]
pub struct Arming {
    /// How many entries had been added when the last was that would have given its event.
    until: u64,
    /// How many events the CQ had given. It wraps.
    pub earlier_events: u32,
}

struct Queue {
    entries: Fifo<Completion>,
    capacity: usize,
    /// The capacity while it is known that a completion needs nothing but its place, or else zero.
    plain_room: usize,
    armed: Armed,
    events: u32,
    /// How many entries had been added when the latest solicited or failed one was.
    urgent_until: u64,
    overrun: bool,
    /// For each QP that was reset or destroyed, how many entries had been added by then. Its
    /// earlier entries are skipped when they come up, so that destroying a QP needs no search.
    forgotten: FxHashMap<u32, u64>,
}

fn is_forgotten(forgotten: &FxHashMap<u32, u64>, completion: &Completion, number: u64) -> bool {
    forgotten.get(&completion.owner()).is_some_and(|&end| number < end)
}

pub struct Cq {
    queue: SpinLock<Queue>,
    /// How many entries were ever added and removed. Written under the lock; they publish no
    /// data, so they are read without it.
    added: AtomicU64,
    removed: AtomicU64,
    /// The last that the program learnt, by a poll or an event, was that the queue is empty.
    seems_empty: AtomicBool,
    /// How many QPs hold completions for it; see `Qp::hold_reports`.
    pub(super) holders: AtomicU32,
    pub(super) check: Option<Box<CqCheck>>,
    options: CqOptions,
    notify: Notify,
    adapter: Arc<Adapter>,
    _ticket: Ticket,
}

impl Cq {
    pub fn new(
        adapter: &Arc<Adapter>,
        size: i64,
        options: CqOptions,
        notify: Notify,
    ) -> Result<Arc<Self>> {
        let (entries, capacity) = allocate(adapter, size)?;
        Ok(Arc::new(Self {
            queue: SpinLock::new(Queue {
                entries,
                capacity,
                plain_room: 0,
                armed: Armed::No,
                events: 0,
                urgent_until: 0,
                overrun: false,
                forgotten: FxHashMap::default(),
            }),
            added: AtomicU64::new(0),
            removed: AtomicU64::new(0),
            seems_empty: AtomicBool::new(false),
            holders: AtomicU32::new(0),
            check: check::is_on().then(Box::default),
            options,
            notify,
            adapter: adapter.clone(),
            _ticket: adapter.take(Resource::Cq, 1)?,
        }))
    }

    pub fn adapter(&self) -> &Arc<Adapter> {
        &self.adapter
    }

    pub fn capacity(&self) -> usize {
        self.queue.lock().capacity
    }

    pub fn resize(&self, size: i64) -> Result<()> {
        let (mut entries, capacity) = allocate(&self.adapter, size)?;
        let mut queue = self.queue.lock();
        self.purge(&mut queue);
        let waiting = queue.entries.len();
        ensure!(waiting as i64 <= size, EINVAL, "{waiting} unpolled completions do not fit {size}");
        entries.append(&mut queue.entries);
        std::mem::swap(&mut queue.entries, &mut entries);
        (queue.capacity, queue.plain_room) = (capacity, 0);
        Ok(())
    }

    /// Asks for one event, at the next completion or the next solicited or failed one.
    ///
    /// One that has come since a poll found nothing counts as the next. IBTA 11.4.2.2 does not ask
    /// for that, but Mellanox's NICs do it, and UCX sleeps without polling again.
    pub fn arm(&self, solicited_only: bool) -> Arming {
        let mut queue = self.queue.lock();
        queue.armed = queue.armed.max(if solicited_only { Armed::Solicited } else { Armed::Any });
        queue.plain_room = 0;
        let until = if queue.armed == Armed::Any { self.next_number() } else { queue.urgent_until };
        let arming = Arming { until, earlier_events: queue.events };
        let forgives = self.adapter.adversary.is_none();
        if forgives && self.seems_empty.load(Relaxed) && self.purge(&mut queue) > 0 {
            let urgent = queue.urgent_until > self.removed.load(Relaxed);
            self.announce(queue, urgent);
        }
        arming
    }

    /// An unpolled completion for which the arming came too late.
    pub fn missed_by(&self, Arming { until, .. }: Arming) -> Option<Completion> {
        let mut queue = (until > self.removed.load(Relaxed)).then(|| self.queue.lock())?;
        let (count, later) = (self.purge(&mut queue), (self.next_number() - until) as usize);
        (later < count).then(|| queue.entries.nth_last(later + 1).copied())?
    }

    /// The completions with lower numbers have been polled.
    pub(super) fn polled(&self) -> u64 {
        self.removed.load(Relaxed)
    }

    /// The number that the next completion gets.
    pub(super) fn next_number(&self) -> u64 {
        self.added.load(Relaxed)
    }

    /// Gives the event for a completion, if one was asked for.
    fn announce(&self, mut queue: SpinGuard<'_, Queue>, urgent: bool) {
        if queue.armed >= if urgent { Armed::Solicited } else { Armed::Any } {
            (queue.armed, queue.events) = (Armed::No, queue.events.wrapping_add(1));
            self.seems_empty.store(false, Relaxed);
            drop(queue);
            (self.notify)(Event::Completion);
        }
    }

    /// How many completions wait to be polled.
    #[inline]
    pub fn backlog(&self) -> u64 {
        self.added.load(Relaxed).saturating_sub(self.removed.load(Relaxed))
    }

    pub fn holds_only(&self, opcode: CompletionOpcode) -> bool {
        self.backlog() == 1
            && self.queue.lock().entries.front().is_some_and(|it| it.opcode == opcode)
    }

    /// Whether a completion is about to come, whose ACK the peer may have already.
    #[inline]
    pub fn expects_completion(&self) -> bool {
        self.holders.load(Acquire) > 0
    }

    /// Whether the completion for which `push` returned this number has been polled.
    #[inline]
    pub fn was_polled(&self, number: u64) -> bool {
        number < self.removed.load(Relaxed)
    }

    /// Passes up to `limit` completions to `take`, which must not block; returns how many.
    #[inline]
    pub fn poll(&self, limit: usize, take: impl FnMut(&Completion)) -> usize {
        if self.backlog() == 0 {
            if !self.seems_empty.load(Relaxed) {
                self.seems_empty.store(true, Relaxed);
                self.check.iter().for_each(|check| check.note_poller());
            }
            return 0;
        }
        self.seems_empty.store(false, Relaxed);
        let count = self.take_entries(limit, take);
        if let Some(check) = &self.check {
            check.after_poll(self);
        }
        count
    }

    #[inline(always)]
    fn take_entries(&self, limit: usize, mut take: impl FnMut(&Completion)) -> usize {
        let mut queue = self.queue.lock();
        if !queue.forgotten.is_empty() {
            return self.poll_past_forgotten(&mut queue, limit, take);
        }
        let mut count = 0;
        while count < limit
            && let Some(completion) = queue.entries.front()
        {
            take(completion);
            queue.entries.advance();
            count += 1;
        }
        self.removed.store(self.removed.load(Relaxed) + count as u64, Relaxed);
        count
    }

    #[cold]
    fn poll_past_forgotten(
        &self,
        queue: &mut Queue,
        limit: usize,
        mut take: impl FnMut(&Completion),
    ) -> usize {
        let (mut count, mut number) = (0, self.removed.load(Relaxed));
        while count < limit
            && let Some(completion) = queue.entries.pop()
        {
            if !is_forgotten(&queue.forgotten, &completion, number) {
                take(&completion);
                count += 1;
            }
            number += 1;
        }
        self.removed.store(number, Relaxed);
        if queue.entries.is_empty() {
            queue.forgotten.clear();
            self.seems_empty.store(count == 0, Relaxed);
        }
        count
    }

    /// Returns the completion's number, or `None` if the CQ has overrun.
    #[inline(always)]
    pub(super) fn push(&self, completion: &Completion, solicited: bool) -> Option<u64> {
        let mut queue = self.queue.lock();
        if queue.entries.len() >= queue.plain_room {
            return self.push_with_care(queue, *completion, solicited);
        }
        let number = self.add(&mut queue, completion);
        if solicited || completion.status != Status::Success {
            queue.urgent_until = number + 1;
        }
        Some(number)
    }

    #[inline(always)]
    fn add(&self, queue: &mut Queue, completion: &Completion) -> u64 {
        queue.entries.push(*completion);
        let number = self.added.load(Relaxed);
        self.added.store(number + 1, Relaxed);
        number
    }

    #[inline(never)]
    fn push_with_care(
        &self,
        mut queue: SpinGuard<'_, Queue>,
        mut completion: Completion,
        solicited: bool,
    ) -> Option<u64> {
        if self.options.timestamps {
            completion.timestamp = clock::now().0;
        }
        let adversary = self.adapter.adversary.as_ref();
        if let Some(adversary) = adversary.filter(|_| completion.status != Status::Success) {
            adversary.spoil(&mut completion);
        }
        if queue.overrun || queue.entries.len() >= queue.capacity {
            queue = self.make_room(queue, completion.qp_num)?;
        }
        let (number, urgent) =
            (self.add(&mut queue, &completion), solicited || completion.status != Status::Success);
        if urgent {
            queue.urgent_until = number + 1;
        }
        let is_plain = queue.armed == Armed::No && !self.options.timestamps && adversary.is_none();
        queue.plain_room = if is_plain { queue.capacity } else { 0 };
        self.announce(queue, urgent);
        Some(number)
    }

    /// For a completion of `qp`; `None` if that overruns the CQ.
    #[cold]
    fn make_room<'a>(
        &self,
        mut queue: SpinGuard<'a, Queue>,
        qp: u32,
    ) -> Option<SpinGuard<'a, Queue>> {
        if !queue.overrun && self.fits(&mut queue, 1) {
            return Some(queue);
        }
        if self.options.ignore_overrun {
            queue.entries.pop();
            self.removed.store(self.removed.load(Relaxed) + 1, Relaxed);
            return Some(queue);
        }
        let (first, capacity) = (!std::mem::replace(&mut queue.overrun, true), queue.capacity);
        queue.plain_room = 0;
        drop(queue);
        if first {
            warning!("QP {qp:#x} overran a CQ of {capacity} entries; poll it or enlarge it");
            (self.notify)(Event::CqError);
        }
        None
    }

    /// Removes the completions of a QP that is reset or destroyed, as NICs do: their `wr_id`s
    /// may be dangling by the time they would be polled. An XRC SRQ gives its tag.
    pub(super) fn forget(&self, owner: u32) {
        let mut queue = self.queue.lock();
        if !queue.entries.is_empty() {
            queue.forgotten.insert(owner, self.added.load(Relaxed));
        }
        if queue.forgotten.len() > queue.entries.len() {
            self.purge(&mut queue);
        }
    }

    /// Whether `count` more completions would fit.
    pub fn has_room(&self, count: usize) -> bool {
        self.fits(&mut self.queue.lock(), count)
    }

    #[inline]
    fn fits(&self, queue: &mut Queue, count: usize) -> bool {
        queue.entries.len() + count <= queue.capacity || self.purge(queue) + count <= queue.capacity
    }

    /// Removes the forgotten entries now, and returns how many others there are.
    fn purge(&self, queue: &mut Queue) -> usize {
        if !queue.forgotten.is_empty() {
            let (Queue { entries, forgotten, .. }, mut number) =
                (&mut *queue, self.removed.load(Relaxed));
            entries.retain(|completion| {
                number += 1;
                !is_forgotten(forgotten, completion, number - 1)
            });
            self.removed.store(number - entries.len() as u64, Relaxed);
            queue.forgotten.clear();
        }
        queue.entries.len()
    }
}

/// Sizes are one less than a power of two, as on most NICs and on Soft-RoCE.
fn allocate(adapter: &Adapter, size: i64) -> Result<(Fifo<Completion>, usize)> {
    let limit = adapter.limits.max_cqe;
    if !(1..=limit.into()).contains(&size) {
        return Err(error!(EINVAL, "cqe is {size}; it must be from 1 to max_cqe, {limit}"));
    }
    let capacity = (size as usize + 1).next_power_of_two() - 1;
    let entries = Fifo::with_capacity(capacity)
        .map_err(|_| error!(ENOMEM, "no memory for {size} entries"))?;
    Ok((entries, capacity))
}
