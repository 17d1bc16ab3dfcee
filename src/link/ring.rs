//! A ring of packets in shared memory, with one writer and one reader.
//!
//! The reader watches the place of the next record rather than an index, so a short packet costs
//! one cache line. A record starts on a line with a stamp, written last, that is its position
//! XOR a random salt: stale payload from an earlier lap cannot pass for it. Short records that are
//! written together are shown together, since a reader at the writer's heels would take each line
//! away from it.
//!
//! The other process is not trusted. Each side keeps its own position, and the reader checks a
//! private copy of each length.

#[cfg(any(test, fuzzing))]
pub mod fuzz;

use crate::memory::{Dest, Source};
use crate::wire::{self, ip::Protocol};
use std::sync::atomic::{AtomicU64, Ordering, fence};

const LINE: usize = 64;
pub const CAPACITY: usize = 128 * wire::MAX_PAYLOAD;
/// The stamp and a word of [`Label`].
const RECORD_HEADER: usize = 16;
const MAX_PACKET: usize = wire::MAX_HEADER + wire::MAX_PAYLOAD;
/// A record that starts near the end runs on into this much extra room, so it never wraps.
const OVERHANG: usize = (RECORD_HEADER + MAX_PACKET).next_multiple_of(LINE);
/// Only packets of one line may fill this last part, so that ACKs get through a busy ring.
const RESERVE: usize = CAPACITY / 16;
const SHORT_PACKET: usize = 2 * LINE - RECORD_HEADER;
/// The writer takes lines from the reader's cache this far ahead, beyond those that it watches.
const WRITE_AHEAD: u64 = 8 * LINE as u64;
/// Records are shown once this many bytes of them wait.
const GROUP: u64 = 32 * LINE as u64;

/// Words of the control area, two lines apart because lines are fetched in pairs.
const READ_POSITION: usize = 0;
const READER_SLEEPS: usize = 16;
const DATA: usize = 32;
/// The values of `READER_SLEEPS` besides 0. A napping reader is woken only for records that it has
/// left unread, and a watching one for each.
pub const NAPPING: u64 = 1;
pub const WATCHING: u64 = 2;

/// The size of the shared mapping.
pub const BYTES: usize = DATA * 8 + CAPACITY + OVERHANG;

/// The memory of a ring: `BYTES / 8` words, zero at first.
pub trait Memory {
    fn words(&self) -> &[AtomicU64];
}

impl Memory for crate::host::mapping::Mapping {
    #[inline]
    fn words(&self) -> &[AtomicU64] {
        self.words()
    }
}

/// What travels with a packet besides its bytes; the addresses are those of the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub protocol: Protocol,
    pub src_port: u16,
    pub traffic_class: u8,
    pub hop_limit: u8,
}

impl Label {
    #[inline]
    fn pack(self, len: usize) -> u64 {
        let ([len0, len1], [port0, port1]) =
            ((len as u16).to_le_bytes(), self.src_port.to_le_bytes());
        u64::from_le_bytes([
            len0,
            len1,
            port0,
            port1,
            self.traffic_class,
            self.hop_limit,
            self.protocol as u8,
            0,
        ])
    }

    #[inline]
    fn unpack(word: u64) -> Option<(Self, usize)> {
        let [len0, len1, port0, port1, traffic_class, hop_limit, protocol, _] = word.to_le_bytes();
        let (len, src_port) =
            (u16::from_le_bytes([len0, len1]).into(), u16::from_le_bytes([port0, port1]));
        let protocol = *Protocol::ALL.get(usize::from(protocol))?;
        (len <= MAX_PACKET).then_some((Self { protocol, src_port, traffic_class, hop_limit }, len))
    }
}

/// The words of the record at `position`, if it held `len` bytes.
#[inline]
fn record(words: &[AtomicU64], position: u64, len: usize) -> &[AtomicU64] {
    &words[DATA + position as usize % CAPACITY / 8..][..(RECORD_HEADER + len).div_ceil(8)]
}

#[inline]
pub fn record_size(len: usize) -> u64 {
    (RECORD_HEADER + len).next_multiple_of(LINE) as u64
}

#[inline]
fn prefetch_for_writing(word: &AtomicU64) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no effect that a program can see.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) word, options(nostack, readonly, preserves_flags));
    }
    let _ = word;
}

