//! A device's identity, and following its interface as that changes.

use super::gids::{GidEntry, GidLayout};
use super::{Interface, Scan, is_scoped, scan};
use crate::host::clock::Time;
use crate::host::fork::DescriptorChange;
use crate::host::profile::{PciPath, Profile};
use crate::host::settings;
use crate::host::sync::Mutex;
use crate::wire::roce::Pkey;
use crate::wire::{infiniband, ip};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// One Ferrule device. Its copies share what they learn of the interface.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// `ferrule0`, `ferrule1`, ... or as the profile says.
    pub name: String,
    pub profile: Arc<Profile>,
    number: usize,
    /// As it was when the devices were listed, with the addresses that the device took.
    pub interface: Interface,
    /// Whether RU can send without UDP, which needs raw sockets.
    pub has_native_uet: bool,
    /// The port's table, which is never empty.
    pub pkeys: Arc<[Pkey]>,
    /// `--netdev` has named its address, so it takes no other.
    pub(super) is_narrowed: bool,
    /// Its primary address does not tell it from other devices.
    pub(super) shares_primary: bool,
    index: LiveIndex,
    mtu: Arc<AtomicU32>,
    seen: Arc<Mutex<Seen>>,
}

/// The interface's index when it was last seen. Reconnecting a container changes it.
#[derive(Clone, Debug, Default)]
pub struct LiveIndex(Arc<AtomicU32>);

impl LiveIndex {
    pub fn get(&self) -> u32 {
        self.0.load(Relaxed)
    }
}

#[derive(Debug)]
struct Seen {
    /// When the scan that says so began. Several threads scan, and one may overtake another.
    at: Time,
    interface: Interface,
    /// Those of its addresses that another interface has too.
    shared: Vec<IpAddr>,
    layout: GidLayout,
    table_len: usize,
}

/// A device at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    /// With the addresses that are in the table.
    pub interface: Interface,
    /// The whole table, by index.
    pub gids: Vec<Option<GidEntry>>,
}

impl DeviceInfo {
    /// `interface` has at least one address.
    pub fn new(number: usize, interface: Interface, has_native_uet: bool) -> Self {
        Self::like(Arc::default(), number, interface, has_native_uet)
    }

    pub fn like(
        profile: Arc<Profile>,
        number: usize,
        mut interface: Interface,
        has_native_uet: bool,
    ) -> Self {
        let layout = GidLayout::new(&interface.addresses, has_native_uet, &profile);
        interface.addresses.clone_from(&layout.addresses);
        let table_len = profile.gid_table_len();
        Self {
            name: profile.device_name(number),
            profile,
            number,
            has_native_uet,
            pkeys: [Pkey::DEFAULT].into(),
            is_narrowed: false,
            shares_primary: false,
            index: LiveIndex(Arc::new(interface.index.into())),
            mtu: Arc::new(interface.mtu.into()),
            seen: Arc::new(Mutex::new(Seen {
                at: Time(0),
                interface: interface.clone(),
                shared: Vec::new(),
                layout,
                table_len,
            })),
            interface,
        }
    }

    pub fn primary(&self) -> IpAddr {
        self.interface.addresses[0]
    }

    /// Whether another process's device with this primary address is this device, or a part of it.
    pub fn covers(&self, address: IpAddr) -> bool {
        if self.is_narrowed { address == self.primary() } else { self.interface.has(address) }
    }

    pub fn index(&self) -> &LiveIndex {
        &self.index
    }

    /// A locally administered EUI-64 made from the primary address, and from the interface's index
    /// where that is not enough. Librdmacm tells devices apart by it.
    pub fn guid(&self) -> u64 {
        let gid = u128::from_be_bytes(ip::gid_of(self.primary()));
        let index = if self.shares_primary { self.interface.index } else { 0 };
        let folded = gid as u64 ^ ((gid >> 64) as u64).rotate_left(24) ^ u64::from(index) << 32;
        0x02 << 56 | (folded ^ folded >> 56) & (u64::MAX >> 8)
    }

    /// 0 on Ethernet.
    pub fn lid(&self) -> u16 {
        let address = || self.with_seen(|seen| seen.layout.addresses[0]);
        if self.profile.is_infiniband { infiniband::lid_of(address()) } else { 0 }
    }

    /// `None` for a virtual device.
    pub fn pci_path(&self) -> Option<PciPath> {
        self.profile.pci.path(self.number)
    }

