//! The UET endpoints at work: joined to the links and a timer, and to the other processes of
//! their address, for which the packets that open a PDC may be meant.

use super::cork::{self, Cork, Verdict};
use super::notice::{Alarm, Notice, Owner};
use super::{Engine, Visit};
use crate::host::claim::Prober;
use crate::host::clock::Time;
use crate::host::sync::Mutex;
use crate::host::{self, Result};
use crate::link::{Capacity, RouteCache, Transmitter};
use crate::transport::uet::{self, Config, Directory, Endpoint, QpKey};
use crate::transport::{Packet, Path};
use crate::verbs::{self, AttrMask, QpAttr, QpInit, RuInit, RuQp};
use crate::wire::Slot;
use crate::wire::ip::{Envelope, Protocol};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

/// The RU queue pairs of one PD, under one lock because they share their PDCs. It outlasts them
/// until those have closed.
pub struct RuStation {
    pub active: Mutex<ActiveRu>,
    pub notice: Arc<Notice>,
}

pub struct ActiveRu {
    pub endpoint: Endpoint,
    route: RouteCache,
    alarm: Alarm,
    cork: Cork,
    /// The slot to which a packet was last relayed.
    last_holder: Option<Slot>,
}

impl RuStation {
    fn new(config: Config, directory: &Arc<Directory>) -> Arc<Self> {
        let active = ActiveRu::new(config, directory);
        Arc::new(Self { notice: active.alarm.notice.clone(), active: Mutex::new(active) })
    }

    /// Has its PDCs with `peer` closed, because another waits for an id. If it is busy, that
    /// one will ask again.
    pub fn give_up_ids(&self, peer: IpAddr, visit: Visit<'_>) {
        if let Some(mut ru) = self.active.try_lock() {
            ru.act(visit, |endpoint, now, out| endpoint.give_up_ids(peer, now, out));
        }
    }
}

impl ActiveRu {
    fn new(config: Config, directory: &Arc<Directory>) -> Self {
        Self {
            endpoint: Endpoint::new(config, directory.clone()),
            route: RouteCache::default(),
            alarm: Alarm::new(&Notice::new(Owner::Ru(config.pid_on_fep))),
            cork: Cork::default(),
            last_holder: None,
        }
    }

    /// One that never has a QP, and so refuses or relays every packet.
    pub fn vacant(directory: &Arc<Directory>) -> Self {
        Self::new(Config::default(), directory)
    }

    /// `transmit` must follow when the packets at hand have been received.
    #[inline]
    pub fn receive(&mut self, visit: Visit<'_>, packet: &Packet<'_>, was_relayed: bool) {
        let (engine, links) = (visit.engine, &visit.engine.links);
        if let Some(pid) = uet::addressee(packet).filter(|&pid| !self.endpoint.has_pid(pid))
            && let Some(holder) = self.holder(engine, pid).filter(|&slot| slot != links.slot)
        {
            // A raw socket has given the holder a copy of its own.
            let Envelope { protocol, src, .. } = packet.envelope;
            if !was_relayed && (protocol == Protocol::UetUdp || links.is_shared_memory(src)) {
                links.relay(holder, packet);
            }
            return;
        }
        self.endpoint.receive(packet, visit.now, &mut visit.transmitter(&mut self.route));
    }

    fn holder(&mut self, engine: &Engine, pid_on_fep: u16) -> Option<Slot> {
        let claim = verbs::pid_claim(&engine.adapter, pid_on_fep);
        self.last_holder = Prober::new().ok()?.holder(&claim, self.last_holder);
        self.last_holder
    }

    /// Sends the requests that have just been posted, or lets them wait for more.
    #[inline]
    pub fn after_post(&mut self, engine: &Engine, qp: QpKey) {
        let now = self.cork.time();
        let count = self.endpoint.posted(qp, now);
        match self.cork.posted(count, now, self.route.is_shared_memory()) {
            Verdict::Send(sending) => {
                self.transmit(engine.visit_at(sending.now));
                self.cork.sent(sending);
            }
            Verdict::StartWaiting(now) => {
                self.alarm.set_for_next_poll(engine, now + cork::WAIT, now);
            }
            Verdict::Wait => {}
        }
    }

