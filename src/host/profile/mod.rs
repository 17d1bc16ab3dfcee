//! The NIC that `--like` imitates: what a profile holds, and finding one by its name or path.

mod keys;
mod parser;
mod pci;

pub use pci::{Pci, PciPath};

use super::file;
use super::settings::Limits;
use crate::wire::infiniband::Addressing;
use crate::wire::ip::Protocol;
use std::io::ErrorKind;
use std::path::PathBuf;

/// Far more than any profile needs.
const MAX_FILE_LEN: usize = 64 << 10;

macro_rules! builtin {
    ($($name:literal)+) => {
        &[$(Builtin { name: $name, text: include_str!(concat!("builtin/", $name, ".toml")) },)+]
    };
}

pub const BUILTIN: &[Builtin] =
    builtin!["connectx-6" "connectx-6-container" "e810" "soft-roce" "infiniband"];

pub struct Builtin {
    pub name: &'static str,
    pub text: &'static str,
}

impl Builtin {
    /// Letter case and hyphens do not matter.
    pub fn find(name: &str) -> Option<&'static Self> {
        let plain = |name: &str| name.to_lowercase().replace(['-', '_', ' '], "");
        BUILTIN.iter().find(|builtin| plain(builtin.name) == plain(name))
    }

    pub fn names() -> String {
        BUILTIN.iter().map(|builtin| builtin.name).collect::<Vec<_>>().join(", ")
    }

    pub fn profile(&self) -> Profile {
        let profile = parser::parse(self.text).expect("a built-in profile is valid");
        Profile { source: Some(self.name.into()), ..profile }
    }
}

/// The default is Ferrule's own device.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    /// A built-in profile's name, or a file's absolute path.
    pub source: Option<String>,
    pub description: String,
    /// Of the first devices, and never empty.
    names: Vec<String>,
    pub vendor_id: u32,
    pub vendor_part_id: u32,
    pub hw_ver: u32,
    pub fw_ver: String,
    pub board_id: Option<String>,
    pub hca_type: Option<String>,
    pub is_infiniband: bool,
    pub rate: Rate,
    /// None is above [`Limits::HIGHEST`].
    pub limits: Limits,
    /// `None` for Ferrule's own layout.
    pub gids: Option<GidTable>,
    pub pci: Pci,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            source: None,
            description: String::new(),
            names: vec!["ferrule0".into()],
            // Ferrule has no OUI. Soft-RoCE, which has none either, reports the same.
            vendor_id: 0xff_ffff,
            vendor_part_id: 0,
            hw_ver: 0,
            fw_ver: env!("CARGO_PKG_VERSION").into(),
            board_id: None,
            hca_type: None,
            is_infiniband: false,
            rate: Rate::EDR,
            limits: Limits::HIGHEST,
            gids: None,
            pci: Pci::default(),
        }
    }
}

impl Profile {
    /// Reads the value of `--like`. Fails with a line for the user.
    pub fn load(name_or_path: &str) -> Result<Self, String> {
        if let Some(builtin) = Builtin::find(name_or_path) {
            return Ok(builtin.profile());
        }
        let shown = name_or_path.escape_debug();
        let read = |path: PathBuf| Ok((file::read_small(&path, MAX_FILE_LEN)?, path));
        let (bytes, path) = std::path::absolute(name_or_path).and_then(read).map_err(|cause| {
            if cause.kind() != ErrorKind::NotFound {
                return format!("cannot read {shown}: {cause}");
            }
            let names = Builtin::names();
            format!("there is no profile '{shown}'; accepted: {names}, or the path of a TOML file")
        })?;
        if bytes.contains(&0) {
            return Err(format!("{shown} is not UTF-8 text, as TOML must be; save it as UTF-8"));
        }
        let profile = parser::parse(&String::from_utf8_lossy(&bytes));
        let profile = profile.map_err(|fault| format!("{shown}, {fault}"))?;
        Ok(Self { source: Some(path.to_string_lossy().into()), ..profile })
    }

