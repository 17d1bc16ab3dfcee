//! Sharing a UDP port among the processes on an address.
//!
//! The port's sockets form an `SO_REUSEPORT` group, in which a BPF program picks the place that
//! belongs to a packet's slot. Closing a socket would renumber the others, so none is closed
//! while the group lives: each is parked in the queue of a socket pair that all members hold, in a
//! message that says its place, and its user takes a copy with `MSG_PEEK`. The group grows as higher
//! slots join, and ends with its last member. It belongs to the user who began it.

use super::{Config, sys};
use crate::host::claim;
use crate::host::fd::{self, Fd};
use crate::host::local::LocalSocket;
use crate::host::tuning::{SETUP_RETRY, SETUP_TIMEOUT};
use crate::host::{Error, Result, bail, clock, probes, thread};
use crate::link::local_peer;
use crate::link::message::Message;
use crate::link::question::Question;
use crate::link::steering;
use crate::wire::Slot;
use crate::wire::ip::Protocol;
use rustix::process::Uid;
use std::io;
use std::net::IpAddr;

/// How often the port may be found taken with no member in sight: the last one may be exiting.
/// A count stretches on a crowded machine, as that exit does.
const ORPHAN_TRIES: u32 = 250;

/// In place of a place: the only socket of a group whose first member could not steer.
const LONE: u8 = u8::MAX;

pub struct Membership {
    /// The writing and the reading end.
    parking: [LocalSocket; 2],
    /// Gets the packets that name no slot. Every member reads it.
    pub common: Fd,
    /// If not, the common socket is the only one and packets are relayed.
    pub is_steered: bool,
    /// The user that all its sockets belong to, as the kernel demands.
    pub owner: u32,
}

impl Membership {
    pub fn parking(&self) -> [&Fd; 2] {
        self.parking.each_ref().map(LocalSocket::fd)
    }
}

/// Names a group.
#[derive(Clone, Copy)]
struct Group {
    protocol: Protocol,
    address: IpAddr,
    port: u16,
    interface: u32,
}

/// Returns the membership, our slot's socket, and the lock on the group.
pub fn join(
    protocol: Protocol,
    address: IpAddr,
    port: u16,
    config: &Config,
) -> Result<(Membership, Fd, LocalSocket)> {
    let failed =
        |error: io::Error| Error::system(&error, format_args!("cannot bind {address} port {port}"));
    let group = Group { protocol, address, port, interface: config.interface.get() };
    let lock = group.lock()?;
    let (started, mut tries) = (clock::now(), 0);
    let parking = loop {
        // Only a socket that does not share shows whether the port is free.
        match sys::udp_socket(address, port, group.interface, None).map(drop) {
            Ok(()) => break group.begin().map_err(failed)?,
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            Err(error) => return Err(failed(error)),
        }
        if tries == ORPHAN_TRIES || clock::now() - started > SETUP_TIMEOUT {
            bail!(
                EADDRINUSE,
                "{address} port {port} is taken by another program, by the kernel's Soft-RoCE or by \
                 a stopped process; use another address, such as --netdev 127.0.0.2"
            );
        }
        if let Some(parking) = group.ask_members(config.slot)? {
            break parking;
        }
        tries += 1;
        fd::sleep(SETUP_RETRY);
    };
    let (membership, own) = group.take_place(parking, config.slot).map_err(failed)?;
    Ok((membership, own, lock))
}

impl Group {
    /// Interfaces that share a link-local address have a group each.
    fn name(&self, part: &str) -> String {
        let scope = sys::scope(self.address, self.interface);
        claim::name(self.address, format_args!("udp/{}/{scope}/{part}", self.port))
    }

    fn parking_names(&self) -> [String; 2] {
        ["parking/in", "parking/out"].map(|end| self.name(end))
    }

    /// Makes the parking, with the common socket in it.
    fn begin(&self) -> io::Result<[LocalSocket; 2]> {
        let parking: [LocalSocket; 2] = LocalSocket::pair()?.into();
        for (end, name) in parking.iter().zip(self.parking_names()) {
            // Only `copy_parking` needs the names.
            let _ = end.bind(&name);
        }
        let common = self.add_socket(thread::effective_uid())?;
        let program = steering::group_program(self.protocol);
        let is_steered = probes::steering_works(&common)
            && sys::attach(&common, libc::SO_ATTACH_REUSEPORT_CBPF, &program).is_ok();
        parking[0].send(&[if is_steered { 0 } else { LONE }], &[&common])?;
        Ok(parking)
    }

    fn add_socket(&self, owner: u32) -> io::Result<Fd> {
        let socket = sys::unbound_udp_socket(self.address)?;
        if owner != thread::effective_uid() {
            rustix::fs::fchown(socket.raw(), Some(Uid::from_raw(owner)), None)?;
        }
        socket.set_option(libc::SOL_SOCKET, libc::SO_REUSEPORT, 1)?;
        sys::bind(&socket, self.address, self.port, self.interface)?;
        Ok(socket)
    }

