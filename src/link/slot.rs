//! Claiming a slot on a device's addresses, among processes of our own release.

use super::local_peer;
use super::message::{Message, VERSION};
use crate::host::claim::{self, Claim, Prober};
use crate::host::local::LocalSocket;
use crate::host::tuning::SETUP_TIMEOUT;
use crate::host::{Result, bail, ensure, fd};
use crate::wire::Slot;
use std::io;
use std::net::IpAddr;

pub struct SlotClaims {
    /// One on each address, where local peers connect.
    pub listeners: Vec<LocalSocket>,
    /// These say which version the listeners speak. They are taken first and end last.
    _versions: Vec<Claim>,
}

pub fn name(address: IpAddr, slot: Slot) -> String {
    claim::name(address, format_args!("slot/{slot}"))
}

fn version_name(address: IpAddr, slot: Slot) -> String {
    format!("{}/version/{VERSION}", name(address, slot))
}

/// Claims the lowest slot that is free on every address.
pub fn claim(addresses: &[IpAddr]) -> Result<(Slot, SlotClaims)> {
    addresses.iter().try_for_each(|&address| refuse_other_releases(address))?;
    for slot in Slot::all() {
        if let Some(_versions) =
            on_each(addresses, |address| Claim::take(&version_name(address, slot)))?
            && let Some(listeners) =
                on_each(addresses, |address| claim::listen(&name(address, slot)))?
        {
            return Ok((slot, SlotClaims { listeners, _versions }));
        }
    }
    bail!(
        EBUSY,
        "{} processes already share {}; give further ones another address, such as --netdev 127.0.0.2",
        Slot::COUNT,
        addresses[0]
    )
}

fn on_each<T>(
    addresses: &[IpAddr],
    take: impl Fn(IpAddr) -> io::Result<Option<T>>,
) -> io::Result<Option<Vec<T>>> {
    addresses.iter().map(|&address| take(address).transpose()).collect::<Option<_>>().transpose()
}

fn refuse_other_releases(address: IpAddr) -> Result<()> {
    let prober = Prober::new()?;
    let call_if_other = |slot| {
        let is_ours = || prober.is_held(&version_name(address, slot));
        (!is_ours()).then(|| local_peer::call(address, slot).ok())?.filter(|_| !is_ours())
    };
    for slot in Slot::all() {
        let Some(call) = call_if_other(slot) else { continue };
        // It hangs up whether it cannot read this, or is one of ours in the middle of its exit.
        if Message::Probe.send(&call, &[]).is_ok() {
            fd::poll(&mut [call.fd().readable()], Some(SETUP_TIMEOUT));
        }
        let pid = call.peer().map_or(0, |(pid, _)| pid);
        ensure!(
            call_if_other(slot).is_none(),
            EBUSY,
            "process {pid} uses {address} with another release of Ferrule; run one release there, or \
             give each its own address, such as --netdev 127.0.0.2"
        );
    }
    Ok(())
}
