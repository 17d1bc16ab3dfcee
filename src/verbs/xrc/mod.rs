//! XRC's objects. A receive QP belongs to no process: it is an entry in a table that all of a user's
//! processes on a device share, and whichever owns the SRQ that a request names executes it.

mod members;
mod stored;
mod table;

pub use members::Members;
pub use table::{Entry, Progress, Table, is_receive_qp};

use super::{
    Adapter, AddressVector, Completion, Cq, CqOptions, Notify, Pd, Qp, QpAttr, QpCaps, QpInit,
    QpType, Srq,
};
use crate::host::Result;
use crate::wire::roce::Srqn;
use std::sync::Arc;

/// The device and the inode of a domain's file. One without a file has random numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct DomainId(pub [u64; 2]);

/// A receive QP at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReceiveQp {
    pub number: u32,
    pub domain: DomainId,
    pub attr: QpAttr,
    pub peer: Option<AddressVector>,
}

/// An XRC SRQ. Its PD is also that of the reads, writes and atomics that name it.
pub struct XrcSrq {
    pub srq: Arc<Srq>,
    pub cq: Arc<Cq>,
    pub domain: DomainId,
    pub number: Srqn,
}

impl XrcSrq {
    /// What executes the requests that come to it through the receive QP `number`.
    pub fn qp_for(&self, number: u32, notify: Notify) -> Result<Qp> {
        let init = init_of(self.srq.pd(), &self.cq, notify);
        let mut qp = Qp::standing_for(number, QpInit { srq: Some(self.srq.clone()), ..init })?;
        qp.srq_tag = Completion::tag_of(self.number);
        Ok(qp)
    }
}

impl Drop for XrcSrq {
    fn drop(&mut self) {
        self.cq.forget(Completion::tag_of(self.number));
    }
}

/// The PD and the CQ that a receive QP has where it has no SRQ's. They stay empty.
pub struct Placeholders(Arc<Pd>, Arc<Cq>);

impl Placeholders {
    pub fn new(adapter: &Arc<Adapter>) -> Result<Self> {
        Ok(Self(Pd::new(adapter)?, Cq::new(adapter, 1, CqOptions::default(), Box::new(drop))?))
    }

    /// What a program's handle checks its calls against. It has no number yet.
    pub fn qp_for_program(&self, notify: Notify) -> Result<Qp> {
        Qp::new(init_of(&self.0, &self.1, notify))
    }

    /// What refuses the requests that name no SRQ of the receive QP's domain.
    pub fn qp_for_refusals(&self, number: u32, notify: Notify) -> Result<Qp> {
        Qp::standing_for(number, init_of(&self.0, &self.1, notify))
    }
}

fn init_of(pd: &Arc<Pd>, cq: &Arc<Cq>, notify: Notify) -> QpInit {
    QpInit {
        kind: QpType::XrcRecv,
        pd: pd.clone(),
        send_cq: cq.clone(),
        recv_cq: cq.clone(),
        srq: None,
        caps: QpCaps::default(),
        signal_all: false,
        blocks_own_multicast: false,
        notify,
    }
}
