//! Executing a PDC's descriptors. See [`super::local`].

use super::Io;
use super::channel::Channel;
use super::placement::{self, delivery};
use super::qps::{QpKey, Qps};
use crate::host::counters::Counter;
use crate::memory::{Dest, Incoming, Loan, Source};
use crate::transport::{Context, Form, local};
use crate::verbs::exec::{self, Range, Receive};
use crate::verbs::{Origin, Qp, Remote, RuNumber};
use crate::wire::local::{MAX_DATA, RuDescriptor as Descriptor, RuPart};
use zerocopy::IntoBytes;

/// In an [`Origin`]'s sender: its PSN is the number of a descriptor.
pub const LOCAL: u32 = 1 << 31;

#[derive(Default)]
pub struct Receiver {
    epoch: u8,
    /// The number of the next descriptor, and what the initiator was last told that it is.
    next: u16,
    told: u16,
    /// The kind of answer that has yet to leave.
    owed: Option<u8>,
    /// The initiator's PIDonFEP.
    peer: u16,
    open: Option<Open>,
    receive: Receive,
}

/// What the next descriptor must be, of a message that has arrived in part.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Open {
    qp: QpKey,
    kind: u8,
    length: u32,
    offset: u32,
}

#[inline(always)]
fn qp_of(descriptor: &Descriptor, qps: &mut Qps) -> Option<QpKey> {
    let &Descriptor { index, addressee, job_id, .. } = descriptor;
    qps.find_addressed(
        RuNumber::from_parts(index & Descriptor::RELATIVE != 0, index, addressee as u16),
        job_id,
    )
}

#[inline(always)]
fn immediate_of(descriptor: &Descriptor) -> Option<u64> {
    (descriptor.kind & Descriptor::WITH_IMMEDIATE != 0).then_some(descriptor.immediate)
}

impl Receiver {
    /// Executes a whole short send or, given its `remote`, write. After `None`, `on_request` has
    /// to take it.
    #[inline(always)]
    pub fn execute_short(
        &mut self,
        (pdc, descriptor): (usize, &Descriptor),
        remote: Option<Remote>,
        data: Source<'_>,
        qps: &mut Qps,
    ) -> Option<()> {
        if (descriptor.epoch, descriptor.sequence) != (self.epoch, self.next) || self.open.is_some()
        {
            return None;
        }
        let (key, immediate, len) =
            (qp_of(descriptor, qps)?, immediate_of(descriptor), data.len() as u32);
        let stored = match remote {
            None => self.receive.store_short(&mut qps[key].qp, data),
            Some(Remote { address, key: rkey }) => {
                let (job, range) = (Some(descriptor.job_id), Range { key: rkey, address, len });
                let has_room = immediate.is_none()
                    || placement::make_room(&mut self.receive, key, job, range, qps).is_ok();
                let qp = &mut qps[key].qp;
                (has_room && exec::write_short(qp, job, range, data))
                    .then(|| self.receive.end(qp).unwrap_or(0))
            }
        };
        let Some(wr_id) = stored else {
            self.receive.give_back(&mut qps[key].qp);
            return None;
        };
        qps[key].qp.count_message(len);
        if remote.is_none() || immediate.is_some() {
            let delivery =
                delivery(remote.is_some(), len, immediate, (descriptor.src_id, descriptor.job_id));
            exec::complete(self.hold_reports(pdc, key, qps), wr_id, delivery);
        }
        (self.next, self.owed, self.peer) =
            (self.next.wrapping_add(1), Some(Descriptor::ACK), descriptor.from);
        Some(())
    }

