//! Counters. Their names are part of the interface.

use super::fork::PerProcess;
use super::stats_dir;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

/// On a cache line of its own, since senders and receivers count on different threads.
#[derive(Debug)]
#[repr(align(64))]
struct Cell(AtomicU64);

macro_rules! counters {
    ($($variant:ident $name:literal $meaning:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
    TxBytes "tx_bytes" "Bytes sent: packets without their IP and UDP headers, records in shared memory, and what was lent",
    RxBytes "rx_bytes" "Bytes received, counted likewise",
    TxMessages "tx_messages" "Sends, writes, reads, atomics and flushes that the process posted and that succeeded, signaled or not",
    TxMessageBytes "tx_message_bytes" "Their payload, whichever way it went",
    RxMessages "rx_messages" "Such requests of peers that it executed. A long RC read counts once for each piece that is asked for.",
    RxMessageBytes "rx_message_bytes" "Their payload, likewise",
    ShmRxDescriptors "shm_rx_descriptors" "Descriptors received through shared memory in place of packets",
    PulledBytes "pulled_bytes" "Bytes copied straight from the memory of another process",
    CopyThreadBytes "copy_thread_bytes" "The part of those that a second thread copied",
    OnDemandAccesses "on_demand_accesses" "Times that pages of an on-demand region were faulted in, or found to be there",
    RelayedPackets "relayed_packets" "Packets passed on to the process that owns them",
    TxErrors "tx_errors" "Packets that a link could not send",
    Retransmits "retransmits" "Packets sent again",
    Timeouts "timeouts" "Times that an acknowledgement was overdue",
    CrcErrors "crc_errors" "Packets dropped for a wrong checksum",
    MalformedPackets "malformed_packets" "Packets dropped because they did not parse",
    TssCleartextDrops "tss_cleartext_drops" "RU packets dropped under `--uet-key` because they were not encrypted",
    TssAuthFailures "tss_auth_failures" "Encrypted packets dropped for a wrong key, a change, or because the process has no key",
    TssReplays "tss_replays" "Encrypted packets dropped as replays, or for an old epoch",
    UnknownQpPackets "unknown_qp_packets" "Packets for a QP that is absent, not ready or of another type",
    WrongSourcePackets "wrong_source_packets" "Packets for a connected QP from another address than its peer's",
    PkeyViolations "pkey_violations" "Packets dropped for a wrong P_Key",
    QkeyViolations "qkey_violations" "Datagrams dropped for a wrong Q_Key",
    DuplicatePackets "duplicate_packets" "Requests that had arrived before",
    OutOfSequencePackets "out_of_sequence_packets" "Packets that arrived after a gap",
    NoReceiveDrops "no_receive_drops" "UC, UD and UUD messages that found no posted receive",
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
    PartitionDrops "partition_drops" "Packets lost, either way, to a partition",
    InjectedDrops "injected_drops" "Packets dropped by `--drop` or `--lose`",
    InjectedDuplicates "injected_duplicates" "Packets sent twice by `--duplicate`",
    InjectedReorders "injected_reorders" "Packets that `--reorder` let another overtake",
    InjectedCorruptions "injected_corruptions" "Packets damaged by `--corrupt`",
    InjectedEcnMarks "injected_ecn_marks" "Packets marked by `--ecn`",
    InjectedDelays "injected_delays" "Packets held back by `--delay`",
    InjectedCallFailures "injected_call_failures" "Calls failed by `--fail-call`",
    InjectedRequestFailures "injected_request_failures" "Work requests failed by `ferrule fault qp --request`",
}

/// A value for each counter, in the order of [`ALL`].
pub type Counts = [u64; ALL.len()];

/// Enough for a process with a few dozen local peers. Further ones use the shared cells.
const SHARDS: usize = 32;

/// Each counter is the sum of a cell that anyone adds to, and of its part in every shard.
#[derive(Debug)]
pub struct Counters {
    cells: [Cell; ALL.len()],
    shards: [Shard; SHARDS],
}

/// It keeps its counts from one owner to the next.
#[derive(Debug)]
#[repr(align(64))]
struct Shard {
    parts: [AtomicU64; ALL.len()],
    is_owned: AtomicBool,
}

/// Adds to the counters without an atomic read-modify-write, which costs as much as a lock.
pub struct OwnedShard {
    counters: &'static Counters,
    shard: Option<&'static Shard>,
}

impl OwnedShard {
    #[inline(always)]
    pub fn add(&mut self, counter: Counter, count: u64) {
        let Some(shard) = self.shard else { return self.counters.add(counter, count) };
        let part = &shard.parts[counter as usize];
        part.store(part.load(Relaxed) + count, Relaxed);
    }

    /// Whether it has no shard, as none has while counts go straight to a file. Its owner then counts
    /// at once what it would otherwise leave until someone asks.
    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        self.shard.is_none()
    }

    /// From now on it adds to these.
    pub fn move_to(&mut self, counters: &'static Counters) {
        if !std::ptr::eq(self.counters, counters) {
            *self = counters.own_shard();
        }
    }
}

impl Default for OwnedShard {
    fn default() -> Self {
        PROCESS.own_shard()
    }
}

impl Drop for OwnedShard {
    fn drop(&mut self) {
        self.shard.inspect(|shard| shard.is_owned.store(false, Release)); // pairs with `own_shard`
    }
}

/// For what is counted where no device is known.
pub static PROCESS: Counters = Counters::new();

/// A list that only grows, so that an exiting process can read it from a signal handler.
static DEVICES: PerProcess<Link> = PerProcess::new();

type Link = OnceLock<&'static Device>;

struct Device {
    name: String,
    counters: Counters,
    next: Link,
}

/// They last as long as the process, however often it opens the device.
pub fn of_device(name: &str) -> &'static Counters {
    let new = || Device { name: name.into(), counters: Counters::new(), next: Link::new() };
    let mut link = DEVICES.get();
    loop {
        let device = *link.get_or_init(|| Box::leak(Box::new(new())));
        if device.name == name {
            return &device.counters;
        }
        link = &device.next;
    }
}

