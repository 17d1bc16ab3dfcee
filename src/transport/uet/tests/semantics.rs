//! What requests mean: refusals, missing receives and order.

use super::*;
use crate::memory::Region;

#[test]
fn a_refused_request_writes_nothing_and_ends_only_itself() {
    use Status::{RemoteAccess, RemoteInvalidRequest, Success};
    const LEN: usize = 9 * MTU;
    for (seed, semantics) in (0..40).zip([Semantics::default(), ordered()].into_iter().cycle()) {
        let mut world = World::new(2, seed, HARSH, semantics);
        let (pd, memory) = (world.host.pd.clone(), Region::allocate(LEN));
        let other_job = JobAttr { id: JOB + 1, max_addr_entries: 1, ..JobAttr::default() };
        let other_key = JobKey::new(&pd, &Job::new(pd.adapter(), &other_job).unwrap()).unwrap();
        let region = |access, job_key| {
            let spec = MrSpec { memory: memory.clone(), iova: 0, access };
            Mr::with_options(&pd, spec, MrOptions { job_key, ..MrOptions::default() }).unwrap()
        };
        let all = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_WRITE;
        let (open, closed) = (region(all, None), region(Access::LOCAL_WRITE, None));
        let (of_other_job, attached) = (region(all, Some(other_key.clone())), region(all, None));
        world.qp(0).attach(&attached).unwrap();

        let right = world.target(0, 1, number(1));
        let Target::Job { address, .. } = right else { unreachable!() };
        let cases = [
            (right, open.key64() ^ 1, 0, RemoteAccess),
            (right, open.key64(), 1, RemoteAccess),
            (right, closed.key64(), 0, RemoteAccess),
            (right, of_other_job.key64(), 0, RemoteAccess),
            (right, attached.key64(), 0, RemoteAccess),
            (Target::Job { address, jkey: other_key.value() }, open.key64(), 0, RemoteAccess),
            (world.target(0, 1, number(9)), open.key64(), 0, RemoteInvalidRequest),
        ];
        world.host.write(0, &[0xff; LEN]);
        let mut expected = Vec::new();
        for (target, key, address, status) in cases {
            let remote = Remote { address, key };
            for operation in
                [Operation::Write { remote, immediate: Some(1) }, Operation::Read { remote }]
            {
                let wr_id = expected.len() as u64;
                let wr = SendWr { wr_id, flags: SendFlags::empty(), operation, target };
                world.post_wr(0, wr, world.host.sge(0, LEN));
                world.write((0, 1), wr_id + 1, (0, 8), 1 << 20);
                expected.extend([(wr_id, status), (wr_id + 1, Success)]);
            }
        }
        world.run_ms(4000);
        let mut statuses = world.statuses(0);
        statuses.sort_by_key(|&(id, _)| id);
        assert_eq!(statuses, expected, "seed {seed}");
        assert_eq!(world.completions(1).len(), expected.len() / 2);
        assert!(memory.read(0, LEN as u64, |source| source.to_vec()).unwrap() == [0; LEN]);
        assert!(world.host.read(0, LEN) == [0xff; LEN]);
    }
}

#[test]
fn a_send_waits_some_seconds_for_a_receive() {
    for semantics in [Semantics::default(), ordered()] {
        let mut world = World::new(2, 1, Faults::default(), semantics);
        (0..3).for_each(|id| world.send((0, 1), id, (0, 100 * MTU)));
        world.run_ms(4000);
        world.receive(1, 1 << 20, 100 * MTU);
        world.run_ms(4000);
        assert!(matches!(world.statuses(0)[..], [(_, Status::Success)]));
        world.run_ms(7000);
        let statuses = world.statuses(0).into_iter().map(|(_, status)| status);
        assert_eq!(Vec::from_iter(statuses), [Status::RnrRetryExceeded; 2], "{semantics:?}");
        world.write((0, 1), 3, (0, 8), 64);
        world.run_ms(30);
        assert_eq!(world.statuses(0), [(3, Status::Success)]);
    }
}

