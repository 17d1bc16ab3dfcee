//! Executing sends and writes, whose packets may arrive in any order.

use super::Io;
use super::channel::Reply;
use super::message::{number_of, refusal};
use super::qps::{QpKey, Qps};
use crate::host::counters::Counter;
use crate::host::log::warning;
use crate::memory::Source;
use crate::transport::Context;
use crate::verbs::check::stale;
use crate::verbs::exec::{self, Delivery, Range, Receive};
use crate::verbs::{AccessError, RuNumber, RuQp, Status, Usage};
use crate::wire::uet::Ses;
use crate::wire::uet::pds::Mode;
use crate::wire::uet::ses::{self, Format, Opcode, Position, ResponseOpcode, ReturnCode};
use arrayvec::ArrayVec;
use std::net::IpAddr;

/// The most messages of one PDC that have arrived in part.
const MAX_PARTIAL: usize = 256;

/// Why a request is not executed.
#[derive(Clone, Copy)]
pub enum Refusal {
    Code(ReturnCode),
    Exec(exec::Error),
    /// This delivery mode does not carry such a request.
    Unserved(&'static str),
    NotIdempotent,
}

impl From<ReturnCode> for Refusal {
    fn from(code: ReturnCode) -> Self {
        Self::Code(code)
    }
}

impl From<exec::Error> for Refusal {
    fn from(error: exec::Error) -> Self {
        Self::Exec(error)
    }
}

impl Refusal {
    pub fn code(self) -> ReturnCode {
        use {AccessError as Key, ReturnCode as C, exec::Error::*};
        let error = match self {
            Self::Code(code) => return code,
            Self::Exec(error) => error,
            Self::Unserved(_) => return C::UNSUPPORTED_OPERATION,
            Self::NotIdempotent => return C::OPERATION_VIOLATION,
        };
        match error {
            NoReceive => C::NO_MATCH,
            QpAccess(_) | Unsupported(_) => C::OPERATION_VIOLATION,
            Misaligned { .. } => C::ATOMIC_UNALIGNED,
            TooLong { .. } => C::UNSUPPORTED_SIZE,
            ReceiveTooShort { .. } => C::TOO_LONG,
            ReceiveKey(_) => C::HOST_ACCESS_FAILED,
            RemoteKey(Key::UnknownKey { .. } | Key::Qp { .. }) | Invalidation { .. } => C::BAD_KEY,
            RemoteKey(
                Key::Lost { .. } | Key::Hole { .. } | Key::Changing { .. } | Key::Recalled,
            ) => C::NO_TRANSLATION,
            RemoteKey(Key::Rights { .. }) => C::PERMISSION_VIOLATION,
            RemoteKey(Key::Range { .. } | Key::Ambiguous { .. }) => C::BAD_ADDRESS,
            RemoteKey(Key::Job { .. }) => C::BAD_JOB,
        }
    }

    /// Counts and explains it.
    #[cold]
    pub fn report(self, request: &ses::Request, from: IpAddr, cx: &impl Context) -> ReturnCode {
        let (code, number, job) = (self.code(), number_of(request).get(), request.job_id);
        let reason = match self {
            _ if refusal(code).0 == Status::RnrRetryExceeded => {
                cx.count(Counter::RnrNaksSent);
                return code;
            }
            Self::Code(ReturnCode::INITIATOR_ERROR) => return code,
            // The failed receive has been explained already.
            Self::Exec(error) if error.receive_status().is_some() => {
                cx.count(Counter::RefusedRequests);
                return code;
            }
            Self::Code(ReturnCode::UNSUPPORTED_OPERATION) => {
                format!("the verbs cannot receive this operation: {}", operation(request))
            }
            Self::Code(_) => format!("the QP {}", refusal(code).1),
            Self::Unserved(mode) => {
                format!("{mode} cannot carry this operation: {}", operation(request))
            }
            Self::NotIdempotent => {
                "RUDI may repeat a request, and so needs a region whose chosen rkey has bit 63"
                    .into()
            }
            Self::Exec(error) => {
                stale::on_refusal(number, from, &error);
                error.to_string()
            }
        };
        cx.count(Counter::RefusedRequests);
        warning!("refused a request for QP {number:#x} from {from} in job {job}: {reason}");
        code
    }

