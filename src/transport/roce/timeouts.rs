//! The times that an RC QP's attributes and an RNR NAK encode.

use crate::transport::retry::Limit;
use crate::verbs::QpAttr;
use std::time::Duration;

/// NICs raise shorter time-outs too; this one is 16.8 ms.
const SHORTEST_TIMEOUT_CODE: u8 = 12;

/// `retry_cnt + 1` time-outs (IBTA 9.7.6.1.3).
#[inline]
pub fn limit(attr: &QpAttr) -> Limit {
    match attr.timeout {
        0 => Limit::NONE,
        code => {
            Limit::of_tries(u64::from(attr.retry_cnt) + 1, 4096 << code.max(SHORTEST_TIMEOUT_CODE))
        }
    }
}

/// IBTA table 45: from 10 µs in steps of alternately a half and a third, with 0 the longest.
pub fn rnr_wait(code: u8) -> Duration {
    Duration::from_micros(match code {
        0 => 655_360,
        1 => 10,
        _ => (20 + 10 * u64::from(code % 2)) << (code / 2 - 1),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_waits_are_those_of_the_specification() {
        let waits = [0, 1, 2, 3, 5, 12, 26, 31].map(|code| super::rnr_wait(code).as_micros());
        assert_eq!(waits, [655_360, 10, 20, 30, 60, 640, 81_920, 491_520]);
    }
}