pub struct Writer<M> {
    memory: M,
    salt: u64,
    position: u64,
    /// The first record that the reader cannot see yet. Those behind it have their stamps.
    shown: u64,
    /// The reader's position when we last looked.
    read: u64,
}

impl<M: Memory> Writer<M> {
    /// `salt` is odd, so that no stamp is zero.
    pub fn new(memory: M, salt: u64) -> Self {
        Self { memory, salt, position: 0, shown: 0, read: 0 }
    }

    /// Appends a packet of `len` bytes, if `fill` succeeds. Returns `None` if there is no room.
    /// [`Writer::publish`] must follow the last one.
    #[inline]
    pub fn push<E>(
        &mut self,
        label: Label,
        len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), E>,
    ) -> Option<Result<(), E>> {
        let (words, size) = (self.memory.words(), record_size(len));
        let room = if size > LINE as u64 { CAPACITY - RESERVE } else { CAPACITY };
        let fits = |read: u64| (self.position + size).wrapping_sub(read) <= room as u64;
        if !fits(self.read.wrapping_sub(RESERVE as u64)) {
            self.read = words[READ_POSITION].load(Ordering::Acquire); // pairs with `release`
            if !fits(self.read) {
                return None;
            }
        }
        let record = record(words, self.position, len);
        // SAFETY: `len` bytes follow the header within `record`, which consists of atomics.
        let place = unsafe { Dest::from_raw(record[2..].as_ptr().cast_mut().cast(), len) };
        let filled = if len <= SHORT_PACKET {
            // The reader is watching this line. Written piecemeal, it would go back and forth.
            let mut packet = [0; SHORT_PACKET];
            fill(packet[..len].as_mut().into()).map(|()| place.copy_from(packet[..len].into()))
        } else {
            fill(place)
        };
        if filled.is_ok() {
            record[1].store(label.pack(len), Ordering::Relaxed);
            if self.position != self.shown {
                record[0].store(self.position ^ self.salt, Ordering::Relaxed);
            }
            self.position += size;
            if self.position - self.shown >= GROUP {
                self.show();
            }
            self.take_ahead(size);
        }
        Some(filled)
    }

    /// Lets a reader that is awake see all that was pushed.
    #[inline]
    fn show(&mut self) {
        if self.shown != self.position {
            let stamp = &record(self.memory.words(), self.shown, 0)[0];
            stamp.store(self.shown ^ self.salt, Ordering::Release); // pairs with `has_packet`
            self.shown = self.position;
        }
    }

    /// Fetches as many lines for writing as were just used, unless they are yet to be read.
    #[inline]
    fn take_ahead(&self, size: u64) {
        let start = self.position + WRITE_AHEAD;
        if (start + size).wrapping_sub(self.read) <= CAPACITY as u64 {
            let lines = record(self.memory.words(), start, size as usize - RECORD_HEADER);
            lines.iter().step_by(LINE / 8).for_each(prefetch_for_writing);
        }
    }

    /// Shows all that was pushed. Returns whether the reader has gone to sleep and is ours to wake.
    #[inline]
    pub fn publish(&mut self) -> bool {
        self.show();
        // Pairs with the fence in `announce_sleep`: we see its flag, or it sees our record.
        fence(Ordering::SeqCst);
        let flag = &self.memory.words()[READER_SLEEPS];
        flag.load(Ordering::Relaxed) == WATCHING && flag.swap(0, Ordering::Relaxed) != 0
    }

    /// Returns whether the reader naps although records wait, and is ours to wake.
    pub fn finds_reader_napping(&mut self) -> bool {
        let words = self.memory.words();
        if self.read != self.position {
            self.read = words[READ_POSITION].load(Ordering::Acquire);
        }
        let flag = &words[READER_SLEEPS];
        self.read != self.position
            && flag.load(Ordering::Relaxed) == NAPPING
            && flag.swap(0, Ordering::Relaxed) != 0
    }
}

/// A record with an impossible label. Nothing after it can be trusted.
#[derive(Debug, PartialEq, Eq)]
pub struct Corrupt;

pub struct Reader<M> {
    memory: M,
    salt: u64,
    position: u64,
    released: u64,
}

impl<M: Memory> Reader<M> {
    /// Returns `None` if the memory has the wrong size.
    pub fn new(memory: M, salt: u64) -> Option<Self> {
        (memory.words().len() == BYTES / 8).then_some(Self {
            memory,
            salt,
            position: 0,
            released: 0,
        })
    }

