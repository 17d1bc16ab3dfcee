//! Faults in running programs, as the `ferrule` command and the C API ask for them.
//!
//! This module says what they are and how they travel; `engine::faults` carries them out. Its
//! readers fail with EINVAL.

mod journal;
mod partition;
mod target;

pub use journal::{check_this_host, unseen_on_this_host};
pub use partition::{Sides, heal_all};
pub use target::Target;

use crate::host::settings::{self, Faults};
use crate::host::{Result, bail, ensure, error};
use crate::verbs::RequestFault;
use serde_json::{Map, Value, json};
use std::net::IpAddr;

/// The request that has a device look for its host's new faults.
pub const FOLLOW_HOST: &str = "follow-host";
/// A member of a request that a stopped process is to obey however late, since it is for its host.
pub const FOR_HOST: &str = "for_host";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Qps {
    One(u32),
    /// The next that is created.
    Next,
    /// Those that are created later too.
    All,
}

impl std::str::FromStr for Qps {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_lowercase();
        let number = match (&*text, text.strip_prefix("0x")) {
            ("next", _) => return Ok(Self::Next),
            ("all", _) => return Ok(Self::All),
            (_, Some(digits)) => u32::from_str_radix(digits, 16),
            (digits, None) => digits.parse(),
        };
        number.map(Self::One).map_err(|_| "a QP is a number, `next` or `all`")
    }
}

impl Qps {
    fn to_json(self) -> Value {
        match self {
            Self::One(number) => number.into(),
            Self::Next => "next".into(),
            Self::All => "all".into(),
        }
    }

    fn from_json(value: &Value) -> Result<Self> {
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        text.parse().map_err(|why| error!(EINVAL, "{why}"))
    }
}

/// What is to happen to packets, in the words of the settings.
#[derive(Clone, Debug)]
pub struct PacketFaults {
    pub faults: Faults,
    /// Without one, each process takes its own.
    pub seed: Option<u64>,
    options: Map<String, Value>,
}

impl PacketFaults {
    /// The settings that it takes.
    pub const OPTIONS: [&str; 7] =
        ["drop", "duplicate", "reorder", "corrupt", "ecn", "delay", "seed"];

    pub fn new<'a>(options: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let (mut variables, mut given) = (Vec::new(), Map::new());
        for (name, value) in options {
            let is_it = |it: &&settings::Setting| it.option.eq_ignore_ascii_case(name);
            let setting = settings::ALL.iter().find(is_it);
            let Some(setting) = setting.filter(|it| Self::OPTIONS.contains(&it.option)) else {
                let (name, known) = (name.escape_debug(), Self::OPTIONS.join(", "));
                bail!(EINVAL, "'{name}' is no fault in packets; accepted: {known}");
            };
            variables.push((setting.variable(), value.to_owned()));
            given.insert(setting.option.into(), value.into());
        }
        let settings::Parsed { settings, errors, .. } = settings::parse(variables);
        ensure!(errors.is_empty(), EINVAL, "{}", errors.join("; "));
        Ok(Self { faults: settings.faults, seed: settings.seed, options: given })
    }

    /// Reads a list such as `drop=5%, delay=1ms`, with commas or spaces.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.split('=').map(str::trim).collect::<Vec<_>>().join("=");
        let items = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|it| !it.is_empty());
        let options = items.map(|item| {
            let option = item.split_once('=').filter(|(_, value)| !value.is_empty());
            option.ok_or_else(|| {
                error!(EINVAL, "'{}' is not NAME=VALUE, as in drop=5%", item.escape_debug())
            })
        });
        Self::new(options.collect::<Result<Vec<_>>>()?)
    }
}

#[derive(Clone, Debug)]
pub enum Fault {
    Port {
        is_down: bool,
    },
    FailQp(Qps),
    /// For the `nth` request that a QP is given from now on.
    Request {
        qps: Qps,
        nth: u64,
        fault: RequestFault,
    },
    Packets {
        qps: Qps,
        faults: PacketFaults,
    },
    /// These addresses, and no others, cannot be reached.
    Partition(Vec<IpAddr>),
    /// Undoes all others but a partition.
    Clear,
}

impl Fault {
    pub fn fail_qp(qps: Qps) -> Result<Self> {
        ensure!(qps != Qps::Next, EINVAL, "the next QP can only fail at one of its requests");
        Ok(Self::FailQp(qps))
    }

    pub fn request(qps: Qps, nth: u64, fault: RequestFault) -> Result<Self> {
        ensure!(nth > 0, EINVAL, "requests are counted from 1");
        Ok(Self::Request { qps, nth, fault })
    }

    /// Whether it is for objects that exist, and so nothing to a process that comes later.
    fn names_qps(&self) -> bool {
        use Qps::One;
        matches!(
            self,
            Self::FailQp(_) | Self::Request { qps: One(_), .. } | Self::Packets { qps: One(_), .. }
        )
    }

