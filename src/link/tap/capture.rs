//! Writing a process's packets to a pcap file.
//!
//! Each packet is one `write`, so the file is whole whenever the process ends. Frames are Linux
//! "cooked" ones, as from `tcpdump -i any`: they tell the direction and need no MAC addresses.

use crate::host::file::{self, File};
use crate::host::fork::PerProcess;
use crate::host::log::warning;
use crate::host::sync::Mutex;
use crate::link::socket::checksum;
use crate::transport::Packet;
use crate::wire::ip::Envelope;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

const MAGIC_NANOSECONDS: u32 = 0xa1b2_3c4d;
const VERSION_2_4: u32 = 4 << 16 | 2;
const SNAP_LEN: u32 = 1 << 16;
const LINKTYPE_LINUX_SLL: u32 = 113;
/// A packet for someone else may be another user's, so only its BTH or PDS header is kept.
const STRAY_LEN: usize = 12;

#[derive(Clone, Copy)]
enum Direction {
    Received = libc::PACKET_HOST as isize,
    Sent = libc::PACKET_OUTGOING as isize,
}

#[derive(Default)]
pub struct Capture {
    wanted: PathBuf,
    /// Opened for the first packet, so that a process with no traffic leaves the name to others.
    file: Option<File>,
    has_failed: bool,
}

impl Capture {
    /// All devices of a process share one file.
    pub fn of_process(path: &Path) -> &'static Mutex<Self> {
        static CAPTURE: PerProcess<Mutex<Capture>> = PerProcess::new();
        CAPTURE.get().lock().wanted = path.into();
        CAPTURE.get()
    }

    /// `sealed` has its trailer.
    pub fn sent(&mut self, envelope: &Envelope, ip_id: u16, sealed: &[u8]) {
        self.record(Direction::Sent, envelope, ip_id, sealed, sealed.len());
    }

    /// The link has checked and removed the trailer, so it is made again, for an IPv4 id of 0.
    pub fn received(&mut self, Packet { envelope, bytes, .. }: &Packet<'_>, is_for_us: bool) {
        let sealed = checksum::sealed(envelope, bytes.to_vec());
        let kept = if is_for_us { sealed.len() } else { STRAY_LEN.min(sealed.len()) };
        self.record(Direction::Received, envelope, 0, &sealed, kept);
    }

    /// Only the first `kept` bytes of `sealed` go into the file.
    fn record(
        &mut self,
        direction: Direction,
        envelope: &Envelope,
        ip_id: u16,
        sealed: &[u8],
        kept: usize,
    ) {
        if self.has_failed {
            return;
        }
        let ethertype = if envelope.dst.is_ipv4() { libc::ETH_P_IP } else { libc::ETH_P_IPV6 };
        let cooked = [direction as u16, libc::ARPHRD_NONE, 0, 0, 0, 0, 0, ethertype as u16];
        // As on the wire, only IPv6 demands UDP's checksum.
        let framing = if envelope.dst.is_ipv6() {
            envelope.checked_framing(sealed)
        } else {
            envelope.framing(sealed.len())
        };
        let frame = [
            cooked.map(u16::to_be_bytes).as_flattened(),
            &envelope.ip_header(sealed.len(), ip_id),
            &framing,
            &sealed[..kept],
        ]
        .concat();
        let (time, len) = (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), frame.len());
        let whole = len + sealed.len() - kept;
        let header = [time.as_secs() as u32, time.subsec_nanos(), len as u32, whole as u32];
        let record = [header.map(u32::to_le_bytes).as_flattened(), &frame].concat();
        if let Err(error) = self.file().and_then(|file| file.append(&record)) {
            let path = self.wanted.display();
            warning!("FERRULE_PCAP (--pcap): cannot write {path}, so the capture ends: {error}");
            (self.file, self.has_failed) = (None, true);
        }
    }

    fn file(&mut self) -> io::Result<&mut File> {
        let file = self.file.take().map_or_else(|| create(&self.wanted), Ok)?;
        Ok(self.file.insert(file))
    }
}

/// Takes `a.pcap` or else `a.<pid>.pcap`, and never a file with content.
fn create(wanted: &Path) -> io::Result<File> {
    for path in file::alternatives(wanted, file::tags()) {
        let Some(mut file) = File::take_private(&path)? else { continue };
        if path != wanted {
            warning!("capturing to {}, since {} is taken", path.display(), wanted.display());
        }
        let header = [MAGIC_NANOSECONDS, VERSION_2_4, 0, 0, SNAP_LEN, LINKTYPE_LINUX_SLL];
        file.append(header.map(u32::to_le_bytes).as_flattened())?;
        return Ok(file);
    }
    Err(io::ErrorKind::AlreadyExists.into())
}
