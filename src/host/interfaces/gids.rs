//! Which index of the GID table holds which address.

use super::is_link_local;
use crate::wire::ip::Protocol;
use std::net::IpAddr;

pub const GID_TABLE_LEN: usize = 64;
/// Each address costs a few sockets, and up to four entries.
pub const MAX_ADDRESSES: usize = 16;
/// Where ConnectX keeps its IPv4 address, so scripts name it.
const USUAL_INDEX: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    pub address: IpAddr,
    /// What RU sends from it. RC, UC and UD send RoCE from any entry.
    pub protocol: Protocol,
}

/// The addresses that a device has, and those that it has lost and not replaced. No entry ever
/// moves.
#[derive(Debug)]
pub(super) struct GidLayout {
    pub addresses: Vec<IpAddr>,
    pub entries: Vec<GidEntry>,
    has_native: bool,
}

impl GidLayout {
    /// The first address is the primary one.
    pub fn new(addresses: &[IpAddr], has_native: bool) -> Self {
        // Programs default to index 0 and Soft-RoCE scripts say 1, so both are the primary.
        let entries = vec![GidEntry { address: addresses[0], protocol: Protocol::Roce }];
        let mut layout = Self { addresses: Vec::new(), entries, has_native };
        layout.add(addresses);
        layout
    }

    /// Takes in those of the interface's addresses that are new, as far as there is room.
    pub fn add(&mut self, addresses: &[IpAddr]) {
        let kind = |address: IpAddr| (address.is_ipv4(), is_link_local(address));
        // As in Linux, an interface that is renumbered has its new address at the old index.
        for &address in addresses {
            let is_lost =
                |old: &&mut IpAddr| !addresses.contains(old) && kind(**old) == kind(address);
            if !self.addresses.contains(&address)
                && let Some(place) = self.addresses.iter_mut().find(is_lost)
            {
                let old = std::mem::replace(place, address);
                let entries = self.entries.iter_mut().filter(|entry| entry.address == old);
                entries.for_each(|entry| entry.address = address);
            }
        }
        let new = addresses.iter().filter(|address| !self.addresses.contains(address));
        let new: Vec<_> = new.take(MAX_ADDRESSES - self.addresses.len()).copied().collect();
        for protocol in Protocol::ALL {
            if self.has_native || protocol != Protocol::UetIp {
                self.entries.extend(new.iter().map(|&address| GidEntry { address, protocol }));
            }
        }
        self.addresses.extend(new);
        // Some programs take the last entry, which on a NIC is its IPv4 address.
        let primary = self.entries[0];
        while self.entries.len() <= USUAL_INDEX
            || self.entries.last().is_some_and(|last| last.address != primary.address)
        {
            self.entries.push(primary);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Protocol::{Roce, UetIp, UetUdp};

    fn address(number: u8) -> IpAddr {
        [10, 0, 0, number].into()
    }

    fn entries<const N: usize>(list: [(u8, Protocol); N]) -> [GidEntry; N] {
        list.map(|(number, protocol)| GidEntry { address: address(number), protocol })
    }

    #[test]
    fn one_address_fills_index_3() {
        let table = |has_native| GidLayout::new(&[address(1)], has_native).entries;
        assert_eq!(table(false), entries([(1, Roce), (1, Roce), (1, UetUdp), (1, Roce)]));
        assert_eq!(table(true), entries([(1, Roce), (1, Roce), (1, UetUdp), (1, UetIp)]));
    }

    #[test]
    fn a_later_address_moves_no_entry_and_the_primary_stays_last() {
        let mut layout = GidLayout::new(&[1, 2].map(address), false);
        let first = entries([(1, Roce), (1, Roce), (2, Roce), (1, UetUdp), (2, UetUdp), (1, Roce)]);
        assert_eq!(layout.entries, first);
        layout.add(&[1, 3, 2].map(address));
        assert_eq!(layout.entries[..6], first);
        assert_eq!(layout.entries[6..], entries([(3, Roce), (3, UetUdp), (1, Roce)]));
    }

    #[test]
    fn the_table_holds_the_most_addresses_however_they_come() {
        let all: Vec<_> = (1..=20).map(address).collect();
        for at_first in 1..=all.len() {
            let mut layout = GidLayout::new(&all[..at_first], true);
            (at_first..=all.len()).for_each(|count| layout.add(&all[..count]));
            assert_eq!(layout.addresses, all[..MAX_ADDRESSES]);
            assert!(layout.entries.len() <= GID_TABLE_LEN);
        }
    }
}