    /// Whether nothing is left of an `earlier` fault after it.
    pub fn replaces(&self, earlier: &Self) -> bool {
        use Fault::*;
        match (self, earlier) {
            (Port { .. }, Port { .. }) | (Partition(_), Partition(_)) => true,
            (Request { qps, nth, .. }, Request { qps: others, nth: other, .. }) => {
                (qps, nth) == (others, other)
            }
            (Packets { qps, .. }, Packets { qps: others, .. }) => qps == others,
            (Clear, earlier) => !matches!(earlier, Partition(_)),
            _ => false,
        }
    }
}

/// A fault, for the device of that name or for all.
#[derive(Clone, Debug)]
pub struct Injection {
    pub fault: Fault,
    pub device: Option<String>,
}

impl From<Fault> for Injection {
    fn from(fault: Fault) -> Self {
        Self { fault, device: None }
    }
}

impl Injection {
    pub fn is_for(&self, device: &str) -> bool {
        self.device.as_ref().is_none_or(|wanted| wanted == device)
    }

    fn replaces(&self, earlier: &Self) -> bool {
        self.fault.replaces(&earlier.fault)
            && (self.device.is_none() || self.device == earlier.device)
    }

    fn to_json(&self) -> Value {
        let mut json = match &self.fault {
            Fault::Port { is_down: true } => json!({ "command": "port-down" }),
            Fault::Port { is_down: false } => json!({ "command": "port-up" }),
            Fault::FailQp(qps) => json!({ "command": "fail-qp", "qp": qps.to_json() }),
            Fault::Request { qps, nth, fault: RequestFault::Lose } => {
                json!({ "command": "lose-request", "qp": qps.to_json(), "nth": nth })
            }
            Fault::Request { qps, nth, fault: RequestFault::End(status) } => {
                let (qp, status) = (qps.to_json(), status.to_string());
                json!({ "command": "fail-request", "qp": qp, "nth": nth, "status": status })
            }
            Fault::Packets { qps, faults: PacketFaults { options, .. } } => {
                json!({ "command": "packets", "qp": qps.to_json(), "options": options })
            }
            Fault::Partition(addresses) => {
                let addresses: Value = addresses.iter().map(ToString::to_string).collect();
                json!({ "command": "partition", "addresses": addresses })
            }
            Fault::Clear => json!({ "command": "clear" }),
        };
        json["device"] = self.device.as_deref().into();
        json
    }

    pub fn from_json(json: &Value) -> Result<Self> {
        let text = |key: &str| json[key].as_str().unwrap_or_default();
        let number = |key: &str| json[key].as_u64().unwrap_or_default();
        let qps = || Qps::from_json(&json["qp"]);
        let fault = match text("command") {
            "port-down" => Fault::Port { is_down: true },
            "port-up" => Fault::Port { is_down: false },
            "fail-qp" => Fault::fail_qp(qps()?)?,
            "lose-request" => Fault::request(qps()?, number("nth"), RequestFault::Lose)?,
            "fail-request" => Fault::request(qps()?, number("nth"), ending_with(text("status"))?)?,
            "packets" => {
                let options = json["options"].as_object().into_iter().flatten();
                let options = options.filter_map(|(name, value)| Some((&**name, value.as_str()?)));
                Fault::Packets { qps: qps()?, faults: PacketFaults::new(options)? }
            }
            "partition" => {
                let addresses = json["addresses"].as_array().into_iter().flatten();
                Fault::Partition(addresses.filter_map(|it| it.as_str()?.parse().ok()).collect())
            }
            "clear" => Fault::Clear,
            other => bail!(EOPNOTSUPP, "its release of Ferrule has no command '{other}'"),
        };
        Ok(Self { fault, device: json["device"].as_str().map(Into::into) })
    }
}

/// See [`RequestFault::ending_with`].
pub fn ending_with(status: &str) -> Result<RequestFault> {
    RequestFault::ending_with(status).map_err(|accepted| {
        error!(EINVAL, "the status cannot be '{}'; accepted: {accepted}", status.escape_debug())
    })
}

/// What several devices have made of one fault. If any has taken it, the others are those that it
/// was not for. `None` if there was no device.
pub fn combine(outcomes: impl IntoIterator<Item = Result<()>>) -> Option<Result<()>> {
    let is_bystander =
        |error: &crate::host::Error| matches!(error.errno(), libc::ENODEV | libc::ENOENT);
    let rank = |outcome: &Result<()>| match outcome {
        Err(error) if !is_bystander(error) => 0,
        Ok(()) => 1,
        Err(error) if error.errno() == libc::ENOENT => 2,
        Err(_) => 3,
    };
    outcomes.into_iter().min_by_key(rank)
}
