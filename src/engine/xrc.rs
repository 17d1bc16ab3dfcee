//! The program's handles to XRC domains, SRQs and receive QPs, and joining the processes that share them.

use super::endpoint::{Endpoint, EndpointId, Shared};
use super::host::Host;
use super::{Device, Engine, Platform, QueuePair};
use crate::host::claim::AnyClaim;
use crate::host::clock::Time;
use crate::host::fd::Fd;
use crate::host::settings::Features;
use crate::host::sync::Mutex;
use crate::host::{Result, ensure, error, thread, tuning};
use crate::link::Links;
use crate::transport::roce::RoceQp;
use crate::transport::roce::xrc::Receiver;
use crate::verbs::xrc::{DomainId, Members, Placeholders, ReceiveQp, Table};
use crate::verbs::{AttrMask, Cq, Notify, Qp, QpAttr, QpState, Srq};
use crate::wire::Slot;
use crate::wire::ip::Protocol;
use crate::wire::roce::Srqn;
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

/// This process among those that share the table. It lasts as long as the engine.
pub(super) struct Membership<P: Platform> {
    pub table: Arc<Table>,
    pub receiver: Shared<Receiver, P>,
    placeholders: Arc<Placeholders>,
    /// The domains with a file that we have open, each with how often.
    domains: Mutex<FxHashMap<DomainId, (usize, AnyClaim)>>,
}

impl<P: Platform> Engine<P> {
    /// Repeats `attempt`, which gets the deadline, while other processes keep it from succeeding.
    fn await_members<T>(&self, attempt: impl Fn(Time) -> Result<Option<T>>) -> Result<T> {
        let (start, limit) = (self.platform.now(), self.peer_timeout);
        let deadline = if limit.is_zero() { Time::NEVER } else { start + limit };
        loop {
            if let Some(outcome) = attempt(deadline)? {
                return Ok(outcome);
            }
            let now = self.platform.now();
            ensure!(
                now < deadline,
                ETIMEDOUT,
                "another process that uses XRC on {} has been stopped for {limit:?}; see --peer-timeout",
                self.adapter.info.name
            );
            self.platform.sleep(tuning::retry_delay(now - start));
        }
    }

    fn lock_xrc(&self, members: &Members) -> Result<AnyClaim> {
        self.await_members(|_| members.try_lock())
    }

    fn xrc_members(&self) -> Members {
        let new = || Members::new(&self.adapter, thread::effective_uid());
        self.xrc.get().map_or_else(new, |xrc| xrc.table.members.clone())
    }

    /// It needs the lock.
    fn join_xrc(&self, members: Members) -> Result<&Membership<P>> {
        if let Some(joined) = self.xrc.get() {
            return Ok(joined);
        }
        let placeholders = Arc::new(Placeholders::new(&self.adapter)?);
        let memory = self.await_members(|deadline| {
            let slots = members.all()?;
            // The slot's last holder may still be ending.
            if slots.contains(self.links.slot()) {
                return Ok(None);
            }
            self.links.share_xrc_table((members.user, slots), Table::BYTES, deadline)
        })?;
        let table = Arc::new(Table::join(members, self.links.slot(), memory)?);
        let receiver =
            Receiver::new(table.clone(), placeholders.clone(), self.platform.random() as u32);
        let receiver = Arc::new(Mutex::new(Endpoint::new(receiver, EndpointId::Xrc, &self.this)));
        self.worker.lock().endpoints.insert(EndpointId::Xrc, receiver.clone());
        Ok(self.xrc.get_or_init(|| Membership {
            table,
            receiver,
            placeholders,
            domains: Mutex::default(),
        }))
    }

    /// For the progress thread, whenever it wakes.
    pub(super) fn look_for_xrc_news(&self) {
        if self.xrc.get().is_some_and(|xrc| xrc.table.has_news()) {
            self.schedule(EndpointId::Xrc, Time(0));
        }
    }

