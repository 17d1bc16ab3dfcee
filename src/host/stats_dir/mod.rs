//! What a process leaves in `--stats-dir`: its counters in `<tag>.json`, and who it is in `<tag>.process`.
//!
//! A killed process writes nothing more, so the counters' file is mapped and each count goes straight
//! into its text. The mapping also holds the file's lock, until the process ends or executes another.
//! [`summary`] reads it all back.

pub mod summary;
mod text;

use super::counters::Counter;
use super::fd::Fd;
use super::file::{self, File, Tag};
use super::fork::PerProcess;
use super::log::{debug, warning};
use super::mapping::Mapping;
use super::{identity, random, settings};
use arrayvec::ArrayString;
use rustix::fs::{self, AtFlags, CWD, FlockOperation, IFlags, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use std::fmt::{self, Write};
use std::io;
use std::path::Path;
use std::sync::OnceLock;

const COUNTERS: &str = "json";
const IDENTITY: &str = "process";

static STATE: PerProcess<OnceLock<State>> = PerProcess::new();

struct State {
    identity: String,
    /// Without one, the counters are written at exit.
    live: Option<LiveFile>,
}

struct LiveFile {
    mapping: Mapping,
    tag: Tag,
    /// When it was new.
    status: libc::stat,
}

/// Makes the files, if they are wanted and this process has none yet. No device may be counting.
pub fn begin() {
    let Some(folder) = &settings::get().stats_dir else { return };
    STATE.get().get_or_init(|| {
        let identity = identity::to_json().to_string() + "\n";
        let live = LiveFile::create(folder, &identity)
            .inspect_err(|error| debug!("the counters are written only at exit: {error}"));
        State { identity, live: live.ok() }
    });
}

#[inline]
fn live() -> Option<&'static LiveFile> {
    STATE.existing()?.get()?.live.as_ref()
}

/// Whether counts must be passed on as they happen.
pub(super) fn is_live() -> bool {
    live().is_some()
}

#[inline]
pub(super) fn add(counter: Counter, count: u64) {
    if let Some(file) = live() {
        text::add(file.mapping.double_words(), counter, count);
    }
}

/// For the process's exit. Allocates nothing for a path of ordinary length: a signal may have
/// interrupted `malloc`.
pub fn finish() {
    let (Some(folder), Some(state)) =
        (&settings::get().stats_dir, STATE.existing().and_then(OnceLock::get))
    else {
        return;
    };
    // The folder may have been emptied meanwhile.
    if state.live.as_ref().is_some_and(|file| file.finish(folder) != Err(Errno::NOENT)) {
        return;
    }
    if let Err(error) = create(folder, &state.identity, text::EXITED, |_| Ok(())) {
        let (folder, pid) = (folder.display(), std::process::id());
        warning!("FERRULE_STATS_DIR (--stats-dir): cannot write {folder}/{pid}.json: {error}");
    }
}

impl LiveFile {
    fn create(folder: &Path, identity: &str) -> io::Result<Self> {
        let (tag, (mapping, status)) = create(folder, identity, text::RUNNING, |file| {
            let (mapping, status) = (Mapping::of_file(file)?, file.status()?);
            let _ = fs::flock(file.verified(), FlockOperation::NonBlockingLockExclusive);
            // Whoever cut it short would give the program SIGBUS.
            let _ = fs::fchmod(file.verified(), Mode::from_raw_mode(status.st_mode & 0o444));
            Ok((mapping, status))
        })?;
        Ok(Self { mapping, tag, status })
    }

