//! The engine's rules, each with times that hold exactly in virtual time.

use super::for_each_seed;
use super::links::Conditions;
use super::process::{DEPTH, End, Kind, MEMORY, RETRIES, with_processes};
use super::scheduler::{self, Preemption, now, one_of, random};
use crate::host::counters::Counter;
use crate::host::settings::Settings;
use crate::host::tuning::{NAP, RU_GIVE_UP};
use crate::transport::Form;
use crate::verbs::{Event, Operation, QpInit, QpType, Status};
use std::rc::Rc;
use std::time::Duration;

const PACKET_RING: Conditions = Conditions {
    is_ring: true,
    best_form: Form::Packet,
    capacity: 1 << 20,
    delay: Duration::ZERO,
    loss: 0.0,
    duplication: 0.0,
    reordering: 0.0,
};
/// With Linux's usual buffer.
const SOCKET: Conditions =
    Conditions { is_ring: false, capacity: 416 << 10, delay: us(2), ..PACKET_RING };
const SEND: Operation = Operation::Send { immediate: None };

const fn us(count: u64) -> Duration {
    Duration::from_micros(count)
}

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn any_ring() -> Conditions {
    Conditions { best_form: one_of(&[Form::Packet, Form::Descriptor, Form::Loan]), ..PACKET_RING }
}

fn any_link() -> Conditions {
    if random(|random| random.u8(..3)) > 0 { any_ring() } else { SOCKET }
}

fn any_reliable_kind() -> Kind {
    one_of(&[Kind::Rc, Kind::Ru, Kind::OrderedRu])
}

/// Both ends poll without a pause, for `count` messages each way.
fn ping_pong(ends: &Rc<[End; 2]>, count: usize) {
    let play = |side: usize| {
        let ends = ends.clone();
        ends[side].post_receive(0, 64);
        ends.clone()[side].process.spawn(move || {
            for _ in 0..count {
                ends[side].post_receive(0, 64);
                ends[side].post(0, SEND, (64, 8));
                (0..2).for_each(|_| assert_eq!(ends[side].next().status, Status::Success));
            }
        })
    };
    [0, 1].map(play).into_iter().for_each(scheduler::join);
}

#[test]
fn a_write_does_not_wait_for_a_peer_that_has_stopped_polling() {
    for_each_seed(100, || {
        let conditions = any_link();
        with_processes(conditions, &Settings::default(), |[a, b]| {
            let ends = Rc::new(End::pair(any_reliable_kind(), [a, b]));
            ping_pong(&ends, 30);
            // Nothing can wake a process through a socket that it leaves to its polls.
            assert!(ends[0].time_write() < if conditions.is_ring { us(50) } else { NAP * 5 / 4 });
            for round in 1..20 {
                let (end, think) = (&ends[round % 2], us(random(|random| 1 << random.u32(..13))));
                let (until, keeps_polling) = (now() + think, random(|random| random.bool()));
                while now() < until {
                    assert!(!keeps_polling || end.poll().is_none());
                    scheduler::sleep(think / 32);
                }
                let time = end.time_write();
                assert!(
                    time < us(50) || round == 1 && !conditions.is_ring,
                    "round {round} takes {time:?}"
                );
            }
        });
    });
}

/// How long it takes until `is_done`, for a thread that does not poll.
fn time_until(is_done: impl Fn() -> bool) -> Duration {
    let start = now();
    while !is_done() {
        assert!(now() - start < ms(100), "it does not happen");
        scheduler::sleep(us(2));
    }
    now() - start
}

#[test]
fn a_short_burst_does_not_wait_for_a_sender_that_has_stopped_polling() {
    for_each_seed(40, || {
        with_processes(any_link(), &Settings::default(), |[a, b]| {
            let ends = Rc::new(End::pair(any_reliable_kind(), [a, b]));
            ping_pong(&ends, 30);
            let count = random(|random| random.usize(1..16));
            (0..count).for_each(|_| ends[1].post_receive(0, 64));
            (0..count).for_each(|_| ends[0].post(0, SEND, (64, 8)));
            let start = now();
            (0..count).for_each(|_| assert_eq!(ends[1].next().status, Status::Success));
            assert!(now() - start < us(200), "{count} sends take {:?}", now() - start);
        });
    });
}

