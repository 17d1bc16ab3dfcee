//! Reading what one process has left, with this release or an earlier one.

use super::{COUNTERS, IDENTITY};
use crate::host::file::refuse_special;
use rustix::fs::{self, FlockOperation};
use rustix::io::Errno;
use serde_json::{Map, Value};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Far more than any release writes.
const LONGEST: u64 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Running,
    Exited,
    /// It was killed, crashed, executed another program, or left by a raw system call.
    Ended,
}

#[derive(Debug)]
pub struct Summary {
    /// Whole numbers, by name.
    pub counters: Map<String, Value>,
    pub fate: Fate,
    /// See [`crate::host::identity::to_json`]. It is null if nothing is known.
    pub identity: Value,
}

pub fn may_hold_counters(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == COUNTERS)
}

pub fn holds_identity(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == IDENTITY)
}

/// The process id and the count in a name such as `812-2.json`.
pub fn tag_of(path: &Path) -> Option<(u32, u32)> {
    let stem = path.file_stem()?.to_str()?;
    let (pid, number) = stem.split_once('-').unwrap_or((stem, "1"));
    Some((pid.parse().ok()?, number.parse().ok()?))
}

impl Summary {
    pub fn read(path: &Path) -> io::Result<Self> {
        let file = open(path)?;
        // Before the text, which a process marks before it lets go.
        let is_held =
            fs::flock(&file, FlockOperation::NonBlockingLockShared) == Err(Errno::WOULDBLOCK);
        let text = read(file)?;
        let counters: Map<_, _> = serde_json::from_slice(&text)?;
        if !counters.contains_key("tx_packets") || !counters.values().all(Value::is_u64) {
            return Err(io::Error::other("it does not hold Ferrule's counters"));
        }
        let fate = match (text.ends_with(b"}\n"), is_held) {
            (true, _) => Fate::Exited,
            (false, true) => Fate::Running,
            (false, false) => Fate::Ended,
        };
        let identity = open(&path.with_extension(IDENTITY)).and_then(read).unwrap_or_default();
        Ok(Self { counters, fate, identity: serde_json::from_slice(&identity).unwrap_or_default() })
    }
}

fn open(path: &Path) -> io::Result<File> {
    refuse_special(path)?;
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

fn read(file: File) -> io::Result<Vec<u8>> {
    let mut text = Vec::with_capacity(LONGEST as usize);
    if file.take(LONGEST).read_to_end(&mut text)? as u64 == LONGEST {
        return Err(io::Error::other("it is too long to hold Ferrule's counters"));
    }
    Ok(text)
}