    /// -1 for none.
    pub fn numa_node(&self) -> i32 {
        self.profile.pci.numa_node(self.number)
    }

    /// When the interface was last seen.
    pub fn interface_mtu(&self) -> u32 {
        self.mtu.load(Relaxed)
    }

    /// The largest InfiniBand MTU, in bytes, whose packets fit the interface.
    pub fn active_mtu(&self) -> u32 {
        // As in Linux's `iboe_get_mtu`: GRH, UDP, BTH, XRCETH, AtomicETH and ICRC.
        const HEADERS: u32 = 40 + 8 + 12 + 4 + 28 + 4;
        let room = self.interface_mtu().saturating_sub(HEADERS).clamp(256, 4096);
        (1 << room.ilog2()).min(settings::get().limits.max_mtu)
    }

    /// Asks the kernel.
    pub fn now(&self) -> Snapshot {
        scan().map_or_else(|_| self.last_seen(), |all| self.follow(&all))
    }

    pub fn last_seen(&self) -> Snapshot {
        self.with_seen(|seen| seen.snapshot())
    }

    /// Those of [`Self::last_seen`].
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.with_seen(|seen| seen.addresses())
    }

    /// The first index that has the address, or had it. As in Linux, RoCE v2 is preferred.
    pub fn gid_index(&self, address: IpAddr) -> Option<usize> {
        self.with_seen(|Seen { layout, .. }| {
            let entries = layout.entries.iter().zip(layout.first_index()..);
            let matching = entries.filter(|(entry, _)| entry.address == address);
            matching.min_by_key(|(entry, _)| entry.addressing).map(|(_, index)| index)
        })
    }

    /// Whether the address names the device only together with its interface, as a link-local one
    /// does, and one that another interface has too.
    pub fn needs_scope(&self, address: IpAddr) -> bool {
        is_scoped(address) || self.with_seen(|seen| seen.shared.contains(&address))
    }

    /// Finds its interface among `all`: by index, since it may have been renamed, or else by name,
    /// since reconnecting a container replaces it.
    pub fn follow(&self, all: &Scan) -> Snapshot {
        self.with_seen(|seen| {
            if all.begun < seen.at {
                return seen.snapshot();
            }
            seen.at = all.begun;
            let before = &mut seen.interface;
            let same = all.iter().find(|it| it.index == before.index);
            match same.or_else(|| all.iter().find(|it| it.name == before.name)) {
                Some(now) => *before = now.clone(),
                None => (before.running, before.addresses) = (false, Vec::new()),
            }
            if !self.is_narrowed {
                seen.layout.add(&seen.interface.addresses);
            }
            let others = all.iter().filter(|it| it.index != seen.interface.index);
            let is_shared = |address: &IpAddr| others.clone().any(|it| it.has(*address));
            seen.shared = seen.addresses().into_iter().filter(is_shared).collect();
            self.index.0.store(seen.interface.index, Relaxed);
            self.mtu.store(seen.interface.mtu, Relaxed);
            seen.snapshot()
        })
    }

    /// A forked child goes on using the devices, so it must not find the lock held.
    fn with_seen<T>(&self, action: impl FnOnce(&mut Seen) -> T) -> T {
        let _guard = DescriptorChange::begin();
        action(&mut self.seen.lock())
    }
}

impl Seen {
    fn addresses(&self) -> Vec<IpAddr> {
        self.layout.addresses.iter().copied().filter(|&it| self.interface.has(it)).collect()
    }

    fn snapshot(&self) -> Snapshot {
        let is_there = |entry: &GidEntry| self.interface.has(entry.address);
        let entry = |index: usize| {
            let offset = index.checked_sub(self.layout.first_index())?;
            self.layout.entries.get(offset).copied().filter(is_there)
        };
        let interface = Interface { addresses: self.addresses(), ..self.interface.clone() };
        Snapshot { interface, gids: (0..self.table_len).map(entry).collect() }
    }
}

impl Snapshot {
    /// Without the other addresses and their entries.
    pub fn only(mut self, keeps: impl Fn(IpAddr) -> bool) -> Self {
        self.interface.addresses.retain(|&address| keeps(address));
        for entry in &mut self.gids {
            entry.take_if(|entry| !keeps(entry.address));
        }
        self
    }

    /// The entries that are not empty, with their indices.
    pub fn filled(&self) -> impl Iterator<Item = (u8, GidEntry)> {
        self.gids.iter().zip(0..=u8::MAX).filter_map(|(entry, index)| Some((index, (*entry)?)))
    }
}
