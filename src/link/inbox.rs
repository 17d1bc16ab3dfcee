//! Everything that packets for this process arrive on.

use super::ring::{self, Corrupt};
use super::socket::{Port, SocketReader};
use super::{ShortReader, Sleep};
use crate::host::counters::{Counter, Counters, OwnedShard};
use crate::host::log::warning;
use crate::host::mapping::Mapping;
use crate::memory::{Lender, Loan};
use crate::transport::{Form, Packet, RingId, Short};
use crate::wire::ip::Envelope;
use crate::wire::{self, local};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The most bytes that one ring gives in one turn. A lone writer should get its ACKs early, so that
/// it keeps copying. Each of many may have to be woken, which should be worth a whole window.
const LONE_TURN: u64 = ring::CAPACITY as u64 / 4;
const WHOLE_RING: u64 = ring::CAPACITY as u64;
/// In a turn a packet counts for at least this, since a short one takes time too.
const LEAST_BYTES: u64 = 2048;

/// As many short descriptors as a lone writer's turn has packets.
const SHORT_TURN: u64 = LONE_TURN / LEAST_BYTES;

pub struct Ring {
    /// The control plane's name for the connection that it came on.
    pub caller: usize,
    pub id: RingId,
    pub reader: ring::Reader<Mapping>,
    pub src: IpAddr,
    pub dst: IpAddr,
    /// The best that we take from it.
    pub best_form: Form,
    /// The best that we ask its writer for, unless we ask for packets just now.
    pub offered: Form,
    pub asks_for_packets: bool,
    pub lender: Option<Arc<Lender>>,
    /// Its writer has gone, or it is corrupt. It is removed once it is empty.
    pub closed: bool,
    pub counters: &'static Counters,
    /// The reader's position when its bytes were last counted.
    pub counted: u64,
}

/// Polls read only the sockets that are active, so that those which are not in use cost them no
/// system calls. The progress thread always waits for the others.
struct Socket {
    reader: SocketReader,
    is_active: bool,
    /// Since the last nap began.
    had_packets: bool,
}

#[derive(Default)]
pub struct Inbox {
    rings: Vec<Ring>,
    sockets: Vec<Socket>,
    /// When rings last had packets, more than one had.
    has_many_writers: bool,
    has_active_socket: bool,
    counters: OwnedShard,
}

