//! The answers that can be given without a connection.

use crate::wire::cm::*;
use crate::wire::roce::Qpn;

pub fn rejection((local_id, remote_id): (CommId, CommId), subject: u8, reason: u16) -> Rej {
    Rej { local_id, remote_id, subject, info_len: 0, reason, info: 0, private_data: Vec::new() }
}

pub fn disconnect_reply(dreq: &Mad) -> Mad {
    let (remote_id, local_id) = dreq.ids();
    let message = Message::Drep(Drep { local_id, remote_id, private_data: Vec::new() });
    Mad { transaction: dreq.transaction, message }
}

/// The answer to a request that no listener gets to see.
pub fn refusal(request: &Mad, reason: u16) -> Message {
    match request.message {
        Message::SidrReq(SidrReq { request_id, service, .. }) => Message::SidrRep(SidrRep {
            request_id,
            status: SidrRep::UNSUPPORTED,
            qpn: Qpn::default(),
            service,
            qkey: 0,
            private_data: Vec::new(),
        }),
        _ => Message::Rej(rejection((CommId::UNKNOWN, request.ids().0), subject::REQ, reason)),
    }
}
