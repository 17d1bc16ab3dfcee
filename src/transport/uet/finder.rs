//! Finding the endpoint that a packet is for.

use super::directory::{self, Directory, Opening};
use super::table::Index;
use crate::transport::Packet;
use crate::wire::uet::vendor::{self, Forwarder};
use crate::wire::uet::{self, Pds, Ses, pds};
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

    /// The endpoint that has the packet's PDC, or else that should answer it.
    #[inline]
    pub fn endpoint_for(&mut self, packet: &Packet<'_>) -> Option<u16> {
        let Some(id) = pds::named_pdc(packet.head) else { return self.without_id(packet) };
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

    fn without_id(&self, packet: &Packet<'_>) -> Option<u16> {
        let uet::Packet { pds, ses, .. } = uet::Packet::parse(packet.head).ok()?;
        let opening = Opening::of_syn(&packet.envelope, &pds);
        let opened = opening.and_then(|opening| self.directory.endpoint_opened_by(&opening));
        opened.or_else(|| match (pds, ses) {
            (Pds::Rudi(pds::Rudi { is_response: true, id, .. }), _) => {
                Some(Forwarder::of(id).pid_on_fep)
            }
            (_, Ses::Request(request))
                if opening.is_some() && !vendor::is_ferrule_syn(&request) =>
            {
                self.directory.some_holder(request.pid_on_fep)
            }
            (_, Ses::Request(request)) => Some(request.pid_on_fep),
            _ => None,
        })
    }
}

/// If the packet is a foreign SYN, the name of the claim that the process with its PDC has.
pub fn syn_claim(packet: &Packet<'_>) -> Option<String> {
    let uet::Packet { pds, ses, .. } = uet::Packet::parse(packet.head).ok()?;
    let is_foreign = !matches!(&ses, Ses::Request(request) if vendor::is_ferrule_syn(request));
    let opening = Opening::of_syn(&packet.envelope, &pds).filter(|_| is_foreign)?;
    Some(directory::claim_name(&packet.envelope, opening.spdcid))
}
