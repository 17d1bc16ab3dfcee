//! Executing the 64-bit sum and compare-and-swap that other implementations send. The verbs give a
//! program no way to post them on an RU QP.

use super::channel::Reply;
use super::message::number_of;
use super::placement::{Refusal, accessor, response};
use super::qps::Qps;
use crate::memory::Source;
use crate::verbs::Access;
use crate::wire::uet::Ses;
use crate::wire::uet::atomic::{self, Atomic};
use crate::wire::uet::ses::{self, Opcode, ReturnCode};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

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
    let (ru, access) = (&qps[qps.addressed(number_of(request), job_id)?], Access::REMOTE_ATOMIC);
    let by = accessor(ru, access, job_id)?;
    // One byte more, so that a payload that is too long stays so.
    let atomic = Atomic::parse(payload.read_start(&mut [0; atomic::MAX_LEN + 1]), length)?;

    let apply = |word: &AtomicU64| match atomic {
        Atomic::Sum(add) => Ok(word.fetch_add(add, SeqCst)),
        Atomic::SwapIfEqual { compare, swap } => {
            word.compare_exchange(compare, swap, SeqCst, SeqCst)
        }
    };
    let outcome = ru
        .qp
        .pd
        .keys()
        .write_remote(key, (address, 8), access, by, |dest| dest.into_atomic().map(apply))?;
    let (Ok(original) | Err(original)) = outcome.ok_or(ReturnCode::ATOMIC_UNALIGNED)?;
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