    /// Sends what is due and allowed, and sets the timer for what is not.
    #[inline]
    pub fn transmit(&mut self, visit: Visit<'_>) {
        let Visit { engine, now, .. } = visit;
        self.cork.release();
        self.endpoint.run(now, &mut visit.transmitter(&mut self.route));
        self.alarm.set(engine, self.endpoint.deadline(), now);
        if !self.endpoint.has_pdcs() {
            // It would keep the ring of a peer that may be long gone.
            self.route = RouteCache::default();
        }
        if self.endpoint.take_shortage() {
            // Through the dispatcher, since no station may be locked while this one is.
            engine.pdc_shortage.summon(engine);
        }
    }

    /// Does what its timer may have brought the dispatcher here for.
    pub fn catch_up(&mut self, visit: Visit<'_>) {
        self.alarm.take_if_due(visit.now);
        self.transmit(visit);
        self.retire_if_unused(visit.engine);
    }

    fn retire_if_unused(&self, engine: &Engine) {
        let notice = &self.alarm.notice;
        if self.endpoint.is_unused() && !notice.is_gone() {
            let mut stations = engine.stations.write();
            stations.ru.remove(&self.endpoint.pid_on_fep());
            notice.withdraw(engine);
        }
    }

    /// Lets `act` send through the endpoint, after what was held back and before what it causes.
    fn act<T>(
        &mut self,
        visit: Visit<'_>,
        act: impl FnOnce(&mut Endpoint, Time, &mut Transmitter<'_>) -> T,
    ) -> T {
        self.transmit(visit);
        let outcome = act(&mut self.endpoint, visit.now, &mut visit.transmitter(&mut self.route));
        self.transmit(visit);
        outcome
    }

    pub fn modify_qp(
        &mut self,
        engine: &Engine,
        qp: QpKey,
        attr: &QpAttr,
        mask: AttrMask,
    ) -> Result<()> {
        self.act(engine.visit(), |endpoint, _, _| endpoint.modify_qp(qp, attr, mask))
    }

    /// Sends the ACKs that are owed and closes the PDCs, before the process leaves.
    pub fn settle_debts(&mut self, engine: &Engine) {
        self.act(engine.visit(), |endpoint, now, out| endpoint.close_all(now, out));
    }
}

impl Engine {
    /// Returns where the new QP is, and its number.
    pub(super) fn add_ru_qp(
        &self,
        init: QpInit,
        ru: RuInit,
    ) -> Result<(Arc<RuStation>, QpKey, u32)> {
        self.links.listen_everywhere(Protocol::UetUdp)?;
        if self.adapter.info.gids.iter().any(|gid| gid.protocol == Protocol::UetIp) {
            self.links.listen_everywhere(Protocol::UetIp)?;
        }
        let qp = RuQp::new(init, ru, self.links.slot)?;
        let (number, pid_on_fep) = (qp.qp.number, qp.number().pid_on_fep());
        // The table is never held while a station is waited for, so that may retire in between.
        loop {
            let station = self.ru_station(pid_on_fep);
            let mut ru = station.active.lock();
            if !station.notice.is_gone() {
                return Ok((station.clone(), ru.endpoint.add_qp(qp), number));
            }
        }
    }

    fn ru_station(&self, pid_on_fep: u16) -> Arc<RuStation> {
        let mut stations = self.stations.write();
        let station = stations.ru.entry(pid_on_fep).or_insert_with(|| {
            let station = RuStation::new(self.ru_config(pid_on_fep), &self.pdcs);
            station.notice.introduce(self);
            station
        });
        station.clone()
    }

    /// The sockets must be open, for their buffers decide the windows.
    fn ru_config(&self, pid_on_fep: u16) -> Config {
        let (src, mtu) = (self.adapter.info.primary(), self.adapter.info.active_mtu());
        let window = |dst: IpAddr| {
            let protocol = Protocol::UetUdp;
            let envelope =
                Envelope { protocol, src, dst, src_port: 0, traffic_class: 0, hop_limit: 0 };
            self.links.capacity(&Path { envelope, slot: None }).bytes / Capacity::cost(mtu)
        };
        let (local_window, remote_window) = (window(src), window(Ipv4Addr::UNSPECIFIED.into()));
        Config { pid_on_fep, mtu, local_window, remote_window, seed: host::random() }
    }

    pub(super) fn remove_ru_qp(&self, station: &RuStation, key: QpKey) {
        let mut ru = station.active.lock();
        let qp = ru.act(self.visit(), |endpoint, now, out| endpoint.remove_qp(key, now, out));
        ru.retire_if_unused(self);
        drop((ru, qp));
        self.tidy();
    }
}
