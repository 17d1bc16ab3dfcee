//! Each way to install Ferrule, tried away from the checkout.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::harness::{
    Builder, Host, Link, Network, Run, TCP_PORT, User, checkout, package, prefix, repository,
    scratch_dir, tools, unpack,
};
use crate::recipes::recipe;

fn command(line: &str) -> Run {
    Host::new(Link::Auto).command(line)
}

fn runs_devinfo_and_perftest(ferrule: &Path) {
    let (network, unpack_here) = (Network::loopback(Link::Udp), scratch_dir());
    let run = |host: &Host, line| {
        host.with_command(ferrule).ferrule(line).env("XDG_RUNTIME_DIR", unpack_here.path())
    };
    let report = run(&network.server, "ibv_devinfo").run();
    assert!(
        report.stdout.contains("ferrule0") && report.stdout.contains("PORT_ACTIVE"),
        "{report}"
    );
    let perftest = |host: &Host| run(host, "ib_write_bw -F -n 100");
    let [_, client] = network.run_pair_with(TCP_PORT, perftest);
    assert!(client.stdout.contains(" 65536      100 "), "{client}");
}

fn runs_ru_hello(ferrule: &Path, program: &Path) {
    let host = Network::loopback(Link::Udp);
    let hello = |address| host.server.with_command(ferrule).at(address).ferrule("").arg(program);
    let mut server = hello("127.0.0.1").line("server 127.0.0.2").spawn();
    server.wait_for_output("ready");
    let client = hello("127.0.0.2").line("client 127.0.0.1").run();
    assert!(client.stdout.contains("received \"hello from the server\""), "{client}");
    client.counters.assert_only(Link::Udp);
    server.finish();
}

/// For a build of `tests/cmake-client`.
fn serves_the_cmake_client(ferrule: &Path, build: &Path) {
    runs_ru_hello(ferrule, &build.join("ru_hello"));
    command("ctest --no-tests=error --output-on-failure --test-dir").arg(build).run();
}

