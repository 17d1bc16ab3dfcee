//! What NETLINK_RDMA says of the objects that the processes on a device have.

use super::numbers::*;
use super::{Device, Request};
use crate::host::netlink::Builder;
use crate::host::{Result, error};
use crate::standin::processes;
use crate::verbs::PORT;
use serde_json::Value;
use std::net::SocketAddr;

/// Their message must fit a page, which is all that some readers offer.
const MAX_RANGES: usize = 128;

/// How a member of a process's answer becomes an attribute.
#[derive(Clone, Copy)]
enum Format {
    U32,
    U64,
    /// A number that is unique in its process. It gets the process's slot as its top byte.
    Handle,
    /// One of these names, as a byte.
    Named(&'static [(&'static str, u8)]),
    Address,
    QpNumbers,
}
use Format::*;

struct Kind {
    command: u16,
    /// In the summary.
    name: &'static str,
    /// In a process's answer.
    list: &'static str,
    table: u16,
    entry: u16,
    entries_per_message: usize,
    has_port: bool,
    /// The first tells it from the others of its kind.
    members: &'static [(&'static str, u16, Format)],
}

/// Linux has no number for RU, which is thus the driver's own type.
const QP_TYPES: Format =
    Named(&[("RC", 2), ("UC", 3), ("UD", 4), ("XRC_SEND", 9), ("XRC_RECV", 10), ("RU", 0xff)]);
const QP_STATES: Format =
    Named(&[("RESET", 0), ("INIT", 1), ("RTR", 2), ("RTS", 3), ("SQD", 4), ("SQE", 5), ("ERR", 6)]);
const CM_STATES: Format = Named(&[
    ("IDLE", 0),
    ("ADDR_RESOLVED", 2),
    ("ROUTE_RESOLVED", 4),
    ("CONNECT", 5),
    ("ADDR_BOUND", 7),
    ("LISTEN", 8),
]);

const PD: Kind = Kind {
    command: CMD_RES_PD_GET,
    name: "pd",
    list: "pds",
    table: RES_PD,
    entry: RES_PD_ENTRY,
    entries_per_message: 8,
    has_port: false,
    members: &[
        ("handle", RES_PDN, Handle),
        ("users", RES_USECNT, U64),
        ("context", RES_CTXN, Handle),
    ],
};

const KINDS: [Kind; 7] = [
    PD,
    Kind {
        command: CMD_RES_CQ_GET,
        name: "cq",
        list: "cqs",
        table: RES_CQ,
        entry: RES_CQ_ENTRY,
        members: &[
            ("handle", RES_CQN, Handle),
            ("cqe", RES_CQE, U32),
            ("users", RES_USECNT, U64),
            ("context", RES_CTXN, Handle),
        ],
        ..PD
    },
    Kind {
        command: CMD_RES_QP_GET,
        name: "qp",
        list: "qps",
        table: RES_QP,
        entry: RES_QP_ENTRY,
        has_port: true,
        members: &[
            ("number", RES_LQPN, U32),
            ("peer_qp", RES_RQPN, U32),
            ("type", RES_TYPE, QP_TYPES),
            ("state", RES_STATE, QP_STATES),
            ("rq_psn", RES_RQ_PSN, U32),
            ("sq_psn", RES_SQ_PSN, U32),
            ("pd", RES_PDN, Handle),
        ],
        ..PD
    },
    Kind {
        command: CMD_RES_CM_ID_GET,
        name: "cm_id",
        list: "cm_ids",
        table: RES_CM_ID,
        entry: RES_CM_ID_ENTRY,
        has_port: true,
        members: &[
            ("handle", RES_CM_IDN, Handle),
            ("qp", RES_LQPN, U32),
            ("qp_type", RES_TYPE, QP_TYPES),
            ("state", RES_STATE, CM_STATES),
            ("port_space", RES_PS, U32),
            ("local", RES_SRC_ADDR, Address),
            ("remote", RES_DST_ADDR, Address),
        ],
        ..PD
    },
    Kind {
        command: CMD_RES_MR_GET,
        name: "mr",
        list: "mrs",
        table: RES_MR,
        entry: RES_MR_ENTRY,
        members: &[
            ("handle", RES_MRN, Handle),
            ("rkey", RES_RKEY, U32),
            ("lkey", RES_LKEY, U32),
            ("length", RES_MRLEN, U64),
            ("pd", RES_PDN, Handle),
        ],
        ..PD
    },
    Kind {
        command: CMD_RES_CTX_GET,
        name: "ctx",
        list: "contexts",
        table: RES_CTX,
        entry: RES_CTX_ENTRY,
        members: &[("handle", RES_CTXN, Handle)],
        ..PD
    },
    Kind {
        command: CMD_RES_SRQ_GET,
        name: "srq",
        list: "srqs",
        table: RES_SRQ,
        entry: RES_SRQ_ENTRY,
        entries_per_message: 1,
        members: &[
            ("handle", RES_SRQN, Handle),
            ("type", RES_TYPE, Named(&[("BASIC", 0), ("XRC", 1)])),
            ("qps", RES_QP, QpNumbers),
            ("pd", RES_PDN, Handle),
        ],
        ..PD
    },
];

/// One object, and what is known of its process.
struct Object<'a> {
    members: &'a Value,
    pid: u32,
    slot: u32,
}

