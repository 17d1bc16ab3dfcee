//! The counters of a port, which outlast the processes that count them.
//!
//! A user has one file for each network namespace, with a record for each address and slot. A process
//! enters its counts when it closes a device, and a reader enters those of the processes that answer it.
//! Entering the same or older counts again changes nothing, so the sums never go back.
//!
//! The file is named after the namespace's inode. Linux soon gives that to another, but never while the
//! first is alive. The new one takes the file over, so files do not pile up as namespaces come and go.

use super::counters::{self, Counts};
use super::fd::Fd;
use super::publish::{self, Content};
use super::thread::{self, without_write_signals};
use super::tuning::LEDGER_WAIT;
use crate::wire::ip::gid_of;
use rustix::fs::{self, FlockOperation};
use rustix::io::{Errno, pread, pwrite};
use serde_json::{Value, json};
use std::ffi::CString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// What one process has counted since it opened a device.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    /// The device's primary one.
    pub address: IpAddr,
    pub slot: u8,
    /// In nanoseconds. It tells the holders of a slot apart.
    pub opened_at: u64,
    pub counts: Counts,
}

impl Report {
    pub fn to_json(&self) -> Value {
        let counts = counters::ALL.iter().zip(self.counts).map(|((_, name, _), n)| (*name, n));
        let (address, counts) = (self.address.to_string(), counts.collect::<Value>());
        json!({ "address": address, "slot": self.slot, "opened_at": self.opened_at, "counts": counts })
    }

    pub fn from_json(value: &Value) -> Option<Self> {
        let count = |index: usize| value["counts"][counters::ALL[index].1].as_u64().unwrap_or(0);
        Some(Self {
            address: value["address"].as_str()?.parse().ok()?,
            slot: value["slot"].as_u64()?.try_into().ok()?,
            opened_at: value["opened_at"].as_u64()?,
            counts: std::array::from_fn(count),
        })
    }
}

#[derive(Clone, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    /// Of the namespace.
    cookie: u64,
    gid: [u8; 16],
    slot: u64,
    /// Of the slot's latest holder.
    opened_at: u64,
    latest: Counts,
    /// The sums of its earlier holders.
    earlier: Counts,
}

impl Record {
    fn enter(&mut self, report: &Report) {
        if report.opened_at > self.opened_at {
            (self.earlier, self.latest, self.opened_at) = (self.sum(), [0; _], report.opened_at);
        }
        if report.opened_at == self.opened_at {
            self.latest = std::array::from_fn(|it| self.latest[it].max(report.counts[it]));
        }
    }

    fn sum(&self) -> Counts {
        add(self.earlier, self.latest)
    }
}

fn add(one: Counts, other: Counts) -> Counts {
    std::array::from_fn(|index| one[index].saturating_add(other[index]))
}

/// The file, locked.
pub struct Ledger {
    file: Fd,
    cookie: u64,
    records: Vec<Record>,
}

struct EmptyFolder;

impl Content for EmptyFolder {
    fn write(&self, folder: &Path) -> io::Result<()> {
        // A rename would replace a folder that is empty, even while another process enters it.
        std::fs::create_dir(folder).and_then(|()| std::fs::write(folder.join("keep"), ""))
    }

    fn is_whole(&self, _: &Path) -> bool {
        true
    }
}

impl Ledger {
    pub fn open() -> io::Result<Self> {
        let folder = publish::publish("counters", &EmptyFolder, &publish::places());
        Self::open_at(&folder.map_err(io::Error::other)?.join(file_name()), namespace_cookie()?)
    }

    fn open_at(path: &Path, cookie: u64) -> io::Result<Self> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        let file = Fd::open(&path, libc::O_RDWR | libc::O_CREAT | libc::O_NOFOLLOW, 0o600)?;
        let lock = || fs::flock(file.verified(), FlockOperation::NonBlockingLockExclusive);
        if !thread::wait_until(LEDGER_WAIT, || lock() != Err(Errno::WOULDBLOCK)) {
            return Err(Errno::BUSY.into());
        }
        let count = file.status()?.st_size as usize / size_of::<Record>();
        let mut records = vec![Record::new_zeroed(); count];
        pread(file.verified(), records.as_mut_bytes(), 0)?;
        if records.iter().any(|record| record.cookie != cookie) {
            fs::ftruncate(file.verified(), 0)?;
            records.clear();
        }
        Ok(Self { file, cookie, records })
    }

    pub fn enter(&mut self, report: &Report) -> io::Result<()> {
        let (gid, slot) = (gid_of(report.address), report.slot.into());
        let known = self.records.iter().position(|it| (it.gid, it.slot) == (gid, slot));
        let index = known.unwrap_or_else(|| {
            self.records.push(Record { cookie: self.cookie, gid, slot, ..Record::new_zeroed() });
            self.records.len() - 1
        });
        let record = &mut self.records[index];
        record.enter(report);
        let offset = (index * size_of::<Record>()) as u64;
        match without_write_signals(|| pwrite(self.file.verified(), record.as_bytes(), offset))? {
            len if len == size_of::<Record>() => Ok(()),
            _ => Err(Errno::NOSPC.into()),
        }
    }

    /// Over the addresses that are `wanted`.
    pub fn sum(&self, wanted: impl Fn(IpAddr) -> bool) -> Counts {
        let is_wanted = |record: &&Record| wanted(Ipv6Addr::from(record.gid).to_canonical());
        self.records.iter().filter(is_wanted).map(Record::sum).fold([0; _], add)
    }
}

/// Differs between boots, layouts of a record and the network namespaces that are alive.
fn file_name() -> String {
    let mut hasher = DefaultHasher::new();
    size_of::<Record>().hash(&mut hasher);
    counters::ALL.iter().for_each(|(_, name, _)| name.hash(&mut hasher));
    std::fs::read("/proc/sys/kernel/random/boot_id").ok().hash(&mut hasher);
    Path::new("/proc/thread-self/ns/net").metadata().ok().map(|it| it.ino()).hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// It is never reused. Before Linux 5.14 there is none, and a namespace goes on from another's sums.
fn namespace_cookie() -> io::Result<u64> {
    let socket = Fd::socket(libc::AF_UNIX, libc::SOCK_DGRAM, 0)?;
    Ok(socket.option(libc::SOL_SOCKET, libc::SO_NETNS_COOKIE).unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_may_come_twice_and_late() {
        let mut record = Record::new_zeroed();
        for (opened_at, count, sum) in [(1, 5, 5), (1, 9, 9), (1, 7, 9), (2, 3, 12), (1, 9, 12)] {
            let address = [127, 0, 0, 1].into();
            let report = Report { address, slot: 0, opened_at, counts: [count; _] };
            record.enter(&Report::from_json(&report.to_json()).unwrap());
            assert_eq!(record.sum(), [sum; _]);
        }
    }

    #[test]
    fn a_new_namespace_takes_the_file_over() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let sum_after = |cookie, slot| {
            let address = [127, 0, 0, 1].into();
            let report = Report { address, slot, opened_at: 1, counts: [1; _] };
            Ledger::open_at(file.path(), cookie).unwrap().enter(&report).unwrap();
            Ledger::open_at(file.path(), cookie).unwrap().sum(|_| true)[0]
        };
        assert_eq!([sum_after(7, 0), sum_after(7, 1), sum_after(8, 2)], [1, 2, 1]);
    }
}
