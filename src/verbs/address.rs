//! Address vectors and address handles.

use super::adapter::{Adapter, Pd, Resource, Ticket};
use super::job::{PeerAttr, RuPeer};
use crate::host::{Result, ensure};
use crate::wire::ip::{self, Protocol};
use std::net::IpAddr;
use std::sync::Arc;

/// `struct ibv_ah_attr`, kept whole so that a query returns what was given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AhAttr {
    pub dgid: [u8; 16],
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub dlid: u16,
    pub sl: u8,
    pub src_path_bits: u8,
    pub static_rate: u8,
    pub is_global: bool,
    pub port_num: u8,
}

/// A checked [`AhAttr`], with addresses in place of GIDs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressVector {
    pub src: IpAddr,
    pub dst: IpAddr,
    /// The type of the source GID, which matters only to RU.
    pub protocol: Protocol,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub flow_label: u32,
}

impl AhAttr {
    pub fn resolve(&self, adapter: &Adapter) -> Result<AddressVector> {
        adapter.check_port(self.port_num.into())?;
        ensure!(
            self.is_global,
            EINVAL,
            "is_global is 0, but an Ethernet port needs a GRH and a GID"
        );
        let source = adapter.source_gid(self.sgid_index)?;
        let (mut src, dst) = (source.address, ip::address_of(self.dgid));
        if dst.is_multicast() && src.is_ipv4() != dst.is_ipv4() {
            // Programs choose a group without regard to their GID's IP version.
            let snapshot = adapter.snapshot();
            let mut ours = snapshot.interface.addresses.iter().copied();
            src = ours.find(|ours| ours.is_ipv4() == dst.is_ipv4()).unwrap_or(src);
        }
        ensure!(!dst.is_unspecified(), EINVAL, "the destination GID is zero");
        ensure!(
            src.is_ipv4() == dst.is_ipv4(),
            EINVAL,
            "GID {} is {src} and cannot reach {dst}; choose a GID of the same IP version",
            self.sgid_index
        );
        // Linux replaces the hop limit with the route's, so programs get away with 0 and 1.
        let routed = self.hop_limit <= 1 && !dst.is_multicast();
        Ok(AddressVector {
            src,
            dst,
            protocol: source.protocol,
            traffic_class: self.traffic_class,
            hop_limit: if routed { ip::DEFAULT_HOP_LIMIT } else { self.hop_limit },
            flow_label: self.flow_label,
        })
    }
}

#[derive(Debug)]
pub struct Ah {
    pub vector: AddressVector,
    /// Present in an extended handle.
    pub peer: Option<RuPeer>,
    pub pd: Arc<Pd>,
    _ticket: Ticket,
}

impl Ah {
    pub fn new(pd: &Arc<Pd>, attr: &AhAttr) -> Result<Self> {
        let vector = attr.resolve(pd.adapter())?;
        Ok(Self {
            vector,
            peer: None,
            pd: pd.clone(),
            _ticket: pd.adapter().take(Resource::Ah, 1)?,
        })
    }

    /// `ibv_create_ah_ex`
    pub fn extended(pd: &Arc<Pd>, attr: &PeerAttr) -> Result<Self> {
        Ok(Self { peer: Some(attr.resolve(pd.adapter())?), ..Self::new(pd, &attr.ah)? })
    }
}
