//! Creating IP sockets, and their addresses and control messages in the kernel's layout.

use crate::host::fd::{Fd, syscall};
use crate::host::interfaces::is_scoped;
use crate::wire::ip::DEFAULT_HOP_LIMIT;
use libc::{c_int, sock_filter};
use rustix::net::{RecvFlags, SendFlags, SocketAddrAny, recv, sendto};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::{io, slice};

/// The kernel grants no more than `rmem_max` or `wmem_max`.
pub const BUFFER_BYTES: c_int = 4 << 20;

/// The traffic class and hop limit of a new socket.
pub const DEFAULTS: (u8, u8) = (0, DEFAULT_HOP_LIMIT);

/// A `sockaddr_in` or a `sockaddr_in6`.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Address {
    v4: libc::sockaddr_in,
    v6: libc::sockaddr_in6,
}

impl Address {
    pub const LEN: u32 = size_of::<Self>() as u32;

    /// The interface matters only to link-local addresses.
    pub fn new(address: IpAddr, port: u16, interface: u32) -> Self {
        // SAFETY: zero is a valid socket address.
        let mut this: Self = unsafe { std::mem::zeroed() };
        match address {
            IpAddr::V4(v4) => {
                this.v4.sin_family = libc::AF_INET as _;
                this.v4.sin_port = port.to_be();
                this.v4.sin_addr.s_addr = u32::from(v4).to_be();
            }
            IpAddr::V6(v6) => {
                this.v6.sin6_family = libc::AF_INET6 as _;
                this.v6.sin6_port = port.to_be();
                this.v6.sin6_addr.s6_addr = v6.octets();
                this.v6.sin6_scope_id = interface;
            }
        }
        this
    }

    pub fn get(&self) -> Option<(IpAddr, u16)> {
        // SAFETY: the union is initialised throughout, and both forms keep the family and the port
        // in one place.
        unsafe {
            let address = match self.v4.sin_family.into() {
                libc::AF_INET => Ipv4Addr::from(u32::from_be(self.v4.sin_addr.s_addr)).into(),
                libc::AF_INET6 => self.v6.sin6_addr.s6_addr.into(),
                _ => return None,
            };
            Some((address, u16::from_be(self.v4.sin_port)))
        }
    }
}

/// The level and names of the options that the two IP versions spell differently.
pub struct Names {
    family: c_int,
    pub level: c_int,
    pub traffic_class: c_int,
    pub hop_limit: c_int,
    /// Set on every socket. Forbidding fragments also makes the IPv4 id predictable.
    defaults: [(c_int, c_int); 3],
    /// These have each datagram's traffic class and hop limit reported.
    reports: [c_int; 2],
}

pub fn names(address: IpAddr) -> &'static Names {
    use libc::*;
    const HOPS: c_int = DEFAULT_HOP_LIMIT as c_int;
    match address {
        IpAddr::V4(_) => &Names {
            family: AF_INET,
            level: IPPROTO_IP,
            traffic_class: IP_TOS,
            hop_limit: IP_TTL,
            defaults: [(IP_MTU_DISCOVER, IP_PMTUDISC_DO), (IP_TTL, HOPS), (IP_MULTICAST_TTL, HOPS)],
            reports: [IP_RECVTOS, IP_RECVTTL],
        },
        IpAddr::V6(_) => &Names {
            family: AF_INET6,
            level: IPPROTO_IPV6,
            traffic_class: IPV6_TCLASS,
            hop_limit: IPV6_HOPLIMIT,
            defaults: [
                (IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO),
                (IPV6_UNICAST_HOPS, HOPS),
                (IPV6_MULTICAST_HOPS, HOPS),
            ],
            reports: [IPV6_RECVTCLASS, IPV6_RECVHOPLIMIT],
        },
    }
}

/// Options are best effort: sandboxes lack some, and packets still flow without them.
fn configure(socket: &Fd, address: IpAddr, shows_header: bool) {
    let names = names(address);
    for (name, value) in names.defaults {
        let _ = socket.set_option(names.level, name, value);
    }
    for name in names.reports {
        let _ = socket.set_option(names.level, name, c_int::from(!shows_header));
    }
    for name in [libc::SO_RCVBUF, libc::SO_SNDBUF] {
        let _ = socket.set_option(libc::SOL_SOCKET, name, BUFFER_BYTES);
    }
    // An IPv6 address is tentative for a second or two after its interface comes up. A raw IPv6
    // socket takes only the second spelling, and Linux before 4.15 has only the first.
    let _ = socket.set_option(libc::IPPROTO_IP, libc::IP_FREEBIND, 1);
    if address.is_ipv6() {
        let _ = socket.set_option(libc::IPPROTO_IPV6, libc::IPV6_FREEBIND, 1);
    }
}

pub fn set_multicast_interface(socket: &Fd, address: IpAddr, interface: u32) {
    let level = names(address).level;
    let _ = match address {
        IpAddr::V4(_) => {
            socket.set_option(level, libc::IP_MULTICAST_IF, group_request(0, interface))
        }
        IpAddr::V6(_) => socket.set_option(level, libc::IPV6_MULTICAST_IF, interface),
    };
}

