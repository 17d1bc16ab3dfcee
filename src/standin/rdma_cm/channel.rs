//! Event channels, and the way from an id to its channel.
//!
//! Events wait in a queue here. The program's end of the socket pair holds a token for each, as
//! far as there is room, so that it is readable exactly while the queue has any.

use super::event::Pending;
use super::request::discard_message;
use crate::host::fd::{self, Fd};
use crate::host::local::LocalSocket;
use crate::host::sync::Mutex;
use crate::host::thread;
use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

pub struct Channel {
    our_end: LocalSocket,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    /// Each with the handle of its id.
    events: VecDeque<(u32, Pending)>,
    tokens: usize,
    /// The thread that last asked for an event.
    reader: Option<usize>,
}

impl Channel {
    pub fn new(our_end: Fd) -> Self {
        Self { our_end: our_end.into(), queue: Mutex::default() }
    }

    pub fn our_end(&self) -> &Fd {
        self.our_end.fd()
    }

    /// Whether the program has closed every descriptor of it.
    pub fn is_closed(&self) -> bool {
        let mut end = [self.our_end().readable()];
        // gVisor shows a hang-up only as the end of the file.
        fd::poll(&mut end, Some(Duration::ZERO)) > 0
            && (end[0].revents & libc::POLLHUP != 0
                || matches!(self.our_end.peek(&mut [0]), Ok((0, _))))
    }

    fn push(&self, handle: u32, event: Pending) {
        let mut queue = self.queue.lock();
        queue.events.push_back((handle, event));
        queue.tokens += usize::from(self.our_end.send(&[0], &[]).is_ok());
    }

    /// `fd` is the program's end.
    pub fn pop(&self, fd: RawFd) -> Option<(u32, Pending)> {
        let mut queue = self.queue.lock();
        let next = queue.events.pop_front();
        queue.reader = Some(thread::own_id());
        queue.trim_tokens(fd);
        if next.is_none() {
            // Whoever waits for a token must not spin on one that the program has put there.
            discard_message(fd);
        }
        next
    }

    /// Brings the tokens in line after events were withdrawn. `fd` is the program's end.
    pub fn trim_tokens(&self, fd: RawFd) {
        self.queue.lock().trim_tokens(fd);
    }
}

impl Queue {
    fn trim_tokens(&mut self, fd: RawFd) {
        while self.tokens > self.events.len() {
            self.tokens -= 1;
            discard_message(fd);
        }
    }
}

/// Where one id's events go. Its lock is taken before a channel's.
pub struct Mailbox {
    pub handle: u32,
    channel: Mutex<Arc<Channel>>,
    /// Its events are about to be withdrawn, and get no token. Under the lock above.
    is_closing: AtomicBool,
}

impl Mailbox {
    pub fn new(handle: u32, channel: &Arc<Channel>) -> Arc<Self> {
        Arc::new(Self { handle, channel: Mutex::new(channel.clone()), is_closing: false.into() })
    }

    pub fn is_in(&self, channel: &Arc<Channel>) -> bool {
        Arc::ptr_eq(&self.channel.lock(), channel)
    }

    pub fn post(&self, event: Pending) {
        let channel = self.channel.lock();
        if self.is_closing.load(Relaxed) {
            channel.queue.lock().events.push_back((self.handle, event));
        } else {
            channel.push(self.handle, event);
        }
    }

    /// Announces no more events.
    pub fn close(&self) {
        let _channel = self.channel.lock();
        self.is_closing.store(true, Relaxed);
    }

    /// The same, unless another thread may have seen one announced: that thread would go on to
    /// read it, and block for ever if it were gone.
    pub fn try_close(&self) -> bool {
        let channel = self.channel.lock();
        let queue = channel.queue.lock();
        let must_wait = queue.reader.is_some_and(|reader| reader != thread::own_id())
            && queue.events.iter().any(|(handle, _)| *handle == self.handle);
        self.is_closing.store(!must_wait, Relaxed);
        !must_wait
    }

    /// Takes back the unread events that are `wanted`.
    pub fn withdraw(&self, wanted: impl Fn(&Pending) -> bool) -> Vec<Pending> {
        self.withdraw_from(&self.channel.lock(), wanted)
    }

    /// Moves to another channel, with the unread events. `fd` is the program's end of the old one.
    pub fn migrate(&self, to: &Arc<Channel>, fd: RawFd) {
        let mut channel = self.channel.lock();
        let unread = self.withdraw_from(&channel, |_| true);
        channel.trim_tokens(fd);
        *channel = to.clone();
        unread.into_iter().for_each(|event| to.push(self.handle, event));
    }

    fn withdraw_from(&self, channel: &Channel, wanted: impl Fn(&Pending) -> bool) -> Vec<Pending> {
        let events = &mut channel.queue.lock().events;
        let is_wanted = |(handle, event): &(u32, Pending)| *handle == self.handle && wanted(event);
        if !events.iter().any(is_wanted) {
            return Vec::new();
        }
        let (taken, kept): (VecDeque<_>, _) = events.drain(..).partition(is_wanted);
        *events = kept;
        taken.into_iter().map(|(_, event)| event).collect()
    }
}
