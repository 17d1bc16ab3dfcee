//! Asking a silent host why it is silent.
//!
//! A host on which no Ferrule process runs answers RoCE with ICMP alone. The sockets that carry
//! traffic ignore ICMP, which would otherwise fail their next send to anyone.

use super::sys::{self, Address};
use crate::host::fd::{Fd, syscall};
use crate::wire::icrc;
use crate::wire::ip::{Envelope, Protocol};
use std::io;

/// A socket that hears the ICMP errors of its own packets.
pub struct Knocker {
    socket: Fd,
    envelope: Envelope,
    interface: u32,
}

impl Knocker {
    /// The kernel chooses the source port.
    pub fn new(envelope: Envelope, interface: u32) -> io::Result<Self> {
        let socket = sys::udp_socket(envelope.src, 0, interface, None)?;
        let option = if envelope.src.is_ipv4() { libc::IP_RECVERR } else { libc::IPV6_RECVERR };
        socket.set_option(sys::names(envelope.src).level, option, 1)?;
        let (mut bound, mut len) = (Address::new(envelope.src, 0, interface), Address::LEN);
        // SAFETY: the kernel writes at most `len` bytes of an address.
        unsafe { syscall!(SYS_getsockname, *socket.raw(), &raw mut bound, &raw mut len) }?;
        let src_port = bound.get().map_or(0, |(_, port)| port);
        Ok(Self { socket, envelope: Envelope { src_port, ..envelope }, interface })
    }

    /// Sends a RoCE packet, which is given without its ICRC.
    pub fn knock(&self, packet: &[u8]) {
        let bytes = [packet, &icrc::compute(&self.envelope, 0, packet)].concat();
        let port = Protocol::Roce.udp_port().unwrap_or(0);
        let (fd, to) = (self.socket.raw(), Address::new(self.envelope.dst, port, self.interface));
        // SAFETY: the kernel reads the bytes and the address.
        let _ = unsafe {
            syscall!(SYS_sendto, *fd, bytes.as_ptr(), bytes.len(), 0, &raw const to, Address::LEN)
        };
    }

    /// The errno of an ICMP error that has come since the last call.
    pub fn take_error(&self) -> Option<i32> {
        self.socket.option(libc::SOL_SOCKET, libc::SO_ERROR).ok().filter(|&errno| errno != 0)
    }
}
