//! Asking the kernel about interfaces, addresses and routes, over rtnetlink.
//!
//! `getifaddrs` will not do: it names an address by its label, which need not be an interface.

use super::{Interface, Scan};
use crate::host::fd::Fd;
use crate::host::netlink::{self, Builder};
use crate::host::rtnetlink::{self, AddressHeader, LinkHeader, octets, request};
use crate::host::{Error, Result, clock};
use rustix::net;
use rustix::net::netlink::SocketAddrNetlink;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::io;
use std::net::IpAddr;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// How often a dump is begun, if its list keeps changing.
const ATTEMPTS: usize = 8;

/// `struct rtmsg`
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RouteHeader {
    family: u8,
    dst_len: u8,
    src_len: u8,
    tos: u8,
    table: u8,
    protocol: u8,
    scope: u8,
    kind: u8,
    flags: u32,
}

fn ask<H: FromBytes, T>(
    request: Builder,
    parse: impl Fn(H, &[u8]) -> Option<T>,
) -> io::Result<(Vec<T>, bool)> {
    rtnetlink::Socket::open()?.ask(request, parse)
}

fn dump<H: FromBytes + IntoBytes + Immutable, T>(
    kind: u16,
    header: &H,
    parse: impl Fn(H, &[u8]) -> Option<T>,
) -> io::Result<Vec<T>> {
    let mut attempts = 0;
    loop {
        let (answers, is_whole) = ask(request(kind, libc::NLM_F_DUMP, header), &parse)?;
        attempts += 1;
        if is_whole || attempts == ATTEMPTS {
            return Ok(answers);
        }
    }
}

pub fn scan() -> Result<Scan> {
    let begun = clock::now();
    let failed = |cause| Error::system(&cause, format_args!("cannot list the interfaces"));
    let links = dump(libc::RTM_GETLINK, &LinkHeader::default(), parse_link).map_err(failed)?;
    let mut addresses =
        dump(libc::RTM_GETADDR, &AddressHeader::default(), parse_address).map_err(failed)?;
    addresses.sort_by_key(|&(_, address)| (address.is_ipv6(), super::is_link_local(address)));

    let mut interfaces: BTreeMap<_, _> = links.into_iter().map(|it| (it.index, it)).collect();
    for (index, address) in addresses {
        // An interface can have one address with several prefixes.
        if let Some(interface) = interfaces.get_mut(&index)
            && !interface.addresses.contains(&address)
        {
            interface.addresses.push(address);
        }
    }
    Ok(Scan { begun, interfaces: interfaces.into_values().collect() })
}

fn parse_link(LinkHeader { index, flags, .. }: LinkHeader, attributes: &[u8]) -> Option<Interface> {
    let name =
        CStr::from_bytes_until_nul(netlink::attribute(attributes, libc::IFLA_IFNAME)?).ok()?;
    Some(Interface {
        name: name.to_string_lossy().into(),
        index,
        mtu: netlink::value(attributes, libc::IFLA_MTU)?,
        running: flags & libc::IFF_UP != 0 && flags & libc::IFF_RUNNING != 0,
        loopback: flags & libc::IFF_LOOPBACK != 0,
        addresses: Vec::new(),
    })
}

/// A tentative address counts, as it does in Linux's GID table. One that another host has does not.
fn parse_address(header: AddressHeader, attributes: &[u8]) -> Option<(u32, IpAddr)> {
    // Where there are both, IFA_ADDRESS is the other end of a point-to-point link.
    let address = [libc::IFA_LOCAL, libc::IFA_ADDRESS].into_iter().find_map(|kind| match header
        .family
        .into()
    {
        libc::AF_INET => netlink::value::<[u8; 4]>(attributes, kind).map(IpAddr::from),
        libc::AF_INET6 => netlink::value::<[u8; 16]>(attributes, kind).map(IpAddr::from),
        _ => None,
    })?;
    let is_usable = u32::from(header.flags) & libc::IFA_F_DADFAILED == 0 && !address.is_multicast();
    is_usable.then_some((header.index, address))
}

