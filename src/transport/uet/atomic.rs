//! Executing the 64-bit sum and compare-and-swap that other implementations send. The verbs give a
//! program no way to post them on an RU QP.

use super::channel::Reply;
use super::message::number_of;
use super::placement::{Refusal, response};
use super::qps::Qps;
use crate::memory::Source;
use crate::verbs::{Remote, exec};
use crate::wire::uet::Ses;
use crate::wire::uet::atomic::{self, Atomic};
use crate::wire::uet::ses::{self, Opcode, ReturnCode};

pub fn execute(
    request: &ses::Request,
    payload: Source<'_>,
    generation: u8,
    qps: &Qps,
) -> Result<Reply, Refusal> {
    if request.initiator_error {
        return Err(ReturnCode::INITIATOR_ERROR.into());
    }
    let ses::Request { message_id, job_id, key, buffer_offset: address, length, .. } = *request;
    let qp = &qps[qps.addressed(number_of(request), job_id)?].qp;
    // One byte more, so that a payload that is too long stays so.
    let atomic = match Atomic::parse(payload.read_start(&mut [0; atomic::MAX_LEN + 1]), length)? {
        Atomic::Sum(add) => exec::Atomic::FetchAdd(add),
        Atomic::SwapIfEqual { compare, swap } => exec::Atomic::CompareSwap { compare, swap },
    };
    let original = exec::atomic(qp, Some(job_id), Remote { address, key }, atomic)?;
    qp.count_message(size_of_val(&original) as u32);
    if request.opcode == Opcode::ATOMIC {
        return Ok(Reply::Plain(response(request, ReturnCode::OK, generation)));
    }
    let header = ses::Data {
        code: ReturnCode::OK,
        response_id: message_id,
        job_id,
        read_id: message_id,
        payload_len: 8,
        modified_length: length,
        offset: 0,
    };
    Ok(Reply::Guaranteed(Ses::Data(header), original.to_be_bytes().into_iter().collect()))
}
