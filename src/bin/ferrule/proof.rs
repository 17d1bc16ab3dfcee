//! `--require-traffic`: learning from a command's processes whether any had a message.

use crate::{Failure, signals};
use ferrule::host::{proof, random};
use rustix::process::{Pid, WaitOptions, setsid, waitpid};
use std::env;
use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io::{self, PipeWriter, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

const NO_TRAFFIC: u8 = 67;

#[derive(clap::Args)]
pub struct Requirements {
    /// Exit with 67 if the command succeeds and no message has gone through Ferrule
    #[arg(long)]
    require_traffic: bool,
}

/// The folder in which processes record what has happened. Dropping it removes that.
pub struct Proof {
    /// Any user may write there, but only those who are told its name can find it.
    folder: PathBuf,
    outer: PathBuf,
    /// A process that removes it if we are killed, and so close this pipe.
    cleaner: (Pid, PipeWriter),
}

impl Requirements {
    /// `None` if nothing is required. Call it before any thread starts.
    pub fn begin(&self) -> Result<Option<Proof>, Failure> {
        if !self.require_traffic {
            return Ok(None);
        }
        // First those that every user can reach.
        let places = ["/tmp".into(), "/var/tmp".into(), env::temp_dir(), "/dev/shm".into()];
        let name = format!("ferrule-proof-{:016x}", random());
        let outer = (places.iter().map(|place: &PathBuf| place.join(&name)))
            .find(|outer| outer.is_absolute() && create_folder(outer, 0o711).is_ok())
            .ok_or("--require-traffic needs a temporary folder; set TMPDIR to one of your own")?;
        let (folder, cleaner) = (outer.join(format!("{:016x}", random())), start_cleaner(&outer)?);
        let proof = Proof { folder, outer, cleaner };
        create_folder(&proof.folder, 0o733)?;
        Ok(Some(proof))
    }
}

fn create_folder(path: &Path, mode: u32) -> io::Result<()> {
    fs::create_dir(path).and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
}

fn start_cleaner(folder: &Path) -> io::Result<(Pid, PipeWriter)> {
    let (mut reader, writer) = io::pipe()?;
    // SAFETY: this process has one thread.
    match unsafe { libc::fork() } {
        ..0 => Err(io::Error::last_os_error()),
        0 => {
            drop(writer);
            // What ends our process group must not end it.
            let _ = setsid();
            let _ = reader.read_to_end(&mut Vec::new());
            let _ = fs::remove_dir_all(folder);
            // SAFETY: the call takes no pointer.
            unsafe { libc::_exit(0) }
        }
        pid => Ok((Pid::from_raw(pid).expect("it is positive"), writer)),
    }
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
        if self.folder.join(proof::TRAFFIC.name).is_symlink() {
            return Ok(());
        }
        let message =
            "the command succeeded, but no message went through Ferrule (--require-traffic)";
        Err(Failure { message: message.into(), status: NO_TRAFFIC })
    }
}

impl Drop for Proof {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.outer);
        let (cleaner, _) = self.cleaner;
        signals::send(cleaner.as_raw_pid(), libc::SIGKILL);
        let _ = waitpid(Some(cleaner), WaitOptions::empty());
    }
}
