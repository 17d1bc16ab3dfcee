//! Which of a request's next packets can leave as a run; see [`crate::transport::roce::middle`].

use super::{Position, Requester};
use crate::transport::roce::outbound::{Segment, psn_count};
use crate::transport::roce::{Connection, middle};
use crate::transport::window::packet_cost;
use crate::transport::{Context, Form};
use crate::verbs::{Qp, SendQueue};

impl Requester {
    /// After a step: sends up to `most` packets that further steps would, up to the next that asks for
    /// an ACK. Returns how many.
    #[inline]
    pub(super) fn send_middle(
        &mut self,
        (qp, sq): (&Qp, &SendQueue),
        to: &Connection,
        (allowance, ack_every): (&mut u32, u32),
        most: u32,
        cx: &mut impl Context,
    ) -> u32 {
        // So the step was of a send or a write that goes on, and there is no RNR NAK to heed.
        let has_more = self.since_ack_request > 0 && self.next != self.cursor_psn;
        if !has_more || self.form != Form::Packet || self.next != self.next_new {
            return 0;
        }
        let (wqe, mtu, index) =
            (sq.wqe(self.cursor), qp.attr.mtu(), self.next.since(self.cursor_psn));
        let (cost, offset) = (packet_cost(mtu), index * mtu);
        let count = (psn_count(wqe, mtu) - index - 1)
            .min(self.room_without_ack_request(*allowance, ack_every, mtu) / cost)
            .min(most);
        let first = Segment::new(to, wqe, self.next, offset, mtu).headers;
        let count = middle::send(&first, (count, mtu), &to.path, cx, |len, take| {
            sq.payload(self.cursor).show(&qp.pd, offset, len, take)
        });
        *allowance -= count * cost;
        self.since_ack_request += count * cost;
        self.in_flight += count * cost;
        (self.next, self.next_new) = (self.next + count, self.next + count);
        self.newest = Position { psn: self.next.previous(), ..self.newest };
        count
    }
}
