//! Describing a process's ids, for `ferrule stats` and `rdma resource`.

use super::TABLE;
use super::id::{Id, Stage};
use crate::host::thread;
use crate::host::tuning::LOCK_WAIT;
use serde_json::{Value, json};

/// As in Linux, an id is listed on the device that it is bound to, and on each one that it listens on.
pub fn describe(device: &str, answer: &mut Value) {
    // A command that has the table may be waiting for this thread.
    let mut table = None;
    thread::wait_until(LOCK_WAIT, || {
        table = TABLE.get().try_lock();
        table.is_some()
    });
    let ids = table.iter().flat_map(|table| &table.ids);
    let ids = ids.filter(|(_, id)| id.devices().any(|it| it.info().name == device));
    answer["cm_ids"] = ids.map(|(handle, id)| describe_id(handle, id)).collect();
}

fn describe_id(handle: usize, id: &Id) -> Value {
    json!({
        "handle": handle,
        "state": match id.stage {
            Stage::Idle => "IDLE",
            Stage::Bound => "ADDR_BOUND",
            Stage::Listening => "LISTEN",
            Stage::AddressResolved => "ADDR_RESOLVED",
            Stage::RouteResolved => "ROUTE_RESOLVED",
            Stage::Connecting(_) => "CONNECT",
        },
        "port_space": id.port_space,
        "qp_type": format!("{:?}", id.kind).to_uppercase(),
        "qp": id.qp_number,
        "local": id.local.map(|address| address.to_string()),
        "remote": id.remote.map(|address| address.to_string()),
    })
}
