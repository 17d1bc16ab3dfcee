//! Turning the headers of a run of packets into a descriptor, and back.

use super::Arrival;
use crate::memory::Incoming;
use crate::transport::local::Body;
use crate::transport::{Form, Packet};
use crate::wire::local::{EXTENDED, RoceDescriptor as Descriptor, RoceExtension, XRC_REQUEST};
use crate::wire::roce::{
    Extra, Headers, Opcode, Operation, Pkey, Position, Psn, Qpn, Service, Srqn, XrcEth,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What a descriptor says beyond the headers.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    /// The sender's.
    pub mtu: u32,
    /// `Loan` if it brings one, or is a read that takes one.
    pub form: Form,
}

/// A descriptor, and the extension that it may need.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct Described(Descriptor, RoceExtension);

impl Described {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        if self.0.dest_qp & EXTENDED == 0 { self.0.as_bytes() } else { self.as_bytes() }
    }
}

#[inline]
pub fn describe(headers: &Headers, Run { mtu, form }: Run) -> Described {
    let flag = |is_set: bool, bit: u8| u8::from(is_set) * bit;
    let is_datagram = headers.opcode.service == Service::Ud;
    let extended = match headers.pkey {
        _ if headers.opcode.names_srq() => EXTENDED | XRC_REQUEST,
        Pkey::DEFAULT => 0,
        _ => EXTENDED,
    };
    let descriptor = Descriptor {
        opcode: headers.opcode.encode(),
        flags: flag(headers.solicited, Descriptor::SOLICITED)
            | flag(headers.ack_request, Descriptor::ACK_REQUEST)
            | flag(headers.migrated, Descriptor::MIGRATED)
            | flag(form == Form::Loan, Descriptor::TAKES_LOAN),
        mtu: mtu as u16,
        dest_qp: headers.dest_qp.get() | extended,
        psn: headers.psn.get(),
        word: headers.word,
        address: if is_datagram { headers.source().into() } else { headers.address },
        key: if is_datagram { headers.qkey } else { headers.rkey },
        length: headers.length,
    };
    let (srq, pkey) = (headers.xrc.srq().get(), headers.pkey.0);
    Described(descriptor, RoceExtension { srq, pkey, reserved: 0 })
}

/// Takes apart a run of a send or a write whose data is here.
#[cold]
pub fn for_each_packet(arrival: &Arrival<'_>, mut receive: impl FnMut(&Arrival<'_>)) {
    let (Incoming::Here(data), Some(Run { mtu, .. })) = (arrival.payload, arrival.run) else {
        return;
    };
    let (whole, count) = (arrival.headers.opcode, arrival.packets());
    for index in 0..count {
        let is_last = whole.position.is_last() && index + 1 == count;
        let opcode = Opcode {
            position: Position::new(whole.position.is_first() && index == 0, is_last),
            extra: if is_last { whole.extra } else { Extra::None },
            ..whole
        };
        let headers = &Headers { opcode, psn: arrival.headers.psn + index, ..*arrival.headers };
        let bytes = (index * mtu) as usize..data.len().min(((index + 1) * mtu) as usize);
        receive(&Arrival { headers, payload: data.slice(bytes).into(), run: None, ..*arrival });
    }
}

/// Parses a descriptor for `receive`; `None` if it is malformed.
pub fn with_arrival<T>(packet: &Packet<'_>, receive: impl FnOnce(&Arrival<'_>) -> T) -> Option<T> {
    let Descriptor { opcode, flags, mtu, dest_qp, psn, word, address, key, length } =
        Descriptor::of(packet.head)?;
    let (mut pkey, mut xrc, mut len) = (Pkey::DEFAULT, XrcEth::default(), size_of::<Descriptor>());
    if dest_qp & EXTENDED != 0 {
        let (extension, _) = RoceExtension::read_from_prefix(&packet.head[len..]).ok()?;
        (pkey, xrc, len) =
            (Pkey(extension.pkey), XrcEth::new(Srqn::new(extension.srq)), size_of::<Described>());
    }
    let (opcode, body) = (Opcode::decode(opcode)?, Body::of(packet, len)?);
    let (payload, mtu, has) = (body.data(), u32::from(mtu), |bit| flags & bit != 0);
    let is_valid = match (opcode.service, opcode.operation) {
        (Service::Rc | Service::Xrc, Operation::Ack) => payload.is_empty(),
        _ if !(mtu.is_power_of_two() && (256..=4096).contains(&mtu)) => false,
        (Service::Rc | Service::Xrc, Operation::Read) => payload.is_empty(),
        (
            Service::Rc | Service::Xrc,
            Operation::Send | Operation::Write | Operation::ReadResponse,
        ) => true,
        (Service::Uc, _) => packet.form == Form::Descriptor,
        (Service::Ud, _) => packet.form == Form::Descriptor && payload.len() <= mtu as usize,
        _ => false,
    };
    let (addressing, src_qp) = Headers::split_source(address as u32);
    let headers = Headers {
        solicited: has(Descriptor::SOLICITED),
        ack_request: has(Descriptor::ACK_REQUEST),
        migrated: has(Descriptor::MIGRATED),
        pkey,
        xrc,
        addressing,
        src_qp,
        qkey: key,
        rkey: key,
        address,
        length,
        word,
        ..Headers::new(opcode, Qpn::new(dest_qp), Psn::new(psn))
    };
    let takes_loan = opcode.operation == Operation::Read && has(Descriptor::TAKES_LOAN);
    let run = Run { mtu: mtu.max(256), form: if takes_loan { Form::Loan } else { packet.form } };
    is_valid.then(|| {
        receive(&Arrival { envelope: &packet.envelope, headers: &headers, payload, run: Some(run) })
    })
}
