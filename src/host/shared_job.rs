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
const FORMAT: &str = "ferrule job 2";
/// The JobID, the source GID index, and the marks.
const HEADER_WORDS: usize = FIRST_MARK + MARKS;
/// A table has this many parts, and a word for each that says whether it was ever written. Reading
/// the others would make the kernel allocate their pages.
const MARKS: usize = 256;
const FIRST_MARK: usize = 2;
/// A record and its checksum.
const COPY_WORDS: usize = RECORD_WORDS + 1;
const ENTRY_WORDS: usize = 2 * COPY_WORDS;
const RECORD_WORDS: usize = 5;
/// The most devices that one exported descriptor has jobs for.
const MAX_DEVICES: usize = 64;

/// The content of one table entry; all zero at first.
pub type Record = [u64; RECORD_WORDS];

#[derive(Debug)]
pub struct SharedJob {
    device: IpAddr,
    socket: LocalSocket,
    pub table: Table,
    pub id: u32,
    pub sgid_index: u8,
    pub entries: u32,
}

/// A job's entries. It does not keep the job.
#[derive(Clone, Debug)]
pub struct Table(Arc<Mapping>);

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
        Ok(Self { device, socket, table: Table(Arc::new(table)), id, sgid_index, entries })
    }

    /// A descriptor for `import`. Without an exporter it is valid as long as it is open.
    pub fn export(&self, exporter: Option<&Exporter>) -> Result<Fd> {
        self.export_before(exporter, None)
    }

    /// One descriptor, from which each device imports its own of `jobs`.
    pub fn export_all(jobs: &[Self]) -> Result<Fd> {
        let chain = |next: Option<Fd>, job: &Self| job.export_before(None, next.as_ref()).map(Some);
        jobs.iter().rev().try_fold(None, chain)?.ok_or_else(|| error!(ENODEV, "there is no device"))
    }

    /// `next` is where other devices go on looking.
    fn export_before(&self, exporter: Option<&Exporter>, next: Option<&Fd>) -> Result<Fd> {
        let exporter = exporter.map_or("", |exporter| &exporter.name);
        let (ours, theirs) = LocalSocket::pair()?;
        let message = format!("{FORMAT}\n{}\n{exporter}", self.device);
        park(&ours, &message, &Vec::from_iter([self.socket.fd()].into_iter().chain(next)))?;
        Ok(theirs.into_fd())
    }

    pub fn import(device: IpAddr, fd: RawFd) -> Result<Self> {
        let socket = exported_socket(device, fd)?;
        let (_, parked) = socket.peek(&mut [0; 256])?;
        let table = Table(Arc::new(Mapping::open(parked.first().ok_or_else(no_room)?)?));
        let [id, sgid_index, ..] = table.0.words() else { return Err(not_a_job(fd)) };
        let (id, sgid_index) = (id.load(Relaxed) as u32, sgid_index.load(Relaxed) as u8);
        Ok(Self { device, socket, id, sgid_index, entries: table.entries(), table })
    }
}

/// The job that an exported descriptor has for `device`.
fn exported_socket(device: IpAddr, fd: RawFd) -> Result<LocalSocket> {
    let first = Fd::duplicate(fd)
        .map_err(|error| Error::system(&error, format_args!("descriptor {fd}")))?;
    let (mut next, mut owners, mut buffer) = (Some(first), Vec::new(), [0; 256]);
    while let Some(exported) = next.filter(|_| owners.len() < MAX_DEVICES) {
        let (len, fds) =
            LocalSocket::from(exported).peek(&mut buffer).map_err(|_| not_a_job(fd))?;
        let message = String::from_utf8_lossy(&buffer[..len]);
        let [FORMAT, owner, exporter] = message.split('\n').collect::<Vec<_>>()[..] else {
            return Err(not_a_job(fd));
        };
        if owner.parse() == Ok(device) {
            let is_valid = exporter.is_empty() || Prober::new()?.is_held(exporter);
            ensure!(is_valid, EIO, "the context that exported descriptor {fd} has been closed");
            return fds.into_iter().next().map(LocalSocket::from).ok_or_else(no_room);
        }
        owners.push(owner.to_string());
        next = fds.into_iter().nth(1);
    }
    bail!(EINVAL, "the job belongs to {}, not to {device}", owners.join(" and "))
}

