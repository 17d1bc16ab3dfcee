//! The counters as JSON that can be added to in place.
//!
//! Spaces give each number an aligned field of 16 bytes, which one atomic operation replaces. So the
//! text is whole and true whenever the process stops.

use crate::host::counters::{self, ALL, Counter, TOTALS};
use arrayvec::ArrayString;
use portable_atomic::AtomicU128;
use std::fmt::Write;
use std::sync::atomic::Ordering::Relaxed;

const FIELD: usize = size_of::<u128>();
/// A member's name takes two fields, and its number one.
const MEMBER: usize = 3 * FIELD;
const LEN: usize = (TOTALS.len() + ALL.len()) * MEMBER + FIELD;
/// A counter stays there.
const LARGEST: u64 = 10u64.pow(FIELD as u32) - 1;

/// The last field. Only the text of a process that has exited ends in `}\n`.
pub const RUNNING: &str = "}              \n";
pub const EXITED: &str = "              }\n";

/// With the values of this moment.
pub fn render(ending: &str) -> ArrayString<LEN> {
    let mut text = ArrayString::new();
    for (index, (name, value)) in counters::snapshot().enumerate() {
        let (lead, value) = (if index == 0 { '{' } else { ',' }, value.min(LARGEST));
        let width = MEMBER - FIELD - name.len() - r#""": "#.len();
        let _ = write!(text, r#"{lead:width$}"{name}": {value:<FIELD$}"#);
    }
    text.push_str(ending);
    text
}

#[inline(never)]
pub fn add(fields: &[AtomicU128], counter: Counter, count: u64) {
    if count == 0 {
        return;
    }
    let total = TOTALS.iter().position(|(.., parts)| parts.contains(&counter));
    let digits = digits_of(count);
    for member in [TOTALS.len() + counter as usize].into_iter().chain(total) {
        if let Some(field) = fields.get((member + 1) * MEMBER / FIELD - 1) {
            let add = |text| Some(sum(u128::from_be(text), digits).to_be());
            let _ = field.fetch_update(Relaxed, Relaxed, add);
        }
    }
}

pub fn mark_exited(fields: &[AtomicU128]) {
    if let (Some(last), Some(&ending)) = (fields.last(), EXITED.as_bytes().first_chunk()) {
        last.store(u128::from_ne_bytes(ending), Relaxed);
    }
}

const fn each_byte(byte: u8) -> u128 {
    u128::from_be_bytes([byte; FIELD])
}

/// A decimal digit in each byte.
fn digits_of(number: u64) -> u128 {
    let (mut rest, mut digits, mut shift) = (number.min(LARGEST), 0, 0);
    while rest > 0 {
        digits |= u128::from(rest % 10) << shift;
        (rest, shift) = (rest / 10, shift + 8);
    }
    digits
}

/// Adds `digits`, which are not all zero, to a field whose first character is the highest byte.
fn sum(field: u128, digits: u128) -> u128 {
    // A digit has this bit, and a space has not.
    let padding = (field & each_byte(0x10)).trailing_zeros() / 8 * 8;
    let old = (field & each_byte(0x0f)).unbounded_shr(padding);
    // With 246 more, a byte carries at 10. Those that have not carried give it back.
    let (biased, has_overflowed) = old.wrapping_add(digits).overflowing_add(each_byte(246));
    if has_overflowed {
        return each_byte(b'9');
    }
    let new = (biased & each_byte(0x0f)) - ((biased & each_byte(0x60)) >> 4);
    (new | each_byte(b'0')).unbounded_shl(new.leading_zeros() / 8 * 8) | each_byte(b' ')
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn field(number: u64) -> u128 {
        u128::from_be_bytes(*format!("{number:<FIELD$}").as_bytes().first_chunk().unwrap())
    }

    proptest! {
        #[test]
        fn a_field_adds_like_a_number(one: u64, other: u64, shifts in (0..64u32, 0..64u32), nines in 0..17u32) {
            let count = (other >> shifts.1).max(1);
            for old in [(one >> shifts.0).min(LARGEST), 10u64.pow(nines) - 1] {
                let expected = old.saturating_add(count).min(LARGEST);
                prop_assert_eq!(sum(field(old), digits_of(count)), field(expected));
            }
        }
    }

    #[test]
    fn each_counter_has_its_own_field_and_feeds_its_total() {
        let text = render(RUNNING);
        let fields = text.as_bytes().as_chunks().0.iter();
        let fields: Vec<_> = fields.map(|&it| AtomicU128::new(u128::from_ne_bytes(it))).collect();
        ALL.iter().for_each(|&(counter, ..)| add(&fields, counter, 1000 + counter as u64));
        mark_exited(&fields);

        let bytes: Vec<_> = fields.iter().flat_map(|it| it.load(Relaxed).to_ne_bytes()).collect();
        let [before, after] = [text.as_bytes(), &bytes]
            .map(|text| serde_json::from_slice::<serde_json::Value>(text).unwrap());
        let growth = |name: &str| after[name].as_u64().unwrap() - before[name].as_u64().unwrap();
        ALL.iter().for_each(|&(counter, name, _)| assert_eq!(growth(name), 1000 + counter as u64));
        for (name, _, parts) in TOTALS {
            assert_eq!(growth(name), parts.iter().map(|&part| 1000 + part as u64).sum::<u64>());
        }
    }
}
