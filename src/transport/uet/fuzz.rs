//! The UET fuzz target: the parser, with endpoints on two addresses behind it.

use super::{Config, Directory, Endpoint, Finder, QpKey, syn_claim};
use crate::host::clock::Time;
use crate::transport::Form;
use crate::transport::fuzz::{Guarded, Peers, Script, meddle};
use crate::transport::sim::{Datagram, Network};
use crate::verbs::*;
use crate::wire::uet::{self, Pds, Ses, pds::Rudi, ses::Opcode};
use crate::wire::{Slot, ip::Protocol};
use std::net::IpAddr;
use std::sync::Arc;

const PID: u16 = 5;

struct Pair {
    /// A third is beside the second, with the next PIDonFEP.
    ends: Vec<(Endpoint, QpKey)>,
    finders: [Finder; 2],
    habits: Habits,
    key: Arc<JobKey>,
    memory: Guarded,
}

/// How packets are changed into those of another implementation.
#[derive(Clone, Copy, PartialEq)]
enum Habits {
    Ours,
    /// Its PDCs serve both PIDonFEPs.
    SharedPdc,
    /// Its requests come with a copy in RUDI or UUD.
    Connectionless,
}

fn address(side: usize) -> IpAddr {
    [10, 0, 0, side as u8].into()
}

fn number(side: usize) -> RuNumber {
    RuNumber::from_parts(true, side.min(1) as u16, PID + side as u16 / 2)
}

pub fn run(input: &[u8]) {
    run_with(Form::Packet, (Habits::Ours, false), input);
}

/// The same between processes on one device.
pub fn run_local(input: &[u8]) {
    let mut script = Script(input);
    run_with(script.local_form(), (Habits::Ours, false), script.0);
}

/// The same with another implementation's packets, and with the start PSNs of TSS.
pub fn run_foreign(input: &[u8]) {
    let mut script = Script(input);
    let habits = [Habits::Connectionless, Habits::SharedPdc][script.below(3).min(1)];
    run_with(Form::Packet, (habits, script.below(4) == 1), script.0);
}

fn run_with(best_form: Form, (habits, is_encrypted): (Habits, bool), input: &[u8]) {
    let (script, memory) = (&mut Script(input), Guarded::new(best_form, input));
    let host = &memory.host;
    let attr = JobAttr { id: 42, max_addr_entries: 1, ..JobAttr::default() };
    let key = JobKey::new(&host.pd, &Job::new(host.pd.adapter(), &attr).unwrap()).unwrap();
    let (mut ends, mut directories) = (Vec::new(), Vec::new());
    for end in 0..2 + usize::from(habits == Habits::SharedPdc) {
        let semantics = Semantics {
            mask: SemanticsMask::MSG_ORDER | SemanticsMask::PDU,
            order: if script.flag() { Order::all() } else { Order::empty() },
            max_pdu: 256,
            ..Semantics::default()
        };
        let (number, job_key) = (number(end), Some(key.clone()));
        let init = RuInit { number: Some(number.get()), job_key, semantics, ..RuInit::default() };
        let (slot, window) = (Slot::new(end).unwrap(), 1 + script.below(32) as u32);
        host.pd.forget_pid();
        let qp = RuQp::new(host.qp_init(QpType::Ru, 16), init, slot).unwrap();
        let seed = script.byte();
        let config = Config {
            pid_on_fep: number.pid_on_fep(),
            mtu: 256,
            local_window: window,
            remote_window: window,
            seed: seed.into(),
            clock: (seed & 1).into(),
            is_encrypted,
        };
        directories.push(Arc::new(Directory::new(slot, seed)));
        let mut endpoint = Endpoint::new(config, directories[end.min(1)].clone());
        let qp = endpoint.add_qp(qp, Time(0));
        ends.push((endpoint, qp));
    }
    let finders = [0, 1].map(|side| Finder::new(directories[side].clone()));
    let mut pair = Pair { ends, finders, habits, key, memory };
    meddle(&mut pair, best_form, script);
    assert!(pair.ends.iter().all(|(endpoint, _)| endpoint.table.pdcs.is_empty()), "a PDC is left");
    pair.memory.check();
}

impl Pair {
    fn deliver(&mut self, datagram: &Datagram, network: &mut Network) {
        let (packet, side) = (datagram.packet(), usize::from(datagram.envelope.dst == address(1)));
        drop((syn_claim(&packet), uet::Owner::of(packet.head)));
        let found =
            self.finders[side].endpoint_for(&packet).filter(|_| packet.form == Form::Packet);
        let end = if (side, found) == (1, Some(PID + 1)) { self.ends.len() - 1 } else { side };
        let endpoint = &mut self.ends[end].0;
        if let Some(id) = uet::pds::named_pdc(packet.head).filter(|_| packet.form == Form::Packet) {
            assert_eq!(found.is_some(), endpoint.table.find(packet.envelope.src, id).is_some());
        }
        network.deliver(datagram, endpoint);
    }
}

impl Peers for Pair {
    const HEADERS: usize = uet::MAX_HEADER_LEN;

    fn act(&mut self, script: &mut Script<'_>, now: Time) {
        let end = script.below(self.ends.len());
        let side = end.min(1);
        let &mut (ref mut endpoint, qp) = &mut self.ends[end];
        match script.below(32) {
            0..10 => {
                let (wr_id, sges) = self.memory.receive(script);
                let _ = endpoint.qp(qp).qp.post_receive(wr_id, &sges);
            }
            10..31 if end == side => {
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
        let parsed =
            uet::Packet::parse(&datagram.bytes).ok().filter(|_| self.habits != Habits::Ours);
        let Some(uet::Packet {
            pds: pds @ Pds::Request(_),
            ses: Ses::Request(mut request),
            payload,
        }) = parsed
        else {
            return self.deliver(datagram, network);
        };
        let (habits, is_odd) = (self.habits, request.length % 2 == 1);
        let mut deliver = |pds, request| {
            let bytes = [&uet::headers(&pds, &Ses::Request(request)), payload].concat();
            self.deliver(&Datagram { bytes, ..datagram.clone() }, network);
        };
        if habits == Habits::Connectionless {
            let rudi = Rudi { is_response: false, ecn_marked: false, retransmitted: false, id: 1 };
            deliver(if is_odd { Pds::Uud } else { Pds::Rudi(rudi) }, request);
        } else if request.opcode == Opcode::NO_OP {
            request.key = 0;
        } else {
            request.pid_on_fep += u16::from(is_odd);
        }
        deliver(pds, request);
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

#[test]
fn forged_packets_of_other_implementations_do_no_harm() {
    crate::transport::fuzz::replay("uet-foreign", run_foreign);
}
