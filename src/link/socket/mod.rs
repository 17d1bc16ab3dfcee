//! The `raw` and `udp` links: the sockets for one protocol on one address.

pub(super) mod checksum;
mod group;
mod icmp;
pub(super) mod splitter;

mod receive;
mod send;
mod sys;

pub use icmp::IcmpSocket;
pub use receive::SocketReader;
pub use send::{SendBatch, SpareBatches};
pub use sys::is_local;

use super::selftest::Abilities;
use super::steering;
use crate::host::clock::Time;
use crate::host::fd::Fd;
use crate::host::settings::Link;
use crate::host::tuning::BURST_PAUSE;
use crate::host::{Error, Result, ensure};
use crate::wire::Slot;
use crate::wire::ip::{Envelope, Protocol};
use group::Membership;
use std::io;
use std::net::IpAddr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

/// The most source ports that the `udp` link opens for UET's entropy values.
const MAX_ENTROPY_SOCKETS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Raw,
    Udp,
}

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub slot: Slot,
    pub link: Link,
    pub has_raw_sockets: bool,
    pub interface: u32,
    pub offload: bool,
    pub receive_buffer: Option<u32>,
}

impl Config {
    /// A raw socket's packets have no ports for IPsec policies and routing rules to select by, so
    /// UDP leaves on one only if the user has asked for that.
    pub fn sends_on(&self, protocol: Protocol) -> Kind {
        if self.link == Link::Raw || protocol == Protocol::UetIp { Kind::Raw } else { Kind::Udp }
    }

    /// Only a raw socket shows the IPv4 id, which the ICRC covers.
    fn receives_on(&self, protocol: Protocol, address: IpAddr) -> Kind {
        let wants_id = self.link == Link::Auto && protocol == Protocol::Roce && address.is_ipv4();
        if wants_id && self.has_raw_sockets { Kind::Raw } else { self.sends_on(protocol) }
    }
}

pub struct Port {
    pub protocol: Protocol,
    pub address: IpAddr,
    sends_on: Kind,
    receives_on: Kind,
    /// The size that the kernel granted.
    pub receive_buffer: u32,
    interface: u32,
    /// Receives this process's packets.
    socket: Fd,
    /// Sends, if `socket` is not of the kind for that.
    sender: Option<Fd>,
    /// Of the socket that sends.
    defaults: OnceLock<Defaults>,
    membership: Option<Membership>,
    /// Cleared when the kernel refuses a burst.
    bursts: AtomicBool,
    /// Whether bursts arrive whole.
    receives_bursts: bool,
    /// The packets sent since the last pause, and when the latest was.
    run: AtomicUsize,
    last_sent: AtomicU64,
    /// In the order in which they were first used.
    entropy: [OnceLock<SourcePort>; MAX_ENTROPY_SOCKETS],
}

/// A number, and no socket where another program has it.
type SourcePort = (u16, Option<(Fd, Defaults)>);

/// The traffic class and hop limit that a socket gives a datagram without control messages.
type Defaults = (u8, u8);

impl Port {
    /// `publish` gets the port before any other process can ask us for its group.
    pub fn open(
        protocol: Protocol,
        address: IpAddr,
        config: &Config,
        publish: impl FnOnce(Self),
    ) -> Result<()> {
        let failed = |error: io::Error| {
            Error::system(&error, format_args!("cannot open a socket on {address}"))
        };
        let raw = (config.receives_on(protocol, address) == Kind::Raw)
            .then(|| raw_socket(protocol, address, Some(config.slot), config.interface))
            .transpose()?;
        let Some(number) = protocol.udp_port() else {
            raw.map(|raw| Self::new(protocol, address, config, raw, None).map(publish))
                .transpose()
                .map_err(failed)?;
            return Ok(());
        };
        let (membership, own, _lock) = group::join(protocol, address, number, config)?;
        let port = match raw {
            Some(raw) => {
                ensure!(
                    membership.is_steered,
                    EOPNOTSUPP,
                    "this kernel cannot steer packets; use --link udp"
                );
                // All that it receives for is to keep the kernel from answering "port unreachable".
                sys::attach(&own, libc::SO_ATTACH_FILTER, &steering::drop_all()).map_err(failed)?;
                sys::coalesce(&own);
                let sender = (config.sends_on(protocol) == Kind::Udp).then_some(own);
                Self::new(protocol, address, config, raw, Some(membership))
                    .map(|port| Self { sender, ..port })
            }
            None => {
                // The slot's last owner may have left a filter and packets.
                let _ = own.set_option(libc::SOL_SOCKET, libc::SO_DETACH_FILTER, 0);
                if membership.is_steered {
                    own.discard_queued();

                    sys::coalesce(&own);
                }
                Self::new(protocol, address, config, own, Some(membership))
            }
        };
        port.map(publish).map_err(failed)
    }

    /// A port that receives one RoCE multicast group. Every process has its own, and gets a copy.
    pub fn multicast(group: IpAddr, config: &Config) -> Result<Self> {
        let (protocol, interface) = (Protocol::Roce, config.interface);
        let failed = |error: io::Error| Error::system(&error, format_args!("cannot join {group}"));
        let socket = match config.receives_on(protocol, group) {
            Kind::Raw => raw_socket(protocol, group, None, interface)?,
            Kind::Udp => {
                let number = protocol.udp_port().unwrap_or_default();
                sys::udp_socket(group, number, interface, Some(libc::SO_REUSEADDR))
                    .map_err(failed)?
            }
        };
        sys::join_multicast(&socket, group, interface).map_err(failed)?;
        Self::new(protocol, group, config, socket, None).map_err(failed)
    }

