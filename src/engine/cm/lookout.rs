//! What the connection manager can learn of a peer other than from the peer itself.

use super::is_here;
use crate::host::clock::Time;
use crate::link::{Knocker, Links};
use crate::transport::cm::{Absence, Route, Surroundings};
use crate::wire::Slot;
use crate::wire::cm::{self, CommId, MAD_LEN, Mad};
use crate::wire::roce::{MAX_HEADERS_LEN, Psn};
use std::net::IpAddr;
use std::time::Duration;

/// Each costs a descriptor. Further silent hosts simply time out.
const MAX_INQUIRIES: usize = 16;
/// All connections to a host share one knock, and one answer, for this long.
const SHARED_FOR: Duration = Duration::from_millis(150);
/// Longer than the gap between two retries.
const KEPT_FOR: Duration = Duration::from_millis(1500);

/// Into why one host is silent.
struct Inquiry {
    addresses: (IpAddr, IpAddr),
    knocker: Knocker,
    last_knock: Time,
    answer: Option<Absence>,
}

#[derive(Default)]
pub struct Inquiries(Vec<Inquiry>);

impl Inquiries {
    pub fn expire(&mut self, now: Time) {
        self.0.retain(|inquiry| now < inquiry.last_knock + KEPT_FOR);
    }

    pub fn deadline(&self) -> Time {
        self.0.iter().map(|inquiry| inquiry.last_knock + KEPT_FOR).min().unwrap_or(Time::NEVER)
    }

    fn about(&mut self, route: &Route, interface: u32) -> Option<&mut Inquiry> {
        let addresses = (route.src, route.dst);
        if let Some(known) = self.0.iter().position(|inquiry| inquiry.addresses == addresses) {
            return self.0.get_mut(known);
        }
        if self.0.len() == MAX_INQUIRIES {
            return None;
        }
        let knocker = Knocker::new(route.path(CommId::UNKNOWN).envelope, interface).ok()?;
        self.0.push(Inquiry { addresses, knocker, last_knock: Time(0), answer: None });
        self.0.last_mut()
    }
}

pub struct Lookout<'a> {
    pub inquiries: &'a mut Inquiries,
    pub links: &'a Links,
    pub interface: u32,
    pub now: Time,
}

impl Surroundings for Lookout<'_> {
    fn is_here(&self, address: IpAddr, slot: Slot) -> bool {
        is_here(address, slot)
    }

    fn why_silent(&mut self, route: &Route) -> Option<Absence> {
        // A loopback address is a host only while a process has it. And a knock would go around
        // the faults that the user has asked for.
        if route.dst.is_loopback() || route.dst == route.src || self.links.tap.is_lossy() {
            return None;
        }
        let inquiry = self.inquiries.about(route, self.interface)?;
        if self.now - inquiry.last_knock >= SHARED_FOR {
            inquiry.answer = match inquiry.knocker.take_error() {
                Some(libc::ECONNREFUSED) => Some(Absence::NoProcess),
                Some(libc::EHOSTUNREACH) => Some(Absence::NoHost),
                _ => None,
            };
            let (mut buffer, probe) =
                ([0; MAX_HEADERS_LEN], Mad::probe(CommId::UNKNOWN, CommId::UNKNOWN));
            let header = cm::headers(Psn::default()).emit(MAD_LEN, &mut buffer);
            inquiry.knocker.knock(&[header, &probe.emit()].concat());
            inquiry.last_knock = self.now;
        }
        inquiry.answer
    }
}
