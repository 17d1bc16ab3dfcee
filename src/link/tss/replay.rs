//! Which authentic packets have been seen.
//!
//! TSS leaves replays to the PSNs, which RUDI and UUD lack. So each sender's counter has a window too.

use crate::wire::uet::tss::Header;
use rustc_hash::FxHashMap;
use std::net::IpAddr;

/// In packets that the sender has encrypted, for anyone.
pub(super) const WINDOW: u32 = 8192;
const WORDS: usize = WINDOW as usize / 64 + 1;
/// Beyond this many, the one that has been silent for longest is forgotten.
pub(super) const MAX_SENDERS: usize = 4096;

/// By address, SSI, and all of the epoch and the counter above the low 32 bits.
#[derive(Default)]
pub struct ReplayWindows {
    all: FxHashMap<(IpAddr, Option<u32>, u32), Box<Window>>,
    packets: u64,
}

struct Window {
    highest: u32,
    /// A ring with a bit for each count.
    seen: [u64; WORDS],
    /// The number of its last packet among all.
    last_used: u64,
}

impl ReplayWindows {
    /// Whether the packet is new. From now on it is not.
    pub fn admit(&mut self, src: IpAddr, header: &Header) -> bool {
        let (sender, count) =
            ((src, header.ssi, (header.stamp() >> 32) as u32), header.counter as u32);
        if self.all.len() == MAX_SENDERS && !self.all.contains_key(&sender) {
            let oldest = self.all.values().map(|window| window.last_used).min();
            self.all.retain(|_, window| Some(window.last_used) != oldest);
        }
        let new = || Box::new(Window { highest: count, seen: [0; WORDS], last_used: 0 });
        let window = self.all.entry(sender).or_insert_with(new);
        self.packets += 1;
        window.last_used = self.packets;
        window.admit(count)
    }
}

impl Window {
    fn admit(&mut self, count: u32) -> bool {
        if self.highest.saturating_sub(count) >= WINDOW {
            return false;
        }
        for word in (self.highest / 64 + 1..=count / 64).take(WORDS) {
            self.seen[word as usize % WORDS] = 0;
        }
        self.highest = self.highest.max(count);
        let (word, bit) = (&mut self.seen[count as usize / 64 % WORDS], 1 << (count % 64));
        std::mem::replace(word, *word | bit) & bit == 0
    }
}
