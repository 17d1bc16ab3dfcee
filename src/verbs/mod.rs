//! The verbs objects and their rules. Nothing here knows a packet.
//!
//! Flags and enumerations have the numbers of `<infiniband/verbs.h>`. An object holds an `Arc`
//! of each object that it depends on, so the reference count is also the "busy" count.
#![forbid(unsafe_code)]

mod access_error;
mod adapter;
mod address;
mod adversary;
mod advice;
pub mod check;
mod cq;
mod dm;
pub mod exec;
mod fifo;
mod job;
mod job_list;
mod keys;
mod last_key;
mod messages;
mod mr;
mod mw;
mod observers;
mod qp;
mod qp_attr;
mod recv;
mod request_faults;
mod ru;
mod send;
mod send_queue;
mod trace;
mod types;
pub mod xrc;

pub use access_error::AccessError;
pub use adapter::{Adapter, PORT, Pd};
pub use address::{AddressVector, Ah, AhAttr};
pub use adversary::Adversary;
pub use advice::Advice;
pub use cq::{Arming, Completion, CompletionFlags, CompletionOpcode, Cq, CqOptions, Status};
pub use dm::DeviceMemory;
pub use fifo::Fifo;
pub use job::{Job, JobAttr, JobKey, PeerAttr, RuPeer};
pub use job_list::JobListing;
pub use keys::Keys;
pub use mr::{Mr, MrChange, MrOptions, MrSpec};
pub use mw::{Bind, Mw, MwKind};
pub use qp::{Origin, Qp, QpCaps, QpInit};
pub use qp_attr::{AttrMask, QpAttr};
pub use recv::{Srq, SrqAttr};
pub use request_faults::RequestFault;
pub use ru::{
    Destination, Order, RuAddress, RuInit, RuNumber, RuQp, Semantics, SemanticsMask, Usage,
};
pub use ru::{SendPool, pid_claim};
pub use send::{Data, Operation, Payload, Remote, SendFlags, SendSlots, SendWqe, SendWr, Target};
pub use send_queue::SendQueue;
pub use types::{Access, Event, Notify, QpState, QpType, Sge};

use crate::host::{Result, ensure};
use std::sync::Arc;

/// EBUSY if another object still depends on this one, which the caller is about to destroy.
pub fn ensure_unused<T>(object: &Arc<T>, name: &str) -> Result<()> {
    let users = Arc::strong_count(object) - 1;
    ensure!(users == 0, EBUSY, "{users} other objects still use the {name}; destroy them first");
    Ok(())
}