/// From now on the socket sends and receives on that interface only. Before Linux 5.7 this takes
/// CAP_NET_RAW.
pub fn bind_to_interface(socket: &Fd, interface: u32) -> io::Result<()> {
    socket.set_option(libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, interface)
}

/// The interface that is part of an address's identity, or zero.
pub fn scope(address: IpAddr, interface: u32) -> u32 {
    if is_scoped(address) { interface } else { 0 }
}

/// The interface matters only to link-local addresses.
pub fn socket_address(address: IpAddr, port: u16, interface: u32) -> SocketAddr {
    match address {
        IpAddr::V4(v4) => (v4, port).into(),
        IpAddr::V6(v6) => SocketAddrV6::new(v6, port, 0, interface).into(),
    }
}

/// For unicast packets.
pub fn set_defaults(
    socket: &Fd,
    address: IpAddr,
    (traffic_class, hop_limit): (u8, u8),
) -> io::Result<()> {
    let (names, hops) =
        (names(address), if address.is_ipv4() { libc::IP_TTL } else { libc::IPV6_UNICAST_HOPS });
    socket.set_option(names.level, names.traffic_class, c_int::from(traffic_class))?;
    socket.set_option(names.level, hops, c_int::from(hop_limit))
}

pub fn bind(socket: &Fd, address: IpAddr, port: u16, interface: u32) -> io::Result<()> {
    Ok(rustix::net::bind(socket.raw(), &socket_address(address, port, interface))?)
}

pub fn connect(socket: &Fd, address: IpAddr, port: u16, interface: u32) -> io::Result<()> {
    Ok(rustix::net::connect(socket.raw(), &socket_address(address, port, interface))?)
}

pub fn local_port(socket: &Fd) -> io::Result<u16> {
    Ok(SocketAddr::try_from(rustix::net::getsockname(socket.raw())?)?.port())
}

/// Whether `address` is one of this host's.
pub fn is_local(address: IpAddr, interface: u32) -> bool {
    let socket = Fd::socket(names(address).family, libc::SOCK_DGRAM, 0);
    socket.and_then(|socket| bind(&socket, address, 0, interface)).is_ok()
}

pub fn unbound_udp_socket(address: IpAddr) -> io::Result<Fd> {
    const UDP_NO_CHECK6_RX: c_int = 102;
    let socket = Fd::socket(names(address).family, libc::SOCK_DGRAM, 0)?;
    configure(&socket, address, false);
    // Both protocols have a checksum of their own, and peers leave UDP's at zero.
    let _ = socket.set_option(libc::SOL_UDP, UDP_NO_CHECK6_RX, 1);
    Ok(socket)
}

/// `sharing` is `SO_REUSEADDR` or nothing.
pub fn udp_socket(
    address: IpAddr,
    port: u16,
    interface: u32,
    sharing: Option<c_int>,
) -> io::Result<Fd> {
    let socket = unbound_udp_socket(address)?;
    sharing.map(|option| socket.set_option(libc::SOL_SOCKET, option, 1)).transpose()?;
    bind(&socket, address, port, interface)?;
    Ok(socket)
}

/// The kernel writes the IP header of what it sends, so routing and the firewall apply.
pub fn raw_socket(
    address: IpAddr,
    protocol: u8,
    interface: u32,
    filter: &[sock_filter],
) -> io::Result<Fd> {
    let socket = Fd::socket(names(address).family, libc::SOCK_RAW, protocol.into())?;
    attach(&socket, libc::SO_ATTACH_FILTER, filter)?;
    configure(&socket, address, address.is_ipv4());
    bind(&socket, address, 0, interface)?;
    // Until now it has been receiving for every address.
    socket.discard_queued();
    Ok(socket)
}

pub fn attach(socket: &Fd, option: c_int, program: &[sock_filter]) -> io::Result<()> {
    let program =
        libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    socket.set_option(libc::SOL_SOCKET, option, program)
}

/// Has a burst received whole.
pub fn coalesce(socket: &Fd) {
    let _ = socket.set_option(libc::SOL_UDP, libc::UDP_GRO, 1);
}

