//! An endpoint's PDCs, as `ferrule stats` shows them.

use super::Endpoint;
use crate::transport::uet::initiator::Phase;
use crate::transport::uet::outbound::Outbound;
use crate::transport::uet::pdc::{Pdc, Role};
use crate::verbs::RuNumber;
use crate::wire::uet::pds::Mode;
use std::net::IpAddr;

pub struct PdcDescription {
    /// Ours, and so that of the QPs which it can serve.
    pub pid_on_fep: u16,
    /// Missing until one is free, and until the peer has answered.
    pub id: Option<u16>,
    pub peer_id: Option<u16>,
    pub role: &'static str,
    pub mode: Mode,
    pub state: &'static str,
    pub peer: IpAddr,
    /// Only an initiator knows it, since a request does not name its sender's.
    pub peer_pid_on_fep: Option<u16>,
    /// Ours and the peer's, for an initiator that serves only these two.
    pub qps: Option<(RuNumber, RuNumber)>,
    /// The packets that it has sent and has no result for.
    pub outstanding: usize,
}

impl Endpoint {
    pub fn describe_pdcs(&self) -> impl Iterator<Item = PdcDescription> {
        self.table.pdcs.iter().filter_map(|(_, pdc)| describe(pdc, self.config.pid_on_fep))
    }
}

/// `None` if it has ended.
fn describe(Pdc { channel, role, .. }: &Pdc, pid_on_fep: u16) -> Option<PdcDescription> {
    let activity = |is_idle| if is_idle { "idle" } else { "busy" };
    let (role, state, flow, outstanding) = match role {
        Role::Initiator(initiator, flow) => {
            let state = match initiator.phase {
                Phase::Open if channel.remote_id.is_none() => "opening",
                Phase::Open => activity(initiator.is_idle()),
                _ => "closing",
            };
            ("initiator", state, Some(flow), outstanding(&initiator.outbound))
        }
        Role::Target(target) => {
            let state = if channel.wants_close { "closing" } else { activity(target.is_idle()) };
            ("target", state, None, outstanding(&target.outbound))
        }
        Role::Closing { .. } => ("initiator", "closing", None, 0),
        Role::Ended => return None,
    };
    Some(PdcDescription {
        pid_on_fep,
        id: Some(channel.local_id).filter(|&id| id != 0),
        peer_id: channel.remote_id,
        role,
        mode: channel.mode,
        state,
        peer: channel.path.envelope.dst,
        peer_pid_on_fep: flow.map(|flow| flow.pid_on_fep),
        qps: flow.and_then(|flow| flow.ordered),
        outstanding,
    })
}

fn outstanding<T: Copy>(outbound: &Outbound<T>) -> usize {
    let (cleared, next) = (outbound.clear_psn(), outbound.next_psn());
    (1..next.since(cleared)).filter_map(|step| outbound.unresolved(cleared + step as u32)).count()
}