    /// Once the device has failed. Another may get its slot.
    pub(super) fn leave_xrc_domains(&self) {
        self.xrc.get().inspect(|xrc| xrc.domains.lock().clear());
    }

    pub(super) fn knows_xrc_qp(&self, number: u32) -> bool {
        self.xrc.get().is_some_and(|xrc| xrc.table.find(number).is_some())
    }

    /// The process that can answer a request for `srq`: its owner, or else one that can refuse it.
    pub(super) fn xrc_member_for(&self, srq: Srqn) -> Option<Slot> {
        let members = self.xrc_members().all().ok()?;
        let likely = [srq.slot(), self.links.slot()].into_iter().filter(|&it| members.contains(it));
        likely.chain(members.iter()).next()
    }
}

/// The file that names a domain.
pub struct DomainFile {
    pub id: DomainId,
    /// Keeps the inode, so that no other file can get its number.
    pub inode: Option<Fd>,
    /// `O_CREAT` and `O_EXCL`.
    pub may_be_new: bool,
    pub must_be_new: bool,
}

pub struct XrcDomain<P: Platform = Host> {
    device: Arc<Device<P>>,
    id: DomainId,
    _inode: Option<Fd>,
}

impl<P: Platform> Device<P> {
    pub fn open_xrc_domain(
        self: &Arc<Self>,
        file: Option<DomainFile>,
    ) -> Result<Arc<XrcDomain<P>>> {
        let engine = &self.engine;
        engine.ensure_working()?;
        engine.adapter.require(Features::XRC)?;
        // Any member may have to refuse a request.
        engine.listen_everywhere(Protocol::Roce)?;
        let members = engine.xrc_members();
        let _lock = engine.lock_xrc(&members)?;
        let Membership { table, domains, .. } = engine.join_xrc(members)?;
        let Some(DomainFile { id, inode, may_be_new, must_be_new }) = file else {
            let id = DomainId(std::array::from_fn(|_| engine.platform.random()));
            return Ok(Arc::new(XrcDomain { device: self.clone(), id, _inode: None }));
        };
        let exists = table.members.has_domain(id)?;
        ensure!(
            exists || may_be_new,
            EAGAIN,
            "the file has no XRC domain, and oflags lack O_CREAT"
        );
        ensure!(
            !exists || !must_be_new,
            EINVAL,
            "the file has an XRC domain, and oflags have O_EXCL"
        );
        match domains.lock().entry(id) {
            Entry::Occupied(open) => open.into_mut().0 += 1,
            Entry::Vacant(place) => {
                let claim = engine.await_members(|_| table.members.open_domain(id, table.slot))?;
                place.insert((1, claim));
            }
        }
        Ok(Arc::new(XrcDomain { device: self.clone(), id, _inode: inode }))
    }
}

impl<P: Platform> XrcDomain<P> {
    fn membership(&self) -> &Membership<P> {
        self.device.engine.xrc.get().expect("opening the domain has made it")
    }

    fn change<T>(&self, change: impl FnOnce(&mut Receiver) -> T) -> T {
        self.membership().receiver.lock().change(&self.device.engine, |it, _| change(it))
    }

    fn lock(&self) -> Result<AnyClaim> {
        self.device.engine.lock_xrc(&self.membership().table.members)
    }

    pub fn add_srq(self: &Arc<Self>, srq: &Arc<Srq>, cq: &Arc<Cq>) -> Result<XrcQueue<P>> {
        self.device.engine.ensure_working()?;
        let number = self.change(|receiver| receiver.add_srq(srq.clone(), cq.clone(), self.id))?;
        Ok(XrcQueue { domain: self.clone(), number })
    }

    pub fn create_qp(self: &Arc<Self>, notify: Notify) -> Result<QueuePair<P>> {
        let random = || self.device.engine.platform.random();
        self.add_user(notify, |table, qp| table.create(self.id, qp.attr, random))
    }

