//! What NETLINK_RDMA says of the devices, their ports and their files.

use super::numbers::*;
use super::{Device, Request, resources};
use crate::abi::{self, identity};
use crate::host::{Result, error, netlink, settings};
use crate::standin::port::{self, HW_COUNTERS};
use crate::standin::{sysfs, tree};
use crate::verbs::PORT;
use crate::wire::infiniband;

pub fn describe(request: &mut Request) -> Result<()> {
    const NODE_TYPE_CA: u8 = 1;
    /// Those of Ultra Ethernet lie above Linux's.
    const KERNEL_CAPABILITIES: u64 = (1 << 41) - 1;
    // Libibverbs starts its discovery here.
    abi::note_discovery();
    let capabilities = identity::capability_flags(&settings::get().limits) & KERNEL_CAPABILITIES;
    for device @ Device(_, info) in request.devices()? {
        request.answer_about(device, |it| {
            // Here it is the number of ports.
            it.attribute(PORT_INDEX, &PORT)
                .attribute(CAP_FLAGS, &capabilities)
                .string(FW_VERSION, &info.profile.fw_ver)
                .attribute(NODE_GUID, &info.guid())
                .attribute(SYS_IMAGE_GUID, &info.guid())
                .attribute(DEV_NODE_TYPE, &NODE_TYPE_CA)
                .string(DEV_PROTOCOL, if info.profile.is_infiniband { "ib" } else { "roce" })
        });
    }
    Ok(())
}

pub fn describe_port(request: &mut Request) -> Result<()> {
    let device @ Device(_, info) = request.device()?;
    let interface = info.now().interface;
    let [(state, _), (phys_state, _)] = port::states(info, &interface);
    request.answer_about(device, |it| {
        let it = it
            .attribute(PORT_INDEX, &PORT)
            .attribute(PORT_STATE, &state)
            .attribute(PORT_PHYS_STATE, &phys_state);
        if !info.profile.is_infiniband {
            return it.attribute(NDEV_INDEX, &interface.index).string(NDEV_NAME, &interface.name);
        }
        it.attribute(CAP_FLAGS, &u64::from(identity::port_capabilities(&info.profile)))
            .attribute(SUBNET_PREFIX, &infiniband::SUBNET_PREFIX)
            .attribute(LID, &u32::from(info.lid()))
            .attribute(SM_LID, &u32::from(identity::sm_lid(&info.profile)))
            .attribute(LMC, &0u8)
    });
    Ok(())
}

/// A device is seen in one network namespace. No page is pinned, so after `fork` a region still
/// means the parent's memory.
pub fn describe_system(request: &mut Request) -> Result<()> {
    const EXCLUSIVE: u8 = 0;
    request.answer(|it| it.attribute(SYS_NETNS_MODE, &EXCLUSIVE).attribute(SYS_COPY_ON_FORK, &1u8));
    Ok(())
}

/// Names a file in `/dev/infiniband`.
pub fn describe_file(request: &mut Request) -> Result<()> {
    const DRIVER_UNKNOWN: u32 = 0;
    const RDMA_CM_ABI: u64 = 4;
    let kind = netlink::attribute(request.attributes, CHARDEV_TYPE).unwrap_or_default();
    let (name, number, abi) = match kind.strip_suffix(b"\0").unwrap_or(kind) {
        b"uverbs" => {
            let (major, minor) = sysfs::UVERBS_NUMBERS;
            (tree::uverbs_name(request.device()?.0 as usize)?, major << 8 | minor, 1)
        }
        // Given a number, librdmacm would turn to `/dev/char` whenever the open fails.
        b"rdma_cm" => ("rdma_cm".into(), 0, RDMA_CM_ABI),
        _ => return Err(error!(ENOENT, "there is no device file of that type").expected()),
    };
    request.answer(|it| {
        it.string(CHARDEV_NAME, &name)
            .attribute(CHARDEV, &number)
            .attribute(CHARDEV_ABI, &abi)
            .attribute(UVERBS_DRIVER_ID, &DRIVER_UNKNOWN)
    });
    Ok(())
}

/// Only the port has counters. None is optional, and none can be bound to a QP.
pub fn describe_counters(request: &mut Request) -> Result<()> {
    const MODE_NONE: u32 = 0;
    let device @ Device(_, info) = request.device()?;
    match request.number(STAT_RES).map(|resource| resource as u16) {
        Some(RES_MR) => return resources::list(request, CMD_RES_MR_GET),
        Some(RES_QP) if request.is_dump() => {
            request.answer_about(device, |it| it.nested(STAT_COUNTER, |table| table));
        }
        Some(RES_QP) => request.answer_about(device, |it| {
            it.attribute(PORT_INDEX, &PORT).attribute(STAT_MODE, &MODE_NONE)
        }),
        Some(_) => return Err(error!(EINVAL, "such resources have no counters").expected()),
        None => {
            let counts = port::counts(info)?;
            request.answer_about(device, |it| {
                it.attribute(PORT_INDEX, &PORT).nested(STAT_HWCOUNTERS, |table| {
                    (0u32..).zip(HW_COUNTERS).fold(table, |table, (index, counter)| {
                        table.nested(STAT_HWCOUNTER_ENTRY, |it| {
                            it.string(STAT_HWCOUNTER_ENTRY_NAME, counter.name)
                                .attribute(STAT_HWCOUNTER_INDEX, &index)
                                .attribute(STAT_HWCOUNTER_ENTRY_VALUE, &counter.value(&counts))
                        })
                    })
                })
            });
        }
    }
    Ok(())
}
