//! Bursts for the `raw` link, through a packet socket.
//!
//! The kernel does not segment for a raw IP socket, but it does for a packet socket that
//! describes the burst as virtio would. Such a frame bypasses routing, ARP and the firewall. So it
//! only follows a packet that has just passed all three on its way to the same peer, and only to an
//! IPv4 peer on our own Ethernet segment.

use crate::host::clock::Time;
use crate::host::fd::{Fd, syscall};
use crate::host::sync::Mutex;
use crate::wire::ip::{self, Envelope, IPV4_HEADER, UDP_HEADER};
use arrayvec::ArrayVec;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

/// How long the kernel's word on a peer's hardware address is taken.
const REMEMBER: Duration = Duration::from_millis(100);

const ETHERNET_HEADER: usize = 14;
const VIRTIO_HEADER: usize = 10;
const VIRTIO_NEEDS_CHECKSUM: u8 = 1;
const VIRTIO_SEGMENT_UDP: u8 = 5;
const UDP_CHECKSUM_OFFSET: usize = 6;

/// The destination's hardware address and ours.
pub type HardwareAddresses = [[u8; 6]; 2];

/// What the kernel last said of one peer's addresses, and when.
#[derive(Default)]
pub struct Resolution(Mutex<Option<(Option<HardwareAddresses>, Time)>>);

pub struct FrameSender {
    /// Has no protocol, so it receives nothing.
    socket: Fd,
    interface: u32,
}

impl FrameSender {
    pub fn open(interface: u32) -> io::Result<Self> {
        const PACKET_VNET_HDR: libc::c_int = 15;
        let socket = Fd::socket(libc::AF_PACKET, libc::SOCK_RAW, 0)?;
        socket.set_option(libc::SOL_PACKET, PACKET_VNET_HDR, 1)?;
        let _ = socket.set_option(libc::SOL_SOCKET, libc::SO_SNDBUF, super::sys::BUFFER_BYTES);
        Ok(Self { socket, interface })
    }

    /// `None` unless frames can go to `peer` directly.
    pub fn addresses(
        &self,
        peer: IpAddr,
        known: &Resolution,
        now: Time,
    ) -> Option<HardwareAddresses> {
        let (IpAddr::V4(peer), mut known) = (peer, known.0.lock()) else { return None };
        known.take_if(|(_, asked)| now - *asked >= REMEMBER);
        known.get_or_insert_with(|| (self.look_up(peer).unwrap_or_default(), now)).0
    }

    fn look_up(&self, peer: Ipv4Addr) -> io::Result<Option<HardwareAddresses>> {
        let fd = self.socket.raw();
        // SAFETY: zero is valid for both requests, each command takes the one that it is given,
        // and a `sockaddr_in` fits a `sockaddr`.
        let (ours, entry) = unsafe {
            let (mut interface, mut entry): (libc::ifreq, libc::arpreq) = std::mem::zeroed();
            interface.ifr_ifru.ifru_ifindex = self.interface as _;
            syscall!(SYS_ioctl, fd, libc::SIOCGIFNAME, &raw mut interface)?;
            syscall!(SYS_ioctl, fd, libc::SIOCGIFHWADDR, &raw mut interface)?;
            entry.arp_dev = interface.ifr_name;
            let mut address: libc::sockaddr_in = std::mem::zeroed();
            (address.sin_family, address.sin_addr.s_addr) =
                (libc::AF_INET as _, u32::from(peer).to_be());
            (&raw mut entry.arp_pa).cast::<libc::sockaddr_in>().write_unaligned(address);
            syscall!(SYS_ioctl, fd, libc::SIOCGARP, &raw mut entry)?;
            (interface.ifr_ifru.ifru_hwaddr, entry)
        };
        let is_usable =
            ours.sa_family == libc::ARPHRD_ETHER && entry.arp_flags & libc::ATF_COM != 0;
        let bytes =
            |address: libc::sockaddr| std::array::from_fn(|i| address.sa_data[i].to_ne_bytes()[0]);
        Ok(is_usable.then(|| [entry.arp_ha, ours].map(bytes)))
    }

    /// Sends packets of `segment` bytes, of which the last may be shorter. They get the IPv4 ids
    /// from 0 up.
    pub fn send(
        &self,
        addresses: HardwareAddresses,
        envelope: &Envelope,
        segment: usize,
        packets: &[u8],
    ) -> io::Result<()> {
        const UDP_AT: usize = ETHERNET_HEADER + IPV4_HEADER;
        let mut head = ArrayVec::<u8, { VIRTIO_HEADER + UDP_AT + UDP_HEADER }>::new();
        let kind = if packets.len() > segment { VIRTIO_SEGMENT_UDP } else { 0 };
        head.extend([VIRTIO_NEEDS_CHECKSUM, kind]);
        for field in [UDP_AT + UDP_HEADER, segment, UDP_AT, UDP_CHECKSUM_OFFSET] {
            head.extend((field as u16).to_ne_bytes());
        }
        head.extend(addresses.into_iter().flatten());
        head.extend((libc::ETH_P_IP as u16).to_be_bytes());
        head.extend(envelope.ip_header(packets.len(), 0));
        head.extend(envelope.framing(packets.len()).into_iter().take(UDP_CHECKSUM_OFFSET));
        head.extend(ip::pseudo_header_sum(envelope, UDP_HEADER + packets.len()).to_be_bytes());

        let mut data = [&head[..], packets].map(super::sys::io_vector);
        // SAFETY: zero is valid for both structures; what the message points to outlives the call.
        unsafe {
            let (mut to, mut message): (libc::sockaddr_ll, libc::msghdr) = std::mem::zeroed();
            to.sll_family = libc::AF_PACKET as _;
            to.sll_protocol = (libc::ETH_P_IP as u16).to_be();
            to.sll_ifindex = self.interface as _;
            (message.msg_name, message.msg_namelen) = ((&raw mut to).cast(), size_of_val(&to) as _);
            (message.msg_iov, message.msg_iovlen) = (data.as_mut_ptr(), data.len());
            syscall!(SYS_sendmsg, self.socket.raw(), &raw const message, libc::MSG_DONTWAIT)
                .map(drop)
        }
    }
}
