//! Descriptors that are not what their place calls for.

use super::*;
use crate::transport::{Form, RingId};
use crate::wire::local::{MAX_DATA, RuDescriptor as Descriptor, RuPart};
use std::cell::Cell;
use std::rc::Rc;
use zerocopy::{FromBytes, IntoBytes};

const LEN: usize = MAX_DATA as usize + 1000;
const THERE: usize = 1 << 20;

/// A pair with an open PDC, whose parts `change` sees. It counts those that it has changed.
fn pair_with(
    change: impl Fn(&mut RuPart, &mut Vec<u8>) -> bool + 'static,
) -> (World, Rc<Cell<u32>>) {
    let (mut world, count) = (World::pair(), Rc::new(Cell::new(0)));
    world.net.best_form = Form::Descriptor;
    world.open((0, 1));
    let changed = count.clone();
    world.tap = Box::new(move |datagram, _| {
        if datagram.form == Form::Descriptor && datagram.bytes[0] & Descriptor::PART != 0 {
            let (mut part, data) = RuPart::read_from_prefix(&datagram.bytes).unwrap();
            let mut data = data.to_vec();
            changed.set(changed.get() + u32::from(change(&mut part, &mut data)));
            datagram.bytes = [part.as_bytes(), &data].concat();
        }
        true
    });
    world.host.write(0, &bytes(1, LEN));
    (world, count)
}

#[test]
fn a_part_of_another_message_does_not_end_a_send() {
    let (mut world, changed) = pair_with(|part, data| {
        if part.offset > 0 {
            data.clear();
            part.length = part.offset;
        }
        part.offset > 0
    });
    world.receive(1, THERE, LEN);
    world.send((0, 1), 1, (0, LEN));
    world.run_ms(100);
    assert_eq!((changed.get(), world.statuses(0)), (1, vec![(1, Status::Success)]));
    assert_eq!(Vec::from_iter(world.completions(1).iter().map(|it| it.byte_len)), [LEN as u32]);
    assert!(world.host.read(THERE, LEN) == bytes(1, LEN));
}

#[test]
fn a_read_whose_data_is_cut_short_is_tried_again() {
    let (mut world, changed) = pair_with(|_, data| data.pop().is_some());
    world.read((0, 1), 1, (THERE, LEN), 0);
    world.run_ms(100);
    assert_eq!((changed.get(), world.statuses(0)), (2, vec![(1, Status::Success)]));
    assert!(world.host.read(THERE, LEN) == bytes(1, LEN));
}

#[test]
fn a_target_that_answers_by_socket_gets_no_descriptor() {
    let mut world = World::pair();
    world.net.best_form = Form::Descriptor;
    world.tap = Box::new(|datagram, _| {
        assert_eq!(datagram.form, Form::Packet);
        datagram.ring = RingId::NONE;
        true
    });
    (0..3).for_each(|_| world.open((0, 1)));
}
