//! Ferrule built as its users build it: from a git URL, and into packages.
//!
//! These builds are about installing and not about speed. So they are unoptimised, and share one
//! Cargo target folder, which starts with the dependencies that were compiled for the tests.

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
        configure.arg("-S").arg(source).arg("-B").arg(build).arg("-DCMAKE_BUILD_TYPE=Debug");
        succeed(configure.arg(format!("-DCARGO={CARGO}")).args(options));
        succeed(self.command("cmake").arg("--build").arg(build));
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("CARGO_TARGET_DIR", target_dir()).env("CARGO_INCREMENTAL", "0");
        command
    }
}

fn target_dir() -> PathBuf {
    work_dir().join("target")
}

/// Builds the checkout with CMake, unless it has not changed. Returns the build folder, which is
/// laid out like a prefix and holds the packages.
pub fn cmake_build(name: &str, options: &[&str]) -> PathBuf {
    let build = work_dir().join(name);
    let (stamp, wanted) = (build.join("stamp"), format!("{options:?}\n{}", repository().contents));
    let _lock = Lock::take(name);
    if fs::read_to_string(&stamp).ok().as_ref() != Some(&wanted) {
        let builder = Builder::start();
        let _ = fs::remove_dir_all(&build);
        builder.cmake(checkout(), &build, options);
        succeed(builder.command("cmake").arg("--build").arg(&build).args(["--target", "package"]));
        fs::write(stamp, wanted).unwrap();
    }
    build
}

/// The package whose name ends in `ending`. Call it before taking [`both_cores`].
pub fn package(ending: &str) -> PathBuf {
    let files = fs::read_dir(cmake_build("packages", &[])).unwrap();
    let mut paths = files.map(|file| file.unwrap().path());
    paths.find(|path| path.to_string_lossy().ends_with(ending)).expect("CPack made the package")
}
