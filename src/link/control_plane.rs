//! The progress thread's part of the links: it answers local peers, reads the common sockets, and
//! sleeps until there is something to do.

use super::inbox::Ring;
use super::local_peer;
use super::message::{Message, Unreadable, VERSION};
use super::slot::SlotClaim;
use super::socket::{self, SocketReader, checksum};
use super::{HostLinks, Port, Receiver, Scope, Sleep, ring};
use crate::host::counters::Counter;
use crate::host::fd::{self, Fd};
use crate::host::local::LocalSocket;
use crate::host::log::warning;
use crate::host::mapping::Mapping;
use crate::host::tuning::{NAP, SETUP_RETRY};
use crate::host::{descriptors, thread};
use crate::memory::{CopyThread, Lender, Stamp};
use crate::transport::{Form, Packet};
use crate::wire;
use slab::Slab;
use std::cell::OnceCell;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// More connections than any honest set of local peers makes.
const MAX_CALLERS: usize = 1024;
/// The most messages read from one connection in one turn.
const TURN: usize = 64;

/// Names a member of the epoll set.
#[derive(Clone, Copy)]
pub enum Token {
    Caller(usize),
    LocalPeer(usize),
    Probes,
    Changes,
}

impl From<Token> for u64 {
    fn from(token: Token) -> Self {
        let (kind, number) = match token {
            Token::Caller(number) => (1, number),
            Token::LocalPeer(number) => (2, number),
            Token::Probes => (3, 0),
            Token::Changes => (4, 0),
        };
        (number as u64) << 8 | kind
    }
}

impl From<u64> for Token {
    fn from(word: u64) -> Self {
        match (word as u8, (word >> 8) as usize) {
            (1, number) => Self::Caller(number),
            (2, number) => Self::LocalPeer(number),
            (3, _) => Self::Probes,
            _ => Self::Changes,
        }
    }
}

/// A local peer that has connected to us.
struct Caller {
    id: usize,
    socket: LocalSocket,
    /// The address whose slot socket it called.
    address: IpAddr,
    has_ring: bool,
    /// It waits for us to hang up; see `link::probe`.
    is_probe: bool,
    was_root: OnceCell<bool>,
}

#[derive(Default)]
pub struct ControlPlane {
    callers: Slab<Caller>,
    has_probes: bool,
    copy_thread: Option<CopyThread>,
    common: Vec<SocketReader>,
    /// These keep the descriptors in `fds` open during a wait.
    ports: Vec<Arc<Port>>,
    /// The eventfd, the epoll set, the listeners, the common sockets, the sockets that are waited
    /// for, and in a nap its timer. If the program closes them unseen, the wait keeps the listeners
    /// alive, so that the next device to open ends it.
    fds: Vec<libc::pollfd>,
    /// How many of those are listeners.
    listeners: usize,
}

impl ControlPlane {
    pub(super) fn wait(
        &mut self,
        links: &HostLinks,
        receiver: &impl Receiver,
        sleep: Sleep,
        timeout: Option<Duration>,
    ) -> Scope {
        let mut timeout = links.release_delayed(timeout);
        if self.has_probes {
            // Nothing tells us when they can be answered.
            timeout = Some(timeout.map_or(NAP, |timeout| timeout.min(NAP)));
        }
        for port in links.ports.read().iter() {
            if !self.common.iter().any(|reader| reader.reads(port)) {
                self.common.extend(SocketReader::common(port.clone()));
            }
        }
        if sleep != Sleep::Awake {
            let inbox = &mut *receiver.inbox();
            links.update_ports(inbox);
            inbox.ask_for_packets(links.tap.has_faults());
            if !inbox.announce_sleep(sleep, &mut self.ports) {
                timeout = Some(Duration::ZERO);
            }
        }
        self.fds.clear();
        self.fds.extend([links.wake_up.fd(), links.epoll.fd()].map(Fd::readable));
        self.fds.extend(links.addresses.iter().map(|claim| claim.listener.fd().readable()));
        self.listeners = self.fds.len() - 2;
        self.fds.extend(self.common.iter().map(|reader| reader.fd().readable()));
        let ports = self.fds.len()..self.fds.len() + self.ports.len();
        self.fds.extend(self.ports.iter().map(|port| port.fd().readable()));
        self.fds.extend((sleep == Sleep::Nap).then(|| links.nap_timer.fd().readable()));
        fd::poll(&mut self.fds, timeout);
        self.ports.clear();
        if self.fds.iter().any(|fd| fd.revents & libc::POLLNVAL != 0) {
            descriptors::verify_all();
        }
        if self.fds[0].revents != 0 {
            links.wake_up.clear();
        }
        // While the thread is awake, writers need not wake it.
        if sleep == Sleep::Watch
            && let Some(mut inbox) = receiver.try_inbox()
        {
            inbox.announce_sleep(Sleep::Awake, &mut self.ports);
        }
        let has_packets = self.fds[ports].iter().any(|fd| fd.revents != 0);
        if has_packets || sleep == Sleep::Awake { Scope::Each } else { Scope::Active }
    }

