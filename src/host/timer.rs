//! A timer that one thread waits for, and that others can move without waking it.

use super::fd::{Fd, syscall, timespec};
use super::fork::DescriptorChange;
use std::io;
use std::time::Duration;

#[derive(Debug)]
pub struct TimerFd(Fd);

impl TimerFd {
    pub fn new() -> io::Result<Self> {
        let _guard = DescriptorChange::begin();
        // SAFETY: the call takes no pointer, and the descriptor is new.
        unsafe {
            let number = syscall!(SYS_timerfd_create, libc::CLOCK_MONOTONIC, libc::TFD_CLOEXEC)?;
            Ok(Self(Fd::adopt(number)))
        }
    }

    /// It is readable from that time on, and not before. `after` must not be zero.
    pub fn set(&self, after: Duration) {
        let times =
            libc::itimerspec { it_interval: timespec(Duration::ZERO), it_value: timespec(after) };
        // SAFETY: `times` outlives the call.
        let _ =
            unsafe { syscall!(SYS_timerfd_settime, *self.0.verified(), 0, &raw const times, 0) };
    }

    pub fn fd(&self) -> &Fd {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fd::poll;

    #[test]
    fn setting_it_again_undoes_an_expiry() {
        let (timer, long) = (TimerFd::new().unwrap(), Duration::from_secs(600));
        timer.set(Duration::from_nanos(1));
        assert_eq!(poll(&mut [timer.fd().readable()], Some(long)), 1);
        timer.set(long);
        assert_eq!(poll(&mut [timer.fd().readable()], Some(Duration::ZERO)), 0);
    }
}
