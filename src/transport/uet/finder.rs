//! Finding the endpoint that a packet is for.

use super::directory::{Directory, Opening};
use super::table::Index;
use crate::transport::Packet;
use crate::wire::uet::{self, Ses, pds};
use std::net::IpAddr;
use std::sync::Arc;

/// Remembers the directory's answers, so that the packets of an open PDC take no lock.
pub struct Finder {
    directory: Arc<Directory>,
    known: Index<(IpAddr, u16), u16>,
    /// The directory's count when `known` was last emptied.
    endings: u64,
}

impl Finder {
    pub fn new(directory: Arc<Directory>) -> Self {
        Self { directory, known: Index::new(), endings: 0 }
    }

    /// The endpoint that has the packet's PDC, or for which the packet would open one.
    #[inline]
    pub fn endpoint_for(&mut self, packet: &Packet<'_>) -> Option<u16> {
        let Some(id) = pds::named_pdc(packet.head) else {
            let (opening, addressee) = syn(packet)?;
            return self.directory.endpoint_opened_by(&opening).or(addressee);
        };
        let (peer, endings) = (packet.envelope.src, self.directory.endings());
        if std::mem::replace(&mut self.endings, endings) != endings {
            self.known.clear();
        }
        self.known.get(&(peer, id)).or_else(|| {
            let endpoint = self.directory.endpoint_with_id(peer, id)?;
            self.known.insert((peer, id), endpoint);
            Some(endpoint)
        })
    }
}

/// The PIDonFEP whose holder should get a packet that names no PDC.
#[inline]
pub fn addressee(packet: &Packet<'_>) -> Option<u16> {
    if pds::named_pdc(packet.head).is_some() { None } else { syn(packet)?.1 }
}

/// The PDC that a SYN would open and, if it is a request, its PIDonFEP.
fn syn(packet: &Packet<'_>) -> Option<(Opening, Option<u16>)> {
    let uet::Packet { pds, ses, .. } = uet::Packet::parse(packet.head).ok()?;
    let addressee = if let Ses::Request(request) = ses { Some(request.pid_on_fep) } else { None };
    Some((Opening::of_syn(&packet.envelope, &pds)?, addressee))
}
