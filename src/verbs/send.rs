//! Send work requests, and the storage for those that are posted.

use super::access_error::AccessError;
use super::adapter::Pd;
use super::address::AddressVector;
use super::cq::{Completion, CompletionOpcode};
use super::mw::Bind;
use super::qp::{Qp, QpCaps};
use super::ru::RuAddress;
use super::types::{Access, QpType, Sge};
use crate::host::settings::Features;
use crate::host::{Result, ensure, error};
use crate::memory::{CopyRun, Dest, Incoming, Loan, Source};
use crate::wire::roce::Srqn;

bitflags::bitflags! {
    /// `enum ibv_send_flags`
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SendFlags: u32 {
        const FENCE = 1 << 0;
        const SIGNALED = 1 << 1;
        const SOLICITED = 1 << 2;
        const INLINE = 1 << 3;
        const SGE64 = 1 << 5;
        const DELIVERY_COMPLETE = 1 << 6;
    }
}

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: u64,
}

/// Immediates are numbers, not bytes in network order; a 32-bit one is the low half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send {
        immediate: Option<u64>,
    },
    SendInvalidate {
        key: u32,
    },
    Write {
        remote: Remote,
        immediate: Option<u64>,
    },
    Read {
        remote: Remote,
    },
    CompareSwap {
        remote: Remote,
        compare: u64,
        swap: u64,
    },
    FetchAdd {
        remote: Remote,
        add: u64,
    },
    /// Its eight bytes are the request's data, inline or not.
    AtomicWrite {
        remote: Remote,
    },
    /// `placement` is `enum ibv_placement_type`, `selectivity` `enum ibv_selectivity_level`.
    Flush {
        remote: Remote,
        len: u32,
        placement: u8,
        selectivity: u8,
    },
    LocalInvalidate {
        key: u32,
    },
    Bind(Bind),
}

impl Operation {
    pub fn completion_opcode(&self) -> CompletionOpcode {
        match self {
            Self::Send { .. } | Self::SendInvalidate { .. } => CompletionOpcode::Send,
            Self::Write { .. } => CompletionOpcode::Write,
            Self::Read { .. } => CompletionOpcode::Read,
            Self::CompareSwap { .. } => CompletionOpcode::CompareSwap,
            Self::FetchAdd { .. } => CompletionOpcode::FetchAdd,
            Self::AtomicWrite { .. } => CompletionOpcode::AtomicWrite,
            Self::Flush { .. } => CompletionOpcode::Flush,
            Self::LocalInvalidate { .. } => CompletionOpcode::LocalInvalidate,
            Self::Bind(_) => CompletionOpcode::BindMw,
        }
    }

    /// The table of ibv_post_send(3), and RU's.
    #[inline(always)]
    pub fn is_valid_on(&self, kind: QpType) -> bool {
        match self {
            _ if kind.sends_as_rc() => true,
            Self::Send { .. } => kind != QpType::XrcRecv,
            Self::Write { .. } => matches!(kind, QpType::Uc | QpType::Ru),
            Self::Read { .. } => kind == QpType::Ru,
            _ => self.is_local() && kind == QpType::Uc,
        }
    }

    /// Whether it sends nothing.
    #[inline(always)]
    pub fn is_local(&self) -> bool {
        matches!(self, Self::LocalInvalidate { .. } | Self::Bind(_))
    }

    /// What a NIC must have for it, beyond its type of QP.
    #[inline(always)]
    pub fn feature(&self) -> Option<Features> {
        match self {
            Self::CompareSwap { .. } | Self::FetchAdd { .. } => Some(Features::ATOMICS),
            Self::AtomicWrite { .. } => Some(Features::ATOMIC_WRITE),
            Self::Flush { .. } => Some(Features::FLUSH),
            _ => None,
        }
    }

    #[inline]
    pub fn remote(&self) -> Option<Remote> {
        match *self {
            Self::Write { remote, .. }
            | Self::Read { remote }
            | Self::CompareSwap { remote, .. }
            | Self::FetchAdd { remote, .. }
            | Self::AtomicWrite { remote }
            | Self::Flush { remote, .. } => Some(remote),
            _ => None,
        }
    }

    /// Whether its data is where the answer goes.
    #[inline]
    pub fn fetches(&self) -> bool {
        matches!(self, Self::Read { .. } | Self::CompareSwap { .. } | Self::FetchAdd { .. })
    }
}

/// Whom a request is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// The peer of an RC or UC QP.
    Connected,
    /// The SRQ that a request on XRC is for.
    Srq(Srqn),
    Datagram {
        vector: AddressVector,
        /// The [`Pd::id`] of the address handle.
        pd: usize,
        qpn: u32,
        qkey: u32,
    },
    /// The peer of a request on an RU QP.
    Job { address: RuAddress, jkey: u32 },
}

