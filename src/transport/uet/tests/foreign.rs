//! Packets that other implementations send and we do not.

use super::*;
use crate::wire::uet::pds::{self, ControlKind, Destination, NackCode, Subject};
use crate::wire::uet::ses::Opcode;
use crate::wire::uet::{Psn, Ses};
use std::cell::RefCell;
use std::rc::Rc;

fn rewrite(datagram: &mut Datagram, change: impl FnOnce(&mut Pds, &mut Ses)) {
    let mut packet = uet::Packet::parse(&datagram.bytes).unwrap();
    change(&mut packet.pds, &mut packet.ses);
    datagram.bytes = [&uet::headers(&packet.pds, &packet.ses), packet.payload].concat();
}

/// Its ACKs have no SACK and no RETX, its long sends are deferrable, and its reads lack EOM.
#[test]
fn the_habits_of_the_reference_implementation() {
    const LEN: usize = 30 * MTU;
    for seed in 0..20 {
        let mut world = World::new(2, seed, HARSH, Semantics::default());
        world.tap = Box::new(|datagram, _| {
            rewrite(datagram, |pds, ses| match (pds, ses) {
                (Pds::Ack(ack), _) => (ack.state, ack.retransmitted) = (None, false),
                (_, Ses::Request(request)) if request.opcode == Opcode::SEND => {
                    (request.opcode, request.buffer_offset) = (Opcode::DEFERRABLE_SEND, 7 << 32);
                }
                (_, Ses::Request(request)) if request.opcode == Opcode::READ => {
                    request.last = false
                }
                _ => {}
            });
            true
        });
        world.host.write(0, &bytes(seed, LEN));
        world.receive(1, LEN, LEN);
        world.send((0, 1), 1, (0, LEN));
        world.write((0, 1), 2, (0, LEN), 2 * LEN);
        world.read((0, 1), 3, (3 * LEN, LEN), 0);
        world.run_ms(3900);
        assert_eq!(world.statuses(0), [1, 2, 3].map(|id| (id, Status::Success)), "seed {seed}");
        assert!(world.host.read(LEN, 3 * LEN) == bytes(seed, LEN).repeat(3), "seed {seed}");
    }
}

#[test]
fn each_control_packet_gets_its_answer() {
    let mut world = World::pair();
    let seen = Rc::new(RefCell::new(Vec::new()));
    let log = seen.clone();
    world.tap = Box::new(move |datagram, _| {
        log.borrow_mut().push(datagram.clone());
        true
    });
    world.write((0, 1), 1, (0, 8), 64);
    world.run_ms(1);
    let [to_target, to_initiator] = &seen.take()[..] else { panic!("a request and its ACK") };
    let Pds::Ack(pds::Ack { cack_psn: start, spdcid, dpdcid, .. }) = pds(to_initiator) else {
        panic!("an ACK")
    };

    // Hands one end a control packet, and gives what that end sends back.
    let mut answers = |node: usize, kind, psn, payload| -> Vec<Pds> {
        let (mut datagram, ids) = match node {
            0 => (to_initiator.clone(), (spdcid, dpdcid)),
            _ => (to_target.clone(), (dpdcid, spdcid)),
        };
        let control = Pds::Control(pds::Control {
            kind,
            mode: pds::Mode::Rud,
            retransmitted: false,
            ack_requested: true,
            probe_opaque: 77,
            psn,
            spdcid: ids.0,
            destination: Destination::Pdc(ids.1),
            payload,
        });
        datagram.bytes = uet::headers(&control, &Ses::None).to_vec();
        let World { nodes, net, .. } = &mut world;
        let endpoint = &mut nodes[node].as_mut().unwrap().endpoint;
        endpoint.receive(&datagram.packet(), net.now, net);
        endpoint.run(net.now, net);
        net.now = net.now + net.latency;
        std::iter::from_fn(|| net.receive()).map(|answer| pds(&answer)).collect()
    };
    let acks =
        |answer: &Pds, psn| matches!(answer, Pds::Ack(ack) if ack.subject == Subject::Packet(psn));
    let nacks = |answer: &Pds, code| matches!(answer, Pds::Nack(nack) if nack.code == code);
    let is = |answer: &Pds, kind| matches!(answer, Pds::Control(control) if control.kind == kind);

    assert!(acks(&answers(1, ControlKind::ACK_REQUEST, start, 1)[0], start));
    assert!(nacks(&answers(1, ControlKind::ACK_REQUEST, start + 1, 1)[0], NackCode::NOT_RECEIVED));
    assert!(acks(&answers(1, ControlKind::NOOP, start + 2, 0)[0], start + 2));
    let [Pds::Ack(pds::Ack { subject, state: Some(state), .. })] =
        answers(1, ControlKind::PROBE, Psn(0), (start + 1).0)[..]
    else {
        panic!("an ACK_CC")
    };
    assert_eq!(subject, Subject::Probe { opaque: 77 });
    assert_eq!(state.sack >> (start + 1).since(state.sack_base), 0b10);
    assert!(acks(&answers(1, ControlKind::NOOP, start + 1, 0)[0], start + 1));
    assert!(acks(&answers(1, ControlKind::CLOSE, start + 3, 0)[0], start + 3));
    assert!(nacks(&answers(1, ControlKind::CLOSE, start + 3, 0)[0], NackCode::UNKNOWN_PDC));

    assert!(is(&answers(0, ControlKind::CLEAR_REQUEST, Psn(0), start.0)[0], ControlKind::CLEAR));
    let closing = answers(0, ControlKind::CLOSE_REQUEST, start, 0);
    assert!(acks(&closing[0], start) && is(&closing[1], ControlKind::CLOSE), "{closing:?}");
}
