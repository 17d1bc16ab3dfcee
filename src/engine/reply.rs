//! Putting off a write's completion for a moment, while the peer's answering write is on its way.
//!
//! Some programs poll for their write's completion and then watch their memory for the reply. Only the
//! progress thread could store that, and waking it takes many times as long as the exchange. So the
//! poll stays to store the reply itself. It holds nothing that the peer waits for.

use super::{Engine, Platform};
use crate::host::clock::Time;
use crate::host::tuning::REPLY_WAIT;
use crate::link::{Links, Scope};
use crate::verbs::{CompletionOpcode, Cq};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

/// Waits in vain are at least this rare once it is clear that they do not pay.
const MOST_SKIPS: u32 = 1023;

/// It is not locked, since a lost update does no harm.
#[derive(Default)]
pub struct ReplyWait {
    /// A one-sided request has come since the last wait began.
    is_target: AtomicBool,
    /// How many chances to let pass after the next wait in vain, and now.
    penalty: AtomicU32,
    skips: AtomicU32,
}

impl ReplyWait {
    pub fn served_one_sided(&self) {
        self.is_target.store(true, Relaxed);
    }

    fn begin(&self) -> bool {
        let skips = self.skips.load(Relaxed);
        self.skips.store(skips.saturating_sub(1), Relaxed);
        self.is_target.store(skips > 0, Relaxed);
        skips == 0
    }

    fn end(&self, has_paid: bool) {
        let skips = if has_paid { 0 } else { self.penalty.load(Relaxed) };
        self.skips.store(skips, Relaxed);
        self.penalty.store(if has_paid { 0 } else { MOST_SKIPS.min(2 * skips + 1) }, Relaxed);
    }
}

impl<P: Platform> Engine<P> {
    /// For a poll that has brought completions, and no one-sided request with them.
    #[inline(always)]
    pub(super) fn await_reply(&self, cq: &Cq, since: Time) {
        if self.reply.is_target.load(Relaxed) {
            self.stay_for_reply(cq, since);
        }
    }

    #[inline(never)]
    fn stay_for_reply(&self, cq: &Cq, since: Time) {
        if !(cq.holds_only(CompletionOpcode::Write) && self.reply.begin()) {
            return;
        }
        let mut now = since;
        while now - since < REPLY_WAIT && cq.backlog() == 1 && !self.reply.is_target.load(Relaxed) {
            if self.try_step(now, Scope::Active).is_some_and(|step| step.one_sided) {
                self.reply.served_one_sided();
            } else {
                self.wait.count_polls(1);
                now = self.platform.now();
            }
        }
        let has_paid = self.reply.is_target.load(Relaxed);
        self.reply.end(has_paid);
        if !has_paid && self.wait.on_last_poll() {
            self.links.wake();
        }
    }
}
