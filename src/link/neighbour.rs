//! Talking to another process on one of our addresses, through its slot's socket.

use super::addressee::{Addressee, Answers, MAX_QUESTIONS, Presence};
use super::message::Message;
use super::ring::{self, Writer};
use crate::host::clock::{self, Time};
use crate::host::local::LocalSocket;
use crate::host::mapping::Mapping;
use crate::host::sync::{Mutex, MutexGuard};
use crate::host::thread;
use crate::transport::Packet;
use crate::wire::Slot;
use crate::wire::ip::Envelope;
use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// A ring that stays full for this long has a stopped reader, and drops packets like a network.
const STUCK: Duration = Duration::from_millis(250);
/// A writer that is running has filled a whole ring in this time.
const FILLING: Duration = Duration::from_millis(1);

/// Root and our own user can read this process's memory anyway.
pub fn is_trusted(socket: &LocalSocket) -> bool {
    socket.peer().is_ok_and(|(_, uid)| uid == 0 || uid == thread::effective_uid())
}

/// Connects to the process that has `slot` on `address`.
pub fn call(address: IpAddr, slot: Slot) -> io::Result<LocalSocket> {
    let socket = LocalSocket::sequenced()?;
    socket.connect(&super::slot_claim(address, slot))?;
    Ok(socket)
}

/// Whether an error says that nobody has the slot, or that its holder has just left.
pub fn is_absent(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(error.kind(), ConnectionRefused | ConnectionReset | BrokenPipe | NotConnected)
}

/// Our way to one neighbour. It has a ring of its own for the way back, so nobody waits for an
/// answer before sending.
pub struct Neighbour {
    pub socket: LocalSocket,
    ring: Mutex<Writer<Mapping>>,
    /// The last thread that could not wait for the ring has given up.
    is_held_up: AtomicBool,
    /// When the ring was found full, or zero if it has had room since.
    full_since: AtomicU64,
    gone: AtomicBool,
    /// Only if it is another user's.
    answers: Option<Mutex<Answers>>,
}

impl Neighbour {
    pub fn connect(src: IpAddr, dst: IpAddr, slot: Slot) -> io::Result<Self> {
        let socket = call(dst, slot)?;
        let (mapping, file) = Mapping::create(c"ferrule-ring", ring::BYTES)?;
        let salt = crate::host::random() | 1;
        Message::Ring { src, salt }.send(&socket, &[&file])?;
        let ring = Mutex::new(Writer::new(mapping, salt));
        let (is_held_up, full_since, gone) = Default::default();
        let answers = (!is_trusted(&socket)).then(Mutex::default);
        Ok(Self { socket, ring, is_held_up, full_since, gone, answers })
    }

    /// Whether a packet with this header may go to it.
    #[inline]
    pub fn presence(&self, envelope: &Envelope, header: &[u8], has_payload: bool) -> Presence {
        let Some(answers) = &self.answers else { return Presence::Present };
        Addressee::of(envelope, header, has_payload).map_or(Presence::Present, |addressee| {
            let ask = || self.tell(&Message::WantPresence(addressee));
            answers.lock().look_up(addressee, clock::now(), ask)
        })
    }

    /// Its socket is readable: it has answered, or hung up.
    pub fn read_answers(&self) {
        let Some(answers) = &self.answers else { return self.mark_gone() };
        let mut buffer = [0; 32];
        for _ in 0..MAX_QUESTIONS {
            let received = self.socket.receive(&mut buffer);
            match received.map(|(len, _)| Message::parse(&buffer[..len], [0; 4].into())) {
                Ok(Ok(Message::Presence { addressee, is_present })) => {
                    answers.lock().record(addressee, is_present, clock::now())
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                _ => return self.mark_gone(),
            }
        }
    }

    /// `None` if the caller may not wait, and the thread that has the ring is not running.
    #[inline]
    pub fn lock_ring(&self, may_wait: bool) -> Option<MutexGuard<'_, Writer<Mapping>>> {
        if may_wait {
            return Some(self.ring.lock());
        }
        let ring = self.ring.try_lock().or_else(|| self.outwait_writer());
        if self.is_held_up.load(Relaxed) != ring.is_none() {
            self.is_held_up.store(ring.is_none(), Relaxed);
        }
        ring
    }

    #[cold]
    fn outwait_writer(&self) -> Option<MutexGuard<'_, Writer<Mapping>>> {
        let deadline = clock::now() + FILLING;
        while !self.is_held_up.load(Relaxed) && clock::now() < deadline {
            if let Some(ring) = self.ring.try_lock_briefly() {
                return Some(ring);
            }
            std::thread::yield_now();
        }
        None
    }

    #[inline]
    pub fn is_gone(&self) -> bool {
        self.gone.load(Relaxed)
    }

    pub fn mark_gone(&self) {
        self.gone.store(true, Relaxed);
    }

    /// Records whether the ring had room; returns whether it has been full for too long.
    #[inline]
    pub fn is_stuck(&self, had_room: bool, now: Time) -> bool {
        match (had_room, self.full_since.load(Relaxed)) {
            (true, 0) => {}
            (true, _) => self.full_since.store(0, Relaxed),
            (false, 0) => self.full_since.store(now.0, Relaxed),
            (false, since) => return now - Time(since) > STUCK,
        }
        false
    }

    /// Call after writing to the ring.
    #[inline]
    pub fn publish(&self, ring: &mut Writer<Mapping>) {
        if ring.publish() {
            self.tell(&Message::Doorbell);
        }
    }

    pub fn relay(&self, packet: &Packet<'_>) -> bool {
        let (envelope, bytes) = (packet.envelope, &packet.bytes.to_vec());
        self.presence(&envelope, bytes, true) == Presence::Present
            && self.tell(&Message::Relay { envelope, bytes })
    }

    fn tell(&self, message: &Message<'_>) -> bool {
        let sent = message.send(&self.socket, &[]);
        if sent.as_ref().is_err_and(is_absent) {
            self.mark_gone();
        }
        sent.is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_neighbour_that_leaves_in_the_middle_of_our_call_is_absent() {
        let address = crate::host::claim::unused_address();
        let (slot, listeners) = crate::link::claim_slot(&[address]).unwrap();
        let socket = call(address, slot).unwrap();
        drop(listeners);
        // The first attempt and later ones fail differently.
        for _ in 0..2 {
            assert!(Message::Doorbell.send(&socket, &[]).is_err_and(|error| is_absent(&error)));
        }
        assert!(call(address, slot).is_err_and(|error| is_absent(&error)));
    }
}
