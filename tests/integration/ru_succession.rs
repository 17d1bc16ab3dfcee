//! Ranks that are replaced while their peers go on.

use crate::c_tests::verbs_tests;
use crate::harness::{Host, Link, both_cores, on_each_link};

pub const TOPICS: &[&str] = &["ru_succession"];

fn run(link: Link, options: &str) {
    let command = verbs_tests(&Host::new(link), "ru_succession").options(options);
    let _cores = both_cores();
    let counters = command.run().counters;
    counters.assert_only(link);
    assert_eq!(counters["injected_drops"] > 0, !options.is_empty());
}

fn under_loss(link: Link) {
    run(link, "--drop 5%");
}
on_each_link!(under_loss);

#[test]
fn with_descriptors() {
    run(Link::Auto, "");
}
