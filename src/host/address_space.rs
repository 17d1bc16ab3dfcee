//! What the kernel says about this process's memory.
//!
//! Nothing here allocates or takes a lock, since an allocator may be calling through a hook.

use super::fd::syscall;
use rustix::fs::{self, Mode, OFlags};
use std::ffi::CStr;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub fn page_size() -> usize {
    // SAFETY: the call takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The whole pages that `range` touches.
pub fn pages_of(range: &Range<usize>) -> Range<usize> {
    let mask = page_size() - 1;
    range.start & !mask..range.end.saturating_add(mask) & !mask
}

/// Faults the pages in, as pinning would. Fails where an access would raise a signal. Its error is
/// `Unsupported` before Linux 5.14, and where the advice is accepted and ignored, as by qemu-user.
pub fn populate(range: &Range<usize>, write: bool) -> io::Result<()> {
    static IS_HEEDED: AtomicBool = AtomicBool::new(false);
    let advice = if write { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: this advice changes no byte and no mapping.
    let advise =
        |pages: Range<usize>| unsafe { syscall!(SYS_madvise, pages.start, pages.len(), advice) };
    if !IS_HEEDED.load(Relaxed) {
        // Nothing is mapped at address zero.
        if !advise(0..page_size()).is_err_and(|error| error.raw_os_error() == Some(libc::ENOMEM)) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        IS_HEEDED.store(true, Relaxed);
    }
    // The very last page has no end address.
    let pages = Some(pages_of(range)).filter(|pages| pages.end >= range.end);
    advise(pages.ok_or(io::Error::from_raw_os_error(libc::ENOMEM))?).map(drop)
}

/// Whether the memory map has all of `range`, with the right. `None` without `/proc`.
pub fn is_mapped(range: &Range<usize>, write: bool) -> Option<bool> {
    let mut covered = range.start;
    for_each_area(range, |area| {
        if area.range.start == covered && area.is_readable && (area.is_writable || !write) {
            covered = area.range.end;
        }
    })
    .ok()?;
    Some(covered == range.end)
}

/// A line of `/proc/self/maps`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Area {
    pub range: Range<usize>,
    pub is_readable: bool,
    pub is_writable: bool,
    pub is_shared: bool,
    /// Of its mapping's start, in the file.
    pub offset: u64,
    pub inode: u64,
}

impl Area {
    /// `line` may be cut short in its path.
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ').map(|field| str::from_utf8(field).ok());
        let ((from, to), rights) = (fields.next()??.split_once('-')?, fields.next()??);
        let address = |text| usize::from_str_radix(text, 16).ok();
        Some(Self {
            range: address(from)?..address(to)?,
            is_readable: rights.contains('r'),
            is_writable: rights.contains('w'),
            is_shared: rights.contains('s'),
            offset: u64::from_str_radix(fields.next()??, 16).ok()?,
            inode: fields.nth(1)??.parse().ok()?,
        })
    }
}

/// Shows `visit` the parts of `range` that are mapped, in order. Fails without `/proc`.
pub fn for_each_area(range: &Range<usize>, mut visit: impl FnMut(Area)) -> io::Result<()> {
    // That of `self` is empty once the main thread has exited.
    let maps = ProcFile::open(c"/proc/thread-self/maps")?;
    let (mut buffer, mut offset) = ([0; 1024], 0);
    let mut line = arrayvec::ArrayVec::<u8, 96>::new();
    while let len @ 1.. = maps.read_at(offset, &mut buffer)? {
        offset += len;
        for &byte in &buffer[..len] {
            if byte != b'\n' {
                let _ = line.try_push(byte);
                continue;
            }
            let area = Area::parse(&line.take()).ok_or(io::ErrorKind::InvalidData)?;
            let part = area.range.start.max(range.start)..area.range.end.min(range.end);
            if area.range.start >= range.end {
                return Ok(());
            } else if !part.is_empty() {
                visit(Area { range: part, ..area });
            }
        }
    }
    Ok(())
}

/// Whether the page is mapped and in memory.
pub fn is_resident(page: usize) -> bool {
    let mut state = 0u8;
    // SAFETY: the kernel writes one byte for one page.
    unsafe { syscall!(SYS_mincore, page, 1, &raw mut state) }.is_ok() && state & 1 == 1
}

/// Shows `visit` each of the anonymous `pages` that has no content, in memory or in swap.
pub fn for_each_empty_page(pages: Range<usize>, mut visit: impl FnMut(usize)) {
    const SWAPPED: u64 = 1 << 62;
    let (size, mut pagemap) = (page_size(), None);
    for page in pages.step_by(size).filter(|&page| !is_resident(page)) {
        let mut entry = [0; size_of::<u64>()];
        let pagemap = pagemap.get_or_insert_with(|| ProcFile::open(c"/proc/thread-self/pagemap"));
        if let Ok(pagemap) = pagemap {
            let _ = pagemap.read_at(page / size * entry.len(), &mut entry);
        }
        // It may have come back from swap between the two questions.
        if u64::from_ne_bytes(entry) & SWAPPED == 0 && !is_resident(page) {
            visit(page);
        }
    }
}

/// Not an `Fd`, which waits for a `fork` that may be waiting for the allocator that called us.
/// An `OwnedFd` that was dropped would close through libc.
struct ProcFile(ManuallyDrop<OwnedFd>);

impl ProcFile {
    fn open(path: &CStr) -> io::Result<Self> {
        let file = fs::openat(fs::CWD, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self(ManuallyDrop::new(file)))
    }

    fn read_at(&self, offset: usize, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::pread(&*self.0, buffer, offset as u64)?)
    }
}

impl Drop for ProcFile {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        let _ = unsafe { syscall!(SYS_close, self.0.as_raw_fd()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_area_is_read_whatever_its_path() {
        let area = Area::parse(b"7f00-8f00 r--s 00001000 fe:01 42    /a b\xff").unwrap();
        let rights = (area.is_readable, area.is_writable, area.is_shared);
        assert_eq!(area.offset, 0x1000);
        assert_eq!((area.range, rights, area.inode), (0x7f00..0x8f00, (true, false, true), 42));
    }
}
