//! Faults in running programs.

use super::cases;
use crate::harness::{Host, Link, both_cores, on_each_link};

fn in_a_running_program(link: Link) {
    let command = cases(&Host::new(link), "injection");
    let _cores = both_cores();
    let finished = command.run();
    assert_eq!(finished.counters["tx_packets"], finished.counters[link.counter()]);
    assert_eq!(finished.counters["malformed_packets"], 0, "{finished}");
}
on_each_link!(in_a_running_program);
