//! The packages are for glibc 2.28: by their symbols, and under its loader and libraries.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use super::releases::{NEWEST, rdma_core};
use crate::harness::{
    Host, Link, Network, Run, TCP_PORT, both_cores, c_program, checkout, package, scratch_dir,
    tools, unpack, variants,
};

fn sysroot() -> PathBuf {
    let platform = ARCH.trim_start_matches("x86_");
    tools().join(format!("sysroot_linux-{platform}-2.28/{ARCH}-conda-linux-gnu/sysroot"))
}

fn loader() -> PathBuf {
    sysroot().join("lib64/ld-2.28.so")
}

/// The system's rdma-core needs the system's glibc.
fn libraries() -> String {
    format!("{}/lib64:{}/lib", sysroot().display(), rdma_core(NEWEST).display())
}

fn command(line: &str) -> Run {
    Host::new(Link::Auto).command(line)
}

fn needs_no_newer_symbol(ending: &str) {
    let (package, dir) = (package(ending), scratch_dir());
    unpack(&package, dir.path());
    let find = command("find").arg(dir.path()).line("-type f -size +1M");
    let files = find.run().stdout;
    assert_eq!(files.lines().count(), 2, "the command and the library: {files}");
    for file in files.lines() {
        let needs = command("readelf --version-info").arg(file).run().stdout;
        let versions = needs.split_whitespace().filter_map(|word| word.strip_prefix("GLIBC_"));
        let minor = |version: &str| -> u32 {
            version.split('.').nth(1).and_then(|minor| minor.parse().ok()).expect(version)
        };
        assert!(versions.map(minor).max().expect(&needs) <= 28, "{file}: {needs}");
    }
}
variants!(needs_no_newer_symbol { wheel: ".whl", tarball: ".tar.gz", deb: ".deb" });

#[test]
fn the_packages_say_so() {
    let wheel = package(".whl");
    assert!(wheel.to_string_lossy().ends_with(&format!("-py3-none-manylinux_2_28_{ARCH}.whl")));
    let depends = command("dpkg-deb --field").arg(package(".deb")).arg("Depends").run().stdout;
    assert!(depends.contains("libc6 (>= 2.28)"), "{depends}");
}

/// The command is loaded by that glibc too. It then finds no library beside it, and unpacks its own.
#[test]
fn stock_programs_run_under_it() {
    let (deb, dir) = (package(".deb"), scratch_dir());
    unpack(&deb, dir.path());
    let load = format!("{} --inhibit-cache --library-path {}", loader().display(), libraries());
    let launcher = dir.path().join("launcher");
    let script = format!("#!/bin/sh\nexec {load} {}/usr/bin/ferrule \"$@\"", dir.path().display());
    // Written by another process, so that none of our children can have it open when it is run.
    command("sh -c").arg(r#"echo "$1" >"$0" && chmod 755 "$0""#).arg(&launcher).arg(script).run();

    for link in Link::ALL {
        let pingpong = |host: &Host| {
            let program = rdma_core(NEWEST).join("bin/ibv_rc_pingpong");
            let run = host.with_command(&launcher).ferrule(&load).arg(program);
            let run = run.line("-g 0 -e -c -n 50 -s 20000").env("LD_BIND_NOW", "1");
            run.env("XDG_RUNTIME_DIR", dir.path())
        };
        for side in Network::loopback(link).run_pair_with(TCP_PORT, pingpong) {
            assert!(side.stdout.contains("50 iters in"), "{side}");
            assert!(!side.stdout.contains("invalid data"), "{side}");
            assert_eq!(side.stderr, "");
        }
    }
}

/// The files of `c-tests/` that lean most on libc and its hooks.
const TOPICS: &str = "bystanders.c descriptors.c forks.c heap.c mappings.c netlink.c spellings.c \
                      cm/channels.c guest/cancellation.c";

/// There `stat` is `__xstat`, `closefrom` does not exist, and libpthread and libdl are separate.
#[test]
fn the_hooks_work_under_it_and_under_the_systems() {
    const BUILD: &str = r#"cd "$0" && sysroot=$1 && shift && cc --sysroot="$sysroot" \
        -B"$sysroot/usr/lib64" -L"$sysroot/usr/lib64" -idirafter /usr/include \
        -std=c11 -D_GNU_SOURCE -include loading/glibc_2_28.h -Wall -Wextra -Werror -O1 -pthread \
        support/*.c cm/ids.c "$@" -lferrule -libverbs -lrdmacm -ldl"#;
    let (deb, dir, ours) = (package(".deb"), scratch_dir(), c_program("verbs-tests"));
    unpack(&deb, dir.path());
    let (usr, program) = (dir.path().join("usr"), dir.path().join("cases"));
    command("cp").arg(c_program("libhas-buffer.so")).arg(dir.path()).run();
    let flag = |name: &str, path: &Path| format!("{name}{}", path.display());

    let _cores = both_cores();
    command("sh -c")
        .arg(BUILD)
        .args([checkout().join("c-tests"), sysroot()])
        .line(TOPICS)
        .args([flag("-o", &program), flag("-I", &usr.join("include/ferrule"))])
        .args([flag("-L", &usr.join("lib")), flag("-L", &rdma_core(NEWEST).join("lib"))])
        .arg(flag("-Wl,--dynamic-linker=", &loader()))
        .arg(format!("-Wl,--disable-new-dtags,-rpath={}", libraries()))
        .run();

    let host = Host::new(Link::Auto).with_command(&usr.join("bin/ferrule"));
    let loaded = host.ferrule("env LD_TRACE_LOADED_OBJECTS=1").arg(&program).run().stdout;
    for library in ["libc.so.6", "libpthread.so.0", "libdl.so.2"] {
        let path = sysroot().join("lib64").join(library);
        assert!(loaded.contains(path.to_str().unwrap()), "{loaded}");
    }
    let path = format!("{}/bin:/usr/sbin:/usr/bin:/sbin:/bin", usr.display());
    let run = |program: &Path| host.ferrule("").arg(program).env("PATH", &path);
    let cases = run(&program).arg("--list").run().stdout;
    // These packages are unoptimised, and their frames are larger.
    let cases = cases.lines().filter(|case| *case != "bystanders.a_signal_stack_is_enough");
    let old = run(&program).args(cases).run();
    assert!(old.counters["shm_tx_packets"] > 0, "{old}");
    run(&ours).line("descriptors spellings").run();
}
