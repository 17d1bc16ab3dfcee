//! Carrying out the faults that a process or its host is given while it runs.

use super::control::{Roce, Ru, Xrc, state_name};
use super::endpoint::{Endpoint, EndpointId};
use super::host::Host;
use super::{Device, Engine, QueuePair};
use crate::host::log::warning;
use crate::host::tuning::FAULT_LOCK_WAIT;
use crate::host::{Result, clock, ensure, error};
use crate::link::fault::{self, Fault, Injection, Qps};
use crate::transport::roce::RoceQp;
use crate::transport::uet::{self, QpKey};
use crate::verbs::{AttrMask, Event, Qp, QpAttr, QpState, RequestFault, RuNumber};

const OWN_WISH: &str = "as the program asks";

/// What a device keeps of the faults that it has been given.
#[derive(Default)]
pub struct Standing {
    /// The number of the last of its host's.
    seen: u64,
    for_new_qps: Vec<Fault>,
}

/// For the devices that the calling process has open.
pub fn inject_here(injection: &Injection) -> Result<()> {
    let devices = Device::all_open();
    fault::combine(devices.iter().map(|device| device.engine.inject(injection, OWN_WISH)))
        .unwrap_or_else(|| Err(error!(ENODEV, "this process has no device open")))
}

impl QueuePair {
    /// For its device alone, since QPs of two devices can have one number.
    pub fn inject(&self, fault: Fault) -> Result<()> {
        self.engine().inject(&fault.into(), OWN_WISH)
    }

    pub(super) fn take_standing_faults(&self) {
        let engine = self.engine();
        engine.platform.faults.lock().for_new_qps.retain(|fault| match *fault {
            Fault::Request { qps, nth, fault } => {
                self.add_fault(nth, fault);
                qps == Qps::All
            }
            Fault::Packets { ref faults, .. } => {
                engine.links.set_packet_faults(Some(self.number()), &faults.faults, faults.seed);
                false
            }
            _ => false,
        });
    }
}

impl Engine<Host> {
    /// `why` says who asks, for the messages.
    pub(super) fn inject(&self, injection: &Injection, why: &str) -> Result<()> {
        let (name, wanted) = (&self.adapter.info.name, injection.device.as_deref());
        ensure!(injection.is_for(name), ENODEV, "it has {name} open, not {}", wanted.unwrap_or(""));
        self.carry_out(&injection.fault, &mut self.platform.faults.lock(), why)
    }

    /// Takes the faults that its host in a cluster has been given since the last call.
    pub(super) fn follow_host_faults(&self) -> Result<()> {
        let (name, standing) = (&self.adapter.info.name, &mut *self.platform.faults.lock());
        let outcome = fault::unseen_on_this_host(standing.seen).and_then(|unseen| {
            let mut outcome = Ok(());
            for (number, injection) in unseen {
                standing.seen = number;
                if injection.is_for(name) {
                    outcome = outcome.and(self.carry_out(
                        &injection.fault,
                        standing,
                        "by a fault of its host",
                    ));
                }
            }
            outcome
        });
        outcome.inspect_err(|error| warning!("{name} misses a fault of its host: {error}"))
    }

    fn carry_out(&self, fault: &Fault, standing: &mut Standing, why: &str) -> Result<()> {
        standing.for_new_qps.retain(|earlier| !fault.replaces(earlier));
        match *fault {
            Fault::Port { is_down } => self.hold_port_down(is_down, why),
            Fault::FailQp(Qps::One(number)) => {
                if !self.fail_xrc_qps(|open| open == number, why)? {
                    self.with_qp(number, |qp| qp.fail(why))?;
                }
            }
            Fault::FailQp(_) => {
                let mut has_failed = self.fail_xrc_qps(|_| true, why)?;
                self.with_each_qp(|qp| has_failed |= qp.fail(why).is_ok())?;
                ensure!(has_failed, ENOENT, "{} has no QP in use", self.adapter.info.name);
            }
            Fault::Request { qps: Qps::One(number), nth, fault } => self.with_qp(number, |qp| {
                qp.add_fault(nth, fault);
                Ok(())
            })?,
            Fault::Request { qps: Qps::All, nth, fault: each } => {
                standing.for_new_qps.push(fault.clone());
                self.with_each_qp(|qp| qp.add_fault(nth, each))?;
            }
            Fault::Request { qps: Qps::Next, .. } | Fault::Packets { qps: Qps::Next, .. } => {
                standing.for_new_qps.push(fault.clone());
            }
            // While we are inside the QP, it cannot be destroyed and leave its faults behind.
            Fault::Packets { qps: Qps::One(number), ref faults } => self.with_qp(number, |_| {
                self.links.set_packet_faults(Some(number), &faults.faults, faults.seed);
                Ok(())
            })?,
            Fault::Packets { qps: Qps::All, ref faults } => {
                self.links.set_packet_faults(None, &faults.faults, faults.seed);
            }
            Fault::Partition(ref addresses) => {
                self.links.cut_off(addresses);
                // Each NIC of a host has one.
                let plain = addresses.iter().filter(|it| it.is_ipv4()).map(ToString::to_string);
                if let list @ [_, ..] = &plain.collect::<Vec<_>>()[..] {
                    warning!(
                        "{}: a partition cuts it off from {}",
                        self.adapter.info.name,
                        list.join(", ")
                    );
                }
            }
            Fault::Clear => {
                self.hold_port_down(false, why);
                self.links.reset_packet_faults();
                self.with_each_qp(|mut qp| qp.qp().faults.clear())?;
            }
        }
        Ok(())
    }

