//! Memory regions.

use super::context::Context;
use super::dm;
use super::dmah::DmaHandle;
use super::entry::{self, input, only};
use super::gids;
use super::handle::{Object, next_number};
use super::job::Key;
use super::library::Library;
use super::pd::{Domain, Hold};
use super::provider;
use super::sys::*;
use super::users::Description;
use crate::host::sync::{Mutex, MutexGuard};
use crate::host::{Error, Result, bail, ensure, error};
use crate::memory::Region;
use crate::verbs::check::portable;
use crate::verbs::{Access, Advice, DeviceMemory, Mr, MrChange, MrOptions, MrSpec, Pd, Sge};
use std::ffi::{c_int, c_uint, c_void};
use std::mem::offset_of;
use std::ptr::null_mut;
use std::sync::Arc;

pub struct Registration {
    mr: Mutex<Mr>,
    domain: Mutex<Hold>,
    device_memory: Option<Arc<DeviceMemory>>,
    _dma_handle: Hold,
}

impl Object for Registration {
    type Public = ibv_mr;
    const NAME: &str = "MR";

    unsafe fn describe(&self, public: *const ibv_mr, description: &mut Description) {
        // SAFETY: the caller's promise.
        let ibv_mr { pd, addr, length, lkey, .. } = unsafe { *public };
        description.name = format!("MR {lkey:#x} of {length} bytes at {addr:p}");
        description.uses = vec![pd.addr()];
    }
}

impl Registration {
    pub fn lock(&self) -> MutexGuard<'_, Mr> {
        self.mr.lock()
    }

    pub fn is_device_memory(&self) -> bool {
        self.device_memory.is_some()
    }
}

/// What is registered.
enum Backing {
    Application { address: *mut c_void, len: usize, access: c_int, dma_handle: Hold },
    Device { memory: Arc<DeviceMemory>, len: usize },
    Nothing,
}

/// # Safety
/// `pd` is a live domain of ours.
unsafe fn publish(pd: *mut ibv_pd, mr: Mr, backing: Backing) -> Result<*mut ibv_mr> {
    /// Libibverbs keeps a private `enum ibv_mr_type` behind the public members, and then the access
    /// flags. Unless the type is zero, it does not re-register the region. Then, and on demand, it
    /// does not undo a protection from `fork`.
    const TYPE_OFFSET: usize = (offset_of!(ibv_mr, rkey) + 4).next_multiple_of(size_of::<usize>());
    const TYPE_NULL: c_int = 1;

    let (addr, length, private, device_memory, _dma_handle) = match backing {
        Backing::Application { address, len, access, dma_handle } => {
            (address, len, [0, access], None, dma_handle)
        }
        Backing::Device { memory, len } => (null_mut(), len, [TYPE_NULL, 0], Some(memory), None),
        Backing::Nothing => (null_mut(), usize::MAX, [TYPE_NULL, 0], None, None),
    };
    // SAFETY: the caller's promise; the private words lie in the gap.
    unsafe {
        let context = (*pd).context;
        let public = ibv_mr {
            context,
            pd,
            addr,
            length,
            handle: next_number(),
            lkey: mr.key(),
            rkey: mr.key(),
            lkey64: mr.key64(),
            rkey64: mr.rkey64(),
            ..Default::default()
        };
        let domain = Mutex::new(Domain::trusted(pd).hold());
        let state = Registration { mr: Mutex::new(mr), domain, device_memory, _dma_handle };
        let public = state.publish(Context::of(context)?, public);
        public.byte_add(TYPE_OFFSET).cast::<[c_int; 2]>().write(private);
        Ok(public)
    }
}

/// # Safety
/// That of [`Region::of_application`].
unsafe fn memory_for(access: Access, address: *mut c_void, len: usize) -> Result<Region> {
    let start = address as usize;
    // SAFETY: the caller's promise.
    unsafe {
        match access.contains(Access::ON_DEMAND) {
            true => Region::on_demand(start, len),
            false => Region::of_application(start, len, access.contains(Access::LOCAL_WRITE)),
        }
    }
}

/// # Safety
/// That of [`Region::of_application`].
unsafe fn spec(
    pd: &Pd,
    address: *mut c_void,
    len: usize,
    iova: u64,
    access: c_int,
) -> Result<MrSpec> {
    let access = Access::from_bits_retain(access as u32);
    MrSpec::check_access(pd.adapter(), access)?;
    // SAFETY: the caller's promise.
    let memory = unsafe { memory_for(access, address, len) }?;
    Ok(MrSpec { memory, iova, access }).inspect(portable::check_region)
}