    /// Handles what the last `wait` found.
    pub(super) fn serve(&mut self, links: &HostLinks, receiver: &impl Receiver) {
        if links.copier.needs_thread() {
            self.copy_thread = Some(CopyThread::start(&links.copier));
        }
        if self.is_ready(1) {
            for token in links.epoll.ready() {
                match token.into() {
                    Token::Caller(id) => self.serve_caller(links, id, receiver),
                    Token::LocalPeer(number) => links.read_local_peer(number),
                    Token::Probes => links.probes.forget_answered(&links.epoll),
                    Token::Changes => {
                        links.changes.as_ref().inspect(|changes| changes.clear());
                        links.has_changes.store(true, Relaxed);
                    }
                }
            }
        }
        for (number, claim) in links.addresses.iter().enumerate().take(self.listeners) {
            if self.is_ready(2 + number) {
                self.accept(links, claim, receiver);
            }
        }
        for number in 0..self.common.len() {
            if self.is_ready(2 + self.listeners + number) {
                self.common[number].read(&mut |packet| receiver.receive(packet));
            }
        }
        self.has_probes = self.has_probes && self.callers.iter().any(|(_, caller)| caller.is_probe);
        if self.has_probes && receiver.catch_up() && !links.routes.lack_a_ring() {
            self.has_probes = false;
            self.callers.retain(|_, caller| {
                if caller.is_probe {
                    caller.leave(links, receiver);
                }
                !caller.is_probe
            });
        }
    }

    fn is_ready(&self, index: usize) -> bool {
        self.fds.get(index).is_some_and(|fd| fd.revents != 0)
    }

    fn accept(&mut self, links: &HostLinks, claim: &SlotClaim, receiver: &impl Receiver) {
        let listener = &claim.listener;
        for _ in 0..TURN {
            let socket = match listener.accept() {
                Ok(socket) => socket,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) => {
                    // The listener stays readable, and we must not spin on it.
                    warning!("cannot accept a local peer: {error}; raise `ulimit -n`");
                    return fd::sleep(10 * SETUP_RETRY);
                }
            };
            let (id, address) = (self.callers.vacant_key(), claim.address);
            if self.callers.len() < MAX_CALLERS
                && links.epoll.add(socket.fd(), Token::Caller(id).into()).is_ok()
            {
                self.callers.insert(Caller {
                    id,
                    socket,
                    address,
                    has_ring: false,
                    is_probe: false,
                    was_root: OnceCell::new(),
                });
                self.serve_caller(links, id, receiver);
            }
            // Even an `accept` that finds nobody takes the lowest free number for a moment.
            if fd::poll(&mut [listener.fd().readable()], Some(Duration::ZERO)) == 0 {
                return;
            }
        }
    }

    fn serve_caller(&mut self, links: &HostLinks, id: usize, receiver: &impl Receiver) {
        let Some(caller) = self.callers.get_mut(id) else { return };
        if caller.serve(links, receiver) {
            self.has_probes |= caller.is_probe;
        } else {
            self.callers.remove(id).leave(links, receiver);
        }
    }
}

fn takes_descriptors(links: &HostLinks) -> bool {
    links.use_shm && !links.tap.always_needs_packets()
}

impl Caller {
    /// Returns whether to keep the connection.
    fn serve(&mut self, links: &HostLinks, receiver: &impl Receiver) -> bool {
        let mut buffer = [0; wire::MAX_HEADER + wire::MAX_PACKET];
        for _ in 0..TURN {
            match self.socket.receive(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                // Nothing follows it as a rule, and epoll says so if something does.
                Ok((len, _))
                    if Message::parse(&buffer[..len], self.address) == Ok(Message::Wake) =>
                {
                    break;
                }
                Ok((len @ 1.., fds))
                    if self.handle(links, &buffer[..len], fds.first(), receiver) => {}
                _ => return false,
            }
        }
        true
    }

    fn leave(&self, links: &HostLinks, receiver: &impl Receiver) {
        links.epoll.remove(self.socket.fd());
        if self.has_ring {
            receiver.inbox().close_ring(self.id);
        }
    }

    /// Packets from anywhere are relayed by root, by our own user, and by whoever else may be reading
    /// our common sockets. Any other user can only send from this host, and so cannot pose here as
    /// the remote peer of a QP.
    fn may_send_from(&self, links: &HostLinks, src: IpAddr) -> bool {
        let is_owner = |port: &Arc<Port>| {
            let group = port.group_for(links.config.interface.get());
            port.address == self.address && group.is_some_and(|it| self.user() == Some(it.owner))
        };
        src == self.address
            || local_peer::is_trusted(&self.socket)
            || socket::is_local(src, links.config.interface.get())
            || links.ports.read().iter().any(is_owner)
            || *self.was_root.get_or_init(|| local_peer::was_root(&self.socket, self.address))
    }

