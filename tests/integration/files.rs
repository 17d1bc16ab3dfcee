//! The files that Ferrule writes and loads, among the user's own and other users'.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::Path;

use tempfile::TempDir;

use crate::c_tests::verbs_tests;
use crate::harness::{
    Counters, Finished, Host, Link, User, c_program, has_other_users, prefix, scratch_dir,
};

const NOBODY: u32 = 65534;

fn root() -> Host {
    Host::new(Link::Auto).as_user(User::Root)
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

#[test]
fn counters_replace_no_file_and_follow_no_link() {
    for plant in ["ln mine", "ln -s mine", "ln -s absent"] {
        let dir = scratch_dir();
        fs::write(dir.path().join("mine"), "mine").unwrap();
        let script = format!(
            r#"cd "$1"; {plant} $$.json; echo $$; exec "$0" run --netdev lo --stats-dir . -- ibv_devinfo"#
        );
        let command = root().command("sh -ec").arg(script).arg(prefix().join("bin/ferrule"));
        let stdout = command.arg(dir.path()).run().stdout;
        let pid = stdout.lines().next().unwrap();

        assert_eq!(fs::read_to_string(dir.path().join("mine")).unwrap(), "mine");
        assert!(
            !dir.path().join("absent").exists()
                && dir.path().join(format!("{pid}-2.json")).exists()
        );
        fs::remove_file(dir.path().join(format!("{pid}.json"))).unwrap();
        assert_eq!(Counters::read(dir.path()).processes, 1);
    }
}

fn capture_to(file: &Path) -> Finished {
    verbs_tests(&root(), "atomics.values").options(&format!("--pcap {}", file.display())).run()
}

#[track_caller]
fn assert_private_capture(file: &Path) {
    let found = file.symlink_metadata().unwrap();
    assert!(found.is_file() && found.len() > 100, "{found:?}");
    assert_eq!((found.uid(), found.mode() & 0o777), (0, 0o600));
}

#[test]
fn a_capture_is_private_even_if_its_name_was_made_for_it() {
    let dir = scratch_dir();
    let [new, private, public] = ["new", "private", "public"].map(|name| dir.path().join(name));
    let opened_earlier = File::create(&public).unwrap();
    File::create(&private).unwrap();
    set_mode(&private, 0o600);
    for file in [new, private, public] {
        assert_eq!(capture_to(&file).stderr, "");
        assert_private_capture(&file);
    }
    assert_eq!(opened_earlier.metadata().unwrap().len(), 0);
}

#[test]
fn a_capture_goes_into_no_file_that_another_user_has_put_there() {
    let plants: [fn(&Path, &Path); 3] = [
        |victim, name| symlink(victim, name).unwrap(),
        |victim, name| fs::hard_link(victim, name).unwrap(),
        |_, name| {
            File::create(name).unwrap();
            set_mode(name, 0o600);
            chown(name, Some(NOBODY), None).unwrap();
        },
    ];
    for plant in &plants[..if has_other_users() { 3 } else { 2 }] {
        let dir = scratch_dir();
        let (victim, name) = (dir.path().join("victim"), dir.path().join("a.pcap"));
        File::create(&victim).unwrap();
        set_mode(&victim, 0o600);
        plant(&victim, &name);
        let stderr = capture_to(&name).stderr;
        let chosen = stderr.split_once("capturing to ").and_then(|it| it.1.split_once(','));
        assert_private_capture(Path::new(chosen.expect(&stderr).0));
        assert_eq!([victim, name].map(|file| file.metadata().unwrap().len()), [0, 0]);
    }
}

#[test]
fn a_capture_is_no_device_file() {
    let command = root().ferrule("env FERRULE_PCAP=/dev/null").arg(c_program("verbs-tests"));
    let finished = command.arg("atomics.values").run();
    assert!(finished.stderr.contains("it is not a regular file"), "{finished}");
}

fn copy_of_prefix() -> TempDir {
    let dir = scratch_dir();
    for file in ["bin/ferrule", "lib/libferrule.so"] {
        root().command("install -D").arg(prefix().join(file)).arg(dir.path().join(file)).run();
    }
    dir
}

/// Lets `change` have a prefix. Gives whether its library is still used, and the doctor's report.
fn library_after(change: impl FnOnce(&Path)) -> (bool, String) {
    let (dir, host) = (copy_of_prefix(), root());
    change(dir.path());
    let ferrule = || host.command("").arg(dir.path().join("bin/ferrule"));
    let preloaded = ferrule().line("run -- printenv LD_PRELOAD").run().stdout;
    let is_installed = Path::new(preloaded.trim()) == dir.path().join("lib/libferrule.so");
    (is_installed, ferrule().line("doctor --netdev lo").run().stdout)
}

#[test]
fn no_library_is_loaded_that_another_user_can_have_written() {
    let assert_passed_over = |change: &dyn Fn(&Path), reason: &str| {
        let (is_installed, report) = library_after(change);
        assert!(!is_installed && report.contains(reason), "{reason}: {report}");
    };
    assert!(library_after(|_| ()).0);
    for (path, mode) in [("lib/libferrule.so", 0o646), ("lib", 0o775), ("lib", 0o1777), ("", 0o777)]
    {
        assert_passed_over(
            &|prefix| set_mode(&prefix.join(path), mode),
            "other users can write to",
        );
    }
    for path in ["lib/libferrule.so", "lib", ""].iter().filter(|_| has_other_users()) {
        let give_away = |prefix: &Path| chown(prefix.join(path), Some(NOBODY), None).unwrap();
        assert_passed_over(&give_away, "belongs to user 65534");
    }
}

/// There root and all other users look alike.
#[test]
fn no_such_library_is_loaded_in_a_user_namespace() {
    if !has_other_users() {
        return eprintln!("skipped: this user namespace has only one user");
    }
    let dir = copy_of_prefix();
    chown(dir.path().join("lib"), Some(12345), None).unwrap();
    // Where the system refuses user namespaces, nobody is at risk.
    let command = root()
        .command_as(User::Nobody, "sh -c")
        .arg(r#"! unshare -r true || unshare -r "$0" run -- printenv LD_PRELOAD"#);
    let finished = command.arg(dir.path().join("bin/ferrule")).run();
    assert!(!Path::new(&finished.stdout).starts_with(dir.path()), "{finished}");
}

#[test]
fn the_command_unpacks_nothing_where_another_user_could_swap_it() {
    let (dir, host, open) = (scratch_dir(), root(), scratch_dir());
    host.command("cp").arg(prefix().join("bin/ferrule")).arg(dir.path()).run();
    for (mode, is_used) in [(0o777, false), (0o1777, true)] {
        set_mode(open.path(), mode);
        let command =
            host.command("").arg(dir.path().join("ferrule")).env("XDG_RUNTIME_DIR", open.path());
        let preloaded = command.line("run -- printenv LD_PRELOAD").run().stdout;
        assert_eq!(Path::new(&preloaded).starts_with(open.path()), is_used, "{preloaded}");
    }
}
