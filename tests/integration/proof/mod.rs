//! What a run leaves to show that it used RDMA: counters, an exit status and a trace.

mod counters;
mod require_traffic;
mod summary;
mod trace;

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::harness::{Finished, Host, Link, Run, c_program, prefix, scratch_dir};

/// The `ferrule` command itself.
fn tool(host: &Host, line: &str) -> Run {
    host.command_as(host.user, "").arg(prefix().join("bin/ferrule")).line(line)
}

/// A case of `c-tests/guest/endings.c`.
fn ending(host: &Host, case: &str) -> Run {
    host.ferrule("").arg(c_program("guest-tests")).arg(format!("endings.{case}"))
}

/// The process of such a case, its messages and their bytes, as it has counted them itself.
fn own_counts(finished: &Finished) -> [u64; 3] {
    let mut words = finished.stdout.split_whitespace();
    std::array::from_fn(|_| words.next().unwrap().parse().unwrap())
}

fn json_in(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// What `ferrule stats DIR --json` says.
fn processes(host: &Host, folder: &Path) -> Vec<Value> {
    let finished = tool(host, "stats --json").arg(folder).run();
    assert_eq!(finished.stderr, "");
    serde_json::from_str(&finished.stdout).unwrap()
}

#[test]
fn a_bad_folder_or_file_is_refused_before_anything_starts() {
    let (host, dir) = (Host::new(Link::Auto), scratch_dir());
    fs::write(dir.path().join("file"), "").unwrap();
    let long = "n".repeat(300);
    let everywhere = ["file/below", "/proc/absent", "/dev/null", &long];
    for (option, paths) in [
        ("--stats-dir", &["file", "/proc"][..]),
        ("--trace", &[".", "absent/a", "absent/"]),
        ("--pcap", &[".", "absent/a"]),
    ] {
        for path in paths.iter().chain(&everywhere).map(|path| dir.path().join(path)) {
            for launcher in ["run", "job --id 7", "cluster -n 2"] {
                let command = tool(&host, launcher).arg(option).arg(&path).line("-- echo started");
                let finished = command.run_to_failure();
                assert_eq!(
                    (finished.status.code(), &*finished.stdout),
                    (Some(2), ""),
                    "{finished}"
                );
                assert!(finished.stderr.contains(option), "{finished}");
            }
        }
    }
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
}

#[test]
fn a_path_that_is_not_text_is_refused() {
    let (host, dir) = (Host::new(Link::Auto), scratch_dir());
    let script = r#"cd "$1" && mkdir -p $'\xe9' && cd $'\xe9' && "$0" profiles e810 >nic.toml &&
                    "$0" run $2 -- echo started"#;
    for option in ["--stats-dir stats", "--trace a.json", "--pcap a.pcap", "--like nic.toml"] {
        let shell = host.command_as(host.user, "bash -c").arg(script);
        let finished =
            shell.arg(prefix().join("bin/ferrule")).arg(dir.path()).arg(option).run_to_failure();
        assert_eq!((finished.status.code(), &*finished.stdout), (Some(2), ""), "{finished}");
        assert!(finished.stderr.contains("not UTF-8"), "{finished}");
    }
}
