//! Who a process is, for those who read its statistics and traces.

use serde_json::{Value, json};
use std::ffi::OsStr;
use std::fmt::{Display, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Of the name that the kernel keeps.
const LONGEST_NAME: usize = 15;

/// The name of the program or script that the process runs.
pub fn command(process: impl Display) -> String {
    let name = read_line(format!("/proc/{process}/comm"));
    let line = read_line(format!("/proc/{process}/cmdline"));
    let mut name = &name[..];
    if name.len() == LONGEST_NAME {
        // A script follows its interpreter, and that one's option.
        let words = line.split(|&byte| byte == 0).take(3);
        let mut files = words.filter_map(|word| Path::new(OsStr::from_bytes(word)).file_name());
        name = files.find(|file| file.as_bytes().starts_with(name)).map_or(name, OsStr::as_bytes);
    }
    to_text(name)
}

/// It is empty if the file cannot be read.
fn read_line(path: impl AsRef<Path>) -> Vec<u8> {
    let mut line = std::fs::read(path).unwrap_or_default();
    line.pop_if(|&mut last| last == b'\n');
    line
}

/// A byte that is not UTF-8 becomes `\xNN`.
fn to_text(bytes: &[u8]) -> String {
    bytes.utf8_chunks().fold(String::new(), |mut text, chunk| {
        let _ = write!(text, "{}{}", chunk.valid(), chunk.invalid().escape_ascii());
        text
    })
}

/// A host of a cluster may have no name in the kernel, but always has a rank.
pub fn host() -> String {
    let own = || to_text(&read_line("/proc/sys/kernel/hostname"));
    rank().map_or_else(own, host_name)
}

/// Of a host of a cluster.
pub fn host_name(rank: usize) -> String {
    format!("host{rank}")
}

pub fn rank() -> Option<usize> {
    std::env::var("FERRULE_RANK").ok()?.parse().ok()
}

pub fn to_json() -> Value {
    json!({ "pid": std::process::id(), "command": command("self"), "host": host(), "rank": rank() })
}
