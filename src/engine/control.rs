//! Answering other processes: the device's state, and faults on request.
//!
//! Requests and answers are JSON objects. An answer with the member `error` is a refusal.

use super::Engine;
use super::endpoint::{Endpoint, EndpointId};
use super::host::Host;
use crate::host::log::debug;
use crate::host::{Result, counters, settings};
use crate::link::Links;
use crate::link::fault::{self, Injection};
use crate::transport::roce::RoceQp;
use crate::transport::roce::xrc::Receiver;
use crate::transport::uet;
use crate::verbs::xrc::ReceiveQp;
use crate::verbs::{AddressVector, JobListing, PeerAttr, Qp, QpAttr, QpState, QpType, RuQp};
use serde_json::{Map, Value, json};
use std::sync::OnceLock;

/// Adds to the description of the device with this name. It runs on the progress thread.
pub type Describer = OnceLock<fn(&str, &mut Value)>;

/// What only later modules know. Each sets its own once it has any.
pub static OBJECTS: Describer = OnceLock::new();
pub static CM_IDS: Describer = OnceLock::new();

/// The most entries of a job's table in an answer, which keeps the progress thread from its packets.
const MAX_LISTED_PEERS: usize = 4096;

pub(super) type Roce = Endpoint<RoceQp, Host>;
pub(super) type Ru = Endpoint<uet::Endpoint, Host>;
pub(super) type Xrc = Endpoint<Receiver, Host>;

impl Engine<Host> {
    pub(super) fn answer_requests(&self) {
        for request in self.links.take_requests() {
            let asked: Value = serde_json::from_str(&request.text).unwrap_or_default();
            if request.is_abandoned {
                // We were stopped. Only the faults of our host still count.
                let _ = match asked[fault::FOR_HOST] == true {
                    true => self.obey(&asked, request.pid).map(drop),
                    false => self.follow_host_faults(),
                };
                continue;
            }
            let followed = self.follow_host_faults();
            let answer = match asked["command"].as_str() {
                Some(fault::FOLLOW_HOST) => fault::check_this_host()
                    .and(followed)
                    .map(|()| json!({ "device": self.adapter.info.name })),
                _ => self.obey(&asked, request.pid),
            };
            let mut answer = answer.unwrap_or_else(
                |error| json!({ "error": error.to_string(), "errno": error.errno() }),
            );
            answer["pid"] = std::process::id().into();
            if let Err(error) = request.answer(&answer.to_string()) {
                debug!("cannot answer a request: {error}");
            }
        }
    }

    fn obey(&self, request: &Value, caller: u32) -> Result<Value> {
        let name = &self.adapter.info.name;
        match request["command"].as_str().unwrap_or_default() {
            "stats" => {
                let mut device = self.describe();
                let jobs = self.adapter.jobs.all();
                device["jobs"] = jobs.iter().map(|job| self.describe_job(job)).collect();
                device["pdcs"] = self.describe_pdcs();
                self.count_ring_bytes();
                let counters = counters::snapshot().map(|(name, n)| (name.into(), n.into()));
                Ok(json!({ "counters": counters.collect::<Map<_, _>>(), "device": device }))
            }
            "resources" => {
                let mut device = self.describe();
                OBJECTS.get().inspect(|describe| describe(name, &mut device));
                Ok(device)
            }
            "counters" => Ok(self.report().to_json()),
            _ => {
                let why = format!("as process {caller} asks");
                self.inject(&Injection::from_json(request)?, &why).map(|()| json!({}))
            }
        }
    }

    fn describe_roce(&self, roce: &mut RoceQp) -> Value {
        roce.refresh_attr();
        let qp = describe_qp(&roce.qp, roce.outstanding_sends());
        self.with_connection(qp, &roce.qp.attr, roce.qp.peer)
    }

    /// The receive QPs that the program has open.
    fn describe_xrc(&self, receiver: &Receiver) -> Vec<Value> {
        receiver.publish_messages();
        let find = |number| self.xrc.get()?.table.find(number);
        let describe = |ReceiveQp { number, attr, peer, .. }| {
            let qp = describe_queues((number, QpType::XrcRecv, attr.state), 0, None);
            self.with_connection(qp, &attr, peer)
        };
        receiver.opened().into_iter().filter_map(find).map(describe).collect()
    }

    fn with_connection(&self, mut qp: Value, attr: &QpAttr, peer: Option<AddressVector>) -> Value {
        (qp["sq_psn"], qp["rq_psn"]) = (attr.sq_psn.into(), attr.rq_psn.into());
        if let Some(peer) = peer {
            (qp["peer"], qp["peer_qp"]) = (peer.dst.to_string().into(), attr.dest_qp_num.into());
            qp["link"] = self.links.name_of_link(Some(peer.dst)).into();
            qp["path_mtu"] = attr.mtu().into();
        }
        qp
    }

