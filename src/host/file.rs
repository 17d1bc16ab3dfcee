//! Files that we write, with raw system calls like our other descriptors.

use super::fd::{Fd, syscall};
use std::ffi::{CStr, CString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const MAX_ANONYMOUS: usize = 64 << 20;

/// A file that started empty and only grows.
#[derive(Debug)]
pub struct File {
    fd: Fd,
    len: u64,
    /// Writing beyond this would raise SIGXFSZ in someone else's process.
    limit: u64,
}

impl File {
    /// Opens or creates `path` for us alone. `None` if it has content or another process has it.
    pub fn take_empty(path: &Path) -> io::Result<Option<Self>> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        // Without O_NONBLOCK a FIFO would keep us waiting for its reader.
        let flags = libc::O_WRONLY | libc::O_CREAT | libc::O_CLOEXEC | libc::O_NONBLOCK;
        // SAFETY: the path is a C string, and the other calls take no pointer.
        unsafe {
            let fd = match syscall!(SYS_openat, libc::AT_FDCWD, path.as_ptr(), flags, 0o666) {
                Ok(number) => Fd::adopt(number),
                // Another user's, in a folder that we may still be able to write to.
                Err(error)
                    if error.kind() == io::ErrorKind::PermissionDenied
                        && syscall!(SYS_faccessat, libc::AT_FDCWD, path.as_ptr(), libc::F_OK)
                            .is_ok() =>
                {
                    return Ok(None);
                }
                Err(error) => return Err(error),
            };
            let locked = syscall!(SYS_flock, fd.raw(), libc::LOCK_EX | libc::LOCK_NB);
            let is_taken = locked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
                || syscall!(SYS_lseek, fd.raw(), 0, libc::SEEK_END)? > 0;
            Ok((!is_taken).then(|| Self::new(fd)))
        }
    }

    /// A file in memory, to pass to another process.
    pub fn anonymous(name: &CStr) -> io::Result<Self> {
        // SAFETY: the name is a C string, and the call returns a new descriptor.
        unsafe {
            Ok(Self::new(Fd::adopt(syscall!(SYS_memfd_create, name.as_ptr(), libc::MFD_CLOEXEC)?)))
        }
    }

    /// The text in a file that another process has made with `anonymous`.
    pub fn read_anonymous(fd: &Fd) -> io::Result<String> {
        // SAFETY: the kernel writes no more than the vector's length.
        unsafe {
            // Only a file in memory has seals, and any other could keep us waiting.
            syscall!(SYS_fcntl, fd.raw(), libc::F_GET_SEALS)?;
            let len = syscall!(SYS_lseek, fd.raw(), 0, libc::SEEK_END)?.min(MAX_ANONYMOUS);
            let mut bytes = vec![0; len];
            let len = syscall!(SYS_pread64, fd.raw(), bytes.as_mut_ptr(), len, 0)?;
            Ok(String::from_utf8_lossy(&bytes[..len]).into_owned())
        }
    }

    fn new(fd: Fd) -> Self {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: `limit` is a valid place for the result.
        unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
        Self { fd, len: 0, limit: limit.rlim_cur }
    }

    /// Appends all of `bytes` or none. They outlive a crash of the process.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let end = self.len + bytes.len() as u64;
        if end > self.limit {
            return Err(io::Error::from_raw_os_error(libc::EFBIG));
        }
        // SAFETY: the kernel reads `bytes`.
        let written =
            unsafe { syscall!(SYS_pwrite64, self.fd.raw(), bytes.as_ptr(), bytes.len(), self.len) };
        if written? < bytes.len() {
            // SAFETY: the call takes no pointer.
            unsafe { syscall!(SYS_ftruncate, self.fd.raw(), self.len) }?;
            return Err(io::Error::from_raw_os_error(libc::ENOSPC));
        }
        self.len = end;
        Ok(())
    }

    pub fn fd(&self) -> &Fd {
        &self.fd
    }
}
