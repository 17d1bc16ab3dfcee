//! `ferrule info`: each device's limits, capabilities and GIDs, by name.

use crate::Failure;
use crate::options::Options;
use ferrule::abi::identity;
use ferrule::host::interfaces::{self, DeviceInfo};
use ferrule::host::settings::{self, Features, Limits};
use ferrule::wire::ip::Protocol;
use serde_json::{Map, Value, json};
use std::net::Ipv6Addr;

#[derive(clap::Args)]
pub struct Info {
    /// Print a JSON array with an object for each device
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: Options,
}

impl Info {
    pub fn execute(self) -> Result<(), Failure> {
        let devices = interfaces::discover(&self.options.apply()?)?;
        let limits = &settings::get().limits;
        let devices: Vec<_> = devices.iter().map(|device| describe(device, limits)).collect();
        let text = if self.json {
            format!("{:#}\n", Value::from(devices))
        } else {
            devices.iter().map(as_text).collect::<Vec<_>>().join("\n")
        };
        crate::print(&text).map(drop)
    }
}

/// Takes its values from the very structures that the queries return.
fn describe(device: &DeviceInfo, limits: &Limits) -> Value {
    let extended = identity::device_attr(device, limits);
    let (attr, port) = (extended.orig_attr, identity::port_attr(device, limits, true));
    let mut by_name = Map::new();
    macro_rules! add {
        ($($source:ident: $($field:ident)+;)+) => {
            $($(by_name.insert(stringify!($field).into(), $source.$field.into());)+)+
        };
    }
    add! {
        attr: max_qp max_qp_wr max_sge max_qp_rd_atom max_cq max_cqe max_pd max_mr max_mw max_ah;
        attr: max_srq max_srq_wr max_srq_sge max_mcast_grp max_mcast_qp_attach;
        attr: max_mr_size;
        limits: max_inline_data;
        port: max_msg_sz;
        extended: max_dm_size max_job_ids max_job_keys max_addr_entries;
    }
    let (snapshot, profile) = (device.last_seen(), &device.profile);
    let gids = snapshot.filled().map(|(index, entry)| {
        let kind = match entry.protocol {
            _ if profile.is_infiniband => "IB",
            _ if entry.is_v1() => "RoCE v1",
            Protocol::Roce => "RoCE v2",
            Protocol::UetUdp => "UET UDP",
            Protocol::UetIp => "UET IP",
        };
        let address = Ipv6Addr::from(entry.gid()).to_canonical();
        json!({ "index": index, "address": address.to_string(), "type": kind })
    });
    let mut described = json!({
        "name": device.name,
        "netdev": device.interface.name,
        "node_guid": format!("{:#018x}", device.guid()),
        "active_mtu": device.active_mtu(),
        "pkeys": device.pkeys.iter().map(ToString::to_string).collect::<Vec<_>>(),
        "limits": by_name,
        "capabilities": identity::capabilities(limits).map(|(name, _)| name).collect::<Vec<_>>(),
        "gids": gids.collect::<Vec<_>>(),
    });
    if let Some(source) = &profile.source {
        described["like"] = json!({
            "profile": source,
            "vendor_id": format!("{:#06x}", attr.vendor_id),
            "vendor_part_id": attr.vendor_part_id,
            "fw_ver": profile.fw_ver,
            "board_id": profile.board_id,
            "link_layer": profile.link_layer(),
            "rate": profile.rate.to_string(),
            "lid": port.lid,
            "gid_tbl_len": port.gid_tbl_len,
            "pci_path": device.pci_path().map(|path| path.to_string()),
            "numa_node": device.numa_node(),
            "lacks": limits.features.complement().iter().map(Features::noun).collect::<Vec<_>>(),
        });
    }
    described
}

fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(", "),
        Value::Null => "none".into(),
        _ => value.to_string(),
    }
}

fn as_text(device: &Value) -> String {
    let items = |key: &str| device[key].as_array().into_iter().flatten();
    let mut lines = vec![plain(&device["name"])];
    for key in ["netdev", "node_guid", "active_mtu", "pkeys"] {
        lines.push(format!("  {key:<24}{}", plain(&device[key])));
    }
    for key in ["like", "limits"] {
        let Some(values) = device[key].as_object() else { continue };
        lines.push(format!("  {key}"));
        lines.extend(values.iter().map(|(name, value)| format!("    {name:<22}{}", plain(value))));
    }
    lines.push("  capabilities".into());
    lines.extend(items("capabilities").map(|name| format!("    {}", plain(name))));
    lines.push("  gids".into());
    for gid in items("gids") {
        let [index, kind, address] = ["index", "type", "address"].map(|key| plain(&gid[key]));
        lines.push(format!("    {index:<4}{kind:<9}{address}"));
    }
    lines.join("\n") + "\n"
}
