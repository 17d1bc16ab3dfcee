//! The device's UET endpoint at work: joined to the links and a timer, and to the other processes
//! of its address, for which the packets that open a PDC may be meant.

use super::Engine;
use super::cork::{self, Cork, Verdict};
use super::timers::{Alarm, Timer};
use crate::host::claim::Prober;
use crate::host::clock::{self, Time};
use crate::host::{self, Result};
use crate::link::{Capacity, RouteCache, Transmitter};
use crate::transport::uet::{self, Config, Endpoint, QpKey};
use crate::transport::{Packet, Path};
use crate::verbs::{self, AttrMask, QpAttr, QpInit, RuInit, RuQp};
use crate::wire::Slot;
use crate::wire::ip::{Envelope, Protocol};
use std::net::{IpAddr, Ipv4Addr};

/// All RU queue pairs of the device, under one lock because they share their PDCs.
pub struct RuStation {
    pub endpoint: Endpoint,
    route: RouteCache,
    alarm: Alarm,
    cork: Cork,
    /// The slot to which a packet was last relayed.
    last_holder: Option<Slot>,
}

impl RuStation {
    pub fn new(slot: Slot, mtu: u32) -> Self {
        // The windows are set with the first QP, when the sockets are open.
        let config = Config { slot, mtu, local_window: 1, remote_window: 1, seed: host::random() };
        Self {
            endpoint: Endpoint::new(config),
            route: RouteCache::default(),
            alarm: Alarm::default(),
            cork: Cork::default(),
            last_holder: None,
        }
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
                engine.cork(Timer::Ru);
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
    }

    pub fn on_timer(&mut self, engine: &Engine, now: Time) {
        self.alarm.ring(now);
        self.transmit(engine, now);
    }

    #[inline]
    fn arm(&mut self, engine: &Engine, deadline: Time, now: Time) {
        if let Some(deadline) = self.alarm.set(deadline, now) {
            engine.schedule(Timer::Ru, deadline);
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

    pub fn remove_qp(&mut self, engine: &Engine, qp: QpKey) -> RuQp {
        self.act(engine, |endpoint, now, out| endpoint.remove_qp(qp, now, out))
    }

    /// Sends the ACKs that are owed and closes the PDCs, before the process leaves.
    pub fn settle_debts(&mut self, engine: &Engine) {
        self.act(engine, |endpoint, now, out| endpoint.close_all(now, out));
    }
}

impl Engine {
    /// Returns the new QP's key and number.
    pub(super) fn add_ru_qp(&self, init: QpInit, ru: RuInit) -> Result<(QpKey, u32)> {
        let (links, info) = (&self.links, &self.adapter.info);
        links.listen_everywhere(Protocol::UetUdp)?;
        if info.gids.iter().any(|gid| gid.protocol == Protocol::UetIp) {
            links.listen_everywhere(Protocol::UetIp)?;
        }
        let window = |dst: IpAddr| {
            let (protocol, src) = (Protocol::UetUdp, info.primary());
            let envelope =
                Envelope { protocol, src, dst, src_port: 0, traffic_class: 0, hop_limit: 0 };
            links.capacity(&Path { envelope, slot: None }).bytes / Capacity::cost(info.active_mtu())
        };
        let (local, elsewhere) = (window(info.primary()), window(Ipv4Addr::UNSPECIFIED.into()));

        let qp = RuQp::new(init, ru, links.slot)?;
        let (number, endpoint) = (qp.qp.number, &mut self.ru.lock().endpoint);
        endpoint.set_windows(local, elsewhere);
        Ok((endpoint.add_qp(qp), number))
    }
}
