//! The counters that processes leave in `--stats-dir`: the proof of where their traffic went.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Index;
use std::path::Path;

use super::Link;

/// The counters of a command, summed over all its processes. Index it by name.
#[derive(Debug, Default)]
pub struct Counters {
    /// How many processes opened a device.
    pub processes: usize,
    sums: BTreeMap<String, u64>,
}

impl Counters {
    pub fn read(stats_dir: &Path) -> Self {
        let mut counters = Self::default();
        for entry in fs::read_dir(stats_dir).unwrap() {
            let path = entry.unwrap().path();
            if path.extension().is_none_or(|extension| extension != "json") {
                continue;
            }
            let text = fs::read_to_string(&path).unwrap();
            let mut values: BTreeMap<String, u64> = serde_json::from_str(&text)
                .unwrap_or_else(|error| panic!("not a flat object of integers: {error}\n{text}"));
            if !text.ends_with("}\n") {
                // A kill can come between a counter and its total.
                let sent = Link::ALL.iter().map(|link| values[link.counter()]).sum();
                values.insert("tx_packets".into(), sent);
            }
            for (name, value) in values {
                *counters.sums.entry(name).or_default() += value;
            }
            counters.processes += 1;
        }
        counters
    }

    /// Asserts that packets left on `link` and on no other, and that none arrived damaged.
    #[track_caller]
    pub fn assert_only(&self, link: Link) {
        assert!(self[link.counter()] > 0, "nothing was sent on {link:?}: {self:?}");
        self.assert_none_but(link);
    }

    /// The same for a command that need not send anything, such as the target of UC writes.
    #[track_caller]
    pub fn assert_none_but(&self, link: Link) {
        for other in Link::ALL.into_iter().filter(|&other| other != link) {
            assert_eq!(self[other.counter()], 0, "packets strayed to {other:?}: {self:?}");
        }
        assert_eq!(self["tx_packets"], self[link.counter()], "{self:?}");
        assert_eq!(self["crc_errors"], 0, "{self:?}");
    }
}

impl Index<&str> for Counters {
    type Output = u64;

    #[track_caller]
    fn index(&self, name: &str) -> &u64 {
        match self.sums.get(name) {
            Some(value) => value,
            None => panic!("no counter {name}: did the program open a device? {self:?}"),
        }
    }
}
