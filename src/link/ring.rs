//! A ring of packets and descriptors in shared memory, with one writer and one reader.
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
use crate::transport::Form;
use crate::wire::{self, ip::Protocol};
use std::sync::atomic::{AtomicU64, Ordering, fence};

const LINE: usize = 64;
pub const CAPACITY: usize = 128 * wire::MAX_PAYLOAD;
/// The stamp and a word of [`Label`].
const RECORD_HEADER: usize = 16;
const MAX_RECORD: usize = wire::MAX_HEADER + wire::local::MAX_DATA as usize;
/// A record that starts near the end runs on into this much extra room, so it never wraps.
const OVERHANG: usize = (RECORD_HEADER + MAX_RECORD).next_multiple_of(LINE);
/// Only records without data may fill this last part, so that ACKs get through a busy ring.
const RESERVE: usize = CAPACITY / 16;
/// What a record of one line holds, and of two.
const ONE_LINE: usize = LINE - RECORD_HEADER;
const TWO_LINES: usize = ONE_LINE + LINE;
const MAX_SHORT: usize = ONE_LINE + wire::local::MAX_SHORT_DATA as usize;
/// The writer takes lines from the reader's cache this far ahead, beyond those that it watches.
const WRITE_AHEAD: u64 = 8 * LINE as u64;
/// Records are shown once this many bytes of them wait.
const GROUP: u64 = 32 * LINE as u64;

/// Words of the control area, two lines apart because lines are fetched in pairs.
const READ_POSITION: usize = 0;
/// Not 0 while the reader is in the middle of a turn.
const IS_BEING_READ: usize = 1;
const READER_SLEEPS: usize = 16;
/// The highest [`Form`] that the reader takes.
const BEST_FORM: usize = 17;
const DATA: usize = 32;
/// The values of `READER_SLEEPS` besides 0. A napping reader is woken only for records that it has
/// left unread, and a watching one for each.
pub const NAPPING: u64 = 1;
pub const WATCHING: u64 = 2;

/// The size of the shared mapping.
pub const BYTES: usize = DATA * 8 + CAPACITY + OVERHANG;

type Words = [AtomicU64; BYTES / 8];
type Record = [AtomicU64; OVERHANG / 8];

/// The memory of a ring: `BYTES / 8` words, zero at first.
pub trait Memory {
    fn words(&self) -> &[AtomicU64];

    #[inline(always)]
    fn ring(&self) -> &Words {
        self.words().first_chunk().expect("the ring is mapped")
    }
}

impl Memory for crate::host::mapping::Mapping {
    #[inline(always)]
    fn words(&self) -> &[AtomicU64] {
        self.words()
    }
}

impl<M: Memory> Memory for std::sync::Arc<M> {
    #[inline(always)]
    fn words(&self) -> &[AtomicU64] {
        M::words(self)
    }
}

/// What travels with a record besides its bytes; the addresses are those of the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub protocol: Protocol,
    pub form: Form,
    pub src_port: u16,
    pub traffic_class: u8,
    pub hop_limit: u8,
}

const FORMS: [Form; 3] = [Form::Packet, Form::Descriptor, Form::Loan];

impl Label {
    #[inline(always)]
    fn pack(self, len: usize) -> u64 {
        let Self { protocol, form, src_port, traffic_class, hop_limit } = self;
        let bytes = u32::from_le_bytes([traffic_class, hop_limit, protocol as u8, form as u8]);
        len as u64 | u64::from(src_port) << 16 | u64::from(bytes) << 32
    }

    #[inline(always)]
    fn unpack(word: u64) -> Option<(Self, usize)> {
        let [.., traffic_class, hop_limit, protocol, form] = word.to_le_bytes();
        let (len, src_port) = (usize::from(word as u16), (word >> 16) as u16);
        let protocol = *Protocol::ALL.get(usize::from(protocol))?;
        let form = *FORMS.get(usize::from(form))?;
        let longest = if form == Form::Packet { wire::MAX_PACKET } else { MAX_RECORD };
        (len <= longest)
            .then_some((Self { protocol, form, src_port, traffic_class, hop_limit }, len))
    }
}

/// The words from `position` on, as many as the longest record has.
#[inline(always)]
fn record(words: &Words, position: u64) -> &Record {
    words[DATA + position as usize % CAPACITY / 8..].first_chunk().expect("there is an overhang")
}

#[inline(always)]
pub fn record_size(len: usize) -> u64 {
    ((RECORD_HEADER + len + LINE - 1) & !(LINE - 1)) as u64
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

/// Where a record is being written.
struct Place<'a>(&'a Record);