    pub fn open_qp(self: &Arc<Self>, number: u32, notify: Notify) -> Result<QueuePair<P>> {
        self.add_user(notify, |table, _| {
            let found = table.find(number).filter(|qp| qp.domain == self.id).map(|_| number);
            found.ok_or_else(|| error!(EINVAL, "the XRC domain has no receive QP {number:#x}"))
        })
    }

    fn add_user(
        self: &Arc<Self>,
        notify: Notify,
        find: impl FnOnce(&Table, &Qp) -> Result<u32>,
    ) -> Result<QueuePair<P>> {
        self.device.engine.ensure_working()?;
        let (Membership { table, placeholders, .. }, notify) =
            (self.membership(), Arc::new(notify));
        let its_notify = notify.clone();
        let mut roce =
            RoceQp::new(placeholders.qp_for_program(Box::new(move |it| its_notify(it)))?)?;
        let _lock = self.lock()?;
        // With the receiver held, no other handle of ours can let go meanwhile.
        let (number, user) = self.change(|receiver| {
            find(table, &roce.qp).map(|number| (number, receiver.open(number, notify)))
        })?;
        roce.qp.number = number;
        Ok(QueuePair::of_xrc(&self.device, roce, SharedQp { domain: self.clone(), number, user }))
    }
}

impl<P: Platform> Drop for XrcDomain<P> {
    fn drop(&mut self) {
        if let Entry::Occupied(mut open) = self.membership().domains.lock().entry(self.id) {
            open.get_mut().0 -= 1;
            if open.get().0 == 0 {
                open.remove();
            }
        }
    }
}

/// An SRQ's place in a domain.
pub struct XrcQueue<P: Platform = Host> {
    domain: Arc<XrcDomain<P>>,
    pub number: Srqn,
}

impl<P: Platform> Drop for XrcQueue<P> {
    fn drop(&mut self) {
        self.domain.change(|receiver| receiver.remove_srq(self.number));
    }
}

/// One use of a receive QP. The handle has a QP of its own too, which only checks its calls.
pub(super) struct SharedQp<P: Platform> {
    domain: Arc<XrcDomain<P>>,
    number: u32,
    user: usize,
}

impl<P: Platform> SharedQp<P> {
    /// Gives the handle's QP the attributes that the table has. `None` once our device has failed.
    pub fn refresh(&self, qp: &mut Qp) -> Option<ReceiveQp> {
        let Membership { table, receiver, .. } = self.domain.membership();
        // As with any QP, a request that this process has begun to answer comes first.
        drop(receiver.lock());
        if table.has_left() {
            qp.attr.state = QpState::Error;
            return None;
        }
        let (shared, _) = table.entry(self.number).load();
        (qp.attr, qp.peer) = (shared.attr, shared.peer);
        Some(shared)
    }

    pub fn modify(&self, own: &Shared<RoceQp, P>, new: &QpAttr, mask: AttrMask) -> Result<()> {
        let table = &self.domain.membership().table;
        let entry = table.entry(self.number);
        let lock = |_| Ok((table.has_left() || entry.try_lock()).then_some(()));
        self.domain.device.engine.await_members(lock)?;
        let outcome = self.modify_locked(&mut own.lock().transport, new, mask);
        if !table.has_left() {
            entry.unlock();
        }
        outcome
    }

    fn modify_locked(&self, own: &mut RoceQp, new: &QpAttr, mask: AttrMask) -> Result<()> {
        // A request can take it to the error state at any time.
        loop {
            let old = self.refresh(&mut own.qp);
            own.modify(own.qp.plan(new, mask)?, mask);
            let Some(old) = old else { return Ok(()) };
            let qp = ReceiveQp { attr: own.qp.attr, peer: own.qp.peer, ..old };
            if self.domain.change(|receiver| receiver.replace(old.attr.state, &qp)) {
                return Ok(());
            }
        }
    }
}

impl<P: Platform> Drop for SharedQp<P> {
    fn drop(&mut self) {
        self.domain.change(|receiver| receiver.close(self.number, self.user));
    }
}
