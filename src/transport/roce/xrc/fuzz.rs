//! The XRC fuzz target: a send QP, and two processes that share its receive QP.

use super::Receiver;
use crate::host::clock::Time;
use crate::host::mapping::Mapping;
use crate::transport::Form;
use crate::transport::fuzz::{Guarded, Peers, Script, meddle};
use crate::transport::roce::RoceQp;
use crate::transport::roce::fuzz::{connected_attr, post_any};
use crate::transport::sim::{Datagram, Network};
use crate::verbs::xrc::{DomainId, Members, Placeholders, ReceiveQp, Table};
use crate::verbs::{AttrMask, Qp, QpAttr, QpState, QpType, Srq, Target};
use crate::wire::roce::{self, Srqn, XrcEth};
use crate::wire::{Slot, local};
use std::sync::Arc;

const SEND_QP: u32 = 10;
const OURS: DomainId = DomainId([1, 1]);
/// The process and the domain of each SRQ.
const SRQS: [(usize, DomainId); 4] = [(0, OURS), (1, OURS), (1, OURS), (0, DomainId([2, 2]))];

struct Domain {
    sender: RoceQp,
    receivers: [Receiver; 2],
    /// As it is once it is connected.
    qp: ReceiveQp,
    srqs: [(Arc<Srq>, Srqn); SRQS.len()],
    memory: Guarded,
}

pub fn run(input: &[u8]) {
    let script = &mut Script(input);
    let best_form = if script.flag() { script.local_form() } else { Form::Packet };
    let memory = Guarded::new(best_form, input);
    let (host, adapter) = (&memory.host, memory.host.pd.adapter());
    let shared = Arc::new(Mapping::private(Table::BYTES).unwrap());
    let mut receivers = [0, 1].map(|slot| {
        let table = Table::join(Members::new(adapter, 0), Slot::new(slot).unwrap(), shared.clone());
        Receiver::new(table.unwrap().into(), Placeholders::new(adapter).unwrap().into(), 0)
    });
    let srqs = SRQS.map(|(process, domain)| {
        let srq = Srq::new(&host.pd, 16, 4, Box::new(drop)).unwrap();
        (srq.clone(), receivers[process].add_srq(srq, host.cq.clone(), domain).unwrap())
    });
    let number = receivers[0].table.create(OURS, QpAttr::default(), || 1).unwrap();
    receivers[0].open(number, Arc::new(Box::new(drop)));

    let peer = Some(host.ah_attr(host.address).resolve(adapter).unwrap());
    let psn = 0xff_ffff - u32::from(script.byte());
    let mut sender = RoceQp::new(Qp::new(host.qp_init(QpType::XrcSend, 16)).unwrap()).unwrap();
    assert!(sender.qp.take_number(SEND_QP));
    sender.modify((connected_attr(number, psn, script), peer), AttrMask::SQ_PSN);
    let qp = ReceiveQp { number, domain: OURS, attr: connected_attr(SEND_QP, psn, script), peer };
    let mut domain = Domain { sender, receivers, qp, srqs, memory };
    domain.move_through(&[QpState::Init, QpState::Rtr]);
    meddle(&mut domain, best_form, script);
    domain.memory.check();
}

impl Domain {
    fn move_through(&mut self, states: &[QpState]) {
        let (receiver, mut qp) = (&mut self.receivers[0], self.qp);
        for &state in states {
            let from = receiver.table.entry(qp.number).progress().state;
            qp.attr.state = state;
            assert!(receiver.replace(from, &qp));
        }
    }
}

impl Peers for Domain {
    const HEADERS: usize = roce::MAX_HEADERS_LEN + 12;

    fn act(&mut self, script: &mut Script<'_>, _: Time) {
        // Seldom the last.
        let index = script.below(32) * 3 / 31;
        let (srq, number) = &self.srqs[index];
        match script.below(64) {
            0..24 => {
                let (wr_id, sges) = self.memory.receive(script);
                let _ = srq.post(wr_id, &sges);
            }
            24 => self.move_through(&[QpState::Error]),
            25 => self.move_through(&[QpState::Reset, QpState::Init, QpState::Rtr]),
            26 => self.move_through(&[QpState::Rts]),
            27 => self.receivers[SRQS[index].0].remove_srq(*number),
            _ => post_any(&mut self.sender, Target::Srq(*number), &mut self.memory, script),
        }
    }

    fn receive(&mut self, datagram: &Datagram, network: &mut Network) {
        let head = datagram.packet().head;
        let srq = match datagram.form {
            Form::Packet => XrcEth::of(head).map(XrcEth::srq),
            _ => (local::addressee(head).filter(|addressee| addressee & local::XRC_REQUEST != 0))
                .and(head.get(size_of::<local::RoceDescriptor>()..).and_then(<[u8]>::first_chunk))
                .map(|&word| Srqn::new(u32::from_ne_bytes(word))),
        };
        match srq.map(|srq| usize::from(srq.slot().number() % 2)) {
            Some(process) => network.deliver(datagram, &mut self.receivers[process]),
            None => network.deliver(datagram, &mut self.sender),
        }
    }

    fn run(&mut self, network: &mut Network) -> Time {
        let of_receivers = self.receivers.each_mut().map(|receiver| network.drive(receiver));
        of_receivers.into_iter().fold(network.drive(&mut self.sender), Time::min)
    }
}

#[test]
fn forged_requests_do_no_harm() {
    crate::transport::fuzz::replay("xrc", run);
}
