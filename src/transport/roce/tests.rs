//! Two queue pairs on a simulated network, in virtual time.

use super::*;
use crate::transport::sim::{Datagram, Faults, Host, Network};
use crate::verbs::{Access, Completion, CompletionOpcode, Mr, MrSpec, Remote};
use crate::verbs::{Operation, SendFlags, Status, Target};
use proptest::prelude::*;
use std::time::Duration;

const MTU: usize = 256;
/// Each request has this much memory to itself, on both hosts.
const CELL: usize = 20 * 1024;
const REQUESTS: usize = 40;
const BAD: Faults = Faults { loss: 0.1, duplication: 0.1, reordering: 0.1, blocking: 0.05 };

struct Pair {
    network: Network,
    hosts: [Host; 2],
    qps: [RoceQp; 2],
    /// The BTH and length of each packet that has arrived.
    trace: Vec<(Vec<u8>, usize)>,
}

impl Pair {
    fn new(kind: QpType, seed: u64, faults: Faults, adjust: impl Fn(&mut QpAttr)) -> Self {
        let mut network = Network::new(seed, faults);
        let hosts = [1, 2].map(|n| Host::new([10, 0, 0, n].into(), (2 * REQUESTS + 1) * CELL));
        // Just below the wrap, so that most runs cross it.
        let psn = 0xff_ffff - network.random.u32(..200);
        let qps = [0, 1].map(|side| {
            let init = hosts[side].qp_init(kind, REQUESTS as u32);
            let mut qp = RoceQp::new(Qp::new(init).unwrap()).unwrap();
            assert!(qp.qp.take_number(10 + side as u32));
            let mut attr = QpAttr {
                state: QpState::Rts,
                path_mtu: QpAttr::mtu_code(MTU as u32),
                dest_qp_num: 11 - side as u32,
                rq_psn: psn,
                sq_psn: psn,
                access: Access::REMOTE_READ | Access::REMOTE_CHANGE,
                max_rd_atomic: 4,
                max_dest_rd_atomic: 4,
                min_rnr_timer: 1,
                timeout: 18,
                retry_cnt: 7,
                rnr_retry: 7,
                ..QpAttr::default()
            };
            adjust(&mut attr);
            let peer = hosts[side].ah_attr(hosts[1 - side].address).resolve(qp.qp.pd.adapter());
            qp.modify((attr, Some(peer.unwrap())), AttrMask::RQ_PSN | AttrMask::SQ_PSN);
            qp
        });
        network.capacity = network.random.u32(..200_000);
        Self { network, hosts, qps, trace: Vec::new() }
    }

    fn post(&mut self, side: usize, wr_id: usize, operation: Operation, len: usize) {
        let (at, cut) = (wr_id * CELL, len / 3);
        let sges = [self.hosts[side].sge(at, cut), self.hosts[side].sge(at + cut, len - cut)];
        let wr = SendWr {
            wr_id: wr_id as u64,
            flags: SendFlags::empty(),
            operation,
            target: Target::Connected,
        };
        self.qps[side].post(&wr, Data::Sges(&sges)).unwrap();
        self.qps[side].posted(0);
    }

    fn post_receive(&mut self, side: usize, cell: usize) {
        let sge = self.hosts[side].sge(cell * CELL, CELL);
        self.qps[side].qp.post_receive(cell as u64, &[sge]).unwrap();
    }

    fn deliver(&mut self, datagram: &Datagram) {
        self.trace.push((datagram.bytes[..roce::BTH_LEN].into(), datagram.bytes.len()));
        let number = roce::dest_qp(&datagram.bytes).unwrap().get();
        self.qps[number as usize - 10].handle_packet(
            &datagram.packet(),
            self.network.now,
            &mut self.network,
        );
    }

    /// Runs until nothing is left to happen, or `limit` has passed.
    fn run(&mut self, limit: Duration) {
        let end = self.network.now + limit;
        loop {
            let now = self.network.now;
            while let Some(datagram) = self.network.receive() {
                self.deliver(&datagram);
            }
            let next = self.qps.each_mut().map(|qp| self.network.drive(qp));
            let next = next[0].min(next[1]).min(self.network.next_arrival());
            if next > end {
                return;
            }
            self.network.now = next.max(now);
        }
    }
}

fn length(random: &mut fastrand::Rng) -> usize {
    let anything = random.usize(..=CELL);
    random.choice([0, 1, MTU - 1, MTU, MTU + 1, anything, anything]).unwrap()
}

fn bytes(random: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    std::iter::repeat_with(|| random.u8(..)).take(len).collect()
}

fn is_receive(completion: &Completion) -> bool {
    completion.opcode as u8 >= CompletionOpcode::Receive as u8
}

