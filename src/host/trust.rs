//! Whether another unprivileged user can have written a file, or can replace it.

use super::thread::effective_uid;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const OTHERS_WRITE: u32 = libc::S_IWGRP | libc::S_IWOTH;

/// Checks a file that is to be loaded, or a folder of such files. `owner` is trusted like root and
/// ourselves.
pub fn check_code(path: &Path, owner: u32) -> io::Result<()> {
    let owner = if owner == host_root()? { 0 } else { owner };
    for path in [path.into(), path.canonicalize()?] {
        path.ancestors().take(2).try_for_each(|part| check(part, &[owner], false))?;
    }
    check_way(path, owner)
}

/// Checks that what we put into a folder stays there. One like `/tmp` passes.
pub fn check_place(folder: &Path) -> io::Result<()> {
    check_way(folder, effective_uid())
}

/// In a user namespace it shares one id with every user who is not mapped. So it is trusted with
/// the folders on the way, and never with code.
fn host_root() -> io::Result<u32> {
    Ok(Path::new("/").metadata()?.uid())
}

fn check_way(path: &Path, owner: u32) -> io::Result<()> {
    let owners = [owner, host_root()?];
    for path in [path.into(), path.canonicalize()?] {
        path.ancestors().try_for_each(|part| check(part, &owners, true))?;
    }
    Ok(())
}

fn check(path: &Path, owners: &[u32], may_be_sticky: bool) -> io::Result<()> {
    let found = path.symlink_metadata()?;
    let (name, uid, mode) = (path.display(), found.uid(), found.mode());
    if uid != 0 && uid != effective_uid() && !owners.contains(&uid) {
        return Err(io::Error::other(format!("{name} belongs to user {uid}")));
    }
    let is_sticky = may_be_sticky && found.is_dir() && mode & libc::S_ISVTX != 0;
    if mode & OTHERS_WRITE != 0 && !found.is_symlink() && !is_sticky {
        return Err(io::Error::other(format!("other users can write to {name}")));
    }
    Ok(())
}
