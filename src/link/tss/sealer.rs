//! Encrypting packets, each with an IV of its own.
//!
//! Processes share a key and nothing else: neither an address nor a clock tells a restarted one, or one in
//! another container, from the rest. So each starts at a random point among 2⁷⁹ and counts up from there.

use super::keys::{Direction, Keys};
use crate::host;
use crate::host::settings::Encryption;
use crate::host::sync::Mutex;
use crate::wire::ip::Envelope;
use crate::wire::uet::Owner;
use crate::wire::uet::tss::{self, HEADER_LEN, Header, TAG_LEN};
use ring::aead::Aad;
use rustix::rand::{GetRandomFlags, getrandom};
use std::{io, process};

/// What a packet gains.
pub const OVERHEAD: usize = HEADER_LEN + TAG_LEN;

/// What lies between the room for a packet's header and that for its tag.
pub fn text_of(packet: &mut [u8]) -> &mut [u8] {
    let end = packet.len() - TAG_LEN;
    &mut packet[HEADER_LEN..end]
}

pub struct Sealer(Mutex<State>);

struct State {
    keys: Keys,
    /// The next packet's count in the low 32 bits, its SSI in the 32 above, and then its epoch.
    position: u128,
    /// For the bits of the counter that are left over.
    random: u16,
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
        let (keys, random) = (Keys::new(settings), (position >> 112) as u16);
        Self(Mutex::new(State { keys, position, random, process: process::id() }))
    }

    /// Encrypts the [`text_of`] a packet, and fills in the rest.
    pub fn seal(&self, envelope: &Envelope, packet: &mut [u8]) {
        let (len, owner) = (packet.len(), Owner::of(text_of(packet)));
        let mut state = self.0.lock();
        let header = state.next_header(owner);
        let key = state.keys.get(&header, envelope, Direction::Outgoing).clone();
        drop(state);

        let (clear, rest) = packet.split_at_mut(HEADER_LEN);
        let (text, tag) = rest.split_at_mut(rest.len() - TAG_LEN);
        clear.copy_from_slice(&header.emit());
        let covered = Aad::from(tss::associated_data(envelope, clear, len));
        let sealed =
            key.cipher.seal_in_place_separate_tag(key.iv(&header, envelope.src), covered, text);
        tag.copy_from_slice(sealed.expect("no packet is too long for GCM").as_ref());
    }
}

impl State {
    fn next_header(&mut self, owner: Option<Owner>) -> Header {
        // A child of `_Fork` or `clone` has passed no handler, and goes on with its parent's device.
        let process = process::id();
        if std::mem::replace(&mut self.process, process) != process {
            self.position ^= u128::from(host::random()) << 64 | u128::from(host::random());
        }
        let position = self.position;
        self.position = position.wrapping_add(1);
        Header {
            sdi: tss::SDI,
            uses_second_key: false,
            ssi: Some((position >> 32) as u32),
            // The domain's is 0, and a receiver takes any that is ahead of that.
            epoch: (position >> 64) as u16 & 0x7fff,
            counter: u64::from(tss::owner_bits(owner, self.random)) << 32
                | u64::from(position as u32),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::settings::{Key, KeyMode};

    #[test]
    fn a_copy_in_another_process_goes_its_own_way() {
        let settings = Encryption { key: Key::new([7; 32]), mode: KeyMode::Direct, rekey_mask: 0 };
        let [parent, child] = [0, 1].map(|offset| {
            let sealer = Sealer::starting_at(&settings, 0);
            let mut state = sealer.0.lock();
            state.process += offset;
            state.next_header(None)
        });
        assert_eq!((parent.ssi, parent.epoch), (Some(0), 0));
        assert_ne!((child.ssi, child.epoch), (Some(0), 0));
    }
}
