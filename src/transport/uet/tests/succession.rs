//! A target is replaced by another process with its QP number.

use super::*;
use crate::transport::Form;
use crate::wire::uet::pds;
use std::cell::RefCell;
use std::rc::Rc;

#[test]
fn a_restart_between_messages_goes_unnoticed_on_either_side() {
    let mut world = World::pair();
    for (id, restarted) in [(0, 1), (1, 0), (2, 1), (3, 0)] {
        world.write((0, 1), id, (0, 3 * MTU), 1 << 20);
        world.run_ms(1);
        assert_eq!(world.statuses(0), [(id, Status::Success)]);
        assert_eq!(world.completions(1).len(), 1);
        world.kill(restarted);
        world.start(restarted);
    }
}

/// The target is replaced at every moment of a message's life, the PDC's first or a later one.
#[test]
fn no_message_reaches_both_a_process_and_its_successor() {
    let lossy = Faults { loss: 0.2, ..Faults::default() };
    let mut failures = 0;
    for seed in 0..400 {
        let mut world = World::new(2, seed, Faults::default(), Semantics::default());
        if seed % 2 == 1 {
            world.open((0, 1));
        }
        world.net.faults = lossy;
        (0..6).for_each(|id| world.write((0, 1), id, (0, 8), 64));
        world.run_for(Duration::from_micros(seed / 2 % 25));
        let mut delivered = world.completions(1);
        // What it has sent dies with it.
        let killed_at = world.net.now + world.net.latency;
        world.tap =
            Box::new(move |datagram, now| datagram.envelope.src == address(0) || now > killed_at);
        world.kill(1);
        world.start(1);
        world.run_ms(5000);
        delivered.extend(world.completions(1));
        let statuses = world.statuses(0);
        assert_eq!(statuses.len(), 6, "seed {seed}");
        for (id, status) in statuses {
            let times = delivered.iter().filter(|done| done.immediate == id).count();
            assert!(
                times == 1 || (times == 0 && status != Status::Success),
                "seed {seed}: {id} came {times} times"
            );
            failures += usize::from(status != Status::Success);
        }
    }
    assert!((100..2000).contains(&failures), "{failures} failures");
}

#[test]
fn a_message_that_overtook_a_refused_one_is_not_sent_again() {
    let mut world = World::pair();
    world.open((0, 1));
    world.write((0, 1), 1, (0, 8), 64);
    world.net.now = world.net.next_arrival();
    let late = world.net.receive().unwrap();
    world.write((0, 1), 2, (0, 8), 64);
    world.write((0, 1), 3, (0, 8), 64);
    world.run_for(Duration::from_micros(200));
    assert_eq!(world.completions(1).len(), 2);
    world.kill(1);
    world.start(1);
    inject(&mut world, &late);
    world.run_ms(1);
    assert_eq!(world.statuses(0).first(), Some(&(1, Status::RetryExceeded)));
    assert_eq!(world.completions(1), []);
}

/// The successor has another slot, so that what names the old PDC reaches nobody.
fn hide_old_pdc(world: &mut World) {
    let old = world.node(1).endpoint.table.pdcs[0].channel.local_id;
    world.tap = Box::new(move |datagram, _| {
        datagram.envelope.dst != address(1)
            || datagram.form == Form::Packet && pds::named_pdc(&datagram.bytes) != Some(old)
    });
}

#[test]
fn what_is_posted_once_the_successor_is_ready_succeeds() {
    for seed in 0..600 {
        let semantics = if seed % 5 == 0 { ordered() } else { Semantics::default() };
        let mut world = World::new(2, seed, Faults::default(), semantics);
        world.net.best_form = [Form::Packet, Form::Descriptor][seed as usize % 2];
        (0..2).for_each(|_| world.open((0, 1)));
        let old = world.node(1).endpoint.table.pdcs[0].channel.local_id;
        if seed % 4 == 0 {
            hide_old_pdc(&mut world);
        }
        world.net.faults = Faults { loss: 0.2, ..Faults::default() };
        world.kill(1);
        // This one may fail, and then leaves the PDC at any point of its time-outs.
        if seed % 3 == 0 {
            world.write((0, 1), 1, (0, 8), 64);
        }
        let pause = [1, 30, 1000, 3990][world.net.random.usize(..4)] + seed % 20;
        world.run_ms(pause);
        // A successor on another host has a clock of its own.
        world.config.clock = seed % 7;
        world.start(1);
        world.run_for(Duration::from_micros(if world.config.clock == 0 { 1 } else { 1000 }));
        world.write((0, 1), 2, (0, 3 * MTU * (seed as usize / 2 % 2)), 1 << 20);
        world.run_ms(3000);
        let is_hidden =
            world.node(1).endpoint.table.pdcs.iter().any(|(_, it)| it.channel.local_id == old);
        if !is_hidden {
            assert_eq!(world.statuses(0).pop(), Some((2, Status::Success)), "seed {seed}");
            assert_eq!(world.completions(1).iter().filter(|it| it.immediate == 2).count(), 1);
        }
    }
}

