//! How PDCs open, idle and close, and what happens when peers and QPs go away.

use super::*;
use crate::transport::uet::pdc::Pdc;
use std::cell::RefCell;
use std::rc::Rc;

#[test]
fn a_full_address_table_opens_no_pdc_and_an_idle_one_is_small() {
    let mut world = World::pair();
    let device = world.host.address;
    for index in 0..65536 {
        world.job.insert(index, &PeerAttr { ah: world.host.ah_attr(device), qpn: index }).unwrap();
    }
    world.run_ms(1);
    assert_eq!((world.pdcs(0), world.net.sent), (0, 0));

    world.net.faults = HARSH;
    for id in 0..300 {
        world.write((0, 1), id, (0, 2 * MTU), 1 << 20);
        if id % 2 == 0 {
            world.read((0, 1), id, (0, id as usize * 40), 1 << 20);
        }
    }
    world.run_ms(2000);
    assert_eq!(world.completions(0).len(), 450);
    for node in 0..2 {
        let pdcs = &world.node(node).endpoint.table.pdcs;
        let sizes: Vec<_> = pdcs.iter().map(|(_, pdc)| pdc).map(Pdc::size).collect();
        println!("an idle PDC takes {sizes:?} bytes");
        assert!(matches!(sizes[..], [..2048]));
    }
}

#[test]
fn an_idle_pdc_closes_and_a_late_copy_of_its_first_packet_is_not_executed() {
    let mut world = World::pair();
    let first = Rc::new(RefCell::new(None));
    let seen = first.clone();
    world.tap = Box::new(move |datagram, _| {
        seen.borrow_mut().get_or_insert_with(|| datagram.clone());
        true
    });
    world.write((0, 1), 1, (0, 8), 64);
    world.run_ms(4000);
    assert_eq!((world.pdcs(0), world.pdcs(1), world.completions(1).len()), (1, 1, 1));
    world.run_ms(2000);
    assert_eq!((world.pdcs(0), world.pdcs(1)), (0, 0));

    let World { nodes, net, .. } = &mut world;
    nodes[1].as_mut().unwrap().endpoint.handle_packet(
        &first.take().unwrap().packet(),
        net.now,
        net,
    );
    assert_eq!((world.pdcs(1), world.completions(1).len()), (0, 0));
    world.write((0, 1), 2, (0, 8), 64);
    world.run_ms(1);
    assert_eq!(world.statuses(0), [(1, Status::Success), (2, Status::Success)]);
}

#[test]
fn a_dead_peer_fails_its_own_requests_and_delays_no_others() {
    let mut world = World::new(3, 1, Faults::default(), Semantics::default());
    world.open((0, 2));
    world.kill(1);
    (0..100).for_each(|id| world.write((0, 1), id, (0, 10 * MTU), 1 << 20));
    for id in 100..100 + 2 * u64::from(DEPTH) {
        world.write((0, 2), id, (0, 8), 1 << 20);
        world.run_for(Duration::from_micros(10));
        assert_eq!(world.statuses(0), [(id, Status::Success)]);
    }
    world.run_ms(5000);
    assert_eq!(world.statuses(0), Vec::from_iter((0..100).map(|id| (id, Status::RetryExceeded))));

    world.start(1);
    world.write((0, 1), 7, (0, 8), 1 << 20);
    world.run_ms(1);
    assert_eq!(world.statuses(0), [(7, Status::Success)]);
}

#[test]
fn a_read_whose_data_never_comes_fails() {
    let mut world = World::pair();
    world.tap = Box::new(|datagram, _| datagram.bytes.len() < MTU);
    world.read((0, 1), 1, (0, MTU), 1 << 20);
    world.run_ms(9000);
    assert_eq!(world.statuses(0), [(1, Status::RetryExceeded)]);
}

#[test]
fn a_leaving_target_acknowledges_and_has_its_pdcs_closed() {
    let mut world = World::pair();
    world.open((0, 1));
    world.write((0, 1), 1, (0, 8), 64);
    world.run_for(world.net.latency);
    let World { nodes, net, .. } = &mut world;
    let node = nodes[1].as_mut().unwrap();
    node.endpoint.remove_qp(node.qp, net.now, net);
    world.run_ms(1);
    assert_eq!(world.statuses(0), [(1, Status::Success)]);
    assert_eq!((world.pdcs(0), world.pdcs(1)), (0, 0));

    // With no holder of the PIDonFEP, the refusal leaves no state on either side.
    (2..12).for_each(|id| world.write((0, 1), id, (0, 2 * MTU), 64));
    world.run_ms(1);
    assert_eq!(
        world.statuses(0),
        Vec::from_iter((2..12).map(|id| (id, Status::RemoteInvalidRequest)))
    );
    assert_eq!((world.pdcs(0), world.pdcs(1)), (0, 0));
}

fn move_to(world: &mut World, node: usize, states: &[QpState]) {
    for &state in states {
        let Node { endpoint, qp, .. } = world.node(node);
        endpoint.modify_qp(*qp, &QpAttr { state, ..QpAttr::default() }, AttrMask::STATE).unwrap();
        world.run_node(node);
    }
}

