//! What the generated tree holds: the files that the kernel would show for each device.

use super::pci;
use super::port::{self, PortCounter};
use crate::abi::{self, identity};
use crate::host::interfaces::{self, DeviceInfo};
use crate::host::{Result, error};
use std::collections::BTreeMap;
use std::ops::Range;

pub const UVERBS_CLASS: &str = "/sys/class/infiniband_verbs";
const DEVICE_CLASS: &str = "/sys/class/infiniband";
const UVERBS_FOLDERS: &str = "/sys/devices/virtual/infiniband_verbs";
const DEVICE_FOLDERS: &str = "/sys/devices/virtual/infiniband";
const DEVICE_FILES: &str = "/dev/infiniband";

/// The folders that the tree stands in for. The hooks rely on each having "infiniband" in its name.
/// A profile may add [`pci::tops`].
pub const TOPS: [&str; 5] =
    [DEVICE_CLASS, UVERBS_CLASS, DEVICE_FOLDERS, UVERBS_FOLDERS, DEVICE_FILES];

/// Libibverbs wants a character device with the numbers that it is told, and these are `/dev/null`'s.
pub const UVERBS_NUMBERS: (u64, u64) = (1, 3);

#[derive(Hash)]
pub enum Node {
    Folder,
    /// One line, without its newline.
    File(String),
    /// A file whose line is made when it is read.
    Live(Live),
    Link(String),
}

