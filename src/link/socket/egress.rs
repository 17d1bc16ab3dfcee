//! Which interface the packets for a peer leave by.
//!
//! A NIC sends on its own port. Linux's routes know nothing of that, and where two interfaces lead
//! to a peer they send everything by the first. So there a device sends on a socket that is bound to
//! its interface. Elsewhere the routes decide: they may lead into a tunnel, or stay on this host.

use crate::host::clock::Time;
use crate::host::interfaces::{self, is_scoped};
use crate::host::tuning::ROUTE_LIFETIME;
use crate::wire::ip::Envelope;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// What is known of the way to one peer.
#[derive(Default)]
pub struct Egress {
    /// The peer is at a loopback address or one of the device's.
    pub is_local: bool,
    is_bound: AtomicBool,
    /// When to ask the kernel again.
    expires: AtomicU64,
}

impl Egress {
    pub fn new(is_local: bool) -> Self {
        Self { is_local, ..Self::default() }
    }

    /// Whether to send on a socket that is bound to `interface`.
    #[inline]
    pub(super) fn is_bound(&self, envelope: &Envelope, interface: u32, now: Time) -> bool {
        if !self.is_local && now.0 >= self.expires.load(Relaxed) {
            self.refresh(envelope, interface, now);
        }
        self.is_bound.load(Relaxed)
    }

    /// Senders may race here; each finds the same.
    #[cold]
    fn refresh(&self, envelope: &Envelope, interface: u32, now: Time) {
        if let Some(is_bound) = needs_binding(envelope, interface) {
            self.is_bound.store(is_bound, Relaxed);
        }
        self.expires.store((now + ROUTE_LIFETIME).0, Relaxed);
    }
}

/// `None` if the kernel gives no route.
pub(super) fn needs_binding(&Envelope { src, dst, .. }: &Envelope, interface: u32) -> Option<bool> {
    // These packets name their interface anyway.
    if dst.is_multicast() || is_scoped(dst) || is_scoped(src) {
        return Some(false);
    }
    let usual = interfaces::find_route(dst, Some(src), None)?;
    if !usual.leaves_host || usual.interface == Some(interface) {
        return Some(false);
    }
    // Given a source, IPv6 takes the interface as a mere preference.
    let own = interfaces::find_route(dst, src.is_ipv4().then_some(src), Some(interface));
    let is_as_good = own.is_some_and(|own| {
        own.table == usual.table
            && (own.prefix_len == usual.prefix_len || own.is_subnet && usual.is_subnet)
    });
    Some(is_as_good && usual.interface.is_none_or(interfaces::is_ethernet))
}