    /// Returns the membership and our slot's socket, after making those up to it that do not exist.
    fn take_place(&self, parking: [LocalSocket; 2], slot: Slot) -> io::Result<(Membership, Fd)> {
        let [writer, reader] = &parking;
        let (first, socket) = peek(reader, 0)?;
        let (is_steered, owner) = (first != LONE, socket.status()?.st_uid);
        let (common, own) = if is_steered {
            let place = steering::place(slot) as u8;
            // Each message is one byte long, so bytes count sockets.
            for next in reader.fd().queued()? as u8..=place {
                writer.send(&[next], &[&self.add_socket(owner)?])?;
            }
            let common = if first == 0 { socket } else { find(&parking, 0)? };
            (common, find(&parking, place)?)
        } else {
            (socket, peek(reader, 0)?.1)
        };
        Ok((Membership { parking, common, is_steered, owner }, own))
    }

    /// Takes the parking from the peer that `call` leads to, which may be stopped in a debugger.
    fn copy_parking(&self, call: &LocalSocket) -> Option<[LocalSocket; 2]> {
        let (pid, _) = call.peer().ok().filter(|&(_, uid)| uid == thread::effective_uid())?;
        let [writer, reader] = self.parking_names();
        Some([LocalSocket::copy_from(pid, &writer)?, LocalSocket::copy_from(pid, &reader)?])
    }

    /// The lock is a listener. Those who wait connect to it and are hung up on when it is free, so the
    /// time limit is for one holder, however many come first.
    fn lock(&self) -> Result<LocalSocket> {
        let Self { address, port, .. } = *self;
        let name = claim::name(address, format_args!("udp/{port}"));
        let mut deadline = clock::now() + 2 * SETUP_TIMEOUT;
        while clock::now() < deadline {
            if let Some(lock) = claim::listen(&name)? {
                return Ok(lock);
            }
            let call = LocalSocket::sequenced()?;
            if call.connect(&name).is_err() {
                fd::sleep(SETUP_RETRY);
            } else if fd::poll(&mut [call.fd().readable()], Some(deadline - clock::now())) > 0 {
                deadline = clock::now() + 2 * SETUP_TIMEOUT;
            }
        }
        bail!(ETIMEDOUT, "a process has stopped while it set up {address} port {port}")
    }

    /// Asks local peers until one is a member.
    fn ask_members(&self, ours: Slot) -> Result<Option<[LocalSocket; 2]>> {
        let Self { protocol, address, interface, .. } = *self;
        let (others, deadline) =
            (Slot::all().filter(|&it| it != ours), clock::now() + SETUP_TIMEOUT);
        let mut question =
            Question::new(address, others, Message::WantGroup { protocol, interface });
        while clock::now() <= deadline
            && let Some(answered) = question.next()
        {
            let Some(member) = answered else {
                match question.silent.iter().find_map(|call| self.copy_parking(call)) {
                    None => continue,
                    parking => return Ok(parking),
                }
            };
            let mut buffer = [0; 8];
            let Ok((len, parking)) = member.receive(&mut buffer) else { continue };
            // A member that was root when it opened its device still shows as root here.
            if Message::parse(&buffer[..len], address) == Ok(Message::Group { other_user: true })
                || !parking.is_empty() && !local_peer::is_trusted(&member)
            {
                bail!(
                    EACCES,
                    "another user's processes have the sockets on {address}; run as that user, or use \
                     another address, such as --netdev 127.0.0.2"
                );
            }
            if let Ok(parking) = <[Fd; 2]>::try_from(Vec::from_iter(parking)) {
                return Ok(Some(parking.map(LocalSocket::from)));
            }
        }
        Ok(None)
    }
}

/// The place in the message at `index` of the queue, and a copy of its socket. Without `SO_PEEK_OFF`
/// that is the first message's.
fn peek(reader: &LocalSocket, index: u8) -> io::Result<(u8, Fd)> {
    let seek = |to: libc::c_int| reader.fd().set_option(libc::SOL_SOCKET, libc::SO_PEEK_OFF, to);
    let (mut place, _) = ([0], seek(index.into()));
    let peeked = reader.peek(&mut place);
    // The offset is shared, also with members that cannot set it.
    let _ = seek(-1);
    let socket = peeked?.1.pop().ok_or(io::Error::from_raw_os_error(libc::EMFILE))?;
    Ok((place[0], socket))
}

/// A copy of the socket at `place`. A member that cannot skip messages, as under qemu-user, moves
/// them to the back instead, after which none is where the others look first.
fn find([writer, reader]: &[LocalSocket; 2], place: u8) -> io::Result<Fd> {
    if let (found, socket) = peek(reader, place)?
        && found == place
    {
        return Ok(socket);
    }
    for _ in 0..reader.fd().queued()? {
        let (first, socket) = peek(reader, 0)?;
        if first == place {
            return Ok(socket);
        }
        writer.send(&[first], &[&socket])?;
        reader.receive(&mut [0])?;
    }
    Err(io::ErrorKind::InvalidData.into())
}