    /// For the packets of a message that are all refused alike. One explanation will do.
    pub fn report_once(
        self,
        request: &ses::Request,
        from: IpAddr,
        cx: &impl Context,
    ) -> ReturnCode {
        if request.offset() == 0 { self.report(request, from, cx) } else { self.code() }
    }
}

fn operation(request: &ses::Request) -> String {
    let detail = match request.format {
        Format::Small => " with a small header",
        Format::Medium => " with a medium header",
        Format::Standard if request.has_immediate() => " with an immediate",
        Format::Standard => "",
    };
    format!("{}{detail}", request.opcode)
}

/// The memory that a write or a read names.
#[inline]
pub fn range_of(request: &ses::Request) -> Range {
    Range { key: request.key, address: request.buffer_offset, len: request.length }
}

/// The response to `request`; `generation` matters in ROD alone.
#[inline]
pub fn response(request: &ses::Request, code: ReturnCode, generation: u8) -> Ses {
    let succeeded = code == ReturnCode::OK;
    Ses::Response(ses::Response {
        opcode: if succeeded { ResponseOpcode::DEFAULT } else { ResponseOpcode::RESPONSE },
        code,
        message_id: request.message_id,
        generation,
        job_id: request.job_id,
        modified_length: if succeeded { request.length } else { 0 },
    })
}

/// Why a packet is treated as if it had not arrived.
pub enum Rejection {
    Malformed,
    NoRoom,
}

/// A message of which some packets have arrived.
struct Partial {
    id: u16,
    /// An abort has an opcode of its own, and may be the first to arrive.
    opcode: Opcode,
    number: RuNumber,
    length: u32,
    missing: u32,
    /// From its first packet that was executed until it fails.
    qp: Option<QpKey>,
    receive: Receive,
    immediate: Option<u64>,
    error: Option<ReturnCode>,
    /// Whether a guaranteed response has carried `error`.
    reported: bool,
}

#[derive(Default)]
pub struct Placement {
    partial: Vec<Partial>,
    /// In ROD a message that is put off must not be overtaken. So the generation changes, and all
    /// that were sent behind that message are refused until the initiator starts again from it.
    pub generation: u8,
}

impl Placement {
    /// Whether the request's packets carry a message, which an abort may end. Tagged ones are refused.
    #[inline]
    pub fn takes(request: &ses::Request) -> bool {
        use Opcode as O;
        request.format == Format::Standard
            && matches!(
                request.opcode,
                O::WRITE
                    | O::SEND
                    | O::DEFERRABLE_SEND
                    | O::TAGGED_SEND
                    | O::DEFERRABLE_TAGGED_SEND
                    | O::NO_OP
                    | O::ABORT
            )
    }

    /// Executes a packet; also says whether it was the last of its message to arrive.
    #[inline]
    pub fn execute(
        &mut self,
        request: &ses::Request,
        payload: Source<'_>,
        (mode, from): (Mode, IpAddr),
        Io { qps, cx, .. }: &mut Io<impl Context>,
    ) -> Result<(Reply, bool), Rejection> {
        let rest = request.length.checked_sub(request.offset()).ok_or(Rejection::Malformed)?;
        let size = if request.opcode == Opcode::ABORT { rest } else { payload.len() as u32 };
        let mut message = self.take_message(request, size, rest)?;

        if message.error.is_none() {
            let outcome = self
                .check_generation(mode, request)
                .and_then(|()| message.place(request, payload, qps));
            if let Err(refusal) = outcome {
                let mut code = refusal.report(request, from, *cx);
                if mode == Mode::Rod && code == ReturnCode::NO_MATCH {
                    code = ReturnCode::DISABLED_GENERATION;
                }
                // The initiator tries again after either.
                if matches!(code, ReturnCode::DISABLED_GENERATION | ReturnCode::BAD_PID) {
                    self.generation = self.generation.wrapping_add((mode == Mode::Rod).into());
                }
                message.fail(code, qps);
            }
        }
        let response = response(request, message.error.unwrap_or(ReturnCode::OK), self.generation);
        let reply = if message.error.is_some() && !std::mem::replace(&mut message.reported, true) {
            Reply::Guaranteed(response, ArrayVec::new())
        } else {
            Reply::Plain(response)
        };

        message.missing -= size;
        let is_whole = message.missing == 0;
        if is_whole {
            message.complete(request, qps);
        } else {
            self.partial.push(message);
        }
        Ok((reply, is_whole && request.opcode != Opcode::NO_OP))
    }

    pub fn check_generation(&self, mode: Mode, request: &ses::Request) -> Result<(), Refusal> {
        if mode == Mode::Rod && request.generation != self.generation {
            return Err(ReturnCode::WRONG_GENERATION.into());
        }
        Ok(())
    }

    /// The message of a packet that stands for `size` of the `rest` bytes from its offset on.
    #[inline]
    fn take_message(
        &mut self,
        request: &ses::Request,
        size: u32,
        rest: u32,
    ) -> Result<Partial, Rejection> {
        let (id, number, length) = (request.message_id, number_of(request), request.length);
        if size > rest {
            return Err(Rejection::Malformed);
        }
        match self.partial.iter().rposition(|message| message.id == id) {
            Some(index) => {
                let known = &self.partial[index];
                let opcodes = [known.opcode, request.opcode];
                if (known.number, known.length) != (number, length)
                    || size > known.missing
                    || opcodes[0] != opcodes[1] && !opcodes.contains(&Opcode::ABORT)
                {
                    return Err(Rejection::Malformed);
                }
                Ok(self.partial.swap_remove(index))
            }
            None if size < length && self.partial.len() == MAX_PARTIAL => Err(Rejection::NoRoom),
            None => Ok(Partial {
                id,
                opcode: request.opcode,
                number,
                length,
                missing: length,
                qp: None,
                receive: Receive::default(),
                immediate: None,
                error: None,
                reported: false,
            }),
        }
    }

