//! Numbers that the processes of a network namespace mark as in use.
//!
//! Unlike a claim, a mark costs no descriptor and excludes nobody: set it, and then look for
//! others'. It is a read lock on one byte of the namespace's file, and ends with its holder. The
//! numbers are shared with every other release of Ferrule.

use super::fd::Fd;
use std::io;

pub struct Marks(Fd);

impl Marks {
    /// Fails without `/proc`.
    pub fn open() -> io::Result<Self> {
        Fd::open(c"/proc/thread-self/ns/net", libc::O_RDONLY, 0).map(Self)
    }

    pub fn set(&self, number: i64) -> io::Result<()> {
        self.0.lock_byte(libc::F_OFD_SETLK, libc::F_RDLCK, number).map(drop)
    }

    pub fn clear(&self, number: i64) {
        let _ = self.0.lock_byte(libc::F_OFD_SETLK, libc::F_UNLCK, number);
    }

    pub fn is_set_by_another(&self, number: i64) -> bool {
        self.0
            .lock_byte(libc::F_OFD_GETLK, libc::F_WRLCK, number)
            .is_ok_and(|kind| kind != libc::F_UNLCK)
    }
}
