//! The objects of each context: for closing the device, and for `rdma resource`.

use super::ah::Address;
use super::cq::Queue;
use super::handle::{Object, next_number};
use super::leaks;
use super::mr::Registration;
use super::mw::Window;
use super::pd::Domain;
use super::qp::QueuePair;
use super::srq::SharedQueue;
use super::sys::*;
use super::users::Description;
use crate::engine;
use crate::host::call_stack::Stack;
use crate::host::check::Rule;
use crate::host::fork::PerProcess;
use crate::host::sync::Mutex;
use rustc_hash::FxHashMap;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

/// Those of every open context.
static ALL: PerProcess<Mutex<Vec<Weak<Objects>>>> = PerProcess::new();

/// The functions of a kind of [`Object`], each of which takes the address of one.
pub struct Kind {
    pub name: &'static str,
    pub destroy: unsafe fn(usize),
    pub describe: unsafe fn(usize, &mut Description),
    pub abandon_events: unsafe fn(usize) -> u32,
}

#[derive(Clone, Copy)]
struct Listed {
    kind: &'static Kind,
    created: Stack,
}

impl Listed {
    /// # Safety
    /// It is alive at that address.
    unsafe fn describe(self, address: usize) -> Description {
        let mut description =
            Description::new(self.kind.name, format_args!("{address:#x}"), self.created);
        // SAFETY: the caller's promise.
        unsafe { (self.kind.describe)(address, &mut description) };
        description
    }
}

pub struct Objects {
    device: String,
    /// The context's own.
    handle: u32,
    by_address: Mutex<FxHashMap<usize, Listed>>,
}

impl Objects {
    pub fn new(device: &str) -> Arc<Self> {
        engine::OBJECTS.get_or_init(|| describe);
        let (device, handle) = (device.into(), next_number());
        let objects = Arc::new(Self { device, handle, by_address: Mutex::default() });
        let mut all = ALL.get().lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&objects));
        objects
    }

    pub fn adopt(&self, address: usize, kind: &'static Kind) {
        let created = if Rule::Leak.is_on() { Stack::here() } else { Stack::UNKNOWN };
        self.by_address.lock().insert(address, Listed { kind, created });
    }

    pub fn disown(&self, address: usize) {
        self.by_address.lock().remove(&address);
    }

    pub fn describe_all(&self) -> Vec<Description> {
        let objects = self.by_address.lock();
        // SAFETY: an object is freed only after it has left the list, which is locked.
        objects.iter().map(|(&address, listed)| unsafe { listed.describe(address) }).collect()
    }

    /// `channels` describes the completion channels that are still open.
    ///
    /// # Safety
    /// Nothing uses them any more.
    pub unsafe fn destroy_all(&self, channels: impl FnOnce() -> Vec<Description>) {
        let objects = std::mem::take(&mut *self.by_address.lock());
        // SAFETY: the caller's promise.
        unsafe {
            if Rule::Leak.is_on() {
                let left = objects.iter().map(|(&address, listed)| {
                    (listed.describe(address), (listed.kind.abandon_events)(address))
                });
                leaks::report(&self.device, left.chain(channels().into_iter().map(|it| (it, 0))));
            }
            objects.into_iter().for_each(|(address, listed)| (listed.kind.destroy)(address));
        }
    }
}

/// Adds the objects on `device` to a process's answer, which has its QPs already.
fn describe(device: &str, answer: &mut Value) {
    let mut found = Found::default();
    let all: Vec<_> = ALL.get().lock().iter().filter_map(Weak::upgrade).collect();
    all.iter().filter(|objects| objects.device == device).for_each(|objects| found.add(objects));
    for qp in answer["qps"].as_array_mut().into_iter().flatten() {
        qp["pd"] =
            qp["number"].as_u64().and_then(|number| found.qp_pds.get(&number).copied()).into();
    }
    answer["contexts"] = found.contexts.into();
    for (key, list) in
        [("pds", found.pds), ("cqs", found.cqs), ("mrs", found.mrs), ("srqs", found.srqs)]
    {
        answer[key] = list.into_values().collect();
    }
}

