//! What the generated tree holds: the files that the kernel would show for each device.

use crate::abi::identity;
use crate::host::interfaces::DeviceInfo;
use crate::wire::ip::gid_of;
use std::collections::BTreeMap;

pub const UVERBS_CLASS: &str = "sys/class/infiniband_verbs";
const DEVICE_CLASS: &str = "sys/class/infiniband";

#[derive(Hash)]
pub enum Node {
    Folder,
    /// One line, without its newline.
    File(String),
    Link(String),
}

/// By path from the tree's root.
pub type Nodes = BTreeMap<String, Node>;

pub fn describe(devices: &[DeviceInfo]) -> Nodes {
    let mut nodes = Nodes::new();
    nodes.insert(DEVICE_CLASS.into(), Node::Folder);
    nodes.insert("dev/infiniband".into(), Node::Folder);
    // For programs that look before they open; the open itself never gets here.
    nodes.insert("dev/infiniband/rdma_cm".into(), Node::Link("/dev/null".into()));
    add_files(&mut nodes, UVERBS_CLASS, &[("abi_version", "6")]);
    for (number, device) in devices.iter().enumerate() {
        add_uverbs(&mut nodes, number);
        add_device(&mut nodes, device);
        add_port(&mut nodes, device);
    }
    nodes
}

fn add_files(nodes: &mut Nodes, folder: &str, files: &[(&str, &str)]) {
    for &(name, line) in files {
        nodes.insert(format!("{folder}/{name}"), Node::File(line.into()));
    }
}

/// Libibverbs wants a character device with the numbers that sysfs gives, and `/dev/null` is 1:3.
/// The tree's writer fills in `ibdev`.
fn add_uverbs(nodes: &mut Nodes, number: usize) {
    let files = [("abi_version", "1"), ("dev", "1:3"), ("ibdev", "")];
    add_files(nodes, &format!("{UVERBS_CLASS}/uverbs{number}"), &files);
    nodes.insert(format!("dev/infiniband/uverbs{number}"), Node::Link("/dev/null".into()));
}

fn add_device(nodes: &mut Nodes, device: &DeviceInfo) {
    let folder = format!("{DEVICE_CLASS}/{}", device.name);
    let (guid, netdev) = (in_groups(&device.guid().to_be_bytes()), &device.interface.name);
    let files = [
        ("node_type", "1: CA"),
        ("node_desc", "Ferrule"),
        ("node_guid", &guid),
        ("sys_image_guid", &guid),
        ("fw_ver", identity::FIRMWARE),
        ("parent", netdev),
        ("device/numa_node", "-1"),
    ];
    add_files(nodes, &folder, &files);
    let interface = Node::Link(format!("/sys/class/net/{netdev}"));
    nodes.insert(format!("{folder}/device/net/{netdev}"), interface);
}

fn add_port(nodes: &mut Nodes, device: &DeviceInfo) {
    let folder = format!("{DEVICE_CLASS}/{}/ports/1", device.name);
    let files = [
        ("state", "4: ACTIVE"),
        ("phys_state", "5: LinkUp"),
        ("link_layer", "Ethernet"),
        ("rate", identity::RATE),
        ("cap_mask", &format!("{:#010x}", identity::PORT_CAPABILITIES)),
        ("lid", "0x0"),
        ("lid_mask_count", "0"),
        ("sm_lid", "0x0"),
        ("sm_sl", "0"),
        ("pkeys/0", "0xffff"),
    ];
    add_files(nodes, &folder, &files);
    for (index, entry) in device.last_seen().gids.into_iter().enumerate() {
        let gid = in_groups(&entry.map_or([0; 16], |entry| gid_of(entry.address)));
        let name = index.to_string();
        add_files(nodes, &format!("{folder}/gids"), &[(&name, &gid)]);
        // A type that they do not know breaks libibverbs and UCX. The ioctls tell the truth.
        add_files(nodes, &format!("{folder}/gid_attrs/types"), &[(&name, "RoCE v2")]);
        if entry.is_some() {
            add_files(
                nodes,
                &format!("{folder}/gid_attrs/ndevs"),
                &[(&name, &device.interface.name)],
            );
        }
    }
}

/// `0102:0304`, as sysfs writes GUIDs and GIDs.
fn in_groups(bytes: &[u8]) -> String {
    let groups: Vec<_> =
        bytes.chunks(2).map(|two| format!("{:02x}{:02x}", two[0], two[1])).collect();
    groups.join(":")
}
