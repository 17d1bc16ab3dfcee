//! Readers for the kinds of value that settings have. Each fails with what it accepts.

use super::Netdev;
use std::ops::RangeInclusive;

pub fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
    let words = || choices.iter().map(|&(word, _)| word).collect::<Vec<_>>().join(", ");
    found.map(|&(_, value)| value).ok_or_else(words)
}

pub fn switch(text: &str) -> Result<bool, String> {
    match &*text.to_lowercase() {
        "on" | "yes" | "true" | "1" => Ok(true),
        "off" | "no" | "false" | "0" => Ok(false),
        _ => Err("on, off".into()),
    }
}

pub fn number(text: &str, range: RangeInclusive<u32>) -> Result<u32, String> {
    let accepted = || format!("a whole number from {} to {}", range.start(), range.end());
    text.parse().ok().filter(|number| range.contains(number)).ok_or_else(accepted)
}

pub fn mtu(text: &str) -> Result<u32, String> {
    choice(text, &[("256", 256), ("512", 512), ("1024", 1024), ("2048", 2048), ("4096", 4096)])
}

pub fn bytes(text: &str) -> Result<u64, String> {
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let scale: Option<u64> = match &*unit.trim().to_lowercase() {
        "" | "b" => Some(1),
        "k" | "kb" | "kib" => Some(1 << 10),
        "m" | "mb" | "mib" => Some(1 << 20),
        "g" | "gb" | "gib" => Some(1 << 30),
        _ => None,
    };
    let bytes = scale.and_then(|scale| scale.checked_mul(digits.parse().ok()?));
    bytes.ok_or_else(|| "a number of bytes, as in 65536, 64K, 8M or 1G".into())
}

/// The items of a list with commas or spaces between them.
pub fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
}

pub fn netdevs(text: &str) -> Result<Vec<Netdev>, String> {
    let netdev = |item: &str| match item.trim_matches(['[', ']']).parse::<std::net::IpAddr>() {
        Ok(address) => Netdev::Address(address.to_canonical()),
        Err(_) => Netdev::Name(item.into()),
    };
    let netdevs: Vec<_> = list(text).map(netdev).collect();
    // A list of nothing must not widen to every interface.
    let accepted = || "interface names or addresses, comma separated".into();
    if netdevs.is_empty() { Err(accepted()) } else { Ok(netdevs) }
}
