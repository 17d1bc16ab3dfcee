//! The outlet that transports send through.

use super::addressee::Presence;
use super::pacer::Verdict;
use super::ring::{Label, Writer};
use super::route::{Route, Via};
use super::socket::SendBatch;
use super::{Capacity, Links, RouteCache};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::host::mapping::Mapping;
use crate::host::sync::MutexGuard;
use crate::memory::Dest;
use crate::transport::{NotSent, Outlet, Path};
use crate::verbs::Denial;
use crate::wire::ip::{Envelope, Protocol};
use crate::wire::roce;

/// Gathers packets while they go the same way. Dropping it sends them. It may hold a ring's lock,
/// so a thread uses one at a time.
pub struct Transmitter<'a> {
    pub(super) links: &'a Links,
    pub(super) cache: &'a mut RouteCache,
    pub(super) now: Time,
    /// Packets for the cached route: how many are in its ring, or those that await its socket.
    in_ring: u64,
    /// Held from the first packet to the flush, since locking waits for all earlier stores.
    ring: Option<MutexGuard<'a, Writer<Mapping>>>,
    pub(super) batch: Option<Box<SendBatch>>,
    pub(super) has_sent: bool,
    may_wait: bool,
}

impl<'a> Transmitter<'a> {
    #[inline]
    pub fn new(links: &'a Links, cache: &'a mut RouteCache, now: Time) -> Self {
        Self {
            links,
            cache,
            now,
            in_ring: 0,
            ring: None,
            batch: None,
            has_sent: false,
            may_wait: true,
        }
    }

    /// Unless it may wait, it takes a ring that another thread keeps for a full one.
    #[inline]
    pub fn may_wait(mut self, may_wait: bool) -> Self {
        self.may_wait = may_wait;
        self
    }

    #[inline]
    pub fn has_sent(&self) -> bool {
        self.has_sent
    }

    #[inline]
    pub fn flush(&mut self) {
        match self.cache.last.as_deref() {
            Some(Route { via: Via::Shm(neighbour), .. }) => {
                if let Some(mut ring) = self.ring.take() {
                    neighbour.publish(&mut ring);
                    Counter::ShmTxPackets.add(std::mem::take(&mut self.in_ring));
                }
            }
            Some(Route { via: Via::Socket { port, is_local, .. }, .. }) => {
                if let Some(mut batch) = self.batch.take() {
                    batch.send(port, *is_local, self.now);
                    self.links.spare_batches.give_back(batch);
                }
            }
            _ => {}
        }
    }

    #[inline]
    pub(super) fn find_route(&mut self, path: &Path) {
        if !self.cache.last.as_ref().is_some_and(|route| route.serves(path)) {
            self.reroute(path);
        }
    }

    #[cold]
    fn reroute(&mut self, path: &Path) {
        self.flush();
        self.cache.switch(self.links, path);
    }
}

impl Drop for Transmitter<'_> {
    #[inline]
    fn drop(&mut self) {
        self.flush();
    }
}

impl Outlet for Transmitter<'_> {
    #[inline]
    fn send(
        &mut self,
        path: &Path,
        header: &[u8],
        payload_len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), Denial>,
    ) -> Result<(), NotSent> {
        if self.links.tap.is_on() {
            return self.send_through_tap(path, header, payload_len, fill);
        }
        self.put(path, header, payload_len, fill)
    }

    #[inline]
    fn is_piecemeal(&self) -> bool {
        self.cache.is_shared_memory()
    }
}

impl Transmitter<'_> {
    /// Puts a packet on its link.
    #[inline]
    pub(super) fn put(
        &mut self,
        path: &Path,
        header: &[u8],
        payload_len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), Denial>,
    ) -> Result<(), NotSent> {
        self.find_route(path);
        let envelope @ Envelope { protocol, src_port, traffic_class, hop_limit, .. } =
            path.envelope;
        let padding = if protocol == Protocol::Roce { roce::padding(payload_len) } else { 0 };
        let len = header.len() + payload_len + padding;
        let write = |mut dest: Dest<'_>| {
            dest.take(header.len()).copy_from(header.into());
            fill(dest.take(payload_len)).map_err(NotSent::Denied)?;
            if padding > 0 {
                dest.zero();
            }
            Ok(())
        };

        let mut via = self.cache.last.as_deref().map(|route| &route.via);
        if let Some(Via::Shm(neighbour)) = via {
            match neighbour.presence(&envelope, header, payload_len > 0) {
                Presence::Present => {}
                Presence::Unknown => return Err(NotSent::Blocked),
                Presence::Absent => via = None,
            }
        }
        match via {
            Some(Via::Shm(neighbour)) => {
                let label = Label { protocol, src_port, traffic_class, hop_limit };
                if self.ring.is_none() {
                    // SAFETY: the cache keeps the neighbour alive, and `flush` drops the guard
                    // before the cache changes or our borrow of it ends.
                    let neighbour = unsafe { &*std::sync::Arc::as_ptr(neighbour) };
                    self.ring = neighbour.lock_ring(self.may_wait);
                }
                let ring = self.ring.as_mut().ok_or(NotSent::Blocked)?;
                let pushed = ring.push(label, len, write);
                if neighbour.is_stuck(pushed.is_some(), self.now) {
                    Counter::TxErrors.increment();
                    return Ok(());
                }
                pushed.ok_or(NotSent::Blocked)??;
                self.in_ring += 1;
                match self.in_ring {
                    // The reader can deal with an ACK while we write the answer behind it.
                    1 | 2 => ring.show(),
                    // It should not sleep through the start of a long run.
                    4 => neighbour.publish(ring),
                    _ => {}
                }
            }
            Some(Via::Socket { port, is_local, pacer }) => {
                let unreliable =
                    roce::unreliable_psn(header).filter(|_| protocol == Protocol::Roce);
                let verdict = unreliable
                    .map(|psn| pacer.lock().admit(psn, Capacity::cost(len as u32), self.now));
                if verdict == Some(Verdict::Wait) {
                    return Err(NotSent::Blocked);
                }
                let batch = self.batch.get_or_insert_with(|| self.links.spare_batches.take());
                let joins = batch.has_room(&envelope, header, len)
                    || *is_local
                        && batch.can_pair(&envelope, header)
                        && port.wants_bursts(0, self.now);
                if !joins {
                    batch.send(port, *is_local, self.now);
                }
                let packet = batch.push(&envelope, len, write)?;
                if verdict == Some(Verdict::SendMarked) {
                    roce::mark(packet);
                }
            }
            None => {
                // A local fault is still a local fault, even if the packet has nowhere to go.
                write(vec![0; len].as_mut_slice().into())?;
                Counter::TxErrors.increment();
            }
        }
        self.has_sent = true;
        Ok(())
    }
}
