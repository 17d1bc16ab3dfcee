//! How the library gets into a process, and what it does under a libibverbs that it does not know.

use std::collections::BTreeSet;
use std::fs;

use crate::harness::{Finished, Host, Link, c_program, checkout, prefix, scratch_dir};

#[test]
fn by_dlopen_and_dlvsym() {
    let finished = Host::new(Link::Udp).ferrule("").arg(c_program("dlopen-client")).run();
    assert_eq!(finished.stdout, "by way of dlvsym\n");
    finished.counters.assert_only(Link::Udp);
}

#[track_caller]
fn assert_refused(finished: &Finished) {
    let message = "unknown provider interface; Ferrule needs rdma-core 36 to 65";
    assert!(finished.stderr.contains(message), "{finished}");
}

#[test]
fn an_unknown_layout_is_refused() {
    let host = Host::new(Link::Auto);
    let devinfo =
        || host.ferrule("ibv_devinfo").env("LD_PRELOAD", c_program("libibverbs-future.so"));
    assert!(devinfo().run().stdout.contains("PORT_ACTIVE"), "with no new slot, nothing changes");
    for slot in ["0", "30", "70"] {
        assert_refused(&devinfo().env("NEW_SLOT", slot).run_to_failure());
    }
}

#[test]
fn an_unknown_abi_number_is_refused() {
    let (host, dir) = (Host::new(Link::Auto), scratch_dir());
    let folder = host.command("pkg-config --variable libdir libibverbs").run().stdout;
    let rename = r#"sed 's/\(verbs_register_driver_\)[0-9][0-9]/\199/' "$0/$2" >"$1/$2""#;
    let copy = host.command("sh -c").arg(rename).arg(folder.trim()).arg(dir.path());
    copy.arg("libibverbs.so.1").env("LC_ALL", "C").run();
    assert_refused(
        &host.ferrule("ibv_devinfo").env("LD_LIBRARY_PATH", dir.path()).run_to_failure(),
    );
}

fn is_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

fn symbols(which: &str, library: impl AsRef<std::ffi::OsStr>) -> BTreeSet<String> {
    let nm = Host::new(Link::Auto).command("nm --dynamic --format=just-symbols").arg(which);
    let output = nm.arg(library).run().stdout;
    output.lines().map(|line| line.split('@').next().unwrap().to_owned()).collect()
}

#[test]
fn the_library_exports_only_the_hooks_and_the_declared_calls() {
    let read = |path| fs::read_to_string(checkout().join(path)).unwrap();
    let map = read("src/standin/hooks/exports.map");
    let header = read("include/ferrule/ultra_ethernet.h") + &read("include/ferrule/faults.h");
    let hooks = map.split_whitespace().filter_map(|word| word.strip_suffix(';'));
    let hooks = hooks.map(|name| name.trim_end_matches('*'));
    let declarations = header.lines().filter(|line| line.starts_with(char::is_lowercase));
    let calls = declarations
        .filter(|line| !line.starts_with("static"))
        .filter_map(|line| line.split_once('(')?.0.rsplit(|it| !is_name(it)).next());
    let listed = hooks.chain(calls).filter(|name| name.starts_with(is_name)).map(String::from);
    assert_eq!(symbols("--defined-only", prefix().join("lib/libferrule.so")), listed.collect());
}

#[test]
fn the_library_neither_replaces_nor_needs_the_stock_ones() {
    let library = prefix().join("lib/libferrule.so");
    let ours = &symbols("--defined-only", &library) | &symbols("--undefined-only", &library);
    for name in ["libibverbs", "librdmacm"] {
        let folder = Host::new(Link::Auto).command("pkg-config --variable libdir").arg(name).run();
        let stock = symbols("--defined-only", format!("{}/{name}.so.1", folder.stdout.trim()));
        assert!(stock.len() > 50, "{stock:?}");
        assert_eq!(&stock & &ours, BTreeSet::new());
    }
}
