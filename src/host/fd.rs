//! Descriptors that we own, and raw system calls on them.
//!
//! libc's wrappers may be hooked, by us, by a sanitizer or by librspreload, which calls rdma_cm. So we
//! use `rustix`, or `syscall!` where that lacks the call.

use super::descriptors::{self, Entry, FdGuard, Role};
use super::fork::DescriptorChange;
use super::thread;
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{self, Mode, OFlags};
use rustix::io::FdFlags;
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SocketFlags, SocketType};
use std::ffi::CStr;
use std::io;
use std::num::NonZero;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::time::Duration;

/// Makes a system call; evaluates to an `io::Result<usize>`. Needs an `unsafe` block.
macro_rules! syscall {
    ($name:ident $(, $argument:expr)* $(,)?) => {
        usize::try_from(libc::syscall(libc::$name $(, $argument as libc::c_long)*))
            .map_err(|_| std::io::Error::last_os_error())
    };
}
pub(crate) use syscall;

/// The first number after the standard streams.
const FIRST_OWN: usize = 3;

pub(super) const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A close-on-exec descriptor. Using it gives EBADF in a forked child, and once the program has
/// closed it.
#[derive(Debug)]
pub struct Fd(Entry);

impl Fd {
    /// Hold a [`DescriptorChange`] from before the descriptor is made.
    ///
    /// # Safety
    /// `number` is an open descriptor that is the caller's to close.
    pub unsafe fn adopt(number: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::adopt_as(number, Role::Private) }
    }

    /// # Safety
    /// As for `adopt`.
    unsafe fn adopt_as(number: usize, role: Role) -> Self {
        // A program that has closed a standard stream still writes to it, or replaces it.
        if number < FIRST_OWN {
            // SAFETY: the calls take no pointer, and `number` is ours to close.
            unsafe {
                if let Ok(moved) = syscall!(SYS_fcntl, number, libc::F_DUPFD_CLOEXEC, FIRST_OWN) {
                    let _ = syscall!(SYS_close, number);
                    return Self(Entry::new(moved as RawFd, role));
                }
            }
        }
        Self(Entry::new(number as RawFd, role))
    }

    /// Hold a [`DescriptorChange`] from before the descriptor is made.
    pub fn from_owned(fd: OwnedFd) -> Self {
        // SAFETY: an `OwnedFd` is open, and gives up its number here.
        unsafe { Self::adopt(fd.into_raw_fd() as usize) }
    }

    /// Adopts the descriptor that `make` returns, with no `fork` in between.
    pub fn create(make: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> io::Result<Self> {
        let _guard = DescriptorChange::begin();
        Ok(Self::from_owned(make()?))
    }

    /// Our own copy of any descriptor, such as one that the application passed in.
    pub fn duplicate(number: RawFd) -> io::Result<Self> {
        let _guard = DescriptorChange::begin();
        // SAFETY: the call takes no pointer and returns a new descriptor.
        unsafe { Ok(Self::adopt(syscall!(SYS_fcntl, number, libc::F_DUPFD_CLOEXEC, FIRST_OWN)?)) }
    }

    pub fn open(path: &CStr, flags: i32, mode: libc::mode_t) -> io::Result<Self> {
        let flags = OFlags::from_bits_retain(flags as u32) | OFlags::CLOEXEC;
        Self::create(|| fs::openat(fs::CWD, path, flags, Mode::from_bits_retain(mode)))
    }

    pub fn socket(family: i32, kind: i32, protocol: i32) -> io::Result<Self> {
        let (family, kind) =
            (AddressFamily::from_raw(family as _), SocketType::from_raw(kind as _));
        let protocol = NonZero::new(protocol as _).map(Protocol::from_raw);
        Self::create(|| net::socket_with(family, kind, SOCKET_FLAGS, protocol))
    }

    /// The number, for one system call on a socket.
    #[inline]
    pub fn raw(&self) -> FdGuard {
        self.0.hold()
    }

    /// The number, for one system call that would also work on a file of the program's.
    pub fn verified(&self) -> FdGuard {
        self.0.hold_verified()
    }

    /// Hands the descriptor to the application: we neither close it nor keep it from children.
    pub fn into_raw(self) -> RawFd {
        *std::mem::ManuallyDrop::new(self).0.remove()
    }

    /// Like `into_raw`, for a program that this process is about to execute.
    pub fn into_inheritable(self) -> io::Result<RawFd> {
        rustix::io::fcntl_setfd(self.raw(), FdFlags::empty())?;
        Ok(self.into_raw())
    }

    /// Makes a descriptor of the program's a copy of this one. It keeps its close-on-exec flag.
    pub fn replace(&self, target: BorrowedFd) -> io::Result<()> {
        let closes = rustix::io::fcntl_getfd(target)?.contains(FdFlags::CLOEXEC);
        let flags = if closes { libc::O_CLOEXEC } else { 0 };
        // SAFETY: the call takes no pointer, and `target` stays open.
        unsafe { syscall!(SYS_dup3, *self.raw(), target.as_raw_fd(), flags) }.map(drop)
    }

    pub fn set_option<T: Copy>(&self, level: i32, name: i32, value: T) -> io::Result<()> {
        let size = size_of::<T>();
        // SAFETY: the kernel reads `size` bytes of `value`.
        unsafe { syscall!(SYS_setsockopt, *self.raw(), level, name, &raw const value, size) }
            .map(drop)
    }

    pub fn option<T: zerocopy::FromBytes>(&self, level: i32, name: i32) -> io::Result<T> {
        let (mut value, mut size) = (T::new_zeroed(), size_of::<T>() as libc::socklen_t);
        // SAFETY: the kernel writes at most `size` bytes, and any bytes make a valid `T`.
        unsafe {
            syscall!(SYS_getsockopt, *self.raw(), level, name, &raw mut value, &raw mut size)
        }?;
        Ok(value)
    }

    pub fn status(&self) -> io::Result<libc::stat> {
        descriptors::status(*self.raw())
    }

    /// One of `fcntl`'s commands for locks. Gives the kind of lock that it leaves in its argument.
    pub fn lock_byte(&self, command: i32, kind: i32, offset: i64) -> io::Result<i32> {
        let (l_type, l_whence) = (kind as _, libc::SEEK_SET as _);
        let mut lock = libc::flock { l_type, l_whence, l_start: offset, l_len: 1, l_pid: 0 };
        // SAFETY: the kernel reads and writes no more than `lock`.
        unsafe { syscall!(SYS_fcntl, *self.verified(), command, &raw mut lock) }?;
        Ok(lock.l_type.into())
    }

    /// How many bytes wait to be read.
    pub fn queued(&self) -> io::Result<usize> {
        Ok(rustix::io::ioctl_fionread(self.raw())? as usize)
    }

    /// Throws away the messages that wait on a socket.
    pub fn discard_queued(&self) {
        // More than a full buffer holds, yet an end if someone keeps sending.
        for _ in 0..1 << 15 {
            // gVisor takes no message for a read of no bytes.
            if net::recv(self.raw(), &mut [0u8; 1], RecvFlags::DONTWAIT).is_err() {
                break;
            }
        }
    }

    pub fn readable(&self) -> libc::pollfd {
        libc::pollfd { fd: *self.raw(), events: libc::POLLIN, revents: 0 }
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        let _guard = DescriptorChange::begin();
        // SAFETY: the descriptor is ours, or -1.
        let _ = unsafe { syscall!(SYS_close, *self.0.remove()) };
    }
}

