//! Shared receive queues.

use super::context::Context;
use super::cq::Queue;
use super::entry::{self, input, only, output};
use super::events::{Subject, acks};
use super::handle::{Object, next_number};
use super::pd::{Domain, Hold};
use super::sys::*;
use super::users::{Description, ensure_unused};
use super::xrc::{DomainUse, XrcDomain};
use crate::engine::XrcQueue;
use crate::host::{Result, ensure, error};
use crate::verbs::{Srq, SrqAttr};
use std::ffi::{c_int, c_void};
use std::sync::Arc;

pub struct SharedQueue {
    pub srq: Arc<Srq>,
    pub xrc: Option<XrcPlace>,
    events: Arc<Subject>,
    _domain: Hold,
}

/// What an XRC SRQ has beyond a basic one.
pub struct XrcPlace {
    queue: XrcQueue,
    xrcd: DomainUse,
    /// The address of its CQ.
    pub cq: usize,
}

impl Object for SharedQueue {
    type Public = ibv_srq;
    const NAME: &str = "SRQ";

    unsafe fn describe(&self, public: *const ibv_srq, description: &mut Description) {
        // SAFETY: the caller's promise.
        let pd = unsafe { (*public).pd };
        description.uses = vec![pd.addr()];
        description.uses.extend(self.xrc.iter().flat_map(|xrc| [xrc.xrcd.address, xrc.cq]));
    }

    unsafe fn abandon_events(&self, public: *mut ibv_srq) -> u32 {
        // SAFETY: the caller's promise.
        unsafe { self.events.abandon(&acks!(public, events_completed)) }
    }
}

/// Makes the queue, and writes its actual sizes into `attr`.
///
/// # Safety
/// The verb's contract.
unsafe fn create(
    context: *mut ibv_context,
    pd: *mut ibv_pd,
    srq_context: *mut c_void,
    attr: &mut ibv_srq_attr,
    xrc: Option<(*mut ibv_xrcd, *mut ibv_cq)>,
) -> Result<*mut ibv_srq> {
    // SAFETY: the caller's promise.
    let (owner, domain) = unsafe { (Context::of(context)?, Domain::within(context, pd)?) };
    let events = Subject::new(&owner.async_events);
    let srq = Srq::new(&domain.pd, attr.max_wr, attr.max_sge, events.notifier())?;
    let place = |(xrcd, cq): (*mut ibv_xrcd, *mut ibv_cq)| -> Result<_> {
        // SAFETY: the caller's promise.
        let (domain, queue) =
            unsafe { (XrcDomain::within(context, xrcd)?, Queue::within(context, cq)?) };
        let queue = domain.domain.add_srq(&srq, &queue.cq)?;
        Ok(XrcPlace { queue, xrcd: domain.hold(xrcd), cq: cq.addr() })
    };
    let xrc = xrc.map(place).transpose()?;
    SrqAttr { max_wr: attr.max_wr, max_sge: attr.max_sge, .. } = srq.query();
    let public = ibv_srq {
        context,
        srq_context,
        pd,
        handle: next_number(),
        mutex: libc::PTHREAD_MUTEX_INITIALIZER,
        cond: libc::PTHREAD_COND_INITIALIZER,
        events_completed: 0,
    };
    let public = SharedQueue { srq, xrc, events: events.clone(), _domain: domain.hold() }
        .publish(owner, public);
    events.begin(public);
    Ok(public)
}

pub unsafe extern "C" fn create_srq(pd: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> *mut ibv_srq {
    // SAFETY: the verb's contract.
    entry::object("ibv_create_srq", || unsafe {
        let init = output(init, "srq_init_attr")?;
        create((*pd).context, pd, init.srq_context, &mut init.attr, None)
    })
}

pub unsafe extern "C" fn create_srq_ex(
    context: *mut ibv_context,
    init: *mut ibv_srq_init_attr_ex,
) -> *mut ibv_srq {
    // SAFETY: the verb's contract.
    entry::object("ibv_create_srq_ex", || unsafe {
        let init = output(init, "srq_init_attr_ex")?;
        let has = |bits| init.comp_mask & bits == bits;
        let kind = if has(IBV_SRQ_INIT_ATTR_TYPE) { init.srq_type } else { IBV_SRQT_BASIC };
        if !matches!(kind, IBV_SRQT_BASIC | IBV_SRQT_XRC) {
            return Err(error!(EOPNOTSUPP, "there is no tag matching").expected());
        }
        // A basic queue has no use for these.
        let of_xrc = IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
        only("comp_mask", init.comp_mask, IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | of_xrc)?;
        ensure!(has(IBV_SRQ_INIT_ATTR_PD), EINVAL, "comp_mask lacks PD");
        ensure!(kind == IBV_SRQT_BASIC || has(of_xrc), EINVAL, "an XRC SRQ needs XRCD and CQ");
        let xrc = (kind == IBV_SRQT_XRC).then_some((init.xrcd, init.cq));
        create(context, init.pd, init.srq_context, &mut init.attr, xrc)
    })
}

pub unsafe extern "C" fn get_srq_num(srq: *mut ibv_srq, number: *mut u32) -> c_int {
    // SAFETY: the verb's contract.
    entry::status("ibv_get_srq_num", || unsafe {
        let xrc = SharedQueue::usable(srq)?.xrc.as_ref();
        let xrc = xrc.ok_or_else(|| error!(EOPNOTSUPP, "only an XRC SRQ has a number"))?;
        *output(number, "srq_num")? = xrc.queue.number.get();
        Ok(())
    })
}

pub unsafe extern "C" fn modify_srq(
    srq: *mut ibv_srq,
    attr: *mut ibv_srq_attr,
    mask: c_int,
) -> c_int {
    entry::status("ibv_modify_srq", || {
        // SAFETY: the verb's contract.
        let (queue, attr) = unsafe { (SharedQueue::usable(srq)?, input(attr, "srq_attr")?) };
        let unknown = mask as u32 & !(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT);
        ensure!(unknown == 0, EINVAL, "srq_attr_mask has unknown bits {unknown:#x}");
        let given = |bit: u32, value| (mask as u32 & bit != 0).then_some(value);
        queue.srq.modify(given(IBV_SRQ_MAX_WR, attr.max_wr), given(IBV_SRQ_LIMIT, attr.srq_limit))
    })
}

pub unsafe extern "C" fn query_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr) -> c_int {
    // SAFETY: the verb's contract.
    entry::status("ibv_query_srq", || unsafe {
        let SrqAttr { max_wr, max_sge, limit } = SharedQueue::usable(srq)?.srq.query();
        *output(attr, "srq_attr")? = ibv_srq_attr { max_wr, max_sge, srq_limit: limit };
        Ok(())
    })
}

pub unsafe extern "C" fn destroy_srq(srq: *mut ibv_srq) -> c_int {
    const VERB: &str = "ibv_destroy_srq";
    // SAFETY: the verb's contract; `create` has initialised the mutex and the condition.
    entry::status(VERB, || unsafe {
        SharedQueue::destroy(srq, |queue| {
            if queue.xrc.is_none() {
                ensure_unused::<SharedQueue, _>(srq, &queue.srq, SharedQueue::NAME)?;
            }
            queue.events.retire(VERB, &acks!(srq, events_completed));
            Ok(())
        })
    })
}
