//! The choice of entropy values, by which the network spreads a PDC's packets over its paths.

use crate::wire::uet::pds::Mode;

const FIRST: u16 = 0xc000;
/// Few, because the `udp` link needs a socket for each.
const COUNT: u16 = 16;
/// A value serves for at least one segmented burst, whose packets must share their headers.
const BURST_BYTES: u32 = 60 * 1024;

/// Cycles through the values, and passes once over each whose path reported congestion.
pub struct Entropy {
    sprays: bool,
    current: u16,
    sent_bytes: u32,
    /// One bit for each value.
    congested: u16,
}

impl Entropy {
    pub fn new(mode: Mode, random: u16) -> Self {
        Self { sprays: mode == Mode::Rud, current: random % COUNT, sent_bytes: 0, congested: 0 }
    }

    pub fn value(&self) -> u16 {
        FIRST + self.current
    }

    pub fn sent(&mut self, bytes: u32) {
        self.sent_bytes = self.sent_bytes.saturating_add(bytes);
    }

    /// A burst begins: moves on if the current value has had its share.
    pub fn start_burst(&mut self) {
        if self.sent_bytes >= BURST_BYTES {
            self.change();
        }
    }

    pub fn change(&mut self) {
        if !self.sprays {
            return;
        }
        // When most paths are congested, avoiding them would only crowd the rest.
        if self.congested.count_ones() > u32::from(COUNT) / 2 {
            self.congested = 0;
        }
        self.sent_bytes = 0;
        loop {
            self.current = (self.current + 1) % COUNT;
            let bit = 1 << self.current;
            if self.congested & bit == 0 {
                return;
            }
            self.congested &= !bit;
        }
    }

    pub fn avoid(&mut self, value: u16) {
        if (FIRST..FIRST + COUNT).contains(&value) {
            self.congested |= 1 << (value - FIRST);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bursts(entropy: &mut Entropy, count: usize, bytes: u32) -> Vec<u16> {
        let burst = |_| {
            entropy.start_burst();
            entropy.sent(bytes);
            entropy.value()
        };
        (0..count).map(burst).collect()
    }

    #[test]
    fn rud_moves_on_after_a_full_burst_and_rod_never() {
        let mut rud = Entropy::new(Mode::Rud, 15);
        assert_eq!(bursts(&mut rud, 4, BURST_BYTES / 2), [0xc00f, 0xc00f, 0xc000, 0xc000]);
        assert_eq!(bursts(&mut Entropy::new(Mode::Rod, 3), 3, BURST_BYTES), [0xc003; 3]);
    }

    #[test]
    fn a_congested_path_is_passed_over_once() {
        let mut entropy = Entropy::new(Mode::Rud, 0);
        entropy.avoid(0xc001);
        let values = bursts(&mut entropy, 17, BURST_BYTES);
        assert_eq!(values[..2], [0xc000, 0xc002]);
        assert_eq!(values[15..], [0xc000, 0xc001]);
    }
}
