//! What the connection manager can learn of a peer other than from the peer itself.

use super::is_here;
use crate::host::clock::Time;
use crate::host::tuning::{CM_ICMP_KEPT, CM_ICMP_SHARED};
use crate::link::IcmpSocket;
use crate::transport::Context;
use crate::transport::cm::{Absence, CmRoute, Surroundings};
use crate::verbs::Adapter;
use crate::wire::Slot;
use crate::wire::cm::{self, CommId, MAD_LEN, Mad};
use crate::wire::roce::{MAX_HEADERS_LEN, Psn};
use std::net::IpAddr;

/// Each costs a descriptor. Further silent hosts simply time out.
const MAX_INQUIRIES: usize = 16;

/// Into why one host is silent.
struct Inquiry {
    addresses: (IpAddr, IpAddr),
    socket: IcmpSocket,
    last_sent: Time,
    answer: Option<Absence>,
}

#[derive(Default)]
pub struct Inquiries(Vec<Inquiry>);

impl Inquiries {
    pub fn expire(&mut self, now: Time) {
        self.0.retain(|inquiry| now < inquiry.last_sent + CM_ICMP_KEPT);
    }

    pub fn deadline(&self) -> Time {
        self.0.iter().map(|inquiry| inquiry.last_sent + CM_ICMP_KEPT).min().unwrap_or(Time::NEVER)
    }

    fn about(&mut self, route: &CmRoute, interface: u32) -> Option<&mut Inquiry> {
        let addresses = (route.src, route.dst);
        if let Some(known) = self.0.iter().position(|inquiry| inquiry.addresses == addresses) {
            return self.0.get_mut(known);
        }
        if self.0.len() == MAX_INQUIRIES {
            return None;
        }
        let socket = IcmpSocket::new(route.path(CommId::UNKNOWN).envelope, interface).ok()?;
        self.0.push(Inquiry { addresses, socket, last_sent: Time(0), answer: None });
        self.0.last_mut()
    }
}

pub struct PeerProber<'a, C> {
    pub inquiries: &'a mut Inquiries,
    pub adapter: &'a Adapter,
    pub cx: &'a C,
    pub now: Time,
}

impl<C: Context> Surroundings for PeerProber<'_, C> {
    fn is_here(&self, address: IpAddr, slot: Slot) -> bool {
        is_here(self.adapter, address, slot)
    }

    fn is_cut_off(&self, address: IpAddr) -> bool {
        self.cx.is_cut_off(address)
    }

    fn why_silent(&mut self, route: &CmRoute) -> Option<Absence> {
        // A loopback address is a host only while a process has it. And this packet would go around
        // the faults that the user has asked for.
        let has_faults = self.cx.has_packet_faults() || self.is_cut_off(route.dst);
        if route.dst.is_loopback() || route.dst == route.src || has_faults {
            return None;
        }
        let inquiry = self.inquiries.about(route, self.adapter.info.index().get())?;
        if self.now - inquiry.last_sent >= CM_ICMP_SHARED {
            inquiry.answer = match inquiry.socket.take_error() {
                Some(libc::ECONNREFUSED) => Some(Absence::NoProcess),
                Some(libc::EHOSTUNREACH) => Some(Absence::NoHost),
                _ => None,
            };
            let (mut buffer, probe) =
                ([0; MAX_HEADERS_LEN], Mad::probe(CommId::UNKNOWN, CommId::UNKNOWN));
            let header = cm::headers(route.pkey, Psn::default()).emit(MAD_LEN, &mut buffer);
            inquiry.socket.send(&[header, &probe.emit()].concat());
            inquiry.last_sent = self.now;
        }
        inquiry.answer
    }
}
