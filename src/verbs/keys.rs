//! A protection domain's keys, and the checks that stand before every access to memory.

use super::job::Job;
use super::mw::MwKind;
use super::types::{Access, Sge};
use crate::host::{self, ensure};
use crate::memory::{Dest, Region, Source};
use rustc_hash::FxHashMap;
use std::fmt;
use std::sync::Arc;

/// Marks a 64-bit key of ours, whose low half is the 32-bit key. It lies in the vendor bits of a
/// UET memory key, which caller-chosen keys leave clear.
pub(super) const WIDE: u64 = 1 << 48;

/// What a key opens.
#[derive(Clone, Debug)]
pub(super) struct Grant {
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
    pub grant: Option<Grant>,
    /// The key of the region that this one is bound to or derived from.
    pub parent: Option<u32>,
    /// How many entries have this one as their parent.
    pub children: u32,
}

/// The QP on which a peer's request arrived, and the job that it carries.
#[derive(Clone, Copy, Debug)]
pub struct Accessor {
    pub qp: u32,
    pub job: Option<u32>,
}

/// Why an access was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    UnknownKey { key: u64 },
    Rights { key: u64, needed: Access, granted: Access },
    Range { key: u64, address: u64, len: u64, start: u64, size: u64 },
    Qp { key: u64, allowed: u32 },
    Job { key: u64, allowed: u32 },
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::UnknownKey { key } => write!(f, "key {key:#x} is not a live key of the QP's PD"),
            Self::Rights { key, needed, granted } => {
                write!(f, "key {key:#x} lacks {}; it has {granted}", needed - granted)
            }
            Self::Range { key, address, len, start, size } => write!(
                f,
                "{address:#x}..{:#x} is outside {start:#x}..{:#x}, the region of key {key:#x}",
                address.wrapping_add(len),
                start.wrapping_add(size)
            ),
            Self::Qp { key, allowed } => write!(f, "key {key:#x} works only on QP {allowed:#x}"),
            Self::Job { key, allowed } => write!(f, "key {key:#x} works only in job {allowed}"),
        }
    }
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
    pub(super) fn insert(&mut self, entry: Entry) {
        if let Some(parent) = entry.parent.and_then(|key| self.by_index(key)) {
            parent.children += 1;
        }
        self.entries.insert(entry.key >> 8, entry);
    }

    pub(super) fn remove(&mut self, key: u32) -> Option<Entry> {
        let entry = self.entries.remove(&(key >> 8))?;
        if let Some(parent) = entry.parent.and_then(|key| self.by_index(key)) {
            parent.children -= 1;
        }
        Some(entry)
    }

    pub(super) fn detach_regions(&mut self, qp: u32) {
        let regions = self.entries.values_mut().filter(|entry| entry.holder == Holder::Region);
        for grant in regions.filter_map(|entry| entry.grant.as_mut()) {
            grant.qp.take_if(|attached| *attached == qp);
        }
    }

    /// Makes `chosen` another remote key of the region whose own key is `key`.
    pub(super) fn choose(&mut self, chosen: u64, key: u32) -> host::Result<()> {
        let is_free = !self.chosen.contains_key(&chosen) && self.find(chosen).is_none();
        ensure!(is_free, EEXIST, "rkey {chosen:#x} is in use in this PD");
        self.chosen.insert(chosen, key);
        Ok(())
    }

    /// The entry of a key's object, whatever the key's low byte.
    pub(super) fn by_index(&mut self, key: u32) -> Option<&mut Entry> {
        self.entries.get_mut(&(key >> 8))
    }

    #[inline]
    pub(super) fn find(&self, key: u64) -> Option<&Entry> {
        let key = u32::try_from(key & !WIDE).ok()?;
        self.entries.get(&(key >> 8)).filter(|entry| entry.key == key)
    }

    /// Checks a peer's access to a whole range; returns the memory and the range's offset in it.
    #[inline(always)]
    fn remote(
        &self,
        key: u64,
        (address, len): (u64, u64),
        needed: Access,
        by: Accessor,
    ) -> Result<(&Region, u64), Denial> {
        let own_key = self.chosen.get(&key).map_or(key, |&own| own.into());
        let grant = self.find(own_key).and_then(|entry| entry.grant.as_ref());
        let grant = grant.ok_or(Denial::UnknownKey { key })?;
        if let Some(allowed) = grant.qp.filter(|&qp| qp != by.qp) {
            return Err(Denial::Qp { key, allowed });
        }
        if let Some(allowed) = grant.job.filter(|&job| Some(job) != by.job) {
            return Err(Denial::Job { key, allowed });
        }
        Ok((&grant.memory, grant.admit(key, grant.iova, address, len, needed)?))
    }

    /// The bytes that a peer wants to read or flush.
    #[inline]
    pub fn remote_source(
        &self,
        key: u64,
        address: u64,
        len: u64,
        needed: Access,
        by: Accessor,
    ) -> Result<Source<'_>, Denial> {
        let (memory, offset) = self.remote(key, (address, len), needed, by)?;
        memory.source(offset, len).ok_or(Denial::UnknownKey { key })
    }

    /// The bytes that a peer wants to change.
    #[inline]
    pub fn remote_dest(
        &self,
        key: u64,
        address: u64,
        len: u64,
        needed: Access,
        by: Accessor,
    ) -> Result<Dest<'_>, Denial> {
        let (memory, offset) = self.remote(key, (address, len), needed, by)?;
        memory.dest(offset, len).ok_or(Denial::UnknownKey { key })
    }

    /// The size of the region behind a key that a peer may use, from its first address.
    pub fn remote_extent(&self, key: u64) -> Option<(u64, u64)> {
        let grant = self.find(key)?.grant.as_ref()?;
        Some((grant.iova, grant.memory.len()))
    }

    /// Checks a whole local entry. `None` stands for the null region.
    #[inline(always)]
    fn local(&self, sge: &Sge, needed: Access) -> Result<Option<(&Region, u64)>, Denial> {
        let Sge { address, len, key } = *sge;
        let grant = match self.find(key) {
            Some(Entry { holder: Holder::Region, grant: Some(grant), .. }) => grant,
            Some(Entry { holder: Holder::Null, .. }) => return Ok(None),
            _ => return Err(Denial::UnknownKey { key }),
        };
        // The man page wants offsets in the SGEs of a zero-based region, and Ultra Ethernet
        // programs give virtual addresses. An address past the region's size is not an offset.
        let is_virtual = grant.access.contains(Access::ZERO_BASED) && address > grant.memory.len();
        let start = if is_virtual { grant.memory.address() } else { grant.iova };
        Ok(Some((&grant.memory, grant.admit(key, start, address, len.into(), needed)?)))
    }

    /// Checks every entry that is not empty, and touches no memory.
    #[inline]
    pub fn check_local(&self, list: &[Sge], needed: Access) -> Result<(), Denial> {
        list.iter().filter(|sge| sge.len > 0).try_for_each(|sge| self.local(sge, needed).map(drop))
    }

    /// Fills `dest` from `offset` bytes into the list, which must be long enough.
    #[inline]
    pub fn gather(&self, list: &[Sge], offset: u64, mut dest: Dest<'_>) -> Result<(), Denial> {
        for (sge, skip, len) in pieces(list, offset, dest.len()) {
            let piece = dest.take(len);
            match self.local(sge, Access::empty())? {
                Some((memory, start)) => {
                    let source = memory.source(start + skip, len as u64);
                    piece.copy_from(source.ok_or(Denial::UnknownKey { key: sge.key })?);
                }
                None => piece.zero(),
            }
        }
        Ok(())
    }

    /// Stores `source` at `offset` bytes into the list, which must be long enough.
    #[inline]
    pub fn scatter(&self, list: &[Sge], offset: u64, source: Source<'_>) -> Result<(), Denial> {
        let mut done = 0;
        for (sge, skip, len) in pieces(list, offset, source.len()) {
            if let Some((memory, start)) = self.local(sge, Access::LOCAL_WRITE)? {
                let dest = memory.dest(start + skip, len as u64);
                let dest = dest.ok_or(Denial::UnknownKey { key: sge.key })?;
                dest.deliver(source.slice(done..done + len));
            }
            done += len;
        }
        Ok(())
    }
}

impl Grant {
    /// Checks rights and range, with the first byte at `start`; returns the range's offset.
    #[inline]
    pub(super) fn admit(
        &self,
        key: u64,
        start: u64,
        address: u64,
        len: u64,
        needed: Access,
    ) -> Result<u64, Denial> {
        if !self.access.contains(needed) {
            return Err(Denial::Rights { key, needed, granted: self.access });
        }
        let size = self.memory.len();
        let offset =
            address.checked_sub(start).filter(|&offset| offset <= size && len <= size - offset);
        offset.ok_or(Denial::Range { key, address, len, start, size })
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