#[test]
fn a_flushed_send_gives_the_targets_receive_back() {
    for seed in 0..50 {
        let mut world = World::new(2, seed, HARSH, Semantics::default());
        world.receive(1, 4 << 20, 4 << 20);
        world.send((0, 1), 1, (0, 4 << 20));
        world.send((0, 1), 2, (0, 4 << 20));
        world.run_for(Duration::from_micros(40));
        move_to(&mut world, 0, &[QpState::Error]);
        assert_eq!(world.statuses(0), [(1, Status::Flushed), (2, Status::Flushed)]);
        move_to(&mut world, 0, &[QpState::Reset, QpState::Rts]);
        world.send((0, 1), 3, (0, 8));
        world.run_ms(3000);
        assert_eq!(world.statuses(0), [(3, Status::Success)], "seed {seed}");
        assert!(matches!(world.completions(1)[..], [Completion { immediate: 3, byte_len: 8, .. }]));
    }
}

#[test]
fn a_flushed_send_gives_a_shared_receive_back_to_every_qp() {
    let mut world = World::pair();
    let srq = Srq::new(&world.host.pd, 1, 1, Box::new(drop)).unwrap();
    world.qp(1).qp.srq = Some(srq.clone());
    world.qp(0).qp.srq = Some(srq.clone());
    srq.post(7, &[world.host.sge(4 << 20, 4 << 20)]).unwrap();
    world.send((0, 1), 1, (0, 4 << 20));
    world.run_for(Duration::from_micros(40));
    assert!(!world.qp(0).qp.has_receive());
    move_to(&mut world, 0, &[QpState::Reset, QpState::Rts]);
    world.run_ms(1);
    world.send((1, 0), 2, (0, 8));
    world.run_ms(1);
    assert_eq!(world.statuses(0), [(7, Status::Success)]);
}

#[test]
fn a_target_in_error_flushes_the_receive_that_it_was_filling() {
    let mut world = World::pair();
    world.receive(1, 4 << 20, 4 << 20);
    world.receive(1, 8 << 20, 8);
    world.send((0, 1), 1, (0, 4 << 20));
    world.run_for(Duration::from_micros(40));
    move_to(&mut world, 1, &[QpState::Error]);
    world.run_ms(1);
    assert_eq!(world.statuses(1), [(4 << 20, Status::Flushed), (8 << 20, Status::Flushed)]);
    assert_eq!(world.statuses(0), [(1, Status::RemoteInvalidRequest)]);
}

#[test]
fn more_ordered_pairs_than_pdc_ids_take_turns() {
    const PAIRS: u16 = 400;
    let mut world = World::new(2, 1, Faults::default(), ordered());
    let cq = world.node(1).cq.clone();
    for index in 2..2 + PAIRS {
        let qpn = RuNumber::from_parts(true, index, PID);
        let qp = world.new_qp(qpn, &cq, 0);
        let now = world.net.now;
        world.node(1).endpoint.add_qp(qp, now);
        let operation = Operation::Write { remote: world.host.remote(64), immediate: Some(0) };
        let target = world.target(0, 1, qpn);
        let wr = SendWr { wr_id: 0, flags: SendFlags::empty(), operation, target };
        world.post_wr(0, wr, world.host.sge(0, 8));
    }
    world.run_ms(100);
    assert_eq!(world.statuses(0), [(0, Status::Success); PAIRS as usize]);
    assert_eq!(world.completions(1).len(), usize::from(PAIRS));
}

/// The first packet of a long write from node 0 to node 1, which is kept from it.
fn first_packet(world: &mut World) -> Datagram {
    world.open((0, 1));
    world.write((0, 1), 0, (0, 4 * MTU), 1 << 20);
    world.net.now = world.net.next_arrival();
    let first = world.net.receive().unwrap();
    world.kill(0);
    world.kill(1);
    world.start(1);
    world.tap = Box::new(|_, _| false);
    first
}

/// `original` with other numbers.
fn copy_of(original: &Datagram, spdcid: u16, offset: u16) -> Datagram {
    let mut copy = original.clone();
    rewrite(&mut copy, |pds, ses| {
        let (Pds::Request(pds), uet::Ses::Request(ses)) = (pds, ses) else { panic!() };
        (pds.spdcid, pds.destination) = (spdcid, uet::pds::Destination::Syn { offset });
        (pds.psn, ses.message_id) = (pds.psn + u32::from(offset), offset);
    });
    copy
}

#[test]
fn half_open_pdcs_are_capped_for_each_address_and_in_all_and_then_forgotten() {
    let mut world = World::pair();
    let first = first_packet(&mut world);
    for host in 0..70 {
        for spdcid in 1..=300 {
            let mut datagram = copy_of(&first, spdcid, 0);
            datagram.envelope.src = address(100 + host);
            inject(&mut world, &datagram);
        }
        assert_eq!(world.pdcs(1), (256 * (host + 1)).min(16384));
    }
    world.run_node(1);
    // They are asked to close first.
    world.run_ms(41_000);
    assert_eq!(world.pdcs(1), 0);
}

#[test]
fn unfinished_messages_are_capped() {
    let mut world = World::pair();
    let first = first_packet(&mut world);
    (0..300).for_each(|offset| inject(&mut world, &copy_of(&first, 1, offset)));
    world.net.now = world.net.now + Duration::from_millis(1);
    let answers = std::iter::from_fn(|| world.net.receive());
    let no_room = uet::pds::NackCode::NO_MESSAGE_STATE;
    let refused = answers.filter(|it| matches!(pds(it), Pds::Nack(nack) if nack.code == no_room));
    assert_eq!(refused.count(), 300 - 256);
}
