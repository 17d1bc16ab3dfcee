//! Which socket a packet leaves on: the port's own, or one with another source port or interface.

use super::{Kind, Port, raw_socket, sys};
use crate::host::fd::Fd;
use crate::host::log::warning;
use crate::host::sync::Mutex;
use crate::host::{Error, Result};
use crate::link::steering;
use crate::wire::ip::{Envelope, Protocol};
use std::io;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// The most source ports that the `udp` link opens for UET's entropy values.
const MAX_ENTROPY_SOCKETS: usize = 32;

/// The traffic class and hop limit that a socket gives a datagram without control messages.
pub type Defaults = (u8, u8);

/// A socket that receives nothing.
pub struct Sender {
    socket: Fd,
    src_port: u16,
    defaults: Defaults,
}

impl Sender {
    pub fn source(&self) -> Source<'_> {
        Source { socket: &self.socket, src_port: self.src_port, defaults: self.defaults }
    }
}

pub struct Source<'a> {
    pub socket: &'a Fd,
    /// If it is a UDP socket.
    pub src_port: u16,
    pub defaults: Defaults,
}

/// A source port and the interface that it is bound to, or zero. No socket if it could not be had.
type EntropySocket = ((u16, u32), Option<Sender>);

/// What a port learns and opens as it sends.
#[derive(Default)]
pub struct Sources {
    /// Of the port's own socket.
    defaults: OnceLock<Defaults>,
    /// The interface that that socket has been given for multicast.
    multicast_interface: AtomicU32,
    /// In the order in which they were first used.
    entropy: [OnceLock<EntropySocket>; MAX_ENTROPY_SOCKETS],
    /// With the interface that it is bound to.
    bound: Mutex<(u32, Option<Arc<Sender>>)>,
}

impl Port {
    pub(super) fn own_source(&self, envelope: &Envelope) -> Source<'_> {
        let socket = self.sender.as_ref().unwrap_or(&self.socket);
        let mut defaults = *self.sources.defaults.get_or_init(|| {
            let is_shared =
                self.membership.as_ref().is_some_and(|membership| !membership.is_steered);
            if is_shared { sys::DEFAULTS } else { adopt_defaults(socket, envelope) }
        });
        if envelope.dst.is_multicast() {
            defaults.1 = sys::DEFAULTS.1;
            // Another device with this address may have made the socket, and an index can change.
            let interface = self.interface.get();
            if self.sources.multicast_interface.load(Relaxed) != interface {
                sys::set_multicast_interface(socket, self.address, interface);
                self.sources.multicast_interface.store(interface, Relaxed);
            }
        }
        Source { socket, src_port: self.protocol.udp_port().unwrap_or_default(), defaults }
    }

    /// A UDP socket that sends from the envelope's source port, if UET wants one and it can be had.
    /// Processes share these ports.
    #[inline]
    pub(super) fn entropy_source(&self, envelope: &Envelope, is_bound: bool) -> Option<Source<'_>> {
        // A peer chooses the port of our replies, and must not make us take a service's.
        if (self.protocol, self.sends_on) != (Protocol::UetUdp, Kind::Udp)
            || envelope.src_port < 0xc000
        {
            return None;
        }
        let key = (envelope.src_port, if is_bound { self.interface.get() } else { 0 });
        let open = || (key, self.udp_sender(envelope, key).ok());
        let mut sockets = self.sources.entropy.iter().map(|entry| entry.get_or_init(open));
        sockets.find(|(theirs, _)| *theirs == key)?.1.as_ref().map(Sender::source)
    }

    /// A socket that is bound to the device's interface. The kernel chooses its source port.
    pub(super) fn bound_sender(&self, envelope: &Envelope) -> Option<Arc<Sender>> {
        let (interface, mut bound) = (self.interface.get(), self.sources.bound.lock());
        if bound.0 != interface {
            let opened = match self.sends_on {
                Kind::Udp => self.udp_sender(envelope, (0, interface)).map_err(Error::from),
                Kind::Raw => self.raw_sender(envelope, interface),
            };
            let opened = opened.inspect_err(|error| {
                let Envelope { src, dst, .. } = envelope;
                warning!("packets from {src} to {dst} leave by another interface: {error}");
            });
            *bound = (interface, opened.ok().map(Arc::new));
        }
        bound.1.clone()
    }

    fn udp_sender(
        &self,
        envelope: &Envelope,
        (src_port, bound_to): (u16, u32),
    ) -> io::Result<Sender> {
        let (address, interface) = (self.address, self.interface.get());
        let sharing = (src_port != 0).then_some(libc::SO_REUSEADDR);
        let socket = sys::udp_socket(address, src_port, interface, sharing)?;
        let src_port = sys::local_port(&socket)?;
        // Connected to itself, it takes no datagram from a program that shares the port. That is not
        // for RoCE, since the kernel then chooses IPv4 ids.
        if sharing.is_some() {
            sys::connect(&socket, address, src_port, interface)?;
        }
        if bound_to != 0 {
            sys::bind_to_interface(&socket, bound_to)?;
        }
        sys::attach(&socket, libc::SO_ATTACH_FILTER, &steering::drop_all())?;
        Ok(Sender { defaults: adopt_defaults(&socket, envelope), socket, src_port })
    }

    fn raw_sender(&self, envelope: &Envelope, interface: u32) -> Result<Sender> {
        let socket = raw_socket(self.protocol, self.address, &steering::drop_all(), interface)?;
        sys::bind_to_interface(&socket, interface)?;
        Ok(Sender { defaults: adopt_defaults(&socket, envelope), socket, src_port: 0 })
    }
}

/// A socket takes those of its first packet, which most later ones share, since control messages make a
/// send a sixth slower.
fn adopt_defaults(socket: &Fd, envelope: &Envelope) -> Defaults {
    let wanted = (envelope.traffic_class, envelope.hop_limit.max(1));
    sys::set_defaults(socket, envelope.src, wanted).map_or(sys::DEFAULTS, |()| wanted)
}
