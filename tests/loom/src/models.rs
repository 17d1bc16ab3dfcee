//! Each function is run once for every way in which its two threads can interleave.

use crate::host::{clock::Time, mapping::Mapping};
use crate::link::Sleep;
use crate::pending::PendingSet;
use crate::ring::{self, Label, Reader, Writer};
use crate::transport::Form;
use crate::wait::Wait;
use crate::wire::ip::Protocol;
use loom::thread;
use real_std::rc::Rc;

fn new_ring() -> (Writer<Mapping>, Reader<Mapping>) {
    let memory = Mapping((0..ring::BYTES / 8).map(|_| Default::default()).collect());
    (Writer::new(memory.clone(), 1), Reader::new(memory, 1).unwrap())
}

fn label(form: Form, number: u16) -> Label {
    Label { protocol: Protocol::Roce, form, src_port: number, traffic_class: 0, hop_limit: 0 }
}

fn push(writer: &mut Writer<Mapping>, number: u16) -> bool {
    writer.push(label(Form::Packet, number), &[], 0, |_| Ok::<_, ()>(())).is_some()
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
                writer.show();
            }
        }
    });
    for number in 1..=3 {
        let label = loop {
            match reader.peek(&mut []).unwrap() {
                Some((label, _)) => break label,
                None => thread::yield_now(),
            }
        };
        assert_eq!(label.src_port, number);
        reader.pop(0);
    }
    writing.join().unwrap();
}

/// A stale label would be a packet's, or none.
pub fn short_descriptors_arrive_whole_and_in_order() {
    let (mut writer, mut reader) = new_ring();
    let writing = thread::spawn(move || {
        for _ in 0..2 {
            while !writer.push_short(label(Form::Descriptor, 0), &[0; 48], 0) {
                writer.show();
                thread::yield_now();
            }
        }
        writer.show();
    });
    for _ in 0..2 {
        let mut cursor = reader.cursor();
        while !cursor.has_record() {
            thread::yield_now();
        }
        assert!(cursor.short().is_some());
        cursor.advance(0);
        let position = cursor.release();
        reader.move_to(position);
    }
    writing.join().unwrap();
}

pub fn a_sleeping_reader_is_woken() {
    let (mut writer, reader) = new_ring();
    let writing = thread::spawn(move || {
        assert!(push(&mut writer, 1));
        writer.publish()
    });
    reader.announce_sleep(ring::WATCHING);
    let sleeps = reader.peek(&mut []).unwrap().is_none();
    let wakes_it = writing.join().unwrap();
    assert!(wakes_it || !sleeps);
}

/// Two numbers in one word are inserted while the worker drains the set.
pub fn no_pending_number_is_missed() {
    let pending = Rc::new(PendingSet::new(2));
    let theirs = pending.clone();
    let program = thread::spawn(move || (0..2).for_each(|number| theirs.insert(number)));
    let mut drained = vec![];
    pending.drain(|number| drained.push(number));
    program.join().unwrap();
    pending.drain(|number| drained.push(number));
    assert_eq!(drained, [0, 1]);
}

/// The program sets a deadline as the progress thread goes to sleep. The thread's last watch ended
/// before that deadline, and its next will end after it.
pub fn a_new_deadline_is_not_slept_through() {
    let shared = Rc::new((Wait::default(), PendingSet::new(1)));
    let (wait, pending) = &*shared;
    wait.watch_until(Time(10));

    let theirs = shared.clone();
    let program = thread::spawn(move || {
        let (wait, pending) = &*theirs;
        pending.insert(0);
        wait.on_deadline(Time(20))
    });
    assert_eq!(wait.announce(), Sleep::Watch);
    let sleeps = pending.is_empty();
    wait.watch_until(Time(30));
    let wakes_it = program.join().unwrap();
    assert!(wakes_it || !sleeps);
}

/// The program polls for the last time and arms its CQ, as the progress thread goes to sleep.
pub fn arming_ends_a_nap() {
    let wait = Rc::new(Wait::default());
    while !wait.may_nap() {
        wait.count_polls(1);
        wait.on_arrival();
    }
    let theirs = wait.clone();
    let program = thread::spawn(move || {
        theirs.count_polls(1);
        theirs.on_arming()
    });
    let sleep = wait.announce();
    let wakes_it = program.join().unwrap();
    assert!(wakes_it || sleep == Sleep::Watch);
}
