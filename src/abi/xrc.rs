//! XRC domains, and creating and opening their receive QPs.

use super::context::Context;
use super::entry::{self, input, only};
use super::events::Subject;
use super::handle::Object;
use super::qp::QueuePair;
use super::sys::*;
use super::users::ensure_unused;
use crate::engine::{self, DomainFile};
use crate::host::fd::Fd;
use crate::host::{Error, Result, ensure};
use crate::verbs::xrc::DomainId;
use crate::verbs::{Notify, QpType};
use std::ffi::{CString, c_int};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

pub struct XrcDomain {
    pub domain: Arc<engine::XrcDomain>,
    /// Each of its SRQs and QPs holds this.
    users: Arc<()>,
}

impl Object for XrcDomain {
    type Public = ibv_xrcd;
    const NAME: &str = "XRC domain";
}

/// What keeps a domain busy.
pub struct DomainUse {
    /// Of the domain's public structure.
    pub address: usize,
    _hold: Arc<()>,
}

impl XrcDomain {
    pub fn hold(&self, public: *mut ibv_xrcd) -> DomainUse {
        DomainUse { address: public.addr(), _hold: self.users.clone() }
    }
}

fn domain_file(fd: c_int, flags: c_int) -> Result<DomainFile> {
    ensure!(fd >= 0, EBADF, "fd is {fd}");
    // SAFETY: it is only passed to the kernel, which refuses one that is not open.
    let status = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(fd) });
    let status =
        status.map_err(|cause| Error::system(&cause.into(), format_args!("fd is {fd}")))?;
    // A copy of the descriptor would keep the program's `flock`, and take its `fcntl` locks along.
    let path = CString::new(format!("/proc/thread-self/fd/{fd}")).expect("it has no zero");
    Ok(DomainFile {
        id: DomainId([status.st_dev, status.st_ino]),
        inode: Fd::open(&path, libc::O_PATH, 0).ok(),
        may_be_new: flags & libc::O_CREAT != 0,
        must_be_new: flags & libc::O_EXCL != 0,
    })
}

pub unsafe extern "C" fn open_xrcd(
    context: *mut ibv_context,
    attr: *mut ibv_xrcd_init_attr,
) -> *mut ibv_xrcd {
    const MASK: u32 = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
    entry::object("ibv_open_xrcd", || {
        // SAFETY: the verb's contract.
        let (owner, attr) = unsafe { (Context::of(context)?, input(attr, "xrcd_init_attr")?) };
        only("comp_mask", attr.comp_mask, MASK)?;
        ensure!(attr.comp_mask == MASK, EINVAL, "comp_mask needs FD and OFLAGS");
        let file = (attr.fd != -1).then(|| domain_file(attr.fd, attr.oflags)).transpose()?;
        let domain = owner.device.open_xrc_domain(file)?;
        Ok(XrcDomain { domain, users: Arc::default() }.publish(owner, ibv_xrcd { context }))
    })
}

pub unsafe extern "C" fn close_xrcd(xrcd: *mut ibv_xrcd) -> c_int {
    // SAFETY: the verb's contract.
    entry::status("ibv_close_xrcd", || unsafe {
        XrcDomain::destroy(xrcd, |it| {
            ensure_unused::<XrcDomain, _>(xrcd, &it.users, XrcDomain::NAME)
        })
    })
}

/// Gives the program a handle to the receive QP that `find` gets from the domain.
///
/// # Safety
/// The context is open, and the domain is null or alive.
unsafe fn publish_qp(
    public: ibv_qp,
    xrcd: *mut ibv_xrcd,
    find: impl FnOnce(&Arc<engine::XrcDomain>, Notify) -> Result<engine::QueuePair>,
) -> Result<*mut ibv_qp> {
    // SAFETY: the caller's promise.
    let (owner, domain) =
        unsafe { (Context::of(public.context)?, XrcDomain::within(public.context, xrcd)?) };
    let events = Subject::new(&owner.async_events);
    let pair = QueuePair {
        qp: find(&domain.domain, events.notifier())?,
        kind: QpType::XrcRecv,
        builder: None,
        events,
        _domain: None,
        xrcd: Some(domain.hold(xrcd)),
    };
    Ok(pair.publish_as(owner, public).cast())
}

/// It has no use for a PD, CQs or sizes, but librdmacm gives them, and takes the PD from the result.
///
/// # Safety
/// As for `qp::create`.
pub unsafe fn create_qp(
    context: *mut ibv_context,
    init: *mut ibv_qp_init_attr_ex,
) -> Result<*mut ibv_qp> {
    // SAFETY: the caller's promise.
    unsafe {
        let (mask, qp_context) = ((*init).comp_mask, (*init).qp_context);
        only("comp_mask", mask, IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD)?;
        ensure!(mask & IBV_QP_INIT_ATTR_XRCD != 0, EINVAL, "comp_mask lacks XRCD");
        let pd = if mask & IBV_QP_INIT_ATTR_PD != 0 { (*init).pd } else { std::ptr::null_mut() };
        let public = ibv_qp { context, qp_context, pd, state: IBV_QPS_RESET, ..Default::default() };
        publish_qp(public, (*init).xrcd, |domain, notify| domain.create_qp(notify))
            .inspect(|_| (*init).cap = ibv_qp_cap::default())
    }
}

pub unsafe extern "C" fn open_qp(
    context: *mut ibv_context,
    attr: *mut ibv_qp_open_attr,
) -> *mut ibv_qp {
    const NEEDED: u32 = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    // SAFETY: the verb's contract.
    entry::object("ibv_open_qp", || unsafe {
        let attr = input(attr, "qp_open_attr")?;
        only("comp_mask", attr.comp_mask, NEEDED | IBV_QP_OPEN_ATTR_CONTEXT)?;
        ensure!(attr.comp_mask & NEEDED == NEEDED, EINVAL, "comp_mask needs NUM, XRCD and TYPE");
        ensure!(attr.qp_type == IBV_QPT_XRC_RECV, EINVAL, "only an XRC receive QP can be opened");
        let has_context = attr.comp_mask & IBV_QP_OPEN_ATTR_CONTEXT != 0;
        let qp_context = if has_context { attr.qp_context } else { std::ptr::null_mut() };
        // As with a NIC, the state is known only after a query.
        let public = ibv_qp { context, qp_context, state: IBV_QPS_UNKNOWN, ..Default::default() };
        publish_qp(public, attr.xrcd, |domain, notify| domain.open_qp(attr.qp_num, notify))
    })
}
