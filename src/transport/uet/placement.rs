//! Executing sends and writes, whose packets may arrive in any order.

use super::channel::Reply;
use super::message::{number_of, refusal};
use super::qps::{QpKey, Qps};
use crate::host::counters::Counter;
use crate::host::log::warning;
use crate::memory::Source;
use crate::verbs::{Access, Accessor, Completion, CompletionFlags, CompletionOpcode, Denial};
use crate::verbs::{RecvWqe, RuNumber, RuQp, Status, Usage};
use crate::wire::uet::Ses;
use crate::wire::uet::pds::Mode;
use crate::wire::uet::ses::{self, Opcode, Position, ResponseOpcode, ReturnCode};
use arrayvec::ArrayVec;
use std::net::IpAddr;

/// The most messages of one PDC that have arrived in part.
const MAX_PARTIAL: usize = 256;

/// Why a request is not executed.
#[derive(Clone, Copy)]
pub enum Refusal {
    Code(ReturnCode),
    Denied(Denial),
}

impl From<ReturnCode> for Refusal {
    fn from(code: ReturnCode) -> Self {
        Self::Code(code)
    }
}

impl From<Denial> for Refusal {
    fn from(denial: Denial) -> Self {
        Self::Denied(denial)
    }
}

impl Refusal {
    pub fn code(self) -> ReturnCode {
        match self {
            Self::Code(code) => code,
            Self::Denied(Denial::UnknownKey { .. } | Denial::Qp { .. }) => ReturnCode::BAD_KEY,
            Self::Denied(Denial::Lost { .. } | Denial::Changing { .. }) => {
                ReturnCode::NO_TRANSLATION
            }
            Self::Denied(Denial::Rights { .. }) => ReturnCode::PERMISSION_VIOLATION,
            Self::Denied(Denial::Range { .. } | Denial::Ambiguous { .. }) => {
                ReturnCode::BAD_ADDRESS
            }
            Self::Denied(Denial::Job { .. }) => ReturnCode::BAD_JOB,
        }
    }

    /// Counts and explains it.
    #[cold]
    pub fn report(self, request: &ses::Request, from: IpAddr) -> ReturnCode {
        let (code, number, job) = (self.code(), number_of(request).get(), request.job_id);
        let reason = match self {
            _ if refusal(code).0 == Status::RnrRetryExceeded => {
                Counter::RnrNaksSent.increment();
                return code;
            }
            Self::Code(ReturnCode::INITIATOR_ERROR) => return code,
            // The failed receive has been explained already.
            Self::Code(ReturnCode::TOO_LONG | ReturnCode::HOST_ACCESS_FAILED) => {
                Counter::RefusedRequests.increment();
                return code;
            }
            Self::Code(_) => format!("the QP {}", refusal(code).1),
            Self::Denied(denial) => denial.to_string(),
        };
        Counter::RefusedRequests.increment();
        warning!("refused a request for QP {number:#x} from {from} in job {job}: {reason}");
        code
    }
}

