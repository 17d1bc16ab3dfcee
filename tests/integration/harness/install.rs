//! What the tests run: an installed Ferrule and the programs built against it.
//!
//! Everything lives outside the checkout, because `nobody` often cannot enter a home directory.

use std::fs::{self, DirBuilder, File, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, io};

use tempfile::TempDir;

/// The top of the source tree.
pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// Where `scripts/test` has put what does not come from the system's packages.
pub fn tools() -> PathBuf {
    env::var_os("FERRULE_TEST_TOOLS").expect("run the tests with scripts/test").into()
}

/// The prefix that `FERRULE_TEST_PREFIX` names, or else a fresh install of this checkout.
pub fn prefix() -> &'static Path {
    static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
        if let Some(prefix) = env::var_os("FERRULE_TEST_PREFIX") {
            return fs::canonicalize(prefix).expect("FERRULE_TEST_PREFIX names a directory");
        }
        let (build, prefix) = (work_dir().join("build"), work_dir().join("prefix"));
        let _lock = Lock::take("prefix");
        cmake(checkout(), &build, &[]);
        succeed(Command::new("cmake").arg("--install").arg(&build).arg("--prefix").arg(&prefix));
        prefix
    });
    &PREFIX
}

/// A program of `c-tests/` or `examples/`, built against [`prefix`].
pub fn c_program(name: &str) -> PathBuf {
    static BUILD: LazyLock<PathBuf> = LazyLock::new(|| c_program_for(prefix(), ""));
    BUILD.join(name)
}

/// The same against another prefix.
pub fn c_program_for(prefix: &Path, name: &str) -> PathBuf {
    // CMake remembers what pkg-config said, so each prefix has a directory of its own.
    let folder = format!("c-tests-{}", fingerprint(prefix));
    let (build, search) =
        (work_dir().join(&folder), format!("-DCMAKE_PREFIX_PATH={}", prefix.display()));
    let _lock = Lock::take(&folder);
    cmake(&checkout().join("c-tests"), &build, &[&search]);
    build.join(name)
}

/// The program in `tests/rdma-sys-client`.
pub fn rdma_sys_client() -> &'static Path {
    static CLIENT: LazyLock<PathBuf> = LazyLock::new(|| {
        let package = checkout().join("tests/rdma-sys-client");
        let (built, copy) = ("target/debug/rdma-sys-client", work_dir().join("rdma-sys"));
        let _lock = Lock::take("rdma-sys-client");
        let build = ["build", "--locked", "--target-dir", "target"];
        succeed(Command::new(env!("CARGO")).args(build).current_dir(&package));
        succeed(Command::new("install").arg("--compare").arg(package.join(built)).arg(&copy));
        copy
    });
    &CLIENT
}

/// A directory that every user can write to, removed when dropped.
pub fn scratch_dir() -> TempDir {
    let dir = TempDir::with_prefix_in("scratch-", work_dir()).unwrap();
    fs::set_permissions(dir.path(), Permissions::from_mode(0o1777)).unwrap();
    dir
}

/// Waits until no other test is keeping two cores busy. Two programs that poll for each other
/// crawl when they share a core.
pub fn both_cores() -> Lock {
    // Build first, so that no test waits for the compiler in its turn.
    prefix();
    Lock::take("cores")
}

/// A lock on a file, so that it also holds where each test is a process, as under nextest.
pub struct Lock {
    _file: File,
}

impl Lock {
    pub(super) fn take(name: &str) -> Self {
        let file = File::create(work_dir().join(name).with_extension("lock")).unwrap();
        // SAFETY: `flock` takes no pointer, and `file` keeps the descriptor open.
        let result = unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX) };
        assert_eq!(result, 0, "flock: {}", io::Error::last_os_error());
        Self { _file: file }
    }
}

/// The same directory on every run of one checkout, so that builds are incremental.
pub(super) fn work_dir() -> &'static Path {
    static DIR: LazyLock<PathBuf> = LazyLock::new(|| {
        let user = fs::read_to_string("/proc/self/uid_map").unwrap();
        let dir =
            env::temp_dir().join(format!("ferrule-tests-{}", fingerprint((checkout(), user))));
        // SAFETY: `umask` only sets a number. `nobody` has to read what we build.
        unsafe { libc::umask(0o022) };
        DirBuilder::new().recursive(true).mode(0o755).create(&dir).unwrap();
        let owner = fs::symlink_metadata(&dir).unwrap().uid();
        assert_eq!(owner, 0, "{} is not root's: run the tests with scripts/test", dir.display());
        dir
    });
    &DIR
}

pub(super) fn fingerprint(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:08x}", hasher.finish() as u32)
}

fn cmake(source: &Path, build: &Path, options: &[&str]) {
    succeed(Command::new("cmake").arg("-S").arg(source).arg("-B").arg(build).args(options));
    succeed(Command::new("cmake").arg("--build").arg(build).args(["--parallel", "2"]));
}

/// Runs a build tool outside any namespace, and returns what it printed.
#[track_caller]
pub(super) fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(
        output.status.success(),
        "{command:?}: {}\n{}{}",
        output.status,
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}