/// Of the whole process.
pub fn total(counter: Counter) -> u64 {
    let first = DEVICES.existing().and_then(Link::get);
    let devices = std::iter::successors(first, |device| device.next.get());
    devices.map(|device| device.counters.get(counter)).sum::<u64>() + PROCESS.get(counter)
}

impl Counters {
    #[expect(clippy::new_without_default, reason = "it is only ever static")]
    pub const fn new() -> Self {
        const fn shard() -> Shard {
            Shard {
                parts: [const { AtomicU64::new(0) }; ALL.len()],
                is_owned: AtomicBool::new(false),
            }
        }
        let cells = [const { Cell(AtomicU64::new(0)) }; ALL.len()];
        Self { cells, shards: [const { shard() }; SHARDS] }
    }

    pub fn own_shard(&'static self) -> OwnedShard {
        let shards = if stats_dir::is_live() { &[] } else { &self.shards[..] };
        let shard = shards.iter().find(|shard| !shard.is_owned.swap(true, Acquire));
        OwnedShard { counters: self, shard }
    }

    fn parts(&self, counter: Counter) -> impl Iterator<Item = &AtomicU64> {
        let in_shards = self.shards.iter().map(move |shard| &shard.parts[counter as usize]);
        in_shards.chain([&self.cells[counter as usize].0])
    }

    #[inline(never)]
    pub fn add(&self, counter: Counter, count: u64) {
        self.cells[counter as usize].0.fetch_add(count, Relaxed);
        stats_dir::add(counter, count);
    }

    #[inline]
    pub fn increment(&self, counter: Counter) {
        self.add(counter, 1);
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.parts(counter).map(|part| part.load(Relaxed)).sum()
    }

    pub fn counts(&self) -> Counts {
        std::array::from_fn(|index| self.get(ALL[index].0))
    }

    /// Async-signal-safe. It writes to no page that has only zeros, which a forked child would copy.
    pub fn reset(&self) {
        let parts = ALL.iter().flat_map(|&(counter, ..)| self.parts(counter));
        parts.filter(|part| part.load(Relaxed) != 0).for_each(|part| part.store(0, Relaxed));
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
    let values: [_; ALL.len()] = std::array::from_fn(|index| (ALL[index].1, total(ALL[index].0)));
    let sum = |parts: [Counter; 3]| parts.iter().map(|&part| values[part as usize].1).sum();
    TOTALS.map(|(name, _, parts)| (name, sum(parts))).into_iter().chain(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_lost_with_more_owners_than_shards_or_when_a_shard_changes_hands() {
        static COUNTERS: Counters = Counters::new();
        const OWNERS: usize = SHARDS + 3;
        let count = || {
            for _ in 0..1000 {
                let mut owners: Vec<_> = (0..OWNERS).map(|_| COUNTERS.own_shard()).collect();
                owners.iter_mut().for_each(|owner| owner.add(Counter::ShmTxPackets, 2));
                COUNTERS.increment(Counter::ShmTxPackets);
            }
        };
        std::thread::scope(|scope| [scope.spawn(count), scope.spawn(count)].map(drop));
        assert_eq!(COUNTERS.get(Counter::ShmTxPackets), 2 * 1000 * (2 * OWNERS as u64 + 1));
        assert_eq!(COUNTERS.get(Counter::ShmRxPackets), 0);
        assert!(COUNTERS.own_shard().shard.is_some());
        COUNTERS.reset();
        assert_eq!(COUNTERS.get(Counter::ShmTxPackets), 0);
    }
}
