//! Exactly-once delivery on a bad network, and what it costs.

use super::*;
use crate::wire::ip::ECN_CE;
use crate::wire::uet::Psn;
use proptest::prelude::*;
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// Sends, writes and reads of many sizes go both ways, while receives come late and few.
fn exchange(seed: u64, semantics: Semantics) {
    const COUNT: usize = 40;
    const ROOM: usize = 20 * MTU;
    let mut world = World::new(2, seed, HARSH, semantics);
    let mut random = fastrand::Rng::with_seed(seed);
    // Each message has a source, a destination and a receive buffer.
    let place = |id: usize, part: usize| (3 * id + part) * ROOM;
    let mut messages = Vec::new();
    for node in 0..2 {
        world.node(node).endpoint.start_psn = Some(Psn(0) - random.u32(0..100));
    }
    for id in 0..COUNT {
        let sizes = [0, 1, 16, 17, MTU - 1, MTU, MTU + 1, random.usize(..ROOM)];
        let (len, kind, from) = (sizes[random.usize(..8)], random.u8(..3), random.usize(..2));
        let (nodes, source, dest) = ((from, 1 - from), place(id, 0), place(id, 1));
        world.host.write(source, &bytes(seed ^ id as u64, len));
        match kind {
            0 => world.send(nodes, id as u64, (source, len)),
            1 => world.write(nodes, id as u64, (source, len), dest),
            _ => world.read(nodes, id as u64, (dest, len), source),
        }
        messages.push((from, kind, len));
        world.run_for(Duration::from_micros(random.u64(..20)));
    }
    for (id, &(from, ..)) in messages.iter().enumerate().filter(|(_, message)| message.1 == 0) {
        world.receive(1 - from, place(id, 2), ROOM);
        world.run_for(Duration::from_micros(random.u64(..2000)));
    }
    world.run_ms(4000);

    for node in 0..2 {
        let (mut sent, mut received) = (Vec::new(), Vec::new());
        for done in world.completions(node) {
            assert_eq!((done.status, done.job_id), (Status::Success, JOB), "{done:?}");
            let is_receive = done.flags.contains(CompletionFlags::WITH_IMM);
            let id = if is_receive { done.immediate } else { done.wr_id } as usize;
            let data = match done.opcode {
                CompletionOpcode::Receive => done.wr_id as usize,
                CompletionOpcode::Send => place(id, 0),
                _ => place(id, 1),
            };
            let len = messages[id].2;
            assert_eq!(done.byte_len as usize, len);
            assert!(world.host.read(data, len) == bytes(seed ^ id as u64, len), "message {id}");
            if is_receive { &mut received } else { &mut sent }.push(id);
        }
        if semantics.order.is_empty() {
            sent.sort_unstable();
            received.sort_unstable();
        }
        let ids = |chosen: &dyn Fn(usize, u8) -> bool| -> Vec<usize> {
            (0..COUNT).filter(|&id| chosen(messages[id].0, messages[id].1)).collect()
        };
        assert_eq!(sent, ids(&|from, _| from == node));
        assert_eq!(received, ids(&|from, kind| from != node && kind != 2));
    }
    world.run_ms(30_000);
    assert_eq!((world.pdcs(0), world.pdcs(1)), (0, 0));
}

