//! A set of numbers that any thread adds to and one thread empties, with no lock and no waiting.
//!
//! It is a tree of bits: a bit above says that the word below may have some. Adding goes up and
//! emptying goes down, so a number that emptying misses leaves the root set. `tests/loom` checks
//! this file.

use crate::host::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::boxed::Box;

const BITS: usize = u64::BITS as usize;

pub struct PendingSet {
    root: AtomicU64,
    branches: Box<[AtomicU64]>,
    leaves: Box<[AtomicU64]>,
}

impl PendingSet {
    /// For the numbers below `count`.
    pub fn new(count: usize) -> Self {
        assert!(count <= BITS.pow(3));
        let words = |span: usize| (0..count.div_ceil(span)).map(|_| AtomicU64::new(0)).collect();
        Self { root: AtomicU64::new(0), branches: words(BITS * BITS), leaves: words(BITS) }
    }

    pub fn insert(&self, number: usize) {
        let (leaf, branch) = (number / BITS, number / BITS / BITS);
        self.leaves[leaf].fetch_or(bit(number), SeqCst);
        self.branches[branch].fetch_or(bit(leaf), SeqCst);
        self.root.fetch_or(bit(branch), SeqCst);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.root.load(SeqCst) == 0
    }

    /// Passes each number to `visit`, once however often it was inserted.
    pub fn drain(&self, mut visit: impl FnMut(usize)) {
        for branch in take(&self.root, 0) {
            for leaf in take(&self.branches[branch], branch) {
                take(&self.leaves[leaf], leaf).for_each(&mut visit);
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
        fn each_number_is_drained_once(
            inserted in prop::collection::vec(0..BITS.pow(3), 1..200),
        ) {
            let (pending, mut drained) = (PendingSet::new(BITS.pow(3)), Vec::new());
            inserted.iter().chain(&inserted).for_each(|&number| pending.insert(number));
            prop_assert!(!pending.is_empty() );
            pending.drain(|number| drained.push(number));
            prop_assert!(pending.is_empty() );
            prop_assert_eq!(drained, Vec::from_iter(BTreeSet::from_iter(inserted)));
        }
    }
}
