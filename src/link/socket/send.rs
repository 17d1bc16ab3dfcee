//! Sending the packets of one flow with one system call.

use super::source::{Defaults, Source};
use super::sys::{self, Address, Control};
use super::{Egress, Kind, Port, checksum};
use crate::host::clock::Time;
use crate::host::counters::Counter;
use crate::host::fd::Fd;
use crate::host::log::{debug, warning};
use crate::host::sync::SpinLock;
use crate::link::tss::{self, Sealer};
use crate::memory::{Chunks, Dest, Folds};
use crate::wire::crc::Crc;
use crate::wire::ip::{Envelope, Protocol, UDP_HEADER};
use crate::wire::uet::Owner;
use crate::wire::{MAX_PACKET, TRAILER};
use arrayvec::ArrayVec;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// The kernel's limits for one segmented datagram.
pub const MAX_PACKETS: usize = 64;
const MAX_BYTES: usize = 65535 - 40 - UDP_HEADER;
/// For the first datagram's framing, so that a lone one is a single piece and takes a cheaper call.
/// It leaves the packets as aligned as the allocation.
const HEADROOM: usize = UDP_HEADER.next_multiple_of(16);

pub struct SendBatch {
    envelope: Option<Envelope>,
    /// The packets, each with room for its trailer, end to end.
    bytes: Box<[u8]>,
    /// Where each ends.
    ends: ArrayVec<usize, MAX_PACKETS>,
    folds: Folds,
    /// If the packets have room for TSS in place of the trailer: what encrypts them, and whom they are for.
    tss: Option<(Arc<Sealer>, Option<Owner>)>,
}

impl Default for SendBatch {
    fn default() -> Self {
        let bytes = vec![0; HEADROOM + MAX_BYTES].into();
        Self {
            envelope: None,
            bytes,
            ends: ArrayVec::new(),
            folds: Folds::with_capacity(MAX_PACKETS),
            tss: None,
        }
    }
}

/// Empty batches, for as many threads as send at once. Nobody waits for one.
#[derive(Default)]
pub struct SpareBatches([SpinLock<Option<Box<SendBatch>>>; 32]);

impl SpareBatches {
    pub fn take(&self) -> Box<SendBatch> {
        self.0.iter().find_map(|place| place.try_lock()?.take()).unwrap_or_default()
    }

    pub fn give_back(&self, batch: Box<SendBatch>) {
        let mut places = self.0.iter().filter_map(SpinLock::try_lock);
        if let Some(mut place) = places.find(|place| place.is_none()) {
            *place = Some(batch);
        }
    }
}

/// Gets a packet as it is about to leave: its envelope, its IPv4 id, and its bytes with the trailer.
pub trait Finish: FnMut(&Envelope, u16, &mut [u8]) {}

impl<F: FnMut(&Envelope, u16, &mut [u8])> Finish for F {}

/// How the packets of a batch leave.
struct Way<'a> {
    port: &'a Port,
    socket: &'a Fd,
    envelope: Envelope,
    defaults: Defaults,
    bursts: bool,
}

/// On failure: the packets that were refused. Those before them have left.
type Sent = Result<(), (Range<usize>, io::Error)>;

/// One datagram: a packet, or a burst of packets of which only the last may be shorter.
struct Datagram {
    packets: Range<usize>,
    framing: ArrayVec<u8, UDP_HEADER>,
    data: ArrayVec<libc::iovec, 2>,
    control: ArrayVec<Control, 3>,
}

impl SendBatch {
    fn start(&self, packet: usize) -> usize {
        packet.checked_sub(1).map_or(HEADROOM, |previous| self.ends[previous])
    }

    fn len(&self, packet: usize) -> usize {
        self.ends[packet] - self.start(packet)
    }

    /// Whether a packet can join. The receiving kernel steers a burst by its first packet.
    pub fn has_room(&self, envelope: &Envelope, header: &[u8], len: usize) -> bool {
        let last = || &self.bytes[self.start(self.ends.len() - 1)..];
        self.ends.is_empty()
            || self.fits(envelope, len + TRAILER)
                && checksum::flow(envelope.protocol, header)
                    == checksum::flow(envelope.protocol, last())
    }

    pub fn has_room_to_encrypt(
        &self,
        envelope: &Envelope,
        owner: Option<Owner>,
        len: usize,
    ) -> bool {
        let is_for_owner = |(_, theirs): &_| *theirs == owner;
        self.ends.is_empty()
            || self.fits(envelope, len + tss::OVERHEAD)
                && self.tss.as_ref().is_some_and(is_for_owner)
    }

    fn fits(&self, envelope: &Envelope, len: usize) -> bool {
        !self.ends.is_full()
            && self.start(self.ends.len()) + len <= HEADROOM + MAX_BYTES
            && self.envelope.as_ref() == Some(envelope)
    }