#[test]
fn a_message_too_long_fails_at_both_ends_and_the_next_arrives() {
    let mut world = World::pair();
    world.receive(1, 1 << 20, MTU);
    world.receive(1, 2 << 20, MTU);
    world.send((0, 1), 1, (0, 200 * MTU));
    world.send((0, 1), 2, (0, MTU));
    world.run_ms(1);
    assert_eq!(world.statuses(0), [(1, Status::RemoteInvalidRequest), (2, Status::Success)]);
    assert_eq!(world.statuses(1), [(1 << 20, Status::LocalLength), (2 << 20, Status::Success)]);
}

#[test]
fn a_region_deregistered_in_mid_message_fails_that_message_alone() {
    for reads in [false, true] {
        let mut world = World::pair();
        let (memory, access) = (Region::allocate(4 << 20), Access::REMOTE_READ);
        let mr = Mr::new(&world.host.pd, MrSpec { memory, iova: 0, access }).unwrap();
        let (doomed, ours) = (Remote { address: 0, key: mr.key64() }, world.host.sge(0, 4 << 20));
        let (operation, local, status) = match reads {
            true => (Operation::Read { remote: doomed }, ours, Status::RemoteAccess),
            false => {
                let local = Sge { key: doomed.key, ..ours };
                (Operation::Send { immediate: None }, local, Status::LocalProtection)
            }
        };
        world.receive(1, 4 << 20, 4 << 20);
        let target = world.target(0, 1, number(1));
        world.post_wr(0, SendWr { wr_id: 1, flags: SendFlags::empty(), operation, target }, local);
        world.run_for(Duration::from_micros(40));
        drop(mr);
        world.send((0, 1), 2, (0, 8));
        world.run_ms(10);
        assert_eq!(world.statuses(0), [(1, status), (2, Status::Success)]);
        assert_eq!(world.statuses(1), [(4 << 20, Status::Success)]);
    }
}

#[test]
fn immediates_wait_for_room_in_the_cq_or_for_a_receive() {
    let mut world = World::pair();
    world.node(1).cq.resize(3).unwrap();
    (0..5).for_each(|id| world.write((0, 1), id, (0, 8), 64));
    for count in [3, 2] {
        world.run_ms(100);
        assert_eq!((world.completions(0).len(), world.completions(1).len()), (count, count));
    }

    let (mask, usage) = (SemanticsMask::USAGE, Usage::IMM_DATA_RQ);
    let semantics = Semantics { mask, usage, ..Semantics::default() };
    let mut world = World::new(2, 1, Faults::default(), semantics);
    world.write((0, 1), 1, (0, 8), 64);
    world.run_ms(100);
    assert_eq!(world.statuses(0), []);
    world.receive(1, 77, 0);
    world.run_ms(100);
    assert_eq!(world.statuses(0), [(1, Status::Success)]);
    assert_eq!(world.statuses(1), [(77, Status::Success)]);
}

#[test]
fn ordered_reads_and_writes_see_each_other_in_order() {
    const LEN: usize = 3 * MTU;
    const SHARED: usize = 8 << 20;
    for seed in 0..30 {
        let mut world = World::new(2, seed, HARSH, ordered());
        for round in 0..10 {
            world.host.write(2 * round * LEN, &[round as u8 + 1; LEN]);
            world.write((0, 1), 0, (2 * round * LEN, LEN), SHARED);
            world.read((0, 1), 0, ((2 * round + 1) * LEN, LEN), SHARED);
        }
        world.run_ms(4000);
        for round in 0..10 {
            let seen = world.host.read((2 * round + 1) * LEN, LEN);
            assert!(seen == [round as u8 + 1; LEN], "seed {seed}, round {round}");
        }
    }
}

