//! Programs that are built with a sanitizer: GCC's shared runtimes, and Clang's static ones.

use std::path::PathBuf;

use tempfile::TempDir;

use crate::harness::{Host, Link, Run, both_cores, checkout, prefix, scratch_dir, variants};

struct Programs(TempDir);

impl Programs {
    /// `cases` has `c-tests/sanitized`, and is linked with Ferrule. `stock` is not.
    fn build(compiler: &str, sanitizer: &str) -> Self {
        const SCRIPT: &str = r#"
            set -e; cd "$0"; out=$1; shift
            set -- "$@" -std=c11 -D_GNU_SOURCE -Wall -Wextra -Werror -g -O1 -pthread
            "$@" -o "$out/stock" loading/dlopen.c -ldl
            "$@" -o "$out/cases" sanitized/*.c support/*.c cm/ids.c \
                $(pkg-config --cflags --libs ferrule librdmacm)"#;
        let (dir, _cores) = (scratch_dir(), both_cores());
        let shell = Host::new(Link::Auto).command("sh -c").arg(SCRIPT);
        let build = shell.arg(checkout().join("c-tests")).arg(dir.path()).arg(compiler);
        let search_path = prefix().join("lib/pkgconfig");
        build.arg(format!("-fsanitize={sanitizer}")).env("PKG_CONFIG_PATH", search_path).run();
        Self(dir)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// These runtimes are older than the widest randomisation of addresses, and fail under it.
    fn command(&self, link: Link, wrapper: &str, name: &str) -> Run {
        Host::new(link).ferrule("setarch --addr-no-randomize").line(wrapper).arg(self.path(name))
    }
}

/// `faults` are the cases that the sanitizer must report, each with the words of its report.
fn check(compiler: &str, sanitizer: &str, faults: &[(&str, &str)]) -> Programs {
    let programs = Programs::build(compiler, sanitizer);
    let _cores = both_cores();
    for link in [Link::Auto, Link::Udp] {
        // ThreadSanitizer would wait a second for other threads at each exit.
        let cases = programs.command(link, "", "cases").env("TSAN_OPTIONS", "atexit_sleep_ms=0");
        let finished = cases.arg("correct").run();
        assert!(!finished.stderr.contains("Sanitizer"), "{finished}");
        finished.counters.assert_only(link);
    }
    let stock = programs.command(Link::Udp, "", "stock").run();
    assert_eq!((&*stock.stdout, &*stock.stderr), ("by way of dlvsym\n", ""));

    for (case, report) in faults {
        let cases = programs.command(Link::Auto, "", "cases");
        let finished = cases.arg(format!("faulty.{case}")).run_to_failure();
        assert!(finished.stderr.contains(report), "{finished}");
        assert!(finished.stderr.contains("faulty.c"), "{finished}");
    }
    programs
}

fn address(compiler: &str) {
    let faults = [
        ("an_overflow", "AddressSanitizer: heap-buffer-overflow"),
        ("a_use_after_free", "AddressSanitizer: heap-use-after-free"),
        ("a_leak", "LeakSanitizer: detected memory leaks"),
    ];
    let programs = check(compiler, "address", &faults);

    // A script between `ferrule run` and the program may replace the options.
    programs.command(Link::Udp, "env ASAN_OPTIONS=detect_leaks=0", "stock").run();
    // Those that are set before it are kept.
    let leak = programs.command(Link::Udp, "", "cases").arg("faulty.a_leak");
    leak.env("ASAN_OPTIONS", "detect_leaks=0").run();
}

fn thread(compiler: &str) {
    check(compiler, "thread", &[("a_race", "ThreadSanitizer: data race")]);
}

variants!(address { gcc: "gcc", clang: "clang" });
variants!(thread { gcc: "gcc", clang: "clang" });
