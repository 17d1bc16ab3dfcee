//! One-line messages on stderr, limited in rate.

use super::{Error, clock, fd, settings};
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Off,
    #[default]
    Warn,
    Debug,
}

/// Warnings may come this many at once, and then one per `INTERVAL_NS`.
const BURST: u64 = 20;
const INTERVAL_NS: u64 = 1_000_000_000;

pub fn enabled(level: Level) -> bool {
    level <= settings::get().log
}

#[cold]
pub fn write(level: Level, message: fmt::Arguments<'_>) {
    static WITHHELD: AtomicU64 = AtomicU64::new(0);
    if !enabled(level) {
        return;
    }
    if !enabled(Level::Debug) && !admit() {
        WITHHELD.fetch_add(1, Relaxed);
        return;
    }
    match WITHHELD.swap(0, Relaxed) {
        0 => line(message),
        count => line(format_args!("{message} (after {count} messages that were withheld)")),
    }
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

/// A token bucket, kept as the time at which it will be full again.
fn admit() -> bool {
    static FULL_AT: AtomicU64 = AtomicU64::new(0);
    let now = clock::now().0;
    let take = |full_at: u64| {
        let full_at = full_at.max(now) + INTERVAL_NS;
        (full_at <= now + BURST * INTERVAL_NS).then_some(full_at)
    };
    FULL_AT.fetch_update(Relaxed, Relaxed, take).is_ok()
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
