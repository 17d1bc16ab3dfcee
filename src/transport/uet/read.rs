//! One packet's part of a read, at the target.

use super::Blocked;
use super::message::number_of;
use super::placement::{Refusal, range_of};
use super::qps::Qps;
use crate::memory::{Dest, Source};
use crate::transport::{Context, NotSent, Path};
use crate::verbs::RuNumber;
use crate::verbs::exec::{self, Range};
use crate::wire::uet::ses::{self, Position, ReturnCode};
use crate::wire::uet::{self, Pds, Ses};

/// Its bytes are fetched each time that it is sent.
#[derive(Clone, Copy)]
pub struct ReadChunk {
    number: RuNumber,
    job_id: u32,
    /// Of the whole read.
    range: Range,
    offset: u32,
    len: u16,
    pub read_id: u16,
}

impl ReadChunk {
    /// Checks the whole read, which counts with its last part.
    pub fn new(request: &ses::Request, qps: &Qps) -> Result<Self, Refusal> {
        let number = number_of(request);
        let ru = &qps[qps.addressed(number, request.job_id)?];
        let (job_id, range, offset) = (request.job_id, range_of(request), request.offset());
        let rest = range.len.checked_sub(offset).ok_or(ReturnCode::BAD_ADDRESS)?;
        let len = match request.position {
            Position::Later { payload_len: len @ 1.., .. } => len.into(),
            _ => rest.min(ru.mtu()),
        };
        if len > rest || (len > ru.mtu() && len > ru.qp.pd.adapter().info.active_mtu()) {
            return Err(ReturnCode::UNSUPPORTED_SIZE.into());
        }
        exec::check_read(&ru.qp, Some(job_id), range)?;
        if len == rest {
            ru.qp.count_message(range.len);
        }
        Ok(Self { number, job_id, range, offset, len: len as u16, read_id: request.message_id })
    }

    pub fn is_last(&self) -> bool {
        self.offset + u32::from(self.len) == self.range.len
    }

    /// Checks the whole read again, and lends this part of it to `take`, which must not allocate.
    #[inline]
    pub fn with_data<R>(
        &self,
        qps: &Qps,
        take: impl FnOnce(Source<'_>) -> R,
    ) -> Result<R, Refusal> {
        let qp = &qps[qps.addressed(self.number, self.job_id)?].qp;
        let part = self.offset as usize..self.offset as usize + usize::from(self.len);
        Ok(exec::read_part(qp, Some(self.job_id), self.range, part, take)?)
    }

    /// The header and a copy of the bytes, of which there are none if the read fails now.
    pub fn fetch(&self, qps: &Qps) -> (Ses, Vec<u8>) {
        let mut bytes = vec![0; self.len.into()];
        match self.with_data(qps, |data| Dest::from(&mut bytes[..]).copy_from(data)) {
            Ok(()) => (self.header(ReturnCode::OK), bytes),
            Err(refusal) => (self.header(refusal.code()), Vec::new()),
        }
    }

    pub fn header(&self, code: ReturnCode) -> Ses {
        let succeeded = code == ReturnCode::OK;
        Ses::Data(ses::Data {
            code,
            // The reference implementation finds the read by this id.
            response_id: self.read_id,
            job_id: self.job_id,
            read_id: self.read_id,
            payload_len: if succeeded { self.len } else { 0 },
            modified_length: if succeeded { self.range.len } else { 0 },
            offset: self.offset,
        })
    }

    /// Gives the packet's length.
    #[inline]
    pub fn send(
        &self,
        (path, pds): (&Path, &Pds),
        qps: &Qps,
        cx: &mut impl Context,
    ) -> Result<usize, Blocked> {
        let (header, len) = (uet::headers(pds, &self.header(ReturnCode::OK)), self.len.into());
        cx.set_sender(Some(self.number.get()));
        // The keys are locked inside the link's lock, as by every sender. The other order would
        // deadlock as soon as a registration waited for them.
        let sent = cx.send(path, &header, len, |dest| self.with_data(qps, |it| dest.copy_from(it)));
        cx.set_sender(None);
        match sent {
            Ok(()) => Ok(header.len() + len),
            Err(NotSent::Blocked) => Err(Blocked),
            // The region or the QP has gone since the request was accepted.
            Err(NotSent::Failed(refusal)) => {
                let header = uet::headers(pds, &self.header(refusal.code()));
                cx.send_bytes(path, &header, Source::EMPTY).map_err(|_| Blocked)?;
                Ok(header.len())
            }
        }
    }
}
