//! The requests between `ibv_wr_start` and `ibv_wr_complete`.
//!
//! They wait here and not in the QP, whose lock the progress thread needs while the program is
//! building. Builders return nothing, so the first error is kept for the end.

use crate::engine::SendBatch;
use crate::host::check::Rule;
use crate::host::{Error, Result, bail, ensure, error};
use crate::memory::Source;
use crate::verbs::{
    Data, Operation, Payload, QpCaps, QpType, RuAddress, SendFlags, SendSlots, SendWr, Sge, Target,
};
use std::ops::Range;

struct Request {
    wr: SendWr,
    /// Its place in `data`, once it has some.
    place: Option<usize>,
    /// Its part of `origins`.
    origins: Range<usize>,
    /// On RU, the two halves of its target.
    address: Option<RuAddress>,
    jkey: Option<u32>,
}

pub struct Builder {
    requests: Vec<Request>,
    data: SendSlots,
    places_used: usize,
    /// Where inline data has come from, if that is checked.
    origins: Vec<Sge>,
    error: Option<Error>,
    kind: QpType,
    depth: usize,
}

impl Builder {
    pub fn new(kind: QpType, caps: &QpCaps) -> Result<Self> {
        let depth = caps.max_send_wr as usize;
        let (requests, data) = (Vec::with_capacity(depth), SendSlots::new(depth, caps)?);
        Ok(Self { requests, data, places_used: 0, origins: Vec::new(), error: None, kind, depth })
    }

    /// Runs one builder or setter, unless an earlier one has failed.
    #[inline]
    pub fn step(&mut self, step: impl FnOnce(&mut Self) -> Result<()>) {
        if self.error.is_none() {
            self.error = step(self).err();
        }
    }

    #[inline]
    pub fn begin(&mut self, wr_id: u64, flags: u32, operation: Operation) -> Result<()> {
        let depth = self.depth;
        ensure!(self.requests.len() < depth, ENOMEM, "the batch exceeds max_send_wr, {depth}");
        // It is the setter that makes data inline.
        let flags = SendFlags::from_bits_retain(flags) - SendFlags::INLINE;
        let wr = SendWr { wr_id, flags, operation, target: Target::Connected };
        self.requests.push(Request { wr, place: None, origins: 0..0, address: None, jkey: None });
        Ok(())
    }

    #[inline]
    pub fn set_data(&mut self, data: Data<'_>) -> Result<()> {
        let request = current(&mut self.requests)?;
        let place = *request.place.get_or_insert(self.places_used);
        self.places_used = place + 1;
        request.wr.flags.set(SendFlags::INLINE, matches!(data, Data::Inline(_)));
        if let Data::Inline(parts) = data
            && Rule::MissingFence.is_on()
        {
            request.origins = self.origins.len()..self.origins.len() + parts.len();
            let origin =
                |it: &Source<'_>| Sge { address: it.address(), len: it.len() as u32, key: 0 };
            self.origins.extend(parts.iter().map(origin));
        }
        self.data.store(place, &request.wr, data)
    }

    #[inline]
    pub fn set_target(&mut self, kind: QpType, target: Target) -> Result<()> {
        self.ensure_kind(kind)?;
        current(&mut self.requests).map(|request| request.wr.target = target)
    }

    #[inline]
    pub fn set_ru_address(&mut self, address: RuAddress) -> Result<()> {
        self.ensure_kind(QpType::Ru)?;
        current(&mut self.requests).map(|request| request.address = Some(address))
    }

    #[inline]
    pub fn set_job_key(&mut self, jkey: u32) -> Result<()> {
        self.ensure_kind(QpType::Ru)?;
        current(&mut self.requests).map(|request| request.jkey = Some(jkey))
    }

    /// Refuses what only RU has room for on the wire, or what only one type can address.
    #[inline]
    pub fn ensure_kind(&self, needed: QpType) -> Result<()> {
        ensure!(self.kind == needed, EINVAL, "a call for {needed:?} was made on {:?}", self.kind);
        Ok(())
    }

    /// Posts each request, unless a step has failed.
    #[inline]
    pub fn finish(&mut self, batch: &mut SendBatch<'_>) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)?;
        for Request { wr, place, origins, address, jkey } in &mut self.requests {
            if let (Some(address), Some(jkey)) = (*address, *jkey) {
                wr.target = Target::Job { address, jkey };
            }
            match (self.kind, wr.target) {
                (QpType::Ud, Target::Connected) => {
                    bail!(EINVAL, "wr_id {:#x} lacks ibv_wr_set_ud_addr", wr.wr_id)
                }
                (QpType::XrcSend, Target::Connected) if !wr.operation.is_local() => {
                    bail!(EINVAL, "wr_id {:#x} lacks ibv_wr_set_xrc_srqn", wr.wr_id)
                }
                _ => {}
            }
            let inline;
            let data = match place.map_or(Payload::Sges(&[]), |place| self.data.payload(place)) {
                Payload::Sges(list) => Data::Sges(list),
                Payload::Inline(bytes) => {
                    batch.qp().before_inline(wr.wr_id, &self.origins[origins.clone()]);
                    inline = [bytes.into()];
                    Data::Inline(&inline)
                }
            };
            batch.post(wr, data)?;
        }
        Ok(())
    }

    #[inline]
    pub fn clear(&mut self) {
        self.requests.clear();
        self.origins.clear();
        (self.places_used, self.error) = (0, None);
    }
}

#[inline]
fn current(requests: &mut [Request]) -> Result<&mut Request> {
    requests.last_mut().ok_or_else(|| error!(EINVAL, "a setter came before any operation"))
}
