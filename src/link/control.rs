//! How the `ferrule` command, or a reader of sysfs or netlink, reaches a running process: through the
//! sockets of its slot.
//!
//! A request is one message. Its answer may be long, so it comes as a file in memory, and the
//! process never waits for whoever asked.

use super::HostLinks;
use super::local_peer;
use super::message::Message;
use crate::host::fd::{self, Fd};
use crate::host::file::File;
use crate::host::local::LocalSocket;
use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::Duration;

/// A request that waits for the engine's answer.
pub struct Request {
    pub text: String,
    /// Of the process that asks.
    pub pid: u32,
    /// It has given up while we were stopped.
    pub is_abandoned: bool,
    socket: LocalSocket,
}

impl Request {
    pub fn answer(self, text: &str) -> io::Result<()> {
        let mut file = File::anonymous(c"ferrule-answer")?;
        file.append(text.as_bytes())?;
        Message::Answer(Status::Done).send(&self.socket, &[file.fd()])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Done,
    /// Only the process's own user and root may ask.
    Forbidden,
    /// A device has a socket on each of its addresses, and answers on the first.
    Elsewhere,
}

impl Status {
    pub(super) const ALL: [Self; 3] = [Self::Done, Self::Forbidden, Self::Elsewhere];
}

impl HostLinks {
    /// Queues a request that came to our socket on `address`, or turns it down.
    pub(super) fn admit_request(&self, socket: &LocalSocket, address: IpAddr, text: &[u8]) {
        let Ok((pid, _)) = socket.peer() else { return };
        let status = if self.first_address() != address {
            Status::Elsewhere
        } else if !local_peer::is_trusted(socket) {
            Status::Forbidden
        } else {
            let mut state = [socket.fd().readable()];
            fd::poll(&mut state, Some(Duration::ZERO));
            let is_abandoned = state[0].revents & libc::POLLHUP != 0;
            if let Ok(copy) = Fd::duplicate(*socket.fd().raw()) {
                let text = String::from_utf8_lossy(text).into_owned();
                self.requests.lock().push(Request { text, pid, is_abandoned, socket: copy.into() });
            }
            return;
        };
        let _ = Message::Answer(status).send(socket, &[]);
    }

    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock())
    }
}

pub const SOCKET_TABLE: &str = "/proc/thread-self/net/unix";

/// The names of the slot sockets in this network namespace, on the addresses that are `wanted`.
pub fn sockets(wanted: impl Fn(IpAddr) -> bool) -> io::Result<BTreeSet<String>> {
    let table = std::fs::read(SOCKET_TABLE)?;
    let table = String::from_utf8_lossy(&table);
    let names = table.lines().filter_map(|line| line.split_once(" @")).map(|(_, name)| name);
    let is_slot = |name: &&str| {
        let ["ferrule", address, "slot", slot] = name.split('/').collect::<Vec<_>>()[..] else {
            return false;
        };
        slot.parse::<u8>().is_ok() && address.parse().is_ok_and(&wanted)
    };
    Ok(names.filter(is_slot).map(Into::into).collect())
}

/// The asking end. Connecting works even while the process is stopped.
pub struct Call {
    /// Zero if the process is in a PID namespace that we cannot see.
    pub pid: u32,
    pub uid: u32,
    socket: LocalSocket,
}

impl Call {
    pub fn connect(name: &str) -> io::Result<Self> {
        let socket = LocalSocket::sequenced()?;
        socket.connect(name)?;
        let (pid, uid) = socket.peer()?;
        Ok(Self { pid, uid, socket })
    }

    pub fn ask(&self, request: &str) -> io::Result<()> {
        Message::Request(request.as_bytes()).send(&self.socket, &[])
    }

    /// Fails with `WouldBlock` if no answer has come within `timeout`.
    pub fn answer(&self, timeout: Duration) -> io::Result<(Status, String)> {
        fd::poll(&mut [self.socket.fd().readable()], Some(timeout));
        let mut buffer = [0; 8];
        let (len, files) = self.socket.receive(&mut buffer)?;
        let Ok(Message::Answer(status)) = Message::parse(&buffer[..len], [0; 4].into()) else {
            return Err(ErrorKind::ConnectionReset.into());
        };
        Ok((status, files.first().map(File::read_anonymous).transpose()?.unwrap_or_default()))
    }
}