    /// Of the receive QPs that the program has open. Returns whether any was in use.
    fn fail_xrc_qps(&self, is_meant: impl Fn(u32) -> bool, why: &str) -> Result<bool> {
        let mut has_failed = false;
        self.patiently(EndpointId::Xrc, |it: &mut Xrc| {
            it.change(self, |receiver, _| {
                for number in receiver.opened().into_iter().filter(|&number| is_meant(number)) {
                    if receiver.fail_qp(number) {
                        warning!("QP {number:#x} fails, {why}");
                        has_failed = true;
                    }
                }
            })
        })?;
        Ok(has_failed)
    }

    /// Like `with_endpoint`, but outwaits a thread that has only lost its CPU inside the QP.
    fn patiently<T: 'static, R>(
        &self,
        id: EndpointId,
        mut look: impl FnMut(&mut Endpoint<T, Host>) -> R,
    ) -> Result<Option<R>> {
        let deadline = clock::now() + FAULT_LOCK_WAIT;
        loop {
            match self.with_endpoint(id, &mut look) {
                Err(_) if clock::now() < deadline => {}
                outcome => return outcome,
            }
        }
    }

    /// What has been posted leaves before `action`, and what that causes after it.
    fn with_qp(&self, number: u32, mut action: impl FnMut(AnyQp<'_>) -> Result<()>) -> Result<()> {
        let absent = || error!(ENOENT, "{} has no QP {number:#x}", self.adapter.info.name);
        ensure!(
            !self.knows_xrc_qp(number),
            EINVAL,
            "QP {number:#x} is an XRC receive QP, which can only be failed, by a user, while it is in use"
        );
        let on_roce = |it: &mut Roce| it.change(self, |roce, _| action(AnyQp::Roce(roce)));
        if let Some(outcome) = self.patiently(EndpointId::Qp(number), on_roce)? {
            return outcome;
        }
        let on_ru = |it: &mut Ru| {
            it.change(self, |ru, _| {
                let (key, _) =
                    ru.qps().find(|(_, it)| it.qp.number == number).ok_or_else(absent)?;
                action(AnyQp::Ru(ru, key))
            })
        };
        let id = EndpointId::Ru(RuNumber::new(number).map_err(|_| absent())?.pid_on_fep());
        self.patiently(id, on_ru)?.ok_or_else(absent)?
    }

    /// The same for all QPs. One that a thread is stalled in does not keep it from the others.
    fn with_each_qp(&self, mut action: impl FnMut(AnyQp<'_>)) -> Result<()> {
        let outcomes = self.endpoint_ids().into_iter().map(|id| match id {
            EndpointId::Qp(_) => self.patiently(id, |it: &mut Roce| {
                it.change(self, |roce, _| action(AnyQp::Roce(roce)))
            }),
            EndpointId::Xrc | EndpointId::Cm | EndpointId::Stray => Ok(None),
            EndpointId::Ru(_) => self.patiently(id, |it: &mut Ru| {
                it.change(self, |ru, _| {
                    let keys: Vec<_> = ru.qps().map(|(key, _)| key).collect();
                    keys.into_iter().for_each(|key| action(AnyQp::Ru(ru, key)));
                })
            }),
        });
        outcomes.collect::<Vec<_>>().into_iter().try_for_each(|outcome| outcome.map(drop))
    }
}

enum AnyQp<'a> {
    Roce(&'a mut RoceQp),
    Ru(&'a mut uet::Endpoint, QpKey),
}

impl AnyQp<'_> {
    fn qp(&mut self) -> &mut Qp {
        match self {
            Self::Roce(roce) => &mut roce.qp,
            Self::Ru(ru, key) => &mut ru.qp(*key).qp,
        }
    }

    fn add_fault(self, nth: u64, fault: RequestFault) {
        match self {
            Self::Roce(roce) => roce.add_fault(nth, fault),
            Self::Ru(ru, key) => ru.qp(key).add_fault(nth, fault),
        }
    }

    /// Fails it as a NIC does after an internal error.
    fn fail(mut self, why: &str) -> Result<()> {
        let qp = self.qp();
        let (number, state) = (qp.number, qp.state());
        let can_fail = !matches!(state, QpState::Reset | QpState::Error);
        ensure!(can_fail, EINVAL, "QP {number:#x} is in {}", state_name(state));
        warning!("QP {number:#x} fails, {why}");
        qp.raise(Event::QpFatal);
        let attr = QpAttr { state: QpState::Error, ..qp.attr };
        match self {
            Self::Roce(roce) => roce.modify((attr, roce.qp.peer), AttrMask::STATE),
            Self::Ru(ru, key) => ru.modify_qp(key, &attr, AttrMask::STATE)?,
        }
        Ok(())
    }
}