    /// The devices that the profile does not name count on from its last.
    pub fn device_name(&self, number: usize) -> String {
        let last = self.names.last().expect("it is never empty");
        let stem = last.trim_end_matches(|c: char| c.is_ascii_digit());
        let first = last[stem.len()..].parse::<u32>().map_or(0, u64::from);
        let more = (first + 1..).map(|number| format!("{stem}{number}"));
        let more = more.filter(|name| !self.names.contains(name));
        self.names.iter().cloned().chain(more).nth(number).expect("it is endless")
    }

    pub fn gid_table_len(&self) -> usize {
        self.gids.as_ref().map_or(GidTable::DEFAULT_LEN, |table| table.len)
    }

    pub fn link_layer(&self) -> &'static str {
        if self.is_infiniband { "InfiniBand" } else { "Ethernet" }
    }
}

/// A GID table as Linux fills it: each address has an entry of each type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GidTable {
    pub len: usize,
    /// The entries before it are empty, as those of other network namespaces are.
    pub first_index: usize,
    /// Whether the port's own GID, which is link-local, comes first.
    pub has_link_local: bool,
    pub types: Vec<(Protocol, Addressing)>,
}

impl GidTable {
    pub const DEFAULT_LEN: usize = 64;

    /// How many entries can be filled. An `sgid_index` has 8 bits, and the last stays empty.
    pub fn room(&self) -> usize {
        (self.len.min(256) - 1).saturating_sub(self.first_index)
    }
}

impl Default for GidTable {
    fn default() -> Self {
        let types = vec![(Protocol::Roce, Addressing::empty())];
        Self { len: Self::DEFAULT_LEN, first_index: 0, has_link_local: true, types }
    }
}

/// The link has no speed of its own, but libraries rank their transports by this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub in_100_mbps: u32,
    /// `active_width`
    pub width: u8,
    /// `active_speed`
    pub speed: u8,
    name: &'static str,
}

impl Rate {
    const EDR: Self = Self { in_100_mbps: 1000, width: 2, speed: 32, name: "4X EDR" };
    const ALL: [Self; 9] = [
        Self { in_100_mbps: 25, width: 1, speed: 1, name: "1X SDR" },
        Self { in_100_mbps: 100, width: 1, speed: 4, name: "1X QDR" },
        Self { in_100_mbps: 250, width: 1, speed: 32, name: "1X EDR" },
        Self { in_100_mbps: 400, width: 2, speed: 4, name: "4X QDR" },
        Self { in_100_mbps: 500, width: 1, speed: 64, name: "1X HDR" },
        Self { in_100_mbps: 560, width: 2, speed: 16, name: "4X FDR" },
        Self::EDR,
        Self { in_100_mbps: 2000, width: 2, speed: 64, name: "4X HDR" },
        Self { in_100_mbps: 4000, width: 2, speed: 128, name: "4X NDR" },
    ];

    fn gbps(&self) -> f64 {
        f64::from(self.in_100_mbps) / 10.0
    }
}

/// As in sysfs.
impl std::fmt::Display for Rate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} Gb/sec ({})", self.gbps(), self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_count_on_from_the_last_name() {
        for (given, expected) in [
            (&["mlx5_0"][..], ["mlx5_0", "mlx5_1", "mlx5_2"]),
            (&["nic"], ["nic", "nic1", "nic2"]),
            (&["mlx5_1", "mlx5_0"], ["mlx5_1", "mlx5_0", "mlx5_2"]),
        ] {
            let names = given.iter().map(|&name| name.into()).collect();
            let profile = Profile { names, ..Profile::default() };
            assert_eq!([0, 1, 2].map(|number| profile.device_name(number)), expected);
        }
    }

    #[test]
    fn a_name_is_read_as_people_type_it() {
        for name in ["ConnectX-6", "connectx6", "CONNECTX_6"] {
            assert_eq!(Profile::load(name).unwrap().source.unwrap(), "connectx-6");
        }
    }
}
