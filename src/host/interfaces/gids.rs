//! Which index of the GID table holds which address.

use super::{is_link_local, is_scoped};
use crate::host::profile::{GidTable, Profile};
use crate::wire::infiniband::Addressing;
use crate::wire::ip::Protocol;
use std::net::IpAddr;

/// Each address costs a few sockets, and up to four entries.
pub const MAX_ADDRESSES: usize = 16;
/// Where ConnectX keeps its IPv4 address, so scripts name it.
const USUAL_INDEX: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    pub address: IpAddr,
    /// What RU sends from it. RC, UC and UD send RoCE from any entry.
    pub protocol: Protocol,
    pub addressing: Addressing,
}

impl GidEntry {
    fn new(address: IpAddr, protocol: Protocol) -> Self {
        Self { address, protocol, addressing: Addressing::empty() }
    }

    pub fn gid(&self) -> [u8; 16] {
        self.addressing.gid_of(self.address)
    }

    /// Whether its type is that of InfiniBand and RoCE v1.
    pub fn is_v1(&self) -> bool {
        self.addressing.contains(Addressing::V1)
    }
}

/// The addresses that a device has, and those that it has lost and not replaced. No entry ever
/// moves.
#[derive(Debug)]
pub(super) struct GidLayout {
    pub addresses: Vec<IpAddr>,
    /// From [`Self::first_index`] on.
    pub entries: Vec<GidEntry>,
    max_addresses: usize,
    /// What each address gets. With none, the layout is Ferrule's own.
    table: Option<GidTable>,
    has_native: bool,
}

impl GidLayout {
    /// The first address is the primary one.
    pub fn new(addresses: &[IpAddr], has_native: bool, profile: &Profile) -> Self {
        let (primary, mut table) = (addresses[0], profile.gids.clone());
        let own = |(protocol, addressing)| GidEntry {
            address: primary,
            protocol,
            addressing: Addressing::LINK_LOCAL | addressing,
        };
        let (entries, max_addresses) = match &mut table {
            // Programs default to index 0 and Soft-RoCE scripts say 1, so both are the primary.
            None => (vec![GidEntry::new(primary, Protocol::Roce)], MAX_ADDRESSES),
            // A port has one LID, and so one address.
            Some(table) if profile.is_infiniband => {
                table.types.clear();
                (vec![own((Protocol::Roce, Addressing::V1))], 1)
            }
            Some(table) => {
                let types = table.types.iter().copied().filter(|_| table.has_link_local);
                let entries: Vec<_> = types.map(own).collect();
                let room = (table.room() - entries.len()) / table.types.len();
                (entries, room.min(MAX_ADDRESSES))
            }
        };
        let mut layout = Self { addresses: Vec::new(), entries, max_addresses, table, has_native };
        layout.add(addresses);
        layout
    }

    pub fn first_index(&self) -> usize {
        self.table.as_ref().map_or(0, |table| table.first_index)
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
        // A NIC has one link-local GID, and that is the port's own.
        let has_own = self.table.as_ref().is_some_and(|table| table.has_link_local);
        let is_left_out = |it: IpAddr| has_own && is_scoped(it) && it != self.entries[0].address;
        let new = addresses.iter().filter(|&&it| !self.addresses.contains(&it) && !is_left_out(it));
        let new: Vec<_> = new.take(self.max_addresses - self.addresses.len()).copied().collect();
        self.addresses.extend(&new);
        let Some(table) = &self.table else { return self.add_in_own_layout(&new) };
        for address in new {
            let entry = |&(protocol, addressing): &_| GidEntry { address, protocol, addressing };
            self.entries.extend(table.types.iter().map(entry));
        }
    }

    fn add_in_own_layout(&mut self, new: &[IpAddr]) {
        for protocol in Protocol::ALL {
            if self.has_native || protocol != Protocol::UetIp {
                self.entries.extend(new.iter().map(|&address| GidEntry::new(address, protocol)));
            }
        }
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
        list.map(|(number, protocol)| GidEntry::new(address(number), protocol))
    }

    fn own_layout(addresses: &[IpAddr], has_native: bool) -> GidLayout {
        GidLayout::new(addresses, has_native, &Profile::default())
    }

    #[test]
    fn one_address_fills_index_3() {
        let table = |has_native| own_layout(&[address(1)], has_native).entries;
        assert_eq!(table(false), entries([(1, Roce), (1, Roce), (1, UetUdp), (1, Roce)]));
        assert_eq!(table(true), entries([(1, Roce), (1, Roce), (1, UetUdp), (1, UetIp)]));
    }

    #[test]
    fn a_later_address_moves_no_entry_and_the_primary_stays_last() {
        let mut layout = own_layout(&[1, 2].map(address), false);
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
            let mut layout = own_layout(&all[..at_first], true);
            (at_first..=all.len()).for_each(|count| layout.add(&all[..count]));
            assert_eq!(layout.addresses, all[..MAX_ADDRESSES]);
            assert!(layout.entries.len() <= GidTable::DEFAULT_LEN);
        }
    }

    #[test]
    fn the_ports_own_gid_takes_the_place_of_a_link_local_address() {
        let (profile, scoped) = (Profile::load("connectx-6").unwrap(), "fe80::1".parse().unwrap());
        let taken = |addresses: &[IpAddr]| GidLayout::new(addresses, true, &profile).addresses;
        assert_eq!(taken(&[address(1), scoped]), [address(1)]);
        assert_eq!(taken(&[scoped]), [scoped]);
    }

    #[test]
    fn a_profile_takes_the_addresses_that_fit_its_table() {
        let all: Vec<_> = (1..=20).map(address).collect();
        let mut profile = Profile::load("connectx-6-container").unwrap();
        profile.gids.as_mut().unwrap().len = 12;
        let layout = GidLayout::new(&all, true, &profile);
        assert_eq!((layout.addresses.len(), layout.first_index() + layout.entries.len()), (2, 10));

        let layout = GidLayout::new(&all, true, &Profile::load("infiniband").unwrap());
        assert_eq!((layout.addresses.len(), layout.entries.len()), (1, 1));
    }
}