pub unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    address: *mut c_void,
    len: usize,
    iova: u64,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: the verb's contract.
    entry::object("ibv_reg_mr", || unsafe {
        let domain = &Domain::usable(pd)?.pd;
        let mr = Mr::new(domain, spec(domain, address, len, iova, access)?)?;
        publish(pd, mr, Backing::Application { address, len, access, dma_handle: None })
    })
}

const STOCK_MASK: u32 = IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_IOVA | IBV_REG_MR_MASK_DMAH;
const ULTRA_ETHERNET_MASK: u32 = IBV_REG_MR_MASK_JKEY
    | IBV_REG_MR_MASK_RKEY
    | IBV_REG_MR_MASK_CUR_MR
    | IBV_REG_MR_MASK_DERIVE_CNT;

/// # Safety
/// The verb's contract, and `attr` has the members that `supported` names.
unsafe fn register(
    pd: *mut ibv_pd,
    attr: *const ibv_mr_init_attr,
    supported: u32,
) -> Result<*mut ibv_mr> {
    // SAFETY: the caller's promise. No reference is made, since a stock structure is shorter.
    unsafe {
        let has = |bit: u32| (*attr).comp_mask & u64::from(bit) != 0;
        let (fd, offset) = (has(IBV_REG_MR_MASK_FD), has(IBV_REG_MR_MASK_FD_OFFSET));
        let one_source = if has(IBV_REG_MR_MASK_ADDR) {
            !fd && !offset
        } else {
            fd && offset && has(IBV_REG_MR_MASK_IOVA)
        };
        ensure!(one_source, EINVAL, "comp_mask needs either ADDR, or FD with FD_OFFSET and IOVA");
        only("comp_mask", (*attr).comp_mask, supported)?;
        let (address, len, access) = ((*attr).addr, (*attr).length, (*attr).access);
        let iova = if has(IBV_REG_MR_MASK_IOVA) { (*attr).iova } else { address as u64 };
        let (domain, context) = (Domain::usable(pd)?, (*pd).context);
        let spec = spec(&domain.pd, address, len, iova, access)?;

        let dma_handle =
            has(IBV_REG_MR_MASK_DMAH).then(|| DmaHandle::within(context, (*attr).dmah));
        let dma_handle = dma_handle.transpose()?.map(|handle| handle.users.clone());
        let is_both = dma_handle.is_some() && spec.memory.is_on_demand();
        ensure!(!is_both, EOPNOTSUPP, "an on-demand region takes no DMA handle");
        let job_key = has(IBV_REG_MR_MASK_JKEY).then(|| Key::within(context, (*attr).job_key));
        let parent =
            has(IBV_REG_MR_MASK_CUR_MR).then(|| Registration::within(context, (*attr).cur_mr));
        let parent = parent.transpose()?.map(Registration::lock);
        // `derive_cnt` is a hint for devices that reserve room ahead.
        let options = MrOptions {
            job_key: job_key.transpose()?.map(|key| key.key.clone()),
            rkey: has(IBV_REG_MR_MASK_RKEY).then(|| (*attr).rkey),
            parent: parent.as_deref(),
        };
        let mr = Mr::with_options(&domain.pd, spec, options)?;
        publish(pd, mr, Backing::Application { address, len, access, dma_handle })
    }
}

/// The stock `ibv_reg_mr_ex` arrives here.
pub unsafe extern "C" fn reg_mr_ex(pd: *mut ibv_pd, attr: *mut ibv_mr_init_attr) -> *mut ibv_mr {
    // SAFETY: the verb's contract.
    entry::object("ibv_reg_mr_ex", || unsafe { register(pd, attr, STOCK_MASK) })
}

