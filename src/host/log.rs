//! One-line messages on stderr, limited in rate.

use super::{Error, clock, fd, settings};
use std::fmt;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Off,
    #[default]
    Warn,
    Debug,
}

/// A token bucket: this many messages at once, and then one per interval.
struct Allowance {
    burst: u64,
    interval_ns: u64,
}

/// A mistake that repeats must not use up the allowance of the one that follows it.
const EACH_KIND: Allowance = Allowance { burst: 10, interval_ns: 10_000_000_000 };
const ALL_KINDS: Allowance = Allowance { burst: 100, interval_ns: 1_000_000_000 };

static WITHHELD: AtomicU64 = AtomicU64::new(0);

pub fn enabled(level: Level) -> bool {
    level <= settings::get().log
}

#[cold]
pub fn write(level: Level, message: fmt::Arguments<'_>) {
    if !enabled(level) {
        return;
    }
    if enabled(Level::Debug) || admit(message) {
        line(message);
    } else {
        WITHHELD.fetch_add(1, Relaxed);
    }
}

/// Says how many messages the limits have kept back, when the process exits.
pub fn confess() {
    let count = WITHHELD.swap(0, Relaxed);
    if count > 0 {
        line(format_args!("{count} more messages were withheld; FERRULE_LOG=debug shows all"));
    }
}

/// For a forked child, whose parent's messages are not its own. Touches only static memory.
pub(super) fn reset() {
    WITHHELD.store(0, Relaxed);
}

/// Says why `call` was refused.
pub fn refusal(call: &str, error: &Error) {
    let level = if error.is_expected() { Level::Debug } else { Level::Warn };
    write(level, format_args!("{call}: {error}"));
}

/// Writes a line whatever the level.
pub(super) fn line(message: fmt::Arguments<'_>) {
    let text = format!("ferrule[{}]: {message}\n", std::process::id());
    if cfg!(test) {
        eprint!("{text}"); // which the test runner captures
    } else {
        fd::write_stderr(text.as_bytes());
    }
}

fn admit(message: fmt::Arguments<'_>) -> bool {
    static ALL: AtomicU64 = AtomicU64::new(0);
    static KINDS: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];
    let kind = &KINDS[kind_of(&message.to_string()) as usize % KINDS.len()];
    EACH_KIND.take(kind) && ALL_KINDS.take(&ALL)
}

/// Messages are of one kind if they differ only in their numbers, keys and addresses.
fn kind_of(message: &str) -> u64 {
    let is_value = |word: &&str| word.contains(|c: char| c.is_ascii_digit()) || word.contains("::");
    let words: Vec<_> = message.split(' ').filter(|word| !is_value(word)).collect();
    rustc_hash::FxBuildHasher.hash_one(words)
}

impl Allowance {
    /// A bucket is kept as the time at which it will be full again.
    fn take(&self, bucket: &AtomicU64) -> bool {
        let now = clock::now().0;
        let take = |full_at: u64| {
            let full_at = full_at.max(now) + self.interval_ns;
            (full_at <= now + self.burst * self.interval_ns).then_some(full_at)
        };
        bucket.fetch_update(Relaxed, Relaxed, take).is_ok()
    }
}

macro_rules! warning {
    ($($message:tt)+) => {
        $crate::host::log::write($crate::host::log::Level::Warn, format_args!($($message)+))
    };
}

macro_rules! debug {
    ($($message:tt)+) => {
        $crate::host::log::write($crate::host::log::Level::Debug, format_args!($($message)+))
    };
}

pub(crate) use {debug, warning};
