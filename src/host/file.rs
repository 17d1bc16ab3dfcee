//! Files that we read and write, with raw system calls like our other descriptors.

use super::fd::Fd;
use super::thread;
use rustix::fs::{self, FlockOperation, MemfdFlags, SeekFrom};
use rustix::io::{Errno, pread, pwrite};
use std::ffi::{CStr, CString};
use std::num::NonZero;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fmt, io};

const MAX_ANONYMOUS: u64 = 64 << 20;
pub const MAX_TAGS: u32 = 100_000;

/// What tells a process's file from others': `<pid>`, and then `<pid>-2` and so on, since ids are
/// reused and containers have the same.
pub fn tags() -> impl Iterator<Item = Tag> {
    (1..=MAX_TAGS).map(Tag)
}

/// `a.pcap`, and then `a.<tag>.pcap` with each tag.
pub fn alternatives(
    wanted: &Path,
    tags: impl Iterator<Item = impl fmt::Display>,
) -> impl Iterator<Item = PathBuf> {
    let tagged = tags.map(|tag| match wanted.extension() {
        Some(extension) => wanted.with_extension(format!("{tag}.{}", extension.display())),
        None => wanted.with_extension(tag.to_string()),
    });
    std::iter::once(wanted.into()).chain(tagged)
}

/// Fails if the path leads to something other than a regular file.
pub fn refuse_special(path: &Path) -> io::Result<()> {
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    Ok(())
}

#[derive(Clone, Copy)]
pub struct Tag(u32);

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (std::process::id(), self.0) {
            (pid, 1) => write!(f, "{pid}"),
            (pid, number) => write!(f, "{pid}-{number}"),
        }
    }
}

fn open(path: &CStr, flags: i32, mode: libc::mode_t) -> io::Result<Fd> {
    // Without O_NONBLOCK a FIFO would keep us waiting for its reader.
    Fd::open(path, flags | libc::O_WRONLY | libc::O_NONBLOCK, mode)
}

/// The whole of a regular file that has at most `most` bytes. Nothing else keeps us waiting.
pub fn read_small(path: &Path, most: usize) -> io::Result<Vec<u8>> {
    read_small_with_mode(path, most).map(|(bytes, _)| bytes)
}

pub fn read_small_with_mode(path: &Path, most: usize) -> io::Result<(Vec<u8>, libc::mode_t)> {
    let name = CString::new(path.as_os_str().as_bytes())?;
    let fd = Fd::open(&name, libc::O_RDONLY | libc::O_NONBLOCK | libc::O_NOCTTY, 0)?;
    let mode = fd.status()?.st_mode;
    if mode & libc::S_IFMT != libc::S_IFREG {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = vec![0; most + 1];
    let len = pread(fd.verified(), &mut bytes[..], 0)?;
    if len > most {
        return Err(io::Error::other(format!("it has more than {most} bytes")));
    }
    bytes.truncate(len);
    Ok((bytes, mode))
}

/// A file that only grows.
#[derive(Debug)]
pub struct File {
    fd: Fd,
    len: u64,
}

impl File {
    /// `None` if anything has the name, a link included. It allocates nothing.
    pub fn create_new(path: &CStr, mode: libc::mode_t) -> io::Result<Option<Self>> {
        match open(path, libc::O_CREAT | libc::O_EXCL, mode) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(None),
            opened => opened.map(|fd| Some(Self::new(fd))),
        }
    }

    /// A file that no other user can read and no other process writes. An empty one of ours, as
    /// from `mktemp`, gives up its name; `None` if anything else has it.
    pub fn take_private(path: &Path) -> io::Result<Option<Self>> {
        let name = CString::new(path.as_os_str().as_bytes())?;
        let create = || Ok(Self::create_new(&name, 0o600)?.filter(Self::lock_if_empty));
        if let created @ (Ok(Some(_)) | Err(_)) = create() {
            return created;
        }
        refuse_special(path)?;
        let Ok(old) = open(&name, libc::O_NOFOLLOW, 0).map(Self::new) else { return Ok(None) };
        let status = old.fd.status()?;
        if status.st_uid != thread::effective_uid() || !old.lock_if_empty() {
            return Ok(None);
        }
        if status.st_mode & 0o077 == 0 {
            return Ok(Some(old));
        }
        // Another user may have it open already.
        std::fs::remove_file(path).map_or(Ok(None), |()| create())
    }

    /// Fails too if the file has lost its name, or has another.
    fn lock_if_empty(&self) -> bool {
        fs::flock(self.fd.verified(), FlockOperation::NonBlockingLockExclusive)
            != Err(Errno::WOULDBLOCK)
            && self.fd.status().is_ok_and(|status| status.st_size == 0 && status.st_nlink == 1)
    }

    /// A file in memory, to pass to another process.
    pub fn anonymous(name: &CStr) -> io::Result<Self> {
        Fd::create(|| fs::memfd_create(name, MemfdFlags::CLOEXEC)).map(Self::new)
    }

    /// The text in a file that another process has made with `anonymous`.
    pub fn read_anonymous(fd: &Fd) -> io::Result<String> {
        // Only a file in memory has seals, and any other could keep us waiting.
        fs::fcntl_get_seals(fd.verified())?;
        let len = fs::seek(fd.verified(), SeekFrom::End(0))?.min(MAX_ANONYMOUS);
        let mut bytes = vec![0; len as usize];
        let len = pread(fd.verified(), &mut bytes[..], 0)?;
        Ok(String::from_utf8_lossy(&bytes[..len]).into_owned())
    }

    /// `append` takes it for empty.
    pub(super) fn new(fd: Fd) -> Self {
        Self { fd, len: 0 }
    }

    /// Appends all of `bytes` or none. They outlive a crash of the process.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_at(bytes, self.len).inspect_err(|_| {
            let _ = thread::without_write_signals(|| fs::ftruncate(self.fd.verified(), self.len));
        })?;
        self.len += bytes.len() as u64;
        Ok(())
    }

    /// A failure may leave a part of `bytes` there.
    pub fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        thread::without_write_signals(|| {
            let mut done = 0;
            // The write after a short one tells the cause.
            while done < bytes.len() {
                let written = pwrite(self.fd.verified(), &bytes[done..], offset + done as u64)?;
                done += NonZero::new(written).ok_or(Errno::NOSPC)?.get();
            }
            Ok(())
        })
    }

    pub fn fd(&self) -> &Fd {
        &self.fd
    }

    pub fn into_fd(self) -> Fd {
        self.fd
    }
}
