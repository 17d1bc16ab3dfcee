//! `ferrule provider`: lets stock libibverbs load Ferrule as a plain plug-in, with no preloading.

use crate::options::Options;
use crate::{Failure, run};
use ferrule::host::interfaces;
use ferrule::standin::tree;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

const DEVICE_FOLDER: &str = "/dev/infiniband";
const BEHIND_EACH_DEVICE: &str = "/dev/null";

#[derive(clap::Args)]
pub struct Provider {
    #[command(flatten)]
    options: Options,
}

impl Provider {
    pub fn execute(self) -> Result<(), Failure> {
        let devices = interfaces::discover(&self.options.apply()?)?;
        // Libibverbs appends the number of its private ABI, for each of which there is a link.
        let stem = run::find_library()?.with_file_name("libibverbs/libferrule");
        if !stem.parent().is_some_and(Path::is_dir) {
            return Err("the plug-in's links are missing; build or install with CMake".into());
        }
        (0..devices.len()).try_for_each(make_device_file)?;

        let sysfs = tree::root()?.join("sys");
        let paths = [("SYSFS_PATH", sysfs), ("RDMAV_DRIVERS", stem)];
        for (name, path) in paths {
            export(name, &path.to_string_lossy());
        }
        self.options.variables().for_each(|(name, value)| export(name, value));
        Ok(())
    }
}

/// Libibverbs looks nowhere else for it, so this is the one step that needs root.
fn make_device_file(number: usize) -> Result<(), Failure> {
    let path = Path::new(DEVICE_FOLDER).join(format!("uverbs{number}"));
    let name = path.display();
    if path.read_link().is_ok_and(|target| target == Path::new(BEHIND_EACH_DEVICE)) {
        return Ok(());
    }
    if path.symlink_metadata().is_ok() {
        return Err(format!("{name} belongs to another device; use `ferrule run`").into());
    }
    let made = fs::create_dir_all(DEVICE_FOLDER).and_then(|()| symlink(BEHIND_EACH_DEVICE, &path));
    Ok(made.map_err(|cause| format!("cannot make {name}: {cause}; run this once as root"))?)
}

fn export(name: &str, value: &str) {
    println!("export {name}='{}'", value.replace('\'', r"'\''"));
}
