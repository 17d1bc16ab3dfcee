//! Short sends and writes to a process on the same device, while no packet is outstanding.
//!
//! They are too brief to be worth a [`Message`], and become one only if something is in their way.

use super::local::{MOST, Query};
use super::{Initiator, LIMIT, Phase};
use crate::host::clock::{Clock, Time};
use crate::memory::CopyRun;
use crate::transport::uet::channel::Channel;
use crate::transport::uet::message::Message;
use crate::transport::uet::qps::{QpKey, Qps};
use crate::transport::{Form, ShortSink, ShortWriter, local};
use crate::verbs::{Operation, RuNumber, RuQp, SendWqe, Status};
use crate::wire::local::{MAX_SHORT_DATA, RuDescriptor as Descriptor, RuPlainWrite, RuWrite};

#[derive(Clone, Copy, Default)]
pub struct ShortMessage {
    pub qp: QpKey,
    /// In its send queue.
    pub entry: u32,
    pub to: RuNumber,
    pub job_id: u32,
    /// See [`Message::since`].
    pub since: Time,
}

#[inline(always)]
pub fn is_short(wqe: &SendWqe) -> bool {
    wqe.len <= MAX_SHORT_DATA && !wqe.wr.operation.fetches()
}

impl Initiator {
    /// Whether short messages would have nothing to wait for.
    pub fn takes_short(&self) -> bool {
        let local = &self.local;
        (self.phase, local.reads, local.begun) == (Phase::Open, 0, self.waiting.len())
            && local.form != Form::Packet
            && local.query == Query::None
            && self.active.is_empty()
            && self.put_off.messages.is_empty()
            && self.waiting.back().is_none_or(|last| last.attempt.all_sent)
    }

    /// Only while it `takes_short`. Returns whether that is the first to wait for a turn.
    #[inline(always)]
    pub fn add_short(&mut self, message: ShortMessage) -> bool {
        self.local.short.make_room();
        self.local.short.push(message);
        self.local.unsent += 1;
        self.local.unsent == 1
    }

    /// See [`crate::transport::Transport::transmit_short`].
    #[inline(always)]
    pub fn transmit_short(
        &mut self,
        channel: &Channel,
        writer: &dyn ShortWriter,
        qps: &Qps,
        now: impl Clock,
    ) -> Option<Time> {
        // A time that was read afterwards would not prove that they had missed the target.
        let (count, now) = (self.local.unsent as u64, now());
        local::send_each(writer, count, |sink, run| self.send_short(channel, sink, qps, run, now))?;
        self.outbound.timer.start_as_usual(now, || LIMIT);
        Some(self.outbound.timer.deadline())
    }

    #[inline(never)]
    fn send_short(
        &mut self,
        channel: &Channel,
        sink: &dyn ShortSink,
        qps: &Qps,
        run: Option<&mut CopyRun>,
        now: Time,
    ) -> Option<()> {
        let local = &mut self.local;
        let has_room = local.outstanding() < MOST;
        let message = local.short.nth_last_mut(local.unsent).filter(|_| has_room)?;
        message.since = now;
        let message = *message;
        let RuQp { qp, sends, src_id, .. } = &qps[message.qp];
        let wqe = sends.wqe(message.entry);
        let data = (qp, sends.payload(message.entry), wqe.len as usize);
        let describe = |kind, immediate| {
            local.describe(channel, (kind, immediate), (message.to, message.job_id, *src_id), qps)
        };
        let is_sent = match wqe.wr.operation {
            Operation::Send { immediate } => {
                local::send_short(sink, describe(Descriptor::SEND, immediate), data, run)
            }
            Operation::Write { remote, immediate: None } => {
                let descriptor =
                    Descriptor { immediate: remote.address, ..describe(Descriptor::WRITE, None) };
                local::send_short(sink, RuPlainWrite { descriptor, key: remote.key }, data, run)
            }
            Operation::Write { remote, immediate } => {
                let write = RuWrite {
                    descriptor: describe(Descriptor::WRITE, immediate),
                    address: remote.address,
                    key: remote.key,
                };
                local::send_short(sink, write, data, run)
            }
            _ => false,
        };
        is_sent.then_some(())?;
        (local.next, local.unsent) = (local.next.wrapping_add(1), local.unsent - 1);
        Some(())
    }

    /// Takes in an ACK that it `awaits`, if only short messages are outstanding.
    #[inline(always)]
    pub fn on_short_ack(&mut self, sequence: u16, qps: &mut Qps, now: Time) -> Option<()> {
        (self.local.begun == 0).then_some(())?;
        self.local.unanswered = sequence;
        self.complete_short(qps);
        self.outbound.timer.answered();
        if sequence != self.local.next {
            self.outbound.timer.start_as_usual(now, || LIMIT);
        }
        Some(())
    }

    /// Those that have left are the latest descriptors.
    #[inline(always)]
    pub(super) fn complete_short(&mut self, qps: &mut Qps) {
        let kept = self.local.unsent + self.local.outstanding() as usize;
        while self.local.short.len() > kept
            && let Some(ShortMessage { qp: key, entry, job_id, .. }) = self.local.short.pop()
        {
            let RuQp { qp, sends, .. } = &mut qps[key];
            sends.complete(qp, entry, Status::Success, job_id);
            if qp.has_failed() {
                qps.completed(key);
            }
        }
    }

    /// Moves the short messages to `waiting`.
    pub fn lengthen(&mut self, qps: &Qps) {
        let local = &mut self.local;
        let sent = local.short.len() - std::mem::take(&mut local.unsent);
        for (index, ShortMessage { qp, entry, to, job_id, since }) in
            std::iter::from_fn(|| local.short.pop()).enumerate()
        {
            let mut message = Message::new(qp, &qps[qp], entry, (to, job_id), since);
            if index < sent {
                message.attempt.last_descriptor = local.next.wrapping_sub((sent - index) as u16);
                (message.attempt.offset, message.attempt.all_sent) = (message.first.length, true);
            }
            self.waiting.push_back(message);
        }
        local.begun += sent;
    }
}