/// Who may reach memory through `ru`, if its access flags allow `access` at all.
#[inline]
pub fn accessor(ru: &RuQp, access: Access, job_id: u32) -> Result<Accessor, Refusal> {
    if !ru.qp.attr.access.contains(access) {
        return Err(ReturnCode::OPERATION_VIOLATION.into());
    }
    Ok(Accessor { qp: ru.qp.number, job: Some(job_id) })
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
    receive: Option<RecvWqe>,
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
    /// Executes a packet; also says whether it was the last of its message to arrive.
    #[inline]
    pub fn execute(
        &mut self,
        request: &ses::Request,
        payload: Source<'_>,
        (mode, from): (Mode, IpAddr),
        qps: &mut Qps,
    ) -> Result<(Reply, bool), Rejection> {
        let rest = request.length.checked_sub(request.offset()).ok_or(Rejection::Malformed)?;
        let size = if request.opcode == Opcode::ABORT { rest } else { payload.len() as u32 };
        let mut message = self.take_message(request, size, rest)?;

        if message.error.is_none() {
            let outcome = self
                .check_generation(mode, request)
                .and_then(|()| message.place(request, payload, qps));
            if let Err(refusal) = outcome {
                let mut code = refusal.report(request, from);
                if mode == Mode::Rod && code == ReturnCode::NO_MATCH {
                    code = ReturnCode::DISABLED_GENERATION;
                    self.generation = self.generation.wrapping_add(1);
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
                receive: None,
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
    fn claim_receive(&mut self, key: QpKey, qps: &mut Qps) -> Result<&RecvWqe, Refusal> {
        let receive = match self.receive.take() {
            Some(claimed) => claimed,
            None => {
                let mut receive = qps.spare_receives.pop().unwrap_or_default();
                if !qps[key].take_receive(&mut receive) {
                    qps.spare_receives.push(receive);
                    return Err(ReturnCode::NO_MATCH.into());
                }
                receive
            }
        };
        Ok(self.receive.insert(receive))
    }

    #[inline]
    fn send(
        &mut self,
        key: QpKey,
        request: &ses::Request,
        payload: Source<'_>,
        qps: &mut Qps,
    ) -> Result<(), Refusal> {
        let RecvWqe { wr_id, ref sges, capacity } = *self.claim_receive(key, qps)?;
        let (qp, length) = (&mut qps[key].qp, request.length);
        let (status, code, reason) = if u64::from(length) > capacity {
            let reason = format!("a message of {length} bytes does not fit {capacity}");
            (Status::LocalLength, ReturnCode::TOO_LONG, reason)
        } else if let Err(denial) =
            qp.receive_pd().keys().scatter(sges, request.offset().into(), payload)
        {
            (Status::LocalProtection, ReturnCode::HOST_ACCESS_FAILED, denial.to_string())
        } else {
            return Ok(());
        };
        qp.explain(wr_id, status, format_args!("{reason}"));
        qp.fail_receive(wr_id, status);
        qps.completed(key);
        qps.spare_receives.extend(self.receive.take());
        Err(code.into())
    }

    /// Each packet checks the range of the whole message, so a refused one writes no byte.
    #[inline]
    fn write(
        &mut self,
        key: QpKey,
        request: &ses::Request,
        payload: Source<'_>,
        qps: &mut Qps,
    ) -> Result<(), Refusal> {
        let ses::Request { key: rkey, buffer_offset: address, length, .. } = *request;
        let access = Access::REMOTE_WRITE;
        let by = accessor(&qps[key], access, request.job_id)?;
        // The completion needs its place at the first packet, and still at the last to arrive.
        let is_last = self.missing as usize == payload.len();
        if self.immediate.is_some()
            && (is_last || matches!(request.position, Position::First { .. }))
        {
            let RuQp { qp, semantics, .. } = &qps[key];
            if length > 0 {
                qp.pd.keys().write_remote(rkey, (address, length.into()), access, by, |_| ())?;
            }
            if semantics.usage.contains(Usage::IMM_DATA_RQ) {
                self.claim_receive(key, qps)?;
            } else if qp.recv_cq.backlog() >= qp.recv_cq.capacity() as u64 {
                // No posted receive paces these completions, and a peer must not overrun the CQ.
                return Err(ReturnCode::NO_MATCH.into());
            }
        }
        // As in RC, the key of an empty write is not looked at.
        if length > 0 {
            qps[key].qp.pd.keys().write_remote(
                rkey,
                (address, length.into()),
                access,
                by,
                |mut dest| {
                    dest.take(request.offset() as usize);
                    dest.take(payload.len()).deliver(payload);
                },
            )?;
        }
        Ok(())
    }

    fn fail(&mut self, code: ReturnCode, qps: &mut Qps) {
        self.error = Some(code);
        if let (Some(key), Some(receive)) = (self.qp.take(), self.receive.take()) {
            qps[key].return_receive(receive);
        }
    }

    /// `request` is that of the last packet to arrive.
    #[inline]
    fn complete(self, request: &ses::Request, qps: &mut Qps) {
        let Some(key) = self.qp else { return };
        if self.receive.is_none() && self.immediate.is_none() {
            return;
        }
        let ru = &mut qps[key];

        let completion = Completion {
            wr_id: self.receive.as_ref().map_or(0, |receive| receive.wr_id),
            opcode: match request.opcode {
                Opcode::WRITE => CompletionOpcode::ReceiveWriteImmediate,
                _ => CompletionOpcode::Receive,
            },
            immediate: self.immediate.unwrap_or(0),
            flags: self.immediate.map_or(CompletionFlags::empty(), |_| CompletionFlags::WITH_IMM),
            byte_len: self.length,
            src_qp: request.initiator,
            job_id: request.job_id,
            ..Completion::default()
        };
        // UET has no solicited bit, and a program that waits for one must not wait for ever.
        ru.qp.complete_receive(completion, true);
        qps.completed(key);
        qps.spare_receives.extend(self.receive);
    }
}
