//! Device memory, which here is memory of the library's own.

use super::adapter::{Adapter, Resource, Ticket};
use super::mr::MrSpec;
use super::types::Access;
use crate::host::settings::Features;
use crate::host::{Result, ensure, error};
use crate::memory::{Dest, Region, Source};
use std::sync::Arc;

#[derive(Debug)]
pub struct DeviceMemory {
    memory: Region,
    _ticket: Ticket,
}

impl DeviceMemory {
    pub fn new(adapter: &Arc<Adapter>, len: u64) -> Result<Arc<Self>> {
        adapter.require(Features::DEVICE_MEMORY)?;
        let limit = adapter.limits.max_dm_size;
        ensure!((1..=limit).contains(&len), EINVAL, "length is {len}; max_dm_size is {limit}");
        let ticket = adapter.take(Resource::DeviceMemory, len)?;
        Ok(Arc::new(Self { memory: Region::allocate(len as usize), _ticket: ticket }))
    }

    pub fn write(&self, offset: u64, source: Source<'_>) -> Result<()> {
        let len = source.len() as u64;
        Self::check_alignment(offset, len)?;
        self.memory
            .write(offset, len, |dest| dest.copy_from(source))
            .map_err(|_| self.outside(offset, len))
    }

    pub fn read(&self, offset: u64, dest: Dest<'_>) -> Result<()> {
        let len = dest.len() as u64;
        Self::check_alignment(offset, len)?;
        self.memory
            .read(offset, len, |source| dest.copy_from(source))
            .map_err(|_| self.outside(offset, len))
    }

    /// What to register for a part of it. The region's owner also holds an `Arc` of this.
    pub fn spec(&self, offset: u64, len: u64, access: Access) -> Result<MrSpec> {
        ensure!(access.contains(Access::ZERO_BASED), EINVAL, "device memory needs ZERO_BASED");
        let memory = self.memory.part(offset, len).ok_or_else(|| self.outside(offset, len))?;
        Ok(MrSpec { memory, iova: 0, access })
    }

    /// NICs with device memory copy whole 32-bit words.
    fn check_alignment(offset: u64, len: u64) -> Result<()> {
        ensure!(offset.is_multiple_of(4), EINVAL, "offset {offset} is not a multiple of 4");
        ensure!(len.is_multiple_of(4), EINVAL, "length {len} is not a multiple of 4");
        Ok(())
    }

    fn outside(&self, offset: u64, len: u64) -> crate::host::Error {
        error!(EINVAL, "{len} bytes at offset {offset} exceed the {} allocated", self.memory.len())
    }
}