    fn describe_job(&self, job: &JobListing) -> Value {
        let describe = |(index, PeerAttr { ah, qpn }): (u32, PeerAttr)| {
            let peer = self.adapter.address_of(ah.dgid);
            json!({ "index": index, "peer": peer, "peer_qp": qpn, "gid_index": ah.sgid_index })
        };
        let mut peers = job.peers();
        let table: Vec<_> = peers.by_ref().take(MAX_LISTED_PEERS).map(describe).collect();
        json!({
            "id": job.attr.id,
            "keys": job.keys,
            "max_entries": job.attr.max_addr_entries,
            "entries": table.len() + peers.count(),
            "table": table,
        })
    }

    fn describe_pdcs(&self) -> Value {
        let mut pdcs = Vec::new();
        for id in self.endpoint_ids().into_iter().filter(|id| matches!(id, EndpointId::Ru(_))) {
            let _ = self.with_endpoint(id, |it: &mut Ru| pdcs.extend(it.transport.describe_pdcs()));
        }
        pdcs.sort_by_key(|pdc| (pdc.pid_on_fep, pdc.peer, pdc.role, pdc.peer_pid_on_fep, pdc.id));
        let described = pdcs.into_iter().map(|pdc| {
            let (qp, peer_qp) = pdc.qps.map(|(ours, theirs)| (ours.get(), theirs.get())).unzip();
            json!({
                "id": pdc.id,
                "pid_on_fep": pdc.pid_on_fep,
                "qp": qp,
                "role": pdc.role,
                "mode": format!("{:?}", pdc.mode).to_uppercase(),
                "state": pdc.state,
                "link": self.links.name_of_link(Some(pdc.peer)),
                "peer": pdc.peer,
                "peer_id": pdc.peer_id,
                "peer_pid_on_fep": pdc.peer_pid_on_fep,
                "peer_qp": peer_qp,
                "outstanding": pdc.outstanding,
            })
        });
        described.collect()
    }

    pub(super) fn endpoint_ids(&self) -> Vec<EndpointId> {
        self.worker.lock().endpoints.iter().map(|(id, _)| id).collect()
    }

    fn describe(&self) -> Value {
        let mut qps = Vec::new();
        for id in self.endpoint_ids() {
            // A QP with a stalled thread inside is left out.
            let _ = match id {
                EndpointId::Qp(_) => self.with_endpoint(id, |it: &mut Roce| {
                    qps.push(self.describe_roce(&mut it.transport))
                }),
                EndpointId::Ru(_) => self.with_endpoint(id, |it: &mut Ru| {
                    qps.extend(it.transport.qps().map(|(_, ru)| describe_ru(ru)))
                }),
                EndpointId::Xrc => self
                    .with_endpoint(id, |it: &mut Xrc| qps.extend(self.describe_xrc(&it.transport))),
                EndpointId::Cm | EndpointId::Stray => continue,
            };
        }
        qps.sort_by_key(|qp| qp["number"].as_u64());

        let encryption = settings::get().encryption.as_ref();
        let interface = self.adapter.info.last_seen().interface;
        let mut device = json!({
            "name": self.adapter.info.name,
            "netdev": interface.name,
            "addresses": interface.addresses.iter().map(ToString::to_string).collect::<Value>(),
            "slot": self.links.slot().number(),
            "port": if self.port.is_active() { "active" } else { "down" },
            "local_link": self.links.name_of_link(Some(self.adapter.info.primary())),
            "remote_link": self.links.name_of_link(None),
            "uet_key_mode": encryption.map(|it| format!("{:?}", it.mode).to_lowercase()),
            "qps": qps,
            "cm_ids": [],
        });
        CM_IDS.get().inspect(|describe| describe(&self.adapter.info.name, &mut device));
        device
    }
}

fn describe_ru(ru: &RuQp) -> Value {
    let mut qp = describe_qp(&ru.qp, ru.sends.outstanding() as u64);
    (qp["job_id"], qp["path_mtu"]) = (ru.job_id.into(), ru.mtu().into());
    (qp["jkey"], qp["pid_on_fep"]) = (ru.jkey().into(), ru.number().pid_on_fep().into());
    qp
}

/// It also brings the QP's part of the counters up to date.
fn describe_qp(qp: &Qp, sends: u64) -> Value {
    qp.publish_messages();
    describe_queues((qp.number, qp.kind, qp.state()), sends, qp.posted_receives())
}

fn describe_queues(
    (number, kind, state): (u32, QpType, QpState),
    sends: u64,
    receives: Option<u64>,
) -> Value {
    json!({
        "number": number,
        "type": kind.name(),
        "state": state_name(state),
        "sends": sends,
        "receives": receives,
    })
}

/// As in `IBV_QPS_*`.
pub(super) fn state_name(state: QpState) -> String {
    if state == QpState::Error { "ERR".into() } else { format!("{state:?}").to_uppercase() }
}
