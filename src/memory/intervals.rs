//! A set of address ranges that may overlap: a treap, in which each node knows the highest end
//! below it.
//!
//! It allocates nothing, and its nodes last for ever. So it can be read while it is being changed,
//! by a reader that then finds out and throws its answer away. Writers exclude each other.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, Ordering::Relaxed};

/// Far deeper than any tree. A reader that gets here is going round in one that is being changed.
const MAX_DEPTH: usize = 256;

#[derive(Default)]
pub struct Node<T: 'static> {
    start: AtomicUsize,
    end: AtomicUsize,
    highest_end: AtomicUsize,
    left: Tree<T>,
    right: Tree<T>,
    serial: AtomicU64,
    pub value: T,
}

impl<T> Node<T> {
    /// For a node that is in no tree. No other has its `serial`.
    pub fn assign(&self, range: Range<usize>, serial: u64) {
        self.start.store(range.start, Relaxed);
        self.end.store(range.end, Relaxed);
        self.serial.store(serial, Relaxed);
    }

    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.start.load(Relaxed)..self.end.load(Relaxed)
    }

    pub fn serial(&self) -> u64 {
        self.serial.load(Relaxed)
    }

    fn key(&self) -> (usize, u64) {
        (self.start.load(Relaxed), self.serial())
    }

    fn priority(&self) -> u64 {
        fastrand::Rng::with_seed(self.serial()).u64(..)
    }

    fn with_children(&'static self, left: Link<T>, right: Link<T>) -> Link<T> {
        self.left.set(left);
        self.right.set(right);
        let highest = self.left.highest_end().max(self.right.highest_end());
        self.highest_end.store(highest.max(self.end.load(Relaxed)), Relaxed);
        Some(self)
    }
}

type Link<T> = Option<&'static Node<T>>;

#[derive(Default)]
pub struct Tree<T: 'static>(AtomicPtr<Node<T>>);

impl<T> Tree<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    #[inline]
    pub fn root(&self) -> Link<T> {
        // SAFETY: only `set` stores here.
        unsafe { self.0.load(Relaxed).as_ref() }
    }

    fn set(&self, link: Link<T>) {
        self.0.store(link.map_or(ptr::null(), ptr::from_ref).cast_mut(), Relaxed);
    }

    #[inline]
    fn highest_end(&self) -> usize {
        self.root().map_or(0, |node| node.highest_end.load(Relaxed))
    }

    pub fn clear(&self) {
        self.set(None);
    }

    pub fn insert(&self, node: &'static Node<T>) {
        let (before, after) = split(self.root(), node.key());
        self.set(join(join(before, node.with_children(None, None)), after));
    }

    pub fn remove(&self, node: &'static Node<T>) {
        let (start, serial) = node.key();
        let (before, rest) = split(self.root(), (start, serial));
        self.set(join(before, split(rest, (start, serial + 1)).1));
    }

    /// Some node that overlaps `range`.
    pub fn find(&self, range: &Range<usize>) -> Link<T> {
        let node = self.root()?;
        if node.range().start < range.end && node.range().end > range.start {
            return Some(node);
        }
        if node.left.highest_end() > range.start { &node.left } else { &node.right }.find(range)
    }

    pub fn for_each(&self, range: &Range<usize>, visit: &mut impl FnMut(&'static Node<T>)) {
        let Some(node) = self.root().filter(|_| self.highest_end() > range.start) else { return };
        node.left.for_each(range, visit);
        if node.range().start < range.end {
            if node.range().end > range.start {
                visit(node);
            }
            node.right.for_each(range, visit);
        }
    }

    /// The widest range around `range` that no node overlaps, if there is one.
    #[inline]
    pub fn gap_around(&self, range: &Range<usize>) -> Option<Range<usize>> {
        let (mut gap, mut tree) = (0..usize::MAX, self);
        for _ in 0..MAX_DEPTH {
            let Some(node) = tree.root() else {
                return (gap.start <= range.start).then_some(gap);
            };
            let Range { start, end } = node.range();
            if start >= range.end {
                (gap.end, tree) = (start, &node.left);
            } else {
                (gap.start, tree) = (gap.start.max(end).max(node.left.highest_end()), &node.right);
            }
        }
        None
    }
}

/// The nodes before `key`, and the others.
fn split<T>(tree: Link<T>, key: (usize, u64)) -> (Link<T>, Link<T>) {
    let Some(node) = tree else { return (None, None) };
    if node.key() < key {
        let (before, rest) = split(node.right.root(), key);
        (node.with_children(node.left.root(), before), rest)
    } else {
        let (before, rest) = split(node.left.root(), key);
        (before, node.with_children(rest, node.right.root()))
    }
}

/// All of `first` comes before all of `second`.
fn join<T>(first: Link<T>, second: Link<T>) -> Link<T> {
    let (Some(a), Some(b)) = (first, second) else { return first.or(second) };
    if a.priority() > b.priority() {
        a.with_children(a.left.root(), join(a.right.root(), second))
    } else {
        b.with_children(join(first, b.left.root()), b.right.root())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_answers_as_a_search_of_every_range_does() {
        let (tree, mut nodes) = (Tree::<()>::new(), Vec::<&'static Node<()>>::new());
        let mut random = fastrand::Rng::with_seed(1);
        for serial in 0..5000 {
            let [range, asked] = [(); 2].map(|()| {
                let start = random.usize(..3000);
                start..start + random.usize(1..40)
            });
            if random.usize(..200) < nodes.len() {
                tree.remove(nodes.remove(random.usize(..nodes.len())));
            } else {
                nodes.push(Box::leak(Box::default()));
                nodes[nodes.len() - 1].assign(range, serial);
                tree.insert(nodes[nodes.len() - 1]);
            }

            let overlaps = |it: Range<usize>| it.start < asked.end && it.end > asked.start;
            let expected = nodes.iter().filter(|node| overlaps(node.range()));
            let expected: Vec<_> = expected.map(|node| node.serial()).collect();
            let mut found = Vec::new();
            tree.for_each(&asked, &mut |node| found.push(node.serial()));
            found.sort_unstable();
            assert_eq!(found, expected);
            let one = tree.find(&asked).map(|node| overlaps(node.range()));
            assert_eq!(one, (!expected.is_empty()).then_some(true));

            let ends = nodes.iter().map(|node| node.range().end).filter(|&end| end <= asked.start);
            let starts = nodes.iter().map(|node| node.range().start).filter(|&it| it >= asked.end);
            let gap = ends.max().unwrap_or(0)..starts.min().unwrap_or(usize::MAX);
            assert_eq!(tree.gap_around(&asked), expected.is_empty().then_some(gap));
        }
    }
}