/// A descriptor that libibverbs or the program will close, and that we use until then.
#[derive(Debug)]
pub struct Lent(Entry);

impl Lent {
    pub fn new(number: RawFd) -> Self {
        Self(Entry::new(number, Role::Lent))
    }

    /// Moves a descriptor that the program does not know yet to the number of `old`, with its
    /// `O_NONBLOCK`. It stays where it is if the program has closed `old`.
    pub fn in_place_of(self, old: &Self) -> io::Result<Self> {
        // SAFETY: nobody else has learned of the descriptor.
        let (new, place) = (unsafe { Fd::adopt(*self.0.remove() as usize) }, old.verified());
        if *place < 0 {
            return Ok(Self::new(new.into_raw()));
        }
        fs::fcntl_setfl(new.raw(), fs::fcntl_getfl(&place)?)?;
        // SAFETY: the call takes no pointer, and replaces what we have lent.
        unsafe { syscall!(SYS_dup3, *new.raw(), *place, libc::O_CLOEXEC) }?;
        Ok(Self::new(*place))
    }

    /// The number by which the program knows it, or did.
    pub fn number(&self) -> RawFd {
        self.0.number()
    }

    pub fn verified(&self) -> FdGuard {
        self.0.hold_verified()
    }

    pub fn is_open(&self) -> bool {
        *self.verified() >= 0
    }
}

pub(super) fn timespec(time: Duration) -> libc::timespec {
    libc::timespec {
        tv_sec: time.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: time.subsec_nanos() as _,
    }
}

/// Waits until a descriptor is ready or the time has passed; returns how many are ready.
pub fn poll(fds: &mut [libc::pollfd], timeout: Option<Duration>) -> usize {
    let mut time = timeout.map(timespec);
    let time = time.as_mut().map_or(std::ptr::null_mut(), std::ptr::from_mut);
    // SAFETY: the array and the time are writable and outlive the call.
    unsafe { syscall!(SYS_ppoll, fds.as_mut_ptr(), fds.len(), time, 0, 0) }.unwrap_or(0)
}

pub fn sleep(time: Duration) {
    poll(&mut [], Some(time));
}

pub(super) fn write_stderr(text: &[u8]) {
    if descriptors::has_stderr() {
        let _ = thread::without_write_signals(|| rustix::io::write(rustix::stdio::stderr(), text));
    }
}

/// Wakes a progress thread. It is also signalled when the program takes a descriptor of ours.
#[derive(Debug)]
pub struct EventFd(Fd);

impl EventFd {
    pub fn new() -> io::Result<Self> {
        let _guard = DescriptorChange::begin();
        let number = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into_raw_fd();
        // SAFETY: the descriptor is new.
        Ok(Self(unsafe { Fd::adopt_as(number as usize, Role::WakeUp) }))
    }

    pub fn signal(&self) {
        descriptors::signal(&self.0.0);
    }

    pub fn clear(&self) {
        let _ = rustix::io::read(self.0.verified(), &mut [0; size_of::<u64>()]);
    }

    pub fn fd(&self) -> &Fd {
        &self.0
    }
}
