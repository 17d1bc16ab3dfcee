//! Everything that packets for this process arrive on.

use super::Sleep;
use super::ring::{self, Corrupt};
use super::socket::{Port, SocketReader};
use crate::host::counters::{Counter, PROCESS};
use crate::host::log::warning;
use crate::host::mapping::Mapping;
use crate::transport::Packet;
use crate::wire::{self, ip::Envelope};
use std::net::IpAddr;
use std::sync::Arc;

/// The most bytes that one ring gives in one turn. A lone writer should get its ACKs early, so that
/// it keeps copying. Each of many may have to be woken, which should be worth a whole window.
const LONE_TURN: u64 = ring::CAPACITY as u64 / 4;
const WHOLE_RING: u64 = ring::CAPACITY as u64;
/// In a turn a packet counts for at least this, since a short one takes time too.
const LEAST_BYTES: u64 = 2048;

pub struct Ring {
    /// The control plane's name for the connection that it came on.
    pub caller: usize,
    pub reader: ring::Reader<Mapping>,
    pub src: IpAddr,
    pub dst: IpAddr,
    /// Its writer has gone, or it is corrupt. It is removed once it is empty.
    pub closed: bool,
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
}

impl Inbox {
    /// Gives `deliver` a turn's packets from each ring and active socket, and returns whether there
    /// were any. `reads_all` includes the other sockets.
    #[inline]
    pub fn drain(&mut self, reads_all: bool, deliver: &mut impl FnMut(&Packet<'_>)) -> bool {
        let mut found = false;
        if let Some(first) = self.rings.iter().position(|ring| ring.reader.has_packet()) {
            let is_shared = self.rings[first + 1..].iter().any(|ring| ring.reader.has_packet());
            let turn = if is_shared { WHOLE_RING } else { LONE_TURN };
            for ring in &mut self.rings[first..] {
                found |= ring.drain(turn, LEAST_BYTES, deliver);
            }
        }
        let reads_all = reads_all
            || self.rings.is_empty() && !self.sockets.iter().any(|socket| socket.is_active);
        for socket in self.sockets.iter_mut().filter(|socket| reads_all || socket.is_active) {
            found |= socket.read(deliver) > 0;
        }
        found
    }

    /// Gives `deliver` every packet that has arrived. It ends even if peers keep sending.
    pub fn drain_all(&mut self, deliver: &mut impl FnMut(&Packet<'_>)) -> bool {
        let mut found = false;
        for ring in &mut self.rings {
            found |= ring.drain(WHOLE_RING, 0, deliver);
        }
        for socket in &mut self.sockets {
            let mut bytes = 0;
            while bytes <= socket.reader.port.receive_buffer as usize
                && let read @ 1.. = socket.read(deliver)
            {
                (found, bytes) = (true, bytes + read);
            }
        }
        found
    }

    /// Tells the writers of all rings, and lists the sockets to wait for. Returns false if the
    /// thread should not sleep, because a packet that would wake it is here already.
    pub fn announce_sleep(&mut self, sleep: Sleep, ports: &mut Vec<Arc<Port>>) -> bool {
        self.rings
            .retain(|ring| !ring.closed || ring.reader.peek().is_ok_and(|next| next.is_some()));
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
        sleep != Sleep::Watch || !self.rings.iter().any(|ring| ring.reader.has_packet())
    }

    pub fn add_ring(&mut self, ring: Ring) {
        self.rings.push(ring);
    }

    pub fn close_ring(&mut self, caller: usize) {
        self.rings.iter_mut().for_each(|ring| ring.closed |= ring.caller == caller);
        self.rings.retain(|ring| !ring.closed || ring.reader.has_packet());
    }

    pub fn add_port(&mut self, port: Arc<Port>) {
        self.sockets.push(Socket {
            reader: SocketReader::own(port),
            is_active: false,
            had_packets: false,
        });
    }

    pub fn remove_port(&mut self, address: IpAddr) {
        self.sockets.retain(|socket| socket.reader.port.address != address);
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

impl Ring {
    #[inline]
    fn drain(
        &mut self,
        turn: u64,
        least_bytes: u64,
        deliver: &mut impl FnMut(&Packet<'_>),
    ) -> bool {
        let (mut packets, mut taken, mut head) = (0, 0, [0; wire::MAX_HEADER]);
        while taken < turn {
            let (label, bytes) = match self.reader.peek() {
                Ok(Some(packet)) => packet,
                Ok(None) => break,
                Err(Corrupt) => {
                    if !std::mem::replace(&mut self.closed, true) {
                        PROCESS.increment(Counter::MalformedPackets);
                        warning!("a process on {} has damaged its ring; ignoring it", self.src);
                    }
                    break;
                }
            };
            let (ring::Label { protocol, src_port, traffic_class, hop_limit }, len) =
                (label, bytes.len());
            let envelope = Envelope {
                protocol,
                src: self.src,
                dst: self.dst,
                src_port,
                traffic_class,
                hop_limit,
            };
            deliver(&Packet {
                envelope,
                head: bytes.read_start(&mut head),
                bytes,
                was_relayed: false,
            });
            self.reader.pop(len);
            (packets, taken) = (packets + 1, taken + ring::record_size(len).max(least_bytes));
        }
        if packets > 0 {
            self.reader.release();
            PROCESS.add(Counter::ShmRxPackets, packets);
        }
        packets > 0
    }
}
