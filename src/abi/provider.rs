//! Being a provider: registering with libibverbs, and giving each context its table of functions.

use super::context::{self, Context};
use super::library::{self, Library};
use super::sys::*;
use super::vtable::{self, Layout};
use super::{ah, cq, dm, dmah, entry, mr, mw, pd, plain, post, qp, sanitized, srq, xrc};
use crate::host::fd::Fd;
use crate::host::{Error, Result, error, interfaces, sanitizer};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

/// The provider's functions, by the name of their slot. Libibverbs refuses the other verbs.
const FUNCTIONS: &[(&str, *const ())] = {
    macro_rules! slots {
        ($($module:ident: $($function:ident)+;)+) => {
            &[$($((stringify!($function), $module::$function as *const ()),)+)+]
        };
    }
    slots! {
        context: async_event free_context query_device_ex query_port query_port_speed query_rt_values;
        pd: alloc_pd alloc_parent_domain dealloc_pd alloc_td dealloc_td;
        mr: reg_mr reg_mr_ex alloc_null_mr reg_dm_mr rereg_mr dereg_mr advise_mr;
        dmah: alloc_dmah dealloc_dmah;
        dm: alloc_dm free_dm;
        mw: alloc_mw bind_mw dealloc_mw;
        ah: create_ah destroy_ah;
        cq: create_cq create_cq_ex poll_cq req_notify_cq cq_event resize_cq destroy_cq;
        srq: create_srq create_srq_ex modify_srq query_srq get_srq_num destroy_srq;
        xrc: open_xrcd close_xrcd open_qp;
        qp: create_qp create_qp_ex modify_qp query_qp attach_mcast detach_mcast destroy_qp;
        post: post_send post_recv post_srq_recv;
    }
};

/// Of a device that has another NIC's name. With that NIC's own, its provider would take the device,
/// and UCX and NCCL would then use that provider's direct verbs.
pub const MODALIAS: &CStr = c"ferrule";

/// `struct verbs_match_ent`
#[repr(C)]
struct Match {
    driver_data: usize,
    modalias: *const c_char,
    modalias_padding: [u8; 8 - size_of::<usize>()],
    vendor: u16,
    device: u16,
    kind: u8,
}

impl Match {
    const END: Self = Self {
        driver_data: 0,
        modalias: ptr::null(),
        modalias_padding: [0; 8 - size_of::<usize>()],
        vendor: 0,
        device: 0,
        kind: 0,
    };
    const BY_NAME: Self =
        Self { modalias: c"rdma_device:Nferrule*".as_ptr(), kind: 2, ..Self::END };
    const BY_MODALIAS: Self = Self { modalias: MODALIAS.as_ptr(), ..Self::BY_NAME };
}

/// `struct verbs_device_ops`, which is the same in every release that we know.
#[repr(C)]
struct Driver {
    name: *const c_char,
    min_abi_version: u32,
    max_abi_version: u32,
    match_table: &'static [Match; 3],
    static_providers: usize,
    match_device: usize,
    alloc_context: unsafe extern "C" fn(*mut ibv_device, c_int, *mut c_void) -> *mut c_void,
    import_context: usize,
    alloc_device: extern "C" fn(*mut c_void) -> *mut Device,
    uninit_device: unsafe extern "C" fn(*mut Device),
}

// SAFETY: it and all that it points to are constant.
unsafe impl Sync for Driver {}

static DRIVER: Driver = Driver {
    name: c"ferrule".as_ptr(),
    min_abi_version: 1,
    max_abi_version: 1,
    match_table: &[Match::BY_NAME, Match::BY_MODALIAS, Match::END],
    static_providers: 0,
    match_device: 0,
    alloc_context,
    import_context: 0,
    alloc_device,
    uninit_device,
};

/// `struct verbs_device`, which libibverbs fills in.
#[repr(C)]
struct Device {
    public: ibv_device,
    driver: *const Driver,
    /// `refcount`, `entry` and `sysfs`
    private: [usize; 4],
    /// What the kernel would say. Without it libibverbs drops `IBV_ACCESS_RELAXED_ORDERING`.
    core_support: u64,
    room_to_grow: [usize; 27],
}

/// Registers the provider, the first time that libibverbs is found in the process.
pub fn register() -> Result<()> {
    static DONE: AtomicBool = AtomicBool::new(false);
    let Some(library) = Library::find().transpose() else { return Ok(()) };
    if !DONE.swap(true, Relaxed) {
        // SAFETY: the driver is static. We are in a constructor or inside libibverbs' discovery,
        // which are the two places where its list of drivers may change.
        unsafe { (library?.register_driver)((&raw const DRIVER).cast()) };
    }
    Ok(())
}

/// Libibverbs is asking the hooks for its devices. It may have been opened since our constructor ran.
pub fn note_discovery() {
    plain::note_hooks();
    let _ = entry::fast("registering the provider", register);
}

