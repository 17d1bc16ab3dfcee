//! The part of a job that processes share: its claims and its table.
//!
//! A job is the socket that claims its JobID. Its table and its place in the device's quota are
//! parked in that socket's queue, so all three last exactly as long as some process has it.

use super::claim::{self, Claim, Prober};
use super::fd::Fd;
use super::local::LocalSocket;
use super::mapping::Mapping;
use super::{Error, Result, bail, ensure, error};
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// Opens the message in an exported descriptor, and versions the table's layout.
const FORMAT: &str = "ferrule job 1";
/// The JobID, then the source GID index.
const HEADER_WORDS: usize = 2;
/// A record and its checksum.
const COPY_WORDS: usize = RECORD_WORDS + 1;
const ENTRY_WORDS: usize = 2 * COPY_WORDS;
const RECORD_WORDS: usize = 5;

/// The content of one table entry; all zero at first.
pub type Record = [u64; RECORD_WORDS];

#[derive(Debug)]
pub struct SharedJob {
    device: IpAddr,
    socket: LocalSocket,
    table: Arc<Mapping>,
    pub id: u32,
    pub sgid_index: u8,
    pub entries: u32,
}

/// Keeps the descriptors that were exported under it valid.
#[derive(Debug)]
pub struct Exporter {
    name: String,
    _claim: Option<Claim>,
}

impl Exporter {
    pub fn new(device: IpAddr) -> Result<Self> {
        let name = claim::name(device, format_args!("exporter/{:x}", super::random()));
        Ok(Self { _claim: Claim::take(&name)?, name })
    }
}

impl SharedJob {
    /// `limit` is the most jobs that the device may have.
    pub fn create(
        device: IpAddr,
        id: u32,
        sgid_index: u8,
        entries: u32,
        limit: u32,
    ) -> Result<Self> {
        let name = claim::name(device, format_args!("job/{id}"));
        let Some(socket) = Claim::take(&name)?.map(Claim::into_socket) else {
            bail!(EEXIST, "job {id} exists already on {device}; import it, or choose another ID");
        };
        let take_place = |place| Claim::take(&claim::name(device, format_args!("jobs/{place}")));
        let Some(place) = (0..limit).find_map(|place| take_place(place).transpose()) else {
            return Err(error!(ENOSPC, "{device} has its {limit} jobs already").expected());
        };
        let words = HEADER_WORDS + entries as usize * ENTRY_WORDS;
        let (table, file) = Mapping::create(c"ferrule-job", words * size_of::<u64>())?;
        table.words()[0].store(id.into(), Relaxed);
        table.words()[1].store(sgid_index.into(), Relaxed);
        socket.connect(&name)?;
        park(&socket, FORMAT, &[&file, place?.into_socket().fd()])?;
        Ok(Self { device, socket, table: Arc::new(table), id, sgid_index, entries })
    }

    /// A descriptor for `import`. Without an exporter it is valid as long as it is open.
    pub fn export(&self, exporter: Option<&Exporter>) -> Result<Fd> {
        let exporter = exporter.map_or("", |exporter| &exporter.name);
        let (ours, theirs) = LocalSocket::pair()?;
        let message = format!("{FORMAT}\n{}\n{exporter}", self.device);
        park(&ours, &message, &[self.socket.fd()])?;
        Ok(theirs.into_fd())
    }

    pub fn import(device: IpAddr, fd: RawFd) -> Result<Self> {
        let not_a_job = || error!(EINVAL, "descriptor {fd} is not an exported job");
        let exported = Fd::duplicate(fd)
            .map_err(|error| Error::system(&error, format_args!("descriptor {fd}")))?;
        let mut buffer = [0; 256];
        let (len, fds) = LocalSocket::from(exported).peek(&mut buffer).map_err(|_| not_a_job())?;
        let message = String::from_utf8_lossy(&buffer[..len]);
        let [FORMAT, owner, exporter] = message.split('\n').collect::<Vec<_>>()[..] else {
            return Err(not_a_job());
        };
        ensure!(owner.parse() == Ok(device), EINVAL, "the job belongs to {owner}, not to {device}");
        let is_valid = exporter.is_empty() || Prober::new()?.is_held(exporter);
        ensure!(is_valid, EIO, "the context that exported descriptor {fd} has been closed");

        // The kernel leaves out the descriptors that would exceed our limit.
        let no_room = || error!(EMFILE, "no descriptor is left for the job");
        let socket = LocalSocket::from(fds.into_iter().next().ok_or_else(no_room)?);
        let (_, parked) = socket.peek(&mut buffer)?;
        let table = Mapping::open(parked.first().ok_or_else(no_room)?)?;
        let [id, sgid_index, entries @ ..] = table.words() else { return Err(not_a_job()) };
        let (id, sgid_index) = (id.load(Relaxed) as u32, sgid_index.load(Relaxed) as u8);
        let entries = (entries.len() / ENTRY_WORDS) as u32;
        Ok(Self { device, socket, table: Arc::new(table), id, sgid_index, entries })
    }

