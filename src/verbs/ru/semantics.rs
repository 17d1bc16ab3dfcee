//! What an RU queue pair can promise, and what one has asked for.

use crate::host::settings::Features;
use crate::host::{Result, ensure, settings};
use crate::verbs::{Adapter, Operation};

bitflags::bitflags! {
    /// `enum ibv_qp_semantics_mask`
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SemanticsMask: u32 {
        const MSG_ORDER = 1 << 0;
        const RAW = 1 << 1;
        const WAR = 1 << 2;
        const WAW = 1 << 3;
        const PDU = 1 << 4;
        const IMM = 1 << 5;
        const USAGE = 1 << 6;
    }

    /// `enum ibv_qp_msg_order`, without the atomics that RU does not have. `xAy`: a later x never
    /// overtakes an earlier y.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Order: u32 {
        const RDMA_RAR = 1 << 4;
        const RDMA_RAW = 1 << 5;
        const RDMA_WAR = 1 << 6;
        const RDMA_WAW = 1 << 7;
        const RAS = 1 << 8;
        const SAR = 1 << 9;
        const SAS = 1 << 10;
        const SAW = 1 << 11;
        const WAS = 1 << 12;
        const RAR = 1 << 13;
        const RAW = 1 << 14;
        const WAR = 1 << 15;
        const WAW = 1 << 16;
    }

    /// `enum ibv_qp_use_flags`
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Usage: u32 {
        /// A write with immediate uses up a posted receive.
        const IMM_DATA_RQ = 1 << 0;
    }
}

impl Order {
    /// Whether `operation` has to stay behind earlier reads.
    pub fn follows_reads(self, operation: &Operation) -> bool {
        self.intersects(match operation {
            Operation::Read { .. } => Self::RDMA_RAR | Self::RAR,
            Operation::Write { .. } => Self::RDMA_WAR | Self::WAR,
            _ => Self::SAR,
        })
    }
}

/// `struct ibv_qp_semantics`. Flags keep their unknown bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Semantics {
    pub mask: SemanticsMask,
    pub order: Order,
    pub max_raw_size: u32,
    pub max_war_size: u32,
    pub max_waw_size: u32,
    pub max_pdu: u32,
    pub imm_data_size: u8,
    pub usage: Usage,
}

/// The port's MTU, or half of it where the interface has no room to spare for encryption.
fn max_pdu(adapter: &Adapter) -> u32 {
    /// IPv6, UDP, TSS with its tag, PDS and SES.
    const HEADERS: u32 = 40 + 8 + 32 + 12 + 44;
    let mtu = adapter.info.active_mtu();
    let is_too_long = mtu > 256 && mtu + HEADERS > adapter.info.interface_mtu();
    mtu >> u32::from(is_too_long && settings::get().encryption.is_some())
}

impl Semantics {
    /// `ibv_query_qp_semantics`
    pub fn query(adapter: &Adapter, port: u32, sgid_index: u8) -> Result<Self> {
        adapter.require(Features::RU)?;
        adapter.check_port(port)?;
        adapter.source_gid(sgid_index)?;
        Ok(Self::strongest(adapter))
    }

    fn strongest(adapter: &Adapter) -> Self {
        let any_size = adapter.limits.max_msg_size;
        Self {
            mask: SemanticsMask::all(),
            order: Order::all(),
            max_raw_size: any_size,
            max_war_size: any_size,
            max_waw_size: any_size,
            max_pdu: max_pdu(adapter),
            imm_data_size: 64,
            usage: Usage::all(),
        }
    }

    /// What a QP gets that asks for these.
    pub(super) fn granted(&self, adapter: &Adapter) -> Result<Self> {
        use SemanticsMask as M;
        let most = Self::strongest(adapter);
        let asks = |field| self.mask.contains(field);
        let order = if asks(M::MSG_ORDER) { self.order } else { Order::empty() };
        let usage = if asks(M::USAGE) { self.usage } else { Usage::empty() };
        for (name, asked, known) in [
            ("comp_mask", self.mask.bits(), most.mask.bits()),
            ("msg_order", order.bits(), most.order.bits()),
            ("usage_flags", usage.bits(), most.usage.bits()),
        ] {
            let extra = asked & !known;
            ensure!(extra == 0, EINVAL, "{name} bits {extra:#x} of the semantics are not offered");
        }

        let (raw, war) = (Order::RDMA_RAW | Order::RAW, Order::RDMA_WAR | Order::WAR);
        let (waw, none) = (Order::RDMA_WAW | Order::WAW, Order::empty());
        for (field, name, asked, limit, needed_by) in [
            (M::RAW, "max_rdma_raw_size", self.max_raw_size, most.max_raw_size, raw),
            (M::WAR, "max_rdma_war_size", self.max_war_size, most.max_war_size, war),
            (M::WAW, "max_rdma_waw_size", self.max_waw_size, most.max_waw_size, waw),
            (M::PDU, "max_pdu", self.max_pdu, most.max_pdu, none),
            (M::IMM, "imm_data_size", self.imm_data_size.into(), most.imm_data_size.into(), none),
        ] {
            if asks(field) {
                ensure!(asked <= limit, EINVAL, "{name} is {asked}; the most is {limit}");
                let contradicts = asked == 0 && order.intersects(needed_by);
                ensure!(!contradicts, EINVAL, "{name} is 0, but msg_order asks for that order");
            }
        }

        let mut granted = Self { order, usage, ..most };
        if asks(M::PDU) && self.max_pdu != 0 {
            granted.max_pdu = self.max_pdu;
        }
        if asks(M::IMM) && self.imm_data_size == 32 {
            granted.imm_data_size = 32;
        }
        Ok(granted)
    }
}
