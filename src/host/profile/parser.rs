//! Turning a profile's text into a [`Profile`], or into the line that is wrong.

use super::keys::{self, Key};
use super::{Builtin, GidTable, Profile};
use crate::host::settings::Features;
use crate::wire::infiniband::Addressing;
use crate::wire::ip::Protocol;
use std::fmt;
use std::ops::Range;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// How much of a wrong key or value is repeated.
const MAX_QUOTED: usize = 60;

#[derive(Debug)]
pub struct Fault {
    line: usize,
    reason: String,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: {}", self.line, self.reason)
    }
}

/// A key of the text, with its value.
struct Entry<'a> {
    /// Empty above the first heading.
    table: &'a str,
    name: &'a str,
    at: usize,
    value: &'a Spanned<DeValue<'a>>,
}

struct Text<'a>(&'a str);

pub fn parse(text: &str) -> Result<Profile, Fault> {
    let text = Text(text);
    let document = DeTable::parse(text.0).map_err(|error| text.wrong_syntax(&error))?;
    if document.get_ref().is_empty() {
        // It is what a failed `ferrule profiles NAME > FILE` leaves.
        return Err(text.fault(0, "there is no key; begin with base = \"connectx-6\", say".into()));
    }
    let mut entries = Vec::new();
    add_entries(&mut entries, "", document.get_ref());
    // The base comes first, since it replaces everything.
    entries.sort_by_key(|entry| ((entry.table, entry.name) != ("", "base"), entry.at));

    let mut profile = Profile::default();
    for entry in &entries {
        let (apply, value) = (text.key_of(entry)?.apply, entry.value.get_ref());
        apply(&mut profile, value).map_err(|accepted| {
            let bare = value.as_str().and_then(|inner| DeValue::parse(inner).ok());
            let is_only_quoted = bare.is_some_and(|it| apply(&mut profile, it.get_ref()).is_ok());
            let hint = if is_only_quoted { ", without quotes" } else { "" };
            text.wrong_value(entry, &(accepted + hint))
        })?;
    }
    text.complete(&mut profile, &entries)?;
    Ok(profile)
}

fn add_entries<'a>(entries: &mut Vec<Entry<'a>>, table: &'a str, values: &'a DeTable<'a>) {
    for (key, value) in values {
        let (name, at) = (&**key.get_ref(), key.span().start);
        match value.get_ref().as_table() {
            Some(inner) if table.is_empty() && keys::TABLES.contains(&name) => {
                add_entries(entries, name, inner);
            }
            _ => entries.push(Entry { table, name, at, value }),
        }
    }
}

fn place_of(table: &str) -> String {
    if table.is_empty() { "above the first table".into() } else { format!("in [{table}]") }
}

fn shortened(text: &str) -> String {
    let mut printable = text.chars().map(|c| if c.is_control() { ' ' } else { c });
    let start: String = printable.by_ref().take(MAX_QUOTED).collect();
    if printable.next().is_some() { start + "..." } else { start }
}

impl Text<'_> {
    fn fault(&self, at: usize, reason: String) -> Fault {
        Fault { line: 1 + self.0.bytes().take(at).filter(|&byte| byte == b'\n').count(), reason }
    }

    fn quote(&self, span: Range<usize>) -> String {
        shortened(self.0.get(span).unwrap_or_default())
    }

    /// Spells out what an editor does not show, such as a no-break space.
    fn wrong_syntax(&self, error: &toml::de::Error) -> Fault {
        let mut fault = self.fault(error.span().map_or(0, |span| span.start), String::new());
        let line = self.0.lines().nth(fault.line - 1).unwrap_or_default().chars();
        let spelt = |c: char| if c.is_ascii() { c.into() } else { c.escape_unicode().to_string() };
        let (cause, line) = (error.message(), shortened(&line.map(spelt).collect::<String>()));
        fault.reason = format!(
            "{cause}, in `{line}`; accepted: TOML, with text in quotes as in name = \"mlx5_0\""
        );
        fault
    }

    fn wrong_value(&self, entry: &Entry, accepted: &str) -> Fault {
        let (name, value) = (entry.name, self.quote(entry.value.span()));
        self.fault(entry.at, format!("{name} cannot be {value}; accepted: {accepted}"))
    }

    fn key_of(&self, entry: &Entry) -> Result<&'static Key, Fault> {
        let Entry { table, name, at, .. } = *entry;
        if table.is_empty() && keys::TABLES.contains(&name) {
            return Err(self.fault(
                at,
                format!("{name} is one table; accepted: [{name}], and its keys below"),
            ));
        }
        let siblings = || keys::ALL.iter().filter(|key| key.table == table);
        siblings().find(|key| key.name == name).ok_or_else(|| {
            let mut accepted: Vec<_> = siblings().map(|key| key.name.to_string()).collect();
            if table.is_empty() {
                accepted.extend(keys::TABLES.map(|table| format!("[{table}]")));
            }
            let elsewhere = keys::ALL.iter().find(|key| key.name == name);
            let hint = elsewhere.map(|key| format!(", but {}", place_of(key.table)));
            let (name, place, hint) = (shortened(name), place_of(table), hint.unwrap_or_default());
            let accepted = accepted.join(", ");
            self.fault(at, format!("'{name}' is not a key {place}{hint}; accepted: {accepted}"))
        })
    }

    /// The rules that concern several keys.
    fn complete(&self, profile: &mut Profile, entries: &[Entry]) -> Result<(), Fault> {
        let refuse = |is_at_fault: &dyn Fn(&Entry) -> bool, accepted: &str| {
            let found = entries.iter().rfind(|entry| is_at_fault(entry));
            found.map_or(Ok(()), |entry| Err(self.wrong_value(entry, accepted)))
        };
        if profile.is_infiniband {
            let is_layout = |entry: &Entry| entry.table == "gids" && entry.name != "length";
            refuse(&is_layout, "only length, since an InfiniBand port has one GID")?;
            let is_ru = |it: &Entry| it.name == "ru" && it.value.get_ref().as_bool() == Some(true);
            refuse(&is_ru, "false, since Ultra Ethernet does not run on InfiniBand")?;
            profile.limits.features -= Features::RU;
            profile.gids = Some(GidTable { len: profile.gid_table_len(), ..GidTable::default() });
        }
        let Some(table) = &profile.gids else { return Ok(()) };
        let needed = table.types.len() * (1 + usize::from(table.has_link_local));
        if !profile.is_infiniband && table.room() < needed {
            let accepted = format!(
                "a length of at least first_index + {}, for {needed} entries below index 255 and an \
                 empty one",
                needed + 1
            );
            refuse(&|entry| entry.table == "gids", &accepted)?;
        }
        let has_uet = table.types.contains(&(Protocol::UetUdp, Addressing::empty()));
        if has_uet && !profile.limits.features.contains(Features::RU) {
            refuse(
                &|entry| entry.name == "types",
                "\"UET UDP\" only with ru = true in [features]",
            )?;
        }
        Ok(())
    }
}

