//! Every setting.

use super::values::{bytes, choice, mtu, netdevs, number, switch};
use super::{KeyMode, Limits, Link, PkeyTables, Setting, encryption, faults};
use crate::host::log::Level;

/// A setting that lowers one of the [`Limits`].
macro_rules! limit {
    ($option:literal, $field:ident, $lowest:literal, $help:literal) => {
        Setting {
            option: $option,
            value_name: "N",
            help: $help,
            apply: |all, text| {
                number(text, $lowest..=Limits::HIGHEST.$field).map(|n| all.limits.$field = n)
            },
        }
    };
}

/// A setting that gives one of the [`super::Faults`] its rate.
macro_rules! fault {
    ($field:ident, $help:literal) => {
        Setting {
            option: stringify!($field),
            value_name: "RATE",
            help: $help,
            apply: |all, text| faults::rate(text).map(|rate| all.faults.$field = rate),
        }
    };
}

pub const ALL: &[Setting] = &[
    Setting {
        option: "netdev",
        value_name: "LIST",
        help: "Interface names or single addresses, comma separated; each makes one device. \
               Default: every running interface, and loopback only if there is no other",
        apply: |all, text| netdevs(text).map(|list| all.netdev = list),
    },
    Setting {
        option: "link",
        value_name: "auto|raw|udp",
        help: "Put every packet on raw or on UDP sockets. Default: auto, which is shared memory \
               on one device, and otherwise udp",
        apply: |all, text| {
            let links = [("auto", Link::Auto), ("raw", Link::Raw), ("udp", Link::Udp)];
            choice(text, &links).map(|link| all.link = link)
        },
    },
    Setting {
        option: "pkeys",
        value_name: "LIST",
        help: "The port's P_Key table, as in 0xffff,0x8001. A key without bit 0x8000 is a limited \
               member. In a cluster, hostN= begins that host's own table. Default: 0xffff",
        apply: |all, text| PkeyTables::parse(text).map(|tables| all.pkeys = tables),
    },
    Setting {
        option: "uet-gids",
        value_name: "on|off",
        help: "Show the Ultra Ethernet GID types to every program. Default: off, which shows them \
               only to one that is linked with libferrule or has called one of its verbs",
        apply: |all, text| switch(text).map(|on| all.uet_gids = on),
    },
    Setting {
        option: "uet-key",
        value_name: "FILE",
        help: "Encrypt and authenticate all RU traffic with the key in FILE: 64 hex digits that \
               only its owner can read",
        apply: |all, text| {
            all.uet_key_file = Some(std::path::absolute(text).map_err(|_| "the path of a file")?);
            Ok(())
        },
    },
    Setting {
        option: "uet-key-mode",
        value_name: "MODE",
        help: "How packets' keys come from that one: cluster, direct, or server at one end and \
               client at the other. Default: cluster",
        apply: |all, text| {
            use KeyMode::*;
            let modes =
                [("cluster", Cluster), ("direct", Direct), ("server", Server), ("client", Client)];
            choice(text, &modes).map(|mode| all.uet_key_mode = Some(mode))
        },
    },
    Setting {
        option: "uet-rekey-mask",
        value_name: "HEX",
        help: "In cluster mode, the bits of a packet's counter that choose its key. Default: \
               0xffffff00, a new key every 256 packets",
        apply: |all, text| encryption::rekey_mask(text).map(|mask| all.uet_rekey_mask = Some(mask)),
    },
    Setting {
        option: "offload",
        value_name: "on|off",
        help: "Send heavy traffic as segmented bursts. Turn it off to see single packets \
               in tcpdump. Default: on",
        apply: |all, text| switch(text).map(|on| all.no_offload = !on),
    },
    Setting {
        option: "single-copy",
        value_name: "on|off",
        help: "Copy long messages straight between processes on one device, with process_vm_readv, \
               where the system allows it. Default: on",
        apply: |all, text| switch(text).map(|on| all.no_single_copy = !on),
    },
    Setting {
        option: "socket-buffer",
        value_name: "BYTES",
        help: "The receive buffer to ask for, of which the kernel grants up to \
               net.core.rmem_max. Default: 4M",
        apply: |all, text| {
            bytes(text).map(|bytes| all.socket_buffer = Some(bytes.clamp(1 << 16, 1 << 29) as u32))
        },
    },
    Setting {
        option: "log",
        value_name: "off|warn|debug",
        help: "What to say on stderr. Default: warn, which explains failures",
        apply: |all, text| {
            let levels = [("off", Level::Off), ("warn", Level::Warn), ("debug", Level::Debug)];
            choice(text, &levels).map(|level| all.log = level)
        },
    },
    Setting {
        option: "stats-dir",
        value_name: "DIR",
        help: "Each process that opens a device keeps its counters in DIR/<pid>.json, however it ends",
        apply: |all, text| {
            let path = std::path::absolute(text).map_err(|_| "the path of a folder")?;
            all.stats_dir = Some(path);
            Ok(())
        },
    },
    Setting {
        option: "peer-timeout",
        value_name: "SECONDS",
        help: "How long a Ferrule peer may stay silent: one in this network namespace that is \
               stopped or starved, before its peers' retries count, and one on another host, \
               before its rdma_cm connections end. 0 is for ever, for a peer in a debugger. \
               Default: 10",
        apply: |all, text| number(text, 0..=86_400).map(|time| all.peer_timeout = Some(time)),
    },
    Setting {
        option: "pcap",
        value_name: "FILE",
        help: "Capture what a process sends and receives, on every link. If FILE is taken, the \
               process id goes before its extension",
        apply: |all, text| {
            all.pcap = Some(std::path::absolute(text).map_err(|_| "the path of a file")?);
            Ok(())
        },
    },
    Setting {
        option: "trace",
        value_name: "FILE",
        help: "Write each work request's life, from post to completion, as Chrome trace JSON for \
               Perfetto. The processes of a run share the file",
        apply: |all, text| {
            all.trace = Some(std::path::absolute(text).map_err(|_| "the path of a file")?);
            Ok(())
        },
    },
    fault!(drop, "Drop this share of the packets that a process sends, as in 5% or 0.05"),
    fault!(duplicate, "Send this share of the packets twice"),
    fault!(reorder, "Let the next packet overtake this share of the packets"),
    fault!(corrupt, "Flip one bit in this share of the packets, after their checksum is made"),
    fault!(ecn, "Mark this share of the packets as having met congestion"),
    Setting {
        option: "delay",
        value_name: "TIME",
        help: "Delay every packet that a process sends, as in 5ms, or by a time from a range, as \
               in 200us-2ms",
        apply: |all, text| faults::delay(text).map(|delay| all.faults.delay = delay),
    },
    Setting {
        option: "adversarial",
        value_name: "on|off",
        help: "Fetch buffers late, reorder and refuse wherever the specification lets a NIC, so \
               that a program's own tests show its mistakes. Default: off",
        apply: |all, text| switch(text).map(|on| all.adversarial = on),
    },
    Setting {
        option: "seed",
        value_name: "N",
        help: "Decides which packets the faults strike, and the choices of --adversarial. Default: \
               a new one, which is printed",
        apply: |all, text| faults::seed(text).map(|seed| all.seed = Some(seed)),
    },
    Setting {
        option: "fail-call",
        value_name: "VERB:N:ERRNO",
        help: "Fail a process's Nth call of a verb, as in ibv_reg_mr:3:ENOMEM. N+ fails every \
               call from the Nth on. Several may be given, comma separated",
        apply: |all, text| faults::failed_calls(text).map(|list| all.failed_calls = list),
    },
    Setting {
        option: "like",
        value_name: "NIC",
        help: "Take the names, ids, limits and GID table of a NIC: connectx-6, \
               connectx-6-container, e810, soft-roce, infiniband, or the path of a profile in TOML",
        apply: |all, text| {
            all.like = Some(text.into());
            Ok(())
        },
    },
    limit!("max-inline-data", max_inline_data, 0, "Lower the most inline bytes in a send"),
    limit!("max-sge", max_sge, 1, "Lower the most scatter/gather entries in a work request"),
    limit!("max-qp", max_qp, 1, "Lower the most queue pairs in a process"),
    Setting {
        option: "max-mtu",
        value_name: "BYTES",
        help: "Lower the port's MTU",
        apply: |all, text| mtu(text).map(|mtu| all.limits.max_mtu = mtu),
    },
    Setting {
        option: "max-locked-memory",
        value_name: "BYTES",
        help: "Limit the memory that a process has registered at once. Default: no limit",
        apply: |all, text| bytes(text).map(|bytes| all.limits.max_locked_memory = bytes),
    },
    limit!("max-job-ids", max_job_ids, 1, "Lower the most jobs on a device"),
    limit!("max-job-keys", max_job_keys, 1, "Lower the most job keys on a device"),
    limit!("max-addr-entries", max_addr_entries, 1, "Lower the most entries in an address table"),
    Setting {
        option: "privileged-jobs",
        value_name: "on|off",
        help: "Let only a process with CAP_NET_RAW allocate a job or change its address table, \
               as the kernel would. Default: off",
        apply: |all, text| switch(text).map(|on| all.limits.privileged_jobs = on),
    },
];
