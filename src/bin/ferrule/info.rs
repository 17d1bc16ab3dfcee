//! `ferrule info`: each device's limits, capabilities and GIDs, by name.

use crate::Failure;
use crate::options::Options;
use ferrule::abi::identity;
use ferrule::host::interfaces::{self, DeviceInfo};
use ferrule::host::settings::{self, Limits};
use ferrule::wire::ip::Protocol;
use serde_json::{Map, Value, json};
use std::io::{self, ErrorKind, Write};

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
        match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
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
        limits: max_inline_data;
        port: max_msg_sz;
        extended: max_dm_size max_job_ids max_job_keys max_addr_entries;
    }
    let snapshot = device.last_seen();
    let gids = snapshot.filled().map(|(index, entry)| {
        let kind = match entry.protocol {
            Protocol::Roce => "RoCE v2",
            Protocol::UetUdp => "UET UDP",
            Protocol::UetIp => "UET IP",
        };
        json!({ "index": index, "address": entry.address.to_string(), "type": kind })
    });
    json!({
        "name": device.name,
        "netdev": device.interface.name,
        "node_guid": format!("{:#018x}", device.guid()),
        "active_mtu": device.active_mtu(),
        "limits": by_name,
        "capabilities": identity::CAPABILITIES.iter().map(|(name, _)| *name).collect::<Vec<_>>(),
        "gids": gids.collect::<Vec<_>>(),
    })
}

fn as_text(device: &Value) -> String {
    let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let items = |key: &str| device[key].as_array().into_iter().flatten();
    let mut lines = vec![plain(&device["name"])];
    for key in ["netdev", "node_guid", "active_mtu"] {
        lines.push(format!("  {key:<24}{}", plain(&device[key])));
    }
    lines.push("  limits".into());
    for (name, limit) in device["limits"].as_object().into_iter().flatten() {
        lines.push(format!("    {name:<22}{limit}"));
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
