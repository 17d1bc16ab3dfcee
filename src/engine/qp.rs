//! The program's handle to an RC, UC or UD queue pair.

use super::station::{Active, Station, Turns};
use super::{Device, Engine};
use crate::host::{Result, clock, ensure};
use crate::transport::roce::RoceQp;
use crate::verbs::{AttrMask, Data, Qp, QpAttr, QpInit, QpState, QpType, SendWr};
use crate::wire::ip::{self, Protocol};
use crate::wire::roce::Qpn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Dropping it destroys the QP.
pub struct QueuePair {
    device: Arc<Device>,
    station: Arc<Station>,
    number: u32,
}

/// The requests of one `ibv_post_send` or one `ibv_wr_complete`.
pub struct SendBatch<'a> {
    roce: &'a mut RoceQp,
    start: u64,
}

impl SendBatch<'_> {
    #[inline]
    pub fn post(&mut self, wr: &SendWr, data: Data<'_>) -> Result<()> {
        self.roce.post(wr, data)
    }

    /// Takes back every request of this batch.
    pub fn abort(&mut self) {
        self.roce.take_back(self.start);
    }

    #[inline]
    pub fn qp(&self) -> &Qp {
        &self.roce.qp
    }
}

impl Device {
    pub fn create_qp(self: &Arc<Self>, init: QpInit) -> Result<QueuePair> {
        let engine = &self.engine;
        ensure!(init.kind != QpType::Ru, EINVAL, "an RU queue pair is not a RoCE one");
        if init.kind == QpType::Ud {
            engine.links.listen_everywhere(Protocol::Roce)?;
        }
        let mut qp = Qp::new(0, init)?;
        let mut stations = engine.stations.write();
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
        qp.number = number;
        let station = Arc::new(Station::new(RoceQp::new(qp)?));
        stations.insert(number, station.clone());
        Ok(QueuePair { device: self.clone(), station, number })
    }
}

impl QueuePair {
    pub fn number(&self) -> u32 {
        self.number
    }

    #[inline]
    fn engine(&self) -> &Engine {
        &self.device.engine
    }

    #[inline]
    fn with<T>(&self, action: impl FnOnce(&mut Active) -> T) -> T {
        action(self.station.lock().as_mut().expect("only dropping this handle destroys the QP"))
    }

    pub fn modify(&self, attr: &QpAttr, mask: AttrMask) -> Result<()> {
        let engine = self.engine();
        // Sockets are opened without the QP's lock, since that can take a while.
        let (_, peer) = self.with(|active| active.roce.qp.plan(attr, mask))?;
        if let Some(peer) = peer.filter(|_| mask.contains(AttrMask::AV)) {
            engine.links.listen(Protocol::Roce, peer.src, Some(peer.dst))?;
        }
        let now = clock::now();
        if attr.state == QpState::Error {
            // What has arrived would have been received by a NIC.
            engine.receive(now, true);
        }
        let turns = self.with(|active| -> Result<_> {
            let plan = active.roce.qp.plan(attr, mask)?;
            let settled = active.settle_debts(engine);
            active.roce.modify(plan, mask);
            Ok([settled, active.reconnect(engine), active.transmit(engine, now, false)])
        })?;
        turns.into_iter().for_each(|turns| Turns::give(turns, engine, now));
        Ok(())
    }

    pub fn inspect<T>(&self, look: impl FnOnce(&Qp) -> T) -> T {
        self.with(|active| {
            active.roce.refresh_attr();
            look(&active.roce.qp)
        })
    }

    /// Lets `post` add requests, and then transmits them.
    #[inline]
    pub fn post_send<T>(&self, post: impl FnOnce(&mut SendBatch<'_>) -> T) -> T {
        let engine = self.engine();
        let (outcome, turns) = self.with(|active| {
            let start = active.roce.mark();
            let outcome = post(&mut SendBatch { roce: &mut active.roce, start });
            let count = (active.roce.mark() - start) as u32;
            (outcome, if count > 0 { active.after_post(engine, count) } else { None })
        });
        if turns.is_some() {
            Turns::give(turns, engine, clock::now());
        }
        outcome
    }

    #[inline]
    pub fn post_receive<T>(&self, post: impl FnOnce(&mut Qp) -> T) -> T {
        self.with(|active| post(&mut active.roce.qp))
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
        let (number, groups) = (self.number, self.engine().groups.of(self.number));
        ensure!(groups.is_empty(), EBUSY, "QP {number:#x} is still attached to {groups:?}");
        Ok(())
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let engine = self.engine();
        for group in engine.groups.of(self.number) {
            let _ = engine.detach(group, self.number);
        }
        let active = self.station.lock().take();
        if let Some(mut active) = active {
            drop(active.settle_debts(engine));
            Turns::give(active.leave_budget(), engine, clock::now());
        }
        // Last, so that its number is not reused while its completions are being removed.
        engine.stations.write().remove(&self.number);
    }
}
