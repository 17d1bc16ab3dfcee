//! Running tshark with the dissector, and reading what it shows.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::INSTALLED;
use crate::harness::{Host, Link, Run, User, prefix, scratch_dir};

/// The fields of a packet, by their names after `uet.`. Numbers and flags are in decimal, and
/// bytes in hexadecimal with colons. Headers and expert notes have no value.
pub type Fields = BTreeMap<String, String>;

/// What Wireshark adds for any malformed packet, in whichever protocol.
pub const MALFORMED: &str = "_ws.malformed";

/// Not as root, for whom some systems' tshark runs no script.
pub fn command(home: &Path, capture: &Path) -> Run {
    fs::set_permissions(capture, Permissions::from_mode(0o644)).unwrap();
    let tshark = Host::new(Link::Auto).command_as(User::Nobody, "tshark -n -r").arg(capture);
    tshark.env("HOME", home).env("XDG_CONFIG_HOME", home)
}

pub fn output(capture: &Path, options: &str) -> String {
    let (home, script) = (scratch_dir(), prefix().join(INSTALLED));
    let tshark = command(home.path(), capture).line("-o uet.check_crc:TRUE").line(options);
    let finished = tshark.arg("-X").arg(format!("lua_script:{}", script.display())).run();
    assert!(!finished.stderr.contains("Lua"), "{}", finished.stderr);
    finished.stdout
}

/// The fields of each packet. None may have caused an error in Lua.
pub fn fields(capture: &Path) -> Vec<Fields> {
    let mut packets = Vec::new();
    for line in output(capture, "-T pdml").lines() {
        if line == "<packet>" {
            packets.push(Fields::new());
        }
        let Some((name, packet)) = attribute(line, " name=\"").zip(packets.last_mut()) else {
            continue;
        };
        assert!(name != "_ws.lua.error", "packet {}: {line}", packets.len());
        if name == MALFORMED {
            packet.insert(name.into(), String::new());
        } else if let Some(name) = name.strip_prefix("uet.") {
            let value = plain(attribute(line, " show=\"").unwrap_or_default());
            assert!(packet.insert(name.into(), value).is_none(), "shown twice: {line}");
        }
    }
    packets
}

fn attribute<'a>(line: &'a str, opening: &str) -> Option<&'a str> {
    Some(line.split_once(opening)?.1.split_once('"')?.0)
}

/// Releases differ in how they show flags, and in the width of numbers.
fn plain(value: &str) -> String {
    match (value, value.strip_prefix("0x")) {
        ("True", _) => "1".into(),
        ("False", _) => "0".into(),
        (_, Some(digits)) => u64::from_str_radix(digits, 16).unwrap().to_string(),
        (_, None) => value.into(),
    }
}
