//! Encrypting packets, each with an IV of its own.
//!
//! Processes share a key and nothing else: neither an address nor a clock tells a restarted one, or one in
//! another container, from the rest. So each starts at a random point among 2⁷⁹ and counts up from there.

use super::keys::{Context, Direction, Keys, LastKey};
use crate::host;
use crate::host::settings::Encryption;
use crate::host::sync::Mutex;
use crate::wire::ip::Envelope;
use crate::wire::uet::Owner;
use crate::wire::uet::tss::{self, HEADER_LEN, Header, TAG_LEN};
use aws_lc_rs::aead::Aad;
use rustix::rand::{GetRandomFlags, getrandom};
use std::{io, process};

/// What a packet gains.
pub const OVERHEAD: usize = HEADER_LEN + TAG_LEN;

/// What lies between the room for a packet's header and that for its tag.
pub fn text_of(packet: &mut [u8]) -> &mut [u8] {
    let end = packet.len() - TAG_LEN;
    &mut packet[HEADER_LEN..end]
}

pub struct Sealer {
    settings: Encryption,
    /// For the bits of the counter that are left over.
    random: u16,
    state: Mutex<State>,
}

struct State {
    keys: Keys,
    /// The next packet's count in the low 32 bits, its SSI in the 32 above, and then its epoch.
    position: u128,
    /// Whose position that is.
    process: u32,
}

impl Sealer {
    pub fn new(settings: &Encryption) -> io::Result<Self> {
        let mut random = [0; 16];
        // So short a read is never partial.
        rustix::io::retry_on_intr(|| getrandom(&mut random, GetRandomFlags::empty()))?;
        Ok(Self::starting_at(settings, u128::from_ne_bytes(random)))
    }

    pub(super) fn starting_at(settings: &Encryption, position: u128) -> Self {
        let state = Mutex::new(State { keys: Keys::default(), position, process: process::id() });
        Self { settings: settings.clone(), random: (position >> 112) as u16, state }
    }

    /// Encrypts the [`text_of`] a packet, and fills in the rest.
    pub fn seal(&self, envelope: &Envelope, packet: &mut [u8]) {
        let (owner, end) = (Owner::of(text_of(packet)), packet.len());
        self.seal_all(envelope, owner, packet, (0, &[end]));
    }

    /// The same for packets that lie end to end in `bytes`, from `start` on.
    pub fn seal_all(
        &self,
        envelope: &Envelope,
        owner: Option<Owner>,
        bytes: &mut [u8],
        (mut start, ends): (usize, &[usize]),
    ) {
        let (first, mut last_key) = (self.state.lock().reserve(ends.len()), LastKey::default());
        let owner_bits = u64::from(tss::owner_bits(owner, self.random)) << 32;
        for (&end, step) in ends.iter().zip(0..) {
            let position = first.wrapping_add(step);
            let header = Header {
                sdi: tss::SDI,
                uses_second_key: false,
                ssi: Some((position >> 32) as u32),
                // The domain's is 0, and a receiver takes any that is ahead of that.
                epoch: (position >> 64) as u16 & 0x7fff,
                counter: owner_bits | u64::from(position as u32),
            };
            let context = Context::of(&self.settings, &header, envelope, Direction::Outgoing);
            let key = last_key.get(context, || self.state.lock().keys.get(&self.settings, context));

            let (clear, rest) = bytes[start..end].split_at_mut(HEADER_LEN);
            let (text, tag) = rest.split_at_mut(rest.len() - TAG_LEN);
            clear.copy_from_slice(&header.emit());
            let covered = Aad::from(tss::associated_data(envelope, clear, end - start));
            let sealed =
                key.cipher.seal_in_place_separate_tag(key.iv(&header, envelope.src), covered, text);
            tag.copy_from_slice(sealed.expect("no packet is too long for GCM").as_ref());
            start = end;
        }
    }
}

impl State {
    /// Gives the first of so many positions.
    fn reserve(&mut self, count: usize) -> u128 {
        // A child of `_Fork` or `clone` has passed no handler, and goes on with its parent's device.
        let process = process::id();
        if std::mem::replace(&mut self.process, process) != process {
            self.position ^= u128::from(host::random()) << 64 | u128::from(host::random());
        }
        let next = self.position.wrapping_add(count as u128);
        std::mem::replace(&mut self.position, next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_in_another_process_goes_its_own_way() {
        let mut state = State { keys: Keys::default(), position: 0, process: process::id() };
        assert_eq!([state.reserve(5), state.reserve(1)], [0, 5]);
        state.process += 1;
        assert!(state.reserve(1) >> 32 != 0);
    }
}
