//! Finding and reading the memory that a request's entries name.

use super::{Bytes, Posted, stale};
use crate::host::sync::RwLockReadGuard;
use crate::memory::{CopyRun, ReadShortcut};
use crate::verbs::keys::Keys;
use crate::verbs::last_key::LastKey;
use crate::verbs::{Pd, Sge};
use std::sync::Arc;

/// One entry of a request's list, and the memory that it names.
#[derive(Clone, Copy, Default)]
pub(super) struct Buffer {
    /// The address by which the entry names them.
    named: u64,
    pub key: u64,
    pub bytes: Bytes,
}

impl Buffer {
    #[inline(always)]
    pub fn sge(&self) -> Sge {
        Sge { address: self.named, len: self.bytes.len, key: self.key }
    }
}

/// Those of one queue.
pub(super) struct Buffers {
    pd: Arc<Pd>,
    last_key: LastKey<ReadShortcut>,
}

impl Buffers {
    pub fn new(pd: &Arc<Pd>) -> Self {
        Self { pd: pd.clone(), last_key: LastKey::default() }
    }

    /// Reports an entry whose pages have been given up. `None` if it names no memory, or cannot reach it.
    #[inline(always)]
    pub fn find(&self, request: Posted, sge: &Sge) -> Option<Buffer> {
        let len = Some(sge.len).filter(|&len| len > 0)?;
        let address = self.last_key.address_of(sge).or_else(|| self.search(request, sge))?;
        Some(Buffer { named: sge.address, key: sge.key, bytes: Bytes { address, len } })
    }

    #[inline(never)]
    fn search(&self, request: Posted, sge: &Sge) -> Option<u64> {
        let found = self.keys_for(sge).locate_local(sge);
        found.inspect_err(|error| stale::on_use(request, sge, error)).ok()?
    }

    /// `None` if the program has deregistered it, or given it up.
    #[inline]
    pub fn checksum(&self, buffer: &Buffer, run: &mut CopyRun) -> Option<u32> {
        let sge = &buffer.sge();
        self.last_key.show(sge, run, |bytes| bytes.checksum()).or_else(|| {
            run.end();
            self.keys_for(sge).inspect_local(sge, |bytes| bytes.checksum()).ok()?
        })
    }

    #[inline(never)]
    fn keys_for(&self, sge: &Sge) -> RwLockReadGuard<'_, Keys> {
        let keys = self.pd.keys();
        self.last_key.set(keys.known_send(sge.key));
        keys
    }
}
