//! Connection management datagrams on QP 1 (IBTA 12.6 and 13.4).

mod fields;
mod ip;
mod messages;
#[cfg(test)]
mod tests;

pub use ip::{IpHeader, ServiceId};
pub use messages::*;

use super::Slot;
use super::roce::{Headers, Opcode, Operation, Pkey, Psn, Qpn, Service};
use fields::Field;

/// Every management datagram has this length.
pub const MAD_LEN: usize = 256;
const HEADER_LEN: usize = 24;
const DATA_LEN: usize = MAD_LEN - HEADER_LEN;
/// The Q_Key of every QP 1.
pub const QKEY: u32 = 0x8001_0000;

/// Base version 1, the communication management class, class version 2.
const CLASS: (Field, u32) = (Field::new(0, 0, 24), 0x01_07_02);
const METHOD: Field = Field::new(3, 0, 8);
const STATUS: Field = Field::new(4, 0, 16);
const TRANSACTION: Field = Field::new(8, 0, 64);
const ATTRIBUTE: Field = Field::new(16, 0, 16);

const GET: u8 = 0x01;
const SEND: u8 = 0x03;
const GET_RESPONSE: u8 = 0x81;
const CLASS_PORT_INFO: u16 = 0x0001;
/// How ClassPortInfo starts: the two versions, and the capabilities RC, UC and SIDR.
const PORT_INFO: [u8; 4] = [1, 2, 0b0011_0010, 0];
const STATUS_INVALID_VALUE: u16 = 7 << 2;

/// One end's name for a connection. Ours have their process's slot in the top bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CommId(pub u32);

impl CommId {
    /// Stands for an id that the sender has not learnt.
    pub const UNKNOWN: Self = Self(0);

    pub fn in_slot(slot: Slot, bits: u32) -> Self {
        const PER_SLOT: u32 = u32::MAX / Slot::COUNT as u32 + 1;
        Self(u32::from(slot.number()) * PER_SLOT + (bits % PER_SLOT).max(1))
    }

    pub fn slot(self) -> Option<Slot> {
        (self != Self::UNKNOWN).then_some(Slot::from_top_byte(self.0.to_be_bytes()[0]))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mad {
    /// An answer repeats that of its question.
    pub transaction: u64,
    pub message: Message,
}

impl Mad {
    /// Asks whether the receiver still has a connection. It is a plain Get of ClassPortInfo, with
    /// the two ids as its transaction.
    pub fn probe(sender: CommId, receiver: CommId) -> Self {
        let transaction = u64::from(sender.0) << 32 | u64::from(receiver.0);
        Self { transaction, message: Message::Probe }
    }

    /// The sender's and the receiver's id of the connection that this is about.
    pub fn ids(&self) -> (CommId, CommId) {
        let prober = CommId((self.transaction >> 32) as u32);
        let probed = CommId(self.transaction as u32);
        match &self.message {
            Message::Req(req) => (req.local_id, CommId::UNKNOWN),
            Message::Mra(mra) => (mra.local_id, mra.remote_id),
            Message::Rej(rej) => (rej.local_id, rej.remote_id),
            Message::Rep(rep) => (rep.local_id, rep.remote_id),
            Message::Rtu(rtu) => (rtu.local_id, rtu.remote_id),
            Message::Dreq(dreq) => (dreq.local_id, dreq.remote_id),
            Message::Drep(drep) => (drep.local_id, drep.remote_id),
            Message::SidrReq(req) => (req.request_id, CommId::UNKNOWN),
            Message::SidrRep(rep) => (CommId::UNKNOWN, rep.request_id),
            Message::Probe => (prober, probed),
            Message::ProbeAnswer { .. } => (probed, prober),
        }
    }

    /// Whether it is an answer with bytes of the sending program's.
    pub fn answers_with_private_data(&self) -> bool {
        let data: &[u8] = match &self.message {
            Message::Rep(rep) => &rep.private_data,
            Message::Rej(rej) => &rej.private_data,
            Message::SidrRep(rep) => &rep.private_data,
            _ => &[],
        };
        data.iter().any(|&byte| byte != 0)
    }

    /// The service that a request asks for, and its IP header if it has one.
    pub fn service(&self) -> Option<(ServiceId, Option<IpHeader>)> {
        match &self.message {
            Message::Req(Req { service, private_data, .. })
            | Message::SidrReq(SidrReq { service, private_data, .. }) => {
                Some((*service, IpHeader::parse(private_data)))
            }
            _ => None,
        }
    }

    /// `None` for another class, or a message that we do not take part in.
    pub fn parse(bytes: &[u8; MAD_LEN]) -> Option<Self> {
        if CLASS.0.get::<u32>(bytes) != CLASS.1 {
            return None;
        }
        let message = match (METHOD.get(bytes), ATTRIBUTE.get(bytes)) {
            (SEND, attribute) => Message::parse(attribute, &bytes[HEADER_LEN..])?,
            (GET, CLASS_PORT_INFO) => Message::Probe,
            (GET_RESPONSE, CLASS_PORT_INFO) => {
                Message::ProbeAnswer { is_known: STATUS.get::<u16>(bytes) != STATUS_INVALID_VALUE }
            }
            _ => return None,
        };
        Some(Self { transaction: TRANSACTION.get(bytes), message })
    }

    pub fn emit(&self) -> [u8; MAD_LEN] {
        let mut bytes = [0; MAD_LEN];
        let (header, data) = bytes.split_at_mut(HEADER_LEN);
        let (method, attribute) = match self.message {
            Message::Probe => (GET, CLASS_PORT_INFO),
            Message::ProbeAnswer { is_known } => {
                STATUS.set(header, if is_known { 0 } else { STATUS_INVALID_VALUE });
                data[..PORT_INFO.len()].copy_from_slice(&PORT_INFO);
                (GET_RESPONSE, CLASS_PORT_INFO)
            }
            ref message => (SEND, message.emit(data)),
        };
        CLASS.0.set(header, CLASS.1);
        METHOD.set(header, method);
        TRANSACTION.set(header, self.transaction);
        ATTRIBUTE.set(header, attribute);
        bytes
    }
}

/// The transport headers in front of a datagram.
pub fn headers(pkey: Pkey, psn: Psn) -> Headers {
    let opcode = Opcode::only(Service::Ud, Operation::Send);
    Headers { pkey, qkey: QKEY, src_qp: Qpn::GSI, ..Headers::new(opcode, Qpn::GSI, psn) }
}
