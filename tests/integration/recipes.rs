//! The text of `docs/recipes.md`, run as it stands. `packages::the_wheel` runs pytest's.

use std::path::Path;
use std::{env, fs};

use crate::harness::{
    Host, Link, Run, User, both_cores, c_program, checkout, prefix, rdma_sys_client, scratch_dir,
};

const NO_TRAFFIC: i32 = 67;

/// The block of code in `language` under `heading`.
pub fn recipe(heading: &str, language: &str) -> String {
    let page = fs::read_to_string(checkout().join("docs/recipes.md")).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let mut blocks = section.split("```").skip(1).step_by(2);
    blocks.find_map(|block| block.strip_prefix(language)).unwrap().into()
}

/// A script in `folder`, with Ferrule on its PATH.
fn shell(user: User, folder: &Path, script: &str) -> Run {
    let path = format!("{}/bin:{}", prefix().display(), env::var("PATH").unwrap());
    let shell = Host::new(Link::Auto).command_as(user, "env -C").arg(folder);
    shell.line("sh -ec").arg(script).env("PATH", path)
}

#[test]
fn cargo_test() {
    // The client's dependencies are built by now, and Cargo needs no network.
    rdma_sys_client();
    let (dir, package) = (scratch_dir(), checkout().join("tests/rdma-sys-client"));
    fs::create_dir(dir.path().join(".cargo")).unwrap();
    fs::write(dir.path().join(".cargo/config.toml"), recipe("cargo test", "toml")).unwrap();
    let run = |line: &str, filter: &str| {
        let options = r#"--offline --manifest-path "$0/Cargo.toml" --target-dir "$0/target""#;
        shell(User::Root, dir.path(), &format!("{} {options} {filter}", line.trim())).arg(&package)
    };

    let requiring = recipe("cargo test", "sh");
    for line in ["cargo test", &requiring] {
        let finished = run(line, "").run();
        assert!(finished.stdout.contains("test each_operation ... ok"), "{finished}");
    }
    let idle = run(&requiring, "no_such_test").run_to_failure();
    assert_eq!(idle.status.code(), Some(NO_TRAFFIC), "{idle}");
}

#[test]
fn ctest() {
    const PROJECT: &str = "cmake_minimum_required(VERSION 3.21)
        project(Recipe LANGUAGES NONE)
        foreach(target app mpi_app)
          add_executable(${target} IMPORTED)
          set_target_properties(${target} PROPERTIES IMPORTED_LOCATION $ENV{${target}})
        endforeach()";
    let dir = scratch_dir();
    let text = PROJECT.to_owned() + &recipe("CTest", "cmake");
    fs::write(dir.path().join("CMakeLists.txt"), text).unwrap();
    let ctest = |app: &Path, mpi_app: &Path| {
        let script = "cmake -B build && ctest --test-dir build --output-on-failure";
        shell(User::Nobody, dir.path(), script).env("app", app).env("mpi_app", mpi_app)
    };

    let command = ctest(&c_program("dlopen-client"), &c_program("mpi-allreduce"));
    let _cores = both_cores();
    let finished = command.run();
    assert!(finished.stdout.contains(" 0 tests failed out of 3"), "{finished}");

    let idle = ctest("/bin/true".as_ref(), "/bin/true".as_ref()).run_to_failure();
    assert_eq!(idle.stdout.matches("no message went through Ferrule").count(), 3, "{idle}");
}
