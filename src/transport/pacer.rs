//! Keeps UC and UD packets from overflowing their receiver, as PFC would on a real fabric.
//!
//! Every so many bytes a packet is marked, by setting both AckReq and MigReq, which mean nothing
//! to these services. A Ferrule peer answers with a congestion notification that has the same
//! PSN once it has read that far. Any other peer is sent to at a fixed rate.
//!
//! A UC packet does not name its sender, so nobody can answer a mark for a QP that is gone. A QP
//! that finds only the marks of others in its way therefore sends a *query*: a marked congestion
//! notification, which the process answers whatever QPs it has.

use crate::host::clock::Time;
use crate::host::tuning::{RESEND_SLACK, STOPPED, UNPACED_INTERVAL};
use crate::wire::roce::Psn;
use arrayvec::ArrayVec;

/// The marks that may be unanswered, and the most buffer bytes between two. Together they are less
/// than the smallest socket buffer that an unprivileged peer has.
const MARKS: usize = 4;
const SPACING: u32 = 96 << 10;
/// Beyond `MARKS`, a QP that has none of them may add one, so that it need not wait for others.
const MOST_MARKED_PACKETS: usize = 2 * MARKS;

/// The sending QP's number, and the packet's PSN.
pub type Mark = (u32, Psn);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Send,
    SendMarked,
    /// The packet waits, and a query leaves.
    Query,
    Wait,
}

#[derive(Debug)]
pub struct Pacer {
    marks: ArrayVec<(Mark, Time), { MOST_MARKED_PACKETS + 1 }>,
    spacing: u32,
    since_mark: u32,
    can_answer: bool,
    is_silent: bool,
}

impl Pacer {
    /// A multicast group cannot answer.
    pub fn new(capacity: u32, can_answer: bool) -> Self {
        let spacing = if can_answer { SPACING.min(capacity / MARKS as u32) } else { SPACING };
        Self { marks: ArrayVec::new(), spacing, since_mark: 0, can_answer, is_silent: !can_answer }
    }

    /// What may happen to a packet. `sent` follows if it leaves.
    pub fn admit(&mut self, qp: u32, cost: u32, now: Time) -> Verdict {
        while self.marks.len() >= MARKS {
            if now - self.marks[0].1 >= if self.is_silent { UNPACED_INTERVAL } else { STOPPED } {
                self.marks.remove(0);
                self.is_silent = true;
            } else if self
                .marks
                .get(MOST_MARKED_PACKETS)
                .is_some_and(|query| now - query.1 >= RESEND_SLACK)
            {
                // The query or its answer was lost.
                self.marks.pop();
            } else if self.is_silent
                || self.marks.is_full()
                || self.marks.iter().any(|(mark, _)| mark.0 == qp)
            {
                return Verdict::Wait;
            } else if self.marks.len() < MOST_MARKED_PACKETS {
                return Verdict::SendMarked;
            } else {
                return Verdict::Query;
            }
        }
        if self.can_answer && self.since_mark + cost >= self.spacing {
            Verdict::SendMarked
        } else {
            Verdict::Send
        }
    }

    /// Call this before the packet can be answered.
    pub fn sent(&mut self, mark: Mark, cost: u32, verdict: Verdict, now: Time) {
        self.since_mark += cost;
        let is_marked =
            verdict != Verdict::Send || !self.can_answer && self.since_mark >= self.spacing;
        if is_marked && self.marks.try_push((mark, now)).is_ok() {
            self.since_mark = 0;
        }
    }

    /// Returns whether it had such a mark.
    pub fn confirm(&mut self, mark: Mark) -> bool {
        let found = self.marks.iter().position(|&(marked, _)| marked == mark);
        if let Some(index) = found {
            self.marks.drain(..=index);
            self.is_silent = false;
        }
        found.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admitted(pacer: &mut Pacer, qp: u32, now: Time) -> usize {
        let send = |&psn: &u32| {
            let verdict = pacer.admit(qp, SPACING, now);
            (verdict != Verdict::Wait)
                .then(|| pacer.sent((qp, Psn::new(psn)), SPACING, verdict, now))
                .is_some()
        };
        (0..100).take_while(send).count()
    }

    #[test]
    fn a_sender_waits_for_answers_and_then_for_time() {
        let (mut pacer, start) = (Pacer::new(u32::MAX, true), Time(0));
        assert_eq!(admitted(&mut pacer, 2, start), MARKS);
        pacer.confirm((2, Psn::new(1)));
        assert_eq!(admitted(&mut pacer, 2, start), 2);
        assert_eq!(admitted(&mut pacer, 2, start + UNPACED_INTERVAL), 0);
        assert_eq!(admitted(&mut pacer, 2, start + STOPPED), MARKS);
        assert_eq!(admitted(&mut pacer, 2, start + STOPPED + UNPACED_INTERVAL), MARKS);
    }

    #[test]
    fn the_marks_of_one_qp_do_not_stop_another() {
        let mut pacer = Pacer::new(u32::MAX, true);
        assert_eq!([2, 3].map(|qp| admitted(&mut pacer, qp, Time(0))), [MARKS, 1]);
        pacer.confirm((3, Psn::new(0)));
        assert_eq!(admitted(&mut pacer, 3, Time(0)), MARKS);
    }

    #[test]
    fn one_query_clears_the_marks_that_nobody_answers() {
        let mut pacer = Pacer::new(u32::MAX, true);
        assert_eq!(
            [2, 3, 4, 5, 6].map(|qp| admitted(&mut pacer, qp, Time(0))),
            [MARKS, 1, 1, 1, 1]
        );
        assert_eq!(pacer.admit(7, SPACING, Time(0)), Verdict::Query);
        pacer.sent((7, Psn::new(0)), 0, Verdict::Query, Time(0));
        assert_eq!(pacer.admit(8, SPACING, Time(0)), Verdict::Wait);
        // The first was lost.
        let later = Time(0) + RESEND_SLACK;
        assert_eq!(pacer.admit(8, SPACING, later), Verdict::Query);
        pacer.sent((8, Psn::new(0)), 0, Verdict::Query, later);
        pacer.confirm((8, Psn::new(0)));
        assert_eq!(admitted(&mut pacer, 7, later), MARKS);
    }
}
