//! Keeping the hosts from overwriting each other's output in a file.

use rustix::fs::{FileType, OFlags, fcntl_getfl, fcntl_setfl, fstat};
use std::io;
use std::os::fd::{AsFd, OwnedFd};

/// Has our standard output and error append until it is dropped, if they are files.
///
/// The commands share a file's offset, and `copy_file_range`, which `cat` uses, does not lock it.
pub struct AppendMode {
    changed: Vec<OwnedFd>,
}

impl AppendMode {
    pub fn set() -> io::Result<Self> {
        let mut mode = Self { changed: Vec::new() };
        for stream in [io::stdout().as_fd(), io::stderr().as_fd()] {
            let (flags, kind) = (fcntl_getfl(stream)?, fstat(stream)?.st_mode);
            if FileType::from_raw_mode(kind).is_file() && !flags.contains(OFlags::APPEND) {
                mode.changed.push(stream.try_clone_to_owned()?);
                fcntl_setfl(stream, flags | OFlags::APPEND)?;
            }
        }
        Ok(mode)
    }
}

impl Drop for AppendMode {
    fn drop(&mut self) {
        for file in &self.changed {
            let _ = fcntl_getfl(file).and_then(|flags| fcntl_setfl(file, flags - OFlags::APPEND));
        }
    }
}
