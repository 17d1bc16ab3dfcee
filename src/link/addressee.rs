//! Keeping packets from another user's process that has taken their addressee's slot.
//!
//! Before the first packet for a QP, a PDC or a connection goes to such a process, we ask whether it has one.

use crate::host::clock::Time;
use crate::wire::cm::{CommId, Mad};
use crate::wire::ip::{Envelope, Protocol};
use crate::wire::roce::{self, Opcode, Operation, Qpn};
use crate::wire::uet::pds;
use rustc_hash::FxHashMap;
use std::net::IpAddr;
use std::time::Duration;

/// How long packets wait for an answer, and how long a "no" holds.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(250);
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

/// What one process has said, and when it was asked.
#[derive(Default)]
pub struct Answers(FxHashMap<Addressee, (Presence, Time)>);

impl Answers {
    /// `ask` sends the question, and says whether it could.
    pub fn look_up(
        &mut self,
        addressee: Addressee,
        now: Time,
        ask: impl FnOnce() -> bool,
    ) -> Presence {
        match self.0.get(&addressee) {
            Some(&(presence, asked_at))
                if presence == Presence::Present || now < asked_at + ANSWER_TIMEOUT =>
            {
                presence
            }
            Some((Presence::Unknown, _)) => Presence::Absent,
            _ => {
                if self.0.len() == MAX_ANSWERS {
                    self.0.clear();
                }
                let presence = if ask() { Presence::Unknown } else { Presence::Absent };
                self.0.insert(addressee, (presence, now));
                presence
            }
        }
    }

    pub fn record(&mut self, addressee: Addressee, is_present: bool) {
        if let Some((presence, _)) = self.0.get_mut(&addressee) {
            *presence = if is_present { Presence::Present } else { Presence::Absent };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_yes_lasts_a_no_expires_and_silence_counts_as_no() {
        let (mut answers, later) = (Answers::default(), Time(0) + ANSWER_TIMEOUT);
        let [yes, no, silent] = [2, 3, 4].map(Addressee::Qp);
        for addressee in [yes, no, silent] {
            assert_eq!(answers.look_up(addressee, Time(0), || true), Presence::Unknown);
        }
        answers.record(yes, true);
        answers.record(no, false);
        let mut known = |addressee, now| answers.look_up(addressee, now, || panic!("asked again"));
        assert_eq!(
            [known(no, Time(1)), known(silent, Time(1))],
            [Presence::Absent, Presence::Unknown]
        );
        assert_eq!(
            [known(yes, later), known(silent, later)],
            [Presence::Present, Presence::Absent]
        );
        assert_eq!(answers.look_up(no, later, || true), Presence::Unknown);
    }
}
