//! The network of an isolated cluster: a bridge for each NIC in the supervisor's namespace, and a
//! veth pair from there into each host. No route leads anywhere else.

use super::layout::{self, Layout};
use ferrule::host::netlink::Builder;
use ferrule::host::rtnetlink::{self, AddressHeader, LinkHeader, Socket, octets};
use ferrule::host::tuning::{SETUP_RETRY, SETUP_TIMEOUT};
use ferrule::host::{clock, fd};
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use zerocopy::{Immutable, IntoBytes};

const VETH_INFO_PEER: u16 = 1;
const IFLA_BR_MCAST_SNOOPING: u16 = 23;
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;

/// Room for the largest path MTU.
const MTU: u32 = 9000;
const LOOPBACK_INDEX: u32 = 1;

/// `struct ndmsg`
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct NeighbourHeader {
    family: u8,
    padding: [u8; 3],
    index: u32,
    state: u16,
    flags_and_type: [u8; 2],
}

/// Of a host's interface and of its bridge. Some kernels put tunnels into each new namespace.
fn nic_index(nic: u8) -> u32 {
    100 + u32::from(nic)
}

/// The kernel takes up to a second to notice the carrier of a pair whose ends have the same index.
fn port_index(rank: u8, nic: u8) -> u32 {
    1000 + u32::from(rank) * u32::from(layout::MAX_NICS) + u32::from(nic)
}

fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}

fn link(index: u32) -> LinkHeader {
    LinkHeader { index, ..LinkHeader::default() }
}

/// The interfaces of one network namespace.
pub struct Interfaces(Socket);

impl Interfaces {
    pub fn of_this_namespace() -> io::Result<Self> {
        Socket::open().map(Self)
    }

    fn change(
        &self,
        kind: u16,
        header: &(impl IntoBytes + Immutable),
        fill: impl FnOnce(&mut Builder) -> &mut Builder,
    ) -> io::Result<()> {
        let flags = libc::NLM_F_ACK | libc::NLM_F_CREATE | libc::NLM_F_REPLACE;
        let mut request = rtnetlink::request(kind, flags, header);
        fill(&mut request);
        self.0.ask(request, |(), _| Some(())).map(drop)
    }

    pub fn add_bridge(&self, nic: u8) -> io::Result<()> {
        self.change(libc::RTM_NEWLINK, &link(nic_index(nic)), |bridge| {
            bridge.nested(libc::IFLA_LINKINFO, |info| {
                // Nobody would renew the groups that it has overheard.
                info.string(libc::IFLA_INFO_KIND, "bridge")
                    .nested(libc::IFLA_INFO_DATA, |it| it.attribute(IFLA_BR_MCAST_SNOOPING, &0u8))
            })
        })?;
        self.bring_up(nic_index(nic)).map(drop)
    }

    /// Its other end is in the namespace that this process is in now.
    fn add_port(&self, rank: u8, nic: u8) -> io::Result<()> {
        self.change(libc::RTM_NEWLINK, &link(port_index(rank, nic)), |port| {
            port.attribute(libc::IFLA_MASTER, &nic_index(nic)).attribute(libc::IFLA_MTU, &MTU);
            port.nested(libc::IFLA_LINKINFO, |info| {
                info.string(libc::IFLA_INFO_KIND, "veth").nested(libc::IFLA_INFO_DATA, |data| {
                    data.nested(VETH_INFO_PEER, |peer| {
                        peer.push(&link(nic_index(nic)))
                            .string(libc::IFLA_IFNAME, &layout::interface_name(nic))
                            .attribute(libc::IFLA_ADDRESS, &layout::mac(rank, nic))
                            .attribute(libc::IFLA_MTU, &MTU)
                            .attribute(libc::IFLA_NET_NS_PID, &std::process::id())
                    })
                })
            })
        })?;
        self.bring_up(port_index(rank, nic)).map(drop)
    }