#[test]
fn a_sender_that_waits_for_an_event_wakes_a_peer_that_has_stopped_polling() {
    for_each_seed(40, || {
        with_processes(any_ring(), &Settings::default(), |[a, b]| {
            let ends = Rc::new(End::pair(any_reliable_kind(), [a, b]));
            ping_pong(&ends, 30);
            let (end, arms_first) = (&ends[0], random(|random| random.bool()));
            if random(|random| random.bool()) {
                // Its own progress thread watches, as that of a program with events mostly does.
                a.device.arm(&end.cq, false);
                (0..20).for_each(|_| assert!(end.poll().is_none()));
            }
            arms_first.then(|| a.device.arm(&end.cq, false));
            end.write(0, 0, 8);
            (!arms_first).then(|| a.device.arm(&end.cq, false));
            let time = time_until(|| end.cq.backlog() > 0);
            assert!(time < us(50), "the write takes {time:?}");
        });
    });
}

#[test]
fn polls_after_arming_do_not_delay_the_event() {
    for_each_seed(40, || {
        with_processes(any_link(), &Settings::default(), |[a, b]| {
            let ends = Rc::new(End::pair(any_reliable_kind(), [a, b]));
            ping_pong(&ends, 30);
            a.device.arm(&ends[0].cq, false);
            (0..100).for_each(|_| assert!(ends[0].poll().is_none()));
            scheduler::sleep(us(random(|random| random.u64(..200))));
            ends[1].post(0, SEND, (64, 8));
            let time = time_until(|| ends[0].cq.backlog() > 0);
            assert!(time < us(50), "the event takes {time:?}");
        });
    });
}

#[test]
fn answers_are_not_lost_while_another_thread_has_the_ring() {
    for_each_seed(40, || {
        with_processes(any_ring(), &Settings::default(), |[a, b]| {
            let ([reader, _target], [sender, _receiver]) =
                (End::pair(any_reliable_kind(), [a, b]), End::pair(Kind::Ud, [a, b]));
            b.port(|port| port.has_busy_rings = true);
            let start = now();
            for _ in 0..20 {
                reader.post(0, Operation::Read { remote: reader.remote(0) }, (0, 8));
                assert_eq!(reader.next().status, Status::Success);
            }
            for _ in 0..1000 {
                sender.post(0, SEND, (0, 1024));
                assert_eq!(sender.next().status, Status::Success);
            }
            assert_eq!(a.counter(Counter::Timeouts), 0);
            assert!(now() - start < ms(100), "it takes {:?}", now() - start);
        });
    });
}

/// Two peers mix sends with requests that get answers of their own, and any answer may be blocked.
fn sends_beside_blocked_answers(kind: Kind) {
    with_processes(any_ring(), &Settings::default(), |[a, b, receiving]| {
        receiving.port(|port| port.has_busy_rings = true);
        let play = |process| {
            let [sender, receiver] = End::pair(kind, [process, receiving]);
            process.spawn(move || {
                let (remote, read) =
                    (sender.remote(64), Operation::Read { remote: sender.remote(0) });
                let fetch =
                    if kind == Kind::Rc { Operation::FetchAdd { remote, add: 1 } } else { read };
                for _ in 0..20 {
                    let operations = [(); 4].map(|()| one_of(&[fetch, SEND]));
                    for (id, operation) in operations.into_iter().enumerate() {
                        (!operation.fetches()).then(|| receiver.post_receive(0, 8));
                        sender.post(id as u64, operation, (0, 8));
                    }
                    for _ in operations {
                        let completion = sender.next();
                        assert_eq!(completion.status, Status::Success);
                        let was_send = !operations[completion.wr_id as usize].fetches();
                        assert!(!was_send || receiver.poll().is_some(), "the receive is late");
                    }
                }
            })
        };
        [a, b].map(play).into_iter().for_each(scheduler::join);
    });
}

#[test]
fn a_blocked_rc_ack_holds_up_only_its_own_completions() {
    for_each_seed(100, || sends_beside_blocked_answers(Kind::Rc));
}

#[test]
fn a_blocked_ru_ack_holds_up_only_its_own_completions() {
    for_each_seed(100, || sends_beside_blocked_answers(Kind::Ru));
    for_each_seed(100, || sends_beside_blocked_answers(Kind::OrderedRu));
}

