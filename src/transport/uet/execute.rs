//! Executing one packet of a request, whichever way it has come.

use super::channel::Reply;
use super::placement::{Placement, Refusal, Rejection, response};
use super::qps::Qps;
use super::read::ReadChunk;
use super::{Io, MAX_ACK_DATA, atomic};
use crate::memory::Source;
use crate::transport::Context;
use crate::wire::uet::pds::Mode;
use crate::wire::uet::ses::{self, Format, Opcode, ReturnCode};
use arrayvec::ArrayVec;
use std::net::IpAddr;

/// Also says whether the packet was the last of its message to arrive. `send_later` gets the data of a
/// read that is too long for an ACK.
#[inline]
pub fn execute(
    placement: &mut Placement,
    (request, payload): (&ses::Request, Source<'_>),
    (mode, from): (Mode, IpAddr),
    io: &mut Io<impl Context>,
    send_later: impl FnOnce(ReadChunk),
) -> Result<(Reply, bool), Rejection> {
    if Placement::takes(request) {
        return placement.execute(request, payload, (mode, from), io);
    }
    let (generation, qps) = (placement.generation, &*io.qps);
    let served = placement.check_generation(mode, request).and_then(|()| {
        match (request.format, request.opcode) {
            (Format::Standard, Opcode::READ) => read(request, generation, qps, send_later),
            (Format::Standard, Opcode::ATOMIC | Opcode::FETCHING_ATOMIC) => {
                atomic::execute(request, payload, generation, qps)
            }
            _ => Err(ReturnCode::UNSUPPORTED_OPERATION.into()),
        }
    });
    let reply = served.unwrap_or_else(|refusal| {
        let code = refusal.report_once(request, from, io.cx);
        Reply::Guaranteed(response(request, code, generation), ArrayVec::new())
    });
    Ok((reply, false))
}

fn read(
    request: &ses::Request,
    generation: u8,
    qps: &Qps,
    send_later: impl FnOnce(ReadChunk),
) -> Result<Reply, Refusal> {
    let chunk = ReadChunk::new(request, qps)?;
    if request.length as usize > MAX_ACK_DATA {
        send_later(chunk);
        return Ok(Reply::Plain(response(request, ReturnCode::OK, generation)));
    }
    let bytes = chunk
        .with_data(qps, |data| data.read_start(&mut [0; MAX_ACK_DATA]).iter().copied().collect())?;
    Ok(Reply::Guaranteed(chunk.header(ReturnCode::OK), bytes))
}