    /// Another user is asked for packets. It may answer with descriptors all the same, since either of
    /// us can have changed its user after the other's ring was made.
    ///
    /// Root could read any process, and so be led to read one that has since become privileged. So
    /// loans are taken only from our own user.
    fn best_form(&self, links: &HostLinks, sample: Stamp) -> (Form, Option<Arc<Lender>>) {
        if !takes_descriptors(links) || !local_peer::is_trusted(&self.socket) {
            return (Form::Packet, None);
        }
        let is_welcome = |&(_, uid): &_| links.single_copy && uid == thread::effective_uid();
        let lender = self
            .socket
            .peer()
            .ok()
            .filter(is_welcome)
            .and_then(|(pid, _)| Lender::of(pid, sample, links.copier.clone()));
        (if lender.is_some() { Form::Loan } else { Form::Descriptor }, lender.map(Arc::new))
    }

    fn user(&self) -> Option<u32> {
        self.socket.peer().ok().map(|(_, uid)| uid)
    }

    fn handle(
        &mut self,
        links: &HostLinks,
        bytes: &[u8],
        file: Option<&Fd>,
        receiver: &impl Receiver,
    ) -> bool {
        let message = Message::parse(bytes, self.address);
        let source = message.as_ref().ok().and_then(Message::source);
        if let Some(src) = source.filter(|&src| !self.may_send_from(links, src)) {
            links.counters().increment(Counter::WrongSourcePackets);
            warning!("ignoring a process of another user that claims to send from {src}");
            return false;
        }
        match message {
            Ok(Message::Ring { src, salt, sample }) if !self.has_ring => {
                let mapping = file.and_then(|file| Mapping::open(file).ok());
                let Some(reader) = mapping.and_then(|mapping| ring::Reader::new(mapping, salt))
                else {
                    warning!("cannot map the ring of a process on {src}; raise `ulimit -n`?");
                    return false;
                };
                let (offered, lender) = self.best_form(links, sample);
                let (caller, id, dst) = (self.id, Ring::next_id(), self.address);
                let best_form =
                    if takes_descriptors(links) { offered.max(Form::Descriptor) } else { offered };
                let asks_for_packets = links.tap.has_faults();
                let (counters, counted, closed) = (links.counters(), 0, false);
                let ring = Ring {
                    caller,
                    id,
                    reader,
                    src,
                    dst,
                    best_form,
                    offered,
                    asks_for_packets,
                    lender,
                    closed,
                    counters,
                    counted,
                };
                ring.tell_writer();
                receiver.inbox().add_ring(ring);
                self.has_ring = true;
                true
            }
            Ok(Message::Relay { envelope, bytes }) => {
                receiver.receive(&Packet { was_relayed: true, ..Packet::new(envelope, bytes) });
                true
            }
            Ok(Message::Sealed { envelope, bytes }) => {
                match checksum::unsealed(&envelope, bytes) {
                    Some(bytes) => receiver
                        .receive(&Packet { was_relayed: true, ..Packet::new(envelope, bytes) }),
                    None => links.counters().increment(Counter::CrcErrors),
                }
                true
            }
            Ok(Message::WantPresence(addressee)) => {
                let answer = Message::Presence { addressee, is_present: receiver.has(addressee) };
                answer.send(&self.socket, &[]).is_ok()
            }
            Ok(Message::Probe) => {
                self.is_probe = true;
                true
            }
            Ok(Message::Request(text)) => {
                links.admit_request(&self.socket, self.address, text);
                false
            }
            Ok(Message::WantXrcTable) => {
                links.give_xrc_table(&self.socket);
                false
            }
            Ok(Message::WantGroup { protocol, interface }) => {
                let port = links.port(protocol, self.address);
                let group = port.as_deref().and_then(|port| port.group_for(interface));
                let may_join = |owner| self.user().is_some_and(|uid| uid == 0 || uid == owner);
                let fds = group.filter(|group| may_join(group.owner)).map(|group| group.parking());
                let answer = Message::Group { other_user: group.is_some() && fds.is_none() };
                let _ = answer.send(&self.socket, fds.as_ref().map_or(&[], |fds| fds));
                false
            }
            Err(Unreadable::Version(version)) => {
                warning!(
                    "a process on {} runs another release of Ferrule (local protocol {version}, not \
                     {VERSION}); run one release there, or give each its own address",
                    self.address
                );
                false
            }
            Ok(_) | Err(Unreadable::Malformed) => false,
        }
    }
}
