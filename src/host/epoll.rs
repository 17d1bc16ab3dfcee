//! An epoll set: one descriptor that is readable while any of its members is.

use super::fd::{Fd, syscall};
use arrayvec::ArrayVec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use std::io;

const MAX_READY: usize = 64;

#[derive(Debug)]
pub struct Epoll(Fd);

impl Epoll {
    pub fn new() -> io::Result<Self> {
        Fd::create(|| epoll::create(CreateFlags::CLOEXEC)).map(Self)
    }

    /// `ready` reports `token` for as long as `fd` is readable, has an error or is hung up.
    pub fn add(&self, fd: &Fd, token: u64) -> io::Result<()> {
        Ok(epoll::add(self.0.raw(), fd.verified(), EventData::new_u64(token), EventFlags::IN)?)
    }

    /// Call this before closing `fd`: it stays in the set while any process has a copy of it.
    pub fn remove(&self, fd: &Fd) {
        let _ = epoll::delete(self.0.raw(), fd.raw());
    }

    pub fn fd(&self) -> &Fd {
        &self.0
    }

    /// The tokens of the members that are ready. It never waits. If more are ready than fit, the
    /// next call starts with those that were left out.
    pub fn ready(&self) -> ArrayVec<u64, MAX_READY> {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; MAX_READY];
        // SAFETY: the kernel writes at most `MAX_READY` events. rustix would leave the last argument
        // undefined, which valgrind reports.
        let count = unsafe {
            syscall!(SYS_epoll_pwait, *self.0.raw(), events.as_mut_ptr(), MAX_READY, 0, 0, 0)
        };
        events[..count.unwrap_or(0)].iter().map(|event| event.u64).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::local::LocalSocket;

    #[test]
    fn a_member_is_ready_until_it_is_read_or_removed() {
        let (epoll, (reader, writer)) = (Epoll::new().unwrap(), LocalSocket::pair().unwrap());
        epoll.add(reader.fd(), u64::MAX).unwrap();
        assert!(epoll.ready().is_empty());
        writer.send(b"x", &[]).unwrap();
        for _ in 0..2 {
            assert_eq!(epoll.ready()[..], [u64::MAX]);
        }
        reader.fd().discard_queued();
        assert!(epoll.ready().is_empty());
        writer.send(b"x", &[]).unwrap();
        epoll.remove(reader.fd());
        assert!(epoll.ready().is_empty());
    }
}
