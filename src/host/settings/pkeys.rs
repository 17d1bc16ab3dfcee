//! `--pkeys`: the port's P_Key table, and those of a cluster's hosts.

use super::values::list;
use crate::wire::roce::Pkey;
use std::collections::BTreeMap;

/// As on ConnectX.
const MAX_PKEYS: usize = 128;

/// By the rank of their host. `None` is for every other.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PkeyTables(BTreeMap<Option<usize>, Vec<Pkey>>);

impl PkeyTables {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let text = text.to_lowercase().replace(';', " ").replace('=', " = ");
        let (mut tables, mut host) = (BTreeMap::<_, Vec<_>>::new(), None);
        let mut words = list(&text).peekable();
        while let Some(word) = words.next() {
            if words.next_if_eq(&"=").is_some() {
                host = word.strip_prefix("host").and_then(|rank| rank.parse().ok());
                if host.is_none() || tables.insert(host, Vec::new()).is_some() {
                    return Err("each host once, as in host1=0x8001".into());
                }
                continue;
            }
            let pkey = u16::from_str_radix(word.strip_prefix("0x").unwrap_or(word), 16).map(Pkey);
            let pkey = pkey.ok().filter(|pkey| pkey.partition() != 0);
            let pkey = pkey.ok_or("keys in hex, from 0x0001 to 0xffff but for 0x8000")?;
            let table = tables.entry(host).or_default();
            if table.contains(&pkey) || table.len() == MAX_PKEYS {
                return Err(format!("up to {MAX_PKEYS} different keys in a table"));
            }
            table.push(pkey);
        }
        let is_whole = !tables.is_empty() && tables.values().all(|table| !table.is_empty());
        is_whole.then_some(Self(tables)).ok_or("at least one key in each table".into())
    }

    /// Outside a cluster there is no rank.
    pub fn of_host(&self, rank: Option<usize>) -> &[Pkey] {
        self.0.get(&rank).or(self.0.get(&None)).map_or(&[Pkey::DEFAULT], Vec::as_slice)
    }

    /// The highest that has a table of its own.
    pub fn last_rank(&self) -> Option<usize> {
        *self.0.last_key_value()?.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_are_read_as_people_type_them() {
        for text in ["0xffff,0x8001,host1=0x1", " FFFF 8001; Host1 = 0X0001, "] {
            let tables = PkeyTables::parse(text).unwrap();
            assert_eq!(tables.of_host(None), [Pkey(0xffff), Pkey(0x8001)]);
            assert_eq!(tables.of_host(Some(0)), tables.of_host(None));
            assert_eq!(tables.of_host(Some(1)), [Pkey(1)]);
        }
        assert_eq!(PkeyTables::parse("host1=1").unwrap().of_host(Some(0)), [Pkey::DEFAULT]);
    }

    #[test]
    fn a_table_that_no_port_can_have_is_refused() {
        let too_long = (1..=MAX_PKEYS + 1).map(|key| format!("{key:x} ")).collect::<String>();
        for text in
            [",", "0", "0x8000", "32769", "1,0x1", "host1=", "a=1", "host1=1,host1=2", &too_long]
        {
            assert!(PkeyTables::parse(text).is_err(), "{text}");
        }
    }
}
