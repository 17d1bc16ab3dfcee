//! Claims: how the processes on one address divide what they share, without a daemon.
//!
//! A claim is an abstract Unix socket name. It is scoped to the network namespace, needs no
//! file, and ends with its holder. These names are shared with every other release of Ferrule.

use super::local::LocalSocket;
use crate::wire::Slot;
use std::fmt::Display;
use std::io;
use std::net::IpAddr;

/// The socket name for `what` on an address, as in `ferrule/127.0.0.1/slot/3`.
pub fn name(address: IpAddr, what: impl Display) -> String {
    format!("ferrule/{address}/{what}")
}

#[derive(Debug)]
pub struct Claim(LocalSocket);

impl Claim {
    /// Returns `None` if someone has it, this process included.
    pub fn take(name: &str) -> io::Result<Option<Self>> {
        Ok(bind(LocalSocket::datagram()?, name)?.map(Self))
    }

    /// The claim lasts while any process has this socket.
    pub fn into_socket(self) -> LocalSocket {
        self.0
    }
}

/// Claims a name that other processes can connect to.
pub fn listen(name: &str) -> io::Result<Option<LocalSocket>> {
    let socket = bind(LocalSocket::sequenced()?, name)?;
    socket.as_ref().map(LocalSocket::listen).transpose()?;
    Ok(socket)
}

fn bind(socket: LocalSocket, name: &str) -> io::Result<Option<LocalSocket>> {
    match socket.bind(name) {
        Ok(()) => Ok(Some(socket)),
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
        Err(error) => Err(error),
    }
}

/// Claims are real even in a simulation, so each has a device of its own.
#[cfg(any(test, fuzzing))]
pub fn unused_address() -> IpAddr {
    std::net::Ipv6Addr::from(0x2001_0db8 << 96 | u128::from(super::random())).into()
}

/// Asks whether claims are held, at one system call each.
pub struct Prober(LocalSocket);

impl Prober {
    pub fn new() -> io::Result<Self> {
        LocalSocket::datagram().map(Self)
    }

    pub fn is_held(&self, name: &str) -> bool {
        self.0.connect(name).is_ok()
    }

    /// The slot that holds a [`SignedClaim`]. `hint` is tried first.
    pub fn holder(&self, name: &str, hint: Option<Slot>) -> Option<Slot> {
        let signed = |&slot: &Slot| self.is_held(&signature(name, slot));
        hint.filter(signed).or_else(|| self.is_held(name).then(|| Slot::all().find(signed))?)
    }
}

/// A claim whose holder can be found, so that packets can be relayed to it.
#[derive(Debug)]
pub struct SignedClaim {
    // Dropped in this order, so that no signature outlives its claim.
    _signature: Claim,
    _claim: Claim,
}

impl SignedClaim {
    pub fn take(name: &str, slot: Slot) -> io::Result<Option<Self>> {
        let Some(claim) = Claim::take(name)? else { return Ok(None) };
        let signature = Claim::take(&signature(name, slot))?;
        Ok(signature.map(|signature| Self { _signature: signature, _claim: claim }))
    }
}

fn signature(name: &str, slot: Slot) -> String {
    format!("{name}@{slot}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_excludes_others_names_its_holder_and_ends_with_it() {
        let name = name([127, 0, 0, 1].into(), format_args!("test/{}", crate::host::random()));
        let (slot, prober) = (Slot::new(77).unwrap(), Prober::new().unwrap());

        let claim = SignedClaim::take(&name, slot).unwrap().unwrap();
        assert!(Claim::take(&name).unwrap().is_none());
        assert_eq!(prober.holder(&name, Slot::new(3)), Some(slot));

        drop(claim);
        assert_eq!(prober.holder(&name, Some(slot)), None);
        assert!(Claim::take(&name).unwrap().is_some());
    }
}