#[test]
fn waiting_for_the_window_uses_up_no_retries() {
    for_each_seed(3, || {
        with_processes(
            Conditions { delay: ms(10), loss: 0.01, ..SOCKET },
            &Settings::default(),
            |[a, b]| {
                let pairs: Vec<_> = (0..128).map(|_| End::pair(Kind::Rc, [a, b])).collect();
                pairs.iter().for_each(|[end, _]| end.write(0, 0, 32 << 10));
                pairs.iter().for_each(|[end, _]| assert_eq!(end.next().status, Status::Success));
            },
        );
    });
}

#[test]
fn many_qps_that_start_together_keep_to_the_window() {
    for_each_seed(10, || {
        with_processes(SOCKET, &Settings::default(), |[a, b]| {
            let pairs: Vec<_> = (0..64).map(|_| End::pair(Kind::Rc, [a, b])).collect();
            let (reads, len) = random(|random| (random.bool(), random.usize(1..=MEMORY)));
            for _ in 0..2 {
                pairs.iter().for_each(|[end, _]| end.transfer(0, reads, len));
                pairs.iter().for_each(|[end, _]| assert_eq!(end.next().status, Status::Success));
            }
            // A turn is charged when it ends, so two threads can now and then take the same room.
            let lost = a.port(|port| port.overflows) + b.port(|port| port.overflows);
            assert!(lost < 64, "{lost} packets found the socket full");
        });
    });
}

#[test]
fn small_exchanges_do_not_starve_a_stream() {
    for_each_seed(5, || {
        let conditions = Conditions { delay: ms(1), capacity: 208 << 10, ..SOCKET };
        with_processes(conditions, &Settings::default(), |[a, b]| {
            let ([stream, _peer], until) = (End::pair(Kind::Rc, [a, b]), now() + ms(300));
            let exchange = |_| {
                let pair = End::pair(Kind::Rc, [a, b]);
                scheduler::sleep(us(27));
                a.spawn(move || {
                    while now() < until {
                        pair[0].write(0, 0, 1024);
                        assert_eq!(pair[0].next().status, Status::Success);
                    }
                })
            };
            let (threads, start): (Vec<_>, _) = ((0..70).map(exchange).collect(), now());
            stream.write(0, 0, MEMORY);
            assert_eq!(stream.next().status, Status::Success);
            assert!(now() - start < ms(150), "the stream takes {:?}", now() - start);
            threads.into_iter().for_each(scheduler::join);
        });
    });
}

#[test]
fn a_sender_that_was_stopped_still_waits_for_a_receive() {
    for_each_seed(40, || {
        with_processes(any_link(), &Settings::default(), |[a, b]| {
            let [sender, receiver] = End::pair(any_reliable_kind(), [a, b]);
            sender.post(0, SEND, (0, 8));
            scheduler::sleep(us(random(|random| random.u64(..50_000))));
            a.stop_for(Duration::from_secs(60));
            scheduler::sleep(Duration::from_secs(61));
            receiver.post_receive(0, 64);
            assert_eq!(sender.next().status, Status::Success);
        });
    });
}

#[test]
fn a_receive_has_completed_once_its_send_has() {
    for_each_seed(200, || {
        with_processes(any_link(), &Settings::default(), |[a, b]| {
            let [sender, receiver] = End::pair(any_reliable_kind(), [a, b]);
            scheduler::set_preemption(Some(Preemption { one_in: 20, longest: ms(5) }));
            for _ in 0..10 {
                receiver.post_receive(0, 64);
                sender.post(0, SEND, (0, 8));
                assert_eq!(sender.next().status, Status::Success);
                assert!(receiver.poll().is_some());
            }
        });
    });
}

#[test]
fn packets_for_a_program_that_polls_wake_nobody() {
    for_each_seed(20, || {
        with_processes(any_link(), &Settings::default(), |[a, b]| {
            ping_pong(&Rc::new(End::pair(any_reliable_kind(), [a, b])), DEPTH as usize * 4);
            let wake_ups = a.port(|port| port.wake_ups);
            assert!(wake_ups < 20, "{wake_ups} wake-ups");
        });
    });
}

