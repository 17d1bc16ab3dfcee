//! Sending while the tap is on.

use super::faults::{Parcel, Saboteur};
use crate::host::clock::{self, Time};
use crate::host::counters::Counter;
use crate::link::addressee::Presence;
use crate::link::message::Message;
use crate::link::route::Via;
use crate::link::socket::checksum;
use crate::link::{Links, RouteCache, Transmitter};
use crate::memory::Dest;
use crate::transport::{NotSent, Path};
use crate::verbs::Denial;
use crate::wire::ip::{Envelope, Protocol};
use crate::wire::roce;
use std::time::Duration;

/// How soon a link that had no room for a queued packet is tried again.
const RETRY: Duration = Duration::from_micros(50);

impl Transmitter<'_> {
    #[cold]
    #[inline(never)]
    pub(in crate::link) fn send_through_tap(
        &mut self,
        path: &Path,
        header: &[u8],
        payload_len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), Denial>,
    ) -> Result<(), NotSent> {
        let mut bytes = header.to_vec();
        bytes.resize(header.len() + payload_len, 0);
        fill((&mut bytes[header.len()..]).into()).map_err(NotSent::Denied)?;
        self.send_parcel(Parcel { path: *path, bytes, header_len: header.len(), damage: None })
    }

    fn send_parcel(&mut self, parcel: Parcel) -> Result<(), NotSent> {
        let Some(saboteur) = &self.links.tap.saboteur else { return self.emit(&parcel) };
        let mut saboteur = saboteur.lock();
        if !saboteur.has_room() {
            return Err(NotSent::Blocked);
        }
        // Even if it is dropped, a neighbour learns from our call that we drop packets.
        self.find_route(&parcel.path);
        let before = saboteur.deadline();
        saboteur.accept(parcel, self.now);
        self.has_sent = true;
        self.release(&mut saboteur, self.now, before.is_some());
        if saboteur.deadline().is_some_and(|due| before.is_none_or(|before| due < before)) {
            self.links.bell.ring();
        }
        Ok(())
    }

    fn release(&mut self, saboteur: &mut Saboteur, time: Time, had_queue: bool) {
        saboteur.release(time, |parcel| self.emit(parcel).is_ok());
        // Any thread may send what is queued, and must not overtake a batch of another's. A packet
        // that leaves at once is its sender's own, and can still join a burst.
        if had_queue || saboteur.deadline().is_some() {
            self.flush();
        }
    }

    /// Puts a packet on its link now, and in the capture as it left.
    fn emit(&mut self, parcel: &Parcel) -> Result<(), NotSent> {
        let (tap, path) = (&self.links.tap, &parcel.path);
        if tap.swallows() {
            self.has_sent = true;
            return Ok(());
        }
        let (header, payload) = parcel.bytes.split_at(parcel.header_len);
        let put = |this: &mut Self| {
            let outcome = this.put(path, header, payload.len(), |dest| {
                dest.copy_from(payload.into());
                Ok(())
            });
            // A ring's lock is taken under the tap's, so it must not be kept.
            if this.cache.is_shared_memory() {
                this.flush();
            }
            outcome
        };
        if tap.capture.is_none() && parcel.damage.is_none() {
            return put(self);
        }

        // Held throughout, so that the answer to this packet cannot come before it in the file.
        let mut capture = tap.capture.map(|capture| capture.lock());
        let mut finish = |envelope: &Envelope, ip_id: u16, sealed: &mut [u8]| {
            parcel.damage.inspect(|damage| damage.apply(envelope, ip_id, sealed));
            capture.iter_mut().for_each(|capture| capture.sent(envelope, ip_id, sealed));
        };
        self.find_route(path);
        self.flush();
        match self.cache.last.clone().as_deref().map(|route| &route.via) {
            Some(Via::Socket { port, is_local, .. }) => {
                put(self)?;
                if let Some(batch) = &mut self.batch {
                    batch.send_with(port, *is_local, self.now, &mut finish);
                }
            }
            // A ring has no checksums, so this one takes the socket beside it and brings its own.
            Some(Via::Shm(neighbour))
                if parcel.damage.is_some()
                    && neighbour.presence(&path.envelope, header, !payload.is_empty())
                        == Presence::Present =>
            {
                let mut sealed = parcel.sealed();
                finish(&path.envelope, 0, &mut sealed);
                let message = Message::Sealed { envelope: path.envelope, bytes: &sealed };
                let is_sent = message.send(&neighbour.socket, &[]).is_ok();
                if is_sent { Counter::ShmTxPackets } else { Counter::TxErrors }.increment();
            }
            // With no process at the other end it is captured all the same, as on a wire.
            Some(Via::Shm(_)) | None => {
                put(self)?;
                finish(&path.envelope, 0, &mut parcel.sealed());
            }
        }
        Ok(())
    }
}

impl Parcel {
    fn sealed(&self) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        if self.path.envelope.protocol == Protocol::Roce {
            bytes.resize(bytes.len() + roce::padding(bytes.len() - self.header_len), 0);
        }
        checksum::sealed(&self.path.envelope, bytes)
    }
}

impl Links {
    /// Sends the delayed packets that are due, and shortens `timeout` to the time of the next.
    pub(in crate::link) fn release_delayed(&self, timeout: Option<Duration>) -> Option<Duration> {
        let Some(saboteur) = &self.tap.saboteur else { return timeout };
        let (mut saboteur, now) = (saboteur.lock(), clock::now());
        Transmitter::new(self, &mut RouteCache::default(), now).release(&mut saboteur, now, true);
        let wait = saboteur.deadline().map(|due| if due > now { due - now } else { RETRY });
        timeout.into_iter().chain(wait).min()
    }

    /// Sends every delayed packet at once: those on a real wire outlive their sender too.
    /// Returns `None` if another thread is sending them just now.
    pub fn try_release_all_delayed(&self) -> Option<()> {
        let Some(saboteur) = &self.tap.saboteur else { return Some(()) };
        let mut saboteur = saboteur.try_lock()?;
        Transmitter::new(self, &mut RouteCache::default(), clock::now()).release(
            &mut saboteur,
            Time::NEVER,
            true,
        );
        Some(())
    }
}
