//! DMA handles. They carry hints for a PCIe bus, which are checked and have no effect.

use super::context::Context;
use super::entry::{self, input, only};
use super::handle::Object;
use super::sys::*;
use super::users::ensure_unused;
use crate::host::settings::Features;
use crate::host::{Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity};
use std::ffi::c_int;
use std::sync::Arc;

/// `struct ibv_dmah_init_attr`, of rdma-core 59.
#[repr(C)]
pub struct InitAttr {
    comp_mask: u32,
    cpu_id: u32,
    ph: u8,
    tph_mem_type: u8,
}

impl InitAttr {
    const CPU_ID: u32 = 1 << 0;
    const PH: u32 = 1 << 1;
    const TPH_MEM_TYPE: u32 = 1 << 2;

    fn check(&self) -> Result<()> {
        let &Self { comp_mask, cpu_id, ph, tph_mem_type } = self;
        only("comp_mask", comp_mask, Self::CPU_ID | Self::PH | Self::TPH_MEM_TYPE)?;
        let has = |bit| comp_mask & bit != 0;
        ensure!(has(Self::PH), EINVAL, "comp_mask lacks PH");
        ensure!(ph <= 3, EINVAL, "ph is {ph}; the most is 3");
        let is_whole = has(Self::CPU_ID) == has(Self::TPH_MEM_TYPE);
        ensure!(is_whole, EINVAL, "comp_mask needs both of CPU_ID and TPH_MEM_TYPE, or neither");
        if has(Self::CPU_ID) {
            ensure!(tph_mem_type <= 1, EINVAL, "tph_mem_type is {tph_mem_type}, not VM or PM");
            let (cpu, allowed) = (cpu_id as usize, sched_getaffinity(None));
            let is_allowed = cpu < CpuSet::MAX_CPU && allowed.is_ok_and(|set| set.is_set(cpu));
            ensure!(is_allowed, EPERM, "cpu_id is {cpu}, on which this thread may not run");
        }
        Ok(())
    }
}

/// `struct ibv_dmah`
#[repr(C)]
pub struct Public {
    context: *mut ibv_context,
}

pub struct DmaHandle {
    /// Each region that names it holds this.
    pub users: Arc<()>,
}

impl Object for DmaHandle {
    type Public = Public;
    const NAME: &str = "DMA handle";
}

pub unsafe extern "C" fn alloc_dmah(context: *mut ibv_context, attr: *mut InitAttr) -> *mut Public {
    entry::object("ibv_alloc_dmah", || {
        // SAFETY: the verb's contract.
        let (owner, attr) = unsafe { (Context::of(context)?, input(attr, "attr")?) };
        owner.adapter().require(Features::DMA_HANDLES)?;
        attr.check()?;
        Ok(DmaHandle { users: Arc::default() }.publish(owner, Public { context }))
    })
}

pub unsafe extern "C" fn dealloc_dmah(dmah: *mut Public) -> c_int {
    // SAFETY: the verb's contract.
    entry::status("ibv_dealloc_dmah", || unsafe {
        DmaHandle::destroy(dmah, |it| {
            ensure_unused::<DmaHandle, _>(dmah, &it.users, DmaHandle::NAME)
        })
    })
}
