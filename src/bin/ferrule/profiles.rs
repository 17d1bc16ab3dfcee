//! `ferrule profiles`: the NICs that `--like` knows, or the file of one.

use crate::Failure;
use ferrule::host::profile::{BUILTIN, Builtin};

#[derive(clap::Args)]
pub struct Profiles {
    /// Print this profile's TOML, as a start for your own
    name: Option<String>,
}

impl Profiles {
    pub fn execute(self) -> Result<(), Failure> {
        let Some(name) = self.name else {
            let row = |it: &Builtin| format!("{:<22}{}\n", it.name, it.profile().description);
            return crate::print(&BUILTIN.iter().map(row).collect::<String>()).map(drop);
        };
        let builtin = Builtin::find(&name).ok_or_else(|| {
            let (name, names) = (name.escape_debug(), Builtin::names());
            Failure {
                message: format!("there is no profile '{name}'; accepted: {names}"),
                status: 2,
            }
        })?;
        crate::print(builtin.text).map(drop)
    }
}
