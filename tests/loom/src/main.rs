//! Checks the ring, the pending set and the wake-up protocols under every interleaving, with loom.
//!
//! The product's own source files are compiled here, unchanged. This crate poses as their `std`,
//! so that they get loom's atomics, and `surroundings` supplies the little else that they use.
#![no_std]

#[macro_use]
extern crate std as real_std;
extern crate self as std;

mod models;
mod surroundings;

#[rustfmt::skip]
#[allow(dead_code)]
#[path = "../../../src/link/ring.rs"]
mod ring;
#[rustfmt::skip]
#[allow(dead_code)]
#[path = "../../../src/engine/wait.rs"]
mod wait;
#[rustfmt::skip]
#[allow(dead_code)]
#[path = "../../../src/engine/pending.rs"]
mod pending;

use real_std::{arch, boxed, iter};
use surroundings::{host, link, memory, sync, transport, wire};

fn main() {
    let models: [(&str, fn()); 6] = [
        ("records arrive whole and in order", models::records_arrive_whole_and_in_order),
        ("so do short descriptors", models::short_descriptors_arrive_whole_and_in_order),
        ("a sleeping reader is woken", models::a_sleeping_reader_is_woken),
        ("no pending number is missed", models::no_pending_number_is_missed),
        ("a new deadline is not slept through", models::a_new_deadline_is_not_slept_through),
        ("arming ends a nap", models::arming_ends_a_nap),
    ];
    for (name, model) in models {
        loom::model(model);
        println!("ok   {name}");
    }
}