/// Requests of every kind from host 0, with the receives posted late.
fn reliable_run(seed: u64, faults: Faults, longest_run: u32) -> Pair {
    let mut pair = Pair::new(QpType::Rc, seed, faults, |_| {});
    pair.network.longest_run = longest_run;
    let mut random = fastrand::Rng::with_seed(seed);
    let counter = pair.hosts[1].remote(2 * REQUESTS * CELL);
    // (host, offset, bytes) that must be there in the end, and (length, immediate) per receive.
    let (mut contents, mut receives, mut count) = (Vec::new(), Vec::new(), 0u64);
    for id in 0..REQUESTS {
        let len = length(&mut random);
        let (at, mut data) = (id * CELL, bytes(&mut random, len));
        let (remote, immediate) = (pair.hosts[1].remote(at), random.bool().then_some(id as u64));
        let (operation, from, to) = match random.u8(..5) {
            0 => (Operation::Send { immediate }, Some(0), (1, (REQUESTS + receives.len()) * CELL)),
            1 => (Operation::Write { remote, immediate }, Some(0), (1, at)),
            2 => (Operation::Read { remote }, Some(1), (0, at)),
            3 => (Operation::FetchAdd { remote: counter, add: 1 }, None, (0, at)),
            _ => (
                Operation::CompareSwap { remote: counter, compare: count, swap: count + 1 },
                None,
                (0, at),
            ),
        };
        match from {
            Some(host) => pair.hosts[host].write(at, &data),
            None => (data, count) = (count.to_ne_bytes().into(), count + 1),
        }
        if matches!(operation, Operation::Send { .. } | Operation::Write { immediate: Some(_), .. })
        {
            receives.push((len as u32, immediate.unwrap_or(0)));
        }
        pair.post(0, id, operation, data.len());
        contents.push((to.0, to.1, data));
    }
    contents.push((1, counter.address as usize, count.to_ne_bytes().into()));
    for cell in REQUESTS..2 * REQUESTS {
        pair.run(Duration::from_micros(100));
        pair.post_receive(1, cell);
    }
    pair.run(Duration::from_secs(600));

    let sent: Vec<_> = pair.hosts[0].completions().iter().map(|c| (c.wr_id, c.status)).collect();
    assert_eq!(sent, (0..REQUESTS as u64).map(|id| (id, Status::Success)).collect::<Vec<_>>());
    let received = pair.hosts[1].completions();
    assert!(received.iter().all(|c| c.status == Status::Success && is_receive(c)));
    assert_eq!(received.iter().map(|c| (c.byte_len, c.immediate)).collect::<Vec<_>>(), receives);
    for (host, at, data) in contents {
        assert!(pair.hosts[host].read(at, data.len()) == data, "host {host} differs at {at}");
    }
    assert_eq!(pair.qps.each_ref().map(RoceQp::poll_timeout), [Time::NEVER; 2]);
    pair
}

proptest! {
    #[test]
    fn rc_executes_each_request_once_and_in_order_on_a_bad_link(seed: u64) {
        reliable_run(seed, BAD, 7);
    }

    #[test]
    fn rc_does_so_on_a_clean_link_with_the_same_packets_singly_and_in_runs(seed: u64) {
        let [singly, in_runs] = [0, 64].map(|most| reliable_run(seed, Faults::default(), most));
        prop_assert!(singly.network.sent_in_runs == 0 && in_runs.network.sent_in_runs > 0);
        prop_assert!(singly.trace == in_runs.trace);
    }

    #[test]
    fn uc_delivers_whole_messages_or_nothing(seed: u64) {
        let faults = Faults { loss: 0.01, duplication: 0.01, reordering: 0.01, blocking: 0.05 };
        let mut pair = Pair::new(QpType::Uc, seed, faults, |_| {});
        let mut random = fastrand::Rng::with_seed(seed);
        let mut messages = Vec::new();
        for id in 0..REQUESTS {
            let len = length(&mut random);
            messages.push(bytes(&mut random, len));
            pair.hosts[0].write(id * CELL, &messages[id]);
            pair.post_receive(1, id);
            pair.post(0, id, Operation::Send { immediate: Some(id as u64) }, len);
        }
        pair.run(Duration::from_secs(1));

        prop_assert_eq!(pair.hosts[0].completions().len(), REQUESTS);
        let received = pair.hosts[1].completions();
        prop_assert!(!received.is_empty());
        for completion in received {
            let data = pair.hosts[1].read(completion.wr_id as usize * CELL, completion.byte_len as usize);
            prop_assert!(data == messages[completion.immediate as usize]);
        }
    }
}

