//! The `raw` and `udp` links: the sockets for one protocol on one address.

pub(super) mod checksum;
mod egress;
mod group;
mod icmp;
pub(super) mod splitter;

mod receive;
mod send;
mod source;
mod sys;

pub use egress::Egress;
pub use icmp::IcmpSocket;
pub use receive::SocketReader;
pub use send::{SendBatch, SpareBatches};
pub use sys::is_local;

use super::selftest::Abilities;
use super::steering;
use crate::host::clock::Time;
use crate::host::counters::Counters;
use crate::host::fd::Fd;
use crate::host::interfaces::LiveIndex;
use crate::host::log::debug;
use crate::host::settings::Link;
use crate::host::tuning::BURST_PAUSE;
use crate::host::{Error, Result, ensure, probes};
use crate::wire::Slot;
use crate::wire::ip::Protocol;
use group::Membership;
use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Raw,
    Udp,
}

#[derive(Debug)]
pub struct Config {
    pub counters: &'static Counters,
    pub slot: Slot,
    pub link: Link,
    /// When the devices were listed. The process may since have dropped its privileges.
    pub has_raw_sockets: bool,
    pub interface: LiveIndex,
    pub offload: bool,
    pub receive_buffer: Option<u32>,
}

impl Config {
    /// A raw socket's packets have no ports for IPsec policies and routing rules to select by, so
    /// UDP leaves on one only if the user has asked for that.
    pub fn sends_on(&self, protocol: Protocol) -> Kind {
        if self.link == Link::Raw || protocol == Protocol::UetIp { Kind::Raw } else { Kind::Udp }
    }

    fn raw_socket(&self, protocol: Protocol, address: IpAddr, slot: Option<Slot>) -> Result<Fd> {
        let filter = steering::raw_filter(protocol, address.is_ipv4(), slot);
        raw_socket(protocol, address, &filter, self.interface.get())
    }

    /// A raw socket that receives for `slot`, if that is better than a UDP socket and can be had.
    fn raw_receiver(
        &self,
        protocol: Protocol,
        address: IpAddr,
        slot: Option<Slot>,
    ) -> Result<Option<Fd>> {
        // Only a raw socket shows the IPv4 id, which the ICRC covers.
        let wants_id = self.link == Link::Auto && protocol == Protocol::Roce && address.is_ipv4();
        if self.sends_on(protocol) == Kind::Udp && !(wants_id && self.has_raw_sockets) {
            return Ok(None);
        }
        match self.raw_socket(protocol, address, slot) {
            Err(error)
                if self.has_raw_sockets && matches!(error.errno(), libc::EPERM | libc::EACCES) =>
            {
                debug!("using UDP sockets, since the process has dropped its privileges: {error}");
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }
}

pub struct Port {
    pub protocol: Protocol,
    pub address: IpAddr,
    sends_on: Kind,
    receives_on: Kind,
    /// The size that the kernel granted.
    pub receive_buffer: u32,
    counters: &'static Counters,
    interface: LiveIndex,
    /// The interface that its sockets are bound to, if the address is link-local.
    scope: u32,
    /// Receives this process's packets.
    socket: Fd,
    /// Sends, if `socket` is not of the kind for that.
    sender: Option<Fd>,
    sources: source::Sources,
    membership: Option<Membership>,
    /// Cleared when the kernel refuses a burst.
    bursts: AtomicBool,
    /// Whether a packet has been too long for its link, which is explained once.
    has_met_mtu: AtomicBool,
    /// Whether bursts arrive whole.
    receives_bursts: bool,
    /// The packets sent since the last pause, and when the latest was.
    run: AtomicUsize,
    last_sent: AtomicU64,
}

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
        let slot = Some(config.slot);
        let Some(number) = protocol.udp_port() else {
            let raw = (Kind::Raw, config.raw_socket(protocol, address, slot)?);
            return Self::new(protocol, address, config, raw, None, None)
                .map(publish)
                .map_err(failed);
        };
        let raw = config.raw_receiver(protocol, address, slot)?;
        let (membership, own, _lock) = group::join(protocol, address, number, config)?;
        sys::coalesce(&own);
        let sends_raw = config.sends_on(protocol) == Kind::Raw;
        let drop_all = |socket| sys::attach(socket, libc::SO_ATTACH_FILTER, &steering::drop_all());
        let (receiver, sender) = match raw {
            Some(raw) if membership.is_steered => {
                // All that it receives for is to keep the kernel from answering "port unreachable".
                drop_all(&own).map_err(failed)?;
                ((Kind::Raw, raw), (!sends_raw).then_some((Kind::Udp, own)))
            }
            // Whoever reads the common socket relays our packets, so a raw one would get them twice.
            Some(raw) if sends_raw => {
                drop_all(&raw).map_err(failed)?;
                ((Kind::Udp, own), Some((Kind::Raw, raw)))
            }
            _ => {
                // The slot's last owner may have left a filter and packets.
                let _ = own.set_option(libc::SOL_SOCKET, libc::SO_DETACH_FILTER, 0);
                if membership.is_steered {
                    own.discard_queued();
                }
                ((Kind::Udp, own), None)
            }
        };
        let port = Self::new(protocol, address, config, receiver, sender, Some(membership));
        port.map(publish).map_err(failed)
    }

