//! The file of `--trace`: an array of Chrome trace events, which many processes write at once.
//!
//! A writer adds a block of spaces before the closing bracket, under a lock, and then fills it at its
//! own pace. Each event is one write within a page, which a kill cannot divide. So the file is valid
//! JSON all along. A kill just as a block is added leaves the bracket out, which the format allows
//! and the next block mends.

use super::clock::{self, Time};
use super::fd::Fd;
use super::file::{self, File};
use super::log::warning;
use super::sync::Mutex;
use super::tuning::TRACE_LOCK_WAIT;
use super::{identity, thread};
use libc::{F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK};
use rustix::io::{Errno, pread};
use serde_json::json;
use std::ffi::CString;
use std::fmt::{self, Write};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// A launcher's note to those below it of the file that it has chosen for their run.
pub const CHOSEN: &str = "FERRULE_TRACE_CHOSEN";

/// How a trace of ours starts.
const SIGNATURE: &str = r#"[{"name":"ferrule_trace","ph":"M","args":{"version":1},"ts":0,"#;
const CLOSING: &str = "\n]\n";
/// The header and each block end in the closing bracket, or in spaces where it was.
const HEADER: u64 = 128;
const BLOCK: u64 = 32 << 10;
const PAGE: u64 = 4096;
/// A byte that is locked while the file grows, and one that all who have it open lock for reading.
const GROWING: i64 = 0;
const IN_USE: i64 = 1;

/// One device's way into the trace.
#[derive(Debug)]
pub struct Trace {
    /// `None` once a write has failed.
    writer: Mutex<Option<Writer>>,
    path: PathBuf,
    pid: u32,
}

#[derive(Debug)]
struct Writer {
    file: File,
    /// What is left of our block.
    free: std::ops::Range<u64>,
    line: String,
}

/// Something that takes time, and may overlap any other.
#[derive(Clone, Copy, Debug)]
pub struct SliceId(u64);

impl Trace {
    /// Adds to the trace that is there, or starts one.
    pub fn open(wanted: &Path) -> Option<Self> {
        let (path, file) = choose(wanted, |_| true).inspect_err(|it| complain(wanted, it)).ok()?;
        let writer = Writer { file, free: 0..0, line: String::with_capacity(PAGE as usize) };
        Some(Self { writer: Mutex::new(Some(writer)), path, pid: std::process::id() })
    }

    /// Viewers put the slices of a process that have one name on one track. `name` needs no escapes,
    /// and `args` are the members of an object.
    pub fn begin(&self, name: impl fmt::Display, args: fmt::Arguments<'_>) -> SliceId {
        self.event('b', None, &name, args)
    }

    pub fn end(&self, id: SliceId, name: impl fmt::Display, args: fmt::Arguments<'_>) {
        self.event('e', Some(id), &name, args);
    }

    fn event(
        &self,
        phase: char,
        id: Option<SliceId>,
        name: &dyn fmt::Display,
        args: fmt::Arguments<'_>,
    ) -> SliceId {
        let (Time(now), pid) = (clock::now(), self.pid);
        let (micros, nanos) = (now / 1000, now % 1000);
        let mut guard = self.writer.lock();
        let Some(writer) = &mut *guard else { return SliceId(0) };
        let written = writer.introduce(pid).and_then(|()| {
            // No other writer is ever at this place. With a plain `id`, Perfetto would take the
            // slice for no process's.
            let SliceId(id) = id.unwrap_or(SliceId(writer.free.start));
            writer.write(format_args!(
                r#"{{"name":"{name}","cat":"rdma","ph":"{phase}","id2":{{"local":"{id:#x}"}},"ts":{micros}.{nanos:03},"pid":{pid},"tid":{pid},"args":{{{args}}}}}"#
            ))?;
            Ok(SliceId(id))
        });
        written.unwrap_or_else(|error| {
            complain(&self.path, &error);
            *guard = None;
            SliceId(0)
        })
    }
}

fn complain(path: &Path, error: &io::Error) {
    warning!(
        "FERRULE_TRACE (--trace): cannot write {}, so the trace ends: {error}",
        path.display()
    );
}

impl Writer {
    /// Names the process before its first event.
    fn introduce(&mut self, pid: u32) -> io::Result<()> {
        if self.free.end > 0 {
            return Ok(());
        }
        let name = format!("{} on {}", identity::command("self"), identity::host());
        let args = json!({ "name": name });
        self.write(format_args!(
            r#"{{"name":"process_name","ph":"M","ts":0,"pid":{pid},"tid":{pid},"args":{args}}}"#
        ))
    }

