//! The key and the IV of a packet, in each key mode.

use crate::host::settings::{Encryption, KeyMode};
use crate::wire::ip::Envelope;
use crate::wire::uet::tss::Header;
use aws_lc_rs::aead::{AES_256_GCM, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::cmac;
use rustc_hash::FxHashMap;
use std::net::IpAddr;
use std::sync::Arc;

const KEY_LEN: usize = 32;
/// Beyond this many derived keys, all are forgotten.
const MAX_KEYS: usize = 256;

/// What a key is derived from; always the same in direct mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Context {
    epoch: u16,
    rekey: u32,
    /// An SSI takes the place of an IPv4 address.
    identity: IpAddr,
}

impl Context {
    #[inline]
    pub fn of(settings: &Encryption, header: &Header, envelope: &Envelope, way: Direction) -> Self {
        let Encryption { mode, rekey_mask: mask, .. } = *settings;
        let (rekey, address) = match (mode, way) {
            (KeyMode::Direct, _) => return Self { epoch: 0, rekey: 0, identity: [0; 4].into() },
            (KeyMode::Cluster, _) => {
                ((header.counter & mask).unbounded_shr(mask.trailing_zeros()) as u32, envelope.src)
            }
            (KeyMode::Server, Direction::Incoming) | (KeyMode::Client, Direction::Outgoing) => {
                (0, envelope.src)
            }
            (KeyMode::Server | KeyMode::Client, _) => (0, envelope.dst),
        };
        let ssi = header.ssi.filter(|_| address.is_ipv4());
        Self {
            epoch: header.epoch,
            rekey,
            identity: ssi.map_or(address, |it| it.to_be_bytes().into()),
        }
    }

    fn to_bytes(self) -> Vec<u8> {
        let (epoch, rekey) = (self.epoch.to_be_bytes(), self.rekey.to_be_bytes());
        match self.identity {
            IpAddr::V4(identity) => [&epoch[..], &rekey, &identity.octets()].concat(),
            IpAddr::V6(address) => [&[0; 4][..], &epoch, &rekey, &address.octets()].concat(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Outgoing,
    Incoming,
}

pub struct PacketKey {
    context: Context,
    pub cipher: LessSafeKey,
    iv_mask: [u8; NONCE_LEN],
}

impl PacketKey {
    #[inline]
    pub fn iv(&self, header: &Header, src: IpAddr) -> Nonce {
        let identity = header.ssi.unwrap_or(match src {
            IpAddr::V4(address) => address.to_bits(),
            IpAddr::V6(_) => header.sdi,
        });
        let iv = (u128::from(identity) << 64 | u128::from(header.stamp())).to_be_bytes();
        Nonce::assume_unique_for_key(std::array::from_fn(|at| iv[4 + at] ^ self.iv_mask[at]))
    }
}

/// Those that have lately been derived.
#[derive(Default)]
pub struct Keys(FxHashMap<Context, Arc<PacketKey>>);

impl Keys {
    pub fn get(&mut self, settings: &Encryption, context: Context) -> Arc<PacketKey> {
        if self.0.len() == MAX_KEYS {
            self.0.clear();
        }
        let new = || {
            let (key, iv_mask) = match (settings.mode, settings.key.bytes()) {
                (KeyMode::Direct, key) => (*key, [0; NONCE_LEN]),
                (KeyMode::Cluster, key) => derive(key, b"U1", &context.to_bytes()),
                (KeyMode::Server | KeyMode::Client, key) => derive(key, b"U2", &context.to_bytes()),
            };
            let key = UnboundKey::new(&AES_256_GCM, &key).expect("it has 256 bits");
            Arc::new(PacketKey { context, cipher: LessSafeKey::new(key), iv_mask })
        };
        self.0.entry(context).or_insert_with(new).clone()
    }
}

/// The key of a run of packets.
#[derive(Default)]
pub struct LastKey(Option<Arc<PacketKey>>);

impl LastKey {
    #[inline]
    pub fn get(
        &mut self,
        context: Context,
        look_up: impl FnOnce() -> Arc<PacketKey>,
    ) -> &PacketKey {
        self.0.take_if(|key| key.context != context);
        self.0.get_or_insert_with(look_up)
    }
}

/// NIST SP 800-108 in counter mode. Gives the key and the mask of its IVs.
pub fn derive(
    domain_key: &[u8; KEY_LEN],
    label: &[u8; 2],
    context: &[u8],
) -> ([u8; KEY_LEN], [u8; NONCE_LEN]) {
    const BITS: u16 = 8 * (KEY_LEN + NONCE_LEN) as u16;
    let key = cmac::Key::new(cmac::AES_256, domain_key).expect("it has 256 bits");
    let blocks = [1, 2, 3].map(|number| -> [u8; 16] {
        let input = [&[number][..], label, &[0], context, &BITS.to_be_bytes()].concat();
        let tag = cmac::sign(&key, &input).expect("CMAC takes any input");
        tag.as_ref().try_into().expect("it is one block")
    });
    let bytes = blocks.as_flattened();
    (std::array::from_fn(|at| bytes[at]), std::array::from_fn(|at| bytes[KEY_LEN + at]))
}
