//! The folder that stands in for RDMA's part of `/sys` and `/dev`.
//!
//! Libibverbs takes a changed timestamp for a new device, so a tree is published once and shared.

use super::publish::{self, Content};
use super::sysfs::{self, Node, Nodes};
use crate::host::Result;
use crate::host::fork::PerProcess;
use crate::host::interfaces::{self, DeviceInfo};
use crate::host::sync::Mutex;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// The tree of this process's devices. The real path `/sys/x` lies at `sys/x` inside it.
pub fn root() -> Result<PathBuf> {
    static ROOT: PerProcess<Mutex<Option<PathBuf>>> = PerProcess::new();
    let mut root = ROOT.get().lock();
    // The process may have changed its user or its mounts.
    if let Some(root) = root.as_ref().filter(|root| root.is_dir()) {
        return Ok(root.clone());
    }
    Ok(root.insert(publish(interfaces::devices(), &publish::places())?).clone())
}

fn publish(devices: &[DeviceInfo], places: &[PathBuf]) -> Result<PathBuf> {
    let nodes = sysfs::describe(devices);
    let mut hasher = DefaultHasher::new();
    nodes.hash(&mut hasher);
    publish::publish(&format!("{:016x}", hasher.finish()), &Tree { nodes, devices }, places)
}

struct Tree<'a> {
    nodes: Nodes,
    devices: &'a [DeviceInfo],
}

impl Content for Tree<'_> {
    fn write(&self, root: &Path) -> io::Result<()> {
        write(root, &self.nodes, self.devices)
    }

    fn is_whole(&self, root: &Path) -> bool {
        self.nodes.keys().all(|path| root.join(path).symlink_metadata().is_ok())
    }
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
    use crate::host::{self, interfaces::Interface};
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
