//! Device memory.

use super::context::Context;
use super::entry::{self, input};
use super::handle::Object;
use super::sys::*;
use crate::host::ensure;
use crate::memory::{Dest, Source};
use crate::verbs::{DeviceMemory, ensure_unused};
use std::ffi::{c_int, c_void};
use std::sync::Arc;

pub struct Memory(pub Arc<DeviceMemory>);

impl Object for Memory {
    type Public = ibv_dm;
    const NAME: &str = "device memory";
}

pub unsafe extern "C" fn alloc_dm(
    context: *mut ibv_context,
    attr: *mut ibv_alloc_dm_attr,
) -> *mut ibv_dm {
    entry::object("ibv_alloc_dm", || {
        // SAFETY: the verb's contract.
        let (owner, attr) = unsafe { (Context::of(context)?, input(attr, "attr")?) };
        ensure!(attr.comp_mask == 0, EINVAL, "comp_mask is not 0");
        // It is only ever addressed by offset, and offset 0 has any alignment that is asked for.
        let memory = Memory(DeviceMemory::new(owner.adapter(), attr.length as u64)?);
        let public = ibv_dm {
            context,
            memcpy_to_dm: Some(copy_in),
            memcpy_from_dm: Some(copy_out),
            ..Default::default()
        };
        Ok(memory.publish(owner, public))
    })
}

unsafe extern "C" fn copy_in(
    dm: *mut ibv_dm,
    offset: u64,
    from: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the verb's contract, by which `from` has `len` readable bytes.
    entry::status("ibv_memcpy_to_dm", || unsafe {
        Memory::usable(dm)?.0.write(offset, Source::from_raw(from.cast(), len))
    })
}

unsafe extern "C" fn copy_out(to: *mut c_void, dm: *mut ibv_dm, offset: u64, len: usize) -> c_int {
    // SAFETY: the verb's contract, by which `to` has `len` writable bytes.
    entry::status("ibv_memcpy_from_dm", || unsafe {
        Memory::usable(dm)?.0.read(offset, Dest::from_raw(to.cast(), len))
    })
}

pub unsafe extern "C" fn free_dm(dm: *mut ibv_dm) -> c_int {
    let unused = |memory: &Memory| ensure_unused(&memory.0, Memory::NAME);
    // SAFETY: the verb's contract.
    entry::status("ibv_free_dm", || unsafe { Memory::destroy(dm, unused) })
}
