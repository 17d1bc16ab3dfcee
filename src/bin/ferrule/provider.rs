//! `ferrule provider`: lets stock libibverbs load Ferrule as a plain plug-in, with no preloading.

use crate::options::Options;
use crate::{Failure, library, run};
use ferrule::host::interfaces;
use ferrule::standin::tree;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

const DEVICE_FOLDER: &str = "/dev/infiniband";
const BEHIND_EACH_DEVICE: &str = "/dev/null";
const DRIVER_FILE: &str = "/etc/libibverbs.d/ferrule.driver";

#[derive(clap::Args)]
pub struct Provider {
    /// Name the plug-in in /etc/libibverbs.d/ferrule.driver instead of RDMAV_DRIVERS
    #[arg(long)]
    system: bool,
    #[command(flatten)]
    options: Options,
}

impl Provider {
    pub fn execute(self) -> Result<(), Failure> {
        let settings = self.options.apply()?;
        let devices = interfaces::discover(&settings)?;
        if kernel_lists_devices() {
            return Err("this kernel has RDMA support, so libibverbs will list only the kernel's \
                        devices; use `ferrule run`"
                .into());
        }
        let plugin =
            match library::installed_plugin() {
                Some(plugin) => plugin,
                None if self.system => return Err(
                    "--system needs Ferrule installed with CMake, where other users cannot write"
                        .into(),
                ),
                None => library::unpacked_plugin()?,
            };
        let plugin = plugin.to_string_lossy();
        // Neither way to name a driver has any quoting.
        let separators = if self.system { [' ', '\t'] } else { [':', ';'] };
        if plugin.contains(separators) {
            return Err(format!("libibverbs would split the path {plugin}; move Ferrule").into());
        }
        (0..devices.len()).try_for_each(make_device_file)?;
        let sysfs = tree::frozen()?.join("sys");

        if self.system {
            write_driver_file(&plugin)?;
        }
        // The variable is read first, and the system's rxe provider would take a device by its name.
        if !self.system || settings.profile.source.is_some() {
            export("RDMAV_DRIVERS", &plugin);
        }
        export("SYSFS_PATH", &sysfs.to_string_lossy());
        self.options.variables().for_each(|(name, value)| export(name, value));
        run::variables_for(&settings.profile).iter().for_each(|(name, value)| export(name, value));
        Ok(())
    }
}

/// Libibverbs reads `SYSFS_PATH` only when it cannot have this socket.
fn kernel_lists_devices() -> bool {
    // SAFETY: neither call takes a pointer, and the descriptor is ours.
    unsafe {
        let socket = libc::socket(libc::AF_NETLINK, libc::SOCK_RAW, libc::NETLINK_RDMA);
        socket >= 0 && libc::close(socket) == 0
    }
}

/// The shipped file leaves it to the loader to find the plug-in. This one says where it is.
fn write_driver_file(plugin: &str) -> Result<(), Failure> {
    let text = include_str!("../../../provider-cfg/ferrule.driver").replace("ferrule", plugin);
    let path = Path::new(DRIVER_FILE);
    if fs::read_to_string(path).is_ok_and(|found| found == text) {
        return Ok(());
    }
    let written =
        fs::create_dir_all(path.parent().unwrap_or(path)).and_then(|()| fs::write(path, text));
    Ok(written
        .map_err(|cause| format!("cannot write {DRIVER_FILE}: {cause}; run this once as root"))?)
}

/// Libibverbs looks nowhere else for it, so this step needs root.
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
