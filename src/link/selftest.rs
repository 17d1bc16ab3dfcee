//! Trying a link on a loopback address, with the code that carries real traffic.

use super::{
    Addressee, ControlPlane, HostLinks, Inbox, Links, Receiver, RouteCache, Scope, Sleep,
    Transmitter,
};
use crate::host::interfaces::{DeviceInfo, Interface};
use crate::host::settings::{Link, Settings};
use crate::host::tuning::{SETUP_RETRY, SETUP_TIMEOUT};
use crate::host::{Result, clock, ensure, error};
use crate::transport::{Packet, PacketSink, Path};
use crate::wire::ip::{DEFAULT_HOP_LIMIT, Envelope, Protocol};
use crate::wire::roce::{self, Headers, Opcode, Operation, Psn, Qpn, Service};
use std::cell::RefCell;
use std::net::IpAddr;
use std::ops::DerefMut;

/// Enough for a burst.
const PACKETS: usize = 16;
const PAYLOAD: usize = 1024;

/// What a link that works can do besides.
#[derive(Clone, Copy, Debug, Default)]
pub struct Abilities {
    /// A run of packets leaves as one datagram.
    pub sends_bursts: bool,
    /// And it arrives as one.
    pub receives_bursts: bool,
    /// The kernel hands each packet to the right one of the processes on an address.
    pub steers: bool,
    pub receive_buffer: u32,
}

struct Checker {
    inbox: RefCell<Inbox>,
    /// The packets that have yet to arrive.
    missing: RefCell<Vec<Vec<u8>>>,
}

impl Receiver for Checker {
    fn inbox(&self) -> impl DerefMut<Target = Inbox> {
        self.inbox.borrow_mut()
    }

    fn try_inbox(&self) -> Option<impl DerefMut<Target = Inbox>> {
        Some(self.inbox())
    }

    fn receive(&self, packet: &Packet<'_>) {
        let bytes = packet.bytes.to_vec();
        self.missing.borrow_mut().retain(|sent| *sent != bytes);
    }

    fn has(&self, _: Addressee) -> bool {
        false
    }

    fn catch_up(&self) -> bool {
        true
    }
}

/// Sends packets from `address` to itself, and compares what arrives. `Link::Auto` tries shared
/// memory.
pub fn try_link(link: Link, address: IpAddr, offload: bool) -> Result<Abilities> {
    ensure!(address.is_loopback(), EINVAL, "{address} is not a loopback address");
    let interface = Interface { addresses: vec![address], ..Interface::default() };
    let settings = Settings { link, no_offload: !offload, ..Settings::default() };
    let links = HostLinks::new(&DeviceInfo::new(0, interface, false), &settings)?;
    if link == Link::Auto {
        let kib = super::ring::BYTES.div_ceil(1024);
        ensure!(links.use_shm, EFBIG, "`ulimit -f` is below the {kib} KiB of a ring");
    } else {
        links.listen(Protocol::Roce, address, None)?;
    }
    let checker = Checker { inbox: RefCell::default(), missing: send(&links, address)?.into() };

    let (mut control_plane, deadline) = (ControlPlane::default(), clock::now() + SETUP_TIMEOUT);
    while !checker.missing.borrow().is_empty() && clock::now() < deadline {
        links.wait(&mut control_plane, &checker, Sleep::Watch, Some(SETUP_RETRY));
        links.serve(&mut control_plane, &checker);
        links.receive(&mut checker.inbox(), Scope::All, &mut |packet| checker.receive(packet));
    }
    let lost = checker.missing.borrow().len();
    ensure!(lost == 0, ETIMEDOUT, "{lost} of {PACKETS} packets did not arrive intact");
    Ok(links.port(Protocol::Roce, address).map(|port| port.abilities()).unwrap_or_default())
}

/// Returns the packets that it sent.
fn send(links: &HostLinks, address: IpAddr) -> Result<Vec<Vec<u8>>> {
    let envelope = Envelope {
        protocol: Protocol::Roce,
        src: address,
        dst: address,
        src_port: 0xc000,
        traffic_class: 0,
        hop_limit: DEFAULT_HOP_LIMIT,
    };
    let (path, mut route) = (Path { envelope, slot: Some(links.slot) }, RouteCache::default());
    let qp = Qpn::in_slot(links.slot, 0x100).ok_or_else(|| error!(EIO, "there is no such QP"))?;
    let mut out = Transmitter::new(links, &mut route, clock::now());
    let send_one = |number: usize| {
        let opcode = Opcode::only(Service::Rc, Operation::Send);
        let (mut buffer, payload) = ([0; roce::MAX_HEADERS_LEN], [number as u8; PAYLOAD]);
        let header = Headers::new(opcode, qp, Psn::new(number as u32)).emit(PAYLOAD, &mut buffer);
        out.send_bytes(&path, header, payload[..].into())
            .map_err(|_| error!(ENOBUFS, "the link takes no packets"))?;
        Ok([header, &payload].concat())
    };
    (0..PACKETS).map(send_one).collect()
}
