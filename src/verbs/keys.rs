//! A protection domain's keys, and the checks that stand before every access to memory.

use super::access_error::AccessError;
use super::adapter::{Adapter, KeyLease};
use super::job::Job;
use super::last_key::Known;
use super::mw::MwKind;
use super::types::{Access, Sge};
use crate::host::{self, ensure};
use crate::memory::{Dest, Guard, Incoming, Loan, ReadShortcut, Region, Source, WriteShortcut};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::Arc;

/// Marks a 64-bit key of ours, whose low half is the 32-bit key. It lies in the vendor bits of a
/// UET memory key, which caller-chosen keys leave clear.
pub(super) const WIDE: u64 = 1 << 48;

/// The 32-bit form of a key, if it has one.
#[inline]
pub(super) fn narrow(key: u64) -> Option<u32> {
    u32::try_from(key & !WIDE).ok()
}

/// What a key opens.
#[derive(Clone, Debug)]
pub(super) struct MrEntry {
    pub memory: Region,
    /// The address by which requests name the first byte.
    pub iova: u64,
    pub access: Access,
    /// The only QP through which peers may reach it.
    pub qp: Option<u32>,
    /// The only job that may reach it.
    pub job: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    Region,
    /// Reads as zeros and discards what is written.
    Null,
    Window(MwKind),
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub key: u32,
    pub holder: Holder,
    /// Absent for the null region and for a window that is not bound.
    pub mr_entry: Option<MrEntry>,
    /// The key of the region that this one is bound to or derived from.
    pub parent: Option<u32>,
    /// How many entries have this one as their parent.
    pub children: u32,
}

impl Entry {
    /// Ends the loans and shortcuts that were made under it.
    pub fn recall(&self) {
        self.mr_entry.as_ref().inspect(|mr_entry| mr_entry.memory.recall());
    }
}

/// The QP on which a peer's request arrived, and on RU the job that it carries.
#[derive(Clone, Copy, Debug)]
pub(super) struct Accessor {
    pub qp: u32,
    pub job: Option<u32>,
}

#[derive(Debug, Default)]
pub struct Keys {
    /// By the upper 24 bits of the key; binding a window changes the rest.
    entries: FxHashMap<u32, Entry>,
    /// Caller-chosen remote keys, each with the key of its region.
    pub(super) chosen: FxHashMap<u64, u32>,
    /// The job of each job key.
    pub(super) jobs: FxHashMap<u32, Arc<Job>>,
}

impl Keys {
    /// Enters `entry` under a new key, in place of the one that it has.
    pub(super) fn add(&mut self, adapter: &Arc<Adapter>, entry: Entry) -> KeyLease {
        let is_free = |lease: &KeyLease| match entry.holder {
            _ if self.chosen.is_empty() => true,
            Holder::Window(_) => {
                !(lease.key & !0xff..=lease.key | 0xff).any(|key| self.is_chosen(key))
            }
            _ => !self.is_chosen(lease.key),
        };
        let lease =
            std::iter::repeat_with(|| adapter.new_key()).find(is_free).expect("it is endless");
        self.insert(Entry { key: lease.key, ..entry });
        lease
    }

    /// Whether a caller has chosen either form of a device's key.
    pub(super) fn is_chosen(&self, key: u32) -> bool {
        [0, WIDE].into_iter().any(|form| self.chosen.contains_key(&(form | u64::from(key))))
    }

    pub(super) fn insert(&mut self, entry: Entry) {
        if let Some(parent) = entry.parent.and_then(|key| self.by_index(key)) {
            parent.children += 1;
        }
        self.entries.insert(entry.key >> 8, entry).inspect(Entry::recall);
    }

    pub(super) fn remove(&mut self, key: u32) -> Option<Entry> {
        let entry = self.entries.remove(&(key >> 8)).inspect(Entry::recall)?;
        if let Some(parent) = entry.parent.and_then(|key| self.by_index(key)) {
            parent.children -= 1;
        }
        Some(entry)
    }

