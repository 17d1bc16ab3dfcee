//! Every key of a profile, and the readers of their values. Each fails with what it accepts.

use super::{GidTable, PciPath, Profile, Rate, parser};
use crate::host::settings::{Features, Limits, values};
use crate::wire::infiniband::Addressing;
use crate::wire::ip::Protocol;
use std::fmt::Display;
use std::ops::RangeInclusive;
use toml::de::DeValue;

/// The kernel's limit is 63, which leaves room for a number.
const MAX_NAME_LEN: usize = 48;
/// `fw_ver` has 64 bytes.
const MAX_ID_LEN: usize = 63;
/// Soft-RoCE's, which is the longest.
const MAX_GID_TABLE_LEN: usize = 1024;

type Read<T> = Result<T, String>;

pub struct Key {
    /// Empty for those above the first heading.
    pub table: &'static str,
    pub name: &'static str,
    pub apply: fn(&mut Profile, &DeValue) -> Read<()>,
}

pub const TABLES: [&str; 5] = ["ids", "limits", "features", "gids", "pci"];

macro_rules! key {
    ($table:literal, $name:expr, |$profile:ident, $value:ident| $assignment:expr) => {
        Key {
            table: $table,
            name: $name,
            apply: |$profile, $value| {
                $assignment;
                Ok(())
            },
        }
    };
}

/// A NIC's figure may be above ours, which then stays.
macro_rules! limit {
    ($name:literal, $field:ident, $lowest:literal) => {
        key!("limits", $name, |it, value| {
            it.limits.$field = limit(value, $lowest, Limits::HIGHEST.$field)?
        })
    };
}

macro_rules! feature {
    ($name:literal, $flag:ident) => {
        key!("features", $name, |it, value| it.limits.features.set(Features::$flag, switch(value)?))
    };
}

pub const ALL: &[Key] = &[
    key!("", "base", |it, value| *it = parser::base(value.as_str().unwrap_or_default())?),
    key!("", "description", |it, value| it.description = text(value, 1000)?),
    key!("", "name", |it, value| it.names = distinct(value, name)?),
    key!("", "link_layer", |it, value| {
        it.is_infiniband = choice(value, &[("Ethernet", false), ("InfiniBand", true)])?
    }),
    key!("", "rate", |it, value| it.rate = rate(value)?),
    key!("ids", "vendor_id", |it, value| it.vendor_id = number(value, 0..=0xff_ffff)?),
    key!("ids", "vendor_part_id", |it, value| it.vendor_part_id = number(value, 0..=u32::MAX)?),
    key!("ids", "hw_ver", |it, value| it.hw_ver = number(value, 0..=u32::MAX)?),
    key!("ids", "fw_ver", |it, value| it.fw_ver = text(value, MAX_ID_LEN)?),
    key!("ids", "board_id", |it, value| it.board_id = Some(text(value, MAX_ID_LEN)?)),
    key!("ids", "hca_type", |it, value| it.hca_type = Some(text(value, MAX_ID_LEN)?)),
    limit!("max_qp", max_qp, 1),
    limit!("max_qp_wr", max_qp_wr, 1),
    limit!("max_sge", max_sge, 1),
    limit!("max_inline_data", max_inline_data, 0),
    limit!("max_qp_rd_atom", max_rd_atomic, 1),
    limit!("max_cq", max_cq, 1),
    limit!("max_cqe", max_cqe, 1),
    limit!("max_pd", max_pd, 1),
    limit!("max_mr", max_mr, 1),
    limit!("max_mr_size", max_mr_size, 4096),
    limit!("max_mw", max_mw, 0),
    limit!("max_ah", max_ah, 1),
    limit!("max_srq", max_srq, 0),
    limit!("max_srq_wr", max_srq_wr, 0),
    limit!("max_srq_sge", max_srq_sge, 0),
    limit!("max_mcast_grp", max_mcast_grp, 0),
    limit!("max_mcast_qp_attach", max_mcast_qp_attach, 0),
    limit!("max_msg_sz", max_msg_size, 4096),
    limit!("max_dm_size", max_dm_size, 0),
    key!("limits", "max_mtu", |it, value| {
        it.limits.max_mtu = values::mtu(&integer(value).unwrap_or(0).to_string())?
    }),
    feature!("uc", UC),
    feature!("ud", UD),
    feature!("ru", RU),
    feature!("atomics", ATOMICS),
    feature!("atomic_write", ATOMIC_WRITE),
    feature!("flush", FLUSH),
    feature!("extended_qps", EXTENDED_QPS),
    feature!("timestamps", TIMESTAMPS),
    feature!("srq_resize", SRQ_RESIZE),
    feature!("parent_domains", PARENT_DOMAINS),
    feature!("null_mr", NULL_MR),
    feature!("rereg_mr", REREG_MR),
    feature!("xrc", XRC),
    feature!("odp", ON_DEMAND),
    feature!("dma_handles", DMA_HANDLES),
    key!("gids", "length", |it, value| table(it).len = number(value, 4..=MAX_GID_TABLE_LEN)?),
    key!("gids", "first_index", |it, value| table(it).first_index = number(value, 0..=254)?),
    key!("gids", "link_local", |it, value| table(it).has_link_local = switch(value)?),
    key!("gids", "types", |it, value| table(it).types = distinct(value, gid_type)?),
    key!("pci", "path", |it, value| it.pci.paths = distinct_by(value, pci_path, PciPath::address)?),
    key!("pci", "numa_node", |it, value| {
        it.pci.numa_nodes = list(value, |node| number(node, -1..=1023))?
    }),
    key!("pci", "vendor", |it, value| it.pci.vendor = number(value, 0..=u16::MAX)?),
    key!("pci", "device", |it, value| it.pci.device = number(value, 0..=u16::MAX)?),
    key!("pci", "driver", |it, value| it.pci.driver = Some(name(value)?)),
];

