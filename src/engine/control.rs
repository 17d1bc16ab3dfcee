//! Answering other processes: the device's state, and faults on request.
//!
//! Requests and answers are JSON objects. An answer with the member `error` is a refusal.

use super::Engine;
use super::endpoint::{Endpoint, EndpointId};
use super::host::Host;
use crate::host::log::{debug, warning};
use crate::host::{Result, bail, counters, ensure, error};
use crate::link::Links;
use crate::transport::roce::RoceQp;
use crate::transport::uet;
use crate::verbs::{AttrMask, Event, Qp, QpAttr, QpState, RuNumber, RuQp};
use serde_json::{Map, Value, json};
use std::sync::OnceLock;

/// Adds to the description of the device with this name. It runs on the progress thread.
pub type Describer = OnceLock<fn(&str, &mut Value)>;

/// What only later modules know. Each sets its own once it has any.
pub static OBJECTS: Describer = OnceLock::new();
pub static CM_IDS: Describer = OnceLock::new();

type Roce = Endpoint<RoceQp, Host>;
type Ru = Endpoint<uet::Endpoint, Host>;

impl Engine<Host> {
    pub(super) fn answer_requests(&self) {
        for request in self.links.take_requests() {
            let asked = serde_json::from_str(&request.text).unwrap_or_default();
            let answer = self.obey(&asked, request.pid);
            let mut answer = answer.unwrap_or_else(|error| json!({ "error": error.to_string() }));
            answer["pid"] = std::process::id().into();
            if let Err(error) = request.answer(&answer.to_string()) {
                debug!("cannot answer a request: {error}");
            }
        }
    }

    fn obey(&self, request: &Value, caller: u32) -> Result<Value> {
        let name = &self.adapter.info.name;
        let wanted = request["device"].as_str().unwrap_or(name);
        ensure!(wanted == name, ENODEV, "it has {name} open, not {wanted}");
        match request["command"].as_str().unwrap_or_default() {
            "stats" => {
                let device = self.describe();
                self.count_ring_bytes();
                let counters = counters::snapshot().map(|(name, n)| (name.into(), n.into()));
                return Ok(
                    json!({ "counters": counters.collect::<Map<_, _>>(), "device": device }),
                );
            }
            "resources" => {
                let mut device = self.describe();
                OBJECTS.get().inspect(|describe| describe(name, &mut device));
                return Ok(device);
            }
            "counters" => return Ok(self.report().to_json()),
            "port-down" => {
                warning!("{name}: the port goes down, as process {caller} asks");
                self.hold_port_down(true);
            }
            "port-up" => {
                warning!("{name}: the port may come up, as process {caller} asks");
                self.hold_port_down(false);
            }
            "fail-qp" => {
                let number = request["qp"].as_u64().and_then(|number| number.try_into().ok());
                self.fail_qp(number.ok_or_else(|| error!(EINVAL, "no QP was named"))?, caller)?;
            }
            other => bail!(EOPNOTSUPP, "its release of Ferrule has no command '{other}'"),
        }
        Ok(json!({}))
    }

    /// Fails a QP as a NIC does after an internal error.
    fn fail_qp(&self, number: u32, caller: u32) -> Result<()> {
        let absent = || error!(ENOENT, "{} has no QP {number:#x}", self.adapter.info.name);
        let fail_roce = |roce: &mut RoceQp, _| {
            let attr = announce_failure(&mut roce.qp, caller)?;
            roce.modify((attr, roce.qp.peer), AttrMask::STATE);
            Ok(())
        };
        let fail_ru = |ru: &mut uet::Endpoint, _| {
            let (key, _) =
                ru.qps().find(|(_, found)| found.qp.number == number).ok_or_else(absent)?;
            let attr = announce_failure(&mut ru.qp(key).qp, caller)?;
            ru.modify_qp(key, &attr, AttrMask::STATE)
        };
        let id = EndpointId::Qp(number);
        if let Some(outcome) = self.with_endpoint(id, |it: &mut Roce| it.change(self, fail_roce))? {
            return outcome;
        }
        let id = EndpointId::Ru(RuNumber::new(number).map_err(|_| absent())?.pid_on_fep());
        self.with_endpoint(id, |it: &mut Ru| it.change(self, fail_ru))?.ok_or_else(absent)?
    }

    fn describe_roce(&self, roce: &mut RoceQp) -> Value {
        roce.refresh_attr();
        let (mut qp, attr) = (describe_qp(&roce.qp, roce.outstanding_sends()), roce.qp.attr);
        (qp["sq_psn"], qp["rq_psn"]) = (attr.sq_psn.into(), attr.rq_psn.into());
        if let Some(peer) = roce.qp.peer {
            (qp["peer"], qp["peer_qp"]) = (peer.dst.to_string().into(), attr.dest_qp_num.into());
            qp["link"] = self.links.name_of_link(Some(peer.dst)).into();
            qp["path_mtu"] = attr.mtu().into();
        }
        qp
    }

    fn describe(&self) -> Value {
        let ids: Vec<_> = self.worker.lock().endpoints.iter().map(|(id, _)| id).collect();
        let mut qps = Vec::new();
        for id in ids {
            // A QP with a stalled thread inside is left out.
            let _ = match id {
                EndpointId::Qp(_) => self.with_endpoint(id, |it: &mut Roce| {
                    qps.push(self.describe_roce(&mut it.transport))
                }),
                EndpointId::Ru(_) => self.with_endpoint(id, |it: &mut Ru| {
                    qps.extend(it.transport.qps().map(|(_, ru)| describe_ru(ru)))
                }),
                EndpointId::Cm | EndpointId::Stray => continue,
            };
        }
        qps.sort_by_key(|qp| qp["number"].as_u64());

        let interface = self.adapter.info.last_seen().interface;
        let mut device = json!({
            "name": self.adapter.info.name,
            "netdev": interface.name,
            "addresses": interface.addresses.iter().map(ToString::to_string).collect::<Value>(),
            "slot": self.links.slot().number(),
            "port": if self.port.is_active() { "active" } else { "down" },
            "local_link": self.links.name_of_link(Some(self.adapter.info.primary())),
            "remote_link": self.links.name_of_link(None),
            "qps": qps,
            "cm_ids": [],
        });
        CM_IDS.get().inspect(|describe| describe(&self.adapter.info.name, &mut device));
        device
    }
}

/// Tells the user and the program that `qp` fails, and returns its attributes from then on.
fn announce_failure(qp: &mut Qp, caller: u32) -> Result<QpAttr> {
    let (number, state) = (qp.number, qp.state());
    let can_fail = !matches!(state, QpState::Reset | QpState::Error);
    ensure!(can_fail, EINVAL, "QP {number:#x} is in {}", state_name(state));
    warning!("QP {number:#x} fails, as process {caller} asks");
    qp.raise(Event::QpFatal);
    Ok(QpAttr { state: QpState::Error, ..qp.attr })
}

fn describe_ru(ru: &RuQp) -> Value {
    let mut qp = describe_qp(&ru.qp, ru.sends.outstanding() as u64);
    (qp["job_id"], qp["path_mtu"]) = (ru.job_id.into(), ru.mtu().into());
    qp
}

fn describe_qp(qp: &Qp, sends: u64) -> Value {
    json!({
        "number": qp.number,
        "type": format!("{:?}", qp.kind).to_uppercase(),
        "state": state_name(qp.state()),
        "sends": sends,
        "receives": qp.posted_receives(),
    })
}

/// As in `IBV_QPS_*`.
fn state_name(state: QpState) -> String {
    if state == QpState::Error { "ERR".into() } else { format!("{state:?}").to_uppercase() }
}