#[test]
fn a_long_write_waits_for_the_place_in_the_cq_that_others_took_meanwhile() {
    let mut world = World::new(3, 1, Faults::default(), Semantics::default());
    world.open((0, 1));
    world.open((2, 1));
    world.node(1).cq.resize(1).unwrap();
    world.write((0, 1), 1, (0, 200 * MTU), 1 << 20);
    world.write((2, 1), 2, (0, 8), 64);
    for (sender, id) in [(2, 2), (0, 1)] {
        world.run_ms(100);
        assert_eq!(world.statuses(sender), [(id, Status::Success)]);
        assert!(
            matches!(world.completions(1)[..], [Completion { immediate, .. }] if immediate == id)
        );
    }
}

#[test]
fn a_request_completes_before_its_answer_arrives() {
    let mut world = World::pair();
    world.open((0, 1));
    world.open((1, 0));
    world.write((0, 1), 0, (0, 8), 64);
    for round in 0..20 {
        let (us, them) = ((round + 1) % 2, round % 2);
        world.run_for(world.net.latency);
        let opcodes: Vec<_> = world.completions(us).iter().map(|done| done.opcode).collect();
        assert_eq!(opcodes.last(), Some(&CompletionOpcode::ReceiveWriteImmediate));
        assert_eq!(opcodes.len(), if round == 0 { 1 } else { 2 }, "round {round}");
        world.write((us, them), 0, (0, 8), 64);
    }
}

#[test]
fn unequal_path_mtus_fail_only_the_reads_that_would_miss_bytes() {
    let mut world = World::pair();
    world.qp(1).qp.attr.path_mtu = QpAttr::mtu_code(1024);
    world.host.write(0, &bytes(1, 3 * MTU));
    world.write((0, 1), 1, (0, 3 * MTU), 1 << 20);
    world.read((0, 1), 2, (2 << 20, 3 * MTU), 0);
    world.read((1, 0), 3, (3 << 20, 3 * MTU), 0);
    world.run_ms(1);
    assert_eq!(world.statuses(0), [(1, Status::Success), (2, Status::BadResponse)]);
    assert_eq!(world.statuses(1).last(), Some(&(3, Status::Success)));
    assert!(world.host.read(3 << 20, 3 * MTU) == bytes(1, 3 * MTU));
}

/// A sender locks the link and then the keys. One that did it the other way round would deadlock
/// with it as soon as a registration waited between them.
#[test]
fn the_keys_are_free_when_read_data_enters_the_link() {
    let mut world = World::pair();
    world.open((0, 1));
    world.host.write(MTU, &bytes(1, 100));
    world.read((0, 1), 0, (0, 100), MTU);
    let now = world.net.next_arrival();
    world.net.now = now;
    let request = world.net.receive().unwrap();
    let pd = world.host.pd.clone();
    world.net.before_send = Box::new(move || {
        let ((done, registered), pd) = (std::sync::mpsc::channel(), pd.clone());
        std::thread::spawn(move || {
            drop(pd.keys_mut());
            done.send(())
        });
        registered.recv_timeout(Duration::from_secs(20)).expect("the keys are free");
    });
    world.nodes[1].as_mut().unwrap().endpoint.handle_packet(&request.packet(), now, &mut world.net);
    world.run_node(1);
    world.kill(1);
    world.run_ms(1);
    assert_eq!(world.host.read(0, 100), bytes(1, 100));
}

/// Whatever leaves while a packet is handled takes a system call of its own.
#[test]
fn short_reads_that_arrive_together_are_answered_together() {
    let mut world = World::pair();
    world.open((0, 1));
    (1..=8).for_each(|id| world.read((0, 1), id, (8 * id as usize, 8), 4096));
    world.net.now = world.net.now + world.net.latency;
    let (World { net, nodes, .. }, mut requests) = (&mut world, 0);
    let before = net.sent;
    while let Some(datagram) = net.receive() {
        nodes[1].as_mut().unwrap().endpoint.handle_packet(&datagram.packet(), net.now, net);
        requests += 1;
    }
    assert_eq!((requests, net.sent), (8, before));
    world.run_node(1);
    world.run_ms(1);
    assert_eq!(world.statuses(0), Vec::from_iter((1..=8).map(|id| (id, Status::Success))));
}
