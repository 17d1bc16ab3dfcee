//! A cluster's folder, from its making to its removal.

use ferrule::host::{random, trust};
use ferrule::link::cluster::{self, FOLDER_PREFIX};
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Dropping it removes the folder.
pub struct Folder {
    pub path: PathBuf,
    /// Held while any of the cluster's own processes lives.
    _lock: File,
}

impl Folder {
    /// It is private until [`Self::open_to_others`].
    pub fn create() -> Result<Self, String> {
        remove_abandoned();
        let create = |place: PathBuf| {
            trust::check_place(&place)?;
            let path = place.join(format!("{FOLDER_PREFIX}{:08x}", random() as u32));
            DirBuilder::new().mode(0o700).create(&path)?;
            let folder = Self { _lock: File::open(&path)?, path };
            folder._lock.lock().map(|()| folder)
        };
        let found = cluster::places().find_map(|place| create(place).ok());
        Ok(found.ok_or("a cluster needs a temporary folder; set TMPDIR to one of your own")?)
    }

    /// For the processes that drop root. Each socket must be private by now.
    pub fn open_to_others(&self) -> io::Result<()> {
        fs::set_permissions(&self.path, Permissions::from_mode(0o711))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}

/// Those of clusters whose processes were all killed at once. One with no description may be new.
fn remove_abandoned() {
    for path in cluster::folders() {
        let is_free = || File::open(&path).is_ok_and(|folder| folder.try_lock().is_ok());
        if path.join(cluster::DESCRIPTION).exists() && is_free() {
            let _ = fs::remove_dir_all(path);
        }
    }
}

/// Writes a file that every user can read.
pub fn write(folder: &Path, name: &str, text: &str) -> io::Result<PathBuf> {
    let path = folder.join(name);
    fs::write(&path, text)?;
    fs::set_permissions(&path, Permissions::from_mode(0o644)).map(|()| path)
}
