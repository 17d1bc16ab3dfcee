//! The progress thread's part of the links: it answers neighbours, reads the common sockets, and
//! sleeps until there is something to do.

use super::inbox::{Flow, Ring};
use super::message::{Message, Unreadable, VERSION};
use super::neighbour::{self, Neighbour};
use super::socket::{self, SocketReader, checksum};
use super::{Addressee, Links, Port, ring};
use crate::host::counters::Counter;
use crate::host::descriptors;
use crate::host::fd::{self, Fd};
use crate::host::local::LocalSocket;
use crate::host::log::warning;
use crate::host::mapping::Mapping;
use crate::host::thread;
use crate::transport::Packet;
use crate::wire;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

/// More connections than any honest set of neighbours makes.
const MAX_CALLERS: usize = 1024;
/// The most messages read from one connection in one turn.
const TURN: usize = 64;

/// What the switchboard needs of the engine.
pub trait Receiver {
    /// Takes a packet that named no slot, or that a neighbour has relayed.
    fn receive(&self, packet: &Packet<'_>, was_relayed: bool);
    fn has(&self, addressee: Addressee) -> bool;
}

/// A neighbour that has connected to us.
struct Caller {
    id: u64,
    socket: LocalSocket,
    /// The address whose slot socket it called.
    address: IpAddr,
    has_ring: bool,
}

#[derive(Default)]
pub struct Switchboard {
    callers: Vec<Caller>,
    next_id: u64,
    common: Vec<SocketReader>,
    /// These keep the descriptors in `fds` open during a wait.
    neighbours: Vec<Arc<Neighbour>>,
    ports: Vec<Arc<Port>>,
    /// The bell, the listeners, the callers, the neighbours and the common sockets, in this
    /// order, and then what is only waited for.
    fds: Vec<libc::pollfd>,
}

impl Switchboard {
    /// Sleeps until the switchboard has work, the time has passed, `extra` is readable or, if
    /// `for_packets`, one of our own sockets is. Returns whether `extra` is readable.
    pub fn wait(
        &mut self,
        links: &Links,
        extra: Option<&Fd>,
        for_packets: bool,
        timeout: Option<Duration>,
    ) -> bool {
        let timeout = links.release_delayed(timeout);
        links.live_neighbours(&mut self.neighbours);
        self.ports.clone_from(&links.ports.read());
        for port in &self.ports {
            if !self.common.iter().any(|reader| Arc::ptr_eq(&reader.port, port)) {
                self.common.extend(SocketReader::common(port.clone()));
            }
        }
        self.fds.clear();
        self.fds.push(links.bell.fd().readable());
        self.fds.extend(links.listeners.iter().map(|listener| listener.fd().readable()));
        self.fds.extend(self.callers.iter().map(|caller| caller.socket.fd().readable()));
        self.fds.extend(self.neighbours.iter().map(|neighbour| neighbour.socket.fd().readable()));
        self.fds.extend(self.common.iter().map(|reader| reader.fd().readable()));
        self.fds.extend(self.ports.iter().filter(|_| for_packets).map(|port| port.fd().readable()));
        self.fds.extend(extra.map(Fd::readable));
        fd::poll(&mut self.fds, timeout);
        if self.fds.iter().any(|fd| fd.revents & libc::POLLNVAL != 0) {
            descriptors::verify_all();
        }
        if self.fds[0].revents != 0 {
            links.bell.silence();
        }
        extra.is_some() && self.fds.last().is_some_and(|fd| fd.revents != 0)
    }