fn table(profile: &mut Profile) -> &mut GidTable {
    profile.gids.get_or_insert_default()
}

/// Wider than TOML's integers, since `ibv_devinfo` prints a `max_mr_size` of 64 bits.
fn integer(value: &DeValue) -> Option<i128> {
    value.as_integer().and_then(|it| i128::from_str_radix(it.as_str(), it.radix()).ok())
}

fn number<T: TryFrom<i128> + PartialOrd + Display>(
    value: &DeValue,
    range: RangeInclusive<T>,
) -> Read<T> {
    let number = integer(value).and_then(|number| number.try_into().ok());
    let accepted = || format!("a whole number from {} to {}", range.start(), range.end());
    number.filter(|number| range.contains(number)).ok_or_else(accepted)
}

fn limit<T: TryFrom<i128> + Ord + Copy>(value: &DeValue, lowest: i128, ours: T) -> Read<T> {
    let figure = integer(value).filter(|&figure| figure >= lowest);
    let figure = figure.ok_or_else(|| format!("a whole number from {lowest} up"))?;
    Ok(figure.try_into().map_or(ours, |figure: T| figure.min(ours)))
}

fn switch(value: &DeValue) -> Read<bool> {
    value.as_bool().ok_or_else(|| "true, false".into())
}

fn choice<T: Copy>(value: &DeValue, choices: &[(&str, T)]) -> Read<T> {
    values::choice(value.as_str().unwrap_or_default().trim(), choices)
}

fn text(value: &DeValue, most: usize) -> Read<String> {
    let text = value.as_str().filter(|text| text.len() <= most && !text.contains(char::is_control));
    text.map(Into::into).ok_or_else(|| format!("one line of up to {most} bytes, in quotes"))
}

/// It names a folder in sysfs.
fn name(value: &DeValue) -> Read<String> {
    let is_name = |name: &&str| {
        name.len() <= MAX_NAME_LEN
            && name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
    };
    value.as_str().map(str::trim).filter(is_name).map(Into::into).ok_or_else(|| {
        format!("up to {MAX_NAME_LEN} letters, digits, _, - and . that start with a letter")
    })
}

fn rate(value: &DeValue) -> Read<Rate> {
    let whole = integer(value).map(|number| number as f64);
    let gbps = whole.or_else(|| value.as_float()?.as_str().parse().ok());
    let found = Rate::ALL.into_iter().find(|rate| Some(rate.gbps()) == gbps);
    found.ok_or_else(|| Rate::ALL.map(|rate| rate.gbps().to_string()).join(", ") + " (Gb/s)")
}

fn gid_type(value: &DeValue) -> Read<(Protocol, Addressing)> {
    let types = [
        ("RoCE v1", (Protocol::Roce, Addressing::V1)),
        ("RoCE v2", (Protocol::Roce, Addressing::empty())),
        ("UET UDP", (Protocol::UetUdp, Addressing::empty())),
    ];
    // Sysfs has `IB/RoCE v1`, and `show_gids` has `v1`.
    let text = value.as_str().unwrap_or_default().trim();
    let text = text.strip_prefix("IB/").unwrap_or(text);
    values::choice(text, &types).or_else(|_| values::choice(&format!("RoCE {text}"), &types))
}

fn pci_path(value: &DeValue) -> Read<PciPath> {
    value.as_str().map(str::trim).and_then(PciPath::parse).ok_or_else(|| {
        "a PCI address such as \"0000:af:00.0\", or one behind its bridges such as \
         \"pci0000:ae/0000:ae:00.0/0000:af:00.0\""
            .into()
    })
}

/// One value, or several in brackets.
fn list<T>(value: &DeValue, read: impl Fn(&DeValue) -> Read<T>) -> Read<Vec<T>> {
    let items = match value.as_array().filter(|items| !items.is_empty()) {
        Some(items) => items.iter().map(|item| read(item.get_ref())).collect(),
        None => read(value).map(|only| vec![only]),
    };
    items.map_err(|accepted| format!("{accepted}; or a list of those"))
}

fn distinct<T: PartialEq + Clone>(
    value: &DeValue,
    read: impl Fn(&DeValue) -> Read<T>,
) -> Read<Vec<T>> {
    distinct_by(value, read, T::clone)
}

fn distinct_by<T, K: PartialEq>(
    value: &DeValue,
    read: impl Fn(&DeValue) -> Read<T>,
    key: impl Fn(&T) -> K,
) -> Read<Vec<T>> {
    let items = list(value, read)?;
    let keys: Vec<_> = items.iter().map(key).collect();
    let repeats = (1..keys.len()).any(|index| keys[..index].contains(&keys[index]));
    if repeats { Err("a list in which nothing is repeated".into()) } else { Ok(items) }
}