#[derive(Clone, Copy, Debug)]
pub struct SendWr {
    pub wr_id: u64,
    /// With `INLINE`, the data is [`Data::Inline`].
    pub flags: SendFlags,
    pub operation: Operation,
    pub target: Target,
}

/// The data of a request that is being posted.
#[derive(Clone, Copy, Debug)]
pub enum Data<'a> {
    Sges(&'a [Sge]),
    /// Copied at once.
    Inline(&'a [Source<'a>]),
}

/// A posted request.
#[derive(Clone, Copy, Debug)]
pub struct SendWqe {
    pub wr: SendWr,
    /// Of its data; it saturates, far above the largest message.
    pub len: u32,
    data: Stored,
    /// For its queue, once it has ended: the number of its completion in the CQ.
    pub(super) reported_as: u64,
}

/// Where a posted request has its data.
#[derive(Clone, Copy, Debug)]
enum Stored {
    OneSge(Sge),
    Sges { count: u8 },
    Inline,
}

impl SendWqe {
    #[inline(always)]
    pub fn completion(&self) -> Completion {
        let opcode = self.wr.operation.completion_opcode();
        Completion { wr_id: self.wr.wr_id, opcode, byte_len: self.len, ..Completion::default() }
    }
}

/// The data of a posted request.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    Sges(&'a [Sge]),
    Inline(&'a [u8]),
}

impl<'a> Payload<'a> {
    /// Fills `dest` from `offset` on.
    #[inline]
    pub fn read(self, pd: &Pd, offset: u32, dest: Dest<'_>) -> Result<(), AccessError> {
        match self {
            Self::Sges(list) => pd.keys().gather(list, offset.into(), dest),
            Self::Inline(bytes) => {
                let bytes = &bytes[offset as usize..][..dest.len()];
                dest.copy_from(bytes.into());
                Ok(())
            }
        }
    }

    /// Shows `len` bytes from `offset` on to `take`, which must not allocate. Returns false if they are
    /// not in one piece of registered memory, or if `read` would fail.
    #[inline]
    pub fn show(self, pd: &Pd, offset: u32, len: u32, take: impl FnOnce(Source<'_>)) -> bool {
        pd.keys().show(self.sges(), offset.into(), len as usize, take).is_some()
    }

    /// `read` for all of a short request. Returns false if that would fail.
    #[inline(always)]
    pub fn read_short(self, qp: &Qp, dest: &mut [u8], run: Option<&mut CopyRun>) -> bool {
        let mut alone = CopyRun::default();
        let run = run.unwrap_or(&mut alone);
        match self {
            Self::Sges([only]) if qp.last_keys.send.read(only, dest, run) => true,
            Self::Sges(list) => {
                run.end();
                read_and_remember(list, qp, dest)
            }
            Self::Inline(bytes) => {
                dest.copy_from_slice(bytes);
                true
            }
        }
    }

    /// Stores the answer to a read or an atomic, from `offset` on. Its first part checks the whole
    /// list, so that what a refused request leaves does not depend on how its answer was cut.
    #[inline]
    pub fn write(self, pd: &Pd, offset: u32, data: Incoming<'_>) -> Result<(), AccessError> {
        let (keys, list) = (pd.keys(), self.sges());
        if offset == 0 && !matches!(list, [only] if only.len as usize == data.len()) {
            keys.check_local(list, Access::LOCAL_WRITE)?;
        }
        keys.scatter(list, offset.into(), data)
    }

    /// Lends up to `len` bytes from `offset` on, or `None` if they have to be copied.
    pub fn lend(self, qp: &Qp, offset: u32, len: u32) -> Option<Loan> {
        let guard = qp.loan_guard();
        qp.pd.keys().lend(self.sges(), offset.into(), len as usize, guard)
    }

    /// None if it is inline.
    #[inline]
    pub(super) fn sges(self) -> &'a [Sge] {
        if let Self::Sges(list) = self { list } else { &[] }
    }
}

#[inline(never)]
fn read_and_remember(list: &[Sge], qp: &Qp, dest: &mut [u8]) -> bool {
    let keys = qp.pd.keys();
    if let [only] = list {
        qp.last_keys.send.set(keys.known_send(only.key));
    }
    keys.gather(list, 0, dest.into()).is_ok()
}

/// Numbered entries for posted requests. An entry is first used after all lower ones, so that a
/// deep queue costs memory only as far as it fills.
#[derive(Debug)]
pub struct SendSlots {
    wqes: Vec<SendWqe>,
    sges: Vec<Sge>,
    inline: Vec<u8>,
    max_sge: usize,
    max_inline: usize,
    /// The bytes of `inline` for each entry.
    stride: usize,
}

/// An atomic write's data is an operand, so it fits whatever `max_inline_data` is.
const ATOMIC_WRITE_LEN: usize = 8;

