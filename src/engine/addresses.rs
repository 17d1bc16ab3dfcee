//! Receiving on all the addresses of a device, those that it gains later included.

use super::host::Host;
use super::{Device, Engine, Platform};
use crate::host::interfaces::{Interface, is_scoped};
use crate::host::log::{debug, warning};
use crate::host::sync::Mutex;
use crate::host::{Result, thread};
use crate::link::Links;
use crate::wire::ip::Protocol;
use std::net::IpAddr;

#[derive(Default)]
pub struct Addresses {
    /// What is received on every address. Held while sockets are opened for that.
    protocols: Mutex<Vec<Protocol>>,
    /// Those that the interface has gained, and that stay out of the GID table until they work.
    waiting: Mutex<Vec<IpAddr>>,
}

impl<P: Platform> Engine<P> {
    /// Receives a protocol from anyone, on each of our addresses. It is enough that one works:
    /// another program may have the port on the others.
    pub(super) fn listen_everywhere(&self, protocol: Protocol) -> Result<()> {
        let mut protocols = self.addresses.protocols.lock();
        let addresses = self.adapter.snapshot().interface.addresses.clone();
        let outcomes = addresses.iter().map(|&address| self.links.listen(protocol, address, None));
        outcomes.reduce(Result::or).transpose()?;
        if !protocols.contains(&protocol) {
            protocols.push(protocol);
        }
        Ok(())
    }
}

impl Device {
    /// Takes on the addresses that the interface has now, without waiting for the progress thread
    /// to hear of them.
    pub fn update_addresses(&self) {
        self.engine.look_at_interface(None);
        self.engine.adopt_waiting();
    }
}

impl Engine<Host> {
    /// Returns those of the interface's addresses that cannot be used yet. One that has been `adopted`
    /// can.
    ///
    /// Adopting one can wait for other processes, which the progress thread must not. So that gets
    /// a thread of its own.
    pub(super) fn begin_to_adopt(&self, now: &Interface, adopted: Option<IpAddr>) -> Vec<IpAddr> {
        let known = self.adapter.snapshot().interface.clone();
        let is_new = |&address: &IpAddr| {
            !known.addresses.contains(&address)
                || !self.links.has_address(address)
                || is_scoped(address) && known.index != now.index
        };
        let others = now.addresses.iter().copied().filter(|&address| Some(address) != adopted);
        let new: Vec<_> = others.filter(is_new).collect();
        let before = std::mem::replace(&mut *self.addresses.waiting.lock(), new.clone());
        if new.iter().any(|address| !before.contains(address))
            && let Some(engine) = self.this.upgrade()
            && let Err(error) = thread::spawn("ferrule-address", move || engine.adopt_waiting())
        {
            warning!("{} cannot take on {new:?}: {error}", self.adapter.info.name);
        }
        new
    }

    fn adopt_waiting(&self) {
        let protocols = self.addresses.protocols.lock();
        let waiting = self.addresses.waiting.lock().clone();
        for address in waiting {
            if let Err(error) = self.links.add_address(address) {
                warning!("{} cannot take on {address}: {error}", self.adapter.info.name);
                continue;
            }
            for &protocol in protocols.iter() {
                let listening = self.links.listen(protocol, address, None);
                listening.unwrap_or_else(|error| debug!("{error}"));
            }
            self.look_at_interface(Some(address));
        }
    }
}
