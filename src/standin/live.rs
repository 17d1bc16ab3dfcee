//! The descriptors of live files.
//!
//! In the tree such a file is blank. A program gets a file in memory with the present line instead,
//! which is named after its path and replaced whenever it is read from its start.

use super::{sysfs, tree};
use crate::host::fd::Fd;
use crate::host::file::File;
use crate::host::{Result, log};
use arrayvec::ArrayVec;
use rustix::event::epoll;
use rustix::fs::{self, Mode, SeekFrom};
use std::ffi::CString;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd};

const PREFIX: &str = "ferrule:";

pub type Name = ArrayVec<u8, 256>;

/// `None` unless `path` is a live file.
pub fn open(path: &str) -> Option<Result<Fd>> {
    let (device, live) = sysfs::find_live(path)?;
    let made = match live.read(device) {
        Ok(line) => holding(path, &line),
        Err(error) if error.errno() == libc::EINVAL => {
            log::refusal(path, &error);
            // Reading this gives EINVAL, through any call and in any process.
            Fd::create(|| epoll::create(epoll::CreateFlags::CLOEXEC))
        }
        Err(error) => return Some(Err(error)),
    };
    Some(made.map_err(Into::into))
}

fn holding(path: &str, line: &str) -> io::Result<Fd> {
    let mut file = File::anonymous(&CString::new(format!("{PREFIX}{path}"))?)?;
    file.append(format!("{line}\n").as_bytes())?;
    fs::fchmod(file.fd().raw(), Mode::from(0o444))?;
    Ok(file.into_fd())
}

/// The path of the live file that `fd` is. It allocates nothing, since it may be any other.
pub fn path_of<'a>(fd: BorrowedFd, name: &'a mut Name) -> Option<&'a str> {
    let mut link = Name::new();
    write!(link, "/proc/thread-self/fd/{}", fd.as_raw_fd()).ok()?;
    *name = [0; _].into();
    let len = fs::readlinkat_raw(fs::CWD, &link[..], &mut name[..]).ok()?;
    let name = str::from_utf8(&name[..len]).ok()?;
    name.strip_prefix("/memfd:")?.strip_prefix(PREFIX)?.strip_suffix(" (deleted)")
}

/// The device and inode numbers of the blank file in the tree.
pub fn identity(path: &str) -> Result<[u64; 2]> {
    let status = fs::stat(tree::inside(&tree::root()?, path)).map_err(io::Error::from)?;
    Ok([status.st_dev, status.st_ino])
}

/// Puts a file with the present line in the place of `fd`.
pub fn refresh(fd: BorrowedFd, path: &str) -> Result<()> {
    let Some(new) = open(path).transpose()? else { return Ok(()) };
    let replace = || {
        fs::seek(new.raw(), SeekFrom::Start(fs::tell(fd)?))?;
        new.replace(fd)
    };
    Ok(replace()?)
}
