//! Unix sockets with abstract names, and messages that carry descriptors.

use super::fd::{Fd, syscall};
use super::fork::NoFork;
use super::thread::NoCancel;
use arrayvec::ArrayVec;
use std::path::PathBuf;
use std::{fs, io};

/// The most descriptors in one message.
pub const MAX_FDS: usize = 2;

/// Room for a control message of `MAX_FDS` descriptors.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    fds: [libc::c_int; MAX_FDS],
}

/// A non-blocking socket that keeps message boundaries.
#[derive(Debug)]
pub struct LocalSocket(Fd);

impl LocalSocket {
    /// A `SOCK_SEQPACKET` socket, to listen or to connect.
    pub fn sequenced() -> io::Result<Self> {
        Fd::socket(libc::AF_UNIX, libc::SOCK_SEQPACKET, 0).map(Self)
    }

    /// A `SOCK_DGRAM` socket. Connecting one tells whether a name exists, and disturbs nobody.
    pub fn datagram() -> io::Result<Self> {
        Fd::socket(libc::AF_UNIX, libc::SOCK_DGRAM, 0).map(Self)
    }

    pub fn pair() -> io::Result<(Self, Self)> {
        Self::pair_of(libc::SOCK_SEQPACKET)
    }

    pub fn pair_of(kind: i32) -> io::Result<(Self, Self)> {
        let _guard = NoFork::begin();
        let kind = kind | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        let mut fds: [libc::c_int; 2] = [0; 2];
        // SAFETY: the kernel writes two new descriptors into `fds`.
        unsafe {
            syscall!(SYS_socketpair, libc::AF_UNIX, kind, 0, fds.as_mut_ptr())?;
            Ok((Self(Fd::adopt(fds[0] as usize)), Self(Fd::adopt(fds[1] as usize))))
        }
    }

    /// A copy of the socket that is bound to `name`, from a process that cannot pass it to us.
    /// This needs Linux 5.6 and the right to debug that process.
    pub fn copy_from(pid: u32, name: &str) -> Option<Self> {
        let _guard = NoCancel::begin();
        let (sockets, name) = (fs::read("/proc/thread-self/net/unix").ok()?, format!(" @{name}"));
        let inode = String::from_utf8_lossy(&sockets)
            .lines()
            .find_map(|line| line.strip_suffix(&name)?.rsplit(' ').next()?.parse::<u64>().ok())?;
        let socket = PathBuf::from(format!("socket:[{inode}]"));
        let is_it = |link: PathBuf| fs::read_link(link).is_ok_and(|target| target == socket);
        let mut theirs = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
        let number = theirs.find(|entry| is_it(entry.path()))?.file_name();
        let number: i32 = number.to_str()?.parse().ok()?;
        // SAFETY: the calls take no pointer and return new descriptors.
        let copy = unsafe {
            let process = Fd::adopt(syscall!(SYS_pidfd_open, pid, 0).ok()?);
            let _guard = NoFork::begin();
            Fd::adopt(syscall!(SYS_pidfd_getfd, *process.raw(), number, 0).ok()?)
        };
        // The process may have gone on, and used the number for something else.
        is_it(format!("/proc/self/fd/{}", *copy.raw()).into()).then_some(Self(copy))
    }

    pub fn bind(&self, name: &str) -> io::Result<()> {
        let (address, len) = abstract_address(name)?;
        // SAFETY: the kernel reads `len` bytes of `address`.
        unsafe { syscall!(SYS_bind, *self.0.raw(), &raw const address, len) }.map(drop)
    }

    pub fn connect(&self, name: &str) -> io::Result<()> {
        let (address, len) = abstract_address(name)?;
        // SAFETY: the kernel reads `len` bytes of `address`.
        unsafe { syscall!(SYS_connect, *self.0.raw(), &raw const address, len) }.map(drop)
    }

    pub fn listen(&self) -> io::Result<()> {
        // SAFETY: the call takes no pointer.
        unsafe { syscall!(SYS_listen, *self.0.raw(), libc::SOMAXCONN) }.map(drop)
    }

    pub fn accept(&self) -> io::Result<Self> {
        let _guard = NoFork::begin();
        let flags = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        // SAFETY: the call is given no pointer and returns a new descriptor.
        unsafe { Ok(Self(Fd::adopt(syscall!(SYS_accept4, *self.0.raw(), 0, 0, flags)?))) }
    }

