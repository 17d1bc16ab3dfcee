//! The program's handle to a queue pair of any type.

use super::ru::RuStation;
use super::station::{Active, Station, Turns};
use super::{Device, Engine};
use crate::host::{Result, bail, ensure};
use crate::transport::roce::RoceQp;
use crate::transport::uet::QpKey;
use crate::verbs::{AttrMask, Data, Mr, Qp, QpAttr, QpInit, QpState, QpType, RuInit, RuQp, SendWr};
use crate::wire::ip::{self, Protocol};
use crate::wire::roce::Qpn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Dropping it destroys the QP.
pub struct QueuePair {
    device: Arc<Device>,
    home: Home,
    number: u32,
    /// Whether it has ever been in RTR.
    has_received: AtomicBool,
}

enum Home {
    Roce(Arc<Station>),
    Ru(Arc<RuStation>, QpKey),
}

/// The requests of one `ibv_post_send` or one `ibv_wr_complete`.
pub struct SendBatch<'a>(Batch<'a>);

enum Batch<'a> {
    Roce { roce: &'a mut RoceQp, start: u64 },
    Ru(&'a mut RuQp),
}

impl SendBatch<'_> {
    #[inline]
    pub fn post(&mut self, wr: &SendWr, data: Data<'_>) -> Result<()> {
        match &mut self.0 {
            Batch::Roce { roce, .. } => roce.post(wr, data),
            Batch::Ru(ru) => ru.post_send(wr, data),
        }
    }

    /// Takes back every request of this batch.
    pub fn abort(&mut self) {
        match &mut self.0 {
            Batch::Roce { roce, start } => roce.take_back(*start),
            Batch::Ru(ru) => ru.sends.withdraw(),
        }
    }

    #[inline]
    pub fn qp(&self) -> &Qp {
        match &self.0 {
            Batch::Roce { roce, .. } => &roce.qp,
            Batch::Ru(ru) => &ru.qp,
        }
    }
}

impl Device {
    pub fn create_qp(self: &Arc<Self>, init: QpInit) -> Result<QueuePair> {
        let engine = &self.engine;
        engine.ensure_working()?;
        ensure!(init.kind != QpType::Ru, EINVAL, "an RU queue pair is not a RoCE one");
        if init.kind == QpType::Ud {
            engine.links.listen_everywhere(Protocol::Roce)?;
        }
        let mut roce = RoceQp::new(Qp::new(0, init)?)?;
        let stations = &mut engine.stations.write().roce;
        // Numbers go round, so that a new QP does not get the last one's late packets. `max_qp`
        // leaves half of them free.
        let number = loop {
            let number = Qpn::in_slot(engine.links.slot, self.next_qp.fetch_add(1, Relaxed));
            if let Some(number) =
                number.map(Qpn::get).filter(|number| !stations.contains_key(number))
            {
                break number;
            }
        };
        roce.qp.number = number;
        let station = Station::new(roce);
        stations.insert(number, station.clone());
        station.notice.introduce(engine);
        Ok(QueuePair::new(self, Home::Roce(station), number))
    }

    pub fn create_ru_qp(self: &Arc<Self>, init: QpInit, ru: RuInit) -> Result<QueuePair> {
        self.engine.ensure_working()?;
        let (station, key, number) = self.engine.add_ru_qp(init, ru)?;
        Ok(QueuePair::new(self, Home::Ru(station, key), number))
    }
}

