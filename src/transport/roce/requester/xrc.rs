//! What the requester of XRC adds to that of RC.
//!
//! The SRQs that its requests name may be in different processes, between which nothing keeps packets
//! in order. So a request for another SRQ waits until all before it have completed.

use super::Requester;
use crate::transport::roce::Connection;
use crate::transport::roce::outbound::Segment;
use crate::transport::{Context, Path};
use crate::verbs::{Payload, Qp, SendQueue, SendWqe, Target};
use crate::wire::roce::Srqn;

/// The SRQ that a request names, unless that is the present one.
#[inline]
pub(super) fn other_srq(wqe: &SendWqe, to: &Connection) -> Option<Srqn> {
    match wqe.wr.target {
        Target::Srq(srq) if srq != to.srq => Some(srq),
        _ => None,
    }
}

impl Requester {
    /// Before a turn: turns to the next request's SRQ if it may.
    #[inline(never)]
    pub fn follow_srq(&mut self, sq: &SendQueue, to: &mut Connection) {
        if let Some(srq) = self.next_srq(sq, to) {
            self.on_modify(srq.slot() != to.srq.slot());
            to.aim_at(srq);
        }
    }

    /// Another SRQ that it may turn to. After a turn there is one only if that has ended with a local
    /// operation.
    #[inline(never)]
    pub fn next_srq(&self, sq: &SendQueue, to: &Connection) -> Option<Srqn> {
        let is_next = sq.head() == self.begun && sq.head() != sq.tail();
        is_next.then(|| other_srq(sq.wqe(sq.head()), to))?
    }
}

/// After a time-out. If no process has the SRQ's slot, this copy gets the refusal that a NIC would give.
pub(super) fn send_unsteered(
    mut segment: Segment,
    qp: &Qp,
    to: &Connection,
    payload: Payload<'_>,
    cx: &mut impl Context,
) {
    segment.headers.xrc = segment.headers.xrc.unsteered();
    // The next time-out tries again.
    let _ = segment.send(qp, &Path { slot: None, ..to.path }, payload, cx);
}
