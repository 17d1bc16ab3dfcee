//! Receiving datagrams in batches.

use super::checksum::IpId;
use super::cutter::{Cutter, Pending};
use super::sys::{self, Address, Control};
use super::{Kind, Port};
use crate::host::counters::Counter;
use crate::host::fd::{Fd, syscall};
use crate::link::Flow;
use crate::transport::Packet;
use crate::wire::ip::{Envelope, IPV4_HEADER, Ipv4Header};
use std::sync::Arc;

/// Datagrams per system call, and the room for each. Pages are used only as far as they fill.
const BATCH: usize = 8;
const DATAGRAM: usize = 1 << 16;

/// What the kernel tells about one datagram.
#[derive(Clone, Copy)]
struct Details {
    from: Address,
    control: [Control; 3],
    data: [libc::iovec; 1],
}

/// The buffers of `recvmmsg`, and the headers that point into them.
struct Buffers {
    bytes: Vec<u8>,
    details: Vec<Details>,
    messages: Vec<libc::mmsghdr>,
}

// SAFETY: its pointers lead only into its own heap allocations.
unsafe impl Send for Buffers {}

impl Buffers {
    fn new() -> Self {
        let mut bytes = vec![0; BATCH * DATAGRAM];
        let blank = |buffer: &mut [u8]| Details {
            from: Address::new(std::net::Ipv4Addr::UNSPECIFIED.into(), 0, 0),
            control: [Control::new(0, 0, &[]); 3],
            data: [libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() }],
        };
        let mut details: Vec<_> = bytes.chunks_exact_mut(DATAGRAM).map(blank).collect();
        let messages = details.iter_mut().map(Details::message).collect();
        Self { bytes, details, messages }
    }
}

impl Details {
    fn message(&mut self) -> libc::mmsghdr {
        sys::message(&raw mut self.from, &mut self.data, &mut self.control)
    }
}

pub struct SocketReader {
    pub port: Arc<Port>,
    is_common: bool,
    /// Whether the last read found nothing.
    was_empty: bool,
    buffers: Buffers,
    cutter: Cutter,
}

impl SocketReader {
    pub fn own(port: Arc<Port>) -> Self {
        let (buffers, cutter) = (Buffers::new(), Cutter::new(BATCH));
        Self { port, is_common: false, was_empty: false, buffers, cutter }
    }

    /// For the socket of the port's group that gets the packets which name no slot.
    pub fn common(port: Arc<Port>) -> Option<Self> {
        let has_one = port.membership.as_ref().is_some_and(|membership| membership.is_steered);
        has_one.then(|| Self { is_common: true, ..Self::own(port) })
    }

    pub fn fd(&self) -> &Fd {
        match &self.port.membership {
            Some(membership) if self.is_common => &membership.common,
            _ => &self.port.socket,
        }
    }

    fn kind(&self) -> Kind {
        if self.is_common { Kind::Udp } else { self.port.receives_on }
    }

    /// Whether a packet has left the socket and has not been taken.
    pub fn has_packet(&self) -> bool {
        self.cutter.has_packet()
    }

    /// Returns how many packets were taken or dropped.
    pub fn drain(&mut self, deliver: &mut impl FnMut(&Packet<'_>) -> Flow) -> u64 {
        let (taken, dropped) = self.cutter.drain(&self.buffers.bytes, deliver);
        if taken > 0 {
            if self.kind() == Kind::Raw { Counter::RawRxPackets } else { Counter::UdpRxPackets }
                .add(taken);
        }
        taken + dropped
    }

    /// Reads the socket, unless packets are left from last time. Returns `has_packet`.
    pub fn collect(&mut self) -> bool {
        if self.has_packet() {
            return true;
        }
        let (fd, messages) = (self.fd().raw(), self.buffers.messages.as_mut_ptr());
        // A datagram that we have been waiting for comes alone, and should not wait for a second try.
        let wanted = if self.was_empty { 1 } else { BATCH };
        // SAFETY: the messages point into `buffers`, of which nothing is borrowed now.
        let count = unsafe { syscall!(SYS_recvmmsg, *fd, messages, wanted, libc::MSG_DONTWAIT, 0) };
        drop(fd);
        self.was_empty = count.is_err();
        for index in 0..count.unwrap_or(0) {
            match self.describe(index) {
                Some(pending) => self.cutter.add(pending),
                None => Counter::MalformedPackets.increment(),
            }
            self.buffers.messages[index] = self.buffers.details[index].message();
        }
        self.has_packet()
    }

    fn describe(&self, index: usize) -> Option<Pending> {
        let (message, details) = (&self.buffers.messages[index], &self.buffers.details[index]);
        let (Port { protocol, address: dst, .. }, (src, src_port)) =
            (&*self.port, details.from.get()?);
        let envelope = Envelope {
            protocol: *protocol,
            src,
            dst: *dst,
            src_port,
            traffic_class: 0,
            hop_limit: 0,
        };
        let mut pending = Pending {
            envelope,
            bytes: index * DATAGRAM..index * DATAGRAM + message.msg_len as usize,
            id: IpId::hidden(&envelope),
            segment: None,
        };
        let names = sys::names(*dst);
        let controls = message.msg_hdr.msg_controllen.div_ceil(size_of::<Control>());
        for (level, name, value) in details.control.iter().take(controls).map(Control::get) {
            match (level == names.level, name) {
                (true, name) if name == names.traffic_class => {
                    pending.envelope.traffic_class = value as u8
                }
                (true, name) if name == names.hop_limit => pending.envelope.hop_limit = value as u8,
                (false, libc::UDP_GRO) if value > 0 => pending.segment = Some(value as usize),
                _ => {}
            }
        }
        if self.kind() == Kind::Raw {
            let mut bytes = &self.buffers.bytes[pending.bytes.clone()];
            if dst.is_ipv4() {
                pending.id = IpId::exactly(Ipv4Header::parse(bytes)?.id);
                bytes = &bytes[IPV4_HEADER..];
            }
            let (framing, packets) = bytes.split_at_checked(protocol.framing_len())?;
            pending.envelope.src_port = u16::from_be_bytes([framing[0], framing[1]]);
            pending.bytes.start = pending.bytes.end - packets.len();
        }
        Some(pending)
    }
}
