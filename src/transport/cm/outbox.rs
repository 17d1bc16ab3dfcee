//! The messages that wait for the link.

use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::transport::{Outlet, Path};
use crate::wire::cm::{self, MAD_LEN, Mad};
use crate::wire::roce::{MAX_HEADERS_LEN, Psn};
use std::time::Duration;

/// What a full link leaves beyond this many is lost, as it could be on the way.
const MAX_WAITING: usize = 1024;
const TRY_AGAIN: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Outbox {
    waiting: Vec<(Path, [u8; MAD_LEN])>,
    last_try: Time,
    psn: Psn,
}

impl Outbox {
    pub fn push(&mut self, path: Path, mad: &Mad) {
        self.waiting.push((path, mad.emit()));
    }

    pub fn transmit(&mut self, now: Time, out: &mut impl Outlet) {
        let mut buffer = [0; MAX_HEADERS_LEN];
        self.waiting.retain(|(path, mad)| {
            let header = cm::headers(self.psn).emit(MAD_LEN, &mut buffer);
            // All as headers, since the link has to see which connection it is for.
            let is_sent = out.send(path, &[header, mad].concat(), 0, |_| Ok(())).is_ok();
            self.psn = self.psn + u32::from(is_sent);
            Counter::CmTxPackets.add(is_sent.into());
            !is_sent
        });
        self.waiting.truncate(MAX_WAITING);
        self.last_try = now;
    }

    pub fn deadline(&self) -> Time {
        if self.waiting.is_empty() { Time::NEVER } else { self.last_try + TRY_AGAIN }
    }
}
