//! `--adversarial`.

use super::{check_tests, in_each_form};
use crate::c_tests::{ON_EACH_LINK, verbs_tests};
use crate::harness::{ADVERSARIAL, Host, Link, both_cores, variants};

fn mistakes_have_their_effect(link: Link) {
    let (host, _cores) = (Host::new(link), both_cores());
    for command in in_each_form(|| check_tests(&host, ADVERSARIAL, "adversary")) {
        command.run().counters.assert_only(link);
    }
}
variants!(mistakes_have_their_effect { auto: Link::Auto, udp: Link::Udp });

#[test]
fn our_own_suite_passes() {
    /// It tests the very kindness that an adversarial device does without.
    const KIND: &str = "events.a_completion_between_an_empty_poll_and_the_request_notifies";
    let host = Host::new(Link::Auto).adversarial();
    let cases = verbs_tests(&host, "--list").args(ON_EACH_LINK).arg("xrc").run().stdout;
    let command = verbs_tests(&host, "").args(cases.lines().filter(|case| *case != KIND));
    let _cores = both_cores();
    command.run().counters.assert_only(Link::Auto);
}

#[test]
fn the_seed_is_told_unless_it_is_given() {
    let case = "adversary.error_completions_keep_only_their_defined_fields";
    let stderr = |options| check_tests(&Host::new(Link::Auto), options, case).run().stderr;
    assert_eq!(stderr("--adversarial on").matches("being adversarial with --seed ").count(), 1);
    assert_eq!(stderr(ADVERSARIAL), "");
}