    /// Handles what the last `wait` found.
    pub fn serve(&mut self, links: &Links, receiver: &impl Receiver) {
        let mut ready = self.fds[1..].iter().map(|fd| fd.revents != 0);
        let mut is_ready = || ready.next().unwrap_or(false);
        let mut accepted = Vec::new();
        for (listener, &address) in links.listeners.iter().zip(&links.addresses) {
            if is_ready() {
                accepted.extend(accept(listener).take(TURN).map(|socket| (socket, address)));
            }
        }
        self.callers.retain_mut(|caller| !is_ready() || caller.serve(links, receiver));
        self.neighbours
            .iter()
            .filter(|_| is_ready())
            .for_each(|neighbour| neighbour.read_answers());
        for reader in self.common.iter_mut().filter(|_| is_ready()) {
            reader.collect();
            reader.drain(&mut |packet| {
                receiver.receive(packet, false);
                Flow::Taken
            });
        }
        for (socket, address) in accepted {
            self.next_id += 1;
            let mut caller = Caller { id: self.next_id, socket, address, has_ring: false };
            if self.callers.len() < MAX_CALLERS && caller.serve(links, receiver) {
                self.callers.push(caller);
            }
        }
    }
}

fn accept(listener: &LocalSocket) -> impl Iterator<Item = LocalSocket> {
    std::iter::from_fn(|| {
        let accepted = listener.accept().inspect_err(|error| {
            if error.kind() != ErrorKind::WouldBlock {
                // The listener stays readable, and we must not spin on it.
                warning!("cannot accept a neighbour: {error}; raise `ulimit -n`");
                fd::sleep(Duration::from_millis(10));
            }
        });
        accepted.ok()
    })
}

impl Caller {
    /// Returns whether to keep the connection.
    fn serve(&mut self, links: &Links, receiver: &impl Receiver) -> bool {
        let mut buffer = [0; 2 * wire::MAX_HEADER + wire::MAX_PAYLOAD];
        for _ in 0..TURN {
            let keep = match self.socket.receive(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) | Ok((0, _)) => false,
                Ok((len, fds)) => self.handle(links, &buffer[..len], fds.first(), receiver),
            };
            if !keep {
                links.inbox.lock().close_ring(self.id);
                return false;
            }
        }
        true
    }

    /// Root and our own user relay packets from anywhere. Any other user can only send from this
    /// host, and so cannot pose here as the remote peer of a QP.
    fn may_send_from(&self, links: &Links, src: IpAddr) -> bool {
        src == self.address
            || neighbour::is_trusted(&self.socket)
            || socket::is_local(src, links.config.interface)
    }

    fn user(&self) -> Option<u32> {
        self.socket.peer().ok().map(|(_, uid)| uid)
    }

    fn handle(
        &mut self,
        links: &Links,
        bytes: &[u8],
        file: Option<&Fd>,
        receiver: &impl Receiver,
    ) -> bool {
        let message = Message::parse(bytes, self.address);
        let source = message.as_ref().ok().and_then(Message::source);
        if let Some(src) = source.filter(|&src| !self.may_send_from(links, src)) {
            Counter::WrongSourcePackets.increment();
            warning!("ignoring a process of another user that claims to send from {src}");
            return false;
        }
        match message {
            Ok(Message::Doorbell) => true,
            Ok(Message::Ring { src, salt }) if !self.has_ring => {
                let mapping = file.and_then(|file| Mapping::open(file).ok());
                let Some(reader) = mapping.and_then(|mapping| ring::Reader::new(mapping, salt))
                else {
                    warning!("cannot map the ring of a process on {src}; raise `ulimit -n`?");
                    return false;
                };
                let ring = Ring { caller: self.id, reader, src, dst: self.address, closed: false };
                links.inbox.lock().add_ring(ring);
                self.has_ring = true;
                true
            }
            Ok(Message::Relay { envelope, bytes }) => {
                receiver.receive(&Packet::new(envelope, bytes), true);
                true
            }
            Ok(Message::Sealed { envelope, bytes }) => {
                match checksum::unsealed(&envelope, bytes) {
                    Some(bytes) => receiver.receive(&Packet::new(envelope, bytes), true),
                    None => Counter::CrcErrors.increment(),
                }
                true
            }
            Ok(Message::WantPresence(addressee)) => {
                let answer = Message::Presence { addressee, is_present: receiver.has(addressee) };
                answer.send(&self.socket, &[]).is_ok()
            }
            Ok(Message::Lossy) => {
                links.tap.expect_loss();
                true
            }
            Ok(Message::Request(text)) => {
                links.admit_request(&self.socket, self.address, text);
                false
            }
            Ok(Message::WantGroup(protocol)) => {
                let port = links.port(protocol, self.address);
                let parking = port.as_deref().and_then(Port::parking);
                let same_user = self.user() == Some(thread::effective_uid());
                let answer = Message::Group { other_user: parking.is_some() && !same_user };
                let fds = parking.filter(|_| same_user);
                let _ = answer.send(&self.socket, fds.as_ref().map_or(&[], |fds| fds));
                false
            }
            Err(Unreadable::Version(version)) => {
                warning!(
                    "a process on {} speaks version {version} of the local protocol, and we speak \
                     {VERSION}; run one release of Ferrule there, or give each its own address",
                    self.address
                );
                false
            }
            Ok(_) | Err(Unreadable::Malformed) => false,
        }
    }
}
