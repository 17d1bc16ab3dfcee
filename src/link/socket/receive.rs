//! Receiving datagrams in batches.

use super::checksum::IpId;
use super::splitter::{Datagram, GroSplitter};
use super::sys::{self, Address, Control};
use super::{Kind, Port};
use crate::host::counters::Counter;
use crate::host::fd::Fd;
use crate::transport::Packet;
use crate::wire::ip::{Envelope, IPV4_HEADER, Ipv4Header, UDP_HEADER};
use std::ops::Range;
use std::sync::Arc;

/// Datagrams per system call, and the room for each. Pages are used only as far as they fill.
const BATCH: usize = 8;
const DATAGRAM: usize = 1 << 16;
const PAGE: usize = 4096;

/// What the kernel tells about one datagram.
#[derive(Clone, Copy)]
struct Details {
    from: Address,
    control: [Control; 3],
    data: [libc::iovec; 1],
    /// The data starts with an IPv4 header, which says all that the others would.
    has_header: bool,
}

/// The buffers of `recvmmsg`, and the headers that point into them.
struct Buffers {
    bytes: Vec<u8>,
    /// Of the first datagram in `bytes`.
    start: usize,
    details: Vec<Details>,
    messages: Vec<libc::mmsghdr>,
}

// SAFETY: its pointers lead only into its own heap allocations.
unsafe impl Send for Buffers {}

impl Buffers {
    /// Behind its `headers`, the kernel often has a burst at the start of a page. AMD's `rep movsb`
    /// is several times slower to just a few bytes further into a page, so ours gets the middle of one.
    fn new(headers: usize) -> Self {
        let mut bytes = vec![0; BATCH * DATAGRAM + PAGE];
        let start = (PAGE / 2 - headers).wrapping_sub(bytes.as_ptr().addr()) % PAGE;
        let blank = |buffer: &mut [u8]| Details {
            from: Address::new(std::net::Ipv4Addr::UNSPECIFIED.into(), 0, 0),
            control: [Control::new(0, 0, &[]); 3],
            data: [libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() }],
            has_header: headers > 0,
        };
        let mut details: Vec<_> = bytes[start..].chunks_exact_mut(DATAGRAM).map(blank).collect();
        let messages = details.iter_mut().map(Details::message).collect();
        Self { bytes, start, details, messages }
    }
}

impl Details {
    fn message(&mut self) -> libc::mmsghdr {
        if self.has_header {
            return sys::message(std::ptr::null_mut(), &mut self.data, &mut []);
        }
        sys::message(&raw mut self.from, &mut self.data, &mut self.control)
    }
}

pub struct SocketReader {
    pub port: Arc<Port>,
    is_common: bool,
    buffers: Buffers,
    splitter: GroSplitter,
    /// How many datagrams the next read asks for.
    wanted: usize,
}

impl SocketReader {
    pub fn own(port: Arc<Port>) -> Self {
        Self::new(port, false)
    }

    pub fn reads(&self, port: &Arc<Port>) -> bool {
        Arc::ptr_eq(&self.port, port)
    }

    fn new(port: Arc<Port>, is_common: bool) -> Self {
        let has_header = !is_common && port.receives_on == Kind::Raw && port.address.is_ipv4();
        let headers = match port.sends_on {
            _ if !has_header => 0,
            Kind::Udp => IPV4_HEADER + UDP_HEADER,
            Kind::Raw => IPV4_HEADER,
        };
        let (buffers, splitter) = (Buffers::new(headers), GroSplitter::new(port.counters));
        Self { port, is_common, buffers, splitter, wanted: 1 }
    }

    /// For the socket of the port's group that gets the packets which name no slot.
    pub fn common(port: Arc<Port>) -> Option<Self> {
        let has_one = port.membership.as_ref().is_some_and(|membership| membership.is_steered);
        has_one.then(|| Self::new(port, true))
    }

    pub fn fd(&self) -> &Fd {
        socket_of(&self.port, self.is_common)
    }

    fn kind(&self) -> Kind {
        if self.is_common { Kind::Udp } else { self.port.receives_on }
    }

    /// Delivers the packets of one system call. Returns the least that they took of the socket's buffer.
    #[inline(always)]
    pub fn read(&mut self, deliver: &mut impl FnMut(&Packet<'_>)) -> usize {
        const OVERHEAD: usize = 256;

        let socket = socket_of(&self.port, self.is_common);
        let messages = &mut self.buffers.messages[..self.wanted];
        // SAFETY: the messages point into `buffers`, of which nothing else is borrowed now.
        let count = unsafe { sys::receive_messages(socket, messages) }.unwrap_or(0);

        let (mut packets, mut received, mut taken) = (0, 0, 0);
        for index in 0..count {
            match self.describe(index) {
                Some((datagram, bytes)) => {
                    received += bytes.len() as u64;
                    packets += self.splitter.split(datagram, &self.buffers.bytes[bytes], deliver)
                }
                None => self.port.counters.increment(Counter::MalformedPackets),
            }
            taken += self.buffers.messages[index].msg_len as usize + OVERHEAD;
            self.buffers.messages[index] = self.buffers.details[index].message();
        }
        // After a pause a datagram has most likely come alone, and should not wait while we look for
        // more. Long ones are best handled while they are still in the cache.
        self.wanted = if count == 0 { 1 } else { (DATAGRAM * count / taken).clamp(1, BATCH) };
        if packets > 0 {
            self.port.counters.add(Counter::RxBytes, received);
            self.port.counters.add(
                if self.kind() == Kind::Raw {
                    Counter::RawRxPackets
                } else {
                    Counter::UdpRxPackets
                },
                packets,
            );
        }
        taken
    }

    fn describe(&self, index: usize) -> Option<(Datagram, Range<usize>)> {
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
        let start = self.buffers.start + index * DATAGRAM;
        let mut range = start..start + message.msg_len as usize;
        let mut datagram = Datagram { envelope, id: IpId::hidden(&envelope), segment: None };
        let names = sys::names(*dst);
        let controls = message.msg_hdr.msg_controllen.div_ceil(size_of::<Control>());
        for (level, name, value) in details.control.iter().take(controls).map(Control::get) {
            match (level == names.level, name) {
                (true, name) if name == names.traffic_class => {
                    datagram.envelope.traffic_class = value as u8
                }
                (true, name) if name == names.hop_limit => {
                    datagram.envelope.hop_limit = value as u8
                }
                (false, libc::UDP_GRO) if value > 0 => datagram.segment = Some(value as usize),
                _ => {}
            }
        }
        if self.kind() == Kind::Raw {
            let mut bytes = &self.buffers.bytes[range.clone()];
            if details.has_header {
                let Ipv4Header { src, id, traffic_class, hop_limit, .. } =
                    Ipv4Header::parse(bytes)?;
                datagram.envelope = Envelope { src, traffic_class, hop_limit, ..envelope };
                datagram.id = IpId::exactly(id);
                bytes = &bytes[IPV4_HEADER..];
            }
            let (framing, packets) = bytes.split_at_checked(protocol.framing_len())?;
            datagram.envelope.src_port = u16::from_be_bytes([framing[0], framing[1]]);
            range.start = range.end - packets.len();
        }
        Some((datagram, range))
    }
}

fn socket_of(port: &Port, is_common: bool) -> &Fd {
    match &port.membership {
        Some(membership) if is_common => &membership.common,
        _ => &port.socket,
    }
}