impl Inbox {
    /// Gives `deliver` a turn's packets from each ring and active socket, and returns whether there
    /// were any. `reads_all` includes the other sockets.
    #[inline]
    pub fn drain(&mut self, reads_all: bool, deliver: &mut impl FnMut(&Packet<'_>)) -> bool {
        let mut writers = 0;
        for ring in self.rings.iter_mut().filter(|ring| ring.reader.has_packet()) {
            let turn = if self.has_many_writers { WHOLE_RING } else { LONE_TURN };
            writers += usize::from(ring.drain(turn, true, &mut self.counters, deliver));
            self.has_many_writers |= writers > 1;
        }
        self.has_many_writers &= writers != 1;
        let reads_sockets = reads_all || self.has_active_socket || self.rings.is_empty();
        (reads_sockets && self.drain_sockets(reads_all, deliver)) | (writers > 0)
    }

    /// See [`super::Links::receive_short`].
    #[inline(always)]
    pub fn drain_short(
        &mut self,
        mut take: impl FnMut(&mut ShortCursor<'_>) -> Option<()>,
    ) -> bool {
        let mut has_more = self.has_active_socket || self.rings.is_empty();
        for ring in &mut self.rings {
            let cursor = ring.reader.cursor();
            if !cursor.has_record() {
                continue;
            }
            let mut short = ShortCursor { cursor, ring: ring.id, left: SHORT_TURN };
            loop {
                if take(&mut short).is_none() {
                    has_more = true;
                    break;
                }
                if !short.has_next() {
                    break;
                }
            }
            let count = SHORT_TURN - short.left;
            if count > 0 {
                let position = short.cursor.release();
                ring.reader.move_to(position);
                ring.count_turn(&mut self.counters, count, count);
            }
        }
        has_more
    }

    #[inline(never)]
    fn drain_sockets(&mut self, reads_all: bool, deliver: &mut impl FnMut(&Packet<'_>)) -> bool {
        let (reads_all, mut found) = (reads_all || !self.has_active_socket, false);
        for socket in self.sockets.iter_mut().filter(|socket| reads_all || socket.is_active) {
            found |= socket.read(deliver) > 0;
        }
        self.has_active_socket |= found;
        found
    }

    /// Gives `deliver` every packet that has arrived. It ends even if peers keep sending.
    pub fn drain_all(&mut self, deliver: &mut impl FnMut(&Packet<'_>)) -> bool {
        let mut found = false;
        for ring in &mut self.rings {
            found |= ring.drain(WHOLE_RING, false, &mut self.counters, deliver);
        }
        for socket in &mut self.sockets {
            let mut bytes = 0;
            while bytes <= socket.reader.port.receive_buffer as usize
                && let read @ 1.. = socket.read(deliver)
            {
                (found, self.has_active_socket, bytes) = (true, true, bytes + read);
            }
        }
        found
    }

    /// Tells the writers of all rings, and lists the sockets to wait for. Returns false if the
    /// thread should not sleep, because a packet that would wake it is here already.
    pub fn announce_sleep(&mut self, sleep: Sleep, ports: &mut Vec<Arc<Port>>) -> bool {
        let has_more =
            |ring: &Ring| matches!(ring.reader.peek(&mut [0; wire::MAX_HEADER]), Ok(Some(_)));
        self.rings.retain(|ring| !ring.closed || has_more(ring));
        let flag = match sleep {
            Sleep::Awake => 0,
            Sleep::Nap => ring::NAPPING,
            Sleep::Watch => ring::WATCHING,
        };
        self.rings.iter().for_each(|ring| ring.reader.announce_sleep(flag));
        for socket in &mut self.sockets {
            if sleep == Sleep::Nap {
                socket.is_active = std::mem::take(&mut socket.had_packets);
            }
            if sleep == Sleep::Watch || sleep == Sleep::Nap && !socket.is_active {
                ports.push(socket.reader.port.clone());
            }
        }
        self.has_active_socket = self.sockets.iter().any(|socket| socket.is_active);
        sleep != Sleep::Watch || !self.rings.iter().any(|ring| ring.reader.has_packet())
    }

    /// Faults strike only packets, and so miss the answers to descriptors.
    pub fn ask_for_packets(&mut self, asks: bool) {
        for ring in self.rings.iter_mut().filter(|ring| ring.asks_for_packets != asks) {
            ring.asks_for_packets = asks;
            ring.tell_writer();
        }
    }

    pub fn add_ring(&mut self, ring: Ring) {
        self.counters.move_to(ring.counters);
        self.rings.push(ring);
    }

    /// Counts what has been read from the rings since the last call.
    pub fn count_ring_bytes(&mut self) {
        self.rings.iter_mut().for_each(Ring::count_bytes);
    }

    pub fn close_ring(&mut self, caller: usize) {
        self.rings.iter_mut().for_each(|ring| ring.closed |= ring.caller == caller);
        self.rings.retain(|ring| !ring.closed || ring.reader.has_packet());
    }

    #[cold]
    pub fn set_ports(&mut self, ports: &[Arc<Port>]) {
        self.sockets.retain(|socket| ports.iter().any(|port| socket.reader.reads(port)));
        for port in ports {
            if !self.sockets.iter().any(|socket| socket.reader.reads(port)) {
                let reader = SocketReader::own(port.clone());
                self.sockets.push(Socket { reader, is_active: false, had_packets: false });
            }
        }
        self.has_active_socket = self.sockets.iter().any(|socket| socket.is_active);
    }
}

impl Socket {
    #[inline]
    fn read(&mut self, deliver: &mut impl FnMut(&Packet<'_>)) -> usize {
        let bytes = self.reader.read(deliver);
        if bytes > 0 {
            (self.is_active, self.had_packets) = (true, true);
        }
        bytes
    }
}

pub struct ShortCursor<'a> {
    cursor: ring::Cursor<'a>,
    ring: RingId,
    left: u64,
}

impl ShortReader for ShortCursor<'_> {
    #[inline(always)]
    fn take<T>(&mut self, handle: impl FnOnce(Short<'_>) -> Option<T>) -> Option<T> {
        let bytes = self.cursor.short()?;
        let outcome = handle(Short { ring: self.ring, bytes })?;
        self.cursor.advance(bytes.len());
        self.left -= 1;
        Some(outcome)
    }

    #[inline(always)]
    fn addressee(&self) -> u32 {
        local::addressee(&self.cursor.first_word().to_ne_bytes()).unwrap_or_default()
    }

    #[inline(always)]
    fn has_next(&self) -> bool {
        self.cursor.has_record() && self.left > 0
    }
}

impl Ring {
    pub fn next_id() -> RingId {
        static LAST: AtomicU64 = AtomicU64::new(0);
        RingId(LAST.fetch_add(1, Relaxed) + 1)
    }

    pub fn tell_writer(&self) {
        self.reader.set_best_form(if self.asks_for_packets { Form::Packet } else { self.offered });
    }

    /// Reads about `turn` bytes. If that `is_fair`, a record counts for the time that it takes.
    #[inline(never)]
    fn drain(
        &mut self,
        turn: u64,
        is_fair: bool,
        counters: &mut OwnedShard,
        deliver: &mut impl FnMut(&Packet<'_>),
    ) -> bool {
        let (mut records, mut descriptors, mut taken) = (0, 0, 0);
        let mut head = [0; wire::MAX_HEADER];
        self.reader.announce_turn(true);
        while taken < turn {
            let (label, bytes) = match self.reader.peek(&mut head) {
                Ok(Some(record)) => record,
                Ok(None) => break,
                Err(Corrupt) => {
                    self.close_as_damaged();
                    break;
                }
            };
            let (ring::Label { protocol, form, src_port, traffic_class, hop_limit }, len) =
                (label, bytes.len());
            let (src, dst) = (self.src, self.dst);
            let envelope = Envelope { protocol, src, dst, src_port, traffic_class, hop_limit };
            let (head, lender) = (&head[..len.min(wire::MAX_HEADER)], self.lender.as_ref());
            if form <= self.best_form {
                deliver(&Packet {
                    envelope,
                    head,
                    bytes,
                    was_relayed: false,
                    form,
                    ring: self.id,
                    lender,
                });
            } else {
                self.counters.increment(Counter::MalformedPackets);
            }
            let mut least = LEAST_BYTES;
            if form == Form::Loan {
                least = LONE_TURN;
                counters.add(Counter::RxBytes, Loan::len_in(bytes).into());
                self.check_lender();
            }
            self.reader.pop(len);
            (records, descriptors) = (records + 1, descriptors + u64::from(form != Form::Packet));
            taken += ring::record_size(len).max(if is_fair { least } else { 0 });
        }
        self.reader.release();
        self.reader.announce_turn(false);
        self.count_turn(counters, records, descriptors);
        records > 0
    }

    #[inline(always)]
    fn count_turn(&mut self, counters: &mut OwnedShard, records: u64, descriptors: u64) {
        if counters.is_shared() {
            self.count_bytes();
        }
        counters.add(Counter::ShmRxPackets, records);
        counters.add(Counter::ShmRxDescriptors, descriptors);
    }

    #[cold]
    fn count_bytes(&mut self) {
        let counted = std::mem::replace(&mut self.counted, self.reader.position());
        self.counters.add(Counter::RxBytes, self.counted - counted);
    }

    #[cold]
    fn close_as_damaged(&mut self) {
        if !std::mem::replace(&mut self.closed, true) {
            self.counters.increment(Counter::MalformedPackets);
            warning!("a process on {} has damaged its ring; ignoring it", self.src);
        }
    }

    #[inline(never)]
    fn check_lender(&mut self) {
        if self.lender.as_ref().is_some_and(|lender| lender.is_refused()) {
            self.offered = Form::Descriptor;
            self.tell_writer();
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.count_bytes();
    }
}
