//! Which descriptor numbers are ours, and noticing when the program takes one.
//!
//! A program may close descriptors that it never opened, as daemons do, and reuse their numbers.
//! The hooks report that beforehand, to [`give_up`], so that we never use the number again. All of
//! this is async-signal-safe.

use super::fd::syscall;
use super::tuning::CLOSE_WAIT;
use super::{fork, thread};
use std::hash::BuildHasher;
use std::ops::{Deref, RangeInclusive};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

/// Linux's usual ceiling. In a static table of this length, only the pages in use cost memory.
pub const MAX_DESCRIPTORS: usize = 1 << 20;

/// A word for each number.
static TABLE: [AtomicU64; MAX_DESCRIPTORS] = [const { AtomicU64::new(0) }; _];
static TABLE_END: AtomicUsize = AtomicUsize::new(0);
static LOSSES: AtomicU64 = AtomicU64::new(0);
static STDERR_IS_CLOSED: AtomicBool = AtomicBool::new(false);

/// The parts of a word: the system calls in progress, the [`Role`] or 0, how often the number has
/// been ours, and a hash of the file's inode. The last two tell one use from the next.
const USERS: u64 = 0xffff;
const ROLE: u64 = 3 << 16;
const EPOCH: u64 = 0x3fff << 18;
const FILE: u64 = !0 << 32;
const STAMP: u64 = EPOCH | FILE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum Role {
    /// The program does not know of it. No open device outlives its loss.
    Private = 1 << 16,
    /// A private eventfd that wakes a progress thread, which holds it for as long as it runs.
    WakeUp = 2 << 16,
    /// The program has been told of it, and may close it.
    Lent = 3 << 16,
}

/// One use of a number.
#[derive(Debug)]
pub struct Entry {
    number: RawFd,
    stamp: u64,
}

/// The number, or -1 if it is no longer ours. While this lasts the program cannot close it.
pub struct FdGuard {
    number: RawFd,
    word: Option<&'static AtomicU64>,
}

impl Entry {
    pub fn new(number: RawFd, role: Role) -> Self {
        let Some(word) = TABLE.get(number as usize) else { return Self { number, stamp: 0 } };
        // It installs the fork handler.
        fork::Generation::current();
        TABLE_END.fetch_max(number as usize + 1, SeqCst);
        let epoch = word.load(SeqCst).wrapping_add(1 << EPOCH.trailing_zeros()) & EPOCH;
        let stamp = epoch | file_of(number);
        let _ = word.fetch_update(SeqCst, SeqCst, |old| Some(old & USERS | role as u64 | stamp));
        Self { number, stamp }
    }

    /// What the number was at first.
    pub fn number(&self) -> RawFd {
        self.number
    }

    #[inline]
    pub fn hold(&self) -> FdGuard {
        let Some(word) = TABLE.get(self.number as usize) else {
            return FdGuard { number: self.number, word: None };
        };
        let enter = |word| (word & STAMP == self.stamp && word & ROLE != 0).then_some(word + 1);
        match word.fetch_update(SeqCst, SeqCst, enter) {
            Ok(_) => FdGuard { number: self.number, word: Some(word) },
            Err(_) => FdGuard { number: -1, word: None },
        }
    }

    /// Also asks the kernel, which knows of a close that passed no hook. A socket call needs no
    /// such check, since it fails on the files that a program opens next.
    pub fn hold_verified(&self) -> FdGuard {
        let held = self.hold();
        if held.word.is_none() || file_of(self.number) == self.stamp & FILE {
            return held;
        }
        verify_all();
        self.hold()
    }

    /// Ends this use. The caller closes the number, or passes it on.
    pub fn remove(&self) -> FdGuard {
        let held = self.hold_verified();
        held.word.inspect(|word| _ = word.fetch_and(!ROLE, SeqCst));
        held
    }
}

impl Deref for FdGuard {
    type Target = RawFd;

    #[inline]
    fn deref(&self) -> &RawFd {
        &self.number
    }
}

impl AsFd for FdGuard {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        if self.number < 0 {
            // A `BorrowedFd` cannot be -1. This is another number on which calls give EBADF.
            return rustix::fs::ABS;
        }
        // SAFETY: the number is not -1, and the hooks wait for this guard before they close it.
        unsafe { BorrowedFd::borrow_raw(self.number) }
    }
}

impl Drop for FdGuard {
    #[inline]
    fn drop(&mut self) {
        self.word.inspect(|word| _ = word.fetch_sub(1, SeqCst));
    }
}

