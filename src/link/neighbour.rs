//! Talking to another process on one of our addresses, through its slot's socket.
//!
//! Each message starts with a version and a kind. A process that gets a version it does not know
//! says so and hangs up.

use super::control::Status;
use super::ring::{self, Writer};
use crate::host::clock::{self, Time};
use crate::host::fd::Fd;
use crate::host::local::LocalSocket;
use crate::host::mapping::Mapping;
use crate::host::sync::{Mutex, MutexGuard};
use crate::transport::Packet;
use crate::wire::Slot;
use crate::wire::ip::{self, Envelope, Protocol};
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// Of these messages and of the ring's layout.
pub const VERSION: u8 = 1;
/// A ring that stays full for this long has a stopped reader, and drops packets like a network.
const STUCK: Duration = Duration::from_millis(250);
/// A writer that is running has filled a whole ring in this time.
const FILLING: Duration = Duration::from_millis(1);

#[derive(Debug, PartialEq, Eq)]
pub enum Message<'a> {
    /// Comes with the memfd of a ring, whose packets are from `src`.
    Ring { src: IpAddr, salt: u64 },
    /// There are packets in the ring.
    Doorbell,
    /// A packet that reached the wrong process.
    Relay { envelope: Envelope, bytes: &'a [u8] },
    /// Asks for the parked sockets of a protocol's group.
    WantGroup(Protocol),
    /// The answer; it comes with both ends of the parking socket if we may have them.
    Group { other_user: bool },
    /// A packet with its trailer, which the receiver checks.
    Sealed { envelope: Envelope, bytes: &'a [u8] },
    /// The sender injects faults.
    Lossy,
    /// From the `ferrule` command.
    Request(&'a [u8]),
    /// To the `ferrule` command; it comes with a file if there is more to say.
    Answer(Status),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    Version(u8),
    Malformed,
}

impl<'a> Message<'a> {
    pub fn send(&self, socket: &LocalSocket, fds: &[&Fd]) -> io::Result<()> {
        let bytes = match *self {
            Self::Doorbell => return socket.send(&[VERSION, 1], fds),
            Self::Ring { src, salt } => {
                [&[VERSION, 0], &ip::gid_of(src)[..], &salt.to_be_bytes()].concat()
            }
            Self::Relay { envelope, bytes } | Self::Sealed { envelope, bytes } => {
                let start = [
                    VERSION,
                    if matches!(self, Self::Relay { .. }) { 2 } else { 5 },
                    envelope.protocol as u8,
                    envelope.traffic_class,
                    envelope.hop_limit,
                ];
                [&start[..], &envelope.src_port.to_be_bytes(), &ip::gid_of(envelope.src), bytes]
                    .concat()
            }
            Self::WantGroup(protocol) => vec![VERSION, 3, protocol as u8],
            Self::Group { other_user } => vec![VERSION, 4, other_user.into()],
            Self::Lossy => vec![VERSION, 6],
            Self::Request(text) => [&[VERSION, 7], text].concat(),
            Self::Answer(status) => vec![VERSION, 8, status as u8],
        };
        socket.send(&bytes, fds)
    }

    /// The address from which it says that its packets come.
    pub fn source(&self) -> Option<IpAddr> {
        match self {
            Self::Ring { src, .. } => Some(*src),
            Self::Relay { envelope, .. } | Self::Sealed { envelope, .. } => Some(envelope.src),
            _ => None,
        }
    }

    /// `ours` is the address whose slot socket the message came to.
    pub fn parse(bytes: &'a [u8], ours: IpAddr) -> Result<Self, Unreadable> {
        match *bytes {
            [VERSION, ref rest @ ..] => Self::parse_body(rest, ours).ok_or(Unreadable::Malformed),
            [version, ..] => Err(Unreadable::Version(version)),
            [] => Err(Unreadable::Malformed),
        }
    }

    fn parse_body(bytes: &'a [u8], ours: IpAddr) -> Option<Self> {
        let protocol = |code: u8| Protocol::ALL.get(usize::from(code)).copied();
        let source = |bytes: &'a [u8]| {
            let (gid, rest) = bytes.split_first_chunk::<16>()?;
            let src = Ipv6Addr::from(*gid).to_canonical();
            (src.is_ipv4() == ours.is_ipv4()).then_some((src, rest))
        };
        Some(match *bytes {
            [0, ref rest @ ..] => {
                let (src, salt) = source(rest)?;
                Self::Ring { src, salt: u64::from_be_bytes(salt.try_into().ok()?) }
            }
            [1] => Self::Doorbell,
            [kind @ (2 | 5), code, traffic_class, hop_limit, high, low, ref rest @ ..] => {
                let ((src, bytes), src_port) = (source(rest)?, u16::from_be_bytes([high, low]));
                let protocol = protocol(code)?;
                let envelope =
                    Envelope { protocol, src, dst: ours, src_port, traffic_class, hop_limit };
                if kind == 2 {
                    Self::Relay { envelope, bytes }
                } else {
                    Self::Sealed { envelope, bytes }
                }
            }
            [3, code] => Self::WantGroup(protocol(code)?),
            [4, other_user] => Self::Group { other_user: other_user != 0 },
            [6] => Self::Lossy,
            [7, ref text @ ..] => Self::Request(text),
            [8, status] => Self::Answer(*Status::ALL.get(usize::from(status))?),
            _ => return None,
        })
    }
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
}

impl Neighbour {
    pub fn connect(src: IpAddr, dst: IpAddr, slot: Slot) -> io::Result<Self> {
        let socket = call(dst, slot)?;
        let (mapping, file) = Mapping::create(c"ferrule-ring", ring::BYTES)?;
        let salt = crate::host::random() | 1;
        Message::Ring { src, salt }.send(&socket, &[&file])?;
        let ring = Mutex::new(Writer::new(mapping, salt));
        let (is_held_up, full_since, gone) = Default::default();
        Ok(Self { socket, ring, is_held_up, full_since, gone })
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
        self.tell(&Message::Relay { envelope: packet.envelope, bytes: &packet.bytes.to_vec() })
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
