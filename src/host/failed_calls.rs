//! Failing the calls that `--fail-call` names.

use super::counters::{Counter, PROCESS};
use super::fork::PerProcess;
use super::sync::Mutex;
use super::{Error, Result, settings};
use rustc_hash::FxHashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Set when the settings are read, which is before there is a device to call verbs on.
pub(super) static MAY_FAIL: AtomicBool = AtomicBool::new(false);
static CALLS: PerProcess<Mutex<FxHashMap<&'static str, u64>>> = PerProcess::new();

/// Counts a call of `verb`, and fails if it is one of those.
#[inline(always)]
pub fn admit(verb: &str) -> Result<()> {
    if MAY_FAIL.load(Relaxed) { count(verb) } else { Ok(()) }
}

#[cold]
fn count(verb: &str) -> Result<()> {
    let mut rules = settings::get().failed_calls.iter().filter(|rule| rule.verb == verb).peekable();
    let Some(rule) = rules.peek() else { return Ok(()) };
    let call = *CALLS.get().lock().entry(rule.verb).and_modify(|calls| *calls += 1).or_insert(1);
    let Some(rule) = rules.find(|rule| rule.calls.contains(&call)) else { return Ok(()) };
    PROCESS.increment(Counter::InjectedCallFailures);
    let cause = std::io::Error::from_raw_os_error(rule.errno);
    Err(Error::system(&cause, format_args!("call {call} fails, as FERRULE_FAIL_CALL asks")))
}
