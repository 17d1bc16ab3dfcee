//! The program's handle to a queue pair of any type.

use super::endpoint::{Endpoint, EndpointId, Shared};
use super::host::Host;
use super::xrc::SharedQp;
use super::{Device, Engine, Platform};
use crate::host::log::debug;
use crate::host::sync::Mutex;
use crate::host::tuning::PDC_TRIM;
use crate::host::{Result, bail, clock, ensure};
use crate::link::Links;
use crate::transport::roce::RoceQp;
use crate::transport::uet::{self, QpKey};
use crate::transport::{Path, packet_cost};
use crate::verbs::xrc::is_receive_qp;
use crate::verbs::{
    AttrMask, Data, Mr, Qp, QpAttr, QpInit, QpState, QpType, RequestFault, RuInit, RuNumber, RuQp,
    SendWr, Sge,
};
use crate::wire::ip::{Envelope, Protocol};
use crate::wire::roce::Qpn;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Programs choose their ranks as PIDonFEPs, so no RoCE number looks like an RU one with these.
const LOW_PIDS: u16 = 1024;

/// Dropping it destroys the QP.
pub struct QueuePair<P: Platform = Host> {
    driver: Driver<P>,
    device: Arc<Device<P>>,
    number: u32,
    /// Whether it has ever been in RTR.
    has_received: AtomicBool,
    /// An XRC receive QP is there, and its driver never runs.
    shared: Option<SharedQp<P>>,
}

enum Driver<P: Platform> {
    Roce(Shared<RoceQp, P>),
    Ru(Shared<uet::Endpoint, P>, QpKey),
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

    /// The same for a send or a write with one SGE and no immediate, on any type but UD. After false,
    /// `post` has to decide.
    #[inline(always)]
    pub fn try_post(&mut self, wr: &SendWr, sge: Sge) -> bool {
        match &mut self.0 {
            Batch::Roce { roce, .. } => roce.try_post(wr, sge),
            Batch::Ru(ru) => ru.try_post_send(wr, sge),
        }
    }

