//! Sending while the tap is on.

use super::faults::DelayedPacket;
use super::injectors::Injectors;
use crate::host::clock::{self, Time};
use crate::host::counters::Counter;
use crate::host::tuning;
use crate::link::addressee::Presence;
use crate::link::message::Message;
use crate::link::route::Via;
use crate::link::socket::checksum;
use crate::link::tss::{self, Sealer};
use crate::link::{HostLinks, RouteCache, Transmitter};
use crate::memory::Dest;
use crate::transport::{NotSent, PacketSink, Path};
use crate::wire::ip::{Envelope, Protocol};
use crate::wire::roce;
use std::sync::Arc;
use std::time::Duration;

impl Transmitter<'_> {
    #[cold]
    #[inline(never)]
    pub(in crate::link) fn send_through_tap<E>(
        &mut self,
        path: &Path,
        header: &[u8],
        payload_len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), E>,
    ) -> Result<(), NotSent<E>> {
        let mut bytes = header.to_vec();
        bytes.resize(header.len() + payload_len, 0);
        fill((&mut bytes[header.len()..]).into()).map_err(NotSent::Failed)?;
        let packet = DelayedPacket { path: *path, bytes, header_len: header.len(), damage: None };
        self.send_copy(packet).map_err(|NotSent::Blocked| NotSent::Blocked)
    }

    fn send_copy(&mut self, packet: DelayedPacket) -> Result<(), NotSent> {
        // A ring's lock is taken under the tap's, and we may have it from a descriptor.
        self.release_ring();
        let Some(mut injectors) = self.links.tap.injectors() else { return self.emit(&packet) };
        let before = injectors.deadline();
        let injector = injectors.of(self.sender);
        if !injector.has_room() {
            return Err(NotSent::Blocked);
        }
        injector.accept(packet, self.now);

        self.release(&mut injectors, self.now, before.is_some());
        if injectors.deadline().is_some_and(|due| before.is_none_or(|before| due < before)) {
            self.links.wake_up.signal();
        }
        Ok(())
    }

    fn release(&mut self, injectors: &mut Injectors, time: Time, had_queue: bool) {
        injectors.release(time, |packet| self.emit(packet).is_ok());
        // Any thread may send what is queued, and must not overtake a batch of another's. A packet
        // that leaves at once is its sender's own, and can still join a burst.
        if had_queue || injectors.deadline().is_some() {
            self.flush();
        }
    }

    /// Puts a packet on its link now, and in the capture as it left.
    fn emit(&mut self, packet: &DelayedPacket) -> Result<(), NotSent> {
        let (tap, path) = (&self.links.tap, &packet.path);
        if tap.swallows(path.envelope.dst) {
            return Ok(());
        }
        let (header, payload) = packet.bytes.split_at(packet.header_len);
        let copy = |dest: Dest<'_>| {
            dest.copy_from(payload.into());
            Ok(())
        };
        let put = |this: &mut Self| {
            let outcome = this.put(path, header, payload.len(), copy);
            // A ring's lock is taken under the tap's, so it must not be kept.
            this.release_ring();
            outcome
        };
        if tap.capture.is_none() && packet.damage.is_none() {
            return put(self);
        }

        // Held throughout, so that the answer to this packet cannot come before it in the file.
        let mut capture = tap.capture.map(|capture| capture.lock());
        let mut finish = |envelope: &Envelope, ip_id: u16, sealed: &mut [u8]| {
            packet.damage.inspect(|damage| damage.apply(envelope, ip_id, sealed));
            capture.iter_mut().for_each(|capture| capture.sent(envelope, ip_id, sealed));
        };
        let sealer = self.links.sealer(path.envelope.protocol);
        self.find_route(path);
        self.flush();
        match self.cache.last.clone().as_deref().map(|route| &route.via) {
            Some(Via::Socket { port, egress, .. }) => {
                put(self)?;
                if let Some(batch) = &mut self.batch {
                    batch.send_with(port, egress, self.now, &mut finish);
                }
            }
            // A ring has no checksums, so this one takes the socket beside it and brings its own.
            Some(Via::Shm(peer))
                if packet.damage.is_some()
                    && peer.presence(&path.envelope, header, !payload.is_empty())
                        == Presence::Present =>
            {
                let mut sealed = packet.sealed(sealer);
                finish(&path.envelope, 0, &mut sealed);
                let message = Message::Sealed { envelope: path.envelope, bytes: &sealed };
                let is_sent = message.send(&peer.socket, &[]).is_ok();
                self.links.counters().increment(if is_sent {
                    Counter::ShmTxPackets
                } else {
                    Counter::TxErrors
                });
            }
            // With no process at the other end it is captured all the same, as on a wire.
            Some(Via::Shm(_)) | None => {
                let Some(sealer) = sealer else {
                    put(self)?;
                    finish(&path.envelope, 0, &mut packet.sealed(None));
                    return Ok(());
                };
                let sent = |sealed: &mut [u8]| finish(&path.envelope, 0, sealed);
                let outcome = self.put_encrypted(sealer, (path, header, payload.len()), copy, sent);
                self.release_ring();
                outcome?;
            }
        }
        Ok(())
    }
}

impl DelayedPacket {
    fn sealed(&self, sealer: Option<&Arc<Sealer>>) -> Vec<u8> {
        if let Some(sealer) = sealer {
            let mut sealed = vec![0; self.bytes.len() + tss::OVERHEAD];
            tss::text_of(&mut sealed).copy_from_slice(&self.bytes);
            sealer.seal(&self.path.envelope, &mut sealed);
            return sealed;
        }
        let mut bytes = self.bytes.clone();
        if self.path.envelope.protocol == Protocol::Roce {
            bytes.resize(bytes.len() + roce::padding(bytes.len() - self.header_len), 0);
        }
        checksum::sealed(&self.path.envelope, bytes)
    }
}

impl HostLinks {
    /// Sends the delayed packets that are due, and shortens `timeout` to the time of the next.
    pub(in crate::link) fn release_delayed(&self, timeout: Option<Duration>) -> Option<Duration> {
        let Some(mut injectors) = self.tap.injectors() else { return timeout };
        let now = clock::now();
        Transmitter::new(self, &mut RouteCache::default(), now).release(&mut injectors, now, true);
        self.tap.follow(&mut injectors);
        let wait = injectors
            .deadline()
            .map(|due| if due > now { due - now } else { tuning::retry_delay(now - due) });
        timeout.into_iter().chain(wait).min()
    }

    pub(in crate::link) fn try_release_all_delayed(&self) -> Option<()> {
        if !self.tap.has_faults() {
            return Some(());
        }
        let mut injectors = self.tap.injectors.try_lock()?;
        Transmitter::new(self, &mut RouteCache::default(), clock::now()).release(
            &mut injectors,
            Time::NEVER,
            true,
        );
        Some(())
    }
}
