//! Decrypting packets, and counting and explaining those that are dropped.

use super::keys::{Context, Direction, Keys, LastKey};
use crate::host::counters::{Counter, Counters};
use crate::host::log::warning;
use crate::host::settings::Encryption;
use crate::transport::Packet;
use crate::wire::MAX_PACKET;
use crate::wire::uet::tss::{self, Header};
use aws_lc_rs::aead::Aad;
use std::net::IpAddr;

/// How far a packet's epoch may be behind the domain's, which no key manager ever moves from 0.
const EPOCH_WINDOW: i16 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    Cleartext,
    NoKey,
    /// Of another secure domain, or with its second key.
    OtherDomain,
    WrongTag,
    OldEpoch,
    Replay,
}

pub struct Opener {
    settings: Encryption,
    keys: Keys,
    last_key: LastKey,
    /// A ring can change under us, and a relay needs the packet as it came.
    copy: Box<[u8; MAX_PACKET]>,
}

impl Opener {
    pub fn new(settings: &Encryption) -> Self {
        let (settings, (keys, last_key)) = (settings.clone(), Default::default());
        Self { settings, keys, last_key, copy: Box::new([0; MAX_PACKET]) }
    }

    /// Gives the packet in clear, without its TSS header and tag.
    pub fn open(&mut self, packet: &Packet<'_>) -> Result<(Header, Packet<'_>), Rejection> {
        let (envelope, len) = (packet.envelope, packet.bytes.len());
        let copy = self.copy.get_mut(..len).ok_or(Rejection::WrongTag)?;
        packet.bytes.read_start(copy);
        let header = Header::parse(copy).map_err(|_| Rejection::WrongTag)?;
        if header.sdi != tss::SDI || header.uses_second_key {
            return Err(Rejection::OtherDomain);
        }
        let context = Context::of(&self.settings, &header, &envelope, Direction::Incoming);
        let key = self.last_key.get(context, || self.keys.get(&self.settings, context));
        let (clear, rest) = copy.split_at_mut(header.size());
        let covered = Aad::from(tss::associated_data(&envelope, clear, len));
        let text = key.cipher.open_in_place(key.iv(&header, envelope.src), covered, rest);
        let text = text.map_err(|_| Rejection::WrongTag)?;
        if (header.epoch as i16) < -EPOCH_WINDOW {
            return Err(Rejection::OldEpoch);
        }
        Ok((header, Packet { was_relayed: packet.was_relayed, ..Packet::new(envelope, text) }))
    }
}

/// The kinds that have been explained.
#[derive(Default)]
pub struct Rejections(u8);

impl Rejections {
    #[cold]
    pub fn report(&mut self, rejection: Rejection, from: IpAddr, counters: &Counters) {
        use {Counter::*, Rejection::*};
        let (counter, reason) = match rejection {
            Cleartext => (TssCleartextDrops, "it is not encrypted; give its sender our --uet-key"),
            NoKey => (TssAuthFailures, "it is encrypted, and this process has no --uet-key"),
            OtherDomain => (TssAuthFailures, "it is not for the first key of secure domain 1"),
            WrongTag => (
                TssAuthFailures,
                "it fails authentication; its sender has another key or key mode, or it was changed",
            ),
            OldEpoch => (TssReplays, "its epoch is too old"),
            Replay => (TssReplays, "it is a replay, or too late to tell"),
        };
        counters.increment(counter);
        let bit = 1 << rejection as u8;
        if self.0 & bit == 0 {
            self.0 |= bit;
            warning!("dropped a UET packet from {from}: {reason}. More such are only counted.");
        }
    }
}
