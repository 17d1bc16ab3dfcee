//! The ring's fuzz target: both ends at work, while a third party writes to their memory.

use super::*;
use crate::transport::fuzz::Script;

const SALT: u64 = 0x9e37_79b9_7f4a_7c15;
const LABEL: Label = Label {
    protocol: Protocol::Roce,
    form: Form::Descriptor,
    src_port: 1,
    traffic_class: 0,
    hop_limit: 1,
};
/// Words after the ring, which no push may change and no packet may include.
const GUARD_WORDS: usize = 1024;
const GUARD: u64 = u64::from_ne_bytes([0xa5; 8]);

impl Memory for &[AtomicU64] {
    fn words(&self) -> &[AtomicU64] {
        self
    }
}

pub fn run(input: &[u8]) {
    let script = &mut Script(input);
    let mut memory = Vec::new();
    memory.resize_with(BYTES / 8, AtomicU64::default);
    memory.resize_with(BYTES / 8 + GUARD_WORDS, || GUARD.into());
    let (words, guard) = memory.split_at(BYTES / 8);
    let mut writer = Writer::new(words, SALT);
    let mut reader = Reader::new(words, SALT).unwrap();

    // Near the end of a lap, where records overhang.
    let start = (CAPACITY * (1 + script.below(4)) - LINE * script.below(256)) as u64;
    writer.state = WriterState { position: start, shown: start, read: start, ..writer.state };
    (reader.position, reader.released) = (start, start);

    while !script.is_over() {
        let ahead = reader.position + (LINE * script.below(4)) as u64;
        match script.below(10) {
            0 | 1 => {
                writer.push(LABEL, &[], script.below(MAX_RECORD + 1), |dest| {
                    dest.zero();
                    Ok::<_, ()>(())
                });
                if script.below(2) == 0 {
                    writer.publish();
                    writer.finds_reader_busy();
                    writer.finds_reader_napping();
                }
            }
            2..5 => {
                if let Ok(Some((_, bytes))) = reader.peek(&mut [0; wire::MAX_HEADER]) {
                    let (len, at) =
                        (bytes.len(), record(words.ring(), reader.position)[0].as_ptr());
                    assert!(len <= MAX_RECORD && bytes.to_vec().len() == len);
                    assert!(at.addr() + RECORD_HEADER + len <= guard.as_ptr().addr());
                    reader.pop(len);
                } else {
                    reader.announce_sleep(WATCHING);
                }
            }
            5 => {
                let record = record(words.ring(), ahead);
                record[0].store(ahead ^ SALT, Ordering::Relaxed);
                record[1].store(script.word() & !(0xfcfc << 48 | 0x8000), Ordering::Relaxed);
            }
            6 => {
                record(words.ring(), ahead)[script.below(2)].store(script.word(), Ordering::Relaxed)
            }
            7 => {
                let len = script.below(MAX_SHORT + 1);
                writer.push_short(LABEL, &[0; MAX_SHORT], len);
                if script.flag() {
                    writer.show();
                }
            }
            8 => {
                let mut cursor = reader.cursor();
                while let Some(bytes) = cursor.has_record().then(|| cursor.short()).flatten() {
                    assert!(bytes.len() <= MAX_SHORT && bytes.to_vec().len() == bytes.len());
                    cursor.advance(bytes.len());
                }
                let position = cursor.release();
                reader.move_to(position);
            }
            _ => words[script.below(DATA)].store(script.word(), Ordering::Relaxed),
        }
    }
    assert!(guard.iter().all(|word| word.load(Ordering::Relaxed) == GUARD));
}

#[test]
fn a_damaged_ring_does_no_harm() {
    crate::transport::fuzz::replay("ring", run);
}