pub(super) fn status(number: RawFd) -> std::io::Result<libc::stat> {
    // SAFETY: `status` is a plain C structure, and the kernel writes no more than it.
    unsafe {
        let mut status: libc::stat = std::mem::zeroed();
        syscall!(SYS_fstat, number, &raw mut status).map(|_| status)
    }
}

fn file_of(number: RawFd) -> u64 {
    status(number).map_or(0, |it| rustc_hash::FxBuildHasher.hash_one((it.st_dev, it.st_ino)) & FILE)
}

fn words() -> impl Iterator<Item = (RawFd, &'static AtomicU64)> {
    (0..).zip(&TABLE[..TABLE_END.load(SeqCst)])
}

fn is_private(word: u64) -> bool {
    word & ROLE == Role::Private as u64 || word & ROLE == Role::WakeUp as u64
}

/// Rises whenever the program takes a private descriptor.
#[inline]
pub fn losses() -> u64 {
    LOSSES.load(SeqCst)
}

/// The program is about to close or replace these numbers.
pub fn give_up(numbers: RangeInclusive<usize>) {
    if numbers.contains(&(libc::STDERR_FILENO as usize)) {
        set_stderr_closed(true);
    }
    let end = numbers.end().saturating_add(1).min(TABLE_END.load(SeqCst));
    let words = TABLE.get(*numbers.start()..end).unwrap_or_default();
    let in_use = || words.iter().filter(|word| word.load(SeqCst) & (ROLE | USERS) != 0);
    if in_use().next().is_none() || !fork::is_known_process() {
        return;
    }
    if in_use().any(|word| is_private(word.load(SeqCst))) {
        // They must not open descriptors while the program closes more.
        stop_progress_threads().for_each(await_users);
    }
    for word in in_use() {
        word.fetch_and(!ROLE, SeqCst);
        await_users(word);
    }
}

/// Gives the words of their eventfds, as it signals each.
fn stop_progress_threads() -> impl Iterator<Item = &'static AtomicU64> {
    LOSSES.fetch_add(1, SeqCst);
    words().filter_map(|(number, word)| {
        let demote = |word| {
            (word & ROLE == Role::WakeUp as u64).then_some(word & !ROLE | Role::Private as u64)
        };
        let stamp = word.fetch_update(SeqCst, SeqCst, demote).ok()? & STAMP;
        signal(&Entry { number, stamp });
        Some(word)
    })
}

pub(super) fn signal(event: &Entry) {
    let _ = rustix::io::write(event.hold_verified(), &1u64.to_ne_bytes());
}

fn await_users(word: &AtomicU64) {
    thread::wait_until(CLOSE_WAIT, || word.load(SeqCst) & USERS == 0);
}

/// Finds the numbers that were closed where no hook saw it.
pub fn verify_all() {
    let mut has_lost = false;
    for (number, word) in words() {
        let is_stale = |word| word & ROLE != 0 && word & FILE != file_of(number);
        let cleared =
            word.fetch_update(SeqCst, SeqCst, |word| is_stale(word).then_some(word & !ROLE));
        has_lost |= cleared.is_ok_and(is_private);
    }
    if has_lost {
        stop_progress_threads().for_each(drop);
    }
}

/// In a forked child, which keeps only the lent descriptors and has no other thread.
pub(super) fn close_private() {
    for (number, word) in words() {
        let old = word.load(SeqCst);
        if old & ROLE != 0 {
            word.store(old & if is_private(old) { STAMP } else { !USERS }, SeqCst);
        }
        if is_private(old) && old & FILE == file_of(number) {
            // SAFETY: the descriptor is ours, and its entry no longer matches.
            let _ = unsafe { syscall!(SYS_close, number) };
        }
    }
}

/// Once stderr has been closed, the next file that the program opens takes its number.
pub fn set_stderr_closed(is_closed: bool) {
    if fork::is_known_process() {
        STDERR_IS_CLOSED.store(is_closed, SeqCst);
    }
}

pub(super) fn has_stderr() -> bool {
    unsafe extern "C" {
        static mut _IO_2_1_stderr_: libc::FILE;
    }
    // SAFETY: the stream is static. `fclose` passes no hook, and leaves -1 in it.
    !STDERR_IS_CLOSED.load(SeqCst) && unsafe { libc::fileno(&raw mut _IO_2_1_stderr_) } >= 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_on_a_lost_descriptor_gives_ebadf() {
        let lost = FdGuard { number: -1, word: None };
        assert_eq!(rustix::io::write(lost, b"x"), Err(rustix::io::Errno::BADF));
    }
}
