//! A socket that probes a host that does not answer, and reports its ICMP errors.
//!
//! A host on which no Ferrule process runs answers RoCE with ICMP alone. The sockets that carry
//! traffic ignore ICMP, which would otherwise fail their next send to anyone.

use super::{egress, sys};
use crate::host::fd::Fd;
use crate::wire::icrc;
use crate::wire::ip::{Envelope, Protocol};
use rustix::net::{self, SendFlags};
use std::io;

/// A socket that receives the ICMP errors of its own packets.
pub struct IcmpSocket {
    socket: Fd,
    envelope: Envelope,
    interface: u32,
}

impl IcmpSocket {
    /// The kernel chooses the source port.
    pub fn new(envelope: Envelope, interface: u32) -> io::Result<Self> {
        let socket = sys::udp_socket(envelope.src, 0, interface, None)?;
        let option = if envelope.src.is_ipv4() { libc::IP_RECVERR } else { libc::IPV6_RECVERR };
        socket.set_option(sys::names(envelope.src).level, option, 1)?;
        if egress::needs_binding(&envelope, interface) == Some(true) {
            sys::bind_to_interface(&socket, interface)?;
        }
        let src_port = sys::local_port(&socket)?;
        Ok(Self { socket, envelope: Envelope { src_port, ..envelope }, interface })
    }

    /// Sends a RoCE packet, which is given without its ICRC.
    pub fn send(&self, packet: &[u8]) {
        let bytes = [packet, &icrc::compute(&self.envelope, 0, packet)].concat();
        let port = Protocol::Roce.udp_port().unwrap_or(0);
        let to = sys::socket_address(self.envelope.dst, port, self.interface);
        let _ = net::sendto(self.socket.raw(), &bytes, SendFlags::empty(), &to);
    }

    /// The errno of an ICMP error that has come since the last call.
    pub fn take_error(&self) -> Option<i32> {
        self.socket.option(libc::SOL_SOCKET, libc::SO_ERROR).ok().filter(|&errno| errno != 0)
    }
}
