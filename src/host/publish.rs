//! Temporary folders that the processes of one user share.
//!
//! Other processes may be reading. So a folder is named by its content, published by a rename and
//! never rewritten.

use super::thread::{effective_uid, without_write_signals};
use super::{Result, bail, random, trust};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, utimensat};
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// How many names to try in one place, when someone else has the first or a cleaner has thinned it.
const ATTEMPTS: usize = 8;

pub trait Content {
    /// Makes the folder and fills it.
    fn write(&self, folder: &Path) -> io::Result<()>;
    /// Whether a published folder still has all of it.
    fn is_whole(&self, folder: &Path) -> bool;
    /// This process has added the folder to its place.
    fn published(&self, _folder: &Path) {}
}

/// Where a folder may go. A container with a read-only root still has `/dev/shm`.
pub fn places() -> Vec<PathBuf> {
    let named = ["XDG_RUNTIME_DIR", "TMPDIR"].into_iter().filter_map(std::env::var_os);
    let usual = ["/tmp", "/dev/shm", "/var/tmp"].map(Into::into);
    // Libibverbs has 256 bytes for a device's whole path.
    let suits = |place: &PathBuf| place.is_absolute() && place.as_os_str().len() <= 128;
    named.chain(usual).map(PathBuf::from).filter(suits).collect()
}

/// Finds or makes the folder, in the first place that can hold it.
pub fn publish(name: &str, content: &impl Content, places: &[PathBuf]) -> Result<PathBuf> {
    let mut causes = Vec::new();
    for place in places {
        match publish_in(place, name, content) {
            Ok(root) => return Ok(root),
            // No other place would do better.
            Err(cause) if cause.kind() == ErrorKind::FileTooLarge => return Err(cause.into()),
            Err(cause) => causes.push(format!("{}: {cause}", place.display())),
        }
    }
    bail!(EROFS, "no folder can hold it ({}); set TMPDIR to one of your own", causes.join("; "))
}

fn publish_in(place: &Path, name: &str, content: &impl Content) -> io::Result<PathBuf> {
    trust::check_place(place)?;
    for attempt in 0..ATTEMPTS {
        let suffix = if attempt == 0 { String::new() } else { format!(".{attempt}") };
        let folder = place.join(format!("ferrule-{}{suffix}", effective_uid()));
        if !make_private(&folder)? {
            continue;
        }
        let root = folder.join(name);
        if !root.exists() {
            let draft = draft_in(&folder);
            let written = without_write_signals(|| content.write(&draft))
                .and_then(|()| fs::rename(&draft, &root))
                .inspect(|()| content.published(&root));
            if written.is_err() {
                let _ = fs::remove_dir_all(&draft);
                // Losing the race to another process is as good as winning it.
                written.or_else(|cause| if root.exists() { Ok(()) } else { Err(cause) })?;
            }
        }
        if content.is_whole(&root) {
            return Ok(root);
        }
    }
    Err(io::Error::other("every name is taken"))
}

fn draft_in(folder: &Path) -> PathBuf {
    folder.join(format!("draft-{:016x}", random()))
}

/// Puts off [`remove_unused`], and returns whether the folder is still there.
pub fn mark_used(root: &Path) -> bool {
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    let times = Timestamps { last_access: now, last_modification: now };
    utimensat(CWD, root, &times, AtFlags::empty()).is_ok() || root.is_dir()
}

/// Removes the folders beside `root` whose names have the prefix, if they have not been used for long.
pub fn remove_unused(root: &Path, prefix: &str, limit: Duration) {
    let Some(folder) = root.parent() else { return };
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        if entry.file_name().to_string_lossy().starts_with(prefix) && age() > Some(limit) {
            // Nobody may find half of it under its name.
            let draft = draft_in(folder);
            let _ = fs::rename(entry.path(), &draft).and_then(|()| fs::remove_dir_all(&draft));
        }
    }
}

/// Makes the folder, or tells whether the one that is there is ours alone.
fn make_private(folder: &Path) -> io::Result<bool> {
    match DirBuilder::new().mode(0o700).create(folder) {
        Err(cause) if cause.kind() != ErrorKind::AlreadyExists => return Err(cause),
        _ => {}
    }
    let found = folder.symlink_metadata()?;
    Ok(found.is_dir() && found.uid() == effective_uid() && found.mode() & 0o077 == 0)
}
