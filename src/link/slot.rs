//! Claiming a slot on a device's addresses, among processes of our own release.

use super::local_peer;
use super::message::{Message, VERSION};
use crate::host::claim::{self, Claim, Prober};
use crate::host::local::LocalSocket;
use crate::host::tuning::SETUP_TIMEOUT;
use crate::host::{Result, bail, ensure, error, fd};
use crate::wire::Slot;
use std::io;
use std::net::IpAddr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The most addresses that a device has in its life, those that it has lost included.
const MAX_CLAIMS: usize = 32;

/// A slot on one address.
pub struct SlotClaim {
    pub address: IpAddr,
    /// Where local peers connect.
    pub listener: LocalSocket,
    /// The device no longer has the address, which may now be another host's.
    is_lost: AtomicBool,
    /// Says which version the listener speaks. It is taken first and ends last.
    _version: Claim,
}

/// Our slot on each address of the device. Addresses are added, and never removed.
#[derive(Default)]
pub struct SlotClaims([OnceLock<SlotClaim>; MAX_CLAIMS]);

impl SlotClaims {
    pub fn iter(&self) -> impl Iterator<Item = &SlotClaim> {
        self.0.iter().map_while(OnceLock::get)
    }

    pub fn contains(&self, address: &IpAddr) -> bool {
        self.iter().any(|claim| claim.address == *address)
    }

    /// Whether the address is among them, and the device still has it.
    pub fn is_ours(&self, address: IpAddr) -> bool {
        self.iter().any(|claim| claim.address == address && !claim.is_lost.load(Relaxed))
    }

    /// Returns whether that is a change.
    pub fn set_ours(&self, addresses: &[IpAddr]) -> bool {
        self.iter().fold(false, |has_changed, claim| {
            let is_lost = !addresses.contains(&claim.address);
            has_changed | (claim.is_lost.swap(is_lost, Relaxed) != is_lost)
        })
    }

    /// One thread at a time may call this.
    pub fn add(&self, address: IpAddr, slot: Slot) -> Result<()> {
        if self.contains(&address) {
            return Ok(());
        }
        ensure!(self.iter().count() < MAX_CLAIMS, ENOSPC, "it has had {MAX_CLAIMS} addresses");
        refuse_other_releases(address)?;
        let claim = SlotClaim::take(address, slot)?;
        self.push(claim.ok_or_else(|| error!(EBUSY, "slot {slot} of {address} is taken"))?);
        Ok(())
    }

    fn push(&self, claim: SlotClaim) {
        self.0[self.iter().count()].get_or_init(|| claim);
    }
}

impl SlotClaim {
    fn take(address: IpAddr, slot: Slot) -> io::Result<Option<Self>> {
        let Some(_version) = Claim::take(&version_name(address, slot))? else { return Ok(None) };
        let listener = claim::listen(&name(address, slot))?;
        Ok(listener.map(|listener| Self { address, listener, is_lost: false.into(), _version }))
    }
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
        let each = addresses.iter().map(|&address| SlotClaim::take(address, slot).transpose());
        if let Some(each) = each.collect::<Option<io::Result<Vec<_>>>>() {
            let claims = SlotClaims::default();
            each?.into_iter().for_each(|claim| claims.push(claim));
            return Ok((slot, claims));
        }
    }
    bail!(
        EBUSY,
        "{} processes already share {}; give further ones another address, such as --netdev 127.0.0.2",
        Slot::COUNT,
        addresses[0]
    )
}

fn refuse_other_releases(address: IpAddr) -> Result<()> {
    let prober = Prober::new()?;
    let call_if_other = |slot| {
        let is_ours = || prober.is_held(&version_name(address, slot));
        (!is_ours()).then(|| local_peer::call(address, slot).ok())?.filter(|_| !is_ours())
    };
    for slot in Slot::all() {
        let Some(call) = call_if_other(slot) else { continue };
        let pid = call.peer().map_or(0, |(pid, _)| pid);
        // A device of ours that has failed, because the program closed its other claim.
        if pid == std::process::id() {
            continue;
        }
        // It hangs up whether it cannot read this, or is one of ours in the middle of its exit.
        if Message::Probe.send(&call, &[]).is_ok() {
            fd::poll(&mut [call.fd().readable()], Some(SETUP_TIMEOUT));
        }
        ensure!(
            call_if_other(slot).is_none(),
            EBUSY,
            "process {pid} uses {address} with another release of Ferrule; run one release there, or \
             give each its own address, such as --netdev 127.0.0.2"
        );
    }
    Ok(())
}
