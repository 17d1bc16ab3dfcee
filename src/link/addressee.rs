//! Keeping packets from another user's process that has taken their addressee's slot.
//!
//! Before the first packet for a QP, a PDC or a connection goes to such a process, we ask whether
//! it has one.

use crate::host::clock::Time;
use crate::host::tuning::STOPPED;
use crate::wire::cm::{CommId, Mad};
use crate::wire::ip::{Envelope, Protocol};
use crate::wire::roce::{self, Opcode, Operation, Qpn};
use crate::wire::uet::pds;
use rustc_hash::{FxHashMap, FxHashSet};
use std::net::IpAddr;

/// So few that neither they nor their answers fill a socket.
pub(super) const MAX_QUESTIONS: usize = 64;
/// Beyond this many answers, all are forgotten.
const MAX_ANSWERS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Addressee {
    Qp(u32),
    Connection(CommId),
    /// With its peer's address and id.
    Pdc {
        id: u16,
        peer: IpAddr,
        peer_id: u16,
    },
}

impl Addressee {
    /// `None` for a packet that names none, and for a plain acknowledgement. That gives nothing
    /// away, and must be able to leave as its process exits.
    pub(super) fn of(envelope: &Envelope, header: &[u8], has_payload: bool) -> Option<Self> {
        if envelope.protocol == Protocol::Roce {
            let operation = Opcode::decode(*header.first()?)?.operation;
            let qp = roce::dest_qp(header)?;
            if qp == Qpn::GSI {
                let mad = Mad::parse(header.last_chunk()?)?;
                return mad.answers_with_private_data().then(|| Self::Connection(mad.ids().1));
            }
            return (!matches!(operation, Operation::Ack | Operation::Notification))
                .then_some(Self::Qp(qp.get()));
        }
        let (id, peer_id) = (pds::named_pdc(header)?, pds::source_pdc(header)?);
        (has_payload || pds::is_request(header)).then_some(Self::Pdc {
            id,
            peer: envelope.src,
            peer_id,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Present,
    Absent,
    /// The question is on its way.
    Unknown,
}

/// What one process has said, and has yet to say.
#[derive(Default)]
pub struct Answers {
    /// With the time until which each holds.
    known: FxHashMap<Addressee, (Presence, Time)>,
    questions: FxHashSet<Addressee>,
    /// Since when packets have waited with no answer coming.
    waiting_since: Option<Time>,
}

impl Answers {
    /// `ask` sends the question, and says whether it could.
    pub fn look_up(
        &mut self,
        addressee: Addressee,
        now: Time,
        ask: impl FnOnce() -> bool,
    ) -> Presence {
        if let Some(&(presence, _)) = self.known.get(&addressee).filter(|known| now < known.1) {
            return presence;
        }
        if !self.questions.contains(&addressee) && self.questions.len() < MAX_QUESTIONS && ask() {
            self.waiting_since.take_if(|_| self.questions.is_empty());
            self.questions.insert(addressee);
        }
        let is_silent = now >= *self.waiting_since.get_or_insert(now) + STOPPED;
        if is_silent { Presence::Absent } else { Presence::Unknown }
    }

    pub fn record(&mut self, addressee: Addressee, is_present: bool, now: Time) {
        if !self.questions.remove(&addressee) {
            return;
        }
        if self.known.len() == MAX_ANSWERS {
            self.known.clear();
        }
        let answer = if is_present {
            (Presence::Present, Time::NEVER)
        } else {
            (Presence::Absent, now + STOPPED)
        };
        self.known.insert(addressee, answer);
        self.waiting_since = None;
    }
}

#[cfg(test)]
mod tests {
    use super::{Presence::*, *};

    #[test]
    fn a_yes_lasts_a_no_expires_and_silence_counts_as_no() {
        let (mut answers, later) = (Answers::default(), Time(0) + STOPPED);
        let [yes, no, silent] = [2, 3, 4].map(Addressee::Qp);
        for addressee in [yes, no, silent] {
            assert_eq!(answers.look_up(addressee, Time(0), || true), Unknown);
        }
        answers.record(yes, true, Time(0));
        answers.record(no, false, Time(0));
        let mut known = |addressee, now| answers.look_up(addressee, now, || panic!("asked again"));
        assert_eq!([known(no, Time(0)), known(silent, Time(0))], [Absent, Unknown]);
        assert_eq!([known(yes, later), known(silent, later)], [Present, Absent]);
        answers.record(silent, true, later);
        assert_eq!(answers.look_up(no, later, || true), Unknown);
    }
}
