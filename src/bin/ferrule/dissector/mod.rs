//! `ferrule dissector`: the Lua script with which Wireshark decodes Ultra Ethernet Transport.

use crate::Failure;

pub fn execute() -> Result<(), Failure> {
    crate::print(include_str!("uet.lua")).map(drop)
}