impl Kind {
    fn objects<'a>(&self, answers: &'a [(u32, Value)]) -> Vec<Object<'a>> {
        let of_process = |(pid, answer): &'a (u32, Value)| {
            let slot = answer["slot"].as_u64().unwrap_or(0) as u32;
            let list = answer[self.list].as_array().into_iter().flatten();
            list.map(move |members| Object { members, pid: *pid, slot })
        };
        answers.iter().flat_map(of_process).collect()
    }

    fn describe<'b>(&self, object: &Object, out: &'b mut Builder) -> &'b mut Builder {
        for &(key, attribute, format) in self.members {
            object.add(key, attribute, format, out);
        }
        // Iproute2 insists on it, though RU has none.
        if self.table == RES_QP && object.members["sq_psn"].is_null() {
            out.attribute(RES_SQ_PSN, &0u32);
        }
        if self.has_port {
            out.attribute(PORT_INDEX, &PORT);
        }
        // A process of a PID namespace that we cannot see has none.
        if object.pid != 0 { out.attribute(RES_PID, &object.pid) } else { out }
    }
}

impl Object<'_> {
    fn number(&self, key: &str, format: Format) -> Option<u64> {
        let member = &self.members[key];
        match format {
            Handle => Some(u64::from(self.slot) << 24 | member.as_u64()? & 0xff_ffff),
            Named(names) => Some(names.iter().find(|(name, _)| member == name)?.1.into()),
            _ => member.as_u64(),
        }
    }

    /// Adds nothing for a member that it lacks.
    fn add(&self, key: &str, attribute: u16, format: Format, out: &mut Builder) -> Option<()> {
        let (member, number) = (&self.members[key], self.number(key, format));
        match format {
            Named(_) => out.attribute(attribute, &(number? as u8)),
            U32 | Handle => out.attribute(attribute, &(number? as u32)),
            U64 => out.attribute(attribute, &number?),
            Address => out.attribute(attribute, &storage(member.as_str()?.parse().ok()?)),
            QpNumbers => out.nested(attribute, |table| add_ranges(member, table)),
        };
        Some(())
    }
}

/// `struct sockaddr_storage`
fn storage(address: SocketAddr) -> [u8; size_of::<libc::sockaddr_storage>()] {
    let (family, rest) = match address {
        SocketAddr::V4(v4) => (libc::AF_INET, v4.ip().octets().to_vec()),
        SocketAddr::V6(v6) => (
            libc::AF_INET6,
            [&[0; 4][..], &v6.ip().octets(), &v6.scope_id().to_ne_bytes()].concat(),
        ),
    };
    let bytes = [&(family as u16).to_ne_bytes()[..], &address.port().to_be_bytes(), &rest].concat();
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

fn add_ranges<'b>(numbers: &Value, table: &'b mut Builder) -> &'b mut Builder {
    let numbers = numbers.as_array().into_iter().flatten().filter_map(Value::as_u64);
    let mut numbers: Vec<_> = numbers.map(|number| number as u32).collect();
    numbers.sort_unstable();
    let ranges = numbers.chunk_by(|one, next| next - one == 1).take(MAX_RANGES);
    ranges.fold(table, |table, range| {
        table.nested(RES_QP_ENTRY, |it| match range {
            [first, .., last] => it.attribute(MIN_RANGE, first).attribute(MAX_RANGE, last),
            _ => it.attribute(RES_LQPN, &range[0]),
        })
    })
}

/// How many objects of each kind there are.
pub fn count(request: &mut Request) -> Result<()> {
    for device @ Device(_, info) in request.devices()? {
        let answers = processes::ask(info, "resources")?;
        request.answer_about(device, |it| {
            it.nested(RES_SUMMARY, |table| {
                KINDS.iter().fold(table, |table, kind| {
                    let count = kind.objects(&answers).len() as u64;
                    table.nested(RES_SUMMARY_ENTRY, |it| {
                        it.string(RES_SUMMARY_ENTRY_NAME, kind.name)
                            .attribute(RES_SUMMARY_ENTRY_CURR, &count)
                    })
                })
            })
        });
    }
    Ok(())
}

/// Describes the objects of a kind, or the one that the request names.
pub fn list(request: &mut Request, command: u16) -> Result<()> {
    let kind = KINDS.iter().find(|kind| kind.command == command).ok_or_else(|| {
        error!(EOPNOTSUPP, "message type {command:#x} is not supported, and none changes a device")
            .expected()
    })?;
    let device @ Device(_, info) = request.device()?;
    let answers = processes::ask(info, "resources")?;
    let objects = kind.objects(&answers);
    if request.is_dump() {
        for objects in objects.chunks(kind.entries_per_message) {
            request.answer_about(device, |it| {
                it.nested(kind.table, |table| {
                    objects.iter().fold(table, |table, object| {
                        table.nested(kind.entry, |entry| kind.describe(object, entry))
                    })
                })
            });
        }
        return Ok(());
    }
    let (key, attribute, format) = kind.members[0];
    let wanted = request.number(attribute).map(u64::from);
    let object = objects.iter().find(|object| object.number(key, format) == wanted);
    let object =
        object.ok_or_else(|| error!(ENOENT, "there is no such {}", kind.name).expected())?;
    request.answer_about(device, |it| kind.describe(object, it));
    Ok(())
}
