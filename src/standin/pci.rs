//! The PCI functions of a profile's devices, as sysfs would show them.
//!
//! The machine has a PCI bus of its own, so the tree stands in only for what a device's path adds
//! to it. That is found by name and shows in no listing: those who walk the bus expect a
//! configuration space.

use super::sysfs::{Node, Nodes, add_files, add_link};
use crate::host::interfaces::{self, DeviceInfo};
use crate::host::profile::PciPath;
use crate::host::settings;
use once_cell::sync::Lazy;

const ROOTS: &str = "/sys/devices/pci";
const FUNCTIONS: &str = "/sys/bus/pci/devices/";
const BUSES: &str = "/sys/class/pci_bus/";

/// Whether a public path is of the kind that [`tops`] gives, or lies in one.
pub fn may_concern(path: &[u8]) -> bool {
    [ROOTS, FUNCTIONS, BUSES].iter().any(|start| path.starts_with(start.as_bytes()))
}

/// The folders and links that the tree stands in for.
pub fn tops() -> &'static [String] {
    static TOPS: Lazy<Vec<String>> = Lazy::new(|| {
        if settings::get().profile.pci.path(0).is_none() {
            return Vec::new();
        }
        let paths = interfaces::devices().iter().filter_map(DeviceInfo::pci_path);
        let tops =
            paths.map(|path| Additions::of(&path)).flat_map(|Additions { top, links, .. }| {
                links.into_iter().map(|(link, _)| link).chain([top])
            });
        tops.collect()
    });
    &TOPS
}

/// What a device's path adds to the machine's sysfs.
struct Additions {
    /// The first folder on the way that the machine lacks, or else the device's own.
    top: String,
    /// The folders of the bridges from there on.
    bridges: Vec<String>,
    /// Each with the folder that it leads to.
    links: Vec<(String, String)>,
}

impl Additions {
    fn of(path: &PciPath) -> Self {
        let is_missing = |folder: &str| rustix::fs::lstat(folder).is_err();
        let (own, mut parent) = (path.to_string(), format!("/sys/devices/{}", path.root()));
        let mut top = is_missing(&parent).then(|| parent.clone());
        let (mut bridges, mut links) = (Vec::new(), Vec::new());
        for address in path.addresses() {
            let (folder, bus) =
                (format!("{parent}/{address}"), &address[..address.len() - ":00.0".len()]);
            // NCCL finds a function through its bus.
            if top.is_some() && is_missing(&format!("{BUSES}{bus}")) {
                links.push((format!("{BUSES}{bus}"), format!("{parent}/pci_bus/{bus}")));
            }
            top = top.or_else(|| (folder == own || is_missing(&folder)).then(|| folder.clone()));
            if top.is_some() && is_missing(&format!("{FUNCTIONS}{address}")) {
                links.push((format!("{FUNCTIONS}{address}"), folder.clone()));
            }
            bridges.extend((top.is_some() && folder != own).then(|| folder.clone()));
            parent = folder;
        }
        Self { top: top.unwrap_or(own), bridges, links }
    }
}

/// Describes the function at `path` and the way to it.
pub fn add(nodes: &mut Nodes, device: &DeviceInfo, path: &PciPath) {
    const BRIDGE: &str = "0x060400";
    const ETHERNET: &str = "0x020000";
    const INFINIBAND: &str = "0x020700";
    let Additions { bridges, links, .. } = Additions::of(path);
    for (link, folder) in links {
        add_link(nodes, link, &folder);
        nodes.insert(folder, Node::Folder);
    }
    for folder in bridges {
        add_function(nodes, &folder, BRIDGE, device.numa_node());
    }

    let (folder, pci) = (path.to_string(), &device.profile.pci);
    let class = if device.profile.is_infiniband { INFINIBAND } else { ETHERNET };
    add_function(nodes, &folder, class, device.numa_node());
    let mut uevent = String::new();
    if let Some(driver) = &pci.driver {
        // The machine need not have the driver, and `realpath` must find its name.
        let target = format!("{folder}/drivers/{driver}");
        add_link(nodes, format!("{folder}/driver"), &target);
        nodes.insert(target, Node::Folder);
        uevent = format!("DRIVER={driver}\n");
    }
    let (vendor, part, address) = (pci.vendor, pci.device, path.address());
    uevent += &format!("PCI_ID={vendor:04X}:{part:04X}\nPCI_SLOT_NAME={address}");
    let (vendor, part) = (format!("{vendor:#06x}"), format!("{part:#06x}"));
    add_files(nodes, &folder, &[("vendor", &vendor), ("device", &part), ("uevent", &uevent)]);
}

fn add_function(nodes: &mut Nodes, folder: &str, class: &str, numa_node: i32) {
    add_files(nodes, folder, &[("class", class), ("numa_node", &numa_node.to_string())]);
    nodes.insert(format!("{folder}/subsystem"), Node::Link("/sys/bus/pci".into()));
    // A node that this machine lacks, or none, has the CPUs of its first.
    let node_folder = |node: i32| format!("/sys/devices/system/node/node{node}");
    let cpus = Some(node_folder(numa_node)).filter(|it| rustix::fs::lstat(it).is_ok());
    let cpus = cpus.unwrap_or_else(|| node_folder(0));
    for (name, of_node) in [("local_cpus", "cpumap"), ("local_cpulist", "cpulist")] {
        nodes.insert(format!("{folder}/{name}"), Node::Link(format!("{cpus}/{of_node}")));
    }
}