#[test]
fn steady_traffic_needs_few_naps_and_timers_and_the_last_nap_ends_in_time() {
    for_each_seed(4, || {
        with_processes(any_link(), &Settings::default(), |[a, b]| {
            let ends = End::pair(Kind::Rc, [a, b]);
            let counts = || b.port(|port| (port.naps, port.full_reads));
            let exchange = || {
                ends.iter().for_each(|end| end.post_receive(0, 64));
                ends.iter().for_each(|end| end.post(0, SEND, (64, 8)));
                let mut left = 4;
                while left > 0 {
                    left -= ends.iter().filter_map(End::poll).count();
                }
            };
            (0..DEPTH).for_each(|_| exchange());
            let (start, before) = (now(), counts());
            while now() - start < 10 * NAP {
                exchange();
            }
            let (naps, reads) = (counts().0 - before.0, counts().1 - before.1);
            assert!(naps <= 1 && reads <= 10, "{naps} naps and {reads} full reads");
            let time = ends[0].time_write();
            assert!(time < NAP + us(100), "the write takes {time:?}");
        });
    });
}

#[test]
fn dead_qps_hold_up_no_other_and_fail_together() {
    for_each_seed(40, || {
        with_processes(any_link(), &Settings::default(), |[a, b]| {
            let [healthy, _peer] = End::pair(Kind::Rc, [a, b]);
            let were_in_use = random(|random| random.bool());
            let orphan = |_| {
                let [end, _peer] = End::pair(Kind::Rc, [a, b]);
                were_in_use.then(|| end.time_write());
                end
            };
            let (dead, start): (Vec<_>, _) = ((0..100).map(orphan).collect(), now());
            let reads = random(|random| random.bool());
            dead.iter().for_each(|end| end.transfer(0, reads, MEMORY));
            let time = healthy.time_write();
            assert!(time < us(500), "the small write takes {time:?}");
            healthy.write(0, 0, MEMORY);
            assert_eq!(healthy.next().status, Status::Success);
            assert!(now() - start < ms(10), "the long write ends after {:?}", now() - start);
            assert_eq!(healthy.process.counter(Counter::Retransmits), 0);

            scheduler::sleep(RETRIES - ms(10));
            assert!(dead.iter().all(|end| end.cq.backlog() == 0), "one fails early");
            scheduler::sleep(ms(20));
            assert!(
                dead.iter()
                    .all(|end| end.poll().is_some_and(|it| it.status == Status::RetryExceeded))
            );
        });
    });
}

#[test]
fn a_ud_qp_without_a_receive_holds_up_no_other() {
    for_each_seed(20, || {
        with_processes(any_link(), &Settings::default(), |[a, b]| {
            let ([sender, receiver], [other, _peer]) =
                (End::pair(Kind::Ud, [a, b]), End::pair(Kind::Rc, [a, b]));
            (0..20).for_each(|_| receiver.post_receive(0, 64));
            (0..40).for_each(|id| sender.post(id, SEND, (0, 8)));
            assert!(other.time_write() < us(300));
            // The program has only been slow, and loses nothing.
            scheduler::sleep(ms(20));
            for _ in 0..40 {
                assert_eq!(receiver.next().status, Status::Success);
                receiver.post_receive(0, 64);
            }
        });
    });
}

#[test]
fn a_stream_takes_as_many_round_trips_whatever_the_delay() {
    for_each_seed(40, || {
        const MESSAGES: u32 = 8;
        let delay = ms(random(|random| random.u64(1..=100)));
        let conditions = Conditions { delay, best_form: Form::Packet, ..any_link() };
        with_processes(conditions, &Settings::default(), |[a, b]| {
            let ([end, _peer], start) = (End::pair(any_reliable_kind(), [a, b]), now());
            let reads = random(|random| random.bool());
            (0..MESSAGES).for_each(|id| end.transfer(id.into(), reads, MEMORY / 2));
            (0..MESSAGES).for_each(|_| assert_eq!(end.next().status, Status::Success));
            // The socket's window holds less than one message, and ordered reads go one at a time.
            let round_trips = (now() - start).div_duration_f32(2 * delay);
            assert!(
                round_trips < 3.0 * MESSAGES as f32,
                "{round_trips} round trips of {:?}",
                2 * delay
            );
            assert!(a.counter(Counter::Retransmits) + b.counter(Counter::Retransmits) < 40);
        });
    });
}

