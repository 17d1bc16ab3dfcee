//! Where `libferrule.so` is: installed with the command, or else unpacked from inside it.
//!
//! The command carries a copy because `cargo install` installs nothing but commands, and because
//! one file is the easiest thing to copy into a container.

use crate::Failure;
use ferrule::abi::PRIVATE_ABIS;
use ferrule::host::publish::{self, Content};
use ferrule::host::{thread, trust};
use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

pub const NAME: &str = "libferrule.so";

/// Beside the library. Libibverbs appends `-rdmav<number of its private ABI>.so` to it.
const PLUGIN_STEM: &str = "libibverbs/libferrule";

/// A path to preload. It may last only as long as this process, or the one that it becomes.
pub fn find() -> Result<PathBuf, Failure> {
    if let Some(library) = installed().or_else(|| unpacked().ok()) {
        return Ok(library);
    }
    Ok(in_memory().map_err(|cause| {
        let cure = match cause.kind() {
            io::ErrorKind::FileTooLarge => "raise `ulimit -f`",
            _ => "set TMPDIR to a folder that may hold programs",
        };
        format!("cannot unpack {NAME}: {cause}; {cure}")
    })?)
}

/// Whether a path is one that [`find`] might have given, here or in another installation.
pub fn is_library(path: &Path) -> bool {
    let in_memory = PathBuf::from(format!("/memfd:{NAME} (deleted)"));
    path.ends_with(NAME) || path.read_link().is_ok_and(|target| target == in_memory)
}

/// The name of the plug-in for libibverbs, if the installation has its links.
pub fn installed_plugin() -> Option<PathBuf> {
    let stem = installed()?.with_file_name(PLUGIN_STEM);
    check_writers(stem.parent()?).is_ok().then_some(stem)
}

/// Why a library that lies with the command is not used.
pub fn passed_over() -> Option<io::Error> {
    beside_command().and_then(|library| check_writers(&library).err())
}

/// The plug-in in a temporary folder, for a command that stands alone.
pub fn unpacked_plugin() -> Result<PathBuf, Failure> {
    Ok(unpacked()?.with_file_name(PLUGIN_STEM))
}

fn installed() -> Option<PathBuf> {
    beside_command().filter(|library| check_writers(library).is_ok())
}

/// Whoever owns the command is trusted already.
fn check_writers(path: &Path) -> io::Result<()> {
    trust::check_code(path, std::env::current_exe()?.metadata()?.uid())
}

/// Looks beside this program, as Cargo leaves it, and in the prefix's `lib`.
fn beside_command() -> Option<PathBuf> {
    let program = std::env::current_exe().ok()?;
    let folder = program.parent()?;
    [folder.join(NAME), folder.with_file_name("lib").join(NAME)].into_iter().find(|it| it.is_file())
}

fn unpacked() -> Result<PathBuf, Failure> {
    let name = format!("library-{:08x}", crc32fast::hash(carried()));
    let folder = publish::publish(&name, &Carried, &publish::places());
    Ok(folder.map_err(|error| format!("cannot unpack {NAME}: {error}"))?.join(NAME))
}

/// The last resort. A container with a read-only root has no folder that allows both writing and
/// running.
fn in_memory() -> io::Result<PathBuf> {
    // Above the numbers that shells and programs pick by hand.
    const LOWEST_DESCRIPTOR: i32 = 300;
    let checked = |result| if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) };
    let name = CString::new(NAME)?;
    // SAFETY: the name is a C string, and the descriptor is new.
    let mut file = unsafe {
        File::from_raw_fd(checked(libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC))?)
    };
    thread::without_write_signals(|| file.write_all(carried()))?;
    // SAFETY: this takes no pointer. The duplicate is never closed, and survives `exec`.
    let kept = checked(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_DUPFD, LOWEST_DESCRIPTOR) })?;
    // By our process id, because a child may have had its descriptors closed.
    Ok(fs::canonicalize("/proc/self")?.join(format!("fd/{kept}")))
}

fn carried() -> &'static [u8] {
    unsafe extern "C" {
        static ferrule_carried_start: u8;
        static ferrule_carried_end: u8;
    }
    let (start, end) = (&raw const ferrule_carried_start, &raw const ferrule_carried_end);
    // SAFETY: carried.s puts constant bytes between the two.
    unsafe { std::slice::from_raw_parts(start, end.addr() - start.addr()) }
}

/// The carried library, laid out like an installation's `lib`.
struct Carried;

impl Carried {
    fn links(folder: &Path) -> [PathBuf; PRIVATE_ABIS.len()] {
        PRIVATE_ABIS.map(|abi| folder.join(format!("{PLUGIN_STEM}-rdmav{abi}.so")))
    }
}

impl Content for Carried {
    fn write(&self, folder: &Path) -> io::Result<()> {
        let library = folder.join(NAME);
        fs::create_dir_all(folder.join(PLUGIN_STEM).parent().unwrap_or(folder))?;
        fs::write(&library, carried())?;
        fs::set_permissions(&library, Permissions::from_mode(0o755))?;
        if !may_run(&library) {
            return Err(io::Error::other("it is mounted noexec"));
        }
        Self::links(folder).iter().try_for_each(|link| symlink(format!("../{NAME}"), link))
    }

    fn is_whole(&self, folder: &Path) -> bool {
        let library = folder.join(NAME);
        may_run(&library)
            && fs::read(&library).is_ok_and(|bytes| bytes == carried())
            && Self::links(folder).iter().all(|link| link.exists())
    }
}

fn may_run(path: &Path) -> bool {
    // SAFETY: the path is a C string.
    let check = |path: CString| unsafe { libc::access(path.as_ptr(), libc::X_OK) } == 0;
    CString::new(path.as_os_str().as_bytes()).is_ok_and(check)
}
