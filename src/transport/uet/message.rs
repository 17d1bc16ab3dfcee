//! One work request on its way, as packets.

use super::qps::{QpKey, Qps};
use crate::host::clock::Time;
use crate::host::tuning::RU_GIVE_UP;
use crate::memory::Source;
use crate::verbs::{AccessError, Operation, Remote, RuNumber, RuQp, SendFlags, Status};
use crate::wire::uet::ses::{self, Opcode, Position, ReturnCode};
use crate::wire::uet::{Psn, vendor};
use std::fmt;
use std::net::IpAddr;

/// Names one packet of a PDC's messages.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub message_id: u16,
    pub offset: u32,
    /// It stands for the rest of its message, which has failed.
    pub aborts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Refused(ReturnCode),
    Denied(AccessError),
    /// The target cuts reads into pieces of this size, which is less than ours.
    ShortData(u32),
    Silence,
    PdcLost,
    /// Its QP has stopped, and has dealt with the request.
    Disowned,
}

impl Failure {
    /// Whether the target lacked a receive for this message or, in ROD, for one before it.
    pub fn is_put_off(self) -> bool {
        self.lacks_receive() || self == Self::Refused(ReturnCode::WRONG_GENERATION)
    }

    pub fn lacks_receive(self) -> bool {
        use ReturnCode as C;
        matches!(self, Self::Refused(C::NO_MATCH | C::DISABLED | C::DISABLED_GENERATION))
    }

    fn status(self, request: &ses::Request) -> Status {
        match self {
            Self::Refused(code) => refusal_of(request, code).0,
            Self::Denied(_) => Status::LocalProtection,
            Self::ShortData(_) => Status::BadResponse,
            Self::Silence | Self::PdcLost => Status::RetryExceeded,
            Self::Disowned => Status::Flushed,
        }
    }
}

/// The completion status for a target's return code, and what the code says of the target.
pub fn refusal(code: ReturnCode) -> (Status, &'static str) {
    use {ReturnCode as C, Status::*};
    match code {
        C::NO_MATCH | C::DISABLED | C::DISABLED_GENERATION | C::WRONG_GENERATION => {
            (RnrRetryExceeded, "has no receive posted, or no room in its CQ")
        }
        C::BAD_PID | C::BAD_INDEX | C::UNDELIVERABLE => {
            (RemoteInvalidRequest, "does not exist, or is not in Rts")
        }
        C::TOO_LONG | C::UNSUPPORTED_SIZE => (RemoteInvalidRequest, "cannot take that length"),
        C::UNSUPPORTED_OPERATION => (RemoteInvalidRequest, "does not have that operation"),
        C::ATOMIC_OPERATION | C::ATOMIC_DATATYPE | C::ATOMIC_SIZE | C::ATOMIC_UNALIGNED => (
            RemoteInvalidRequest,
            "has no atomic but a sum or compare-and-swap of one aligned word",
        ),
        C::BAD_JOB => (RemoteAccess, "or its region belongs to another job"),
        C::BAD_KEY => (RemoteAccess, "does not know the key"),
        C::BAD_ADDRESS | C::OUT_OF_RANGE => (RemoteAccess, "finds the range outside the region"),
        C::NO_TRANSLATION => (RemoteAccess, "finds that its program has given up those pages"),
        C::PERMISSION_VIOLATION | C::OPERATION_VIOLATION | C::TRANSLATION_PERMISSION => {
            (RemoteAccess, "or its region does not allow that access")
        }
        _ => (RemoteOperation, "could not carry out the request"),
    }
}

/// The same, with what the reference implementation means by some codes.
fn refusal_of(request: &ses::Request, code: ReturnCode) -> (Status, &'static str) {
    match (request.opcode, code) {
        (Opcode::WRITE, ReturnCode::UNSUPPORTED_SIZE) => refusal(ReturnCode::BAD_ADDRESS),
        (Opcode::SEND, ReturnCode::OPERATION_VIOLATION) => {
            (Status::RemoteInvalidRequest, "finds the request invalid")
        }
        _ => refusal(code),
    }
}