    /// Without the kernel's own IPv6 address, which is unusable for its first second. Returns
    /// whether the interface has IPv6 at all.
    fn bring_up(&self, index: u32) -> io::Result<bool> {
        let ipv6 = self.change(libc::RTM_SETLINK, &link(index), |request| {
            request.nested(libc::IFLA_AF_SPEC, |families| {
                families.nested(libc::AF_INET6 as u16, |ipv6| {
                    ipv6.attribute(IFLA_INET6_ADDR_GEN_MODE, &IN6_ADDR_GEN_MODE_NONE)
                })
            })
        });
        let up = LinkHeader { flags: libc::IFF_UP, change: libc::IFF_UP, ..link(index) };
        self.change(libc::RTM_SETLINK, &up, |request| request).map(|()| ipv6.is_ok())
    }

    fn wait_until_running(&self, index: u32) -> io::Result<()> {
        let deadline = clock::now() + SETUP_TIMEOUT;
        while clock::now() < deadline {
            let request = rtnetlink::request(libc::RTM_GETLINK, 0, &link(index));
            let (flags, _) = self.0.ask(request, |link: LinkHeader, _| Some(link.flags))?;
            if flags.iter().any(|flags| flags & libc::IFF_RUNNING != 0) {
                return Ok(());
            }
            fd::sleep(SETUP_RETRY);
        }
        Err(ErrorKind::TimedOut.into())
    }

    fn add_address(&self, index: u32, address: IpAddr) -> io::Result<()> {
        let header = AddressHeader {
            family: family(address),
            prefix_len: if address.is_ipv4() { 24 } else { 64 },
            flags: if address.is_ipv4() { 0 } else { libc::IFA_F_NODAD as u8 },
            index,
            ..AddressHeader::default()
        };
        self.change(libc::RTM_NEWADDR, &header, |it| {
            it.attribute(libc::IFA_LOCAL, &octets(address)[..])
        })
    }

    fn set_neighbour(&self, index: u32, address: IpAddr, mac: [u8; 6]) -> io::Result<()> {
        let (family, state) = (family(address), libc::NUD_PERMANENT);
        let header = NeighbourHeader { family, index, state, ..NeighbourHeader::default() };
        self.change(libc::RTM_NEWNEIGH, &header, |it| {
            it.attribute(libc::NDA_DST, &octets(address)[..]).attribute(libc::NDA_LLADDR, &mac)
        })
    }
}

/// One host's part of the network.
pub struct HostNetwork {
    interfaces: Interfaces,
    layout: Layout,
    rank: u8,
    has_ipv6: bool,
}

impl HostNetwork {
    /// Connects the namespace that this process is in now to the `bridges`.
    pub fn connect(bridges: &Interfaces, layout: Layout, rank: u8) -> io::Result<Self> {
        let interfaces = Interfaces::of_this_namespace()?;
        let has_ipv6 = interfaces.bring_up(LOOPBACK_INDEX)?;
        let host = Self { interfaces, layout, rank, has_ipv6 };
        for nic in 0..layout.nics {
            bridges.add_port(rank, nic)?;
            host.interfaces.bring_up(nic_index(nic))?;
            for address in host.addresses(rank, nic) {
                host.interfaces.add_address(nic_index(nic), address)?;
            }
        }
        for nic in 0..layout.nics {
            bridges.wait_until_running(port_index(rank, nic))?;
            host.interfaces.wait_until_running(nic_index(nic))?;
        }
        host.cut_off(&[]).map(|()| host)
    }

    fn addresses(&self, rank: u8, nic: u8) -> impl Iterator<Item = IpAddr> {
        self.layout.addresses(rank, nic).filter(|address| address.is_ipv4() || self.has_ipv6)
    }

    /// Lets packets reach every host but these, whose frames go to our own MAC address and so end
    /// at the bridge. ARP would not do even for the others: all namespaces share a table, which has
    /// room for 1,024 entries that are not permanent.
    pub fn cut_off(&self, ranks: &[u8]) -> io::Result<()> {
        for other in (0..self.layout.size).filter(|&other| other != self.rank) {
            let receiver = if ranks.contains(&other) { self.rank } else { other };
            for nic in 0..self.layout.nics {
                let mac = layout::mac(receiver, nic);
                for address in self.addresses(other, nic) {
                    self.interfaces.set_neighbour(nic_index(nic), address, mac)?;
                }
            }
        }
        Ok(())
    }
}