/// The receiver is killed in mid-stream and a successor takes its place.
fn restart(seed: u64, semantics: Semantics) {
    const COUNT: u64 = 90;
    let mut world = World::new(2, seed, HARSH, semantics);
    let mut delivered = Vec::new();
    for id in 0..COUNT {
        if id == COUNT / 3 {
            // Until the PDC is known to be open, nothing tells a successor from its predecessor.
            world.run_ms(1000);
        }
        if id == COUNT / 2 {
            // A message whose completion still waits for a blocked ACK has been delivered too.
            world.qp(1).qp.release_reports();
            delivered.extend(world.completions(1));
            world.kill(1);
            world.run_for(Duration::from_micros(200 + seed % 5000));
            world.start(1);
        }
        if id == 2 * COUNT / 3 {
            world.run_ms(2000);
        }
        world.write((0, 1), id, (0, (id as usize % 3) * MTU), 1 << 20);
        world.run_for(Duration::from_micros(4));
    }
    world.run_ms(4000);
    delivered.extend(world.completions(1));

    let mut outcomes = world.statuses(0);
    outcomes.sort_by_key(|&(id, _)| id);
    assert!(outcomes.iter().map(|&(id, _)| id).eq(0..COUNT));
    for (id, status) in outcomes {
        let copies = delivered.iter().filter(|done| done.immediate == id).count();
        let met_the_restart = (COUNT / 3..2 * COUNT / 3).contains(&id);
        match status {
            Status::Success => assert_eq!(copies, 1, "message {id}"),
            Status::RetryExceeded if met_the_restart => assert!(copies <= 1, "message {id}"),
            _ => panic!("message {id} ended with {status}"),
        }
    }
}

#[test]
fn a_receiver_killed_while_its_ack_is_blocked_has_each_acknowledged_message() {
    restart(390, Semantics::default());
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn rud_completes_each_message_once_across_the_psn_wrap(seed: u64) {
        exchange(seed, Semantics::default());
    }

    #[test]
    fn rod_does_so_in_order(seed: u64) {
        exchange(seed, ordered());
    }

    #[test]
    fn no_message_is_delivered_twice_across_a_restart(seed: u64, is_ordered: bool) {
        restart(seed, if is_ordered { ordered() } else { Semantics::default() });
    }

    #[test]
    fn damaged_packets_harm_no_later_message(seed: u64, is_ordered: bool) {
        let semantics = if is_ordered { ordered() } else { Semantics::default() };
        let mut world = World::new(2, seed, HARSH, semantics);
        let mut random = fastrand::Rng::with_seed(seed);
        world.tap = Box::new(move |datagram, _| {
            let headers = datagram.bytes.len().min(56);
            match random.u8(..8) {
                0 => datagram.bytes[random.usize(..headers)] ^= 1 << random.u8(..8),
                1 => datagram.bytes[random.usize(..headers)] = random.u8(..),
                2 => datagram.bytes.truncate(random.usize(..=datagram.bytes.len())),
                _ => {}
            }
            true
        });
        for id in 0..30 {
            let local = (0, [0, 9, MTU, 5 * MTU][id as usize % 4]);
            world.receive(1, 1 << 20, 5 * MTU);
            match id % 3 {
                0 => world.send((0, 1), id, local),
                1 => world.write((0, 1), id, local, 1 << 20),
                _ => world.read((0, 1), id, local, 1 << 20),
            }
        }
        world.run_ms(100);
        world.tap = Box::new(|_, _| true);
        world.run_ms(200_000);
        prop_assert_eq!((world.completions(0).len(), world.pdcs(0), world.pdcs(1)), (30, 0, 0));
        world.write((0, 1), 99, (0, MTU), 1 << 20);
        world.run_ms(3000);
        prop_assert_eq!(world.statuses(0), [(99, Status::Success)]);
    }
}

#[test]
fn a_thousand_senders_share_one_receiver_and_none_starves() {
    const SENDERS: usize = 1024;
    const EACH: u64 = 4;
    const LEN: usize = 4 * MTU;
    let mut world = World::new(SENDERS + 1, 7, HARSH, Semantics::default());
    // The receiver's socket holds 50 packets and drains one in 2 µs.
    let mut empty_at = Time(0);
    world.tap = Box::new(move |datagram, now| {
        let fits = empty_at - now < Duration::from_micros(100);
        if datagram.envelope.dst == address(0) && fits {
            empty_at = empty_at.max(now) + Duration::from_micros(2);
        }
        datagram.envelope.dst != address(0) || fits
    });
    for (sender, id) in (1..=SENDERS).flat_map(|sender| (0..EACH).map(move |id| (sender, id))) {
        world.write((sender, 0), id, (0, LEN), 1 << 20);
    }

    let mut arrivals = vec![Vec::new(); SENDERS + 1];
    for _ in 0..2000 {
        world.run_ms(1);
        for done in world.completions(0) {
            arrivals[done.src_qp as usize].push(done.immediate);
        }
    }
    for (sender, arrived) in arrivals.iter_mut().enumerate().skip(1) {
        arrived.sort_unstable();
        assert!(arrived.iter().copied().eq(0..EACH), "sender {sender} delivered {arrived:?}");
        let statuses = world.statuses(sender);
        assert_eq!(statuses.iter().filter(|(_, status)| *status == Status::Success).count(), 4);
    }
}

