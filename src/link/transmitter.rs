//! Putting packets on the link that leads to their peer.

use super::addressee::Presence;
use super::ring::{Label, Writer};
use super::route::{Route, Via};
use super::socket::SendBatch;
use super::{HostLinks, RouteCache};
use crate::host::clock::Time;
use crate::host::counters::{Counter, PROCESS};
use crate::host::mapping::Mapping;
use crate::host::sync::MutexGuard;
use crate::memory::Dest;
use crate::transport::{NotSent, PacketSink, Path};
use crate::wire::ip::{Envelope, Protocol};
use crate::wire::roce;

/// Gathers packets while they go the same way. Dropping it sends them. It may hold a ring's lock,
/// so a thread uses one at a time.
pub struct Transmitter<'a> {
    pub(super) links: &'a HostLinks,
    pub(super) cache: &'a mut RouteCache,
    pub(super) now: Time,
    /// Packets for the cached route: how many are in its ring, or those that await its socket.
    in_ring: u64,
    /// Held from the first packet to the flush, since locking waits for all earlier stores.
    ring: Option<MutexGuard<'a, Writer<Mapping>>>,
    pub(super) batch: Option<Box<SendBatch>>,
    may_wait: bool,
}

impl<'a> Transmitter<'a> {
    #[inline]
    pub fn new(links: &'a HostLinks, cache: &'a mut RouteCache, now: Time) -> Self {
        Self { links, cache, now, in_ring: 0, ring: None, batch: None, may_wait: true }
    }

    /// Unless it may wait, it takes a ring that another thread keeps for a full one.
    #[inline]
    pub fn may_wait(mut self, may_wait: bool) -> Self {
        self.may_wait = may_wait;
        self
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

impl PacketSink for Transmitter<'_> {
    #[inline]
    fn send<E>(
        &mut self,
        path: &Path,
        header: &[u8],
        payload_len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), E>,
    ) -> Result<(), NotSent<E>> {
        if self.links.tap.is_on() {
            return self.send_through_tap(path, header, payload_len, fill);
        }
        self.put(path, header, payload_len, fill)
    }

    #[inline]
    fn flush(&mut self) {
        match self.cache.last.as_deref() {
            Some(Route { via: Via::Shm(peer), .. }) => {
                if let Some(mut ring) = self.ring.take() {
                    peer.publish(&mut ring);
                    PROCESS.add(Counter::ShmTxPackets, std::mem::take(&mut self.in_ring));
                }
            }
            Some(Route { via: Via::Socket { port, is_local }, .. }) => {
                if let Some(mut batch) = self.batch.take() {
                    batch.send(port, *is_local, self.now);
                    self.links.spare_batches.give_back(batch);
                }
            }
            _ => {}
        }
    }

    fn forget_routes(&mut self) {
        self.flush();
        *self.cache = RouteCache::default();
    }
}

impl Transmitter<'_> {
    /// Puts a packet on its link.
    #[inline]
    pub(super) fn put<E>(
        &mut self,
        path: &Path,
        header: &[u8],
        payload_len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), E>,
    ) -> Result<(), NotSent<E>> {
        self.find_route(path);
        let envelope @ Envelope { protocol, src_port, traffic_class, hop_limit, .. } =
            path.envelope;
        let padding = if protocol == Protocol::Roce { roce::padding(payload_len) } else { 0 };
        let len = header.len() + payload_len + padding;
        let write = |mut dest: Dest<'_>| {
            dest.take(header.len()).copy_from(header.into());
            fill(dest.take(payload_len)).map_err(NotSent::Failed)?;
            if padding > 0 {
                dest.zero();
            }
            Ok(())
        };

        let mut via = self.cache.last.as_deref().map(|route| &route.via);
        if let Some(Via::Shm(peer)) = via {
            match peer.presence(&envelope, header, payload_len > 0) {
                Presence::Present => {}
                Presence::Unknown => return Err(NotSent::Blocked),
                Presence::Absent => via = None,
            }
        }
        match via {
            Some(Via::Shm(peer)) => {
                let label = Label { protocol, src_port, traffic_class, hop_limit };
                if self.ring.is_none() {
                    // SAFETY: the cache keeps the peer alive, and `flush` drops the guard
                    // before the cache changes or our borrow of it ends.
                    let peer = unsafe { &*std::sync::Arc::as_ptr(peer) };
                    self.ring = peer.lock_ring(self.may_wait);
                }
                let ring = self.ring.as_mut().ok_or(NotSent::Blocked)?;
                let pushed = if peer.has_ring() { ring.push(label, len, write) } else { None };
                if peer.is_stuck(pushed.is_some(), self.now) {
                    PROCESS.increment(Counter::TxErrors);
                    return Ok(());
                }
                pushed.ok_or(NotSent::Blocked)??;
                self.in_ring += 1;
                // The reader should not sleep through the start of a long run.
                if self.in_ring == 4 {
                    peer.publish(ring);
                }
            }
            Some(Via::Socket { port, is_local }) => {
                let batch = self.batch.get_or_insert_with(|| self.links.spare_batches.take());
                if !batch.has_room(&envelope, header, len) {
                    batch.send(port, *is_local, self.now);
                }
                batch.push(&envelope, len, write)?;
            }
            None => {
                // A local fault is still a local fault, even if the packet has nowhere to go.
                write(vec![0; len].as_mut_slice().into())?;
                PROCESS.increment(Counter::TxErrors);
            }
        }

        Ok(())
    }
}