/// Uses an installed prefix in every way.
fn is_complete(prefix: &Path) {
    let (ferrule, dir) = (prefix.join("bin/ferrule"), scratch_dir());
    let preloaded = command("").arg(&ferrule).line("run -- printenv LD_PRELOAD").run().stdout;
    assert_eq!(Path::new(preloaded.trim()), prefix.join("lib/libferrule.so"));
    runs_devinfo_and_perftest(&ferrule);
    crate::man_pages::are_in(prefix);
    crate::dissector::is_installed(prefix);

    let program = dir.path().join("by-pkg-config");
    command("sh -c")
        .arg(r#"cc "$0" -o "$1" $(pkg-config --cflags --libs ferrule)"#)
        .args([&prefix.join("share/doc/ferrule/examples/ru_hello.c"), &program])
        .env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig"))
        .run();
    runs_ru_hello(&ferrule, &program);

    let configure = command("cmake -S").arg(checkout().join("tests/cmake-client"));
    configure.arg("-B").arg(dir.path()).env("CMAKE_PREFIX_PATH", prefix).run();
    command("cmake --build").arg(dir.path()).run();
    serves_the_cmake_client(&ferrule, dir.path());
}

const PRINT_COMMAND: &str = "import ferrule; print(ferrule.find_command())";

/// For the system's Python. Pytest must find the plug-in by itself.
fn has_the_python_module(prefix: &Path) {
    let python = |line: &str| {
        let python = command("env -C").arg(prefix).line("/usr/bin/python3 -B").line(line);
        python.env("PYTHONPATH", prefix.join("lib/python3/dist-packages"))
    };
    let found = python("-c").arg(PRINT_COMMAND).run().stdout;
    assert_eq!(Path::new(found.trim()), prefix.join("bin/ferrule"));
    let markers = python("-m pytest -p no:cacheprovider --markers").run();
    assert!(markers.stdout.contains("ferrule_cluster"), "{markers}");
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn the_tarball() {
    let (tarball, dir) = (package(".tar.gz"), scratch_dir());
    unpack(&tarball, dir.path());
    let [top] = entries(dir.path()).try_into().unwrap();
    let moved = dir.path().join("moved");
    fs::rename(top, &moved).unwrap();
    is_complete(&moved);
    has_the_python_module(&moved);
}

/// The container tests install it with dpkg.
#[test]
fn the_deb() {
    let (deb, dir) = (package(".deb"), scratch_dir());
    let depends = command("dpkg-deb --field").arg(&deb).arg("Depends").run().stdout;
    assert!(depends.contains("libibverbs1") && depends.contains("libc6"), "{depends}");
    unpack(&deb, dir.path());

    // Nothing in /etc, and no header where a program that did not ask would find it.
    let usr = dir.path().join("usr");
    assert_eq!(entries(dir.path()), [usr.as_path()]);
    assert_eq!(entries(&usr.join("include")), [usr.join("include/ferrule")]);
    is_complete(&usr);
    has_the_python_module(&usr);
}

/// Runs the manual's recipe for pytest, with no other Ferrule on the PATH.
#[test]
fn the_wheel() {
    let (wheel, dir) = (package(".whl"), scratch_dir());
    let files = [wheel, checkout().join("examples/test_partition.py")];
    command("install --mode 644").args(files).arg(dir.path()).run();
    let shell = |script: &str| {
        let shell = Host::new(Link::Auto).command_as(User::Nobody, "env -C").arg(dir.path());
        let shell = shell.line("sh -ec").arg(script).env("PATH", "/usr/bin:/bin");
        shell.env("PIP_NO_INDEX", "1").env("PIP_FIND_LINKS", tools().join("wheels")).run()
    };
    let finished = shell(&recipe("pytest", "sh"));
    assert!(finished.stdout.contains("= 1 passed in"), "{finished}");

    let environment = dir.path().join(".venv");
    is_complete(&environment);
    let found = shell(&format!(".venv/bin/python -c '{PRINT_COMMAND}'")).stdout;
    assert_eq!(Path::new(found.trim()), environment.join("bin/ferrule"));

    let left =
        shell(".venv/bin/pip uninstall -qy ferrule; find .venv ! -type d -ipath '*ferrule*'");
    assert_eq!(left.stdout, "");
}

#[test]
fn fetch_content() {
    let (url, dir) = (format!("-DFERRULE_URL={}", repository().url), scratch_dir());
    Builder::start().cmake(&checkout().join("tests/cmake-client"), dir.path(), &[&url]);
    let ferrule = dir.path().join("_deps/ferrule-build/bin/ferrule");
    runs_devinfo_and_perftest(&ferrule);
    serves_the_cmake_client(&ferrule, dir.path());
}

#[test]
fn cargo_install() {
    let (url, root) = (&repository().url, scratch_dir());
    let folder = root.path().to_str().unwrap();
    Builder::start()
        .cargo(&["install", "--locked", "--git", url, "ferrule", "--debug", "--root", folder]);

    let ferrule = root.path().join("bin/ferrule");
    assert_eq!(entries(&root.path().join("bin")), [ferrule.as_path()]);
    runs_devinfo_and_perftest(&ferrule);
}

/// A copy of the command with no library near it, in a folder that is also its place to unpack.
struct Alone(TempDir);

impl Alone {
    fn new() -> Self {
        let dir = scratch_dir();
        command("cp").arg(prefix().join("bin/ferrule")).arg(dir.path()).run();
        Self(dir)
    }

    /// Shows the device, and returns what was preloaded.
    fn library(&self, host: &Host) -> PathBuf {
        let host = host.with_command(&self.0.path().join("ferrule"));
        // Like many programs, bash here closes the descriptors that it does not know.
        let script = "echo $LD_PRELOAD; ibv_devinfo 300<&- | grep -q PORT_ACTIVE";
        let finished = host
            .ferrule("bash -c")
            .arg(script)
            .env("XDG_RUNTIME_DIR", self.0.path())
            .env("TMPDIR", "/tmp")
            .run();
        assert_eq!(finished.stderr, "");
        finished.stdout.trim().into()
    }
}

#[test]
fn a_damaged_unpacked_library_is_not_used() {
    let (alone, host) = (Alone::new(), Host::new(Link::Auto));
    let first = alone.library(&host);
    assert!(first.starts_with(alone.0.path()), "{first:?}");
    assert_eq!(alone.library(&host), first);
    fs::write(&first, "").unwrap();
    assert_ne!(alone.library(&host), first);
}

#[test]
fn the_command_alone_serves_a_read_only_root() {
    let (alone, host) = (Alone::new(), Host::new(Link::Auto));
    // As in `docker run --read-only`. Only this host's mount namespace is affected, and the
    // counters can still be written.
    let script = r#"mount -t tmpfs -o noexec tmpfs /dev/shm
        mount --bind "$0/.." "$0/.."
        for folder in "$0" /tmp /var/tmp; do mount --rbind -o ro "$folder" "$folder"; done"#;
    host.command("sh -ec").arg(script).arg(alone.0.path()).run();
    let library = alone.library(&host);
    assert!(library.starts_with("/proc"), "{library:?}");
}

#[test]
fn each_subcommand_has_a_man_page_with_its_options() {
    let help =
        |words: &[&str]| command("").arg(prefix().join("bin/ferrule")).args(words).run().stdout;
    let man = |page: &str| {
        let man = command("man --warnings --manpath").arg(prefix().join("share/man")).arg(page);
        let finished = man.env("MANWIDTH", "1000").env("LC_ALL", "C.UTF-8").run();
        assert_eq!(finished.stderr, "");
        finished.stdout
    };
    let overview = help(&["--help"]);
    let listed = overview.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names: Vec<_> = listed.map_while(|line| line.split_whitespace().next()).collect();
    assert!(names.contains(&"run"), "{overview}");
    for name in names.into_iter().filter(|name| *name != "help") {
        let (page, usage) = (man(&format!("ferrule-{name}")), help(&[name, "-h"]));
        assert!(man("ferrule").contains(&format!("ferrule-{name}(1)")));
        let lines = usage.lines().filter(|line| line.trim_start().starts_with('-'));
        for option in lines.filter_map(|line| line.split(' ').find(|word| word.starts_with("--"))) {
            assert!(page.contains(option), "{option} in {page}");
        }
    }
}

#[test]
fn the_shells_complete_subcommands_and_options() {
    let share = prefix().join("share");
    let complete = |words: &[&str]| {
        let script = r#"source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
            _ferrule "$1" "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[*]}""#;
        let bash =
            command("bash -c").arg(script).arg(share.join("bash-completion/completions/ferrule"));
        bash.args(words.iter().map(OsStr::new)).run().stdout
    };
    assert_eq!(complete(&["ferrule", "prov"]), "provider\n");
    assert_eq!(complete(&["ferrule", "run", "--netd"]), "--netdev\n");
    for script in ["zsh/site-functions/_ferrule", "fish/vendor_completions.d/ferrule.fish"] {
        assert!(fs::read_to_string(share.join(script)).unwrap().contains("netdev"), "{script}");
    }
}
