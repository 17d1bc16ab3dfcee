//! What both ends of a PDC do alike for descriptors, once packets have opened it.
//!
//! The initiator sends a descriptor only once, and never beside packets. When one is lost or cannot
//! be executed as it is, the target *stops*: it says how many it has executed and takes no more of
//! that epoch. The initiator sends the rest as packets, which find and report whatever is wrong.

use super::channel::Channel;
use crate::transport::local::Body;
use crate::transport::{Context, Form, Packet, Path, RingId, ShortWriter};
use crate::wire::Slot;
use crate::wire::ip::{Envelope, Protocol};
use crate::wire::local::{RU, RuDescriptor as Descriptor, RuPart, RuPlainWrite, RuWrite};
use std::sync::Arc;
use zerocopy::{FromBytes, IntoBytes};

/// The rings of a PDC.
#[derive(Default)]
pub struct Rings {
    /// A packet has come on one. A peer that has fallen back to a socket could answer no descriptor.
    pub has_answered: bool,
    /// The one that the table knows it by, once it has had a descriptor.
    pub incoming: RingId,
    /// `None` while the PDC is idle, since it keeps the ring even after the peer has ended.
    pub outgoing: Option<Arc<dyn ShortWriter>>,
}

/// Parses any descriptor as a part.
pub fn parse<'a>(packet: &Packet<'a>) -> Option<(RuPart, Body<'a>)> {
    let (descriptor, _) = Descriptor::read_from_prefix(packet.head).ok()?;
    let mut part = RuPart::default();
    let len = match descriptor.kind {
        kind if kind & Descriptor::PART != 0 => size_of::<RuPart>(),
        Descriptor::WRITE => size_of::<RuPlainWrite>(),
        kind if kind & Descriptor::KIND == Descriptor::WRITE => size_of::<RuWrite>(),
        _ => size_of::<Descriptor>(),
    };
    part.as_mut_bytes()[..len].copy_from_slice(packet.head.get(..len)?);
    let body = Body::of(packet, len)?;
    if len < size_of::<RuPart>() {
        part.length = body.data().len() as u32;
    }
    if len == size_of::<RuPlainWrite>() {
        part.address = descriptor.immediate;
    }
    Some((part, body))
}

impl Channel {
    /// One of this PDC, from the endpoint `from` to the peer's.
    #[inline(always)]
    pub fn descriptor(
        &self,
        kind: u8,
        (epoch, sequence): (u8, u16),
        (from, to): (u16, u16),
    ) -> Descriptor {
        let (dpdcid, spdcid) = (self.remote_id.unwrap_or(0), self.local_id);
        Descriptor {
            kind,
            epoch,
            sequence,
            addressee: RU | u32::from(to),
            dpdcid,
            spdcid,
            from,
            ..Default::default()
        }
    }

    /// Returns whether it has left.
    pub fn send_descriptor(&self, descriptor: &Descriptor, cx: &mut impl Context) -> bool {
        send(&self.path, descriptor, cx)
    }
}

fn send(path: &Path, descriptor: &Descriptor, cx: &mut impl Context) -> bool {
    cx.send_descriptor::<()>(path, Form::Descriptor, descriptor.as_bytes(), 0, |_| Ok(())).is_ok()
}

/// Answers a descriptor for which there is no PDC.
pub fn refuse(request: &Descriptor, envelope: &Envelope, cx: &mut impl Context) {
    let &Descriptor { kind, epoch, sequence, dpdcid, spdcid, from, .. } = request;
    if kind & Descriptor::KIND <= Descriptor::QUERY {
        let envelope = Envelope { protocol: Protocol::UetUdp, ..envelope.answer() };
        let (kind, addressee) = (Descriptor::UNKNOWN, RU | u32::from(from));
        let answer = Descriptor {
            kind,
            epoch,
            sequence,
            addressee,
            dpdcid: spdcid,
            spdcid: dpdcid,
            ..Default::default()
        };
        send(&Path { envelope, slot: Some(Slot::of_pdc(spdcid)) }, &answer, cx);
    }
}
