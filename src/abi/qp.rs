//! Queue pairs: their creation, states and groups.

use super::builder::{self, Builder};
use super::context::Context;
use super::cq::Queue;
use super::entry::{self, input, only, output};
use super::events::{Subject, acks};
use super::handle::{Object, next_number};
use super::library::Library;
use super::pd::{Domain, Hold};
use super::section::Section;
use super::srq::SharedQueue;
use super::sys::*;
use super::users::Description;
use super::xrc::{self, DomainUse};
use super::{qp_attr, ru};
use crate::engine;
use crate::host::{Result, ensure};
use crate::verbs::{QpInit, QpType};
use std::ffi::c_int;
use std::sync::Arc;

pub struct QueuePair {
    pub qp: engine::QueuePair,
    pub kind: QpType,
    /// Present if it was created with `send_ops_flags`.
    pub builder: Option<Section<Builder>>,
    pub events: Arc<Subject>,
    pub _domain: Hold,
    /// Of an XRC receive QP, which uses nothing else.
    pub xrcd: Option<DomainUse>,
}

impl QueuePair {
    /// Gives it to the program. `public` has what the program has said of it, and its state.
    pub fn publish_as(self, owner: &Context, public: ibv_qp) -> *mut ibv_qp_ex {
        let qp_base = ibv_qp {
            handle: next_number(),
            qp_num: self.qp.number(),
            qp_type: self.kind as u32,
            mutex: libc::PTHREAD_MUTEX_INITIALIZER,
            cond: libc::PTHREAD_COND_INITIALIZER,
            ..public
        };
        let events = self.events.clone();
        let public = self.publish(owner, ibv_qp_ex { qp_base, ..Default::default() });
        events.begin(public);
        public
    }
}

impl Object for QueuePair {
    type Public = ibv_qp_ex;
    const NAME: &str = "QP";

    unsafe fn describe(&self, public: *const ibv_qp_ex, description: &mut Description) {
        // SAFETY: the caller's promise.
        let ibv_qp { pd, send_cq, recv_cq, srq, .. } = unsafe { public.cast::<ibv_qp>().read() };
        description.name = format!("QP {:#x}", self.qp.number());
        description.uses = match &self.xrcd {
            Some(xrcd) => vec![xrcd.address],
            None => vec![pd.addr(), send_cq.addr(), recv_cq.addr(), srq.addr()],
        };
    }

    unsafe fn abandon_events(&self, public: *mut ibv_qp_ex) -> u32 {
        // SAFETY: the caller's promise.
        unsafe { self.events.abandon(&acks!(public.cast::<ibv_qp>(), events_completed)) }
    }
}

/// Makes the queue pair, and writes its actual sizes into `cap`.
///
/// # Safety
/// The verb's contract. `init` has the members that its `comp_mask` names and may end there, which
/// is why no reference to the whole of it is made.
unsafe fn create(context: *mut ibv_context, init: *mut ibv_qp_init_attr_ex) -> Result<*mut ibv_qp> {
    const STOCK_MASK: u32 =
        IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    // SAFETY: the caller's promise.
    unsafe {
        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } =
            *input(init.cast(), "qp_init_attr")?;
        let (kind, mask) = (qp_attr::qp_type(qp_type)?, (*init).comp_mask);
        let (is_ru, mut recv_cq, mut srq) = (kind == QpType::Ru, recv_cq, srq);
        let own_mask = match kind {
            QpType::XrcRecv => return xrc::create_qp(context, init),
            // Programs describe both halves of XRC alike.
            QpType::XrcSend => {
                (recv_cq, srq) = (std::ptr::null_mut(), std::ptr::null_mut());
                IBV_QP_INIT_ATTR_XRCD
            }
            QpType::Ru => ru::INIT_MASK,
            _ => 0,
        };
        only("comp_mask", mask, STOCK_MASK | own_mask)?;
        ensure!(mask & IBV_QP_INIT_ATTR_PD != 0, EINVAL, "comp_mask lacks PD");
        let flags =
            if mask & IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 { (*init).create_flags } else { 0 };
        only(
            "create_flags",
            flags,
            if is_ru { IBV_QP_CREATE_SOURCE_QPN } else { IBV_QP_CREATE_BLOCK_SELF_MCAST_LB },
        )?;
        let is_extended = mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0;
        if is_extended {
            only("send_ops_flags", (*init).send_ops_flags, builder::operations(kind))?;
        }

        let (library, pd) = (Library::get()?, (*init).pd);
        let (owner, domain) = (Context::of(context)?, Domain::within(context, pd)?);
        if is_extended {
            let mut needed = builder::features((*init).send_ops_flags).iter();
            needed.try_for_each(|feature| owner.adapter().require(feature))?;
        }
        let shared = (!srq.is_null()).then(|| SharedQueue::within(context, srq)).transpose()?;
        let is_xrc_srq = shared.is_some_and(|shared| shared.xrc.is_some());
        ensure!(!is_xrc_srq, EINVAL, "an XRC SRQ belongs to its domain, and to no QP");
        let events = Subject::new(&owner.async_events);
        let common = QpInit {
            kind,
            pd: domain.pd.clone(),
            send_cq: Queue::within(context, send_cq)?.cq.clone(),
            recv_cq: Queue::within(context, if kind.is_xrc() { send_cq } else { recv_cq })?
                .cq
                .clone(),
            srq: shared.map(|shared| shared.srq.clone()),
            caps: cap.into(),
            signal_all: sq_sig_all != 0,
            blocks_own_multicast: flags & IBV_QP_CREATE_BLOCK_SELF_MCAST_LB != 0,
            notify: events.notifier(),
        };
        let qp = match kind {
            QpType::Ru => owner.device.create_ru_qp(common, ru::init(context, init, flags)?)?,
            _ => owner.device.create_qp(common)?,
        };

        let (caps, state) = qp.inspect(|qp| (qp.caps, qp.state()));
        let builder = is_extended.then(|| Builder::new(kind, &caps)).transpose()?;
        let builder = builder.map(|builder| Section::new(builder, domain.is_single_threaded()));
        let qp_base = ibv_qp {
            context,
            qp_context,
            pd,
            send_cq,
            recv_cq,
            srq,
            state: state as u32,
            ..Default::default()
        };
        let pair = QueuePair { qp, kind, builder, events, _domain: domain.hold(), xrcd: None };
        let public = pair.publish_as(owner, qp_base);
        if is_extended {
            builder::install(public, library.qp_flags_offset);
        }
        (*init).cap = caps.into();
        Ok(public.cast())
    }
}

