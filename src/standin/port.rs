//! A port as sysfs and netlink show it: its state, and its counters under Linux's names.

use super::processes;
use crate::engine::Device;
use crate::host::counters::{Counter, Counter::*, Counts};
use crate::host::interfaces::{DeviceInfo, Interface};
use crate::host::ledger::{Ledger, Report};
use crate::host::{Error, Result};

/// The logical and the physical state, each with its name.
pub fn states(device: &DeviceInfo, interface: &Interface) -> [(u8, &'static str); 2] {
    if interface.running && !Device::finds_port_down(&device.name) {
        [(4, "ACTIVE"), (5, "LinkUp")]
    } else {
        [(1, "DOWN"), (3, "Disabled")]
    }
}

/// The sum of some of our counters.
#[derive(Debug, Hash)]
pub struct PortCounter {
    pub name: &'static str,
    parts: &'static [Counter],
    unit: u64,
}

impl PortCounter {
    pub fn value(&self, counts: &Counts) -> u64 {
        self.parts.iter().map(|&part| counts[part as usize]).fold(0, u64::saturating_add)
            / self.unit
    }
}

const fn sum(name: &'static str, parts: &'static [Counter]) -> PortCounter {
    PortCounter { name, parts, unit: 1 }
}

const SENT: &[Counter] = &[RawTxPackets, UdpTxPackets, ShmTxPackets];
const RECEIVED: &[Counter] = &[RawRxPackets, UdpRxPackets, ShmRxPackets];

/// InfiniBand's, in `counters/`.
pub const COUNTERS: &[PortCounter] = &[
    PortCounter { unit: 4, ..sum("port_xmit_data", &[TxBytes]) },
    PortCounter { unit: 4, ..sum("port_rcv_data", &[RxBytes]) },
    sum("port_xmit_packets", SENT),
    sum("port_rcv_packets", RECEIVED),
    sum("port_xmit_discards", &[TxErrors]),
    sum("port_rcv_errors", &[CrcErrors, MalformedPackets]),
    sum("port_rcv_constraint_errors", &[PkeyViolations]),
    // Monitors expect these too. They count what cannot happen without a cable and a switch.
    sum("excessive_buffer_overrun_errors", &[]),
    sum("link_error_recovery", &[]),
    sum("local_link_integrity_errors", &[]),
    sum("port_rcv_remote_physical_errors", &[]),
    sum("port_rcv_switch_relay_errors", &[]),
    sum("port_xmit_constraint_errors", &[]),
    sum("port_xmit_wait", &[]),
    sum("symbol_error", &[]),
    sum("VL15_dropped", &[]),
];

/// The driver's own, in `hw_counters/`. The first two have Soft-RoCE's names, and the rest mlx5's.
pub const HW_COUNTERS: &[PortCounter] = &[
    sum("sent_pkts", SENT),
    sum("rcvd_pkts", RECEIVED),
    sum("duplicate_request", &[DuplicatePackets]),
    sum("out_of_sequence", &[OutOfSequencePackets]),
    sum("out_of_buffer", &[NoReceiveDrops, RnrNaksSent]),
    sum("rnr_nak_retry_err", &[RnrNaksReceived]),
    sum("local_ack_timeout_err", &[Timeouts]),
    sum("roce_adp_retrans", &[Retransmits]),
    sum("rx_icrc_encapsulated", &[CrcErrors]),
];

/// What all processes have counted on the device, those that have exited included.
pub fn counts(device: &DeviceInfo) -> Result<Counts> {
    let answers = processes::ask(device, "counters")?;
    let read = || {
        let mut ledger = Ledger::open()?;
        for report in answers.iter().filter_map(|(_, answer)| Report::from_json(answer)) {
            ledger.enter(&report)?;
        }
        Ok(ledger.sum(|address| device.covers(address)))
    };
    read().map_err(|cause| Error::system(&cause, format_args!("cannot keep the port's counters")))
}