    fn finish(&self, folder: &Path) -> rustix::io::Result<()> {
        text::mark_exited(self.mapping.double_words());
        let (name, flags) = (name(self.tag, COUNTERS), OFlags::NOFOLLOW | OFlags::NONBLOCK);
        let (folder, file) = open_folder(folder)
            .and_then(|folder| open(&folder, &name, flags).map(|file| (folder, file)))
            .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
        let is_ours = |found: libc::stat| {
            (found.st_dev, found.st_ino) == (self.status.st_dev, self.status.st_ino)
        };
        if !file.status().is_ok_and(is_ours) {
            return Err(Errno::NOENT);
        }
        // Other threads go on counting, and the exit may stop one between a counter and its total.
        let draft = Draft::new(&folder);
        if draft.write(text::EXITED).is_ok() {
            let _ = fs::renameat(folder.verified(), &*draft.name, folder.verified(), &*name);
        }
        fs::fchmod(file.verified(), Mode::from_raw_mode(self.status.st_mode))
    }
}

type Name = ArrayString<48>;

fn name(stem: impl fmt::Display, extension: &str) -> Name {
    let mut name = Name::new();
    let _ = write!(name, "{stem}.{extension}");
    name
}

fn open_folder(folder: &Path) -> io::Result<Fd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Fd::create(|| fs::openat(CWD, folder, flags, Mode::empty()))
}

fn open(folder: &Fd, name: &str, flags: OFlags) -> io::Result<Fd> {
    let mode = Mode::from_raw_mode(0o666);
    Fd::create(|| fs::openat(folder.verified(), name, flags | OFlags::CLOEXEC, mode))
}

fn create_new(folder: &Fd, name: &str) -> io::Result<File> {
    open(folder, name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL).map(File::new)
}

fn remove(folder: &Fd, name: &str) {
    let _ = fs::unlinkat(folder.verified(), name, AtFlags::empty());
}

/// A name under which the counters are written, until they are whole. Dropping it removes that.
struct Draft<'a> {
    folder: &'a Fd,
    name: Name,
}

impl<'a> Draft<'a> {
    fn new(folder: &'a Fd) -> Self {
        Self { folder, name: name(format_args!(".{:x}", random()), "draft") }
    }

    #[inline(never)]
    fn write(&self, ending: &str) -> io::Result<File> {
        let mut file = create_new(self.folder, &self.name)?;
        // On btrfs a store would otherwise need a new block, and give SIGBUS if the disk is full.
        let _ = fs::ioctl_getflags(file.fd().verified())
            .and_then(|flags| fs::ioctl_setflags(file.fd().verified(), flags | IFlags::NOCOW));
        file.append(text::render(ending).as_bytes()).map(|()| file)
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        remove(self.folder, &self.name);
    }
}

/// Writes both files. The counters get their name once they are whole and `prepare` has had them.
#[inline(never)]
fn create<T>(
    folder: &Path,
    identity: &str,
    ending: &str,
    prepare: impl FnOnce(&Fd) -> io::Result<T>,
) -> io::Result<(Tag, T)> {
    std::fs::create_dir_all(folder)?;
    let folder = open_folder(folder)?;
    let draft = Draft::new(&folder);
    let prepared = prepare(draft.write(ending)?.fd())?;
    let tag = publish(&folder, &draft.name)?;

    // One that is there has outlasted its counters.
    let name = name(tag, IDENTITY);
    remove(&folder, &name);
    let _ = create_new(&folder, &name).and_then(|mut file| {
        file.append(identity.as_bytes()).inspect_err(|_| remove(&folder, &name))
    });
    Ok((tag, prepared))
}

/// Gives the draft the first name that nothing has.
fn publish(folder: &Fd, draft: &str) -> io::Result<Tag> {
    let folder = folder.verified();
    for tag in file::tags() {
        let name = &*name(tag, COUNTERS);
        let named = match fs::renameat_with(&folder, draft, &folder, name, RenameFlags::NOREPLACE) {
            // NFS has only links for this.
            Err(Errno::INVAL) => fs::linkat(&folder, draft, &folder, name, AtFlags::empty()),
            renamed => renamed,
        };
        if named != Err(Errno::EXIST) {
            return Ok(named.map(|()| tag)?);
        }
    }
    Err(io::ErrorKind::AlreadyExists.into())
}
