//! What a target does with a SYN: it finds or opens the PDC, or says that it lacks it.

use super::Endpoint;
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::transport::Context;
use crate::transport::uet::WINDOW;
use crate::transport::uet::channel::{self, Arrival, Channel};
use crate::transport::uet::directory::Opening;
use crate::transport::uet::foreign::Foreign;
use crate::transport::uet::pdc::{Pdc, Role};
use crate::transport::uet::placement::{Refusal, response};
use crate::transport::uet::target::Target;
use crate::wire::uet::pds::{self, NackCode};
use crate::wire::uet::ses::{self, ReturnCode};
use crate::wire::uet::vendor::{self, Absence};
use crate::wire::uet::{self, Pds, Psn, Ses};
use zerocopy::IntoBytes;

impl Endpoint {
    /// Gives the PDC that takes the packet; `None` if it needs none, or has to come again.
    pub(super) fn on_syn(
        &mut self,
        pds: &Pds,
        offset: u16,
        arrival: &Arrival<'_>,
        now: Time,
        cx: &mut impl Context,
    ) -> Result<Option<usize>, NackCode> {
        let (Pds::Request(pds::Request { psn, spdcid, mode, retransmitted, .. })
        | Pds::Control(pds::Control { psn, spdcid, mode, retransmitted, .. })) = *pds
        else {
            return Err(NackCode::INVALID_SYN);
        };
        let start = psn - u32::from(offset);
        let (opening, path) =
            (Opening::of(arrival.envelope, spdcid, start), arrival.reply_path(spdcid));
        let (known, cause) =
            (self.table.opened_by(&opening), arrival.cause(psn, retransmitted, now));
        // A control packet does not say which process it is for.
        let Ses::Request(request) = arrival.ses else {
            return known.map(Some).ok_or(NackCode::INVALID_SYN);
        };
        let ack_from_no_pdc = Pds::Ack(channel::plain_ack(&cause, start - 1, (0, spdcid)));
        let is_holder = self.qps.has_pid(request.pid_on_fep);
        if request.opcode == vendor::HOLDER_QUERY {
            if known
                .is_some_and(|key| request.key == u64::from(self.table.pdcs[key].channel.local_id))
            {
                return Ok(None);
            }
            let absence = self.absence(&opening, now);
            let (ses, data) = match is_holder {
                true => {
                    let data = ses::Data::bare(request.message_id, size_of_val(&absence) as u16);
                    (Ses::Data(data), absence.as_bytes())
                }
                false => (response(request, ReturnCode::BAD_PID, 0), &[][..]),
            };
            let _ = cx.send_bytes(&path, &uet::headers(&ack_from_no_pdc, &ses), data.into());
            return Ok(None);
        }
        if known.is_some() {
            return Ok(known);
        }

        let directory = &self.table.directory;
        if spdcid == 0 || u32::from(offset) >= WINDOW || directory.has_ended(&opening) {
            return Err(NackCode::INVALID_SYN);
        }
        let is_foreign = !vendor::is_ferrule_syn(request);
        // A foreign PDC serves other PIDonFEPs too.
        if !is_holder && (!is_foreign || self.qps.is_empty()) {
            let refusal = Refusal::Code(ReturnCode::BAD_PID);
            let code = refusal.report_once(request, arrival.envelope.src, cx);
            // It would take the ACK for that of a PDC. Another process may yet open one.
            if is_foreign {
                return Err(NackCode::NO_PDC);
            }
            channel::send_bare(cx, &path, &ack_from_no_pdc, &response(request, code, 0));
            return Ok(None);
        }
        if is_foreign && !directory.claim(arrival.envelope, spdcid, cx) {
            return Ok(None);
        }
        if self.config.is_encrypted
            && let Err(Psn(start)) =
                directory.with_starts(|it| it.check(opening, self.random.u32(..)))
        {
            let nack = channel::nack(&cause, NackCode::NEW_START, (0, spdcid), start);
            channel::send_bare(cx, &path, &nack, &Ses::None);
            return Ok(None);
        }

        let foreign = is_foreign.then(|| Foreign::new(directory.allowance()));
        let target = Target::new(self.outbound(&path.envelope, mode, start, now), foreign);
        let mut channel = Channel::new(path, mode, start, now);
        channel.establish(spdcid);
        channel.is_foreign = is_foreign;
        let key =
            self.table.add_target(opening, Pdc::new(channel, Role::Target(target)), cx.waker());
        if key.is_none() {
            self.table.directory.report_shortage(path.envelope.dst, now);
            return Err(NackCode::NO_PDC);
        }
        cx.count(Counter::PdcsOpened);
        Ok(key)
    }

    /// Of a PDC that it lacks, if it holds its PIDonFEP.
    fn absence(&self, opening: &Opening, now: Time) -> Absence {
        let since = self.held_since.max(self.table.directory.ended_by(opening));
        Absence { clock: self.config.clock.into(), since: since.0.into(), now: now.0.into() }
    }
}
