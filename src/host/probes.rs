//! What the kernel's sockets really do. gVisor accepts options that it ignores, and qemu-user lacks
//! some, so each is judged by its effect. None of this sends a packet.

use super::fd::Fd;
use super::local::LocalSocket;
use std::io;

/// Attaches a classic BPF program of one instruction, whose constant is zero.
fn attach(socket: &Fd, option: libc::c_int, code: u32) -> io::Result<()> {
    let mut step = libc::sock_filter { code: code as u16, jt: 0, jf: 0, k: 0 };
    socket.set_option(libc::SOL_SOCKET, option, libc::sock_fprog { len: 1, filter: &raw mut step })
}

/// False if a socket still gets what its filter rejects.
pub fn filters_work() -> bool {
    let gets_through = || {
        let (writer, reader) = LocalSocket::pair_of(libc::SOCK_DGRAM)?;
        let _ = attach(reader.fd(), libc::SO_ATTACH_FILTER, libc::BPF_RET);
        writer.send(&[0], &[])?;
        reader.receive(&mut [0])
    };
    gets_through().is_err()
}

/// Whether a program that is attached to the socket's `SO_REUSEPORT` group would run. A kernel that
/// runs programs checks them first, and so refuses one that never returns.
pub fn steering_works(socket: &Fd) -> bool {
    let attached = attach(socket, libc::SO_ATTACH_REUSEPORT_CBPF, libc::BPF_LD);
    attached.is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
}

/// Whether a UDP socket knows `UDP_SEGMENT`. One that does not may send a burst as one datagram.
pub fn segmentation_works(socket: &Fd) -> bool {
    socket.option::<libc::c_int>(libc::SOL_UDP, libc::UDP_SEGMENT).is_ok()
}