/// The interface of the best IPv4 default route, or else of the best IPv6 one.
pub(super) fn default_route_interface() -> Option<u32> {
    let parse = |route: RouteHeader, attributes: &[u8]| {
        let is_default = route.dst_len == 0
            && (route.table, route.kind) == (libc::RT_TABLE_MAIN, libc::RTN_UNICAST);
        let metric: u32 = netlink::value(attributes, libc::RTA_PRIORITY).unwrap_or(0);
        is_default.then_some((metric, interface_of(attributes)?))
    };
    [libc::AF_INET, libc::AF_INET6].into_iter().find_map(|family| {
        let header = RouteHeader { family: family as u8, ..RouteHeader::default() };
        dump(libc::RTM_GETROUTE, &header, parse).ok()?.into_iter().min().map(|(_, index)| index)
    })
}

/// Asks how a packet would be routed.
fn route_request(dst: IpAddr, src: Option<IpAddr>, flags: u32) -> Builder {
    let (family, bits) = if dst.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
    let (family, src_len) = (family as u8, src.map_or(0, |_| bits));
    let header = RouteHeader { family, dst_len: bits, src_len, flags, ..RouteHeader::default() };
    let mut request = request(libc::RTM_GETROUTE, 0, &header);
    request.attribute(libc::RTA_DST, &octets(dst)[..]);
    if let Some(src) = src {
        request.attribute(libc::RTA_SRC, &octets(src)[..]);
    }
    request
}

/// The interface by which the kernel would send to `address`.
pub fn route_interface(address: IpAddr) -> Option<u32> {
    let parse = |_: RouteHeader, attributes: &[u8]| interface_of(attributes);
    ask(route_request(address, None, 0), parse).ok()?.0.pop()
}

/// An entry of a routing table.
pub struct TableRoute {
    pub table: u32,
    pub prefix_len: u8,
    pub leaves_host: bool,
    /// The kernel made it for the subnet of an address.
    pub is_subnet: bool,
    /// `None` if it has several next hops.
    pub interface: Option<u32>,
}

/// The entry that a packet would follow, among all or among those that lead through `interface`.
pub fn find_route(dst: IpAddr, src: Option<IpAddr>, interface: Option<u32>) -> Option<TableRoute> {
    let mut request = route_request(dst, src, libc::RTM_F_FIB_MATCH | libc::RTM_F_LOOKUP_TABLE);
    if let Some(interface) = interface {
        request.attribute(libc::RTA_OIF, &interface);
    }
    let parse = |route: RouteHeader, attributes: &[u8]| {
        Some(TableRoute {
            table: netlink::value(attributes, libc::RTA_TABLE)?,
            prefix_len: route.dst_len,
            leaves_host: route.kind == libc::RTN_UNICAST,
            is_subnet: route.protocol == libc::RTPROT_KERNEL,
            interface: netlink::value(attributes, libc::RTA_OIF),
        })
    };
    ask(request, parse).ok()?.0.pop()
}

/// False for tunnels such as WireGuard's, which have no link layer.
pub fn is_ethernet(index: u32) -> bool {
    let request = request(libc::RTM_GETLINK, 0, &LinkHeader { index, ..LinkHeader::default() });
    let answers = ask(request, |link: LinkHeader, _| Some(link.family_and_type[1]));
    answers.is_ok_and(|(kinds, _)| kinds == [libc::ARPHRD_ETHER])
}

/// Of a route with several next hops, the first one's.
fn interface_of(route: &[u8]) -> Option<u32> {
    netlink::value(route, libc::RTA_OIF).or_else(|| {
        let hops = netlink::attribute(route, libc::RTA_MULTIPATH)?;
        let ([_length_and_flags, index], _) = <[u32; 2]>::read_from_prefix(hops).ok()?;
        Some(index)
    })
}

/// Becomes readable when an interface or an address changes.
pub struct Changes(Fd);

impl Changes {
    pub fn subscribe() -> io::Result<Self> {
        let socket = rtnetlink::Socket::open()?.into_fd();
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        net::bind(socket.raw(), &SocketAddrNetlink::new(0, groups as u32))?;
        Ok(Self(socket))
    }

    pub fn fd(&self) -> &Fd {
        &self.0
    }

    pub fn clear(&self) {
        self.0.discard_queued();
    }
}
