//! The RoCE fuzz target: the parser, with a pair of RC, UC or UD queue pairs behind it.

use super::RoceQp;
use crate::host::clock::Time;
use crate::transport::Form;
use crate::transport::fuzz::{Guarded, Peers, Script, meddle};
use crate::transport::sim::{Datagram, Network};
use crate::verbs::{Access, AddressVector, AttrMask, Data, Qp, QpAttr, QpState, QpType};
use crate::verbs::{SendFlags, SendWr, Target};
use crate::wire::local;
use crate::wire::roce::{self, Pkey, Qpn};

const FIRST_QP: u32 = 10;

struct Pair {
    qps: [RoceQp; 2],
    vector: AddressVector,
    memory: Guarded,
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
    let (script, memory) = (&mut Script(input), Guarded::new(best_form, input));
    let host = &memory.host;
    let kind = [QpType::Rc, QpType::Rc, QpType::Uc, QpType::Ud][script.below(4)];
    let vector = host.ah_attr(host.address).resolve(host.pd.adapter()).unwrap();
    let psn = 0xff_ffff - u32::from(script.byte());
    let qps = [0, 1].map(|side| {
        let mut qp = RoceQp::new(Qp::new(host.qp_init(kind, 16)).unwrap()).unwrap();
        assert!(qp.qp.take_number(FIRST_QP + side));
        let attr = connected_attr(FIRST_QP + 1 - side, psn, script);
        let peer = (kind != QpType::Ud).then_some(vector);
        qp.modify((attr, peer), AttrMask::RQ_PSN | AttrMask::SQ_PSN);
        qp
    });
    let mut pair = Pair { qps, vector, memory };
    meddle(&mut pair, best_form, script);
    pair.memory.check();
}

pub(super) fn connected_attr(dest_qp_num: u32, psn: u32, script: &mut Script<'_>) -> QpAttr {
    QpAttr {
        state: QpState::Rts,
        path_mtu: QpAttr::mtu_code(if script.below(16) == 1 { 512 } else { 256 }),
        // A limited member needs extended descriptors, and two cannot talk.
        pkey: if script.below(8) == 1 { Pkey(0x7fff) } else { Pkey::DEFAULT },
        dest_qp_num,
        rq_psn: psn,
        sq_psn: psn,
        access: Access::REMOTE_READ | Access::REMOTE_CHANGE | Access::FLUSH_GLOBAL,
        max_rd_atomic: 4,
        max_dest_rd_atomic: 4,
        min_rnr_timer: 1,
        timeout: 18,
        retry_cnt: 7,
        rnr_retry: 6,
        ..QpAttr::default()
    }
}

pub(super) fn post_any(
    qp: &mut RoceQp,
    target: Target,
    memory: &mut Guarded,
    script: &mut Script<'_>,
) {
    let flags = if script.below(8) == 1 { SendFlags::FENCE } else { SendFlags::empty() };
    let (wr_id, operation, sge) = memory.send(script);
    if qp.post(&SendWr { wr_id, flags, operation, target }, Data::Sges(&[sge])).is_ok() {
        memory.note_posted();
        qp.posted(0);
    }
}

impl Peers for Pair {
    const HEADERS: usize = roce::MAX_HEADERS_LEN + 8;

    fn act(&mut self, script: &mut Script<'_>, _: Time) {
        let qp = &mut self.qps[script.below(2)];
        if script.below(3) == 0 {
            let (wr_id, sges) = self.memory.receive(script);
            let _ = qp.qp.post_receive(wr_id, &sges);
            return;
        }
        let target = match qp.qp.kind {
            QpType::Ud => {
                let (pd, qpn) = (qp.qp.pd.id(), qp.qp.attr.dest_qp_num);
                Target::Datagram { vector: self.vector, pd, qpn, qkey: 0 }
            }
            _ => Target::Connected,
        };
        post_any(qp, target, &mut self.memory, script);
    }

    fn receive(&mut self, datagram: &Datagram, network: &mut Network) {
        let packet = datagram.packet();
        if packet.form == Form::Packet && roce::is_plain_notification(packet.head) {
            return super::handle_without_qp(&packet, &network.peers.clone(), network);
        }
        let number = match packet.form {
            Form::Packet => roce::dest_qp(packet.head).map(Qpn::get),
            _ => local::addressee(packet.head),
        };
        number.inspect(|number| network.deliver(datagram, &mut self.qps[*number as usize % 2]));
    }

    fn run(&mut self, network: &mut Network) -> Time {
        // They share a window and a waker, so each may wake the other.
        network.drive(&mut self.qps[1]);
        self.qps.iter_mut().map(|qp| network.drive(qp)).fold(Time::NEVER, Time::min)
    }
}

#[test]
fn forged_packets_do_no_harm() {
    crate::transport::fuzz::replay("roce", run);
}

#[test]
fn forged_descriptors_do_no_harm() {
    crate::transport::fuzz::replay("roce-local", run_local);
}