/// By handle.
type List = BTreeMap<u32, Value>;

#[derive(Default)]
struct Found {
    contexts: Vec<Value>,
    pds: List,
    cqs: List,
    mrs: List,
    srqs: List,
    /// By QP number.
    qp_pds: FxHashMap<u64, u32>,
}

impl Found {
    fn add(&mut self, objects: &Objects) {
        let (context, objects) = (objects.handle, objects.by_address.lock());
        self.contexts.push(json!({ "handle": context }));
        let of_kind =
            |name| objects.iter().filter(move |(_, it)| it.kind.name == name).map(|it| *it.0);
        // One object's pointer to another is only looked up, since libibverbs may be changing it.
        let mut handles = FxHashMap::default();
        // SAFETY: an object is freed only after it has left the list, which is locked, and its address
        // is that of its kind's public structure.
        unsafe {
            for address in of_kind(Domain::NAME) {
                // A parent domain has the handle of its PD.
                let handle = (*(address as *const ibv_pd)).handle;
                self.pds
                    .insert(handle, json!({ "handle": handle, "context": context, "users": 0 }));
                handles.insert(address, handle);
            }
            for address in of_kind(Queue::NAME) {
                let cq = address as *const ibv_cq;
                let (handle, cqe) = ((*cq).handle, (*cq).cqe);
                let cq = json!({ "handle": handle, "context": context, "users": 0, "cqe": cqe });
                self.cqs.insert(handle, cq);
                handles.insert(address, handle);
            }
            let add_user = |list: &mut List, address: usize| {
                let handle = *handles.get(&address)?;
                let users = &mut list.get_mut(&handle)?["users"];
                *users = (users.as_u64()? + 1).into();
                Some(handle)
            };
            for mr in of_kind(Registration::NAME).map(|address| address as *const ibv_mr) {
                let (handle, pd) = ((*mr).handle, add_user(&mut self.pds, (*mr).pd.addr()));
                let (lkey, rkey, length) = ((*mr).lkey, (*mr).rkey, (*mr).length);
                let mr = json!({ "handle": handle, "pd": pd, "lkey": lkey, "rkey": rkey, "length": length });
                self.mrs.insert(handle, mr);
            }
            let mut srq_users = FxHashMap::<usize, Vec<u32>>::default();
            let qps = of_kind(QueuePair::NAME).map(|address| address as *const ibv_qp);
            for qp in qps.filter(|&qp| QueuePair::trusted(qp).xrcd.is_none()) {
                let (number, pd) = ((*qp).qp_num, add_user(&mut self.pds, (*qp).pd.addr()));
                self.qp_pds.extend(pd.map(|pd| (number.into(), pd)));
                add_user(&mut self.cqs, (*qp).send_cq.addr());
                add_user(&mut self.cqs, (*qp).recv_cq.addr());
                srq_users.entry((*qp).srq.addr()).or_default().push(number);
            }
            for srq in of_kind(SharedQueue::NAME).map(|address| address as *const ibv_srq) {
                let (handle, pd) = ((*srq).handle, add_user(&mut self.pds, (*srq).pd.addr()));
                let qps = srq_users.remove(&srq.addr()).unwrap_or_default();
                let xrc = SharedQueue::trusted(srq).xrc.as_ref();
                xrc.inspect(|xrc| _ = add_user(&mut self.cqs, xrc.cq));
                let kind = if xrc.is_some() { "XRC" } else { "BASIC" };
                let srq = json!({ "handle": handle, "pd": pd, "type": kind, "qps": qps });
                self.srqs.insert(handle, srq);
            }
            for address in of_kind(Address::NAME) {
                add_user(&mut self.pds, (*(address as *const ibv_ah)).pd.addr());
            }
            for address in of_kind(Window::NAME) {
                add_user(&mut self.pds, (*(address as *const ibv_mw)).pd.addr());
            }
        }
    }
}
