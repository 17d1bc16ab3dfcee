//! The faults of a cluster's hosts, kept in its folder for the processes that come later.
//!
//! Each host has a file with its faults in order, less those that later ones have replaced. They are
//! numbered, so a device takes each once. A writer replaces the file and then tells the devices that
//! it finds. A device shows itself and then reads the file. So none misses a fault.

use super::{Fault, Injection};
use crate::host::fd::Fd;
use crate::host::file::File;
use crate::host::{Error, Result, ensure, identity};
use crate::link::cluster;
use once_cell::sync::Lazy;
use rustix::fs::{FlockOperation, Mode, fchmod, flock, fstat};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::ffi::CString;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// Of one host.
#[derive(Default)]
pub struct Journal {
    path: PathBuf,
    entries: Vec<(u64, Injection)>,
    /// The hosts to which the kernel drops its packets.
    pub cut: BTreeSet<usize>,
}

/// Lets one process at a time change a cluster's journals.
pub struct Lock<'a> {
    folder: &'a Path,
    _fd: Fd,
}

fn path_of(folder: &Path, rank: usize) -> PathBuf {
    folder.join(format!("faults-{rank}.json"))
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

/// A journal is replaced and never changed, so one call reads it.
fn read_json(path: &Path) -> io::Result<Value> {
    let fd = Fd::open(&c_path(path)?, libc::O_RDONLY, 0)?;
    let mut text = vec![0; fstat(fd.verified())?.st_size as usize];
    let len = rustix::io::read(fd.verified(), &mut text[..])?;
    Ok(serde_json::from_slice(&text[..len])?)
}

impl<'a> Lock<'a> {
    pub fn take(folder: &'a Path) -> Result<Self> {
        let take = || {
            let fd = Fd::open(&c_path(&folder.join(cluster::FAULT_LOCK))?, libc::O_RDONLY, 0)?;
            rustix::io::retry_on_intr(|| flock(fd.verified(), FlockOperation::LockExclusive))?;
            Ok(Self { folder, _fd: fd })
        };
        take().map_err(|error| {
            Error::system(&error, format_args!("cannot lock {}", folder.display()))
        })
    }

    pub fn change<T>(
        &self,
        rank: usize,
        change: impl FnOnce(&mut Journal) -> Result<T>,
    ) -> Result<T> {
        let mut journal = Journal::read(&path_of(self.folder, rank))?;
        let outcome = change(&mut journal)?;
        let failed =
            |error| Error::system(&error, format_args!("cannot write {}", journal.path.display()));
        journal.write().map_err(failed).map(|()| outcome)
    }
}

impl Journal {
    fn read(path: &Path) -> Result<Self> {
        let json: Value = match read_json(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Value::Null,
            read => read.map_err(|error| {
                Error::system(&error, format_args!("cannot read {}", path.display()))
            })?,
        };
        let items = |key: &str| json[key].as_array().into_iter().flatten();
        let entry =
            |json: &Value| Ok((json["number"].as_u64().unwrap_or(0), Injection::from_json(json)?));
        Ok(Self {
            path: path.into(),
            entries: items("faults").map(entry).collect::<Result<_>>()?,
            cut: items("cut").filter_map(|rank| Some(rank.as_u64()? as usize)).collect(),
        })
    }

    fn write(&self) -> io::Result<()> {
        let entry = |(number, injection): &(u64, Injection)| {
            let mut json = injection.to_json();
            json["number"] = (*number).into();
            json
        };
        let json =
            json!({ "faults": self.entries.iter().map(entry).collect::<Value>(), "cut": self.cut });
        let draft = self.path.with_extension("new");
        // A writer that was killed may have left one.
        let _ = fs::remove_file(&draft);
        let mut file = File::create_new(&c_path(&draft)?, 0)?.ok_or(ErrorKind::AlreadyExists)?;
        // Whatever the umask: a server may have dropped root.
        fchmod(file.fd().verified(), Mode::from(0o644))?;
        file.append(json.to_string().as_bytes())?;
        fs::rename(draft, &self.path)
    }

    pub fn add(&mut self, injection: Injection) {
        let number = self.entries.last().map_or(1, |(last, _)| last + 1);
        self.entries.retain(|(_, earlier)| !injection.replaces(earlier));
        self.entries.push((number, injection));
    }

    /// The addresses that the host cannot reach.
    pub fn cut_off(&self) -> BTreeSet<IpAddr> {
        let addresses = self.entries.iter().flat_map(|(_, injection)| match &injection.fault {
            Fault::Partition(addresses) => &addresses[..],
            _ => &[],
        });
        addresses.copied().collect()
    }
}

/// The journal of the host that this process is on, if any.
static PATH: Lazy<Option<PathBuf>> =
    Lazy::new(|| Some(path_of(env::var_os(cluster::VARIABLE)?.as_ref(), identity::rank()?)));

/// For a process that its host's agent has found.
pub fn check_this_host() -> Result<()> {
    ensure!(
        PATH.is_some(),
        ENOENT,
        "it misses its host's faults, since it lacks {} or FERRULE_RANK",
        cluster::VARIABLE
    );
    Ok(())
}

/// The faults of this process's host, from the number after `seen`.
pub fn unseen_on_this_host(seen: u64) -> Result<Vec<(u64, Injection)>> {
    let mut entries = PATH.as_deref().map(Journal::read).transpose()?.unwrap_or_default().entries;
    entries.retain(|&(number, _)| number > seen);
    Ok(entries)
}
