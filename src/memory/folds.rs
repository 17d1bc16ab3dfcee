//! What the copies into a buffer have already done towards its CRCs.
//!
//! A copy waits for memory and a CRC for the multiplier, so one loop that does both takes little longer
//! than either. A packet's CRC starts with headers that are known only when it leaves, so the copy keeps
//! a remainder, to which [`Folds::append`] joins them.

use super::clmul::{BLOCK, Factors, Folder};
use crate::wire::MAX_PAYLOAD;
use crate::wire::crc::Crc;
use std::cell::RefCell;
use std::collections::VecDeque;

/// The folded spans of one buffer. Its owner changes their bytes only through a new
/// [`Dest::folding`](super::Dest::folding).
#[derive(Debug)]
pub struct Folds {
    folder: Option<Folder>,
    /// For the copies to come.
    crc: Crc,
    /// By address. It never grows, since a copy must not allocate.
    spans: RefCell<VecDeque<Span>>,
}

#[derive(Debug)]
struct Span {
    start: usize,
    len: usize,
    crc: Crc,
    remainder: u128,
}

impl Span {
    fn end(&self) -> usize {
        self.start + self.len
    }
}

impl Folds {
    /// Copies beyond the first `count` may only copy.
    pub fn with_capacity(count: usize) -> Self {
        let spans = VecDeque::with_capacity(count).into();
        Self { folder: Folder::available().next(), crc: Crc::Ieee, spans }
    }

    /// Forgets the spans that reach beyond `address`, where new bytes are about to go.
    #[inline]
    pub(super) fn restart(&mut self, address: usize, crc: Crc) {
        let spans = self.spans.get_mut();
        while spans.back().is_some_and(|last| last.end() > address) {
            spans.pop_back();
        }
        self.crc = crc;
    }

    /// Copies as many of `len` bytes as it can fold, and returns how many.
    ///
    /// # Safety
    /// `len` bytes can be read at `from` and written at `to`.
    #[inline]
    pub(super) unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize) -> usize {
        let (start, len, crc) = (to.addr(), len.min(MAX_PAYLOAD) / BLOCK * BLOCK, self.crc);
        let mut spans = self.spans.borrow_mut();
        let fits =
            spans.len() < spans.capacity() && spans.back().is_none_or(|last| last.end() <= start);
        let Some(folder) = self.folder.filter(|_| fits && len > 0) else { return 0 };
        // SAFETY: no more than the caller vouches for.
        let remainder = unsafe { folder.copy(Factors::of(crc), from, to, len) };
        spans.push_back(Span { start, len, crc, remainder });
        len
    }

    /// Like [`Crc::append`], but skips the work that is done. It uses up the spans as far as `bytes` go.
    #[inline]
    pub fn append(&mut self, crc: Crc, mut value: u32, mut bytes: &[u8]) -> u32 {
        let (spans, end) = (self.spans.get_mut(), bytes.as_ptr_range().end.addr());
        while spans.front().is_some_and(|first| first.end() <= end)
            && let Some(span) = spans.pop_front()
        {
            let offset = span.start.checked_sub(bytes.as_ptr().addr());
            let Some(offset) = offset.filter(|_| span.crc == crc) else { continue };
            let folder = self.folder.expect("it has folded this span");
            let (before, rest) = bytes.split_at(offset);
            if !before.is_empty() {
                value = crc.append(value, before);
            }
            value = folder.append(crc, value, span.remainder, span.len);
            bytes = &rest[span.len..];
        }
        if bytes.is_empty() { value } else { crc.append(value, bytes) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Dest;

    /// Each round overwrites the buffer from some place on, in pieces and in any order.
    #[test]
    fn any_part_of_a_buffer_has_the_crc_of_its_bytes() {
        const LEN: usize = 40_000;
        let mut random = fastrand::Rng::with_seed(1);
        let source: Vec<u8> = (0..2 * LEN).map(|_| random.u8(..)).collect();
        let (mut folds, mut buffer, mut expected) =
            (Folds::with_capacity(64), vec![0; LEN], vec![0; LEN]);
        for round in 0..300 {
            let mut either = || if random.bool() { Crc::Ieee } else { Crc::Castagnoli };
            let crcs = [either(), either()];
            let (start, longest) = (random.usize(..LEN), [600, 5000, LEN][round % 3]);
            let mut dest = Dest::folding(&mut buffer[start..], &mut folds, crcs[0]);
            let mut copies = Vec::new();
            while !dest.is_empty() {
                let (at, len) = (LEN - dest.len(), random.usize(..longest).min(dest.len()));
                let data = &source[random.usize(..LEN)..][..len];
                expected[at..at + len].copy_from_slice(data);
                copies.push((dest.take(len), data));
            }
            if round % 5 == 0 {
                random.shuffle(&mut copies);
            }
            copies.into_iter().for_each(|(dest, data)| dest.copy_from(data.into()));
            assert!(buffer == expected, "round {round}");
            for crc in crcs {
                let (from, value) = (random.usize(..LEN), random.u32(..));
                let bytes = &buffer[from..random.usize(from..=LEN)];
                assert_eq!(
                    folds.append(crc, value, bytes),
                    crc.append(value, bytes),
                    "round {round}"
                );
            }
        }
    }

    #[test]
    fn folded_bytes_are_not_read_again() {
        let (mut folds, mut buffer, data) = (Folds::with_capacity(64), [0; 1000], [7; 1000]);
        Dest::folding(&mut buffer, &mut folds, Crc::Ieee).copy_from(data[..].into());
        buffer[..3 * BLOCK].fill(0);
        let read = if folds.folder.is_some() { &data } else { &buffer };
        assert_eq!(folds.append(Crc::Ieee, 0, &buffer), Crc::Ieee.append(0, read));
    }
}