#[test]
fn a_successor_in_another_slot_is_found_without_a_time_out() {
    for has_waited in [false, true] {
        let mut world = World::pair();
        world.open((0, 1));
        hide_old_pdc(&mut world);
        world.kill(1);
        if has_waited {
            world.write((0, 1), 1, (0, 8), 64);
        }
        world.run_ms(1000);
        world.start(1);
        world.run_for(Duration::from_micros(1));
        world.write((0, 1), 2, (0, 8), 64);
        world.run_ms(1);
        assert_eq!(world.statuses(0).pop(), Some((2, Status::Success)));
    }
}

#[test]
fn a_target_that_has_forgotten_the_pdc_does_not_get_its_message_again() {
    let mut world = World::pair();
    world.open((0, 1));
    world.write((0, 1), 1, (0, 8), 64);
    world.tap = Box::new(|datagram, _| datagram.envelope.dst == address(1));
    world.run_for(Duration::from_micros(100));
    // The initiator is stopped for longer than its target waits.
    let initiator = world.nodes[0].take();
    world.run_ms(21_000);
    assert_eq!(world.pdcs(1), 0);
    world.nodes[0] = initiator;
    world.tap = Box::new(|_, _| true);
    world.run_node(0);
    world.run_ms(100);
    assert_eq!(world.statuses(0), [(1, Status::RetryExceeded)]);
    assert_eq!(world.completions(1).len(), 1);
}

#[test]
fn a_request_that_finds_the_qp_gone_tries_its_successor_and_keeps_its_place() {
    let mut world = World::new(2, 1, Faults::default(), ordered());
    world.open((0, 1));
    let World { nodes, net, .. } = &mut world;
    let node = nodes[1].as_mut().unwrap();
    net.faults.loss = 1.0;
    node.endpoint.remove_qp(node.qp, net.now, net);
    net.faults.loss = 0.0;
    world.write((0, 1), 1, (0, 8), 64);
    world.run_for(Duration::from_micros(1));
    world.write((0, 1), 2, (0, 8), 64);
    // It comes back between the two.
    world.run_for(world.net.latency - Duration::from_micros(1));
    let cq = world.node(1).cq.clone();
    let (qp, now) = (world.new_qp(number(1), &cq, 1), world.net.now);
    world.node(1).endpoint.add_qp(qp, now);
    world.run_ms(1);
    assert_eq!(world.statuses(0), [(1, Status::Success), (2, Status::Success)]);
    assert_eq!(Vec::from_iter(world.completions(1).iter().map(|it| it.immediate)), [1, 2]);
}

#[test]
fn an_encrypted_pdc_opens_under_loss_and_with_a_late_target() {
    for seed in 0..100 {
        let mut world = World::new(2, seed, HARSH, Semantics::default());
        world.config.is_encrypted = true;
        (0..2).for_each(|node| world.kill(node));
        world.start(0);
        (0..3).for_each(|id| world.write((0, 1), id, (0, 2 * MTU), 1 << 20));
        world.run_ms(25 * seed);
        world.start(1);
        world.run_ms(3000);
        assert_eq!(world.statuses(0), [0, 1, 2].map(|id| (id, Status::Success)), "seed {seed}");
        assert_eq!(world.completions(1).len(), 3);
    }
}

/// It says that there was no successor yet, and is overtaken by a NACK.
#[test]
fn an_old_answer_fails_no_later_request() {
    let mut world = World::pair();
    world.open((0, 1));
    world.kill(1);
    world.start(1);
    let World { nodes, net, .. } = &mut world;
    let node = nodes[1].as_mut().unwrap();
    let qp = node.endpoint.remove_qp(node.qp, net.now, net);
    let answers = Rc::new(RefCell::new(Vec::new()));
    let held = answers.clone();
    world.tap = Box::new(move |datagram, _| {
        held.borrow_mut().extend((datagram.envelope.dst == address(0)).then(|| datagram.clone()));
        datagram.envelope.dst == address(1)
    });
    world.write((0, 1), 1, (0, 8), 64);
    while !answers.borrow().iter().any(|it| matches!(pds(it), Pds::Ack(_))) {
        world.run_for(Duration::from_micros(50));
    }
    let now = world.net.now;
    world.node(1).endpoint.add_qp(qp, now);
    world.run_for(Duration::from_micros(1));
    world.write((0, 1), 2, (0, 8), 64);

    let mut answers = answers.take().split_off(1);
    answers.sort_by_key(|it| matches!(pds(it), Pds::Ack(_)));
    let World { nodes, net, .. } = &mut world;
    answers.iter().for_each(|it| net.deliver(it, &mut nodes[0].as_mut().unwrap().endpoint));
    world.tap = Box::new(|_, _| true);
    world.run_node(0);
    world.run_ms(100);
    assert_eq!(world.statuses(0), [(1, Status::RetryExceeded), (2, Status::Success)]);
}
