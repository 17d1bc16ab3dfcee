//! The key and the IV of a packet, in each key mode.

use crate::host::settings::{Encryption, KeyMode};
use crate::wire::ip::Envelope;
use crate::wire::uet::tss::Header;
use aes::Aes256;
use arrayvec::ArrayVec;
use cmac::{Cmac, KeyInit, Mac};
use ring::aead::{AES_256_GCM, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use rustc_hash::FxHashMap;
use std::net::IpAddr;
use std::sync::Arc;

const KEY_LEN: usize = 32;
/// Beyond this many derived keys, all are forgotten.
const MAX_KEYS: usize = 256;

/// What a key is derived from; nothing in direct mode.
pub type Context = ArrayVec<u8, 26>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Outgoing,
    Incoming,
}

pub struct PacketKey {
    pub cipher: LessSafeKey,
    iv_mask: [u8; NONCE_LEN],
}

impl PacketKey {
    pub fn iv(&self, header: &Header, src: IpAddr) -> Nonce {
        let identity = header.ssi.unwrap_or(match src {
            IpAddr::V4(address) => address.to_bits(),
            IpAddr::V6(_) => header.sdi,
        });
        let iv = (u128::from(identity) << 64 | u128::from(header.stamp())).to_be_bytes();
        Nonce::assume_unique_for_key(std::array::from_fn(|at| iv[4 + at] ^ self.iv_mask[at]))
    }
}

/// Those of one secure domain.
pub struct Keys {
    settings: Encryption,
    derived: FxHashMap<Context, Arc<PacketKey>>,
}

impl Keys {
    pub fn new(settings: &Encryption) -> Self {
        Self { settings: settings.clone(), derived: FxHashMap::default() }
    }

    pub fn get(&mut self, header: &Header, envelope: &Envelope, way: Direction) -> &Arc<PacketKey> {
        if self.derived.len() == MAX_KEYS {
            self.derived.clear();
        }
        let (context, Encryption { key, mode, .. }) =
            (self.context(header, envelope, way), &self.settings);
        self.derived.entry(context).or_insert_with_key(|context| {
            let (key, iv_mask) = match mode {
                KeyMode::Direct => (*key.bytes(), [0; NONCE_LEN]),
                KeyMode::Cluster => derive(key.bytes(), b"U1", context),
                KeyMode::Server | KeyMode::Client => derive(key.bytes(), b"U2", context),
            };
            let key = UnboundKey::new(&AES_256_GCM, &key).expect("it has 256 bits");
            Arc::new(PacketKey { cipher: LessSafeKey::new(key), iv_mask })
        })
    }

    pub fn context(&self, header: &Header, envelope: &Envelope, way: Direction) -> Context {
        let Encryption { mode, rekey_mask, .. } = self.settings;
        let (rekey, address) = match (mode, way) {
            (KeyMode::Direct, _) => return Context::new(),
            (KeyMode::Cluster, _) => {
                let rekey =
                    (header.counter & rekey_mask).unbounded_shr(rekey_mask.trailing_zeros());
                (rekey as u32, envelope.src)
            }
            (KeyMode::Server, Direction::Incoming) | (KeyMode::Client, Direction::Outgoing) => {
                (0, envelope.src)
            }
            (KeyMode::Server | KeyMode::Client, _) => (0, envelope.dst),
        };
        let mut context = Context::new();
        let mut append = |bytes: &[u8]| context.try_extend_from_slice(bytes).expect("IPv6 fits");
        append(if address.is_ipv6() { &[0; 4] } else { &[] });
        append(&header.epoch.to_be_bytes());
        append(&rekey.to_be_bytes());
        match address {
            IpAddr::V4(address) => append(&header.ssi.unwrap_or(address.to_bits()).to_be_bytes()),
            IpAddr::V6(address) => append(&address.octets()),
        }
        context
    }
}

/// NIST SP 800-108 in counter mode. Gives the key and the mask of its IVs.
pub fn derive(
    domain_key: &[u8; KEY_LEN],
    label: &[u8; 2],
    context: &[u8],
) -> ([u8; KEY_LEN], [u8; NONCE_LEN]) {
    const BITS: u16 = 8 * (KEY_LEN + NONCE_LEN) as u16;
    let keyed = Cmac::<Aes256>::new(domain_key.into());
    let blocks = [1, 2, 3].map(|number| -> [u8; 16] {
        let input = [&[number][..], label, &[0], context, &BITS.to_be_bytes()];
        input.iter().fold(keyed.clone(), Mac::chain_update).finalize().into_bytes().into()
    });
    let bytes = blocks.as_flattened();
    (std::array::from_fn(|at| bytes[at]), std::array::from_fn(|at| bytes[KEY_LEN + at]))
}