impl Place<'_> {
    #[inline(always)]
    fn part(&self, offset: usize, len: usize) -> Dest<'_> {
        assert!(offset + len <= OVERHANG - RECORD_HEADER);
        // SAFETY: that many bytes follow the header within what `record` gives, which are atomics.
        unsafe { Dest::from_raw(self.0[2..].as_ptr().cast::<u8>().cast_mut().add(offset), len) }
    }
}

/// The first line goes last, and whole.
#[inline(always)]
fn copy_lines(bytes: &[u8], len: usize, place: &Place<'_>) {
    if len > ONE_LINE {
        place.part(ONE_LINE, len - ONE_LINE).copy_from(bytes[ONE_LINE..len].into());
    }
    place.part(0, ONE_LINE).copy_from(bytes[..ONE_LINE].into());
}

pub struct Writer<M> {
    memory: M,
    state: WriterState,
}

struct WriterState {
    salt: u64,
    position: u64,
    /// The first record that the reader cannot see yet. Those behind it have their stamps.
    shown: u64,
    /// The reader's position when we last looked.
    read: u64,
    was_being_read: bool,
}

impl<M: Memory> Writer<M> {
    /// `salt` is odd, so that no stamp is zero.
    pub fn new(memory: M, salt: u64) -> Self {
        Self {
            memory,
            state: WriterState { salt, position: 0, shown: 0, read: 0, was_being_read: false },
        }
    }

    /// Appends `header` and `len` more bytes, if `fill` succeeds. Returns `None` if there is no room.
    /// [`Writer::show`] must follow the last one.
    #[inline(always)]
    pub fn push<E>(
        &mut self,
        label: Label,
        header: &[u8],
        len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), E>,
    ) -> Option<Result<(), E>> {
        let total = header.len() + len;
        let spare = if len > 0 { RESERVE } else { 0 };
        self.state.append(self.memory.ring(), label, total, spare, |place| {
            // The reader is watching the first line. Written piecemeal, it would go back and forth.
            let (mut staged, is_short) = ([0; TWO_LINES], total <= TWO_LINES);
            let mut dest =
                if is_short { staged[..total].as_mut().into() } else { place.part(0, total) };
            let head = dest.take(header.len());
            fill(dest)?;
            head.copy_from(header.into());
            if is_short {
                copy_lines(&staged, total, place);
            }
            Ok(())
        })
    }

    /// Appends the first `len` of `bytes`, which fill a line at least. Returns whether there was room.
    #[inline(always)]
    pub fn push_short(&mut self, label: Label, bytes: &[u8], len: usize) -> bool {
        let copy = |place: &Place<'_>| {
            copy_lines(bytes, len, place);
            Ok::<_, core::convert::Infallible>(())
        };
        self.state.append(self.memory.ring(), label, len, RESERVE, copy).is_some()
    }

    /// Lets a reader that is awake see all that was pushed. [`finds_reader_watching`] must follow.
    #[inline(always)]
    pub fn show(&mut self) {
        self.state.show(self.memory.ring());
    }

    /// [`Writer::show`], the fence and [`finds_reader_watching`].
    pub fn publish(&mut self) -> bool {
        self.show();
        fence(Ordering::SeqCst);
        finds_reader_watching(&self.memory)
    }

    /// Where the next record goes.
    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.state.position
    }

    /// Whether the reader is in a turn, or was at the last call and so may be between two.
    pub fn finds_reader_busy(&mut self) -> bool {
        let is_being_read = self.memory.ring()[IS_BEING_READ].load(Ordering::Relaxed) != 0;
        core::mem::replace(&mut self.state.was_being_read, is_being_read) | is_being_read
    }

    /// Returns whether the reader naps although records wait, and is ours to wake.
    pub fn finds_reader_napping(&mut self) -> bool {
        let (words, WriterState { position, read, .. }) = (self.memory.ring(), &mut self.state);
        if read != position {
            *read = words[READ_POSITION].load(Ordering::Acquire);
        }
        let flag = &words[READER_SLEEPS];
        read != position
            && flag.load(Ordering::Relaxed) == NAPPING
            && flag.swap(0, Ordering::Relaxed) != 0
    }
}

