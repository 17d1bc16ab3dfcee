//! The folder that stands in for RDMA's part of `/sys` and `/dev`.
//!
//! Libibverbs takes a changed timestamp for a new device, and other processes may be reading. So a
//! tree is named by its content, published by a rename and never rewritten.

use super::sysfs::{self, Node, Nodes};
use crate::host::fork::PerProcess;
use crate::host::interfaces::{self, DeviceInfo};
use crate::host::sync::Mutex;
use crate::host::thread::effective_uid;
use crate::host::{self, Result, bail};
use std::fs::{self, DirBuilder};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

/// How many names to try in one place, when someone else has the first or a cleaner has thinned it.
const ATTEMPTS: usize = 8;

/// The tree of this process's devices. The real path `/sys/x` lies at `sys/x` inside it.
pub fn root() -> Result<PathBuf> {
    static ROOT: PerProcess<Mutex<Option<PathBuf>>> = PerProcess::new();
    let mut root = ROOT.get().lock();
    // The process may have changed its user or its mounts.
    if let Some(root) = root.as_ref().filter(|root| root.is_dir()) {
        return Ok(root.clone());
    }
    Ok(root.insert(publish(interfaces::devices(), &places())?).clone())
}

/// Where a tree may go. A container with a read-only root still has `/dev/shm`.
fn places() -> Vec<PathBuf> {
    let named = ["XDG_RUNTIME_DIR", "TMPDIR"].into_iter().filter_map(std::env::var_os);
    let usual = ["/tmp", "/dev/shm", "/var/tmp"].map(Into::into);
    // Libibverbs has 256 bytes for a device's whole path.
    let suits = |place: &PathBuf| place.is_absolute() && place.as_os_str().len() <= 128;
    named.chain(usual).map(PathBuf::from).filter(suits).collect()
}

fn publish(devices: &[DeviceInfo], places: &[PathBuf]) -> Result<PathBuf> {
    let nodes = sysfs::describe(devices);
    let mut hasher = DefaultHasher::new();
    nodes.hash(&mut hasher);
    let name = format!("{:016x}", hasher.finish());

    let mut causes = Vec::new();
    for place in places {
        match publish_in(place, &name, &nodes, devices) {
            Ok(root) => return Ok(root),
            Err(cause) => causes.push(format!("{}: {cause}", place.display())),
        }
    }
    bail!(EROFS, "no folder can hold it ({}); set TMPDIR to a writable one", causes.join("; "))
}

fn publish_in(
    place: &Path,
    name: &str,
    nodes: &Nodes,
    devices: &[DeviceInfo],
) -> io::Result<PathBuf> {
    for attempt in 0..ATTEMPTS {
        let suffix = if attempt == 0 { String::new() } else { format!(".{attempt}") };
        let folder = place.join(format!("ferrule-{}{suffix}", effective_uid()));
        if !make_private(&folder)? {
            continue;
        }
        let root = folder.join(name);
        if !root.exists() {
            let draft = folder.join(format!("draft-{:016x}", host::random()));
            let written = write(&draft, nodes, devices).and_then(|()| fs::rename(&draft, &root));
            if written.is_err() {
                let _ = fs::remove_dir_all(&draft);
                // Losing the race to another process is as good as winning it.
                written.or_else(|cause| if root.exists() { Ok(()) } else { Err(cause) })?;
            }
        }
        if nodes.keys().all(|path| root.join(path).symlink_metadata().is_ok()) {
            return Ok(root);
        }
    }
    Err(io::Error::other("every name is taken"))
}

/// Makes the folder, or tells whether the one that is there is ours alone.
fn make_private(folder: &Path) -> io::Result<bool> {
    match DirBuilder::new().mode(0o700).create(folder) {
        Err(cause) if cause.kind() != ErrorKind::AlreadyExists => return Err(cause),
        _ => {}
    }
    let found = folder.symlink_metadata()?;
    Ok(found.is_dir() && found.uid() == effective_uid() && found.mode() & 0o077 == 0)
}

fn write(root: &Path, nodes: &Nodes, devices: &[DeviceInfo]) -> io::Result<()> {
    for (path, node) in nodes {
        let path = root.join(path);
        fs::create_dir_all(path.parent().unwrap_or(root))?;
        match node {
            Node::Folder => fs::create_dir_all(path)?,
            Node::File(line) => fs::write(path, format!("{line}\n"))?,
            Node::Link(target) => symlink(target, path)?,
        }
    }
    // Libibverbs lists devices in the order of `readdir`, which is the file system's secret, and
    // programs take the first. So the uverbs entries get their devices in that order.
    let entries = fs::read_dir(root.join(sysfs::UVERBS_CLASS))?.collect::<io::Result<Vec<_>>>()?;
    let folders = entries.iter().map(fs::DirEntry::path).filter(|path| path.is_dir());
    for (folder, device) in folders.zip(devices) {
        fs::write(folder.join("ibdev"), format!("{}\n", device.name))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::interfaces::Interface;
    use std::os::unix::fs::PermissionsExt;

    struct Scratch(PathBuf);

    impl Scratch {
        fn new() -> Self {
            let path = std::env::temp_dir().join(format!("ferrule-test-{:x}", host::random()));
            fs::create_dir(&path).unwrap();
            Self(path)
        }

        fn publish(&self, count: u8) -> PathBuf {
            let device = |number: u8| {
                let addresses = vec![[127, 0, 0, number + 1].into()];
                let interface = Interface { name: "lo".into(), addresses, ..Interface::default() };
                DeviceInfo::new(number.into(), interface, false)
            };
            let devices: Vec<_> = (0..count).map(device).collect();
            publish(&devices, &[self.0.join("missing"), self.0.clone()]).unwrap()
        }
    }

    impl Drop for Scratch {
        fn drop(&mut self) {
            fs::remove_dir_all(&self.0).unwrap();
        }
    }

    #[test]
    fn a_tree_is_shared_until_it_is_damaged() {
        let scratch = Scratch::new();
        let first = scratch.publish(1);
        assert_eq!(scratch.publish(1), first);
        assert_ne!(scratch.publish(2), first);

        let gid = "sys/class/infiniband/ferrule0/ports/1/gids/0";
        fs::remove_file(first.join(gid)).unwrap();
        let text = fs::read_to_string(scratch.publish(1).join(gid)).unwrap();
        assert_eq!(text, "0000:0000:0000:0000:0000:ffff:7f00:0001\n");
    }

    #[test]
    fn a_folder_that_others_can_write_is_not_used() {
        let scratch = Scratch::new();
        let first = scratch.publish(1);
        fs::set_permissions(first.parent().unwrap(), fs::Permissions::from_mode(0o777)).unwrap();
        assert_ne!(scratch.publish(1), first);
    }

    #[test]
    fn devices_are_listed_in_order() {
        let scratch = Scratch::new();
        let entries = fs::read_dir(scratch.publish(12).join(sysfs::UVERBS_CLASS)).unwrap();
        let names = entries.filter_map(|it| fs::read_to_string(it.ok()?.path().join("ibdev")).ok());
        assert!(names.eq((0..12).map(|number| format!("ferrule{number}\n"))));
    }
}
