//! Small types that several objects share.

use crate::host::settings::Features;

bitflags::bitflags! {
    /// `enum ibv_access_flags`
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        const LOCAL_WRITE = 1 << 0;
        const REMOTE_WRITE = 1 << 1;
        const REMOTE_READ = 1 << 2;
        const REMOTE_ATOMIC = 1 << 3;
        const MW_BIND = 1 << 4;
        const ZERO_BASED = 1 << 5;
        const ON_DEMAND = 1 << 6;
        const HUGETLB = 1 << 7;
        const FLUSH_GLOBAL = 1 << 8;
        const FLUSH_PERSISTENT = 1 << 9;
        /// Hints that a device may ignore.
        const OPTIONAL = 0x3ff << 20;
    }
}

impl Access {
    /// The rights with which a peer changes memory; they need `LOCAL_WRITE` (IBTA 10.6.3.1).
    pub const REMOTE_CHANGE: Self = Self::REMOTE_WRITE.union(Self::REMOTE_ATOMIC);
    /// One of the `OPTIONAL` ones.
    pub const RELAXED_ORDERING: Self = Self::from_bits_retain(1 << 20);
}

impl std::fmt::Display for Access {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.is_empty() { f.write_str("no rights") } else { self.0.fmt(f) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpType {
    Rc = 2,
    Uc = 3,
    Ud = 4,
    XrcSend = 9,
    XrcRecv = 10,
    Ru = 11,
}

impl QpType {
    /// What a NIC must have for it.
    pub fn feature(self) -> Features {
        match self {
            Self::Rc => Features::empty(),
            Self::Uc => Features::UC,
            Self::Ud => Features::UD,
            Self::XrcSend | Self::XrcRecv => Features::XRC,
            Self::Ru => Features::RU,
        }
    }

    /// As in `IBV_QPT_*`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rc => "RC",
            Self::Uc => "UC",
            Self::Ud => "UD",
            Self::XrcSend => "XRC_SEND",
            Self::XrcRecv => "XRC_RECV",
            Self::Ru => "RU",
        }
    }

    #[inline(always)]
    pub fn is_xrc(self) -> bool {
        matches!(self, Self::XrcSend | Self::XrcRecv)
    }

    /// Whether it has the requester of RC.
    #[inline(always)]
    pub fn sends_as_rc(self) -> bool {
        matches!(self, Self::Rc | Self::XrcSend)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QpState {
    #[default]
    Reset,
    Init,
    Rtr,
    Rts,
    Sqd,
    Sqe,
    Error,
}

impl QpState {
    pub const ALL: [Self; 7] =
        [Self::Reset, Self::Init, Self::Rtr, Self::Rts, Self::Sqd, Self::Sqe, Self::Error];

    /// Whether packets are processed.
    pub fn receives(self) -> bool {
        matches!(self, Self::Rtr | Self::Rts | Self::Sqd | Self::Sqe)
    }
}

/// A scatter/gather entry, with a 32-bit or a 64-bit key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sge {
    pub address: u64,
    pub len: u32,
    pub key: u64,
}

impl Sge {
    #[inline(always)]
    pub fn total(list: &[Self]) -> u64 {
        match list {
            [only] => only.len.into(),
            _ => list.iter().map(|sge| u64::from(sge.len)).sum(),
        }
    }
}

/// Something that happened to an object: `enum ibv_event_type`, or a completion event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    CqError = 0,
    QpFatal = 1,
    QpRequestError = 2,
    QpAccessError = 3,
    CommunicationEstablished = 4,
    SqDrained = 5,
    DeviceFatal = 8,
    PortActive = 9,
    PortError = 10,
    SrqLimitReached = 15,
    LastWqeReached = 16,
    GidChange = 18,
    /// For the CQ's completion channel.
    Completion = -1,
}

/// Where one object's events go. It is called with locks held, so it must not block or call a
/// verb. It is never called after its object was destroyed.
pub type Notify = Box<dyn Fn(Event) + Send + Sync>;
