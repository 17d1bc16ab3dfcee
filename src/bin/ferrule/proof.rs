//! `--require-traffic`: learning from a command's processes whether any had a message.

use crate::Failure;
use crate::child::Child;
use ferrule::host::settings::values;
use ferrule::host::{proof, random};
use std::env;
use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

const NO_TRAFFIC: u8 = 67;

#[derive(clap::Args)]
pub struct Requirements {
    /// Exit with 67 if the command succeeds and no message has gone through Ferrule, or no
    /// process has had BYTES of them
    #[arg(long, value_name = "BYTES", num_args = 0..=1, require_equals = true,
          default_missing_value = "0", value_parser = |text: &str| values::bytes(text.trim()))]
    require_traffic: Option<u64>,
}

/// The folder in which processes record what has happened. Dropping it removes that.
pub struct Proof {
    /// Any user may write there, but only those who are told its name can find it.
    folder: PathBuf,
    bytes: u64,
    /// Removes it, even if we are killed.
    cleaner: Child,
}

impl Requirements {
    /// `None` if nothing is required. Call it before any thread starts.
    pub fn begin(&self) -> Result<Option<Proof>, Failure> {
        let Some(bytes) = self.require_traffic else { return Ok(None) };
        // First those that every user can reach.
        let places = ["/tmp".into(), "/var/tmp".into(), env::temp_dir(), "/dev/shm".into()];
        let name = format!("ferrule-proof-{:016x}", random());
        let outer = (places.iter().map(|place: &PathBuf| place.join(&name)))
            .find(|outer| outer.is_absolute() && create_folder(outer, 0o711).is_ok())
            .ok_or("--require-traffic needs a temporary folder; set TMPDIR to one of your own")?;
        let cleaner = Child::fork(|parent| {
            parent.wait_for_end();
            let _ = fs::remove_dir_all(&outer);
        })?;
        let proof =
            Proof { folder: outer.join(format!("{:016x}.{bytes}", random())), bytes, cleaner };
        create_folder(&proof.folder, 0o733)?;
        Ok(Some(proof))
    }
}

fn create_folder(path: &Path, mode: u32) -> io::Result<()> {
    fs::create_dir(path).and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
}

impl Proof {
    /// For the command's environment. It keeps the folders of the launchers above us.
    pub fn variable(&self) -> (OsString, OsString) {
        let mut folders = self.folder.clone().into_os_string();
        if let Some(outer) = env::var_os(proof::VARIABLE).filter(|outer| !outer.is_empty()) {
            folders.extend([":".into(), outer]);
        }
        (proof::VARIABLE.into(), folders)
    }

    /// For when the command has succeeded.
    pub fn check(&self) -> Result<(), Failure> {
        if self.folder.join(proof::TRAFFIC).is_symlink() {
            return Ok(());
        }
        let lack = match self.bytes {
            0 => "no message went through Ferrule".into(),
            bytes => format!("no process had {bytes} bytes go through Ferrule"),
        };
        let message = format!("the command succeeded, but {lack} (--require-traffic)");
        Err(Failure { message, status: NO_TRAFFIC })
    }
}

impl Drop for Proof {
    fn drop(&mut self) {
        self.cleaner.end();
        // The cleaner may have been killed.
        let _ = self.folder.parent().map(fs::remove_dir_all);
    }
}
