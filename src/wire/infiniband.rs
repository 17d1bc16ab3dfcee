//! InfiniBand's addresses for packets that travel as RoCE v2: LIDs, link-local GIDs and the GRH.
//!
//! No subnet manager hands them out. Each is made from an IP address, and leads back to it.

use super::ip::{self, Envelope, IPV6_HEADER};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

/// `fe80::/64`, which is also InfiniBand's default subnet.
pub const SUBNET_PREFIX: u64 = 0xfe80 << 48;
/// What precedes an IPv4 address in its link-local GID, which so ends in the device's GUID.
const IPV4_PREFIX: u128 = (SUBNET_PREFIX as u128) << 64 | 0x0200_ffff << 32;

/// IBTA 4.1.3
pub const MULTICAST_LIDS: RangeInclusive<u16> = 0xc000..=0xfffe;
/// The LIDs from here on hold the low bits of an address. Those below are a cluster's.
const FIRST_RELATIVE_LID: u16 = 0x4000;
const RELATIVE_BITS: u128 = 0x7fff;

bitflags::bitflags! {
    /// How a packet would be addressed on the NIC that is imitated. With no flag it is RoCE v2.
    /// A datagram has this in the DETH's reserved byte, since its receiver is shown the GRH.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
    pub struct Addressing: u8 {
        /// A GRH and no UDP header: RoCE v1, or InfiniBand.
        const V1 = 1 << 0;
        /// The GIDs are the link-local ones of the IP addresses.
        const LINK_LOCAL = 1 << 1;
        /// LIDs alone.
        const NO_GRH = 1 << 2;
        const SERVICE_LEVEL = 0xf0;
    }
}

impl Addressing {
    pub const INFINIBAND: Self = Self::V1.union(Self::LINK_LOCAL);

    pub fn with_service_level(self, level: u8) -> Self {
        self | Self::from_bits_retain(level << 4)
    }

    pub fn service_level(self) -> u8 {
        self.bits() >> 4
    }

    pub fn gid_of(self, address: IpAddr) -> [u8; 16] {
        match address {
            _ if !self.contains(Self::LINK_LOCAL) => ip::gid_of(address),
            IpAddr::V4(v4) if v4.is_multicast() => {
                (0xff0e << 112 | v4.to_ipv6_mapped().to_bits()).to_be_bytes()
            }
            IpAddr::V6(v6) if v6.is_multicast() => v6.octets(),
            IpAddr::V4(v4) => (IPV4_PREFIX | u128::from(v4.to_bits())).to_be_bytes(),
            IpAddr::V6(v6) => with_prefix(SUBNET_PREFIX, v6.to_bits()).octets(),
        }
    }

    /// The 40 bytes that a UD receive starts with. `len` is as for [`Envelope::grh`].
    pub fn grh(self, envelope: &Envelope, dgid: [u8; 16], len: usize) -> [u8; IPV6_HEADER] {
        const NEXT_HEADER_BTH: u8 = 0x1b;
        let mut grh = envelope.ipv6_header(len, 0);
        grh[8..24].copy_from_slice(&self.gid_of(envelope.src));
        grh[24..].copy_from_slice(&dgid);
        if self.contains(Self::V1) {
            grh[4..6].copy_from_slice(&(len as u16).to_be_bytes());
            grh[6] = NEXT_HEADER_BTH;
        }
        grh
    }
}

fn with_prefix(prefix: u64, address: u128) -> Ipv6Addr {
    (u128::from(prefix) << 64 | u128::from(address as u64)).into()
}

/// The address that has this link-local GID. An IPv6 one is taken to share the /64 of `ours`.
pub fn address_of_link_local(gid: [u8; 16], ours: IpAddr) -> Option<IpAddr> {
    let bits = u128::from_be_bytes(gid);
    let address = match ours {
        IpAddr::V4(_) => Ipv4Addr::from_bits(bits as u32).into(),
        IpAddr::V6(ours) => with_prefix((ours.to_bits() >> 64) as u64, bits).into(),
    };
    (Addressing::LINK_LOCAL.gid_of(address) == gid).then_some(address)
}

/// A cluster has 10.NIC.0.HOST, and all its NICs are to be in one subnet. So those addresses have
/// LIDs that hold both numbers.
pub fn lid_of(address: IpAddr) -> u16 {
    let gid = ip::gid_of(address);
    let low = u16::from_be_bytes([gid[14], gid[15]]);
    match (address.is_ipv4(), &gid[12..]) {
        _ if address.is_multicast() => MULTICAST_LIDS.start() | low & 0x1fff,
        (true, &[10, nic @ 0..0x40, 0, host @ 1..=255]) => u16::from_be_bytes([nic, host]),
        _ => FIRST_RELATIVE_LID + (low & RELATIVE_BITS as u16),
    }
}

/// The address that has this unicast LID, among those that differ from `ours` in 15 bits at most.
pub fn address_of_lid(lid: u16, ours: IpAddr) -> Option<IpAddr> {
    let address = match lid.checked_sub(FIRST_RELATIVE_LID) {
        Some(low) => {
            let subnet = u128::from_be_bytes(ip::gid_of(ours)) & !RELATIVE_BITS;
            Ipv6Addr::from(subnet | u128::from(low)).to_canonical()
        }
        None => IpAddr::from([10, (lid >> 8) as u8, 0, lid as u8]),
    };
    (lid_of(address) == lid && address.is_ipv4() == ours.is_ipv4()).then_some(address)
}

/// The IPv4 group that carries a multicast GID. GIDs that differ only in their last three bytes
/// never share one.
pub fn ipv4_group_of(mgid: [u8; 16]) -> IpAddr {
    let number = crc32fast::hash(&mgid[..13]) ^ u128::from_be_bytes(mgid) as u32;
    Ipv4Addr::from_bits(239 << 24 | number & 0xff_ffff).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    #[test]
    fn a_lid_leads_back_to_its_address() {
        for (ours, theirs, lid) in [
            ("10.0.0.1", "10.0.0.2", 0x0002),
            ("10.0.0.1", "10.7.0.254", 0x07fe),
            ("10.5.0.7", "10.5.1.7", 0x4107),
            ("10.5.1.7", "10.5.0.7", 0x0507),
            ("127.9.0.1", "127.9.3.254", 0x43fe),
            ("192.168.200.1", "192.168.255.255", 0xbfff),
            ("2001:db8::1", "2001:db8::2", 0x4002),
        ] {
            assert_eq!(lid_of(address(theirs)), lid, "{theirs}");
            assert_eq!(address_of_lid(lid, address(ours)), Some(address(theirs)));
        }
    }

    #[test]
    fn lids_that_no_port_has_lead_nowhere() {
        for lid in [0, 0x100, 0xc000, 0xffff] {
            assert_eq!(address_of_lid(lid, address("10.0.0.1")), None, "{lid:#x}");
        }
        assert_eq!(address_of_lid(1, address("::1")), None);
    }

    #[test]
    fn a_link_local_gid_leads_back_to_its_address() {
        for (ours, theirs, gid) in [
            ("127.0.0.1", "192.0.2.1", "fe80::200:ffff:c000:201"),
            ("2001:db8::1", "2001:db8::5:6", "fe80::5:6"),
        ] {
            let gid = ip::gid_of(address(gid));
            assert_eq!(Addressing::LINK_LOCAL.gid_of(address(theirs)), gid);
            assert_eq!(address_of_link_local(gid, address(ours)), Some(address(theirs)));
        }
        let mapped = ip::gid_of(address("10.0.0.2"));
        assert_eq!(address_of_link_local(mapped, address("10.0.0.1")), None);
    }
}