    /// Takes back every request of this batch.
    pub fn abort(&mut self) {
        match &mut self.0 {
            Batch::Roce { roce, start } => roce.take_back(*start),
            Batch::Ru(ru) => ru.sends.withdraw(&ru.qp),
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

impl<P: Platform> Device<P> {
    pub fn create_qp(self: &Arc<Self>, init: QpInit) -> Result<QueuePair<P>> {
        let engine = &self.engine;
        engine.ensure_working()?;
        let is_apart = matches!(init.kind, QpType::Ru | QpType::XrcRecv);
        ensure!(!is_apart, EINVAL, "{} needs more than a PD and CQs", init.kind.name());
        if init.kind == QpType::Ud {
            engine.listen_everywhere(Protocol::Roce)?;
        }
        let mut roce = RoceQp::new(Qp::new(init)?)?;
        // Numbers go round, so that a new QP does not get the last one's late packets. `max_qp`
        // leaves a fifth of them free.
        let numbers = std::iter::repeat_with(|| {
            Qpn::in_slot(engine.links.slot(), engine.next_qp.fetch_add(1, Relaxed))
        });
        let number = (numbers.flatten().map(Qpn::get))
            .find(|&number| {
                number as u16 % RuNumber::PIDS >= LOW_PIDS
                    && !is_receive_qp(number)
                    && roce.qp.take_number(number)
            })
            .expect("it is endless");
        let id = EndpointId::Qp(number);
        let endpoint = Arc::new(Mutex::new(Endpoint::new(roce, id, &engine.this)));
        engine.worker.lock().endpoints.insert(id, endpoint.clone());
        Ok(QueuePair::new(self, Driver::Roce(endpoint), number))
    }

    pub fn create_ru_qp(self: &Arc<Self>, init: QpInit, ru: RuInit) -> Result<QueuePair<P>> {
        let engine = &self.engine;
        engine.ensure_working()?;
        engine.listen_everywhere(Protocol::UetUdp)?;
        if engine.adapter.info.has_native_uet {
            // A process that has dropped root since can still use UDP.
            match engine.listen_everywhere(Protocol::UetIp) {
                Err(error) if error.errno() == libc::EPERM => debug!("{error}"),
                outcome => outcome?,
            }
        }
        let qp = RuQp::new(init, ru, engine.links.slot())?;
        let (number, pid_on_fep) = (qp.qp.number, qp.number().pid_on_fep());
        // The worker is never held while an endpoint is waited for, so that may retire in between.
        loop {
            let shared = engine.ru_endpoint(pid_on_fep);
            let mut endpoint = shared.lock();
            if !endpoint.is_retired {
                let driver = Driver::Ru(
                    shared.clone(),
                    endpoint.transport.add_qp(qp, engine.platform.now()),
                );
                drop(endpoint);
                return Ok(QueuePair::new(self, driver, number));
            }
        }
    }
}

impl<P: Platform> Engine<P> {
    /// The sockets must be open, for their buffers decide the windows.
    fn ru_endpoint(&self, pid_on_fep: u16) -> Shared<uet::Endpoint, P> {
        let mut worker = self.worker.lock();
        if let Some(known) = worker.ru_endpoints.get(&pid_on_fep) {
            return known.clone();
        }
        let (src, mtu) = (self.adapter.info.primary(), self.adapter.info.active_mtu());
        let window = |dst: IpAddr| {
            let envelope = Envelope {
                protocol: Protocol::UetUdp,
                src,
                dst,
                src_port: 0,
                traffic_class: 0,
                hop_limit: 0,
            };
            self.links.capacity(&Path { envelope, slot: None }) / packet_cost(mtu)
        };
        let (local_window, remote_window) = (window(src), window(Ipv4Addr::UNSPECIFIED.into()));
        let config = uet::Config {
            pid_on_fep,
            mtu,
            local_window,
            remote_window,
            seed: self.platform.random(),
            clock: clock::identity(),
            is_encrypted: self.encrypts_uet,
        };
        let (id, transport) =
            (EndpointId::Ru(pid_on_fep), uet::Endpoint::new(config, self.pdcs.clone()));
        let endpoint = Arc::new(Mutex::new(Endpoint::new(transport, id, &self.this)));
        worker.endpoints.insert(id, endpoint.clone());
        worker.ru_endpoints.insert(pid_on_fep, endpoint.clone());
        endpoint
    }
}

impl<P: Platform> QueuePair<P> {
    fn new(device: &Arc<Device<P>>, driver: Driver<P>, number: u32) -> Self {
        let qp = Self {
            device: device.clone(),
            driver,
            number,
            has_received: false.into(),
            shared: None,
        };
        P::after_creating(&qp);
        qp
    }

    pub(super) fn of_xrc(device: &Arc<Device<P>>, roce: RoceQp, shared: SharedQp<P>) -> Self {
        let (number, engine) = (roce.qp.number, &device.engine.this);
        let driver =
            Driver::Roce(Arc::new(Mutex::new(Endpoint::new(roce, EndpointId::Stray, engine))));
        // Another user may have connected it before.
        Self {
            device: device.clone(),
            driver,
            number,
            has_received: true.into(),
            shared: Some(shared),
        }
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    #[inline]
    pub(super) fn engine(&self) -> &Engine<P> {
        &self.device.engine
    }

    pub fn modify(&self, attr: &QpAttr, mask: AttrMask) -> Result<()> {
        let engine = self.engine();
        // Packets that are still queued must neither be flushed nor join a later connection.
        let next = mask.contains(AttrMask::STATE).then_some(attr.state);
        if next == Some(QpState::Error)
            || next == Some(QpState::Rtr) && self.has_received.swap(true, Relaxed)
        {
            engine.after_arrivals(|_| ());
        }
        let endpoint = match &self.driver {
            Driver::Roce(endpoint) => endpoint,
            Driver::Ru(endpoint, key) => {
                return endpoint.lock().change(engine, |ru, _| ru.modify_qp(*key, attr, mask));
            }
        };
        if let Some(shared) = &self.shared {
            return shared.modify(endpoint, attr, mask);
        }
        // Sockets are opened without the QP's lock, since that can take a while.
        let (_, peer) = endpoint.lock().transport.qp.plan(attr, mask)?;
        if let Some(peer) = peer.filter(|_| mask.contains(AttrMask::AV)) {
            engine.links.listen(Protocol::Roce, peer.src, Some(peer.dst))?;
        }
        endpoint
            .lock()
            .change(engine, |roce, _| roce.qp.plan(attr, mask).map(|plan| roce.modify(plan, mask)))
    }

    /// Has the `nth` request from now meet a fault.
    pub(super) fn add_fault(&self, nth: u64, fault: RequestFault) {
        match &self.driver {
            Driver::Roce(endpoint) => endpoint.lock().transport.add_fault(nth, fault),
            Driver::Ru(endpoint, key) => endpoint.lock().transport.qp(*key).add_fault(nth, fault),
        }
    }

    pub fn inspect<T>(&self, look: impl FnOnce(&Qp) -> T) -> T {
        match &self.driver {
            Driver::Roce(endpoint) => {
                let roce = &mut endpoint.lock().transport;
                match &self.shared {
                    Some(shared) => _ = shared.refresh(&mut roce.qp),
                    None => roce.refresh_attr(),
                }
                look(&roce.qp)
            }
            Driver::Ru(endpoint, key) => look(&endpoint.lock().transport.qp(*key).qp),
        }
    }

    /// Lets `post` add requests, and then transmits them.
    #[inline(always)]
    pub fn post_send<T>(&self, post: impl FnOnce(&mut SendBatch<'_>) -> T) -> T {
        match self.driver {
            Driver::Roce(ref endpoint) => {
                let mut endpoint = endpoint.lock();
                let start = endpoint.transport.mark();
                let outcome =
                    post(&mut SendBatch(Batch::Roce { roce: &mut endpoint.transport, start }));
                endpoint.post(self.engine(), |roce| roce.posted(start));
                outcome
            }
            Driver::Ru(ref endpoint, key) => {
                let mut endpoint = endpoint.lock();
                let outcome = post(&mut SendBatch(Batch::Ru(endpoint.transport.qp(key))));
                let (engine, batch_time) = (self.engine(), endpoint.batch_time());
                let now = || batch_time.unwrap_or_else(|| engine.platform.now());
                endpoint.post(engine, |ru| ru.posted(key, now));
                outcome
            }
        }
    }

    #[inline(always)]
    pub fn post_receive<T>(&self, post: impl FnOnce(&mut Qp) -> T) -> T {
        let (mut roce, mut ru);
        post(match &self.driver {
            Driver::Roce(endpoint) => {
                roce = endpoint.lock();
                &mut roce.transport.qp
            }
            Driver::Ru(endpoint, key) => {
                ru = endpoint.lock();
                &mut ru.transport.qp(*key).qp
            }
        })
    }

    pub fn attach_mr(&self, mr: &Mr) -> Result<()> {
        self.with_ru(|ru| ru.attach(mr))
    }

    pub fn detach_mr(&self, mr: &Mr) -> Result<()> {
        self.with_ru(|ru| ru.detach(mr))
    }

    fn with_ru(&self, action: impl FnOnce(&mut RuQp) -> Result<()>) -> Result<()> {
        let Driver::Ru(endpoint, key) = &self.driver else {
            bail!(EINVAL, "QP {:#x} is not RU", self.number)
        };
        action(endpoint.lock().transport.qp(*key))
    }

    pub fn attach_multicast(&self, gid: [u8; 16]) -> Result<()> {
        let kind = self.inspect(|qp| qp.kind);
        ensure!(
            kind == QpType::Ud,
            EINVAL,
            "QP {:#x} is {kind:?}; only UD can join a group",
            self.number
        );
        self.engine().attach(gid, self.number)
    }

    pub fn detach_multicast(&self, gid: [u8; 16]) -> Result<()> {
        self.engine().detach(self.engine().adapter.address_of(gid), self.number)
    }

    /// EBUSY unless it may be destroyed now.
    pub fn ensure_unused(&self) -> Result<()> {
        let (number, groups) = (self.number, self.engine().groups.of(self.number));
        ensure!(groups.is_empty(), EBUSY, "QP {number:#x} is still attached to {groups:?}");
        Ok(())
    }
}

impl<P: Platform> Drop for QueuePair<P> {
    fn drop(&mut self) {
        let (engine, now) = (self.engine(), self.engine().platform.now());
        match &self.driver {
            _ if self.shared.is_some() => return,
            Driver::Roce(endpoint) => {
                for group in engine.groups.of(self.number) {
                    let _ = engine.detach(group, self.number);
                }
                engine.worker.lock().remove(EndpointId::Qp(self.number));
                endpoint.lock().transmit(engine, now);
            }
            Driver::Ru(endpoint, key) => {
                let mut endpoint = endpoint.lock();
                endpoint.transmit(engine, now);
                let (ru, mut cx) = endpoint.context(engine, now, true);
                let qp = ru.remove_qp(*key, now, &mut cx);
                drop(cx);
                endpoint.transmit(engine, now);
                drop(endpoint);
                // So that the worker lets go of the endpoint, if this was its last use.
                engine.schedule(EndpointId::Ru(qp.number().pid_on_fep()), now + PDC_TRIM);
            }
        }
        P::after_destroying(engine, self.number);
    }
}