    fn write(&mut self, event: fmt::Arguments<'_>) -> io::Result<()> {
        self.line.clear();
        let _ = write!(self.line, ",\n{event}");
        let len = self.line.len() as u64;
        let place = |at: u64| if at % PAGE + len > PAGE { at.next_multiple_of(PAGE) } else { at };
        if place(self.free.start) + len > self.free.end {
            self.free = while_locked(&self.file, || add_block(&self.file))?;
        }
        let at = place(self.free.start);
        self.free.start = at + len;
        self.file.write_at(self.line.as_bytes(), at)
    }
}

/// Gives the room in it.
fn add_block(file: &File) -> io::Result<std::ops::Range<u64>> {
    static SPACES: [u8; BLOCK as usize] = [b' '; _];
    // A block without its end is one whose writer was killed.
    let blocks = len_of(file)?.checked_sub(HEADER).ok_or(io::Error::other("it was cut short"))?;
    let start = HEADER + blocks / BLOCK * BLOCK;
    let end = start + BLOCK - CLOSING.len() as u64;
    file.write_at(&SPACES[CLOSING.len()..], start)?;
    file.write_at(&SPACES[..CLOSING.len()], start - CLOSING.len() as u64)?;
    file.write_at(CLOSING.as_bytes(), end)?;
    Ok(start..end)
}

fn len_of(file: &File) -> io::Result<u64> {
    Ok(file.fd().status()?.st_size as u64)
}

fn while_locked<T>(file: &File, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let lock = |kind| file.fd().lock_byte(F_OFD_SETLK, kind, GROWING);
    let is_busy = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
    if !thread::wait_until(TRACE_LOCK_WAIT, || !lock(F_WRLCK).is_err_and(is_busy)) {
        return Err(Errno::BUSY.into());
    }
    let outcome = work();
    let _ = lock(F_UNLCK);
    outcome
}

/// For a launcher: the file for a new run. That is `wanted`, unless a run that is over has filled it.
pub fn file_for_run(wanted: &Path) -> io::Result<PathBuf> {
    let is_current = |file: &File| {
        len_of(file).is_ok_and(|len| len == HEADER)
            || file.fd().lock_byte(F_OFD_GETLK, F_WRLCK, IN_USE).is_ok_and(|it| it != F_UNLCK)
    };
    Ok(choose(wanted, is_current)?.0)
}

fn choose(wanted: &Path, suits: impl Fn(&File) -> bool) -> io::Result<(PathBuf, File)> {
    // Without a process id, so that runs that overlap find the same.
    for path in file::alternatives(wanted, 2..file::MAX_TAGS) {
        let Some(file) = open_trace(&path)?.filter(&suits) else { continue };
        if path != wanted {
            warning!("tracing to {}, since {} is taken", path.display(), wanted.display());
        }
        let _ = file.fd().lock_byte(F_OFD_SETLK, F_RDLCK, IN_USE);
        return Ok((path, file));
    }
    Err(io::ErrorKind::AlreadyExists.into())
}

/// `None` if anything has the name but a file of this user's that is empty or one of our traces.
fn open_trace(path: &Path) -> io::Result<Option<File>> {
    let flags = libc::O_RDWR | libc::O_CREAT | libc::O_NOFOLLOW | libc::O_NONBLOCK;
    file::refuse_special(path)?;
    let file = match Fd::open(&CString::new(path.as_os_str().as_bytes())?, flags, 0o600) {
        Err(_) if path.symlink_metadata().is_ok() => return Ok(None),
        opened => File::new(opened?),
    };
    let status = file.fd().status()?;
    if status.st_uid != thread::effective_uid() || status.st_nlink != 1 {
        return Ok(None);
    }
    let is_trace = while_locked(&file, || {
        let mut start = [0; SIGNATURE.len()];
        if pread(file.fd().verified(), &mut start, 0)? > 0 {
            return Ok(start == SIGNATURE.as_bytes() && len_of(&file)? >= HEADER);
        }
        let (pid, width) = (std::process::id(), HEADER as usize - CLOSING.len());
        let first = format!(r#"{SIGNATURE}"pid":{pid},"tid":{pid}}}"#);
        file.write_at(format!("{first:width$}{CLOSING}").as_bytes(), 0).map(|()| true)
    })?;
    Ok(is_trace.then_some(file))
}
