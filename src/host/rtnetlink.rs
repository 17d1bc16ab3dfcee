//! Putting requests about interfaces, addresses and routes to the kernel.

use super::fd::Fd;
use super::netlink::{self, Builder, Header};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, RecvFlags, SendFlags};
use std::io;
use std::net::IpAddr;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The kernel fills no datagram of a dump beyond this.
const DATAGRAM_LEN: usize = 32 << 10;

/// `struct ifinfomsg`
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LinkHeader {
    pub family_and_type: [u16; 2],
    pub index: u32,
    pub flags: i32,
    pub change: i32,
}

/// `struct ifaddrmsg`
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AddressHeader {
    pub family: u8,
    pub prefix_len: u8,
    pub flags: u8,
    pub scope: u8,
    pub index: u32,
}

pub fn request(kind: u16, flags: i32, header: &(impl IntoBytes + Immutable)) -> Builder {
    let flags = (libc::NLM_F_REQUEST | flags) as u16;
    let mut request = Builder::new(Header { kind, flags, ..Header::default() });
    request.push(header);
    request
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(v4) => v4.octets().into(),
        IpAddr::V6(v6) => v6.octets().into(),
    }
}

/// It stays with the network namespace in which it was opened.
pub struct Socket(Fd);

impl Socket {
    pub fn open() -> io::Result<Self> {
        Fd::socket(libc::AF_NETLINK, libc::SOCK_RAW, libc::NETLINK_ROUTE).map(Self)
    }

    pub fn into_fd(self) -> Fd {
        self.0
    }

    /// Gives what `parse` makes of each answer's header and attributes, and whether the list stayed
    /// the same meanwhile. The kernel answers within our calls, so nothing is waited for.
    pub fn ask<H: FromBytes, T>(
        &self,
        request: Builder,
        parse: impl Fn(H, &[u8]) -> Option<T>,
    ) -> io::Result<(Vec<T>, bool)> {
        let kernel = SocketAddrNetlink::new(0, 0);
        net::sendto(self.0.raw(), &request.finish(), SendFlags::empty(), &kernel)?;
        let (mut buffer, mut answers, mut is_whole) = (vec![0; DATAGRAM_LEN], Vec::new(), true);
        loop {
            let (len, _) = net::recv(self.0.raw(), &mut buffer[..], RecvFlags::empty())?;
            for (header, body) in netlink::messages(&buffer[..len]) {
                let has = |flag| i32::from(header.flags) & flag != 0;
                is_whole &= !has(libc::NLM_F_DUMP_INTR);
                if matches!(header.kind.into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                    return match i32::read_from_prefix(body) {
                        Ok((code @ ..0, _)) => Err(io::Error::from_raw_os_error(-code)),
                        _ => Ok((answers, is_whole)),
                    };
                }
                answers
                    .extend(H::read_from_prefix(body).ok().and_then(|(it, rest)| parse(it, rest)));
                if !has(libc::NLM_F_MULTI) {
                    return Ok((answers, is_whole));
                }
            }
        }
    }
}