#[test]
fn a_process_that_was_stopped_blames_no_peer() {
    for_each_seed(100, || {
        with_processes(any_link(), &Settings::default(), |[a, b]| {
            let ends = Rc::new(End::pair(any_reliable_kind(), [a, b]));
            ends[0].time_write();
            let theirs = ends.clone();
            let thread = a.spawn(move || {
                let (end, reads) = (&theirs[0], random(|random| random.bool()));
                (0..3).for_each(|id| end.transfer(id, reads, MEMORY));
                (0..3).for_each(|_| assert_eq!(end.next().status, Status::Success));
            });
            scheduler::sleep(us(random(|random| random.u64(..200))));
            a.stop_for(Duration::from_secs(100));
            scheduler::join(thread);
        });
    });
}

#[test]
fn a_stopped_peer_gets_the_peer_timeout_and_a_killed_one_does_not() {
    for_each_seed(60, || {
        let (seconds, kind) = (random(|random| random.u32(1..20)), any_reliable_kind());
        with_processes(
            any_link(),
            &Settings { peer_timeout: Some(seconds), ..Settings::default() },
            |[a, b]| {
                let ([end, _peer], timeout) =
                    (End::pair(kind, [a, b]), Duration::from_secs(seconds.into()));
                b.stop_for(timeout);
                assert!(end.time_write() >= timeout);

                let (is_killed, start) = (random(|random| random.bool()), now());
                if is_killed {
                    b.kill()
                } else {
                    b.stop_for(100 * timeout)
                }
                end.write(0, 0, 8);
                assert_eq!(end.next().status, Status::RetryExceeded);
                let retries = if kind == Kind::Rc { RETRIES } else { RU_GIVE_UP };
                let ratio = (now() - start).div_duration_f32(if is_killed {
                    retries
                } else {
                    retries + timeout
                });
                assert!((1.0..1.2).contains(&ratio), "it fails after {:?}", now() - start);
            },
        );
    });
}

#[test]
fn a_panic_fails_the_device_and_flushes_its_queues() {
    for_each_seed(10, || {
        with_processes(any_link(), &Settings::default(), |[a, b]| {
            let pairs = [Kind::Rc, Kind::Ru, Kind::Ud].map(|kind| End::pair(kind, [a, b]));
            pairs.iter().for_each(|[end, _]| end.post_receive(0, 64));
            scheduler::sleep(ms(1));
            a.port(|port| port.is_poisoned = true);
            pairs[0][1].write(0, 0, 8);
            scheduler::sleep(ms(1));
            assert_eq!(*a.host.events.lock(), [Event::DeviceFatal]);
            assert!(!a.device.engine.port.is_active());
            for [end, _] in &pairs {
                end.post(1, SEND, (0, 8));
                assert_eq!([end.next().status, end.next().status], [Status::Flushed; 2]);
            }
            // Its peers do not take it for a stopped process.
            let start = now();
            assert_eq!(pairs[0][1].next().status, Status::RetryExceeded);
            assert!(now() - start < 2 * RETRIES);
            let init: QpInit = a.host.qp_init(QpType::Rc, 1);
            assert_eq!(a.device.create_qp(init).err().map(|error| error.errno()), Some(libc::EIO));
        });
    });
}

/// Runs the test above in a process of its own, to see all that it prints.
#[test]
fn a_panic_is_reported_in_one_line() {
    let mut test = std::process::Command::new(std::env::current_exe().unwrap());
    test.args(["--nocapture", "a_panic_fails_the_device"]).env("SIMULATION_SEEDS", "0..1");
    let output = test.env_remove("FERRULE_LOG").output().unwrap();
    let printed = String::from_utf8(output.stderr).unwrap();
    let is_about_it = |line: &&str| line.contains("panic") || line.contains("internal error");
    let lines: Vec<_> = printed.lines().filter(is_about_it).collect();
    assert!(output.status.success(), "{printed}");
    assert!(
        matches!(lines[..], [line] if line.contains("on purpose); please report it")),
        "{lines:?}"
    );
}