    pub fn is_disconnected(&self) -> bool {
        let (mut family, mut len): (libc::sa_family_t, libc::socklen_t) = (0, 0);
        // SAFETY: the kernel writes the length, and none of the address.
        let asked =
            unsafe { syscall!(SYS_getpeername, *self.0.verified(), &raw mut family, &raw mut len) };
        asked.is_err_and(|error| error.kind() == io::ErrorKind::NotConnected)
    }

    /// The process id and effective user id of the other end.
    pub fn peer(&self) -> io::Result<(u32, u32)> {
        let [pid, uid, _gid]: [u32; 3] = self.0.option(libc::SOL_SOCKET, libc::SO_PEERCRED)?;
        Ok((pid, uid))
    }

    pub fn send(&self, bytes: &[u8], fds: &[&Fd]) -> io::Result<()> {
        let mut data =
            libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        // SAFETY: both are C structures, for which zero is valid.
        let (mut message, mut rights): (libc::msghdr, Rights) = unsafe { std::mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
        let fds: ArrayVec<_, MAX_FDS> = fds.iter().map(|fd| fd.raw()).collect();
        if !fds.is_empty() {
            for (place, fd) in rights.fds[..fds.len()].iter_mut().zip(&fds) {
                *place = **fd;
            }
            rights.header.cmsg_level = libc::SOL_SOCKET;
            rights.header.cmsg_type = libc::SCM_RIGHTS;
            rights.header.cmsg_len = (size_of::<libc::cmsghdr>() + 4 * fds.len()) as _;
            message.msg_control = (&raw mut rights).cast();
            message.msg_controllen = size_of::<Rights>() as _;
        }
        let flags = libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT;
        // SAFETY: everything that the message points to outlives the call and is only read.
        unsafe { syscall!(SYS_sendmsg, *self.0.raw(), &raw const message, flags) }.map(drop)
    }

    /// Takes the next message. A length of zero means that the other end has closed.
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, ArrayVec<Fd, MAX_FDS>)> {
        self.read(buffer, 0)
    }

    /// Copies the next message and its descriptors, and leaves it queued.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<(usize, ArrayVec<Fd, MAX_FDS>)> {
        self.read(buffer, libc::MSG_PEEK)
    }

    fn read(&self, buffer: &mut [u8], flags: i32) -> io::Result<(usize, ArrayVec<Fd, MAX_FDS>)> {
        let mut data = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        // SAFETY: both are C structures, for which zero is valid.
        let (mut message, mut rights): (libc::msghdr, Rights) = unsafe { std::mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
        message.msg_control = (&raw mut rights).cast();
        message.msg_controllen = size_of::<Rights>() as _;
        let flags = flags | libc::MSG_CMSG_CLOEXEC | libc::MSG_DONTWAIT;
        let _guard = NoFork::begin();
        // SAFETY: everything that the message points to is writable and outlives the call.
        let len = unsafe { syscall!(SYS_recvmsg, *self.0.raw(), &raw mut message, flags) }?;
        let count = match rights.header.cmsg_type {
            libc::SCM_RIGHTS => (rights.header.cmsg_len - size_of::<libc::cmsghdr>()) / 4,
            _ => 0,
        };
        // SAFETY: the kernel has just installed these descriptors for us.
        let fds = rights.fds.iter().take(count).map(|&fd| unsafe { Fd::adopt(fd as usize) });
        Ok((len, fds.collect()))
    }

    pub fn fd(&self) -> &Fd {
        &self.0
    }

    pub fn into_fd(self) -> Fd {
        self.0
    }
}

impl From<Fd> for LocalSocket {
    fn from(fd: Fd) -> Self {
        Self(fd)
    }
}

fn abstract_address(name: &str) -> io::Result<(libc::sockaddr_un, usize)> {
    let mut address = libc::sockaddr_un { sun_family: libc::AF_UNIX as _, sun_path: [0; 108] };
    let path = address.sun_path.get_mut(1..=name.len());
    let path = path.ok_or(io::Error::from_raw_os_error(libc::ENAMETOOLONG))?;
    path.iter_mut().zip(name.bytes()).for_each(|(place, byte)| *place = byte as _);
    Ok((address, std::mem::offset_of!(libc::sockaddr_un, sun_path) + 1 + name.len()))
}
