//! A set of numbers that any thread adds to and one thread empties, with no lock and no waiting.
//!
//! It is a tree of bits: a bit above says that the word below may have some. Adding goes up and
//! emptying goes down, so a number that emptying misses leaves the root set. `tests/loom` checks
//! this file.

use std::boxed::Box;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const BITS: usize = u64::BITS as usize;

pub struct Doorbells {
    root: AtomicU64,
    branches: Box<[AtomicU64]>,
    leaves: Box<[AtomicU64]>,
}

impl Doorbells {
    /// For the numbers below `count`.
    pub fn new(count: usize) -> Self {
        assert!(count <= BITS.pow(3));
        let words = |span: usize| (0..count.div_ceil(span)).map(|_| AtomicU64::new(0)).collect();
        Self { root: AtomicU64::new(0), branches: words(BITS * BITS), leaves: words(BITS) }
    }

    pub fn ring(&self, number: usize) {
        let (leaf, branch) = (number / BITS, number / BITS / BITS);
        self.leaves[leaf].fetch_or(bit(number), SeqCst);
        self.branches[branch].fetch_or(bit(leaf), SeqCst);
        self.root.fetch_or(bit(branch), SeqCst);
    }

    pub fn has_rung(&self, number: usize) -> bool {
        self.leaves[number / BITS].load(SeqCst) & bit(number) != 0
    }

    #[inline]
    pub fn are_silent(&self) -> bool {
        self.root.load(SeqCst) == 0
    }

    /// Passes each number that has rung to `answer`, once however often it rang.
    pub fn answer(&self, mut answer: impl FnMut(usize)) {
        for branch in take(&self.root, 0) {
            for leaf in take(&self.branches[branch], branch) {
                take(&self.leaves[leaf], leaf).for_each(&mut answer);
            }
        }
    }
}

fn bit(number: usize) -> u64 {
    1 << (number % BITS)
}

/// Clears the word with this index, and gives the numbers that its bits stood for.
fn take(word: &AtomicU64, index: usize) -> impl Iterator<Item = usize> {
    let mut bits = word.swap(0, SeqCst);
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(index * BITS + lowest)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::BTreeSet;

    proptest! {
        #[test]
        fn each_number_that_rang_is_answered_once(
            rung in prop::collection::vec(0..BITS.pow(3), 1..200),
        ) {
            let (doorbells, mut answered) = (Doorbells::new(BITS.pow(3)), Vec::new());
            rung.iter().chain(&rung).for_each(|&number| doorbells.ring(number));
            prop_assert!(!doorbells.are_silent() && doorbells.has_rung(rung[0]));
            doorbells.answer(|number| answered.push(number));
            prop_assert!(doorbells.are_silent() && !doorbells.has_rung(rung[0]));
            prop_assert_eq!(answered, Vec::from_iter(BTreeSet::from_iter(rung)));
        }
    }
}