fn statuses(host: &Host) -> Vec<Status> {
    host.completions().iter().map(|completion| completion.status).collect()
}

#[test]
fn a_silent_peer_is_given_exactly_its_tries() {
    let dead = Faults { loss: 1.0, ..Faults::default() };
    let mut pair = Pair::new(QpType::Rc, 1, dead, |attr| (attr.timeout, attr.retry_cnt) = (14, 2));
    let start = pair.network.now;
    pair.post(0, 0, Operation::Send { immediate: None }, 8);
    pair.post(0, 1, Operation::Send { immediate: None }, 8);
    pair.run(Duration::from_secs(10));
    assert_eq!(statuses(&pair.hosts[0]), [Status::RetryExceeded, Status::Flushed]);
    assert_eq!(pair.network.now - start, 3 * Duration::from_nanos(4096 << 14));
}

#[test]
fn a_resend_that_our_own_link_refuses_uses_up_no_tries() {
    let brief =
        |attr: &mut QpAttr| (attr.timeout, attr.retry_cnt, attr.min_rnr_timer) = (12, 0, 20);
    let mut pair = Pair::new(QpType::Rc, 1, Faults::default(), brief);
    pair.post(0, 0, Operation::Send { immediate: None }, 8);
    pair.run(Duration::from_millis(1));
    assert_eq!(pair.network.sent, 2, "a send and its RNR NAK");
    pair.post_receive(1, 0);
    pair.network.faults.blocking = 1.0;
    for _ in 0..100 {
        pair.network.now = pair.network.now + Duration::from_millis(1);
        pair.qps[0].handle_timeout(pair.network.now, &mut pair.network);
        pair.qps[0].poll_transmit(pair.network.now, &mut pair.network);
    }
    pair.network.faults.blocking = 0.0;
    pair.run(Duration::from_secs(1));
    assert_eq!(statuses(&pair.hosts[0]), [Status::Success]);
}

#[test]
fn rnr_retry_counts_resends() {
    let mut pair = Pair::new(QpType::Rc, 1, Faults::default(), |attr| attr.rnr_retry = 2);
    pair.post(0, 0, Operation::Send { immediate: None }, 8);
    pair.run(Duration::from_secs(10));
    assert_eq!(statuses(&pair.hosts[0]), [Status::RnrRetryExceeded]);
    assert_eq!(pair.network.sent, 6, "three sends and three NAKs");
}

#[test]
fn a_write_past_the_region_changes_nothing_and_fails_both_ends() {
    let mut pair = Pair::new(QpType::Rc, 1, Faults::default(), |_| {});
    let at = pair.hosts[1].memory.len() as usize - 3 * MTU;
    let remote = pair.hosts[1].remote(at);
    pair.hosts[0].write(0, &[1; 4 * MTU]);
    pair.post(0, 0, Operation::Write { remote, immediate: None }, 3 * MTU + 1);
    pair.run(Duration::from_secs(10));
    assert_eq!(statuses(&pair.hosts[0]), [Status::RemoteAccess]);
    assert_eq!(*pair.hosts[1].events.lock(), [Event::QpAccessError]);
    assert_eq!(pair.hosts[1].read(at, 3 * MTU), [0; 3 * MTU]);
}

#[test]
fn a_read_does_not_see_the_write_that_arrives_with_it() {
    let mut pair = Pair::new(QpType::Rc, 1, Faults::default(), |_| {});
    let remote = pair.hosts[1].remote(0);

    pair.hosts[1].write(0, &[1; 8]);
    pair.hosts[0].write(2 * CELL, &[2; 8]);
    pair.post(0, 0, Operation::Read { remote }, 8);
    pair.post(0, 1, Operation::Read { remote }, 8);
    pair.post(0, 2, Operation::Write { remote, immediate: None }, 8);
    pair.post(0, 3, Operation::Read { remote }, 8);
    pair.run(Duration::from_secs(1));
    let seen = [0, 1, 3].map(|cell| pair.hosts[0].read(cell * CELL, 8));
    assert_eq!(seen, [[1; 8], [1; 8], [2; 8]]);
}

#[test]
fn replies_that_leave_together_each_count_their_own_message() {
    let mut pair = Pair::new(QpType::Rc, 1, Faults::default(), |_| {});
    let remote = pair.hosts[1].remote(0);

    pair.post(0, 0, Operation::FetchAdd { remote, add: 1 }, 8);
    pair.post(0, 1, Operation::Read { remote }, 8);
    pair.post(0, 2, Operation::Read { remote }, 8);
    pair.run(pair.network.latency);
    pair.network.now = pair.network.next_arrival();
    let msn = |Datagram { bytes, .. }| Headers::parse(&bytes, bytes.len()).unwrap().0.msn;
    assert_eq!(
        std::iter::from_fn(|| pair.network.receive().map(msn)).collect::<Vec<_>>(),
        [1, 2, 3]
    );
}

