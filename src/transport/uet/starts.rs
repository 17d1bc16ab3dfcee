//! The start PSNs of encrypted PDCs, which keep a recorded one from being played again.

use super::directory::Opening;
use crate::wire::uet::Psn;
use std::collections::VecDeque;

/// How many choices are remembered: fewer than ended PDCs, so that none opens twice. An initiator that
/// comes back later is given another.
const REMEMBERED: usize = 1024;

#[derive(Default)]
pub struct Starts {
    /// What initiators have proposed, with what we have chosen in its place.
    chosen: VecDeque<(Opening, Opening)>,
    /// Of our next PDC.
    next: Option<Psn>,
}

impl Starts {
    /// A target opens a PDC only at a PSN of its own choice, which no recording can have. That is the
    /// method with one round trip. Fails with the PSN.
    pub fn check(&mut self, opening: Opening, random: u32) -> Result<(), Psn> {
        if self.chosen.iter().any(|(_, chosen)| *chosen == opening) {
            return Ok(());
        }
        if let Some((_, chosen)) = self.chosen.iter().rfind(|(proposed, _)| *proposed == opening) {
            return Err(chosen.start);
        }
        if self.chosen.len() == REMEMBERED {
            self.chosen.pop_front();
        }
        self.chosen.push_back((opening, Opening { start: Psn(random), ..opening }));
        Err(Psn(random))
    }

    /// A target that uses the method without a round trip takes only PSNs that rise, from 0 on.
    pub fn propose(&mut self, random: u32) -> Psn {
        let start = self.next.unwrap_or(Psn(random >> 2));
        self.next = Some(start + 1);
        start
    }

    /// Such a target has said which it expects next.
    pub fn raise(&mut self, expected: Psn) {
        self.next = self.next.map(|next| next.later(expected));
    }
}
