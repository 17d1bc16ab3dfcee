//! Putting packets on the link that leads to their peer.

use super::addressee::Presence;
use super::local_peer::{LocalPeer, Outbox};
use super::ring::Label;
use super::route::{Route, Via};
use super::socket::SendBatch;
use super::tss::{self, Sealer};
use super::{HostLinks, RouteCache};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::host::sync::MutexGuard;
use crate::memory::{Chunks, Dest};
use crate::transport::{Form, NotSent, PacketSink, Path, ShortWriter};
use crate::wire::ip::{Envelope, Protocol};
use crate::wire::uet::Owner;
use crate::wire::{MAX_PACKET, roce};
use std::sync::Arc;

/// Gathers packets while they go the same way. Dropping it sends them. It may hold a ring's lock,
/// so a thread uses one at a time.
pub struct Transmitter<'a> {
    pub(super) links: &'a HostLinks,
    pub(super) cache: &'a mut RouteCache,
    pub(super) now: Time,
    /// The cached route's, from the first packet to the flush, since locking waits for all earlier stores.
    ring: Option<OpenRing<'a>>,
    /// Or else the packets that await its socket.
    pub(super) batch: Option<Box<SendBatch>>,
    may_wait: bool,
    /// The QP whose packets these are, if they are one's.
    pub(super) sender: Option<u32>,
}

struct OpenRing<'a> {
    peer: &'a LocalPeer,
    outbox: MutexGuard<'a, Outbox>,
    records: u64,
}

impl OpenRing<'_> {
    /// A ring that has been full for too long drops the record.
    #[inline(always)]
    fn push<E>(
        &mut self,
        (envelope, form, now): (&Envelope, Form, Time),
        header: &[u8],
        len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), NotSent<E>>,
    ) -> Result<(), NotSent<E>> {
        let &Envelope { protocol, src_port, traffic_class, hop_limit, .. } = envelope;
        let label = Label { protocol, form, src_port, traffic_class, hop_limit };
        let pushed = if self.peer.has_ring() {
            self.outbox.ring.push(label, header, len, fill)
        } else {
            None
        };
        if self.peer.is_stuck(pushed.is_some(), now) {
            self.outbox.counters.add(Counter::TxErrors, 1);
            return Ok(());
        }
        pushed.ok_or(NotSent::Blocked)??;
        self.records += 1;
        // The reader should not sleep through the start of a long run.
        if self.records == 4 {
            self.peer.publish(&mut self.outbox);
        }
        Ok(())
    }
}

impl<'a> Transmitter<'a> {
    #[inline]
    pub fn new(links: &'a HostLinks, cache: &'a mut RouteCache, now: Time) -> Self {
        Self { links, cache, now, ring: None, batch: None, may_wait: true, sender: None }
    }

    /// Unless it may wait, it takes a ring that another thread keeps for a full one.
    #[inline]
    pub fn may_wait(mut self, may_wait: bool) -> Self {
        self.may_wait = may_wait;
        self
    }

    #[inline(always)]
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

    /// `None` if the cached route has no ring, or another thread keeps it.
    #[inline(always)]
    fn open_ring(&mut self) -> Option<&mut OpenRing<'a>> {
        if self.ring.is_none() {
            // SAFETY: the cache keeps the peer alive, and `flush` drops the ring before the cache
            // changes or our borrow of it ends.
            let peer = unsafe { &*Arc::as_ptr(self.cache.local_peer()?) };
            self.ring = Some(OpenRing { peer, outbox: peer.lock_ring(self.may_wait)?, records: 0 });
        }
        self.ring.as_mut()
    }

    pub(super) fn release_ring(&mut self) {
        if self.ring.is_some() {
            self.flush();
        }
    }

    #[inline(never)]
    fn send_batch(&mut self) {
        if let Some(Route { via: Via::Socket { port, egress }, .. }) = self.cache.last.as_deref()
            && let Some(mut batch) = self.batch.take()
        {
            batch.send(port, egress, self.now);
            self.links.spare_batches.give_back(batch);
        }
    }

    /// Finds the route, and says whether both ends let descriptors use it.
    #[inline(always)]
    fn takes(&mut self, path: &Path, form: Form) -> bool {
        !self.links.tap.needs_packets() && (form < Form::Loan || self.links.single_copy) && {
            self.find_route(path);
            self.cache.local_peer().is_some_and(|peer| peer.takes(form))
        }
    }
}