impl WriterState {
    /// `write` gets the place of the record's `len` bytes. It needs `spare` bytes of room beyond them.
    #[inline(always)]
    fn append<E>(
        &mut self,
        words: &Words,
        label: Label,
        len: usize,
        spare: usize,
        write: impl FnOnce(&Place<'_>) -> Result<(), E>,
    ) -> Option<Result<(), E>> {
        assert!(len <= MAX_RECORD);
        let (start, end) = (self.position, self.position + record_size(len));
        if end.wrapping_sub(self.read) > (CAPACITY - 2 * RESERVE) as u64 {
            self.read = words[READ_POSITION].load(Ordering::Acquire); // pairs with `release`
            if end.wrapping_sub(self.read) > (CAPACITY - spare) as u64 {
                return None;
            }
        } else {
            // Fetches as many lines for writing as are used. These have been read.
            let (lines, count) = (record(words, end + WRITE_AHEAD), (end - start) as usize / LINE);
            prefetch_for_writing(&lines[0]);
            if len > ONE_LINE {
                lines.iter().step_by(LINE / 8).take(count).for_each(prefetch_for_writing);
            }
        }
        let record = record(words, start);
        if let Err(error) = write(&Place(record)) {
            return Some(Err(error));
        }
        record[1].store(label.pack(len), Ordering::Relaxed);
        if start != self.shown {
            record[0].store(start ^ self.salt, Ordering::Relaxed);
        }
        self.position = end;
        if end - self.shown >= GROUP {
            self.show(words);
        }
        Some(Ok(()))
    }

    #[inline(always)]
    fn show(&mut self, words: &Words) {
        if self.shown != self.position {
            // Pairs with the reader's look at the stamp.
            record(words, self.shown)[0].store(self.shown ^ self.salt, Ordering::Release);
            self.shown = self.position;
        }
    }
}

/// Returns whether the reader has gone to sleep and is ours to wake.
///
/// A sequentially consistent fence must lie between [`Writer::show`] and this. It pairs with the one in
/// [`Reader::announce_sleep`]: we see the reader's flag, or it sees our record.
#[inline(always)]
pub fn finds_reader_watching(memory: &impl Memory) -> bool {
    let flag = &memory.ring()[READER_SLEEPS];
    flag.load(Ordering::Relaxed) == WATCHING && flag.swap(0, Ordering::Relaxed) != 0
}

/// Starts to take the line at a writer's `position` from the reader, who watches it.
#[inline(always)]
pub fn prefetch(memory: &impl Memory, position: u64) {
    prefetch_for_writing(&record(memory.ring(), position)[0]);
}

/// Whether the reader takes this form. Until it has the ring, it takes only packets.
#[inline(always)]
pub fn takes(memory: &impl Memory, form: Form) -> bool {
    form as u64 <= memory.ring()[BEST_FORM].load(Ordering::Relaxed)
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

    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn set_best_form(&self, form: Form) {
        self.memory.ring()[BEST_FORM].store(form as u64, Ordering::Relaxed);
    }

    #[inline(always)]
    fn next(&self) -> Option<&Record> {
        let record = record(self.memory.ring(), self.position);
        (record[0].load(Ordering::Acquire) == self.position ^ self.salt).then_some(record)
    }

    #[inline(always)]
    pub fn has_packet(&self) -> bool {
        self.next().is_some()
    }

    /// The next record, which stays until `pop`. Its start is copied to `head`.
    #[inline(always)]
    pub fn peek(
        &self,
        head: &mut [u8; wire::MAX_HEADER],
    ) -> Result<Option<(Label, Source<'_>)>, Corrupt> {
        let Some(record) = self.next() else { return Ok(None) };
        let (label, len) = Label::unpack(record[1].load(Ordering::Relaxed)).ok_or(Corrupt)?;
        // SAFETY: the longest record's bytes follow the header within `record`.
        let bytes = unsafe { Source::from_raw(record[2..].as_ptr().cast(), MAX_RECORD) };
        // A line beyond the record may be in the writer's cache.
        match head.get_mut(..ONE_LINE) {
            Some(line) if len <= ONE_LINE => bytes.read_start(line),
            _ => bytes.read_start(head),
        };
        Ok(Some((label, bytes.slice(0..len))))
    }

    #[inline(always)]
    pub fn cursor(&self) -> Cursor<'_> {
        let (words, position) = (self.memory.ring(), self.position);
        Cursor { words, salt: self.salt, position, record: record(words, position) }
    }

    /// Moves past what a cursor has released.
    #[inline(always)]
    pub fn move_to(&mut self, position: u64) {
        (self.position, self.released) = (position, position);
    }