    fn new(
        protocol: Protocol,
        address: IpAddr,
        config: &Config,
        socket: Fd,
        membership: Option<Membership>,
    ) -> io::Result<Self> {
        let wanted = config.receive_buffer.map_or(sys::BUFFER_BYTES, |bytes| bytes as libc::c_int);
        let _ = socket.set_option(libc::SOL_SOCKET, libc::SO_RCVBUF, wanted);
        let receives_on = config.receives_on(protocol, address);
        Ok(Self {
            protocol,
            address,
            sends_on: config.sends_on(protocol),
            receives_on,
            receive_buffer: socket.option(libc::SOL_SOCKET, libc::SO_RCVBUF)?,
            receives_bursts: receives_on == Kind::Raw
                || socket.option(libc::SOL_UDP, libc::UDP_GRO).is_ok_and(|on: libc::c_int| on != 0),
            interface: config.interface,
            socket,
            sender: None,
            defaults: OnceLock::new(),
            membership,
            bursts: AtomicBool::new(config.offload),
            run: AtomicUsize::new(0),
            last_sent: AtomicU64::new(0),
            entropy: Default::default(),
        })
    }

    pub fn fd(&self) -> &Fd {
        &self.socket
    }

    pub(super) fn abilities(&self) -> Abilities {
        let option = |name| self.socket.option::<libc::c_int>(libc::SOL_UDP, name);
        Abilities {
            sends_bursts: self.bursts.load(Relaxed) && option(libc::UDP_SEGMENT).is_ok(),
            receives_bursts: self.receives_bursts,
            steers: self.membership.as_ref().is_some_and(|membership| membership.is_steered),
            receive_buffer: self.receive_buffer,
        }
    }

    /// Counts packets that are about to be sent; returns whether to send bursts. Light traffic
    /// has none, so that it reads as it should in tcpdump, which sees them unsplit.
    pub(super) fn wants_bursts(&self, packets: usize, now: Time) -> bool {
        const LIGHT: usize = 256;
        // Senders may race here; either answer is correct.
        let paused = now - Time(self.last_sent.load(Relaxed)) > BURST_PAUSE;
        let run = if paused { packets } else { self.run.load(Relaxed).saturating_add(packets) };
        self.last_sent.store(now.0, Relaxed);
        self.run.store(run, Relaxed);
        run > LIGHT && self.bursts.load(Relaxed)
    }

    /// What a process needs to join this port's group.
    pub(super) fn parking(&self) -> Option<[&Fd; 2]> {
        self.membership.as_ref().map(Membership::parking)
    }

    fn sending_socket(&self, envelope: &Envelope) -> (&Fd, Defaults) {
        let socket = self.sender.as_ref().unwrap_or(&self.socket);
        let &(traffic_class, hop_limit) = self.defaults.get_or_init(|| {
            let is_shared =
                self.membership.as_ref().is_some_and(|membership| !membership.is_steered);
            if is_shared { sys::DEFAULTS } else { adopt_defaults(socket, envelope) }
        });
        (
            socket,
            (traffic_class, if envelope.dst.is_multicast() { sys::DEFAULTS.1 } else { hop_limit }),
        )
    }

    /// A UDP socket that sends from the envelope's source port, if one can be had. Processes share these ports,
    /// and nothing is received on them.
    fn entropy_socket(&self, envelope: &Envelope) -> Option<(&Fd, Defaults)> {
        let src_port = envelope.src_port;
        // A peer chooses the port of our replies, and must not make us take a service's.
        if src_port < 0xc000 {
            return None;
        }
        let open = || {
            let sharing = Some(libc::SO_REUSEADDR);
            let fd = sys::udp_socket(self.address, src_port, self.interface, sharing).ok()?;
            // Connected to itself, it takes no datagram from a program that shares the port.
            sys::connect(&fd, self.address, src_port, self.interface).ok()?;
            sys::attach(&fd, libc::SO_ATTACH_FILTER, &steering::drop_all()).ok()?;
            let defaults = adopt_defaults(&fd, envelope);
            Some((fd, defaults))
        };
        let mut sockets = self.entropy.iter().map(|entry| entry.get_or_init(|| (src_port, open())));
        sockets
            .find(|(port, _)| *port == src_port)?
            .1
            .as_ref()
            .map(|(fd, defaults)| (fd, *defaults))
    }
}

/// A socket takes those of its first packet, which most later ones share, since control messages make a
/// send a sixth slower.
fn adopt_defaults(socket: &Fd, envelope: &Envelope) -> Defaults {
    let wanted = (envelope.traffic_class, envelope.hop_limit.max(1));
    sys::set_defaults(socket, envelope.src, wanted).map_or(sys::DEFAULTS, |()| wanted)
}

fn raw_socket(
    protocol: Protocol,
    address: IpAddr,
    slot: Option<Slot>,
    interface: u32,
) -> Result<Fd> {
    let filter = steering::raw_filter(protocol, address.is_ipv4(), slot);
    sys::raw_socket(address, protocol.ip_protocol(), interface, &filter).map_err(|error| {
        let cure = match error.kind() {
            io::ErrorKind::PermissionDenied => " without CAP_NET_RAW; use --link udp",
            _ => "",
        };
        Error::system(&error, format_args!("cannot open a raw socket on {address}{cure}"))
    })
}
