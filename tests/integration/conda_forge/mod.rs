//! What needs programs from conda-forge, which `scripts/test` installs.

mod releases;

use std::path::{Path, PathBuf};

use crate::harness::{Host, Link, checkout};

/// The prefix of an installed package, such as `rdma-core-65`.
fn installed(package: &str) -> PathBuf {
    let tools = std::env::var_os("FERRULE_TEST_TOOLS").expect("run the tests with scripts/test");
    Path::new(&tools).join(package)
}

#[test]
fn the_github_actions_example_is_valid() {
    let actionlint = Host::new(Link::Auto).command("").arg(installed("actionlint/bin/actionlint"));
    actionlint.arg(checkout().join("examples/github-actions.yml")).run();
}
