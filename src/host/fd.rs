//! Descriptors that we own, and raw system calls on them.
//!
//! libc's wrappers are cancellation points, and a thread cancelled under a Rust frame would leak
//! its locks. So everything that a verb can reach goes through `syscall`.

use super::fork::{Generation, NoFork};
use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// Makes a system call; evaluates to an `io::Result<usize>`. Needs an `unsafe` block.
macro_rules! syscall {
    ($name:ident $(, $argument:expr)* $(,)?) => {
        usize::try_from(libc::syscall(libc::$name $(, $argument as libc::c_long)*))
            .map_err(|_| std::io::Error::last_os_error())
    };
}
pub(crate) use syscall;

/// One bit per descriptor of ours, up to Linux's usual ceiling, for the fork handler.
static OWNED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static OWNED_WORDS: AtomicUsize = AtomicUsize::new(0);

/// A close-on-exec descriptor that is also closed in a forked child, where using it gives EBADF.
#[derive(Debug)]
pub struct Fd {
    number: RawFd,
    generation: Generation,
}

impl Fd {
    /// Hold a [`NoFork`] from before the descriptor is made.
    ///
    /// # Safety
    /// `number` is an open descriptor that nothing else will close.
    pub unsafe fn adopt(number: usize) -> Self {
        let generation = Generation::current();
        if let Some(word) = OWNED.get(number / 64) {
            OWNED_WORDS.fetch_max(number / 64 + 1, Relaxed);
            word.fetch_or(1 << (number % 64), Relaxed);
        }
        Self { number: number as RawFd, generation }
    }

    /// Our own copy of any descriptor, such as one that the application passed in.
    pub fn duplicate(number: RawFd) -> io::Result<Self> {
        let _guard = NoFork::begin();
        // SAFETY: the call takes no pointer and returns a new descriptor.
        unsafe { Ok(Self::adopt(syscall!(SYS_fcntl, number, libc::F_DUPFD_CLOEXEC, 3)?)) }
    }

    pub fn socket(family: i32, kind: i32, protocol: i32) -> io::Result<Self> {
        let _guard = NoFork::begin();
        let kind = kind | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        // SAFETY: the call takes no pointer and returns a new descriptor.
        unsafe { Ok(Self::adopt(syscall!(SYS_socket, family, kind, protocol)?)) }
    }

    #[inline]
    pub fn raw(&self) -> RawFd {
        if self.generation.is_inherited() { -1 } else { self.number }
    }

    /// Hands the descriptor to the application: we neither close it nor keep it from children.
    pub fn into_raw(self) -> RawFd {
        std::mem::ManuallyDrop::new(self).disown()
    }

    /// Like `into_raw`, for a program that this process is about to execute.
    pub fn into_inheritable(self) -> io::Result<RawFd> {
        // SAFETY: the call takes no pointer.
        unsafe { syscall!(SYS_fcntl, self.raw(), libc::F_SETFD, 0) }?;
        Ok(self.into_raw())
    }

    fn disown(&self) -> RawFd {
        let number = self.raw();
        if let Some(word) = OWNED.get(number as usize / 64) {
            word.fetch_and(!(1 << (number % 64)), Relaxed);
        }
        number
    }

    pub fn set_option<T: Copy>(&self, level: i32, name: i32, value: T) -> io::Result<()> {
        let size = size_of::<T>();
        // SAFETY: the kernel reads `size` bytes of `value`.
        unsafe { syscall!(SYS_setsockopt, self.raw(), level, name, &raw const value, size) }
            .map(drop)
    }

    pub fn option<T: zerocopy::FromBytes>(&self, level: i32, name: i32) -> io::Result<T> {
        let (mut value, mut size) = (T::new_zeroed(), size_of::<T>() as libc::socklen_t);
        // SAFETY: the kernel writes at most `size` bytes, and any bytes make a valid `T`.
        unsafe {
            syscall!(SYS_getsockopt, self.raw(), level, name, &raw mut value, &raw mut size)
        }?;
        Ok(value)
    }

    /// How many bytes wait to be read.
    pub fn queued(&self) -> io::Result<usize> {
        let mut count: libc::c_int = 0;
        // SAFETY: FIONREAD writes one int.
        unsafe { syscall!(SYS_ioctl, self.raw(), libc::FIONREAD, &raw mut count) }?;
        Ok(count as usize)
    }

    /// Throws away the messages that wait on a socket.
    pub fn discard_queued(&self) {
        // More than a full buffer holds, yet an end if someone keeps sending.
        for _ in 0..1 << 15 {
            // SAFETY: the call is given no buffer.
            if unsafe { syscall!(SYS_recvfrom, self.raw(), 0, 0, libc::MSG_DONTWAIT, 0, 0) }
                .is_err()
            {
                break;
            }
        }
    }

    pub fn readable(&self) -> libc::pollfd {
        libc::pollfd { fd: self.raw(), events: libc::POLLIN, revents: 0 }
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        let _guard = NoFork::begin();
        // SAFETY: the descriptor is ours, or -1.
        let _ = unsafe { syscall!(SYS_close, self.disown()) };
    }
}

pub(super) fn close_all() {
    for (index, word) in OWNED[..OWNED_WORDS.load(Relaxed)].iter().enumerate() {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: the descriptor is ours, and its `Fd` now counts as inherited.
            let _ = unsafe { syscall!(SYS_close, index * 64 + bit) };
        }
    }
}

/// Waits until a descriptor is ready or the time has passed; returns how many are ready.
pub fn poll(fds: &mut [libc::pollfd], timeout: Option<Duration>) -> usize {
    let mut time = timeout.map(|time| libc::timespec {
        tv_sec: time.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: time.subsec_nanos() as _,
    });
    let time = time.as_mut().map_or(std::ptr::null_mut(), std::ptr::from_mut);
    // SAFETY: the array and the time are writable and outlive the call.
    unsafe { syscall!(SYS_ppoll, fds.as_mut_ptr(), fds.len(), time, 0, 0) }.unwrap_or(0)
}

pub fn sleep(time: Duration) {
    poll(&mut [], Some(time));
}

pub(super) fn write_stderr(text: &[u8]) {
    // SAFETY: the kernel reads `text`.
    let _ = unsafe { syscall!(SYS_write, libc::STDERR_FILENO, text.as_ptr(), text.len()) };
}

/// Wakes a thread that polls its descriptor.
#[derive(Debug)]
pub struct Bell(Fd);

impl Bell {
    pub fn new() -> io::Result<Self> {
        let _guard = NoFork::begin();
        let flags = libc::EFD_CLOEXEC | libc::EFD_NONBLOCK;
        // SAFETY: the call takes no pointer and returns a new descriptor.
        unsafe { Ok(Self(Fd::adopt(syscall!(SYS_eventfd2, 0, flags)?))) }
    }

    pub fn ring(&self) {
        let one = 1u64;
        // SAFETY: the kernel reads eight bytes.
        let _ = unsafe { syscall!(SYS_write, self.0.raw(), &raw const one, 8) };
    }

    pub fn silence(&self) {
        let mut count = 0u64;
        // SAFETY: the kernel writes eight bytes.
        let _ = unsafe { syscall!(SYS_read, self.0.raw(), &raw mut count, 8) };
    }

    pub fn fd(&self) -> &Fd {
        &self.0
    }
}