    /// A port that receives one RoCE multicast group. Every process has its own, and gets a copy.
    pub fn multicast(group: IpAddr, config: &Config) -> Result<Self> {
        let (protocol, interface) = (Protocol::Roce, config.interface.get());
        let failed = |error: io::Error| Error::system(&error, format_args!("cannot join {group}"));
        let receiver = match config.raw_receiver(protocol, group, None)? {
            Some(raw) => (Kind::Raw, raw),
            None => {
                let (number, sharing) =
                    (protocol.udp_port().unwrap_or_default(), Some(libc::SO_REUSEADDR));
                (Kind::Udp, sys::udp_socket(group, number, interface, sharing).map_err(failed)?)
            }
        };
        sys::join_multicast(&receiver.1, group, interface).map_err(failed)?;
        Self::new(protocol, group, config, receiver, None, None).map_err(failed)
    }

    fn new(
        protocol: Protocol,
        address: IpAddr,
        config: &Config,
        (receives_on, socket): (Kind, Fd),
        sender: Option<(Kind, Fd)>,
        membership: Option<Membership>,
    ) -> io::Result<Self> {
        let wanted = config.receive_buffer.map_or(sys::BUFFER_BYTES, |bytes| bytes as libc::c_int);
        let _ = socket.set_option(libc::SOL_SOCKET, libc::SO_RCVBUF, wanted);
        let (sends_on, sender) = sender.map_or((receives_on, None), |(kind, fd)| (kind, Some(fd)));
        let can_burst =
            sends_on == Kind::Raw || probes::segmentation_works(sender.as_ref().unwrap_or(&socket));
        Ok(Self {
            protocol,
            address,
            counters: config.counters,
            sends_on,
            receives_on,
            receive_buffer: socket.option(libc::SOL_SOCKET, libc::SO_RCVBUF)?,
            receives_bursts: receives_on == Kind::Raw
                || socket.option(libc::SOL_UDP, libc::UDP_GRO).is_ok_and(|on: libc::c_int| on != 0),
            interface: config.interface.clone(),
            scope: sys::scope(address, config.interface.get()),
            socket,
            sender,
            sources: Default::default(),
            membership,
            bursts: AtomicBool::new(config.offload && can_burst),
            has_met_mtu: AtomicBool::new(false),
            run: AtomicUsize::new(0),
            last_sent: AtomicU64::new(0),
        })
    }

    pub fn fd(&self) -> &Fd {
        &self.socket
    }

    pub(super) fn abilities(&self) -> Abilities {
        Abilities {
            sends_bursts: self.bursts.load(Relaxed),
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

    /// Whether its sockets are bound to an interface that has since been replaced.
    pub(super) fn is_stale(&self) -> bool {
        self.scope != sys::scope(self.address, self.interface.get())
    }

    /// Its group, if that is also the one for this address on `interface`.
    pub(super) fn group_for(&self, interface: u32) -> Option<&Membership> {
        self.membership.as_ref().filter(|_| sys::scope(self.address, interface) == self.scope)
    }
}

fn raw_socket(
    protocol: Protocol,
    address: IpAddr,
    filter: &[libc::sock_filter],
    interface: u32,
) -> Result<Fd> {
    let socket =
        sys::raw_socket(address, protocol.ip_protocol(), interface, filter).map_err(|error| {
            let cure = match error.kind() {
                io::ErrorKind::PermissionDenied => " without CAP_NET_RAW; use --link udp",
                _ => "",
            };
            Error::system(&error, format_args!("cannot open a raw socket on {address}{cure}"))
        })?;
    ensure!(
        probes::filters_work(),
        EOPNOTSUPP,
        "this kernel ignores socket filters, which raw sockets need; use --link udp"
    );
    Ok(socket)
}
