//! The device's limits and features. A profile and the settings can lower them to imitate a NIC.

bitflags::bitflags! {
    /// What Ferrule has and some NICs lack.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Features: u32 {
        const UC = 1 << 0;
        const UD = 1 << 1;
        const RU = 1 << 2;
        const ATOMICS = 1 << 3;
        const ATOMIC_WRITE = 1 << 4;
        const FLUSH = 1 << 5;
        const EXTENDED_QPS = 1 << 6;
        const TIMESTAMPS = 1 << 7;
        const SRQ_RESIZE = 1 << 8;
        const PARENT_DOMAINS = 1 << 9;
        const NULL_MR = 1 << 10;
        const REREG_MR = 1 << 11;
        const ON_DEMAND = 1 << 16;
        const DMA_HANDLES = 1 << 17;
        const XRC = 1 << 18;
        // A limit of 0 takes these away.
        const SRQS = 1 << 12;
        const WINDOWS = 1 << 13;
        const DEVICE_MEMORY = 1 << 14;
        const MULTICAST = 1 << 15;
    }
}

impl Features {
    /// Of a single feature, for a sentence.
    pub fn noun(self) -> &'static str {
        match self {
            Self::UC => "UC",
            Self::UD => "UD",
            Self::RU => "Ultra Ethernet",
            Self::ATOMICS => "atomics",
            Self::ATOMIC_WRITE => "atomic write",
            Self::FLUSH => "flush",
            Self::EXTENDED_QPS => "ibv_wr_ functions",
            Self::TIMESTAMPS => "timestamps",
            Self::SRQ_RESIZE => "resizing of SRQs",
            Self::PARENT_DOMAINS => "parent or thread domains",
            Self::NULL_MR => "null MR",
            Self::REREG_MR => "re-registration",
            Self::ON_DEMAND => "on-demand paging",
            Self::DMA_HANDLES => "DMA handles",
            Self::XRC => "XRC",
            Self::SRQS => "SRQs",
            Self::WINDOWS => "memory windows",
            Self::DEVICE_MEMORY => "device memory",
            Self::MULTICAST => "multicast",
            _ => "such feature",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub max_qp: u32,
    pub max_qp_wr: u32,
    pub max_sge: u32,
    pub max_inline_data: u32,
    pub max_cq: u32,
    pub max_cqe: u32,
    pub max_pd: u32,
    pub max_mr: u32,
    pub max_mr_size: u64,
    pub max_mw: u32,
    pub max_ah: u32,
    pub max_srq: u32,
    pub max_srq_wr: u32,
    pub max_srq_sge: u32,
    pub max_mcast_grp: u32,
    pub max_mcast_qp_attach: u32,
    /// Reads and atomics in flight on one QP, in either role.
    pub max_rd_atomic: u8,
    pub max_msg_size: u32,
    pub max_mtu: u32,
    /// Bytes of device memory.
    pub max_dm_size: u64,
    /// Bytes registered at once.
    pub max_locked_memory: u64,
    pub max_job_ids: u32,
    pub max_job_keys: u32,
    pub max_addr_entries: u32,
    /// Whether making jobs and changing their tables needs CAP_NET_RAW.
    pub privileged_jobs: bool,
    pub features: Features,
}

impl Limits {
    pub const HIGHEST: Self = Self {
        max_qp: 1 << 16,
        max_qp_wr: 1 << 15,
        max_sge: 32,
        max_inline_data: 1024,
        max_cq: 1 << 20,
        max_cqe: (1 << 22) - 1,
        max_pd: 1 << 20,
        max_mr: 1 << 22,
        max_mr_size: u64::MAX,
        max_mw: 1 << 22,
        max_ah: 1 << 24,
        max_srq: 1 << 20,
        max_srq_wr: 1 << 20,
        max_srq_sge: 32,
        max_mcast_grp: 256,
        max_mcast_qp_attach: 1024,
        max_rd_atomic: 128,
        max_msg_size: 1 << 30,
        max_mtu: 4096,
        max_dm_size: 1 << 18,
        max_locked_memory: u64::MAX,
        max_job_ids: 256,
        max_job_keys: 1024,
        max_addr_entries: 65536,
        privileged_jobs: false,
        features: Features::all(),
    };

    /// A profile's limits, lowered to those that the `--max-` settings have `given`.
    pub(super) fn lowered_to(self, given: &Self) -> Self {
        let mut limits = Self {
            max_qp: self.max_qp.min(given.max_qp),
            max_sge: self.max_sge.min(given.max_sge),
            max_srq_sge: self.max_srq_sge.min(given.max_sge),
            max_inline_data: self.max_inline_data.min(given.max_inline_data),
            max_mtu: self.max_mtu.min(given.max_mtu),
            // No profile has the rest.
            max_locked_memory: given.max_locked_memory,
            max_job_ids: given.max_job_ids,
            max_job_keys: given.max_job_keys,
            max_addr_entries: given.max_addr_entries,
            privileged_jobs: given.privileged_jobs,
            ..self
        };
        limits.reconcile();
        limits
    }

    /// A feature and its limits go together.
    fn reconcile(&mut self) {
        if self.max_srq == 0 || self.max_srq_wr == 0 || self.max_srq_sge == 0 {
            (self.max_srq, self.max_srq_wr, self.max_srq_sge) = (0, 0, 0);
            self.features -= Features::SRQS | Features::SRQ_RESIZE | Features::XRC;
        }
        if self.max_mcast_grp == 0 || self.max_mcast_qp_attach == 0 || !self.has(Features::UD) {
            (self.max_mcast_grp, self.max_mcast_qp_attach) = (0, 0);
            self.features -= Features::MULTICAST;
        }
        if !self.has(Features::RU) {
            (self.max_job_ids, self.max_job_keys, self.max_addr_entries) = (0, 0, 0);
        }
        self.features.set(Features::WINDOWS, self.max_mw > 0);
        self.features.set(Features::DEVICE_MEMORY, self.max_dm_size > 0);
    }

    #[inline]
    pub fn has(&self, features: Features) -> bool {
        self.features.contains(features)
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self::HIGHEST
    }
}