impl SendSlots {
    pub fn new(count: usize, caps: &QpCaps) -> Result<Self> {
        let (max_sge, max_inline) = (caps.max_send_sge as usize, caps.max_inline_data as usize);
        let stride = max_inline.max(ATOMIC_WRITE_LEN);
        let (mut wqes, mut sges, mut inline) = (Vec::new(), Vec::new(), Vec::new());
        wqes.try_reserve_exact(count)
            .and_then(|()| sges.try_reserve_exact(count * max_sge))
            .and_then(|()| inline.try_reserve_exact(count * stride))
            .map_err(|_| error!(ENOMEM, "no memory for {count} sends"))?;
        Ok(Self { wqes, sges, inline, max_sge, max_inline, stride })
    }

    /// Checks a request against the QP's capabilities and copies it into entry `index`.
    pub fn store(&mut self, index: usize, wr: &SendWr, data: Data<'_>) -> Result<()> {
        if index == self.wqes.len() {
            self.grow();
        }
        if !matches!(data, Data::Sges(&[only]) if self.try_store(index, wr, only)) {
            let (len, data) = self.store_data(index, &wr.operation, data)?;
            self.wqes[index] = SendWqe { wr: *wr, len, data, reported_as: 0 };
        }
        Ok(())
    }

    /// The same for one SGE and an entry that has been used before. Returns false if that is not so.
    #[inline(always)]
    pub fn try_store(&mut self, index: usize, wr: &SendWr, sge: Sge) -> bool {
        let Some(wqe) = self.wqes.get_mut(index).filter(|_| self.max_sge > 0) else {
            return false;
        };
        (wqe.wr.wr_id, wqe.wr.flags) = (wr.wr_id, wr.flags);
        (wqe.len, wqe.data) = (sge.len, Stored::OneSge(sge));
        // These spare the common cases a copy of the largest.
        match wr.operation {
            Operation::Send { immediate: None } => {
                wqe.wr.operation = Operation::Send { immediate: None }
            }
            other => wqe.wr.operation = other,
        }
        match wr.target {
            Target::Connected => wqe.wr.target = Target::Connected,
            Target::Job { address: RuAddress::Index(index), jkey } => {
                wqe.wr.target = Target::Job { address: RuAddress::Index(index), jkey }
            }
            other => wqe.wr.target = other,
        }
        true
    }

    fn store_data(
        &mut self,
        index: usize,
        operation: &Operation,
        data: Data<'_>,
    ) -> Result<(u32, Stored)> {
        let Self { max_sge, max_inline, stride, .. } = *self;
        Ok(match data {
            Data::Sges(list) => {
                let count = list.len();
                ensure!(count <= max_sge, EINVAL, "num_sge is {count}; max_send_sge is {max_sge}");
                let places = self.sges[index * max_sge..].iter_mut();
                places.zip(list).for_each(|(place, sge)| *place = *sge);
                (
                    Sge::total(list).try_into().unwrap_or(u32::MAX),
                    Stored::Sges { count: count as u8 },
                )
            }
            Data::Inline(parts) => {
                ensure!(!operation.fetches(), EINVAL, "a read or an atomic cannot be inline");
                let len = parts.iter().fold(0usize, |len, part| len.saturating_add(part.len()));
                let is_operand = matches!(operation, Operation::AtomicWrite { .. });
                ensure!(
                    len <= if is_operand { stride } else { max_inline },
                    EINVAL,
                    "{len} inline bytes; max_inline_data is {max_inline}"
                );
                let mut dest = Dest::from(&mut self.inline[index * stride..][..len]);
                parts.iter().for_each(|&part| dest.take(part.len()).copy_from(part));
                (len as u32, Stored::Inline)
            }
        })
    }

    #[cold]
    fn grow(&mut self) {
        let (operation, target) = (Operation::Send { immediate: None }, Target::Connected);
        let wr = SendWr { wr_id: 0, flags: SendFlags::empty(), operation, target };
        self.wqes.push(SendWqe { wr, len: 0, data: Stored::Inline, reported_as: 0 });
        self.sges.resize(self.wqes.len() * self.max_sge, Sge::default());
        self.inline.resize(self.wqes.len() * self.stride, 0);
    }

    #[inline]
    pub fn wqe(&self, index: usize) -> &SendWqe {
        &self.wqes[index]
    }

    #[inline]
    pub(super) fn wqe_mut(&mut self, index: usize) -> &mut SendWqe {
        &mut self.wqes[index]
    }

    #[inline(always)]
    pub fn payload(&self, index: usize) -> Payload<'_> {
        let wqe = &self.wqes[index];
        match wqe.data {
            Stored::OneSge(ref only) => Payload::Sges(std::slice::from_ref(only)),
            Stored::Sges { count } => {
                Payload::Sges(&self.sges[index * self.max_sge..][..count.into()])
            }
            Stored::Inline => {
                Payload::Inline(&self.inline[index * self.stride..][..wqe.len as usize])
            }
        }
    }
}
