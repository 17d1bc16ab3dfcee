//! Packets that other implementations send and we do not.

use super::*;
use crate::wire::uet::pds::{self, ControlKind, Destination, NackCode, Subject};
use crate::wire::uet::ses::{self, Opcode, ReturnCode};
use crate::wire::uet::{Psn, Ses};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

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
    world.open((0, 1));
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
        endpoint.handle_packet(&datagram.packet(), net.now, net);
        net.drive(endpoint);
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
    // The other direction is still at the PSN of the opening.
    let closing = answers(0, ControlKind::CLOSE_REQUEST, start - 2, 0);
    assert!(acks(&closing[0], start - 2) && is(&closing[1], ControlKind::CLOSE), "{closing:?}");
}

/// Gives some packets of node 0's write with an immediate another opcode, and counts the completions
/// of node 1, which has no receive.
fn completions_after(opcode: Opcode, len: usize, is_chosen: fn(&ses::Request) -> bool) -> usize {
    let mut world = World::pair();
    world.open((0, 1));
    world.tap = Box::new(move |datagram, _| {
        rewrite(datagram, |_, ses| {
            if let Ses::Request(request) = ses {
                if let ses::Position::First { header_data } = &mut request.position {
                    *header_data = Some(7);
                }
                request.opcode = if is_chosen(request) { opcode } else { request.opcode };
            }
        });
        true
    });
    world.write((0, 1), 1, (0, len), 2 * MTU);
    world.run_ms(10);
    world.statuses(1).len()
}

#[test]
fn only_a_whole_write_completes_without_a_receive() {
    assert_eq!(completions_after(Opcode::WRITE, 2 * MTU, |_| true), 1);
    assert_eq!(completions_after(Opcode::NO_OP, 8, |_| true), 0);
    assert_eq!(completions_after(Opcode::NO_OP, 2 * MTU, |request| request.last), 0);
    assert_eq!(completions_after(Opcode::NO_OP, 2 * MTU, |request| !request.last), 0);
}

/// The code and the data of each response, by message.
type Responses = BTreeMap<u16, (ReturnCode, Vec<u8>)>;

/// Makes each write of node 0 an atomic, whose extension and operands are the write's data.
fn as_atomics(world: &mut World, opcode: Opcode) -> Rc<RefCell<Responses>> {
    const OPENING: u16 = 1;
    let responses = Rc::new(RefCell::new(BTreeMap::new()));
    let log = responses.clone();
    world.tap = Box::new(move |datagram, _| {
        let uet::Packet { ses, payload, .. } = uet::Packet::parse(&datagram.bytes).unwrap();
        if let Ses::Data(ses::Data { code, read_id: id, .. })
        | Ses::Response(ses::Response { code, message_id: id, .. }) = ses
            && id != OPENING
        {
            log.borrow_mut().entry(id).or_insert((code, payload.to_vec()));
        }
        rewrite(datagram, |_, ses| {
            if let Ses::Request(request) = ses
                && request.opcode == Opcode::WRITE
            {
                (request.opcode, request.length) = (opcode, request.length - 4);
            }
        });
        true
    });
    responses
}

const ADD_THREE: [u8; 12] = [2, 7, 2, 0, 0, 0, 0, 0, 0, 0, 0, 3];
const WORD: usize = 4096;

#[test]
fn each_sum_is_executed_once() {
    for (seed, opcode) in (0..20).zip([Opcode::ATOMIC, Opcode::FETCHING_ATOMIC].repeat(10)) {
        let mut world = World::new(2, seed, HARSH, Semantics::default());
        let responses = as_atomics(&mut world, opcode);
        world.host.write(0, &ADD_THREE);
        (0..50).for_each(|id| world.write((0, 1), id, (0, ADD_THREE.len()), WORD));
        world.run_ms(3900);
        assert_eq!(world.host.read(WORD, 8), 150u64.to_ne_bytes(), "seed {seed}");
        if opcode == Opcode::FETCHING_ATOMIC {
            let fetched: BTreeSet<_> = responses.take().into_values().map(|(_, old)| old).collect();
            let expected = (0..50u64).map(|count| (3 * count).to_be_bytes().to_vec());
            assert_eq!(fetched, expected.collect(), "seed {seed}");
        }
    }
}

#[test]
fn a_word_is_swapped_only_if_equal_and_other_atomics_are_refused() {
    let swap = |compare: u128, swap: u128| {
        [&[0x0d, 7, 2, 0][..], &compare.to_be_bytes(), &swap.to_be_bytes()].concat()
    };
    let changed = |at: usize, byte| [&ADD_THREE[..at], &[byte], &ADD_THREE[at + 1..]].concat();
    let fetched = |old: u64| (ReturnCode::OK, old.to_be_bytes().to_vec());
    let mut world = World::pair();
    let responses = as_atomics(&mut world, Opcode::FETCHING_ATOMIC);
    for (request, address, response) in [
        (swap(1, 7), WORD, fetched(0)),
        (swap(0, 9), WORD, fetched(0)),
        (swap(0, 7), WORD, fetched(9)),
        (changed(0, 4), WORD, (ReturnCode::ATOMIC_OPERATION, vec![])),
        (changed(1, 0x0b), WORD, (ReturnCode::ATOMIC_DATATYPE, vec![])),
        (changed(0, 0x0d), WORD, (ReturnCode::ATOMIC_SIZE, vec![])),
        (ADD_THREE.to_vec(), WORD + 4, (ReturnCode::ATOMIC_UNALIGNED, vec![])),
        (ADD_THREE.to_vec(), 1 << 30, (ReturnCode::BAD_ADDRESS, vec![])),
    ] {
        world.host.write(0, &request);
        world.write((0, 1), 1, (0, request.len()), address);
        world.run_ms(1);
        assert_eq!(responses.take().pop_last().unwrap().1, response);
    }
    assert_eq!(world.host.read(WORD, 16), [9u64, 0].map(u64::to_ne_bytes).concat());
}
