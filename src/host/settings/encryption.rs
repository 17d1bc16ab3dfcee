//! The key that RU traffic is encrypted with, and the file that it comes from.

use super::Settings;
use crate::host::file;
use std::fmt;
use std::path::Path;

const KEY_LEN: usize = 32;
const MAX_FILE_LEN: usize = 4096;

/// How packets' keys come from the domain's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KeyMode {
    Direct,
    #[default]
    Cluster,
    /// The two ends of server mode.
    Server,
    Client,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Encryption {
    pub key: Key,
    pub mode: KeyMode,
    /// In cluster mode, the bits of the counter that choose the key.
    pub rekey_mask: u64,
}

impl Encryption {
    /// A new key every 256 packets, which never returns.
    pub const DEFAULT_REKEY_MASK: u64 = 0xffff_ff00;

    /// Reads the key's file. Fails with the cause.
    pub(super) fn of(settings: &Settings) -> Result<Option<Self>, String> {
        let (mode, mask) = (settings.uet_key_mode, settings.uet_rekey_mask);
        match &settings.uet_key_file {
            Some(path) => Ok(Some(Self {
                key: Key::load(path)?,
                mode: mode.unwrap_or_default(),
                rekey_mask: mask.unwrap_or(Self::DEFAULT_REKEY_MASK),
            })),
            None if (mode, mask) == (None, None) => Ok(None),
            None => Err("it is missing, and a key mode or mask alone encrypts nothing".into()),
        }
    }
}

#[derive(Clone, PartialEq)]
pub struct Key([u8; KEY_LEN]);

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

impl Key {
    pub fn new(bytes: [u8; KEY_LEN]) -> Self {
        Self(bytes)
    }

    pub fn bytes(&self) -> &[u8; KEY_LEN] {
        &self.0
    }

    /// Fails with the cause, which never has any of the key.
    fn load(path: &Path) -> Result<Self, String> {
        let (bytes, mode) = file::read_small_with_mode(path, MAX_FILE_LEN).map_err(|cause| {
            let name = path.file_name().unwrap_or_default().as_encoded_bytes();
            match name.iter().filter(|byte| byte.is_ascii_hexdigit()).count() {
                KEY_LEN.. => format!("it takes a file's name and not the key itself: {cause}"),
                _ => format!("cannot read {path:?}: {cause}"),
            }
        })?;
        if mode & 0o066 != 0 {
            let mode = mode & 0o777;
            return Err(format!(
                "others can read or write {path:?} (mode {mode:o}); run chmod 600"
            ));
        }
        Self::parse(&bytes).map_err(|cause| {
            format!("{path:?} {cause}; it needs 64 hex digits, as from `openssl rand -hex 32`")
        })
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or("is not ASCII or UTF-8 text")?.trim_start_matches('\u{feff}').trim();
        if let Some(at) = text.chars().position(|char| !char.is_ascii_hexdigit()) {
            return Err(format!("has something other than a hex digit as character {}", at + 1));
        }
        hex::FromHex::from_hex(text).map(Self).map_err(|_| format!("has {} digits", text.len()))
    }
}

pub(super) fn rekey_mask(text: &str) -> Result<u64, String> {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    let mask = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok());
    mask.filter(|mask| mask >> 48 == 0).ok_or_else(|| "up to 48 bits in hex, as in 0xff00".into())
}
