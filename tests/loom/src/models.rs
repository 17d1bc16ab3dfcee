//! Each function is run once for every way in which its two threads can interleave.

use crate::doorbells::Doorbells;
use crate::host::{clock::Time, mapping::Mapping};
use crate::ring::{self, Label, Reader, Writer};
use crate::sleep::{Depth, Sleep};
use crate::wire::ip::Protocol;
use loom::thread;
use real_std::rc::Rc;

fn new_ring() -> (Writer<Mapping>, Reader<Mapping>) {
    let memory = Mapping((0..ring::BYTES / 8).map(|_| Default::default()).collect());
    (Writer::new(memory.clone(), 1), Reader::new(memory, 1).unwrap())
}

fn push(writer: &mut Writer<Mapping>, number: u16) -> bool {
    let label =
        Label { protocol: Protocol::Roce, src_port: number, traffic_class: 0, hop_limit: 0 };
    writer.push(label, 0, |_| Ok::<_, ()>(())).is_some()
}

/// The first two records are shown together, and the third takes the place of the first.
pub fn records_arrive_whole_and_in_order() {
    let (mut writer, mut reader) = new_ring();
    let writing = thread::spawn(move || {
        for number in 1..=3 {
            while !push(&mut writer, number) {
                thread::yield_now();
            }
            if number > 1 {
                writer.publish();
            }
        }
    });
    for number in 1..=3 {
        let label = loop {
            match reader.peek().unwrap() {
                Some((label, _)) => break label,
                None => thread::yield_now(),
            }
        };
        assert_eq!(label.src_port, number);
        reader.pop(0);
    }
    writing.join().unwrap();
}

pub fn a_sleeping_reader_is_woken() {
    let (mut writer, reader) = new_ring();
    let writing = thread::spawn(move || {
        assert!(push(&mut writer, 1));
        writer.publish()
    });
    let sleeps = reader.announce_sleep();
    let rings = writing.join().unwrap();
    assert!(rings || !sleeps);
}

/// Two numbers in one word ring while the dispatcher answers.
pub fn no_doorbell_is_missed() {
    let doorbells = Rc::new(Doorbells::new(2));
    let theirs = doorbells.clone();
    let program = thread::spawn(move || (0..2).for_each(|number| theirs.ring(number)));
    let mut answered = vec![];
    doorbells.answer(|number| answered.push(number));
    program.join().unwrap();
    doorbells.answer(|number| answered.push(number));
    assert_eq!(answered, [0, 1]);
}

/// The program sets a deadline as the progress thread goes to sleep. The thread's last watch ended
/// before that deadline, and its next will end after it.
pub fn a_new_deadline_is_not_slept_through() {
    let shared = Rc::new((Sleep::default(), Doorbells::new(1)));
    let (sleep, doorbells) = &*shared;
    sleep.watch_until(Time(10));

    let theirs = shared.clone();
    let program = thread::spawn(move || {
        let (sleep, doorbells) = &*theirs;
        doorbells.ring(0);
        sleep.notice_deadline(Time(20))
    });
    assert_eq!(sleep.announce(false), Depth::Watch);
    let sleeps = doorbells.are_silent();
    sleep.watch_until(Time(30));
    let wakes_it = program.join().unwrap();
    assert!(wakes_it || !sleeps);
}

/// The program polls for the last time and arms its CQ, as the progress thread goes to sleep.
pub fn arming_ends_a_nap() {
    let sleep = Rc::new(Sleep::default());
    while !sleep.is_polling() {
        sleep.begin_poll();
        sleep.end_poll(Time(1), 0);
    }
    let theirs = sleep.clone();
    let program = thread::spawn(move || {
        theirs.begin_poll();
        theirs.end_poll(Time(2), 0);
        theirs.hand_over()
    });
    let depth = sleep.announce(false);
    let rings = program.join().unwrap();
    assert!(rings || depth == Depth::Watch);
}
