//! The folder that stands in for RDMA's part of `/sys` and `/dev`.
//!
//! Libibverbs takes a changed timestamp for a new device, so a tree is published once and shared.
//! The file that programs know by the *public* path `/sys/x` lies at `sys/x` inside it.

use super::pci;
use super::sysfs::{self, Node, Nodes};
use crate::host::fork::PerProcess;
use crate::host::interfaces::{self, DeviceInfo};
use crate::host::publish::{self, Content};
use crate::host::sync::Mutex;
use crate::host::tuning::TREE_LIFETIME;
use crate::host::{Result, error};
use std::fs::{self, OpenOptions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

/// The start of the name of a tree with live files. A hash follows.
const NAME: &str = "ferrule-sysfs-";
const HASH_DIGITS: usize = 16;
/// As in sysfs, for programs that size a buffer by it.
const LIVE_SIZE: u64 = 4096;

/// The tree of this process's devices.
pub fn root() -> Result<PathBuf> {
    static ROOT: PerProcess<Mutex<Option<PathBuf>>> = PerProcess::new();
    let mut root = ROOT.get().lock();
    // The process may have changed its user or its mounts, or left the tree unused for long.
    if let Some(root) = root.as_ref().filter(|root| publish::mark_used(root)) {
        return Ok(root.clone());
    }
    Ok(root.insert(publish_live(interfaces::devices(), &publish::places())?).clone())
}

/// The same tree, unless an interface has been renamed.
pub fn with_present_names() -> Result<PathBuf> {
    interfaces::refresh()?;
    publish_live(interfaces::devices(), &publish::places())
}

/// A tree for programs without the hooks, whose files say how things are now.
pub fn frozen() -> Result<PathBuf> {
    let devices = interfaces::devices();
    Tree { nodes: sysfs::freeze(sysfs::describe(devices)), devices }.publish("", &publish::places())
}

/// The public path at the end of a real one, if that is in a top folder of any process's tree.
pub fn public_part(real: &[u8]) -> Option<&[u8]> {
    let start = real.windows(NAME.len()).position(|part| part == NAME.as_bytes())?;
    let public = real.get(start + NAME.len() + HASH_DIGITS..)?;
    let mut rests = sysfs::TOPS.iter().filter_map(|top| public.strip_prefix(top.as_bytes()));
    let is_in_top = rests.any(|rest| matches!(rest, [] | [b'/', ..]));
    (is_in_top || pci::may_concern(public)).then_some(public)
}

/// The name of a device's file in `/dev/infiniband`.
pub fn uverbs_name(device: usize) -> Result<String> {
    let found = uverbs_folders(&root()?)?.into_iter().nth(device);
    let name = found.as_deref().and_then(Path::file_name);
    Ok(name.ok_or_else(|| error!(ENODEV, "the device tree is damaged"))?.to_string_lossy().into())
}

/// Without netlink, libibverbs lists devices in the order of `readdir`, which is the file system's
/// secret, and programs take the first. So the uverbs entries get their devices in that order.
fn uverbs_folders(root: &Path) -> io::Result<Vec<PathBuf>> {
    let mut folders = Vec::new();
    for entry in fs::read_dir(inside(root, sysfs::UVERBS_CLASS))? {
        let entry = entry?;
        folders.extend(entry.file_type()?.is_symlink().then(|| entry.path()));
    }
    Ok(folders)
}

pub fn inside(root: &Path, public: &str) -> PathBuf {
    root.join(public.trim_start_matches('/'))
}

fn publish_live(devices: &[DeviceInfo], places: &[PathBuf]) -> Result<PathBuf> {
    let root = Tree { nodes: sysfs::describe(devices), devices }.publish(NAME, places)?;
    publish::mark_used(&root);
    Ok(root)
}

struct Tree<'a> {
    nodes: Nodes,
    devices: &'a [DeviceInfo],
}

impl Tree<'_> {
    fn publish(&self, prefix: &str, places: &[PathBuf]) -> Result<PathBuf> {
        let mut hasher = DefaultHasher::new();
        (&self.nodes, LIVE_SIZE).hash(&mut hasher);
        publish::publish(&format!("{prefix}{:0HASH_DIGITS$x}", hasher.finish()), self, places)
    }
}

impl Content for Tree<'_> {
    fn write(&self, root: &Path) -> io::Result<()> {
        let create = |path| OpenOptions::new().write(true).create_new(true).mode(0o444).open(path);
        for (path, node) in &self.nodes {
            let path = inside(root, path);
            fs::create_dir_all(path.parent().unwrap_or(root))?;
            match node {
                Node::Folder => fs::create_dir_all(path)?,
                Node::File(line) => writeln!(create(path)?, "{line}")?,
                Node::Live(_) => create(path)?.set_len(LIVE_SIZE)?,
                Node::Link(target) => symlink(target, path)?,
            }
        }
        for (folder, device) in uverbs_folders(root)?.iter().zip(self.devices) {
            writeln!(create(folder.join("ibdev"))?, "{}", device.name)?;
        }
        Ok(())
    }

    fn is_whole(&self, root: &Path) -> bool {
        self.nodes.keys().all(|path| rustix::fs::lstat(inside(root, path)).is_ok())
    }

    /// Each list of interfaces has a tree, and on a host of containers that list keeps changing.
    /// Frozen trees stay, since their programs could not make them again.
    fn published(&self, root: &Path) {
        publish::remove_unused(root, NAME, TREE_LIFETIME);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::{self, interfaces::Interface};
    use std::collections::BTreeSet;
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
            publish_live(&devices, &[self.0.join("missing"), self.0.clone()]).unwrap()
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

        let pkey = "sys/class/infiniband/ferrule0/ports/1/pkeys/0";
        fs::remove_file(first.join(pkey)).unwrap();
        let text = fs::read_to_string(scratch.publish(1).join(pkey)).unwrap();
        assert_eq!(text, "0xffff\n");
    }

    #[test]
    fn a_new_tree_removes_those_that_are_long_unused() {
        let scratch = Scratch::new();
        let [unused, used, recent] = [1, 2, 3].map(|count| scratch.publish(count));
        let other = unused.with_file_name("counters");
        fs::create_dir(&other).unwrap();
        for folder in [&unused, &used, &other] {
            let long_ago = std::time::SystemTime::now() - 2 * TREE_LIFETIME;
            fs::File::open(folder).unwrap().set_modified(long_ago).unwrap();
        }
        scratch.publish(2);
        let new = scratch.publish(4);

        let left = fs::read_dir(new.parent().unwrap()).unwrap().map(|it| it.unwrap().path());
        assert_eq!(left.collect::<BTreeSet<_>>(), [used, recent, other, new].into());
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
        let entries = fs::read_dir(inside(&scratch.publish(12), sysfs::UVERBS_CLASS)).unwrap();
        let names = entries.filter_map(|it| fs::read_to_string(it.ok()?.path().join("ibdev")).ok());
        assert!(names.eq((0..12).map(|number| format!("ferrule{number}\n"))));
    }
}
