//! One XRC connection to the SRQs of several processes, while the users of its receive QP come and go.

use super::for_each_seed;
use super::links::Conditions;
use super::process::{End, Kind, MEMORY, with_processes};
use super::scheduler::{self, Preemption, any_time, one_in, one_of, random};
use crate::host::settings::Settings;
use crate::verbs::{Operation, QpState, Status};
use std::time::Duration;

const REQUESTS: usize = 12;
const CELL: usize = MEMORY / REQUESTS / 8 * 8;
const SEND: Operation = Operation::Send { immediate: None };

fn preempt_at_random() {
    let (one_in, micros) = one_of(&[(10, 50), (30, 5_000), (1000, 5_000)]);
    scheduler::set_preemption(Some(Preemption { one_in, longest: Duration::from_micros(micros) }));
}

#[test]
fn each_request_is_executed_once_by_the_process_of_its_srq() {
    for_each_seed(600, || {
        with_processes(Conditions::any(), &Settings::default(), |[a, creator, c, d]| {
            let [mut sender, mut first] = End::pair(Kind::Xrc, [a, creator]);
            let targets = [a, c, c, d].map(|process| End::new(Kind::Xrc, process));
            let number = first.receive_qp().unwrap().number();
            let _user = d.xrc_domain().open_qp(number, Box::new(drop)).unwrap();
            preempt_at_random();

            let mut additions = [0u64; 4];
            let post = |id: usize| {
                let (target, offset) = (one_of(&[0, 1, 2, 3]), id * CELL);
                sender.aim_at(&targets[target]);
                let mut data = vec![0; random(|random| random.usize(..=CELL) >> random.u32(..12))];
                random(|random| random.fill(&mut data));
                // The two SRQs of one process have one word between them.
                let (is_send, count) = (!one_in(3), &mut additions[targets[target].process.number]);
                if is_send {
                    a.host.write(offset, &data);
                    targets[target].post_receive(offset, CELL);
                    sender.post(id as u64, SEND, (offset, data.len()));
                } else {
                    (data, *count) = (count.to_ne_bytes().into(), *count + 1);
                    let add = Operation::FetchAdd { remote: sender.remote(MEMORY - 8), add: 1 };
                    sender.post(id as u64, add, (offset, 8));
                }
                (is_send.then_some(&targets[target]), data)
            };
            let requests: Vec<_> = (0..REQUESTS).map(post).collect();

            scheduler::sleep(any_time(Duration::from_millis(5)));
            if one_in(2) {
                creator.kill()
            } else {
                first.xrc = None
            }
            for (id, (target, data)) in requests.into_iter().enumerate() {
                let sent = sender.next();
                assert_eq!((sent.wr_id, sent.status), (id as u64, Status::Success));
                if let Some(received) = target.map(End::next) {
                    assert_eq!((received.wr_id as usize, received.qp_num), (id * CELL, number));
                    assert_eq!(received.byte_len as usize, data.len());
                }
                let host = &target.unwrap_or(&sender).process.host;
                assert!(host.read(id * CELL, data.len()) == data, "request {id} has wrong bytes");
            }
            assert!(targets.iter().all(|target| target.poll().is_none()));
            creator.stop_for(Duration::ZERO);
        });
    });
}

#[test]
fn a_message_that_has_begun_gives_its_receive_back_when_another_process_ends_the_qp() {
    for_each_seed(300, || {
        let conditions = Conditions { loss: 0.0, ..Conditions::any() };
        with_processes(conditions, &Settings::default(), |[a, creator, c]| {
            let [mut sender, mut first] = End::pair(Kind::Xrc, [a, creator]);
            let target = End::new(Kind::Xrc, c);
            sender.aim_at(&target);
            target.post_receive(0, MEMORY);
            preempt_at_random();
            sender.post(0, SEND, (0, MEMORY));
            scheduler::sleep(any_time(Duration::from_millis(50)));
            match one_of(&[None, Some(QpState::Reset), Some(QpState::Error)]) {
                Some(state) => first.set_receive_state(state),
                None => first.xrc = None,
            }

            let (sent, received) = (sender.next().status, target.poll().map(|it| it.status));
            assert!(matches!(sent, Status::Success | Status::RetryExceeded), "{sent}");
            assert!(sent != Status::Success || received == Some(Status::Success));
            // Else it is still there for another connection.
            if received.is_none() {
                let [mut other, _creator] = End::pair(Kind::Xrc, [a, creator]);
                other.aim_at(&target);
                other.post(0, SEND, (0, 8));
                assert_eq!(target.next().status, Status::Success);
            }
        });
    });
}