#[derive(Clone, Copy, Hash)]
pub enum Live {
    /// It never changes, but without it hosts that differ only in their addresses share a tree.
    Guid,
    Lid,
    Netdev,
    State,
    PhysState,
    Gid(usize),
    GidType(usize),
    GidNetdev(usize),
    Counter(&'static PortCounter),
}

/// By the path at which a program finds it.
pub type Nodes = BTreeMap<String, Node>;

pub fn describe(devices: &[DeviceInfo]) -> Nodes {
    let mut nodes: Nodes = TOPS.map(|top| (top.into(), Node::Folder)).into();
    // For programs that look before they open; the open itself never gets here.
    nodes.insert(format!("{DEVICE_FILES}/rdma_cm"), Node::Link("/dev/null".into()));
    add_files(&mut nodes, UVERBS_CLASS, &[("abi_version", "6")]);
    for (number, device) in devices.iter().enumerate() {
        add_uverbs(&mut nodes, &format!("uverbs{number}"));
        add_device(&mut nodes, device, 0..device.profile.gid_table_len());
        device.pci_path().inspect(|path| pci::add(&mut nodes, device, path));
    }
    nodes
}

/// The live file at `path`, if it is one.
pub fn find_live(path: &str) -> Option<(&'static DeviceInfo, Live)> {
    // No device has to be listed for any other path.
    let (_, rest) = path.strip_prefix("/sys/devices/")?.split_once("/infiniband/")?;
    let (name, _) = rest.split_once('/')?;
    let device = interfaces::devices().iter().find(|device| device.name == name)?;
    // A GID table can be long, so only the entry in question is described.
    let index = path.rsplit('/').next()?.parse().unwrap_or(0usize);
    let index = index.min(device.profile.gid_table_len() - 1);
    let mut nodes = Nodes::new();
    add_device(&mut nodes, device, index..index + 1);
    if let Node::Live(live) = nodes.get(path)? { Some((device, *live)) } else { None }
}

pub(super) fn add_files(nodes: &mut Nodes, folder: &str, files: &[(&str, &str)]) {
    for &(name, line) in files {
        nodes.insert(format!("{folder}/{name}"), Node::File(line.into()));
    }
}

/// Adds a link that stays inside the tree.
pub(super) fn add_link(nodes: &mut Nodes, path: String, target: &str) {
    let up = "../".repeat(path.matches('/').count() - 2);
    nodes.insert(path, Node::Link(target.replacen("/sys/", &up, 1)));
}

fn add_to_class(nodes: &mut Nodes, class: &str, name: &str, folder: &str) {
    add_link(nodes, format!("{class}/{name}"), folder);
    add_link(nodes, format!("{folder}/subsystem"), class);
}

/// The tree's writer adds `ibdev`.
fn add_uverbs(nodes: &mut Nodes, name: &str) {
    let (folder, (major, minor)) = (format!("{UVERBS_FOLDERS}/{name}"), UVERBS_NUMBERS);
    add_to_class(nodes, UVERBS_CLASS, name, &folder);
    add_files(nodes, &folder, &[("abi_version", "1"), ("dev", &format!("{major}:{minor}"))]);
    nodes.insert(format!("{DEVICE_FILES}/{name}"), Node::Link("/dev/null".into()));
}

fn add_device(nodes: &mut Nodes, device: &DeviceInfo, gids: Range<usize>) {
    let (name, profile) = (&device.name, &device.profile);
    let pci_folder = device.pci_path().map(|path| path.to_string());
    let folder = match &pci_folder {
        Some(parent) => format!("{parent}/infiniband/{name}"),
        None => format!("{DEVICE_FOLDERS}/{name}"),
    };
    add_to_class(nodes, DEVICE_CLASS, name, &folder);
    let files = [
        ("node_type", "1: CA"),
        ("node_desc", "Ferrule"),
        ("fw_ver", &profile.fw_ver),
        ("uevent", &format!("NAME={name}")),
    ];
    add_files(nodes, &folder, &files);
    for (name, line) in [("board_id", &profile.board_id), ("hca_type", &profile.hca_type)] {
        line.as_ref().inspect(|line| add_files(nodes, &folder, &[(name, line)]));
    }
    for name in ["node_guid", "sys_image_guid"] {
        nodes.insert(format!("{folder}/{name}"), Node::Live(Live::Guid));
    }

    let link = format!("{folder}/device");
    if let Some(parent) = &pci_folder {
        add_link(nodes, link.clone(), parent);
        add_files(nodes, &folder, &[("hw_rev", &format!("{:#x}", profile.hw_ver))]);
    } else {
        nodes.insert(format!("{folder}/parent"), Node::Live(Live::Netdev));
    }
    add_parent(nodes, device, &pci_folder.unwrap_or(link));
    add_port(nodes, device, &format!("{folder}/ports/1"), gids);
}

/// What `device` leads to.
fn add_parent(nodes: &mut Nodes, device: &DeviceInfo, folder: &str) {
    add_files(nodes, folder, &[("numa_node", &device.numa_node().to_string())]);
    if device.profile.source.is_some() {
        add_files(nodes, folder, &[("modalias", &abi::MODALIAS.to_string_lossy())]);
    }
    let netdev = device.last_seen().interface.name;
    nodes.insert(format!("{folder}/net/{netdev}"), Node::Link(format!("/sys/class/net/{netdev}")));
}

fn add_port(nodes: &mut Nodes, device: &DeviceInfo, folder: &str, gids: Range<usize>) {
    let profile = &device.profile;
    let files = [
        ("link_layer", profile.link_layer()),
        ("rate", &profile.rate.to_string()),
        ("cap_mask", &format!("{:#010x}", identity::port_capabilities(profile))),
        ("lid", "0x0"),
        ("lid_mask_count", "0"),
        ("sm_lid", &format!("{:#x}", identity::sm_lid(profile))),
        ("sm_sl", "0"),
    ];
    add_files(nodes, folder, &files);
    for (index, pkey) in device.pkeys.iter().enumerate() {
        add_files(nodes, folder, &[(&format!("pkeys/{index}"), &pkey.to_string())]);
    }
    let mut add = |name: &str, live| nodes.insert(format!("{folder}/{name}"), Node::Live(live));
    if profile.is_infiniband {
        add("lid", Live::Lid);
    }
    add("state", Live::State);
    add("phys_state", Live::PhysState);
    for index in gids {
        add(&format!("gids/{index}"), Live::Gid(index));
        add(&format!("gid_attrs/types/{index}"), Live::GidType(index));
        add(&format!("gid_attrs/ndevs/{index}"), Live::GidNetdev(index));
    }
    for (group, counters) in [("counters", port::COUNTERS), ("hw_counters", port::HW_COUNTERS)] {
        for counter in counters {
            add(&format!("{group}/{}", counter.name), Live::Counter(counter));
        }
    }
}

impl Live {
    /// The file's line. As in Linux, the attributes of an empty GID entry give EINVAL.
    pub fn read(self, device: &DeviceInfo) -> Result<String> {
        let state = |which: usize| {
            let (number, name) = port::states(device, &device.now().interface)[which];
            format!("{number}: {name}")
        };
        let entry = |index: usize| {
            let now = device.now();
            let empty = || error!(EINVAL, "GID {index} is empty").expected();
            now.gids[index].map(|entry| (entry, now.interface.name)).ok_or_else(empty)
        };
        Ok(match self {
            Self::Guid => in_groups(&device.guid().to_be_bytes()),
            Self::Lid => format!("{:#x}", device.lid()),
            Self::Netdev => device.now().interface.name,
            Self::State => state(0),
            Self::PhysState => state(1),
            Self::Gid(index) => in_groups(&device.now().gids[index].map_or([0; 16], |it| it.gid())),
            // A type that they do not know breaks libibverbs and UCX.
            Self::GidType(index) => {
                if entry(index)?.0.is_v1() { "IB/RoCE v1" } else { "RoCE v2" }.into()
            }
            Self::GidNetdev(_) if device.profile.is_infiniband => {
                return Err(error!(EINVAL, "an InfiniBand GID has no interface").expected());
            }
            Self::GidNetdev(index) => entry(index)?.1,
            Self::Counter(counter) => counter.value(&port::counts(device)?).to_string(),
        })
    }
}

/// Makes the live files ordinary ones, for programs without the hooks. Counters are left out.
pub fn freeze(nodes: Nodes) -> Nodes {
    let freeze = |(path, node): (String, Node)| match node {
        Node::Live(Live::Counter(_)) => None,
        Node::Live(live) => {
            let line = live.read(find_live(&path)?.0).ok()?;
            Some((path, Node::File(line)))
        }
        _ => Some((path, node)),
    };
    nodes.into_iter().filter_map(freeze).collect()
}

/// `0102:0304`, as sysfs writes GUIDs and GIDs.
fn in_groups(bytes: &[u8]) -> String {
    let groups: Vec<_> =
        bytes.chunks(2).map(|two| format!("{:02x}{:02x}", two[0], two[1])).collect();
    groups.join(":")
}
