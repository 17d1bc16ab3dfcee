//! The UET fuzz target: the parser, with a pair of endpoints behind it.

use super::{Config, Directory, Endpoint, Finder, QpKey, syn_claim};
use crate::host::clock::Time;
use crate::transport::Form;
use crate::transport::fuzz::{Guarded, Peers, Script, meddle};
use crate::transport::sim::{Datagram, Network};
use crate::verbs::*;
use crate::wire::{Slot, ip::Protocol, uet};
use std::net::IpAddr;
use std::sync::Arc;

const PID: u16 = 5;

struct Pair {
    ends: [(Endpoint, QpKey); 2],
    finders: [Finder; 2],
    key: Arc<JobKey>,
    memory: Guarded,
}

fn address(side: usize) -> IpAddr {
    [10, 0, 0, side as u8].into()
}

fn number(side: usize) -> RuNumber {
    RuNumber::from_parts(true, side as u16, PID)
}

pub fn run(input: &[u8]) {
    run_with(Form::Packet, input);
}

/// The same between processes on one device.
pub fn run_local(input: &[u8]) {
    let mut script = Script(input);
    run_with(script.local_form(), script.0);
}

fn run_with(best_form: Form, input: &[u8]) {
    let (script, memory) = (&mut Script(input), Guarded::new(best_form));
    let host = &memory.host;
    let attr = JobAttr { id: 42, max_addr_entries: 1, ..JobAttr::default() };
    let key = JobKey::new(&host.pd, &Job::new(host.pd.adapter(), &attr).unwrap()).unwrap();
    let ends = [0, 1].map(|side| {
        let semantics = Semantics {
            mask: SemanticsMask::MSG_ORDER | SemanticsMask::PDU,
            order: if script.flag() { Order::all() } else { Order::empty() },
            max_pdu: 256,
            ..Semantics::default()
        };
        let (number, job_key) = (Some(number(side).get()), Some(key.clone()));
        let init = RuInit { number, job_key, semantics, ..RuInit::default() };
        let (slot, window) = (Slot::new(side).unwrap(), 1 + script.below(32) as u32);
        let qp = RuQp::new(host.qp_init(QpType::Ru, 16), init, slot).unwrap();
        let seed = script.byte();
        let config = Config {
            pid_on_fep: PID,
            mtu: 256,
            local_window: window,
            remote_window: window,
            seed: seed.into(),
            clock: (seed & 1).into(),
            is_encrypted: seed & 6 == 0,
        };
        let mut endpoint = Endpoint::new(config, Arc::new(Directory::new(slot, seed)));
        let qp = endpoint.add_qp(qp, Time(0));
        (endpoint, qp)
    });
    let finders = ends.each_ref().map(|(end, _)| Finder::new(end.table.directory.clone()));
    let mut pair = Pair { ends, finders, key, memory };
    meddle(&mut pair, best_form, script);
    assert!(pair.ends.iter().all(|(endpoint, _)| endpoint.table.pdcs.is_empty()), "a PDC is left");
    pair.memory.check();
}

impl Peers for Pair {
    const HEADERS: usize = uet::MAX_HEADER_LEN;

    fn act(&mut self, script: &mut Script<'_>, now: Time) {
        let side = script.below(2);
        let &mut (ref mut endpoint, qp) = &mut self.ends[side];
        match script.below(32) {
            0..10 => {
                let (wr_id, sges) = self.memory.receive(script);
                let _ = endpoint.qp(qp).qp.post_receive(wr_id, &sges);
            }
            10..31 => {
                let vector = AddressVector {
                    src: address(side),
                    dst: address(1 - side),
                    protocol: Protocol::UetUdp,
                    addressing: Default::default(),
                    traffic_class: 0,
                    hop_limit: 64,
                    flow_label: 0,
                };
                let address = RuAddress::Handle(RuPeer { vector, qpn: number(1 - side) });
                let target = Target::Job { address, jkey: self.key.value() };
                let (wr_id, operation, sge) = self.memory.send(script);
                let wr = SendWr { wr_id, flags: SendFlags::empty(), operation, target };
                if endpoint.qp(qp).post_send(&wr, Data::Sges(&[sge])).is_ok() {
                    self.memory.note_posted();
                    endpoint.posted(qp, || now);
                }
            }
            _ => {
                endpoint.fail_qp(qp);
                // A reset would take them away.
                self.memory.take_completions();
                for state in [QpState::Reset, QpState::Rts] {
                    let attr = QpAttr { state, ..QpAttr::default() };
                    endpoint.modify_qp(qp, &attr, AttrMask::STATE).unwrap();
                }
            }
        }
    }

    fn receive(&mut self, datagram: &Datagram, network: &mut Network) {
        let (packet, side) = (datagram.packet(), usize::from(datagram.envelope.dst == address(1)));
        drop((syn_claim(&packet), uet::Owner::of(packet.head)));
        let endpoint = &mut self.ends[side].0;
        let found = self.finders[side].endpoint_for(&packet);
        if let Some(id) = uet::pds::named_pdc(packet.head).filter(|_| packet.form == Form::Packet) {
            assert_eq!(found, endpoint.table.find(packet.envelope.src, id).map(|_| PID));
        }
        network.deliver(datagram, endpoint);
    }

    fn run(&mut self, network: &mut Network) -> Time {
        self.ends
            .iter_mut()
            .map(|(endpoint, _)| network.drive(endpoint))
            .fold(Time::NEVER, Time::min)
    }
}

#[test]
fn forged_packets_do_no_harm() {
    crate::transport::fuzz::replay("uet", run);
}

#[test]
fn forged_descriptors_do_no_harm() {
    crate::transport::fuzz::replay("uet-local", run_local);
}
