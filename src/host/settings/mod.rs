//! The `FERRULE_*` variables. One table defines them, the launcher's options and their help.

mod encryption;
mod faults;
mod limits;
mod pkeys;
mod table;
pub mod values;

pub use encryption::{Encryption, Key, KeyMode};
pub use faults::{FAILABLE_VERBS, FailedCalls, Faults};
pub use limits::{Features, Limits};
pub use pkeys::PkeyTables;
pub use table::ALL;

use super::profile::Profile;
use super::{check, failed_calls, log, proof};
use once_cell::sync::Lazy;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

const PREFIX: &str = "FERRULE_";
/// What launchers tell their programs.
const NOT_SETTINGS: [&str; 5] =
    ["FERRULE_RANK", "FERRULE_SIZE", "FERRULE_HOSTS", "FERRULE_CLUSTER", super::trace::CHOSEN];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Link {
    #[default]
    Auto,
    Raw,
    Udp,
}

/// One entry of `--netdev`, which makes one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Netdev {
    Name(String),
    Address(IpAddr),
}

impl std::fmt::Display for Netdev {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub netdev: Vec<Netdev>,
    pub link: Link,
    pub pkeys: PkeyTables,
    /// Show the Ultra Ethernet GID types to a program that does not use those verbs.
    pub uet_gids: bool,
    pub uet_key_file: Option<PathBuf>,
    pub uet_key_mode: Option<KeyMode>,
    pub uet_rekey_mask: Option<u64>,
    /// What those three come to.
    pub encryption: Option<Encryption>,
    /// Send and receive single packets, never segmented bursts.
    pub no_offload: bool,
    /// Copy long messages through the ring, even where `process_vm_readv` is allowed.
    pub no_single_copy: bool,
    pub socket_buffer: Option<u32>,
    pub log: log::Level,
    pub stats_dir: Option<PathBuf>,
    /// In seconds; `None` is the default.
    pub peer_timeout: Option<u32>,
    pub pcap: Option<PathBuf>,
    pub trace: Option<PathBuf>,
    /// See [`proof`]. Only launchers set it.
    pub proof_folders: Vec<PathBuf>,
    /// Only launchers set it.
    pub check: Option<check::Request>,
    /// Use every freedom that the specification gives a NIC.
    pub adversarial: bool,
    pub faults: Faults,
    pub seed: Option<u64>,
    pub failed_calls: Vec<FailedCalls>,
    /// As it was given.
    pub like: Option<String>,
    pub profile: Arc<Profile>,
    /// The profile's, as far as no setting lowers them.
    pub limits: Limits,
}

/// A setting: the option `--stats-dir` and the variable `FERRULE_STATS_DIR` are one.
pub struct Setting {
    pub option: &'static str,
    pub value_name: &'static str,
    pub help: &'static str,
    /// Gets a trimmed value that is not empty. Fails with the values that it accepts.
    apply: fn(&mut Settings, &str) -> Result<(), String>,
}

impl Setting {
    pub fn variable(&self) -> String {
        format!("{PREFIX}{}", self.option.to_uppercase().replace('-', "_"))
    }
}

/// What a set of variables says.
#[derive(Debug, Default)]
pub struct Parsed {
    pub settings: Settings,
    /// A line for each value that is not accepted. With any, there is no device.
    pub errors: Vec<String>,
    /// A line for each `FERRULE_` name that is not a setting.
    pub warnings: Vec<String>,
}

