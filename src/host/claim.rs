//! Claims: how the processes on one address divide what they share, without a daemon.
//!
//! A claim is an abstract Unix socket name. It is scoped to the network namespace, needs no
//! file, and ends with its holder. These names are shared with every other release of Ferrule.

use super::local::LocalSocket;
use crate::wire::Slot;
use std::fmt::{Debug, Display};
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

/// For a test that takes the kernel's claims.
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
}

/// Where claims are kept: in the [`Kernel`], or in a simulation.
pub trait Claims: Debug + Send + Sync {
    /// Returns `None` if someone has it. Dropping the result ends the claim.
    fn take(&self, name: &str) -> io::Result<Option<AnyClaim>>;

    /// Gives a function that says whether a claim is held.
    fn prober(&self) -> io::Result<IsHeld<'_>>;

    /// The slot that holds a [`SignedClaim`]. The search begins at `likely`.
    fn holder(&self, name: &str, likely: usize) -> Option<Slot> {
        let is_held = self.prober().ok().filter(|is_held| is_held(name))?;
        let digit = |place, first, count| {
            let mut digits = (first..first + count).map(|digit| digit % count);
            digits.find(|&digit| is_held(&signature(name, place, digit)))
        };
        Slot::new(digit(1, likely / BASE, Slot::COUNT / BASE)? * BASE + digit(0, likely, BASE)?)
    }
}

pub type AnyClaim = Box<dyn Debug + Send + Sync>;
pub type IsHeld<'a> = Box<dyn Fn(&str) -> bool + 'a>;

#[derive(Debug)]
pub struct Kernel;

impl Claims for Kernel {
    fn take(&self, name: &str) -> io::Result<Option<AnyClaim>> {
        Ok(Claim::take(name)?.map(|claim| Box::new(claim) as AnyClaim))
    }

    fn prober(&self) -> io::Result<IsHeld<'_>> {
        let prober = Prober::new()?;
        Ok(Box::new(move |name| prober.is_held(name)))
    }
}

/// A claim whose holder can be found, so that packets can be relayed to it. Two more claims spell
/// its slot, a digit each, so that finding it takes at most 24 tries and not 128.
#[derive(Debug)]
pub struct SignedClaim {
    // Dropped in this order, so that no signature outlives its claim.
    _signature: [AnyClaim; 2],
    _claim: AnyClaim,
}

const BASE: usize = 16;

impl SignedClaim {
    pub fn take(claims: &dyn Claims, name: &str, slot: Slot) -> io::Result<Option<Self>> {
        let Some(claim) = claims.take(name)? else { return Ok(None) };
        let (sign, slot) = (
            |place, digit| claims.take(&signature(name, place, digit)),
            usize::from(slot.number()),
        );
        let digits = sign(0, slot % BASE)?.zip(sign(1, slot / BASE)?);
        Ok(digits.map(|digits| Self { _signature: digits.into(), _claim: claim }))
    }
}

fn signature(name: &str, place: usize, digit: usize) -> String {
    format!("{name}@{place}:{digit}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_excludes_others_names_its_holder_and_ends_with_it() {
        let name = name([127, 0, 0, 1].into(), format_args!("test/{}", crate::host::random()));
        let slot = Slot::new(77).unwrap();

        let claim = SignedClaim::take(&Kernel, &name, slot).unwrap().unwrap();
        assert!(Claim::take(&name).unwrap().is_none());
        assert_eq!([0, 77, 127].map(|likely| Kernel.holder(&name, likely)), [Some(slot); 3]);

        drop(claim);
        assert_eq!(Kernel.holder(&name, 77), None);
        assert!(Claim::take(&name).unwrap().is_some());
    }
}