pub struct Message {
    /// The QP and the entry in its send queue, until that QP stops.
    pub owner: Option<(QpKey, u32)>,
    /// The header of its first packet.
    pub first: ses::Request,
    job_id: u32,
    pub mtu: u32,
    /// Whether it starts only when earlier reads have their data.
    pub follows_reads: bool,
    /// When it was posted or, later, when its attempt began. Nothing of that left any earlier.
    pub since: Time,
    /// It has been passed on once from a target that had given up its PIDonFEP.
    pub was_redirected: bool,
    /// When a target first put it off.
    pub put_off_at: Option<Time>,
    /// It has been tried as descriptors, and has not got through.
    pub needs_packets: bool,
    /// A fault takes its next packet.
    pub is_lost: bool,
    pub attempt: Attempt,
}

/// One try at sending a message.
#[derive(Default)]
pub struct Attempt {
    pub first_psn: Psn,
    /// Or else the number of its latest descriptor.
    pub last_descriptor: u16,
    /// Where its next packet begins.
    pub offset: u32,
    pub all_sent: bool,
    /// Packets that have left and have no result.
    pub unresolved: u32,
    /// Packets of read data that were asked for and have not come.
    pub data_awaited: u32,
    /// What its descriptors have asked for, and has not come.
    pub bytes_awaited: u32,
    pub failure: Option<Failure>,
}

impl Message {
    #[inline]
    pub fn new(
        key: QpKey,
        ru: &RuQp,
        entry: u32,
        (qpn, job_id): (RuNumber, u32),
        since: Time,
    ) -> Self {
        let wqe = ru.sends.wqe(entry);
        let nowhere = Remote { address: 0, key: 0 };
        let (opcode, remote, header_data) = match wqe.wr.operation {
            Operation::Send { immediate } => (Opcode::SEND, nowhere, immediate),
            Operation::Write { remote, immediate } => (Opcode::WRITE, remote, immediate),
            Operation::Read { remote } => (Opcode::READ, remote, None),
            _ => unreachable!("an RU QP takes no other operation"),
        };
        let first = ses::Request {
            format: ses::Format::Standard,
            opcode,
            delivery_complete: wqe.wr.flags.contains(SendFlags::DELIVERY_COMPLETE),
            initiator_error: false,
            relative: qpn.is_relative(),
            position: Position::First { header_data },
            last: false,
            message_id: 0,
            generation: 0,
            job_id,
            pid_on_fep: qpn.pid_on_fep(),
            resource_index: qpn.resource_index(),
            buffer_offset: remote.address,
            initiator: ru.src_id,
            key: remote.key,
            length: wqe.len,
        };
        Self {
            owner: Some((key, entry)),
            first,
            job_id,
            mtu: ru.mtu(),
            follows_reads: wqe.wr.flags.contains(SendFlags::FENCE)
                || ru.semantics.order.follows_reads(&wqe.wr.operation),
            since,
            was_redirected: false,
            put_off_at: None,
            needs_packets: false,
            is_lost: false,
            attempt: Attempt::default(),
        }
    }

    /// The no-op that opens a PDC ahead of this message. Until the first answer a packet names no
    /// process, so its copies could be executed by two in turn.
    pub fn opening(&self) -> Self {
        let first = ses::Request {
            opcode: Opcode::NO_OP,
            position: Position::First { header_data: None },
            buffer_offset: 0,
            key: vendor::OPENING_KEY,
            length: 0,
            ..self.first
        };
        Self {
            owner: None,
            first,
            follows_reads: false,
            put_off_at: None,
            needs_packets: true,
            is_lost: false,
            attempt: Attempt::default(),
            ..*self
        }
    }

    pub fn is_opening(&self) -> bool {
        self.first.opcode == Opcode::NO_OP
    }

    pub fn is_read(&self) -> bool {
        self.first.opcode == Opcode::READ
    }

    /// How many bytes of the message the packet at `offset` stands for.
    pub fn span(&self, offset: u32) -> u32 {
        self.mtu.min(self.first.length - offset)
    }