    /// Returns whether the region was attached to `qp`.
    pub(super) fn detach(&mut self, key: u32, qp: u32) -> bool {
        let mr_entry = self.by_index(key).and_then(|entry| entry.mr_entry.as_mut());
        mr_entry.and_then(|mr_entry| mr_entry.qp.take_if(|attached| *attached == qp)).is_some()
    }

    /// Makes `chosen` another remote key of the region whose own key is `key`.
    pub(super) fn choose(&mut self, chosen: u64, key: u32) -> host::Result<()> {
        // Binding can give a window any low byte.
        let entry = narrow(chosen).and_then(|key| self.entries.get(&(key >> 8)));
        let is_window = entry.is_some_and(|entry| matches!(entry.holder, Holder::Window(_)));
        let is_free =
            !self.chosen.contains_key(&chosen) && self.find(chosen).is_none() && !is_window;
        ensure!(is_free, EEXIST, "rkey {chosen:#x} is in use in this PD");
        self.chosen.insert(chosen, key);
        Ok(())
    }

    /// The entry of a key's object, whatever the key's low byte.
    pub(super) fn by_index(&mut self, key: u32) -> Option<&mut Entry> {
        self.entries.get_mut(&(key >> 8))
    }

    #[inline(always)]
    pub(super) fn find(&self, key: u64) -> Option<&Entry> {
        let key = narrow(key)?;
        self.entries.get(&(key >> 8)).filter(|entry| entry.key == key)
    }

    #[inline(always)]
    fn find_remote(&self, key: u64) -> Option<&Entry> {
        self.find(self.chosen.get(&key).map_or(key, |&own| own.into()))
    }

    /// Checks a peer's access to a whole range; returns the memory and the range's offset in it.
    #[inline(always)]
    fn remote(
        &self,
        key: u64,
        (address, len): (u64, u64),
        needed: Access,
        by: Accessor,
    ) -> Result<(&Region, u64), AccessError> {
        let Some(Entry { mr_entry: Some(mr_entry), .. }) = self.find_remote(key) else {
            return Err(AccessError::UnknownKey { key });
        };
        if let Some(allowed) = mr_entry.qp.filter(|&qp| qp != by.qp) {
            return Err(AccessError::Qp { key, allowed });
        }
        if let Some(allowed) = mr_entry.job.filter(|&job| Some(job) != by.job) {
            return Err(AccessError::Job { key, allowed });
        }
        Ok((&mr_entry.memory, mr_entry.admit(key, mr_entry.iova, address, len, needed)?))
    }