impl QueuePair {
    fn new(device: &Arc<Device>, home: Home, number: u32) -> Self {
        Self { device: device.clone(), home, number, has_received: false.into() }
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    #[inline]
    fn engine(&self) -> &Engine {
        &self.device.engine
    }

    pub fn modify(&self, attr: &QpAttr, mask: AttrMask) -> Result<()> {
        let engine = self.engine();
        // Packets that are still queued must neither be flushed nor join a later connection.
        let next = mask.contains(AttrMask::STATE).then_some(attr.state);
        if next == Some(QpState::Error)
            || next == Some(QpState::Rtr) && self.has_received.swap(true, Relaxed)
        {
            engine.receive_queued();
        }
        let station = match &self.home {
            Home::Roce(station) => station,
            Home::Ru(station, key) => {
                return station.active.lock().modify_qp(engine, *key, attr, mask);
            }
        };
        // Sockets are opened without the QP's lock, since that can take a while.
        let (_, peer) = with(station, |active| active.roce.qp.plan(attr, mask))?;
        if let Some(peer) = peer.filter(|_| mask.contains(AttrMask::AV)) {
            engine.links.listen(Protocol::Roce, peer.src, Some(peer.dst))?;
        }
        let visit = engine.visit();
        let turns = with(station, |active| -> Result<_> {
            let plan = active.roce.qp.plan(attr, mask)?;
            let settled = active.settle_debts(engine);
            active.roce.modify(plan, mask);
            Ok([settled, active.reconnect(engine), active.transmit(visit, false)])
        })?;
        turns.into_iter().for_each(|turns| Turns::give(turns, visit));
        Ok(())
    }

    pub fn inspect<T>(&self, look: impl FnOnce(&Qp) -> T) -> T {
        match &self.home {
            Home::Roce(station) => with(station, |active| {
                active.roce.refresh_attr();
                look(&active.roce.qp)
            }),
            Home::Ru(station, key) => look(&station.active.lock().endpoint.qp(*key).qp),
        }
    }

    /// Lets `post` add requests, and then transmits them.
    #[inline]
    pub fn post_send<T>(&self, post: impl FnOnce(&mut SendBatch<'_>) -> T) -> T {
        let engine = self.engine();
        let station = match self.home {
            Home::Roce(ref station) => station,
            Home::Ru(ref station, key) => {
                let mut ru = station.active.lock();
                let outcome = post(&mut SendBatch(Batch::Ru(ru.endpoint.qp(key))));
                ru.after_post(engine, key);
                return outcome;
            }
        };
        let (outcome, turns) = with(station, |active| {
            let start = active.roce.mark();
            let outcome = post(&mut SendBatch(Batch::Roce { roce: &mut active.roce, start }));
            let count = (active.roce.mark() - start) as u32;
            (outcome, if count > 0 { active.after_post(engine, count) } else { None })
        });
        if turns.is_some() {
            Turns::give(turns, engine.visit());
        }
        outcome
    }

    #[inline]
    pub fn post_receive<T>(&self, post: impl FnOnce(&mut Qp) -> T) -> T {
        match &self.home {
            Home::Roce(station) => with(station, |active| post(&mut active.roce.qp)),
            Home::Ru(station, key) => post(&mut station.active.lock().endpoint.qp(*key).qp),
        }
    }

    pub fn attach_mr(&self, mr: &Mr) -> Result<()> {
        self.with_ru(|ru| ru.attach(mr))
    }

    pub fn detach_mr(&self, mr: &Mr) -> Result<()> {
        self.with_ru(|ru| ru.detach(mr))
    }

    fn with_ru(&self, action: impl FnOnce(&RuQp) -> Result<()>) -> Result<()> {
        let Home::Ru(station, key) = &self.home else {
            bail!(EINVAL, "QP {:#x} is not RU", self.number)
        };
        action(station.active.lock().endpoint.qp(*key))
    }

    pub fn attach_multicast(&self, gid: [u8; 16]) -> Result<()> {
        let kind = self.inspect(|qp| qp.kind);
        ensure!(
            kind == QpType::Ud,
            EINVAL,
            "QP {:#x} is {kind:?}; only UD can join a group",
            self.number
        );
        self.engine().attach(ip::address_of(gid), self.number)
    }

    pub fn detach_multicast(&self, gid: [u8; 16]) -> Result<()> {
        self.engine().detach(ip::address_of(gid), self.number)
    }

    /// EBUSY unless it may be destroyed now.
    pub fn ensure_unused(&self) -> Result<()> {
        let Home::Roce(_) = self.home else { return Ok(()) };
        let (number, groups) = (self.number, self.engine().groups.of(self.number));
        ensure!(groups.is_empty(), EBUSY, "QP {number:#x} is still attached to {groups:?}");
        Ok(())
    }
}

#[inline]
fn with<T>(station: &Station, action: impl FnOnce(&mut Active) -> T) -> T {
    action(station.active.lock().as_mut().expect("only dropping its handle destroys a QP"))
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let engine = self.engine();
        let station = match &self.home {
            Home::Roce(station) => station,
            Home::Ru(station, key) => return engine.remove_ru_qp(station, *key),
        };
        for group in engine.groups.of(self.number) {
            let _ = engine.detach(group, self.number);
        }
        let active = station.active.lock().take();
        if let Some(mut active) = active {
            drop(active.settle_debts(engine));
            Turns::give(active.leave_budget(), engine.visit());
        }
        // Last, so that its number is not reused while its completions are being removed.
        let mut stations = engine.stations.write();
        stations.roce.remove(&self.number);
        station.notice.withdraw(engine);
        drop(stations);
        engine.tidy();
    }
}
