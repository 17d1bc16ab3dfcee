//! Ferrule built as its users build it: from a git URL, and into packages.
//!
//! These builds are about installing and not about speed. So they are unoptimised, and share one
//! Cargo target folder, which starts with the dependencies that were compiled for the tests.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use super::install::{Lock, succeed, work_dir};
use super::{both_cores, checkout};

const CARGO: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/integration/harness/quick-cargo");

/// A git repository that holds the checkout's files as they are now, committed or not.
pub struct Repository {
    pub url: String,
    /// Changes with anything that goes into Ferrule itself.
    contents: String,
}

pub fn repository() -> &'static Repository {
    static REPOSITORY: LazyLock<Repository> = LazyLock::new(|| {
        let path = work_dir().join("ferrule.git");
        let git = |line: &str| {
            let mut git = Command::new("git");
            git.env("GIT_DIR", &path).env("GIT_WORK_TREE", checkout()).current_dir(checkout());
            git.env("GIT_CONFIG_GLOBAL", "/dev/null");
            git.args(["-c", "user.name=Tests", "-c", "user.email=tests@example.invalid"]);
            succeed(git.args(line.split_whitespace()))
        };
        let _lock = Lock::take("repository");
        git("init --initial-branch main");
        git("add --all");
        git("commit --allow-empty --message Snapshot");
        let mut entries: Vec<_> = git("ls-tree HEAD").lines().map(String::from).collect();
        entries.retain(|entry| !entry.ends_with("tests") && !entry.ends_with("docs"));
        Repository { url: format!("file://{}", path.display()), contents: entries.join("\n") }
    });
    &REPOSITORY
}

/// The turn to use the shared target folder, and both cores.
pub struct Builder {
    _cores: Lock,
}

impl Builder {
    pub fn start() -> Self {
        let builder = Self { _cores: both_cores() };
        if !target_dir().exists() {
            let tests = env::current_exe().unwrap();
            let copy = r#"mkdir -p "$1" && tar -C "$0" --format=posix --exclude=incremental \
                --exclude='*ferrule*' --exclude='integration*' -cf - . | tar -C "$1" -xf -"#;
            let profile = tests.ancestors().find(|folder| folder.ends_with("debug"));
            if let Some(profile) = profile {
                succeed(
                    Command::new("sh")
                        .args(["-c", copy])
                        .arg(profile)
                        .arg(target_dir().join("debug")),
                );
            }
        }
        // Cargo would take one copy of the sources for another.
        succeed(
            builder.command(CARGO).args(["clean", "--package", "ferrule"]).current_dir(checkout()),
        );
        builder
    }

    /// Runs Cargo where the clones that it makes of git URLs stay out of the user's home.
    pub fn cargo(&self, arguments: &[&str]) {
        let script = r#"clones=${CARGO_HOME:-$HOME/.cargo}/git
            mkdir -p "$clones" && mount -t tmpfs tmpfs "$clones" && exec "$0" "$@""#;
        succeed(
            self.command("unshare").args(["--mount", "sh", "-c", script, CARGO]).args(arguments),
        );
    }

    /// Configures and builds a CMake project that is Ferrule, or takes it in.
    pub fn cmake(&self, source: &Path, build: &Path, options: &[&str]) {
        let mut configure = self.command("cmake");
        configure.arg("-S").arg(source).arg("-B").arg(build);
        succeed(configure.args(unoptimised()).args(options));
        succeed(self.command("cmake").arg("--build").arg(build));
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env("CARGO_TARGET_DIR", target_dir()).env("CARGO_INCREMENTAL", "0");
        command
    }
}

/// Options for CMake.
fn unoptimised() -> [String; 2] {
    ["-DCMAKE_BUILD_TYPE=Debug".into(), format!("-DCARGO={CARGO}")]
}

fn target_dir() -> PathBuf {
    work_dir().join("target")
}

/// Has `fill` make the folder `name`, unless neither the checkout nor `options` have changed.
fn build_once(name: &str, options: &[&str], fill: impl FnOnce(&Builder, &Path)) -> PathBuf {
    let build = work_dir().join(name);
    let (stamp, wanted) = (build.join("stamp"), format!("{options:?}\n{}", repository().contents));
    let _lock = Lock::take(name);
    if fs::read_to_string(&stamp).ok().as_ref() != Some(&wanted) {
        let _ = fs::remove_dir_all(&build);
        fill(&Builder::start(), &build);
        fs::write(stamp, wanted).unwrap();
    }
    build
}

/// Builds the checkout with CMake. Returns the build folder, which is laid out like a prefix.
pub fn cmake_build(name: &str, options: &[&str]) -> PathBuf {
    build_once(name, options, |builder, build| builder.cmake(checkout(), build, options))
}

/// What `scripts/package` makes, by the end of its name. Call it before taking [`both_cores`].
pub fn package(ending: &str) -> PathBuf {
    let packages = build_once("packages", &[], |builder, folder| {
        let mut script = builder.command(checkout().join("scripts/package"));
        succeed(script.arg(folder).args(unoptimised()));
    });
    let files = fs::read_dir(packages).unwrap();
    let mut paths = files.map(|file| file.unwrap().path());
    paths.find(|path| path.to_string_lossy().ends_with(ending)).expect("the package was made")
}

/// Takes the files out of one of those, without installing them.
pub fn unpack(package: &Path, folder: &Path) {
    let line = match package.extension().and_then(OsStr::to_str) {
        Some("deb") => r#"dpkg-deb --extract "$0" "$1""#,
        Some("whl") => r#"python3 -m zipfile --extract "$0" "$1""#,
        _ => r#"tar --no-same-owner --extract --file "$0" -C "$1""#,
    };
    succeed(Command::new("sh").args(["-c", line]).args([package, folder]));
}