/// Our header's `ibv_reg_mr_ex`, which does libibverbs' share of the work as well.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_reg_mr_ex(
    pd: *mut ibv_pd,
    attr: *mut ibv_mr_init_attr,
) -> *mut ibv_mr {
    gids::show_uet_types();
    // SAFETY: the verb's contract.
    entry::object("ibv_reg_mr_ex", || unsafe {
        let (library, context) = (Library::get()?, input(pd, "pd")?.context);
        let &ibv_mr_init_attr { addr, length, access, comp_mask, .. } =
            input(attr, "mr_init_attr")?;
        if !provider::is_ours(context) {
            only("comp_mask", comp_mask, !u64::from(ULTRA_ETHERNET_MASK))?;
            let missing = || error!(EOPNOTSUPP, "libibverbs has it from rdma-core 59").expected();
            return Ok(library.reg_mr_ex.ok_or_else(missing)?(pd, attr));
        }
        let public = register(pd, attr, STOCK_MASK | ULTRA_ETHERNET_MASK)?;
        let is_pinned = access as u32 & IBV_ACCESS_ON_DEMAND == 0;
        if is_pinned && (library.dontfork_range)(addr, length) != 0 {
            let cause = std::io::Error::last_os_error();
            Registration::destroy(public, |_| Ok(()))?;
            return Err(Error::system(&cause, format_args!("cannot keep the range from children")));
        }
        Ok(public)
    })
}

pub unsafe extern "C" fn alloc_null_mr(pd: *mut ibv_pd) -> *mut ibv_mr {
    // SAFETY: the verb's contract.
    entry::object("ibv_alloc_null_mr", || unsafe {
        publish(pd, Mr::null(&Domain::usable(pd)?.pd)?, Backing::Nothing)
    })
}

pub unsafe extern "C" fn reg_dm_mr(
    pd: *mut ibv_pd,
    dm: *mut ibv_dm,
    offset: u64,
    len: usize,
    access: c_uint,
) -> *mut ibv_mr {
    // SAFETY: the verb's contract.
    entry::object("ibv_reg_dm_mr", || unsafe {
        let memory = dm::Memory::within((*pd).context, dm)?.0.clone();
        let spec = memory.spec(offset, len as u64, Access::from_bits_retain(access))?;
        publish(pd, Mr::new(&Domain::usable(pd)?.pd, spec)?, Backing::Device { memory, len })
    })
}

pub unsafe extern "C" fn rereg_mr(
    mr: *mut ibv_mr,
    flags: c_int,
    pd: *mut ibv_pd,
    address: *mut c_void,
    len: usize,
    access: c_int,
) -> c_int {
    let changes = |flag: u32| flags as u32 & flag != 0;
    // SAFETY: the verb's contract.
    entry::status("ibv_rereg_mr", || unsafe {
        let state = Registration::usable(mr)?;
        let domain = changes(IBV_REREG_MR_CHANGE_PD).then(|| Domain::within((*mr).context, pd));
        let domain = domain.transpose()?;
        let mut mr = state.lock();
        let access =
            changes(IBV_REREG_MR_CHANGE_ACCESS).then(|| Access::from_bits_retain(access as u32));
        let memory = changes(IBV_REREG_MR_CHANGE_TRANSLATION)
            .then(|| memory_for(access.unwrap_or_else(|| mr.access()), address, len));
        mr.change(MrChange {
            pd: domain.map(|domain| domain.pd.clone()),
            memory: memory.transpose()?,
            access,
        })?;
        if let Some(domain) = domain {
            *state.domain.lock() = domain.hold();
        }
        Ok(())
    })
}

pub unsafe extern "C" fn advise_mr(
    pd: *mut ibv_pd,
    advice: c_uint,
    flags: u32,
    list: *mut ibv_sge,
    count: u32,
) -> c_int {
    const FLUSH: u32 = 1 << 0;
    // SAFETY: the verb's contract.
    entry::status("ibv_advise_mr", || unsafe {
        let advice = match advice {
            0 => Advice::Prefetch,
            1 => Advice::PrefetchWrite,
            2 => Advice::PrefetchNoFault,
            _ => bail!(EOPNOTSUPP, "advice {advice} is not supported"),
        };
        ensure!(flags & !FLUSH == 0, EINVAL, "flags {:#x} are unknown", flags & !FLUSH);
        ensure!(!list.is_null(), EINVAL, "sg_list is NULL");
        let list = std::slice::from_raw_parts(list, count as usize).iter().map(Sge::from);
        Domain::usable(pd)?.pd.advise(advice, &Vec::from_iter(list), flags == FLUSH)
    })
}

pub unsafe extern "C" fn dereg_mr(mr: *mut ibv_mr) -> c_int {
    let unused = |state: &Registration| state.lock().ensure_unused();
    // SAFETY: the verb's contract.
    entry::status("ibv_dereg_mr", || unsafe { Registration::destroy(mr, unused) })
}
