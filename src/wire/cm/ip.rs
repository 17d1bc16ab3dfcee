//! How IP addresses and ports ride on connection management (IBTA annex A11).

use super::fields::Field;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// What a request asks for: a port space and a port in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ServiceId(pub u64);

impl ServiceId {
    pub fn new(port_space: u16, port: u16) -> Self {
        Self(u64::from(port_space) << 16 | u64::from(port))
    }

    pub fn port(self) -> u16 {
        self.0 as u16
    }
}

/// The start of a request's private data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpHeader {
    /// Of the same family as `dst`.
    pub src: SocketAddr,
    pub dst: IpAddr,
}

const VERSION: Field = Field::new(0, 0, 8);
const IP_VERSION: Field = Field::new(1, 0, 4);
const SRC_PORT: Field = Field::new(2, 0, 16);
const SRC: Field = Field::new(4, 0, 128);
const DST: Field = Field::new(20, 0, 128);

impl IpHeader {
    pub const LEN: usize = 36;

    pub fn parse(private_data: &[u8]) -> Option<Self> {
        let bytes = private_data.get(..Self::LEN).filter(|bytes| VERSION.get::<u8>(bytes) == 0)?;
        let address = |field: Field| match IP_VERSION.get::<u8>(bytes) {
            4 => Some(IpAddr::V4(Ipv4Addr::from_bits(field.get(bytes)))),
            6 => Some(IpAddr::V6(field.get(bytes))),
            _ => None,
        };
        Some(Self { src: SocketAddr::new(address(SRC)?, SRC_PORT.get(bytes)), dst: address(DST)? })
    }

    /// The header, followed by the program's own data.
    pub fn emit(&self, data: &[u8]) -> Vec<u8> {
        // Unlike in a GID, zeros alone precede an IPv4 address.
        let widen = |address| match address {
            IpAddr::V4(v4) => Ipv6Addr::from_bits(v4.to_bits().into()),
            IpAddr::V6(v6) => v6,
        };
        let mut bytes = [0; Self::LEN];
        IP_VERSION.set::<u8>(&mut bytes, if self.dst.is_ipv4() { 4 } else { 6 });
        SRC_PORT.set(&mut bytes, self.src.port());
        SRC.set(&mut bytes, widen(self.src.ip()));
        DST.set(&mut bytes, widen(self.dst));
        [&bytes, data].concat()
    }
}