    #[inline(always)]
    fn hold_reports<'a>(&self, pdc: usize, key: QpKey, qps: &'a mut Qps) -> &'a mut Qp {
        qps.origin = Origin { sender: LOCAL | pdc as u32, psn: self.next.into() };
        qps.hold_reports(key)
    }

    pub fn on_request(
        &mut self,
        (pdc, channel): (usize, &Channel),
        part: &RuPart,
        data: Incoming<'_>,
        io: &mut Io<impl Context>,
    ) {
        let Descriptor { kind, epoch, sequence, from, .. } = part.descriptor;
        self.peer = from;
        if epoch != self.epoch {
            // The `STOP` may have been lost.
            if kind == Descriptor::QUERY && epoch.wrapping_add(1) == self.epoch {
                self.owed = Some(Descriptor::STOP);
            }
            return;
        }
        let is_executed = match kind & Descriptor::KIND {
            // Only the ACK of a packet can ask the initiator to close.
            _ if sequence != self.next || channel.wants_close => None,
            _ if io.cx.has_packet_faults() => None,
            Descriptor::SEND | Descriptor::WRITE => self.place(pdc, part, data, io.qps),
            Descriptor::READ if self.open.is_none() => self.read(channel, part, io),
            _ => None,
        };
        if is_executed.is_none() {
            self.stop(io.qps);
        }
    }

    fn place(
        &mut self,
        pdc: usize,
        part: &RuPart,
        data: Incoming<'_>,
        qps: &mut Qps,
    ) -> Option<()> {
        let &RuPart { ref descriptor, address, key: rkey, length, offset } = part;
        let (key, end) = (qp_of(descriptor, qps)?, offset.checked_add(data.len() as u32)?);
        let this = Open { qp: key, kind: descriptor.kind, length, offset };
        if end > length || self.open.map_or(offset != 0, |open| open != this) {
            return None;
        }
        self.open = Some(this);
        let (is_write, immediate) =
            (descriptor.kind & Descriptor::KIND == Descriptor::WRITE, immediate_of(descriptor));
        let (job, range) = (Some(descriptor.job_id), Range { key: rkey, address, len: length });
        if is_write && immediate.is_some() && (offset == 0 || end == length) {
            placement::make_room(&mut self.receive, key, job, range, qps).ok()?;
        }
        let ru = &mut qps[key];
        match is_write {
            true => exec::write(&ru.qp, job, range, offset, data).ok()?,
            false => self.receive.store(&mut ru.qp, offset, data, length.into()).ok()?,
        }
        ru.qp.count_run(Counter::ShmRxPackets, (data.len() as u32).div_ceil(ru.mtu()));
        self.open = (end < length).then_some(Open { offset: end, ..this });
        if end == length {
            ru.qp.count_message(length);
        }
        if end == length && (!is_write || immediate.is_some()) {
            let delivery =
                delivery(is_write, length, immediate, (descriptor.src_id, descriptor.job_id));
            self.receive.complete(self.hold_reports(pdc, key, qps), delivery);
        }
        (self.next, self.owed) = (self.next.wrapping_add(1), Some(Descriptor::ACK));
        Some(())
    }

    /// Sends the data at once, which acknowledges all before it.
    fn read(
        &mut self,
        channel: &Channel,
        part: &RuPart,
        Io { cx, qps, .. }: &mut Io<impl Context>,
    ) -> Option<()> {
        let &RuPart { ref descriptor, address, key, length, offset } = part;
        let qp_key = qp_of(descriptor, qps)?;
        let (ru, job, their_mtu) = (&qps[qp_key], Some(descriptor.job_id), descriptor.src_id);
        let len = u32::try_from(descriptor.immediate).ok().filter(|&len| len <= Loan::MAX_LEN)?;
        if offset.checked_add(len)? > length
            || their_mtu != ru.mtu() && length > their_mtu.min(ru.mtu())
        {
            return None;
        }
        exec::check_read(&ru.qp, job, Range { key, address, len: length }).ok()?;
        let range = Range { key, address: address.wrapping_add(offset.into()), len };
        let kind = Descriptor::DATA | Descriptor::PART;
        let answer = channel.descriptor(kind, (self.epoch, self.next), (qps.pid_on_fep, self.peer));
        let answer = RuPart { descriptor: answer, offset, ..RuPart::default() };
        let fill = |dest: Dest<'_>| exec::read(&ru.qp, job, range, |data| dest.copy_from(data));
        match len {
            ..=MAX_DATA => cx.send_descriptor(
                &channel.path,
                Form::Descriptor,
                answer.as_bytes(),
                len as usize,
                fill,
            ),
            _ if descriptor.kind & Descriptor::TAKES_LOAN == 0 => return None,
            _ => local::send_loan(
                *cx,
                &channel.path,
                answer.as_bytes(),
                (&ru.qp, &exec::lend(&ru.qp, job, range)?),
            ),
        }
        .ok()?;
        if offset + len == length {
            ru.qp.count_message(length);
        }
        for counter in [Counter::ShmRxPackets, Counter::ShmTxPackets] {
            ru.qp.count_run(counter, len.div_ceil(ru.mtu()));
        }
        self.next = self.next.wrapping_add(1);
        self.answered();
        Some(())
    }

    /// Takes no more of this epoch.
    fn stop(&mut self, qps: &mut Qps) {
        if let Some(open) = self.open.take() {
            self.receive.give_back(&mut qps[open.qp].qp);
        }
        (self.epoch, self.owed) = (self.epoch.wrapping_add(1), Some(Descriptor::STOP));
    }

    /// Lets go of a message for `qp`, or for any QP. Returns whether it had one.
    pub fn cancel(&mut self, qp: Option<QpKey>, qps: &mut Qps) -> bool {
        let has_one = self.open.is_some_and(|open| qp.is_none_or(|qp| qp == open.qp));
        if has_one {
            self.stop(qps);
        }
        has_one
    }

    #[inline(always)]
    pub fn owes_answer(&self) -> bool {
        self.owed.is_some()
    }

    /// `answered` follows if it leaves.
    #[inline(always)]
    pub fn owed_answer(&self, channel: &Channel, qps: &Qps) -> Option<Descriptor> {
        let kind = self.owed?;
        let epoch = self.epoch.wrapping_sub((kind == Descriptor::STOP).into());
        Some(channel.descriptor(kind, (epoch, self.next), (qps.pid_on_fep, self.peer)))
    }

    #[inline(always)]
    pub fn answered(&mut self) {
        (self.owed, self.told) = (None, self.next);
    }

    /// Whether the initiator has been told that a descriptor was executed.
    pub fn has_answered(&self, sequence: u16) -> bool {
        sequence.wrapping_sub(self.told) >= self.next.wrapping_sub(self.told)
    }
}