/// Reads the `FERRULE_` variables among `variables`. An empty one is the same as none, but for the key.
pub fn parse(variables: impl IntoIterator<Item = (String, String)>) -> Parsed {
    let mut parsed = Parsed::default();
    for (name, value) in variables {
        if name == proof::VARIABLE {
            let folders = std::env::split_paths(&value).filter(|folder| folder.is_absolute());
            parsed.settings.proof_folders = folders.collect();
            continue;
        }
        if name == check::VARIABLE {
            parsed.settings.check = check::Request::parse(&value);
            continue;
        }
        if !name.to_uppercase().starts_with(PREFIX) || NOT_SETTINGS.contains(&&*name) {
            continue;
        }
        let Some(setting) = ALL.iter().find(|setting| setting.variable() == name) else {
            let distance =
                |known: &String| strsim::damerau_levenshtein(known, &name.to_uppercase());
            let nearest = ALL.iter().map(Setting::variable).min_by_key(distance);
            let hint = nearest.filter(|known| distance(known) <= 3);
            let hint = hint.map(|known| format!("; did you mean {known}?")).unwrap_or_default();
            parsed.warnings.push(format!("{name} is not a setting and is ignored{hint}"));
            continue;
        };
        let value = value.trim();
        // A script's unset variable must not turn encryption off.
        if (!value.is_empty() || setting.option == "uet-key")
            && let Err(accepted) = (setting.apply)(&mut parsed.settings, value)
        {
            let (option, value) = (setting.option, value.escape_debug());
            parsed
                .errors
                .push(format!("{name} (--{option}) cannot be '{value}'; accepted: {accepted}"));
        }
    }
    let Parsed { settings, errors, .. } = &mut parsed;
    match settings.like.as_deref().map(Profile::load) {
        Some(Ok(profile)) => settings.profile = profile.into(),
        Some(Err(reason)) => errors.push(format!("FERRULE_LIKE (--like): {reason}")),
        None => {}
    }
    match Encryption::of(settings) {
        Ok(encryption) => settings.encryption = encryption,
        Err(reason) => errors.push(format!("FERRULE_UET_KEY (--uet-key): {reason}")),
    }
    settings.limits = settings.profile.limits.lowered_to(&settings.limits);
    parsed
}

/// The process's environment, with what is not UTF-8 replaced.
pub fn environment() -> impl Iterator<Item = (String, String)> {
    let text = |word: std::ffi::OsString| word.to_string_lossy().into_owned();
    std::env::vars_os().map(move |(name, value)| (text(name), text(value)))
}

static PROCESS: Lazy<Parsed> = Lazy::new(|| {
    let parsed = parse(environment());
    failed_calls::MAY_FAIL.store(!parsed.settings.failed_calls.is_empty(), Relaxed);
    parsed.settings.check.iter().for_each(check::Request::turn_on);
    if parsed.settings.log != log::Level::Off {
        for line in parsed.errors.iter().chain(&parsed.warnings) {
            log::line(format_args!("{line}"));
        }
    }
    parsed
});

/// This process's settings, read at the first call.
#[inline]
pub fn get() -> &'static Settings {
    &PROCESS.settings
}

pub fn are_valid() -> bool {
    PROCESS.errors.is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_one(name: &str, value: &str) -> Parsed {
        parse([(name.into(), value.into())])
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        assert_eq!(parse_one("FERRULE_LINK", " UDP ").settings.link, Link::Udp);
        assert_eq!(parse_one("FERRULE_LINK", "").settings, Settings::default());
        assert!(parse_one("FERRULE_OFFLOAD", "No").settings.no_offload);
        assert_eq!(
            parse_one("FERRULE_MAX_LOCKED_MEMORY", "64 KiB").settings.limits.max_locked_memory,
            65536
        );
        let expected = [Netdev::Name("lo".into()), Netdev::Address("::1".parse().unwrap())];
        assert_eq!(parse_one("FERRULE_NETDEV", "lo , [::1],").settings.netdev, expected);
    }

    #[test]
    fn a_bad_value_gets_one_line_with_the_accepted_ones() {
        let line = "FERRULE_LINK (--link) cannot be 'tcp'; accepted: auto, raw, udp";
        assert_eq!(parse_one("FERRULE_LINK", "tcp").errors, [line]);
        assert_eq!(parse_one("FERRULE_MAX_SGE", "33").errors.len(), 1);
    }

    #[test]
    fn a_misspelt_name_is_pointed_out() {
        let line = "FERRULE_LNIK is not a setting and is ignored; did you mean FERRULE_LINK?";
        assert_eq!(parse_one("FERRULE_LNIK", "udp").warnings, [line]);
    }
}