    #[inline]
    fn room(&mut self, range: Range<usize>, envelope: &Envelope) -> Dest<'_> {
        Dest::folding(&mut self.bytes[range], &mut self.folds, Crc::of(envelope.protocol))
    }

    pub fn push<E>(
        &mut self,
        envelope: &Envelope,
        len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let start = self.start(self.ends.len());
        fill(self.room(start..start + len, envelope))?;
        self.envelope = Some(*envelope);
        self.ends.push(start + len + TRAILER);
        Ok(())
    }

    pub fn push_to_encrypt<E>(
        &mut self,
        envelope: &Envelope,
        (sealer, owner): (&Arc<Sealer>, Option<Owner>),
        len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let start = self.start(self.ends.len());
        let end = start + len + tss::OVERHEAD;
        fill(tss::text_of(&mut self.bytes[start..end]).into())?;
        self.envelope = Some(*envelope);
        self.tss.get_or_insert_with(|| (sealer.clone(), owner));
        self.ends.push(end);
        Ok(())
    }

    /// See [`crate::transport::PacketSink::send_run`]. Each has `len` bytes with its header.
    #[inline]
    pub fn push_run(
        &mut self,
        envelope: &Envelope,
        header: &[u8],
        len: usize,
        count: u32,
        fill: impl FnOnce(Chunks<'_>) -> bool,
    ) -> u32 {
        let (start, stride) = (self.start(self.ends.len()), len + TRAILER);
        let room = self.ends.remaining_capacity().min((self.bytes.len() - start) / stride);
        let count = room.min(count as usize);
        if !self.has_room(envelope, header, len)
            || !fill(self.room(start..start + count * stride, envelope).chunks(stride))
        {
            return 0;
        }
        self.envelope = Some(*envelope);
        self.ends.extend((1..=count).map(|number| start + number * stride));
        count as u32
    }

    /// Sends and empties the batch. What the kernel refuses is lost, like any packet.
    pub fn send(&mut self, port: &Port, egress: &Egress, now: Time) {
        self.send_with(port, egress, now, &mut |_: &Envelope, _, _: &mut [u8]| {});
    }

    /// The same, with a last look at each packet.
    pub fn send_with(&mut self, port: &Port, egress: &Egress, now: Time, finish: &mut impl Finish) {
        let Some(mut envelope) = self.envelope.take() else { return };
        let is_bound = egress.is_bound(&envelope, port.interface.get(), now);
        let entropy = port.entropy_source(&envelope, is_bound);
        let bound = (is_bound && entropy.is_none()).then(|| port.bound_sender(&envelope)).flatten();
        let Source { socket, src_port, defaults } = entropy
            .or_else(|| Some(bound.as_ref()?.source()))
            .unwrap_or_else(|| port.own_source(&envelope));
        if port.sends_on == Kind::Udp {
            envelope.src_port = src_port;
        }
        // The tag covers the source port.
        if let Some((sealer, owner)) = &self.tss {
            sealer.seal_all(&envelope, *owner, &mut self.bytes, (HEADROOM, &self.ends));
        }
        let is_busy = port.wants_bursts(self.ends.len(), now);

        // The kernel segments only for UDP sockets. On its way through loopback a burst is one long
        // packet anyway, and that a raw socket can send too.
        let bursts = is_busy && (port.sends_on == Kind::Udp || egress.is_local);
        let mut way = Way { port, socket, envelope, defaults, bursts };
        let (mut left, mut refuses_bursts) = (0..self.ends.len(), false);
        while !left.is_empty() {
            let Err((packets, error)) = self.send_datagrams(left.clone(), &way, finish) else {
                break;
            };
            if packets.len() > 1
                && matches!(error.raw_os_error(), Some(libc::EIO | libc::EINVAL | libc::EMSGSIZE))
            {
                (way.bursts, refuses_bursts, left.start) = (false, true, packets.start);
            } else {
                // Packets that are too long alone say nothing about bursts.
                refuses_bursts &= error.raw_os_error() != Some(libc::EMSGSIZE);
                report(&way, packets.len(), self.len(packets.start), &error);
                left.start = packets.end;
            }
        }
        if refuses_bursts {
            debug!("the kernel refuses bursts; sending single packets");
            port.bursts.store(false, Relaxed);
        }
        self.ends.clear();
        self.tss = None;
    }

    /// The longest burst that `packets` start with.
    fn burst(&self, packets: Range<usize>) -> Range<usize> {
        let size = self.len(packets.start);
        let breaks = |&next: &usize| self.len(next - 1) != size || self.len(next) > size;
        packets.start..(packets.start + 1..packets.end).find(breaks).unwrap_or(packets.end)
    }

    fn bytes_of(&self, packets: &Range<usize>) -> &[u8] {
        &self.bytes[self.start(packets.start)..self.start(packets.end)]
    }

    fn send_datagrams(
        &mut self,
        mut packets: Range<usize>,
        way: &Way<'_>,
        finish: &mut impl Finish,
    ) -> Sent {
        let Way { port, socket, envelope, bursts, .. } = way;
        let mut datagrams = ArrayVec::<Datagram, MAX_PACKETS>::new();
        while !packets.is_empty() {
            let next = if *bursts {
                self.burst(packets.clone())
            } else {
                packets.start..packets.start + 1
            };
            packets.start = next.end;
            self.seal(next.clone(), envelope, finish);
            datagrams.push(self.datagram(next, way));
        }

        let number = if port.sends_on == Kind::Udp { port.protocol.udp_port() } else { None };
        let mut address = Address::new(envelope.dst, number.unwrap_or(0), port.interface.get());
        let mut messages = ArrayVec::<libc::mmsghdr, MAX_PACKETS>::new();
        for Datagram { packets, framing, data, control } in &mut datagrams {
            let mut start = self.start(packets.start);
            if packets.start == 0 {
                start -= framing.len();
                self.bytes[start..HEADROOM].copy_from_slice(&std::mem::take(framing));
            }
            let parts = [&framing[..], &self.bytes[start..self.start(packets.end)]].into_iter();
            data.extend(parts.filter(|part| !part.is_empty()).map(sys::io_vector));
            messages.push(sys::message(&raw mut address, data, control));
        }

        let counter =
            if port.sends_on == Kind::Raw { Counter::RawTxPackets } else { Counter::UdpTxPackets };
        let mut done = 0;
        while done < messages.len() {
            let rest = &mut messages[done..];
            // SAFETY: the messages point to `address`, `datagrams` and `self.bytes`, all alive.
            let sent = unsafe { sys::send_messages(socket, rest) };
            let sent = sent.map_err(|error| (datagrams[done].packets.clone(), error))?;
            // They are runs that follow each other.
            if let Some(last) = datagrams[done..done + sent].last() {
                let (first, end) = (datagrams[done].packets.start, last.packets.end);
                port.counters.add(counter, (end - first) as u64);
                port.counters.add(Counter::TxBytes, (self.start(end) - self.start(first)) as u64);
            }
            done += sent;
        }
        Ok(())
    }

    /// Gives the packets their trailers. An unconnected socket that forbids fragments numbers
    /// each datagram's segments from 0.
    fn seal(&mut self, packets: Range<usize>, envelope: &Envelope, finish: &mut impl Finish) {
        for (id, packet) in packets.enumerate() {
            let range = self.start(packet)..self.ends[packet];
            let append = |crc, value, bytes: &[u8]| self.folds.append(crc, value, bytes);
            if self.tss.is_none() {
                checksum::seal_with(envelope, id as u16, &mut self.bytes[range.clone()], append);
            }
            finish(envelope, id as u16, &mut self.bytes[range]);
        }
    }

    fn datagram(&self, packets: Range<usize>, way: &Way<'_>) -> Datagram {
        let (kind, envelope) = (way.port.sends_on, &way.envelope);
        let (names, mut control) = (sys::names(envelope.dst), ArrayVec::new());
        for (name, value, default) in [
            (names.traffic_class, envelope.traffic_class, way.defaults.0),
            (names.hop_limit, envelope.hop_limit.max(1), way.defaults.1),
        ] {
            if value != default {
                control.push(Control::new(
                    names.level,
                    name,
                    &libc::c_int::from(value).to_ne_bytes(),
                ));
            }
        }
        let mut framing = ArrayVec::new();
        if kind == Kind::Raw {
            let bytes = self.bytes_of(&packets);
            // A receiver that has to solve for the id makes up for that with UDP's checksum.
            let may_be_solved = envelope.protocol == Protocol::Roce
                && envelope.dst.is_ipv4()
                && bytes.len() <= MAX_PACKET;
            framing = if may_be_solved {
                envelope.checked_framing(bytes)
            } else {
                envelope.framing(bytes.len())
            };
        } else if packets.len() > 1 {
            let size = self.len(packets.start) as u16;
            control.push(Control::new(libc::SOL_UDP, libc::UDP_SEGMENT, &size.to_ne_bytes()));
        }
        Datagram { packets, framing, data: ArrayVec::new(), control }
    }
}

#[cold]
fn report(way: &Way<'_>, packets: usize, len: usize, error: &io::Error) {
    way.port.counters.add(Counter::TxErrors, packets as u64);
    let Envelope { src, dst, .. } = way.envelope;
    match error.raw_os_error() {
        Some(libc::EMSGSIZE) if !way.port.has_met_mtu.swap(true, Relaxed) => warning!(
            "a packet of {len} bytes from {src} to {dst} is too long for the MTU of its link; use a \
             path MTU no higher than the port's active_mtu, or raise the interface's MTU"
        ),
        // A full queue or the firewall is loss on the way, which the transports deal with.
        Some(libc::EAGAIN | libc::ENOBUFS | libc::EPERM | libc::EMSGSIZE) => {
            debug!("a packet from {src} to {dst} was dropped: {error}")
        }
        _ => warning!("cannot send from {src} to {dst}: {error}"),
    }
}
