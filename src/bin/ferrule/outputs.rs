//! Finding out, before anything starts, whether the files that settings name can be used.

use crate::Failure;
use ferrule::host::settings::Settings;
use ferrule::host::{file, random};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

type Check = fn(&Path) -> io::Result<()>;

pub fn check(settings: &Settings) -> Result<(), Failure> {
    let outputs: [(_, _, Check); 3] = [
        ("stats-dir", &settings.stats_dir, check_folder),
        ("pcap", &settings.pcap, check_file),
        ("trace", &settings.trace, check_file),
    ];
    outputs.into_iter().try_for_each(|(option, path, check)| {
        let Some(path) = path else { return Ok(()) };
        if let Some(folder) = settings.stats_dir.as_ref().filter(|it| path.parent() == Some(it)) {
            let _ = fs::create_dir_all(folder);
        }
        check_name(path).and_then(|()| check(path)).map_err(|cause| refusal(option, path, &cause))
    })?;
    let profile = settings.profile.source.as_deref().unwrap_or_default();
    check_name(profile.as_ref()).map_err(|cause| Failure {
        message: format!("FERRULE_LIKE (--like): cannot use {profile:?}: {cause}"),
        status: 2,
    })
}

/// Settings are text, so programs would look in another place.
fn check_name(path: &Path) -> io::Result<()> {
    if path.to_string_lossy().contains(char::REPLACEMENT_CHARACTER) {
        return Err(io::Error::other("its path is not UTF-8"));
    }
    Ok(())
}

pub fn refusal(option: &str, path: &Path, cause: &io::Error) -> Failure {
    let variable = option.to_uppercase().replace('-', "_");
    let message = format!("FERRULE_{variable} (--{option}): cannot write to {path:?}: {cause}");
    Failure { message, status: 2 }
}

/// One that is absent is left to the first process that needs it, which may be another user's.
fn check_folder(folder: &Path) -> io::Result<()> {
    match (folder.symlink_metadata(), folder.parent()) {
        (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound => check_folder(parent),
        (found, _) => found.and_then(|_| try_new_file(folder)),
    }
}

fn check_file(path: &Path) -> io::Result<()> {
    file::refuse_special(path)?;
    let is_folder = path.as_os_str().as_bytes().ends_with(b"/");
    let folder = path.parent().filter(|_| !is_folder).ok_or(ErrorKind::IsADirectory)?;
    match path.symlink_metadata() {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        // It may have been made for us, in a folder that is not ours.
        Ok(found) if found.is_file() && File::options().write(true).open(path).is_ok() => Ok(()),
        _ => try_new_file(folder),
    }
}

/// The permissions alone say nothing of `/proc`, or of a disk that is out of inodes.
fn try_new_file(folder: &Path) -> io::Result<()> {
    let path = folder.join(format!(".{:x}.draft", random()));
    File::create_new(&path).and_then(|_| fs::remove_file(&path))
}