fn readable_region(Host { pd, memory, .. }: &Host) -> (Mr, Remote) {
    let spec = MrSpec { memory: memory.clone(), iova: 0, access: Access::REMOTE_READ };
    let region = Mr::new(pd, spec).unwrap();
    let remote = Remote { address: 0, key: region.key().into() };
    (region, remote)
}

#[test]
fn a_repeated_read_whose_region_has_gone_fails_only_if_its_answer_was_lost() {
    for (is_lost, goes_late) in [(true, false), (false, false), (false, true)] {
        let mut pair = Pair::new(QpType::Rc, 1, Faults::default(), |_| {});
        let (region, remote) = readable_region(&pair.hosts[1]);
        pair.post(0, 0, Operation::Read { remote }, 8);
        pair.run(Duration::ZERO);
        pair.network.now = pair.network.next_arrival();
        let read = pair.network.receive().unwrap();
        pair.deliver(&read);
        pair.run(Duration::ZERO);
        // It goes before the duplicate arrives, or between that and its answer.
        let region = goes_late.then_some(region);
        if is_lost {
            pair.network.now = pair.network.next_arrival();
            pair.network.receive().unwrap();
        } else {
            pair.run(Duration::from_secs(1));
            pair.deliver(&read);
        }
        drop(region);
        pair.run(Duration::from_secs(100));
        let status = if is_lost { Status::RemoteAccess } else { Status::Success };
        assert_eq!(statuses(&pair.hosts[0]), [status]);
        assert_eq!(pair.qps.map(|it| it.qp.state() == QpState::Rts), [!is_lost, true]);
    }
}

#[test]
fn nothing_is_executed_behind_a_read_whose_region_has_gone() {
    let mut pair = Pair::new(QpType::Rc, 1, Faults::default(), |_| {});
    let (region, remote) = readable_region(&pair.hosts[1]);

    pair.hosts[0].write(CELL, &[2; 8]);
    pair.post(0, 0, Operation::Read { remote }, 8);
    pair.post(0, 1, Operation::Write { remote: pair.hosts[1].remote(0), immediate: None }, 8);
    pair.run(Duration::ZERO);
    pair.network.now = pair.network.next_arrival();
    let read = pair.network.receive().unwrap();
    pair.deliver(&read);
    drop(region);
    pair.run(Duration::from_secs(1));
    assert_eq!(statuses(&pair.hosts[0]), [Status::RemoteAccess, Status::Flushed]);
    assert_eq!(pair.hosts[1].read(0, 8), [0; 8]);
}

#[test]
fn a_stream_of_long_reads_asks_for_several_loans_at_once() {
    const LEN: usize = 512 << 10;
    let mut pair = Pair::new(QpType::Rc, 1, Faults::default(), |attr| {
        (attr.max_rd_atomic, attr.max_dest_rd_atomic) = (16, 16);
    });
    (pair.network.best_form, pair.network.capacity) = (Form::Loan, 768 << 10);
    let data = bytes(&mut fastrand::Rng::with_seed(1), LEN);
    pair.hosts[1].write(0, &data);
    let (remote, sge) = (pair.hosts[1].remote(0), pair.hosts[0].sge(0, LEN));
    let (operation, target) = (Operation::Read { remote }, Target::Connected);
    for _ in 0..REQUESTS {
        let wr = SendWr { wr_id: 0, flags: SendFlags::empty(), operation, target };
        pair.qps[0].post(&wr, Data::Sges(&[sge])).unwrap();
    }
    pair.qps[0].posted(0);
    // The requester has a turn after each answer, as it does after each pull.
    let mut turns_that_ask = 0;
    loop {
        let before = pair.network.sent;
        pair.network.drive(&mut pair.qps[0]);
        turns_that_ask += usize::from(pair.network.sent > before);
        pair.network.drive(&mut pair.qps[1]);
        pair.network.now = pair.network.next_arrival();
        let Some(datagram) = pair.network.receive() else { break };
        let side = usize::from(datagram.envelope.dst == pair.hosts[1].address);
        pair.network.deliver(&datagram, &mut pair.qps[side]);
    }
    assert_eq!(statuses(&pair.hosts[0]), [Status::Success; REQUESTS]);
    assert!(pair.hosts[0].read(0, LEN) == data);
    assert!(turns_that_ask <= REQUESTS / 2, "{turns_that_ask}");
}
