//! Address vectors and address handles, and what a datagram's receiver learns of its sender.

use super::adapter::{Adapter, Pd, Resource, Ticket};
use super::job::{PeerAttr, RuPeer};
use crate::host::{Result, ensure, error};
use crate::wire::infiniband::{self, Addressing, MULTICAST_LIDS};
use crate::wire::ip::{self, Envelope, IPV6_HEADER, Protocol};
use std::net::{IpAddr, Ipv6Addr};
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
    pub addressing: Addressing,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub flow_label: u32,
}

impl AhAttr {
    pub fn resolve(&self, adapter: &Adapter) -> Result<AddressVector> {
        adapter.check_port(self.port_num.into())?;
        if adapter.info.profile.is_infiniband {
            return self.resolve_on_infiniband(adapter);
        }
        ensure!(
            self.is_global,
            EINVAL,
            "is_global is 0, but an Ethernet port needs a GRH and a GID"
        );
        let mut vector = self.resolve_gids(adapter)?;
        // Neither RoCE v1 nor a link-local address crosses a router.
        if !vector.addressing.is_empty() {
            vector.hop_limit = 1;
        }
        Ok(vector)
    }

    /// A switch looks at the LID alone, so that has to be right with a GRH too.
    fn resolve_on_infiniband(&self, adapter: &Adapter) -> Result<AddressVector> {
        let Self { dlid, sl, .. } = *self;
        ensure!(sl < 16, EINVAL, "sl is {sl}; the most is 15");
        ensure!(dlid != 0, EINVAL, "dlid is 0, but an InfiniBand port needs its peer's LID");
        if self.is_global {
            let mut vector = self.resolve_gids(adapter)?;
            let (dgid, lid) = (Ipv6Addr::from(self.dgid), infiniband::lid_of(vector.dst));
            if vector.dst.is_multicast() {
                adapter.check_multicast_lid(dlid)?;
                vector.hop_limit = vector.hop_limit.max(1);
            } else {
                ensure!(dlid == lid, EINVAL, "dlid is {dlid:#x}, but {dgid} has LID {lid:#x}");
            }
            return Ok(AddressVector {
                addressing: vector.addressing.with_service_level(sl),
                ..vector
            });
        }
        ensure!(!MULTICAST_LIDS.contains(&dlid), EINVAL, "is_global is 0; multicast needs a GRH");
        let src = adapter.source_gid(0)?.address;
        let dst = infiniband::address_of_lid(dlid, src);
        Ok(AddressVector {
            src,
            dst: dst.ok_or_else(|| error!(EINVAL, "dlid is {dlid:#x}, which no port can have"))?,
            protocol: Protocol::Roce,
            addressing: (Addressing::INFINIBAND | Addressing::NO_GRH).with_service_level(sl),
            traffic_class: 0,
            hop_limit: ip::DEFAULT_HOP_LIMIT,
            flow_label: 0,
        })
    }

    fn resolve_gids(&self, adapter: &Adapter) -> Result<AddressVector> {
        let source = adapter.source_gid(self.sgid_index)?;
        let (mut src, mut dst) = (source.address, adapter.address_of(self.dgid));
        ensure!(!dst.is_unspecified(), EINVAL, "the destination GID is zero");
        if source.addressing.contains(Addressing::LINK_LOCAL) && !dst.is_multicast() {
            dst = infiniband::address_of_link_local(self.dgid, src).ok_or_else(|| {
                let (index, ours) = (self.sgid_index, Ipv6Addr::from(source.gid()));
                error!(
                    EINVAL,
                    "GID {index} is {ours} and cannot reach {dst}; compare the GID indices and \
                     the profiles at both ends"
                )
            })?;
        }
        if dst.is_multicast() && src.is_ipv4() != dst.is_ipv4() {
            // Programs choose a group without regard to their GID's IP version.
            let snapshot = adapter.snapshot();
            let mut ours = snapshot.interface.addresses.iter().copied();
            src = ours.find(|ours| ours.is_ipv4() == dst.is_ipv4()).unwrap_or(src);
        }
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
            addressing: source.addressing,
            traffic_class: self.traffic_class,
            hop_limit: if routed { ip::DEFAULT_HOP_LIMIT } else { self.hop_limit },
            flow_label: self.flow_label,
        })
    }
}

/// What a UD completion says of where its datagram came from.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sender {
    pub has_grh: bool,
    pub slid: u16,
    pub sl: u8,
}

impl Adapter {
    /// Under a profile IPv4 carries every group, since programs choose multicast GIDs that IPv6
    /// would keep on their host, and loopback has no IPv6 multicast at all.
    pub fn address_of(&self, gid: [u8; 16]) -> IpAddr {
        let address = ip::address_of(gid);
        let is_mapped = address.is_multicast()
            && address.is_ipv6()
            && self.info.profile.gids.is_some()
            && self.info.primary().is_ipv4();
        if is_mapped { infiniband::ipv4_group_of(gid) } else { address }
    }

    /// Ethernet ignores it.
    pub fn check_multicast_lid(&self, lid: u16) -> Result<()> {
        let is_valid = MULTICAST_LIDS.contains(&lid) || !self.info.profile.is_infiniband;
        ensure!(is_valid, EINVAL, "the LID is {lid:#x}; those of groups are 0xc000 to 0xfffe");
        Ok(())
    }

    /// The start of a UD receive, and the rest for its completion. `len` is the packet's.
    #[inline]
    pub fn describe_datagram(
        &self,
        envelope: &Envelope,
        mut addressing: Addressing,
        len: usize,
    ) -> ([u8; IPV6_HEADER], Sender) {
        let profile = &self.info.profile;
        // Mellanox NICs give the packet's type in `sl` on RoCE, and UCX relies on it.
        let mut sender = Sender { has_grh: true, slid: 0, sl: 1 };
        if profile.is_infiniband {
            addressing |= Addressing::INFINIBAND;
            let has_grh = !addressing.contains(Addressing::NO_GRH);
            let slid = infiniband::lid_of(envelope.src);
            sender = Sender { has_grh, slid, sl: addressing.service_level() };
        } else if addressing.is_empty() || profile.gids.is_none() {
            sender.sl += u8::from(envelope.src.is_ipv4());
            return (envelope.grh(len), sender);
        } else if addressing.contains(Addressing::V1) {
            sender.sl = 0;
        }
        let group =
            envelope.dst.is_multicast().then(|| self.mgids.read().get(&envelope.dst).copied());
        let dgid = group.flatten().unwrap_or_else(|| addressing.gid_of(envelope.dst));
        let grh = sender.has_grh.then(|| addressing.grh(envelope, dgid, len));
        (grh.unwrap_or([0; _]), sender)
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