/// Whether Ferrule is the provider of this context.
///
/// # Safety
/// The context is open.
#[inline]
pub unsafe fn is_ours(context: *const ibv_context) -> bool {
    // SAFETY: every provider's device is a `verbs_device`.
    unsafe { ptr::eq((*(*context).device.cast::<Device>()).driver, &DRIVER) }
}

extern "C" fn alloc_device(_sysfs_device: *mut c_void) -> *mut Device {
    const OPTIONAL_MR_ACCESS: u64 = 1 << 0;
    plain::note_device();
    Box::into_raw(Box::new(Device {
        public: ibv_device::default(),
        driver: ptr::null(),
        private: [0; _],
        core_support: OPTIONAL_MR_ACCESS,
        room_to_grow: [0; _],
    }))
}

unsafe extern "C" fn uninit_device(device: *mut Device) {
    // SAFETY: `alloc_device` made it, and its last reference has gone.
    drop(unsafe { Box::from_raw(device) });
}

unsafe extern "C" fn alloc_context(
    device: *mut ibv_device,
    cmd_fd: c_int,
    _: *mut c_void,
) -> *mut c_void {
    entry::object("ibv_open_device", || {
        // SAFETY: libibverbs has named the device, and hands the descriptor over to us.
        let (name, cmd_fd) =
            unsafe { (CStr::from_ptr((*device).name.as_ptr()), Fd::adopt(cmd_fd as usize)) };
        let name = name.to_string_lossy();
        let number = interfaces::devices().iter().position(|info| info.name == name);
        let number = number.ok_or_else(|| error!(ENODEV, "FERRULE_NETDEV selects no {name}"))?;
        let library = Library::get()?;
        // SAFETY: the device is libibverbs' own.
        let layout = unsafe { measure_layout(library, device) }?;
        let replacements = if sanitizer::is_watching() { sanitized::FUNCTIONS } else { &[] };
        let table = layout.table(&[FUNCTIONS, replacements].concat());

        let context = Context::open(number, plain::refuse_writes(cmd_fd)?)?;
        // SAFETY: as above, and the table is longer than libibverbs expects.
        unsafe {
            let block =
                Block::new(library, device, context.cmd_fd()).inspect_err(|_| context.abandon())?;
            (library.set_ops)(block.start, table.as_ptr());
            (*block.public).async_fd = context.async_fd();
            (*block.public).num_comp_vectors = cq::VECTORS;
            context.publish(block);
            Ok(block.start)
        }
    })
}

/// Lets libibverbs spread markers over a context that nobody will use.
unsafe fn measure_layout(library: &'static Library, device: *mut ibv_device) -> Result<Layout> {
    // SAFETY: the device is libibverbs' own, and no marker is ever called.
    let layout = unsafe {
        let scratch = Block::new(library, device, -1)?;
        (library.set_ops)(scratch.start, vtable::markers().as_ptr());
        let layout = Layout::recognise(&(*scratch.public).ops);
        scratch.free();
        layout
    };
    layout.ok_or_else(|| library::unknown_release("libibverbs"))
}

/// A context's memory: a `verbs_context`, which grows at its front from release to release and
/// ends with the public `ibv_context`, and then our [`Tail`].
#[derive(Clone, Copy)]
pub struct Block {
    library: &'static Library,
    start: *mut c_void,
    pub public: *mut ibv_context,
}

pub struct Tail {
    /// A box, which a forked child replaces.
    pub context: AtomicPtr<Context>,
    pub block: Block,
}

#[inline]
pub fn tail_of(public: *mut ibv_context) -> *mut Tail {
    public.wrapping_add(1).cast()
}

impl Block {
    const SIZE: usize = 4096;

    /// Takes over `cmd_fd`, even if it fails.
    unsafe fn new(
        library: &'static Library,
        device: *mut ibv_device,
        cmd_fd: c_int,
    ) -> Result<Self> {
        const RDMA_DRIVER_UNKNOWN: u32 = 0;
        const WORD: usize = size_of::<usize>();
        // SAFETY: the caller passes libibverbs' own device, and the search stays inside the block.
        unsafe {
            let start = (library.alloc_context)(device, cmd_fd, Self::SIZE, 0, RDMA_DRIVER_UNKNOWN);
            if start.is_null() {
                return Err(Error::from(std::io::Error::last_os_error()));
            }
            // The public part starts with the device, and the size of the whole precedes it.
            let last = Self::SIZE - size_of::<ibv_context>() - size_of::<Tail>();
            let found = (WORD..last).step_by(WORD).find(|&offset| {
                let words = start.byte_add(offset - WORD).cast::<[usize; 2]>().read();
                words == [offset + size_of::<ibv_context>(), device as usize]
            });
            let block = Self { library, start, public: start.byte_add(found.unwrap_or(0)).cast() };
            if found.is_none() {
                block.free();
                return Err(library::unknown_release("libibverbs"));
            }
            Ok(block)
        }
    }

    /// Also closes the context's two descriptors.
    pub unsafe fn free(self) {
        // SAFETY: libibverbs allocated and initialised it, and the caller is its last user.
        unsafe {
            (self.library.uninit_context)(self.start);
            libc::free(self.start);
        }
    }
}
