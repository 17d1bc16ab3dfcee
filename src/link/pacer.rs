//! Keeps UC and UD packets from overflowing a peer's socket, as PFC would on a real fabric.
//!
//! Every so many bytes a packet is marked, by setting both AckReq and MigReq, which mean nothing
//! to these services. A Ferrule peer answers with a congestion notification that has the same
//! PSN once it has read that far. Any other peer stays mute, and is sent to at a fixed rate.

use crate::host::clock::Time;
use crate::wire::roce::Psn;
use arrayvec::ArrayVec;
use std::time::Duration;

/// The marks that may be unanswered, and the buffer bytes between two. Together they are less
/// than the smallest socket buffer that an unprivileged peer has.
const MARKS: usize = 4;
const SPACING: u32 = 96 << 10;
/// How long a peer may take before it counts as mute.
const PATIENCE: Duration = Duration::from_millis(250);
/// What a mute peer gets for the same bytes.
const MUTE_INTERVAL: Duration = Duration::from_micros(400);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Send,
    SendMarked,
    Wait,
}

#[derive(Debug)]
pub struct Pacer {
    marks: ArrayVec<(Psn, Time), MARKS>,
    since_mark: u32,
    can_answer: bool,
    mute: bool,
}

impl Pacer {
    /// A multicast group cannot answer.
    pub fn new(can_answer: bool) -> Self {
        Self { marks: ArrayVec::new(), since_mark: 0, can_answer, mute: !can_answer }
    }

    pub fn admit(&mut self, psn: Psn, cost: u32, now: Time) -> Verdict {
        if self.marks.is_full() {
            if now - self.marks[0].1 < if self.mute { MUTE_INTERVAL } else { PATIENCE } {
                return Verdict::Wait;
            }
            self.marks.remove(0);
            self.mute = true;
        }
        self.since_mark += cost;
        if self.since_mark < SPACING {
            return Verdict::Send;
        }
        self.since_mark = 0;
        self.marks.push((psn, now));
        if self.can_answer { Verdict::SendMarked } else { Verdict::Send }
    }

    /// Returns whether it had such a mark.
    pub fn confirm(&mut self, psn: Psn) -> bool {
        let found = self.marks.iter().position(|&(marked, _)| marked == psn);
        if let Some(index) = found {
            self.marks.drain(..=index);
            self.mute = false;
        }
        found.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admitted(pacer: &mut Pacer, now: Time) -> usize {
        (0..100).take_while(|&n| pacer.admit(Psn::new(n), SPACING, now) != Verdict::Wait).count()
    }

    #[test]
    fn a_sender_waits_for_answers_and_then_for_time() {
        let (mut pacer, start) = (Pacer::new(true), Time(0));
        assert_eq!(admitted(&mut pacer, start), MARKS);
        pacer.confirm(Psn::new(1));
        assert_eq!(admitted(&mut pacer, start), 2);
        assert_eq!(admitted(&mut pacer, start + MUTE_INTERVAL), 0);
        assert_eq!(admitted(&mut pacer, start + PATIENCE), MARKS);
        assert_eq!(admitted(&mut pacer, start + PATIENCE + MUTE_INTERVAL), MARKS);
    }
}
