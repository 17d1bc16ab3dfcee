//! The reference pages say what the code's own tables say.

use std::fs;

use ferrule::host::{counters, settings};

use crate::harness::checkout;

/// Asserts that the rows of the table under `header` are `rows`, and prints them if not.
fn check_table(page: &str, header: &str, rows: impl Iterator<Item = String>) {
    let text = fs::read_to_string(checkout().join(page)).unwrap();
    let table = text.lines().skip_while(|&line| line != header).skip(2);
    let found: Vec<_> = table.take_while(|line| line.starts_with('|')).collect();
    let expected: Vec<_> = rows.collect();
    assert!(found == expected, "the table in {page} should be:\n{}", expected.join("\n"));
}

#[test]
fn every_setting_is_documented() {
    let rows = settings::ALL.iter().map(|setting| {
        let (option, value) = (setting.option, setting.value_name.replace('|', "\\|"));
        let help = setting.help.replace('<', "\\<");
        format!("| `--{option} {value}` | `{}` | {help} |", setting.variable())
    });
    check_table("docs/settings.md", "| Option | Variable | Meaning |", rows);
}

#[test]
fn every_counter_is_documented() {
    let totals = counters::TOTALS.iter().map(|&(name, meaning, _)| (name, meaning));
    let all = totals.chain(counters::ALL.iter().map(|&(_, name, meaning)| (name, meaning)));
    let rows = all.map(|(name, meaning)| format!("| `{name}` | {meaning} |"));
    check_table("docs/debugging.md", "| Counter | Meaning |", rows);
}

#[test]
fn every_verb_that_can_fail_is_documented_and_has_an_entry_point() {
    let page = fs::read_to_string(checkout().join("docs/settings.md")).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with("Verbs that can fail"));
    let block = section.and_then(|section| section.split("```").nth(1)).unwrap();
    let verbs: Vec<_> = settings::FAILABLE_VERBS.split(' ').collect();
    assert_eq!(block.split_whitespace().collect::<Vec<_>>(), verbs);

    // An entry point gives its name to the code that counts the calls.
    let library = fs::read_dir(checkout().join("src")).unwrap();
    let mut paths: Vec<_> = library.map(|entry| entry.unwrap().path()).collect();
    let mut source = String::new();
    while let Some(path) = paths.pop() {
        match fs::read_dir(&path) {
            Ok(folder) => paths.extend(folder.map(|entry| entry.unwrap().path())),
            Err(_) if path.ends_with("settings/faults.rs") => {}
            Err(_) => source += &fs::read_to_string(&path).unwrap(),
        }
    }
    for verb in verbs {
        assert!(source.contains(&format!("\"{verb}\"")), "no entry point is named {verb}");
    }
}
