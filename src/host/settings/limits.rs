//! The device's limits. Settings can lower some of them to imitate a given NIC.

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
    pub max_mw: u32,
    pub max_ah: u32,
    pub max_srq: u32,
    pub max_srq_wr: u32,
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
        max_mw: 1 << 22,
        max_ah: 1 << 24,
        max_srq: 1 << 20,
        max_srq_wr: 1 << 20,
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
    };
}

impl Default for Limits {
    fn default() -> Self {
        Self::HIGHEST
    }
}
