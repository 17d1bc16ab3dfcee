//! `ferrule dissector`: the Lua scripts with which Wireshark decodes what it does not know.

use crate::Failure;

#[derive(clap::Args)]
pub struct Dissector {
    #[arg(value_enum, default_value = "uet")]
    protocol: Protocol,
}

#[derive(Clone, clap::ValueEnum)]
enum Protocol {
    /// Ultra Ethernet Transport
    Uet,
    /// The headers that follow the BTH of an XRC packet
    Xrc,
}

impl Dissector {
    pub fn execute(self) -> Result<(), Failure> {
        let script = match self.protocol {
            Protocol::Uet => include_str!("uet.lua"),
            Protocol::Xrc => include_str!("xrc.lua"),
        };
        crate::print(script).map(drop)
    }
}
