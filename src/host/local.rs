//! Unix sockets, mostly with abstract names, and messages that carry descriptors.

use super::fd::{Fd, SOCKET_FLAGS};
use super::fork::DescriptorChange;
use arrayvec::ArrayVec;
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketType,
};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use std::fs;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

/// The most descriptors in one message: a request and a command's three streams.
pub const MAX_FDS: usize = 4;

const RIGHTS_LEN: usize = size_of::<libc::cmsghdr>() + size_of::<[libc::c_int; MAX_FDS]>();

/// Room for a control message of exactly `MAX_FDS` descriptors, so that the kernel installs no
/// more than we adopt. `cmsg_space!` would leave room for more.
#[repr(align(8))]
struct Rights([MaybeUninit<u8>; RIGHTS_LEN]);

impl Rights {
    fn new() -> Self {
        Self([MaybeUninit::new(0); RIGHTS_LEN])
    }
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
        let _guard = DescriptorChange::begin();
        let kind = SocketType::from_raw(kind as _);
        let (one, other) = net::socketpair(AddressFamily::UNIX, kind, SOCKET_FLAGS, None)?;
        Ok((Self(Fd::from_owned(one)), Self(Fd::from_owned(other))))
    }

    /// A copy of the socket that is bound to `name`, from a process that cannot pass it to us.
    /// This needs Linux 5.6 and the right to debug that process.
    pub fn copy_from(pid: u32, name: &str) -> Option<Self> {
        let (sockets, name) = (fs::read("/proc/thread-self/net/unix").ok()?, format!(" @{name}"));
        let inode = String::from_utf8_lossy(&sockets)
            .lines()
            .find_map(|line| line.strip_suffix(&name)?.rsplit(' ').next()?.parse::<u64>().ok())?;
        let socket = PathBuf::from(format!("socket:[{inode}]"));
        let is_it = |link: PathBuf| fs::read_link(link).is_ok_and(|target| target == socket);
        let mut theirs = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
        let number = theirs.find(|entry| is_it(entry.path()))?.file_name();
        let number: i32 = number.to_str()?.parse().ok()?;
        let pid = Pid::from_raw(pid.try_into().ok()?)?;
        let process = Fd::create(|| pidfd_open(pid, PidfdFlags::empty())).ok()?;
        let copy =
            Fd::create(|| pidfd_getfd(process.raw(), number, PidfdGetfdFlags::empty())).ok()?;
        // The process may have gone on, and used the number for something else.
        is_it(format!("/proc/thread-self/fd/{}", *copy.raw()).into()).then_some(Self(copy))
    }

    pub fn bind(&self, name: &str) -> io::Result<()> {
        Ok(net::bind(self.0.raw(), &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?)
    }

    pub fn connect(&self, name: &str) -> io::Result<()> {
        Ok(net::connect(self.0.raw(), &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?)
    }

    pub fn bind_path(&self, path: &Path) -> io::Result<()> {
        Ok(net::bind(self.0.raw(), &SocketAddrUnix::new(path)?)?)
    }

    pub fn connect_path(&self, path: &Path) -> io::Result<()> {
        Ok(net::connect(self.0.raw(), &SocketAddrUnix::new(path)?)?)
    }

    pub fn listen(&self) -> io::Result<()> {
        Ok(net::listen(self.0.raw(), libc::SOMAXCONN)?)
    }

    pub fn accept(&self) -> io::Result<Self> {
        Fd::create(|| net::accept_with(self.0.raw(), SOCKET_FLAGS)).map(Self)
    }

    pub fn is_disconnected(&self) -> bool {
        matches!(net::getpeername(self.0.verified()), Err(Errno::NOTCONN))
    }

    /// The process id and effective user id of the other end.
    pub fn peer(&self) -> io::Result<(u32, u32)> {
        let [pid, uid, _gid]: [u32; 3] = self.0.option(libc::SOL_SOCKET, libc::SO_PEERCRED)?;
        Ok((pid, uid))
    }

    pub fn send(&self, bytes: &[u8], fds: &[&Fd]) -> io::Result<()> {
        let held: ArrayVec<_, MAX_FDS> = fds.iter().map(|fd| fd.raw()).collect();
        let fds: ArrayVec<_, MAX_FDS> = held.iter().map(AsFd::as_fd).collect();
        let mut rights = Rights::new();
        let mut control = SendAncillaryBuffer::new(&mut rights.0);
        if !fds.is_empty() {
            let fits = control.push(SendAncillaryMessage::ScmRights(&fds));
            debug_assert!(fits);
        }
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        net::sendmsg(self.0.raw(), &[IoSlice::new(bytes)], &mut control, flags)?;
        Ok(())
    }

    /// Takes the next message. A length of zero means that the other end has closed.
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, ArrayVec<Fd, MAX_FDS>)> {
        self.read(buffer, RecvFlags::empty())
    }

    /// Copies the next message and its descriptors, and leaves it queued.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<(usize, ArrayVec<Fd, MAX_FDS>)> {
        self.read(buffer, RecvFlags::PEEK)
    }

    fn read(
        &self,
        buffer: &mut [u8],
        flags: RecvFlags,
    ) -> io::Result<(usize, ArrayVec<Fd, MAX_FDS>)> {
        let mut rights = Rights::new();
        let mut control = RecvAncillaryBuffer::new(&mut rights.0);
        let flags = flags | RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        let _guard = DescriptorChange::begin();
        let message =
            net::recvmsg(self.0.raw(), &mut [IoSliceMut::new(buffer)], &mut control, flags)?;
        let fds = match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(fds)) => fds.map(Fd::from_owned).collect(),
            _ => ArrayVec::new(),
        };
        Ok((message.bytes, fds))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_carries_up_to_max_fds() {
        let (one, other) = LocalSocket::pair().unwrap();
        for count in 0..=MAX_FDS {
            one.send(b"abc", &[one.fd(); MAX_FDS][..count]).unwrap();
            for read in [LocalSocket::peek, LocalSocket::receive] {
                let (len, fds) = read(&other, &mut [0; 8]).unwrap();
                assert_eq!((len, fds.len()), (3, count));
            }
        }
    }

    #[test]
    fn further_descriptors_are_not_received() {
        let (one, other) = LocalSocket::pair().unwrap();
        let held = one.fd().raw();
        let fds = [held.as_fd(); MAX_FDS + 1];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS + 1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&fds)));
        net::sendmsg(&held, &[IoSlice::new(b"x")], &mut control, SendFlags::empty()).unwrap();
        assert_eq!(other.receive(&mut [0]).unwrap().1.len(), MAX_FDS);
    }
}