    /// Moves past the packet that `peek` gave, which had `len` bytes.
    #[inline(always)]
    pub fn pop(&mut self, len: usize) {
        self.position += record_size(len);
        if self.position - self.released >= RESERVE as u64 {
            self.release();
        }
    }

    /// Shows the writer how far we have read.
    #[inline(always)]
    pub fn release(&mut self) {
        self.released = self.position;
        self.memory.ring()[READ_POSITION].store(self.position, Ordering::Release);
    }

    #[inline(always)]
    pub fn announce_turn(&self, is_under_way: bool) {
        self.memory.ring()[IS_BEING_READ].store(is_under_way.into(), Ordering::Relaxed);
    }

    /// `sleep` is `NAPPING`, `WATCHING` or 0. A watching reader then looks for a packet once more.
    pub fn announce_sleep(&self, sleep: u64) {
        self.memory.ring()[READER_SLEEPS].store(sleep, Ordering::Relaxed);
        if sleep == WATCHING {
            fence(Ordering::SeqCst); // see `finds_reader_watching`
        }
    }
}

/// Reads short descriptors with less ado than [`Reader::peek`].
pub struct Cursor<'a> {
    words: &'a Words,
    salt: u64,
    position: u64,
    record: &'a Record,
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    pub fn has_record(&self) -> bool {
        self.record[0].load(Ordering::Acquire) == self.position ^ self.salt
    }

    /// The bytes of the record that is there, if it is a short descriptor.
    #[inline(always)]
    pub fn short(&self) -> Option<Source<'a>> {
        const FORM_AND_LEN: u64 = 0xff << 56 | 0xffff;
        let label = self.record[1].load(Ordering::Relaxed);
        let len = (label & FORM_AND_LEN) ^ ((Form::Descriptor as u64) << 56);
        // SAFETY: the longest record's bytes follow the header within `record`.
        (len <= MAX_SHORT as u64)
            .then(|| unsafe { Source::from_raw(self.record[2..].as_ptr().cast(), len as usize) })
    }

    #[inline(always)]
    pub fn first_word(&self) -> u64 {
        self.record[2].load(Ordering::Relaxed)
    }

    /// Moves past a record of `len` bytes.
    #[inline(always)]
    pub fn advance(&mut self, len: usize) {
        self.position += record_size(len);
        self.record = record(self.words, self.position);
    }

    /// Shows the writer how far it has read. [`Reader::move_to`] must follow.
    #[inline(always)]
    pub fn release(self) -> u64 {
        self.words[READ_POSITION].store(self.position, Ordering::Release);
        self.position
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const LABEL: Label = Label {
        protocol: Protocol::UetUdp,
        form: Form::Descriptor,
        src_port: 0xc001,
        traffic_class: 2,
        hop_limit: 9,
    };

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
                let longest = [ONE_LINE, 3 * LINE, MAX_RECORD][random.usize(..3)];
                let mut packet = vec![0; random.usize(..=longest)];
                random.fill(&mut packet);
                let (header, data) = packet.split_at(random.usize(..=packet.len().min(wire::MAX_HEADER)));
                let fill = |dest: Dest<'_>| {
                    dest.copy_from(data.into());
                    Ok::<_, ()>(())
                };
                if writer.push(LABEL, header, data.len(), fill).is_some() {
                    queued.push_back(packet);
                    continue;
                }
                writer.show();
                prop_assert!(!queued.is_empty(), "an empty ring has room");
                for expected in queued.drain(..random.usize(..=queued.len())) {
                    let (mut head, len) = ([0; wire::MAX_HEADER], expected.len().min(wire::MAX_HEADER));
                    let (label, bytes) = reader.peek(&mut head).unwrap().unwrap();
                    prop_assert_eq!(&head[..len], &expected[..len]);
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
                writer.push(LABEL, &[], len, |_| Ok::<_, ()>(()));
            }
            for _ in 0..count {
                assert_eq!(reader.peek(&mut [0; wire::MAX_HEADER]).unwrap().unwrap().1.len(), len);
                reader.pop(len);
            }
        }
    }

    #[test]
    fn an_impossible_length_is_corruption() {
        let memory = memory();
        memory[DATA].store(7, Ordering::Relaxed);
        memory[DATA + 1].store(LABEL.pack(MAX_RECORD + 1), Ordering::Relaxed);
        assert_eq!(
            Reader::new(&memory[..], 7).unwrap().peek(&mut [0; wire::MAX_HEADER]).err(),
            Some(Corrupt)
        );
    }
}