    #[inline]
    pub fn has_packet(&self) -> bool {
        let stamp = record(self.memory.words(), self.position, 0)[0].load(Ordering::Acquire);
        stamp == self.position ^ self.salt
    }

    /// The next packet, which stays until `pop`.
    #[inline]
    pub fn peek(&self) -> Result<Option<(Label, Source<'_>)>, Corrupt> {
        if !self.has_packet() {
            return Ok(None);
        }
        let words = self.memory.words();
        let word = record(words, self.position, 0)[1].load(Ordering::Relaxed);
        let (label, len) = Label::unpack(word).ok_or(Corrupt)?;
        let bytes = record(words, self.position, len)[2..].as_ptr();
        // SAFETY: `record` has checked that `len` bytes follow the header.
        Ok(Some((label, unsafe { Source::from_raw(bytes.cast(), len) })))
    }

    /// Moves past the packet that `peek` gave, which had `len` bytes.
    #[inline]
    pub fn pop(&mut self, len: usize) {
        self.position += record_size(len);
        if self.position - self.released >= RESERVE as u64 {
            self.release();
        }
    }

    /// Shows the writer how far we have read.
    #[inline]
    pub fn release(&mut self) {
        self.released = self.position;
        self.memory.words()[READ_POSITION].store(self.position, Ordering::Release);
    }

    /// `sleep` is `NAPPING`, `WATCHING` or 0. A watching reader then looks for a packet once more.
    pub fn announce_sleep(&self, sleep: u64) {
        self.memory.words()[READER_SLEEPS].store(sleep, Ordering::Relaxed);
        if sleep == WATCHING {
            fence(Ordering::SeqCst); // pairs with `publish`
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const LABEL: Label =
        Label { protocol: Protocol::UetUdp, src_port: 0xc001, traffic_class: 2, hop_limit: 9 };

    fn memory() -> Vec<AtomicU64> {
        (0..BYTES / 8).map(|_| AtomicU64::new(0)).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(8))]

        #[test]
        fn packets_come_out_whole_and_in_order_over_many_laps(seed: u64) {
            let (memory, mut random) = (memory(), fastrand::Rng::with_seed(seed));
            let mut writer = Writer::new(&memory[..], seed | 1);
            let mut reader = Reader::new(&memory[..], seed | 1).unwrap();
            let mut queued = std::collections::VecDeque::new();
            for _ in 0..5000 {
                let packet = vec![random.u8(..); random.usize(..=MAX_PACKET)];
                let fill = |dest: Dest<'_>| {
                    dest.copy_from(packet[..].into());
                    Ok::<_, ()>(())
                };
                if writer.push(LABEL, packet.len(), fill).is_some() {
                    queued.push_back(packet);
                    continue;
                }
                writer.publish();
                prop_assert!(!queued.is_empty(), "an empty ring has room");
                for expected in queued.drain(..random.usize(..=queued.len())) {
                    let (label, bytes) = reader.peek().unwrap().unwrap();
                    prop_assert!(label == LABEL && bytes.to_vec() == expected);
                    reader.pop(expected.len());
                }
                prop_assert_eq!(reader.has_packet(), !queued.is_empty());
            }
        }
    }

    #[test]
    fn short_packets_are_shown_in_groups_and_a_long_one_at_once() {
        let memory = memory();
        let (mut writer, mut reader) =
            (Writer::new(&memory[..], 7), Reader::new(&memory[..], 7).unwrap());
        for (count, len) in [(GROUP / LINE as u64, 8), (1, wire::MAX_PAYLOAD)] {
            for _ in 0..count {
                assert!(!reader.has_packet());
                writer.push(LABEL, len, |_| Ok::<_, ()>(()));
            }
            for _ in 0..count {
                assert_eq!(reader.peek().unwrap().unwrap().1.len(), len);
                reader.pop(len);
            }
        }
    }

    #[test]
    fn an_impossible_length_is_corruption() {
        let memory = memory();
        memory[DATA].store(7, Ordering::Relaxed);
        memory[DATA + 1].store(LABEL.pack(MAX_PACKET + 1), Ordering::Relaxed);
        assert_eq!(Reader::new(&memory[..], 7).unwrap().peek().err(), Some(Corrupt));
    }
}
