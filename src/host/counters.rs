//! Counters. Their names are part of the interface.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// On a cache line of its own, since senders and receivers count on different threads.
#[derive(Debug)]
#[repr(align(64))]
struct Cell(AtomicU64);

macro_rules! counters {
    ($($variant:ident $name:literal $meaning:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter {
            $(#[doc = $meaning] $variant,)+
        }

        /// Every counter with its name and meaning.
        pub const ALL: &[(Counter, &str, &str)] = &[$((Counter::$variant, $name, $meaning),)+];
    };
}

counters! {
    RawTxPackets "raw_tx_packets" "Packets sent on raw sockets",
    UdpTxPackets "udp_tx_packets" "Packets sent on UDP sockets",
    ShmTxPackets "shm_tx_packets" "Packets sent through shared memory. A descriptor counts as the packets that it stands for.",
    RawRxPackets "raw_rx_packets" "Packets received on raw sockets",
    UdpRxPackets "udp_rx_packets" "Packets received on UDP sockets",
    ShmRxPackets "shm_rx_packets" "Packets received through shared memory, counted likewise",
    ShmRxDescriptors "shm_rx_descriptors" "Descriptors received through shared memory in place of packets",
    PulledBytes "pulled_bytes" "Bytes copied straight from the memory of another process",
    CopyThreadBytes "copy_thread_bytes" "The part of those that a second thread copied",
    RelayedPackets "relayed_packets" "Packets passed on to the process that owns them",
    TxErrors "tx_errors" "Packets that a link could not send",
    Retransmits "retransmits" "Packets sent again",
    Timeouts "timeouts" "Times that an acknowledgement was overdue",
    CrcErrors "crc_errors" "Packets dropped for a wrong checksum",
    MalformedPackets "malformed_packets" "Packets dropped because they did not parse",
    UnknownQpPackets "unknown_qp_packets" "Packets for a QP that is absent, not ready or of another type",
    WrongSourcePackets "wrong_source_packets" "Packets for a connected QP from another address than its peer's",
    PkeyViolations "pkey_violations" "Packets dropped for a wrong P_Key",
    QkeyViolations "qkey_violations" "Datagrams dropped for a wrong Q_Key",
    DuplicatePackets "duplicate_packets" "Requests that had arrived before",
    OutOfSequencePackets "out_of_sequence_packets" "Packets that arrived after a gap",
    NoReceiveDrops "no_receive_drops" "UC and UD messages that found no posted receive",
    BusyQpPackets "busy_qp_packets" "Packets kept for later because a thread was inside their QP, or its program was behind",
    BusyQpDrops "busy_qp_drops" "Packets dropped because their QP stayed busy",
    RnrNaksSent "rnr_naks_sent" "Reliable messages put off for lack of a posted receive",
    RnrNaksReceived "rnr_naks_received" "Messages of ours that a peer put off",
    PdcsOpened "pdcs_opened" "Ultra Ethernet delivery contexts opened, in either role",
    PdcsClosed "pdcs_closed" "Ultra Ethernet delivery contexts closed or given up",
    RefusedRequests "refused_requests" "Requests of peers that broke a rule",
    ErrorCompletions "error_completions" "Completions with an error, flushed ones apart",
    CmTxPackets "cm_tx_packets" "Connection management messages sent",
    CmRxPackets "cm_rx_packets" "Connection management messages received",
    CmRetransmits "cm_retransmits" "Connection management messages sent again",
    CmBacklogDrops "cm_backlog_drops" "Connection requests dropped because a listener had too many",
    CmLostPeers "cm_lost_peers" "Connections ended because the peer's process was gone",
    PortDownDrops "port_down_drops" "Packets lost, either way, because the port was down",
    InjectedDrops "injected_drops" "Packets dropped by `--drop`",
    InjectedDuplicates "injected_duplicates" "Packets sent twice by `--duplicate`",
    InjectedReorders "injected_reorders" "Packets that `--reorder` let another overtake",
    InjectedCorruptions "injected_corruptions" "Packets damaged by `--corrupt`",
    InjectedEcnMarks "injected_ecn_marks" "Packets marked by `--ecn`",
    InjectedDelays "injected_delays" "Packets held back by `--delay`",
    InjectedCallFailures "injected_call_failures" "Calls failed by `--fail-call`",
}

#[derive(Debug)]
pub struct Counters([Cell; ALL.len()]);

/// Those of all the devices that this process opens.
pub static PROCESS: Counters = Counters::new();

impl Counters {
    #[expect(clippy::new_without_default, reason = "it is only ever a static")]
    pub const fn new() -> Self {
        Self([const { Cell(AtomicU64::new(0)) }; ALL.len()])
    }

    #[inline]
    pub fn add(&self, counter: Counter, count: u64) {
        self.0[counter as usize].0.fetch_add(count, Relaxed);
    }

    #[inline]
    pub fn increment(&self, counter: Counter) {
        self.add(counter, 1);
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.0[counter as usize].0.load(Relaxed)
    }

    /// Async-signal-safe.
    pub fn reset(&self) {
        self.0.iter().for_each(|cell| cell.0.store(0, Relaxed));
    }
}

/// The sums over all links, each with its name, its meaning and its parts.
pub const TOTALS: [(&str, &str, [Counter; 3]); 2] = {
    use Counter::*;
    [
        ("tx_packets", "Packets sent on any link", [RawTxPackets, UdpTxPackets, ShmTxPackets]),
        ("rx_packets", "Packets received on any link", [RawRxPackets, UdpRxPackets, ShmRxPackets]),
    ]
};

/// Every value by name, led by the totals.
pub fn snapshot() -> impl Iterator<Item = (&'static str, u64)> {
    let values: [_; ALL.len()] =
        std::array::from_fn(|index| (ALL[index].1, PROCESS.get(ALL[index].0)));
    let sum = |parts: [Counter; 3]| parts.iter().map(|&part| values[part as usize].1).sum();
    TOTALS.map(|(name, _, parts)| (name, sum(parts))).into_iter().chain(values)
}

/// Writes the snapshot as a flat JSON object on one line. Allocates nothing.
pub fn write_json(out: &mut impl io::Write) -> io::Result<()> {
    for (index, (name, value)) in snapshot().enumerate() {
        write!(out, "{}\"{name}\": {value}", if index == 0 { "{" } else { ", " })?;
    }
    writeln!(out, "}}")
}
