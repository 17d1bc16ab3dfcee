//! What the processes on one address say to each other, through their slots' sockets.
//!
//! Each message starts with a version and a kind. A process that gets a version it does not know
//! says so and hangs up.

use super::addressee::Addressee;
use super::control::Status;
use crate::host::fd::Fd;
use crate::host::local::LocalSocket;
use crate::memory::Stamp;
use crate::wire::cm::CommId;
use crate::wire::ip::{self, Envelope, Protocol};
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use zerocopy::{FromBytes, IntoBytes};

/// Of these messages, and of the layouts of the rings and of the table of XRC receive QPs.
pub const VERSION: u8 = 5;

#[derive(Debug, PartialEq, Eq)]
pub enum Message<'a> {
    /// Comes with the memfd of a ring, whose packets are from `src`.
    Ring {
        src: IpAddr,
        salt: u64,
        /// A guard by which to try whether the sender's memory can be read.
        sample: Stamp,
    },
    /// There are packets in the ring.
    Wake,
    /// A packet that reached the wrong process.
    Relay {
        envelope: Envelope,
        bytes: &'a [u8],
    },
    /// Asks for the parked sockets of a protocol's group, for a device on that interface.
    WantGroup {
        protocol: Protocol,
        interface: u32,
    },
    /// The answer; it comes with both ends of the parking socket if we may have them.
    Group {
        other_user: bool,
    },
    /// A packet with its trailer, which the receiver checks.
    Sealed {
        envelope: Envelope,
        bytes: &'a [u8],
    },
    /// Hang up once all packets that have arrived are handled.
    Probe,
    /// From the `ferrule` command.
    Request(&'a [u8]),
    /// To the `ferrule` command; it comes with a file if there is more to say.
    Answer(Status),
    /// From another user, before its first packet for the addressee.
    WantPresence(Addressee),
    Presence {
        addressee: Addressee,
        is_present: bool,
    },
    WantXrcTable,
    /// The answer, if we may have it; it comes with the table's memfd.
    XrcTable,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    Version(u8),
    Malformed,
}

impl<'a> Message<'a> {
    pub fn send(&self, socket: &LocalSocket, fds: &[&Fd]) -> io::Result<()> {
        let bytes = match *self {
            Self::Wake => return socket.send(&[VERSION, 1], fds),
            Self::Ring { src, salt, sample } => {
                [&[VERSION, 0], &ip::gid_of(src)[..], &salt.to_be_bytes(), sample.as_bytes()]
                    .concat()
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
            Self::WantGroup { protocol, interface } => {
                [&[VERSION, 3, protocol as u8], &interface.to_be_bytes()[..]].concat()
            }
            Self::Group { other_user } => vec![VERSION, 4, other_user.into()],
            Self::Probe => vec![VERSION, 6],
            Self::WantXrcTable => vec![VERSION, 11],
            Self::XrcTable => vec![VERSION, 12],
            Self::Request(text) => [&[VERSION, 7], text].concat(),
            Self::Answer(status) => vec![VERSION, 8, status as u8],
            Self::WantPresence(addressee) => [vec![VERSION, 9], encode(addressee)].concat(),
            Self::Presence { addressee, is_present } => {
                [vec![VERSION, 10, is_present.into()], encode(addressee)].concat()
            }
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
                let (src, rest) = source(rest)?;
                let (&salt, sample) = rest.split_first_chunk()?;
                let sample = Stamp::read_from_bytes(sample).ok()?;
                Self::Ring { src, salt: u64::from_be_bytes(salt), sample }
            }
            [1] => Self::Wake,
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
            [3, code, ref interface @ ..] => Self::WantGroup {
                protocol: protocol(code)?,
                interface: u32::from_be_bytes(interface.try_into().ok()?),
            },
            [4, other_user] => Self::Group { other_user: other_user != 0 },
            [6] => Self::Probe,
            [7, ref text @ ..] => Self::Request(text),
            [8, status] => Self::Answer(*Status::ALL.get(usize::from(status))?),
            [9, ref rest @ ..] => Self::WantPresence(decode(rest)?),
            [10, yes, ref rest @ ..] => {
                Self::Presence { addressee: decode(rest)?, is_present: yes != 0 }
            }
            [11] => Self::WantXrcTable,
            [12] => Self::XrcTable,
            _ => return None,
        })
    }
}

fn encode(addressee: Addressee) -> Vec<u8> {
    match addressee {
        Addressee::Qp(number) => [&[0], &number.to_be_bytes()[..]].concat(),
        Addressee::Connection(id) => [&[1], &id.0.to_be_bytes()[..]].concat(),
        Addressee::Pdc { id, peer, peer_id } => {
            [&[2], &id.to_be_bytes()[..], &peer_id.to_be_bytes(), &ip::gid_of(peer)].concat()
        }
    }
}

fn decode(bytes: &[u8]) -> Option<Addressee> {
    let (&[kind, ref number @ ..], gid) = bytes.split_first_chunk::<5>()?;
    let number = u32::from_be_bytes(*number);
    match kind {
        0 => Some(Addressee::Qp(number)),
        1 => Some(Addressee::Connection(CommId(number))),
        2 => {
            let peer = ip::address_of(gid.try_into().ok()?);
            Some(Addressee::Pdc { id: (number >> 16) as u16, peer, peer_id: number as u16 })
        }
        _ => None,
    }
}
