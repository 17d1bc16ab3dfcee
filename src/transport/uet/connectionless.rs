//! Serving RUDI and UUD, whose packets stand alone. The verbs give a program no way to send them.

use super::Io;
use super::channel::{Arrival, send_bare};
use super::message::number_of;
use super::placement::{Placement, Refusal, range_of, response};
use super::qps::Qps;
use super::read::ReadChunk;
use crate::host::counters::Counter;
use crate::memory::Source;
use crate::transport::{Context, Path};
use crate::verbs::exec::{self, Range};
use crate::wire::uet::Pds;
use crate::wire::uet::pds::{self, Mode};
use crate::wire::uet::ses::{self, Format, IDEMPOTENT_KEY, Opcode, ReturnCode};

pub fn serve_rudi(
    rudi: &pds::Rudi,
    request: &ses::Request,
    arrival: &Arrival<'_>,
    Io { qps, cx, .. }: &mut Io<impl Context>,
) {
    let ecn_marked = arrival.is_ecn_marked();
    let pds = Pds::Rudi(pds::Rudi { is_response: true, ecn_marked, ..*rudi });
    let path = Path { slot: None, ..arrival.reply_path(0) };
    // A response that finds no room is lost, and the request comes again.
    let code = match execute_rudi(request, arrival.payload, qps) {
        Ok(Some(chunk)) => return drop(chunk.send((&path, &pds), qps, *cx)),
        Ok(None) => ReturnCode::OK,
        Err(refusal) => refusal.report_once(request, arrival.envelope.src, *cx),
    };
    send_bare(*cx, &path, &pds, &response(request, code, 0));
}

/// A packet may be executed more than once, so it gives no completion.
fn execute_rudi(
    request: &ses::Request,
    payload: Source<'_>,
    qps: &Qps,
) -> Result<Option<ReadChunk>, Refusal> {
    let is_access = matches!(request.opcode, Opcode::WRITE | Opcode::READ);
    if !is_access || request.has_immediate() || request.format != Format::Standard {
        return Err(Refusal::Unserved("RUDI"));
    }
    if request.initiator_error {
        return Err(ReturnCode::INITIATOR_ERROR.into());
    }
    let qp = &qps[qps.addressed(number_of(request), request.job_id)?].qp;
    let (job, range, offset) = (Some(request.job_id), range_of(request), request.offset());
    // A sender may add the bit to the key of a region that lacks it.
    let plain = Range { key: range.key & !IDEMPOTENT_KEY, ..range };
    let allows = |range| match request.opcode {
        Opcode::READ => exec::check_read(qp, job, range).is_ok(),
        _ => exec::check_write(qp, job, range).is_ok(),
    };
    if range.key == plain.key || !allows(range) && allows(plain) {
        return Err(Refusal::NotIdempotent);
    }
    if request.opcode == Opcode::READ {
        return ReadChunk::new(request, qps).map(Some);
    }
    let rest = range.len.checked_sub(offset).filter(|&rest| payload.len() <= rest as usize);
    let is_last = rest.ok_or(ReturnCode::BAD_ADDRESS)? as usize == payload.len();
    exec::write(qp, job, range, offset, payload.into())?;
    if is_last {
        qp.count_message(range.len);
    }
    Ok(None)
}

/// Nothing is answered, not even an error.
pub fn serve_uud(request: &ses::Request, arrival: &Arrival<'_>, io: &mut Io<impl Context>) {
    let (from, qp) = (arrival.envelope.src, io.qps.addressed(number_of(request), request.job_id));
    let is_send = matches!(request.opcode, Opcode::SEND | Opcode::DATAGRAM_SEND);
    if !is_send || request.format != Format::Standard {
        Refusal::Unserved("UUD").report(request, from, io.cx);
    } else if request.offset() != 0 || request.length as usize != arrival.payload.len() {
        io.cx.count(Counter::MalformedPackets);
    } else if qp.is_ok_and(|key| !io.qps[key].qp.has_receive()) {
        io.cx.count(Counter::NoReceiveDrops);
    } else {
        let send = ses::Request { opcode: Opcode::SEND, ..*request };
        let _ = Placement::default().execute(&send, arrival.payload, (Mode::Rud, from), io);
    }
}
