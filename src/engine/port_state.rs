//! Whether the port is up, and telling those who asked when that changes.

use super::host::Host;
use super::{Device, Engine, Platform};
use crate::host::log::{debug, warning};
use crate::host::sync::Mutex;
use crate::link::Links;
use crate::verbs::{Event, Notify};
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

#[derive(Default)]
pub struct PortState {
    is_down: AtomicBool,
    /// By `ferrule fault port-down`.
    is_held_down: AtomicBool,
    /// Held from a look at the interface until its events have been raised.
    looking: Mutex<()>,
    subscribers: Mutex<Vec<Arc<Notify>>>,
    host_watcher: OnceLock<fn()>,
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

    /// Has the progress thread call `watcher` when any interface of the host changes.
    pub fn watch_host(&self, watcher: fn()) {
        self.engine.port.host_watcher.get_or_init(|| watcher);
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
    /// `why` says who asks, if that is a change.
    pub(super) fn hold_port_down(&self, is_held: bool, why: &str) {
        if self.port.is_held_down.swap(is_held, Relaxed) != is_held {
            let change = if is_held { "goes down" } else { "may come up" };
            warning!("{}: the port {change}, {why}", self.adapter.info.name);
        }
        self.look_at_interface(None);
    }

    /// After any change to the host's interfaces.
    pub(super) fn refresh_port(&self) {
        self.look_at_interface(None);
        self.port.host_watcher.get().inspect(|watcher| watcher());
    }

    /// Raises an event for each change since the last look. An address that has been `adopted`
    /// joins the GID table.
    pub(super) fn look_at_interface(&self, adopted: Option<IpAddr>) {
        let _looking = self.port.looking.lock();
        let (info, port) = (&self.adapter.info, &self.port);
        let now = info.now();
        let raise = |event| {
            debug!("{}: {event:?}", info.name);
            port.raise(event);
        };
        let waiting = self.begin_to_adopt(&now.interface, adopted);
        let now = now.only(|address| !waiting.contains(&address));
        self.links.set_addresses(&now.interface.addresses);
        let (running, netdev) = (now.interface.running, now.interface.name.clone());
        let gids_changed = self.adapter.set_snapshot(now);
        let is_up = running && !port.is_held_down.load(Relaxed) && !self.has_failed();
        if self.set_port_down(!is_up) {
            if !running {
                warning!("{}: the port goes down, since {netdev} has", info.name);
            }
            raise(if is_up { Event::PortActive } else { Event::PortError });
        }
        if gids_changed {
            raise(Event::GidChange);
        }
    }
}
