//! Finding out whether a process in our network namespace is stopped or starved.
//!
//! A probe is a connection to its slot. Its progress thread hangs up once it has handled all
//! packets that have arrived, and the kernel does if the process ends.

use super::control_plane::Token;
use super::local_peer;
use super::message::Message;
use crate::host::clock::Time;
use crate::host::epoll::Epoll;
use crate::host::fd;
use crate::host::local::LocalSocket;
use crate::host::sync::Mutex;
use crate::wire::Slot;
use rustc_hash::FxHashMap;
use std::net::IpAddr;
use std::time::Duration;

struct Probe {
    socket: LocalSocket,
    sent_at: Time,
}

impl Probe {
    /// Once it has been answered, it leaves `epoll`.
    fn is_pending(&self, epoll: &Epoll) -> bool {
        let is_pending = fd::poll(&mut [self.socket.fd().readable()], Some(Duration::ZERO)) == 0;
        if !is_pending {
            epoll.remove(self.socket.fd());
        }
        is_pending
    }
}

#[derive(Default)]
pub struct Probes(Mutex<FxHashMap<(IpAddr, Slot), Probe>>);

impl Probes {
    pub fn stalled_since(
        &self,
        epoll: &Epoll,
        address: IpAddr,
        slot: Slot,
        now: Time,
    ) -> Option<Time> {
        let mut probes = self.0.lock();
        let probe = probes
            .remove(&(address, slot))
            .filter(|probe| probe.is_pending(epoll))
            .or_else(|| {
                let socket = local_peer::call(address, slot).ok()?;
                Message::Probe.send(&socket, &[]).ok()?;
                epoll.add(socket.fd(), Token::Probes.into()).ok()?;
                Some(Probe { socket, sent_at: now })
            })?;
        Some(probes.entry((address, slot)).or_insert(probe).sent_at)
    }

    pub fn forget_answered(&self, epoll: &Epoll) {
        self.0.lock().retain(|_, probe| probe.is_pending(epoll));
    }
}
