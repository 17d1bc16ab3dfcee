//! Sending the middle packets of a long message from one header template.
//!
//! They differ only in their PSNs, so a run of them needs one look at the key and the window.

use crate::memory::Source;
use crate::transport::{PacketSink, Path};
use crate::wire::roce::{self, BTH_LEN, Headers, Psn, XRCETH_LEN};

/// Sends up to `count` packets like `first`, and returns how many. `read` shows that many bytes to
/// its second argument. If it cannot, nothing is sent, and single packets find out why.
#[inline]
pub fn send(
    first: &Headers,
    (count, mtu): (u32, u32),
    path: &Path,
    sink: &mut impl PacketSink,
    read: impl FnOnce(u32, &mut dyn FnMut(Source<'_>)) -> bool,
) -> u32 {
    if count < 2 {
        return 0;
    }
    let (mtu, mut buffer) = (mtu as usize, [0; roce::MAX_HEADERS_LEN]);
    let template = first.emit(mtu, &mut buffer);
    match template.len() {
        BTH_LEN => send_from::<BTH_LEN>(template, first.psn, (count, mtu), path, sink, read),
        _ => send_from::<{ BTH_LEN + XRCETH_LEN }>(
            template,
            first.psn,
            (count, mtu),
            path,
            sink,
            read,
        ),
    }
}

#[inline]
fn send_from<const LEN: usize>(
    template: &[u8],
    psn: Psn,
    (count, mtu): (u32, usize),
    path: &Path,
    sink: &mut impl PacketSink,
    read: impl FnOnce(u32, &mut dyn FnMut(Source<'_>)) -> bool,
) -> u32 {
    let mut header: [u8; LEN] = template.try_into().expect("it has no other header");
    sink.send_run(path, template, mtu, count, |mut packets| {
        read((packets.len() * mtu) as u32, &mut |data| {
            for (index, mut packet) in packets.by_ref().enumerate() {
                roce::set_psn(&mut header, psn + index as u32);
                packet.take(LEN).copy_from(header[..].into());
                packet.take(mtu).copy_from(data.slice(index * mtu..(index + 1) * mtu));
            }
        })
    })
}