    /// Returns `None` beyond the table.
    ///
    /// A writer may be stopped or killed at any point, so there is no lock. An entry is two copies
    /// with checksums, written one after the other: a single writer always leaves one intact.
    #[inline]
    pub fn read(&self, index: u32) -> Option<Record> {
        const TRIES: usize = 1000;
        let copies = self.entry(index)?.chunks_exact(COPY_WORDS);
        Some(copies.cycle().take(TRIES).find_map(load).unwrap_or_default())
    }

    /// Remembers what an entry holds now. `None` beyond the table.
    pub fn watch(&self, index: u32) -> Option<Watch> {
        let record = self.read(index)?;
        let checksum_at = HEADER_WORDS + index as usize * ENTRY_WORDS + RECORD_WORDS;
        Some(Watch { table: self.table.clone(), checksum_at, checksum: checksum(&record), record })
    }

    /// Returns `None` beyond the table.
    pub fn write(&self, index: u32, record: Record) -> Option<()> {
        for copy in self.entry(index)?.chunks_exact(COPY_WORDS) {
            // Writers that race can tear a copy; the last to finish sees that and mends it.
            loop {
                let values = record.into_iter().chain([checksum(&record)]);
                copy.iter().zip(values).for_each(|(word, value)| word.store(value, SeqCst));
                if load(copy).is_some() {
                    break;
                }
            }
        }
        Some(())
    }

    fn entry(&self, index: u32) -> Option<&[AtomicU64]> {
        let start = HEADER_WORDS + index as usize * ENTRY_WORDS;
        self.table.words().get(start..start + ENTRY_WORDS)
    }
}

/// An entry of a table, as it once was. It does not keep the job.
#[derive(Debug)]
pub struct Watch {
    table: Arc<Mapping>,
    checksum_at: usize,
    checksum: u64,
    pub record: Record,
}

impl Watch {
    /// A writer starts with the first copy, which counts once it has its checksum.
    #[inline(always)]
    pub fn is_unchanged(&self) -> bool {
        self.table.words().get(self.checksum_at).is_some_and(|it| it.load(SeqCst) == self.checksum)
    }
}

/// Linux counts queued descriptors for each user, on all devices and in all namespaces together.
fn park(socket: &LocalSocket, message: &str, fds: &[&Fd]) -> Result<()> {
    socket.send(message.as_bytes(), fds).map_err(|error| match error.raw_os_error() {
        Some(libc::ETOOMANYREFS) => {
            error!(EMFILE, "this user has too many descriptors in flight; raise ulimit -n")
        }
        _ => error.into(),
    })
}

#[inline]
fn load(copy: &[AtomicU64]) -> Option<Record> {
    let record = std::array::from_fn(|word| copy[word].load(SeqCst));
    (checksum(&record) == copy[RECORD_WORDS].load(SeqCst)).then_some(record)
}

/// Zero for a record of zeros, so that a new table needs no writing.
fn checksum(record: &Record) -> u64 {
    let mix =
        |sum: u64, word: u64| (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
    record.iter().copied().fold(0, mix)
}

#[cfg(test)]
mod tests {
    use super::*;
    use claim::unused_address as device;

    fn errno(outcome: Result<SharedJob>) -> i32 {
        outcome.unwrap_err().errno()
    }

    #[test]
    fn a_job_and_its_place_last_while_anyone_refers_to_it() {
        let device = device();
        let create = |id| SharedJob::create(device, id, 2, 4, 1);
        let exported = create(7).unwrap().export(None).unwrap();
        assert_eq!((errno(create(7)), errno(create(8))), (libc::EEXIST, libc::ENOSPC));

        let imported = SharedJob::import(device, *exported.raw()).unwrap();
        drop(exported);
        assert_eq!((imported.id, imported.sgid_index, imported.entries), (7, 2, 4));
        assert_eq!(errno(create(7)), libc::EEXIST);
        drop(imported);
        create(7).unwrap();
    }

    #[test]
    fn an_import_needs_a_live_exporter_on_the_same_device() {
        let (ours, other) = (device(), device());
        let (job, exporter) = (SharedJob::create(ours, 1, 0, 1, 1).unwrap(), Exporter::new(ours));
        let exported = job.export(exporter.as_ref().ok()).unwrap();
        SharedJob::import(ours, *exported.raw()).unwrap();
        assert_eq!(errno(SharedJob::import(other, *exported.raw())), libc::EINVAL);
        assert_eq!(errno(SharedJob::import(ours, *job.socket.fd().raw())), libc::EINVAL);
        assert_eq!(errno(SharedJob::import(ours, -1)), libc::EBADF);
        drop(exporter);
        assert_eq!(errno(SharedJob::import(ours, *exported.raw())), libc::EIO);
    }

    #[test]
    fn sharers_see_whole_entries_even_after_a_writer_died() {
        let device = device();
        let job = SharedJob::create(device, 1, 0, 2, 1).unwrap();
        let sharer = SharedJob::import(device, *job.export(None).unwrap().raw()).unwrap();
        job.write(1, [1, 2, 3, 4, 5]).unwrap();
        assert_eq!((sharer.read(0), sharer.read(2)), (Some([0; 5]), None));

        job.entry(1).unwrap()[0].store(9, SeqCst);
        assert_eq!(sharer.read(1), Some([1, 2, 3, 4, 5]));
    }
}