    /// Shows `read` a part of what a peer wants to read or flush. See [`Region::read_part`].
    #[inline(always)]
    pub(super) fn read_remote<T>(
        &self,
        key: u64,
        (range, part): ((u64, u64), Range<usize>),
        needed: Access,
        by: Accessor,
        read: impl FnOnce(Source<'_>) -> T,
    ) -> Result<T, AccessError> {
        let (memory, offset) = self.remote(key, range, needed, by)?;
        memory
            .read_part((offset, range.1), part, read)
            .map_err(|why| AccessError::of(key, memory, why))
    }

    /// Shows `write` a part of what a peer wants to change.
    #[inline(always)]
    pub(super) fn write_remote<T>(
        &self,
        key: u64,
        (range, part): ((u64, u64), Range<usize>),
        needed: Access,
        by: Accessor,
        write: impl FnOnce(Dest<'_>) -> T,
    ) -> Result<T, AccessError> {
        let (memory, offset) = self.remote(key, range, needed, by)?;
        memory
            .write_part((offset, range.1), part, write)
            .map_err(|why| AccessError::of(key, memory, why))
    }

    /// Lends the bytes that a peer wants to read. See [`Region::lend`].
    pub(super) fn lend_remote(
        &self,
        key: u64,
        range: (u64, u64),
        by: Accessor,
        guard: &Guard,
    ) -> Option<Loan> {
        let (memory, offset) = self.remote(key, range, Access::REMOTE_READ, by).ok()?;
        memory.lend(offset, range.1, guard)
    }

    /// The first address of the region behind a key that a peer may use, and how many bytes it pins.
    pub(super) fn remote_extent(&self, key: u64) -> Option<(u64, u64)> {
        let MrEntry { iova, memory, .. } = self.find_remote(key)?.mr_entry.as_ref()?;
        Some((*iova, if memory.is_on_demand() { 0 } else { memory.len() }))
    }

    /// Checks a whole local entry. `None` stands for the null region.
    #[inline(always)]
    pub(super) fn local(
        &self,
        sge: &Sge,
        needed: Access,
    ) -> Result<Option<(&Region, u64)>, AccessError> {
        let Sge { address, len, key } = *sge;
        let mr_entry = match self.find(key) {
            Some(Entry { holder: Holder::Region, mr_entry: Some(mr_entry), .. }) => mr_entry,
            Some(Entry { holder: Holder::Null, .. }) => return Ok(None),
            _ => return Err(AccessError::UnknownKey { key }),
        };
        let start = if mr_entry.access.contains(Access::ZERO_BASED) {
            mr_entry.local_start(key, address)?
        } else {
            mr_entry.iova
        };
        Ok(Some((&mr_entry.memory, mr_entry.admit(key, start, address, len.into(), needed)?)))
    }

    /// Checks that an entry's pinned pages are still there, and gives its virtual address. `None` stands
    /// for the null region.
    pub(super) fn locate_local(&self, sge: &Sge) -> Result<Option<u64>, AccessError> {
        let Some((memory, start)) = self.local(sge, Access::empty())? else { return Ok(None) };
        if !memory.is_on_demand() {
            let checked = memory.read(start, sge.len.into(), |_| ());
            checked.map_err(|why| AccessError::of(sge.key, memory, why))?;
        }
        Ok(Some(memory.address() + start))
    }

    /// Shows a whole entry to `read`. `None` stands for the null region.
    pub(super) fn inspect_local<T>(
        &self,
        sge: &Sge,
        read: impl FnOnce(Source<'_>) -> T,
    ) -> Result<Option<T>, AccessError> {
        let Some((memory, start)) = self.local(sge, Access::empty())? else { return Ok(None) };
        let value = memory.read(start, sge.len.into(), read);
        value.map(Some).map_err(|why| AccessError::of(sge.key, memory, why))
    }

    /// The virtual address of an entry.
    pub(super) fn local_address(&self, sge: &Sge) -> Option<u64> {
        let (memory, start) = self.local(sge, Access::empty()).ok()??;
        Some(memory.address() + start)
    }

    /// The virtual address that a peer names.
    pub(super) fn remote_address(&self, key: u64, address: u64) -> Option<u64> {
        let MrEntry { memory, iova, .. } = self.find_remote(key)?.mr_entry.as_ref()?;
        memory.address().checked_add(address.checked_sub(*iova)?)
    }

    /// The bytes that a peer names, if their region has relaxed ordering.
    pub(super) fn relaxed_part(&self, key: u64, address: u64, len: u64) -> Option<Region> {
        let MrEntry { memory, iova, access, .. } = self.find_remote(key)?.mr_entry.as_ref()?;
        let offset = address.checked_sub(*iova)?;
        access.contains(Access::RELAXED_ORDERING).then(|| memory.part(offset, len))?
    }

    /// `None` unless a use of the key needs no check but that of the range.
    fn known_local(&self, key: u64, needed: Access) -> Option<&MrEntry> {
        let mr_entry =
            self.find(key).filter(|entry| entry.holder == Holder::Region)?.mr_entry.as_ref()?;
        (mr_entry.access & (needed | Access::ZERO_BASED) == needed).then_some(mr_entry)
    }

    pub(super) fn known_send(&self, key: u64) -> Option<Known<ReadShortcut>> {
        let MrEntry { memory, iova, .. } = self.known_local(key, Access::empty())?;
        Some(Known { key, iova: *iova, shortcut: memory.read_shortcut()? })
    }

    pub(super) fn known_receive(&self, key: u64) -> Option<Known<WriteShortcut>> {
        let MrEntry { memory, iova, .. } = self.known_local(key, Access::LOCAL_WRITE)?;
        Some(Known { key, iova: *iova, shortcut: memory.write_shortcut()? })
    }

    /// For requests that come to `qp` from any job.
    pub(super) fn known_remote_write(&self, key: u64, qp: u32) -> Option<Known<WriteShortcut>> {
        let iova = self.find_remote(key)?.mr_entry.as_ref()?.iova;
        let (memory, _) =
            self.remote(key, (iova, 0), Access::REMOTE_WRITE, Accessor { qp, job: None }).ok()?;
        Some(Known { key, iova, shortcut: memory.write_shortcut()? })
    }

    /// Checks every entry that is not empty, and touches no memory.
    #[inline]
    pub(super) fn check_local(&self, list: &[Sge], needed: Access) -> Result<(), AccessError> {
        list.iter().filter(|sge| sge.len > 0).try_for_each(|sge| {
            let Some((memory, start)) = self.local(sge, needed)? else { return Ok(()) };
            let checked = match needed.contains(Access::LOCAL_WRITE) {
                true => memory.write_part((start, sge.len.into()), 0..0, |_| ()),
                false => memory.read_part((start, sge.len.into()), 0..0, |_| ()),
            };
            checked.map_err(|why| AccessError::of(sge.key, memory, why))
        })
    }

    /// Lends up to `len` bytes from `offset` of the list, as far as they lie in one entry.
    pub(super) fn lend(
        &self,
        list: &[Sge],
        offset: u64,
        len: usize,
        guard: &Guard,
    ) -> Option<Loan> {
        let (sge, skip, len) = pieces(list, offset, len).next()?;
        let (memory, start) = self.local(sge, Access::empty()).ok()??;
        memory.lend(start + skip, len as u64, guard)
    }

    /// Fills `dest` from `offset` bytes into the list, which must be long enough.
    #[inline]
    pub(super) fn gather(
        &self,
        list: &[Sge],
        offset: u64,
        dest: Dest<'_>,
    ) -> Result<(), AccessError> {
        match list {
            [only] if !dest.is_empty() => self.read_entry(only, offset, dest),
            _ => self.gather_pieces(list, offset, dest),
        }
    }

    #[inline(never)]
    fn gather_pieces(
        &self,
        list: &[Sge],
        offset: u64,
        mut dest: Dest<'_>,
    ) -> Result<(), AccessError> {
        pieces(list, offset, dest.len())
            .try_for_each(|(sge, skip, len)| self.read_entry(sge, skip, dest.take(len)))
    }

    #[inline(always)]
    fn read_entry(&self, sge: &Sge, skip: u64, dest: Dest<'_>) -> Result<(), AccessError> {
        let Some((memory, start)) = self.local(sge, Access::empty())? else {
            dest.zero();
            return Ok(());
        };
        memory
            .read(start + skip, dest.len() as u64, |source| dest.copy_from(source))
            .map_err(|why| AccessError::of(sge.key, memory, why))
    }

    #[inline]
    pub(super) fn show(
        &self,
        list: &[Sge],
        offset: u64,
        len: usize,
        take: impl FnOnce(Source<'_>),
    ) -> Option<()> {
        let (sge, skip, _) = pieces(list, offset, len).next().filter(|piece| piece.2 == len)?;
        let (memory, start) = self.local(sge, Access::empty()).ok()??;
        memory.read(start + skip, len as u64, take).ok()
    }

    /// Stores `data` at `offset` bytes into the list, which must be long enough.
    #[inline]
    pub(super) fn scatter(
        &self,
        list: &[Sge],
        offset: u64,
        data: Incoming<'_>,
    ) -> Result<(), AccessError> {
        match list {
            [only] if !data.is_empty() => self.write_entry(only, offset, data, 0..data.len()),
            _ => self.scatter_pieces(list, offset, data),
        }
    }

    #[inline(never)]
    fn scatter_pieces(
        &self,
        list: &[Sge],
        offset: u64,
        data: Incoming<'_>,
    ) -> Result<(), AccessError> {
        let mut done = 0;
        pieces(list, offset, data.len()).try_for_each(|(sge, skip, len)| {
            done += len;
            self.write_entry(sge, skip, data, done - len..done)
        })
    }

    #[inline(always)]
    fn write_entry(
        &self,
        sge: &Sge,
        skip: u64,
        data: Incoming<'_>,
        part: Range<usize>,
    ) -> Result<(), AccessError> {
        let Some((memory, start)) = self.local(sge, Access::LOCAL_WRITE)? else { return Ok(()) };
        let written =
            memory.write(start + skip, part.len() as u64, |dest| data.deliver(part.start, dest));
        Ok(written.map_err(|why| AccessError::of(sge.key, memory, why))??)
    }
}

impl MrEntry {
    /// The address by which an SGE names the first byte of a zero-based region. The man page wants
    /// offsets there, and Ultra Ethernet programs give virtual addresses.
    #[inline(never)]
    fn local_start(&self, key: u64, address: u64) -> Result<u64, AccessError> {
        let start = self.memory.address();
        match address < self.memory.len() {
            true if address >= start && start != 0 => Err(AccessError::Ambiguous { key, address }),
            true => Ok(0),
            false => Ok(start),
        }
    }

    /// Checks rights and range, with the first byte at `start`; returns the range's offset.
    #[inline(always)]
    pub(super) fn admit(
        &self,
        key: u64,
        start: u64,
        address: u64,
        len: u64,
        needed: Access,
    ) -> Result<u64, AccessError> {
        if !self.access.contains(needed) {
            return Err(AccessError::Rights { key, needed, granted: self.access });
        }
        let size = self.memory.len();
        let offset =
            address.checked_sub(start).filter(|&offset| offset <= size && len <= size - offset);
        offset.ok_or(AccessError::Range { key, address, len, start, size })
    }
}

/// Splits `len` bytes from `offset` of a list into (entry, offset in it, length).
#[inline]
fn pieces(
    list: &[Sge],
    mut offset: u64,
    mut len: usize,
) -> impl Iterator<Item = (&Sge, u64, usize)> {
    list.iter().filter_map(move |sge| {
        let skip = offset.min(sge.len.into());
        let piece = len.min((u64::from(sge.len) - skip) as usize);
        (offset, len) = (offset - skip, len - piece);
        (piece > 0).then_some((sge, skip, piece))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::sim::Host;
    use crate::verbs::{Mr, MrChange, MrOptions, MrSpec, Mw, Pd};

    fn choose(pd: &Arc<Pd>, rkey: u64) -> host::Result<Mr> {
        let spec = MrSpec { memory: Region::allocate(1), iova: 0, access: Access::empty() };
        Mr::with_options(pd, spec, MrOptions { rkey: Some(rkey), ..MrOptions::default() })
    }

    #[test]
    fn a_key_that_the_device_has_given_cannot_be_chosen() {
        let host = Host::new([127, 0, 0, 1].into(), 1);
        let window = Mw::new(&host.pd, MwKind::Type2).unwrap();
        for key in [host.mr.key(), window.key(), window.key() ^ 0x55].map(u64::from) {
            for form in [0, WIDE] {
                assert_eq!(choose(&host.pd, form | key).unwrap_err().errno(), libc::EEXIST);
            }
        }
    }

    #[test]
    fn the_device_gives_no_key_that_was_chosen() {
        let host = Host::new([127, 0, 0, 1].into(), 1);
        // One key in every 16th window's range.
        let chosen = (0..1 << 20).map(|index| (((index & 1) * WIDE) | (index << 12) | 7, 0));
        host.pd.keys_mut().chosen.extend(chosen);
        for _ in 0..200 {
            let key = Mw::new(&host.pd, MwKind::Type1).unwrap().key();
            assert!(key & 0xf00 != 0 && key >= 1 << 24, "{key:#x}");
        }
    }

    #[test]
    fn a_region_cannot_move_to_a_pd_in_which_its_key_was_chosen() {
        let mut host = Host::new([127, 0, 0, 1].into(), 1);
        let other = Pd::new(host.pd.adapter()).unwrap();
        let _rival = choose(&other, host.mr.key().into()).unwrap();
        let change = MrChange { pd: Some(other), ..MrChange::default() };
        assert_eq!(host.mr.change(change).unwrap_err().errno(), libc::EEXIST);
        assert!(host.pd.keys().find(host.mr.key().into()).is_some());
    }
}
