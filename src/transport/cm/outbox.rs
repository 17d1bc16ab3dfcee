//! The messages that wait for the link.

use super::CmRoute;
use crate::host::counters::{Counter, Counters};
use crate::memory::Source;
use crate::transport::{PacketSink, Path, Transmit};
use crate::wire::cm::{self, CommId, MAD_LEN, Mad};
use crate::wire::roce::{MAX_HEADERS_LEN, Pkey, Psn};

/// What a full link leaves beyond this many is lost, as it could be on the way.
const MAX_WAITING: usize = 1024;

pub struct Outbox {
    waiting: Vec<(Path, Pkey, [u8; MAD_LEN])>,
    counters: &'static Counters,
    psn: Psn,
}

impl Outbox {
    pub fn new(counters: &'static Counters) -> Self {
        Self { waiting: Vec::new(), counters, psn: Psn::default() }
    }

    pub fn push_again(&mut self, route: &CmRoute, to: CommId, mad: &Mad) {
        self.counters.increment(Counter::CmRetransmits);
        self.push(route, to, mad);
    }

    /// For the connection that the peer calls `to`.
    pub fn push(&mut self, route: &CmRoute, to: CommId, mad: &Mad) {
        self.waiting.push((route.path(to), route.pkey, mad.emit()));
    }

    pub fn transmit(&mut self, out: &mut impl PacketSink) -> Transmit {
        let mut buffer = [0; MAX_HEADERS_LEN];
        self.waiting.retain(|(path, pkey, mad)| {
            let header = cm::headers(*pkey, self.psn).emit(MAD_LEN, &mut buffer);
            // All as headers, since the link has to see which connection it is for.
            let is_sent = out.send_bytes(path, &[header, mad].concat(), Source::EMPTY).is_ok();
            self.psn = self.psn + u32::from(is_sent);
            self.counters.add(Counter::CmTxPackets, is_sent.into());
            !is_sent
        });
        self.waiting.truncate(MAX_WAITING);
        if self.waiting.is_empty() { Transmit::Done } else { Transmit::Blocked }
    }
}