fn not_a_job(fd: RawFd) -> Error {
    error!(EINVAL, "descriptor {fd} is not an exported job")
}

/// The kernel leaves out the descriptors that would exceed our limit.
fn no_room() -> Error {
    error!(EMFILE, "no descriptor is left for the job")
}

impl Table {
    fn entries(&self) -> u32 {
        (self.0.words().len().saturating_sub(HEADER_WORDS) / ENTRY_WORDS) as u32
    }

    /// How many entries share a mark.
    fn part_len(&self) -> u32 {
        self.entries().div_ceil(MARKS as u32)
    }

    /// The entries that may have been written, with their indices.
    pub fn written(&self) -> impl Iterator<Item = (u32, Record)> {
        let (marks, len) = (self.0.words().iter().skip(FIRST_MARK).take(MARKS), self.part_len());
        let parts = marks.zip(0..).filter(|(mark, _)| mark.load(SeqCst) != 0);
        let indices = parts.flat_map(move |(_, part)| part * len..(part + 1) * len);
        indices.map_while(|index| Some((index, self.read(index)?)))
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
        Some(Watch { table: self.0.clone(), checksum_at, checksum: checksum(&record), record })
    }

    /// Returns `None` beyond the table.
    pub fn write(&self, index: u32, record: Record) -> Option<()> {
        let entry = self.entry(index)?;
        self.0.words()[FIRST_MARK + (index / self.part_len()) as usize].store(1, SeqCst);
        for copy in entry.chunks_exact(COPY_WORDS) {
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
        self.0.words().get(start..start + ENTRY_WORDS)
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
    fn each_device_imports_its_own_job_from_one_descriptor() {
        let devices = [(); 8].map(|()| device());
        let create = |(device, id)| SharedJob::create(device, id, 0, 1, 1).unwrap();
        let exported =
            SharedJob::export_all(&Vec::from_iter(devices.into_iter().zip(0..).map(create)));
        let fd = exported.as_ref().unwrap().raw();
        for (device, id) in devices.into_iter().zip(0..) {
            assert_eq!(SharedJob::import(device, *fd).unwrap().id, id);
        }
        assert_eq!(errno(SharedJob::import(device(), *fd)), libc::EINVAL);
    }

    #[test]
    fn a_listing_has_each_written_entry_and_reads_little_else() {
        for entries in [1, 255, 257, 1000, 65536] {
            let table = SharedJob::create(device(), 1, 0, entries, 1).unwrap().table;
            assert_eq!(table.written().count(), 0);
            let mut indices = vec![0, entries / 2, entries - 1];
            indices.dedup();
            indices.iter().for_each(|&index| table.write(index, [1; 5]).unwrap());
            let found = table.written().filter(|(_, record)| *record == [1; 5]);
            assert_eq!(Vec::from_iter(found.map(|(index, _)| index)), indices);
            assert!(table.written().count() <= 3 * (entries as usize).div_ceil(MARKS));
        }
    }

    #[test]
    fn sharers_see_whole_entries_even_after_a_writer_died() {
        let device = device();
        let job = SharedJob::create(device, 1, 0, 2, 1).unwrap();
        let sharer = SharedJob::import(device, *job.export(None).unwrap().raw()).unwrap();
        let (job, sharer) = (job.table, sharer.table);
        job.write(1, [1, 2, 3, 4, 5]).unwrap();
        assert_eq!((sharer.read(0), sharer.read(2)), (Some([0; 5]), None));

        job.entry(1).unwrap()[0].store(9, SeqCst);
        assert_eq!(sharer.read(1), Some([1, 2, 3, 4, 5]));
    }
}
