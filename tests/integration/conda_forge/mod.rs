//! What needs programs from conda-forge, which `scripts/test` installs.

mod glibc;
mod releases;

use crate::harness::{Host, Link, checkout, tools};

#[test]
fn the_github_actions_example_is_valid() {
    let actionlint =
        Host::new(Link::Auto).command("").arg(tools().join("actionlint/bin/actionlint"));
    actionlint.arg(checkout().join("examples/github-actions.yml")).run();
}