pub unsafe extern "C" fn create_qp(pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: the verb's contract. The extended structure starts with the plain one.
    entry::object("ibv_create_qp", || unsafe {
        let init = output(init, "qp_init_attr")?;
        let mut extended = ibv_qp_init_attr_ex::default();
        (&raw mut extended).cast::<ibv_qp_init_attr>().write(*init);
        (extended.comp_mask, extended.pd) = (IBV_QP_INIT_ATTR_PD, pd);
        create((*pd).context, &mut extended).inspect(|_| init.cap = extended.cap)
    })
}

pub unsafe extern "C" fn create_qp_ex(
    context: *mut ibv_context,
    init: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: the verb's contract.
    entry::object("ibv_create_qp_ex", || unsafe { create(context, init) })
}

pub unsafe extern "C" fn modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int {
    entry::status("ibv_modify_qp", || {
        // SAFETY: the verb's contract.
        let (pair, attr) = unsafe { (QueuePair::usable(qp)?, input(attr, "attr")?) };
        qp_attr::from_c(attr, mask)
            .and_then(|(attr, mask)| pair.qp.modify(&attr, mask))
            .map_err(|error| error.about(format_args!("QP {:#x}", pair.qp.number())))
    })
}

/// Gives every attribute: the mask only says which ones the program needs at least.
pub unsafe extern "C" fn query_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    _mask: c_int,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the verb's contract.
    entry::status("ibv_query_qp", || unsafe {
        let (pair, attr) = (QueuePair::usable(qp)?, output(attr, "attr")?);
        let init = output(init, "init_attr")?;
        let signal_all;
        (*attr, signal_all) =
            pair.qp.inspect(|qp| (qp_attr::to_c(&qp.attr, qp.caps), qp.signal_all));
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = *qp;
        let (cap, sq_sig_all) = (attr.cap, signal_all.into());
        *init = ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all };
        Ok(())
    })
}

pub unsafe extern "C" fn attach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> c_int {
    // SAFETY: the verb's contract.
    entry::status("ibv_attach_mcast", || unsafe {
        let pair = QueuePair::usable(qp)?;
        pair.qp.inspect(|qp| qp.pd.adapter().check_multicast_lid(lid))?;
        pair.qp.attach_multicast(input(gid, "gid")?.bytes())
    })
}

pub unsafe extern "C" fn detach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, _lid: u16) -> c_int {
    // SAFETY: the verb's contract.
    entry::status("ibv_detach_mcast", || unsafe {
        QueuePair::usable(qp)?.qp.detach_multicast(input(gid, "gid")?.bytes())
    })
}

pub unsafe extern "C" fn destroy_qp(qp: *mut ibv_qp) -> c_int {
    const VERB: &str = "ibv_destroy_qp";
    // SAFETY: the verb's contract; `create` has initialised the mutex and the condition.
    entry::status(VERB, || unsafe {
        QueuePair::destroy(qp, |pair| {
            pair.qp.ensure_unused()?;
            // The QP stays whole meanwhile, for the thread that is still handling its event.
            pair.events.retire(VERB, &acks!(qp, events_completed));
            Ok(())
        })
    })
}
