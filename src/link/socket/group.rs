//! Sharing a UDP port among the processes on an address.
//!
//! The port's sockets form an `SO_REUSEPORT` group, in which a BPF program picks the place that
//! belongs to a packet's slot. Closing a socket would renumber the others, so none is closed
//! while the group lives: each is parked in the queue of a socket pair that all members hold, one
//! per message in the order of their places, and its user takes a copy with `MSG_PEEK`. The group
//! grows as higher slots join, and ends with its last member.

use super::{Config, sys};
use crate::host::claim;
use crate::host::fd::{self, Fd};
use crate::host::local::LocalSocket;
use crate::host::tuning::{SETUP_RETRY, SETUP_SILENCE, SETUP_TIMEOUT};
use crate::host::{Error, Result, bail, clock, thread};
use crate::link::local_peer;
use crate::link::message::Message;
use crate::link::steering;
use crate::wire::Slot;
use crate::wire::ip::Protocol;
use std::io;
use std::net::IpAddr;

/// How often the port may be found taken with no member in sight: the last one may be exiting.
/// A count stretches on a crowded machine, as that exit does.
const ORPHAN_TRIES: u32 = 250;

pub struct Membership {
    /// The writing and the reading end.
    parking: [LocalSocket; 2],
    /// Gets the packets that name no slot. Every member reads it.
    pub common: Fd,
    /// If the kernel cannot steer, the common socket is the only one and packets are relayed.
    pub is_steered: bool,
}

impl Membership {
    pub fn parking(&self) -> [&Fd; 2] {
        self.parking.each_ref().map(LocalSocket::fd)
    }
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
    let lock = lock(address, port)?;
    let (started, mut tries) = (clock::now(), 0);
    let parking = loop {
        // Only a socket that does not share shows whether the port is free.
        match sys::udp_socket(address, port, config.interface, None) {
            Ok(_probe) => break new_parking(address, port)?,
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
        if let Some(parking) = ask_members(protocol, address, port, config.slot)? {
            break parking;
        }
        tries += 1;
        fd::sleep(SETUP_RETRY);
    };

    let take =
        |place| take_socket(&parking, place, address, port, config.interface).map_err(failed);
    let common = take(0)?;
    let program = steering::group_program(protocol);
    let is_steered = sys::attach(&common, libc::SO_ATTACH_REUSEPORT_CBPF, &program).is_ok();
    let own = take(if is_steered { steering::place(config.slot) } else { 0 })?;
    Ok((Membership { parking, common, is_steered }, own, lock))
}

fn parking_names(address: IpAddr, port: u16) -> [String; 2] {
    ["in", "out"].map(|end| claim::name(address, format_args!("udp/{port}/parking/{end}")))
}

fn new_parking(address: IpAddr, port: u16) -> io::Result<[LocalSocket; 2]> {
    let parking: [LocalSocket; 2] = LocalSocket::pair()?.into();
    for (end, name) in parking.iter().zip(parking_names(address, port)) {
        // Only `copy_parking` needs the names.
        let _ = end.bind(&name);
    }
    Ok(parking)
}

/// Takes the parking from the peer that `call` leads to, which may be stopped in a debugger.
fn copy_parking(call: &LocalSocket, address: IpAddr, port: u16) -> Option<[LocalSocket; 2]> {
    let (pid, _) = call.peer().ok().filter(|&(_, uid)| uid == thread::effective_uid())?;
    let [writer, reader] = parking_names(address, port);
    Some([LocalSocket::copy_from(pid, &writer)?, LocalSocket::copy_from(pid, &reader)?])
}

/// The lock is a listener. Those who wait connect to it and are hung up on when it is free, so the
/// time limit is for one holder, however many come first.
fn lock(address: IpAddr, port: u16) -> Result<LocalSocket> {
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

/// Asks ever more local peers at once, since some may be stopped, until one is a member.
fn ask_members(
    protocol: Protocol,
    address: IpAddr,
    port: u16,
    ours: Slot,
) -> Result<Option<[LocalSocket; 2]>> {
    let ask = |slot| {
        let socket = local_peer::call(address, slot).ok()?;
        Message::WantGroup(protocol).send(&socket, &[]).ok().map(|()| socket)
    };
    let mut calls = Slot::all().filter(|&slot| slot != ours).filter_map(ask);
    let (mut asked, deadline) = (Vec::new(), clock::now() + SETUP_TIMEOUT);
    for round in 0.. {
        asked.extend(calls.by_ref().take(1 << round.min(7)));
        if asked.is_empty() || clock::now() > deadline {
            break;
        }
        let mut fds: Vec<_> = asked.iter().map(|socket| socket.fd().readable()).collect();
        fd::poll(&mut fds, Some(SETUP_SILENCE));
        let Some(ready) = fds.iter().position(|fd| fd.revents != 0) else {
            match asked.iter().find_map(|call| copy_parking(call, address, port)) {
                None => continue,
                parking => return Ok(parking),
            }
        };
        let mut buffer = [0; 8];
        let Ok((len, parking)) = asked.swap_remove(ready).receive(&mut buffer) else { continue };
        if Message::parse(&buffer[..len], address) == Ok(Message::Group { other_user: true }) {
            bail!(
                EACCES,
                "another user's processes have the sockets on {address}; run as that user, or use \
                 another address, such as --netdev 127.0.0.2"
            );
        }
        if let Ok(parking) = parking.into_inner() {
            return Ok(Some(parking.map(LocalSocket::from)));
        }
    }
    Ok(None)
}

/// A copy of the socket at `place`, after making those up to it that do not exist.
fn take_socket(
    [writer, reader]: &[LocalSocket; 2],
    place: usize,
    address: IpAddr,
    port: u16,
    interface: u32,
) -> io::Result<Fd> {
    // Each message is one byte long, so bytes count sockets.
    for _ in reader.fd().queued()?..=place {
        let socket = sys::udp_socket(address, port, interface, Some(libc::SO_REUSEPORT))?;
        writer.send(&[0], &[&socket])?;
    }
    let sought = reader.fd().set_option(libc::SOL_SOCKET, libc::SO_PEEK_OFF, place as libc::c_int);
    if place > 0 {
        sought?;
    }
    let (_, mut fds) = reader.peek(&mut [0])?;
    fds.pop().ok_or(io::Error::from_raw_os_error(libc::EMFILE))
}