    /// Fails the messages for `qp`, or for every QP, and gives their receives back.
    pub fn cancel(&mut self, qp: Option<QpKey>, qps: &mut Qps) {
        for message in &mut self.partial {
            if message.qp.is_some() && (qp.is_none() || message.qp == qp) {
                message.fail(ReturnCode::BAD_INDEX, qps);
            }
        }
    }

    pub fn trim(&mut self) {
        self.partial.shrink_to_fit();
    }

    #[cfg(test)]
    pub fn heap_size(&self) -> usize {
        self.partial.capacity() * size_of::<Partial>()
    }
}

impl Partial {
    #[inline]
    fn place(
        &mut self,
        request: &ses::Request,
        payload: Source<'_>,
        qps: &mut Qps,
    ) -> Result<(), Refusal> {
        // It opens a PDC for all the QPs of a PIDonFEP.
        if request.opcode == Opcode::NO_OP {
            return Ok(());
        }
        let key = qps.addressed(self.number, request.job_id);
        // An abort can overtake the packets of its message. It learns no more than they would.
        if request.initiator_error || request.opcode == Opcode::ABORT {
            return Err(ReturnCode::INITIATOR_ERROR.into());
        }
        let key = *self.qp.insert(key?);
        qps.hold_reports(key);
        if let Position::First { header_data } = request.position {
            self.immediate = header_data;
        }
        match request.opcode {
            Opcode::SEND | Opcode::DEFERRABLE_SEND => self.send(key, request, payload, qps),
            Opcode::WRITE => self.write(key, request, payload, qps),
            _ => Err(ReturnCode::UNSUPPORTED_OPERATION.into()),
        }
    }

    #[inline]
    fn send(
        &mut self,
        key: QpKey,
        request: &ses::Request,
        payload: Source<'_>,
        qps: &mut Qps,
    ) -> Result<(), Refusal> {
        let qp = &mut qps[key].qp;
        let stored =
            self.receive.store(qp, request.offset(), payload.into(), request.length.into());
        if let Err(error) = stored
            && let Some(status) = error.receive_status()
        {
            self.receive.fail(qp, status, error);
        }
        Ok(stored?)
    }

    #[inline]
    fn write(
        &mut self,
        key: QpKey,
        request: &ses::Request,
        payload: Source<'_>,
        qps: &mut Qps,
    ) -> Result<(), Refusal> {
        let (job, range) = (Some(request.job_id), range_of(request));
        let is_last = self.missing as usize == payload.len();
        if self.immediate.is_some()
            && (is_last || matches!(request.position, Position::First { .. }))
        {
            make_room(&mut self.receive, key, job, range, qps)?;
        }
        Ok(exec::write(&qps[key].qp, job, range, request.offset(), payload.into())?)
    }

    fn fail(&mut self, code: ReturnCode, qps: &mut Qps) {
        self.error = Some(code);
        if let Some(key) = self.qp.take() {
            self.receive.give_back(&mut qps[key].qp);
        }
    }

    /// `request` is that of the last packet to arrive.
    #[inline]
    fn complete(mut self, request: &ses::Request, qps: &mut Qps) {
        let Some(key) = self.qp else { return };
        qps[key].qp.count_message(self.length);
        if !self.receive.is_claimed() && self.immediate.is_none() {
            return;
        }
        let sender = (request.initiator, request.job_id);
        let delivery =
            delivery(request.opcode == Opcode::WRITE, self.length, self.immediate, sender);
        self.receive.complete(&mut qps[key].qp, delivery);
    }
}

/// For the completion of a write with an immediate. It needs room when the write's first part
/// arrives, and still when the last does.
pub fn make_room(
    receive: &mut Receive,
    key: QpKey,
    job: Option<u32>,
    range: Range,
    qps: &mut Qps,
) -> Result<(), Refusal> {
    let held = qps.held_reports();
    let RuQp { qp, semantics, .. } = &mut qps[key];
    exec::check_write(qp, job, range)?;
    if semantics.usage.contains(Usage::IMM_DATA_RQ) {
        receive.claim(qp)?;
    } else if !qp.recv_cq.has_room(held + 1) {
        // No posted receive paces these completions, and a peer must not overrun the CQ.
        return Err(ReturnCode::NO_MATCH.into());
    }
    Ok(())
}

#[inline(always)]
pub fn delivery(
    is_write: bool,
    len: u32,
    immediate: Option<u64>,
    (src_qp, job_id): (u32, u32),
) -> Delivery {
    // UET has no solicited bit, and a program that waits for one must not wait for ever.
    Delivery { is_write, len, immediate, src_qp, job_id, is_solicited: true, ..Delivery::default() }
}