fn group_request(group: u32, interface: u32) -> libc::ip_mreqn {
    libc::ip_mreqn {
        imr_multiaddr: libc::in_addr { s_addr: group.to_be() },
        imr_address: libc::in_addr { s_addr: 0 },
        imr_ifindex: interface as c_int,
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Padded(libc::ip_mreqn, u32);

pub fn join_multicast(socket: &Fd, group: IpAddr, interface: u32) -> io::Result<()> {
    match group {
        IpAddr::V4(group) => {
            // Otherwise it would hear the group on every interface where anyone has joined it.
            let _ = socket.set_option(libc::IPPROTO_IP, libc::IP_MULTICAST_ALL, 0);
            let request = group_request(group.into(), interface);
            // Qemu-user 7 passes the index on only from a structure with this padding.
            let (level, name) = (libc::IPPROTO_IP, libc::IP_ADD_MEMBERSHIP);
            (socket.set_option(level, name, Padded(request, 0)))
                .or_else(|_| socket.set_option(level, name, request))
        }
        IpAddr::V6(group) => {
            // IPv6 matches a membership by its group alone, whatever the interface.
            let _ = bind_to_interface(socket, interface);
            let ipv6mr_multiaddr = libc::in6_addr { s6_addr: group.octets() };
            let request = libc::ipv6_mreq { ipv6mr_multiaddr, ipv6mr_interface: interface };
            socket.set_option(libc::IPPROTO_IPV6, libc::IPV6_ADD_MEMBERSHIP, request)
        }
    }
}

/// A control message with a value of up to four bytes, which all of ours have.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Control {
    header: libc::cmsghdr,
    value: [u8; 4],
}

impl Control {
    pub fn new(level: c_int, name: c_int, bytes: &[u8]) -> Self {
        // SAFETY: zero is valid for this C structure.
        let mut this: Self = unsafe { std::mem::zeroed() };
        (this.header.cmsg_level, this.header.cmsg_type) = (level, name);
        this.header.cmsg_len = size_of::<libc::cmsghdr>() + bytes.len();
        this.value[..bytes.len()].copy_from_slice(bytes);
        this
    }

    /// Its level, name and value. IPv4 gives the TOS as one byte, and all else is an int.
    pub fn get(&self) -> (c_int, c_int, c_int) {
        let is_byte = self.header.cmsg_len == size_of::<libc::cmsghdr>() + 1;
        let value = if is_byte { self.value[0].into() } else { c_int::from_ne_bytes(self.value) };
        (self.header.cmsg_level, self.header.cmsg_type, value)
    }
}

/// For bytes that the kernel only reads.
pub fn io_vector(bytes: &[u8]) -> libc::iovec {
    libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() }
}

/// A message header for these parts, which must outlive its use.
pub fn message(
    address: *mut Address,
    data: &mut [libc::iovec],
    control: &mut [Control],
) -> libc::mmsghdr {
    // SAFETY: zero is valid for this C structure.
    let mut message: libc::mmsghdr = unsafe { std::mem::zeroed() };
    let header = &mut message.msg_hdr;
    (header.msg_name, header.msg_namelen) = (address.cast(), Address::LEN);
    (header.msg_iov, header.msg_iovlen) = (data.as_mut_ptr(), data.len());
    (header.msg_control, header.msg_controllen) =
        (control.as_mut_ptr().cast(), size_of_val(control));
    message
}

/// Returns how many were sent. A lone message takes the cheapest call that can carry it, and that
/// inline, which measures 3% less latency on raw sockets.
///
/// # Safety
/// All that the messages point to is alive.
#[inline(always)]
pub unsafe fn send_messages(socket: &Fd, messages: &mut [libc::mmsghdr]) -> io::Result<usize> {
    let (fd, flags) = (socket.raw(), libc::MSG_DONTWAIT);
    // SAFETY: the caller's promise.
    unsafe {
        match messages {
            [libc::mmsghdr { msg_hdr: lone, .. }]
                if (lone.msg_iovlen, lone.msg_controllen) == (1, 0) =>
            {
                let libc::iovec { iov_base, iov_len } = *lone.msg_iov;
                let to = SocketAddrAny::read(lone.msg_name.cast(), lone.msg_namelen);
                sendto(
                    &fd,
                    slice::from_raw_parts(iov_base.cast(), iov_len),
                    SendFlags::DONTWAIT,
                    &to,
                )?;
                Ok(1)
            }
            _ => syscall!(SYS_sendmmsg, *fd, messages.as_mut_ptr(), messages.len(), flags),
        }
    }
}

/// Returns how many have come. A lone message that asks for only its bytes takes the cheapest call.
///
/// # Safety
/// All that the messages point to is alive, and not borrowed.
#[inline(always)]
pub unsafe fn receive_messages(socket: &Fd, messages: &mut [libc::mmsghdr]) -> io::Result<usize> {
    let (fd, flags) = (socket.raw(), libc::MSG_DONTWAIT);
    // SAFETY: the caller's promise.
    unsafe {
        match messages {
            [libc::mmsghdr { msg_hdr: lone, msg_len }] if lone.msg_name.is_null() => {
                let libc::iovec { iov_base, iov_len } = *lone.msg_iov;
                let room = slice::from_raw_parts_mut(iov_base.cast::<u8>(), iov_len);
                *msg_len = recv(&fd, room, RecvFlags::DONTWAIT)?.0 as u32;
                Ok(1)
            }
            [lone] => {
                lone.msg_len = syscall!(SYS_recvmsg, *fd, &raw mut lone.msg_hdr, flags)? as u32;
                Ok(1)
            }
            _ => syscall!(SYS_recvmmsg, *fd, messages.as_mut_ptr(), messages.len(), flags, 0),
        }
    }
}
