//! The man pages and shell completions, made from the command's own definitions.

use crate::{Command, Failure};
use clap::CommandFactory;
use clap_complete::Shell;
use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Completions {
    /// The shell that will read the script
    shell: Shell,
}

impl Completions {
    pub fn execute(self) -> Result<(), Failure> {
        // The generator would panic at a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Command::command(), "ferrule", &mut script);
        Ok(io::stdout().write_all(&script)?)
    }
}

#[derive(clap::Args)]
pub struct ManPages {
    /// Where the pages go, such as ~/.local/share/man/man1
    folder: PathBuf,
}

impl ManPages {
    pub fn execute(self) -> Result<(), Failure> {
        let written = fs::create_dir_all(&self.folder)
            .and_then(|()| clap_mangen::generate_to(Command::command(), &self.folder));
        Ok(written
            .map_err(|cause| format!("cannot write to {}: {cause}", self.folder.display()))?)
    }
}
