//! Whole engines in virtual time.
//!
//! A seed decides a schedule: the processes, their links and faults, their programs, and where each
//! thread is preempted. `scripts/simulate` runs many, or one again.

mod holes;
mod links;
mod process;
mod scenarios;
mod scheduler;
mod traffic;
mod xrc;

use crate::host::thread;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The seeds to try: `SIMULATION_SEEDS` as `FIRST..END`, or else the first `quick` ones.
fn seeds(quick: u64) -> Range<u64> {
    let Ok(text) = std::env::var("SIMULATION_SEEDS") else { return 0..quick };
    let range =
        text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    range.expect("SIMULATION_SEEDS is FIRST..END")
}

/// Then every packet is shown.
fn is_single_seed() -> bool {
    static IS_SINGLE: LazyLock<bool> = LazyLock::new(|| seeds(0).end - seeds(0).start == 1);
    *IS_SINGLE
}

/// Plays a scenario once for each seed, on every core.
fn for_each_seed(quick: u64, scenario: fn()) {
    let seeds = seeds(quick);
    let next = AtomicU64::new(seeds.start);
    let play = || {
        let ours = std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
            .take_while(|&seed| seed < seeds.end);
        for seed in ours {
            if let Err(panic) = thread::catch_panic(|| scheduler::play(seed, scenario)) {
                next.store(seeds.end, Relaxed);
                panic!("seed {seed} (scripts/simulate --seed {seed}): {panic}");
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(play);
        }
    });
}