/// Streams 4 MiB on an open PDC, and counts the requests that the tap saw.
fn stream(world: &mut World, mut tap: impl FnMut(&mut Datagram, u32) -> bool + 'static) -> u32 {
    world.write((0, 1), 0, (0, 1), 8 << 20);
    world.run_ms(1);
    let requests = Rc::new(Cell::new(0));
    let seen = requests.clone();
    world.tap = Box::new(move |datagram, _| {
        !matches!(pds(datagram), Pds::Request(_)) || tap(datagram, seen.replace(seen.get() + 1))
    });
    world.write((0, 1), 1, (0, 1024 * MTU), 8 << 20);
    world.run_ms(90);
    assert_eq!(world.statuses(0), [(0, Status::Success), (1, Status::Success)]);
    requests.get()
}

#[test]
fn only_lost_packets_are_sent_again_and_acks_are_few() {
    let mut world = World::pair();
    assert_eq!(stream(&mut world, |_, _| true), 1024);
    assert!(world.net.sent < 1024 + 100, "{} packets in all", world.net.sent);
    assert_eq!(stream(&mut World::pair(), |_, count| count % 100 != 50), 1024 + 10);
}

#[test]
fn rud_sprays_by_bursts_and_rod_keeps_one_path() {
    for (semantics, expected) in [(Semantics::default(), 16), (ordered(), 1)] {
        let values = Rc::new(RefCell::new(Vec::new()));
        let seen = values.clone();
        stream(&mut World::new(2, 1, Faults::default(), semantics), move |datagram, _| {
            seen.borrow_mut().push(datagram.envelope.src_port);
            true
        });
        let values = values.take();
        assert_eq!(values.iter().collect::<BTreeSet<_>>().len(), expected);
        assert!(values.chunk_by(u16::eq).count() <= 1024 / 14);
    }
}

#[test]
fn a_path_that_marks_packets_is_used_less() {
    let marked = Rc::new(Cell::new(0));
    let count = marked.clone();
    let mut world = World::pair();
    stream(&mut world, |_, _| true);
    let mut run = |marks: bool| {
        let count = count.clone();
        count.set(0);
        for _ in 0..4 {
            let count = count.clone();
            stream(&mut world, move |datagram, _| {
                if datagram.envelope.src_port == 0xc003 {
                    datagram.envelope.traffic_class |= if marks { ECN_CE } else { 0 };
                    count.set(count.get() + 1);
                }
                true
            });
        }
        marked.get()
    };
    let (clean, congested) = (run(false), run(true));
    assert!(congested < clean * 3 / 4, "{congested} packets against {clean}");
}

#[test]
fn a_descheduled_peer_costs_a_few_packets_and_no_request() {
    let mut world = World::pair();
    world.write((0, 1), 0, (0, 1), 1 << 20);
    world.run_ms(1);
    let before = world.net.sent;
    world.net.latency = Duration::from_millis(150);
    world.write((0, 1), 1, (0, 40 * MTU), 1 << 20);
    world.run_ms(290);
    assert!(world.net.sent - before < 40 + 20, "{} packets", world.net.sent - before);
    world.run_ms(20);
    assert_eq!(world.statuses(0), [(0, Status::Success), (1, Status::Success)]);
}
