//! Asking ever more local peers at once, since some may be stopped, until one gives what we need.

use super::local_peer;
use super::message::Message;
use crate::host::fd;
use crate::host::local::LocalSocket;
use crate::host::tuning::SETUP_SILENCE;
use crate::wire::Slot;
use std::net::IpAddr;

pub struct Question<I> {
    address: IpAddr,
    message: Message<'static>,
    slots: I,
    round: u32,
    /// Those that have been asked, and have not answered.
    pub silent: Vec<LocalSocket>,
}

impl<I: Iterator<Item = Slot>> Question<I> {
    pub fn new(address: IpAddr, slots: I, message: Message<'static>) -> Self {
        Self { address, message, slots, round: 0, silent: Vec::new() }
    }
}

/// Each step waits a while, and gives a peer that has answered or hung up, if any has. It ends when all have.
impl<I: Iterator<Item = Slot>> Iterator for Question<I> {
    type Item = Option<LocalSocket>;

    fn next(&mut self) -> Option<Self::Item> {
        let ask = |slot| {
            let socket = local_peer::call(self.address, slot).ok()?;
            self.message.send(&socket, &[]).ok().map(|()| socket)
        };
        self.silent.extend(self.slots.by_ref().filter_map(ask).take(1 << self.round));
        self.round = (self.round + 1).min(Slot::COUNT.ilog2());
        let mut fds: Vec<_> = self.silent.iter().map(|socket| socket.fd().readable()).collect();
        if fds.is_empty() {
            return None;
        }
        fd::poll(&mut fds, Some(SETUP_SILENCE));
        Some(fds.iter().position(|fd| fd.revents != 0).map(|ready| self.silent.swap_remove(ready)))
    }
}