impl Drop for Transmitter<'_> {
    #[inline(always)]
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

    /// They join the batch of the packet before them.
    #[inline]
    fn send_run(
        &mut self,
        path: &Path,
        header: &[u8],
        payload_len: usize,
        count: u32,
        fill: impl FnOnce(Chunks<'_>) -> bool,
    ) -> u32 {
        self.find_route(path);
        let batch = self.batch.as_mut().filter(|_| !self.links.tap.is_on());
        batch.map_or(0, |batch| {
            batch.push_run(&path.envelope, header, header.len() + payload_len, count, fill)
        })
    }

    #[inline]
    fn best_form(&mut self, path: &Path) -> Form {
        let is_local = self.links.is_shared_memory(path.envelope.dst) && path.slot.is_some();
        let mut forms = [Form::Loan, Form::Descriptor].into_iter();
        forms.find(|&form| is_local && self.takes(path, form)).unwrap_or_default()
    }

    fn short_writer(&mut self, path: &Path) -> Option<Arc<dyn ShortWriter>> {
        self.takes(path, Form::Descriptor).then(|| Some(self.cache.local_peer()?.clone() as _))?
    }

    #[inline]
    fn send_descriptor<E>(
        &mut self,
        path: &Path,
        form: Form,
        descriptor: &[u8],
        len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), E>,
    ) -> Result<(), NotSent<E>> {
        let now = self.now;
        // An answer need not wait until its new ring has a reader, who has shown that it takes them.
        self.find_route(path);
        // And what began as descriptors before a fault was injected has to end as such.
        let is_taken = !self.links.tap.is_down() && (form < Form::Loan || self.takes(path, form));
        let ring = is_taken.then(|| self.open_ring()).flatten().ok_or(NotSent::Blocked)?;
        ring.push((&path.envelope, form, now), descriptor, len, |dest| {
            fill(dest).map_err(NotSent::Failed)
        })
    }

    #[inline]
    fn set_sender(&mut self, qp: Option<u32>) {
        self.sender = qp;
    }

    #[inline(always)]
    fn flush(&mut self) {
        if let Some(OpenRing { peer, mut outbox, records }) = self.ring.take() {
            outbox.counters.add(Counter::ShmTxPackets, records);
            peer.publish_and_unlock(outbox);
        } else if self.batch.is_some() {
            self.send_batch();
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
        if let Some(sealer) = self.links.sealer(path.envelope.protocol) {
            return self.put_encrypted(sealer, (path, header, payload_len), fill, |_| ());
        }
        self.find_route(path);
        let (envelope, now) = (&path.envelope, self.now);
        let padding =
            if envelope.protocol == Protocol::Roce { roce::padding(payload_len) } else { 0 };
        let len = header.len() + payload_len + padding;
        let fill = |mut dest: Dest<'_>| {
            fill(dest.take(payload_len)).map_err(NotSent::Failed)?;
            if padding > 0 {
                dest.zero();
            }
            Ok(())
        };

        match self.cache.via(envelope, header, payload_len)? {
            Some(Via::Shm(_)) => {
                let ring = self.open_ring().ok_or(NotSent::Blocked)?;
                ring.push((envelope, Form::Packet, now), header, payload_len + padding, fill)?;
            }
            Some(Via::Socket { port, egress }) => {
                let batch = self.batch.get_or_insert_with(|| self.links.spare_batches.take());
                if !batch.has_room(envelope, header, len) {
                    batch.send(port, egress, self.now);
                }
                batch.push(envelope, len, |mut dest| {
                    dest.take(header.len()).copy_from(header.into());
                    fill(dest)
                })?;
            }
            None => {
                // A local fault is still a local fault, even if the packet has nowhere to go.
                fill(vec![0; payload_len + padding].as_mut_slice().into())?;
                self.links.counters().increment(Counter::TxErrors);
            }
        }

        Ok(())
    }

    /// The same with TSS. `sent` gets a packet that no batch has taken, as it has left.
    #[inline(never)]
    pub(super) fn put_encrypted<E>(
        &mut self,
        sealer: &Arc<Sealer>,
        (path, header, payload_len): (&Path, &[u8], usize),
        fill: impl FnOnce(Dest<'_>) -> Result<(), E>,
        sent: impl FnOnce(&mut [u8]),
    ) -> Result<(), NotSent<E>> {
        self.find_route(path);
        let (envelope, now, len) = (&path.envelope, self.now, header.len() + payload_len);
        let fill = |mut dest: Dest<'_>| {
            dest.take(header.len()).copy_from(header.into());
            fill(dest).map_err(NotSent::Failed)
        };
        let via = self.cache.via(envelope, header, payload_len)?;
        if let Some(Via::Socket { port, egress }) = via {
            let batch = self.batch.get_or_insert_with(|| self.links.spare_batches.take());
            let owner = Owner::of(header);
            if !batch.has_room_to_encrypt(envelope, owner, len) {
                batch.send(port, egress, now);
            }
            return batch.push_to_encrypt(envelope, (sealer, owner), len, fill);
        }
        // The ring's reader must never see it in clear.
        let (has_ring, packet) = (via.is_some(), &mut [0; MAX_PACKET][..len + tss::OVERHEAD]);
        fill(tss::text_of(packet).into())?;
        sealer.seal(envelope, packet);
        if has_ring {
            let ring = self.open_ring().ok_or(NotSent::Blocked)?;
            let (start, rest) = packet.split_at(tss::OVERHEAD);
            ring.push((envelope, Form::Packet, now), start, rest.len(), |dest| {
                dest.copy_from(rest.into());
                Ok(())
            })?;
        } else {
            self.links.counters().increment(Counter::TxErrors);
        }
        sent(packet);
        Ok(())
    }
}

impl RouteCache {
    /// The last route's link; `None` if the packet can only be dropped.
    #[inline(always)]
    fn via<E>(
        &self,
        envelope: &Envelope,
        header: &[u8],
        payload_len: usize,
    ) -> Result<Option<&Via>, NotSent<E>> {
        let via = self.last.as_deref().map(|route| &route.via);
        let Some(Via::Shm(peer)) = via else { return Ok(via) };
        match peer.presence(envelope, header, payload_len > 0) {
            Presence::Present => Ok(via),
            Presence::Unknown => Err(NotSent::Blocked),
            Presence::Absent => Ok(None),
        }
    }
}
