//! Whether the port is up, and telling those who asked when that changes.

use super::host::Host;
use super::{Device, Engine, Platform};
use crate::host::interfaces;
use crate::host::log::{debug, warning};
use crate::host::sync::Mutex;
use crate::link::Links;
use crate::verbs::{Event, Notify};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[derive(Default)]
pub struct PortState {
    is_down: AtomicBool,
    /// By `ferrule fault port-down`.
    is_held_down: AtomicBool,
    /// The interface's addresses when we last looked.
    addresses: Mutex<Option<Vec<IpAddr>>>,
    subscribers: Mutex<Vec<Arc<Notify>>>,
}

impl PortState {
    pub fn is_active(&self) -> bool {
        !self.is_down.load(Relaxed)
    }

    pub fn subscribe(&self, notify: Arc<Notify>) {
        self.subscribers.lock().push(notify);
    }

    pub fn raise(&self, event: Event) {
        self.subscribers.lock().iter().for_each(|notify| notify(event));
    }
}

/// Dropping it ends the events.
pub struct Subscription {
    device: Arc<Device>,
    notify: Arc<Notify>,
}

impl Device {
    pub fn subscribe(self: &Arc<Self>, notify: Notify) -> Subscription {
        let notify = Arc::new(notify);
        self.engine.port.subscribe(notify.clone());
        Subscription { device: self.clone(), notify }
    }

    pub fn port_is_active(&self) -> bool {
        self.engine.port.is_active()
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.device
            .engine
            .port
            .subscribers
            .lock()
            .retain(|other| !Arc::ptr_eq(other, &self.notify));
    }
}

impl<P: Platform> Engine<P> {
    /// Returns whether that is a change.
    pub(super) fn set_port_down(&self, is_down: bool) -> bool {
        self.links.set_down(is_down);
        self.port.is_down.swap(is_down, Relaxed) != is_down
    }
}

impl Engine<Host> {
    pub(super) fn hold_port_down(&self, is_held: bool) {
        self.port.is_held_down.store(is_held, Relaxed);
        self.refresh_port();
    }

    /// Looks at the interface, and raises an event for each change since the last look.
    pub(super) fn refresh_port(&self) {
        let Ok(all) = interfaces::scan() else { return };
        let (info, port) = (&self.adapter.info, &self.port);
        // By name, since reconnecting a container gives it a new interface of the same name.
        let interface =
            all.into_iter().find(|now| now.name == info.interface.name).unwrap_or_default();
        let raise = |event| {
            debug!("{}: {event:?}", info.name);
            port.raise(event);
        };
        self.adapter.refresh_gids(&interface);
        let is_up = interface.running && !port.is_held_down.load(Relaxed) && !self.has_failed();
        if self.set_port_down(!is_up) {
            if !interface.running {
                warning!("{}: the port goes down, since {} has", info.name, info.interface.name);
            }
            raise(if is_up { Event::PortActive } else { Event::PortError });
        }
        let before = port.addresses.lock().replace(interface.addresses.clone());
        if before.is_some_and(|before| before != interface.addresses) {
            raise(Event::GidChange);
        }
    }
}