    /// The SES header and the payload length of a packet.
    #[inline]
    pub fn packet(&self, chunk: Chunk) -> (ses::Request, u32) {
        let Chunk { offset, aborts, .. } = chunk;
        let span = if aborts { 0 } else { self.span(offset) };
        let mut header = self.first;
        if offset != 0 {
            header.position = Position::Later { offset, payload_len: span as u16 };
        }
        if aborts {
            header.opcode = Opcode::ABORT;
        }
        header.last = aborts || offset + span == header.length;
        header.initiator_error = !aborts && !self.is_read() && self.has_lost_its_data();
        (header, if self.is_read() { 0 } else { span })
    }

    fn has_lost_its_data(&self) -> bool {
        (self.owner.is_none() && !self.is_opening())
            || matches!(self.attempt.failure, Some(Failure::Denied(_)))
    }

    /// The first failure stands, except that a local one is final.
    pub fn fail(&mut self, failure: Failure) {
        if self.attempt.failure.is_none() || matches!(failure, Failure::Denied(_)) {
            self.attempt.failure = Some(failure);
        }
    }

    /// Stores the data that answers the read's packet at `offset`.
    pub fn store(&mut self, offset: u32, data: Source<'_>, qps: &Qps) {
        let (Some((key, entry)), None) = (self.owner, self.attempt.failure) else { return };
        let span = self.span(offset) as usize;
        if data.len() < span {
            return self.fail(Failure::ShortData(data.len() as u32));
        }
        let RuQp { qp, sends, .. } = &qps[key];

        if let Err(error) = sends.payload(entry).write(&qp.pd, offset, data.slice(0..span).into()) {
            self.fail(Failure::Denied(error));
        }
    }

    pub fn is_finished(&self) -> bool {
        let Attempt { all_sent, unresolved, data_awaited, failure, .. } = self.attempt;
        all_sent && unresolved == 0 && (data_awaited == 0 || failure.is_some())
    }

    #[inline]
    pub fn complete(self, peer: IpAddr, qps: &mut Qps) {
        let Some((key, entry)) = self.owner else { return };
        let RuQp { qp, sends, .. } = &mut qps[key];
        let status =
            self.attempt.failure.map_or(Status::Success, |failure| failure.status(&self.first));
        if let Some(failure) = self.attempt.failure {
            let explanation = Explanation { message: &self, failure, peer };
            qp.explain(sends.wqe(entry).wr.wr_id, status, format_args!("{explanation}"));
        }
        sends.complete(qp, entry, status, self.job_id);
        qps.completed(key);
    }
}

/// The QP that a request is for.
pub fn number_of(request: &ses::Request) -> RuNumber {
    RuNumber::from_parts(request.relative, request.resource_index, request.pid_on_fep)
}

struct Explanation<'a> {
    message: &'a Message,
    failure: Failure,
    peer: IpAddr,
}

impl fmt::Display for Explanation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { message: Message { first, job_id, mtu, .. }, failure, peer } = self;
        let peer = format!("QP {:#x} at {peer}", number_of(first).get());
        match failure {
            Failure::Refused(code) => {
                write!(
                    f,
                    "{peer} {} (job {job_id}, {} bytes",
                    refusal_of(first, *code).1,
                    first.length
                )?;
                if first.opcode != Opcode::SEND {
                    write!(f, " at {:#x}, rkey {:#x}", first.buffer_offset, first.key)?;
                }
                write!(f, ", return code {:#x})", code.0)?;
                if *code == ReturnCode::OPERATION_VIOLATION && first.length > *mtu {
                    write!(f, "; or its path MTU is not our {mtu}")?;
                }
                Ok(())
            }
            Failure::Denied(error) => error.fmt(f),
            Failure::ShortData(theirs) => {
                write!(f, "the path MTU of {peer} is {theirs} and ours is {mtu}; make them equal")
            }
            Failure::Silence => write!(f, "{peer} did not answer for {:?}", RU_GIVE_UP),
            Failure::PdcLost => write!(f, "the process of {peer} ended before it answered"),
            Failure::Disowned => f.write_str("its QP has stopped"),
        }
    }
}
