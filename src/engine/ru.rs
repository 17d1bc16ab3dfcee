//! The UET endpoints at work: joined to the links and a timer, and to the other processes of
//! their address, for which the packets that open a PDC may be meant.

use super::Engine;
use super::cork::{self, Cork, Verdict};
use super::timers::{Alarm, Timer};
use crate::host::claim::Prober;
use crate::host::clock::{self, Time};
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
    pub endpoint: Endpoint,
    timer: Timer,
    route: RouteCache,
    alarm: Alarm,
    cork: Cork,
    /// The slot to which a packet was last relayed.
    last_holder: Option<Slot>,
    /// It is leaving the engine's table, and must get no QP.
    is_retired: bool,
}

pub type SharedRuStation = Arc<Mutex<RuStation>>;

impl RuStation {
    fn new(config: Config, directory: &Arc<Directory>) -> Self {
        Self {
            endpoint: Endpoint::new(config, directory.clone()),
            timer: Timer::Ru(config.pid_on_fep),
            route: RouteCache::default(),
            alarm: Alarm::default(),
            cork: Cork::default(),
            last_holder: None,
            is_retired: false,
        }
    }

    /// One that never has a QP, and so refuses or relays every packet.
    pub fn vacant(directory: &Arc<Directory>) -> Self {
        Self::new(Config::default(), directory)
    }

    /// `transmit` must follow when the packets at hand have been received.
    #[inline]
    pub fn receive(&mut self, engine: &Engine, packet: &Packet<'_>, was_relayed: bool, now: Time) {
        let links = &engine.links;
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
        self.endpoint.receive(packet, now, &mut Transmitter::new(links, &mut self.route, now));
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
                self.transmit(engine, sending.now);
                self.cork.sent(sending);
            }
            Verdict::StartWaiting(now) => {
                engine.cork(self.timer);
                self.arm(engine, now + cork::WAIT, now);
            }
            Verdict::Wait => {}
        }
    }

    /// Sends what is due and allowed, and sets the timer for what is not.
    #[inline]
    pub fn transmit(&mut self, engine: &Engine, now: Time) {
        self.cork.release();
        self.endpoint.run(now, &mut Transmitter::new(&engine.links, &mut self.route, now));
        self.arm(engine, self.endpoint.deadline(), now);
        if !self.endpoint.has_pdcs() {
            // It would keep the ring of a peer that may be long gone.
            self.route = RouteCache::default();
        }
        if self.endpoint.take_shortage() {
            // From a timer, since no station may be locked while this one is.
            engine.schedule(Timer::PdcIds, now);
        }
    }

    #[inline]
    fn arm(&mut self, engine: &Engine, deadline: Time, now: Time) {
        if let Some(deadline) = self.alarm.set(deadline, now) {
            engine.schedule(self.timer, deadline);
        }
    }

    /// Lets `act` send through the endpoint, after what was held back and before what it causes.
    fn act<T>(
        &mut self,
        engine: &Engine,
        act: impl FnOnce(&mut Endpoint, Time, &mut Transmitter<'_>) -> T,
    ) -> T {
        let now = clock::now();
        self.transmit(engine, now);
        let mut out = Transmitter::new(&engine.links, &mut self.route, now);
        let outcome = act(&mut self.endpoint, now, &mut out);
        drop(out);
        self.transmit(engine, now);
        outcome
    }

    pub fn modify_qp(
        &mut self,
        engine: &Engine,
        qp: QpKey,
        attr: &QpAttr,
        mask: AttrMask,
    ) -> Result<()> {
        self.act(engine, |endpoint, _, _| endpoint.modify_qp(qp, attr, mask))
    }

    /// Sends the ACKs that are owed and closes the PDCs, before the process leaves.
    pub fn settle_debts(&mut self, engine: &Engine) {
        self.act(engine, |endpoint, now, out| endpoint.close_all(now, out));
    }
}

impl Engine {
    /// Returns where the new QP is, and its number.
    pub(super) fn add_ru_qp(
        &self,
        init: QpInit,
        ru: RuInit,
    ) -> Result<(SharedRuStation, QpKey, u32)> {
        self.links.listen_everywhere(Protocol::UetUdp)?;
        if self.adapter.info.gids.iter().any(|gid| gid.protocol == Protocol::UetIp) {
            self.links.listen_everywhere(Protocol::UetIp)?;
        }
        let qp = RuQp::new(init, ru, self.links.slot)?;
        let (number, config) = (qp.qp.number, self.ru_config(qp.number().pid_on_fep()));
        let new = || Arc::new(Mutex::new(RuStation::new(config, &self.pdcs)));
        // The table is never held while a station is waited for, since that would stop all others.
        loop {
            let station =
                self.stations.write().ru.entry(config.pid_on_fep).or_insert_with(new).clone();
            let mut locked = station.lock();
            if !locked.is_retired {
                return Ok((station.clone(), locked.endpoint.add_qp(qp), number));
            }
            drop(locked);
            self.retire_if_unused(&station, config.pid_on_fep);
        }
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

    pub(super) fn remove_ru_qp(&self, station: &SharedRuStation, key: QpKey) {
        let qp = station.lock().act(self, |endpoint, now, out| endpoint.remove_qp(key, now, out));
        self.retire_if_unused(station, qp.number().pid_on_fep());
    }

    pub(super) fn on_ru_timer(&self, pid_on_fep: u16, now: Time) {
        let Some(station) = self.stations.read().ru.get(&pid_on_fep).cloned() else { return };
        let mut locked = station.lock();
        locked.alarm.ring(now);
        locked.transmit(self, now);
        drop(locked);
        self.retire_if_unused(&station, pid_on_fep);
    }

    fn retire_if_unused(&self, station: &SharedRuStation, pid_on_fep: u16) {
        let mut locked = station.lock();
        if !locked.endpoint.is_unused() {
            return;
        }
        locked.is_retired = true;
        drop(locked);
        let mut stations = self.stations.write();
        if stations.ru.get(&pid_on_fep).is_some_and(|listed| Arc::ptr_eq(listed, station)) {
            stations.ru.remove(&pid_on_fep);
            self.timers.owner_left(|timer| stations.has_owner_of(timer));
        }
    }

    pub(super) fn ru_stations(&self) -> Vec<SharedRuStation> {
        self.stations.read().ru.values().cloned().collect()
    }

    /// Has every PDC with one peer closed, because another waits for an id.
    pub(super) fn reclaim_pdc_ids(&self) {
        let Some(peer) = self.pdcs.shortage() else { return };
        for station in self.ru_stations() {
            station.lock().act(self, |endpoint, now, out| endpoint.give_up_ids(peer, now, out));
        }
    }
}