/// The value of the key `base`.
pub(super) fn base(name: &str) -> Result<Profile, String> {
    Builtin::find(name).map(Builtin::profile).ok_or_else(Builtin::names)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fault(text: &str) -> String {
        parse(text).unwrap_err().to_string()
    }

    #[test]
    fn a_file_without_a_base_starts_from_the_default_device() {
        assert_eq!(parse("rate = 100").unwrap(), Profile::default());
    }

    #[test]
    fn a_file_builds_on_its_base_wherever_that_is_named() {
        let profile = parse("limits.max_sge = 4\nlimits.max_qp = 9000000\nbase = 'E810'").unwrap();
        assert_eq!((profile.limits.max_sge, profile.limits.max_qp), (4, 1 << 16));
        assert_eq!(profile.device_name(1), "irdma1");
    }

    #[test]
    fn files_of_other_editors_are_read_alike() {
        let clean = "name = 'nic0'\n[limits]\nmax_sge = 4\n";
        let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        assert_eq!(parse(&windows).unwrap(), parse(clean).unwrap());
        assert!(fault(&windows.replace('4', "0")).starts_with("line 3: "));
        assert!(fault("name =\u{a0}'nic0'").contains("`name =\\u{a0}'nic0'`"));
    }

    #[test]
    fn gid_types_are_read_as_tools_print_them() {
        let clean = parse("gids.types = ['RoCE v1', 'RoCE v2']").unwrap();
        assert_eq!(parse("gids.types = ['IB/RoCE v1', 'v2']").unwrap(), clean);
    }

    #[test]
    fn quotes_are_named_where_they_are_the_mistake() {
        assert!(fault("rate = '25'").ends_with("(Gb/s), without quotes"));
        assert!(fault("rate = '26'").ends_with("(Gb/s)"));
    }

    #[test]
    fn a_mistake_gets_its_line_and_what_is_accepted() {
        for (text, start) in [
            ("# Nothing", "line 1: there is no key"),
            ("\nname = mlx5_0", "line 2: "),
            ("name = 'a'\nname = 'b'", "line 2: duplicate key"),
            ("\n\n[limit]", "line 3: 'limit' is not a key above the first table; accepted: base"),
            ("max_qp = 1", "line 1: 'max_qp' is not a key above the first table, but in [limits]"),
            ("[limits]\nmax_qp = -1", "line 2: max_qp cannot be -1; accepted: a whole number"),
            ("[[gids]]", "line 1: gids is one table; accepted: [gids]"),
            ("pci.path = ['af:00.0', 'ae:00.0/af:00.0']", "line 1: path cannot be "),
            ("name = '../x'", "line 1: name cannot be '../x'; accepted: "),
            ("name = ['a', 'a']", "line 1: name cannot be ['a', 'a']; accepted: "),
            ("base = 'cx7'", "line 1: base cannot be 'cx7'; accepted: connectx-6, "),
            ("[gids]\nlength = 8\nfirst_index = 6", "line 3: first_index cannot be 6; "),
            ("base = 'infiniband'\nfeatures.ru = true", "line 2: ru cannot be true; "),
            ("base = 'infiniband'\ngids.first_index = 2", "line 2: first_index cannot be 2; "),
            ("base = 'e810'\ngids.types = ['UET UDP']", "line 2: types cannot be ['UET UDP']; "),
        ] {
            assert!(fault(text).starts_with(start), "{text}: {}", fault(text));
        }
    }
}
